import ast
import pickle
import re
from pathlib import Path

import pytest

import actstore as ax
from actstore.commands.table import COMMANDS
from actstore.errors import SWITCHES, NotFoundError, UsageError, keeping_flags, spelled
from tests.typed import printed


@pytest.mark.parametrize(
    ("written", "in_python"),
    [
        ("Drop --keep-first, or pass --no-bos.", "Drop keep_first=True, or pass no_bos=True."),
        ("--strip must be true or false", "strip= must be true or false"),
        ("Use --layers, --limit or --keep last.", "Use layers=, limit= or keep='last'."),
        ("Recommended: --layers 6 --coefficient -2.5.", "Recommended: layers=6 coefficient=-2.5."),
        ("write --layers 0-3,7.", "write layers='0-3,7'."),
        ("as in --hooks blocks.1.hook_resid_post.", "as in hooks='blocks.1.hook_resid_post'."),
        ("Add --window T and -k 3 (or --seed).", "Add window=T and k=3 (or seed=)."),
        ("Use --where 'a --limit' or --sample", "Use where='a --limit' or sample="),
        ("Name the texts' column with --text-column.", "Name the texts' column with text_column=."),
        ("Save it with -o FILE, or draw it with --plot.", "Save it with .save(), or draw it with actstore.plot()."),
        ("Check --hook and --model, or --where --sample.", "Check hook= and model=, or where= sample=."),
    ],
)
def test_python_reads_keywords_where_a_command_reads_flags(written, in_python):
    assert str(UsageError(written)) == str(NotFoundError(written)) == spelled(in_python) == in_python
    assert ax.Result([], notes=[written]).notes == [in_python]
    with keeping_flags():
        assert ax.Result([], notes=[written]).notes == [written]
    with pytest.raises(UsageError) as raised, keeping_flags():
        raise pickle.loads(pickle.dumps(UsageError(written)))
    assert str(raised.value) == written


@pytest.mark.parametrize(
    "message",
    [
        "Run `actstore verify STORE --repair`.",
        "There is no column 'use --limit 3' or \"it's --strip\".",
        "'it\\'s \" --strip' is no name",
        "Cannot read my--limit or --limit.csv or a/--limit.",
        "-x stays",
        "This was cut: 'a --limit",
    ],
)
def test_what_is_not_one_of_our_options_stays(message):
    assert spelled(message) == message


def test_one_mistake_is_spelled_for_each_caller(store, capsys):
    with pytest.raises(UsageError, match="extract again with hooks='mlp_out'"):
        store["stories"].select(hooks="mlp_out")
    printed("query", store.location, "stories", "--hooks=mlp_out", status=1)
    assert "extract again with --hooks mlp_out" in capsys.readouterr().err


def test_every_switch_that_a_message_names_is_listed():
    options = {name: option for command in COMMANDS.values() for name, option in command.options.items()}
    files = Path(ax.__file__).parent.rglob("*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    texts = " ".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    named = {flag.replace("-", "_") for flag in re.findall(r"--([a-z][a-z-]+)", texts)} & set(options)
    switches = {name for name, option in options.items() if bool in option.types}
    assert named & switches <= SWITCHES, "add it to SWITCHES in actstore/errors.py"
    assert SWITCHES & set(options) <= switches
