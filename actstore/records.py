"""JSON records that say what is wrong when they cannot be read, and the record of a model."""

import hashlib
import json
from typing import ClassVar, Self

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

    def __hash__(self) -> int:
        return hash((self.name, self.weights, self.tokenizer))

    def difference(self, other: Self) -> str | None:
        """What makes the other model give other values, as a clause. What only one record holds is not compared."""
        if not (self.weights and other.weights):
            return None if self.name == other.name else "its name differs"
        if self.weights != other.weights:
            return "its weights differ"
        ours, theirs = self.config or {}, other.config or {}
        if changed := [name for name in ours if theirs.get(name, ours[name]) != ours[name]]:
            return listing((f"{name} was {ours[name]:.60} and is now {theirs[name]:.60}" for name in changed), 3)
        if self.tokenizer and other.tokenizer and self.tokenizer != other.tokenizer:
            return "its tokenizer differs"
        return None

    def is_same(self, other: Self) -> bool:
        return self.difference(other) is None


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
