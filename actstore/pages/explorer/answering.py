"""A worker of the explorer: it reads a request from each line of stdin, and writes lines of JSON to stdout."""

import inspect
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from actstore.errors import ActstoreError, StorageError, UsageError, speaking_to
from actstore.notes import collected_notes
from actstore.pages.explorer import features, labels, making, maps, overview, ranking, reading
from actstore.pages.explorer.transcript import GivenSae, Runnable, Transcript
from actstore.pages.explorer.wording import for_page
from actstore.runtime import listener

View = Callable[..., dict[str, Any]]

_WRITES: dict[str, View] = {
    "label": labels.label_points,
    "undo": labels.undo_label,
    "drop": labels.drop_column,
    "vector": making.make_vector,
    "remove-vector": making.remove_vector,
    "save-feature": features.save_feature,
}
_VIEWS: dict[str, View] = {
    "overview": overview.overview,
    "glance": overview.glance,
    "map": maps.map_points,
    "colors": maps.map_colors,
    "search": maps.search_points,
    "texts": maps.point_texts,
    "label-effect": labels.label_effect,
    "read": reading.shaded_text,
    "lens": features.token_lens,
    "strongest": features.token_features,
    "features": features.list_features,
    "feature": features.one_feature,
    "top": ranking.top_rows,
    "count": making.count_rows,
    "try-vector": making.try_vector,
    "tokens": making.nearest_tokens,
    "steer": making.steer,
    **_WRITES,
}
_READ_ONLY = (
    "This could not be saved, perhaps because the store is read-only. To work in a store of your own, use "
    "`actstore copy`. "
)
_PROGRESS_SECONDS = 0.2


def answer_requests(store: str, commands: Mapping[str, Runnable], sae: GivenSae | None) -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    last_report = 0.0
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints must not pass for an answer

    def send(message: dict[str, Any]) -> None:
        try:
            print(json.dumps(message, default=str), file=answers, flush=True)
        except BrokenPipeError:  # the server is gone
            os._exit(1)

    def report(label: str, counts: dict[str, Any]) -> None:
        nonlocal last_report
        if not counts["n"] or time.monotonic() - last_report > _PROGRESS_SECONDS:
            last_report = time.monotonic()
            send({"progress": {"label": label, "done": counts["n"], "total": counts["total"]}})

    listener.set(report)
    for line in sys.stdin.buffer:
        send(answer_to(Transcript(store, commands, sae), **json.loads(line)))


def answer_to(transcript: Transcript, view: str, values: dict[str, Any]) -> dict[str, Any]:
    try:
        with speaking_to("page"), collected_notes(also_urgent=True) as notes:
            try:
                call = inspect.signature(_VIEWS[view]).bind(transcript, **values)
            except (KeyError, TypeError) as error:
                raise UsageError(f"The explorer has no such view ({error}). Go back to the overview.") from None
            answer = _VIEWS[view](*call.args, **call.kwargs)
        worded = list(map(for_page, [*transcript.notes, *notes]))
        return {"answer": answer | {"commands": transcript.lines, "notes": worded}}
    except ActstoreError as error:
        cause = _READ_ONLY if view in _WRITES and isinstance(error, StorageError) else ""
        return {"error": cause + for_page(str(error)), "commands": transcript.lines}
    except MemoryError:
        return {"error": "Memory ran out. Try fewer points or rows.", "commands": transcript.lines}
    except Exception as error:
        traceback.print_exc()
        return {"error": f"actstore has a fault here: {error!r:.300}. The terminal shows the details."}
