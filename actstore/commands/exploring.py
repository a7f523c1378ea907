"""`explore`: the explorer's server and, when this module is run, one of its workers."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

from pydantic import Field

from actstore.notes import note
from actstore.options import checked
from actstore.store import Store, open_store


@checked
def explore(store: Store, *, port: Annotated[int, Field(ge=0, le=65535)] = 0, no_browser: bool = False) -> None:
    """Look through a store in your browser: map it, read its texts, label them, make vectors and steer with them.

    It prints its URL, and serves until Ctrl-C. It listens only on this machine, and answers only requests that have
    the token in that URL. From another machine, reach it through an SSH tunnel.

    Args:
        port: The port to listen on. 0 picks a free one.
        no_browser: Only print the URL, and do not open it.

    Examples:
        actstore explore acts
        actstore explore acts --port 8765 --no-browser
    """
    from actstore.pages import serve

    worker = [sys.executable, "-P", "-m", "actstore.commands.exploring", open_store(store).location]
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
    from actstore.pages import answer_requests

    answer_requests(sys.argv[1], COMMANDS)
