"""How well a sparse autoencoder fits a selection's rows. A poor fit is the usual sign that it is misapplied."""

import numpy as np

from actstore.analyze.scan import Block, Measure, scan
from actstore.notes import note
from actstore.runtime import Executor
from actstore.stats import Sum
from actstore.store import Selection, before_readout

_FEWEST_ROWS = 2048
_MOST_PRODUCTS = 1 << 35  # the rows are encoded again, so a large SAE is judged on a sample


def autoencoder_fit(selection: Selection, executor: Executor) -> dict[str, dict[str, float]]:
    """By hook, `explained_variance` about the mean of the tokens' rows, and `l0`. Empty if there is no SAE."""
    autoencoder = selection.readout
    if not getattr(autoencoder, "reconstructs", False):
        return {}
    from actstore.readouts import Autoencoder

    assert isinstance(autoencoder, Autoencoder)
    tokens = before_readout(selection)
    hook = selection.hooks[0]
    most = max(_MOST_PRODUCTS // (tokens.width(hook) * selection.width(hook)), _FEWEST_ROWS)

    def take(block: Block) -> Sum:
        """The sums of the errors, of the active features, of the squared lengths, and then of the rows."""
        rows = autoencoder.prepared(block.rows).astype(np.float64)
        fits = np.concatenate([autoencoder.fit(some) for some in np.array_split(block.rows, -(-len(rows) // 256))])
        return Sum.of(np.column_stack([fits, np.vecdot(rows, rows), rows]))

    facts = None if autoencoder.digest is None else ("fit", autoencoder.digest)
    (sums,) = scan([tokens.select(sample=most)], [Measure(Sum, take, facts, alone=True, dtype=np.float32)], executor)
    fits = {}
    for hook, (total,) in sums.items():
        error, active, square = total.mean[:3]
        variance = square - total.mean[3:] @ total.mean[3:]
        fits[hook] = {"explained_variance": 1 - error / variance if variance > 0 else np.nan, "l0": active}
        rows = f"a sample of {most:,} rows" if total.count == most else "these rows"
        note(
            f"At {hook}, the SAE explains {fits[hook]['explained_variance']:.1%} of the variance of {rows}, with "
            f"{active:.1f} active features in a row."
        )
    return fits
