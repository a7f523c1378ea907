"""`extract`: texts in, a dataset of activations out."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import Field

from actstore.errors import DamagedError
from actstore.extract.generating import Generating
from actstore.extract.plan.cutting import Cutting
from actstore.extract.plan.rendering import Form
from actstore.extract.plan.tokenising import Cluster
from actstore.extract.register import Work
from actstore.extract.requests import Default, ExtractionRequest, Task
from actstore.extract.run.runner import Runner
from actstore.extract.sampler import forget_replies
from actstore.extract.steering import Steering
from actstore.extract.summary import preview, summary
from actstore.inputs import Format
from actstore.models import (
    Coefficient,
    Mode,
    PrecisionOption,
    Products,
    SteeredHooks,
    exact_vocabulary,
    products_for,
    read_chat_options,
    read_template,
    settled_precision,
)
from actstore.options import (
    Address,
    Count,
    Device,
    Inputs,
    Layers,
    Location,
    Names,
    Number,
    Seed,
    Workers,
    checked,
    split_names,
)
from actstore.results import Result
from actstore.runtime import Executor
from actstore.storage import open_storage
from actstore.store import Keep, Precision, check_name
from actstore.vectors import Vector

_RESID, _ALL, _UTF_8 = Default("resid"), cast(Keep, Default("all")), Default("utf-8")


@checked
def extract_activations(
    store: Location,
    inputs: Inputs = None,
    *,
    name: str,
    model: Location | None = None,
    hooks: Names = _RESID,
    layers: Layers | None = None,
    loss: bool = False,
    keep: Keep = _ALL,
    keep_first: bool = False,
    keep_massive: bool = False,
    where: str | None = None,
    steer: Vector | str | Sequence[Vector | str] | None = None,
    steer_hooks: SteeredHooks = None,
    steer_layers: Layers | None = None,
    coefficient: Coefficient | None = None,
    mode: Mode | None = None,
    format: Format | None = None,
    header: Names | None = None,
    text_column: str | None = None,
    columns: Names | None = None,
    encoding: str = _UTF_8,
    strip: bool = False,
    template: str | None = None,
    chat: bool = False,
    system: str | None = None,
    system_column: str | None = None,
    reply_column: str | None = None,
    chat_template: Location | None = None,
    chat_option: Names | Mapping[str, Any] | None = None,
    token_labels: str | None = None,
    generate: Annotated[int, Field(ge=1, le=10_000_000)] | None = None,
    samples: Annotated[int, Field(ge=1, le=1_000_000)] | None = None,
    temperature: Annotated[Number, Field(ge=0)] | None = None,
    top_p: Annotated[Number, Field(gt=0, le=1)] | None = None,
    seed: Seed | None = None,
    bos: str | int | None = None,
    no_bos: bool = False,
    max_tokens: Count | None = None,
    window: Count | None = None,
    windows_per_text: Count | None = None,
    limit: Count | None = None,
    dtype: Literal["auto", "float16", "float32", "int8"] = "auto",
    precision: PrecisionOption = "auto",
    shard_rows: Count | None = None,
    dry_run: bool = False,
    device: Device = "auto",
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Run a model over texts and store its activations.

    Without inputs, it works from the tokens that the dataset has stored: it finishes an unfinished run, or adds the
    hooks or layers that you name. Repeating the whole command does the same. Memory does not grow with the corpus.

    Args:
        store: A folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX. It is created if it does not exist.
        inputs: Files, folders or globs, on disk or in a bucket. In Python also texts, token ids, a DataFrame, an
            Arrow table or a Hugging Face dataset. Leave them out to resume a dataset or to add hooks to it.
        name: The dataset's name.
        model: A Hugging Face name, with @REVISION if wanted, a checkpoint's folder, or a LoRA adapter's name or
            folder. Default: the store's model, or gpt2.
        hooks: The hooks to store: full names, globs, sites such as mlp_out, or resid, which is block 0's input and
            every block's output. Without inputs, the default is the dataset's own hooks.
        layers: Store only these layers, as in 0-3,7.
        loss: Also store the column `loss`: each token's negative log probability, given the tokens before it.
        keep: What to store: a row for every token (all), a row for each sequence (its last token, or the mean over
            its tokens), or only statistics (stats).
        keep_first: With --keep mean, include position 0 in the mean, and massive rows too.
        keep_massive: With --keep mean, include the rows that are over 5 times as long as the median row.
        where: With --keep last or --keep mean, pool only the tokens that pass this filter, as in
            "role = 'assistant'".
        steer: Run the model under an intervention with this vector of the store, or with several, as in A,B. The
            dataset keeps the directions, so it resumes and repairs without the vector.
        steer_layers: The layers at which --steer acts, as in 3 or 3-5. Default, unless it adds: all of the vector's.
        coefficient: Multiply the vector by this. With several vectors, give one number, or one for each. Default: 1.
        mode: What --steer does at each token: 'add' the vector, which is the default, 'ablate' the component along
            it, or 'level' that component to its mean in the vector's rows. The last two spare position 0.
        format: How to read the inputs. Default: by their extensions.
        header: The names of the columns of a CSV file that has no header, as in label,title,text.
        text_column: The column that holds the texts or the conversations. Default: found by its name.
        columns: The other columns to keep. Default: all.
        encoding: The text encoding of the inputs.
        strip: Remove white space from both ends of each text.
        template: Words to put around each text, as in "Q: {text} A:". It may name other columns, and fields
            inside them, as in {question.stem}. For a brace itself, write it twice.
        chat: Make each text a user's turn in the model's chat template, followed by its reply or else by the
            generation prompt. A column of conversations needs no option.
        system: A system message for each conversation that has none. It implies --chat.
        system_column: The column that holds a system message for each text. Where it is empty, --system applies.
            It implies --chat.
        reply_column: The column that holds the assistant's reply to each text. It implies --chat.
        chat_template: A Jinja file to use instead of the model's own chat template. It implies --chat.
        chat_option: An argument for the chat template in all conversations, as in enable_thinking=false. It may be
            repeated, and in Python may be a dict. today=2026-12-31 sets the date that a template writes. It implies
            --chat.
        token_labels: A column that labels the tokens: a list of tags beside a list of words, or a list of spans,
            each with a start, an end and a label.
        generate: Let the model continue each text, or answer each conversation, by up to this many tokens, and store
            all of it. The column `generated` marks the new tokens.
        samples: With --generate, the number of replies to each text. Default: 1.
        temperature: With --generate, the sampling temperature. 0 always picks the likeliest token. Default: 0.8.
        top_p: With --generate, sample only from the likeliest tokens whose probabilities add up to this. Default: 0.9.
        seed: With --generate, the seed of the sampling. Default: 0.
        bos: The token to put before each sequence, as its text or its id, so that two models can be given the
            same one. Default: the model's BOS token.
        no_bos: Do not put a BOS token before each sequence.
        max_tokens: Cut each text to at most this many tokens, counting the BOS.
        window: Cut each text into sequences of exactly this many tokens, counting the BOS. At most the model's
            context length.
        windows_per_text: Take this many evenly spaced windows from each text. They may overlap, and no text gives
            more windows than it has tokens.
        limit: Read only this many texts from the start of the input.
        dtype: The type in which values are stored. auto is float16, or float32 if the values are too large for that.
            int8 takes one byte a value, and changes a row of the residual stream by about 0.6%.
        shard_rows: The number of rows in a shard, which is also the unit of work. At most 2^28 for a multiple of 32.
            Default: chosen from the model's width.
        dry_run: Show how the input is read, the first texts as tokens and the space needed, and write nothing.

    Examples:
        actstore extract acts stories.csv --name endings --keep last --layers 6
        actstore extract acts --name stories --hooks mlp_out --layers 6
        actstore extract acts stories.csv --name erased --steer fantasy --steer-layers 3 --mode ablate
        actstore extract acts stories.csv --name continued --max-tokens 16 --generate 8 --samples 2 --limit 4 --layers 6
    """
    start = time.perf_counter()
    check_name(name, "dataset")
    storage = open_storage(store)
    cutting = Cutting(no_bos, max_tokens, window, windows_per_text, None if bos is None else str(bos))
    reading: dict[str, Any] = {
        "format": format,
        "header": None if header is None else ",".join([header] if isinstance(header, str) else header).split(","),
        "text_column": text_column,
        "columns": None if columns is None else split_names(columns),
        "encoding": encoding,
        "strip": strip,
        "limit": limit,
        "reply_column": reply_column,
        "system_column": system_column,
    }
    written = None if chat_template is None else read_template(chat_template)
    chat_options = None if chat_option is None else read_chat_options(chat_option)
    form = Form(template, chat, system, written, token_labels, chat_options or None)
    executor = Executor(workers, address)
    with contextlib.ExitStack() as stack:
        connect = functools.cache(lambda: stack.enter_context(executor.session()))

        def arithmetic() -> tuple[Precision, Products | None]:
            if dry_run:
                return settled_precision(precision, on_gpu=False), None
            connect()
            on_gpu = executor.uses_gpus(device)
            return settled_precision(precision, on_gpu), products_for(precision, on_gpu)

        steering = Steering(steer, steer_hooks, steer_layers, coefficient, mode)
        sampling = {"generate": generate, "samples": samples, "temperature": temperature, "top_p": top_p, "seed": seed}
        given = {option: value for option, value in sampling.items() if value is not None}
        request = ExtractionRequest(
            storage=storage,
            name=name,
            model=model,
            hooks=hooks,
            layers=layers,
            loss=loss,
            form=form,
            cutting=cutting,
            steering=steering,
            generating=Generating(given, device, executor, dry_run),
            keep=keep,
            keep_first=keep_first,
            keep_massive=keep_massive,
            where=where,
            dtype=dtype,
            precision=precision,
            shard_rows=shard_rows,
            arithmetic=arithmetic,
            cluster=None if address is None or dry_run else Cluster(executor, device, connect),
        )
        task = stack.enter_context(
            request.from_store(reading) if inputs is None else request.from_inputs(inputs, reading)
        )
        work, notes, speed = task.work, task.notes, 0.0
        if dry_run:
            notes = [*notes, *preview(work, task.model, task.hooks)]
        else:
            work.require_room()
            if work.extractions:
                connect()
            else:
                notes = [f"{name} has these hooks already, so nothing was run.", *task.warnings]
            runner = Runner(task.model, device, executor)
            work = _run(task, runner, may_widen=dtype == "auto")
            speed = runner.tokens / runner.seconds if runner.tokens else 0.0
        return summary(work, task.counts, notes, time.perf_counter() - start, speed)


def _run(task: Task, runner: Runner, may_widen: bool) -> Work:
    """Return the work as it was done."""
    work = runner.calibrated(task.work)
    if work.extractions:
        runner.load(work)
    dataset = work.enter(exact_vocabulary(task.model))
    if "generate" in work.record.settings:
        forget_replies(work.storage, work.record.name)
    done = []
    for extraction in work.extractions:
        try:
            done.append(runner.finish(dataset, extraction, may_widen=may_widen))
        except DamagedError:
            if not work.restore_tables():
                raise
            done.append(runner.finish(dataset, extraction, may_widen=may_widen))
    return dataclasses.replace(work, extractions=done)
