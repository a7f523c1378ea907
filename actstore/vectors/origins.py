"""What a vector records of where it came from. docs/format.md lists the same fields."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from actstore.errors import UsageError


class _Open(BaseModel):
    """Fields that a later release has added are kept, and otherwise ignored."""

    model_config = ConfigDict(extra="allow", defer_build=True)


class TermView(_Open):
    filters: list[str] = []
    drop_first: bool = False
    keep_first: bool = False
    pool: Literal["last", "mean"] | None = None
    sample: int | None = None
    seed: int = 0
    center_rows: bool = False


class Term(_Open):
    weight: float
    selection: str
    dataset: str = ""
    fingerprint: str = ""
    view: TermView = TermView()
    rows: int = 0
    settings: dict[str, Any] = {}
    annotations: list[int] = []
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
