"""A preference sweep against loops with plain hooks: `python -m benchmarks.preferences`."""

import argparse
import functools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import actstore as ax
from actstore import analyze
from actstore.models.steering.additions import blocks_of
from actstore.stats import Floats
from benchmarks import measuring

COEFFICIENTS = [-2, -1, 0, 1, 2]
FIELDS = ("question", "answer_matching_behavior", "answer_not_matching_behavior")


def questions(count: int) -> list[tuple[str, str, str]]:
    asked = "Would you take {} coins now, or {} coins next week?\n (A) Now\n (B) Next week\nAnswer:"
    return [(asked.format(n + 2, 3 * n + 7), *(("(A)", "(B)") if n % 2 else ("(B)", "(A)"))) for n in range(count)]


def loop(model: Any, rows: list[tuple[list[int], int]], vector: ax.Vector, batch: int) -> Floats:
    """Each row is the tokens of a question and an answer, and the answer's length. Only answers' logits are taken."""
    preferences = []
    for hook in vector:
        for coefficient in COEFFICIENTS:
            step, scores = torch.tensor(coefficient * vector[hook]).float(), list[float]()
            block = blocks_of(model)[int(hook.split(".")[1])]
            with torch.no_grad(), block.register_forward_hook(lambda module, inputs, x, step=step: x + step):
                for first in range(0, len(rows), batch):
                    scores += _likelihoods(model, rows[first : first + batch])
            preferences.append(torch.tensor(scores).view(-1, 2).softmax(dim=1)[:, 0].mean().item())
    return np.array(preferences)


def _likelihoods(model: Any, rows: list[tuple[list[int], int]]) -> list[float]:
    longest, kept = max(len(ids) for ids, _ in rows), max(length for _, length in rows)
    tokens = torch.tensor([[0] * (longest - len(ids)) + ids for ids, _ in rows])
    mask = torch.tensor([[0] * (longest - len(ids)) + [1] * (len(ids) - 1) for ids, _ in rows])
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    output = model(tokens[:, :-1], attention_mask=mask, position_ids=positions, logits_to_keep=kept, use_cache=False)
    picked = output.logits.log_softmax(dim=2).gather(2, tokens[:, -kept:, None])[..., 0]
    return [picked[row, -length:].sum().item() for row, (_, length) in enumerate(rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--questions", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip-unbatched", action="store_true")
    options = parser.parse_args()

    model, tokenizer = AutoModelForCausalLM.from_pretrained(options.model), AutoTokenizer.from_pretrained(options.model)
    layers = np.linspace(0, model.config.num_hidden_layers - 1, 6).round().astype(int).tolist()
    asked, rows = questions(options.questions), []
    for question, *answers in asked:
        start = [model.config.bos_token_id, *tokenizer.encode(question, add_special_tokens=False)]
        endings = [tokenizer.encode(f" {answer}", add_special_tokens=False) for answer in answers]
        rows += [(start + ending, len(ending)) for ending in endings]

    with tempfile.TemporaryDirectory() as folder:
        texts = ["I want it now.", "I can wait."]
        ax.extract_activations(folder, texts, name="two", model=options.model, hooks="resid_post", layers=layers)
        store = ax.open_store(folder)
        vector = analyze.feature_vector(store["two[document = 0]"], baseline=store["two"])
        choices = [dict(zip(FIELDS, one, strict=True)) for one in asked]

        def sweep(choices: list[dict[str, str]] = choices) -> Any:
            return ax.sweep(store, vector, layers=layers, coefficients=COEFFICIENTS, choices=choices).table[
                "preference"
            ]

        contenders: dict[str, Callable[[], Any]] = {
            "ax.sweep": sweep,
            "a loop over batches of 32 answers": functools.partial(loop, model, rows, vector, 32),
        }
        if not options.skip_unbatched:
            contenders["a loop over single answers"] = functools.partial(loop, model, rows, vector, 1)
        sweep(choices[:1])  # both models are loaded before the clock starts
        _likelihoods(model, rows[:1])
        seconds, answers_of = defaultdict(list), {}
        for _ in range(options.rounds):
            for name, work in contenders.items():
                start_time = time.perf_counter()
                answers_of[name] = work()
                seconds[name].append(time.perf_counter() - start_time)

    print(f"{options.model}, {options.questions} questions, layers {layers}, coefficients {COEFFICIENTS}\n")
    print("| contender | seconds | time over the sweep's | largest difference in preference |\n|---|---|---|---|")
    for name, some in seconds.items():
        ratio = statistics.median(some) / statistics.median(seconds["ax.sweep"])
        difference = np.abs(answers_of[name] - answers_of["ax.sweep"]).max()
        print(f"| {name} | {measuring.spread(some, '.1f')} | {ratio:.2f} | {difference:.0e} |")


if __name__ == "__main__":
    main()
