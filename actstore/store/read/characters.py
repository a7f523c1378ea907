"""Which characters of its sequence's text each token covers.

It is worked out from the tokens' bytes and the text, so it needs no tokenizer and nothing more in the store. Most
tokenizers' tokens spell the text exactly. Those of one that folds case or accents are matched to it one by one.
"""

import codecs
import functools
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actstore.stats import Integers
from actstore.store.format.vocabulary import Vocabulary

_NONE = -1
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


def character_spans(vocabulary: Vocabulary, sequences: pa.Table, needed: Integers) -> tuple[pa.Array, pa.Array]:
    """Each token's first character and the one after its last, aligned with the flattened `token_ids`.

    Tokens that share a character each cover it. Both are null for a token that is not in the text, such as the BOS.
    `needed` says how many of each sequence's first tokens will be looked at. Later ones may be null.
    """
    lists, texts = sequences["token_ids"].combine_chunks(), sequences["text"].combine_chunks()
    ids, counts = lists.flatten(), np.asarray(lists.value_lengths().fill_null(0), np.int64)
    pieces = vocabulary.tokens.take(ids).cast(pa.large_binary())
    if vocabulary.partial is not None:
        pieces = pc.coalesce(vocabulary.partial.take(ids).cast(pa.large_binary()), pieces)
    bounds = np.concatenate([[0], np.cumsum(counts)])
    edges = np.concatenate([[0], np.cumsum(np.asarray(pc.binary_length(pieces)))])
    joined = pc.binary_join(pa.LargeListArray.from_arrays([0, len(pieces)], pieces), pa.scalar(b"", pieces.type))
    content = joined[0].as_py()
    begins_character = np.append(np.frombuffer(content, np.uint8) & 0xC0 != 0x80, True)
    before = np.concatenate([[0], np.cumsum(begins_character)])  # the characters that begin before each byte

    origins, lengths, inexact = np.zeros(len(counts), np.int64), np.zeros(len(counts), np.int64), []
    ranges = edges[bounds].tolist()
    for index, text in enumerate(texts.to_pylist()):
        spelled, written = content[ranges[index] : ranges[index + 1]].rstrip(), (text or "").encode().rstrip()
        if text and written and spelled.endswith(written):  # before it stand the BOS, or a space of the tokenizer's
            origins[index], lengths[index] = before[ranges[index] + len(spelled) - len(written)], len(text)
        elif text and counts[index]:
            inexact.append(index)
    origins, lengths = np.repeat(origins, counts), np.repeat(lengths, counts)
    starts = np.clip(before[edges[:-1] + 1] - 1 - origins, 0, lengths)
    ends = np.clip(before[edges[1:]] - origins, 0, lengths)
    for index in inexact:
        count = min(needed[index] + _LONGEST_CHARACTER, counts[index])
        tokens = vocabulary.spell(lists[index].values, texts[index], 0, count)
        where = slice(bounds[index], bounds[index] + count)
        starts[where], ends[where] = _matched(tokens, texts[index].as_py())
    absent = starts >= ends
    return pa.array(starts, pa.int32(), mask=absent), pa.array(ends, pa.int32(), mask=absent)


def _matched(tokens: Sequence[bytes], text: str) -> Integers:
    """The starts and the ends, found by comparing without case, accents and white space."""
    owners = [index for index, character in enumerate(text) for _ in _folded(character)]
    plain, spans = "".join(map(_folded, text)), np.full((2, len(tokens)), _NONE)
    cursor, reached, is_lost = 0, 0, False  # in `plain`; in `text`; after a token that is not there, such as [UNK]
    for first, stop, piece in _whole_characters(tokens):
        core = _folded(piece)
        if not core:  # white space, or an accent by itself
            following = owners[cursor] if cursor < len(owners) else len(text)
            if not is_lost:
                end = min(reached + len(piece), following)
                spans[:, first:stop] = [[reached], [end]]
                reached = end
            continue
        at = cursor if plain.startswith(core, cursor) else _NONE
        if is_lost and at == _NONE:
            at = _next_word(plain, core, cursor, text, owners)
        if is_lost := at == _NONE:
            continue
        start, end, cursor = owners[at], owners[at + len(core) - 1] + 1, at + len(core)
        spaces = len(piece) - len(piece.lstrip())
        while spaces and start > reached and text[start - 1].isspace():
            start, spaces = start - 1, spaces - 1
        while end < len(text) and unicodedata.combining(text[end]) and not piece[-1].isascii():
            end += 1
        trailing = text[end : end + len(piece) - len(piece.rstrip())]
        reached = end + len(trailing) - len(trailing.lstrip())
        spans[:, first:stop] = [[start], [reached]]
    return spans


def _next_word(plain: str, core: str, cursor: int, text: str, owners: list[int]) -> int:
    """Where a token stands again after unknown ones: nearby, and not in the middle of a word."""
    stop = bisect_left(owners, owners[cursor] + 200) + len(core) if cursor < len(owners) else cursor
    at = plain.find(core, cursor + 1, stop)
    while at != _NONE and core[0].isascii() and core[0].isalnum() and _is_inside_word(text[owners[at] - 1]):
        at = plain.find(core, at + 1, stop)
    return at


def _is_inside_word(previous: str) -> bool:
    return unicodedata.category(previous)[0] not in "ZPC" and not unicodedata.name(previous, "").startswith("CJK")


def _whole_characters(tokens: Sequence[bytes]) -> Iterator[tuple[int, int, str]]:
    """Runs of tokens that together are whole characters, each with its text."""
    decoder, first, piece = codecs.getincrementaldecoder("utf-8")("ignore"), 0, ""
    for stop, token in enumerate(tokens, 1):
        if first == stop - 1 and token.isascii():
            yield first, stop, token.decode()
            first = stop
            continue
        piece += decoder.decode(token)
        if not decoder.getstate()[0]:
            yield first, stop, piece
            first, piece = stop, ""


@functools.lru_cache(maxsize=1 << 16)
def _folded(piece: str) -> str:
    if len(piece) != 1:
        return "".join(map(_folded, piece))
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", piece).casefold())
    return "".join(part for part in parts if unicodedata.category(part) not in ("Mn", "Cc", "Cf", "Zs", "Zl", "Zp"))
