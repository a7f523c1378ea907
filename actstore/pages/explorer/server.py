"""The explorer's web server. It listens on loopback, and answers only requests that its own page could have made."""

import asyncio
import json
import os
import secrets
import tempfile
import webbrowser
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager, nullcontext, suppress
from importlib.resources import files
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from actstore.errors import UsageError, flag
from actstore.pages.explorer.workers import Workers
from actstore.plots import map_script

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")  # with any port, since an SSH tunnel may change it
_SCRIPTS = (
    *("requests.js", "writes.js", "forms.js", "choices.js", "overview.js", "mapping.js", "labelling.js"),
    *("shading.js", "reading.js", "ranking.js", "features.js", "vectors.js", "steering.js", "main.js"),
)
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_MOST_BYTES = 64 << 20  # of a request, which may list a million points


async def serve(worker_command: Sequence[str], port: int, open_browser: bool) -> None:
    """Serve until cancelled. The command starts a process that runs `answer_requests`."""
    token = secrets.token_urlsafe(24)
    async with aclosing(Workers(worker_command)) as workers:
        await workers.warm_up()
        runner = web.AppRunner(_application(workers, token), handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, "127.0.0.1", port).start()
            except OSError as error:
                raise UsageError(
                    f"Cannot listen on port {port}: {error.strerror}. Choose another with {flag('port')}, or leave it "
                    "out."
                ) from None
            url = f"http://127.0.0.1:{runner.addresses[0][1]}/?token={token}"
            print(url, flush=True)
            with _page_leading_to(url) if open_browser else nullcontext() as page:
                if page is not None:
                    await asyncio.to_thread(webbrowser.open, page)
                await asyncio.Event().wait()
        finally:
            await runner.cleanup()


@contextmanager
def _page_leading_to(url: str) -> Iterator[str]:
    """The URL of a file that only this user can read. Every user can read a browser's command line."""
    # A browser from Snap or Flatpak sees neither /tmp nor hidden folders, but it sees the home folder.
    folder = Path.home() if os.access(Path.home(), os.W_OK) else None
    with tempfile.NamedTemporaryFile("w", prefix="actstore-explorer-", suffix=".html", dir=folder) as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={url}"><a href="{url}">Open actstore</a>')
        file.flush()
        yield Path(file.name).as_uri()


def _application(workers: Workers, token: str) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        """Another site can make a browser send requests here, also under a name of its own that resolves to us."""
        host = request.headers.get("Host", "")
        name, _, port = host.rpartition(":")
        if host not in _LOOPBACK and not (name in _LOOPBACK and port.isdigit()):
            raise web.HTTPForbidden(text="The explorer answers only to 127.0.0.1 and localhost. Use an SSH tunnel.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="The explorer answers only its own page.")
        if not secrets.compare_digest(request.query.get("token", "").encode(errors="replace"), token.encode()):
            raise web.HTTPForbidden(text="The token is missing or old. Open the URL that `actstore explore` printed.")
        return await handler(request)

    async def view(request: web.Request) -> web.StreamResponse:
        """Lines of JSON: any number that give progress, and then the answer or an error. Hanging up cancels it."""
        try:
            asked = json.dumps({"view": request.match_info["view"], "values": dict(await request.json())})
        except (ValueError, TypeError, RecursionError):
            raise web.HTTPBadRequest(text="The body must be a JSON object.") from None
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        async with aclosing(workers.ask(asked.encode())) as lines:
            with suppress(ConnectionError):
                async for line in lines:
                    await response.write(line)
        return response

    def constant(content: str, kind: str) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            return web.Response(text=content, content_type=kind)

        return handler

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    style = (files("actstore.plots") / "templates/page.css").read_text(encoding="utf-8") + _static("explorer.css")
    application = web.Application(middlewares=[guard], client_max_size=_MOST_BYTES)
    application.on_response_prepare.append(add_headers)
    application.add_routes(
        [
            web.get("/", constant(_static("index.html").replace("{token}", token), "text/html")),
            web.get("/explorer.js", constant("\n".join([map_script(), *map(_static, _SCRIPTS)]), "text/javascript")),
            web.get("/explorer.css", constant(style, "text/css")),
            web.post("/views/{view}", view),
        ]
    )
    return application


def _static(name: str) -> str:
    return (files("actstore.pages.explorer") / "static" / name).read_text(encoding="utf-8")
