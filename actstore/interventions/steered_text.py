"""`steer`: a prompt continued with and without a vector, from one seed."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from actstore.analyze import MovedModel, model_of
from actstore.errors import UsageError, flag
from actstore.interventions.applying import Relative, intervention_for
from actstore.models import At, Coefficient, Mode, Model, PrecisionOption, PromptForm, SteeredHooks
from actstore.options import Count, Device, Layers, Number, Seed, checked
from actstore.results import Result
from actstore.vectors import PROMPT_SETTINGS, Vector, as_vectors, preparation_of

NewTokens = Annotated[
    Count,
    Field(le=10_000_000, description="The most tokens to generate. With the prompt, they must fit in the context."),
]
Temperature = Annotated[
    Number, Field(ge=0, description="The sampling temperature. 0 always picks the likeliest token.")
]
TopP = Annotated[
    Number,
    Field(gt=0, le=1, description="Sample only from the likeliest tokens whose probabilities add up to this."),
]
FrequencyPenalty = Annotated[
    Number, Field(description="Subtract this from a token's logit for each time that the token has already appeared.")
]
NoBos = Annotated[
    bool,
    Field(description="Do not put a BOS token before a prompt. Default: do as was done for the vector's texts."),
]
Chat = Annotated[
    bool,
    Field(
        description="Make each prompt a user's turn in the model's chat template, so that the model replies to it. "
        "Default: do this if all the vector's texts were conversations."
    ),
]
System = Annotated[
    str | None,
    Field(
        description="Start each conversation with this system message or, if it is empty, with none. Default: the one "
        "that all the vector's texts had, if any."
    ),
]

_MOST_PAIRS = 10_000_000  # of continuations, all of which memory holds


@checked
def steer(
    vector: Vector | Sequence[Vector],
    prompts: str | Sequence[str],
    *,
    layers: Layers | None = None,
    coefficient: Coefficient = 1.0,
    hooks: SteeredHooks = None,
    at: At = "all",
    mode: Mode = "add",
    relative: Relative = False,
    max_new_tokens: NewTokens = 40,
    temperature: Temperature = 0.8,
    top_p: TopP = 0.9,
    frequency_penalty: FrequencyPenalty = 0.0,
    samples: Annotated[Count, Field(le=1_000_000)] = 1,
    seed: Seed = 0,
    no_bos: NoBos = False,
    chat: Chat = False,
    system: System = None,
    model: MovedModel = None,
    precision: PrecisionOption = "auto",
    device: Device = "auto",
) -> Result:
    """Continue each prompt twice with the same seed: once plainly, and once under the vector.

    Prompts get the BOS token and the chat form that the vector's texts share with its baselines'. A prompt's
    continuations do not depend on the other prompts.

    Args:
        vector: The name of a vector, or several names with commas between them.
        prompts: One or more texts to continue.
        layers: The layers to steer, as in 6 or 4-6. Default, unless the mode is 'add': all of the vector's.
        samples: The number of pairs of continuations for each prompt.

    Examples:
        actstore steer acts fantasy "The meeting began with" --layers 6 --coefficient 2
        actstore steer acts fantasy "The wizard raised" --mode ablate
    """
    vectors, texts = as_vectors(vector), [prompts] if isinstance(prompts, str) else list(prompts)
    if len(texts) * samples > _MOST_PAIRS:
        raise UsageError(
            f"{len(texts):,} prompts with {flag('samples', samples)} make more than {_MOST_PAIRS:,} pairs of "
            "continuations. Ask for fewer at a time."
        )
    intervention = intervention_for(vectors, hooks, layers, coefficient, mode, at, relative)
    form = prompt_form(vectors, no_bos, chat, system)
    checkpoint = decoder_of(vectors[0], model)
    encoded = encode_prompts(checkpoint, texts, form, max_new_tokens)

    from actstore.models import Generator, Prompt, Sampling, require_steerable

    require_steerable(checkpoint, intervention)
    requests = [
        Prompt(ids, (seed, sample, *ids), steered)
        for ids in encoded
        for sample in range(samples)
        for steered in (False, True)
    ]
    sampling = Sampling(max_new_tokens, temperature, top_p, frequency_penalty)
    generator = Generator(checkpoint, intervention.hooks, device, precision)
    new = generator.generate(requests, sampling, intervention, checkpoint.ends)
    said = [checkpoint.continuation(request.prompt, ids) for request, ids in zip(requests, new, strict=True)]
    asked = [text for text in texts for _ in range(samples)]
    lines = zip(asked, said[::2], said[1::2], strict=True)
    records = [{"prompt": prompt, "plain": plain, "steered": steered} for prompt, plain, steered in lines]
    return Result(records, notes=form.notes(), kind="steer")


def prompt_form(vectors: Sequence[Vector], no_bos: bool, chat: bool, system: str | None) -> PromptForm:
    """Return the form that all the vectors' texts share. An option that is given takes the place of theirs."""
    given = {"no_bos": no_bos, "chat": chat or system is not None, "system": system is not None}
    needed = [name for name in PROMPT_SETTINGS if not given.get(name)]
    settings = dict(preparation_of(*vectors, needed=needed))
    if system == "":
        settings.pop("system", None)
    return PromptForm.of(settings, no_bos=no_bos, chat=chat, system=system or None)


def decoder_of(vector: Vector, model: object) -> Model:
    checkpoint = model_of(vector, model)
    if checkpoint.is_encoder or checkpoint.is_encoder_decoder:
        raise UsageError(
            f"{checkpoint.name} is an encoder, so it cannot continue a text. Use its vectors with `actstore classify` "
            "or `actstore query`."
        )
    return checkpoint


def encode_prompts(model: Model, prompts: Sequence[str], form: PromptForm, new_tokens: int) -> list[list[int]]:
    if not prompts:
        raise UsageError("There is no prompt. Give one or more.")
    encoded = form.ids(model, prompts)
    for prompt, ids in zip(prompts, encoded, strict=True):
        if not ids:
            raise UsageError("Without a BOS token, the model cannot continue an empty prompt. Give some words.")
        if len(ids) + new_tokens > model.context:
            room = model.context - len(ids)
            step = f"Shorten it, or use {flag('max_new_tokens', room)}." if room > 0 else "Shorten it."
            raise UsageError(
                f"The prompt {prompt[:30]!r} has {len(ids):,} tokens. With {new_tokens:,} new ones, that is more "
                f"than the {model.context:,} that fit in the context of {model.name}. {step}"
            )
    return encoded
