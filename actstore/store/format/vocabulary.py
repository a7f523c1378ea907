"""A store's tokens as text, and as bytes where a token is only part of a character."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actstore.records import ModelRecord
from actstore.storage import Storage
from actstore.store.format.layout import REPAIR, VOCABULARY_KEY
from actstore.store.format.tables import has_fields, read_table, write_table

_FIELDS = pa.schema({"token_id": pa.int32(), "token": pa.string(), "bytes": pa.binary()})
_UNREADABLE = "\ufffd"  # what decoding puts in place of one to three bytes that are not a whole character
_BEFORE, _AFTER = 8, 4  # tokens of context; a causal model has seen only those before


@dataclass(frozen=True)
class Vocabulary:
    tokens: pa.Array  # by id
    partial: pa.Array | None  # the bytes of tokens that are not whole characters; 1.0.0 did not keep them

    def spell(self, ids: pa.Array, text: pa.Scalar | None, start: int, stop: int) -> list[bytes]:
        """The bytes of some of the tokens of a sequence, which has these ids and this text."""
        tokens = self.tokens.take(ids[start:stop]).to_pylist()
        if self.partial is not None:
            partial = self.partial.take(ids[start:stop]).to_pylist()
            return [content or token.encode() for content, token in zip(partial, tokens, strict=True)]
        if text is None or not text.is_valid or not any(_UNREADABLE in token for token in tokens):
            return [token.encode() for token in tokens]
        return bytes_from_text(self.tokens.take(ids[: stop + 3]).to_pylist(), text.as_py())[start:stop]

    def in_context(self, ids: pa.Array, text: pa.Scalar | None, positions: Sequence[int]) -> list[str]:
        """Each of a sequence's tokens at these positions among its neighbours: 'the old [[wizard]] smiled'."""
        first = max(min(positions) - _BEFORE, 0)
        tokens = self.spell(ids, text, first, max(positions) + _AFTER + 1)
        return [_among_neighbours(tokens, position - first) for position in positions]


def _among_neighbours(tokens: Sequence[bytes], index: int) -> str:
    """The brackets hold whole characters."""
    leading = b"".join(tokens[max(index - _BEFORE, 0) : index])
    whole = leading + b"".join(tokens[index : index + _AFTER + 1])
    first = len(leading)
    last = first + len(tokens[index])
    while 0 < first < len(whole) and _continues(whole[first]):
        first -= 1
    while last < len(whole) and _continues(whole[last]):
        last += 1
    before, after = whole[:first].decode(errors="ignore"), whole[last:].decode(errors="ignore")
    return f"{before}[[{whole[first:last].decode(errors='backslashreplace')}]]{after}"


def _continues(byte: int) -> bool:
    return byte & 0xC0 == 0x80


def bytes_from_text(tokens: Sequence[str], text: str) -> list[bytes]:
    """Cut a text's bytes so that each piece decodes to its token. A token that the text lacks keeps its own bytes."""
    content = text.encode()
    # For each offset that the tokens so far can end at, their bytes as a linked list. A sequence may start
    # within the first character of its text.
    reached: dict[int, tuple[bytes, object] | None] = dict.fromkeys(range(4))
    for token in tokens:
        whole, gaps = token.encode(), token.count(_UNREADABLE)
        following: dict[int, tuple[bytes, object] | None] = {}
        for start, earlier in reached.items():
            for stop in range(start + len(whole), start + len(whole) - 2 * gaps - 1, -1):
                if stop <= len(content) and content[start:stop].decode(errors="replace") == token:
                    following.setdefault(stop, (content[start:stop], earlier))
        reached = dict(list(following.items())[:16]) or {at: (whole, earlier) for at, earlier in reached.items()}
    pieces, link = [], reached[max(reached)]
    while link is not None:
        pieces.append(link[0])
        link = link[1]  # type: ignore[assignment]
    return pieces[::-1]


@functools.lru_cache(maxsize=4)
def vocabulary(storage: Storage, model: ModelRecord) -> Vocabulary:
    """`model` is there for the cache: a folder may be reused for another."""
    return read_vocabulary(storage)


def read_vocabulary(storage: Storage) -> Vocabulary:
    def check(table: pa.Table) -> bool:
        numbered = np.array_equal(table["token_id"], np.arange(len(table)))
        return has_fields(table, _FIELDS) and numbered and not table["token"].null_count

    table = read_table(storage, VOCABULARY_KEY, advice=REPAIR, check=check)
    partial = table["bytes"].combine_chunks() if "bytes" in table.column_names else None
    return Vocabulary(table["token"].combine_chunks(), partial)


def write_vocabulary(storage: Storage, tokens: Sequence[str | bytes]) -> None:
    """A token that is not whole characters is given by its bytes."""
    texts = [token if isinstance(token, str) else token.decode(errors="replace") for token in tokens]
    partial = [None if isinstance(token, str) else token for token in tokens]
    write_table(storage, VOCABULARY_KEY, pa.table([range(len(tokens)), texts, partial], schema=_FIELDS), ["token_id"])
