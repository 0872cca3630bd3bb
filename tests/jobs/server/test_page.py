"""The page in a real Chromium."""

import io
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

import framebank
from tests.videos import SHARED, needs_shared, write_colours, write_video

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

TRICKY = '<img src=x onerror="document.title=1">'
SHOWN_COLOUR = """video => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  canvas.drawImage(video, 0, 0, 1, 1);
  return [...canvas.getImageData(0, 0, 1, 1).data].slice(0, 3).map((level) => Math.round(level / 255));
}"""
# Stops the video at the first frame that it plays, however slow the test is.
PAUSE_AT_ONCE = 'document.addEventListener("play", (event) => event.target.pause(), true)'


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    quiet.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=quiet)


@contextmanager
def served(command, browser, **options):
    server = command.start("serve", "--store", "store", "--port", 0)
    try:
        address = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line)))
        with browser.new_context(base_url=address, **options) as context:
            page, requests, errors = context.new_page(), [], []
            page.add_init_script(PAUSE_AT_ONCE)
            page.on("request", lambda request: requests.append(request.url))
            page.on("pageerror", lambda error: errors.append(error))
            yield page
        assert not errors
        assert all(url.removeprefix("blob:").startswith((address, "data:")) for url in requests)
    finally:
        server.kill()
        server.communicate()


def loaded_video(page):
    expect(page.locator("video")).to_have_js_property("readyState", 4)
    return page.locator("video")


@needs_shared
@pytest.mark.weights
@pytest.mark.usefixtures("in_process")
def test_real_clips_are_searched_shown_and_played_from_the_right_second(here, command, browser):
    framebank.extract(SHARED / "data/demo", "store", frames=3)
    hits = framebank.search("cars seen from above", "store")
    rank, chosen = next((rank, hit) for rank, hit in enumerate(hits) if hit.start > 1)
    assert hits[0].video == "cars"
    with served(command, browser) as page:
        page.goto("/")
        page.get_by_role("searchbox").fill("cars seen from above")
        page.keyboard.press("Enter")
        expect(page.locator(".card")).to_have_count(8)
        expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 384)
        assert Image.open(io.BytesIO(page.locator(".card img").first.screenshot())).entropy() > 5
        for key in ("ArrowDown", *["ArrowRight"] * rank, "Enter"):
            page.keyboard.press(key)
        assert loaded_video(page).evaluate("video => video.currentTime") == pytest.approx(chosen.start, abs=0.3)
        expect(page.locator("#player-title")).to_have_text(chosen.video)
        expect(page.locator("#strip")).to_be_visible()


@pytest.mark.usefixtures("in_process")
def test_the_whole_page_on_a_phone(here, command, browser):
    colours = [(0, 0, 255)] * 30 + [(255, 0, 0)] + [(0, 255, 0)] * 5
    for name, codec in (("old.avi", "mpeg4"), ("unplayable.mp4", "mpeg4")):
        write_video(
            f"videos/{name}", 36, rate=1, codec=codec, paint=lambda n, size: np.full((48, 64, 3), colours[n], np.uint8)
        )
    write_colours(f"videos/{TRICKY}.mp4", "yellow")
    (here / "videos/<b>broken.mp4").write_text("no video")
    framebank.extract("videos", "store", models="colour")
    Image.new("RGB", (20, 20), "yellow").save("yellow.png")
    with served(command, browser, viewport={"width": 375, "height": 700}) as page:
        names = page.locator(".card .name")
        for name in ("old", "unplayable"):
            page.goto("/?q=red")
            page.get_by_role("button", name=f"Play {name} from 0:30").click()
            assert loaded_video(page).evaluate(SHOWN_COLOUR) == [1, 0, 0]
        page.reload()
        assert loaded_video(page).evaluate(SHOWN_COLOUR) == [1, 0, 0]
        page.keyboard.press("Escape")
        expect(page).to_have_url(re.compile(r"\?q=red$"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 375

        with page.expect_download() as download:
            page.get_by_role("button", name="CSV").click()
        assert download.value.path().read_text().count("\n") == 4
        page.locator("#image").set_input_files("yellow.png")
        expect(names.first).to_have_text(TRICKY)
        page.get_by_role("button", name="More like this").nth(1).click()
        expect(page.locator("#status")).to_contain_text("more like")
        expect(page).to_have_url(re.compile(r"like=\w+&time=3"))
        expect(names).to_have_count(3)
        assert page.title() == "framebank"

        page.get_by_role("link", name="Store").click()
        expect(page.locator("#failed")).to_contain_text("<b>broken.mp4")
        expect(page.locator("#runs")).to_contain_text("x real time")
        page.get_by_role("link", name="API").click()
        expect(page.get_by_text("/api/locate")).to_be_visible()


@pytest.mark.usefixtures("in_process")
def test_the_mailable_page_stands_alone(here, command, browser):
    framebank.extract(write_colours(f"{TRICKY}.mp4", "blue", "red"), "store", models="colour")
    command("search", f"red {TRICKY}", "--store", "store", "--html", "hits.html")
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.set_content((here / "hits.html").read_text())
        expect(page.locator("h2")).to_have_text(f"red {TRICKY}")
        expect(page.locator(".name")).to_have_text(TRICKY)
        assert page.locator("img").evaluate(SHOWN_COLOUR) == [1, 0, 0]
