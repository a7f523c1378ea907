"""What each attention head does on repeated random tokens."""

from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from actstore.errors import flag
from actstore.models import DEFAULT_MODEL, find_model
from actstore.options import Count, Device, Location, Seed, checked
from actstore.results import Result
from actstore.runtime import progress
from actstore.stats import Floats

SCORES = ("induction", "previous_token", "duplicate_token")
_SHOWN = 5


def head_scores(pattern: Floats, length: int) -> Floats:
    """The three scores, from (..., query, key) attention over a BOS and two copies of `length` tokens."""
    second, later = np.arange(length + 1, 2 * length + 1), np.arange(2, 2 * length + 1)
    looks = [(second, second - length + 1), (later, later - 1), (second, second - length)]
    return np.stack([pattern[..., queries, keys].mean(axis=-1) for queries, keys in looks], axis=-1)


@checked
def heads(
    *,
    model: Location = DEFAULT_MODEL,
    length: Annotated[int, Field(ge=2)] = 50,
    samples: Annotated[Count, Field(le=1_000_000)] = 8,
    seed: Seed = 0,
    device: Device = "auto",
) -> Result:
    """Score every attention head by where it attends in a sequence of random tokens that is repeated once.

    Each score is a mean attention weight. `induction` is the attention to the token that followed the earlier copy
    of the current token, `duplicate_token` is the attention to that earlier copy, and `previous_token` is the
    attention to the token just before.

    Args:
        model: A Hugging Face model name, or a checkpoint folder.
        length: The number of random tokens to repeat. It is lowered if two copies do not fit in the model's context.
        samples: The number of random sequences to average over.

    Examples:
        actstore analyze heads --model gpt2 --samples 2 --plot heads.png
    """
    from actstore.models import attention_patterns

    checkpoint, random = find_model(str(model)), np.random.default_rng(seed)
    length = min(length, (checkpoint.context - 1) // 2)
    ordinary = np.setdiff1d(np.arange(checkpoint.known_tokens), checkpoint.bos)
    total = np.zeros(())
    with progress("Running", samples, "samples") as advance:
        for _ in range(samples):
            run = random.choice(ordinary, length, replace=length > len(ordinary)).tolist()
            patterns = attention_patterns(checkpoint, [checkpoint.bos, *run, *run], range(checkpoint.layers), device)
            total = total + head_scores(np.stack(list(patterns.values())), length)
            advance(1)
    table = pd.DataFrame(
        {
            "model": checkpoint.name,
            "layer": layer,
            "head": head,
            **dict(zip(SCORES, total[layer, head] / samples, strict=True)),
        }
        for layer, head in np.ndindex(total.shape[:2])
    )
    best = pd.concat([table.nlargest(_SHOWN, score) for score in SCORES]).drop_duplicates()
    notes = [
        f"Only the top {_SHOWN} heads by each score are printed. For all of them, use {flag('output')}, {flag('json')} "
        f"or {flag('plot')}."
    ]
    return Result(table, notes=notes, digest=best.drop(columns="model"), kind="heads")
