"""`extract --steer`, against plain hooks on the Hugging Face model."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

import actstore as ax
from actstore import analyze
from actstore.commands.table import COMMANDS
from actstore.errors import DamagedError, NotFoundError, StorageError, UsageError
from actstore.models.model import find_model
from actstore.records import ModelRecord
from tests import oracles
from tests.extract.test_resuming import failing_from, writes_of
from tests.models.checkpoints import save, sequences_of
from tests.oracles import row_error
from tests.pretend_gpu import pretend_gpu

SEQUENCES = sequences_of(40, 30, 1, 9, 9)
EDITED, LATER = "blocks.0.hook_resid_post", "blocks.1.hook_resid_post"
DIRECTION = np.random.default_rng(0).normal(size=32)
EXACT = {"no_bos": True, "dtype": "float32", "precision": "exact"}


def changed(rows, mode, direction, coefficient, level=0.0):
    if mode == "add":
        return rows + coefficient * direction
    unit = direction / np.linalg.norm(direction)
    return np.vstack([rows[:1], rows[1:] - coefficient * np.outer(rows[1:] @ unit - level, unit)])


def hooked_run(model, sequences, edited, change, read, at_input=False):
    """Return a module's outputs and the losses, while another's output or input is changed."""
    rows, losses = [], []

    def edit(values):
        values = values[0] if isinstance(values, tuple) else values
        values[0] = torch.tensor(change(values[0].numpy()))

    def keep(module, inputs, output):
        rows.append((output[0] if isinstance(output, tuple) else output)[0].numpy().copy())

    module = model.get_submodule(edited)
    if at_input:
        handle = module.register_forward_pre_hook(lambda _, inputs: edit(inputs))
    else:
        handle = module.register_forward_hook(lambda _, inputs, output: edit(output))
    with torch.no_grad(), handle, model.get_submodule(read).register_forward_hook(keep):
        for ids in sequences:
            output = model(input_ids=torch.tensor([ids]))
            if "logits" in output:
                losses += [0, *-output.logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()]
    return np.vstack(rows), losses


def vector_for(folder, directions):
    return ax.Vector(directions, ModelRecord(**find_model(folder).identity))


@pytest.mark.parametrize("mode", ["add", "ablate"])
@pytest.mark.parametrize(
    ("kind", "blocks", "more_hooks"),
    [
        ("tiny", "transformer.h", []),
        ("llama", "model.layers", []),
        ("llama", "model.layers", ["attn.v"]),
        ("mamba", "backbone.layers", []),
        ("bert", "encoder.layer", []),
    ],
)
def test_every_engine_gives_the_rows_of_a_plain_hook(tmp_path, tiny, kind, blocks, more_hooks, mode):
    folder = tiny if kind == "tiny" else save(tmp_path / "model", kind)
    model = (AutoModel if kind == "bert" else AutoModelForCausalLM).from_pretrained(folder).eval()
    how = {"steer": vector_for(folder, {EDITED: DIRECTION}), "mode": mode, "coefficient": 0.7, "loss": kind != "bert"}
    hooks = ["resid_post", *more_hooks]
    ax.extract_activations(tmp_path / "a", SEQUENCES, name="a", model=folder, hooks=hooks, shard_rows=32, **how | EXACT)
    ours = ax.open_store(tmp_path / "a")["a"]
    for layer, hook in enumerate([EDITED, LATER]):
        theirs, losses = hooked_run(
            model, SEQUENCES, f"{blocks}.0", lambda rows: changed(rows, mode, DIRECTION, 0.7), f"{blocks}.{layer}"
        )
        assert row_error(ours.select(hooks=hook).to_numpy(), theirs) < 1e-4
    if losses:
        np.testing.assert_allclose(ours.rows["loss"].fillna(0), losses, atol=2e-4)


@pytest.mark.parametrize(
    ("hook", "module", "direction"),
    [
        ("blocks.0.attn.hook_z:1", "self_attn.o_proj", np.pad(DIRECTION[:16], (16, 32))),
        ("blocks.0.mlp.hook_post", "mlp.down_proj", np.resize(DIRECTION, 48)),
    ],
)
def test_a_site_inside_a_block_is_steered_on_a_gpu_too(tmp_path, hook, module, direction):
    folder = save(tmp_path / "model", "llama", num_hidden_layers=3)
    vector = vector_for(folder, {hook: direction[direction != 0]})
    with pretend_gpu():
        ax.extract_activations(tmp_path / "a", SEQUENCES, name="a", model=folder, layers=1, steer=vector, **EXACT)
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    theirs, _ = hooked_run(model, SEQUENCES, f"model.layers.0.{module}", direction.__radd__, "model.layers.1", True)
    assert row_error(ax.open_store(tmp_path / "a")["a"].to_numpy(), theirs) < 1e-4


@pytest.fixture
def erase(store, stories):
    """Runs the command that levels the vector `genre` at block 0."""
    fantasy, sports = (store[f"stories[genre = '{genre}']"] for genre in ("fantasy", "sports"))
    store.vectors["genre"] = analyze.feature_vector(fantasy, baseline=sports)

    def run(inputs=stories, **options):
        how = {"name": "erased", "steer": "genre", "steer_layers": 0, "mode": "level", "dtype": "float32"}
        return ax.extract_activations(store.location, inputs, shard_rows=256, **how | options)

    return run


def test_levelling_leaves_every_row_the_mean_component(store, erase, tiny, stories):
    direction = store.vectors["genre"][EDITED]
    erase()
    plain = np.vstack([rows[1:] for rows in oracles.rows(tiny, stories["text"], EDITED)])
    level = plain.mean(axis=0) @ direction / np.linalg.norm(direction)
    sequences = [oracles.tokens(tiny, text) for text in stories["text"]]
    theirs, _ = hooked_run(
        oracles.load(tiny)[0],
        sequences,
        "transformer.h.0",
        lambda rows: changed(rows, "level", direction, 1, level),
        "transformer.h.1",
    )
    assert row_error(store["erased"].select(hooks=LATER).to_numpy(), theirs) < 1e-4
    assert [line["intervention"] for line in store.info().records()] == ["level 1 × genre at resid_post 0", None]
    assert "level 1 × genre at resid_post 0" in store.info("erased").notes[0]


@pytest.mark.parametrize("way", ["without inputs", "the same command", "repair", "a copy"])
def test_it_goes_on_under_the_intervention_after_the_vector_is_gone(store, erase, tmp_path, way):
    writes = writes_of(lambda: erase(name="whole"))
    expected = store["whole"].select(hooks=LATER).to_numpy()
    with pytest.raises(StorageError), failing_from(len(writes) - 4):
        erase(hooks="resid")
    del store.vectors["genre"]
    if way == "a copy":
        ax.copy(store["whole"], tmp_path / "other", name="erased", layers=0)
        store = ax.open_store(tmp_path / "other")
        ax.extract_activations(store.location, name="erased", layers=1)
    elif way == "repair":
        assert not ax.verify(store.location, repair=True).failed
    elif way == "the same command":
        with pytest.raises(NotFoundError):
            erase(coefficient=2)
        erase()
    else:
        ax.extract_activations(store.location, name="erased")
    assert row_error(ax.open_store(store.location)["erased"].select(hooks=LATER).to_numpy(), expected) < 1e-5


def test_a_dataset_keeps_to_its_intervention(store, erase, stories, tmp_path):
    erase()
    for inputs in (stories, None):
        with pytest.raises(UsageError, match=r"`steer` was 'level 1 × genre .* is now 'level 2 × genre"):
            erase(inputs, coefficient=2)
        with pytest.raises(UsageError, match="`steer` was not given"):
            erase(inputs, name="stories")
    with pytest.raises(UsageError, match=r"`steer` was 'level .* is now not given"):
        erase(steer=None, steer_layers=None, mode=None)
    with pytest.raises(UsageError, match=r"different settings \(steer\)"):
        ax.copy(store["stories+erased"], tmp_path / "other")
    store.vectors.save("genre", analyze.feature_vector(store["stories[sequence < 3]"]), overwrite=True)
    with pytest.raises(UsageError, match="the vector of `steer` has other values now"):
        erase()


def test_the_record_cannot_be_read_without_its_intervention(store, erase, tmp_path):
    erase()
    file = tmp_path / "acts/catalog/erased/dataset.json"
    written = json.loads(file.read_text())
    assert written["precision"] not in ("exact", "fast", "imported")  # all that 1.x accepts
    written["intervention"]["actions"][0]["coefficient"] = 3
    file.write_text(json.dumps(written))
    with pytest.raises(DamagedError, match="intervention does not match its digest"):
        ax.open_store(store.location)["erased"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steer": None}, "`steer_layers` says how to apply a vector"),
        ({"steer": "gnere"}, "has no vector 'gnere'"),
        ({"steer_layers": 7}, "has no layer 7"),
        ({"steer_layers": None, "mode": "add"}, "Say where to add it with `steer_layers`"),
        ({"steer_layers": 1, "layers": 0}, "acts at resid_post 1, after all that would be stored"),
        ({"coefficient": [1, 2]}, "2 coefficients for 1 vectors"),
    ],
)
def test_a_mistake_is_refused_before_any_write(erase, options, words):
    def refused():
        with pytest.raises(UsageError, match=words):
            erase(**options)

    assert writes_of(refused) == []


def test_a_vector_of_another_model_is_refused(erase, other_tiny):
    with pytest.raises(UsageError, match="its weights differ"):
        erase(steer=vector_for(other_tiny, {EDITED: DIRECTION}), mode="add")


def test_the_command_takes_several_vectors_by_name(store, erase, stories, tmp_path):
    store.vectors["other"] = ax.Vector({EDITED: DIRECTION}, store.model)
    stories.to_csv(tmp_path / "stories.csv")
    given = {"store": store.location, "inputs": tmp_path / "stories.csv", "name": "both", "dtype": "float32"}
    COMMANDS["extract"].run({**given, "steer": "genre,other", "steer_layers": "0", "coefficient": "2,-1"})
    plain, both = (store[name].select(hooks=EDITED).to_numpy() for name in ("stories", "both"))
    assert row_error(both, plain + 2 * store.vectors["genre"][EDITED] - DIRECTION) < 1e-4
