"""From paths, globs and folders to files, each with a name and a format."""

import glob
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal, get_args

from actstore.errors import UsageError, flag, listing
from actstore.inputs.buckets import BucketPath

Format = Literal["text", "lines", "labelled", "csv", "json", "parquet"]
InputPath = Path | BucketPath

EXTENSIONS: dict[str, Format] = {
    ".txt": "text",
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
}
COMPRESSIONS = {".gz": "gzip", ".zst": "Zstandard"}
SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


@dataclass(frozen=True)
class File:
    path: InputPath
    name: str | None  # None for a file that was named on its own


def compression(path: PurePath | BucketPath) -> str:
    """The last extension if it is that of a compressed file, or else nothing."""
    suffix = PurePath(path.name.lower()).suffix
    return suffix if suffix in COMPRESSIONS else ""


def extension(path: PurePath | BucketPath) -> str:
    """The extension in lower case, seen through that of the compression."""
    return PurePath(path.name.lower().removesuffix(compression(path))).suffix


def exists(path: str | Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a text too long for a name)


def unreadable(path: InputPath, error: OSError) -> UsageError:
    return UsageError(f"{path} cannot be read: {error.strerror or error}. Check the path and its permissions.")


def file_format(file: File, format: Format | None) -> Format:
    if extension(file.path) in SPREADSHEETS:
        raise UsageError(f"{file.path} is a spreadsheet. Save it as CSV (UTF-8), and give that file.")
    chosen = format or EXTENSIONS.get(extension(file.path))
    if chosen is None:
        stray = (
            " If it is not an input, name the others with a glob, such as 'FOLDER/**/*.parquet'." if file.name else ""
        )
        raise UsageError(
            f"{file.path}: its extension does not tell how to read it. "
            f"Give {flag('format')}, one of {listing(get_args(Format))}.{stray}"
        )
    return "lines" if chosen == "text" and format is None and file.name is None else chosen


def find_files(inputs: Sequence[str]) -> list[File]:
    """The files in the order given; those of a folder or a glob in sorted order."""
    if "" in inputs:
        raise UsageError("The input's path is empty. Give a file, a folder or a glob.")
    paths = [_parsed(path) for path in inputs]
    expanded = [match for path in paths for match in _expand(path)]
    if len(paths) == 1 and expanded[0][0] == paths[0]:
        return [File(paths[0], None)]
    return [File(path, name) for (path, _), name in zip(expanded, _names(expanded), strict=True)]


def local_files(path: str) -> list[Path]:
    """The files on this machine that a path, a folder or a glob names."""
    return [file.path for file in find_files([path]) if isinstance(file.path, Path)]


def _parsed(path: str) -> InputPath:
    if "\0" in path:
        raise UsageError(f"{path!r:.300} holds a NUL character, so it is not a path. Check it.")
    in_bucket = None if exists(path) else BucketPath.parse(path)
    return in_bucket or Path(os.path.expanduser(path))  # noqa: PTH111 (Path raises on ~unknown)


def _expand(path: InputPath) -> Sequence[tuple[InputPath, int]]:
    """Each file, with the number of its path's last parts that make its name."""
    if isinstance(path, BucketPath):
        return path.expand()
    if exists(path):
        if not path.is_dir():
            return [(path, 1)]
        if inside := [(file, len(file.relative_to(path).parts)) for file in _walk(path)]:
            return inside
        raise UsageError(f"The folder {path} holds no files, or only hidden ones. Check the path.")
    matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (Path.glob matches hidden files)
    if files := {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}:
        return [(file, 1) for file in sorted(files)]
    raise UsageError(
        f"No file or folder matches {str(path)[:300]!r}. Check the path. "
        "(From Python, give texts in a list, or as iter(texts) if they look like paths.)"
    )


def _walk(folder: Path) -> Iterator[Path]:
    try:
        for child in sorted(folder.iterdir()):
            if child.name.startswith("."):
                continue
            if not child.is_dir():
                yield child
            elif not any(child.samefile(above) for above in child.parents):  # a link may lead back up
                yield from _walk(child)
    except OSError as error:
        raise unreadable(folder, error) from None


def _names(expanded: list[tuple[InputPath, int]]) -> list[str]:
    """Names that tell the files apart, and hold nothing of where the files as a whole lie."""
    # `resolve` would rename links
    paths = [Path(os.path.abspath(p) if isinstance(p, Path) else f"/{p}") for p, _ in expanded]  # noqa: PTH100
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise UsageError(f"{expanded[paths.index(twice[0])][0]} is among the inputs twice. Give each file once.")
    depths = [depth for _, depth in expanded]
    shared = len(Path(os.path.commonpath(paths)).parts)
    while True:
        names = ["/".join(path.parts[-depth:]) for path, depth in zip(paths, depths, strict=True)]
        counts = Counter(names)
        if len(counts) == len(names):
            return names
        for index, path in enumerate(paths):
            if counts[names[index]] > 1 and depths[index] < len(path.parts) - shared:
                depths[index] += 1
