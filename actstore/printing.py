"""Results on a terminal. A user's text is shown, and never obeyed: no escape sequence or markup in it acts."""

import re
import sys
from typing import Any

from actstore.errors import flag, speaking_to, worded
from actstore.results import Result

_MOST_ROWS = 60
_MOST_CHARACTERS = {"text": 60}
_NUMBERS_TO_TYPE = ("row", "sequence", "document", "token_id", "feature")  # into an option or a filter
_PROSE = {"prompt", "plain", "steered"}  # a table of these is wrapped even in a pipe; others keep a line for each row
_PIPED_WIDTH = 100
_ACTIVE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)  # controls, and changes of direction


def harmless(text: str) -> str:
    """A text with the characters that a terminal would act on spelled out, as in '\\n'."""
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shown_token(token: str | bytes) -> str:
    """A token for display, in quotes so that its spaces show. Part of a character shows as bytes: '\\xe5\\x9b'."""
    if isinstance(token, str):
        return harmless(repr(token))
    quoted = repr(token.decode(errors="surrogateescape"))
    return harmless(re.sub(r"\\\\|\\udc(..)", lambda match: rf"\x{match[1]}" if match[1] else match[0], quoted))


def visible_token(token: str | bytes) -> str:
    """A token for a page, where a box takes the place of quotes. A space shows as an open box."""
    return shown_token(token)[1:-1].replace(" ", "␣")


@speaking_to("terminal")
def show(result: Result, *, as_json: bool = False) -> None:
    """Print a table for people and its notes or, with `as_json`, the records on stdout and the notes on stderr."""
    if as_json:
        sys.stdout.writelines(result._json_pieces())
        print()
    elif len(result):
        _show_table(result)
    for note in result.notes:
        print(harmless(note), file=sys.stderr if as_json else sys.stdout)
    sys.stdout.flush()


def _show_table(result: Result) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    records, total = result._shown(_MOST_ROWS), len(result if result.digest is None else result.digest)
    names = list(records[0])
    is_prose = set(names) <= _PROSE
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, leading=int(is_prose))
    for name in names:
        is_number = all(isinstance(record[name], int | float | None) for record in records)
        whole = is_number or name == "hook"
        table.add_column(
            Text(harmless(str(name))), justify="right" if is_number else "left", no_wrap=whole, overflow="fold"
        )
    for record in records:
        table.add_row(*(Text(_cell(name, record[name])) for name in names))
    piped_width = _PIPED_WIDTH if is_prose else 10_000
    Console(width=None if sys.stdout.isatty() else piped_width, highlight=False).print(table)
    if total > len(records):
        how = worded(f"{flag('output', 'FILE')} or {flag('json')}")
        print(f"The first {len(records)} of {total:,} rows are shown. For all of them, use {how}.")


def _cell(column: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    if isinstance(value, int):
        return f"{value:,}" if abs(value) > 9999 and column not in _NUMBERS_TO_TYPE else str(value)
    if value is None:
        return ""
    if str(column).endswith("token") and isinstance(value, str | bytes):
        return shown_token(value)
    text, most = str(value), _MOST_CHARACTERS.get(column, 4000)
    return harmless(text if len(text) <= most else f"{text[: most - 3]}...")
