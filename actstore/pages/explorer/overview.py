"""The explorer's first view: what a store holds. The other views fill their menus from it."""

from typing import Any

from actstore.pages.explorer.transcript import Transcript


def overview(transcript: Transcript) -> dict[str, Any]:
    store, datasets = transcript.store, []
    for line in transcript.run("info").records():
        about: dict[str, list[str]] = {"hook_names": [], "columns": [], "token_columns": []}
        if line["rows"] is not None:  # it is None for a damaged dataset
            selection = store[line["dataset"]]
            of_tokens = [name for name in selection.columns if selection.union.is_token_column(name)]
            about = {
                "hook_names": list(selection.hooks),
                "columns": selection.union.own_columns,
                "token_columns": of_tokens,
            }
        datasets.append(line | about)
    vectors = [
        {name: line[name] for name in ("vector", "hooks", "origin")}
        | {"hook_names": list(store.vectors[line["vector"]].hooks)}
        for line in transcript.run("vector list").records()
    ]
    del transcript.notes[0]  # it names the model and the vectors, as the page does
    return {"store": store.location, "model": store.model.name, "datasets": datasets, "vectors": vectors}
