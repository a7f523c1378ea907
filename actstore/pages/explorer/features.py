"""The explorer's views through the logit lens and through a sparse autoencoder (SAE)."""

from typing import Any

from actstore.analyze import nearest_tokens
from actstore.errors import UsageError, flag
from actstore.hooks import canonical
from actstore.options import Count, Names, checked, split_names
from actstore.pages.explorer.making import token_ends
from actstore.pages.explorer.ranking import scored_passages
from actstore.pages.explorer.reading import Index, as_options, row_filter
from actstore.pages.explorer.transcript import GivenSae, Transcript
from actstore.plots import passage_of
from actstore.printing import visible_token
from actstore.store import Store, vocabulary

_PREDICTIONS = 3  # at each layer
_STRONGEST = 10
_EXAMPLES = 10
_TOKENS = 10


def given_sae(store: Store, name: str) -> GivenSae:
    """It refuses an SAE that can read no dataset of the store."""
    from actstore.readouts import Autoencoder, readout_of

    sae = readout_of(name, store.model)
    if not isinstance(sae, Autoencoder):
        raise UsageError(f"{name} is a lens. Give {flag('sae')} an SAE's folder, or SAELens's RELEASE:ID.")
    if sae.hooks is None:
        raise UsageError(f"{name} does not name its hook. Add hook_name to the metadata in its cfg.json.")
    refusal = UsageError(f"The store has no complete dataset for {name} to read. Make one with `actstore extract`.")
    for line in store.info().records():
        try:
            if line["complete"]:
                store[line["dataset"]].select(through=sae)
                return GivenSae(name, canonical(sae.hooks[0]), str(sae.digest))
        except UsageError as error:
            refusal = error
    raise refusal


@checked
def token_lens(
    transcript: Transcript, *, dataset: str, sequence: Index, hooks: Names, position: Index | None = None
) -> dict[str, Any]:
    """At each hook, the tokens that the logit lens predicts after this one."""
    rows = {"dataset": dataset, "where": row_filter(sequence, position), **as_options(split_names(hooks))}
    table = transcript.run("query", **rows, through="logits", strongest=_PREDICTIONS).table
    stored = transcript.store[dataset].union.first
    partial = None if stored.record.is_imported else vocabulary(stored.storage, stored.model).partial
    layers: dict[str, list[tuple[str, float]]] = {}
    for hook, token, label, logit in table[["hook", "feature", "label", "value"]].itertuples(index=False):
        exact = partial[token].as_py() if partial is not None and token < len(partial) else None
        layers.setdefault(hook, []).append((visible_token(exact or label), logit))  # a label cannot hold a lone byte
    return {"layers": layers}


@checked
def token_features(
    transcript: Transcript, *, dataset: str, sequence: Index, position: Index | None = None
) -> dict[str, Any]:
    where = row_filter(sequence, position)
    table = transcript.run(
        "query", dataset=dataset, where=where, through=transcript.sae.name, strongest=_STRONGEST
    ).table
    return {"features": table.loc[table["value"] > 0, ["feature", "value"]].to_dict("records")}


@checked
def list_features(
    transcript: Transcript, *, dataset: str, sample: Count, where: str | None = None, against: str | None = None
) -> dict[str, Any]:
    """Those that are ever active, each with its top example. The filter applies to the first dataset alone."""
    transcript.some_rows(dataset, where=where)
    rows = dataset if where is None else f"{dataset}[{where}]"
    options: dict[str, Any] = {"against": against, "through": transcript.sae.name, "sample": sample, "top": 1}
    table = transcript.run("analyze features", dataset=rows, **options).table
    transcript.notes.clear()  # of what a terminal prints
    active = table[table["frequency"] > 0]
    features = active.filter(["feature", "frequency", "against_frequency", "mean", "largest"]).to_dict("records")
    for feature, (example,) in zip(features, active["examples"], strict=True):
        feature["example"] = passage_of(example["context"], is_token=example["position"] is not None)
    return {"features": features, "width": len(table), "rows": int(table["rows"].iloc[0])}


@checked
def one_feature(
    transcript: Transcript, *, dataset: str, feature: Index, sample: Count, where: str | None = None
) -> dict[str, Any]:
    """Its top examples, and the tokens that its direction promotes and suppresses."""
    from actstore.readouts import feature_vector_of

    store, sae = transcript.store, transcript.sae
    ranking: dict[str, Any] = {"through": sae.name, "neuron": feature, "sample": sample, "top": _EXAMPLES}
    table = transcript.run("query", dataset=dataset, where=where, **ranking).table
    examples = scored_passages(store[dataset].select(where=where), table[table["score"] > 0])
    if not store.model.weights or store.model.is_encoder:
        return {"examples": examples}
    vector = feature_vector_of(sae.name, feature, store.model, None, None)
    if len(vector[vector.hooks[0]]) != store.model.width:
        return {"examples": examples}

    name = _vector_name(sae, feature)
    transcript.show("vector import", name=name, file=sae.name, neuron=feature)

    def end(lowest: bool) -> Any:
        transcript.show("vector tokens", vector=name, through="logits", top=_TOKENS, lowest=lowest)
        return nearest_tokens(vector, through="logits", top=_TOKENS, lowest=lowest)

    return {"examples": examples, "tokens": token_ends(end)}


def _vector_name(sae: GivenSae, feature: int) -> str:
    """The features of two SAEs get different names."""
    return f"feature-{feature}-{sae.digest[:6]}"


@checked
def save_feature(transcript: Transcript, *, feature: Index) -> dict[str, Any]:
    name = _vector_name(transcript.sae, feature)
    transcript.run("vector import", name=name, file=transcript.sae.name, neuron=feature)
    return {"vector": name}
