"""How far rows lie from a reference dataset, which shows a shift in the distribution of texts."""

from collections.abc import Callable

import numpy as np

from actstore.analyze.scan import MOMENTS, scan
from actstore.analyze.subjects import at_hooks_of, single_selection, taken_like
from actstore.errors import UsageError
from actstore.runtime import Executor
from actstore.stats import Floats, shrunk
from actstore.store import Selection


def distance_from(reference: Selection, selection: Selection, executor: Executor) -> Callable[[str, Floats], Floats]:
    """A function that gives the Mahalanobis distance of a hook's rows from the reference's, which are taken alike."""
    from scipy.linalg import solve_triangular

    scored = selection
    if selection.view.pool == "max":  # it is then the tokens that are scored
        scored, reference = selection.unpooled(), reference.unpooled()
    (alike,) = at_hooks_of(selection, [taken_like(scored, single_selection(reference))])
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
