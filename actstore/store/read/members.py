"""A dataset in its place in a union."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from actstore.store.format.dataset import Dataset


@dataclass(frozen=True)
class Member:
    """Parts, rows, sequences and documents are numbered through a union. These are the dataset's first numbers."""

    dataset: Dataset
    first_part: int = 0
    first_row: int = 0
    first_sequence: int = 0
    first_document: int = 0
    types: Mapping[str, pa.DataType] = field(default_factory=dict)  # of columns that it lacks, or has in another type

    @property
    def parts(self) -> slice:
        return slice(self.first_part, self.first_part + self.dataset.record.parts)

    def versions(self, column: str) -> list[str]:
        """What a column's values depend on besides the dataset: its latest annotation, and its type in the union."""
        annotations = (self.dataset.annotated.get(name) for name in self.dataset.columns.fields([column]))
        return [str(self.types.get(column)), *(annotation.fingerprint for annotation in annotations if annotation)]
