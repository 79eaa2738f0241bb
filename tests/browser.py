"""Headless Chromium, and what a page did in it."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.tools import program

_QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]


@contextmanager
def chromium():
    executable = program("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        arguments = [f"--disable-{name}" for name in _QUIET]
        yield playwright.chromium.launch(executable_path=executable, args=arguments)


@dataclass
class Visit:
    page: object
    trouble: list = field(default_factory=list)
    """Requests for anything but the page itself, console messages, errors and dialogs."""


def visit(browser, path):
    page = browser.new_page(viewport={"width": 1000, "height": 800}, offline=True)
    seen, address = Visit(page), path.resolve().as_uri()
    page.on("request", lambda asked: asked.url == address or seen.trouble.append(asked.url))
    page.on("console", lambda message: seen.trouble.append(message.text))
    page.on("pageerror", seen.trouble.append)
    page.on("dialog", lambda dialog: (seen.trouble.append(dialog.message), dialog.dismiss()))
    page.goto(address)
    return seen
