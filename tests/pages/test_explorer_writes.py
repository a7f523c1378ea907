"""The explorer's writes: each is counted, confirmed if it replaces something, said truly, and can be taken back."""

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import actstore as ax
from tests.browsers import is_in_view
from tests.pages.exploring import HOOK, answer_here, settled, shown_command, visit

browsing = pytest.mark.browser


@pytest.fixture
def notes(acts, stories):
    """The dataset `notes`, and a function that reads one of its columns."""
    table = stories.assign(stars=np.arange(24) % 3, seen=False, weight=0.5, x=[None] * 20 + ["old"] * 4)
    ax.extract_activations(acts, table, name="notes", layers=1)
    vectors = set(acts.vectors)
    yield lambda name: [None if pd.isna(one) else one for one in acts["notes"].select(pool="last").rows[name]]
    ax.remove(acts, "notes")
    for name in set(acts.vectors) - vectors:
        del acts.vectors[name]


def select(page, words):
    page.get_by_label("Search the texts").fill(words)
    expect(page.locator(".passages p").first).to_contain_text(words)


def save(page, label, column="cluster"):
    page.get_by_label("Label", exact=True).fill(label)
    page.get_by_label("In the column").fill(column)
    page.get_by_text("Save label").dblclick()


def said(page, words):
    expect(page.locator("#notice")).to_contain_text(words)
    settled(page)
    assert is_in_view(page.locator("#notice .message"))


@browsing
def test_a_label_that_was_too_wide_is_replaced_and_becomes_a_vector_of_just_those_points(page, url, acts, notes):
    drawn = visit(page, url, "map", dataset="notes", hook=HOOK)
    xs = np.array([drawn.pixel(index)[0] for index in range(24)])
    box = page.locator(".frame").bounding_box()
    left, top, bottom = box["x"] + 3, box["y"] + 3, box["y"] + box["height"] - 3
    page.get_by_role("button", name="Select", exact=True).click()

    def lasso(count):
        edge = np.sort(xs)[count - 1 : count + 1].mean()
        drawn.drag([(left, top), (edge, top), (edge, bottom), (left, bottom)])
        expect(page.locator(".passages li")).to_have_count(count)
        return xs < edge

    lasso(16)
    save(page, "the elf's")
    said(page, "Labelled 16 points. In all, cluster is the elf's for 16 texts.")
    assert len(acts["notes"].union.first.annotations) == 1
    assert page.get_by_role("alert").count() == 0
    page.get_by_label("Close").click()
    is_left = lasso(12)
    save(page, "the elf's")
    expect(page.get_by_role("dialog")).to_contain_text("4 other texts already have the label")
    page.get_by_text("Label only these 12").click()
    said(page, "the elf's for 12 texts")
    assert notes("cluster") == ["the elf's" if one else None for one in is_left]

    page.get_by_text("Make a vector from them").click()
    expect(page.locator(".counts")).to_contain_text("12 texts, against a baseline of 12 texts")
    page.get_by_label("Name", exact=True).fill("fantasy")
    page.get_by_role("button", name="Make vector").click()
    expect(page.get_by_role("dialog")).to_contain_text("The name fantasy is taken by stories[genre")
    page.get_by_role("dialog").get_by_text("Cancel", exact=True).click()
    page.get_by_label("Name", exact=True).fill("left")
    page.get_by_role("button", name="Make vector").click()
    said(page, "Saved left, from 12 texts")
    rows = acts["notes"].select(pool="mean", hooks=HOOK).to_numpy()
    np.testing.assert_allclose(acts.vectors["left"][HOOK], rows[is_left].mean(0) - rows[~is_left].mean(0), atol=1e-4)
    scores = [float(one.get_attribute("title")) for one in page.locator(".token").all()[30:60]]
    assert scores == pytest.approx(shown_command(page, 1)["score"].tolist(), rel=1e-3)

    page.get_by_label("Remove left").click()
    page.get_by_role("dialog").get_by_text("Remove", exact=True).click()
    said(page, "Removed the vector left")
    page.get_by_role("link", name="Overview").click()
    page.get_by_label("Remove cluster").click()
    page.get_by_role("dialog").get_by_text("Remove", exact=True).click()
    said(page, "Removed the column cluster")
    assert ("left" in acts.vectors, "cluster" in acts["notes"].columns) == (False, False)


@browsing
def test_replacing_values_is_counted_confirmed_and_can_be_undone(page, url, acts, notes, stories):
    visit(page, url, "map", dataset="notes")
    has_elf = stories["text"].str.contains("elf")
    select(page, "elf")
    save(page, "elves", "Genre")
    expect(page.get_by_role("dialog")).to_contain_text(f"This replaces {has_elf.sum()} values in the column genre.")
    page.keyboard.press("Escape")
    settled(page)
    assert notes("genre") == stories["genre"].tolist()
    save(page, "elves", "genre")
    page.get_by_text("Replace them").click()
    said(page, f"over {has_elf.sum()} earlier values")
    labelled = stories["genre"].mask(has_elf, "elves").tolist()
    assert notes("genre") == labelled

    select(page, "dragon")
    page.get_by_text("Take labels off").click()
    page.get_by_text("Take them off").click()
    said(page, "Took")
    assert [value is None for value in notes("genre")] == stories["text"].str.contains("dragon").tolist()
    page.get_by_text("Undo").click()
    said(page, "Undone")
    assert notes("genre") == labelled


@browsing
def test_a_label_keeps_its_colour_when_another_is_added(page, url, notes):
    drawn = visit(page, url, "map", dataset="notes", search="23 ")
    save(page, "late")
    said(page, "late for 1 text")
    before = drawn.color_at(23)[:3]
    select(page, "elf")
    save(page, "early")
    said(page, "is early")
    assert drawn.color_at(23)[:3] == before != drawn.color_at(notes("cluster").index("early"))[:3]


@browsing
def test_cancel_is_offered_only_while_nothing_has_been_written(page, url, acts, notes):
    held = []
    page.route("**/views/label*", lambda route: held.append(route))
    visit(page, url, "map", dataset="notes", search="elf")
    save(page, "elves")
    page.get_by_text("Cancel", exact=True).click()
    expect(page.get_by_role("status")).to_have_text("Cancelled. Nothing was saved.")
    assert "cluster" not in acts["notes"].columns

    page.route("**/views/label-effect*", lambda route: route.continue_())
    save(page, "elves")
    expect(page.get_by_role("status")).to_have_text("Saving…")
    assert page.get_by_text("Cancel", exact=True).count() == 0
    page.get_by_role("link", name="Top examples").click()
    expect(page.locator(".score").first).to_be_visible()
    held[-1].continue_()
    said(page, "Labelled")
    assert "elves" in notes("cluster")


@browsing
def test_points_that_a_filter_on_the_labels_column_found_become_a_vector(page, url, acts, notes, stories):
    drawn = visit(page, url, "map", dataset="notes", hook=HOOK, where="x IS NULL AND position < 9", search="elf")
    is_chosen = stories["text"].str.contains("elf") & (stories.index < 20)
    save(page, "elves", "x")
    said(page, f"Labelled {is_chosen.sum()} points")
    assert drawn.get("points.sequences") == np.flatnonzero(~is_chosen[:20]).tolist()
    page.get_by_text("Make a vector from them").click()
    page.get_by_role("button", name="Make vector").click()
    said(page, "Saved elves")
    rows = acts["notes"].select(where="position < 9", pool="mean", hooks=HOOK).to_numpy()[:20]
    difference = rows[is_chosen[:20]].mean(0) - rows[~is_chosen[:20]].mean(0)
    np.testing.assert_allclose(acts.vectors["elves"][HOOK], difference, atol=1e-4)


@browsing
def test_a_baselines_filter_can_be_typed_only_if_it_will_be_used(page, url):
    visit(page, url, "vectors", dataset="web")
    expect(page.get_by_label("Its filter")).to_be_disabled()
    page.locator("[name=baseline]").select_option("lasts")
    page.get_by_label("Its filter").fill("split = 'test'")
    page.keyboard.press("Tab")
    expect(page.locator(".counts")).to_contain_text("a baseline of 8 rows")


def label(acts, points, column, value, dataset="notes"):
    return answer_here(acts.location, "label", dataset=dataset, points=points, column=column, value=value)


def test_a_label_takes_its_columns_type_and_undo_gives_the_originals_back(acts, notes):
    for column, typed, value in [("stars", "5", 5), ("seen", "true", True), ("weight", "2", 2.0), ("x", "5", "5")]:
        before = notes(column)
        saved = label(acts, [["notes", 1, None]], column, typed)["answer"]
        assert notes(column) == [before[0], value, *before[2:]]
        assert type(notes(column)[1]) is type(value)
        assert acts["notes"].select(where=saved["labelled"], pool="last").rows["sequence"].tolist() == [1]
        answer_here(acts.location, "undo", **saved["undo"])
        assert notes(column) == before
    assert (
        "holds whole numbers, so it cannot take 'many'" in label(acts, [["notes", 1, None]], "stars", "many")["error"]
    )


def test_undo_does_not_take_back_what_another_wrote_since(acts, notes):
    first = label(acts, [["notes", 1, None]], "cluster", "a")["answer"]
    label(acts, [["notes", 2, None]], "cluster", "b")
    assert "nothing was undone" in answer_here(acts.location, "undo", **first["undo"])["error"]
    assert notes("cluster")[:3] == [None, "a", "b"]


def test_tokens_are_labelled_and_unlabelled(acts, notes):
    label(acts, [["notes", 1, 2], ["notes", 3, 4]], "kind", "a")
    undo = label(acts, [["notes", 1, 2]], "kind", None)["answer"]["undo"]
    assert acts["notes[kind = 'a']"].rows[["sequence", "position"]].to_numpy().tolist() == [[3, 4]]
    answer_here(acts.location, "undo", **undo)
    assert len(acts["notes[kind = 'a']"]) == 2
    assert "these points are texts" in label(acts, [["notes", 1, None]], "kind", "a")["error"]


def test_a_union_is_labelled_whole_or_not_at_all(acts, notes):
    points = [["notes", 1, None], ["web", 1, None]]
    ax.annotate(acts, "web", pd.DataFrame({"sequence": [0], "side": [7]}), on="sequence")
    ax.annotate(acts, "notes", pd.DataFrame({"sequence": [0], "side": ["old"]}), on="sequence")
    assert "error" in label(acts, points, "side", "left", "notes+web")
    assert notes("side")[:2] == ["old", None]
    ax.annotate(acts, "web", drop="side")

    saved = label(acts, points, "pair", "yes", "notes+web")["answer"]
    assert acts["notes+web[pair = 'yes']"].select(pool="last").rows["dataset"].tolist() == ["notes", "web"]
    answer_here(acts.location, "undo", **saved["undo"])
    assert "pair" not in acts["notes+web"].columns


@pytest.mark.parametrize("names", [["notes"], ["web"], ["notes", "web"]])
def test_undo_leaves_no_column_in_a_dataset_that_had_none(acts, notes, names):
    label(acts, [["notes", 1, None]], "side", "old")
    saved = label(acts, [[name, 1, None] for name in names], "side", "new", "notes+web")["answer"]
    answer_here(acts.location, "undo", **saved["undo"])
    assert (notes("side")[:3], "side" in acts["web"].columns) == ([None, "old", None], False)
