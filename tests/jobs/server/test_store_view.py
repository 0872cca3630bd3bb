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
