"""A job file's YAML, read without guessing: every value stays the text that was typed, as on the command line.

So `no`, `007` and `1e5` get their meaning from the option that they are given to, and never from YAML.
"""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import yaml

from actstore.errors import UsageError, message_of
from actstore.jobs.variables import NAME, Value, Variables

_MOST_BYTES = 1 << 20
# Aliases and ranges can make a job far larger than its file, so it is measured with both written out.
_MOST = {"values": 100_000, "characters": 10_000_000, "numbers in ranges": 2_000_000}
_RANGE = re.compile(r"(?<!\d)(\d{1,5})-(\d{1,5})(?!\d)")
_NOTHING = ("null", "Null", "NULL", "~")
# Inside { }, YAML would take the braces of ${NAME} for its own. It is shown two characters of no meaning instead.
_BRACED, _MASKED = re.compile(rf"\$\{{({NAME})\}}"), re.compile(f"\\$\ue000({NAME})\ue001")
_QUOTE = "Put quotes around a value that holds any of , : # [ ] { } or starts with one of ! & * % @."


@dataclass(frozen=True)
class Entry:
    key: str
    line: int
    node: yaml.Node


class JobText:
    def __init__(self, path: Path, shown: str) -> None:
        self._shown, self._size = shown, Counter[str]()
        self.variables: Variables | None = None  # without them, ${NAME} is a text like any other
        try:
            with path.open("rb") as file:
                content = file.read(_MOST_BYTES + 1)
            if len(content) > _MOST_BYTES:
                raise UsageError(f"{shown} is over {_MOST_BYTES >> 20} MB. Keep a job's texts in separate files.")
            self._text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
            self.root: yaml.Node | None = yaml.compose(_BRACED.sub("$\ue000\\1\ue001", self._text), yaml.BaseLoader)
        except OSError as error:
            raise UsageError(f"Cannot read {shown}: {error.strerror}. Name a job file.") from None
        except (UnicodeError, yaml.reader.ReaderError, RecursionError):
            raise UsageError(f"{shown} is not a job file in UTF-8. Check the name and the encoding.") from None
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            assert mark is not None
            tabbed = self._text[mark.index : mark.index + 1] == "\t"
            step = "Use spaces instead of tabs." if tabbed else f"Check the indentation. {_QUOTE}"
            problem = ", ".join(filter(None, [error.context, error.problem]))
            raise UsageError(f"{shown}, line {mark.line + 1}: {problem}. {step}") from None
        except UsageError:
            raise
        except (ValueError, OverflowError):
            raise UsageError(
                f"{shown} has an escape or a number that YAML cannot read. Put single quotes around a backslash."
            ) from None

    def error(self, node: yaml.Node | Entry, problem: str, within: str = "") -> UsageError:
        line = node.line if isinstance(node, Entry) else node.start_mark.line + 1
        return UsageError(f"{', '.join(filter(None, [self._shown, f'line {line}', within]))}: {problem}")

    def entries(self, node: yaml.Node, within: str = "", depth: int = 0) -> dict[str, Entry]:
        """A mapping's entries, by their keys spelled with '_'. `<<` brings in those of other mappings."""
        self._visit(node, within)
        if is_blank(node):
            return {}
        if not isinstance(node, yaml.MappingNode) or depth > 20:
            raise self.error(node, "expected `NAME: VALUE` pairs here.", within)
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key, value in node.value:
            self._visit(key, within)
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(key, f"expected a name here. {_QUOTE}", within)
            name = key.value.replace("-", "_")
            if name in own:
                raise self.error(key, f"{key.value!r} is on line {own[name].line} already. Give it once.", within)
            own[name] = Entry(_unmasked(key.value), key.start_mark.line + 1, value)
            if name == "<<":
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self.entries(other, within, depth + 1) | merged
        own.pop("<<", None)
        return merged | own

    def value(self, entry: Entry, within: str = "") -> Value:
        """An entry's value, with the variables put in."""
        written = self._written(entry, within)
        if self.variables is None:
            return written
        try:
            value = self.variables.filled(written, lambda characters: self._count("characters", characters))
        except UsageError as error:
            raise self.error(entry, message_of(error), within) from None
        self._grow("values", len(value) if isinstance(value, list) and value != written else 0, entry, within)
        return value

    def _written(self, entry: Entry, within: str) -> Value:
        node = entry.node
        if is_blank(node):
            step = "Write `NAME: VALUE`. Inside { }, a comma ends a value: write [1, 10], or use quotes."
            raise self.error(entry, f"{entry.key!r} has no value. {step}", within)
        if isinstance(node, yaml.SequenceNode):
            self._visit(node, within)
            return [self._scalar(item, entry.key, within) for item in node.value]
        text = self._scalar(node, entry.key, within)
        return None if _is_plain(node) and text in _NOTHING else text

    def _scalar(self, node: yaml.Node, key: str, within: str) -> str:
        self._visit(node, within)
        if not isinstance(node, yaml.ScalarNode) or is_blank(node):
            raise self.error(node, f"{key!r} takes a value or a list of values. {_QUOTE}", within)
        end = node.end_mark.index
        if _is_plain(node) and re.match(r" #[\d{]", self._text[end : end + 3]):  # as in "We are #1"
            raise self.error(node, f"in {key!r}, YAML drops all from the # on as a comment. {_QUOTE}", within)
        try:  # JSON, which is YAML too, writes an emoji as a surrogate pair
            return _unmasked(node.value).encode("utf-16-le", "surrogatepass").decode("utf-16-le")
        except UnicodeError:
            raise self.error(node, f"{key!r} holds half of a surrogate pair. Type the character.", within) from None

    def count_ranges(self, entry: Entry, value: Value, within: str) -> None:
        """Call it for an option that takes numbers, before '1-99999' is written out."""
        for text in [value] if isinstance(value, str) else value or []:
            spans = (max(int(last) - int(first) + 1, 0) for first, last in _RANGE.findall(text))
            self._grow("numbers in ranges", sum(spans), entry, within)

    def _grow(self, what: str, amount: int, where: yaml.Node | Entry, within: str) -> None:
        try:
            self._count(what, amount)
        except UsageError as error:
            raise self.error(where, message_of(error), within) from None

    def _count(self, what: str, amount: int) -> None:
        self._size[what] += amount
        if self._size[what] > _MOST[what]:
            raise UsageError(f"the job has over {_MOST[what]:,} {what}, counting each alias. Split it.")

    def _visit(self, node: yaml.Node, within: str) -> None:
        self._grow("values", 1, node, within)
        if isinstance(node, yaml.ScalarNode):
            self._grow("characters", len(node.value), node, within)
        if self._text.startswith("!", node.start_mark.index) or not node.tag.endswith((":str", ":seq", ":map")):
            raise self.error(node, f"YAML tags are not read. {_QUOTE}", within)


def _unmasked(text: str) -> str:
    return _MASKED.sub(r"${\1}", text)


def is_blank(node: yaml.Node) -> bool:
    return _is_plain(node) and not node.value


def _is_plain(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style
