import signal
import stat
import threading
import urllib.parse
from pathlib import Path

import actstore as ax


def test_the_browser_is_given_a_private_file_and_not_the_token(store, tmp_path, monkeypatch, capsys):
    seen = {}

    def browser(url):
        file = Path(urllib.parse.unquote(url.removeprefix("file://")))
        seen.update(url=url, file=file, page=file.read_text(), mode=stat.S_IMODE(file.stat().st_mode))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("webbrowser.open", browser)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        ax.explore(store)
    finally:
        signal.signal(signal.SIGINT, handler)
    printed = capsys.readouterr().out.strip()
    assert printed.partition("token=")[2] not in seen["url"]
    assert f'content="0;url={printed}"' in seen["page"]
    assert seen["mode"] == 0o600
    assert not seen["file"].exists()
