"""Texts to token ids, in memory that does not grow with the length of a text.

A tokenizer needs over a hundred bytes per character while it works. So a long text goes through it in overlapping
chunks, which are joined where both chunks give the same tokens. The ids are those of the text tokenised whole.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from tokenizers.models import Unigram

from actstore.errors import UsageError
from actstore.models import Model

Integers = NDArray[np.signedinteger[Any]]

CHUNK_CHARACTERS = 1 << 17
OVERLAP_CHARACTERS = 1 << 12  # two chunks must agree on the middle half of it
_SHIFTS = 8  # places at which a chunk may start, since in a run such as "aaaa" the tokens depend on where it does
_TAIL = 4  # tokens kept from a cut text's end, to see whether it closes with an encoder's special tokens


@dataclass(frozen=True)
class Tokens:
    ids: Integers  # of all the texts, one after another; the middle of a long one may be left out
    bounds: Integers  # where each text's ids start, and where the last one's end
    counts: Integers  # of each text, with those left out

    @classmethod
    def of(cls, lists: pa.Array) -> Tokens:
        bounds = np.asarray(lists.offsets, np.int64)
        return cls(np.asarray(lists.flatten()), bounds - bounds[0], np.diff(bounds))


@dataclass(frozen=True)
class Locator:
    """Where in its text each token lies."""

    start: Callable[[int], int]  # from a token's index to the index of its first character
    offsets: Callable[[], Integers]  # (tokens, 2): of each, its first character and the one after its last


@dataclass(frozen=True)
class _Chunk:
    begin: int
    end: int
    ids: Integers
    offsets: Integers  # (tokens, 2), in the whole text
    words: list[int] | None  # each token's word, if the tokens of a word can depend on all of it

    @property
    def starts(self) -> Integers:
        return self.offsets[:, 0]

    def within(self, first: int, stop: int) -> Integers:
        return np.flatnonzero((self.starts >= first) & (self.starts < stop))


class Tokeniser:
    """Several threads may use one. The work is done outside the GIL, and spread over all cores."""

    def __init__(self, model: Model) -> None:
        self._name, self._tokenizer = model.name, model.require_tokenizer()
        self.cancelled = threading.Event()

    def __call__(self, texts: Sequence[str], located: int, most: int | None) -> tuple[Tokens, dict[int, Locator]]:
        """The tokens, and a locator for each text of more than `located` characters.

        Of a long text, no more than its first `most` tokens need to be kept.
        """
        ids: list[Any] = [None] * len(texts)
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        is_long, locators, counts = lengths > 2 * CHUNK_CHARACTERS, {}, {}
        for with_offsets in (False, True):  # it is faster without
            indices = np.flatnonzero(~is_long & ((lengths > located) == with_offsets)).tolist()
            for index, encoding in zip(indices, self._encode([texts[i] for i in indices], with_offsets), strict=True):
                ids[index] = encoding.ids
                if with_offsets:
                    locators[index] = _locator(encoding)
        for index in np.flatnonzero(is_long).tolist():
            ids[index], offsets, counts[index] = self._long(texts[index], most)
            locators[index] = Locator(offsets[:, 0].item, offsets.view)
        tokens = Tokens.of(pa.array(ids, pa.large_list(pa.int32())))
        tokens.counts[list(counts)] = list(counts.values())
        return tokens, locators

    def locators(self, texts: list[str]) -> list[Locator]:
        return [_locator(encoding) for encoding in self._encode(texts, True)]

    def _encode(self, texts: list[str], with_offsets: bool) -> list[Any]:
        if self.cancelled.is_set():
            raise CancelledError
        encode = self._tokenizer.encode_batch if with_offsets else self._tokenizer.encode_batch_fast
        try:
            return list(encode(texts, add_special_tokens=False))
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"The tokenizer of {self._name} cannot read a text: {error}. Check the input.") from None

    def _long(self, text: str, most: int | None) -> tuple[Integers, Integers, int]:
        """The ids that are kept, the offsets of each but the last few, and the number of all the tokens."""
        ids, offsets, count = [], [], 0
        tail = np.empty(0, np.int32)
        for more_ids, more_offsets in self._joined_chunks(text):
            room = len(more_ids) if most is None else max(most - count, 0)
            ids.append(more_ids[:room].copy())
            offsets.append(more_offsets[:room].copy())
            tail = np.concatenate([tail, more_ids[room:]])[-_TAIL:]
            count += len(more_ids)
        return np.concatenate([*ids, tail]), np.concatenate(offsets), count

    def _joined_chunks(self, text: str) -> Iterator[tuple[Integers, Integers]]:
        chunk, first = self._chunk(text, 0, CHUNK_CHARACTERS), 0
        while chunk.end < len(text):
            if (joint := self._following(text, chunk)) is None:  # one token or word fills the overlap
                chunk = self._chunk(text, chunk.begin, 2 * (chunk.end - chunk.begin))
                continue
            stop, following, following_first = joint
            yield chunk.ids[first:stop], chunk.offsets[first:stop]
            chunk, first = following, following_first
        yield chunk.ids[first:], chunk.offsets[first:]

    def _following(self, text: str, chunk: _Chunk) -> tuple[int, _Chunk, int] | None:
        """The next chunk, between the indices that the first shared token has in the old chunk and in the new."""
        quarter = OVERLAP_CHARACTERS // 4
        middle = chunk.end - 3 * quarter, chunk.end - quarter
        before, ours = chunk.within(chunk.end - 4 * quarter, middle[0]), chunk.within(*middle)
        if not len(before) or not len(ours) or (chunk.words and chunk.words[ours[0]] == chunk.words[ours[-1]]):
            return None
        for shift in range(_SHIFTS):
            following = self._chunk(text, int(chunk.starts[before[0]]) + shift, CHUNK_CHARACTERS)
            theirs = following.within(*middle)
            same_ids = np.array_equal(chunk.ids[ours], following.ids[theirs])
            if same_ids and np.array_equal(chunk.starts[ours], following.starts[theirs]):
                return int(ours[0]), following, int(theirs[0])
        return None

    def _chunk(self, text: str, begin: int, size: int) -> _Chunk:
        (encoding,) = self._encode([text[begin : begin + size]], True)
        words = encoding.word_ids if isinstance(self._tokenizer.model, Unigram) else None
        return _Chunk(begin, begin + size, np.array(encoding.ids, np.int32), _offsets(encoding) + begin, words)


def _locator(encoding: Any) -> Locator:
    return Locator(lambda token: int(encoding.token_to_chars(token)[0]), lambda: _offsets(encoding))


def _offsets(encoding: Any) -> Integers:
    return np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int32, 2 * len(encoding)).reshape(-1, 2)
