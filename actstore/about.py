"""What a saved result says about itself, besides its table.

A Parquet file holds it in its metadata. Other programs read a CSV or JSON file as a table and nothing else, so there
it lies beside the table, in the hidden file .NAME.about.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from actstore.drafts import local_path, replacing

_LONGEST_NAME = 255  # of a file, in bytes


@dataclass(frozen=True)
class About:
    kind: str | None = None
    notes: list[str] = field(default_factory=list)
    made_by: dict[str, Any] = field(default_factory=dict)
    sha256: str | None = None  # of the file that this lies beside

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=1, default=str).encode()

    @classmethod
    def decode(cls, content: bytes) -> "About":
        """Anything that is not such a record says nothing."""
        try:
            stored = json.loads(content)
            about = cls(**{one.name: stored[one.name] for one in fields(cls) if one.name in stored})
        except (ValueError, TypeError, RecursionError):
            return cls()
        shapes = [(about.notes, list), (about.made_by, dict), (about.kind, str | None)]
        return about if all(isinstance(value, kind) for value, kind in shapes) else cls()


def about_path(path: str | Path) -> Path:
    file = local_path(path)
    name = f".{file.name}.about"
    if len(name.encode(errors="surrogateescape")) > _LONGEST_NAME:
        name = f".{hashlib.sha256(name.encode(errors='surrogateescape')).hexdigest()}.about"
    return file.with_name(name)


def write_about(path: str | Path, about: About) -> None:
    with replacing(about_path(path)) as draft:
        draft.write_bytes(about.encode())


def read_about(path: str | Path) -> About:
    """What lies beside a file. Once the file has been changed, that no longer says what made it."""
    try:
        about = About.decode(about_path(path).read_bytes())
    except OSError:
        return About()
    return about if about.sha256 == sha256_of(local_path(path)) else About()


def sha256_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
