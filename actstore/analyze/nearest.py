"""A vector read through the tokens whose input embeddings it points to."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from actstore.analyze.feature_vectors import MovedModel, model_of
from actstore.errors import UsageError, flag
from actstore.hooks import describe_hooks
from actstore.models import Model, exact_vocabulary
from actstore.options import Count, Layers, Location, Names, checked
from actstore.printing import shown_token
from actstore.readouts import Readout, readout_of
from actstore.results import Result
from actstore.vectors import Vector

_Values = NDArray[np.float32]


@checked
def nearest_tokens(
    vector: Vector,
    *,
    hooks: Names | None = None,
    layers: Layers | None = None,
    through: Location | None = None,
    top: Count = 10,
    lowest: bool = False,
    cosine: bool = False,
    model: MovedModel = None,
) -> Result:
    """List the tokens whose input embeddings have the highest dot product with a vector.

    The mean of each embedding's own coordinates is subtracted from it first. With --through, it lists the tokens that
    the vector promotes instead: a token's score is its logit for the vector, less its logit for a row of zeros.

    Args:
        vector: The vector to interpret.
        hooks: The hooks to use: full names, globs, or sites such as resid_post. Default: all of the vector's hooks
            that have the same width as the embeddings.
        layers: Use only these layers, as in 0-3,7.
        through: Read the vector through a lens: logits for the logit lens, or a lens file.
        top: The number of tokens to list for each hook.
        lowest: List the tokens with the lowest scores instead.
        cosine: Rank by cosine similarity. The dot product favours rare tokens, because their embeddings are long.

    Examples:
        actstore vector tokens acts fantasy --layers 6 --top 20
        actstore vector tokens acts fantasy --layers 6 --through logits
    """
    if cosine and through is not None:
        raise UsageError(f"{flag('cosine', True)} is for input embeddings. Leave out it or {flag('through')}.")
    picked = vector._menu().pick(hooks, layers)
    checkpoint = model_of(vector, model)
    lens = None if through is None else _lens(through, checkpoint)
    fitting = [hook for hook in picked if len(vector[hook]) == checkpoint.width and (lens is None or lens.reads(hook))]
    usable = [hook for hook in fitting if vector[hook].any()]
    why = f"zero or does not have the width of the embeddings ({checkpoint.width})"
    if lens is not None:
        why = (
            f"zero or not in what the lens reads: {describe_hooks(lens.hooks) if lens.hooks else 'the residual stream'}"
        )
    if not usable:
        raise UsageError(f"At {describe_hooks(picked)}, the vector is {why}. Choose other hooks.")
    directions = {hook: vector[hook].astype(np.float32) for hook in usable}
    scores = _by_embeddings(directions, checkpoint, cosine) if lens is None else _by_lens(directions, lens, checkpoint)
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


def _lens(through: str | Path, checkpoint: Model) -> Readout:
    from actstore.readouts import Lens

    lens = readout_of(through, checkpoint.record, checkpoint.name)
    if not isinstance(lens, Lens):
        raise UsageError(f"{through} is not a lens, so it gives no tokens. Use {flag('through', 'logits')}.")
    return lens


def _by_lens(directions: Mapping[str, _Values], lens: Readout, checkpoint: Model) -> _Values:
    """The logits of a row of zeros are the biases, which favour common tokens whatever the direction."""
    logits = np.stack([lens(hook, np.stack([direction, 0 * direction])) for hook, direction in directions.items()])
    known = checkpoint.known_tokens
    return np.asarray(logits[:, 0, :known] - logits[:, 1, :known])


def _by_embeddings(directions: Mapping[str, _Values], checkpoint: Model, cosine: bool) -> _Values:
    from actstore.models import input_embeddings

    embeddings = input_embeddings(checkpoint).float()
    if embeddings.shape[1] != checkpoint.width:
        raise UsageError(
            f"The embeddings of {checkpoint.name} are narrower than its rows. Use {flag('through', 'logits')}."
        )
    stacked = np.stack(list(directions.values()))
    centred = stacked - stacked.mean(axis=1, keepdims=True)  # the same as centring the embeddings
    scores: _Values = (embeddings.new_tensor(centred) @ embeddings.T).numpy()  # NumPy would copy a mapped file
    if cosine:
        embeddings = embeddings - embeddings.mean(dim=1, keepdim=True)
        lengths = np.outer(np.linalg.norm(stacked, axis=1), embeddings.norm(dim=1).numpy())
        scores = np.divide(scores, lengths, out=np.zeros_like(scores), where=lengths > 0)
    return scores
