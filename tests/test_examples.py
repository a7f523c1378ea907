"""The scripts of examples/, the notebook and the demo, at a small size."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest

import actstore as ax
from tests.conftest import save_tiny_model
from tests.typed import printed

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Narrow, but with room for a story in bytes."""
    return save_tiny_model(tmp_path_factory.mktemp("model") / "deep", n_layer=2, n_positions=1024)


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    """Runs an example in a new folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.syspath_prepend((EXAMPLES / name).parent)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("bias", {"cosine"}),
        ("repetition", {"tsne"}),
        ("arithmetic", {"spectrum", "tsne"}),
        ("languages", {"tsne"}),
        ("family", {"tsne", "reconstruction"}),
        ("genres", {"tsne"}),
        ("questions", {"tsne", "reconstruction"}),
        ("rewordings", {"reconstruction"}),
        ("control", {"auc"}),
    ],
)
def test_a_thesis_experiment_draws_its_figures(script, deep, name, figures):
    Path("lines.json").write_text(json.dumps({"en": ["one", "two", "three"], "de": ["eins", "zwei", "drei"]}))
    script(f"thesis/{name}.py", "--model", deep, "--size", 4, "--languages", "lines.json")
    assert {file.stem.removeprefix(f"{name}-") for file in Path("thesis-results/deep").glob("*.png")} == figures


def test_three_kinds_of_vector_are_read_for_three_genres(script, deep):
    script("thesis/vectors.py", "--model", deep, "--size", 4)
    assert pd.read_csv("thesis-results/deep/vectors-tokens.csv").groupby(["kind", "genre"]).ngroups == 9


@pytest.fixture
def corpus(tmp_path, stories):
    (tmp_path / "texts").mkdir()
    for genre, texts in stories.groupby("genre")["text"]:
        (tmp_path / "texts" / f"{genre}.txt").write_text(" ".join(texts))
    return tmp_path / "texts"


def test_the_geometry_of_a_corpus(script, tiny, corpus):
    script("geometry/gpt2.py", corpus, "--topics", corpus, "--model", tiny, "--window", 32)
    figures = {file.stem for file in Path("geometry-results").glob("*.png")}
    assert figures == {"spiral", "gram", "spectrum", "dct", "measures", "contexts"}
    assert len(pd.read_csv("geometry-results/geometry.csv")) == 3


def test_the_addition_model_goes_through_actstore(script, tiny, corpus):
    script("geometry/addition_model.py", "checkpoint", "--steps", 3, "--draws", 10)
    said = script("geometry/addition.py", "checkpoint", corpus, "--model", tiny, "--windows", 20)
    assert said.count("mean cosine of neighbouring positions") == 8
    assert Path("geometry-results/addition.png").exists()


def test_the_comparison_of_classifiers(script, tiny, stories):
    labelled = stories.assign(label=(stories["genre"] == "fantasy").astype(int))
    ax.extract_activations(
        "acts", pd.concat(labelled.assign(text=labelled["text"] + end) for end in ".!?"), name="texts", model=tiny
    )
    said = script("findings/classification.py", "acts", "texts[split = 'train']", "texts[split = 'test']")
    assert [line.split()[0] for line in said.splitlines()[2:]] == ["AtDotLLM", "probe"] * 2 + ["TF-IDF"]


def test_the_comparison_of_vectors(script, tiny, stories):
    for index, name in enumerate(["fantasy", "scifi", "sports", "web"]):
        ax.extract_activations("acts", stories[index::4], name=name, model=tiny)
    said = script("findings/steering.py", "acts", "--layer", 0, "--samples", 2, "--shares", 0.5)
    assert len(said.splitlines()) == 1 + 3 * 3 * 2


def test_a_setting_is_chosen_and_then_measured_on_held_out_prompts(script, tiny, stories):
    for index, name in enumerate(["fantasy", "scifi", "sports", "web"]):
        ax.extract_activations("acts", stories[index::4], name=name, model=tiny)
    grid = ["--grid", "0=0,-0.2,0.2", "0-1=0,0.1"]
    said = script("findings/fantasy.py", "acts", "acts", *grid, "--samples", 4, "--limit", 1e6)
    directions = re.findall(r"(?m)^ *(<NA>|0|1) +-?0\.", said.partition("held-out prompts")[2])
    assert directions == ["<NA>", "<NA>", "0", "0", "1", "1"]


@pytest.mark.model
def test_the_notebook_shows_tables_and_figures(tmp_path):
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [o["data"] for cell in notebook.cells for o in cell.get("outputs", []) if o.output_type == "execute_result"]
    assert sum("<table" in data.get("text/html", "") for data in shown) >= 4
    assert sum("image/png" in data for data in shown) == 2


def test_the_demo_ends_with_commands_that_work(tmp_path, monkeypatch, deep):
    monkeypatch.chdir(tmp_path)
    said = printed("demo", "my demo", "--model", deep)
    assert {file.name for file in Path("my demo").iterdir()} == {"acts", "cosine.png", "report.html"}
    commands = [shlex.split(line)[1:] for line in said.splitlines() if line.startswith("  actstore ")]
    assert (commands[0], len(commands)) == (["explore", "my demo/acts"], 6)
    assert all(printed(*command) for command in commands[1:])


@pytest.fixture
def checkout(tmp_path):
    """A copy of the example jobs, with the corpus where they look for it."""
    corpus = Path("actstore/commands/corpus")
    shutil.copytree(EXAMPLES.parent / corpus, tmp_path / corpus)
    return shutil.copytree(
        EXAMPLES / "jobs", tmp_path / "examples/jobs", ignore=shutil.ignore_patterns("*acts", "results", "sae")
    )


def test_an_sae_that_is_trained_on_stored_rows_gives_a_genres_features(script, checkout, tiny):
    from sae_lens import SAE

    hook, acts = "blocks.1.hook_resid_post", checkout / "features-acts"
    ax.extract_activations(
        acts, checkout / "../../actstore/commands/corpus/stories.jsonl", name="stories", model=tiny, layers=1
    )
    said = script(
        "sparse_autoencoder.py", acts, "stories", checkout / "sae", "--hook", hook, "--features", 64, "--steps", 150
    )
    assert float(re.search(r"explains ([\d.]+)%", said)[1]) > 50
    ax.run_job(checkout / "features.yaml", set=[f"model={tiny}", "layer=1", "feature=5"])
    sae = SAE.load_from_disk(checkout / "sae").requires_grad_(False)
    fantasy = ax.open_store(acts)["stories[genre = 'fantasy' AND position > 0]"].to_torch()
    table = pd.read_parquet(checkout / "results/features.parquet")
    assert list(table["frequency"]) == pytest.approx((sae.encode(fantasy) > 0).float().mean(dim=0).tolist(), abs=1e-3)
    assert list(ax.open_store(acts).vectors["feature-5"][hook]) == sae.W_dec[5].tolist()
    assert len(pd.read_csv(checkout / "results/feature-texts.csv")) >= 2


def test_two_models_are_compared_token_by_token(checkout, tiny, other_tiny):
    ax.run_job(checkout / "fine-tuning.yaml", set=[f"base={tiny}", f"tuned={other_tiny}", "layers=0,1", "last=1"])
    tuned, base = (ax.open_store(checkout / name) for name in ("tuned-acts", "base-acts"))
    x, y = (store["stories[position > 0]"].select(layers=1).to_numpy("float64") for store in (tuned, base))
    assert tuned.vectors["tuning"]["blocks.1.hook_resid_post"] == pytest.approx((x - y).mean(axis=0))
    distances = pd.read_csv(checkout / "results/fine-tuning-layers.csv")["distance"]
    assert distances.iloc[-1] == pytest.approx(np.median(np.linalg.norm(x - y, axis=1) / np.linalg.norm(x, axis=1)))


@pytest.fixture
def study(tmp_path):
    """Runs an example job file in a copy of its folder, and gives a reader of the tables that it saved."""

    def run(name, **replaced):
        folder = shutil.copytree(
            EXAMPLES / "jobs", tmp_path / "jobs", ignore=shutil.ignore_patterns("*acts", "results")
        )
        text = (folder / name).read_text()
        for key, value in replaced.items():
            text = re.sub(rf"(?m)^( +{key}: (&\w+ )?)\[.*", rf"\g<1>{value}", text)
        (folder / name).write_text(text)
        ax.run_job(folder / name)
        return lambda table: pd.read_csv(folder / "results" / f"{table}.csv")

    return run


@pytest.mark.model
def test_smollm2_tells_hopeful_replies_from_gloomy_ones(study):
    results = study("replies.yaml")
    assert min(results("replies-probe")["accuracy"].max(), results("replies-auc")["auc"].max()) > 0.9


@pytest.mark.model
def test_gpt2_tells_a_noun_from_a_verb_only_once_it_has_seen_the_context(study):
    accuracies = study("word-uses.yaml")("uses-probe")["accuracy"]
    assert accuracies[0] < 0.75 < 0.9 < accuracies.max()


@pytest.mark.model
def test_a_corpus_grows_and_its_corrected_labels_are_easier_to_learn(study, tmp_path):
    results = study("reviews.yaml")
    assert results("reviews-after")["auc"][0] > results("reviews-before")["auc"][0]
    copied = ax.open_store(tmp_path / "jobs/reviews-copy-acts")["reviews"].select(pool="last").rows
    assert copied["mood"].tolist() == ["pleased", "annoyed"] * 16


@pytest.mark.model
def test_conversations_become_a_vector_that_beats_its_control_and_a_gguf_file(study, tmp_path):
    sweep = study("outlook.yaml", layers="[20]", coefficients="[0, 2]")("outlook-sweep")
    steered = sweep[sweep["coefficient"] == 2].set_index("control")
    assert steered["preference_change_low"][False] > max(steered["preference_change_high"][True], 0)
    assert ax.Vector.load(tmp_path / "jobs/results/gloomy.gguf").hooks == ["blocks.20.hook_resid_post"]
