"""The explorer's views for vectors: making and removing one, its nearest tokens, and steering with it."""

from collections.abc import Callable
from typing import Any

from actstore.analyze import Method, feature_vector
from actstore.errors import UsageError
from actstore.options import checked
from actstore.pages.explorer.transcript import Transcript
from actstore.printing import visible_token
from actstore.results import Result
from actstore.store import Selection, check_name

_TOKENS = 30  # at each end of a vector


def _sides(
    dataset: str, where: str | None = None, baseline: str | None = None, baseline_where: str | None = None
) -> list[tuple[str, str | None]]:
    """The dataset and the filter of the rows with the feature and, if there is one, of the baseline."""
    if baseline is None and baseline_where is not None:
        raise UsageError("The baseline has a filter but no dataset. Choose a baseline, or empty its filter.")
    return [(dataset, where)] if baseline is None else [(dataset, where), (baseline, baseline_where)]


def _selections(transcript: Transcript, pool: Any, rows: dict[str, Any]) -> list[Selection]:
    return [transcript.some_rows(dataset, where=where, pool=pool) for dataset, where in _sides(**rows)]


def count_rows(transcript: Transcript, *, rows: dict[str, Any], pool: Any = None) -> dict[str, Any]:
    return {"counts": list(map(len, _selections(transcript, pool, rows)))}


@checked
def try_vector(transcript: Transcript, *, name: str, rows: Any, method: Method, pool: Any = None) -> dict[str, Any]:
    """The long half of making a vector, which can be cancelled. It saves only the statistics, in the cache."""
    check_name(name, "vector")
    feature, *baseline = _selections(transcript, pool, rows)
    feature_vector(feature, baseline=baseline or None, method=method)
    vectors = transcript.store.vectors
    return {"taken_by": vectors[name].origin if name in vectors else None}


@checked
def make_vector(
    transcript: Transcript, *, name: str, rows: Any, method: Method, pool: Any = None, overwrite: bool = False
) -> dict[str, Any]:
    sides = [dataset if where is None else f"{dataset}[{where}]" for dataset, where in _sides(**rows)]
    options = {"baseline": sides[1:] or None, "pool": pool, "method": method, "overwrite": overwrite}
    transcript.run("vector make", name=name, dataset=sides[0], **options)
    return {"counts": [term["rows"] for term in transcript.store.vectors[name].terms]}


@checked
def remove_vector(transcript: Transcript, *, name: str) -> dict[str, Any]:
    transcript.run("vector remove", name=name)
    return {}


@checked
def nearest_tokens(transcript: Transcript, *, vector: str, hook: str, cosine: bool = False) -> dict[str, Any]:
    options: dict[str, Any] = {"vector": vector, "hooks": hook, "top": _TOKENS, "cosine": cosine}
    return token_ends(lambda lowest: transcript.run("vector tokens", **options, lowest=lowest))


def token_ends(nearest: Callable[[bool], Result]) -> dict[str, Any]:
    """The tokens at both ends of a vector, with their scores. `nearest(lowest)` gives those at one end."""
    ends = {}
    for end, lowest in (("highest", False), ("lowest", True)):
        result = nearest(lowest)
        (tokens,) = result.details["tokens"].values()
        ends[end] = list(zip(map(visible_token, tokens), result.table["score"].tolist(), strict=True))
    return ends


def steer(transcript: Transcript, *, vector: str, prompt: str, hook: str, **options: Any) -> dict[str, Any]:
    """`options` are those of the command, except the ones that name files or another model."""
    allowed = ("coefficient", "mode", "relative", "max_new_tokens", "samples", "seed")
    chosen = {name: options.get(name) for name in allowed}
    return {"pairs": transcript.run("steer", vector=vector, prompts=[prompt], hooks=hook, **chosen).records()}
