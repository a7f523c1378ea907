"""Which of the scored texts played a part in making a vector or a threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from actstore.analyze import Digests, identities, shared_hook
from actstore.errors import listing
from actstore.notes import note
from actstore.stats import Flags
from actstore.store import Selection, Store
from actstore.vectors import Origin


@dataclass(frozen=True)
class Seen:
    """The texts of some origins, as far as the stores still have them."""

    hook: str | None  # at which rows without a text are compared
    known: Digests
    possible: Digests  # all the texts of a dataset whose rows were picked by labels that are gone
    is_complete: bool  # false if a dataset is gone, so that any text may have been in it

    @classmethod
    def of(cls, origins: Sequence[Origin], stores: Sequence[Store], scored: Sequence[Selection]) -> Self:
        known, possible, gone = list[Selection](), list[Selection](), list[str]()
        for origin in origins:
            unfiltered = Origin.model_validate(origin.model_dump(exclude={"view", "annotations", "labels"}))
            if (rows := _found(origin, stores)) is not None:
                known.append(rows)
            elif (rows := _found(unfiltered, stores)) is not None:
                possible.append(rows)
            else:
                gone.append(origin.dataset or "unnamed")
        if possible:
            note(
                f"The labels that picked {listing(dict.fromkeys(rows.name for rows in possible))} have changed, so any "
                "text of that dataset may have been seen, and none counts as held out. Make the vector again."
            )
        if gone:
            note(
                "It is not known whether the vector or its threshold has seen any of these texts, because the store "
                f"does not have the texts that it was made from ({listing(dict.fromkeys(gone))})."
            )
        hook = shared_hook([*scored, *known, *possible])
        return cls(hook, _digests(known, hook), _digests(possible, hook), not gone)

    def held_out(self, digests: Digests) -> Flags:
        return ~np.isin(digests, self.known) & ~np.isin(digests, self.possible)

    def marks(self, digests: Digests) -> pd.Series:
        """Whether each text was seen. It is empty where that is not known."""
        seen = pd.Series(np.isin(digests, self.known))
        is_sure = seen | (self.held_out(digests) & self.is_complete)
        return seen if is_sure.all() else seen.astype("boolean").where(is_sure)


def _found(origin: Origin, stores: Sequence[Store]) -> Selection | None:
    found = (store.rows_of(origin) for store in stores if origin.dataset)
    return next((rows for rows in found if rows is not None), None)


def _digests(selections: Sequence[Selection], hook: str | None) -> Digests:
    each = [identities(selection, hook)["identity"].to_numpy(np.uint64) for selection in selections]
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *each]))
