"""The explorer gets its numbers by running commands, and shows the command lines that it ran."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from actstore.errors import UsageError
from actstore.results import Result
from actstore.store import Selection, Store, open_store


class Runnable(Protocol):
    def check(self, values: Mapping[str, Any]) -> dict[str, Any]: ...
    def run(self, values: Mapping[str, Any]) -> Result: ...
    def line(self, values: Mapping[str, Any]) -> str: ...


@dataclass(frozen=True)
class GivenSae:
    """What the page must know of the SAE that `explore` was given. Loading the SAE itself takes seconds."""

    name: str
    place: str  # the hook that it reads
    digest: str


@dataclass
class Transcript:
    """The commands and notes of one request."""

    location: str
    commands: Mapping[str, Runnable]
    given_sae: GivenSae | None = None
    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @functools.cached_property
    def store(self) -> Store:
        return open_store(self.location)

    @property
    def sae(self) -> GivenSae:
        if self.given_sae is None:
            raise UsageError("Features need a sparse autoencoder. Start the explorer again with `--sae FOLDER`.")
        return self.given_sae

    def run(self, command: str, /, shown: Mapping[str, Any] | None = None, **values: Any) -> Result:
        """Run a command on the store. `shown` replaces values in its line, such as the path of a temporary file."""
        self.show(command, **{**values, **(shown or {})})
        result = self.commands[command].run(self._given(values))
        self.notes += result.notes
        return result

    def show(self, command: str, /, **values: Any) -> None:
        """The values are checked first, since a page gives all of them as text, and a switch takes no text."""
        runnable = self.commands[command]
        self.lines.append(runnable.line(runnable.check(self._given(values))))

    def some_rows(self, dataset: str, **options: Any) -> Selection:
        """The rows that an analysis would read. If there are none, it says so in the page's words."""
        selection = self.store[dataset].select(**options).as_analysed()
        if selection.record.has_rows and not any(map(len, selection.pieces())):
            if options.get("where") is None:
                raise UsageError(f"{dataset} has no rows after position 0. Choose another dataset.")
            raise UsageError(f"No row of {dataset} passes the filter {options['where']:.200}. Change it, or empty it.")
        return selection

    def _given(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"store": self.location, **{name: value for name, value in values.items() if value is not None}}
