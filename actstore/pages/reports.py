"""`report`: a store's findings as one HTML file. It reads samples, unless the cache already knows the whole."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from actstore import analyze
from actstore.analyze import BY_POSITION, BY_SEQUENCE, cosine_result, pooled, spectrum_result
from actstore.analyze.scan import MOMENTS, UNIT_SUM, Measure, is_cached, scan
from actstore.drafts import replacing
from actstore.errors import UsageError, speaking_to
from actstore.hooks import canonical, layer_of, parse_layers
from actstore.models import find_model
from actstore.options import Address, Layers, Location, Names, Workers, checked, split_names
from actstore.plots import image, is_numbers, makes_colors, map_data, plot, render, short
from actstore.printing import visible_token
from actstore.results import Result, check_suffix
from actstore.runtime import Executor
from actstore.store import Selection, Store, open_store
from actstore.version import __version__

SAMPLE_ROWS, MAP_POINTS, WINDOWS = 20_000, 600, 128  # the most that is read of a dataset
_HOOKS = 5  # of each section but the cosine curves, spread over the depth

_ABOUT = {
    "Datasets": "A dataset is a set of texts that the model was run on. A row is one stored activation, of a token or "
    "of a pooled text, and a hook is the place in the model where it was taken.",
    "Cosine bias": "How much the activations point the same way, layer by layer: the mean cosine between two rows. At "
    "0 they share no direction. Near 1, subtract a general mean before you compare them.",
    "Spectra": "The singular values of the rows, from the largest to the smallest. The more steeply a curve falls, "
    "the fewer directions the dataset uses at that layer.",
    "t-SNE": "Each point is one text, placed near the texts whose mean activations are like its own. Long distances "
    "mean little. To find what a cluster has in common, zoom in and read its points, or select it to list them.",
    "Geometry": "How the model represents position, for datasets of equal windows. Each large dot is the mean row at "
    "one position. A smooth curve and a low rank mean that position is held in a few directions.",
    "Vectors": "A vector is a direction that sets some texts apart from others. These are the tokens whose input "
    "embeddings point most along it, which hint at its meaning. ␣ is a space, and \\xe5 is one byte of a character.",
}

_MEASURES = {
    "rank": "How many directions of the position vectors stand out from noise.",
    "stable rank": "Their summed squared singular values over the largest one. Near 1, one direction dominates.",
    "relative norm": "The size of the position vectors beside that of the rows. Near 1, position is most of a row.",
    "low frequency": "How smoothly they change with position. Near 1, they trace a slow curve.",
    "incoherence": "The mean absolute cosine between a position vector and a window's mean. Near 0, position and "
    "content lie in different directions.",
    "max incoherence": "The largest of those cosines.",
}

T = TypeVar("T")


@dataclass
class _Panel:
    heading: str = ""
    table: list[dict[str, Any]] = field(default_factory=list)
    image: dict[str, Any] | None = None
    map: dict[str, Any] | None = None
    tokens: dict[str, list[str]] = field(default_factory=dict)  # by layer
    chosen: int = 0  # the layer that is shown first
    notes: list[str] = field(default_factory=list)


@dataclass
class _Scanned:
    """What was read of one dataset. Each measure has the selection that was scanned and a statistic for each hook."""

    statistics: dict[Measure, tuple[Selection, dict[str, Any]]] = field(default_factory=dict)
    notes: dict[Measure, str] = field(default_factory=dict)


@checked
def report(
    store: Store,
    *,
    output: Location,
    datasets: Names | None = None,
    layers: Layers | None = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Write an overview of a store as one HTML file: its datasets, cosines, spectra, t-SNE maps, geometry and vectors.

    The file works offline, and it contains some of your texts. Only a sample of a large dataset is read, unless an
    earlier analysis has cached the statistics of all of it.

    Args:
        output: The .html file to write.
        datasets: Include only these datasets, by name. Default: all that are complete.
        layers: Include only these layers, as in 0-3,7. Default: all layers for the cosines, and five for the rest.
            Every layer of a vector can be chosen in any case.

    Examples:
        actstore report acts --datasets stories --layers 6 -o report.html
    """
    check_suffix(output, [".html"])
    store = open_store(store)
    names = list(store) if datasets is None else split_names(datasets)
    whole = _at_layers([store[name] for name in names if store[name].union.is_complete], layers)
    executor = Executor(workers, address)
    sections = _Sections(store, whole, layers, executor)
    with executor.session(), speaking_to("page"):
        blocks = {title: _or_why_not(make) for title, make in sections.all(names).items()}
    page = render(
        "report.html",
        title=f"Store {Path(store.location).name}",
        model=store.model.name,
        version=__version__,
        sections=[
            {"title": title, "about": _ABOUT[title], "terms": _MEASURES if title == "Geometry" else {}, "blocks": some}
            for title, some in blocks.items()
            if some
        ],
    )
    with replacing(output) as draft:
        draft.write_bytes(page)


def _at_layers(selections: list[Selection], layers: Layers | None) -> list[Selection]:
    """Each at those of the layers that it has. It is a mistake only if none has any."""
    if layers is None:
        return selections
    shared = [set(parse_layers(layers)).intersection(map(layer_of, s.hooks)) for s in selections]
    having = [s.select(layers=sorted(some)) for s, some in zip(selections, shared, strict=True) if some]
    return having or [selection.select(layers=layers) for selection in selections]


def _or_why_not(make: Callable[[], Iterator[_Panel]]) -> list[_Panel]:
    """What a store cannot answer, such as a map of three texts, leaves a note in place of the section."""
    blocks: list[_Panel] = []
    try:
        blocks.extend(make())
    except UsageError as error:
        blocks.append(_Panel(notes=[f"Left out. {error}"]))
    return blocks


@dataclass(frozen=True)
class _Sections:
    store: Store
    selections: list[Selection]
    layers: Layers | None
    executor: Executor

    def all(self, names: Sequence[str]) -> dict[str, Callable[[], Iterator[_Panel]]]:
        makers = [lambda: self._contents(names), self._cosine, self._spectra, self._maps, self._geometry, self._vectors]
        return dict(zip(_ABOUT, makers, strict=True))

    def _contents(self, names: Sequence[str]) -> Iterator[_Panel]:
        lines = [line for line in self.store.info().records() if line["dataset"] in names]
        shown = ("dataset", "documents", "sequences", "rows", "keep", "hooks")
        table = [{**{name: line[name] for name in shown}, "MB": round(line["bytes"] / 1e6)} for line in lines]
        below = [selection.name for selection in self.selections]
        notes = [
            f"{line['dataset']} {'lacks these layers' if line['complete'] else 'is incomplete'}, and is left out below."
            for line in lines
            if line["dataset"] not in below
        ]
        yield _Panel(table=table, notes=notes if lines else ["There are none."])

    def _spread(self, items: Sequence[T]) -> list[T]:
        count = len(items) if self.layers is not None else min(_HOOKS, len(items))
        return [items[index] for index in np.linspace(0, len(items) - 1, count).round().astype(int)]

    def _few_hooks(self, selection: Selection) -> Selection:
        """Of the blocks' outputs, if it has any: block 0's input knows no context."""
        outputs = [hook for hook in selection.hooks if canonical(hook).endswith("resid_post")]
        return selection.select(hooks=self._spread(outputs or selection.hooks))

    @functools.cached_property
    def _scanned(self) -> list[_Scanned]:
        return [self._scan(selection) for selection in self.selections]

    def _scan(self, whole: Selection) -> _Scanned:
        """The statistics of the cosines and of the spectra, from one pass over the dataset or over a sample of it."""
        scanned, few = _Scanned(), self._few_hooks(whole).hooks
        wanted = {UNIT_SUM: whole.hooks, MOMENTS: few}
        is_small = whole.record.rows <= SAMPLE_ROWS
        sampled = {
            measure: hooks
            for measure, hooks in wanted.items()
            if not is_small and not is_cached(whole.select(hooks=hooks).as_analysed(), [measure])
        }
        unsampled = {measure: hooks for measure, hooks in wanted.items() if measure not in sampled}
        for measures in filter(None, [unsampled, sampled]):
            rows = (_spread_sample(whole, SAMPLE_ROWS) if measures is sampled else whole).as_analysed()
            by_hook = {hook: [m for m, hooks in measures.items() if hook in hooks] for hook in whole.hooks}
            rows = rows.select(hooks=[hook for hook in by_hook if by_hook[hook]])
            try:
                (taken,) = scan([rows], by_hook.__getitem__, self.executor)
            except UsageError as error:
                scanned.notes |= dict.fromkeys(measures, f"Left out. {error}")
                continue
            for measure, hooks in measures.items():
                scanned.statistics[measure] = rows, {hook: taken[hook][by_hook[hook].index(measure)] for hook in hooks}
                if measures is sampled:
                    total = whole.record.rows
                    scanned.notes[measure] = (
                        f"{whole.name}: from about {SAMPLE_ROWS:,} of its {total:,} rows, evenly spread."
                    )
        return scanned

    def _figure(self, measure: Measure, make: Callable[[list[Selection], list[Any]], Result]) -> Iterator[_Panel]:
        notes, results = [one.notes[measure] for one in self._scanned if measure in one.notes], []
        for selection, statistics in (one.statistics[measure] for one in self._scanned if measure in one.statistics):
            try:
                results.append(make([selection], [statistics]))
            except UsageError as error:
                notes.append(f"Left out. {error}")
        if self.selections:
            yield _Panel(image=image(lambda: plot(results)) if results else None, notes=notes)

    def _cosine(self) -> Iterator[_Panel]:
        return self._figure(UNIT_SUM, cosine_result)

    def _spectra(self) -> Iterator[_Panel]:
        return self._figure(MOMENTS, spectrum_result)

    def _maps(self) -> Iterator[_Panel]:
        together: dict[tuple[object, ...], list[Selection]] = {}
        for selection in self.selections:
            if selection.record.has_rows:
                (few,) = pooled([self._few_hooks(selection)], "mean")
                together.setdefault((few.hooks, few.pooling), []).append(few)
        for (_, pool), group in together.items():
            length = max(s.record.rows / s.record.sequences for s in group)
            most = int(np.clip(5 * SAMPLE_ROWS / length, MAP_POINTS // 4, MAP_POINTS))
            result = analyze.tsne(group, max_points=most, **self.executor.options)
            table, columns = _with_own_columns(result.table, group)
            notes = [note.partition(" For more")[0] for note in result.notes]
            if pool != "mean":
                notes.append(f"These datasets store one row for each text ({pool}), so that row is mapped.")
            yield _Panel(", ".join(one.name for one in group), map=map_data(table, columns), notes=notes)

    def _geometry(self) -> Iterator[_Panel]:
        for selection in self.selections:
            record, few = selection.record, self._few_hooks(selection)
            if not record.has_rows or record.pooling or record.tokens % record.sequences:
                continue
            if record.sequences > WINDOWS and not is_cached(
                few.as_analysed().with_massive(), [BY_POSITION, BY_SEQUENCE, MOMENTS]
            ):
                few = _spread_sample(few, WINDOWS * record.tokens // record.sequences)
            with contextlib.suppress(UsageError):  # its lengths divide evenly by chance, or are very short
                result = analyze.geometry(few, **self.executor.options)
                table = result._for_people().to_dict("records")
                yield _Panel(selection.name, table, image(functools.partial(plot, result)), notes=result.notes)

    def _vectors(self) -> Iterator[_Panel]:
        for name, vector in self.store.vectors.items():
            block = _Panel(f"{name} = {vector.origin}")
            try:
                find_model(vector.model.name, commit=vector.model.commit, download=False)
                tokens = analyze.nearest_tokens(vector).details["tokens"]
                block.tokens = {short(hook): list(map(visible_token, some)) for hook, some in tokens.items()}
                asked = () if self.layers is None else parse_layers(self.layers)
                block.chosen = next((i for i, hook in enumerate(tokens) if layer_of(hook) in asked), len(tokens) // 2)
            except UsageError as error:
                block.notes.append(f"Its tokens are left out. {error}")
            yield block


def _spread_sample(selection: Selection, rows: int) -> Selection:
    """About so many rows, as evenly spaced whole sequences: those lie together on disk, where single rows do not.

    The filter lists the sequences, so that the index can skip the parts that hold none of them.
    """
    record, chosen = selection.record, []
    for first in range(0, record.sequences, 1 << 20):
        numbers = np.arange(first, min(first + (1 << 20), record.sequences))
        # Multiples of the golden ratio spread evenly, and do not line up with any period that the data may have.
        chosen += numbers[numbers * 0.6180339887498949 % 1 < rows / record.rows].tolist()
    return selection.select(where=f"sequence IN ({', '.join(map(str, chosen))})", name=selection.name)


def _with_own_columns(table: pd.DataFrame, group: Sequence[Selection]) -> tuple[pd.DataFrame, list[str]]:
    """The map's table with the user's columns, and the names to colour it by. A space keeps theirs apart from ours."""
    tables = []
    for selection in group:
        if own := selection.union.own_columns:
            mapped = selection.union.only_sequences(table.loc[table["dataset"] == selection.name, "sequence"])
            rows = selection.select(where=mapped).frame(["sequence", *own])
            tables.append(rows.rename(columns={name: f"{name} " for name in own}).assign(dataset=selection.name))
    if tables:
        table = table.merge(pd.concat(tables), how="left", on=["dataset", "sequence"])
    offered = [name for name in table if name.endswith(" ") and makes_colors(table[name])]
    offered.sort(key=lambda name: is_numbers(table[name]))  # labels first
    for name in offered:
        if not is_numbers(table[name]):
            lacks_column = table[name].isna().groupby(table["dataset"]).transform("all")
            table[name] = table[name].astype(object).mask(lacks_column, table["dataset"] + f" (no {name.strip()})")
    return table, [*offered, "dataset"] if len(group) > 1 or not offered else offered
