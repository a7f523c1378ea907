"""Opening the storage that a location names: a folder, or a prefix in a bucket."""

import re
from pathlib import Path

from actstore.errors import UsageError
from actstore.rehearsal import current_rehearsal
from actstore.storage.bucket import Bucket
from actstore.storage.folder import Folder
from actstore.storage.objects import Storage
from actstore.storage.rehearsed import rehearsed

__all__ = ["Bucket", "Folder", "Storage", "open_storage"]


def open_storage(location: str | Path) -> Storage:
    storage, rehearsal = _storage_at(location), current_rehearsal.get()
    return storage if rehearsal is None else rehearsed(storage, rehearsal)


def _storage_at(location: str | Path) -> Storage:
    # pathlib folds the two slashes of a URL into one
    if match := re.fullmatch(r"(s3|gs):/{1,2}([^/]+)/*(.*?)/*", str(location)):
        return Bucket(f"{match[1]}://{match[2]}/{match[3]}".rstrip("/"))
    try:
        if location and "://" not in str(location):
            return Folder(str(Path(location).expanduser().resolve()))
    except (ValueError, OSError, RuntimeError):  # a NUL, a name that is too long, an unknown ~user or a loop of links
        pass
    raise UsageError(
        f"Cannot keep a store at {str(location)!r:.200}. Name a folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX."
    )
