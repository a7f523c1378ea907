"""Entering a plan into a store: as a new dataset, to resume one, or to add hooks to one. Anything else is refused."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from actstore.background import map_ahead
from actstore.errors import UsageError, flag, listing
from actstore.extract.plan.plans import Plan
from actstore.hooks import canonical
from actstore.models import Intervention
from actstore.records import ModelRecord, fingerprint
from actstore.runtime import progress
from actstore.stats import Integers
from actstore.storage import Storage
from actstore.store import (
    Dataset,
    DatasetRecord,
    Dtype,
    ExtractionRecord,
    IndexBuilder,
    Standard,
    claim_hooks,
    dataset_key,
    finish_removal,
    has_sequences,
    new_extraction,
    require_room,
    token_column,
    write_extraction,
    write_sequences,
    write_store,
)

_TOKEN_COLUMNS = ("token_ids", "token_count", "text", "document", "token_offset")
_SAMPLE_TABLES, _SAMPLE_ROWS = 16, 1024
_SHORT_SAMPLE, _LONG_SAMPLE = 128, 2048  # tokens
_TABLES_AT_ONCE = 16  # a large plan has tens of thousands, and a bucket takes tens of milliseconds over each


def describe(plan: Plan, model: ModelRecord, **fields: Any) -> DatasetRecord:
    """A plan's record. Its fingerprint covers all that decides what is written where, and no path."""
    layout = [fields[name] for name in ("keep", "mean_has_first", "dtype", "precision", "shard_rows")]
    if first_position := fields["settings"].get("first_position"):
        layout.append(first_position)
    if fields["settings"].get("keep_massive"):
        layout.append("keep_massive")
    if intervention := fields.get("intervention"):
        layout.append(Intervention.model_validate(intervention).fingerprint)
    return DatasetRecord(
        fingerprint=fingerprint(model.weights or model.name, plan.digests, layout),
        sequences=plan.sequences,
        tokens=plan.tokens,
        rows=plan.rows,
        columns=plan.columns,
        token_columns=plan.token_columns,
        digests=plan.digests,
        **{"input_rows": plan.input_rows, **fields},
    )


def options_of_record(record: DatasetRecord) -> dict[str, Any]:
    """The options that decide how values are stored, and that no digest covers."""
    return {
        "keep": record.keep,
        "keep_first": record.mean_has_first,
        "dtype": record.dtype,
        "precision": record.precision,
        "first_position": record.settings.get("first_position"),
        "keep_massive": record.settings.get("keep_massive"),
        "steer": steer_option(record.intervention),
    }


def steer_option(intervention: Intervention | None) -> str | None:
    """Return words for an intervention that differ whenever its values do."""
    return None if intervention is None else f"{intervention.describe():.55} ({intervention.fingerprint})"


def changed_options(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{flag(name)} was {_shown(old.get(name))} and is now {_shown(value)}"
        for name, value in new.items()
        if old.get(name) != value
    ]


def refuse_other_origin(stored: DatasetRecord, *, is_import: bool) -> None:
    """A dataset's values are all computed by actstore or all imported, since only the first can be computed again."""
    if is_import and not stored.is_imported:
        raise UsageError(
            f"{stored.name!r} was made by extract, and import can add arrays only to a dataset that import made. "
            f"Import under another {flag('name')}, with {flag('lengths')} and {flag('metadata')} to keep the sequences "
            "and their columns."
        )
    if stored.is_imported and not is_import:
        raise UsageError(
            f"{stored.name!r} was imported, so it holds no tokens to run a model on. To finish it or to add a hook, "
            f"run `actstore import` again. To extract texts, choose another {flag('name')}."
        )


def require_same(stored: DatasetRecord, asked: DatasetRecord) -> None:
    """Refuse other texts or settings under a dataset's name, naming the difference."""
    refuse_other_origin(stored, is_import=asked.is_imported)
    differences = changed_options(options_of_record(stored), options_of_record(asked))
    if asked.is_imported and stored.keep != asked.keep:  # import has no --keep
        differences[0] = f"it has one row per {'token' if stored.per_token else 'sequence'} (see {flag('lengths')})"
    old, new = stored.intervention, asked.intervention
    if old and new and old.describe() == new.describe() and old.fingerprint != new.fingerprint:
        differences[-1] = f"the vector of {flag('steer')} has other values now"
    annotating = ""
    if stored.digests != asked.digests:
        columns = [n for n in {**stored.digests, **asked.digests} if stored.digests.get(n) != asked.digests.get(n)]
        if not asked.is_imported and (
            settings := changed_options(stored.settings, dict.fromkeys(stored.settings) | asked.settings)
        ):
            differences += settings
        elif stored.documents != asked.documents:
            differences.append(f"it has {stored.documents:,} texts, and the input has {asked.documents:,}")
        elif asked.is_imported and "token_count" in columns:
            differences.append("the lengths of the sequences differ")
        elif set(columns) & set(_TOKEN_COLUMNS):
            differences.append(
                f"the texts differ in wording or order ({stored.tokens:,} tokens then, {asked.tokens:,} now)"
            )
        elif own := [token_column(name) for name in columns if name != "first_row"]:  # that follows from --keep
            differences.append(f"the texts are the same, but the columns differ: {listing(own)}")
            annotating = (
                f" To change columns without running the model, use `actstore annotate STORE {stored.name} TABLE --on "
                "KEY --overwrite`, and leave the input as it was. To finish it or to add hooks, give no inputs."
            )
    if not differences and stored.shard_rows != asked.shard_rows:
        differences.append(f"{flag('shard_rows')} was {stored.shard_rows} and is now {asked.shard_rows}")
    if differences:
        raise UsageError(
            f"{stored.name!r} exists, and was made with different settings: {'; '.join(differences)}. "
            f"Choose another {flag('name')}, or delete it first with `actstore remove STORE {stored.name}`.{annotating}"
        )


def _other_values(record: DatasetRecord, hooks: Iterable[str]) -> UsageError:
    return UsageError(
        f"{record.name!r} has other values at {listing(hooks)}. Choose another {flag('name')} or {flag('hook')}, "
        f"or delete it first with `actstore remove STORE {record.name}`."
    )


def _shown(value: object) -> str:
    return "not given" if value is None or value is False else "given" if value is True else f"{value!r:.80}"


@dataclass(frozen=True)
class Work:
    """What is left to do for a command."""

    storage: Storage
    model: ModelRecord
    plan: Plan | None  # None if the dataset's stored tokens are used
    record: DatasetRecord
    stored: Dataset | None
    extractions: list[ExtractionRecord]  # unfinished ones that hold hooks asked for, and a new one for the rest

    @classmethod
    def find(
        cls,
        storage: Storage,
        model: ModelRecord,
        plan: Plan | None,
        record: DatasetRecord,
        stored: Dataset | None,
        hooks: Mapping[str, int],
        source: str | None = None,
        dtype: Dtype | None = None,
    ) -> "Work":
        extractions, missing = [], dict(hooks)
        if stored is not None:
            require_same(stored.record, record)
            record, present = stored.record, set(map(canonical, stored.arrays))
            missing = {hook: width for hook, width in hooks.items() if canonical(hook) not in present}
            holders = {e.fingerprint: e for e, _ in map(stored.source, hooks.keys() - missing.keys())}
            if source is not None and any(holder.source != source for holder in holders.values()):
                raise _other_values(record, hooks)
            extractions = [holders[key] for key in sorted(holders) if key not in stored.marked]
        if missing:
            extractions.append(new_extraction(record, missing, source, dtype))
        return cls(storage, model, plan, record, stored, extractions)

    def together_with(self, other: "Work") -> "Work":
        """Return both as one, so that the dataset has a record of each hook before any is complete."""
        extractions = {extraction.fingerprint: extraction for extraction in (*self.extractions, *other.extractions)}
        return dataclasses.replace(self, extractions=list(extractions.values()))

    def with_standards(self, standards_for: Callable[[ExtractionRecord], Mapping[str, Standard]]) -> "Work":
        """Return the work with what a new int8 extraction needs to know of its hooks."""

        def completed(extraction: ExtractionRecord) -> ExtractionRecord:
            if extraction.dtype != "int8" or extraction.standards or all(map(self.record.is_column, extraction.hooks)):
                return extraction
            standards = standards_for(extraction)
            return new_extraction(self.record, extraction.hooks, extraction.source, "int8", standards)

        return dataclasses.replace(self, extractions=list(map(completed, self.extractions)))

    def with_cutoffs(self, cutoffs_for: Callable[[ExtractionRecord], Mapping[str, float]]) -> "Work":
        """Return the work with the lengths above which a new extraction's means or statistics leave a token out."""
        begun = {extraction.fingerprint for extraction in self.stored.extractions} if self.stored else set()

        def completed(one: ExtractionRecord) -> ExtractionRecord:
            if one.fingerprint in begun or not (cutoffs := cutoffs_for(one)):
                return one
            return new_extraction(self.record, one.hooks, one.source, one.dtype, one.standards, cutoffs)

        return dataclasses.replace(self, extractions=list(map(completed, self.extractions)))

    def sample_sequences(self) -> list[Integers]:
        """Return the starts of sequences from all over the dataset, and a long one, since rows vary with position."""
        count = len(self.plan.spool) if self.plan else self.record.parts
        random = np.random.default_rng(0)
        candidates = []
        for number in np.unique(np.linspace(0, count - 1, _SAMPLE_TABLES).astype(int)).tolist():
            table = self.plan.spool[number] if self.plan else self._planned.sequences_touching(number)
            some = table["token_ids"].take(random.permutation(len(table))[:_SAMPLE_ROWS])
            candidates += [np.array(ids.values[:_LONG_SAMPLE]) for ids in some]
        starts = [candidates[index][:_SHORT_SAMPLE] for index in random.permutation(len(candidates))]
        enough = 1 + np.searchsorted(np.cumsum([len(ids) for ids in starts]), _SAMPLE_ROWS)
        return [*starts[:enough], max(candidates, key=len)]

    def first_sequences(self) -> pa.Table | pa.RecordBatch:
        return next(self.plan.batches()) if self.plan else self._planned.sequences(0, ["token_ids"])

    @property
    def _planned(self) -> Dataset:
        return Dataset(self.storage, self.model, self.record, (), frozenset())

    def bytes_needed(self) -> int:
        """For the parts that are not done. Summaries are kept for each part until they are merged."""
        total = 0.0
        for extraction in self.extractions:
            left = self.record.parts - (len(self.stored.finished_parts(extraction)) if self.stored else 0)
            copies = left + 1 if not self.record.has_rows else left / self.record.parts
            total += copies * self.record.bytes_of(extraction)
        return round(total)

    def require_room(self) -> None:
        require_room(self.storage, self.record, self.bytes_needed())

    def enter(self, vocabulary: Sequence[str | bytes]) -> Dataset:
        """Write the tables and the records. The dataset's own comes last, and is what makes it exist."""
        storage, record = self.storage, self.record
        model = write_store(storage, self.model, vocabulary)
        if self.stored is None:
            finish_removal(storage, record.name)
            self._save_tables(lambda part: True)
        elif not self.extractions:  # with nothing to run, the command may have been repeated to mend a table
            self.restore_tables()
        for extraction in self.extractions:
            if not claim_hooks(storage, extraction):
                raise _other_values(record, extraction.hooks)
            write_extraction(storage, record, extraction)
        key = dataset_key(record.name)
        first = DatasetRecord.decode(storage.url(key), storage.create(key, record.encode()))
        if first.fingerprint != record.fingerprint:  # another run took the name while this one was planning
            storage.delete(f"catalog/{record.folder}/")
            storage.delete(f"data/{record.folder}/")
        require_same(first, record)
        entered = dataclasses.replace(self._planned, model=model).reloaded()
        for extraction in entered.extractions:
            if not record.has_rows and entered.is_complete(extraction):  # a run may have died just after its mark
                storage.delete(extraction.partial_summaries_prefix)
        return entered

    def restore_tables(self) -> bool:
        """Write again each table of sequences that is missing or damaged, if there is a plan. True if any was."""
        return self._save_tables(lambda part: not has_sequences(self._planned, part)) > 0

    def _save_tables(self, is_needed: Callable[[int], bool]) -> int:
        """Returns how many were written. A new dataset gets its index too."""
        if self.plan is None:
            return 0

        def save(part: int, sequences: pa.Table) -> bool:
            if needed := is_needed(part):
                write_sequences(self._planned, part, sequences)
            return needed

        index = IndexBuilder(self.record) if self.stored is None else None

        def tables(plan: Plan) -> Iterator[tuple[int, pa.Table]]:
            for part, sequences in enumerate(plan.parts(self.record.shard_rows)):
                if index:
                    index.add(sequences)
                yield part, sequences

        saved = 0
        with progress("Saving the plan", self.record.parts, "parts") as advance:
            for was_needed in map_ahead(lambda pair: save(*pair), tables(self.plan), _TABLES_AT_ONCE):
                saved += was_needed
                advance(1)
        if index:
            index.save(self.storage)
        return saved
