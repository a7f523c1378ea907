"""No option is ignored: in every mode of every command, each option changes the outcome or is refused.

The cases come from the table of commands and from modes.py. A seeded few of them run by default, and all of them with
ACTSTORE_THOROUGH=1.
"""

import functools
import hashlib
import io
import itertools
import json
import os
import shlex
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

import actstore as ax
from actstore.cli.main import main
from actstore.commands.table import COMMANDS, STEPS
from actstore.options import options_of
from tests.cli.modes import MODES, PARTNERS, THOROUGH, is_drawn, make_files, values_to_try

# These say where work runs, and a job gives them to all its steps. They have to reach Ray in one mode.
PLACES = {"workers": [2], "address": ["127.0.0.1:1"]}
_OF_WINDOWS = ("analyze geometry", "analyze contexts")
# These may be refused in every mode: there is no GPU, a store has one model, and a window needs all its rows.
MAY_NEVER_WORK = {"device", "model", "store", *itertools.product(_OF_WINDOWS, ("pool", "per", "sample", "seed"))}
# These cannot show here.
UNSEEN = {
    *((command, "keep_massive") for command in ("analyze norms", *_OF_WINDOWS)),  # they never drop those rows
    ("steer", "precision"),  # rounding seldom changes a token
    ("sweep", "max_perplexity_ratio"),  # on a random model, no setting is recommended
}
# What these ask for may hold already. They have to work in one mode.
MAY_IDLE = {
    "overwrite",  # there is nothing to replace
    "store",  # the other store has the same texts
    ("extract", "chats", "no_bos"),  # this template writes none
    ("extract", "statistics", "columns"),  # statistics have no columns, and are always float64
    ("extract", "statistics", "dtype"),
    ("extract", "more hooks", "text_column"),  # a column that was found by itself is not on record to compare with
    ("query", "keep_first"),  # a listing has position 0, and the best rows may not
    ("query", "keep_massive"),
    *(("query", "listing", name) for name in ("hooks", "layers", "center_rows")),  # of the values that -o can save
}


class Refused(str):
    """The outcome of a command that ended with this message."""


class ReachedRay(BaseException):
    pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny, other_tiny, stories):
    """Commands run in `here`, and what they change is put back from `kept`."""
    folder = tmp_path_factory.mktemp("options")
    (folder / "here").mkdir()
    with chdir(folder / "here"):
        make_files(tiny, other_tiny, stories)
    shutil.copytree(folder / "here", folder / "kept", copy_function=os.link)
    return folder


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    from actstore.runtime.session import ray_session

    def session(workers, address):
        if workers or address:
            raise ReachedRay
        return ray_session(None, None)

    monkeypatch.setattr("actstore.runtime.executor.ray_session", session)


def on_the_command_line(command, values):
    _, *words = shlex.split(COMMANDS[command].line(values))
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors, pytest.raises(SystemExit):
        main([*words, "--json"])
    if not output.getvalue():
        raise ax.ActstoreError(errors.getvalue().splitlines()[-1])
    return json.loads(output.getvalue())


def in_a_job(command, values):
    Path("job.yaml").write_text(json.dumps({"steps": [{command: values}]}))
    try:
        with redirect_stderr(io.StringIO()):
            return json.loads(ax.run_job("job.yaml").details["results"][0].to_json())
    finally:
        Path("job.yaml").unlink()


def in_python(command, values):
    """Call the function as the Python reference says: with objects, and with rows picked on the selections."""
    function, values = COMMANDS[command].function, dict(values)
    parameters = options_of(function)
    picking = {name: value for name, value in values.items() if name in options_of(ax.Selection.select)}
    picking = {name: value for name, value in picking.items() if name not in parameters and name != "name"}
    if "sample" in picking and "seed" in values:  # on the command line, one seed serves both
        picking["seed"] = values["seed"]
    for name in picking:
        if tuple in COMMANDS[command].options[name].origins:
            picking[name] = ax.open_store(picking[name][0])[picking[name][1]]

    def selection(store, name):
        return ax.open_store(store)[name].select(**picking, name=name)

    def argument(name, value):
        types, is_pair = parameters[name].types, tuple in COMMANDS[command].options[name].origins
        if ax.Store in types:
            return ax.open_store(value)
        if ax.Selection in types and is_pair:
            return selection(*value)
        if ax.Selection in types:
            make = functools.partial(selection, values["store"])
        elif ax.Vector in types and not parameters[name].is_path and str not in types:
            make = ax.open_store(values["store"]).vectors.__getitem__
        elif parameters[name].is_path and isinstance(value, str | list):
            make = Path
        else:
            return value
        return list(map(make, value)) if isinstance(value, list) else make(value)

    with redirect_stderr(io.StringIO()):
        result = function(**{name: argument(name, value) for name, value in values.items() if name in parameters})
    if "output" in parameters:
        return [{"output": values["output"]}]
    if "output" in values:
        result.save(values["output"])
    if "plot" in values:
        ax.plot(result, output=values["plot"], figure=values.get("figure"))
    return json.loads(result.to_json())


def outcome(folder, way, command, values):
    """The table and all that was written, or the refusal. A refusal must have written nothing."""
    with chdir(folder / "here"):
        refusal, before = None, identities()
        try:
            records = way(command, values)
        except ReachedRay:
            records = [{"reached": "Ray"}]
        except ax.ActstoreError as error:
            refusal = Refused(error)
        finally:
            after = identities()
            changed = sorted(Path(name) for name in before.keys() | after.keys() if before.get(name) != after.get(name))
            try:
                contents = written(changed)
            finally:
                restore(folder / "kept", changed)
    if refusal is not None:
        assert not contents, f"{values} wrote something, and then was refused: {refusal}"
        return refusal
    return json.dumps([without_times(records), contents], default=str).replace(f"{folder / 'here'}/", "")


def identities():
    """Of every file. A file is only ever replaced whole, and the kept link stops its number from being used again."""
    found, folders = {}, ["."]
    while folders:
        for entry in os.scandir(folders.pop()):
            if entry.is_dir():
                folders.append(entry.path)
            else:
                found[entry.path] = entry.inode()
    return found


def restore(kept, changed):
    for path in changed:
        path.unlink(missing_ok=True)
        if (kept / path).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.hardlink_to(kept / path)
    for path in changed:
        for parent in path.parents[:-1]:
            if not (kept / parent).exists():
                shutil.rmtree(parent, ignore_errors=True)


def written(changed):
    """What these files now hold. A dataset is told by what it gives, since its records repeat the options."""
    contents = {}
    for path in changed:
        if path.name.startswith(".") or {"cache", "jobs", "index"} & set(path.parts):
            continue
        if not path.exists():
            contents[str(path)] = "gone"
        elif len(path.parts) == 1:
            contents[path.name] = file_contents(path)
        elif path.parts[1] == "vectors":
            vector = ax.open_store(path.parts[0]).vectors[path.stem]
            contents[str(path)] = {hook: vector[hook].round(6).tolist() for hook in vector.hooks}
        elif path.parts[1] in ("catalog", "data") and (key := f"{path.parts[0]}/{path.parts[2]}") not in contents:
            contents[key] = dataset_contents(ax.open_store(path.parts[0]), path.parts[2])
    return contents


def file_contents(path):
    if path.suffix in (".csv", ".json", ".parquet"):
        return without_times(ax.Result.load(path).records())
    return hashlib.sha256(path.read_bytes()).hexdigest()


def without_times(records):
    return [{name: cell for name, cell in row.items() if "second" not in name} for row in records]


def dataset_contents(store, name):
    dataset, (about,) = store[name], [row for row in store.info().records() if row["dataset"] == name]
    if not about["complete"]:
        return about
    if about["keep"] == "stats":
        return [about, ax.analyze.cosine(dataset).records()]
    values = [hashlib.sha256(dataset.select(hooks=hook).to_numpy().tobytes()).hexdigest() for hook in dataset.hooks]
    return [about, dataset.rows.to_json(), values]


def base(command, mode):
    return ({"store": "acts"} if "store" in COMMANDS[command].options else {}) | MODES[command][mode]


@functools.cache
def base_outcome(folder, command, mode, *more):
    result = outcome(folder, on_the_command_line, command, base(command, mode) | dict(more))
    assert not isinstance(result, Refused), f"The mode {mode!r} of {command} does not work: {result}"
    return result


def effect(folder, command, mode, name):
    """What an option does in a mode, and the values that show it."""
    other = PARTNERS.get(name, ("", None))
    partner = [other] if other[0] in COMMANDS[command].options and other[0] not in MODES[command][mode] else []
    values = base(command, mode) | dict(partner)
    if partner and isinstance(refusal := outcome(folder, on_the_command_line, command, values), Refused):
        return "refused", values, refusal
    before, found = base_outcome(folder, command, mode, *partner), []
    for value in PLACES.get(name) or values_to_try(command, name, values):
        given = values | {name: value}
        after = outcome(folder, on_the_command_line, command, given)
        # To leave out a switch that the mode needs is to show its effect.
        is_refusal = isinstance(after, Refused) and value is not False
        found.append(("refused" if is_refusal else "ignored" if after == before else "changes", given, after))
        if found[-1][0] == "changes":
            return found[-1]
    # Among choices, one may be what `auto` comes to here. Any other value that is accepted has to act.
    order = ["refused", "ignored"] if COMMANDS[command].options[name].default == "auto" else ["ignored", "refused"]
    return min(found, key=lambda one: order.index(one[0]))


def has_values(command, mode, name):
    return name in PLACES or bool(values_to_try(command, name, base(command, mode)))


CASES = [(command, name) for command in MODES for name in COMMANDS[command].options if is_drawn((command, name), 16)]


def test_every_command_has_a_mode_and_every_option_a_value():
    assert set(MODES) == set(STEPS) - {"demo"}
    for command in MODES:
        for name in COMMANDS[command].options:
            assert any(has_values(command, mode, name) for mode in MODES[command])


@pytest.mark.parametrize(("command", "name"), CASES, ids=map(" --".join, CASES))
def test_an_option_changes_the_outcome_or_is_refused_and_all_three_ways_agree(folder, command, name):
    effects = {mode: effect(folder, command, mode, name) for mode in MODES[command] if has_values(command, mode, name)}
    ignoring = [mode for mode, (what, _, _) in effects.items() if what == "ignored"]
    ignoring = [
        mode for mode in ignoring if not {name, (command, name), (command, mode, name)} & {*MAY_IDLE, *UNSEEN, *PLACES}
    ]
    assert not ignoring, f"It is ignored in {[effects[mode][1] for mode in ignoring]}"
    if not {name, (command, name)} & {*MAY_NEVER_WORK, *UNSEEN}:
        refusals = {str(after) for what, _, after in effects.values() if what == "refused"}
        assert "changes" in [what for what, _, _ in effects.values()], f"It works in no mode: {refusals}"
    if name in PLACES:
        return
    shown = sorted(effects.values(), key=lambda one: one[0])  # those that change come first
    for _, values, expected in shown if THOROUGH else shown[:1]:
        for way in (in_a_job, in_python):
            got = outcome(folder, way, command, values)
            if isinstance(expected, Refused):
                assert isinstance(got, Refused) or (
                    way is in_python and name not in options_of(COMMANDS[command].function)
                ), (way.__name__, values, expected)
            else:
                assert got == expected, (way.__name__, values)
