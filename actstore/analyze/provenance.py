"""The texts that a vector was made from, found again in a store."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from actstore.errors import UsageError
from actstore.store.format.columns import SEQUENCE_KEY
from actstore.store.rowset import View
from actstore.store.selection import Selection, as_of, reader_of, with_view
from actstore.store.store import Store
from actstore.vectors.origins import TermView


def selection_of(term: dict[str, Any], store: Store) -> Selection | None:
    """One of a vector's terms, with the labels that it had then, if the store holds that very dataset."""
    try:
        whole = store[term["dataset"]]
    except UsageError:  # it is gone, or one dataset of a union has been replaced by another kind
        return None
    if reader_of(whole).record.fingerprint != term["fingerprint"]:
        return None
    recorded = {name: term["view"][name] for name in TermView.model_fields}
    view = dataclasses.replace(View(**recorded), filters=tuple(recorded["filters"]))
    annotations = term.get("annotations") or [0] * len(term["dataset"].split("+"))
    return dataclasses.replace(with_view(as_of(whole, annotations), view), name=term["selection"])


def identities(selection: Selection, rows: pd.DataFrame) -> NDArray[np.uint64]:
    """A number for each row that is the same for the same text. An imported row without one is only itself."""
    itself = reader_of(selection).record.fingerprint + rows[
        SEQUENCE_KEY if SEQUENCE_KEY in rows else "sequence"
    ].astype(str)
    texts = rows["text"].astype(object)
    return np.asarray(pd.util.hash_array(texts.where(texts.notna(), itself).to_numpy()))
