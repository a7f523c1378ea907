"""Whatever is typed for an option, the command answers or explains. It never ends in a traceback."""

import shlex
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from actstore.cli.main import main
from actstore.commands.table import COMMANDS
from tests.typed import run

GENERATING = "--layers 0 --max-new-tokens 2 --samples 2"
WORKING = {
    "extract": "acts stories.csv --name new --limit 3",
    "import": "acts rows.npy --name new --hook blocks.0.hook_resid_post",
    "annotate": "acts stories stars.csv --on document --overwrite",
    "copy": "acts stories other --layers 1",
    "query": "acts stories --layers 1 --along fantasy --top 2",
    "analyze cosine": "acts stories --layers 1",
    "analyze spectrum": "acts stories --layers 1",
    "analyze reconstruction": "acts stories --fit stories --layers 1",
    "analyze tsne": "acts stories --layers 1 --max-points 6",
    "analyze pca": "acts stories --layers 1",
    "analyze norms": "acts stories --layers 1",
    "analyze similarity": "acts stories",
    "analyze geometry": "acts windows --layers 1",
    "analyze contexts": "acts windows --by genre --layers 1",
    "analyze heads": "--model tiny --samples 1",
    "analyze attention": "elf --heads 0.1 --model tiny",
    "vector make": "acts new --dataset stories --layers 1",
    "vector tokens": "acts fantasy",
    "vector import": "acts new rows.npy --hook resid_post",
    "vector export": "acts fantasy -o new.npy",
    "steer": f"acts fantasy elf {GENERATING}",
    "sweep": f"acts fantasy --coefficients 1 {GENERATING}",
    "classify": "acts fantasy stories --layers 1",
    "probe": "acts stories --label genre --layers 1 --folds 2",
}
NUMBERS = ["0", "-1", "1", "2.5", str(2**32), str(2**63), str(10**20), "9" * 5000, "1e308", "5e-324", "nan", "1-3", ""]
TEXTS = [
    "",
    " ",
    ",",
    "*",
    "[",
    "'",
    "{0}",
    "0",
    "9" * 30,
    "text",
    "token",
    "stories",
    "\n",
    "\udcff",
    "x" * 5000,
]
# These start processes or name other machines and models. Their own tests give them bad values.
LEFT_OUT = ("workers", "address", "model", "other")

CASES = [
    (name, option.flag, value)
    for name in WORKING
    for option in COMMANDS[name].options.values()
    if not option.positional and bool not in option.types and option.name not in LEFT_OUT
    for value in (NUMBERS if option.bounds else TEXTS)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny, stories):
    with chdir(tmp_path_factory.mktemp("values")):
        Path("tiny").symlink_to(tiny)
        stories.to_csv("stories.csv", index=False)
        np.save("rows.npy", np.ones((2, 32), "float32"))
        Path("stars.csv").write_text("document,stars\n0,5\n")
        run(f"extract acts stories.csv --name stories --model {tiny}")
        run("extract acts stories.csv --name windows --window 8")
        run("vector make acts fantasy --dataset \"stories[genre = 'fantasy']\" --baseline stories")
        return Path.cwd()


def ending(folder, name, *more):
    """The exit status, and what was written to stderr."""
    with chdir(folder), redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors:
        shutil.copytree("acts", "kept")
        try:
            with pytest.raises(SystemExit) as ended:
                main([*name.split(), *shlex.split(WORKING[name]), *more])
        finally:
            shutil.rmtree("acts")
            Path("kept").rename("acts")
    return ended.value.code or 0, errors.getvalue()


@settings(max_examples=150)
@given(st.sampled_from(CASES))
def test_no_value_of_an_option_gives_a_traceback(folder, case):
    status, errors = ending(folder, *case)
    assert status == 0 or (status in (1, 2) and errors.splitlines()[-1].startswith("actstore: "))


@pytest.mark.parametrize("name", [name for name in WORKING if "seed" in COMMANDS[name].options])
def test_a_large_seed_works(folder, name):
    assert (
        ending(folder, name, "--seed", str(10**20), *["--sample=1000"] * ("sample" in COMMANDS[name].options))[0] == 0
    )
