"""The manual's `python` and `sh` blocks run, each page in a new folder, and give what tests/manual.py expects.

A `text` block is not run.
"""

import itertools
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import actstore as ax
from actstore import analyze
from tests.conftest import save_tiny_model
from tests.manual import CHECKS
from tests.typed import run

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
        pd.DataFrame({"text": [" ".join(random.choice(words, 24))[:120] for _ in range(12)]}).to_csv(
            "web.csv", index=False
        )
        for name in ("stories", "web"):
            ax.extract_activations("acts", f"{name}.csv", name=name, model="gpt2")
        store = ax.open_store("acts")
        training = store["stories[genre = 'fantasy' AND split = 'train']"]
        store.vectors["fantasy"] = analyze.feature_vector(training, baseline=store["web"])
    return folder


# format.md has tests of its own, against a kept store.
@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p) and p.name != "format.md"], ids=lambda page: page.name)
def test_a_pages_examples_give_the_right_values(page, readers_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(readers_folder, tmp_path / "here", symlinks=True))
    if page.name in ("README.md", "tutorial.md"):
        shutil.rmtree("acts")
    names = {"__name__": "page"}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            check(page, code, names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            assert line.startswith("actstore ")
            words = shlex.split(line, comments=True)[1:]
            table = pd.DataFrame(run(shlex.join(words)))
            check_files(words, table)
            check(page, line, table)


def check(page, example, given):
    if page.name != "README.md":  # it makes its own vector
        for words in filter(example.__contains__, CHECKS):
            CHECKS[words](given)


def check_files(words, table):
    """Each file that a command names as an output is there, and a saved table is the printed one."""
    for option, name in itertools.pairwise(words):
        if option in ("-o", "--plot", "--predictions"):
            assert Path(name).stat().st_size
        if option == "-o" and name.endswith((".csv", ".json", ".parquet")) and "export" not in words:
            numbers = table.select_dtypes("number")
            saved = ax.Result.load(name).table[numbers.columns]
            np.testing.assert_allclose(saved.astype(float), numbers, rtol=1e-6)


def test_every_check_has_its_example():
    examples = [code.replace("\\\n", " ") for page in PAGES[1:] for _, code in blocks(page)]
    assert [words for words in CHECKS if not any(words in code for code in examples)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
