"""The explorer gets its numbers by running commands, and shows the command lines that it ran."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from actstore.results import Result
from actstore.store import Store, open_store


class Runnable(Protocol):
    def run(self, values: Mapping[str, Any]) -> Result: ...
    def line(self, values: Mapping[str, Any]) -> str: ...


@dataclass
class Transcript:
    """The commands and notes of one request."""

    location: str
    commands: Mapping[str, Runnable]
    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def store(self) -> Store:
        return open_store(self.location)

    def run(self, command: str, /, shown: Mapping[str, Any] | None = None, **values: Any) -> Result:
        """Run a command on the store. `shown` replaces values in its line, such as the path of a temporary file."""
        self.show(command, **{**values, **(shown or {})})
        result = self.commands[command].run(self._given(values))
        self.notes += result.notes
        return result

    def show(self, command: str, /, **values: Any) -> None:
        self.lines.append(self.commands[command].line(self._given(values)))

    def _given(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"store": self.location, **{name: value for name, value in values.items() if value is not None}}
