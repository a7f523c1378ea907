"""How far rows lie from a reference dataset, which shows a shift in the distribution of texts."""

from collections.abc import Callable
from typing import cast

import numpy as np

from actstore.analyze.scan import MOMENTS, scan
from actstore.analyze.subjects import at_hooks_of, single_selection
from actstore.errors import UsageError, flag
from actstore.runtime import Executor
from actstore.stats import Floats, shrunk
from actstore.store import Selection
from actstore.vectors import Pool


def distance_from(reference: Selection, selection: Selection, executor: Executor) -> Callable[[str, Floats], Floats]:
    """A function that gives the Mahalanobis distance of a hook's rows from the reference's, which are taken alike."""
    from scipy.linalg import solve_triangular

    (alike,) = at_hooks_of(selection, [_taken_like(single_selection(reference), selection)])
    (scanned,) = scan([alike], [MOMENTS], executor)
    means = {}
    roots = {}
    for hook, (moments,) in scanned.items():
        if moments.total_square <= moments.count * (moments.mean @ moments.mean) * 1e-24:
            raise UsageError(f"The rows of {alike.name} are all the same at {hook}. Choose other hooks or more rows.")
        means[hook] = moments.mean
        roots[hook] = np.linalg.cholesky(shrunk(moments.scatter / moments.count, moments.count))

    def distance(hook: str, rows: Floats) -> Floats:
        whitened = solve_triangular(roots[hook], (rows - means[hook]).T, lower=True, check_finite=False)
        return np.asarray(np.linalg.norm(whitened, axis=0))

    return distance


def _taken_like(reference: Selection, selection: Selection) -> Selection:
    """Under a maximum, it is the tokens that are scored, so the reference stays tokens too."""
    if selection.view.pool == "max":
        return reference.unpooled()
    if reference.per_token and selection.pooling in ("last", "mean"):
        reference = reference.select(pool=cast(Pool, selection.pooling), per=selection.view.per)
    if selection.view.center_rows:
        reference = reference.select(center_rows=True)
    if (reference.pooling, reference.view.center_rows) != (selection.pooling, selection.view.center_rows):
        raise UsageError(
            f"The rows of {reference.name} are not pooled or centred like those of {selection.name}, so every row "
            f"would look unlike them. Select both with the same {flag('pool')} and {flag('center_rows')}."
        )
    return reference
