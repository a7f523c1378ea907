"""One of each kind of analysis, to compare schedulers by."""

import shutil
from pathlib import Path

import numpy as np

from actstore import analyze
from actstore.runtime.bars import listener


def answers(store, **where):
    """Their values, computed afresh. Each must have a progress bar that moves in steps from zero to its end."""
    stories, fantasy = store["stories"], store["stories[genre = 'fantasy']"]
    analyses = {
        "vector": lambda: analyze.feature_vector(fantasy, baseline=stories, **where)["blocks.1.hook_resid_post"],
        "cosine": lambda: analyze.cosine(stories.select(pool="mean"), **where).table["cosine"],
        "spectrum": lambda: analyze.spectrum(stories, **where).table["singular_value"],
        "reconstruction": lambda: analyze.reconstruction(stories, fit=fantasy, k=[1, 3], **where).table["accuracy"],
        "tsne": lambda: analyze.tsne(stories.select(layers=[1]), **where).table[["x", "y"]],
    }
    values, bars = {}, []
    listening = listener.set(lambda _, bar: bars.append((bar["n"], bar["total"])))
    try:
        for name, analysis in analyses.items():
            shutil.rmtree(Path(store.location, "cache"), ignore_errors=True)
            bars.clear()
            values[name], total = np.asarray(analysis()), bars[0][1]
            assert total > 1
            assert bars[: total + 1] == [(done, total) for done in range(total + 1)]
    finally:
        listener.reset(listening)
    return values


def assert_same_answers(found, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-12, atol=1e-12, err_msg=name)
