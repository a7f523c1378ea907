"""A judge of steered texts that knows words, and nothing of the vector's values."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from actstore.analyze.provenance import selection_of
from actstore.errors import UsageError, listing
from actstore.store.selection import Selection, reader_of
from actstore.store.store import Store
from actstore.store.vectors import Vector

Judge = Callable[[list[str]], ArrayLike]

_MOST_TEXTS = 2000  # of each selection
_WORDS, _SNIPPETS_A_TEXT = 25, 8  # it learns from pieces as long as the continuations that it will see


def word_judge(
    store: Store, vector: Vector, feature: Selection | None, against: Sequence[Selection], seed: int
) -> tuple[Judge, str]:
    """A TF-IDF classifier of the feature's texts against others, and a sentence that says which they were."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    features = [feature] if feature is not None else _terms(store, vector, +1, "--feature")
    every_feature_text: set[str] = set()
    positive = _texts(features, seed, but=set(), visit=every_feature_text.update)
    others = list(against) or _terms(store, vector, -1, "--against") or list(store.values())
    negative = _texts(others, seed, but=every_feature_text)
    ours, theirs = _snippets(positive), _snippets(negative)
    if not ours or not theirs:
        raise UsageError(
            f"The judge needs texts of both kinds, and there are {len(positive)} with the feature and "
            f"{len(negative)} without it. Name datasets with --feature and --against."
        )
    words = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\S\w*")
    classifier = make_pipeline(words, LogisticRegression(C=10, class_weight="balanced", max_iter=1000))
    classifier.fit(ours + theirs, [True] * len(ours) + [False] * len(theirs))
    about = (
        f"The judge is a TF-IDF classifier, trained on {len(positive):,} texts of {listing(s.name for s in features)} "
        f"against {len(negative):,} others of {listing(s.name for s in others)}."
    )
    return classifier.predict, about


def _terms(store: Store, vector: Vector, sign: int, flag: str) -> list[Selection]:
    selections = []
    for term in vector.terms:
        if term["weight"] * sign > 0:
            if (selection := selection_of(term, store)) is None:
                raise UsageError(
                    f"The judge is trained on the texts that the vector was made from, but this store does not have "
                    f"the dataset {term['dataset']!r} with those texts. Name another dataset with {flag}."
                )
            selections.append(selection)
    return selections


def _texts(
    selections: Sequence[Selection], seed: int, but: set[str], visit: Callable[[list[str]], object] = len
) -> list[str]:
    """A sample of each selection's texts, drawn a part at a time. `visit` is shown all of them."""
    random, sample = np.random.default_rng(seed), []
    for selection in selections:
        kept: list[tuple[float, str]] = []
        for table in reader_of(selection).texts():
            texts = [text for text in table["text"].dropna() if text not in but]
            visit(texts)
            kept = sorted([*kept, *zip(random.random(len(texts)), texts, strict=True)])[:_MOST_TEXTS]
        sample += [text for _, text in kept]
    return sorted(set(sample))


def _snippets(texts: Sequence[str]) -> list[str]:
    def pieces(words: list[str]) -> list[str]:
        starts = itertools.islice(range(0, len(words), _WORDS), _SNIPPETS_A_TEXT)
        return [" ".join(words[start : start + _WORDS]) for start in starts]

    return [piece for text in texts for piece in pieces(text.split())]
