"""Words on cards, the transcript and subtitles, in a real browser."""

import io

import numpy as np
import pytest
from PIL import Image

import framebank
from tests.jobs.server.pages import (
    assert_its_second_is_heard,
    expect,
    frame_number,
    names,
    parameters,
    settled_video,
    wait_for,
)
from tests.transcripts import write_words
from tests.videos import ffmpeg, needs_ffmpeg, write_clock, write_colours

pytestmark = pytest.mark.usefixtures("here", "in_process")

MARKUP = "😀😀 <b>levee</b> &amp; -->\n\n<img src=x onerror=alert(1)>"
# The lines are so short that the video would pass several before it could be paused.
NEVER_PLAY = "window.reallyPlay = HTMLMediaElement.prototype.play; HTMLMediaElement.prototype.play = async () => {}"
CUES = "[...document.querySelector('track').track.activeCues ?? []].map((cue) => cue.getCueAsHTML().textContent)"


def seek(page, seconds):
    page.locator("video").evaluate("(video, seconds) => { video.currentTime = seconds; }", seconds)
    return settled_video(page, seconds)


def white_pixels(video):
    return int((np.asarray(Image.open(io.BytesIO(video.screenshot())).convert("L")) > 250).sum())


def assert_subtitle(page, text):
    wait_for(page, f"{CUES}.join() === {text!r}")


def test_words_are_found_read_and_followed(visit, here):
    framebank.extract(write_colours("talk.mp4", *["red"] * 50), "store", model="colour")
    page = visit(viewport={"width": 390, "height": 844})
    page.add_init_script(NEVER_PLAY)
    page.goto("/?q=red")
    expect(names(page)).to_have_text(["talk"])
    expect(page.locator("#said, #written, #words").locator("visible=true")).to_have_count(0)

    speech = [(number / 200, (number + 1) / 200, f"line {number}") for number in range(10_000)]
    speech[8000] = (40, 40.005, MARKUP)
    write_words("store", "speech", {"talk": speech})
    write_words("store", "subtitles", {"talk": [(1, 3, MARKUP, None, "en"), (5, 7, "وصل الفيضان اليوم", None, "ar")]})
    page.goto("/")
    expect(page.locator("#written")).to_be_hidden()
    page.locator("#said").fill("line 6000")
    page.locator("#said").press("Enter")
    expect(page.locator("#results .passage")).to_have_text("Speech, 0:30.0 line 6000")
    assert parameters(page) == {"said": "line 6000"}
    page.locator("#results .passage").click()
    video, current = settled_video(page, 30), page.locator(".line[aria-current]")
    expect(page.locator("#transcript-status")).to_contain_text("10,000 lines")
    expect(current).to_have_text("0:30.0 line 6000")
    expect(current.locator("mark")).to_have_text(["line", "6000"])
    expect(current).to_be_in_viewport(ratio=0.99)

    # It follows until the visitor scrolls away, and again when asked to.
    video.evaluate("video => reallyPlay.call(video)")
    wait_for(page, "document.querySelector('video').currentTime > 30.5")
    expect(current).to_be_in_viewport()
    page.locator("#lines").hover()
    page.mouse.wheel(0, -3000)
    expect(page.locator("#follow")).to_be_visible()
    later = video.evaluate("video => video.currentTime") + 0.6
    wait_for(page, f"document.querySelector('video').currentTime > {later}")
    expect(current).not_to_be_in_viewport()
    video.evaluate("video => video.pause()")
    page.locator("#follow").click()
    expect(current).to_be_in_viewport(ratio=0.99)
    for key in ("Home", "PageDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(current).to_have_text("0:00.0 line 11")
    assert video.evaluate("video => video.currentTime") == pytest.approx(0.055, abs=0.001)

    page.goto("/?said=levee&play=talk&at=2&track=subtitles.en")
    expect(page.locator("#results mark, #lines mark")).to_have_text(["levee"] * 2)
    assert page.locator(".line .words").text_content() == MARKUP
    expect(page.locator(".words :not(mark)")).to_have_count(0)
    assert_subtitle(page, " ".join(MARKUP.split()))
    page.locator("#track").select_option(label="Subtitles: Arabic")
    expect(page.locator(".line .words")).to_have_css("direction", "rtl")
    assert parameters(page)["track"] == "subtitles.ar"
    page.locator(".line").click()
    assert_subtitle(page, "وصل الفيضان اليوم")
    assert not page.locator("#player").evaluate("player => player.scrollWidth > player.clientWidth")

    (here / "talk.mp4").unlink()
    page.reload()
    expect(page.locator("#player-status.error")).to_contain_text("relocate")
    expect(page.locator(".line")).to_have_count(1)


@needs_ffmpeg
def test_subtitles_are_in_step_in_converted_videos_and_sound_files(visit, here):
    clock = write_clock("clock.mov", 14, "-c:a", "pcm_s16le")
    (here / "media").mkdir()
    # The pictures begin 3 s after the sound, and end 2 s before it. The container's clock begins at 100 s.
    late = [
        "-itsoffset",
        3,
        "-t",
        9,
        "-i",
        clock,
        "-i",
        clock,
        "-map",
        "0:v",
        "-map",
        "1:a",
        "-fps_mode",
        "passthrough",
    ]
    ffmpeg(*late, "-output_ts_offset", 100, "-c:v", "libx264", "-c:a", "mp2", "media/late.ts")
    for name in ("converted.mp3", "direct.wav"):
        ffmpeg("-i", clock, "-vn", f"media/{name}")
    ffmpeg("-i", clock, "-c:a", "aac", "media/part.mp4")
    cues = "".join(f"{n + 1}\n00:00:{n:02},000 --> 00:00:{n:02},900\nsecond {n}\n\n" for n in range(14))
    for name in ("late", "converted", "direct", "part"):
        (here / f"media/{name}.srt").write_text(cues)
    rows = "late,media/late.ts,,\nconverted,media/converted.mp3,,\ndirect,media/direct.wav,,\npart,media/part.mp4,8,14"
    (here / "list.csv").write_text(f"id,path,start,end\n{rows}\n")
    framebank.extract("list.csv", "store", text="subtitles")
    page = visit()
    page.add_init_script(NEVER_PLAY)
    page.goto('/?said="second 9"')
    expect(names(page)).to_have_count(4)
    expect(page.locator("#results .like:visible, #choose-image:visible, #model:visible")).to_have_count(0)
    for name, frame in {"late": 65, "part": 95, "converted": None, "direct": None}.items():
        card = page.locator("#results .card", has=page.get_by_title(name, exact=True))
        expect(card.locator("img")).not_to_have_js_property("naturalWidth", 0)
        card.locator(".picture").click()
        video = settled_video(page, 9)
        seek(page, 9.55)
        assert_subtitle(page, "second 9")
        expect(page.locator(".line[aria-current]")).to_contain_text("second 9")
        assert frame is None or frame_number(video) == pytest.approx(frame, abs=1)
        if frame is None:
            # An active cue need not be seen: it could lie under the drawing or the controls.
            with_subtitle = white_pixels(video)
            page.locator("#subtitles").uncheck()
            assert with_subtitle > white_pixels(video) + 20
            page.locator("#subtitles").check()
        video.evaluate("video => { video.play = reallyPlay; }")
        assert_its_second_is_heard(video)
        video.evaluate("video => { delete video.play; }")
        seek(page, 13.4)
        assert_subtitle(page, "second 13")
        page.get_by_role("button", name="Close").click()
        wait_for(page, "!location.search.includes('play')")
