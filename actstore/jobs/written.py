"""The files that a job's steps write, and whether a path that a later step reads leads to them."""

import fnmatch
import glob
from collections.abc import Iterable
from pathlib import Path


class Written:
    """A set of absolute paths. A question about a plain path takes a time that does not grow with the set."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._paths: set[str] = set()
        self._folders: set[str] = set()
        for path in paths:
            self.add(path)

    def add(self, path: str) -> None:
        self._paths.add(path)
        self._folders.update(map(str, Path(path).parents))

    def is_named_by(self, path: str) -> bool:
        """Whether `path` is one of the paths, a folder above one, or a glob that matches one."""
        if path in self._paths or path in self._folders:
            return True
        return glob.has_magic(path) and any(Path(made).match(path) for made in fnmatch.filter(self._paths, path))

    def holds(self, path: str) -> bool:
        """Whether `path` is inside one of the paths, as a file is inside the demo's folder."""
        return not self._paths.isdisjoint(map(str, Path(path).parents))
