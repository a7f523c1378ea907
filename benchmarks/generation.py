"""`extract --generate` against Hugging Face's batched `generate`: `python -m benchmarks.generation`."""

import argparse
import functools
import itertools
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import actstore as ax
from actstore.models.model import find_model
from actstore.models.prompts import PromptForm
from actstore.models.steering.generation import Generator, Prompt, forget_generator
from actstore.models.steering.interventions import Intervention
from actstore.models.steering.sampling import Sampling

TEMPERATURE, TOP_P = 0.8, 0.9
ASKS = ["Explain", "Write a story about", "Give me advice on", "Describe the history of"]
TOPICS = ["tides", "baking bread", "chess", "glaciers", "old maps", "the violin", "beekeeping", "night trains"]
ENDINGS = [".", ", at some length and in plain words."]

Timed = tuple[int, float]  # new tokens, and seconds


@dataclass(frozen=True)
class Job:
    """Sampling is timed with the model loaded, and the whole with its loading."""

    model: str
    prompts: list[list[int]]
    samples: int
    tokens: int
    device: str = "cpu"

    def sample(self) -> Timed:
        model = find_model(self.model)
        generator = Generator(model, [], self.device, "auto")
        requests = [Prompt(ids, (0, sample, *ids), False) for ids in self.prompts for sample in range(self.samples)]
        start = time.perf_counter()
        replies = generator.generate(requests, Sampling(self.tokens, TEMPERATURE, TOP_P, 0), Intervention(), model.ends)
        seconds = time.perf_counter() - start
        forget_generator()
        return sum(map(len, replies)), seconds

    def extract(self, folder: Path) -> Timed:
        start = time.perf_counter()
        how = {"generate": self.tokens, "samples": self.samples, "no_bos": True, "device": self.device}
        summary = ax.extract_activations(folder, self.prompts, name="replies", model=self.model, **how)
        prompt_tokens = self.samples * sum(map(len, self.prompts))
        return summary.records()[0]["rows"] - prompt_tokens, time.perf_counter() - start

    def generate(self, dtype: torch.dtype = torch.float32, batch: int = 256, with_states: bool = False) -> Timed:
        """With `with_states`, the hidden states come to the host as float16, and are not even written."""
        start = time.perf_counter()
        checkpoint = find_model(self.model)
        model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=dtype, device_map=self.device)
        if not with_states:
            start = time.perf_counter()
        how = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0, "max_new_tokens": self.tokens}
        how |= {"return_dict_in_generate": True, "output_hidden_states": with_states, "pad_token_id": 0}
        prompts = sorted(self.prompts * self.samples, key=len)
        count = 0
        for first in range(0, len(prompts), batch):
            some = prompts[first : first + batch]
            longest = len(some[-1])
            ids = torch.tensor([[0] * (longest - len(one)) + one for one in some], device=self.device)
            mask = torch.tensor([[0] * (longest - len(one)) + [1] * len(one) for one in some], device=self.device)
            output = model.generate(ids, attention_mask=mask, eos_token_id=sorted(checkpoint.ends), **how)
            for step in output.hidden_states or ():
                torch.stack(step).half().cpu()
            for reply in output.sequences[:, longest:].tolist():
                count += next((place for place, token in enumerate(reply, 1) if token in checkpoint.ends), len(reply))
        return count, time.perf_counter() - start


def tokens_per_second(run: Callable[[], Timed]) -> float:
    tokens, seconds = run()
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with a chat template")
    parser.add_argument("--prompts", type=int, default=64, choices=range(1, 65), metavar="1-64")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--batches", type=int, nargs="+", default=[64, 256], help="the sizes that `generate` is given")
    options = parser.parse_args()

    texts = [f"{ask} {topic}{ending}" for topic, ask, ending in itertools.product(TOPICS, ASKS, ENDINGS)]
    prompts = PromptForm(is_chat=True).ids(find_model(options.model), texts[: options.prompts])
    job = Job(options.model, prompts, options.samples, options.tokens)
    print("| contender | new tokens | seconds | CPU seconds | tokens/s |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        runs = {"our sampling": job.sample, "`extract --generate`": functools.partial(job.extract, Path(folder))}
        for batch, with_states in itertools.product(options.batches, (False, True)):
            name = f"`generate`{' with hidden states' * with_states}, {batch} at once"
            runs[name] = functools.partial(job.generate, batch=batch, with_states=with_states)
        for name, run in runs.items():
            before = time.process_time()
            tokens, seconds = run()
            used = time.process_time() - before
            print(f"| {name} | {tokens:,} | {seconds:.1f} | {used:.1f} | {tokens / seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
