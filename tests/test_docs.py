"""The manual's `python` and `sh` blocks run, each page in a new folder. A `text` block is not run."""

import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import actstore as ax
from actstore import analyze
from tests.conftest import save_tiny_model
from tests.typed import printed

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory, stories):
    """What the pages take for granted. A folder named gpt2 holds a narrow stand-in of twelve layers."""
    folder, random = tmp_path_factory.mktemp("reader"), np.random.default_rng(0)
    model = save_tiny_model(
        tmp_path_factory.mktemp("model") / "gpt2", n_layer=12, n_head=12, n_embd=48, n_positions=128
    )
    words = ["the", "rate", "of", "town", "council", "rose", "on", "Monday", "and", "rain"]
    with chdir(folder):
        Path("gpt2").symlink_to(model)
        stories.to_csv("stories.csv", index=False)
        pd.DataFrame({"text": [" ".join(random.choice(words, 24)) for _ in range(12)]}).to_csv("web.csv", index=False)
        for name in ("stories", "web"):
            ax.extract_activations("acts", f"{name}.csv", name=name, model="gpt2")
        store = ax.open_store("acts")
        training = store["stories[genre = 'fantasy' AND split = 'train']"]
        store.vectors["fantasy"] = analyze.feature_vector(training, baseline=store["web"])
    return folder


# format.md has tests of its own, against a kept store.
@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p) and p.name != "format.md"], ids=lambda page: page.name)
def test_a_pages_examples_run(page, readers_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(readers_folder, tmp_path / "here", symlinks=True))
    if page.name in ("README.md", "tutorial.md"):
        shutil.rmtree("acts")
    names = {"__name__": "page"}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            assert line.startswith("actstore ")
            printed(line.removeprefix("actstore "))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
