"""How a vector's texts were prepared, and so how new texts and prompts are."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from actstore.errors import UsageError, flag

if TYPE_CHECKING:
    from actstore.vectors.vector import Vector

PROMPT_SETTINGS = ("chat", "no_bos", "bos", "chat_template", "chat_option", "system")
_TEXT_SETTINGS = (*PROMPT_SETTINGS, "template", "where")


def preparation_of(*vectors: Vector, needed: Collection[str] = _TEXT_SETTINGS) -> Mapping[str, Any]:
    """Return the options of `extract` that all the vectors' datasets share, their baselines too.

    An option in which the two sides differ, such as a system message, may be the very feature that sets them apart.

    Args:
        needed: The options that the caller goes by. It refuses if a union leaves one of them open.
    """
    terms = [term for vector in vectors for term in vector.terms]
    for name in needed:
        unions = [term for term in terms if name in term["mixed"]]
        if unions and all(term["settings"].get(name) or term in unions for term in terms):
            choice = f" To steer, you can give {flag('system')}, empty for none." if name == "system" else ""
            raise UsageError(
                f"The vector was made from {unions[0]['selection']}, whose datasets were extracted with different "
                f"{flag(name)}, so there is no one way to prepare new texts like them. Make it from datasets that "
                f"were prepared alike.{choice}"
            )
    return shared_settings([term["settings"] for term in terms])


def shared_settings(settings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return those that have one value in all."""
    first = settings[0] if settings else {}
    mixed = mixed_settings(settings)
    return {name: value for name, value in first.items() if name not in mixed}


def mixed_settings(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the names of those that differ. One that is missing counts as not given."""
    names = sorted({name for one in settings for name in one})
    return [
        name for name in names if any((one.get(name) or None) != (settings[0].get(name) or None) for one in settings)
    ]


def pooling_of(term: Mapping[str, Any]) -> str | None:
    """'last', 'mean' or 'max', if a vector's term had one row for each sequence."""
    pool: str | None = term["view"]["pool"] or term["settings"].get("keep")
    return pool if pool in ("last", "mean", "max") else None
