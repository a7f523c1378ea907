"""A vector read through the tokens whose input embeddings it points to."""

import numpy as np
import pandas as pd

from actstore.analyze.feature_vectors import MovedModel, model_of
from actstore.errors import UsageError
from actstore.hooks import describe_hooks
from actstore.options import Count, Layers, Names, checked
from actstore.results import Result
from actstore.store.vectors import Vector


@checked
def nearest_tokens(
    vector: Vector,
    *,
    hooks: Names | None = None,
    layers: Layers | None = None,
    top: Count = 10,
    lowest: bool = False,
    cosine: bool = False,
    model: MovedModel = None,
) -> Result:
    """The tokens whose input embeddings, each less its own mean, have the highest dot product with a vector.

    Args:
        vector: The vector to read.
        hooks: Full names, globs or sites. Default: all of the vector's that are as wide as the embeddings.
        layers: Only these layers, as in 0-3,7.
        top: Tokens for each hook.
        lowest: Give the farthest tokens instead.
        cosine: Rank by cosine, which does not favour rare tokens for their long embeddings.
    """
    from actstore.models.weights import input_embeddings

    picked, found = vector._menu().pick(hooks, layers), model_of(vector, model)
    embeddings = input_embeddings(found).float().numpy()
    embeddings = embeddings - embeddings.mean(axis=1, keepdims=True)
    usable = [hook for hook in picked if len(vector[hook]) == embeddings.shape[1] and vector[hook].any()]
    why = f"zero there, or not {embeddings.shape[1]} wide like the embeddings"
    if not usable:
        raise UsageError(f"The vector cannot be read at {describe_hooks(picked)}: it is {why}. Choose other hooks.")
    directions = np.stack([vector[hook] for hook in usable]).astype(np.float32)
    scores = directions @ embeddings.T
    if cosine:
        lengths = np.outer(np.linalg.norm(directions, axis=1), np.linalg.norm(embeddings, axis=1))
        scores = np.divide(scores, lengths, out=np.zeros_like(scores), where=lengths > 0)
    table = pd.DataFrame(
        {"hook": hook, "rank": rank, "token": found.vocabulary[token], "token_id": token, "score": float(row[token])}
        for hook, row in zip(usable, scores, strict=True)
        for rank, token in enumerate(np.argsort(row if lowest else -row, kind="stable")[:top].tolist(), 1)
    )
    joined = table.groupby("hook", sort=False)["token"].agg(lambda tokens: " ".join(map(repr, tokens)))
    skipped = [hook for hook in picked if hook not in usable]
    notes = [f"Left out {describe_hooks(skipped)}: the vector is {why}."] if skipped else []
    digest = joined.rename("tokens").reset_index() if len(usable) > 1 else None
    return Result(table, notes=notes, digest=digest, kind="tokens")
