"""Where chosen heads look in one text, and how much of it position and context each decide."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from actstore.analyze.decomposition import BY_POSITION, require_tokens
from actstore.analyze.scan import scan
from actstore.analyze.subjects import single_selection
from actstore.errors import UsageError, flag
from actstore.hooks import hook_name
from actstore.models import DEFAULT_MODEL, Model, exact_vocabulary, find_model, prompt_ids, recorded_model
from actstore.options import Address, Device, Location, Names, Workers, checked, split_names
from actstore.results import Result
from actstore.runtime import Executor
from actstore.stats import Floats
from actstore.store import Selection

TERMS = ("position_position", "position_context", "context_position", "context_context")  # query's part first


def normalised_parts(rows: Floats, position: Floats, gain: Floats, bias: Floats, epsilon: float) -> list[Floats]:
    """LayerNorm of the rows as a position part and a context part.

    Once a row's spread is known, LayerNorm is affine, so both parts are divided by the spread of their sum.
    """
    spread = np.sqrt(rows.var(axis=1, keepdims=True) + epsilon)
    ours, rest = ((part - part.mean(axis=1, keepdims=True)) / spread * gain for part in (position, rows - position))
    return [ours + bias, rest]


def qk_terms(parts: Sequence[Floats], query: tuple[Floats, Floats], key: tuple[Floats, Floats]) -> list[Floats]:
    """The four (query, key) matrices. A bias depends on no context, so it goes with the position part."""
    queries, keys = ([parts[0] @ weight + bias, parts[1] @ weight] for weight, bias in (query, key))
    return [one @ other.T for one in queries for other in keys]


@checked
def attention(
    text: str,
    *,
    heads: Names,
    model: Location | None = None,
    no_bos: bool = False,
    decompose: Selection | None = None,
    device: Device = "auto",
    workers: Workers = None,
    address: Address = None,
) -> Result:
    """Show the attention weights of chosen heads for one text.

    The table has a row for each query token and each key token that it can attend to.

    Args:
        text: The text to run the model on.
        heads: The heads, each as LAYER.HEAD, as in 5.1,4.11. Both numbers count from 0.
        model: A Hugging Face model name, or a checkpoint folder. Default: gpt2 or, with --decompose, the store's model.
        no_bos: Do not put a BOS token before the text. With --decompose, the dataset's own setting is used.
        decompose: Also split each attention score (before the softmax) into four terms: the position part or the
            context part of the query, times either part of the key. The position part of an activation is this
            dataset's mean at the same position, and the context part is the rest. For GPT-2 models only.

    Examples:
        actstore analyze attention "The elf saw the elf" --heads 5.1,4.11 --plot attention.png
    """
    from actstore.models import attention_patterns

    chosen = list(dict.fromkeys(map(_layer_and_head, split_names(heads) or [""])))
    corpus = None if decompose is None else single_selection(decompose).select(keep_first=True)
    checkpoint = find_model(str(model or DEFAULT_MODEL)) if corpus is None else recorded_model(corpus.model, model)
    if corpus is not None:
        if no_bos and not corpus.record.settings.get("no_bos", True):
            raise UsageError(
                f"{corpus.name} was extracted with a BOS token, so the text gets one too. Leave out "
                f"{flag('no_bos', True)}."
            )
        no_bos = corpus.record.settings.get("no_bos", no_bos)
    (ids,) = prompt_ids(checkpoint, [text], no_bos, None if corpus is None else corpus.record.settings.get("bos"))
    if not text or not 0 < len(ids) <= checkpoint.context:
        raise UsageError(
            f"The text has {len(ids) if text else 0:,} tokens, and {checkpoint.name} takes 1 to "
            f"{checkpoint.context:,}. Give another text."
        )
    for layer, head in chosen:
        if layer >= checkpoint.layers or head >= checkpoint.heads:
            raise UsageError(
                f"{checkpoint.name} has no head {layer}.{head}. Choose a layer from 0 to {checkpoint.layers - 1} and "
                f"a head from 0 to {checkpoint.heads - 1}."
            )
    terms = {} if corpus is None else _split(checkpoint, ids, chosen, corpus, device, Executor(workers, address))
    patterns = attention_patterns(checkpoint, ids, {layer for layer, _ in chosen}, device)

    queries, keys = lower = np.tril_indices(len(ids))
    words, tables = np.array([checkpoint.vocabulary[token] for token in ids], object), []
    for layer, head in chosen:
        columns = {"query": queries, "key": keys, "query_token": words[queries], "key_token": words[keys]}
        columns["weight"] = patterns[layer][head][lower]
        if terms:
            columns["score"] = np.sum(terms[layer, head], axis=0)[lower]
            columns |= {name: term[lower] for name, term in zip(TERMS, terms[layer, head], strict=True)}
        tables.append(pd.DataFrame({"model": checkpoint.name, "layer": layer, "head": head, **columns}))
    table = pd.concat(tables, ignore_index=True)
    strongest = table.loc[table.groupby(["layer", "head", "query"], sort=False)["weight"].idxmax()]
    vocabulary = exact_vocabulary(checkpoint)
    exact = np.array([vocabulary[token] for token in ids], object)
    digest = strongest.drop(columns="model").assign(
        query_token=exact[strongest["query"]], key_token=exact[strongest["key"]]
    )
    notes = [
        f"Only the strongest key of each query is printed. For all of them, use {flag('output')}, {flag('json')} or "
        f"{flag('plot')}."
    ]
    return Result(table, notes=notes, digest=digest, details={"tokens": exact.tolist()}, kind="attention")


def _layer_and_head(name: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,4})\.(\d{1,4})", name)):
        raise UsageError(f"{name!r:.80} is not a head. Write LAYER.HEAD, as in {flag('heads', '5.1,4.11')}.")
    return int(match[1]), int(match[2])


def _split(
    model: Model,
    ids: list[int],
    chosen: Sequence[tuple[int, int]],
    corpus: Selection,
    device: Device,
    executor: Executor,
) -> dict[tuple[int, int], list[Floats]]:
    from actstore.models import attention_scale, gpt2_weights, run_alone

    if not model.is_plain_gpt2:
        raise UsageError(
            f"{flag('decompose')} needs a GPT-2 model saved as safetensors, and {model.name} is not one. Leave the "
            "option out."
        )
    if not corpus.model.is_same(model.record):
        raise UsageError(
            f"{corpus.name} was extracted with {corpus.model.name}, not with {model.name}. Leave out {flag('model')}."
        )
    require_tokens(corpus)
    hooks = {layer: hook_name(layer, "resid_pre") for layer, _ in chosen}
    (sums,) = scan([corpus.select(hooks=list(hooks.values()))], [BY_POSITION], executor)
    if len(lacking := np.setdiff1d(np.arange(len(ids)), next(iter(sums.values()))[0].keys)):
        raise UsageError(
            f"The text has {len(ids)} tokens, and {corpus.name} has no row at position {lacking[0]}. Use a shorter "
            "text, or a dataset of longer windows."
        )
    rows, weights, terms = run_alone(model, ids, list(hooks.values()), device), gpt2_weights(model), {}
    for layer, head in chosen:
        gain, bias, qkv, qkv_bias = (
            weights[f"h.{layer}.{name}.{kind}"].double().numpy()
            for name in ("ln_1", "attn.c_attn")
            for kind in ("weight", "bias")
        )
        position = sums[hooks[layer]][0].means[: len(ids)]
        parts = normalised_parts(rows[hooks[layer]], position, gain, bias, model.config["layer_norm_epsilon"])
        of_query, of_key, _ = np.arange(3 * model.width).reshape(3, model.heads, -1)[:, head]
        unscaled = qk_terms(parts, (qkv[:, of_query], qkv_bias[of_query]), (qkv[:, of_key], qkv_bias[of_key]))
        terms[layer, head] = [term * attention_scale(model.config, layer) for term in unscaled]
    return terms
