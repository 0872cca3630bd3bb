"""The player in a real browser."""

import os
import re
import shutil
import threading

import av
import pytest

import framebank
from framebank.jobs.server import media
from tests.jobs.server.pages import (
    BLUE,
    GREEN,
    PAUSE_AT_ONCE,
    RED,
    assert_its_second_is_heard,
    colour_of,
    downloaded,
    expect,
    frame_number,
    parameters,
    search,
    settled_video,
    wait_for,
)
from tests.videos import needs_ffmpeg, write_clock, write_colours, write_video

pytestmark = pytest.mark.usefixtures("here", "in_process")

RATE = 10
# Resolves to the stalls and the times of the frames shown, while the video plays up to a time.
WATCH = """(video, until) => new Promise((resolve) => {
  const [stalls, times] = [[], []];
  video.addEventListener("waiting", () => stalls.push(video.currentTime));
  video.addEventListener("emptied", () => stalls.push(video.currentTime));
  video.requestVideoFrameCallback(function shown(_, { mediaTime }) {
    times.push(mediaTime);
    if (mediaTime < until) return video.requestVideoFrameCallback(shown);
    video.pause();
    resolve([stalls, times]);
  });
  video.play();
})"""


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    path = tmp_path_factory.mktemp("videos") / "clock.avi"
    return write_clock(path, 70, "-c:v", "mpeg4", "-c:a", "libmp3lame", rate=RATE)


def paused_page(visit):
    page = visit()
    page.add_init_script(PAUSE_AT_ONCE.replace("true)", "{ capture: true, once: true })"))
    return page


def click_strip(page, seconds, duration=70):
    strip = page.locator("#scores")
    expect(strip).to_be_visible()
    strip.click(position={"x": strip.bounding_box()["width"] * seconds / duration, "y": 20})


@needs_ffmpeg
def test_a_converted_video_behaves_as_one_video(visit, clock):
    framebank.extract(clock, "store", model="colour")
    page = paused_page(visit)
    page.goto("/?q=red&play=clock&at=19")
    video = settled_video(page, 19)
    assert video.evaluate("video => video.duration") == pytest.approx(70, abs=0.2)

    # Pieces meet at 20 and at 24 s. They are fetched ahead, and join into one range.
    wait_for(
        page, "(({ buffered }) => buffered.start(0) < 19 && buffered.end(0) > 25)(document.querySelector('video'))"
    )
    stalls, times = video.evaluate(WATCH, 24.5)
    assert stalls == []
    assert times == sorted(times)
    assert any(19.5 < time < 20.5 for time in times) and any(23.5 < time < 24.5 for time in times)
    assert frame_number(video) == pytest.approx(RATE * video.evaluate("video => video.currentTime"), abs=2)

    for seconds in (55.2, 7.2):
        click_strip(page, seconds)
        assert frame_number(settled_video(page, seconds)) == pytest.approx(RATE * seconds, abs=3)
        expect(video).to_have_js_property("paused", True)
        assert_its_second_is_heard(video)

    video.evaluate("video => { video.currentTime = 69.7; return video.play(); }")
    expect(video).to_have_js_property("ended", True)
    video.evaluate("async video => { await video.play(); video.pause(); }")
    assert frame_number(settled_video(page, 0)) < 5


@needs_ffmpeg
@pytest.mark.parametrize("slow_segment", [0, 15], ids=["before the first segment", "while playing"])
def test_the_last_seek_wins_over_one_that_is_still_converting(visit, clock, monkeypatch, slow_segment):
    framebank.extract(clock, "store", model="colour")
    is_asked, may_go, segment = threading.Event(), threading.Event(), media.Media.segment

    def held(self, file, number):
        if number == slow_segment:
            is_asked.set()
            may_go.wait(30)
        return segment(self, file, number)

    monkeypatch.setattr(media.Media, "segment", held)
    page = paused_page(visit)
    page.goto("/?q=red&play=clock&at=1")
    if slow_segment:
        settled_video(page, 1)
    else:
        assert is_asked.wait(30)  # after an earlier seek, the first segment would never be asked for
    click_strip(page, 61)
    assert is_asked.wait(30)
    click_strip(page, 15)
    may_go.set()
    video = settled_video(page, 15)
    page.wait_for_timeout(500)
    assert frame_number(video) == pytest.approx(150, abs=5)


@needs_ffmpeg
def test_sound_that_browsers_lack_or_that_follows_a_seek_is_heard(visit):
    codecs = {"mpg.mpg": "mp2", "vob.vob": "ac3", "mkv.mkv": "eac3", "mp4.mp4": "ac3", "plain.mp4": "aac"}
    for name, codec in codecs.items():
        write_clock(f"videos/{name}", 7, "-c:a", codec, rate=25)
    framebank.extract("videos", "store", model="colour")
    page = paused_page(visit)
    for name in codecs:
        page.goto(f"/?play={name[:-4]}&at=5")
        video = settled_video(page, 5)
        assert ("api/video" in video.evaluate("video => video.src")) == (name == "plain.mp4")
        assert_its_second_is_heard(video)


@needs_ffmpeg
def test_a_stream_says_why_it_failed_and_goes_on_afterwards(visit, clock, here):
    framebank.extract(shutil.copy2(clock, "clock.avi"), "store", model="colour")
    page = paused_page(visit)
    page.goto("/?q=red&play=clock&at=1")
    settled_video(page, 1)
    (here / "clock.avi").rename("away")
    click_strip(page, 66)
    expect(page.locator("#player-status")).to_contain_text("If it has moved, run `framebank relocate`")
    (here / "away").rename("clock.avi")
    click_strip(page, 61)
    assert frame_number(settled_video(page, 61)) == pytest.approx(610, abs=5)


def test_a_video_whose_codec_the_browser_lacks_is_converted(visit):
    framebank.extract(write_video("v.mp4", 100, codec="mpeg4"), "store", model="colour")
    page = paused_page(visit)
    page.goto("/?play=v&at=6")
    assert frame_number(settled_video(page, 6)) == pytest.approx(60, abs=3)


def test_without_hls_js_the_browser_plays_the_stream_itself_or_says_that_it_cannot(visit):
    framebank.extract(write_video("v.avi", 100, codec="mpeg4"), "store", model="colour")
    page = paused_page(visit)
    page.route("**/hls.js", lambda route: route.fulfill(status=404, content_type="text/javascript"))
    page.goto("/?play=v&at=6")
    if page.evaluate("new Audio().canPlayType('application/vnd.apple.mpegurl')"):
        assert frame_number(settled_video(page, 6)) == pytest.approx(60, abs=3)
    else:
        expect(page.locator("#player-status")).to_contain_text("this browser cannot play the stream")


def test_a_replaced_video_never_shows_its_old_content(visit):
    def stored(colour):
        os.utime(write_colours("v.mp4", colour), (1e9 + len(colour), 1e9 + len(colour)))
        framebank.extract("v.mp4", "store", model="colour")

    stored("red")
    page = visit()
    page.add_init_script(PAUSE_AT_ONCE)
    page.goto("/?q=red+green")
    picture = page.locator("#results .picture")
    picture.click()
    assert colour_of(settled_video(page)) == RED
    page.keyboard.press("Escape")

    stored("green")
    picture.click()
    expect(page.locator("#player-status")).to_contain_text("has been replaced since this hit was made. Search again")
    page.keyboard.press("Escape")
    wait_for(page, "!location.search.includes('play')")
    page.reload()
    assert colour_of(picture.locator("img")) == GREEN
    picture.click()
    assert colour_of(settled_video(page)) == GREEN


def test_a_card_on_screen_follows_a_move_and_a_removal(visit, here):
    write_colours("videos/moved.mp4", "red")
    write_colours("videos/removed.mp4", "blue")
    framebank.extract("videos", "store", model="colour")
    page = paused_page(visit)
    page.goto("/?q=red")
    expect(page.locator("#results .card")).to_have_count(2)
    (here / "videos").rename("elsewhere")
    framebank.extract("elsewhere", "store")
    framebank.remove("store", ["removed"])
    page.get_by_role("button", name="Play moved").click()
    assert colour_of(settled_video(page)) == RED
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Play removed").click()
    expect(page.locator("#player-status")).to_contain_text(
        "has no video 'removed'. If it has been removed, search again"
    )
    expect(page.locator("video")).to_have_js_property("readyState", 0)


def test_a_sparsely_sampled_hit_opens_on_its_thumbnail_and_only_the_backdrop_closes_it(visit):
    framebank.extract(write_colours("v.mp4", *["blue"] * 5, "red", *["blue"] * 16), "store", model="colour", frames=2)
    page = paused_page(visit)
    page.goto("/?q=red")
    assert colour_of(page.locator("#results img")) == RED
    page.locator("#results .picture").click()
    assert colour_of(settled_video(page, 5.5)) == RED
    expect(page.locator("#scores")).to_be_visible()
    strip = page.locator("#scores").bounding_box()
    page.mouse.click(strip["x"] - 3, strip["y"] + 10)
    expect(page.locator("#player")).to_be_visible()
    page.mouse.click(3, 300)
    expect(page.locator("#player")).to_be_hidden()
    wait_for(page, "location.search == '?q=red'")


@pytest.mark.parametrize("press", ["click", "tap"])
def test_close_closes_the_player(visit, press):
    framebank.extract(write_colours("v.mp4", *["red"] * 30), "store", model="colour")
    page = visit(has_touch=press == "tap")
    page.goto("/?q=red")
    page.locator("#results .picture").click()
    video = settled_video(page)
    getattr(page.get_by_role("button", name="Close"), press)()
    expect(page.locator("#player")).to_be_hidden()
    expect(video).to_have_js_property("paused", True)
    wait_for(page, "location.search == '?q=red'")


def test_every_moment_is_on_the_strips_and_has_a_card_and_a_clip(visit, downloads):
    colours = ["blue"] * 36
    colours[4:8] = colours[16:20] = colours[28:32] = ["red"] * 4
    colours[20:24] = ["green"] * 4
    framebank.extract(write_colours("v.mp4", *colours), "store", model="colour")
    page = paused_page(visit)
    page.goto("/?q=red")
    marks = page.locator("#results .mark")
    expect(marks).to_have_count(3)
    expect(page.locator("#results .count")).to_have_text("3 moments")
    expect(page.locator("#results .clip")).to_have_attribute("title", re.compile(r"0:(04|16|28).0 to 0:(08|20|32).0"))
    marks.nth(1).click()
    assert colour_of(settled_video(page, 16)) == RED
    expect(page.locator("#strip .mark")).to_have_count(3)
    expect(page.locator("#moments .span")).to_have_text(["0:04.0 to 0:08.0", "0:16.0 to 0:20.0", "0:28.0 to 0:32.0"])
    with av.open(str(downloaded(downloads, page.locator("#moments .clip").last))) as clip:
        assert clip.duration / av.time_base == pytest.approx(4, abs=0.1)
        assert {frame.to_ndarray(format="rgb24")[0, 0].argmax() for frame in clip.decode()} == {0}
    page.locator("#moments .picture").last.click()
    wait_for(page, "document.querySelector('video').currentTime >= 28")
    page.keyboard.press("Escape")

    page.locator("#then").fill("green")
    page.locator("#within").fill("1")
    search(page, "red")
    expect(page.locator("#results .span").first).to_have_text("0:16.0 to 0:24.0")
    assert parameters(page) == {"q": "red", "then": "green", "within": "1"}
    expect(page.locator("#show")).to_have_value("moments")
    expect(page.locator("#download-trec")).to_be_disabled()
    page.locator("#then").fill("")
    page.locator("#q").fill("blue")
    page.locator("#q").press("Enter")
    page.locator("#show").select_option("moments")
    expect(page.locator("#status")).to_contain_text("moments for “blue”")
    assert colour_of(page.locator("#results img").nth(3)) == BLUE
