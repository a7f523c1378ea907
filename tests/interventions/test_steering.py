from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import actstore as ax
from actstore import analyze
from actstore.models.steering.sampling import Clocks, Sampling
from tests import oracles

PROMPTS = ["an elf", "a much longer prompt <|endoftext|> than that", "x"]
MODES = ["all", "first", "prompt", "last"]
GREEDY = {"temperature": 0, "max_new_tokens": 8}


def vector_of(folder, model, texts, hooks="resid,attn_out,resid_mid,mlp_out"):
    ax.extract_activations(folder, texts, name="stories", model=model, hooks=hooks, dtype="float32")
    stories = ax.open_store(folder)["stories"]
    return analyze.feature_vector(stories.select(where="genre = 'fantasy'"), baseline=stories)


@pytest.fixture(scope="module")
def vector(tmp_path_factory, tiny, stories):
    return vector_of(tmp_path_factory.mktemp("steering"), tiny, stories)


def plain_loop(name, prompt, additions, at="all", bos=True, penalty=0):
    """Eight greedy tokens, each from a whole forward pass of one sequence. `additions` are by module path."""
    model, ids = oracles.load(name)[0], oracles.tokens(name, prompt, bos)
    start = len(ids)
    where = {"all": slice(None), "first": slice(1), "prompt": slice(start), "last": slice(start - 1, None)}[at]

    def add(output, step):
        (output[0] if isinstance(output, tuple) else output)[0, where] += torch.tensor(step).float()

    handles = [
        model.get_submodule(path).register_forward_hook(lambda _, x, output, step=step: add(output, step))
        for path, step in additions.items()
    ]
    with torch.no_grad():
        while len(ids) < start + 8 and (len(ids) == start or ids[-1] != model.config.eos_token_id):
            logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
            ids.append(int((logits - penalty * torch.bincount(torch.tensor(ids), minlength=len(logits))).argmax()))
    for handle in handles:
        handle.remove()
    return [token for token in ids[start:] if token != model.config.eos_token_id]


def said(name, *arguments, **options):
    return oracles.load(name)[1].decode(plain_loop(name, *arguments, **options))


@pytest.mark.parametrize("at", MODES)
def test_greedy_steering_in_a_batch_is_a_cache_free_loop_on_each_prompt(vector, tiny, at):
    table = ax.steer(vector, PROMPTS, layers=0, coefficient=6, at=at, **GREEDY).table
    added = {"transformer.h.0": 6 * vector["blocks.0.hook_resid_post"]}
    assert table["steered"].tolist() == [said(tiny, prompt, added, at) for prompt in PROMPTS]
    assert table["plain"].tolist() == [said(tiny, prompt, {}) for prompt in PROMPTS]
    assert (table["steered"] != table["plain"]).any()


@pytest.mark.parametrize(
    ("hook", "module"),
    [
        ("blocks.0.hook_resid_pre", "drop"),
        ("blocks.1.hook_resid_pre", "h.0"),
        ("blocks.1.hook_resid_post", "h.1"),
        ("blocks.0.hook_attn_out", "h.0.attn"),
        ("blocks.0.hook_resid_mid", "h.0.attn"),
        ("blocks.1.hook_mlp_out", "h.1.mlp"),
    ],
)
def test_a_vector_is_added_where_it_was_measured(vector, tiny, hook, module):
    table = ax.steer(vector, PROMPTS, hooks=hook, coefficient=6, at="last", **GREEDY).table
    added = {f"transformer.{module}": 6 * vector[hook]}
    assert table["steered"].tolist() == [said(tiny, prompt, added, "last") for prompt in PROMPTS]
    assert (table["steered"] != table["plain"]).any()


def test_several_vectors_at_several_layers_add_up(vector, tiny):
    table = ax.steer([vector, 2 * vector], "an elf", layers="0-1", coefficient=[7, -1], **GREEDY).table
    added = {f"transformer.h.{layer}": 5 * vector[f"blocks.{layer}.hook_resid_post"] for layer in (0, 1)}
    assert table["steered"][0] == said(tiny, "an elf", added)


@pytest.mark.parametrize("hooks", ["resid_post", "resid_mid", "mlp_out"])
def test_ablation_removes_the_directions_of_all_its_vectors(vector, tiny, hooks):
    from transformer_lens.model_bridge import TransformerBridge

    hook, ids = f"blocks.0.hook_{hooks}", torch.tensor([oracles.tokens(tiny, "an elf")])
    slanted = ax.Vector({hook: vector[hook] + 0.1 * np.cos(np.arange(32))}, vector.model)
    bridge, basis = TransformerBridge.boot_transformers(tiny, device="cpu"), np.stack([vector[hook], slanted[hook]])
    plain, seen = oracles.activations(tiny, ids[0].tolist())[hook], []
    with ax.steering(bridge, [vector, slanted], hooks=hook, mode="ablate"), torch.no_grad():
        bridge.hook_dict[hook].register_forward_hook(lambda _, x, output: seen.append(output[0].numpy()))
        bridge(ids)
    plain[1:] -= np.linalg.lstsq(basis.T, plain[1:].T)[0].T @ basis
    np.testing.assert_allclose(seen[0], plain, atol=1e-4)


def test_a_relative_coefficient_is_in_units_of_the_rows_mean_length(vector, tiny, stories):
    hook = "blocks.0.hook_resid_post"
    rows = [text[1:] for text in oracles.rows(tiny, stories["text"], hook)]
    length = np.linalg.norm(np.vstack([*rows[::2], *rows]), axis=1).mean()
    added = {"transformer.h.0": 0.8 * length * vector[hook] / np.linalg.norm(vector[hook])}
    table = ax.steer(vector, PROMPTS, layers=0, coefficient=0.8, relative=True, **GREEDY).table
    assert table["steered"].tolist() == [said(tiny, prompt, added) for prompt in PROMPTS] != table["plain"].tolist()


def test_no_bos_and_the_frequency_penalty(vector, tiny):
    table = ax.steer(vector, PROMPTS, layers=0, no_bos=True, frequency_penalty=2, **GREEDY).table
    assert table["plain"].tolist() == [said(tiny, prompt, {}, bos=False, penalty=2) for prompt in PROMPTS]


def test_the_first_new_token_is_already_steered(vector):
    table = ax.steer(vector, PROMPTS, layers=1, coefficient=30, at="last", temperature=0, max_new_tokens=1).table
    assert (table["plain"] != table["steered"]).any()


def test_sampling_follows_the_seed_and_not_the_neighbours(vector):
    together = ax.steer(vector, PROMPTS, layers=0, max_new_tokens=12, seed=3).records()
    assert ax.steer(vector, PROMPTS[2], layers=0, max_new_tokens=12, seed=3).records() == together[2:]
    assert ax.steer(vector, PROMPTS, layers=0, max_new_tokens=12, seed=4).records() != together


def test_a_prompt_that_starts_with_the_bos_gets_no_second_one(vector, tiny):
    table = ax.steer(vector, "<|endoftext|>an elf", layers=0, **GREEDY).table
    assert table["plain"][0] == said(tiny, "an elf", {}) != said(tiny, "<|endoftext|>an elf", {})


def test_coefficient_zero_is_no_steering(vector):
    table = ax.steer(vector, "an elf", layers=0, coefficient=0, samples=4).table
    assert table["steered"].tolist() == table["plain"].tolist()
    assert table["plain"].nunique() == 4


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.2, 0.5, 0.3]), (1, 0.7, [0, 0.625, 0.375]), (1, 0.4, [0, 1, 0]), (0.5, 1, [4 / 38, 25 / 38, 9 / 38])],
)
def test_tokens_are_drawn_with_their_probabilities(temperature, top_p, expected):
    logits = torch.tensor([0.2, 0.5, 0.3]).log().expand(4000, -1)
    with ThreadPoolExecutor(1) as pool:
        clocks = Clocks([(seed,) for seed in range(4000)], pool)
        draws = Sampling(1, temperature, top_p, 0).choose(logits, None, None, clocks)
    assert np.bincount(draws, minlength=3) / 4000 == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("at", MODES)
def test_a_users_model_is_steered_with_and_without_its_cache(vector, tiny, at, use_cache):
    model, prompts = oracles.load(tiny)[0], [oracles.tokens(tiny, prompt) for prompt in PROMPTS]
    longest = max(map(len, prompts))
    ids = torch.tensor([[256] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    with ax.steering(model, vector, layers=0, coefficient=6, at=at):
        new = model.generate(
            ids, attention_mask=mask, max_new_tokens=8, do_sample=False, use_cache=use_cache, pad_token_id=256
        )
    added = {"transformer.h.0": 6 * vector["blocks.0.hook_resid_post"]}
    expected = [plain_loop(tiny, prompt, added, at) for prompt in PROMPTS]
    assert [[token for token in row if token != 256] for row in new[:, longest:].tolist()] == expected


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("at", ["first", "last"])
def test_a_users_transformer_lens_model_is_steered(vector, tiny, at, use_cache):
    from transformer_lens.model_bridge import TransformerBridge

    bridge, ids = (
        TransformerBridge.boot_transformers(tiny, device="cpu"),
        torch.tensor([oracles.tokens(tiny, "an elf")]),
    )
    with ax.steering(bridge, vector, hooks="mlp_out", layers=0, coefficient=50, at=at):
        new = bridge.generate(ids, max_new_tokens=8, do_sample=False, use_past_kv_cache=use_cache, verbose=False)
    expected = plain_loop(tiny, "an elf", {"transformer.h.0.mlp": 50 * vector["blocks.0.hook_mlp_out"]}, at)
    assert new[0, ids.shape[1] :].tolist() == expected != plain_loop(tiny, "an elf", {})


def test_no_hook_is_left_after_an_error(vector, tiny):
    model, ids = oracles.load(tiny)[0], torch.tensor([[1, 2, 3]])
    before = model(ids).logits
    with pytest.raises(IndexError), ax.steering(model, vector, layers="0-1", coefficient=5):
        model(ids + 999)
    with (
        pytest.raises(ax.ActstoreError, match="bridge"),
        ax.steering(
            model,
            ax.Vector({"blocks.0.hook_resid_pre": np.ones(32), "blocks.0.attn.hook_v": np.ones(32)}, vector.model),
            hooks="*",
            layers=0,
        ),
    ):
        pass
    assert torch.equal(model(ids).logits, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 5}, "has no layer 5"),
        ({}, "Say where to add it with `layers`"),
        ({"layers": 0, "prompts": "x" * 70}, "has 71 tokens.* than the 64 that fit .* Shorten it."),
        ({"layers": 0, "prompts": "x" * 40}, "max_new_tokens=23"),
        ({"layers": 0, "prompts": "", "no_bos": True}, "empty prompt"),
        ({"layers": 0, "coefficient": [1, 2]}, "2 coefficients for 1"),
        ({"layers": 0, "mode": "ablate", "relative": True}, "Leave out `relative=True`"),
        ({"layers": 0, "coefficient": 1e300}, "smaller coefficient"),
    ],
)
def test_mistakes_are_explained(vector, options, message):
    with pytest.raises(ax.ActstoreError, match=message):
        ax.steer(vector, **{"prompts": "an elf", **options})


@pytest.mark.model
@pytest.mark.parametrize(("hook", "module"), [("resid_post", ""), ("mlp_out", ".mlp")])
def test_pythia_is_steered_too(tmp_path, stories, vector, hook, module):
    name = "EleutherAI/pythia-70m"
    theirs = vector_of(tmp_path, name, stories, hook)
    table = ax.steer(theirs, PROMPTS, hooks=hook, layers=2, coefficient=3, at="prompt", **GREEDY).table
    added = {f"gpt_neox.layers.2{module}": 3 * theirs[f"blocks.2.hook_{hook}"]}
    assert table["steered"].tolist() == [said(name, prompt, added, "prompt") for prompt in PROMPTS]
    assert (table["steered"] != table["plain"]).any()
    with pytest.raises(ax.ActstoreError, match="2 layers and width 32, and this model has 6 layers and width 512"):
        ax.steering(oracles.load(name)[0], vector, layers=0)
