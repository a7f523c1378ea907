"""The explorer's views that read: a shaded text, top examples and steered text."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

import actstore as ax
from tests.browsers import is_in_view
from tests.pages.exploring import HOOK, answer_here, settled, shown_command, visit
from tests.typed import printed

pytestmark = pytest.mark.browser


def shades(page):
    """Of each token after the first, from -1 to 1."""
    colors = page.locator(".row").evaluate_all(
        "all => all.map(one => one.style.background.match(/[\\d.]+/g).map(Number))"
    )
    return np.array([(1 if red > blue else -1) * alpha / 0.65 for red, _, blue, alpha in colors[1:]])


def test_shades_are_centred_on_the_dataset_and_share_one_scale_at_each_layer(page, url, acts):
    def expected(hook, sequence):
        selection = acts["stories"].select(hooks=hook, where="position > 0")
        scores = selection.to_numpy() @ acts.vectors["fantasy"][hook]
        centred = scores - scores.mean()
        return np.clip(centred / np.quantile(abs(centred), 0.99), -1, 1)[selection.rows["sequence"] == sequence]

    visit(page, url, "read", dataset="stories", sequence=2, hook=HOOK)
    np.testing.assert_allclose(shades(page), expected(HOOK, 2), atol=0.02)
    page.get_by_text("Next text").press("Enter")
    settled(page)
    np.testing.assert_allclose(shades(page), expected(HOOK, 3), atol=0.02)
    expect(page.get_by_text("Next text")).to_be_focused()

    assert page.locator(".layers button").all_inner_texts() == ["resid_post 0", "resid_post 1"]
    page.locator(".cells").nth(4).click(position={"x": 5, "y": 5})
    expect(page.locator("[name=hook]")).to_have_value("blocks.0.hook_resid_post")
    np.testing.assert_allclose(shades(page), expected("blocks.0.hook_resid_post", 3), atol=0.02)
    stripes = page.locator(".cells").nth(4).get_attribute("style")
    assert float(stripes.split(")")[0].split(",")[-1]) == pytest.approx(abs(shades(page)[3]) * 0.65, abs=0.01)
    score = shown_command(page, 0).query("position == 4")["score"].iloc[0]
    assert float(page.locator("aside dd").nth(1).inner_text()) == pytest.approx(score, rel=1e-3)


def test_a_text_is_drawn_as_it_was_written(page, url, acts):
    texts = acts["written"].select(pool="last").rows["text"]
    visit(page, url, "read", dataset="written", sequence=0)
    pieces = page.locator("span.row").all_text_contents()
    assert "".join(pieces) == texts[0]
    assert {"👨‍👩‍👧", "🇫🇷", "漢", "วั"} <= set(pieces)
    page.get_by_text("漢", exact=True).click()
    page.keyboard.press("ArrowRight")
    expect(page.locator("aside nav h3")).to_have_text(r"\xbc")
    expect(page.locator("aside dd").first).to_have_text("漢")

    visit(page, url, "read", dataset="written", sequence=1)
    widths = page.locator(".shaded p").evaluate(
        """p => {
            const [first, last] = [p.children[1], p.lastChild].map(one => one.getBoundingClientRect());
            const plain = p.appendChild(h("span", null, [...p.children].slice(1).map(one => one.textContent).join("")));
            plain.style.cssText = "display: inline-block";
            return [first.right - last.left, plain.getBoundingClientRect().width];
        }"""
    )
    assert widths[0] == pytest.approx(widths[1], abs=1)  # right to left, and joined


def test_a_conversation_is_shown_as_turns(page, url):
    visit(page, url, "read", dataset="talk")
    turns = [
        (turn.get_attribute("data-role"), turn.locator("p").text_content()) for turn in page.locator(".turn").all()
    ]
    assert turns == [("user", "An elf?"), ("assistant", "No, a coach.")]


@pytest.mark.parametrize("screen", ["page", "phone"])
def test_a_token_of_a_long_text_and_its_details_are_in_view(request, url, screen):
    page = request.getfixturevalue(screen)
    visit(page, url, "read", dataset="written", sequence=2, position=1700)
    assert is_in_view(page.locator(".row[aria-current]"))
    page.locator(".row").nth(1500 + 3).click()
    expect(page.locator("aside dd").first).to_have_text("1503")
    assert is_in_view(page.locator("aside dd"))
    assert is_in_view(page.locator(".row[aria-current]"))


def test_neighbours_are_those_of_the_same_token_whatever_is_ranked_and_keep_the_shading(page, url, acts):
    visit(page, url, "read", dataset="stories", sequence=1, hook=HOOK, by="neuron", index=3)
    page.locator(".row").nth(4).click()
    page.get_by_text("Find its nearest neighbours").click()
    token = acts["stories[sequence = 1 AND position = 4]"].select(hooks=HOOK).to_numpy()[0]

    def check(selection):
        settled(page)
        expect(page.locator(".source")).to_contain_text("stories, sequence 1, position 4")
        values = selection.select(hooks=HOOK, where="position > 0").to_numpy()
        cosines = np.sort(values @ token / np.linalg.norm(values, axis=1) / np.linalg.norm(token))[::-1][:20]
        assert list(map(float, page.locator(".score").all_inner_texts())) == pytest.approx(cosines, abs=1e-3)
        for index in range(page.locator("main pre").count()):
            table = shown_command(page, index)
        assert table["score"].tolist() == pytest.approx(cosines, abs=1e-4)

    expect(page.locator(".source")).to_be_visible()
    check(acts["stories"])
    page.locator(".passages a").last.scroll_into_view_if_needed()
    scrolled = page.evaluate("scrollY")
    page.locator(".passages a").last.click()
    expect(page.get_by_label("Neuron", exact=True)).to_have_value("3")
    settled(page)
    page.go_back()
    expect(page.locator(".source")).to_be_attached()
    settled(page)
    assert page.evaluate("scrollY") == scrolled > 0

    page.locator("[name=dataset]").select_option("web")
    check(acts["web"])
    page.get_by_label("Rank").select_option("mean")
    check(acts["web"].select(pool="mean"))
    del acts.vectors["one-token"]


def test_the_shown_command_gives_the_steered_text(page, url):
    visit(page, url, "steer")
    page.get_by_label("Relative").check()
    page.get_by_label("New tokens").fill("8")
    page.get_by_label("Prompt").fill("-- an elf")
    page.get_by_label("Prompt").press("Enter")
    expect(page.locator(".said")).to_have_count(4)
    said = page.locator(".said p").evaluate_all("all => all.map(p => p.lastChild.data)")
    line = page.locator(".commands pre").text_content().replace("actstore steer", "steer --json")
    assert said == [text for pair in json.loads(printed(line)) for text in (pair["plain"], pair["steered"])]
    assert said[0] != said[1]


@pytest.mark.model
@pytest.mark.parametrize("keep", ["all", "last"])
def test_an_encoders_closing_token_is_read_after_the_text(page, url, tmp_path, keep):
    ax.extract_activations(tmp_path, ["Café 😀"], name="a", model="google-bert/bert-base-uncased", layers=1, keep=keep)
    read = answer_here(tmp_path, "read", dataset="a", sequence=0, hooks=HOOK)["answer"]
    visit(page, url, "steer")
    assert page.evaluate("read => new ShadedText(read).text.textContent", read).replace("␣", "").endswith("😀[SEP]")
