"""Whatever is typed for an option, the command uses that very value, or says what is wrong with that option."""

import math
import re
import shlex
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from operator import ge, gt, le
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from actstore.cli.main import main
from actstore.commands.table import COMMANDS, Command
from actstore.options import LARGEST_COUNT
from tests.cli.modes import TEMPLATE, is_drawn
from tests.clusters import contents
from tests.typed import run

GENERATING = "--layers 0 --max-new-tokens 2 --samples 2"
WORKING = {
    "extract": "acts stories.csv --name new --limit 3",
    "import": "acts rows.npy --name new --hook blocks.0.hook_resid_post --model tiny",
    "annotate": "acts stories stars.csv --on document --overwrite",
    "copy": "acts stories other --layers 1",
    "query": "acts stories --layers 1 --along fantasy --top 2",
    "analyze cosine": "acts stories --layers 1",
    "analyze spectrum": "acts stories --layers 1",
    "analyze reconstruction": "acts stories --fit stories --layers 1",
    "analyze tsne": "acts stories --layers 1 --max-points 6",
    "analyze pca": "acts stories --layers 1",
    "analyze norms": "acts stories --layers 1",
    "analyze features": "acts stories --layers 1",
    "analyze similarity": "acts stories",
    "analyze geometry": "acts windows --layers 1",
    "analyze contexts": "acts windows --by document --layers 1",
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
LEFT_OUT = ("workers", "address", "model", "other", "minus", "through", "decompose")

CASES = [
    (name, option.name, value)
    for name in WORKING
    for option in COMMANDS[name].options.values()
    if not option.positional and bool not in option.types and option.name not in LEFT_OUT
    if (name, option.name) != ("vector import", "neuron")  # it makes the file an SAE
    for value in (NUMBERS if option.bounds else TEXTS)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny, stories):
    with chdir(tmp_path_factory.mktemp("values")):
        (shutil.copytree(tiny, Path("tiny")) / "chat_template.jinja").write_text(TEMPLATE)
        stories.to_csv("stories.csv", index=False)
        np.save("rows.npy", np.ones((2, 32), "float32"))
        Path("stars.csv").write_text("document,stars\n0,5\n")
        run("extract acts stories.csv --name stories --model tiny")
        run("extract acts stories.csv --name windows --window 8")
        run("vector make acts fantasy --dataset \"stories[genre = 'fantasy']\" --baseline stories")
        return Path.cwd()


def ending(folder, name, *more):
    """The result or else None, and the last line on stderr. A refusal has left the store as it was."""
    results, run_command = [], Command.run

    def kept(*arguments):
        results.append(run_command(*arguments))
        return results[-1]

    with chdir(folder), redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors:
        shutil.copytree("acts", "kept")
        try:
            with mock.patch.object(Command, "run", kept), pytest.raises(SystemExit) as ended:
                main([*name.split(), *shlex.split(WORKING[name]), *more])
            assert bool(results) == (not ended.value.code)
            assert results or contents("acts") == contents("kept")
        finally:
            shutil.rmtree("acts")
            Path("kept").rename("acts")
    return (results or [None])[0], errors.getvalue().rstrip("\n").rpartition("\n")[2]


@pytest.mark.parametrize("name", list(WORKING))
def test_the_line_that_is_varied_works(folder, name):
    result, message = ending(folder, name)
    assert result is not None, message


def as_documented(option, text):
    """The numbers that a text stands for, or None if the option's range in the help rules it out."""
    try:
        numbers = [1, 2, 3] if text == "1-3" and option.repeats else [(float if float in option.types else int)(text)]
    except ValueError:
        return None
    rules = {"at least ": ge, "above ": gt, "at most ": le, r"Range: (?=[\d,.-]+ to)": ge, r"\d to ": le}
    for words, holds in rules.items():
        for limit in re.findall(words + r"(-?[\d,]*\d(?:\.\d+)?)", option.bounds):
            if not all(holds(number, float(limit.replace(",", ""))) for number in numbers):
                return None
    return numbers if all(isinstance(number, int) or math.isfinite(number) for number in numbers) else None


@pytest.mark.parametrize(
    ("name", "key", "text"), [case for case in CASES if is_drawn(case, 30)], ids=lambda word: ascii(word)[1:-1][:22]
)
def test_a_value_is_used_as_it_was_typed_or_refused_by_name(folder, name, key, text):
    option = COMMANDS[name].options[key]
    numbers = as_documented(option, text) if option.bounds else None
    result, message = ending(folder, name, option.flag, text)
    if result is None:
        assert message.startswith("actstore: ")
        assert is_about(message, option, text), message
    if option.bounds and numbers is None:
        assert re.search(f"{option.flag} (should|takes one value)", message), message
    elif result is not None and result.made_by:
        used = result.made_by["options"][key]
        last = (used if isinstance(used, list) else [used])[-len(numbers or [text]) :]
        assert last in (numbers or [text], [min(number, LARGEST_COUNT) for number in numbers or []])


def is_about(message, option, text):
    """Whether a message names the option or one that its help names, or quotes the value."""
    word = option.name.split("_")[0].removesuffix("s")
    quoted = [repr(text)[:20], *([text.strip()[:20]] if text.strip() else [])]
    flags = ["-o " if option.name == "output" else option.flag, *re.findall(r"--[a-z-]+", option.help)]
    is_too_long = len(text) > 64 and "fit in the context" in message
    return is_too_long or word in message.lower() or any(form in message for form in (*flags, *quoted))


@pytest.mark.parametrize("name", [name for name in WORKING if "seed" in COMMANDS[name].options])
def test_a_large_seed_is_used_whole(folder, name):
    sample = ["--sample=12"] * ("sample" in COMMANDS[name].options)
    small, refusal = ending(folder, name, "--seed=0", *sample)
    large, message = ending(folder, name, f"--seed={2**64}", *sample)
    if small is None:  # as position geometry takes no sample
        assert message == refusal
        assert "sample" in message
    else:
        assert large.made_by["options"]["seed"] == 2**64
        assert timeless(large) != timeless(small)


def timeless(result):
    return [{name: cell for name, cell in row.items() if "second" not in name} for row in result.records()]
