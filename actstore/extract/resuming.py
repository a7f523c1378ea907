"""`extract` without inputs: the dataset's own tokens and settings stand in for them."""

import re
from collections.abc import Mapping
from typing import Any

from actstore.errors import NotFoundError, UsageError, flag, listing, suggestion
from actstore.extract.plan.replies import GENERATION_SETTINGS
from actstore.extract.register import changed_options, options_of_record, refuse_other_origin
from actstore.hooks import hook_name
from actstore.inputs import fold
from actstore.models import TODAY
from actstore.records import ModelRecord
from actstore.storage import Storage
from actstore.store import Dataset, DatasetRecord, Store

# On record only when they are given
OPTIONAL_SETTINGS = (
    "chat",
    "system",
    "chat_template",
    "chat_option",
    "reply_column",
    "system_column",
    "token_labels",
    "bos",
    "where",
    "keep_massive",
)


def stored_dataset(storage: Storage, model: ModelRecord | None, name: str) -> Dataset:
    dataset = Dataset.load(storage, model, name) if model else None
    if dataset is None:
        close = suggestion(name, Store(storage, model)) if model else ""
        raise NotFoundError(
            f"No inputs were given, and {storage.location} has no dataset {name!r} to resume. "
            f"To make it, give the files that hold its texts.{close}"
        )
    refuse_other_origin(dataset.record, is_import=False)
    return dataset


def check_given(dataset: Dataset, given: Mapping[str, Any]) -> None:
    """Refuse an option that contradicts the dataset, or that only says how inputs are read."""
    record = dataset.record
    made = {
        **dict.fromkeys([*OPTIONAL_SETTINGS, *GENERATION_SETTINGS]),
        **record.settings,
        **options_of_record(record),
        "shard_rows": record.shard_rows,
    }
    made["columns"] = record.columns
    comparable = {name: value for name, value in given.items() if name in made}
    if made.get("text_column") is None or fold(made["text_column"]) == fold(given.get("text_column", "")):
        comparable.pop("text_column", None)  # a column that was found by itself is not on record
    if "columns" in given and _unrenamed(given["columns"]) == _unrenamed(record.columns):
        del comparable["columns"]
    if "chat_option" in given:
        comparable["chat_option"] = with_stored_date(given["chat_option"], record)
    if differences := changed_options(made, comparable):
        raise UsageError(
            f"{record.name!r} was made with different settings: {'; '.join(differences)}. To go on with this "
            f"dataset, leave those options out. To make another, give the inputs and another {flag('name')}."
        )
    if unused := [flag(name) for name in given if name not in made]:
        raise UsageError(f"No inputs are given, so there is nothing for {listing(unused)} to read. Leave that out.")


def with_stored_date(chat_options: dict[str, Any] | None, record: DatasetRecord) -> dict[str, Any] | None:
    """A template that writes the date keeps to the day on which its dataset was made."""
    today = record.settings.get("chat_option", {}).get(TODAY)
    return chat_options if today is None else {TODAY: today, **(chat_options or {})}


def _unrenamed(columns: list[str]) -> set[str]:
    return {fold(name).removeprefix("input_") for name in columns}


def own_sites(dataset: Dataset) -> list[str]:
    """Patterns for the dataset's hooks at every layer, which is what --layers means when it comes alone."""
    hooks, patterns = dataset.hooks, []
    if hook_name(0, "resid_pre") in hooks and any(hook.endswith("hook_resid_post") for hook in hooks):
        patterns.append("resid")
        hooks = [hook for hook in hooks if not hook.endswith(("hook_resid_pre", "hook_resid_post"))]
    patterns += [re.sub(r"^blocks\.\d+\.", "blocks.*.", hook) for hook in hooks if hook.startswith("blocks.")]
    if not patterns:
        raise UsageError(
            f"{dataset.name!r} has no hook that belongs to a layer. Name the ones to add with {flag('hooks')}."
        )
    return list(dict.fromkeys(patterns))
