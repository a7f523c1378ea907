"""`steer`: a prompt continued with and without a vector, from one seed."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from actstore.analyze.feature_vectors import MovedModel, model_of
from actstore.errors import UsageError
from actstore.interventions.steering import At, Coefficient, SteeredHooks, additions
from actstore.models.model import Model
from actstore.options import Count, Device, Layers, Number, Seed, checked
from actstore.results import Result
from actstore.store.vectors import Vector, as_vectors, preparation_of

NewTokens = Annotated[Count, Field(description="The longest continuation.")]
Temperature = Annotated[Number, Field(ge=0, description="What logits are divided by; 0 is greedy.")]
TopP = Annotated[Number, Field(gt=0, le=1, description="Sample from the likeliest tokens with this much probability.")]
FrequencyPenalty = Annotated[Number, Field(description="Taken from a token's logit for each time it has appeared.")]
NoBos = Annotated[bool, Field(description="Put no BOS token before a prompt. Default: as the vector's texts had it.")]


@checked
def steer(
    vector: Vector | Sequence[Vector],
    prompts: str | Sequence[str],
    *,
    layers: Layers | None = None,
    coefficient: Coefficient = 1.0,
    hooks: SteeredHooks = "resid_post",
    at: At = "all",
    max_new_tokens: NewTokens = 40,
    temperature: Temperature = 0.8,
    top_p: TopP = 0.9,
    frequency_penalty: FrequencyPenalty = 0.0,
    samples: Count = 1,
    seed: Seed = 0,
    no_bos: NoBos = False,
    model: MovedModel = None,
    device: Device = "auto",
) -> Result:
    """Continue each prompt twice from one seed: plainly, and with coefficient × vector added inside the model.

    A prompt's continuations do not depend on the other prompts.

    Args:
        vector: One, or several with commas between them.
        prompts: One or more.
        layers: Where to add it, as in 6 or 4-6.
        samples: Pairs of continuations for each prompt.
    """
    vectors, texts = as_vectors(vector), [prompts] if isinstance(prompts, str) else list(prompts)
    added, found = additions(vectors, hooks, layers, coefficient), model_of(vectors[0], model)
    encoded = encode_prompts(found, texts, no_bos or made_without_bos(vectors[0]), max_new_tokens)

    from actstore.models.generation import Generator, Request, Sampling

    requests = [
        Request(ids, (seed, sample, *ids), steered)
        for ids in encoded
        for sample in range(samples)
        for steered in (False, True)
    ]
    sampling = Sampling(max_new_tokens, temperature, top_p, frequency_penalty)
    new = Generator(found, list(added), device).generate(requests, sampling, added, at, found.ends)
    said = [found.continuation(request.prompt, ids) for request, ids in zip(requests, new, strict=True)]
    asked = [text for text in texts for _ in range(samples)]
    lines = zip(asked, said[::2], said[1::2], strict=True)
    return Result(
        [{"prompt": prompt, "plain": plain, "steered": steered} for prompt, plain, steered in lines], kind="steer"
    )


def made_without_bos(vector: Vector) -> bool:
    return bool(preparation_of(vector).get("no_bos"))


def encode_prompts(model: Model, prompts: Sequence[str], no_bos: bool, new_tokens: int) -> list[list[int]]:
    if not prompts:
        raise UsageError("There is no prompt. Give one or more.")
    encoded = [found.ids if no_bos else [model.bos, *found.ids] for found in model.encode(list(prompts))]
    for prompt, ids in zip(prompts, encoded, strict=True):
        if not ids:
            raise UsageError("Without a BOS, an empty prompt leaves the model nothing to continue. Give some words.")
        if len(ids) + new_tokens > model.context:
            room = model.context - len(ids)
            step = f"Shorten it, or use --max-new-tokens {room}." if room > 0 else "Shorten it."
            raise UsageError(
                f"The prompt {prompt[:30]!r} has {len(ids):,} tokens, and with {new_tokens:,} new ones that is past "
                f"the context of {model.name}, {model.context:,}. {step}"
            )
    return encoded
