"""What a vector takes over from its datasets, and what its files give away."""

import resource
import signal
from pathlib import Path

import numpy as np
import pytest

import actstore as ax
from actstore import analyze
from actstore.models import find_model
from actstore.records import ModelRecord
from tests import oracles
from tests.conftest import save_tiny_model
from tests.interventions.test_steering import plain_loop
from tests.models import checkpoints
from tests.typed import printed, run

HOOK = "blocks.1.hook_resid_post"
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
GREEDY = {"layers": 1, "temperature": 0, "max_new_tokens": 8}


@pytest.fixture(scope="module")
def acts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origins")
    model = save_tiny_model(folder / "private-folder" / "chatty", n_layer=3)
    Path(model, "chat_template.jinja").write_text(TEMPLATE)
    ways = {"glad": {"system": "BE GLAD"}, "sad": {"system": "BE SAD"}, "bare": {"no_bos": True}, "plain": {}}
    table = {"text": ["an elf", "a goal", "rain", "the sea"], "client": ["ACME", "ACME", "other", "other"]}
    for name, how in ways.items():
        ax.extract_activations(folder / "acts", table, name=name, model=model, hooks="resid_post", **how)
    return ax.open_store(folder / "acts")


def made(acts, dataset, baseline=None):
    return analyze.feature_vector(acts[dataset], baseline=baseline and acts[baseline])


@pytest.mark.parametrize(
    ("dataset", "baseline", "options", "seen"),
    [
        ("glad", "sad", {}, "u:Hi;a:"),
        ("glad[client = 'ACME']", "glad", {}, "s:BE GLAD;u:Hi;a:"),
        ("glad[client = 'ACME']", "glad", {"system": ""}, "u:Hi;a:"),
        ("glad", "plain", {}, "<|endoftext|>Hi"),
        ("bare", "plain", {}, "<|endoftext|>Hi"),
        ("bare+plain", "glad", {}, "<|endoftext|>Hi"),
        ("glad+sad", None, {"system": "Be"}, "s:Be;u:Hi;a:"),
    ],
)
def test_a_prompt_gets_only_what_both_sides_share(acts, dataset, baseline, options, seen):
    vector = made(acts, dataset, baseline)
    expected = oracles.load(acts.model.name)[1].decode(plain_loop(acts.model.name, seen, {}, bos=False))
    assert ax.steer(vector, "Hi", **GREEDY, **options).table["plain"][0] == expected
    swept = ax.sweep(acts, vector, **GREEDY, **options, coefficients=0, prompts="Hi", samples=1, judge=lambda _: [0])
    assert swept.details["texts"]["text"][0] == expected


@pytest.mark.parametrize(("union", "option"), [("glad+sad", "system"), ("plain+bare", "no_bos")])
def test_a_union_that_was_prepared_in_two_ways_prepares_no_new_text(acts, union, option):
    vector = made(acts, union)
    for call in (lambda: ax.steer(vector, "Hi", **GREEDY), lambda: ax.classify(vector, text="Hi")):
        with pytest.raises(ax.ActstoreError, match=f"extracted with different `{option}`"):
            call()


@pytest.mark.parametrize("suffix", ["parquet", "safetensors", "gguf"])
def test_a_file_holds_no_prompt_filter_or_path_and_still_steers(acts, tmp_path, suffix):
    acts.vectors["secret"] = vector = made(acts, "glad[client = 'ACME']", "glad")
    file = tmp_path / f"v.{suffix}"
    run(f"vector export {acts.location} secret --layers 1 -o {file}")
    content = file.read_bytes()
    assert acts.model.weights.encode() in content
    assert [word for word in (b"GLAD", b"glad", b"ACME", b"client", b"private-folder") if word in content] == []

    run(f"vector import {acts.location} back {file} --overwrite")
    options = {**GREEDY, "relative": True}
    assert (
        ax.steer(acts.vectors["back"], "Hi", **options).records()
        == ax.steer(vector, "Hi", **options, system="").records()
    )
    with pytest.raises(ax.ActstoreError, match="Name the model's folder"):
        ax.steer(ax.Vector.load(file), "Hi")


def test_a_probes_thresholds_do_not_travel_without_their_token_filter(acts, tmp_path):
    for where, travels in (("", True), ("token = 'ACME'", False)):
        decision = {"thresholds": {HOOK: 1.0}, "positive": "yes", "view": {"pool": "mean", "where": where}}
        ax.Vector({HOOK: np.ones(32)}, acts.model, (), "probe", decision).save(tmp_path / "v.safetensors")
        assert (ax.Vector.load(tmp_path / "v.safetensors").decision is not None) == travels


def test_a_vector_of_a_readout_travels_but_does_not_steer(acts, tmp_path):
    vector = analyze.feature_vector(acts["glad"].select(layers=1, through=lambda rows: rows.flip(1)))
    vector.save(tmp_path / "v.parquet")
    loaded = ax.Vector.load(tmp_path / "v.parquet", model=acts.model)
    for call in (lambda: ax.steer(loaded, "Hi"), lambda: loaded.save(tmp_path / "v.gguf")):
        with pytest.raises(ax.ActstoreError, match="not a direction of the model's own activations"):
            call()


def test_a_control_vector_needs_its_layers_named_and_a_decoder(acts, tmp_path, capsys):
    acts.vectors["all"] = vector = made(acts, "glad", "sad")
    file = tmp_path / "v.gguf"
    printed(f"vector export {acts.location} all --hooks resid_post -o {file}", status=1)
    assert "would add them all at once. Say where to add it with --layers" in capsys.readouterr().err
    with pytest.raises(ax.ActstoreError, match="all at once"):
        vector.save(file)
    encoder = ModelRecord(**find_model(checkpoints.save(tmp_path / "bert", "bert")).identity)
    with pytest.raises(ax.ActstoreError, match="is an encoder"):
        ax.Vector({HOOK: np.ones(32)}, encoder).save(file)
    assert not file.exists()
    (2 * vector.select(layers="1-2")).save(file)
    assert len(ax.Vector.load(file)) == 2


@pytest.mark.parametrize("suffix", ["parquet", "safetensors", "gguf", "npy"])
def test_a_write_that_is_cut_short_leaves_the_old_file(acts, tmp_path, suffix):
    vector = made(acts, "glad", "sad").select(layers="1-2")
    file = tmp_path / f"v.{suffix}"
    vector.save(file)
    old = file.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so a write past the limit fails, as on a full disk
    for room in (0, 60, len(old) - 140, len(old) - 10):
        with pytest.raises(ax.ActstoreError, match="Cannot write"):  # noqa: PT012
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            try:
                (2 * vector).save(file)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]
