"""Every analysis of a union gives what it gives for one dataset of the same texts."""

import numpy as np
import pandas as pd
import pytest

import actstore as ax
from actstore import analyze

NUMBERING = ["dataset", "member", "other_dataset", "fit", "sequence", "document"]  # each dataset has its own
NAMING = ["vector", "chosen_on"]


@pytest.fixture(scope="module")
def acts(tmp_path_factory, tiny, stories):
    folder = tmp_path_factory.mktemp("acts")
    for name, texts in {"a": stories[:9], "b": stories[9:], "all": stories}.items():
        ax.extract_activations(folder, texts, name=name, model=tiny, layers=1, window=8, dtype="float32", shard_rows=64)
    return ax.open_store(folder)


def vector(rows, **options):
    return analyze.feature_vector(rows.select(where="genre = 'fantasy' AND split = 'test'"), baseline=rows, **options)


QUESTIONS = {
    "cosine": analyze.cosine,
    "spectrum": analyze.spectrum,
    "reconstruction": lambda rows: analyze.reconstruction(rows, fit=rows, k=2),
    "norms": analyze.norms,
    "pca": lambda rows: analyze.pca(rows, color="genre"),
    "pca of a sample of tokens": lambda rows: analyze.pca(rows, tokens=True, max_points=30),
    "similarity": analyze.similarity,
    "geometry": analyze.geometry,
    "residuals": lambda rows: analyze.decompose(rows)[rows.hooks[0]].residual("split = 'test'"),
    "contexts": lambda rows: analyze.contexts(rows, by="document"),
    "whitened": lambda rows: vector(rows, method="whitened")[rows.hooks[0]],
    "top rows": lambda rows: analyze.query(rows, along=vector(rows), top=5),
    "like a row": lambda rows: analyze.query(rows, like=len(rows) - 2, cosine=True, top=1),
    "scores": lambda rows: ax.classify(vector(rows), rows),
    "separation": lambda rows: ax.classify(vector(rows), rows, positive="genre = 'fantasy'"),
    "probe": lambda rows: ax.probe(rows, label="genre", group="document"),
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_union_answers_as_one_dataset_does(acts, question):
    def answer(name):
        result = QUESTIONS[question](acts[name])
        if isinstance(result, np.ndarray):
            return pd.DataFrame(result.reshape(len(result), -1))
        return result.table.drop(columns=NUMBERING + NAMING, errors="ignore")

    pd.testing.assert_frame_equal(answer("a+b"), answer("all"), atol=1e-3, check_categorical=False, check_dtype=False)
