"""The explorer's map: its numbers, its colours, and what a click on it gives."""

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from actstore.plots import Coloring
from actstore.plots.cluster_words import cluster_words, words_in
from tests.browsers import MARKUP, is_in_view
from tests.pages.exploring import settled, shown_command, visit

browsing = pytest.mark.browser


@browsing
@pytest.mark.parametrize(
    "values",
    [
        {"dataset": "stories", "method": "tsne", "unit": "last", "color": "column:genre"},
        {"dataset": "stories+web", "unit": "token", "sample": 200, "color": "vector:fantasy", "where": "position < 9"},
    ],
)
def test_a_map_has_the_numbers_of_the_commands_that_it_shows(page, url, values):
    drawn = visit(page, url, "map", **values)
    table, coloring = shown_command(page, 0), drawn.get("coloring")
    np.testing.assert_allclose([drawn.get("points.x"), drawn.get("points.y")], table[["x", "y"]].T, atol=1e-3)
    if "vector" in values["color"]:
        scores = table.merge(shown_command(page, 1), on=["dataset", "sequence", "position"])["score"]
        np.testing.assert_allclose(coloring["values"], scores)
    else:
        assert [coloring["classes"][code] for code in coloring["codes"]] == table["genre"].tolist()


@browsing
def test_a_point_shows_its_whole_text_with_its_token_marked_and_its_own_value_among_many(page, url):
    drawn = visit(page, url, "map", dataset="stories", unit="token", where="sequence = 0", color="column:token")
    assert sorted(drawn.get("coloring.classes")) == sorted(set(MARKUP))
    assert len(set(drawn.get("coloring.colors"))) == len(set(MARKUP)) > 24
    page.mouse.click(*drawn.pixel(10))
    expect(page.locator(".origin")).to_have_text("stories, sequence 0, position 11 · token: i")
    assert page.locator("p.text").text_content() == MARKUP
    assert page.locator("p.text").evaluate("p => [p.firstChild.data, p.children[0].textContent]") == [MARKUP[:10], "i"]
    assert page.locator("img, p i").count() == 0


@browsing
def test_a_value_keeps_its_colour_under_a_filter_and_whole_numbers_with_a_null_get_a_scale(page, url):
    for column, where, index in [("genre", "genre <> 'fantasy'", 0), ("year", "year > 2009", 0)]:
        whole = visit(page, url, "map", dataset="stories", color=f"column:{column}")
        colors = [whole.color_at(point)[:3] for point in range(24)]
        drawn = visit(page, url, "map", dataset="stories", color=f"column:{column}", where=where)
        assert drawn.color_at(index)[:3] == pytest.approx(colors[drawn.get("points.sequences")[index]], abs=2)
        assert colors[0] != colors[1]
    assert page.locator(".scale span").all_inner_texts() == ["1991", "2002", "2013"]


@browsing
def test_the_legend_and_the_search_narrow_the_points_and_all_of_it_survives_a_reload(page, url, stories):
    drawn = visit(page, url, "map", dataset="stories", color="column:split")
    page.locator(".legend").get_by_text("test").click()
    assert [drawn.color_at(index)[3] > 0 for index in (0, 23)] == [False, True]
    page.get_by_label("Search the texts").fill("match")
    wanted = stories.index[stories["text"].str.contains("MATCH") & (stories["split"] == "test")].tolist()
    expect(page.locator(".passages p")).to_have_text(stories["text"][wanted].tolist())

    page.locator(".frame").press("ArrowRight")
    page.keyboard.press("+")
    page.get_by_label("Select all in view").press("Enter")
    expect(page.locator(".origin")).to_contain_text("split: test")
    page.wait_for_url("**region=**")
    before = drawn.get("plane.range"), drawn.get("selected"), page.locator("p.text").text_content()
    page.reload()
    settled(page)
    np.testing.assert_allclose(drawn.get("plane.range"), before[0], rtol=1e-6)
    assert (drawn.get("selected"), page.locator("p.text").text_content()) == before[1:]


@browsing
def test_a_search_finds_the_tokens_that_its_words_cover(page, url, acts):
    drawn = visit(page, url, "map", dataset="web", unit="token", search="ELF")
    texts = acts["web"].select(pool="last").rows["text"]
    assert len(drawn.get("selected")) == 3 * texts.str.count("elf").sum() > 0
    assert "".join(page.locator(".passages mark").all_inner_texts()[:6]) == "elfelf"


@browsing
def test_no_class_paints_over_another(page, url):
    drawn = visit(page, url, "map", dataset="web")
    page.evaluate(
        """() => {
            const spread = () => Array.from({ length: 200000 }, Math.random);
            const points = { x: spread(), y: spread(), labels: [], caption: "" };
            const codes = points.x.map((_, i) => +(i >= 150000));
            return shownMap.draw(points, { name: "", codes, classes: ["a", "b"], colors: ["#ff0000", "#0000ff"] }, {});
        }"""
    )
    pixels = drawn.painted().reshape(-1, 4)
    red, blue = (np.sum(pixels[:, channel] > 250) for channel in (0, 2))
    assert red + blue == np.count_nonzero(pixels[:, 3])
    assert red / (red + blue) == pytest.approx(0.75, abs=0.02)


@browsing
def test_the_map_fills_the_window_follows_dark_mode_and_outlasts_an_error(page, url):
    page.emulate_media(color_scheme="dark")
    drawn = visit(page, url, "map", dataset="stories", unit="token")
    frame = page.locator(".frame").bounding_box()
    assert frame["width"] * frame["height"] > 0.48 * 1280 * 900
    assert page.evaluate("document.documentElement.scrollHeight") == 900
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 29)"

    page.get_by_label("Select all in view").click()
    page.get_by_text("Show more").click()
    expect(page.locator(".passages button").nth(50)).to_be_focused()
    long = "genr = 'fantasy' AND split = 'train' AND position BETWEEN 3 AND 20 AND token <> ' '"
    page.get_by_label("Filter").fill(long)
    assert page.get_by_label("Filter").evaluate("box => box.scrollWidth <= box.clientWidth")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("no column 'genr'")
    assert is_in_view(page.get_by_role("alert"))
    assert drawn.painted().any()


@browsing
def test_on_a_phone_a_pinch_zooms_and_what_a_tap_or_a_lasso_gives_is_in_view(phone, url):
    drawn = visit(phone, url, "map", dataset="stories")
    phone.touchscreen.tap(*drawn.pixel(5))
    expect(phone.locator(".origin")).to_contain_text("sequence 5")
    assert is_in_view(phone.locator("p.text"))

    screen = phone.context.new_cdp_session(phone)

    def touch(*strokes):
        for step, places in enumerate(zip(*strokes, strict=True)):
            fingers = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(places)]
            screen.send(
                "Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": fingers}
            )
        screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    before = np.ptp(drawn.get("plane.range")[:2])
    touch([(160, 300), (140, 300), (120, 300)], [(240, 300), (260, 300), (280, 300)])
    assert np.ptp(drawn.get("plane.range")[:2]) == pytest.approx(before / 2, rel=0.01)
    phone.get_by_label("Reset the view").tap()
    phone.get_by_role("button", name="Select", exact=True).tap()
    box = phone.locator(".frame").bounding_box()
    top, bottom = box["y"] + 5, box["y"] + box["height"] - 5
    touch([(20, top), (370, top), (370, bottom), (20, bottom)])
    expect(phone.locator(".passages li").first).to_be_attached()
    drawn.painted()
    assert all(
        is_in_view(phone.locator(part)) for part in (".selection h3", ".actions input", ".passages li", ".frame")
    )


def test_a_cluster_is_named_by_the_words_that_set_it_apart():
    random = np.random.default_rng(0)
    places = np.concatenate([random.normal(centre, 1, (60, 2)) for centre in (0, 20, 40)])
    texts = ["A dragon story"] * 60 + ["This coach story"] * 60 + ["Story: 龍"] * 60
    labels = [label for label in cluster_words(places, list(map(words_in, texts))) if label["level"] == 0]
    assert {(round(label["x"], -1), *label["words"]) for label in labels} == {(0, "dragon"), (20, "coach"), (40, "龍")}
    unrelated = [{f"word{n}" for n in random.integers(0, 10, 3)} for _ in places]
    assert [label for label in cluster_words(places, unrelated) if label["level"] == 0] == []


def test_a_value_that_the_unfiltered_sample_lacks_keeps_its_colour_too():
    whole = pd.Series(["a", "b"])
    assert Coloring.of("", pd.Series(["z", "b"]), whole).colors == Coloring.of("", pd.Series(["b", "z"]), whole).colors
