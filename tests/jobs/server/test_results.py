"""In a real browser: the order of the hits, their notes and marks, and their clips."""

import csv
import io

import av
import numpy as np
import pytest
from PIL import Image

import framebank
from tests.indexes import use_the_index
from tests.jobs.server.pages import RED, WITHOUT_WAITS, colour_of, downloaded, expect, names, search, wait_for
from tests.stores import fill, scenes
from tests.videos import write_colours, write_video

pytestmark = pytest.mark.usefixtures("here", "in_process")


def scroll_to(page, hits):
    while (count := names(page).count()) < hits:
        page.evaluate("scrollTo(0, 0); scrollTo(0, document.body.scrollHeight)")
        expect(names(page)).not_to_have_count(count)


def orders_of_downloads(page, downloads):
    """Return the ids of the CSV, of the run by its ranks, and of the run as trec_eval sorts it."""
    table = downloaded(downloads, page.locator("#download-csv")).read_text("utf-8-sig")
    lines = [line.split() for line in downloaded(downloads, page.locator("#download-trec")).read_text().splitlines()]
    by_rank = sorted(lines, key=lambda line: int(line[3]))
    by_score = sorted(lines, key=lambda line: (np.float32(line[4]), line[2]), reverse=True)
    runs = ([line[2].removeprefix("./").replace("%20", " ") for line in run] for run in (by_rank, by_score))
    return [[row["video"] for row in csv.DictReader(io.StringIO(table))], *runs]


def test_an_index_that_finds_hits_late_gives_one_order_everywhere(visit, downloads, monkeypatch):
    from framebank.index.ann.searcher import Searcher

    fill("store", "words", scenes(400, 3))
    framebank.build_index("store")
    best = [hit.video for hit in framebank.search("w1", "store", top=72, exact=True)]
    search_index = Searcher.best

    def missing_two_unless_deep(searcher, queries, rule, top, effort, selection=None):
        (found,) = search_index(searcher, queries, rule, top + 2, None, selection)
        return [found.take((top > 60) | ~np.isin(found.videos, [best[3], best[30]])).best(top)]

    use_the_index(monkeypatch)
    monkeypatch.setattr(Searcher, "best", missing_two_unless_deep)
    page = visit()
    page.goto("/?q=w1")
    expect(names(page)).to_have_text([*best[:3], *best[4:25]])
    scroll_to(page, 72)
    expect(names(page)).to_have_text(best)
    expect(page.locator(".card:has(.late:visible) .name")).to_have_text([best[3], best[30]])
    expect(page.locator("#late-finds")).to_contain_text("2 better hits above")
    assert orders_of_downloads(page, downloads) == [best] * 3


def test_ties_keep_their_order_whatever_their_names(visit, downloads):
    fill("store", "colour", {name: [[1, 1, 0]] for name in ("a", "my video", "b", "z z", "c")})
    page = visit()
    page.goto("/?q=red")
    expect(names(page)).to_have_count(5)
    assert orders_of_downloads(page, downloads) == [names(page).all_inner_texts()] * 3


def test_more_results_take_in_a_removal(visit):
    fill("store", "colour", {f"v{number:02}": [[60 - number, 60, 0]] for number in range(30)})
    page = visit()
    page.goto("/?q=red")
    expect(names(page)).to_have_count(24)
    framebank.remove("store", ["v02"])
    scroll_to(page, 29)
    expect(names(page)).to_have_text([f"v{number:02}" for number in range(30) if number != 2])


def test_a_reranker_that_lacks_videos_says_so(visit):
    fill("store", "colour", {name: [[1, 0, 0]] for name in "abc"})
    fill("store", "words", {"a": np.ones((1, 64))})
    page = visit()
    page.goto("/?q=red")
    page.locator("#rerank").select_option("words")
    expect(page.locator("#search-notes")).to_contain_text("The reranker lacks 2 of the 3 videos")
    fill("store", "words", {name: np.ones((1, 64)) for name in "bc"})
    search(page, "red")
    expect(names(page)).to_have_count(3)
    expect(page.locator("#search-notes")).to_be_hidden()


def test_marks_are_faint_where_nothing_matches_and_their_failure_is_told(visit):
    def strength(where):
        return float(page.locator(f"{where} .mark").first.evaluate("mark => getComputedStyle(mark).opacity"))

    framebank.extract(write_colours("v.mp4", *["red"] * 4, *["blue"] * 4), "store", model="colour")
    page = visit()
    page.goto("/?q=red&then=blue")
    assert strength("#results") == 1
    expect(page.locator("#search-notes")).to_be_hidden()
    for query in ("q=green", "q=blue&then=red"):
        page.goto(f"/?{query}&play=v")
        assert max(strength("#results"), strength("#strip")) < 0.2
    expect(page.locator("#search-notes")).to_contain_text("The best sequence is a weak match")

    page.route("**/api/moments?*", lambda route: route.fulfill(status=503, json={"detail": "it is busy"}), times=1)
    page.goto("/?q=red")
    expect(page.locator("#marks-status")).to_contain_text("lack the marks of their matching moments: it is busy")
    search(page, "red")
    assert strength("#results") == 1
    expect(page.locator("#marks-status")).to_be_hidden()


def seconds_of_clip(downloads, button):
    with av.open(str(downloaded(downloads, button))) as clip:
        return pytest.approx(clip.duration / av.time_base, abs=0.1)


@pytest.mark.parametrize("sampling", [{"fps": 0.25}, {"frames": 1}], ids=["a long moment", "a long row"])
def test_a_moment_past_the_limit_gives_a_clip_around_the_hit(visit, downloads, sampling):
    write_video("v.mp4", 640, rate=1, paint=lambda _, size: np.full((size[1], size[0], 3), (255, 0, 0), np.uint8))
    framebank.extract("v.mp4", "store", model="colour", **sampling)
    page = visit()
    page.goto("/?q=red")
    expect(page.locator("#results .count")).to_have_text("1 moment")
    (hit,) = page.request.get("/api/results?q=red").json()["hits"]
    with page.expect_request("**/api/clip?*") as request:
        assert seconds_of_clip(downloads, page.locator("#results .clip")) == 20
    start = float(request.value.url.partition("start=")[2].partition("&")[0])
    assert start <= hit["shown_at"] <= start + 20
    page.locator("#results .picture").click()
    expect(page.locator("#moments .clip")).to_have_text(
        "Clip 5:08.0 to 5:28.0" if "fps" in sampling else "Clip 5:10.0 to 5:30.0"
    )


def test_a_clip_that_is_not_the_cards_span_names_its_own(visit, downloads):
    framebank.extract(write_colours("v.mp4", *["blue"] * 4, *["red"] * 6, *["blue"] * 4), "store", model="colour")
    page = visit()
    page.goto("/?q=red")
    expect(page.locator("#results .clip")).to_have_text("Clip 0:04.0 to 0:10.0")
    assert seconds_of_clip(downloads, page.locator("#results .clip")) == 6
    expect(page.locator("#results .clip")).to_have_text("Clip 0:04.0 to 0:10.0")


def test_a_clips_error_goes_when_extract_has_mended_the_file(visit, here):
    framebank.extract(write_colours("videos/v.mp4", "red"), "store", model="colour")
    (here / "videos").rename("moved")
    page = visit()
    page.add_init_script(WITHOUT_WAITS)
    page.goto("/?q=red")
    expect(page.locator("#results .picture")).to_contain_text("No picture")
    page.locator("#results .clip").click()
    expect(page.locator("#results .problem")).to_contain_text("If it has moved")
    for _ in range(2):
        page.wait_for_event("response", lambda response: "api/playback" in response.url)
    expect(page.locator("#results .problem")).to_be_visible()
    framebank.extract("moved", "store")
    expect(page.locator("#results .problem")).to_be_hidden()
    assert colour_of(page.locator("#results img")) == RED


def test_queries_that_cannot_be_answered_get_plain_words(visit, here):
    fill("store", "colour", {"a": [[1, 0, 0]], "b": [[1, 1, 0]], "c": [[0, 1, 0]]})
    fill("store", "words", {"c": np.ones((1, 64))})
    page = visit()
    page.goto("/?q=red&show=moments")
    page.locator("#results .like").first.click()
    expect(page.locator("#notes")).to_have_text(
        "Videos are shown instead of moments: moments are found for texts only."
    )
    page.locator("#model").select_option("words")
    expect(page.locator("#status")).to_contain_text("words@1fps has no rows of 'a', so it cannot find more like it")

    page.goto("/?q=red")
    expect(names(page)).to_have_count(3)
    framebank.remove("store", ["a"])
    page.locator("#results .like").first.click()
    expect(page.locator("#status")).to_have_text("the store has no video 'a'. If it has been removed, search again")

    Image.effect_noise((200, 200), 50).save("whole.jpg")
    (here / "cut.jpg").write_bytes((here / "whole.jpg").read_bytes()[:5000])
    page.locator("#image").set_input_files("cut.jpg")
    expect(page.locator("#status")).to_have_text("the image: is damaged or cut short. Save it again, or choose another")


def test_the_slash_key_replaces_the_query_from_either_view(visit):
    fill("store", "colour", {"a": [[1, 0, 0]], "b": [[0, 0, 1]]})
    page = visit()
    page.goto("/?q=red")
    for focused, text in (("#results .picture >> nth=0", "blue"), ("#to-store", "red")):
        page.locator(focused).focus()
        if focused == "#to-store":
            page.keyboard.press("Enter")
        page.keyboard.type(f"/{text}\n")
        wait_for(page, f"location.search == '?q={text}'")
