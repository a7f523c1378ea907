"""Headless Chromium. A test fails if its page raises an error, or asks for anything but its own file or server."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytest

MARKUP = '</script><img src=x onerror="document.title=1"> &amp; {{7*7}}'
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*_QUIET, "--enable-unsafe-swiftshader"])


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
        """[...document.querySelectorAll('html, main *, body > *')].every(one => one.closest('.frame, select, input')
        || one.getBoundingClientRect().right <= innerWidth
        && (!one.clientWidth || one.scrollWidth <= one.clientWidth + 1))"""
    )


@dataclass
class Map:
    page: Any
    script: str  # gives the page's PointMap

    def get(self, member):
        self.page.locator(".plot .main-svg").first.wait_for()
        return self.page.evaluate(f"{self.script}.{member}")

    def pixel(self, index):
        """Where a point lies on the screen."""
        x, y = self.get(f"pixels()({index})")
        self.page.locator(".frame").scroll_into_view_if_needed()
        box = self.page.locator(".plot").bounding_box()
        return box["x"] + x, box["y"] + y

    def hover(self, index):
        self.page.mouse.move(*self.pixel(index))

    def drag(self, pixels):
        self.page.mouse.move(*pixels[0])
        self.page.mouse.down()
        for pixel in pixels[1:]:
            self.page.mouse.move(*pixel, steps=4)
        self.page.mouse.up()
