"""In a real browser, the address, the lists, the query and the results agree."""

import numpy as np
import pytest
from PIL import Image

import framebank
from tests.heads.world import captioned, with_moments
from tests.jobs.server.pages import BLUE, RED, colour_of, expect, names, parameters, search, wait_for
from tests.stores import fill
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here", "in_process")


@pytest.fixture
def page(visit):
    for colour in ("red", "blue", "yellow"):
        write_colours(f"videos/{colour}.mp4", colour)
        Image.new("RGB", (20, 20), colour).save(f"{colour}.png")
    framebank.extract("videos", "store", model="colour")
    return visit()


def choose_image(page, path):
    page.locator("#image").set_input_files(path)
    # A browser reports no change for the file that the input holds already.
    expect(page.locator("#image")).to_have_value("")


def test_a_models_name_chooses_it_and_what_is_unknown_is_reported(visit):
    fill("store", "colour", {"a": [[1, 0, 0]], "b": [[0, 1, 0]]})
    fill("store", "words", {"c": np.ones((1, 64))})
    page = visit()
    page.goto("/?q=red&model=words&top=5")
    expect(names(page)).to_have_text(["c"])
    expect(page.locator("#model")).to_have_value("words")
    expect(page.locator("#top")).to_have_value("5")
    assert parameters(page) == {"q": "red", "model": "words", "top": "5"}

    for name in ("model", "rerank", "head"):
        page.goto(f"/?q=red&{name}=absent")
        expect(page.locator("#status.error")).to_contain_text("'absent'")
        expect(page.locator(f"#{name} option:checked")).to_have_text("absent (unknown)")
        expect(names(page)).to_have_count(0)
    page.locator("#head").select_option("")
    expect(names(page)).to_have_text(["a", "b"])

    page.goto("/?q=red&top=many&modle=words")
    expect(page.locator("#notes")).to_contain_text("“top=many” was left out: it must be a number")
    expect(page.locator("#notes")).to_contain_text("“modle” was left out")
    assert parameters(page) == {"q": "red"}


def test_a_chosen_model_takes_in_the_features_that_it_gains(visit):
    fill("store", "colour", {"a": [[1, 0, 0]]})
    fill("store", "colour", {"b": [[1, 1, 0]]}, imported=True)
    fill("store", "words", {"c": np.ones((1, 64))})
    page = visit()
    page.goto("/?q=red&model=words")
    page.locator("#model").select_option(index=0)
    expect(names(page)).to_have_text(["a", "b"])
    fill("store", "colour", {"d": [[0, 1, 0]]}, int8=True)
    search(page, "red")
    expect(names(page)).to_have_text(["a", "b", "d"])


def test_choices_that_a_head_ignores_are_disabled_and_leave_the_address(visit, here):
    with_moments("world", here / "moments.csv", count=6, seed=5)
    captioned("world", here / "captions.csv", count=8)
    framebank.train("laff", "world", "captions.csv", "fused", settings={"epochs": 1})
    framebank.train("mgqp", "world", "moments.csv", "moments", settings={"epochs": 1})
    page = visit("world", head=["fused", "moments"])
    page.goto("/?q=w1&model=words&rerank=words")
    expect(names(page)).to_have_count(14)

    page.locator("#head").select_option("fused")
    expect(names(page)).to_have_text([hit.id for hit in framebank.search("w1", "world", head="fused", rerank="words")])
    assert parameters(page) == {"q": "w1", "head": "fused", "rerank": "words"}
    for name in ("model", "then", "show"):
        expect(page.locator(f"#{name}")).to_be_disabled()

    page.locator("#head").select_option("moments")
    expect(names(page)).to_have_text([hit.id for hit in framebank.locate("w1", "world", head="moments", top=25)[:24]])
    assert parameters(page) == {"q": "w1", "head": "moments"}
    for name, value in {"model": "", "rerank": "", "show": "moments"}.items():
        expect(page.locator(f"#{name}")).to_be_disabled()
        expect(page.locator(f"#{name}")).to_have_value(value)

    page.locator("#results .like").first.click()
    expect(page.locator("#status")).to_contain_text("hits for more like")
    expect(page.locator("#notes")).to_contain_text("The head “moments” was left out: it finds moments for texts only")
    expect(page.locator("#then")).to_be_disabled()
    assert parameters(page).keys() == {"like", "time"}
    expect(page.locator("#head")).to_have_value("")
    expect(page.locator("#head option[value=moments]")).to_have_js_property("disabled", True)


def test_an_image_stays_the_query_has_a_preview_and_can_be_chosen_again(page):
    page.goto("/")
    for _ in range(2):
        choose_image(page, "blue.png")
        expect(names(page).first).to_have_text("blue")
        assert colour_of(page.locator("#chips img")) == BLUE
        page.get_by_role("button", name="Search").click()
        expect(page.locator("#status")).to_contain_text("3 hits for blue.png")
        search(page, "red")
        expect(names(page).first).to_have_text("red")
        expect(page.locator("#chips")).to_be_hidden()


def test_an_image_can_be_dropped_or_pasted(page, here):
    give = """([type, bytes]) => {
      const transfer = new DataTransfer();
      transfer.items.add(new File([new Uint8Array(bytes)], `${type}.png`, { type: "image/png" }));
      document.dispatchEvent(Object.assign(new Event(type), { dataTransfer: transfer, clipboardData: transfer }));
    }"""
    page.goto("/")
    for kind, colour in {"drop": "blue", "paste": "yellow"}.items():
        page.evaluate(give, [kind, list((here / f"{colour}.png").read_bytes())])
        expect(names(page).first).to_have_text(colour)


def test_a_large_photo_is_shrunk_by_the_page(page, here):
    noise = np.random.default_rng(0).integers(0, 256, (2100, 2100, 3), np.uint8)
    Image.fromarray(noise // np.uint8([1, 8, 8])).save("photo.bmp")
    assert (here / "photo.bmp").stat().st_size > 13e6
    page.goto("/")
    choose_image(page, "photo.bmp")
    expect(names(page).first).to_have_text("red")


def test_images_are_part_of_the_history(page):
    page.goto("/")
    for colour in ("red", "blue"):
        choose_image(page, f"{colour}.png")
        expect(names(page).first).to_have_text(colour)
    page.go_back()
    expect(names(page).first).to_have_text("red")
    page.reload()
    expect(names(page).first).to_have_text("red")
    assert colour_of(page.locator("#chips img")) == RED
    page.go_forward()
    expect(names(page).first).to_have_text("blue")

    other = page.context.new_page()
    other.goto(page.evaluate("location.href"))
    expect(other.locator("#status")).to_contain_text("blue.png, which it cannot hold. Choose it again")


def test_more_like_this_leaves_out_its_video_keeps_the_focus_and_yields_to_a_text(page):
    page.goto("/?q=red")
    page.locator("#results .like").first.press("Enter")
    expect(names(page)).to_have_text(["yellow", "blue"])
    page.keyboard.press("ArrowDown")
    expect(page.locator("#results .picture").first).to_be_focused()
    page.locator("#q").fill("blue")
    page.locator("#top").select_option("96")
    expect(names(page).first).to_have_text("blue")
    assert parameters(page) == {"q": "blue", "top": "96"}
    page.locator("#top").select_option("300")
    page.locator("#q").fill("never searched")
    page.go_back()
    expect(page.locator("#q")).to_have_value("blue")


def test_text_that_is_typed_while_the_page_loads_stays(page):
    held = []
    page.route("**/api/store", lambda route: held.append(route), times=1)
    page.goto("/?q=red", wait_until="commit")
    page.locator("#q").fill("blue")
    while not held:
        page.wait_for_timeout(20)
    held[0].continue_()
    expect(names(page).first).to_have_text("red")
    expect(page.locator("#q")).to_have_value("blue")


def test_more_results_load_as_one_scrolls_and_back_returns_to_the_place(visit):
    fill("store", "colour", {f"v{number:02}": [[60 - number, 60, 0]] for number in range(60)})
    page = visit(viewport={"width": 1280, "height": 720})
    page.goto("/?q=red")
    expect(names(page)).to_have_count(24)
    expect(page.locator("#more")).to_be_visible()
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(names(page)).to_have_count(48)
    fill("store", "colour", {"v99": [[1, 0, 0]]})
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(names(page)).to_have_text([f"v{number:02}" for number in (99, *range(60))])
    expect(page.locator("#end")).to_have_text("There are no more.")

    like = page.locator("#results .like").nth(50)
    like.scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    like.click()
    expect(page.locator("#status")).to_contain_text("more like v49")
    wait_for(page, "scrollY == 0")
    page.go_back()
    expect(names(page)).to_have_count(61)
    wait_for(page, f"scrollY == {place}")


def test_metadata_shows_on_the_cards_and_filters_them(page, here):
    (here / "list.csv").write_text(
        'path,year,tags\nvideos/red.mp4,2019,"[""=<b>"", ""sea""]"\nvideos/blue.mp4,2024,sea\nvideos/yellow.mp4,2022,\n'
    )
    framebank.extract("list.csv", "store")
    page.goto("/?q=red")
    expect(page.locator("#results .metadata").first).to_have_text("year2019tags=<b>sea")
    page.get_by_role("button", name="sea", exact=True).first.click()
    expect(names(page)).to_have_text(["red", "blue"])
    page.locator("#filter").fill("year>2020")
    page.locator("#filter").press("Enter")
    expect(names(page)).to_have_text(["blue"])
    page.get_by_role("button", name='Remove tags="sea"').click()
    expect(names(page)).to_have_text(["yellow", "blue"])
    page.get_by_role("button", name="Remove year>2020").click()
    page.get_by_role("button", name="=<b>").click()
    expect(names(page)).to_have_text(["red"])
