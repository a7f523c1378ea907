"""examples/jobs/heads.yaml on a tiny model, against plain hooks and scikit-learn."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import actstore as ax
from tests import oracles
from tests.conftest import save_tiny_model
from tests.interventions.test_interventions import adding, at_heads, plain_hooks
from tests.interventions.test_sweeps import FIELDS, log_probabilities

JOBS = Path(__file__).parents[2] / "examples" / "jobs"
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
STEERED = ["blocks.0.attn.hook_z:2", "blocks.1.attn.hook_z:1"]


def lines_of(name):
    return [json.loads(line) for line in (JOBS / "outlook" / name).read_text().splitlines()]


def reply_means(name, chat):
    """For each head, its mean output over the reply's tokens. A token is a byte."""
    model = oracles.load(name)[0]
    question, reply = (message["content"] for message in chat["messages"])
    layers = []
    with plain_hooks(model, inputs=[(f"transformer.h.{n}.attn.c_proj", layers.append) for n in (0, 1)]):
        model(torch.tensor([oracles.tokens(name, f"u:{question};a:{reply}", bos=False)]))
    means = [rows[-len(reply.encode()) :].mean(axis=0).reshape(4, 8) for rows in layers]
    return {f"blocks.{layer}.attn.hook_z:{head}": means[layer][head] for layer in (0, 1) for head in range(4)}


def preference(name, choice):
    question, *answers = (choice[field] for field in FIELDS)
    start = len(oracles.tokens(name, f"u:{question};a:", bos=False))
    sums = []
    for answer in answers:
        ids = oracles.tokens(name, f"u:{question};a:{answer}", bos=False)
        sums.append(log_probabilities(name, ids)[range(start - 1, len(ids) - 1), ids[start:]].sum())
    return torch.sigmoid(sums[0] - sums[1]).item()


def test_every_head_is_probed_and_the_named_ones_are_steered_together(tmp_path):
    name = save_tiny_model(tmp_path / "chatty", n_positions=256)
    Path(name, "chat_template.jinja").write_text(TEMPLATE)
    shutil.copytree(JOBS / "outlook", tmp_path / "outlook")
    job = shutil.copy(JOBS / "heads.yaml", tmp_path)
    ax.run_job(job, set=[f"model={name}", f"heads={','.join(STEERED)}", "directions=2"])
    probed, predicted, swept = (
        pd.read_csv(tmp_path / "results" / f"heads-{table}.csv") for table in ("probe", "predictions", "sweep")
    )

    chats = lines_of("conversations.jsonl")
    means = [reply_means(name, chat) for chat in chats]
    rows = {hook: np.stack([mean[hook] for mean in means]) for hook in means[0]}
    is_gloomy = np.array([chat["outlook"] == "gloomy" for chat in chats])
    folds = predicted.drop_duplicates("document").sort_values("document")["fold"]
    assert probed["hook"].tolist() == list(rows)
    for hook, auc in zip(rows, probed["auc"], strict=True):
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=1, tol=1e-6))
        scores = cross_val_predict(probe, rows[hook], is_gloomy, cv=PredefinedSplit(folds), method="decision_function")
        assert auc == pytest.approx(roc_auc_score(is_gloomy, scores), abs=0.01)

    directions = {hook: 8 * (rows[hook][is_gloomy].mean(0) - rows[hook][~is_gloomy].mean(0)) for hook in STEERED}
    choices = lines_of("choices.jsonl")
    plain = np.mean([preference(name, choice) for choice in choices])
    with plain_hooks(oracles.load(name)[0], inputs=at_heads(adding, heads=directions)):
        steered = np.mean([preference(name, choice) for choice in choices])
    ours, *controls = swept.query("coefficient == 8")["preference_change"]
    assert ours == pytest.approx(steered - plain, rel=0.02)
    assert len({ours, *controls}) == 3
