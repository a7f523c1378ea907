"""The one record of where rows came from. Vectors, thresholds and results all carry it. docs/format.md lists it."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from actstore.errors import UsageError
from actstore.vectors.preparation import pooling_of

Pool = Literal["last", "mean", "max"]


class _Open(BaseModel):
    """Fields that a later release has added are kept, and otherwise ignored."""

    model_config = ConfigDict(extra="allow", defer_build=True)


class View(_Open):
    """A selection's steps, by the options of `select` that ask for them."""

    filters: list[str] = []
    drop_first: bool = False  # as analyses and pooling do
    keep_first: bool = False
    drop_massive: bool = False  # as analyses do
    keep_massive: bool = False
    through: str | None = None  # the name of a readout
    minus: str | None = None  # the name of a dataset, and of its model
    pool: Pool | None = None
    per: str | None = None
    sample: int | None = None
    seed: int = 0
    center_rows: bool = False
    later: list[dict[str, Any]] = []  # the filters and samples that then narrowed the sample


class Origin(_Open):
    selection: str
    dataset: str = ""
    fingerprint: str = ""
    view: View = Field(default_factory=View)
    annotations: list[int] = []  # how many each dataset had
    labels: list[dict[str, str]] = []  # for each dataset, a digest of each annotated field that the steps read
    sources: list[dict[str, str]] = []  # for each dataset, a digest of each imported hook's values


class Term(Origin):
    """Rows that a vector was made from."""

    weight: float
    rows: int = 0
    settings: dict[str, Any] = {}
    mixed: list[str] = []  # the settings in which the datasets of a union differ
    lengths: dict[str, float] = {}


class Decision(_Open):
    """How a saved probe decides. `view` is how its rows were pooled, and is missing if they were tokens."""

    thresholds: dict[str, float]
    positive: str
    view: dict[str, str | bool] | None = None


def complete_term(term: Mapping[str, Any]) -> dict[str, Any]:
    """A term with every documented field."""
    try:
        return Term.model_validate(term).model_dump()
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise UsageError(
            f"A term of the vector is not valid ({where}: {problem['msg']}). Leave the terms out."
        ) from None


def describe_term(term: Mapping[str, Any]) -> str:
    """Return a term as part of a sum, such as '- 0.5 × web (last)'."""
    sign = "-" if term["weight"] < 0 else "+"
    size = abs(term["weight"])
    factor = "" if not size or math.isclose(size, 1) else f"{size:.3g} × "
    unnamed = "".join(f"[{where}]" for where in term["view"]["filters"] if where not in term["selection"])
    pool = pooling_of(term)
    pooling = f" ({pool})" if pool else ""
    return f"{sign} {factor}{term['selection']}{unnamed}{pooling}"
