"""The texts that a vector was made from, found again in a store."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from actstore.store import SEQUENCE_KEY, Selection, Store
from actstore.vectors import Origin


def selection_of(term: dict[str, Any], store: Store) -> Selection | None:
    """The rows of one of a vector's terms, if the store holds them."""
    return store.rows_of(Origin.model_validate(term))


def identities(selection: Selection, rows: pd.DataFrame) -> NDArray[np.uint64]:
    """A number for each row that is the same for the same text. An imported row without one is only itself."""
    itself = selection.record.fingerprint + rows[SEQUENCE_KEY if SEQUENCE_KEY in rows else "sequence"].astype(str)
    texts = rows["text"].astype(object)
    return np.asarray(pd.util.hash_array(texts.where(texts.notna(), itself).to_numpy()))
