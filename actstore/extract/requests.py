"""From the options of `extract` to the work that is left, by way of its inputs or of the dataset's stored tokens."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from actstore.errors import UsageError, flag
from actstore.extract.generating import Generating
from actstore.extract.limits import check_shard_rows
from actstore.extract.plan.cutting import Cutting
from actstore.extract.plan.planning import plan_corpus
from actstore.extract.plan.plans import Plan
from actstore.extract.plan.pooling import PoolingFilter
from actstore.extract.plan.rendering import PART, Form
from actstore.extract.plan.sequences import Sequencer
from actstore.extract.plan.tokenising import Cluster
from actstore.extract.register import Work, describe, refuse_other_origin, steer_option
from actstore.extract.resuming import OPTIONAL_SETTINGS, check_given, own_sites, stored_dataset, with_stored_date
from actstore.extract.steering import Steering, require_effect
from actstore.extract.summary import column_notes, opening_notes, sequence_notes
from actstore.hooks import LOSS
from actstore.inputs import Corpus
from actstore.models import (
    DEFAULT_MODEL,
    Intervention,
    Model,
    Products,
    choose_hooks,
    find_model,
    has_chat_template,
    recorded_model,
    require_loss,
)
from actstore.options import Layers, Location, Names
from actstore.records import ModelRecord
from actstore.runtime import progress
from actstore.storage import Storage
from actstore.store import Dataset, DatasetRecord, Dtype, Keep, Precision, check_model, stored_model

_BATCHES_BEFORE_THE_MODEL = 8  # so that most mistakes in an input show before a model is fetched


class Default(str):
    """A default that can be told from the same value given. Without inputs, the dataset's own setting replaces it."""

    __slots__ = ()


@dataclass(frozen=True)
class Task:
    work: Work
    model: Model
    hooks: list[str]
    notes: list[str]
    counts: Counter[str] | None = None  # of what was skipped, split or cut, if inputs were read
    warnings: list[str] = field(default_factory=list)  # those of the notes that matter even if nothing is run


@dataclass(frozen=True)
class ExtractionRequest:
    storage: Storage
    name: str
    model: Location | None
    hooks: Names
    layers: Layers | None
    loss: bool
    form: Form
    cutting: Cutting
    steering: Steering
    generating: Generating
    keep: Keep
    keep_first: bool
    keep_massive: bool
    where: str | None
    dtype: Dtype | Literal["auto"]
    precision: Precision | Literal["auto"]
    shard_rows: int | None
    arithmetic: Callable[[], tuple[Precision, Products | None]]  # for a new dataset; it may have to ask a cluster
    cluster: Cluster | None  # whose workers may tokenise

    @contextmanager
    def from_store(self, reading: Mapping[str, Any]) -> Iterator[Task]:
        """It reads the dataset's records, and none of its tables."""
        stores_model = stored_model(self.storage)
        stored = stored_dataset(self.storage, stores_model, self.name)
        options = {name: getattr(self, name) for name in ("keep", "keep_first", "dtype", "precision", "shard_rows")}
        options = {name: value for name, value in options.items() if value != "auto"}
        options |= {**reading, **self._settings(self.form, reading), **self.generating.given}
        options["steer"] = steer_option(self.steering.intervention(self.storage, stored.model, stored))
        check_given(stored, {name: value for name, value in options.items() if _is_given(value)})
        model, identity = self._find_model(stores_model)
        if _is_given(self.hooks) or self.layers is not None:
            widths = choose_hooks(model, self.hooks if _is_given(self.hooks) else own_sites(stored), self.layers)
        else:
            widths = {hook: width for extraction in stored.extractions for hook, width in extraction.hooks.items()}
        if not widths:
            raise UsageError(f"{self.name!r} has no hooks. Name the ones to extract with {flag('hooks')}.")
        work = Work.find(
            self.storage, identity, None, stored.record, stored, widths | self._loss(model, stored.record.keep)
        )
        notes = self._loss_notes(work.record)
        yield Task(work, model, [hook for hook in widths if hook != LOSS], notes, warnings=notes)

    @contextmanager
    def from_inputs(self, inputs: Any, reading: Mapping[str, Any]) -> Iterator[Task]:
        if self.keep_first and self.keep != "mean":
            raise UsageError(
                f"In extract, {flag('keep_first', True)} works only with {flag('keep', 'mean')}. Otherwise give it "
                "when you analyse."
            )
        if self.keep_massive and self.keep != "mean":
            raise UsageError(
                f"In extract, {flag('keep_massive', True)} works only with {flag('keep', 'mean')}. Otherwise give it "
                "when you analyse."
            )
        if self.where is not None and self.keep not in ("last", "mean"):
            raise UsageError(
                f"In extract, {flag('where')} chooses the tokens to pool, so it needs {flag('keep', 'last')} or "
                f"{flag('keep', 'mean')}. Otherwise filter when you analyse."
            )
        if self.cutting.no_bos and self.cutting.bos is not None:
            raise UsageError(f"{flag('bos')} puts a token first, and {flag('no_bos', True)} puts none. Give only one.")
        if self.dtype == "int8" and self.keep == "stats":
            raise UsageError(
                f"{flag('dtype', 'int8')} is a way to store rows, and {flag('keep', 'stats')} stores none. Leave out "
                "one of them."
            )
        stores_model = stored_model(self.storage)
        stored = Dataset.load(self.storage, stores_model, self.name) if stores_model else None
        if stored:
            refuse_other_origin(stored.record, is_import=False)
        elif self.keep != "stats":
            check_shard_rows(self.shard_rows)
        self.generating.check(self.cutting, reading["reply_column"], stored)
        find = functools.cache(lambda: self._find_model(stores_model))
        with self._corpus(inputs, reading, stored, lambda: find()[0]) as corpus, ExitStack() as plans:
            with progress("Reading", corpus.limit, "texts") as advance:
                while corpus.batches < _BATCHES_BEFORE_THE_MODEL and (count := corpus.read_batch()):
                    advance(count)
            model, identity = find()
            widths, loss = choose_hooks(model, self.hooks, self.layers), self._loss(model, self.keep)
            intervention = self._intervention(model, identity, stored, widths | loss)
            self.generating.check_model(model, self.cutting, corpus.is_chat)
            form, sequencer = self._sequencer(corpus, model, stored)
            pooling = None if self.where is None else PoolingFilter(model, self.where, self.keep_first)
            replying = self.generating.replying(
                self.storage, self.name, stored, model, intervention, lambda: self.arithmetic()[0]
            )
            per_token = self.keep in ("all", "stats")
            plan, counts = plans.enter_context(
                plan_corpus(corpus, sequencer, per_token, pooling, replying, self.cluster)
            )
            notes = [
                *opening_notes(model, form, self.cutting, corpus.kind, counts),
                *sequence_notes(model, self.cutting, counts),
                *self.generating.notes(stored),
            ]
            self._require_sequences(plan, counts)
            stored = stored or self._made_meanwhile()
            settings = self._settings(form, reading) | self.generating.settings()
            made = {"documents": counts["documents"], "settings": settings}
            record = self._describe(plan, model, identity, stored, intervention=intervention, **made)
            work = Work.find(self.storage, identity, plan, record, stored, widths | loss)
            notes = [*corpus.notes(), *column_notes(plan, form), *notes, *self._loss_notes(record)]
            yield Task(work, model, list(widths), notes, counts)

    def _intervention(
        self, model: Model, identity: ModelRecord, stored: Dataset | None, hooks: Collection[str]
    ) -> Intervention | None:
        if (intervention := self.steering.intervention(self.storage, identity, stored)) is None:
            return None
        from actstore.models import require_steerable

        require_steerable(model, intervention)
        if stored is None and not self.generating.is_asked:  # which it changes, whatever the hooks
            require_effect(intervention, hooks)
        return intervention

    def _loss(self, model: Model, keep: str) -> dict[str, int]:
        """The loss is computed and stored as a hook of width 1 is."""
        if not self.loss:
            return {}
        if keep == "stats":
            raise UsageError(
                f"{flag('loss')} is a column of the rows, and {flag('keep', 'stats')} stores none. Leave out one of "
                "them."
            )
        require_loss(model)
        return {LOSS: 1}

    def _loss_notes(self, record: DatasetRecord) -> list[str]:
        if self.loss and LOSS in map(str.lower, [*record.columns, *record.token_columns]):
            return ["The input has a column 'loss', which hides the model's. To see that one, rename your column."]
        return []

    def _made_meanwhile(self) -> Dataset | None:
        """Planning can take hours, in which another run may have made the dataset."""
        stores_model = stored_model(self.storage)
        return Dataset.load(self.storage, stores_model, self.name) if stores_model else None

    def _find_model(self, stores_model: ModelRecord | None) -> tuple[Model, ModelRecord]:
        model = (
            recorded_model(stores_model, self.model) if stores_model else find_model(str(self.model or DEFAULT_MODEL))
        )
        identity = model.record
        if stores_model:
            check_model(self.storage, stores_model, identity)
        return model, identity

    def _corpus(
        self, inputs: Any, reading: Mapping[str, Any], stored: Dataset | None, model: Callable[[], Model]
    ) -> Corpus:
        form = self.form

        def takes_chats() -> bool:
            if stored and not stored.record.settings.get("chat"):
                return False
            return form.chat_template is not None or has_chat_template(model())

        return Corpus(
            inputs,
            **reading,
            token_labels=form.token_labels,
            template=form.template,
            chat=form.implies_chat,
            takes_chats=takes_chats,
        )

    def _sequencer(self, corpus: Corpus, model: Model, stored: Dataset | None) -> tuple[Form, Sequencer]:
        """Return it with the form as the input and the chat template have settled it."""
        form = dataclasses.replace(self.form, chat=corpus.is_chat, is_prompt=self.generating.is_asked)
        if stored and form.chat:
            form = dataclasses.replace(form, chat_option=with_stored_date(form.chat_option, stored.record))
        shortest = 2 if self.keep == "mean" and not self.keep_first and not form.is_prompt else 1
        with_parts = stored is None or any(name.endswith(PART) for name in stored.record.token_columns)  # 1.x has none
        sequencer = Sequencer(model, self.cutting, form, corpus.kind, shortest=shortest, with_parts=with_parts)
        return dataclasses.replace(form, chat_option=sequencer.chat_options or None), sequencer

    def _settings(self, form: Form, reading: Mapping[str, Any]) -> dict[str, Any]:
        """How the texts were prepared, for the dataset's record."""
        options = {**dataclasses.asdict(form), **dataclasses.asdict(self.cutting), **reading}
        options |= {"where": self.where, "keep_massive": self.keep_massive}
        always = ("template", "no_bos", "max_tokens", "window", "windows_per_text", "strip", "limit", "text_column")
        return {name: options[name] for name in (*always, *(n for n in OPTIONAL_SETTINGS if _is_given(options[n])))}

    def _require_sequences(self, plan: Plan, counts: Counter[str]) -> None:
        if not plan.sequences and counts["unpooled_sequences"]:
            raise UsageError(
                f"No token passes {self.where!r:.200}, so there is nothing to pool. Position 0 never does, unless "
                f"{flag('keep_first')} is given. Change {flag('where')}, or check that the texts have such tokens."
            )
        if not plan.sequences:
            window = self.cutting.window
            need = (
                f"a window of {window} tokens. Use a shorter {flag('window')}" if window else "a row. Check the input"
            )
            raise UsageError(f"None of the {counts['documents']:,} texts is long enough for {need}.")

    def _describe(
        self,
        plan: Plan,
        model: Model,
        identity: ModelRecord,
        stored: Dataset | None,
        **fields: Any,
    ) -> DatasetRecord:
        usual_rows = stored.record.shard_rows if stored else plan.shard_rows(model.width, self.keep, is_computed=True)
        dtype: str = self.dtype
        if dtype == "auto":
            dtype = stored.record.dtype if stored and stored.record.dtype != "int8" else "float16"
        asked = ("exact", "half") if self.precision == "auto" else (self.precision,)
        if stored and stored.record.precision in asked:
            precision, products = stored.record.precision, stored.record.products
        else:
            precision, products = self.arithmetic()
        return describe(
            plan,
            identity,
            name=self.name,
            keep=str(self.keep),
            mean_has_first=self.keep_first,
            dtype=dtype,
            precision=precision,
            products=products,
            shard_rows=self.shard_rows or usual_rows,
            **fields,
        )


def _is_given(value: object) -> bool:
    return value is not None and value is not False and not isinstance(value, Default)
