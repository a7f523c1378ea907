"""The explorer's server, and its views on every kind of store and screen."""

import re
import shutil
import socket

import psutil
import pytest
import requests
from playwright.sync_api import expect

import actstore as ax
from tests.browsers import MARKUP, is_unclipped
from tests.pages.exploring import HOOK, answer, answer_here, exploring, settled, visit
from tests.store.made_up import put, random_rows
from tests.typed import printed

browsing = pytest.mark.browser


@browsing
def test_the_overview_shows_each_dataset_with_a_picture_and_its_columns_values(page, url, acts):
    visit(page, url, "overview")
    card = page.get_by_label("stories", exact=True)
    assert all(part in card.inner_text() for part in (f"{len(acts['stories']):,} rows", "resid_post"))
    split = card.locator(".column", has_text="split")
    assert [line.split() for line in split.locator("li").all_inner_texts()] == [["train", "16"], ["test", "8"]]
    year = card.locator(".column", has_text="year")
    assert year.locator(".scale span").all_inner_texts() == ["1991", "2013"]
    assert sum(int(bar.get_attribute("title")) for bar in year.locator("i").all()) == 23
    assert card.locator("canvas").evaluate("c => c.getContext('2d').getImageData(0, 0, 999, 999).data.some(Boolean)")
    expect(page.get_by_label("summed", exact=True)).to_contain_text("no rows")
    expect(page.locator("tr", has_text="fantasy").first).to_contain_text(acts.vectors["fantasy"].origin)
    split.get_by_text("test").click()
    expect(page.locator(".legend [aria-pressed=true]")).to_have_text("test 8")


@browsing
@pytest.mark.parametrize(
    ("view", "values", "words"),
    [
        ("map", {"dataset": "stories", "where": "genre = 'none'"}, "passes the filter genre = 'none'. Change it"),
        ("top", {"dataset": "stories", "where": "genre = 'none'"}, "passes the filter genre = 'none'. Change it"),
        ("map", {"dataset": "stories", "where": "genr = 1"}, "Did you mean 'genre'"),
        ("map", {"dataset": "stories", "where": "role = 'user'"}, "Only conversations have roles"),
        ("read", {"dataset": "stories", "sequence": 99}, "Choose one from 0 to 23"),
        ("read", {"dataset": MARKUP}, "has no dataset"),
        ("map", {"dataset": "summed"}, "holds no rows"),
    ],
)
def test_what_cannot_be_shown_is_explained_in_the_pages_words(page, url, view, values, words):
    visit(page, url, view, **values)
    expect(page.get_by_role("alert")).to_contain_text(words)
    assert not re.search(r"--\w|“|=True|Python", page.get_by_role("alert").inner_text())


@browsing
def test_every_view_fits_a_phone_for_each_kind_of_dataset(phone, url):
    places = [(view, {}) for view in ("overview", "features", "vectors", "steer")]
    places += [(view, {"dataset": name}) for name in ("stories", "lasts", "means") for view in ("map", "read", "top")]
    for view, values in places:
        visit(phone, url, view, **values)
        assert phone.locator(".error").all_inner_texts() == []
        assert is_unclipped(phone), view


@browsing
def test_only_layers_that_the_vector_has_are_offered(page, url):
    for view, values in [
        ("top", {}),
        ("read", {}),
        ("vectors", {"vector": "shallow"}),
        ("steer", {"vector": "shallow"}),
    ]:
        visit(page, url, view, by="vector:shallow", hook=HOOK, **values)
        assert page.locator("[name=hook] option").all_inner_texts() == ["resid_post 0"]
        assert page.get_by_role("alert").count() == 0
    visit(page, url, "map", hook=HOOK)
    assert "score along shallow" not in page.get_by_label("Colour by").inner_text()


@browsing
def test_imported_rows_offer_what_works_and_200000_are_drawn_and_long_work_can_be_cancelled(page, tmp_path):
    put(tmp_path, random_rows(200_000))
    with exploring(tmp_path) as (server, url):
        drawn = visit(page, url, "map", sample=200_000, unit="token")
        assert page.get_by_label("Each point is").locator("option").all_inner_texts() == ["a stored row"]
        assert drawn.get("points.x.length") == 200_000
        assert 0.2 < drawn.painted()[..., 3].astype(bool).mean() < 0.8
        assert page.get_by_role("link", name="Steer").count() == 0
        page.locator(".frame").press("ArrowUp")
        expect(page.locator("p.text")).to_contain_text("imported without texts")

        page.get_by_label("Method").focus()
        page.get_by_label("Method").select_option("tsne")
        expect(page.get_by_role("status")).to_contain_text("t-SNE")
        workers = psutil.Process(server.pid).children()
        page.get_by_text("Cancel").click()
        expect(page.get_by_role("status")).to_have_text("Cancelled.")
        expect(page.get_by_label("Method")).to_be_focused()
        expect(page.locator(".frame")).to_be_visible()
        assert psutil.wait_procs(workers, timeout=10)[0]
        for view in ("overview", "top", "vectors", "read"):
            visit(page, url, view)
            assert page.locator(".error").all_inner_texts() == []
        expect(page.locator(".row")).to_have_count(1)


@browsing
def test_a_store_in_a_bucket_is_mapped_read_and_labelled(page, bucket, tiny, stories):
    ax.extract_activations(bucket, stories, name="stories", model=tiny)
    with exploring(bucket) as (_, url):
        visit(page, url, "map", search="dragon")
        page.get_by_label("Label", exact=True).fill("dragons")
        page.get_by_text("Save label").click()
        expect(page.locator(".legend")).to_contain_text("dragons")
        settled(page)
        for view in ("overview", "read", "top"):
            visit(page, url, view)
            assert page.locator(".error").all_inner_texts() == []
    labels = ax.open_store(bucket)["stories"].select(pool="last").rows["cluster"]
    assert labels.notna().tolist() == stories["text"].str.contains("dragon").tolist()


def test_a_store_that_cannot_be_written_is_explained(acts, tmp_path):
    store = shutil.copytree(acts.location, tmp_path / "acts")
    shutil.rmtree(store / "vectors")
    (store / "vectors").touch()  # permissions would not stop root
    refusal = answer_here(store, "vector", name="new", rows={"dataset": "web"}, method="mean")
    assert "perhaps because the store is read-only" in refusal["error"]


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
    labelling = {"dataset": "web", "points": [["web", 0, None]], "value": "c"}
    assert "cannot name a label" in answer(url, "label", column='a"b', **labelling)["error"]
    assert requests.post(url.replace("/?", "/views/map?"), data="[1").status_code == 400


def test_a_port_that_is_taken_is_explained(acts, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        printed("explore", acts.location, "--no-browser", "--port", taken.getsockname()[1], status=1)
    assert "Choose another with --port" in capsys.readouterr().err
