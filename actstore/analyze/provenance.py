"""The texts that a vector was made from, found again in a store."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from actstore.store.rowset import View
from actstore.store.selection import Selection, reader_of, with_view
from actstore.store.store import Store
from actstore.store.terms import TermView


def selection_of(term: dict[str, Any], store: Store) -> Selection | None:
    """One of a vector's terms, if the store holds that very dataset."""
    whole = store.get(term["dataset"])
    if whole is None or reader_of(whole).record.fingerprint != term["fingerprint"]:
        return None
    recorded = {name: term["view"][name] for name in TermView.model_fields}
    view = dataclasses.replace(View(**recorded), filters=tuple(recorded["filters"]))
    return dataclasses.replace(with_view(whole, view), name=term["selection"])


def identities(selection: Selection, rows: pd.DataFrame) -> NDArray[np.uint64]:
    """A number for each row that is the same for the same text. An imported row without one is only itself."""
    itself = reader_of(selection).record.fingerprint + rows["sequence"].astype(str)
    texts = rows["text"].astype(object)
    return np.asarray(pd.util.hash_array(texts.where(texts.notna(), itself).to_numpy()))
