"""Statistics kept from earlier scans. The folder is outside the format, and safe to delete."""

import contextlib
import dataclasses
import io
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from actstore.errors import StorageError
from actstore.stats import Statistic
from actstore.store.format.layout import fingerprint
from actstore.store.members import Member
from actstore.store.rowset import RowSet

VERSION = 1  # raise it when the meaning of a statistic or of a view changes

S = TypeVar("S", bound=Statistic)


def _key(rowset: RowSet, hook: str, facts: Sequence[object]) -> str:
    """A name made of all that the statistic depends on. The fingerprints cover the model, texts and settings."""
    view = dataclasses.asdict(rowset.view)
    if rowset.view.filters:
        view["time_zone"] = "UTC"  # 1.0.0 filtered in the machine's own, so what it cached is not to be trusted
    (extraction, name), *others = (member.dataset.source(hook) for member in rowset.members)
    if others:
        view["union"] = [(other.dataset, other.fingerprint) for other, _ in others]
    if any(labels := [_labels(member) for member in rowset.members]):
        view["labels"] = labels
    digest = fingerprint(VERSION, extraction.fingerprint, name, view, *facts)
    return f"cache/{extraction.dataset}/{digest}.npz"


def _labels(member: Member) -> list[tuple[str, str]]:
    """What the filters' columns depend on besides the dataset: an annotation, or the other datasets of a union."""
    dataset, types, labels = member.dataset, member.membership.types, []
    for name in member.filter_columns:
        annotations = (dataset.annotated.get(field) for field in dataset.columns.fields([name]))
        labels += [(name, annotation.fingerprint) for annotation in annotations if annotation]
        if name in types:
            labels.append((name, str(types[name]) if name in dataset.columns.names else "absent"))
    return labels


def load(rowset: RowSet, hook: str, facts: Sequence[object], kind: type[S]) -> S | None:
    """`facts` name the statistic, and give all else that it depends on."""
    key = _key(rowset, hook, facts)
    content = rowset.union.first.storage.read(key)
    if not content:
        return None
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as file:
            fields = {name: array if array.ndim else array.item() for name, array in file.items()}
        return kind(**fields) if fields.pop("_key") == key else None
    except Exception:  # a damaged zip file fails in a dozen ways; the scan takes it again
        return None


def save(rowset: RowSet, hook: str, facts: Sequence[object], statistic: Statistic) -> None:
    key, content = _key(rowset, hook, facts), io.BytesIO()
    fields = {field.name: getattr(statistic, field.name) for field in dataclasses.fields(statistic)}
    np.savez(content, _key=key, **fields)
    with contextlib.suppress(StorageError):  # a read-only store is analysed all the same
        rowset.union.first.storage.write(key, content.getvalue())
