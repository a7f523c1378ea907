"""What each attention head does on repeated random tokens."""

from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from actstore.models.model import DEFAULT_MODEL, find_model
from actstore.options import Count, Device, Location, Seed, checked
from actstore.results import Result
from actstore.runtime.progress import progress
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
    samples: Count = 8,
    seed: Seed = 0,
    device: Device = "auto",
) -> Result:
    """Score every head by where it attends in a run of random tokens that is then repeated.

    `induction` is the mean attention to the token after the earlier copy, `duplicate_token` to that copy itself,
    and `previous_token` to the token just before.

    Args:
        model: A Hugging Face name, or a checkpoint's folder.
        length: Tokens in a run, or as many as fit twice in the context.
        samples: Runs to average over.
    """
    from actstore.models.lens import attention_patterns

    found, random = find_model(str(model)), np.random.default_rng(seed)
    length = min(length, (found.context - 1) // 2)
    known = min(found.tokenizer.get_vocab_size(), found.vocabulary_size) if found.tokenizer else found.vocabulary_size
    ordinary, total = np.setdiff1d(np.arange(known), found.bos), np.zeros(())
    with progress("Running", samples, "samples") as advance:
        for _ in range(samples):
            run = random.choice(ordinary, length, replace=length > len(ordinary)).tolist()
            patterns = attention_patterns(found, [found.bos, *run, *run], range(found.layers), device)
            total = total + head_scores(np.stack(list(patterns.values())), length)
            advance(1)
    table = pd.DataFrame(
        {
            "model": found.name,
            "layer": layer,
            "head": head,
            **dict(zip(SCORES, total[layer, head] / samples, strict=True)),
        }
        for layer, head in np.ndindex(total.shape[:2])
    )
    best = pd.concat([table.nlargest(_SHOWN, score) for score in SCORES]).drop_duplicates()
    notes = [f"The {_SHOWN} highest heads by each score are printed; -o, --json and --plot give all."]
    return Result(table, notes=notes, digest=best.drop(columns="model"), kind="heads")
