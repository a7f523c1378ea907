"""Planning: how fast inputs become tokens, the memory that awkward inputs need, and how long resuming takes.

    python -m benchmarks.planning FOLDER [--only speed|memory|resuming]

FOLDER holds real .txt files. The tokenizer is GPT-2's.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import actstore as ax
from actstore.extract.run.runner import Runner
from actstore.models.model import find_model
from actstore.storage.opening import open_storage
from actstore.store.format.dataset import Dataset
from actstore.store.store import stored_model
from benchmarks.measuring import actstore, spread
from benchmarks.texts import read_pages

BILLION_ROWS_PARTS = 61_036


def repeated(text: str, characters: int) -> str:
    return (text * (characters // len(text) + 1))[:characters]


def speed(text: str, scratch: Path, characters: int, repeats: int) -> None:
    """A dry run does all of planning. The loop only tokenises texts that are in memory, a thousand at a time."""
    tokenizer, text = find_model("gpt2").require_tokenizer(), repeated(text, characters)
    ax.extract_activations(scratch / "acts", iter(["warm"]), name="a", dry_run=True)
    print("| characters in a text | file | tokens/s | against a loop over encode_batch |\n|---|---|---|---|")
    for length in (80, 4_000):
        texts = [text[start : start + length] for start in range(0, len(text), length)]
        records = [{"text": piece, "label": number % 2} for number, piece in enumerate(texts)]
        (scratch / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        pq.write_table(pa.Table.from_pylist(records), scratch / "a.parquet")
        seconds: dict[str, list[float]] = {"loop": [], "jsonl": [], "parquet": []}
        for _, way in itertools.product(range(repeats), seconds):
            start = time.perf_counter()
            if way == "loop":
                batches = (tokenizer.encode_batch(texts[i : i + 1000]) for i in range(0, len(texts), 1000))
                tokens = sum(len(encoding.ids) for batch in batches for encoding in batch)
            else:
                ax.extract_activations(scratch / "acts", scratch / f"a.{way}", name="a", dry_run=True)
            seconds[way].append(time.perf_counter() - start)
        for way in ("jsonl", "parquet"):
            ratios = [loop / ours for loop, ours in zip(seconds["loop"], seconds[way], strict=True)]
            print(f"| {length:,} | {way} | {spread([tokens / s for s in seconds[way]])} | {spread(ratios, '.2f')} |")


def memory(text: str, scratch: Path) -> None:
    (scratch / "short.txt").write_text("A short text.")
    (scratch / "long.txt").write_text(repeated(text, 31_000_000))
    (scratch / "book.jsonl").write_text(json.dumps({"text": repeated(text, 2_000_000), "note": "n" * 100_000}))
    copies = pa.DictionaryArray.from_arrays(np.zeros(1000, np.int32), ["word " * 200_000])
    pq.write_table(pa.table({"text": copies}), scratch / "copies.parquet", compression="zstd", store_schema=False)
    print("| dry run | seconds | peak GB |\n|---|---|---|")
    for what, (file, *options) in {
        "one short text": ["short.txt"],
        "31 million characters, --max-tokens 16": ["long.txt", "--format", "text", "--max-tokens", "16"],
        "a 2 MB book with a 100 kB column, --window 16": ["book.jsonl", "--window", "16"],
        "a 1 MB text 1,000 times in Parquet, --limit 1": ["copies.parquet", "--limit", "1"],
    }.items():
        run = actstore("extract", scratch / "acts", scratch / file, "--name", "a", "--dry-run", *options)
        print(f"| {what} | {run.seconds:.1f} | {run.gigabytes:.2f} |")


def resuming(scratch: Path, parts: int) -> None:
    """The parts are small, and all but the last have only an empty receipt, which is all that resuming looks at.

    The hook lies outside the residual stream, where the end of a run would also index the lengths of all the rows.
    """
    ids = np.random.default_rng(0).integers(50_000, size=(parts, 31))
    with mock.patch.object(Runner, "finish", lambda runner, dataset, extraction, **_: extraction):
        ax.extract_activations(scratch / "big", iter(ids), name="a", hooks="mlp_out", layers=0, shard_rows=32)
    storage = open_storage(scratch / "big")
    (extraction,) = Dataset.load(storage, stored_model(storage), "a").extractions
    (scratch / "big" / extraction.receipts_prefix).mkdir(parents=True)
    for part in range(parts - 1):
        (scratch / "big" / extraction.receipt_key(part)).touch()
    run = actstore("extract", scratch / "big", "--name", "a")
    print(f"Resuming the last of {parts:,} parts, with loading GPT-2: {run.seconds:.1f} s and {run.gigabytes:.2f} GB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--only", choices=["speed", "memory", "resuming"])
    parser.add_argument("--characters", type=int, default=8_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--parts", type=int, default=BILLION_ROWS_PARTS)
    options = parser.parse_args()
    text = "\n".join(read_pages(options.texts))
    with tempfile.TemporaryDirectory() as folder:
        if options.only in (None, "speed"):
            speed(text, Path(folder), options.characters, options.repeats)
        if options.only in (None, "memory"):
            memory(text, Path(folder))
        if options.only in (None, "resuming"):
            resuming(Path(folder), options.parts)


if __name__ == "__main__":
    main()
