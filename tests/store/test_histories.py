"""Random histories of a store, with kills, held against plain_store.py.

ACTSTORE_HISTORIES=500 runs that many, and new ones each time.
"""

import contextlib
import functools
import itertools
import os
import tempfile
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, event, note, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import actstore as ax
from actstore import analyze
from actstore.errors import IncompleteError, UsageError
from actstore.storage.opening import Folder
from actstore.vectors import Origin
from tests.store import plain_store as plain
from tests.store.plain_store import HOOKS, RefusedError

LONG = 1234567890123456789
CELLS = {
    "whole": [0, 1, 2, 10],
    "long": [LONG, LONG + 1, LONG + 2, 7],
    "fractions": [0.5, 2.0, 10.25],
    "whole floats": [7.0, 2.0],
    "flags": [True, False],
    "text": ["x", "y", "10", "007"],
    "empty": [],
}
RENAMED = {"row": "input_row", "Dataset": "input_Dataset"}
OF_TOKENS = ["position", "from_end", "tag", "pooled"]
# The column that each reads, the kinds of cell that it suits, and which cells pass
FILTERS = {
    "rating > 1": ("rating", {int, float}, lambda cell: cell is not None and cell > 1),
    "rating IS NULL": ("rating", {int, float, bool, str}, lambda cell: cell is None),
    "NOT rating": ("rating", {bool}, lambda cell: cell is False),
    "rating != 'x'": ("rating", {str}, lambda cell: cell not in (None, "x")),
    f"id != {LONG + 1}": ("id", {int}, lambda cell: cell not in (None, LONG + 1)),
    "extra IS NOT NULL": ("extra", {int, float, bool, str}, lambda cell: cell is not None),
    "input_row < 2": ("input_row", {int}, lambda cell: cell is not None and cell < 2),
    "sequence != 1": ("sequence", {int}, lambda cell: cell != 1),
    "document % 2 = 0": ("document", {int}, lambda cell: cell % 2 == 0),
    "dataset != 'a'": ("dataset", {str}, lambda cell: cell != "a"),
    "position != 2": ("position", {int}, lambda cell: cell != 2),
    "from_end < 3": ("from_end", {int}, lambda cell: cell < 3),
    "tag IS NULL": ("tag", {int, float, bool, str}, lambda cell: cell is None),
    "pooled >= 1": ("pooled", {int, float}, lambda cell: cell is not None and cell >= 1),
}
TEXTS = ["an elf", "x", "", "10-0, said the coach", "wizard " * 10, "goal"]  # one is blank, and one is split
PLACES = list(itertools.product(["acts", "other"], "abc"))


class Killed(BaseException):
    pass


class Killer:
    """Lets some writes and deletions of single files happen, and then none from the threads of that command."""

    def __init__(self):
        self._left, self._counted, self._dead, self._lock = None, "", set(), threading.RLock()
        self.refused = []  # what the last command was kept from doing, and to which key

    def patches(self):
        def guarded(original):
            def method(storage, key, *rest):
                with self._lock:
                    for below in storage.keys(key) if key.endswith("/") else ():
                        storage.delete(key + below)
                    if self._left is not None and self._counted in key:
                        self._left -= 1
                    if (self._left or 0) < 0 or threading.current_thread() in self._dead:
                        self.refused.append((original.__name__, key))
                        raise Killed
                    return original(storage, key, *rest)

            return method

        return [
            mock.patch.object(Folder, name, guarded(getattr(Folder, name))) for name in ("write", "create", "delete")
        ]

    def run(self, command, writes, counted):
        """Whether the command ran to its end. Only the keys that hold `counted` count as writes."""
        self.refused = []
        before, self._left, self._counted = set(threading.enumerate()), writes, counted
        try:
            command()
        except Killed:
            with self._lock:
                self._dead |= set(threading.enumerate()) - before
            return False
        finally:
            self._left = None
        return True


@dataclass(frozen=True)
class Held:
    rows: pd.DataFrame
    first: pd.DataFrame  # as it was made
    is_imported: bool
    labelled: frozenset = frozenset()


def cells(frame, name):
    """With their types, since True == 1 == 1.0."""
    return [(None, None) if pd.isna(cell) else (type(cell), cell) for cell in frame[name].tolist()]


@functools.cache
def token_rows(model, text):
    """For each sequence of a text, each hook's rows, from transformers itself."""
    import torch
    from transformers import AutoTokenizer, GPT2Model

    network, ids = GPT2Model.from_pretrained(model), AutoTokenizer.from_pretrained(model)(text).input_ids
    network.ln_f = torch.nn.Identity()
    with torch.no_grad():
        passes = (torch.tensor([[256, *ids[start : start + 63]]]) for start in range(0, len(ids), 63))
        return [
            [rows[0].numpy() for rows in network(one, output_hidden_states=True).hidden_states[1:]] for one in passes
        ]


class Histories(RuleBasedStateMachine):
    model = None

    def __init__(self):
        super().__init__()
        self.stack, self.killer = contextlib.ExitStack(), Killer()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        for patch in [*self.killer.patches(), mock.patch("os.fsync")]:
            self.stack.enter_context(patch)
        self.held = {}  # by place
        self.unfinished = {}  # by place, what its command would finish
        self.commands = {}  # by place, the last import or extraction, and what it makes
        self.vectors = {}  # by store: the values, the keys of its rows, and its datasets as long as they last
        self.has_killed = False

    def teardown(self):
        with self.stack:
            for store in {store for store, _ in self.held}:
                self.check_vector(store)
                problems = list(ax.verify(self.root / store).table.problem)
                leftovers = (
                    ("incomplete", "but no record", "values that no record", "removal was stopped")
                    if self.has_killed
                    else ()
                )
                assert [problem for problem in problems if not any(word in problem for word in leftovers)] == []

    # Choices

    def run(self, random, command, most, aims=()):
        """Some kills fall anywhere, and some where a command commits its work."""
        aim = random.choice(["", *aims])
        writes = (random.choice([0, 0, 1]) if aim else random.randrange(most)) if random.random() < 0.5 else None
        ended = self.killer.run(command, writes, aim)
        note(f"    {'ended' if ended else f'killed after {writes} writes of {aim!r}'}")
        event("ended" if ended else "killed")
        self.has_killed |= not ended
        return ended

    def some_datasets(self, random):
        if not self.held:
            self.make(random)
            return self.some_datasets(random)
        store, _ = random.choice(sorted(self.held))
        names = [name for its, name in sorted(self.held) if its == store]
        return store, random.sample(names, random.randint(1, len(names)))

    def free_place(self, random, but=()):
        place = random.choice([place for place in [*PLACES, *PLACES[:3]] if place not in but])
        while place in self.held or place in self.unfinished:
            self.remove_at(random, place)
        return place

    def open(self, store, names):
        rows = plain.union({name: self.held[store, name].rows for name in names})
        return ax.open_store(self.root / store)["+".join(names)], rows

    def filtered(self, random, selection, rows, whole, of_tokens=True):
        """One more filter, which is refused if its column has types that cannot be joined."""
        usable = [
            where for where, (name, *_) in FILTERS.items() if name in rows and (of_tokens or name not in OF_TOKENS)
        ]
        name, suited, passes = FILTERS[where := random.choice(usable)]
        try:
            column = plain.joined(whole[name])
        except RefusedError:
            with pytest.raises(UsageError, match="cannot be joined"):
                selection.select(where=where)
            return selection, rows
        if not plain.kinds(column) <= suited:
            return selection, rows
        note(f"    where {where}")
        return selection.select(where=where), rows[np.array([passes(cell) for cell in column[rows.index]], bool)]

    # Making and removing

    @initialize(random=st.randoms(use_true_random=True))
    def begin(self, random):
        self.make(random)
        self.make(random)

    @rule(random=st.randoms(use_true_random=True))
    def make(self, random):
        place = store, name = self.free_place(random)
        is_imported, count = random.random() < 0.8, random.randint(2, 5)
        kinds = {"id": "long", "rating": random.choice([*CELLS, "empty"]), "row": "whole", "Dataset": "text"}
        columns = {
            column: random.choices([*CELLS[kind], None], k=count)
            for column, kind in kinds.items()
            if random.random() < 0.8
        }
        table = plain.frame_of(columns | {"text": random.sample(TEXTS, count)})
        options = {"name": name, "model": self.model, "shard_rows": random.choice([4, 16, 64])}
        if is_imported:
            lengths = random.choices([1, 2, 3, 5, 9], k=count)
            arrays = np.random.default_rng(random.randrange(2)).normal(size=(2, sum(lengths), 32))
            arrays[random.randrange(2), random.randrange(sum(lengths))] *= 50
            arrays = arrays.astype(random.choice(["float16", "float32"]))
            texts = [[piece] for piece in np.split(arrays, np.cumsum(lengths[:-1]), axis=1)]

            def command():
                for hook, array in zip(HOOKS, arrays, strict=True):
                    ax.import_activations(
                        self.root / store, array, hook=hook, lengths=lengths, metadata=table, **options
                    )
        else:
            texts = [token_rows(self.model, text) for text in table.text]
            options |= {"hooks": HOOKS, "dtype": "float32", "text_column": "text", "shard_rows": 32}
            command = functools.partial(ax.extract_activations, self.root / store, table, **options)

        lines, sequences = [], itertools.count()
        given = [(own, pieces) for own, pieces in zip(table.to_dict("records"), texts, strict=True) if pieces]
        for document, (own, pieces) in enumerate(given):
            line = {RENAMED.get(column, column): own[column] for column in columns} | {"document": document}
            for by_hook in pieces:
                line |= {"sequence": next(sequences)}
                for position, values in enumerate(zip(*by_hook, strict=True)):
                    ends = {"position": position, "from_end": len(by_hook[0]) - 1 - position}
                    lines.append(line | ends | dict(zip(HOOKS, values, strict=True)))
        note(f"{'import' if is_imported else 'extract'} {place} {table.to_dict('list')}")
        self.commands[place] = command, Held(plain.frame_of(lines), plain.frame_of(lines), is_imported)
        self.create(random, place, *self.commands[place])

    @rule(random=st.randoms(use_true_random=True))
    def make_again(self, random):
        """The same command: to resume, on a complete dataset, or after a removal."""
        place = random.choice(sorted(self.commands) or [None])
        note(f"again {place}")
        if place in self.held and random.random() < 0.7:
            self.remove_at(random, place)
        if place in self.held:
            self.commands[place][0]()
            self.check(place)
        elif place:
            self.create(random, place, *self.commands[place])

    @rule(random=st.randoms(use_true_random=True))
    def copy(self, random):
        store, names = self.some_datasets(random)
        place = self.free_place(random, but=[(store, name) for name in names])
        selection, whole = self.open(store, names)
        note(f"copy {store} {names} to {place}")
        some, rows = (
            self.filtered(random, selection, whole, whole, False) if random.random() < 0.6 else (selection, whole)
        )
        command = functools.partial(ax.copy, some, self.root / place[0], name=place[1])
        kinds = {self.held[store, name].is_imported for name in names}
        try:
            typed = whole.assign(**{name: plain.joined(whole[name]) for name in plain.own_columns(whole)})
            if len(kinds) > 1 or rows.empty:
                raise RefusedError
        except RefusedError:
            with pytest.raises(UsageError, match=r"cannot be joined|different settings|No row"):
                command()
            return
        made = plain.copied(typed.loc[rows.index], some is selection and len(names) == 1, len(names) > 1)
        self.commands.pop(place, None)
        while place not in self.held:
            self.create(random, place, command, Held(made, made, *kinds), all_at_once=True)

    def create(self, random, place, command, made, all_at_once=False):
        self.unfinished[place] = made
        if self.run(random, command, 40, [".complete"]):
            self.held[place] = self.unfinished.pop(place)
            self.check(place)
        elif self.exists(place):
            store = ax.open_store(self.root / place[0])
            done = [line["hook"] for line in store.info(place[1]).records() if line["complete"]]
            if all_at_once or not made.is_imported:
                assert store.info().table.set_index("dataset").complete[place[1]] == (done == HOOKS)
            for hook in store[place[1]].hooks:
                with contextlib.nullcontext() if hook in done else pytest.raises(IncompleteError):
                    values = store[place[1]].select(hooks=hook).to_numpy()
                    np.testing.assert_allclose(values, np.stack(made.rows[hook]), atol=1e-4)

    @rule(random=st.randoms(use_true_random=True))
    def remove(self, random):
        if places := sorted({*self.held, *self.unfinished}):
            self.remove_at(random, random.choice(places))

    def remove_at(self, random, place):
        note(f"remove {place}")
        existed, folder = self.exists(place), self.root / place[0]
        has_files = any(path.is_file() for path in folder.glob(f"*/{place[1]}/**/*"))
        ended = not has_files or self.run(random, functools.partial(ax.remove, folder, place[1]), 12)
        if ended or (existed and not self.exists(place)):
            assert not self.exists(place)
            self.held.pop(place, None), self.unfinished.pop(place, None)
            self.vectors.get(place[0], {}).get("lasting", set()).discard(place[1])
        elif place in self.held:
            self.check(place)

    # Changing

    @rule(random=st.randoms(use_true_random=True), times=st.integers(1, 3))
    def annotate(self, random, times):
        for _ in range(times):
            self.annotate_once(random)

    def annotate_once(self, random):
        store, names = self.some_datasets(random)
        _, rows = self.open(store, names)
        keys = random.choice(
            [["dataset", "sequence"], ["dataset", "document"], ["dataset", "sequence", "position"], ["id"]]
        )
        if keys == ["id"] and plain.kinds(rows.get("id", [])) != {int}:
            return
        column = random.choice(
            ["tag", "pooled"] if "position" in keys else ["rating", "rating", "extra", "id"][: 4 - ("id" in keys)]
        )
        known = [key for key in dict.fromkeys(zip(*map(rows.get, keys), strict=True)) if None not in key]
        named = known if random.random() < 0.3 else random.sample(known, random.randint(1, len(known)))
        strangers = (
            [(LONG + 3,)]
            if keys == ["id"]
            else [("z", *named[0][1:]), (*named[0][:-1], 999)][: 2 - ("document" in keys)]
        )
        choices = [*CELLS[random.choice(list(CELLS))], None]
        given = {key: random.choice(choices) for key in [*named, *strangers]}
        table = plain.frame_of([dict(zip([*keys, column], [*key, cell], strict=True)) for key, cell in given.items()])
        note(f"annotate {store} {names} {keys} {column} {given}")
        on = [key for key in keys if key != "dataset"]
        command = functools.partial(ax.annotate, self.root / store, "+".join(names), table, on=on, overwrite=True)
        changed = {}
        try:
            for name in names:
                held = self.held[store, name]
                new = plain.annotated(held.rows.assign(dataset=name), keys, column, given).drop(columns="dataset")
                changed[store, name] = replace(held, rows=new, labelled=held.labelled | {column})
        except RefusedError:
            with pytest.raises(UsageError, match="replaces only some"):
                command()
            return
        self.change(random, command, changed, column)

    @rule(random=st.randoms(use_true_random=True))
    def drop(self, random):
        self.annotate_once(random)
        store, names = self.some_datasets(random)
        if labelled := sorted({column for name in names for column in self.held[store, name].labelled}):
            column, changed = random.choice(labelled), {}
            note(f"drop {store} {names} {column}")
            for name in names:
                held = self.held[store, name]
                rows = held.rows.drop(columns=column, errors="ignore")
                rows = rows.assign(**{column: held.first[column]}) if column in held.first else rows
                changed[store, name] = replace(held, rows=rows, labelled=held.labelled - {column})
            self.change(
                random, functools.partial(ax.annotate, self.root / store, "+".join(names), drop=column), changed, column
            )

    def change(self, random, command, changed, column):
        """One that is killed changes nothing, unless all that was left was to delete its markers."""
        self.check_mean(list(changed), column)
        self.run(random, command, 4 * len(changed), [".annotation", "outcomes/"])
        if all(action == "delete" and key.endswith(".pending") for action, key in self.killer.refused[:1]):
            self.held |= changed
        self.check_mean(list(changed), column)
        for place in changed:
            self.check(place)

    @rule(random=st.randoms(use_true_random=True))
    def make_vector(self, random):
        store, names = self.some_datasets(random)
        selection, whole = self.open(store, names)
        note(f"vector {store} {names}")
        self.check_vector(store)
        selection, rows = self.filtered(random, selection.select(hooks=HOOKS[0]), whole, whole)
        if expected := plain.selected(rows, HOOKS[0], analysed=True):
            vectors = ax.open_store(self.root / store).vectors
            if self.run(random, lambda: vectors.save("v", analyze.feature_vector(selection), overwrite=True), 3):
                rows = plain.selected(rows, HOOKS[0])
                mean = np.mean([*expected.values()], axis=0)
                self.vectors[store] = {"mean": mean, "rows": rows, "names": set(names), "lasting": set(names)}
                self.check_vector(store)

    # Reading

    @rule(random=st.randoms(use_true_random=True), times=st.integers(2, 5))
    def read(self, random, times):
        for _ in range(times):
            self.read_once(random)

    def read_once(self, random):
        store, names = self.some_datasets(random)
        note(f"read {store} {names}")
        selection, whole = self.open(store, names)
        if "rating" in whole and len(plain.kinds(whole.rating)) < 2:
            assert cells(selection.frame(["rating"]), "rating") == cells(whole, "rating")
        hook, rows, view = random.choice(HOOKS), whole, {}
        per = random.choice([None, None, "document", *(name for name in ("tag", "pooled") if name in whole)])
        per = per if len(plain.kinds(whole.get(per, []))) < 2 else None
        steps = [{"pool": random.choice(["last", "mean", "max"]), "per": per}] * 3
        steps += [
            {"keep_first": True},
            {"keep_massive": True},
            {"center_rows": True},
            {"through": abs},
            None,
            None,
            None,
        ]
        for step in random.sample(steps, random.randint(0, 4)):
            if step is None:
                selection, rows = self.filtered(random, selection, rows, whole)
            else:
                note(f"    {step}")
                selection, view = selection.select(**step), view | step
        selection = selection.select(hooks=hook)
        expected = plain.selected(rows, hook, **view)
        assert self.rows_in(selection, view, expected) == list(expected)
        if analysed := plain.selected(rows, hook, analysed=True, **view):
            mean = np.mean([*analysed.values()], axis=0)
            np.testing.assert_allclose(analyze.feature_vector(selection)[hook], mean, atol=1e-4)
            np.testing.assert_allclose(np.concatenate([*selection.batches(3)]), [*analysed.values()], atol=1e-4)

        keys = list(expected)
        for _ in range(random.randint(0, 2) if keys else 0):
            size = random.randint(1, len(keys) + 1)
            note(f"    sample {size}")
            selection = selection.select(sample=size, seed=random.randrange(3))
            drawn = self.rows_in(selection, view, expected)
            assert (len(drawn), drawn) == (min(size, len(keys)), [key for key in keys if key in drawn])
            keys = drawn
            if view.get("pool") in (None, "last") or view.keys() & {"keep_first", "keep_massive"}:  # no median moves
                selection, rows = self.filtered(random, selection, rows, whole)
                expected = plain.selected(rows, hook, **view)
                keys = [key for key in expected if key in drawn]
                assert self.rows_in(selection, view, expected) == keys
                if not keys:
                    return

    def rows_in(self, selection, view, expected):
        """The keys of a selection's rows, whose values must be the expected ones."""
        per = view.get("per")
        columns = [
            "dataset",
            per if per == "document" else "sequence",
            (per or "sequence") if "pool" in view else "position",
        ]
        frame = selection.frame(list(dict.fromkeys(columns)))
        keys = list(zip(*(frame[name].tolist() for name in columns), strict=True))
        assert len(selection) == len(keys)
        if keys:
            np.testing.assert_allclose(selection.to_numpy(), [expected[key] for key in keys], atol=1e-4)
        return keys

    def exists(self, place):
        return (self.root / place[0] / "actstore.json").exists() and place[1] in list(
            ax.open_store(self.root / place[0])
        )

    def check(self, place):
        selection, expected = ax.open_store(self.root / place[0])[place[1]], self.held[place].rows
        rows, names = selection.rows, [name for name in expected if name not in HOOKS]
        assert set(rows) - {"text", "token", "token_id", "char_start", "char_end"} == set(names)
        assert {name: cells(rows, name) for name in names} == {name: cells(expected, name) for name in names}
        for hook in HOOKS:
            np.testing.assert_allclose(selection.select(hooks=hook).to_numpy(), np.stack(expected[hook]), atol=1e-4)

    def check_mean(self, places, column):
        """Under a filter that stays the same while the labels change, so that a stale cache would show."""
        selection, rows = self.open(places[0][0], [name for _, name in places])
        if column in rows and len(plain.kinds(rows[column])) < 2:
            assert cells(selection.frame([column]), column) == cells(rows, column)
            if expected := plain.selected(rows[rows[column].notna()], HOOKS[0], analysed=True):
                vector = analyze.feature_vector(selection.select(hooks=HOOKS[0], where=f"{column} IS NOT NULL"))
                np.testing.assert_allclose(vector[HOOKS[0]], np.mean([*expected.values()], axis=0), atol=1e-4)

    def check_vector(self, name):
        """It keeps its values, and finds the rows that it was made from or, once a dataset has gone, perhaps none."""
        if made := self.vectors.get(name):
            store = ax.open_store(self.root / name)
            np.testing.assert_allclose(store.vectors["v"][HOOKS[0]], made["mean"], atol=1e-4)
            origin = Origin.model_validate(store.vectors["v"].terms[0])
            found = store.rows_of(origin)
            assert found is not None or made["lasting"] != made["names"]
            if found is not None and all((name, one) in self.held for one in made["names"]):
                again = found.whole(*origin.view.filters).select(hooks=HOOKS[0])
                assert self.rows_in(again, {}, made["rows"]) == list(made["rows"])


def test_any_history_gives_what_pandas_and_numpy_give(tiny):
    histories = os.environ.get("ACTSTORE_HISTORIES")
    chosen = settings(
        max_examples=int(histories or 4),
        derandomize=not histories,
        stateful_step_count=25,
        phases=[Phase.generate],  # a history is printed as it ran: its choices come from seeds, which do not shrink
    )
    run_state_machine_as_test(type("Histories", (Histories,), {"model": tiny}), settings=chosen)
