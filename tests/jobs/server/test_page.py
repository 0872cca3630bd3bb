"""Reading the page, and taking results from it, in a real browser."""

import csv
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

import framebank
from framebank.cli import app
from tests.jobs.server.pages import (
    PAUSE_AT_ONCE,
    RED,
    colour_of,
    downloaded,
    expect,
    names,
    parameters,
    search,
    settled_video,
)
from tests.stores import fill
from tests.videos import SHARED, needs_shared, write_colours

pytestmark = pytest.mark.usefixtures("here", "in_process")

TRICKY = '<img src=x onerror="document.title=1">'
TOKEN = "0123456789abcdef"
LONG = "recordings/2024/the_camera_at_the_north_entrance_of_the_building_0001"


@needs_shared
@pytest.mark.weights
def test_real_clips_are_searched_shown_and_played_from_the_right_second(command, browser):
    framebank.extract(SHARED / "data/demo", "store", frames=3)
    hits = framebank.search("cars seen from above", "store")
    rank, chosen = next((rank, hit) for rank, hit in enumerate(hits) if hit.end - hit.start > 3)
    assert hits[0].video == "cars"
    server = command.start("serve", "--store", "store", "--port", 0)
    try:
        with browser.new_context() as context:
            page = context.new_page()
            page.add_init_script(PAUSE_AT_ONCE)
            page.goto(next(found[0] for line in server.stderr if (found := re.search(r"http://\S+", line))))
            search(page, "cars seen from above" + " and more" * 40)
            expect(page.locator("#search-notes")).to_contain_text("too long for the model")
            search(page, "cars seen from above")
            expect(page.locator("#search-notes")).to_be_hidden()
            expect(names(page)).to_have_text([hit.video for hit in hits])
            expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 384)
            assert Image.open(io.BytesIO(page.locator(".card img").first.screenshot())).entropy() > 5
            for key in ("ArrowDown", *["ArrowRight"] * rank, "Enter"):
                page.keyboard.press(key)
            settled_video(page, (chosen.start + chosen.end) / 2)
            expect(page.locator("#player-title")).to_have_text(chosen.video)
            expect(page.locator("#strip")).to_be_visible()
    finally:
        server.kill()
        server.communicate()


def test_downloads_hold_the_hits_on_screen_and_a_run_is_read_back(visit, downloads, here, capsys):
    pytrec_eval = pytest.importorskip("pytrec_eval")
    fill("store", "colour", {"my café": [[3, 1, 0]], "=b": [[2, 1, 0]], "c": [[1, 1, 0]]})
    page = visit()
    page.goto("/?q=red")
    expect(names(page)).to_have_text(["my café", "=b", "c"])
    fill("store", "colour", {"newer": [[1, 0, 0]]})

    table = downloaded(downloads, page.get_by_role("button", name="CSV")).read_bytes()
    assert table.startswith(b"\xef\xbb\xbf")
    assert [row["video"] for row in csv.DictReader(io.StringIO(table.decode("utf-8-sig")))] == ["my café", "'=b", "c"]

    run = downloaded(downloads, page.get_by_role("button", name="TREC run"))
    (here / "qrels").write_text("1 0 ./my%20café 1\n1 0 =b 0\n1 0 c 1\n")
    average_precision = pytest.approx((1 + 2 / 3) / 2, abs=1e-4)
    with run.open(encoding="utf-8") as run_lines, open("qrels", encoding="utf-8") as qrels_lines:
        evaluator = pytrec_eval.RelevanceEvaluator(pytrec_eval.parse_qrel(qrels_lines), {"map"})
        assert evaluator.evaluate(pytrec_eval.parse_run(run_lines))["1"]["map"] == average_precision
    app(["eval", "trec", "--qrels", "qrels", "--run", str(run), "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["mean_infap"] == average_precision


def test_names_are_whole_and_stay_text_on_a_phone(visit):
    write_colours(f"videos/{LONG}.mp4", "red")
    write_colours(f"videos/{TRICKY}.mp4", "yellow")
    framebank.extract("videos", "store", model="colour")
    page = visit(viewport={"width": 375, "height": 700})
    page.goto("/?q=red")
    expect(names(page)).to_have_text([LONG, TRICKY])
    assert names(page).first.evaluate("name => name.scrollWidth <= name.clientWidth")
    assert page.locator("#q").bounding_box()["width"] > 330
    assert page.locator("#results .picture").first.bounding_box()["y"] < 400
    page.locator("#results .like").first.click()
    expect(names(page)).to_have_text([TRICKY])
    page.locator("#results .picture").click()
    expect(page.locator("#player-title")).to_have_text(TRICKY)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.title() == "framebank"


def test_a_form_takes_the_token(visit):
    fill("store", "colour", {"v": [[1, 0, 0]]})
    page = visit(token=TOKEN)
    page.goto("/?q=red")
    expect(page.get_by_role("alert")).to_contain_text("This server needs a token")
    page.get_by_label("Token").fill("wrong")
    page.get_by_role("button", name="Open").click()
    expect(page.get_by_role("alert")).to_contain_text("That is not this server's token")
    page.get_by_label("Token").fill(f"{TOKEN} ")
    page.get_by_role("button", name="Open").click()
    expect(names(page)).to_have_text(["v"])
    assert parameters(page) == {"q": "red"}
    # A request of the card's that is still under way would bring the form back before the search does.
    expect(page.locator("#results .count")).to_have_text("1 moment")
    expect(page.locator("#results .picture")).to_contain_text("No picture")
    page.context.clear_cookies()
    search(page, "blue")
    expect(page.get_by_label("Token")).to_be_visible()


@pytest.mark.parametrize("address", ["/?q=red", "/?q=red&token=mistyped"])
def test_back_after_a_wrong_token_and_the_right_one_shows_the_page(visit, address):
    fill("store", "colour", {"v": [[1, 0, 0]]})
    page = visit(token=TOKEN)
    page.goto(address)
    for token in ("wrong", TOKEN):
        with page.expect_navigation():
            page.get_by_label("Token").fill(token)
            page.get_by_label("Token").press("Enter")
    expect(names(page)).to_have_text(["v"])
    for _ in range(2):
        assert page.go_back().request.method == "GET"
        expect(names(page)).to_have_text(["v"])


def test_messages_say_what_happened_and_what_to_do(visit, here):
    framebank.extract(write_colours("videos/v.mp4", "red"), "store", model="colour")
    (here / "videos").rename("moved")
    page = visit()
    page.goto("/absent")
    expect(page.get_by_role("alert")).to_have_text("Not Found")
    page.goto("/?q=red&model=absent")
    expect(page.locator("#status")).to_have_text("the store has no feature 'absent'; it has colour@1fps")

    page.goto("/?q=" + "+".join(f"red{number}" for number in range(1, 20)))
    expect(page.locator("#search-notes")).to_contain_text("red11 red12”")
    expect(page.locator("#results .picture")).to_contain_text("If it has moved, run `framebank relocate`")
    page.locator("#results .clip").click()
    expect(page.locator("#results .problem")).to_contain_text("the file of 'v'")
    assert here.name not in page.locator("body").inner_text()

    page.stop_server()
    search(page, "blue")
    expect(page.locator("#status")).to_have_text(
        "The server cannot be reached. Check that it is running, and try again."
    )


def test_the_store_view_tells_of_jobs_failures_and_duplicates_and_keeps_a_selection(visit, here):
    write_colours("videos/v.mp4", "red")
    (here / "videos/<b>broken.mp4").write_text("no video")
    framebank.extract("videos", "store", model="colour")
    (here / "videos/v.mp4").rename("v.mp4")
    framebank.extract("v.mp4", "store")
    rows = np.random.default_rng(0).normal(size=(20, 64))
    fill("store", "words", {"whole": rows, "part": rows[5:15]})
    page = visit()
    page.add_init_script("setInterval = (refresh) => (window.refreshNow = refresh)")
    page.goto("/?model=words")
    page.get_by_role("link", name="Store").click()
    expect(page.locator("#failed td").first).to_have_text("<b>broken.mp4")
    expect(page.locator("#runs")).to_contain_text("1 moved")
    expect(page.locator("#runs")).not_to_contain_text("0 of 0")
    expect(page.locator("#duplicates tr").last).to_contain_text(re.compile(r"whole0:05.0 to 0:15.0"))
    page.locator("#duplicates").get_by_role("link", name="whole").click()
    expect(page.locator("#player-title")).to_have_text("whole")
    page.keyboard.press("Escape")

    page.locator("#features td").first.evaluate("cell => getSelection().selectAllChildren(cell)")
    fill("store", "words", {"newer": rows[:1]})
    page.evaluate("refreshNow()")
    expect(page.locator("#store-status")).to_contain_text("4 videos")
    assert page.evaluate("getSelection().toString()") == "colour@1fps"

    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("/api/duplicates")).to_be_visible()


def test_the_mailable_page_stands_alone(here, command, browser):
    framebank.extract(write_colours(f"{TRICKY}.mp4", "blue", "red"), "store", model="colour")
    command("search", f"red {TRICKY}", "--store", "store", "--html", "hits.html")
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.set_content((here / "hits.html").read_text())
        expect(page.locator("h2")).to_have_text(f"red {TRICKY}")
        expect(page.locator(".name")).to_have_text(TRICKY)
        expect(page.locator(".name")).to_have_attribute("title", TRICKY)
        assert colour_of(page.locator("img")) == RED
