"""The words that tell each cluster of a map from the rest of it. A cluster is a hill in the density of the points."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from actstore.stats import Floats, Integers

_CELLS = 96  # along each side of the map
_BLURS = (7, 3.5, 1.5)  # in cells: for the whole map, and for ever closer views
_MOST_POINTS = 4000
_MOST_CHARACTERS = 600  # that are read of each text
_FEWEST_MEMBERS = 8
_FEWEST_USES = 3
_LEAST_EVIDENCE = 10.8  # the G statistic that chance passes once in a thousand
_WORDS = 3
_WORD = re.compile(r"[\u3400-\u9fff]|[^\W\d_\u3400-\u9fff]{3,}")  # Chinese has no spaces, so each character counts


def words_in(text: str) -> set[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS  # scikit-learn is slow to import

    return {word for word in _WORD.findall(text[:_MOST_CHARACTERS].lower()) if word not in ENGLISH_STOP_WORDS}


def sample_of(count: int) -> Integers:
    """The points that are enough to find the words by."""
    return np.random.default_rng(0).permutation(count)[:_MOST_POINTS]


def cluster_words(places: Floats, words: Sequence[set[str]]) -> list[dict[str, Any]]:
    """Labels for points at these (points, 2) places. Wide clusters come first, and large ones first among those."""
    spans = np.ptp(places, axis=0)
    cells = ((places - places.min(axis=0)) / np.where(spans, spans, 1) * (_CELLS - 1)).round().astype(int)
    everywhere = Counter(word for some in words for word in some)
    labels: list[dict[str, Any]] = []
    for level, blur in enumerate(_BLURS):
        peaks = _peaks(cells, blur)
        for peak, _ in Counter(peaks.tolist()).most_common():
            members = np.flatnonzero(peaks == peak)
            telling = _telling([words[member] for member in members.tolist()], everywhere, len(words))
            if telling:
                x, y = np.median(places[members], axis=0).tolist()
                labels.append({"x": x, "y": y, "level": level, "words": telling})
    return labels


def _peaks(cells: Integers, blur: float) -> Integers:
    """For each point, the cell that it reaches by climbing the blurred density."""
    counts = np.zeros((_CELLS, _CELLS))
    np.add.at(counts, tuple(cells.T), 1)
    density = ndimage.gaussian_filter(counts, blur, mode="constant")
    around = np.lib.stride_tricks.sliding_window_view(np.pad(density, 1, constant_values=-1), (3, 3))
    down, right = np.divmod(around.reshape(_CELLS**2, 9).argmax(axis=1), 3)
    uphill = np.arange(_CELLS**2) + (down - 1) * _CELLS + (right - 1)
    for _ in range(10):  # each round doubles the steps taken
        uphill = uphill[uphill]
    return np.asarray(uphill[cells[:, 0] * _CELLS + cells[:, 1]])


def _telling(members: Sequence[set[str]], everywhere: Counter[str], total: int) -> list[str]:
    """The words that are at least twice as common in a cluster as outside it, by the strength of the evidence."""
    size = len(members)
    if not _FEWEST_MEMBERS <= size < total:
        return []
    evidence = {}
    for word, inside in Counter(word for some in members for word in some).items():
        outside = everywhere[word] - inside
        if inside >= max(_FEWEST_USES, size / 20) and inside / size >= 2 * outside / (total - size):
            apart = _log_likelihood(inside, size) + _log_likelihood(outside, total - size)
            evidence[word] = 2 * (apart - _log_likelihood(inside + outside, total))
    ranked = sorted(evidence, key=lambda word: (-evidence[word], word))
    return [word for word in ranked[:_WORDS] if evidence[word] >= _LEAST_EVIDENCE]


def _log_likelihood(uses: int, texts: int) -> float:
    return sum(count * math.log(count / texts) for count in (uses, texts - uses) if count)
