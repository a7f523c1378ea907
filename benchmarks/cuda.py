"""Tests and benchmarks the CUDA path in under ten minutes: `python -m benchmarks.cuda`.

It runs random weights in the shapes of GPT-2 XL and Llama 3 8B, on random tokens in texts of mixed length. So it needs
no download, and it starts no Ray. It needs 25 GB of disk in TMPDIR. It exits with status 1 if any value is wrong.
"""

import argparse
import functools
import gc
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM, GPT2Config, LlamaConfig

import actstore as ax
from actstore import analyze
from actstore.models.engines import make_engine
from actstore.models.model import find_model
from actstore.models.precision import products_for
from benchmarks import generation, peers
from benchmarks.ceiling import best_flops, flops_per_token

_TOY = {
    "vocab_size": 500,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_size": 32,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
SHAPES: dict[str, Callable[[], Any]] = {
    "gpt2-xl": lambda: GPT2Config(n_layer=48, n_head=25, n_embd=1600),
    "llama-8b": lambda: LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8),
    "gpt2-small": GPT2Config,
    "toy-gpt2": lambda: GPT2Config(**_TOY),
    "toy-llama": lambda: LlamaConfig(**_TOY, intermediate_size=64, num_key_value_heads=1),
}
CHECKED_BLOCKS = 2  # so that the float32 reference fits any card
BOUNDS = {"exact": 1e-4, "half": 0.0015, "fast": 0.02}  # of the mean row's relative error
MOST_BYTES = 8e9  # that one run writes
STREAMS = (8, 256)  # replies that are sampled at once
MEAN_LENGTH = 242  # of lengths that are log-uniform from 16 to 1,024


def random_sequences(tokens: float, vocabulary: int) -> list[list[int]]:
    random = np.random.default_rng(0)
    lengths = np.exp(random.uniform(np.log(16), np.log(1024), max(int(tokens / MEAN_LENGTH), 2))).astype(int)
    return [random.integers(vocabulary, size=length).tolist() for length in lengths]


@dataclass(frozen=True)
class Trial:
    """One model's shape on one device."""

    folder: Path
    config: Any
    device: torch.device

    @property
    def checkpoint(self) -> Path:
        return self.folder / "model"

    def save_random_weights(self) -> None:
        torch.manual_seed(0)
        with self.device:
            AutoModelForCausalLM.from_config(self.config, dtype=torch.bfloat16).save_pretrained(self.checkpoint)

    def clear(self) -> None:
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        gc.collect()
        torch.cuda.empty_cache()

    def extract(self, sequences: list[list[int]], name: str = "random", **options: Any) -> float:
        how = {"model": self.checkpoint, "hooks": "resid_post", "no_bos": True, "device": self.device.type}
        summary = ax.extract_activations(self.folder / "out", sequences, name=name, **how, **options)
        return float(summary.records()[0]["tokens_per_second"])

    def checks(self) -> Iterator[tuple[str, float, float]]:
        """What was compared with Hugging Face's float32 run of each text alone, the error, and its bound."""
        texts, layer = random_sequences(6 * MEAN_LENGTH, self.config.vocab_size), CHECKED_BLOCKS - 1
        texts += [texts[0][:9] + texts[1], texts[2][:1]]  # a shared prefix, and a lone token
        config = type(self.config).from_pretrained(self.checkpoint, num_hidden_layers=CHECKED_BLOCKS)
        reference = AutoModel.from_pretrained(self.checkpoint, config=config, dtype=torch.float32).to(self.device)
        forward = peers.hugging_face(reference.eval(), only_last=True)
        with torch.inference_mode():
            alone = [forward(torch.tensor([ids], device=self.device))[0][0].double().cpu().numpy() for ids in texts]
        rows, means = np.concatenate(alone), np.stack([some.mean(axis=0) for some in alone])

        def stored(name: str, **options: Any) -> ax.Selection:
            self.extract(
                texts, name, layers=layer, shard_rows=1024, **{"dtype": "float32", "precision": "exact"} | options
            )
            return ax.open_store(self.folder / "out")[name].select(keep_first=True)

        def error(ours: Any, theirs: Any) -> float:
            return float((np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)).mean())

        for precision, bound in BOUNDS.items():
            model = find_model(str(self.checkpoint))
            products = products_for(precision, self.device.type == "cuda")
            warning = make_engine(model, [f"blocks.{layer}.hook_resid_post"], products, self.device.type).warning
            yield f"{precision}: {warning or 'no fall back to a slower engine'}", float(warning is not None), 0
            yield f"{precision}: the mean row", error(stored(precision, precision=precision).to_numpy(), rows), bound
        yield "--dtype int8", error(stored("int8", dtype="int8").to_numpy(), rows), 0.01  # random rows share no mean
        yield "--keep mean", error(stored("means", keep="mean", keep_first=True).to_numpy(), means), BOUNDS["exact"]
        spectrum = analyze.spectrum(stored("stats", keep="stats")).table["singular_value"].to_numpy()
        singular = np.linalg.svd(rows, compute_uv=False)[: min(rows.shape) // 2]
        yield (
            "--keep stats: the worst singular value",
            float(np.abs(spectrum[: len(singular)] / singular - 1).max()),
            1e-3,
        )

    def loop(self, sequences: list[list[int]], dtype: torch.dtype, only_last: bool) -> float:
        """A tuned Hugging Face loop, at the better of two batch sizes."""
        model = AutoModel.from_pretrained(self.checkpoint, dtype=dtype, device_map=self.device).eval()
        forward, speeds = peers.hugging_face(model, only_last), []
        for budget, some in ((4096, sequences[:4]), (4096, sequences), (16_384, sequences)):  # the first warms it up
            self.clear()
            (self.folder / "out").mkdir()
            start = time.perf_counter()
            peers.save(forward, some, self.folder / "out", budget, self.device.type)
            speeds.append(sum(map(len, some)) / (time.perf_counter() - start))
        return max(speeds[1:])

    def races(self, seconds: float) -> Iterator[tuple[str, float, Callable[[], float], Callable[[], float] | None]]:
        """Each job with its ceiling, our run with the default precision, and that of a bfloat16 loop.

        The ceiling is the card's own rate for float16 products. A job would take `seconds` at it.
        """
        model = find_model(str(self.checkpoint))
        work = flops_per_token(model, list(map(len, random_sequences(1e5, 2))))
        is_gpu = self.device.type == "cuda"
        ceiling = best_flops(model.width, torch.float16 if is_gpu else torch.float32, self.device, seconds / 4) / work
        for only_last, options in [(True, {}), (False, {}), (False, {"dtype": "int8"}), (True, {"keep": "stats"})]:
            room = MOST_BYTES / (2 * model.width * (1 if only_last else model.layers))
            sequences = random_sequences(min(ceiling * seconds, room), self.config.vocab_size)
            flags = [f"--{name} {value}" for name, value in options.items()]
            job = ", ".join(["the last block" if only_last else "every block", *flags])
            ours = functools.partial(self.extract, sequences, layers=model.layers - 1 if only_last else None, **options)
            theirs = functools.partial(self.loop, sequences, torch.bfloat16 if is_gpu else torch.float32, only_last)
            yield job, ceiling, ours, None if options else theirs

    def sampling(self, streams: int, tokens: int) -> tuple[float, float, float]:
        """New tokens a second: of our sampling, of that with every block stored, and of a bfloat16 `generate`."""
        random = np.random.default_rng(0)
        prompts = random.integers(self.config.vocab_size, size=(max(streams // 4, 1), tokens // 2)).tolist()
        job = generation.Job(str(self.checkpoint), prompts, 4, tokens, self.device.type)
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        runs = job.sample, functools.partial(job.extract, self.folder / "out"), functools.partial(job.generate, dtype)
        sampled, stored, theirs = (self.speed(functools.partial(generation.tokens_per_second, run)) for run in runs)
        return sampled, stored, theirs

    def speed(self, run: Callable[[], float] | None) -> float:
        """NaN if there is no such run, or if it does not fit the card."""
        self.clear()
        try:
            return run() if run else np.nan
        except torch.OutOfMemoryError:
            return np.nan


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:2])
    parser.add_argument("--seconds", type=float, default=4, help="that each job would take at the ceiling")
    parser.add_argument("--minutes", type=float, default=7, help="after which no further job is begun")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the command out")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU here")
    start, device, wrong = time.monotonic(), torch.device(options.device), 0
    print(torch.cuda.get_device_name() if options.device == "cuda" else "The CPU")
    for number, shape in enumerate(options.shapes, 1):
        with tempfile.TemporaryDirectory() as folder:
            trial = Trial(Path(folder), SHAPES[shape](), device)
            trial.save_random_weights()
            print(f"\n| {shape} | error | bound | |\n|---|---|---|---|")
            for name, error, bound in trial.checks():
                wrong += not error <= bound
                print(f"| {name} | {error:.1e} | {bound:g} | {'right' if error <= bound else 'WRONG'} |", flush=True)
            print(f"\n| {shape} | tokens/s | the loop's | over the loop | of the ceiling |\n|---|---|---|---|---|")
            for job, ceiling, *runs in trial.races(options.seconds):
                if time.monotonic() - start > 60 * options.minutes * number / len(options.shapes):
                    print(f"| {job} | out of time | | | |")
                    continue
                ours, theirs = map(trial.speed, runs)
                line = f"| {job} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} | {ours / ceiling:.0%} |"
                print(line.replace("nan", "-"), flush=True)
            print(
                f"\n| {shape} | sampled tokens/s | and stored | `generate` | over `generate` |\n|---|---|---|---|---|"
            )
            for streams in STREAMS:
                if time.monotonic() - start > 60 * (options.minutes + 2) * number / len(options.shapes):
                    print(f"| {streams} streams | out of time | | | |")
                    continue
                ours, stored, theirs = trial.sampling(streams, max(round(16 * options.seconds), 4))
                line = f"| {streams} streams | {ours:,.0f} | {stored:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |"
                print(line.replace("nan", "-"), flush=True)
    print(f"\nThat took {time.monotonic() - start:.0f} s.")
    return int(wrong > 0)


if __name__ == "__main__":
    raise SystemExit(main())
