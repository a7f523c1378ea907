"""A job's variables: `vars` in the file, `--set` on the command line, and `${NAME}` in any value."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from actstore.errors import UsageError, flag, listing, suggestion

Value = str | list[str] | None
Settings = str | Sequence[str] | Mapping[str, Any]
Set = Annotated[
    Settings | None,
    Field(
        description="Replace one of the file's `vars`, as in model=gpt2. Repeat the option for more. In Python, also "
        "a dict."
    ),
]

NAME = r"[A-Za-z_][\w-]*"
_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")  # with a second dollar sign, it stands for itself


def parse_settings(settings: Settings | None) -> dict[str, Value]:
    """The values of `--set`. They are never read as YAML, and never searched for `${NAME}`."""
    if isinstance(settings, Mapping):
        return {str(name): _as_value(value) for name, value in settings.items()}
    values: dict[str, Value] = {}
    for setting in [settings] if isinstance(settings, str) else settings or []:
        name, equals, value = str(setting).partition("=")
        if not equals:
            raise UsageError(f"{flag('set')} takes NAME=VALUE, not {setting!r:.100}.")
        if values.setdefault(name, value) != value:
            raise UsageError(f"{flag('set')} gives {name!r:.100} two values. Run the job once for each.")
    return values


def _as_value(value: Any) -> Value:
    if isinstance(value, list | tuple | range):
        return list(map(str, value))
    return None if value is None else str(value)


class Variables:
    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self.used: set[str] = set()

    def filled(self, value: Value, count: Callable[[int], None]) -> Value:
        """A value with its variables put in. `count` is told the characters that each adds, before it adds them."""
        if not isinstance(value, list):
            return None if value is None else self._filled_text(value, count)
        items: list[str] = []
        for text in value:
            item = self._filled_text(text, count)
            items += [item] if isinstance(item, str) else item or []
        return items

    def _filled_text(self, text: str, count: Callable[[int], None]) -> Value:
        def value_of(name: str) -> Value:
            if name not in self.values:
                step = (
                    suggestion(name, self.values)
                    or f" `vars` has {listing(self.values)}. For the text itself, write $${{...}}."
                )
                raise UsageError(f"there is no variable {name!r:.100}.{step}")
            self.used.add(name)
            value = self.values[name]
            count(sum(len(item) + 1 for item in value) if isinstance(value, list) else len(value or ""))
            return value

        def piece(match: re.Match[str]) -> str:
            if match[1]:
                return match[0][1:]
            if not isinstance(value := value_of(match[2]), str):
                what = "has no value" if value is None else "is a list"
                raise UsageError(
                    f"the variable {match[2]!r} {what}, so it cannot be part of a text. Give it one value, in `vars` "
                    f"or with {flag('set')}."
                )
            return value

        whole = _REFERENCE.fullmatch(text)
        return value_of(whole[2]) if whole and not whole[1] else _REFERENCE.sub(piece, text)
