"""A user's program, written against actstore 1.0.0. Never change it: every later release must give its answers.

Run it in a folder that holds `tiny-gpt2`, `stories.csv` and the store `acts`. It writes `answers.json` there.
"""

import contextlib
import io
import json
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import actstore as ax
from actstore import analyze

HOOK = "blocks.1.hook_resid_post"
FANTASY = "\"stories[genre = 'fantasy']\""
JOB = """
store: acts
steps:
  - extract: {inputs: [stories.csv], name: lasts, keep: last, layers: 1}
  - analyze cosine: {datasets: [lasts], output: lasts.json}
"""
COMMANDS = [
    "info acts",
    "info acts stories",
    "extract acts stories.csv --name windows --window 8 --no-bos --dtype float32",
    "extract acts stories.csv --name cut --max-tokens 6 --template 'Q: {text}' --dry-run",
    "query acts stories --sample 6 --seed 3",
    "query acts stories --layers 1 --along fantasy --top 3",
    f"analyze cosine acts {FANTASY} stories --keep-first --center-rows",
    "analyze spectrum acts stories --layers 1 --sample 4 --subtract-mean",
    f"analyze reconstruction acts stories --fit {FANTASY} -k 1,3 --layers 1",
    "analyze geometry acts windows --layers 1",
    "analyze contexts acts windows --by genre --layers 1",
    "analyze attention elf --heads 1.2 --model tiny-gpt2",
    f"vector make acts isolated --dataset {FANTASY} --baseline stories --pool mean",
    "vector tokens acts fantasy --layers 1 --top 3",
    "vector export acts fantasy -o fantasy.parquet",
    "vector import acts copy fantasy.parquet",
    "vector list acts",
    "steer acts fantasy elf --layers 0 --coefficient 4 --max-new-tokens 5 --seed 1",
    "sweep acts fantasy --layers 0 --coefficients 0,3 --samples 4 --max-new-tokens 4",
    "classify acts fantasy stories --layers 1 --positive \"genre = 'fantasy'\" -o cut.json",
    "classify acts fantasy --text 'a dragon' --threshold cut.json",
    "probe acts stories --label genre --layers 1 --folds 3",
    "job run job.yaml",
    "remove acts windows",
    "verify acts",
]


def command(line):
    """The records that `actstore LINE --json` prints."""
    printed = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["actstore", *shlex.split(line), "--json"]),
        contextlib.redirect_stdout(printed),
    ):
        try:
            runpy.run_module("actstore", run_name="__main__")
        except SystemExit as ended:
            if ended.code:
                raise
    return json.loads(printed.getvalue())


def from_python():
    store = ax.open_store("acts")
    stories = store["stories"].select(hooks=HOOK)
    fantasy = stories.select(where="genre = 'fantasy' AND position < 4")
    yield "rows", fantasy.rows.astype(object).to_dict("records")
    yield "values", fantasy.to_numpy()[:, :2].tolist()
    yield "means", stories.select(pool="mean").to_torch()[:, 0].tolist()
    yield "dask", stories.to_dask("float64").mean(axis=0).compute().tolist()
    yield "xarray", stories.select(pool="last").to_xarray().groupby("genre").mean().to_numpy()[:, 0].tolist()
    for options in ({}, {"where": "genre = 'sports'"}, {"pool": "last"}):
        sample = stories.select(sample=5, seed=7, **options)
        yield f"sample {options}", sample.rows[["sequence", "position"]].to_numpy().tolist()
    for options in ({}, {"rank": 1, "world_size": 2, "buffer_rows": 48}, {"start": 2, "epoch": 1, "drop_last": True}):
        batches = stories.batches(32, shuffle=True, seed=5, columns=["sequence", "position"], **options)
        yield f"batches {options}", [[rows.to_numpy().tolist(), values[:, 0].tolist()] for values, rows in batches]
    vector = analyze.feature_vector(fantasy, baseline=store["stories"]) - 0.5 * store.vectors["fantasy"]
    yield "vector", [vector.origin, vector[HOOK].tolist(), json.loads(json.dumps(vector.terms))]
    yield "cosine", analyze.cosine([fantasy, stories]).records()
    array = np.arange(24, dtype="float32").reshape(6, 4)
    ax.import_activations("own", array, name="a", hook=HOOK, model="mine", lengths=[2, 4], metadata={"n": [1, 2]})
    yield "imported", ax.open_store("own")["a[n = 2]"].select(pool="mean").to_numpy().tolist()
    try:
        store["storeis"]
    except ax.ActstoreError as error:
        yield "missing", isinstance(error, KeyError)


Path("job.yaml").write_text(JOB)
answers = {**dict(from_python()), **{line: command(line) for line in COMMANDS}}
Path("answers.json").write_text(json.dumps(answers))
