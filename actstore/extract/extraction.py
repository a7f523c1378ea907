"""`extract`: texts in, a dataset of activations out."""

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa
from rich.filesize import decimal

from actstore.errors import UsageError
from actstore.extract.inputs import Corpus, Documents, Format
from actstore.extract.plan import make_plan
from actstore.extract.register import Work, describe
from actstore.extract.run import Runner
from actstore.extract.sequences import Cutting, Sequencer
from actstore.hooks import describe_hooks
from actstore.models.engines import choose_hooks
from actstore.models.model import DEFAULT_MODEL, Model, find_model
from actstore.options import Address, Count, Device, Inputs, Layers, Location, Names, Workers, checked, split_names
from actstore.results import Result
from actstore.runtime.executor import Executor
from actstore.runtime.progress import progress
from actstore.store.dataset import Dataset
from actstore.store.layout import Dtype, Keep, ModelRecord, Precision, check_name
from actstore.store.storage import open_storage
from actstore.store.store import stored_model
from actstore.store.writing import check_model

_COUNTED = {
    "empty_texts": "Empty texts skipped: {:,}.",
    "short_texts": "Texts skipped as too short for a window or a mean: {:,}.",
    "split_texts": "Texts split into several sequences: {:,}.",
    "cut_texts": "Texts cut: {:,}.",
    "dropped_tokens": "Tokens left out: {:,}.",
}
_SHOWN_TEXTS, _SHOWN_TOKENS = 3, 40


@checked
def extract_activations(
    store: Location,
    inputs: Inputs,
    *,
    name: str,
    model: Location | None = None,
    hooks: Names = "resid",
    layers: Layers | None = None,
    keep: Keep = "all",
    keep_first: bool = False,
    format: Format | None = None,
    text_column: str | None = None,
    columns: Names | None = None,
    encoding: str = "utf-8",
    strip: bool = False,
    template: str | None = None,
    no_bos: bool = False,
    max_tokens: Count | None = None,
    window: Count | None = None,
    windows_per_text: Count | None = None,
    limit: Count | None = None,
    dtype: Dtype = "float16",
    precision: Precision = "exact",
    shard_rows: Count | None = None,
    dry_run: bool = False,
    device: Device = "auto",
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Run a model over texts and store its activations.

    The same call resumes an unfinished run, and with more hooks it adds them. Memory holds the model and two
    parts, whatever the size of the corpus.

    Args:
        store: A folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX. It is made if need be.
        inputs: Files, folders or globs. In Python also texts, token ids, a DataFrame, an Arrow table or a
            Hugging Face dataset.
        name: The dataset's name.
        model: A Hugging Face name, with @REVISION if wanted, or a checkpoint's folder. Default: the store's
            model, or gpt2.
        hooks: Full names, globs, sites such as mlp_out, or resid: block 0's input and every block's output.
        layers: Only these layers, as in 0-3,7.
        keep: A row for every token; one for each sequence, its last or its mean; or statistics alone.
        keep_first: With --keep mean, take position 0 into the mean.
        format: How to read the inputs. Default: by their extensions.
        text_column: The column that holds the text, where that is unclear.
        columns: The other columns to keep. Default: all.
        encoding: The encoding of the inputs.
        strip: Remove white space from both ends of each text.
        template: Words to put around each text, as in "Q: {text} A:". It may name other columns.
        no_bos: Put no BOS token before each sequence.
        max_tokens: Cut each text to this many tokens, the BOS included.
        window: Cut each text into sequences of exactly this many tokens, the BOS included.
        windows_per_text: Take this many evenly spaced windows from each text. They may overlap.
        limit: Read only the first so many texts.
        dtype: How values are stored.
        precision: exact is float32. fast does matrix products in bfloat16, where the hardware has it.
        shard_rows: Rows in a shard, and so in a part. Default: by the model's width.
        dry_run: Show the first texts as tokens, the rows and the bytes needed, and write nothing.
    """
    start = time.perf_counter()
    check_name(name, "dataset")
    if keep_first and keep != "mean":
        raise UsageError("In extract, --keep-first goes with --keep mean. Otherwise give it when you analyse.")
    storage = open_storage(store)
    stores_model = stored_model(storage)
    names = None if columns is None else split_names(columns)
    corpus = Corpus(
        inputs, format=format, text_column=text_column, columns=names, encoding=encoding, strip=strip, limit=limit
    )
    with progress("Reading", limit, "texts") as advance:  # a wrong input shows before a model is fetched
        while count := corpus.read_batch():
            advance(count)
    found = find_model(str(model or (stores_model.name if stores_model else DEFAULT_MODEL)))
    identity = ModelRecord(**found.identity)
    if stores_model:
        check_model(storage, stores_model, identity)
    cutting = Cutting(template, no_bos, max_tokens, window, windows_per_text)
    sequencer = Sequencer(found, cutting, shortest=2 if keep == "mean" and not keep_first else 1)
    sequencer.counts["empty_texts"] = corpus.skipped
    widths = choose_hooks(found, hooks, layers)

    with make_plan(_sequences(corpus, sequencer), per_token=keep in ("all", "stats")) as plan:
        if not plan.sequences:
            need = f"a window of {window} tokens. Use a shorter --window" if window else "a row. Check the input"
            raise UsageError(f"None of the {sequencer.counts['documents']:,} texts is long enough for {need}.")
        stored = Dataset.load(storage, stores_model, name) if stores_model else None
        record = describe(
            plan,
            identity,
            name=name,
            keep=keep,
            mean_has_first=keep_first,
            dtype=dtype,
            precision=precision,
            documents=sequencer.counts["documents"],
            shard_rows=shard_rows or (stored.record.shard_rows if stored else plan.shard_rows(found.width, keep)),
            settings={**dataclasses.asdict(cutting), "strip": strip, "limit": limit, "text_column": text_column},
        )
        work = Work.find(storage, identity, plan, record, stored, widths)
        if dry_run:
            return _summary(work, sequencer.counts, start, 0, 0, [*corpus.notes, *_preview(work, found, widths)])
        work.require_room()
        executor = Executor(workers, address)
        if device == "cuda" and not executor.on_ray:
            from actstore.models.devices import choose_device

            choose_device(device)
        runner = Runner(found, device, executor)
        with executor.session() if work.extractions else contextlib.nullcontext():
            dataset = work.enter(found.vocabulary)
            spent = [runner.finish(dataset, extraction) for extraction in work.extractions]
    notes = list(corpus.notes) if spent else [f"{name} has these hooks already, so nothing was run."]
    return _summary(work, sequencer.counts, start, sum(n for n, _ in spent), sum(s for _, s in spent), notes)


def _sequences(documents: Iterable[Documents], sequencer: Sequencer) -> Iterator[tuple[pa.Table, dict[str, pa.Array]]]:
    with progress("Tokenising", None, "texts") as advance:
        for batch in documents:
            yield sequencer(batch)
            advance(len(batch.texts))


def _preview(work: Work, model: Model, hooks: Iterable[str]) -> list[str]:
    notes = [f"A dry run of {describe_hooks(hooks)}: nothing was written. The first sequences, as tokens:"]
    for ids in next(work.plan.batches())["token_ids"][:_SHOWN_TEXTS].to_pylist():
        shown = [repr(model.vocabulary[token]) for token in ids]
        if len(shown) > _SHOWN_TOKENS:  # the end matters too: it is what --keep last keeps
            shown[_SHOWN_TOKENS - 10 : -10] = [f"... {len(ids) - _SHOWN_TOKENS} more ..."]
        notes.append("  " + " ".join(shown))
    needed, free = work.bytes_needed(), work.storage.free_bytes()
    room = f", and only {decimal(int(free))} is free" if needed > free else ""
    return [*notes, f"It needs {decimal(needed)}{room}."]


def _summary(work: Work, counts: Counter[str], start: float, tokens: int, seconds: float, notes: list[str]) -> Result:
    record = work.record
    line = {
        "dataset": record.name,
        "documents": record.documents,
        "sequences": record.sequences,
        "rows": record.rows,
        "bytes": sum(record.bytes_of(width) for e in work.extractions for width in e.hooks.values()),
        "seconds": round(time.perf_counter() - start, 2),
        "tokens_per_second": round(tokens / seconds, 1) if tokens else 0.0,
        **{name: counts[name] for name in _COUNTED},
    }
    counted = [sentence.format(counts[name]) for name, sentence in _COUNTED.items() if counts[name]]
    renamed = [f"Your column {old!r} is named {new!r} in the store." for old, new in work.plan.renamed.items()]
    return Result([line], notes=[*counted, *renamed, *notes], hidden=_COUNTED)
