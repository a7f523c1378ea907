"""The explorer through the logit lens and a sparse autoencoder, against the model's head and SAELens."""

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM

import actstore as ax
from actstore.pages import given_sae
from tests.browsers import is_in_view
from tests.pages.exploring import HOOK, settled, shown_command, visit

SAE_HOOK = "blocks.0.hook_resid_post"
browsing = pytest.mark.browser


@pytest.fixture(scope="module")
def head(acts):
    model = AutoModelForCausalLM.from_pretrained(acts.model.name).requires_grad_(False)
    return lambda rows: model.lm_head(model.transformer.ln_f(rows))


def titles(locator):
    return [float(one.get_attribute("title")) for one in locator.all()]


@browsing
def test_a_token_shows_the_logit_lens_at_each_layer_and_its_strongest_features(page, url, acts, sae, head):
    visit(page, url, "read", dataset="stories", sequence=1)
    for position in (3, 4, 5):  # faster than the answers come
        page.locator(".row").nth(position).click()
    settled(page)
    token = acts["stories[sequence = 1 AND position = 5]"]
    assert page.locator(".lens dt").all_inner_texts() == ["resid_post 0", "resid_post 1"]
    logits = [head(token.select(hooks=hook).to_torch())[0].topk(3).values for hook in (SAE_HOOK, HOOK)]
    assert titles(page.locator(".lens .token")) == pytest.approx(torch.cat(logits).tolist(), rel=1e-3)
    assert "\ufffd" not in page.locator(".lens").inner_text()
    strongest = sae[1].encode(token.select(hooks=SAE_HOOK).to_torch())[0].topk(10).indices
    assert page.locator(".strongest a").all_inner_texts() == [f"#{feature}" for feature in strongest]
    page.locator(".strongest a").first.click()
    expect(page.locator("aside h3").first).to_have_text(f"Feature {strongest[0]}")


@browsing
def test_features_sort_and_each_has_its_examples_its_tokens_and_a_way_to_steer(page, url, acts, sae, head):
    rows = acts["stories"].select(hooks=SAE_HOOK, where="position > 0")
    values = sae[1].encode(rows.to_torch()).numpy()
    visit(page, url, "features", dataset="stories")

    def listed():
        return [int(text[1:]) for text in page.locator("tbody button").all_inner_texts()]

    assert listed() == np.argsort(-values.max(axis=0))[:50].tolist()
    page.get_by_role("button", name="Active").click()
    assert listed() == np.argsort(-(values > 0).mean(axis=0), kind="stable")[:50].tolist()
    feature = listed()[45]
    page.get_by_text(f"#{feature}", exact=True).click()
    settled(page)
    assert is_in_view(page.locator("aside h3"))
    scores = list(map(float, page.locator("aside .score").all_inner_texts()))
    assert scores == pytest.approx(np.sort(values[:, feature])[::-1][:10], rel=1e-3)
    direction = sae[1].W_dec[feature]
    promoted = (head(direction) - head(0 * direction)).topk(10).values
    assert titles(page.locator("aside .token"))[:10] == pytest.approx(promoted.tolist(), rel=1e-3)

    page.locator("aside .passages a").first.click()
    expect(page.locator(".row[aria-current]")).to_have_css("background-color", "rgba(235, 125, 0, 0.65)")
    assert shown_command(page, 0)["score"].max() == pytest.approx(scores[0], rel=1e-3)
    page.go_back()
    page.get_by_text("Steer with it").click()
    expect(page.get_by_label("Coefficient")).to_have_value(f"{scores[0]:#.3g}")
    name = page.locator("[name=vector]").input_value()
    np.testing.assert_allclose(acts.vectors[name][SAE_HOOK], direction)
    del acts.vectors[name]


def test_an_sae_that_can_read_no_dataset_is_refused_before_the_server_starts(tmp_path, tiny, sae):
    ax.extract_activations(tmp_path, ["an elf"], name="late", model=tiny, hooks=HOOK)
    with pytest.raises(ax.ActstoreError, match="reads resid_pre 1, and not resid_post 1"):
        given_sae(ax.open_store(tmp_path), str(sae[0]))
    with pytest.raises(ax.ActstoreError, match="is a lens"):
        given_sae(ax.open_store(tmp_path), "logits")
