"""Filtering by metadata in a real browser."""

import csv

import pytest

import framebank
from tests.jobs.server.pages import expect, names, parameters, search
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here", "in_process")

ODD_COLUMN = 'size <= "big" and, (more)'
CODES = ["007", "7", "7.0", "salt and pepper", "salt", "a, b", 'it\'s "x"', '"x"', "x", "<b>", "a or code=7", "a\\"]


def stored(rows):
    """Store a red video for each row, of which the first cell is the id."""
    with open("list.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["path", *rows[0]])
        writer.writeheader()
        writer.writerows({"path": write_colours(f"videos/{row['id']}.mp4", "red")} | row for row in rows)
    framebank.extract("list.csv", "store", model="colour")


@pytest.fixture
def page(visit):
    cells = [("c", 2019, "GoPro"), ("b", 2021, "GoPro"), ("a", 2024, "Sony")]
    stored([{"id": video, "year": year, "camera": camera} for video, year, camera in cells])
    return visit()


def enter(page, test):
    page.locator("#filter").fill(test)
    page.locator("#filter").press("Enter")


def test_tests_are_joined_as_they_are_typed(page):
    for test, videos in {
        "year>=2020 and camera=GoPro": ["b"],
        "year<2020 or camera=Sony": ["c", "a"],
        "year in (2019, 2021)": ["c", "b"],
    }.items():
        page.goto("/?q=red")
        enter(page, test)
        expect(page.locator("#chips span")).to_have_text([test])
        expect(names(page)).to_have_text(videos)


def test_a_test_that_is_entered_before_the_store_has_answered_keeps_the_query(page):
    held = []
    page.route("**/api/store", lambda route: held.append(route), times=1)
    with page.expect_request("**/api/store"):
        page.goto("/?q=red")
    enter(page, "year>=2020 and camera=GoPro")
    held[0].continue_()
    expect(names(page)).to_have_text(["b"])


def test_a_refused_test_gets_a_message_and_no_chip_and_the_next_takes_its_place(page):
    page.goto("/?q=red&where=camera=GoPro")
    for test, cause in {"year>=abc": "abc", "year>=2O20": "2O20", "yeer>=2020": "no column 'yeer'"}.items():
        enter(page, test)
        expect(page.locator("#status.error")).to_contain_text(cause)
        expect(page.locator("#chips span")).to_have_text(["camera=GoPro"])
        expect(names(page)).to_have_count(0)
    for repeat in (page.reload, lambda: page.locator("#filter").press("Enter")):
        with page.expect_response("**/api/count?where=yeer*"):
            repeat()
        expect(page.locator("#filter[aria-invalid]")).to_have_value("yeer>=2020")
        expect(page.locator("#chips span")).to_have_text(["camera=GoPro"])
    enter(page, "year>=2020")
    expect(names(page)).to_have_text(["b"])
    expect(page.locator("#chips span")).to_have_text(["camera=GoPro", "year>=2020"])
    expect(page.locator("#filter:not([aria-invalid])")).to_have_value("")


def test_a_filter_can_be_typed_before_the_first_search(page):
    page.goto("/")
    enter(page, "yeer>=2020")
    expect(page.locator("#status.error")).to_contain_text("no column 'yeer'")
    enter(page, "year>=2020")
    expect(page.locator("#status")).to_be_empty()
    search(page, "red")
    expect(names(page)).to_have_text(["b", "a"])


def test_another_error_blames_no_test(page):
    page.goto("/?q=red&where=year>2020&model=absent")
    expect(page.locator("#status.error")).to_contain_text("no feature 'absent'")
    expect(page.locator("#chips span")).to_have_text(["year>2020"])
    assert parameters(page)["where"] == "year>2020"


def test_a_click_on_a_value_finds_just_that_cell(visit):
    stored([{"id": f"v{number:02}", "code": code, ODD_COLUMN: number} for number, code in enumerate(CODES)])
    page = visit()
    page.goto("/?q=red")
    for number, column in [*((number, 0) for number in range(len(CODES))), (3, 1)]:
        expect(names(page)).to_have_count(len(CODES))
        value = page.locator(".card", has_text=f"v{number:02}").locator("dd button").nth(column)
        expect(value).to_have_text(str(number) if column else CODES[number])
        value.click()
        expect(names(page)).to_have_text([f"v{number:02}"])
        page.go_back()
    expect(page.locator("#columns option")).to_have_count(2)
    enter(page, page.locator("#columns option").last.get_attribute("value") + "5")
    expect(names(page)).to_have_text(["v05"])
