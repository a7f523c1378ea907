"""The explorer as users run it: the real command, on a real store, in a real browser."""

import json
import re
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode

import numpy as np
import pandas as pd
import psutil
import pytest
import requests
from playwright.sync_api import expect

import actstore as ax
from actstore import analyze
from actstore.commands.table import COMMANDS
from actstore.pages.explorer.reading import shaded_text
from actstore.pages.explorer.transcript import Transcript
from tests.browsers import MARKUP, Map, is_unclipped
from tests.store.made_up import put, random_rows
from tests.typed import interruptible, printed, run

HOOK = "blocks.1.hook_resid_post"
THAI = "an elf สวัสดี"
browsing = pytest.mark.browser


@contextmanager
def exploring(store, *options):
    """The process and the URL that it prints. Ctrl-C must end it quietly, with all its workers."""
    command = [*interruptible(), "explore", str(store), "--no-browser", *options]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        yield process, process.stdout.readline().strip()
    finally:
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in said) == (0, False), said
    assert not any(worker.is_running() for worker in workers)


@pytest.fixture(scope="module")
def acts(tmp_path_factory, tiny, stories):
    folder = tmp_path_factory.mktemp("a store")
    texts = [MARKUP, THAI, *stories["text"][2:]]
    odd = stories.assign(text=texts, genre=stories["genre"].replace("sports", "<i>sports"))
    ax.extract_activations(folder, odd, name="stories", model=tiny, shard_rows=128)
    ax.extract_activations(folder, stories[:8], name="web")
    ax.extract_activations(folder, stories, name="lasts", keep="last")
    ax.extract_activations(folder, stories, name="means", keep="mean")
    ax.extract_activations(folder, stories, name="summed", keep="stats")
    store = ax.open_store(folder)
    store.vectors["fantasy"] = analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=store["stories"])
    return store


@pytest.fixture(scope="module")
def url(acts):
    with exploring(acts.location) as (_, printed_url):
        yield printed_url


def settled(page):
    page.locator("main[aria-busy=false]").wait_for()


def visit(page, url, view, **values):
    page.goto("about:blank")
    page.goto(f"{url}#/{view}?{urlencode(values)}")
    settled(page)
    return Map(page, "drawn.map")


def shown_command(page, index=-1):
    """The table that the page's command gives in a terminal."""
    return pd.DataFrame(run(page.locator(".commands pre").nth(index).text_content().removeprefix("actstore ")))


def answer(url, view, **values):
    return json.loads(requests.post(url.replace("/?", f"/views/{view}?"), json=values).text.splitlines()[-1])


@browsing
def test_the_overview_lists_datasets_hooks_columns_and_vectors(page, url, acts):
    visit(page, url, "overview")
    row = page.locator("tr", has_text="stories").first.inner_text()
    assert all(part in row for part in (f"{len(acts['stories']):,}", "resid_post", "genre, split", "from_end"))
    expect(page.locator("tr", has_text="summed")).to_contain_text("no rows")
    expect(page.locator("tr", has_text="fantasy")).to_contain_text(acts.vectors["fantasy"].origin)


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
def test_a_point_shows_its_whole_text_with_its_token_marked_and_as_text(page, url):
    drawn = visit(page, url, "map", dataset="stories", unit="token", where="sequence = 0")
    page.mouse.click(*drawn.pixel(10))
    expect(page.locator(".origin")).to_contain_text("stories, sequence 0, position 11")
    assert page.locator("p.text").text_content() == MARKUP
    assert page.locator("p.text").evaluate("p => [p.firstChild.data, p.children[0].textContent]") == [MARKUP[:10], "i"]
    assert page.locator("i, img").count() == 0


@browsing
def test_a_zoom_a_pin_and_a_region_survive_a_reload(page, url):
    drawn = visit(page, url, "map", dataset="stories")
    page.locator(".frame").press("ArrowRight")
    page.keyboard.press("+")
    page.get_by_text("Select all in view").press("Enter")
    expect(page.locator(".origin")).to_be_visible()
    before = drawn.get("range"), drawn.get("selected"), page.locator("p.text").text_content()
    assert 0 < len(before[1]) < 24
    page.reload()
    settled(page)
    np.testing.assert_allclose(drawn.get("range"), before[0], rtol=1e-6)
    assert (drawn.get("selected"), page.locator("p.text").text_content()) == before[1:]
    expect(page.locator(".passages li")).to_have_count(len(before[1]))
    page.get_by_label("Colour by").select_option("column:split")
    settled(page)
    assert drawn.get("selected") == before[1]


@browsing
def test_points_become_a_label_a_vector_and_steered_text(page, url, acts):
    drawn = visit(page, url, "map", dataset="stories", hook=HOOK)
    xs = np.array([drawn.pixel(index)[0] for index in range(24)])
    box, edge = page.locator(".plot").bounding_box(), np.sort(xs)[11:13].mean()
    left, top, bottom = box["x"] + 3, box["y"] + 3, box["y"] + box["height"] - 3
    page.get_by_role("button", name="Select", exact=True).click()
    drawn.drag([(left, top), (edge, top), (edge, bottom), (left, bottom)])
    expect(page.locator(".passages li")).to_have_count(12)

    page.get_by_label("Save the selected points").fill("genre")
    page.get_by_label("with the label").fill("the elf's")
    page.get_by_text("Save label").click()
    expect(page.get_by_role("alert")).to_contain_text("already has a column 'genre'. Choose another name")
    page.get_by_label("Save the selected points").fill("side")
    page.get_by_text("Save label").click()
    page.get_by_text("Make a vector from them").click()
    labelled = acts["stories[side = 'the elf''s']"].select(pool="mean")
    assert labelled.rows["sequence"].tolist() == np.flatnonzero(xs < edge).tolist()

    page.get_by_label("Name", exact=True).fill("fantasy")
    page.get_by_role("button", name="Make vector").click()
    expect(page.get_by_role("alert")).to_contain_text("--overwrite")
    page.get_by_label("Name", exact=True).fill("left")
    page.get_by_role("button", name="Make vector").click()
    expect(page.locator(".token")).to_have_count(60)
    rows = acts["stories"].select(pool="mean", hooks=HOOK).to_numpy()
    np.testing.assert_allclose(acts.vectors["left"][HOOK], rows[xs < edge].mean(0) - rows[xs > edge].mean(0), atol=1e-4)
    assert [float(one.get_attribute("title")) for one in page.locator(".token").all()[30:]] == pytest.approx(
        shown_command(page)["score"].tolist(), rel=1e-3
    )

    page.get_by_text("Steer with it").click()
    page.get_by_label("Prompt").fill("-- an elf")
    page.get_by_label("Prompt").press("Enter")
    expect(page.locator(".said")).to_have_count(4)
    said = page.locator(".said").evaluate_all("all => all.map(p => p.lastChild.data)")
    line = page.locator(".commands pre").text_content().replace("actstore steer", "steer --json")
    assert said == [text for pair in json.loads(printed(line)) for text in (pair["plain"], pair["steered"])]
    assert said[0] != said[1]


@browsing
def test_a_text_is_shaded_by_a_neuron_and_a_token_leads_to_its_neighbours(page, url, acts):
    visit(page, url, "read", dataset="stories", sequence=1, hook=HOOK, by="neuron", index=3)
    assert page.locator(".shaded").text_content().replace("·", "") == f"<|endoftext|>{THAI}"
    values, rows = acts["stories"].select(hooks=HOOK).to_numpy(), acts["stories"].rows
    own = rows.index[rows["sequence"] == 1]
    titles = [one.get_attribute("title") for one in page.locator(".row").all()]
    assert [float(title.split()[-1]) for title in titles[1:]] == pytest.approx(values[own[1:], 3].tolist(), rel=1e-3)
    assert titles[8].startswith(r"\xe0 ")

    page.locator(".row").nth(3).click()
    page.locator(".shaded").press("ArrowRight")
    page.reload()
    page.get_by_text("Find its nearest neighbours").click()
    expect(page.locator(".passages li")).to_have_count(20)
    units = values / np.linalg.norm(values, axis=1, keepdims=True)
    nearest = rows.assign(cosine=units @ units[own[4]]).query("position > 0").nlargest(20, "cosine")
    assert page.locator(".passages a").all_inner_texts() == [
        f"stories, sequence {row.sequence}, position {row.position}" for row in nearest.itertuples()
    ]


@browsing
@pytest.mark.parametrize(
    ("view", "values", "words"),
    [
        ("map", {"dataset": "stories", "where": "genre = 'none'"}, "0 are selected. Select more rows"),
        ("top", {"dataset": "stories", "where": "genre = 'none'"}, "loosen the filter"),
        ("map", {"dataset": "stories", "where": "genr = 1"}, "Did you mean 'genre'"),
        ("read", {"dataset": "stories", "sequence": 99}, "Choose one from 0 to 23"),
        ("read", {"dataset": MARKUP}, "has no dataset"),
    ],
)
def test_what_cannot_be_shown_is_explained(page, url, view, values, words):
    visit(page, url, view, **values)
    expect(page.get_by_role("alert")).to_contain_text(words)


@browsing
@pytest.mark.parametrize("dataset", ["stories", "lasts", "means"])
def test_every_view_fits_a_phone_for_each_kind_of_dataset(phone, url, dataset):
    for view in ("overview", "map", "read", "top", "vectors", "steer"):
        visit(phone, url, view, dataset=dataset)
        assert phone.get_by_role("alert").all_inner_texts() == []
        assert is_unclipped(phone), view


@browsing
def test_a_large_map_of_imported_rows_is_drawn_and_long_work_can_be_cancelled(page, tmp_path):
    put(tmp_path, random_rows(100_000))
    with exploring(tmp_path) as (server, url):
        drawn = visit(page, url, "map", sample=100_000)
        assert (drawn.get("points.x.length"), drawn.get("plot.data[0].type")) == (100_000, "scattergl")
        page.locator(".frame").press("ArrowUp")
        expect(page.locator("p.text")).to_contain_text("imported without texts")

        page.get_by_label("Method").select_option("tsne")
        expect(page.get_by_role("status")).to_contain_text("t-SNE")
        workers = psutil.Process(server.pid).children()
        page.get_by_text("Cancel").click()
        expect(page.get_by_role("status")).to_have_text("Cancelled.")
        assert psutil.wait_procs(workers, timeout=5)[0]
        visit(page, url, "read")
        expect(page.locator(".row")).to_have_count(1)


def test_a_store_that_cannot_be_written_is_explained(acts, tmp_path):
    store = shutil.copytree(acts.location, tmp_path / "acts")
    shutil.rmtree(store / "vectors")
    (store / "vectors").touch()  # permissions would not stop root
    with exploring(store) as (_, url):
        assert "perhaps because the store is read-only" in answer(url, "vector", name="new", dataset="web")["error"]


def test_only_its_own_page_is_answered(url):
    root, token = url.split("?token=")
    port = root.split(":")[2].strip("/")
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/", root)
    for method, path in [("GET", ""), ("GET", "explorer.js"), ("POST", "views/overview")]:

        def status(given=token, method=method, path=path, **headers):
            return requests.request(method, root + path, params={"token": given}, headers=headers, json={}).status_code

        assert [status(), status(Host="localhost:9", Origin="http://localhost:9")] == [200, 200]
        refused = [status(None), status(token[:-1]), status("é"), status(Host=f"example.com:{port}")]
        refused += [status(Host="localhost.example.com"), status(Origin="http://example.com"), status(Origin="null")]
        assert set(refused) == {403}


def test_a_request_that_the_page_would_not_make_is_refused(url):
    assert "no such view" in answer(url, "remove", name="web")["error"]
    assert "no such view" in answer(url, "overview", store="/")["error"]
    assert "cannot name a label" in answer(url, "label", points=[["web", 0, None]], column='a"b', value="c")["error"]
    assert requests.post(url.replace("/?", "/views/map?"), data="[1").status_code == 400


def test_a_port_that_is_taken_is_explained(acts, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        printed("explore", acts.location, "--no-browser", "--port", taken.getsockname()[1], status=1)
    assert "Choose another with --port" in capsys.readouterr().err


@pytest.mark.model
@pytest.mark.parametrize("keep", ["all", "last"])
def test_an_encoders_closing_token_is_read_after_the_text(tmp_path, keep):
    ax.extract_activations(tmp_path, ["Café 😀"], name="a", model="google-bert/bert-base-uncased", layers=1, keep=keep)
    pieces = shaded_text(Transcript(str(tmp_path), COMMANDS), dataset="a", sequence=0, hook=HOOK)["pieces"]
    shown = [piece["text"] or piece.get("token", "") for piece in pieces]
    assert "".join(shown).replace("␣", "").endswith("😀[SEP]")
