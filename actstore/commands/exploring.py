"""`explore`: the explorer's server and, when this module is run, one of its workers."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

from pydantic import Field

from actstore.notes import note
from actstore.options import Location, checked
from actstore.store import Store, open_store


@checked
def explore(
    store: Store,
    *,
    sae: Location | None = None,
    port: Annotated[int, Field(ge=0, le=65535)] = 0,
    no_browser: bool = False,
) -> None:
    """Look through a store in your browser: map it, read its texts, label them, make vectors and steer with them.

    It prints its URL, and serves until Ctrl-C. It listens only on this machine, and answers only requests that have
    the token in that URL. From another machine, reach it through an SSH tunnel.

    Args:
        sae: A sparse autoencoder whose features to show: a folder, or SAELens's RELEASE:ID.
        port: The port to listen on. 0 picks a free one.
        no_browser: Only print the URL, and do not open it.

    Examples:
        actstore explore acts
        actstore explore acts --port 8765 --no-browser
    """
    from actstore.pages import given_sae, serve

    store = open_store(store)
    worker = [sys.executable, "-P", "-m", "actstore.commands.exploring", store.location]
    if sae is not None:
        worker.append(json.dumps(vars(given_sae(store, str(sae)))))
    note("Starting the explorer. Ctrl-C stops it.", at_once=True)
    loop = asyncio.new_event_loop()
    serving = loop.create_task(serve(worker, port, not no_browser))
    # In a thread, because a notebook already runs an event loop in this one.
    with ThreadPoolExecutor(1) as thread, suppress(KeyboardInterrupt):
        ended = thread.submit(loop.run_until_complete, serving)
        try:
            ended.result()
        finally:
            loop.call_soon_threadsafe(serving.cancel)
    loop.close()


if __name__ == "__main__":
    from actstore.commands.table import COMMANDS
    from actstore.pages import GivenSae, answer_requests

    answer_requests(sys.argv[1], COMMANDS, GivenSae(**json.loads(sys.argv[2])) if sys.argv[2:] else None)
