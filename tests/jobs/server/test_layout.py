"""What must be on screen, and whole, on a phone and on a laptop."""

import numpy as np
import pytest

import framebank
from tests.jobs.server.pages import PAUSE_AT_ONCE, expect, names, settled_video, wait_for
from tests.stores import fill
from tests.videos import ffmpeg, needs_ffmpeg, write_colours

pytestmark = pytest.mark.usefixtures("here", "in_process")

PHONE, LAPTOP = {"width": 390, "height": 844}, {"width": 1280, "height": 800}
on_both = pytest.mark.parametrize("viewport", [PHONE, LAPTOP], ids=["phone", "laptop"])
# For each line of text in an element: whether it is wholly inside its box, and whether it is wholly below.
LINES = """list => {
  const { bottom } = list.getBoundingClientRect();
  return [...list.querySelectorAll("dt, dd > *")].flatMap((part) => {
    const range = new Range();
    range.selectNodeContents(part);
    return [...range.getClientRects()].map((line) => [line.bottom <= bottom + 0.5, line.top >= bottom - 0.5]);
  });
}"""


def assert_whole_on_screen(elements):
    expect(elements.first).to_be_visible()
    for element in elements.all():
        expect(element).to_be_in_viewport(ratio=0.99, timeout=5000)


def scrolls_sideways(element):
    return element.evaluate("element => element.scrollWidth > element.clientWidth")


def test_every_choice_is_on_a_phones_first_screen(visit):
    fill("store", "colour", {"a": [[1, 0, 0]]})
    fill("store", "colour", {"b": [[1, 0, 0]]}, imported=True)
    page = visit(viewport=PHONE)
    page.goto("/?q=red")
    expect(names(page)).to_have_count(2)
    assert_whole_on_screen(page.locator("#choices :is(select, input, button):visible, #results .card"))
    expect(page.locator("#choices :is(select, input, button):visible")).to_have_count(7)


@on_both
def test_metadata_is_cut_between_lines_and_lets_the_wheel_through(visit, here, viewport):
    write_colours("v.mp4", "red")
    header, long_text = ",".join(f"c{number}" for number in range(6)), "many words " * 9
    (here / "list.csv").write_text(f"path,{header},story\nv.mp4,1,{long_text},3,4,5,6,{long_text * 3}\n")
    framebank.extract("list.csv", "store", model="colour")
    fill("store", "colour", {f"v{number}": [[1, 1, 0]] for number in range(20)})
    page = visit(viewport=viewport)
    page.goto("/?q=red")
    metadata = page.locator("#results .metadata").first
    expect(page.get_by_role("button", name="Show all")).to_have_count(1)
    assert {tuple(line) for line in metadata.evaluate(LINES)} == {(True, False), (False, True)}
    metadata.hover()
    page.mouse.wheel(0, 50)
    wait_for(page, "scrollY > 0")
    assert metadata.evaluate("list => list.scrollTop") == 0
    page.get_by_role("button", name="Show all").click()
    assert all(is_inside for is_inside, _ in metadata.evaluate(LINES))


@on_both
def test_long_names_leave_the_duplicates_columns_in_view(visit, viewport):
    rows = np.random.default_rng(0).normal(size=(20, 64))
    fill("store", "words", {"w" * 110: rows, "p" * 110: rows[5:15]})
    page = visit(viewport=viewport)
    page.goto("/?view=store")
    expect(page.locator("#duplicates a")).to_have_count(2)
    assert not scrolls_sideways(page.locator(".scrolls:has(#duplicates)"))


@needs_ffmpeg
@on_both
def test_the_playhead_stays_on_the_strip_where_the_sound_outlasts_the_picture(visit, viewport):
    ffmpeg("-i", write_colours("mute.mp4", "red", "blue"), "-f", "lavfi", "-i", "sine=d=12", "-c:v", "copy", "v.mp4")
    framebank.extract("v.mp4", "store", model="colour")
    page = visit(viewport=viewport)
    page.add_init_script(PAUSE_AT_ONCE)
    page.goto("/?q=red&play=v")
    settled_video(page).evaluate("video => { video.currentTime = 10; }")
    settled_video(page, 10)
    expect(page.locator("#strip")).to_be_visible()
    strip, playhead = (page.locator(name).bounding_box() for name in ("#strip", "#playhead"))
    assert playhead["x"] == pytest.approx(strip["x"] + strip["width"], abs=2)
    assert not scrolls_sideways(page.locator("#player"))


def test_the_players_moments_fit_on_a_laptop(visit):
    framebank.extract(write_colours("v.mp4", *(["red"] * 4 + ["blue"] * 8) * 6), "store", model="colour")
    page = visit(viewport=LAPTOP)
    page.goto("/?q=red&play=v")
    expect(page.locator("#moments .card")).to_have_count(6)
    assert_whole_on_screen(page.locator("video, #strip, #moments .card"))
