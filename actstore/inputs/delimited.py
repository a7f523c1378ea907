"""CSV and TSV. The header tells the delimiter; a row that does not fit it is an error, never a guess."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat

from actstore.errors import UsageError, flag
from actstore.inputs.paths import InputPath, extension
from actstore.inputs.records import MAX_CHARACTERS, Records, column_names, fold, shown
from actstore.inputs.text_column import CONVERSATION_NAMES, USUAL_NAMES
from actstore.inputs.text_files import lines
from actstore.inputs.token_ids import TOKEN_ID_NAMES
from actstore.inputs.values import Cell, CommaCell, SemicolonCell, is_text
from actstore.results import FORMULA

DELIMITERS = ",;\t|"
UNSPLIT = "\0"  # occurs in no file that we accept, so a one-column file keeps its commas
HEAD_LINES = 10
HEAD_CHARACTERS = 100_000

_ROW_COLUMNS = {"sequence", "document", "position", "token_id"}  # which all our tables of rows have
_GUARDED = re.compile(f"'(?={FORMULA})")
_COMMA_NUMBER = re.compile(r"\s*-?([0-9][0-9.]*,[0-9]+|[1-9][0-9]{0,2}(\.[0-9]{3}){2,})\s*")  # 4,5 or 1.200.000

Line = tuple[int, str]


def csv_records(path: InputPath, encoding: str, text_column: str | None, *, needs_text: bool) -> Records:
    declared, first, numbered = _open(path, encoding)
    if first is None:
        return
    known = USUAL_NAMES.union(TOKEN_ID_NAMES, CONVERSATION_NAMES, [fold(text_column or "text")])
    delimiter = declared or _delimiter(first[1], known, path)
    head = [first]
    cells = _split(first[1], delimiter)
    if known.isdisjoint(map(fold, cells)):
        head += islice(numbered, HEAD_LINES)
        _refuse_title(head, cells, known, path, needs_text)
        if needs_text:
            _refuse_headerless(first[0], cells, path)
            _refuse_words(head, delimiter, path)
    padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    rows = _rows(chain(head, numbered), delimiter, padded, path)
    if _is_ours(first[1], cells):
        rows = ((place, list(map(_unguarded, row))) for place, row in rows)
    yield from _records(rows, delimiter, counts_blanks=needs_text)


def headerless_records(path: InputPath, encoding: str, header: Sequence[str]) -> Records:
    """The rows of a file whose columns the user has named. The delimiter is the one that gives rows of that width."""
    names = column_names(header, flag("header"))
    declared, first, numbered = _open(path, encoding)
    if first is None:
        return
    head = [first, *islice(numbered, HEAD_LINES)]

    def head_rows(delimiter: str) -> list[list[str]]:
        return list(csv.reader((line[:HEAD_CHARACTERS] for _, line in head), delimiter=delimiter))

    def merit(delimiter: str) -> tuple[int, int]:
        widths = list(map(len, head_rows(delimiter)))
        return widths.count(len(names)), sum(width > 1 for width in widths)

    delimiter = declared or (max(_usual_delimiter(path) + DELIMITERS, key=merit) if len(names) > 1 else UNSPLIT)
    padded = len(names) > 1 and all(cell.startswith(" ") for row in head_rows(delimiter) for cell in row[1:])
    for count, (place, row) in enumerate(_inner(_rows(chain(head, numbered), delimiter, padded, path), len(names))):
        if len(row) < len(names) or any(cell.strip() for cell in row[len(names) :]):
            raise UsageError(
                f"{place}: the row has {len(row)} cell(s), but {flag('header')} names {len(names)}. Name every column, "
                "and quote a text that holds the delimiter."
            )
        if count == 0 and list(map(fold, row[: len(names)])) == list(map(fold, names)):
            raise UsageError(f"{place}: the file has this header already. Leave out {flag('header')}.")
        yield place, dict(zip(names, map(_cell_type(delimiter, row), row), strict=False))


def _cell_type(delimiter: str, row: list[str]) -> type[Cell]:
    if delimiter == ";":
        return SemicolonCell
    return CommaCell if any(map(_COMMA_NUMBER.fullmatch, row)) else Cell


def _is_ours(header: str, names: list[str]) -> bool:
    """Whether `Result.save` wrote the file. It marks the header, and a table of rows is known even after an edit."""
    is_marked = re.match(r'"[\w ]+",[^"]', header) is not None and not header.rstrip().endswith('"')
    return is_marked or set(names) >= _ROW_COLUMNS


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running it as a formula."""
    return cell[1:] if _GUARDED.match(cell) else cell


def _open(path: InputPath, encoding: str) -> tuple[str | None, Line | None, Iterator[Line]]:
    """The delimiter that a `sep=` line declares, the table's first line, and the lines after it."""
    # The limit is global, so it is only ever raised. `_rows` enforces ours.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    numbered = enumerate(lines(path, encoding), 1)
    first = _next_filled(numbered)
    if first and (declared := re.fullmatch(r'"?sep=([^\w" \n])"?[,;\s]*', first[1], re.IGNORECASE)):
        return declared[1], _next_filled(numbered), numbered
    return None, first, numbered


def _usual_delimiter(path: InputPath) -> str:
    return "\t" if extension(path) == ".tsv" else ","


def _next_filled(numbered: Iterator[Line]) -> Line | None:
    return next((line for line in numbered if re.search(rf'[^\s"{DELIMITERS}]', line[1])), None)


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:HEAD_CHARACTERS]], delimiter=delimiter))


def _delimiter(header: str, known: frozenset[str], path: InputPath) -> str:
    def merit(delimiter: str) -> tuple[bool, int]:
        cells = _split(header, delimiter)
        return not known.isdisjoint(map(fold, cells)), len(cells)

    return max(UNSPLIT + _usual_delimiter(path) + DELIMITERS, key=merit)  # a tie goes to the first


def _refuse_title(head: list[Line], cells: list[str], known: frozenset[str], path: InputPath, needs_text: bool) -> None:
    """Raise if a later line makes a better header than the first, which has no known name."""
    if sum(bool(cell.strip()) for cell in cells) > 1:
        return
    below = [(number, line) for number, line in head[1:] if line.strip()]
    for delimiter in DELIMITERS:
        rows = [(number, _split(line, delimiter)) for number, line in below]
        named = [n for n, row in rows if not known.isdisjoint(map(fold, row))]
        wider = [n for n, row in rows if len(row) > len(cells)]
        if better := named or (wider if len(wider) > len(rows) / 2 else []):
            other_ways = (
                f"; if line {head[0][0]} is the header, name the column with {flag('text_column')}; if there is no "
                f"header, use {flag('header')} or {flag('format', 'lines')}"
            )
            raise UsageError(
                f"{path}, line {head[0][0]}: {shown(cells[0])} seems to be a title, above a header on line "
                f"{better[0]}. Remove the lines above the header{other_ways if needs_text else ''}."
            )


def _refuse_headerless(number: int, cells: list[str], path: InputPath) -> None:
    """Raise if the first line, which has no known name, looks like data: a document would be lost."""
    names = [cell.strip() for cell in cells if cell.strip()]
    is_phrase = len(names) == 1 and not re.fullmatch(r"[\w-]{1,40}", names[0])
    if is_phrase or not all(is_text(Cell(name)) for name in names):
        raise UsageError(
            f"{path}, line {number}: {shown(', '.join(names))} does not look like a header. If the file has "
            f"none, name its columns with {flag('header')}, as in {flag('header', 'label,text')}. If that line is the "
            f"header, name the column of texts with {flag('text_column')}."
        )


def _refuse_words(head: list[Line], delimiter: str, path: InputPath) -> None:
    """Raise if the file is a list of single words, in which nothing tells a header from the first of them."""
    rows = [_split(line, delimiter) for _, line in head if line.strip()]
    if all(len(row) == 1 and len(row[0].split()) == 1 for row in rows):
        first = rows[0][0].strip()
        raise UsageError(
            f"{path}, line {head[0][0]}: {shown(first)} may be a header, or the first of the words. If it is a word, "
            f"give {flag('header', 'text')}. If it is the header, give {flag('text_column', first)}."
        )


def _rows(numbered: Iterable[Line], delimiter: str, padded: bool, path: InputPath) -> Iterator[tuple[str, list[str]]]:
    """Lines that are not blank as rows, each with the place where it starts."""
    place, size = "", 0

    def feed() -> Iterator[str]:
        nonlocal place, size
        for number, line in numbered:
            if size == 0:
                place = f"{path}, line {number}"
            size += len(line)
            if size > MAX_CHARACTERS:
                raise UsageError(
                    f"{place}: the row has more than {MAX_CHARACTERS:,} characters, the limit. "
                    "Look for a quote that is never closed, or split the text."
                )
            yield line

    try:
        for row in csv.reader(feed(), delimiter=delimiter, skipinitialspace=padded, strict=True):
            if len(row) > 1 or (row and (row[0].strip() or delimiter == UNSPLIT)):
                yield place, row
            size = 0
    except csv.Error:
        raise UsageError(
            f"{place}: a quote that opens a cell is not closed at the cell's end. "
            'Put the whole cell in quotes, and write a quote inside it as "".'
        ) from None


def _inner(rows: Iterator[tuple[str, list[str]]], width: int) -> Iterator[tuple[str, list[str]]]:
    """Without the rows of empty cells at the end. Others stay, so that each row has the number that pandas gives it."""
    blanks = 0
    for place, row in rows:
        if _is_blank(row):
            blanks += 1
            continue
        yield from repeat((place, [""] * width), blanks)
        blanks = 0
        yield place, row


def _is_blank(row: list[str]) -> bool:
    return len(row) > 1 and not any(cell.strip() for cell in row)


def _records(rows: Iterator[tuple[str, list[str]]], delimiter: str, counts_blanks: bool) -> Records:
    place, header = next(rows, ("", [""]))
    # The first column may go without a name, as pandas writes its index. Other unnamed ones must be empty.
    named = [index for index, cell in enumerate(header) if cell.strip() or index == 0]
    names = column_names((header[index] for index in named), place)
    widths = {len(header), named[-1] + 1}
    is_first = True
    for place, row in _inner(rows, len(header)):
        if _is_blank(row) and not counts_blanks:
            continue
        if is_first and len(row) > named[-1] and not _is_blank(row):
            widths.add(len(row))  # some programs end every row with a delimiter
            is_first = False
        if len(row) not in widths or any(cell.strip() for cell in row[len(header) :]):
            raise UsageError(
                f"{place}: the row has {len(row)} cell(s), but the header has {len(header)}. Quote "
                "a text that holds the delimiter, and remove any title above the table or note below it."
            )
        if len(row) > len(named):
            _refuse_unnamed(row, named, place)
        if row == header and len(named) > 1:
            raise UsageError(f"{place}: the header is repeated. Remove it, or give the files one by one.")
        cell_type = _cell_type(delimiter, row)
        yield place, {name: cell_type(row[index]) for name, index in zip(names, named, strict=True)}


def _refuse_unnamed(row: list[str], named: list[int], place: str) -> None:
    for index in sorted(set(range(len(row))).difference(named)):
        if row[index].strip():
            raise UsageError(
                f"{place}: column {index + 1} holds {shown(row[index])}, but has no name in the header. "
                "Name it, and remove any title above the header."
            )
