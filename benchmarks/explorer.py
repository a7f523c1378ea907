"""How fast the explorer answers and draws, in Chromium without a GPU: `python -m benchmarks.explorer`."""

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from benchmarks import measuring, synthetic

VIEWS = {
    "Overview": "overview",
    "Map of texts": "map?dataset=stories",
    "Map of 2,000 tokens": "map?dataset=stories&unit=token",
    "Read, at 12 layers": "read?dataset=stories&sequence=2",
    "Read, with a token's logit lens": "read?dataset=stories&sequence=2&position=9",
    "Top examples": "top?dataset=stories",
    "A vector's tokens": "vectors",
}

OPEN_VIEW = """async (place) => {
    const start = performance.now();
    history.pushState(null, "", `#/${place}`);
    await render();
    do await new Promise(requestAnimationFrame); while (document.querySelector("[aria-busy=true]"));
    if (document.querySelector(".error")) throw new Error(document.querySelector(".error").textContent);
    return (performance.now() - start) / 1000;
}"""
_FRAMES_A_SECOND = """async () => {
    const { plane } = shownMap, [left, top] = plane.middle, start = performance.now();
    for (let frame = 0; frame < 60; frame++) {
        plane.move([left, top], [left + (frame < 30 ? 3 : -3), top], frame < 30 ? 0.99 : 1.01);
        await new Promise(requestAnimationFrame);
    }
    return 60000 / (performance.now() - start);
}"""
_SECONDS_OF = """async (state) => {
    const start = performance.now();
    await shownMap.narrow(state);
    return (performance.now() - start) / 1000;
}"""


@contextmanager
def exploring(store: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "actstore", "explore", str(store), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        assert server.stdout
        try:
            yield server.stdout.readline().strip()
        finally:
            server.send_signal(signal.SIGTERM)


def seconds_to_open(page: Page, url: str, place: str, rounds: int) -> str:
    """The page is loaded anew for each round, so it remembers nothing. The first round only warms the server."""
    seconds = []
    for _ in range(rounds + 1):
        page.goto("about:blank")
        page.goto(f"{url}#/steer")
        page.locator("main[aria-busy=false]").wait_for(timeout=0)
        seconds.append(page.evaluate(OPEN_VIEW, place))
    return measuring.spread(seconds[1:], ".2f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo", type=Path, help="the folder that `actstore demo` wrote. Default: run the demo")
    parser.add_argument("--points", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        demo = options.demo or Path(folder, "demo")
        if options.demo is None:
            measuring.actstore("demo", demo)
        quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page(viewport={"width": 1920, "height": 1080})

        print("| on the demo's store | seconds |\n|---|---|")
        with exploring(demo / "acts") as url:
            for name, place in VIEWS.items():
                print(f"| {name} | {seconds_to_open(page, url, place, options.rounds)} |", flush=True)

        print(f"\n| a PCA map of {options.points:,} tokens of width 768 | |\n|---|---|")
        synthetic.make_store(Path(folder, "large"), rows=options.points * 11 // 10)
        with exploring(Path(folder, "large")) as url:
            place = f"map?unit=token&sample={options.points}"
            print(f"| seconds to open | {seconds_to_open(page, url, place, min(options.rounds, 2))} |")
            rates = [page.evaluate(_FRAMES_A_SECOND) for _ in range(options.rounds)]
            print(f"| frames a second while it pans and zooms | {measuring.spread(rates)} |")
            regions = [[0, 0, side, 0, side, side, 0, side] for side in range(1, options.rounds + 1)]
            seconds = [page.evaluate(_SECONDS_OF, {"region": region}) for region in regions]
            print(f"| seconds to select a region and list its texts | {measuring.spread(seconds, '.2f')} |")


if __name__ == "__main__":
    main()
