"""Pictures of position and context."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm

from actstore.analyze import LOW_FREQUENCIES, Decomposition, frequencies, unit_rows
from actstore.plots import curves
from actstore.plots.colorings import COLORS
from actstore.plots.style import Figure, label_axes, legend, ordered_color, panels, short, text
from actstore.stats import Floats

_CLOUD_ROWS, _MOST_VECTORS, _SINGULAR_VALUES = 1500, 512, 60
_MEASURES = {
    "rank": "Rank",
    "stable_rank": "Stable rank",
    "relative_norm": "Relative norm",
    "low_frequency": "Share of low frequencies",
    "incoherence": "Mean |cos(position, context)|",
}

Parts = Mapping[str, Decomposition]


def measures(table: pd.DataFrame) -> Figure:
    return curves.measures(table, _MEASURES)[0]


def spiral(parts: Parts) -> Figure:
    figure, axes = panels(len(parts), (2.4, 2.3), 5)
    for one, (hook, part) in zip(axes, parts.items(), strict=True):
        plane = np.linalg.svd(part.position, full_matrices=False)[2][:2]
        plane *= np.where(part.position[len(part.position) // 8] @ plane.T > 0, 1, -1)[:, None]  # alike in each panel
        cloud = part._sample_without_position(_CLOUD_ROWS) @ plane.T
        behind = one.scatter(cloud[:, 0], cloud[:, 1], 2, color="0.72", lw=0, rasterized=True)
        path = part.position @ plane.T
        dots = one.scatter(path[:, 0], path[:, 1], 6, part.positions, lw=0, rasterized=True)
        shown = np.vstack([np.quantile(cloud, [0.005, 0.995], axis=0), path])
        low, high = shown.min(axis=0), shown.max(axis=0)
        (x0, y0), (x1, y1) = (low + high) / 2 + 0.55 * (high - low).max() * np.array([[-1], [1]])
        one.set(title=short(hook), xlim=(x0, x1), ylim=(y0, y1), aspect="equal")
    label_axes(figure, axes, "First component of the position vectors", "Second component")
    figure.colorbar(dots, ax=axes, label="Position", shrink=0.8 if len(axes) < 6 else 0.5)
    figure.legend([behind], ["rows minus mean and position"], loc="outside upper right", markerscale=4)
    return figure


def _evenly(count: int) -> Any:
    return np.linspace(0, count - 1, min(count, _MOST_VECTORS)).round().astype(int)


def _cosines(vectors: Mapping[str, Floats], ticks: Mapping[float, str], edges: list[int]) -> Figure:
    figure, axes = panels(len(vectors), (2.5, 2.4), 5, sharex=True, sharey=True)
    for one, (hook, rows) in zip(axes, vectors.items(), strict=True):
        units = unit_rows(rows).astype(np.float32)
        image = one.imshow(units @ units.T, cmap="RdBu_r", vmin=-1, vmax=1)
        for edge in edges:
            one.axhline(edge - 0.5, color="black", lw=0.5)
            one.axvline(edge - 0.5, color="black", lw=0.5)
        upright = sum(map(len, ticks.values())) > 30
        one.set_title(short(hook))
        one.set_xticks(list(ticks), list(ticks.values()), rotation=90 * upright)
        one.set_yticks(list(ticks), list(ticks.values()), rotation=90 * (not upright), va="center")
        one.tick_params(length=0)
    figure.colorbar(image, ax=axes, label="Cosine", shrink=0.8 if len(axes) < 6 else 0.5)
    return figure


def gram(parts: Parts) -> Figure:
    first = next(iter(parts.values()))
    positions, contexts = _evenly(len(first.position)), _evenly(len(first.context))
    vectors = {hook: np.vstack([part.position[positions], part.context[contexts]]) for hook, part in parts.items()}
    ticks = {(len(positions) - 1) / 2: "position", len(positions) + (len(contexts) - 1) / 2: "context"}
    return _cosines(vectors, ticks, [len(positions)])


def spectrum(parts: Parts) -> Figure:
    figure, (axes,) = panels(1)
    lines = []
    for index, part in enumerate(parts.values()):
        values = np.linalg.svd(part.position, compute_uv=False)[:-1][:_SINGULAR_VALUES]  # centring took one away
        lines += axes.plot(np.arange(len(values)) + 1, values, color=ordered_color(index, len(parts)))
    axes.set(xlabel="Rank, from the largest", ylabel="Singular value of the position vectors", yscale="log")
    legend(figure, lines, list(map(short, parts)), "Hook")
    return figure


def dct(parts: Parts) -> Figure:
    figure, axes = panels(len(parts), (2.2, 2.1), 5, sharex=True, sharey=True)
    for one, (hook, part) in zip(axes, parts.items(), strict=True):
        energy = np.square(frequencies(part.position))
        corner = energy[: 2 * LOW_FREQUENCIES, : 2 * LOW_FREQUENCIES] / energy.sum()
        image = one.imshow(corner.clip(1e-6), norm=LogNorm(1e-6, 1))
        one.set_title(short(hook))
        one.locator_params(integer=True, nbins=4)
    label_axes(figure, axes, "Frequency", "Frequency")
    figure.colorbar(image, ax=axes, label="Share of the DCT energy", shrink=0.8 if len(axes) < 6 else 0.5)
    return figure


def context_cosines(table: pd.DataFrame) -> Figure:
    pairs = table.melt([c for c in table if c not in ("within", "between")], var_name="pairs", value_name="cosine")
    return curves.by_layer(pairs.assign(pairs=pairs["pairs"] + " groups"), "cosine", "Mean |cosine|", ["pairs"])


def context_gram(vectors: Mapping[str, Floats], groups: pd.Series) -> Figure:
    codes, names = pd.factorize(groups)
    order = np.argsort(codes, kind="stable")[_evenly(len(codes))]
    present, starts, sizes = np.unique(codes[order], return_index=True, return_counts=True)
    few = len(present) <= len(COLORS)
    ticks = {
        start + (size - 1) / 2: text(names[code], 14) for code, start, size in zip(present, starts, sizes, strict=True)
    }
    figure = _cosines(
        {hook: rows[order] for hook, rows in vectors.items()}, ticks if few else {}, list(starts[1:]) if few else []
    )
    figure.supxlabel(f"Windows, by {text(groups.name)}", fontsize="medium")
    return figure
