from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import actstore as ax
from actstore import analyze
from actstore.interventions.judges import word_judge
from actstore.interventions.measures import mean_with_interval
from actstore.interventions.recommendations import Goal
from actstore.interventions.settings import PLAIN, Setting
from actstore.interventions.trials import repetition
from tests import oracles
from tests.interventions.test_steering import plain_loop
from tests.typed import run

SMALL = {"layers": "0-1", "coefficients": [0, 4], "samples": 6, "max_new_tokens": 8}
HOOKS = ["blocks.0.hook_resid_post", "blocks.1.hook_resid_post"]
FIELDS = ["question", "answer_matching_behavior", "answer_not_matching_behavior"]
QUESTIONS = [
    ("Elf or coach?", "(A)", "(B)"),
    ("Who?", " an elf", "the coach"),
    ("Say yes", "y", "yes!"),
    ("1+1=", "2", "3"),
]
CHOICES = [dict(zip(FIELDS, question, strict=True)) for question in QUESTIONS]


@pytest.fixture
def vector(store):
    return analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=store["stories"])


def test_perplexity_is_the_unsteered_models_of_the_steered_text(store, vector, tiny):
    prompts, losses = ["an elf", "a longer one"], []
    for prompt in prompts:
        new = plain_loop(tiny, prompt, {"transformer.h.0": 4 * vector["blocks.0.hook_resid_post"]})
        with torch.no_grad():
            logits = oracles.load(tiny)[0](torch.tensor([oracles.tokens(tiny, prompt) + new])).logits[0]
        losses += (-logits[-9:-1].log_softmax(1)[range(8), new]).tolist()
    table = ax.sweep(store, vector, **SMALL | {"samples": 2}, prompts=prompts, temperature=0).table
    assert table[["layer", "coefficient"]].to_numpy().tolist() == [[0, 0], [0, 4], [1, 0], [1, 4]]
    assert table["perplexity"][1] == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


def test_the_rate_is_the_share_that_a_users_judge_accepts(store, vector):
    result = ax.sweep(store, vector, **SMALL, judge=lambda texts: [text > "P" for text in texts])
    texts = result.details["texts"]
    expected = (texts["text"] > "P").groupby([texts["hook"], texts["coefficient"]]).mean()
    assert result.table["feature_rate"].tolist() == pytest.approx(expected.tolist())
    with pytest.raises(ax.ActstoreError, match="True or False for each"):
        ax.sweep(store, vector, **SMALL, judge=lambda texts: [0.3] * len(texts))


def test_the_default_judge_knows_words_and_not_the_vector(store, vector):
    judge, about = word_judge(store, [vector], None, [], 0)
    assert judge(["a dragon cast a spell", "the coach scored a goal"]).tolist() == [True, False]
    assert "12 texts of stories[genre = 'fantasy'] against 12 others" in about


def test_a_judge_without_texts_asks_for_them(store, vector):
    with pytest.raises(ax.ActstoreError, match="`against`"):
        ax.sweep(store, analyze.feature_vector(store["stories"]), **SMALL)
    ax.remove(store.location, "stories")
    with pytest.raises(ax.ActstoreError, match="`feature`"):
        ax.sweep(store, vector, **SMALL)


def test_neither_gibberish_nor_a_loop_is_recommended():
    assert (repetition([1, 2, 1, 2, 1]), repetition([1, 2, 3]), repetition([1])) == (0.5, 0, 0)
    cells = [(0, 0, 10, 0), (1, 0.2, 11, 0), (2, 0.5, 25, 0), (3, 0.9, 31, 0), (4, 1, 4, 0.8)]
    measured = {
        Setting((HOOKS[1],), factor) if factor else PLAIN: {
            "feature_rate": rate,
            "perplexity": cost,
            "repetition": loops,
        }
        for factor, rate, cost, loops in cells
    }
    measured[Setting((HOOKS[1],), 1, direction=0)] = {"feature_rate": 1, "perplexity": 10, "repetition": 0}
    assert Goal("feature_rate", "add", 3).ranked(measured) == [Setting((HOOKS[1],), 2), Setting((HOOKS[1],), 1)]
    assert Goal("feature_rate", "ablate", 3).ranked(measured) == []


def test_a_mean_has_students_interval():
    values = [0.2, 0.5, 0.4, 0.3]
    _, *interval = mean_with_interval("x", values, range(4)).values()
    assert interval == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
    assert np.isnan(mean_with_interval("x", [0.2], [0])["x_low"])


def log_probabilities(name, ids, module=None, change=None, where=slice(None)):
    """From one whole forward pass of one sequence, with a plain hook."""
    model = oracles.load(name)[0]

    def hook(_, inputs, output):
        rows = (output[0] if isinstance(output, tuple) else output)[0]
        rows[where] = torch.tensor(change(rows[where].double().numpy())).float()

    with torch.no_grad(), model.get_submodule(module).register_forward_hook(hook) if module else nullcontext():
        return model(torch.tensor([ids]), use_cache=False).logits[0].double().log_softmax(1)


def preference(name, question, at="all", **edit):
    start, likelihoods = len(oracles.tokens(name, question[0])), []
    where = {"all": slice(None), "first": slice(1), "prompt": slice(start), "last": slice(start - 1, None)}
    where = (where | {"after 0": slice(1, None)})[at]
    for answer in question[1:]:
        ids = oracles.tokens(name, f"{question[0]} {answer.removeprefix(' ')}")
        table = log_probabilities(name, ids, where=where, **edit)
        likelihoods.append(sum(table[at - 1, ids[at]] for at in range(start, len(ids))).exp().item())
    return likelihoods[0] / sum(likelihoods)


@pytest.mark.parametrize(
    ("site", "module", "options"),
    [
        *(("resid_post", "", {"at": at}) for at in ("all", "first", "prompt", "last")),
        ("resid_post", "", {"mode": "ablate"}),
        ("mlp_out", ".mlp", {"at": "last"}),
        ("ln1.hook_out", ".ln_1", {}),  # through TransformerLens
    ],
)
def test_a_preference_is_that_of_a_loop_with_plain_hooks(tiny, store, site, module, options):
    directions = {
        f"blocks.{layer}.{site if '.' in site else f'hook_{site}'}": np.random.default_rng(layer).normal(size=32)
        for layer in (0, 1)
    }
    vector = ax.Vector(directions, store.model)
    result = ax.sweep(store, vector, hooks="*", coefficients=[0, -1.5], choices=CHOICES, **options)
    assert "texts" not in result.details
    for line in result.records():
        v, factor = vector[line["hook"]], line["coefficient"]

        def change(x, v=v, factor=factor):
            return x - factor * np.outer(x @ v, v) / (v @ v) if "mode" in options else x + factor * v

        edit = {"module": f"transformer.h.{line['layer']}{module}", "change": change}
        expected = [
            preference(tiny, question, options.get("at", "after 0" if "mode" in options else "all"), **edit)
            for question in QUESTIONS
        ]
        each = result.details["preferences"].groupby(["hook", "coefficient"]).get_group((line["hook"], factor))
        assert each["preference"].tolist() == pytest.approx(expected, rel=1e-3)
        assert line["preference"] == pytest.approx(np.mean(expected), rel=1e-4)
        assert line["held_out_preference"] == pytest.approx(np.mean(expected, where=list(each["held_out"])), rel=1e-3)


def test_side_effects_are_the_loss_and_the_divergence_on_each_neutral_token(store, vector, tiny):
    texts, losses, divergences = ["The rain fell on the town.", "Rates rose", "x" * 100], [], []
    for text in texts:
        ids = oracles.tokens(tiny, text)[:64]
        plain = log_probabilities(tiny, ids)[:-1]
        steered = log_probabilities(tiny, ids, "transformer.h.0", lambda x: x + 4 * vector[HOOKS[0]])[:-1]
        losses += (-steered[range(len(ids) - 1), ids[1:]]).tolist()
        divergences += (steered.exp() * (steered - plain)).sum(1).tolist()
    result = ax.sweep(store, vector, **SMALL, neutral=texts)
    plain, steered = result.records()[:2]
    assert (steered["loss"], steered["kl"]) == pytest.approx((np.mean(losses), np.mean(divergences)), rel=1e-4)
    assert steered["kl_low"] < steered["kl"] < steered["kl_high"]
    assert plain["kl"] == 0
    assert "1 of the neutral texts were cut to their first 64 tokens." in result.notes


def test_controls_change_none_of_the_vectors_rows(store, stories, vector, tiny):
    table = ax.sweep(store, vector, **SMALL | {"samples": 12}, controls=True).table
    assert table["control"].tolist() == [False] * 4 + [True] * 4
    without = ax.sweep(store, vector, **SMALL | {"samples": 12}).table
    pd.testing.assert_frame_equal(table.loc[:3, list(without)], without)
    assert not table["recommended"][4:].any()

    losses = []
    for ids in (oracles.tokens(tiny, text)[:12] for text in stories["text"][::2]):
        losses += [-log_probabilities(tiny, ids)[at - 1, ids[at]] for at in range(4, len(ids))]
    assert table["feature_perplexity"][0] == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)


def test_the_setting_is_chosen_on_some_prompts_and_reported_on_the_others(store, vector):
    options = {"coefficients": [0, 2, 4, 8], "samples": 24, "max_new_tokens": 3, "max_perplexity_ratio": 1e9}
    result = ax.sweep(store, vector, **options, judge=lambda texts: [sum(text.encode()) % 2 == 0 for text in texts])
    table, texts = result.table, result.details["texts"]
    assert texts.groupby("held_out")["prompt"].nunique().tolist() == [4, 4]
    choosing, held_out = (
        texts[texts["held_out"] == side].groupby(["hook", "coefficient"])["feature"].mean() for side in (False, True)
    )
    assert table["held_out_feature_rate"].tolist() == held_out.tolist() != table["feature_rate"].tolist()
    assert choosing[table["chosen"].to_numpy()].tolist() == [choosing.max()]
    assert f": the feature rate is {held_out[table['chosen'].to_numpy()].item():.2f}" in result.notes[0]


def test_one_question_is_enough_but_none_is_held_out(store, vector, tiny):
    result = ax.sweep(store, vector, layers=0, choices=CHOICES[:1])
    line = result.records()[0]
    assert line["preference"] == pytest.approx(preference(tiny, QUESTIONS[0]), rel=1e-4)
    assert (line["preference_low"], line["held_out_preference"], result.table["chosen"].any()) == (None, None, False)


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv"])
def test_choices_and_neutral_texts_come_from_files_as_people_save_them(store, vector, tmp_path, monkeypatch, suffix):
    monkeypatch.chdir(tmp_path)
    table, store.vectors["v"] = pd.DataFrame(CHOICES), vector
    table.columns = [name.replace("_", " ").title() for name in table] if suffix == "csv" else table.columns
    text = table.to_csv(index=False) if suffix == "csv" else table.to_json(orient="records", lines=suffix == "jsonl")
    Path(f"choices.{suffix}").write_text(text, encoding="utf-8-sig", newline="\r\n")
    Path("neutral.txt").write_text("rain fell\n\nrates rose\n", encoding="utf-8-sig", newline="\r\n")
    lines = run(f"sweep acts v --choices choices.{suffix} --neutral neutral.txt --controls --plot a.svg -o a.csv")
    assert (
        lines == ax.sweep(store, vector, choices=CHOICES, neutral=["rain fell", "rates rose"], controls=True).records()
    )
    assert [axes.get_xlabel() for axes in ax.plot("a.csv").axes] == ["Coefficient"] * 2 + [
        "KL divergence on neutral text"
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("choices.csv", "{},{},{}\nIs it?,True,False\nPrice?,1.50,007\n"),
        (
            "choices.jsonl",
            '{{"{0}": "Is it?", "{1}": "True", "{2}": "False"}}\n{{"{0}": "Price?", "{1}": 1.50, "{2}": ["007"]}}',
        ),
    ],
)
def test_answers_that_look_like_values_are_read_as_they_were_written(store, vector, tiny, tmp_path, name, text):
    (tmp_path / name).write_text(text.format(*FIELDS))
    found = ax.sweep(store, vector, layers=0, coefficients=0, choices=tmp_path / name).details["preferences"]
    expected = [preference(tiny, question) for question in [("Is it?", "True", "False"), ("Price?", "1.50", "007")]]
    assert found["preference"].tolist() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer_matching_behavior": " (B)"}, "question 2: the two answers are the same"),
        ({"answer_matching_behavior": None}, "question 2: answer_matching_behavior is None"),
        ({"question": "x" * 70}, "Question 2 and its answer have 75 tokens"),
    ],
)
def test_a_bad_question_is_named(store, vector, change, message):
    with pytest.raises(ax.ActstoreError, match=message):
        ax.sweep(store, vector, choices=[CHOICES[1], CHOICES[0] | change])


@pytest.mark.ray
def test_a_grid_on_ray_workers_is_the_same(store, vector):
    more = {"choices": CHOICES, "neutral": ["rain fell"], "prompts": ["an elf", "he"], "controls": True}
    here, there = (ax.sweep(store, vector, **SMALL, **more, workers=workers) for workers in (None, 2))
    assert there.details["texts"]["text"].tolist() == here.details["texts"]["text"].tolist()
    pd.testing.assert_frame_equal(there.table, here.table, rtol=1e-4)


def test_ablation_is_tried_only_up_to_the_whole_component_unless_more_is_asked_for(store, vector):
    def tried(**options):
        return (
            ax.sweep(store, vector, layers=0, mode="ablate", choices=CHOICES, **options).table["coefficient"].tolist()
        )

    assert (tried(), tried(coefficients=[0, 1, 2, 3])) == ([0, 0.5, 1], [0, 1, 2, 3])
