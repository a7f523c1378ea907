"""The explorer as users run it: the real command, on a real store, in a real browser."""

import json
import signal
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode

import pandas as pd
import psutil
import requests

from actstore.commands.table import COMMANDS
from actstore.pages.explorer.answering import answer_to
from actstore.pages.explorer.transcript import Transcript
from tests.browsers import Map
from tests.typed import interruptible, run

HOOK = "blocks.1.hook_resid_post"


@contextmanager
def exploring(store, *options):
    """The process and the URL that it prints. Ctrl-C must end it quietly, with all its workers."""
    command = [*interruptible(), "explore", str(store), "--no-browser", *map(str, options)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        yield process, process.stdout.readline().strip()
    finally:
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in said) == (0, False), said
    assert not any(worker.is_running() for worker in workers)


def settled(page):
    page.wait_for_function("() => !document.querySelector('[aria-busy=true]')")


def visit(page, url, view, **values):
    page.goto("about:blank")
    page.goto(f"{url}#/{view}?{urlencode(values)}")
    settled(page)
    return Map(page, "shownMap")


def shown_command(page, index=-1):
    """The table that the page's command gives in a terminal."""
    return pd.DataFrame(run(page.locator("main .commands pre").nth(index).text_content().removeprefix("actstore ")))


def answer(url, view, **values):
    return json.loads(requests.post(url.replace("/?", f"/views/{view}?"), json=values).text.splitlines()[-1])


def answer_here(store, view, **values):
    """What a worker would answer, without a server."""
    return answer_to(Transcript(str(store), COMMANDS), view, values)
