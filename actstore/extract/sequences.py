"""Documents become sequences: the template, the tokens, the BOS, and the cutting of long texts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from actstore.errors import UsageError, listing, suggestion
from actstore.extract.inputs import Documents
from actstore.models.model import Model

_FIELD = re.compile(r"\{\{|\}\}|\{(\w+)\}")


@dataclass(frozen=True)
class Cutting:
    """How documents become sequences. Every length counts the BOS."""

    template: str | None = None
    no_bos: bool = False
    max_tokens: int | None = None
    window: int | None = None
    windows_per_text: int | None = None

    def check(self, model: Model) -> None:
        if self.window is not None and self.window > model.context:
            raise UsageError(
                f"--window {self.window} is past the context of {model.name}. Use {model.context} or less."
            )
        if self.windows_per_text is not None and self.window is None:
            raise UsageError("--windows-per-text needs a length. Add --window T.")
        if not self.no_bos and 1 in (self.window, self.max_tokens):
            raise UsageError("A length of 1 has room for the BOS alone. Raise it, or pass --no-bos.")
        if self.template is not None and "text" not in _FIELD.findall(self.template):
            raise UsageError(f"The template {self.template!r:.200} has no place for the text. Put {{text}} in it.")

    def spans(self, length: int, context: int) -> list[tuple[int, int]]:
        """Which of a document's `length` tokens go into each of its sequences."""
        bos = 0 if self.no_bos else 1
        if self.max_tokens is not None:
            length = min(length, self.max_tokens - bos)
        room = (self.window or context) - bos
        if self.window is None:
            return [(start, min(start + room, length)) for start in range(0, length, room)]
        starts: Sequence[int] = range(0, length - room + 1, room)
        if self.windows_per_text is not None and starts:
            count = min(self.windows_per_text, length - room + 1)
            starts = np.linspace(0, length - room, count).round().astype(int).tolist()
        return [(start, start + room) for start in starts]


class Sequencer:
    """Turns batches of documents into tables of sequences, and counts all that it leaves out or cuts."""

    def __init__(self, model: Model, cutting: Cutting, shortest: int = 1) -> None:
        cutting.check(model)
        self._model, self._cutting, self._shortest = model, cutting, shortest
        self._bos = [] if cutting.no_bos else [model.bos]
        self.counts: Counter[str] = Counter()

    def __call__(self, documents: Documents) -> tuple[pa.Table, dict[str, pa.Array]]:
        """The columns that every sequence has, and the user's own."""
        owners, offsets, texts, tokens = [], [], [], []
        for index, (text, ids, encoding) in enumerate(self._tokenised(documents)):
            spans = self._cutting.spans(len(ids), self._model.context)
            spans = [(start, stop) for start, stop in spans if len(self._bos) + stop - start >= self._shortest]
            self._count(len(ids), spans)
            for start, stop in spans:
                owners.append(index)
                offsets.append(start)
                tokens.append(self._bos + ids[start:stop])
                texts.append(self._text_of(text, ids, encoding, start, stop))
        numbers = np.array(owners, np.int64)
        table = pa.table(
            {
                "document": numbers + self.counts["documents"],
                "token_offset": pa.array(offsets, pa.int64()),
                "token_count": pa.array(map(len, tokens), pa.int32()),
                "text": pa.array(texts, pa.large_string()),
                "token_ids": pa.array(tokens, pa.large_list(pa.int32())),
            }
        )
        self.counts["documents"] += len(documents.texts)
        return table, {name: column.take(numbers) for name, column in documents.columns.items()}

    def _tokenised(self, documents: Documents) -> list[tuple[str | None, list[int], Any]]:
        texts = documents.texts.to_pylist()
        if isinstance(texts[0], list):
            return [(None, self._checked(ids), None) for ids in texts]
        if (template := self._cutting.template) is not None:
            values = {
                name: column.to_pylist() for name, column in documents.columns.items() if f"{{{name}}}" in template
            }
            for name in set(_FIELD.findall(template)) - {"", "text", *values} if texts else ():
                step = suggestion(name, documents.columns) or " For a brace itself, write it twice."
                raise UsageError(
                    f"The template names {{{name}}}, but the columns are {listing(['text', *documents.columns])}.{step}"
                )
            fields = [{**{name: column[i] for name, column in values.items()}, "text": t} for i, t in enumerate(texts)]
            texts = [_filled(template, record) for record in fields]
        return [(text, encoding.ids, encoding) for text, encoding in zip(texts, self._model.encode(texts), strict=True)]

    def _checked(self, ids: list[int]) -> list[int]:
        if self._cutting.template is not None:
            raise UsageError("A template needs texts, and these are token ids. Drop it, or pass texts.")
        if not 0 <= min(ids) <= max(ids) < self._model.vocabulary_size:
            raise UsageError(
                f"The token ids run from {min(ids)} to {max(ids)}, and those of {self._model.name} from 0 to "
                f"{self._model.vocabulary_size - 1}. Tokenise with its own tokenizer, and leave out padding."
            )
        return ids[1:] if ids[:1] == self._bos else ids  # their tokenizer may have added the BOS already

    def _text_of(self, text: str | None, ids: list[int], encoding: Any, start: int, stop: int) -> str | None:
        if text is None:
            return self._model.decode(ids[start:stop]) if self._model.tokenizer else None
        first = encoding.token_to_chars(start)[0] if start else 0
        return text[first : encoding.token_to_chars(stop)[0] if stop < len(ids) else None]

    def _count(self, length: int, spans: list[tuple[int, int]]) -> None:
        used, reached = 0, 0
        for start, stop in spans:  # windows may overlap
            used, reached = used + stop - max(start, reached), stop
        self.counts["dropped_tokens"] += length - used
        self.counts["short_texts"] += not spans
        self.counts["cut_texts"] += bool(spans) and used < length
        self.counts["split_texts"] += len(spans) > 1


def _filled(template: str, fields: dict[str, Any]) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        return "" if fields[match[1]] is None else str(fields[match[1]])

    return _FIELD.sub(value, template)
