"""Reading what a page shows and plays."""

from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest

from tests.videos import numbers_in, second_in

expect = pytest.importorskip("playwright.sync_api").expect

RED, GREEN, BLUE = [1, 0, 0], [0, 1, 0], [0, 0, 1]
# Stops the video at the first frame that it plays, however slow the test is.
PAUSE_AT_ONCE = 'document.addEventListener("play", (event) => event.target.pause(), true)'
# Has the page look for changes every tenth of a second, and not every five.
WITHOUT_WAITS = """for (const name of ["setInterval", "setTimeout"]) {
  const schedule = window[name];
  window[name] = (work, delay, ...rest) => schedule(work, delay === 5000 ? 100 : delay, ...rest);
}"""
_TRIES, _PAUSE_MILLISECONDS = 1500, 20
_PIXELS = """picture => {
  const canvas = new OffscreenCanvas(64, 48).getContext("2d");
  canvas.drawImage(picture, 0, 0, 64, 48);
  return [...canvas.getImageData(0, 0, 64, 48).data];
}"""
# Resolves to a tenth of a second of what the video plays, after it has played for a while, and to its time then.
_LISTEN = """async video => {
  if (!window.analyser) {
    const context = new AudioContext({ sampleRate: 48000 });
    window.analyser = new AnalyserNode(context, { fftSize: 4096 });
    context.createMediaElementSource(video).connect(analyser).connect(context.destination);
  }
  const began = video.currentTime;
  await video.play();
  const samples = new Float32Array(4096);
  const isAudible = () => samples.some((sample) => sample > 0.2);
  while (video.currentTime < began + (isAudible() ? 0.4 : 1.5)) {
    await new Promise((resolve) => setTimeout(resolve, 10));
    analyser.getFloatTimeDomainData(samples);
  }
  video.pause();
  return [[...samples], video.currentTime];
}"""


def wait_for(page, condition):
    """Wait until an expression is true. The page's security policy forbids Playwright's own way."""
    for _ in range(_TRIES):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(_PAUSE_MILLISECONDS)
    raise AssertionError(f"it never became true: {condition}")


def parameters(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).query))


def names(page):
    return page.locator("#results .name")


def search(page, text):
    page.locator("#q").fill(text)
    page.locator("#q").press("Enter")


def downloaded(folder, button):
    """Press a button, and return the file that it saves. Playwright hears of no downloads from a stock Firefox."""
    before = set(folder.iterdir())
    button.click()
    for _ in range(_TRIES):
        new = set(folder.iterdir()) - before
        if new and all(path.suffix not in (".part", ".crdownload") and path.stat().st_size for path in new):
            return new.pop()
        button.page.wait_for_timeout(_PAUSE_MILLISECONDS)
    raise AssertionError("nothing was downloaded")


def settled_video(page, seconds=None):
    """Return the video element, once it shows a frame, and that of a given time."""
    is_there = "true" if seconds is None else f"Math.abs(video.currentTime - {seconds}) < 0.5"
    wait_for(page, f"(video => video.readyState >= 3 && !video.seeking && {is_there})(document.querySelector('video'))")
    return page.locator("video")


def _pixels(picture):
    return np.reshape(picture.evaluate(_PIXELS), (48, 64, 4))[..., :3]


def colour_of(picture):
    """Of an image or a video."""
    expect(picture).not_to_have_js_property("naturalWidth", 0)
    return np.round(_pixels(picture).mean((0, 1)) / 255).tolist()


def frame_number(picture):
    expect(picture).not_to_have_js_property("naturalWidth", 0)
    return numbers_in(_pixels(picture)[6::12, 8::16, 1] > 127)[0]


def assert_its_second_is_heard(video):
    samples, seconds = video.evaluate(_LISTEN)
    heard = second_in(np.array(samples))
    assert heard is not None
    assert heard - 0.3 <= seconds <= heard + 1.5
