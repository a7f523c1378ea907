"""`--generate`: each prompt becomes a sequence for each of its samples, which goes on with the model's reply.

The replies are sampled first. Their ids are then planned and run like any others.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actstore.errors import UsageError, flag
from actstore.extract.plan.messages import reply_stretches
from actstore.extract.plan.plans import Batch
from actstore.extract.plan.rendering import GENERATED, NEXT_TURN, PART, ROLE, TURN, Rendered, token_values
from actstore.inputs import Spool
from actstore.models import Model
from actstore.store import token_field

_TABLE_TOKENS = 1 << 19
_MOST_REPLIES = 1 << 32


@dataclass(frozen=True)
class Generation:
    """The options of `--generate`, by the names under which a dataset records them."""

    generate: int
    samples: int = 1
    temperature: float = 0.8
    top_p: float = 0.9
    seed: int = 0


GENERATION_SETTINGS = tuple(field.name for field in dataclasses.fields(Generation))


class Asked(NamedTuple):
    """A reply that is needed."""

    document: int
    sample: int
    prompt: list[int]


# It may go through what is asked several times, is told how many that are, and gives the replies in their order.
ReplySource = Callable[[Callable[[], Iterator[Asked]], int], Iterator[list[int]]]


@dataclass(frozen=True)
class Replying:
    model: Model
    generation: Generation
    source: ReplySource

    def __call__(
        self, prompts: Iterable[Batch], counts: Counter[str], trial: Callable[[Batch], object]
    ) -> Iterator[Batch]:
        """Every prompt is checked before the first reply is asked for. Memory holds one table of them.

        Args:
            trial: What will be done to the sequences. It is first tried on one, so that a mistake shows at once.
        """
        with closing(Spool()) as spool:
            total = 0
            for ours, theirs in prompts:
                self._require_room(ours)
                if not total:
                    first = {name: column[:1] for name, column in theirs.items()}
                    trial((self._with_replies(ours[:1], [[0]]), self._with_samples(first, [0])))
                spool.append(ours)
                spool.append(pa.table(dict(theirs)))
                total += len(ours) * self.generation.samples
            if total > _MOST_REPLIES:
                raise UsageError(f"{flag('samples')} asks for {total:,} replies. Ask for fewer at a time.")
            replies = self.source(lambda: self._asked(spool), total)
            for index in range(0, len(spool), 2):
                for (ours, theirs), samples in self._repeated(spool[index], spool[index + 1]):
                    new = list(itertools.islice(replies, len(ours)))
                    counts["replies"] += len(new)
                    counts["cut_replies"] += sum(bool(ids) and ids[-1] not in self.model.ends for ids in new)
                    yield self._with_replies(ours, new), self._with_samples(theirs, samples)

    def _require_room(self, prompts: pa.Table) -> None:
        lengths = np.asarray(prompts["token_count"])
        room = self.model.context - int(lengths.max())
        if room >= self.generation.generate:
            return
        document = prompts["document"][int(lengths.argmax())].as_py()
        step = f"Shorten it, or use {flag('generate', room)}." if room > 0 else "Shorten it."
        raise UsageError(
            f"Document {document:,} (counted from 0) leaves room for {max(room, 0):,} new tokens in the context of "
            f"{self.model.name}, which holds {self.model.context:,}. {step}"
        )

    def _asked(self, spool: Spool) -> Iterator[Asked]:
        for index in range(0, len(spool), 2):
            table = spool[index]
            for document, ids in zip(table["document"].to_pylist(), table["token_ids"].to_pylist(), strict=True):
                yield from (Asked(document, sample, ids) for sample in range(self.generation.samples))

    def _repeated(self, ours: pa.Table, theirs: pa.Table) -> Iterator[tuple[Batch, Any]]:
        """Each prompt once for each sample, with the samples' numbers, in tables of bounded size."""
        longest = int(np.max(ours["token_count"])) + self.generation.generate
        most = max(_TABLE_TOKENS // longest, 1)
        total = len(ours) * self.generation.samples
        for start in range(0, total, most):
            owners, samples = np.divmod(np.arange(start, min(start + most, total)), self.generation.samples)
            columns = {name: theirs[name].combine_chunks().take(owners) for name in theirs.column_names}
            yield (ours.take(owners), columns), samples

    def _with_samples(self, theirs: Any, samples: Any) -> dict[str, Any]:
        """The samples' numbers come last. A user's own column keeps its name."""
        name = "sample"
        while name in map(str.lower, theirs):
            name = f"reply_{name}"
        return {**theirs, name: pa.array(samples)}

    def _with_replies(self, prompts: pa.Table, replies: Sequence[list[int]]) -> pa.Table:
        lengths = np.array([len(ids) for ids in replies], np.int64)
        new: dict[str, pa.Array] = {
            "token_ids": pa.array(itertools.chain.from_iterable(replies), pa.int32()),
            token_field(GENERATED): pa.repeat(True, int(lengths.sum())),
        }
        is_chat = NEXT_TURN in prompts.column_names
        if is_chat:
            new |= {token_field(name): values for name, values in self._chat_columns(prompts, replies).items()}
        prompt_lengths = np.asarray(prompts["token_count"], np.int64)
        bounds = np.append(0, np.cumsum(prompt_lengths + lengths))
        is_new = np.repeat(np.tile([False, True], len(lengths)), np.stack([prompt_lengths, lengths], 1).ravel())
        order = np.argsort(np.argsort(is_new, kind="stable"))  # from all prompts and then all replies, to each in turn
        columns = {name: prompts[name] for name in prompts.column_names if name != NEXT_TURN}
        for name in columns:
            if name == "token_ids" or name.startswith(token_field("")):
                old = prompts[name].combine_chunks().flatten()
                values = pa.concat_arrays([old, new.get(name, pa.nulls(int(lengths.sum()), old.type))])
                columns[name] = pa.LargeListArray.from_arrays(bounds, values.take(order))
        columns["token_count"] = pa.array(np.diff(bounds), pa.int32())
        columns["text"] = pa.array(self._texts(prompts, replies, is_chat), pa.large_string())
        return pa.table(columns)

    def _texts(self, prompts: pa.Table, replies: Sequence[list[int]], is_chat: bool) -> Iterator[str | None]:
        """A chat's text has the token that ends the turn, as it has all the template's."""
        for text, prompt, ids in zip(prompts["text"].to_pylist(), prompts["token_ids"], replies, strict=True):
            if text is None:
                yield None
                continue
            ending = self.model.decode(ids[-1:]) if is_chat and ids and ids[-1] in self.model.ends else ""
            yield text + self.model.continuation(prompt.as_py(), ids) + ending

    def _chat_columns(self, prompts: pa.Table, replies: Sequence[list[int]]) -> dict[str, pa.Array]:
        """The role, the turn and the part of each new token. The one that ends the turn is the template's."""
        texts, offsets = [], []
        for text, turn, ids in zip(prompts["text"].to_pylist(), prompts[NEXT_TURN].to_pylist(), replies, strict=True):
            pieces = [self.model.vocabulary[token] or " " for token in ids]
            ends = np.cumsum([0, *map(len, pieces)])
            said = "".join(piece for token, piece in zip(ids, pieces, strict=True) if token not in self.model.ends)
            stretches = reply_stretches(said, turn, is_thinking=text.rstrip().endswith("<think>"))
            marks: dict[str, list[Any]] = {
                ROLE: [(0, len(said), "assistant")],
                TURN: [(0, len(said), turn)],
                PART: [(start, end, part) for start, end, _, part in stretches],
            }
            texts.append(Rendered("".join(pieces), marks))
            offsets.append(np.stack([ends[:-1], ends[1:]], axis=1))
        return token_values(texts, offsets, [ROLE, TURN, PART])
