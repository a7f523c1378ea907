"""Documents become sequences: the template, the tokens, the special tokens around them, and the cutting."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from actstore.errors import UsageError, flag
from actstore.extract.plan.cutting import Cutting, Spans
from actstore.extract.plan.rendering import GENERATED, NEXT_TURN, Form, Rendered, Renderer, token_values
from actstore.extract.plan.tokens import Locator, Tokeniser, Tokens
from actstore.inputs import Documents, InputKind
from actstore.models import Model, Wrapping
from actstore.stats import Integers
from actstore.store import token_field

_GROUP_CHARACTERS = 1 << 19  # of texts that are tokenised together
_TABLE_TOKENS = 1 << 19  # in one table of sequences, since overlapping windows can multiply a text
_CHARACTERS_PER_TOKEN = 4  # only a guess at which texts will be cut: a wrong one costs time


@dataclass(frozen=True)
class _Group:
    """Tokenised documents. A document's body is its tokens without the special ones that it brought along."""

    first: int  # the index of its first document in the batch
    texts: list[str] | None  # None for token ids
    tokens: Tokens
    locators: dict[int, Locator]
    opened: Integers  # 1 where a document starts with a start token of its own, else 0
    lengths: Integers  # of the bodies
    values: dict[str, pa.Array] = field(default_factory=dict)  # the token columns, aligned with the ids
    next_turns: list[int] = field(default_factory=list)


def is_bare(form: Form, cutting: Cutting, kind: InputKind) -> bool:
    """Whether no token is added, whatever the model: a chat template adds its own, and ids can be taken as they are."""
    return form.chat or (kind == "token ids" and cutting.no_bos)


class Sequencer:
    """Turns batches of documents into tables of sequences. Several threads may use one."""

    def __init__(
        self, model: Model, cutting: Cutting, form: Form, kind: InputKind, *, shortest: int = 1, with_parts: bool = True
    ) -> None:
        if form.chat and cutting.bos is not None:
            raise UsageError(
                f"A chat template writes its own first token, so {flag('bos')} has no place. To give two models the "
                f"same tokens, give both one {flag('chat_template')}."
            )
        self.model = model
        self._cutting = cutting
        self._shortest = shortest
        self._form = form
        self._wrapping = Wrapping() if is_bare(form, cutting, kind) else Wrapping.of(model, cutting.no_bos, cutting.bos)
        self._accepted = list(self._wrapping.accepted)
        self._special = len(self._wrapping.before) + len(self._wrapping.after)
        cutting.check(model, self._special)
        self._renderer = Renderer(model, form, with_parts)
        if cutting.no_bos and self._renderer.writes_bos:
            raise UsageError(
                f"The chat template writes a BOS token itself, so {flag('no_bos', True)} cannot hold. Leave it out, "
                f"or give {flag('chat_option', 'bos_token=')} instead."
            )
        self._tokeniser = None if kind == "token ids" else Tokeniser(model)
        self.chat_options = self._renderer.chat_options
        settled = dataclasses.replace(form, chat_option=self.chat_options or None)  # it may hold today's date
        # It makes the same one in another process.
        self.for_model = functools.partial(
            Sequencer, cutting=cutting, form=settled, kind=kind, shortest=shortest, with_parts=with_parts
        )

    def cancel(self) -> None:
        """Make the threads that use it stop soon."""
        if self._tokeniser:
            self._tokeniser.cancelled.set()

    def __call__(self, documents: Documents, counts: Counter[str]) -> Iterator[pa.Table]:
        """Our columns and the token columns, with `document` counted from the start of the batch.

        All that is skipped, split or cut is added to `counts`.
        """
        for group in self._groups(documents, counts):
            only_bos = group.opened * (group.texts is not None)  # such a text still gives its one row
            spans = self._cutting.spans(group.lengths, self.model.context, self._special, only_bos)
            spans = spans[np.flatnonzero(spans.stops - spans.starts + self._special >= self._shortest)]
            counts.update(spans.losses(group.lengths))
            counts["own_bos"] += int(group.opened.sum())
            table_numbers = np.cumsum(spans.stops - spans.starts + self._special) // _TABLE_TOKENS
            edges = np.flatnonzero(np.diff(table_numbers, prepend=-1, append=-1))
            for first, stop in itertools.pairwise(edges):
                yield self._table(group, spans[first:stop])

    def _groups(self, documents: Documents, counts: Counter[str]) -> Iterator[_Group]:
        if self._tokeniser is None:
            yield self._group(0, None, self._checked(Tokens.of(documents.texts)), {})
            return
        cutting, columns, first = self._cutting, self._renderer.token_columns, 0
        longest_whole = 0 if cutting.window else min(cutting.max_tokens or self.model.context, self.model.context)
        most = cutting.max_tokens and cutting.max_tokens + 1  # the next token says where the last one ends
        for rendered in _grouped(self._renderer(documents, counts)):
            texts = [item.text for item in rendered]
            located = -1 if columns else _CHARACTERS_PER_TOKEN * longest_whole
            group = self._group(first, texts, *self._tokeniser(texts, located, most))
            if columns:
                group.values.update(token_values(rendered, _offsets(group), columns))
            group.next_turns.extend(item.next_turn for item in rendered)
            yield group
            first += len(texts)

    def _checked(self, tokens: Tokens) -> Tokens:
        if (highest := tokens.ids.max()) >= self.model.vocabulary_size:
            raise UsageError(
                f"The token ids run from {tokens.ids.min()} to {highest}, and those of {self.model.name} from 0 to "
                f"{self.model.vocabulary_size - 1}. Tokenise with its own tokenizer, and hide any padding "
                "with an attention_mask."
            )
        return tokens

    def _group(self, first: int, texts: list[str] | None, tokens: Tokens, locators: dict[int, Locator]) -> _Group:
        after = self._wrapping.after
        opened, closed = tokens.counts > 0, tokens.counts > len(after)
        opened[opened] = np.isin(tokens.ids[tokens.bounds[:-1][opened]], self._accepted)
        for back, token in enumerate(reversed(after), 1):
            closed[closed] = tokens.ids[tokens.bounds[1:][closed] - back] == token
        lengths = tokens.counts - opened - closed * len(after)
        return _Group(first, texts, tokens, locators, opened.astype(np.int64), lengths)

    def _table(self, group: _Group, spans: Spans) -> pa.Table:
        before, after = self._wrapping.before, self._wrapping.after
        sizes, opened = spans.stops - spans.starts, group.opened[spans.owners]
        bounds = np.concatenate([[0], np.cumsum(sizes + self._special)])
        documents = group.tokens.bounds[spans.owners]
        shifts = documents + opened + spans.starts - len(before) - bounds[:-1]
        sources = np.arange(bounds[-1]) + np.repeat(shifts, sizes + self._special)
        ids = group.tokens.ids.take(sources, mode="clip").astype(np.int32, copy=False)  # right but for special tokens
        if before:
            ids[bounds[:-1]] = np.where(opened, group.tokens.ids[documents], before[0])
        for back, token in enumerate(reversed(after), 1):
            ids[bounds[1:] - back] = token
        self.model.require_embedded(int(ids.max()))
        is_special = np.zeros(len(ids), bool)
        for offset in range(len(before)):
            is_special[bounds[:-1] + offset] = True
        for back in range(1, len(after) + 1):
            is_special[bounds[1:] - back] = True
        table = pa.table(
            {
                "document": spans.owners + group.first,
                "token_offset": spans.starts,
                "token_count": np.diff(bounds).astype(np.int32),
                "text": pa.array(self._texts(group, spans), pa.large_string()),
                "token_ids": pa.LargeListArray.from_arrays(bounds, ids),
            }
            | {
                token_field(name): pa.LargeListArray.from_arrays(
                    bounds, values.take(pa.array(sources, mask=is_special))
                )
                for name, values in group.values.items()
            }
        )
        if self._form.is_prompt and self._form.chat:
            table = table.append_column(NEXT_TURN, [np.array(group.next_turns)[spans.owners]])
        if self._form.is_prompt:
            flags = pa.LargeListArray.from_arrays(bounds, np.zeros(len(ids), bool))
            table = table.append_column(token_field(GENERATED), flags)
        return table

    def _texts(self, group: _Group, spans: Spans) -> list[str] | list[None]:
        """The stretch of its document's text that each sequence covers."""
        opened = group.opened[spans.owners]
        if group.texts is None or self._tokeniser is None:
            if self.model.tokenizer is None:
                return [None] * len(spans)
            bodies = group.tokens.bounds[spans.owners] + opened
            ranges = zip(bodies + spans.starts, bodies + spans.stops, strict=True)
            ids = [group.tokens.ids[start:stop].tolist() for start, stop in ranges]
            return list(self.model.tokenizer.decode_batch(ids, skip_special_tokens=False))
        texts = [group.texts[owner] for owner in spans.owners.tolist()]
        starts_late, stops_early = spans.starts > 0, spans.stops < group.lengths[spans.owners]
        partial = np.flatnonzero(starts_late | stops_early)
        lacking = sorted(set(spans.owners[partial].tolist()) - group.locators.keys())
        group.locators.update(zip(lacking, self._tokeniser.locators([group.texts[i] for i in lacking]), strict=True))
        columns = spans.owners, spans.starts + opened, spans.stops + opened, starts_late, stops_early
        rows = zip(partial.tolist(), *(column[partial].tolist() for column in columns), strict=True)
        for index, owner, start, stop, is_late, is_early in rows:
            locate = group.locators[owner].start
            texts[index] = texts[index][locate(start) if is_late else 0 : locate(stop) if is_early else None]
        return texts


def _offsets(group: _Group) -> list[Integers]:
    """For each document, aligned with its ids. The last ids of a long one that was cut have none, and get zeros."""
    sizes = np.diff(group.tokens.bounds).tolist()
    known = [group.locators[index].offsets() for index in range(len(sizes))]
    return [
        k if len(k) == size else np.pad(k, [(0, size - len(k)), (0, 0)]) for k, size in zip(known, sizes, strict=True)
    ]


def _grouped(texts: Iterable[Rendered]) -> Iterator[list[Rendered]]:
    group: list[Rendered] = []
    characters = 0
    for text in texts:
        group.append(text)
        characters += len(text.text)
        if characters >= _GROUP_CHARACTERS:
            yield group
            group, characters = [], 0
    if group:
        yield group
