"""The report and the t-SNE page, in a real browser."""

import json
import shutil

import pytest

import actstore as ax
from actstore import analyze
from actstore.pages import reports
from actstore.store.reader import Reader

MARKUP = '</script><img src=x onerror="document.title=1"> &amp; {{7*7}}'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def acts(tmp_path_factory, tiny, stories):
    folder = tmp_path_factory.mktemp("acts")
    odd = stories.assign(text=[MARKUP, *stories["text"][1:]], genre=stories["genre"].replace("sports", "<i>sports"))
    ax.extract_activations(folder, odd, name="stories", model=tiny)
    ax.extract_activations(folder, stories, name="windows", window=8)
    store = ax.open_store(folder)
    store.vectors["fantasy"] = analyze.feature_vector(store["stories[genre <> '<i>sports']"], baseline=store["stories"])
    return store


@pytest.fixture(scope="module")
def report(acts, tmp_path_factory):
    file = tmp_path_factory.mktemp("report") / "report.html"
    ax.report(acts, output=file)
    return file


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser):
    """A test fails if its page raises an error, or asks for anything but its own file."""
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


def hover(page, text):
    """Point at where the data says that the chosen layer has this text, and return what the page then shows."""
    root = page.locator(".map").first
    data = json.loads(root.locator("script").text_content())
    drawn = data["maps"][root.locator(".layer").evaluate("select => select.selectedIndex")]
    at = drawn["points"].index(data["texts"].index(text))
    x, y = ((drawn[axis][at] - min(drawn[axis])) / (max(drawn[axis]) - min(drawn[axis])) for axis in "xy")
    side = root.locator("canvas").evaluate("canvas => canvas.clientWidth")
    root.locator("canvas").hover(position={"x": 14 + (side - 28) * x, "y": side - 14 - (side - 28) * y})
    return root.locator(".text").text_content()


@pytest.mark.browser
def test_the_report_has_every_section_and_its_pictures_load(page, report, acts):
    page.goto(report.as_uri())
    sections = ["Datasets", "Cosine bias", "Spectra", "t-SNE", "Geometry", "Vectors"]
    assert page.locator("h2").all_text_contents() == sections
    assert page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth > 0)") == [True] * 3
    tokens = analyze.nearest_tokens(acts.vectors["fantasy"]).table
    assert page.locator(".token").count() == len(tokens)


@pytest.mark.browser
def test_hovering_shows_the_text_in_the_layer_that_is_picked(page, report, stories):
    page.goto(report.as_uri())
    pictures = set()
    for layer in ("resid_post 0", "resid_post 1"):
        page.locator(".layer").select_option(layer)
        assert [hover(page, text) for text in stories["text"][1:4]] == list(stories["text"][1:4])
        pictures.add(page.locator("canvas").screenshot())
    assert len(pictures) == 2
    page.locator("canvas").press("ArrowRight")
    assert page.locator(".text").text_content() == stories["text"][4]


@pytest.mark.browser
def test_users_text_stays_text(page, report):
    page.goto(report.as_uri())
    assert hover(page, MARKUP) == MARKUP
    assert "<i>sports" in page.locator(".legend").text_content()
    assert "<i>sports" in page.locator("h3").last.text_content()
    assert page.locator("i, img[src=x]").count() == 0


@pytest.mark.browser
def test_the_report_fits_a_narrow_screen(page, report, stories):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(report.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert hover(page, stories["text"][2]) == stories["text"][2]


@pytest.mark.browser
def test_a_maps_own_page_shows_texts(page, acts, tmp_path):
    ax.plot(analyze.tsne(acts["stories"].select(layers=1), color="genre"), output=tmp_path / "map.html")
    page.goto((tmp_path / "map.html").as_uri())
    assert hover(page, MARKUP) == MARKUP


def test_a_large_dataset_is_sampled_unless_its_statistics_are_cached(store, tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "SAMPLE_ROWS", 200)
    ax.report(store, output=tmp_path / "first.html", layers=1)
    assert (tmp_path / "first.html").read_text().count("from about 200 of its") == 2

    analyze.spectrum(store["stories"])
    blocks, pools = Reader.blocks, []
    monkeypatch.setattr(Reader, "blocks", lambda self, *rest: pools.append(self.view.pool) or blocks(self, *rest))
    ax.report(store, output=tmp_path / "second.html", layers=1)
    assert "from about" not in (tmp_path / "second.html").read_text()
    assert set(pools) == {"mean"}  # the map's rows alone


def test_what_a_store_cannot_answer_is_left_out_with_the_reason(tiny, tmp_path):
    ax.extract_activations(tmp_path / "acts", ["one", "three"], name="few", model=tiny)
    ax.extract_activations(tmp_path / "acts", ["some more"], name="summed", keep="stats")
    ax.report(ax.open_store(tmp_path / "acts"), output=tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert "Left out. t-SNE needs 5 rows" in text
    assert text.count("<img") == 2


def test_a_dataset_without_the_layers_is_left_out(store, tmp_path):
    ax.extract_activations(store, ["one"], name="shallow", layers=0)
    ax.report(store, output=tmp_path / "report.html", layers=1)
    assert "shallow lacks these layers" in (tmp_path / "report.html").read_text()
    with pytest.raises(ax.ActstoreError, match="has no layer 7"):
        ax.report(store, output=tmp_path / "report.html", layers=7)
