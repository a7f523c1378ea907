"""A judge of steered texts that knows words, and nothing of the vector's values."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from actstore.analyze import selection_of
from actstore.errors import UsageError, flag, listing
from actstore.store import SEQUENCE_KEY, Selection, Store
from actstore.vectors import Vector

Judge = Callable[[list[str]], ArrayLike]

_MOST_TEXTS = 2000  # of each selection
_WORDS, _SNIPPETS_PER_TEXT = 25, 8  # it learns from pieces as long as the continuations that it will see


def word_judge(
    store: Store, vectors: Sequence[Vector], feature: Selection | None, against: Sequence[Selection], seed: int
) -> tuple[Judge, str]:
    """A TF-IDF classifier of the feature's texts against others, and a sentence that says which they were."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    features = [feature] if feature is not None else _terms(store, vectors, +1, flag("feature"))
    if not features:
        raise UsageError(
            f"The vector does not record which texts have the feature. Name them with {flag('feature')} and "
            f"{flag('against')}."
        )
    every_feature_text: set[str] = set()
    positive = [text for _, text in _sample(features, seed, but=set(), visit=every_feature_text.update)]
    others = list(against) or _terms(store, vectors, -1, flag("against")) or list(store.values())
    negative = [text for _, text in _sample(others, seed, but=every_feature_text)]
    ours, theirs = _snippets(positive), _snippets(negative)
    if not ours or not theirs:
        raise UsageError(
            f"The judge needs texts of both kinds, and there are {len(positive)} with the feature and "
            f"{len(negative)} without it. Name datasets with {flag('feature')} and {flag('against')}."
        )
    words = TfidfVectorizer(sublinear_tf=True, token_pattern=r"\S\w*")
    classifier = make_pipeline(words, LogisticRegression(C=10, class_weight="balanced", max_iter=1000))
    classifier.fit(ours + theirs, [True] * len(ours) + [False] * len(theirs))
    about = (
        f"The judge is a TF-IDF classifier, trained on {len(positive):,} texts of {listing(s.name for s in features)} "
        f"against {len(negative):,} others of {listing(s.name for s in others)}."
    )
    if any(s.record.settings.get("chat") and not _role_column(s) for s in features):
        about += (
            f" These are whole conversations, because only a dataset with {flag('keep', 'all')} tells the replies in "
            "them."
        )
    return classifier.predict, about


def verdicts(judge: Judge, texts: list[str]) -> NDArray[np.bool_]:
    answers = np.asarray(judge(texts))
    if answers.shape != (len(texts),) or not np.isin(answers, [0, 1]).all():
        raise UsageError(
            f"The judge gave {answers.tolist()!r:.80} for {len(texts)} texts. Make it return True or False for each."
        )
    return answers.astype(bool)


def feature_texts(
    store: Store, vectors: Sequence[Vector], feature: Selection | None, most: int, seed: int
) -> list[tuple[str, str]]:
    """A sample of the texts with the feature, each after its context. It is empty if the store does not have them."""
    terms = [selection_of(term, store) for vector in vectors for term in vector.terms if term["weight"] > 0]
    selections = [feature] if feature is not None else [selection for selection in terms if selection is not None]
    texts = _sample(selections, seed, but=set())
    if any(selection.record.settings.get("chat") for selection in selections):
        texts = [(context, text) for context, text in texts if context]  # the others start with the template's words
    return [texts[index] for index in np.random.default_rng(seed).permutation(len(texts))[:most]]


def _terms(store: Store, vectors: Sequence[Vector], sign: int, option: str) -> list[Selection]:
    selections: dict[str, Selection] = {}  # by name, as several vectors may share a baseline
    for term in (term for vector in vectors for term in vector.terms):
        if term["weight"] * sign > 0:
            if (selection := selection_of(term, store)) is None:
                raise UsageError(
                    f"The judge is trained on the texts that the vector was made from, but this store does not have "
                    f"those of {term['selection']}. Name a dataset with {option}."
                )
            selections[term["selection"]] = selection
    return list(selections.values())


def _sample(
    selections: Sequence[Selection], seed: int, but: set[str], visit: Callable[[list[str]], object] = len
) -> list[tuple[str, str]]:
    """A sample of each selection's texts with their contexts, drawn a part at a time. `visit` sees every text."""
    random, sample = np.random.default_rng(seed), []
    for selection in selections:
        kept: list[tuple[float, tuple[str, str]]] = []
        for some in _texts(selection):
            pairs = [(context, text) for context, text in some if text not in but]
            visit([text for _, text in pairs])
            kept = sorted([*kept, *zip(random.random(len(pairs)), pairs, strict=True)])[:_MOST_TEXTS]
        sample += [pair for _, pair in kept]
    return sorted(set(sample))


def _role_column(selection: Selection) -> str | None:
    """Of a dataset that has a row for each token of its conversations."""
    names = ("message_role", "role") if selection.record.settings.get("chat") and selection.record.keep == "all" else ()
    return next((name for name in names if name in selection.union.token_columns), None)


def _texts(selection: Selection) -> Iterator[list[tuple[str, str]]]:
    """Texts that are like continuations, each after its context. Of a conversation, these are the replies."""
    if role := _role_column(selection):
        replies = selection.whole(*selection.view.filters, f"{role} = 'assistant'")
        if len(replies):
            turn = "message_turn" if "message_turn" in selection.union.token_columns else "turn"
            columns = [SEQUENCE_KEY, turn, "char_start", "char_end", "text"]
            for piece in replies.pieces(columns):
                turns = replies.frame(columns, [piece]).groupby([SEQUENCE_KEY, turn])
                spans = turns.agg({"text": "first", "char_start": "min", "char_end": "max"}).dropna()
                yield [(text[: int(start)], text[int(start) : int(end)]) for text, start, end in spans.to_numpy()]
            return
    for table in selection.texts():
        yield [("", text) for text in table["text"].dropna()]


def _snippets(texts: Sequence[str]) -> list[str]:
    def pieces(words: list[str]) -> list[str]:
        starts = itertools.islice(range(0, len(words), _WORDS), _SNIPPETS_PER_TEXT)
        return [" ".join(words[start : start + _WORDS]) for start in starts]

    return [piece for text in texts for piece in pieces(text.split())]
