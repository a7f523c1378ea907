"""Which of a dataset's rows a selection has."""

from dataclasses import dataclass
from typing import Literal

Pool = Literal["last", "mean"]


@dataclass(frozen=True)
class View:
    """Its steps apply in the order of the fields."""

    filters: tuple[str, ...] = ()
    drop_first: bool = False  # set by analyses, scores and batches; pooling always drops position 0
    keep_first: bool = False  # overrides both
    pool: Pool | None = None
    sample: int | None = None
    seed: int = 0
    center_rows: bool = False

    @property
    def drops_first(self) -> bool:
        return (self.drop_first or self.pool is not None) and not self.keep_first
