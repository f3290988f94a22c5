"""Headless Chromium that reaches nothing but this machine."""

import re
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import Page, sync_playwright

from tests.search.commands import free_port, started, wait_for, yolosweep

_PROGRAM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_TIMEOUT_MS = 90_000

needs_chromium = pytest.mark.skipif(_PROGRAM is None, reason="needs chromium on PATH")


@dataclass
class Tab:
    page: Page
    requests: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    """The requests that would have left this machine."""
    errors: list[str] = field(default_factory=list)
    """What the console showed, uncaught exceptions, and dialogs that a script opened."""


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=_PROGRAM, args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def new_tab(browser, width=1280, height=900, **options):
    context = browser.new_context(viewport={"width": width, "height": height}, service_workers="block", **options)
    context.set_default_timeout(_TIMEOUT_MS)
    tab = Tab(context.new_page())

    def guard(route):
        url = urlsplit(route.request.url)
        tab.requests.append(route.request.url)
        if url.scheme == "file" or url.hostname == "127.0.0.1":
            route.continue_()
        else:
            tab.refused.append(route.request.url)
            route.abort()

    context.route("**/*", guard)
    tab.page.on("console", lambda message: message.type == "error" and tab.errors.append(message.text))
    tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
    tab.page.on("dialog", lambda dialog: (tab.errors.append(f"dialog: {dialog.message}"), dialog.dismiss()))
    try:
        yield tab
    finally:
        context.close()


def open_report(tab, folder):
    """Returns once every chart is drawn."""
    tab.page.goto((folder / "report.html").absolute().as_uri())
    tab.page.wait_for_selector("body[data-drawn]")
    return tab.page


@contextmanager
def mlflow_ui(folder, work, *options):
    """Runs `yolosweep ui` on the sweep in `folder`, and yields the link that it prints, as soon as it does."""
    with started(yolosweep("ui", folder, "--port", free_port(), *options), work) as command:
        wait_for(lambda: "Ctrl-C" in command.output or command.process.poll() is not None)
        assert command.output.startswith("Open "), command.output
        yield re.search(r"Open (\S+)", command.output)[1]
