"""A worker of the explorer: it reads a request from each line of stdin, and writes lines of JSON to stdout."""

import inspect
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from actstore.errors import ActstoreError, UsageError, speaking_to
from actstore.notes import collected_notes
from actstore.pages.explorer.making import label_points, make_vector, nearest_tokens, steer
from actstore.pages.explorer.maps import map_colors, map_points, point_texts
from actstore.pages.explorer.overview import overview
from actstore.pages.explorer.reading import shaded_text, top_rows
from actstore.pages.explorer.transcript import Runnable, Transcript
from actstore.runtime import listener

_VIEWS: dict[str, Callable[..., dict[str, Any]]] = {
    "overview": overview,
    "map": map_points,
    "colors": map_colors,
    "texts": point_texts,
    "read": shaded_text,
    "top": top_rows,
    "label": label_points,
    "vector": make_vector,
    "tokens": nearest_tokens,
    "steer": steer,
}
_PROGRESS_SECONDS = 0.2


def answer_requests(store: str, commands: Mapping[str, Runnable]) -> None:
    answers, last_report = os.fdopen(os.dup(sys.stdout.fileno()), "w"), 0.0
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
        send(_answer(Transcript(store, commands), **json.loads(line)))


def _answer(transcript: Transcript, view: str, values: dict[str, Any]) -> dict[str, Any]:
    try:
        with speaking_to("terminal"), collected_notes(also_urgent=True) as notes:
            try:
                call = inspect.signature(_VIEWS[view]).bind(transcript, **values)
            except (KeyError, TypeError) as error:
                raise UsageError(f"The explorer has no such view ({error}). Go back to the overview.") from None
            answer = _VIEWS[view](*call.args, **call.kwargs)
        return {"answer": answer | {"commands": transcript.lines, "notes": [*transcript.notes, *notes]}}
    except ActstoreError as error:
        return {"error": str(error), "commands": transcript.lines}
    except MemoryError:
        return {"error": "Memory ran out. Try fewer points or rows.", "commands": transcript.lines}
    except Exception as error:
        traceback.print_exc()
        return {"error": f"actstore has a fault here: {error!r:.300}. The terminal shows the details."}
