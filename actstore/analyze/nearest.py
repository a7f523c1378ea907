"""A vector read through the tokens whose input embeddings it points to."""

import numpy as np
import pandas as pd

from actstore.analyze.feature_vectors import MovedModel, model_of
from actstore.errors import UsageError
from actstore.hooks import describe_hooks
from actstore.models import exact_vocabulary
from actstore.options import Count, Layers, Names, checked
from actstore.printing import shown_token
from actstore.results import Result
from actstore.vectors import Vector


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
    """List the tokens whose input embeddings have the highest dot product with a vector.

    The mean of each embedding's own coordinates is subtracted from it first.

    Args:
        vector: The vector to interpret.
        hooks: The hooks to use: full names, globs, or sites such as resid_post. Default: all of the vector's hooks
            that have the same width as the embeddings.
        layers: Use only these layers, as in 0-3,7.
        top: The number of tokens to list for each hook.
        lowest: List the tokens with the lowest scores instead.
        cosine: Rank by cosine similarity. The dot product favours rare tokens, because their embeddings are long.

    Examples:
        actstore vector tokens acts fantasy --layers 6 --top 20
    """
    from actstore.models import input_embeddings

    picked, checkpoint = vector._menu().pick(hooks, layers), model_of(vector, model)
    embeddings = input_embeddings(checkpoint).float().numpy()
    embeddings = embeddings - embeddings.mean(axis=1, keepdims=True)
    usable = [hook for hook in picked if len(vector[hook]) == embeddings.shape[1] and vector[hook].any()]
    why = f"zero or does not have the width of the embeddings ({embeddings.shape[1]})"
    if not usable:
        raise UsageError(f"At {describe_hooks(picked)}, the vector is {why}. Choose other hooks.")
    directions = np.stack([vector[hook] for hook in usable]).astype(np.float32)
    scores = directions @ embeddings.T
    if cosine:
        lengths = np.outer(np.linalg.norm(directions, axis=1), np.linalg.norm(embeddings, axis=1))
        scores = np.divide(scores, lengths, out=np.zeros_like(scores), where=lengths > 0)
    words = checkpoint.vocabulary
    table = pd.DataFrame(
        {"hook": hook, "rank": rank, "token": words[token], "token_id": token, "score": float(row[token])}
        for hook, row in zip(usable, scores, strict=True)
        for rank, token in enumerate(np.argsort(row if lowest else -row, kind="stable")[:top].tolist(), 1)
    )
    vocabulary = exact_vocabulary(checkpoint)
    digest = table.assign(token=pd.Series([vocabulary[token] for token in table["token_id"]], dtype=object))
    exact = {hook: tokens.tolist() for hook, tokens in digest.groupby("hook", sort=False)["token"]}
    if len(usable) > 1:
        digest = pd.DataFrame({"hook": hook, "tokens": " ".join(map(shown_token, exact[hook]))} for hook in usable)
    skipped = [hook for hook in picked if hook not in usable]
    notes = [f"Left out {describe_hooks(skipped)}, where the vector is {why}."] if skipped else []
    return Result(table, notes=notes, digest=digest, details={"tokens": exact}, kind="tokens")
