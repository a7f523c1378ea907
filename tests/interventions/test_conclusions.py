"""What a sweep's intervals count, and what it recommends."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import actstore as ax
from actstore import analyze
from actstore.interventions import recommendations
from actstore.interventions.measures import figures, rate
from actstore.interventions.recommendations import Goal
from actstore.interventions.settings import PLAIN, Setting
from actstore.interventions.trials import Outcome
from tests.interventions.test_sweeps import CHOICES, HOOKS

BOUNDS = ["rate_low", "rate_high", "rate_change_low", "rate_change_high", "perplexity_low", "perplexity_high"]


@pytest.fixture(scope="module")
def swept(tmp_path_factory, tiny, stories):
    folder = tmp_path_factory.mktemp("conclusions")
    ax.extract_activations(folder, stories, name="stories", model=tiny, hooks=HOOKS[0])
    store = ax.open_store(folder)
    vector = analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=store["stories"])

    def sweep(**options):
        short = {} if "choices" in options else {"max_new_tokens": 3}
        return ax.sweep(store, vector, **{"coefficients": [0, 6], **short, **options})

    return sweep


def is_even(texts):
    return [sum(text.encode()) % 2 == 0 for text in texts]


def wilson(hits, count):
    return pytest.approx(tuple(stats.binomtest(hits, count).proportion_ci(method="wilson")))


@pytest.mark.parametrize("prompts", [None, "an elf"])
def test_copies_of_a_text_narrow_no_interval(swept, prompts):
    few, many = (swept(temperature=0, samples=count, judge=is_even, prompts=prompts).table for count in (8, 64))
    columns = BOUNDS + [f"held_out_{name}" for name in BOUNDS]
    pd.testing.assert_frame_equal(many[columns], few[columns], rtol=1e-4)
    count = 1 if prompts else 8
    assert (many["rate_low"][0], many["rate_high"][0]) == wilson(round(count * many["feature_rate"][0]), count)


def test_copies_of_a_question_or_of_a_neutral_text_narrow_no_interval(swept):
    few, many = (swept(choices=CHOICES * count, neutral=["rain fell", "rates rose", "no"] * count) for count in (1, 5))
    pd.testing.assert_frame_equal(many.table, few.table, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["temperature", "samples"])
def test_an_option_of_sampling_is_refused_where_nothing_is_sampled(swept, name):
    with pytest.raises(ax.ActstoreError, match=f"`{name}` is for generated texts"):
        swept(choices=CHOICES, **{name: 2})


def test_changes_and_perplexities_have_students_interval_over_prompts(swept):
    result = swept(samples=40, judge=is_even, max_new_tokens=1)
    texts = result.details["texts"]
    plain, steered = (
        texts[texts["coefficient"] == c].groupby("prompt")[["feature", "surprise"]].mean() for c in (0, 6)
    )
    line = result.records()[1]
    paired = stats.ttest_rel(steered["feature"], plain["feature"]).confidence_interval()
    assert (line["rate_change_low"], line["rate_change_high"]) == pytest.approx(paired)
    losses = stats.ttest_1samp(steered["surprise"], 0).confidence_interval()
    assert (line["perplexity_low"], line["perplexity_high"]) == pytest.approx(np.exp(losses))
    printed = [name for name in result.table if name not in result.hidden]
    assert printed[:5] == ["layer", "coefficient", "rate_change", "rate_change_low", "rate_change_high"]
    assert ax.plot(result).axes[0].get_ylabel().startswith("Rate change")


@pytest.mark.parametrize("alikeness", [0.05, 0.5])
def test_the_rates_interval_holds_the_truth_however_alike_a_prompts_texts_are(alikeness):
    random = np.random.default_rng(0)
    units = np.repeat(range(8), 30)
    held = 0
    for _ in range(200):
        chances = random.beta(*np.array([0.3, 0.7]) * (1 / alikeness - 1), size=8)
        found = rate(pd.DataFrame({"unit": units, "text": range(240), "feature": random.random(240) < chances[units]}))
        held += found["rate_low"] <= 0.3 <= found["rate_high"]
    assert 0.92 <= held / 200 < 1


def recommended(gains, controls, mode="add"):
    """Of settings that change each of 12 preferences by a gain, give or take 0.02."""
    base = np.linspace(0.2, 0.7, 12)

    def outcome(gain, turn=0):
        noise = 0.02 * np.roll([1, 1, -1, -1] * 3, turn) if gain else 0
        return Outcome(answers=pd.DataFrame({"unit": range(12), "preference": base + gain + noise}))

    outcomes = {PLAIN: outcome(0)} | {Setting((HOOKS[0],), c): outcome(gain) for c, gain in enumerate(gains, 1)}
    measured = {setting: figures(one, outcomes[PLAIN]) for setting, one in outcomes.items()}
    best, words = Goal("preference", mode, 3).recommend(
        measured, outcomes, lambda setting: [outcome(gain, 1) for gain in controls[setting.coefficient - 1]]
    )
    return best and best.coefficient, words


@pytest.mark.parametrize(
    ("gains", "controls", "expected", "words"),
    [
        ([0.1, 0.2], [[0.01], [0.05]], 2, "Recommended"),
        ([0.1, 0.2], [[0.01], [0.25]], 1, "Recommended"),
        ([0.1], [[0.095]], None, "not clearly more than a random direction"),
        ([0.1], [[-0.1, -0.1, 0.11]], None, "not clearly more than a random direction"),
        ([0.005], [[-0.2]], None, "changes by +0.005 (-0.008 to +0.018), which may be due to chance"),
        ([-0.1], [[-0.2]], None, "No setting raised the preference"),
    ],
)
def test_a_recommendation_beats_the_plain_model_and_every_control(gains, controls, expected, words):
    best, sentences = recommended(gains, controls)
    assert best == expected
    assert words in sentences
    assert recommended(-np.array(gains), -np.array(controls), "level")[0] == expected


@pytest.mark.parametrize("any_change_will_do", [True, False])
def test_a_control_is_run_for_a_recommendation_though_none_was_asked_for(swept, monkeypatch, any_change_will_do):
    monkeypatch.setattr(recommendations, "_MOST_EXTRA_REPETITION", 1)
    options = {"coefficients": [0, 300], "samples": 8, "temperature": 2, "max_perplexity_ratio": 1e9}
    options["max_new_tokens"] = 8
    texts = swept(**options, judge=is_even, controls=True).details["texts"]
    plain = set(texts.query("coefficient == 0")["text"])
    ours = set(texts.query("coefficient == 300 and not control")["text"])
    assert not (plain | ours) & set(texts.query("coefficient == 300 and control")["text"])

    def judge(some):
        return [text not in plain and (any_change_will_do or text in ours) for text in some]

    table = swept(**options, judge=judge).table
    assert table["rate_change_low"][1] > 0
    assert table["recommended"].tolist() == [False, not any_change_will_do]
