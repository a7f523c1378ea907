"""examples/jobs/monitor.yaml and its findings' scripts on a tiny model, against NumPy and scikit-learn."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import actstore as ax
from tests.conftest import save_tiny_model

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


@pytest.fixture
def script(monkeypatch, capsys):
    def run(name, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / "findings" / name), run_name="__main__")
        return [line.split() for line in capsys.readouterr().out.splitlines()[1:]]

    return run


def test_a_vector_of_sampled_replies_monitors_turns(tmp_path, script):
    model = save_tiny_model(tmp_path / "model", n_positions=320)
    Path(model, "chat_template.jinja").write_text(TEMPLATE)
    folder = shutil.copytree(EXAMPLES / "jobs", tmp_path / "jobs", ignore=shutil.ignore_patterns("*acts", "results"))
    ax.run_job(folder / "monitor.yaml", set=[f"model={model}", "layer=1", "tokens=12", "coefficients=0,1"])
    store = ax.open_store(folder / "monitor-acts")

    def said(name):
        rows = store[name].rows
        is_said = (rows.role == "assistant").to_numpy()
        return rows[is_said], store[name].to_numpy("float64")[is_said]

    gloomy, cheerful = (values[rows.split == "train"].mean(0) for rows, values in map(said, ["gloomy", "cheerful"]))
    assert store.vectors["gloom"]["blocks.1.hook_resid_post"] == pytest.approx(gloomy - cheerful, abs=1e-6)
    rows, values = said("chats")
    rows = rows.assign(score=values @ (gloomy - cheerful), positive=rows.turn == rows.gloomy_turn)
    turns = rows.groupby(["split", "positive", "sequence"]).score.mean()
    passes = turns["test"] > np.sort(turns["calibrate"][False])[-4]  # 3 of the 32 negatives may pass
    result = pd.read_csv(folder / "results/monitor-turns.csv").iloc[0]
    assert result["auc"] == pytest.approx(roc_auc_score(turns["test"].index.get_level_values(0), turns["test"]))
    assert (result["recall"], result["fpr"]) == pytest.approx((passes[True].mean(), passes[False].mean()), abs=1 / 31)
    assert pd.read_csv(folder / "results/monitor-sweep.csv")["control"].sum() >= 3
    assert [line[0] for line in script("monitor.py", store.location)] == ["replies", "turns"]


def test_texts_of_two_alphabets_are_unlike_each_other(tmp_path, tiny, script):
    random = np.random.default_rng(0)
    for name, words in {"words": ["elf", "spell", "quest"], "numbers": ["10", "2047", "368"]}.items():
        texts = [" ".join(random.choice(words, 8)) for _ in range(60)]
        ax.extract_activations(tmp_path, texts, name=name, model=tiny, layers=1, keep="mean")
    lines = script("unlike.py", tmp_path, "words", "numbers")
    assert lines == [["words", "40", "1.0", "1.0"], ["numbers", "40", "1.0", "1.0"]]
