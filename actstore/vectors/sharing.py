"""What a file for other people says about a vector: its model and its method, and none of its maker's words.

Only fields that are listed here leave the store, so one that a later release adds stays private.
"""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from actstore.records import ModelRecord

LOCAL = ".../"  # stands for the folders above a local model

_OF_A_TERM = ("weight", "rows", "lengths")
_OF_A_VIEW = ("pool", "drop_first", "keep_first", "drop_massive", "keep_massive", "center_rows")
_OF_SETTINGS = ("keep", "chat", "no_bos", "bos", "strip", "max_tokens")
_WORDED_SETTINGS = ("system", "template", "chat_template", "chat_option", "where")


def public_model(model: ModelRecord) -> ModelRecord:
    """A local model is known by the digest of its weights, so its path can go."""
    return model.model_copy(update={"name": _public_name(model.name)})


def _public_name(name: str) -> str:
    path = PurePath(name)
    return LOCAL + path.name if path.is_absolute() else name


def public_term(term: Mapping[str, Any]) -> dict[str, Any]:
    readout = term["view"]["through"]
    return {
        **_only(term, _OF_A_TERM),
        "selection": "a baseline" if term["weight"] < 0 else "a dataset",
        "view": {**_only(term["view"], _OF_A_VIEW), "through": readout and _public_name(readout)},
        "settings": _only(term["settings"], _OF_SETTINGS),
    }


def withheld(settings: Mapping[str, Any]) -> list[str]:
    """Return the names of the settings that shaped the texts, and that a file leaves out."""
    return [name for name in _WORDED_SETTINGS if settings.get(name)]


def picks_tokens(decision: Mapping[str, Any], terms: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a probe's thresholds hold only for the tokens that pass a filter, whose words are private."""
    view = decision["view"] or {}
    if "where" in view:
        return bool(view["where"])
    return bool(view) and any(term["view"]["filters"] for term in terms)  # 1.1 left the filter to the terms


def _only(fields: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}
