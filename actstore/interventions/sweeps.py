"""`sweep`: how strongly steering brings a feature out, and what it costs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from actstore.analyze import MovedModel, frame
from actstore.errors import UsageError, flag
from actstore.hooks import canonical, depth_of, layer_of, site_of
from actstore.interventions import passages
from actstore.interventions.applying import At, Mode, Relative, SteeredHooks, edit_of, scaled
from actstore.interventions.judges import feature_texts, verdicts, word_judge
from actstore.interventions.measures import Figures, Split, figures, perplexity
from actstore.interventions.recommendations import Goal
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
)
from actstore.interventions.trials import PLAIN, Outcome, Setting, Trial, TrialKind
from actstore.models import Edits, Model, PrecisionOption, PromptForm
from actstore.options import Address, Count, Device, Inputs, Layers, Names, Number, Seed, Workers, checked
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Floats
from actstore.store import Selection, Selections, Store, as_list, open_store
from actstore.vectors import Vector, as_vectors, preparation_of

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
_COEFFICIENTS, _ABLATING = (0, 1, 2, 3), (0, 0.5, 1)
_MOST_SETTINGS = 10_000
_PRINTED = (
    "layer",
    "coefficient",
    "control",
    "preference",
    "preference_low",
    "preference_high",
    "loss",
    "kl",
    "feature_rate",
    "rate_low",
    "rate_high",
    "perplexity",
    "perplexity_low",
    "perplexity_high",
    "repetition",
)


@checked
def sweep(
    store: Store,
    vector: Vector,
    *,
    layers: Layers | None = None,
    coefficients: Number | Sequence[Number] = _COEFFICIENTS,
    hooks: SteeredHooks = "resid_post",
    at: At = "all",
    mode: Mode = "add",
    relative: Relative = False,
    choices: Inputs = None,
    neutral: Inputs = None,
    controls: bool = False,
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
    same prompts and seeds, and every figure has a 95% confidence interval.

    `recommended` marks the best setting on all the prompts, so its figures are too optimistic. `chosen` marks the best
    on a random half of them, and the `held_out_` columns come from the other half. In Python, `details["texts"]` holds
    all the continuations, and `details["preferences"]` the preference for each question.

    Args:
        vector: The vector to steer with.
        layers: The layers to try, as in 4,6,8. Default: those at 25%, 50% and 75% of the vector's layers.
        coefficients: The numbers to multiply the vector by, with commas between them. For ablation, 0,0.5,1 are
            tried unless you give others.
        choices: A JSON, JSON Lines, CSV or Parquet file of up to 100,000 questions, with the fields question,
            answer_matching_behavior and answer_not_matching_behavior. `preference` is the mean of p(matching) /
            (p(matching) + p(not matching)). No text is then generated, unless you also give prompts or a judge's texts.
        neutral: A file of up to 10,000 ordinary texts. `loss` is the steered model's mean next-token loss on them, and
            `kl` is its mean KL divergence from the plain model.
        controls: Add a row with `control` set for each setting, in which a random direction of equal length replaces
            the vector. Also measure `feature_perplexity`, that of the feature's own texts.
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
    """
    store, (vector,) = open_store(store), as_vectors(vector)
    if mode == "ablate" and coefficients is _COEFFICIENTS:  # above 1, the component would be turned round
        coefficients = _ABLATING
    grid = _grid(vector, hooks, layers, coefficients, controls)
    picked = list(dict.fromkeys(setting.hook for setting in grid))
    edits = _edits(scaled(vector, picked, mode, relative), grid, mode, seed)
    checkpoint = decoder_of(vector, model)
    form = PromptForm.of(preparation_of(vector), no_bos=no_bos, chat=chat, system=system)
    no_bos, notes = no_bos or bool(preparation_of(vector).get("no_bos")), form.notes()

    questions = [] if choices is None else passages.read_choices(choices)
    neutral_texts = [] if neutral is None else passages.read_neutral(neutral)
    asked: list[str] = []
    encoded: list[list[int]] = []
    if not questions or any(option is not None for option in (prompts, feature, against, judge)):
        defaults = CHAT_PROMPTS if form.is_chat else PROMPTS
        given = defaults if prompts is None else [prompts] if isinstance(prompts, str) else prompts
        encoded = encode_prompts(checkpoint, given, form, max_new_tokens)
        asked = [given[sample % len(given)] for sample in range(samples)]
        if judge is None:
            judge, about = word_judge(store, vector, feature, as_list(against) if against is not None else [], seed)
            notes.append(about)

    scored: dict[TrialKind, list[Passage]] = {}
    if questions:
        scored["choices"] = passages.choice_passages(checkpoint, questions, form)
    if neutral_texts:
        scored["neutral"] = passages.neutral_passages(checkpoint, neutral_texts, no_bos, notes.append)
    if controls:
        own = feature_texts(store, vector, feature, samples, seed)
        scored["feature"] = passages.feature_passages(checkpoint, own, no_bos, max_new_tokens)

    from actstore.models import Prompt, Sampling

    requests = [Prompt(encoded[sample % len(encoded)], (seed, sample), True) for sample in range(len(asked))]
    sampling = Sampling(max_new_tokens, temperature, top_p, frequency_penalty)
    trial = Trial(vector, checkpoint.name, device, precision, edits, at, requests, sampling, picked)
    outcomes, own_losses = trial.run(scored, Executor(workers, address))
    for outcome in outcomes.values():
        if outcome.texts is not None and judge is not None:
            outcome.texts.insert(0, "prompt", asked)
            outcome.texts["feature"] = verdicts(judge, outcome.texts["text"].tolist())

    goal = Goal("preference" if questions else "feature_rate", mode, max_perplexity_ratio, relative)
    split = Split(Split.half(asked, seed), Split.half([question for question, _, _ in questions], seed))
    table, conclusions = _table(checkpoint, grid, outcomes, goal, split, seed)
    if asked:
        table.insert(list(table).index("recommended"), "samples", samples)
    if own_losses is not None:
        natural = perplexity("feature_perplexity", own_losses, [len(p.endings[0]) for p in scored["feature"]], seed)
        table = table.assign(**natural)
        notes.append(f"The feature's own texts have a perplexity of {natural['feature_perplexity']:.1f}.")
    elif controls:
        notes.append(
            "The perplexity of the feature's own texts is left out, because this store does not have them, or cannot "
            f"tell the replies in them. Name a dataset with {flag('feature')}."
        )
    shown = _PRINTED if table["site"].nunique() == 1 else ("hook", *_PRINTED)
    hidden = [name for name in table if name not in shown]
    details = _details(grid, outcomes, split)
    return Result(table, notes=[*notes, *conclusions], hidden=hidden, details=details, kind="sweep")


def _grid(
    vector: Vector, hooks: Names, layers: Layers | None, coefficients: float | Sequence[float], controls: bool
) -> list[Setting]:
    picked = vector._menu().pick(hooks, layers)
    if layers is None and len(picked) > 3:
        picked = [picked[len(picked) * quarter // 4] for quarter in (1, 2, 3)]
    factors = list(dict.fromkeys(map(float, coefficients if isinstance(coefficients, Sequence) else [coefficients])))
    if not factors:
        raise UsageError(f"{flag('coefficients')} is empty. Give some numbers, as in 0,1,2,3.")
    if len(picked) * len(factors) > _MOST_SETTINGS:
        raise UsageError(
            f"{len(picked):,} hooks and {len(factors):,} coefficients make more than {_MOST_SETTINGS:,} settings. "
            "Try fewer at a time."
        )
    kinds = (False, True) if controls else (False,)
    return [Setting(hook, factor, control) for control in kinds for hook in picked for factor in factors]


def _edits(vector: Vector, grid: Sequence[Setting], mode: str, seed: int) -> dict[Setting, Edits]:
    """Of the settings that do something. A hook's random direction depends only on the seed and the hook."""

    def direction(setting: Setting) -> Floats:
        ours = vector[setting.hook]
        if not setting.control:
            return ours
        random = np.random.default_rng([2, seed, *canonical(setting.hook).encode()]).standard_normal(len(ours))
        return np.asarray(random * (np.linalg.norm(ours) / np.linalg.norm(random)))

    return {s: {s.hook: edit_of([direction(s)], [s.coefficient], mode)} for s in grid if s.coefficient}


def _table(
    model: Model, grid: Sequence[Setting], outcomes: Mapping[Setting, Outcome], goal: Goal, split: Split, seed: int
) -> tuple[pd.DataFrame, list[str]]:
    """A row for each setting, and the notes that say which is best."""

    def measured(part: Callable[[Outcome], Outcome]) -> dict[Setting, Figures]:
        return {setting: figures(part(outcome), part(outcomes[PLAIN]), seed) for setting, outcome in outcomes.items()}

    whole = measured(lambda outcome: outcome)
    held_out = measured(lambda outcome: split.side(outcome, held_out=True))
    recommended, chosen = goal.best(whole), None
    if goal.effect in held_out[PLAIN]:
        chosen = goal.best(measured(lambda outcome: split.side(outcome, held_out=False)))
    lines = []
    for setting in grid:
        hook, key = setting.hook, setting if setting.coefficient else PLAIN
        place = {"model": model.name, "hook": hook, "site": site_of(hook), "layer": layer_of(hook)}
        line = {**place, "depth": depth_of(hook, model.layers), "coefficient": setting.coefficient}
        if grid[-1].control:
            line["control"] = setting.control
        line |= {**whole[key], "recommended": setting == recommended, "chosen": setting == chosen}
        for name in whole[key]:
            if not name.startswith(("loss", "kl")):  # the neutral texts are not split
                line[f"held_out_{name}"] = held_out[key].get(name, np.nan)
        lines.append(line)
    return frame(lines), [goal.held_out_report(chosen, held_out), goal.recommendation(recommended, whole)]


def _details(grid: Sequence[Setting], outcomes: Mapping[Setting, Outcome], split: Split) -> dict[str, pd.DataFrame]:
    tables: dict[str, list[pd.DataFrame]] = {}
    for setting in grid:
        outcome, columns = outcomes[setting if setting.coefficient else PLAIN], setting._asdict()
        if not grid[-1].control:
            del columns["control"]
        if outcome.texts is not None:
            tables.setdefault("texts", []).append(outcome.texts.assign(**columns, held_out=split.texts))
        if outcome.preferences is not None:
            answers = {"question": range(len(split.questions)), "preference": outcome.preferences}
            tables.setdefault("preferences", []).append(
                pd.DataFrame({**answers, **columns, "held_out": split.questions})
            )
    return {name: pd.concat(some, ignore_index=True) for name, some in tables.items()}
