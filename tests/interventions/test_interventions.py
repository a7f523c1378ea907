"""Each mode, at heads and at several places at once, against plain PyTorch hooks."""

import contextlib
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import actstore as ax
from actstore import analyze
from actstore.interventions.settings import Setting, Steering
from actstore.models import Intervention, find_model, intervention_of
from actstore.models.steering.generation import Generator
from actstore.models.steering.scoring import Scorer
from actstore.records import ModelRecord
from tests import oracles
from tests.interventions.test_families import BYTES
from tests.interventions.test_steering import plain_loop
from tests.interventions.test_sweeps import CHOICES, HOOKS, QUESTIONS, preference
from tests.models import checkpoints
from tests.typed import run

RANDOM = np.random.default_rng(0)
HEADS = {"blocks.0.attn.hook_z:1": RANDOM.normal(size=8), "blocks.0.attn.hook_z:3": RANDOM.normal(size=8)}
HEADS["blocks.1.attn.hook_z:0"] = RANDOM.normal(size=8)
IDS = torch.tensor([[256, 5, 80, 33, 7, 90]])


@pytest.fixture(scope="module")
def acts(tmp_path_factory, tiny, stories):
    folder = tmp_path_factory.mktemp("interventions")
    ax.extract_activations(folder, stories, name="stories", model=tiny, hooks="resid,attn.z", dtype="float32")
    store = ax.open_store(folder)
    everything = store["stories"]
    store.vectors["a"] = analyze.feature_vector(store["stories[genre = 'fantasy']"], baseline=everything)
    store.vectors["b"] = analyze.feature_vector(store["stories[split = 'test']"], baseline=everything)
    store.vectors["heads"] = ax.Vector(HEADS, store.model)
    return store


@contextlib.contextmanager
def plain_hooks(model, outputs=(), inputs=()):
    """Each function changes the (tokens, width) array of one sequence in place, at the module with that path."""

    def apply(change, values):
        change((values[0] if isinstance(values, tuple) else values)[0].numpy())

    with contextlib.ExitStack() as handles, torch.no_grad():
        for path, change in outputs:
            hook = lambda _, x, y, change=change: apply(change, y)  # noqa: E731
            handles.enter_context(model.get_submodule(path).register_forward_hook(hook))
        for path, change in inputs:
            hook = lambda _, x, change=change: apply(change, x)  # noqa: E731
            handles.enter_context(model.get_submodule(path).register_forward_pre_hook(hook))
        yield


def adding(direction, start=0):
    def change(rows):
        rows[:, start : start + len(direction)] += direction

    return change


def setting_to(level, direction, start=0, positions=slice(1, None)):
    unit = direction / np.linalg.norm(direction)

    def change(rows):
        part = rows[positions, start : start + len(unit)]
        part += np.outer(level - part @ unit, unit)

    return change


def at_heads(make, path="transformer.h.{}.attn.c_proj", heads=HEADS):
    return [(path.format(hook.split(".")[1]), make(v, len(v) * int(hook[-1]))) for hook, v in heads.items()]


def assert_same_logits(model, steering, hooks, ids=IDS):
    with steering, torch.no_grad():
        ours = model(ids).logits
    with hooks:
        expected = model(ids).logits
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=1e-4)
    assert (expected - model(ids).logits).abs().max() > 0.01


@pytest.mark.parametrize(
    ("at", "positions"), [("all", slice(1, None)), ("prompt", slice(1, None)), ("first", slice(1))]
)
def test_ablation_spares_position_0_unless_it_is_named(acts, tiny, at, positions):
    model = oracles.load(tiny)[0]
    vector = acts.vectors["a"]
    changes = [(f"transformer.h.{n}", setting_to(0, vector[HOOKS[n]], positions=positions)) for n in (0, 1)]
    assert_same_logits(model, ax.steering(model, vector, mode="ablate", at=at), plain_hooks(model, changes))


def test_ablation_spares_the_first_token_behind_padding(acts, tiny):
    model = oracles.load(tiny)[0]
    padding = {"attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1]]), "position_ids": torch.tensor([[0, 0, 0, 1, 2, 3]])}
    with ax.steering(model, acts.vectors["a"], mode="ablate"), torch.no_grad():
        torch.testing.assert_close(model(IDS, **padding).logits[:, 2:], model(IDS[:, 2:]).logits, atol=1e-4, rtol=0)


def mean_row(tiny, stories, *picks):
    rows = [text[1:] for text in oracles.rows(tiny, stories["text"], HOOKS[0])]
    return np.vstack([row for pick in picks for row in rows[pick]]).mean(axis=0)


@pytest.mark.parametrize("records_means", [True, False])
def test_levelling_sets_the_component_to_its_mean_in_all_the_vectors_rows(acts, tiny, stories, records_means):
    model = oracles.load(tiny)[0]
    vector = acts.vectors["a"]
    if not records_means:
        acts.vectors["older"] = ax.Vector(vector, vector.model, vector.terms)
        vector = acts.vectors["older"]
    direction = vector[HOOKS[0]]
    level = mean_row(tiny, stories, slice(0, None, 2), slice(None)) @ direction / np.linalg.norm(direction)
    hooks = plain_hooks(model, [("transformer.h.0", setting_to(level, direction))])
    assert_same_logits(model, ax.steering(model, -3 * vector, layers=0, mode="level"), hooks)


def test_several_vectors_are_each_levelled_to_their_own_mean(acts, tiny, stories):
    model = oracles.load(tiny)[0]
    vectors = [acts.vectors["a"], acts.vectors["a"] + acts.vectors["b"]]
    of_a = (slice(0, None, 2), slice(None))
    means = [mean_row(tiny, stories, *of_a), mean_row(tiny, stories, *of_a, slice(16, None), slice(None))]
    seen = []
    with ax.steering(model, vectors, layers=0, mode="level"), plain_hooks(model, [("transformer.h.0", seen.append)]):
        model(IDS)
    for vector, mean in zip(vectors, means, strict=True):
        np.testing.assert_allclose(seen[0][1:] @ vector[HOOKS[0]], mean @ vector[HOOKS[0]], atol=1e-4)


@pytest.mark.parametrize("mode", ["add", "ablate"])
def test_a_vector_made_at_heads_steers_those_heads_alone(acts, tiny, mode):
    model = oracles.load(tiny)[0]
    changes = at_heads(adding if mode == "add" else lambda v, start: setting_to(0, v, start))
    steering = ax.steering(model, acts.vectors["heads"], mode=mode)
    assert_same_logits(model, steering, plain_hooks(model, inputs=changes))


def test_heads_are_picked_from_a_vector_of_whole_layers_as_if_it_were_made_at_them(acts, tiny):
    model = oracles.load(tiny)[0]
    whole = acts.vectors["a"]
    heads = {hook: whole[hook[:-2]].reshape(4, 8)[int(hook[-1])] for hook in HEADS}
    hooks = plain_hooks(model, inputs=at_heads(adding, heads=heads))
    assert_same_logits(model, ax.steering(model, whole, hooks=list(HEADS)), hooks)

    stories = acts["stories"].select(hooks=list(HEADS))
    made = analyze.feature_vector(stories.select(where="genre = 'fantasy'"), baseline=stories)
    for how in ({"mode": "level"}, {"relative": True}):
        assert_same_logits(model, ax.steering(model, whole, hooks=list(HEADS), **how), ax.steering(model, made, **how))
    with pytest.raises(ax.ActstoreError, match="has no head 4"):
        ax.steering(model, whole, hooks="blocks.0.attn.hook_z:4")


def test_heads_are_steered_where_they_are_not_as_wide_as_the_model(tmp_path):
    folder = checkpoints.save(tmp_path, "llama")  # four heads of 16, on two of keys, in a model of width 32
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    heads = {hook: np.tile(direction, 2) for hook, direction in HEADS.items()}
    vector = ax.Vector(heads, ModelRecord(**find_model(folder).identity))
    hooks = plain_hooks(model, inputs=at_heads(adding, "model.layers.{}.self_attn.o_proj", heads))
    assert_same_logits(model, ax.steering(model, vector), hooks, IDS % 50)


def test_steer_and_a_bridge_steer_heads_too(acts, tiny):
    from transformer_lens.model_bridge import TransformerBridge

    model, tokenizer = oracles.load(tiny)
    with plain_hooks(model, inputs=at_heads(adding)):
        expected = tokenizer.decode(plain_loop(tiny, "an elf", {}))
        logits = model(IDS).logits
    (line,) = run(f"steer {acts.location} heads 'an elf' --temperature 0 --max-new-tokens 8")
    assert line["steered"] == expected != line["plain"]
    bridge = TransformerBridge.boot_transformers(tiny, device="cpu")
    with ax.steering(bridge, acts.vectors["heads"]), torch.no_grad():
        torch.testing.assert_close(bridge(IDS), logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("hook", "width", "message"),
    [
        ("blocks.0.attn.hook_z:4", 8, "no head 4"),
        ("blocks.0.attn.hook_z:1", 16, "width 16 at blocks.0.attn.hook_z:1, and this model has width 8"),
        ("blocks.0.attn.hook_z", 16, "width 16 at blocks.0.attn.hook_z, and this model has width 32"),
        ("blocks.2.attn.hook_z:0", 8, "last layer is 1"),
    ],
)
def test_a_vector_that_does_not_fit_is_refused_before_the_model_is_loaded(
    acts, tiny, monkeypatch, hook, width, message
):
    monkeypatch.setattr(Generator, "__init__", None)
    vector = ax.Vector({hook: np.ones(width)}, acts.model)
    for call in (
        lambda: ax.steer(vector, "a"),
        lambda: ax.sweep(acts, vector, choices=CHOICES),
        lambda: ax.steering(oracles.load(tiny)[0], vector),
    ):
        with pytest.raises(ax.ActstoreError, match=message):
            call()


def test_vectors_of_two_models_do_not_act_together(acts, other_tiny):
    theirs = ax.Vector(acts.vectors["a"], ModelRecord(**find_model(other_tiny).identity))
    with pytest.raises(ax.ActstoreError, match="its weights differ"):
        ax.sweep(acts, [acts.vectors["a"], theirs], choices=CHOICES)


def test_a_sweep_adds_several_vectors_at_several_layers_at_once(acts, tiny):
    both = acts.vectors["a"] + acts.vectors["b"]
    options = {"layers": "0-1", "coefficients": [0, 3], "choices": CHOICES}
    result = ax.sweep(acts, [acts.vectors["a"], acts.vectors["b"]], **options, together=True, directions=2)
    with plain_hooks(oracles.load(tiny)[0], [(f"transformer.h.{n}", adding(3 * both[HOOKS[n]])) for n in (0, 1)]):
        expected = np.mean([preference(tiny, question) for question in QUESTIONS])
    lines = result.records()
    assert [(line["coefficient"], line["direction"]) for line in lines] == [
        (c, d) for d in (None, 0, 1) for c in (0, 3)
    ]
    assert (lines[1]["hook"], lines[1]["layers"]) == (",".join(HOOKS), "0-1")
    assert lines[1]["preference"] == pytest.approx(expected, rel=1e-4)
    assert len({line["preference"] for line in lines[1::2]}) == 3
    assert len(ax.plot(result).axes[0].lines) == 4  # the vectors, two controls and no change


def test_a_sweep_tries_heads_in_turn_or_together(acts, tiny):
    def expected(changes):
        with plain_hooks(oracles.load(tiny)[0], inputs=changes):
            return pytest.approx(np.mean([preference(tiny, question) for question in QUESTIONS]), rel=1e-4)

    options = {"coefficients": 1, "choices": CHOICES}
    each = ax.sweep(acts, acts.vectors["heads"], **options).table
    assert each[["layer", "head"]].to_numpy().tolist() == [[0, 1], [0, 3], [1, 0]]
    assert each["preference"].tolist() == [expected([change]) for change in at_heads(adding)]
    together = ax.sweep(acts, acts.vectors["heads"], **options, together=True).table
    assert together["preference"].tolist() == [expected(at_heads(adding))]


def test_random_directions_keep_the_vectors_lengths_and_angles(acts):
    vectors = [acts.vectors["a"], acts.vectors["a"] + 0.2 * acts.vectors["b"]]
    steering = Steering(vectors, None, 0, together=False, mode="level", at="all", relative=False, seed=0)
    ours, first, second = (steering.intervention(Setting((HOOKS[0],), 1, number)).actions for number in (None, 0, 1))
    rows, random, other = (np.stack([action.values for action in actions]) for actions in (ours, first, second))
    np.testing.assert_allclose(random @ random.T, rows @ rows.T)
    assert max(abs(rows[0] @ random[0]), abs(other[0] @ random[0])) < 0.6 * rows[0] @ rows[0]
    assert first[0].level == pytest.approx(vectors[0].means[HOOKS[0]] @ random[0] / np.linalg.norm(random[0]))


def test_an_intervention_is_a_record_that_needs_no_vector(acts):
    made = intervention_of([acts.vectors["a"]], layers="0-1", coefficient=2)
    read = Intervention.decode("", made.encode())
    np.testing.assert_array_equal(read.actions[1].values, acts.vectors["a"][HOOKS[1]])
    assert read.describe().startswith("add 2 × ")
    assert read.describe().endswith(" at resid_post 0-1")
    renamed = intervention_of([ax.Vector(acts.vectors["a"], acts.model)], layers="0-1", coefficient=2)
    assert read.fingerprint == renamed.fingerprint != made.part(HOOKS, 0.5).fingerprint


@pytest.mark.parametrize("at", ["prompt", "last"])
@pytest.mark.parametrize("how", [{"prefill_chunk_size": 4}, {"prefill_chunk_size": 1}, {"prompt_lookup_num_tokens": 3}])
def test_the_prompt_is_what_generate_was_given(acts, tiny, at, how):
    model = oracles.load(tiny)[0]
    prompt = "ab cd ab cd a"  # its end has come before, so a lookup guesses at once
    ids = torch.tensor([oracles.tokens(tiny, prompt)])
    with ax.steering(model, acts.vectors["a"], layers=0, coefficient=6, at=at):
        new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, do_sample=False, **how)
    expected = plain_loop(tiny, prompt, {"transformer.h.0": 6 * acts.vectors["a"][HOOKS[0]]}, at)
    assert new[0, ids.shape[1] :].tolist() == expected != plain_loop(tiny, prompt, {})
    assert "generate" not in vars(model)


def test_a_prompt_that_is_fed_in_chunks_by_hand_is_refused(acts, tiny):
    model = oracles.load(tiny)[0]
    with ax.steering(model, acts.vectors["a"], layers=0, at="last"):
        cache = model(IDS[:, :3]).past_key_values
        with pytest.raises(ax.ActstoreError, match="cannot tell whether they belong to the prompt"):
            model(IDS[:, 3:], past_key_values=cache)


def with_bytes(folder, tiny):
    """A vector for the checkpoint in this folder, which gets the tiny model's tokenizer."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{tiny}/{name}", folder)
    direction = np.random.default_rng(0).normal(size=32)
    return ax.Vector({HOOKS[0]: direction}, ModelRecord(**find_model(str(folder)).identity))


def test_a_multimodal_checkpoint_is_steered(tmp_path, tiny):
    text = checkpoints.config_of("qwen3_5_text", **BYTES | {"num_hidden_layers": 2}).to_dict()
    text["layer_types"] = ["linear_attention", "full_attention"]
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    vector = with_bytes(tmp_path, tiny)
    tokenizer = oracles.load(tiny)[1]
    ids = torch.tensor([oracles.tokens(tiny, "an elf")])
    greedy = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 5, "do_sample": False}
    with plain_hooks(model, [("model.language_model.layers.0", adding(vector[HOOKS[0]]))]):
        expected = model.generate(ids, **greedy)
    (line,) = ax.steer(vector, "an elf", temperature=0, max_new_tokens=5).records()
    assert line["steered"] == tokenizer.decode(expected[0, ids.shape[1] :]) != line["plain"]
    with ax.steering(model, vector):
        assert torch.equal(model.generate(ids, **greedy), expected)


def test_a_text_ends_at_an_eos_that_only_the_tokenizer_names(tmp_path, tiny):
    folder = checkpoints.save(tmp_path, "llama", **BYTES)
    vector = with_bytes(folder, tiny)
    tokens = plain_loop(folder, "an elf", {})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(tokens[3])
    tokenizer.save_pretrained(folder)
    vector = ax.Vector(vector, ModelRecord(**find_model(folder).identity))
    (line,) = ax.steer(vector, "an elf", temperature=0, max_new_tokens=8).records()
    assert line["plain"] == tokenizer.decode(tokens[: tokens.index(tokens[3])])


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("no"), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_batches_shrink_until_they_fit_the_gpu(acts, monkeypatch, error):
    def both():
        options = {"layers": 0, "max_new_tokens": 4}
        swept = ax.sweep(acts, acts.vectors["a"], **options, coefficients=2, samples=5, prompts="a", choices=CHOICES)
        return ax.steer(acts.vectors["a"], ["a", "an elf"], **options, samples=3).records(), swept.table

    def within(method):
        def limited(self, batch, *more):
            answer = method(self, batch, *more)
            if len(getattr(batch, "tokens", batch)) > most:
                raise error
            return answer

        return limited

    expected_texts, expected_table = both()
    monkeypatch.setattr(Generator, "_step", within(Generator._step))
    monkeypatch.setattr(Scorer, "_run", within(Scorer._run))
    most = 2
    texts, table = both()
    assert texts == expected_texts
    pd.testing.assert_frame_equal(table, expected_table, rtol=1e-3, atol=1e-6)
    most = 0
    with pytest.raises(ax.ActstoreError, match="ran out of memory on a single text"):
        both()
