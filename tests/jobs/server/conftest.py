"""A real browser, and a server for it in this process."""

import os
import shutil
import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest
import uvicorn

import framebank
from framebank.jobs.server import served

QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--autoplay-policy=no-user-gesture-required",
]
AUTOPLAY = {"media.autoplay.default": 0, "media.autoplay.block-webaudio": False}


@pytest.fixture(autouse=True)
def refreshing_at_once(monkeypatch):
    monkeypatch.setattr(served, "REFRESH_SECONDS", 0)


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(downloads):
    """Chromium, or the Firefox at FRAMEBANK_TEST_FIREFOX."""
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        if path := os.environ.get("FRAMEBANK_TEST_FIREFOX"):
            options = {"channel": "moz-firefox", "firefox_user_prefs": AUTOPLAY}
            yield driver.firefox.launch(executable_path=path, downloads_path=downloads, **options)
        elif path := shutil.which("chromium") or shutil.which("chromium-browser"):
            yield driver.chromium.launch(executable_path=path, downloads_path=downloads, args=QUIET_CHROMIUM)
        else:
            pytest.skip("Chromium is not installed")


@contextmanager
def running(app):
    """Yield the address of an app that is served on a free port, and a function that stops it."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()

        def stop():
            server.should_exit = True
            thread.join()

        try:
            yield address, stop
        finally:
            stop()


@pytest.fixture
def visit(browser, here, in_process):
    """Give a function that serves a store and opens a page on it, which must ask no other host and never throw."""
    requests, errors = [], []
    with ExitStack() as stack:

        def opened(store="store", viewport=None, has_touch=False, **options):
            address, stop = stack.enter_context(running(framebank.create_app(store, **options)))
            context = browser.new_context(base_url=address, viewport=viewport, has_touch=has_touch)
            page = stack.enter_context(context).new_page()
            page.on("request", lambda request: requests.append((request.url, address)))
            page.on("pageerror", lambda error: errors.append(error))
            page.stop_server = stop
            return page

        yield opened
    assert not errors
    assert all(url.removeprefix("blob:").startswith((address, "data:")) for url, address in requests)
