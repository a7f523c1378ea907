import pickle
import re
from pathlib import Path

import pytest

import actstore as ax
from actstore.commands.table import COMMANDS
from actstore.errors import NotFoundError, UsageError, flag, speaking_to
from actstore.notes import note
from actstore.options import checked, options_of
from tests.typed import printed


@pytest.mark.parametrize(
    ("option", "terminal", "python", "page"),
    [
        (("keep_first", True), "--keep-first", "`keep_first=True`", "“keep first”"),
        (("layers",), "--layers", "`layers`", "“layers”"),
        (("keep", "last"), "--keep last", "`keep='last'`", "“keep: last”"),
        (("coefficient", -2.5), "--coefficient -2.5", "`coefficient=-2.5`", "“coefficient: -2.5”"),
        (("window", "T"), "--window T", "`window=T`", "“window: T”"),
        (("k", 3), "-k 3", "`k=3`", "“k: 3”"),
        (("where", "a = 'b'"), "--where \"a = 'b'\"", "`where=\"a = 'b'\"`", "“where: a = 'b'”"),
        (("where", "$(x)"), "--where '$(x)'", "`where='$(x)'`", "“where: $(x)”"),
        (("output", "FILE"), "-o FILE", "`.save()`", "“output: FILE”"),
    ],
)
def test_each_audience_reads_an_option_as_it_would_write_it(option, terminal, python, page):
    message = f"Use {flag(*option)}."
    assert str(UsageError(message)) == str(NotFoundError(message)) == f"Use {python}."
    pickled = pickle.dumps(UsageError(message))
    for audience, expected in {"terminal": terminal, "python": python, "page": page}.items():
        with speaking_to(audience):
            assert ax.Result([], notes=[message]).notes == [f"Use {expected}."]
        with pytest.raises(UsageError) as raised, speaking_to(audience):
            raise pickle.loads(pickled)
        assert str(raised.value) == f"Use {expected}."


def test_a_message_never_changes_the_words_of_a_user():
    with pytest.raises(UsageError, match=r"no store at runs -o 2 --layers 3\."):
        ax.open_store("runs -o 2 --layers 3")


def test_one_mistake_is_worded_for_each_caller(store, capsys):
    with pytest.raises(UsageError, match="extract again with `hooks='mlp_out'`"):
        store["stories"].select(hooks="mlp_out")
    printed("query", store.location, "stories", "--hooks=mlp_out", status=1)
    assert "extract again with --hooks mlp_out" in capsys.readouterr().err


def test_every_option_that_a_message_names_exists():
    known = {"json", *options_of(ax.Selection.batches), *(name for one in COMMANDS.values() for name in one.options)}
    source = "".join(file.read_text(encoding="utf-8") for file in Path(ax.__file__).parent.rglob("*.py"))
    named = set(re.findall(r"""\bflag\(['"](\w+)""", source))
    assert len(named) > 50
    assert named - known == set()


def test_a_note_joins_the_result_that_is_being_made_unless_it_cannot_wait(capsys):
    @checked
    def work(fails: bool = False) -> ax.Result:
        note("later")
        note("now", at_once=True)
        assert capsys.readouterr().err == "now\n"
        if fails:
            raise UsageError("no")
        return ax.Result([], notes=["own"])

    assert work().notes == ["own", "later"]
    with pytest.raises(UsageError):
        work(fails=True)
    assert capsys.readouterr().err == "later\n"
