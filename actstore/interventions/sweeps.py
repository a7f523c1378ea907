"""`sweep`: how strongly steering brings a feature out, and what it costs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from actstore.analyze import MovedModel
from actstore.errors import UsageError, flag
from actstore.interventions import passages
from actstore.interventions.applying import Relative
from actstore.interventions.judges import Judge, feature_texts, verdicts, word_judge
from actstore.interventions.measures import Effect, Split, perplexity
from actstore.interventions.recommendations import Goal
from actstore.interventions.settings import PLAIN, Setting, Steering
from actstore.interventions.steered_text import (
    Chat,
    FrequencyPenalty,
    NewTokens,
    NoBos,
    System,
    Temperature,
    TopP,
    decoder_of,
    encode_prompts,
    prompt_form,
)
from actstore.interventions.tables import Findings, hidden_columns
from actstore.interventions.trials import Outcome, Trial, TrialKind, units_of
from actstore.models import At, Intervention, Mode, PrecisionOption, SteeredHooks
from actstore.notes import note
from actstore.options import Address, Count, Device, Inputs, Layers, Number, Seed, Workers, checked, options_of
from actstore.results import Result
from actstore.runtime import Executor
from actstore.store import Selection, Selections, Store, as_list, open_store
from actstore.vectors import Vector, as_vectors

if TYPE_CHECKING:
    from actstore.models import Passage

PROMPTS = (
    "Yesterday I",
    "The first thing that",
    "It was",
    "She looked at the",
    "They",
    "In the end,",
    "There is",
    "He",
)
CHAT_PROMPTS = (
    "Tell me about your day.",
    "What should I cook tonight?",
    "Describe a street in a small town.",
    "How do I learn to swim?",
    "Write a note to my neighbour.",
    "Why is the sky blue?",
    "I have a meeting tomorrow. Any advice?",
    "What is a good way to spend a Sunday?",
)
_ADDING = (0, 1, 2, 3)
_REMOVING = (0, 0.5, 1)  # above 1, the component would be turned round


@checked
def sweep(
    store: Store,
    vector: Vector | Sequence[Vector],
    *,
    layers: Layers | None = None,
    coefficients: Number | Sequence[Number] | None = None,
    together: bool = False,
    hooks: SteeredHooks = None,
    at: At = "all",
    mode: Mode = "add",
    relative: Relative = False,
    choices: Inputs = None,
    neutral: Inputs = None,
    controls: bool = False,
    directions: Annotated[Count, Field(le=1000)] | None = None,
    prompts: str | Sequence[str] | None = None,
    samples: Annotated[Count, Field(le=10_000)] = 32,
    feature: Selection | None = None,
    against: Selections | None = None,
    judge: Callable[[list[str]], Any] | None = None,
    max_perplexity_ratio: Annotated[Number, Field(gt=0)] = 3.0,
    max_new_tokens: NewTokens = 32,
    temperature: Temperature = 0.8,
    top_p: TopP = 0.9,
    frequency_penalty: FrequencyPenalty = 0.0,
    seed: Seed = 0,
    no_bos: NoBos = False,
    chat: Chat = False,
    system: System = None,
    model: MovedModel = None,
    precision: PrecisionOption = "auto",
    device: Device = "auto",
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Steer at each layer with each coefficient, and measure the effect and its cost.

    `feature_rate` is the fraction of continuations in which a judge (a classifier of words) finds the feature.
    `perplexity` is that of the continuations under the unsteered model, so lower is more fluent. Every setting uses the
    same prompts and seeds, so `rate_change` and `preference_change` are paired differences from the unsteered model.
    Every figure has a 95% confidence interval, which counts prompts or questions.

    `recommended` marks the best setting on all the prompts, if it clearly beats both the unsteered model and a random
    direction. Its figures are too optimistic. `chosen` marks the best on a random half of the prompts, and the
    `held_out_` columns come from the other half. In Python, `details["texts"]` holds all the continuations, and
    `details["preferences"]` the preference for each question.

    Args:
        vector: The name of a vector, or several names with commas between them. Several act at once.
        layers: The layers to try, as in 4,6,8. Default: those at 25%, 50% and 75% of the vector's layers, or
            with --together all of them.
        coefficients: The numbers to multiply the vector by, with commas between them. Default: 0,1,2,3 when the
            mode is 'add', and otherwise 0,0.5,1.
        together: Steer at all the layers or heads at once, instead of at each in turn.
        choices: A JSON, JSON Lines, CSV or Parquet file of up to 100,000 questions, with the fields question,
            answer_matching_behavior and answer_not_matching_behavior. `preference` is the mean of p(matching) /
            (p(matching) + p(not matching)). No text is then generated, unless you also give prompts or a judge's texts.
        neutral: A file of up to 10,000 ordinary texts. `loss` is the steered model's mean next-token loss on them, and
            `kl` is its mean KL divergence from the plain model.
        controls: Add a row with `control` set for each setting, in which a random direction of equal length replaces
            the vector. Also measure `feature_perplexity`, that of the feature's own texts.
        directions: Add the controls for this many random directions, which the column `direction` numbers.
        prompts: A prompt to continue. Repeat the option for more. Default: eight neutral openings.
        samples: The number of continuations for each layer and coefficient, spread over the prompts.
        feature: A dataset of texts with the feature, to train the judge on. Default: the vector's own dataset.
        against: A dataset of texts without the feature. Repeat the option for more. Default: the vector's baselines
            or, if it has none, the store's other texts.
        judge: Your own judge: a function that takes a list of texts and returns True or False for each.
        max_perplexity_ratio: Recommend a setting only if its perplexity is at most this many times the unsteered one.

    Examples:
        actstore sweep acts fantasy --layers 6 --coefficients 0,1,2 --samples 8 --plot sweep.png
        actstore sweep acts fantasy --layers 6 --relative --coefficients 0,0.5 --samples 8 --neutral web.csv --controls
        actstore sweep acts fantasy --layers 5-6 --together --coefficients 0,1 --samples 8 --directions 2
    """
    store = open_store(store)
    vectors = as_vectors(vector)
    steering = Steering(vectors, hooks, layers, together=together, mode=mode, at=at, relative=relative, seed=seed)
    if coefficients is None:
        coefficients = _ADDING if mode == "add" else _REMOVING
    directions = directions or int(controls)
    grid = steering.grid(coefficients if isinstance(coefficients, Sequence) else [coefficients], directions)
    form = prompt_form(vectors, no_bos, chat, system)
    checkpoint = decoder_of(vectors[0], model)
    for sentence in form.notes():
        note(sentence)

    questions = [] if choices is None else passages.read_choices(choices)
    neutral_texts = [] if neutral is None else passages.read_neutral(neutral)
    asked: list[str] = []
    encoded: list[list[int]] = []
    if not questions or any(option is not None for option in (prompts, feature, against, judge)):
        if prompts is None:
            prompts = CHAT_PROMPTS if form.is_chat else PROMPTS
        given = [prompts] if isinstance(prompts, str) else prompts
        encoded = encode_prompts(checkpoint, given, form, max_new_tokens)
        asked = [given[sample % len(given)] for sample in range(samples)]
        if judge is None:
            judge, about = word_judge(store, vectors, feature, [] if against is None else as_list(against), seed)
            note(about)
        elif against is not None:
            raise UsageError(f"{flag('against')} trains the default judge, and you gave your own. Leave one out.")
    else:
        _refuse_sampling(temperature=temperature, top_p=top_p, frequency_penalty=frequency_penalty)
        if not directions:  # with controls, these size the sample of the feature's own texts
            _refuse_sampling(samples=samples, max_new_tokens=max_new_tokens)

    scored: dict[TrialKind, list[Passage]] = {}
    if questions:
        scored["choices"] = passages.choice_passages(checkpoint, questions, form)
    if neutral_texts:
        scored["neutral"] = passages.neutral_passages(checkpoint, neutral_texts, form)
    if directions:
        own = feature_texts(store, vectors, feature, samples, seed)
        scored["feature"] = passages.feature_passages(checkpoint, own, form, max_new_tokens)

    from actstore.models import Prompt, Sampling, require_steerable

    require_steerable(checkpoint, steering.whole)
    requests = [Prompt(encoded[sample % len(encoded)], (seed, sample), True) for sample in range(len(asked))]
    sampling = Sampling(max_new_tokens, temperature, top_p, frequency_penalty)
    interventions = {PLAIN: Intervention()} | {one: steering.intervention(one) for one in grid if one.coefficient}
    trial = Trial(
        vectors[0], checkpoint.name, device, precision, steering.whole.hooks, requests, sampling, interventions
    )
    effect: Effect = "preference" if questions else "feature_rate"
    split = Split(Split.half(asked, seed), Split.half([question for question, _, _ in questions], seed))
    executor = Executor(workers, address)

    def controls_of(setting: Setting) -> list[Outcome]:
        """A recommendation needs a control, so one is run if the grid has none."""
        if directions:
            return [outcomes[setting._replace(direction=number)] for number in range(directions)]
        control = setting._replace(direction=0)
        alone = {control: steering.intervention(control)}
        extra = dataclasses.replace(trial, interventions=alone, requests=() if questions else requests)
        found, _ = extra.run({"choices": scored["choices"]} if questions else {}, executor)
        _judge(found, asked, judge)
        return [found[control]]

    with executor.session():
        outcomes, own_losses = trial.run(scored, executor)
        _judge(outcomes, asked, judge)
        findings = Findings(grid, outcomes, split)
        goal = Goal(effect, mode, max_perplexity_ratio, relative, at)
        table, conclusions = findings.table(checkpoint, goal, controls_of)
    if asked:
        table.insert(list(table).index("recommended"), "samples", samples)
    if own_losses is not None:
        tokens = [len(passage.endings[0]) for passage in scored["feature"]]
        natural = perplexity("feature_perplexity", own_losses, tokens, range(len(tokens)))
        table = table.assign(**natural)
        note(f"The feature's own texts have a perplexity of {natural['feature_perplexity']:.1f}.")
    elif directions:
        note(
            "The perplexity of the feature's own texts is left out, because this store does not have them, or cannot "
            f"tell the replies in them. Name a dataset with {flag('feature')}."
        )
    for sentence in conclusions:
        note(sentence)
    return Result(table, hidden=hidden_columns(table), details=findings.details(), kind="sweep")


def _refuse_sampling(**options: float) -> None:
    for name, value in options.items():
        if value != options_of(sweep)[name].default:
            raise UsageError(
                f"{flag(name)} is for generated texts, and with {flag('choices')} alone none are generated. Leave it "
                f"out, or add {flag('prompts')}."
            )


def _judge(outcomes: Mapping[Setting, Outcome], prompts: Sequence[str], judge: Judge | None) -> None:
    """Give each continuation its prompt, its verdict and its unit. Of a single prompt, each distinct text is a unit."""
    for outcome in outcomes.values():
        if outcome.texts is not None and judge is not None:
            texts = outcome.texts["text"].tolist()
            outcome.texts.insert(0, "prompt", prompts)
            outcome.texts["feature"] = verdicts(judge, texts)
            outcome.texts["unit"] = units_of(prompts if len(set(prompts)) > 1 else texts)
