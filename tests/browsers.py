"""Chromium without a GPU. A test fails if its page raises an error, or asks for anything but its own file or server."""

import base64
import io
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from PIL import Image

MARKUP = '</script><img src=x onerror="document.title=1"> &amp; {{7*7}}'
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*_QUIET, "--disable-gpu", "--disable-3d-apis"])


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def _watched(page):
    from playwright.sync_api import expect

    faults, own = [], ("file:", "data:", "http://127.0.0.1:")
    page.set_default_timeout(60_000)
    expect.set_options(timeout=60_000)
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def page(browser):
    yield from _watched(browser.new_page(viewport={"width": 1280, "height": 900}))


@pytest.fixture
def phone(browser):
    yield from _watched(browser.new_page(viewport={"width": 390, "height": 800}, has_touch=True))


def is_unclipped(page):
    """Whether the page, and everything on it that could scroll, fits the screen's width."""
    return page.evaluate(
        """[...document.querySelectorAll('html, main *, body > *')].every(one => !one.checkVisibility()
        || one.closest('.frame, .grid > *, select, input') || one.getBoundingClientRect().right <= innerWidth
        && (!one.clientWidth || one.matches('.grid, h1') || one.scrollWidth <= one.clientWidth + 1))"""
    )


def is_in_view(locator):
    """Whether its top lies on the screen, with nothing over it."""
    return locator.first.evaluate(
        """one => {
            const { left, top, width, height } = one.getClientRects()[0];
            return one.contains(document.elementFromPoint(left + width / 2, top + Math.min(height / 2, 8)));
        }"""
    )


@dataclass
class Map:
    page: Any
    script: str  # gives the page's PointMap

    def get(self, member):
        self.page.locator(".frame").first.wait_for()
        return self.page.evaluate(f"{self.script}.{member}")

    def pixel(self, index):
        """Where a point lies on the screen."""
        x, y = self.get(f"plane.pixelOf({index})")
        self.page.locator(".frame").scroll_into_view_if_needed()
        box = self.page.locator(".frame").bounding_box()
        return box["x"] + x, box["y"] + y

    def painted(self):
        """The canvas, as (height, width, RGBA)."""
        self.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        content = self.get("plane.canvas.toDataURL()").partition(",")[2]
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(content))))

    def color_at(self, index):
        painted = self.painted()
        x, y = self.get(f"plane.pixelOf({index})")
        return painted[int(y), int(x)].tolist()

    def hover(self, index):
        self.page.mouse.move(*self.pixel(index))

    def drag(self, pixels):
        self.page.mouse.move(*pixels[0])
        self.page.mouse.down()
        for pixel in pixels[1:]:
            self.page.mouse.move(*pixel, steps=4)
        self.page.mouse.up()
