"""The report and the t-SNE page, in a real browser."""

import base64
import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

import actstore as ax
from actstore import analyze
from actstore.pages import reports
from tests.browsers import MARKUP, Map, is_unclipped

LONG = "a" + " " * 700 + "z"  # the tiny model's tokenizer drops none of it
MAP = "document.querySelector('.saved-map').map"


@pytest.fixture(scope="module")
def acts(tmp_path_factory, stories):
    from tests.conftest import save_tiny_model

    folder, model = tmp_path_factory.mktemp("acts"), save_tiny_model(tmp_path_factory.mktemp("long"), n_positions=800)
    odd = stories.assign(
        text=[MARKUP, *stories["text"][1:-1], LONG],
        genre=stories["genre"].replace("sports", "<i>sports"),
        stamp=1_700_000_000 + np.arange(24),
        meta=[json.dumps({"half": i % 2}) for i in range(24)],
        same="one",
    )
    ax.extract_activations(folder, odd, name="stories", model=model)
    ax.extract_activations(folder, stories[["text"]], name="windows", window=8)
    store = ax.open_store(folder)
    store.vectors["fantasy"] = analyze.feature_vector(store["stories[genre <> '<i>sports']"], baseline=store["stories"])
    return store


@pytest.fixture(scope="module")
def report(acts, tmp_path_factory):
    file = tmp_path_factory.mktemp("report") / "report.html"
    ax.report(acts, output=file)
    return file


@pytest.fixture
def opened(page, report):
    page.goto(report.as_uri())
    return Map(page, MAP)


@pytest.mark.browser
def test_the_report_has_every_section_explained_and_its_pictures_load(page, opened):
    sections = ["Datasets", "Cosine bias", "Spectra", "t-SNE", "Geometry", "Vectors"]
    assert page.locator("h2").all_text_contents() == sections
    assert all(text.count(". ") >= 1 for text in page.locator("h2 + p").all_text_contents())
    assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth > 0)") == [True] * 3
    assert page.locator("h3:has(+ .saved-map)").all_inner_texts() == ["stories, windows"]
    measures = page.locator("table").last.locator("th").all_inner_texts()
    assert page.locator("dt").all_inner_texts() == measures[1:]


@pytest.mark.browser
def test_every_layer_of_a_vector_can_be_chosen_whatever_layers_were_asked_for(page, acts, tmp_path):
    acts.vectors["shallow"] = acts.vectors["fantasy"].select(layers=0)
    ax.report(acts, output=tmp_path / "report.html", datasets="stories", layers=1)
    del acts.vectors["shallow"]
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator(".vector").count() == 2
    vector = page.locator(".vector").first
    expect(vector.locator("select")).to_have_value("resid_post 1")
    for hook, tokens in analyze.nearest_tokens(acts.vectors["fantasy"]).details["tokens"].items():
        vector.locator("select").select_option(f"{hook.partition('hook_')[2]} {hook.split('.')[1]}")
        shown = vector.locator(".token:visible").all_inner_texts()
        assert len(set(shown)) == len(tokens)
        assert all(text.strip() and "\ufffd" not in text for text in shown)
        assert {rf"\x{token.hex()}" for token in tokens if isinstance(token, bytes)} <= set(shown)


@pytest.mark.browser
def test_hovering_shows_the_whole_text_and_the_caption_follows_the_menus(page, opened, stories):
    for layer in ("resid_post 0", "resid_post 1"):
        page.get_by_label("Layer").first.select_option(layer)
        expect(page.locator(".caption")).to_contain_text(layer)
        for index, text in [(1, stories["text"][1]), (23, LONG), (0, MARKUP)]:
            opened.hover(index)
            assert page.locator("p.text").text_content() == text
    expect(page.locator(".origin")).to_contain_text("genre: fantasy")
    page.get_by_label("Colour by").select_option("split")
    expect(page.locator(".caption")).to_contain_text("Coloured by split")
    expect(page.locator(".origin")).to_contain_text("split: train")


@pytest.mark.browser
def test_only_columns_that_make_colours_are_offered_and_numbers_get_a_scale(page, opened):
    assert page.get_by_label("Colour by").locator("option").all_inner_texts() == ["genre", "split", "stamp", "dataset"]
    page.get_by_label("Colour by").select_option("stamp")
    ends = page.locator(".scale span").all_inner_texts()
    assert (ends[0], ends[2], len(set(ends))) == ("1700000000", "1700000023", 3)


@pytest.mark.browser
def test_a_clicked_point_stays_until_it_is_unpinned(page, opened, stories):
    page.mouse.click(*opened.pixel(2))
    opened.hover(5)
    assert page.locator("p.text").text_content() == stories["text"][2]
    page.get_by_text("Unpin").click()
    opened.hover(5)
    assert page.locator("p.text").text_content() == stories["text"][5]


@pytest.mark.browser
def test_an_arrow_key_moves_in_its_direction(page, opened):
    page.locator(".frame").press("ArrowRight")  # to the middle
    for key, axis, sign in [("Right", 0, 1), ("Up", 1, -1), ("Left", 0, -1), ("Down", 1, 1)]:
        before = opened.pixel(opened.get("state.pin"))
        page.keyboard.press(f"Arrow{key}")
        assert (opened.pixel(opened.get("state.pin"))[axis] - before[axis]) * sign > 0


@pytest.mark.browser
def test_the_map_zooms_and_pans_and_its_points_can_still_be_read(page, opened, stories):
    (x0, x1, *_), (x, y) = opened.get("plane.range"), opened.pixel(3)
    page.mouse.move(x, y)
    page.mouse.wheel(0, -300)
    page.wait_for_function(f"{MAP}.state.view")
    zoomed = opened.get("plane.range")
    assert zoomed[1] - zoomed[0] < x1 - x0
    opened.drag([(x, y), (x + 15, y + 10)])
    np.testing.assert_allclose(opened.pixel(3), (x + 15, y + 10), atol=2)
    assert opened.color_at(3)[3] > 200
    opened.hover(3)
    assert page.locator("p.text").text_content() == stories["text"][3]


@pytest.mark.browser
def test_users_text_stays_text(page, opened):
    page.get_by_label("Select all in view").click()
    assert page.locator(".passages p").first.text_content() == MARKUP
    assert "<i>sports" in page.locator(".legend").text_content()
    assert "<i>sports" in page.locator("h3").last.text_content()
    assert page.locator("i:not(:empty), img[src=x]").count() == 0


@pytest.mark.browser
def test_the_report_fits_a_phone_and_a_touch_pins_a_text(phone, report, stories):
    phone.goto(report.as_uri())
    assert is_unclipped(phone)
    shrunk = phone.locator("img").evaluate_all("all => all.map(image => image.width / image.naturalWidth)")
    assert min(shrunk) > 0.85
    phone.touchscreen.tap(*Map(phone, MAP).pixel(2))
    phone.touchscreen.tap(5, 5)
    assert phone.locator("p.text").text_content() == stories["text"][2]


@pytest.mark.browser
def test_a_maps_own_page_shows_texts(page, acts, tmp_path):
    ax.plot(analyze.pca(acts["stories"].select(layers=1), color="genre"), output=tmp_path / "map.html")
    page.goto((tmp_path / "map.html").as_uri())
    Map(page, MAP).hover(0)
    assert page.locator("p.text").text_content() == MARKUP


@pytest.mark.browser
def test_a_saved_map_of_tokens_marks_the_token_and_can_be_searched(page, tiny, tmp_path):
    ax.extract_activations(tmp_path / "acts", ["a [[b]] cé d"], name="one", model=tiny, layers=1)
    ax.plot(analyze.pca(ax.open_store(tmp_path / "acts")["one"], tokens=True), output=tmp_path / "map.html")
    page.goto((tmp_path / "map.html").as_uri())
    page.get_by_label("Search the texts").fill("CÉ")
    expect(page.locator(".passages mark")).to_have_text(["c", "é", "é"])
    assert all(text.endswith("[[b]] cé d") for text in page.locator(".passages p").all_text_contents())
    expect(page.locator(".passages button").first).to_have_text("one, sequence 0, position 9")


def test_a_large_dataset_is_sampled_unless_its_statistics_are_cached(store, tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "SAMPLE_ROWS", 200)
    ax.report(store, output=tmp_path / "first.html", layers=1)
    assert (tmp_path / "first.html").read_text().count("from about 200 of its") == 2

    analyze.spectrum(store["stories"])
    blocks, pools = ax.Selection.blocks, []
    monkeypatch.setattr(ax.Selection, "blocks", lambda self, *rest: pools.append(self.view.pool) or blocks(self, *rest))
    ax.report(store, output=tmp_path / "second.html", layers=1)
    assert "from about" not in (tmp_path / "second.html").read_text()
    assert set(pools) == {"mean"}  # the map's rows alone


def test_what_a_store_cannot_answer_is_left_out_with_the_reason(tiny, tmp_path):
    ax.extract_activations(tmp_path / "acts", ["one", "three"], name="few", model=tiny)
    ax.extract_activations(tmp_path / "acts", ["some more"], name="summed", keep="stats")
    ax.report(ax.open_store(tmp_path / "acts"), output=tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert "Left out. t-SNE needs 5 rows" in text
    assert text.count("<picture") == 2


def test_the_spectra_of_datasets_with_other_layers_are_in_the_order_of_the_layers(tiny, stories, tmp_path):
    for name, layer in (("a", 1), ("b", 0)):
        ax.extract_activations(tmp_path / "acts", stories[:4], name=name, model=tiny, layers=layer, hooks="resid_post")
    ax.report(ax.open_store(tmp_path / "acts"), output=tmp_path / "report.html")
    spectra = re.findall(r'<img src="data:image/svg\+xml;base64,([^"]+)', (tmp_path / "report.html").read_text())[1]
    assert re.findall(r">resid_post (\d)<", base64.b64decode(spectra).decode()) == ["0", "1"]


def test_a_dataset_without_the_layers_is_left_out(store, tmp_path):
    ax.extract_activations(store, ["one"], name="shallow", layers=0)
    ax.report(store, output=tmp_path / "report.html", layers=1)
    assert "shallow lacks these layers" in (tmp_path / "report.html").read_text()
    with pytest.raises(ax.ActstoreError, match="has no layer 7"):
        ax.report(store, output=tmp_path / "report.html", layers=7)
