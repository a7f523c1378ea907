"""What 1.0.0 wrote and answered, in `1.0.0/`. Never write those files again: every later release must agree with them.

`acts` is a store with its cache, `unfinished` has three extractions that were cut short, and `answers.json` is what
`program.py` gave, without timings. `tiny-gpt2` has random weights, and `surface.txt` lists the public names.
"""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import actstore as ax
from actstore import analyze
from tests.store.made_up import before_each_write

KEPT = Path(__file__).with_name("1.0.0")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(KEPT, tmp_path / "here"))
    return Path.cwd()


def assert_answers(answer, pinned, where):
    """A record may have gained fields. All else is the same, but for rounding."""
    if isinstance(pinned, dict):
        for name, value in pinned.items():
            assert name in answer, f"{where} lacks {name}"
            assert_answers(answer[name], value, f"{where}: {name}")
    elif isinstance(pinned, list):
        assert len(answer) == len(pinned), where
        for index, (one, other) in enumerate(zip(answer, pinned, strict=True)):
            assert_answers(one, other, f"{where}[{index}]")
    else:
        assert answer == (pytest.approx(pinned, rel=1e-3, abs=1e-4) if isinstance(pinned, float) else pinned), where


def test_the_program_gives_its_answers(folder):
    Path("answers.json").unlink()
    runpy.run_path("program.py")
    answers = json.loads(Path("answers.json").read_text().replace(f"{folder}/", ""))
    assert_answers(answers, json.loads((KEPT / "answers.json").read_text()), "answers")


def resume_with_the_same_command():
    options = {"model": "tiny-gpt2", "dtype": "float32", "shard_rows": 64}
    ax.extract_activations("unfinished", "stories.csv", name="stories", **options)
    ax.extract_activations("unfinished", "stories.csv", name="summed", keep="stats", layers=1, **options)


def resume_with_verify():
    ax.verify("unfinished", repair=True)


@pytest.mark.parametrize("resume", [resume_with_the_same_command, resume_with_verify])
def test_an_extraction_that_was_cut_short_resumes(resume):
    finished = {path.relative_to("unfinished").as_posix() for path in Path("unfinished/receipts").rglob("*.json")}
    assert not ax.open_store("unfinished").info().table["complete"].any()
    written = []
    with before_each_write(written.append):
        resume()
    assert not finished.intersection(written)
    resumed, whole = ax.open_store("unfinished"), ax.open_store("acts")["stories"]
    for hook in whole.hooks:
        expected = whole.select(hooks=hook).to_numpy()
        np.testing.assert_allclose(resumed["stories"].select(hooks=hook).to_numpy(), expected, atol=1e-4)
    cosines = [analyze.cosine(one).table["cosine"][0] for one in (resumed["summed"], whole.select(layers=1))]
    assert cosines[0] == pytest.approx(cosines[1], abs=1e-5)


@pytest.mark.parametrize(
    ("file", "label"), [("cosine.csv", "Mean pairwise cosine"), ("probe.json", "Held-out accuracy")]
)
def test_a_saved_result_still_plots(file, label):
    ax.plot(file, output="figure.svg")
    assert label in Path("figure.svg").read_text()
