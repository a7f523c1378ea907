"""A tally of the massive tokens that each stored mean left out, which its part's receipt holds.

A tally is two numbers: how many tokens there were, and the sum of their places among the sequence's pooled tokens.
"""

from typing import NamedTuple

import numpy as np

from actstore.hooks import stored_hook
from actstore.stats import Integers
from actstore.store.format.arrays import Stored
from actstore.store.format.dataset import Dataset


class Means(NamedTuple):
    """A part's rows at a hook that has a cutoff."""

    rows: Stored
    tallies: Integers  # (rows, 2)

    def by_row(self) -> dict[int, tuple[int, int]]:
        """Return the tallies that are not zero, as a receipt lists them."""
        return {row: (count, places) for row, (count, places) in enumerate(self.tallies.tolist()) if count}


def massive_tallies(dataset: Dataset, hook: str, rows: Integers) -> Integers:
    """Return the tally of each of these stored rows, as (rows, 2). It is zero where no token was left out."""
    extraction, name = dataset.source(stored_hook(hook))
    tallies = np.zeros((len(rows), 2), np.int64)
    if name not in extraction.cutoffs:
        return tallies
    parts, places = np.divmod(rows, dataset.record.shard_rows)
    for part in np.unique(parts).tolist():
        listed = dataset.receipt(extraction, part).massive.get(name, {})
        tallies[parts == part] = [listed.get(place, (0, 0)) for place in places[parts == part].tolist()]
    return tallies
