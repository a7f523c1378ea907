"""Datasets of made-up rows."""

import numpy as np
import pandas as pd

import actstore as ax

HOOK = "blocks.1.hook_resid_post"


def labelled(folder, name, rows, **columns):
    metadata = pd.DataFrame(columns)
    ax.import_activations(folder, np.float32(rows), name=name, hook=HOOK, model="made-up", metadata=metadata)
    return ax.open_store(folder)[name]


def planted(folder, name, count=120, width=8, shift=1.0, seed=0, **columns):
    """Noise, in which the first coordinate is raised where `label` is 1. Returns the rows too."""
    labels = np.arange(count) % 2
    rows = np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)
    rows[:, 0] += shift * labels
    return labelled(folder, name, rows, label=labels, **columns), rows, labels


def along_the_first(selection, width=8):
    return ax.Vector({HOOK: np.eye(width)[0]}, selection.model)
