"""JSON records that say what is wrong when they cannot be read, and the record of a model."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from actstore.errors import DamagedError, listing


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)
    advice: ClassVar[str] = "Delete that file and run the command that made it again: finished parts are kept."

    def encode(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    @classmethod
    def decode(cls, url: str, content: bytes, advice: str | None = None) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        if problem["type"] == "literal_error" and isinstance(problem["input"], str):
            raise DamagedError(
                f"{url} seems to be from a newer release: this one does not know the {field} "
                f"{problem['input']!r:.80}. Upgrade actstore."
            )
        cause = f"{field:.80}: {problem['msg']}" if field else problem["msg"]
        if problem["type"] != "json_invalid" and cls._has_other_fields(content):
            raise DamagedError(f"{url} seems to be from a newer release ({cause}). Upgrade actstore.")
        raise DamagedError(f"{url} is damaged ({cause}). {advice or cls.advice}")

    @classmethod
    def _has_other_fields(cls, content: bytes) -> bool:
        """Besides all that are required: a name with a flipped bit would stand in the place of one."""
        fields = json.loads(content)
        required = {name for name, field in cls.model_fields.items() if field.is_required()}
        return isinstance(fields, dict) and required <= fields.keys() and not fields.keys() <= cls.model_fields.keys()


class ModelRecord(Record):
    """The model that a store is tied to. All but the name is unknown if arrays were imported without it."""

    name: str
    weights: str | None = None
    layers: int | None = None
    width: int | None = None
    tokenizer: str | None = None
    config: dict[str, str] | None = None
    breaks: tuple[int, ...] | None = None  # the blocks whose input is not the output of the block before
    commit: str | None = None  # on the Hugging Face Hub
    xet_weights: str | None = None  # what 1.x recorded as `weights`, if the Hub's client stored the files with Xet

    def __hash__(self) -> int:
        return hash((self.name, self.weights, self.tokenizer))

    @property
    def is_encoder(self) -> bool:
        """False if its configuration is unknown."""
        written = self.config or {}
        text = {name.removeprefix("text_config."): value for name, value in written.items() if "text_config." in name}
        return bool(written) and is_encoder({name: json.loads(value) for name, value in (written | text).items()})

    @property
    def pinned(self) -> str:
        """The name that gives these very files, wherever the Hub's branches have moved."""
        return (
            f"{self.name.partition('@')[0]}@{self.commit}"
            if self.commit and not self.name.startswith("/")
            else self.name
        )

    def difference(self, other: Self) -> str | None:
        """What makes the other model give other values, as a clause. What only one record holds is not compared."""
        difference = self._difference(other)
        if difference and self.commit and self.name == other.name and self.commit != other.commit:
            return f"{difference} (it was {self.pinned})"
        return difference

    def _difference(self, other: Self) -> str | None:
        if not (self.weights and other.weights):
            return None if self.name == other.name else "its name differs"
        if not {self.weights, self.xet_weights or self.weights} & {other.weights, other.xet_weights}:
            return "its weights differ"
        ours, theirs = self.config or {}, other.config or {}
        if changed := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
            return listing((f"{name} was {ours[name]:.60} and is now {theirs[name]:.60}" for name in changed), 3)
        if self.tokenizer and other.tokenizer and self.tokenizer != other.tokenizer:
            return "its tokenizer differs"
        return None

    def is_same(self, other: Self) -> bool:
        return self.difference(other) is None


def is_encoder(config: Mapping[str, Any]) -> bool:
    """Whether a token sees those after it, as in BERT, by a language model's configuration."""
    if config.get("use_bidirectional_attention") in (True, "all") or config.get("is_causal") is False:
        return True
    if config.get("model_type") == "gpt2" or config.get("is_encoder_decoder") or config.get("is_decoder"):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
