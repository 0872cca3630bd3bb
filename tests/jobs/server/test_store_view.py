"""The Store view in a real browser."""

import json
import tarfile
from dataclasses import asdict

import numpy as np
import pytest

import framebank
from framebank.jobs.runners.report import Report
from tests.jobs.server.pages import WITHOUT_WAITS, expect
from tests.stores import fill
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here", "in_process")

ROWS = np.random.default_rng(0).normal(size=(20, 64))


@pytest.fixture
def page(visit):
    fill("store", "words", {"whole": ROWS, "other": np.random.default_rng(1).normal(size=(20, 64))})
    page = visit()
    page.add_init_script(WITHOUT_WAITS)
    return page


def test_the_duplicates_follow_the_store(page):
    page.goto("/?view=store")
    expect(page.locator("#duplicates-status")).to_have_text("No two videos share a stretch.")
    fill("store", "words", {"part": ROWS[5:15]})
    expect(page.locator("#duplicates a")).to_have_text(["part", "whole"])
    framebank.remove("store", ["part"])
    expect(page.locator("#duplicates")).to_be_hidden()
    expect(page.locator("#duplicates-status")).to_have_text("No two videos share a stretch.")


def test_the_duplicates_of_a_large_store_say_that_they_are_old(page):
    fill("store", "colour", {"long": np.ones((50_001, 3))})
    page.goto("/?view=store&model=words")
    expect(page.locator("#duplicates-status")).to_contain_text("looking may take minutes")
    page.locator("#find-duplicates").click()
    expect(page.locator("#duplicates-status")).to_have_text("No two videos share a stretch.")
    fill("store", "words", {"part": ROWS[5:15]})
    expect(page.locator("#duplicates-status")).to_contain_text("out of date")
    page.locator("#find-duplicates").click()
    expect(page.locator("#duplicates-status")).to_have_text("1 pair")


def test_a_job_that_has_found_nothing_yet_is_starting(page, here):
    (here / "store/runs").mkdir(exist_ok=True)
    page.goto("/?view=store")
    for changes, cells in (
        ({}, ["starting", ""]),
        ({"status": "interrupted"}, ["interrupted", ""]),
        ({"to_extract": 3}, ["running", "0 of 3 extracted"]),
        ({"status": "done"}, ["done", "nothing to do"]),
    ):
        (here / "store/runs/1.json").write_text(json.dumps(asdict(Report("1", ["words@1fps"], **changes))))
        expect(page.locator("#runs td:is(:nth-child(2), :nth-child(4))")).to_have_text(cells)


def test_a_failed_file_is_named_with_its_archive_and_not_by_its_id(visit, here):
    write_colours("videos/good.mp4", "red")
    (here / "videos/sub").mkdir()
    for path in ("bad.mp4", "listed.mp4", "videos/sub/worse.mp4"):
        (here / path).write_text(f"{path} is no video")
    with tarfile.open("videos/pack.tar", "w") as archive:
        archive.add("bad.mp4")
    (here / "list.csv").write_text("path,id\nlisted.mp4,v7\n")
    framebank.extract(["videos", "list.csv"], "store", model="colour")
    page = visit()
    page.goto("/?view=store")
    expect(page.locator("#failed td:first-child")).to_have_text(["listed.mp4", "pack.tar::bad.mp4", "sub/worse.mp4"])


def test_arrivals_are_paged_by_keyboard_and_follow_the_store(page):
    fill("store", "words", {f"v{number}": ROWS[:1] * number for number in range(1, 10)})
    page.goto("/?view=store")
    status, older = page.locator("#arrived-status"), page.locator("#arrived-pages button").last
    expect(status).to_have_text("1 to 10 of 11 videos")
    first_page = page.locator("#arrived a").all_text_contents()
    older.press("Enter")
    expect(status).to_have_text("11 to 11 of 11 videos")
    expect(older).to_be_focused()
    (last,) = page.locator("#arrived a").all_text_contents()
    assert len({*first_page, last}) == 11
    framebank.remove("store", [last])
    expect(status).to_have_text("10 videos")
    expect(page.locator("#removed td:nth-child(-n + 2)")).to_have_text([last, "the video"])


def test_since_is_in_the_address_and_stored_text_stays_text(visit):
    tricky = "<img src=x onerror=alert(1)>"
    fill("store", "words", {tricky: ROWS, "old": ROWS[:1], "gone": ROWS[:2]})
    run = framebank.remove("store", ["gone"]).run
    framebank.set_metadata({tricky: {tricky: tricky + "w" * 200}}, "store")
    page = visit(viewport={"width": 390, "height": 844})
    page.goto("/?view=store")
    page.locator("#since").fill(run)
    page.locator("#since").press("Enter")
    expect(page.locator("#arrived a")).to_have_text([tricky])
    expect(page.locator("#arrived td:last-child")).to_contain_text(f"{tricky} {tricky}")
    expect(page.locator("#store-columns")).to_contain_text(tricky)
    expect(page.locator("#removed-status")).to_have_text(f"Nothing was removed since {run}.")
    expect(page.locator("#store-view img")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.go_back()
    expect(page.locator("#arrived a")).to_have_count(2)
    page.goto("/?view=store&since=yesterday")
    expect(page.locator("#arrived-status.error")).to_contain_text("not 'yesterday'")


def test_the_files_are_checked_only_when_asked(visit, here):
    for path, colour in {"disk/a": "red", "disk/b": "green", "away/c": "blue"}.items():
        write_colours(f"{path}.mp4", colour)
    framebank.extract(["disk", "away"], "store", model="colour")
    (here / "disk/a.mp4").unlink()
    (here / "away").rename("elsewhere")
    page, requests = visit(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto("/?view=store")
    expect(page.locator("#arrived a")).to_have_count(3)
    assert not any("missing" in url for url in requests)
    page.locator("#check-files").press("Enter")
    expect(page.locator("#missing td")).to_have_text(["a", "is gone", "c", "is out of reach, in away"])
    expect(page.locator("#unreachable")).to_contain_text("away, with 1 video, may be on a disk that is not mounted")
    (here / "elsewhere").rename("away")
    page.locator("#check-files").press("Enter")
    expect(page.locator("#missing-status")).to_contain_text("1 video: 1 gone, 0 out of reach")
    expect(page.locator("#unreachable")).to_be_empty()
