"""Whether the context vectors of a group of windows, such as one document's, point the same way."""

import numpy as np
import pandas as pd

from actstore.analyze.decomposition import (
    BY_POSITION,
    BY_SEQUENCE,
    common_positions,
    in_blocks,
    require_tokens,
    unit_rows,
)
from actstore.analyze.scan import scan
from actstore.analyze.subjects import PLACE, at_hooks_of, frame, place, single_selection
from actstore.errors import UsageError, flag
from actstore.hooks import format_layers
from actstore.options import Address, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Floats, Integers
from actstore.store import Selection, for_grouping

_FEWEST_GROUPS = 10


def cluster_cosines(context: Floats, groups: Integers) -> tuple[float, float]:
    """The mean absolute cosine over pairs of one group, a vector with itself included, and over other pairs."""
    units, within, total = unit_rows(context), 0.0, 0.0
    for block in in_blocks(len(units), len(units)):
        cosines = np.abs(units[block] @ units.T)
        within, total = within + cosines.sum(where=groups[block, None] == groups), total + cosines.sum()
    pairs = np.square(np.bincount(groups)).sum()
    return float(within / pairs), float((total - within) / (len(units) ** 2 - pairs))


@checked
def contexts(
    dataset: Selection,
    *,
    by: str,
    reference: Selection | None = None,
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Measure whether the context vectors of related windows, such as those of one document, point the same way.

    A window's context vector is its mean row minus the reference dataset's mean at the same positions. `within` is
    the mean absolute cosine between windows of the same group, and `between` is that between different groups.

    It reads the activations once. Memory holds a vector for each window, and time grows with the square of their
    number. In Python, `details["context"][hook]` holds the vectors and `details["groups"]` their groups.

    Args:
        dataset: A dataset that was extracted with --window.
        by: The column that puts the windows into groups, such as document or source.
        reference: A dataset of general text, whose mean is subtracted. Default: the dataset itself, if it has
            at least 10 groups.

    Examples:
        actstore extract acts web.csv --name windows --window 16 --layers 6
        actstore analyze contexts acts windows --by document --plot contexts.png
    """
    selection = single_selection(dataset).with_massive()
    positions, count = common_positions(selection)
    column = for_grouping(by)
    labels = selection.select(pool="mean").frame([column])[column].rename(by)
    groups, names = pd.factorize(labels)
    if (groups < 0).any() or len(names) < 2:
        problem = f"is empty for {(groups < 0).sum():,} of" if (groups < 0).any() else "has the same value in all"
        raise UsageError(f"{by!r} {problem} the {count:,} windows of {selection.name}. Choose another column.")
    # With G equal groups, subtracting their own mean gives unrelated groups a cosine of 1 / (G − 1).
    if reference is None and len(groups) ** 2 < _FEWEST_GROUPS * np.square(np.bincount(groups)).sum():
        raise UsageError(
            f"The windows of {selection.name} lie mostly in fewer than {_FEWEST_GROUPS} groups of {by!r}, so their own "
            f"mean would make unrelated groups look alike. Add {flag('reference')}, with windows of general text."
        )
    (general,) = at_hooks_of(
        selection, [selection if reference is None else single_selection(reference).with_massive()]
    )
    require_tokens(general)
    executor = Executor(workers, address)
    with executor.session():
        (sums,) = scan([selection], [BY_POSITION, BY_SEQUENCE], executor)
        (general_sums,) = [sums] if reference is None else scan([general], [BY_POSITION], executor)

    lines, vectors = [], {}
    for hook in selection.hooks:
        by_position = general_sums[hook][0]
        if len(lacking := np.setdiff1d(positions, by_position.keys)):
            raise UsageError(
                f"{general.name} has no rows at positions {format_layers(lacking.tolist()):.80}. Use a reference whose "
                f"windows are as long as those of {selection.name}."
            )
        vectors[hook] = sums[hook][1].means - by_position.means[np.isin(by_position.keys, positions)].mean(axis=0)
        within, between = cluster_cosines(vectors[hook], groups)
        lines.append({**place(selection, hook, count * len(positions)), "within": within, "between": between})
    notes = [f"There are {count:,} windows in {len(names):,} groups."]
    details = {"context": vectors, "groups": labels}
    return Result(frame(lines), notes=notes, hidden=[*PLACE, "dataset", "rows"], details=details, kind="contexts")
