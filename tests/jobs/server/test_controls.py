"""One visit that presses every control of the page and the player, and sees each do its work."""

import av
import pytest
from PIL import Image

import framebank
from tests.heads.world import captioned
from tests.jobs.server.pages import downloaded, expect, names, parameters, settled_video, wait_for
from tests.stores import fill, scenes
from tests.transcripts import write_words
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here", "in_process")

TOKEN = "0123456789abcdef"
# Reports each kind of control that is ever in the document, and each that gets real input. A control is an element
# that is one by its tag, or that has a handler for clicks.
WATCH_CONTROLS = """
const listening = new WeakSet();
const listen = EventTarget.prototype.addEventListener;
Element.prototype.addEventListener = function (type, ...rest) {
  if (type === "click") listening.add(this);
  return listen.call(this, type, ...rest);
};
const isControl = (element) =>
  element.matches("a[href], button, input, select, textarea, summary, [controls], [role=button]") ||
  element.onclick || listening.has(element);
const kindOf = (element) => {
  if (element.id) return `#${element.id}`;
  const showsData = element.parentElement.matches("dd, td");
  const name = element.className || (showsData ? "value" : element.textContent);
  return `#${element.parentElement.closest("[id]")?.id} ${element.localName} ${name}`;
};
const reported = new Set();
const report = (what, element) => {
  const line = `${what}:${kindOf(element)}`;
  if (!reported.has(line)) reportControl(line);
  reported.add(line);
};
const look = () => {
  if (location.pathname !== "/") return;
  for (const element of document.querySelectorAll("body *")) {
    // The player's cards come from the grid's template, and never show some of its parts.
    if (isControl(element) && (element.checkVisibility() || !element.closest("#moments"))) report("seen", element);
  }
};
new MutationObserver(look).observe(document, { subtree: true, childList: true, attributes: true });
for (const type of ["click", "input", "change"]) {
  listen.call(window, type, ({ target, isTrusted }) => {
    look();
    // Playwright chooses options and files with events of its own.
    if (!isTrusted && type === "click") return;
    while (target && !isControl(target)) target = target.parentElement;
    if (target) report("pressed", target);
  }, true);
}
"""


@pytest.fixture
def page(visit, here):
    write_colours(
        "videos/a.mp4", *["blue"] * 4, *["red"] * 4, *["green"] * 4, *["blue"] * 8, *["red"] * 4, *["blue"] * 36
    )
    write_colours("videos/b.mp4", "yellow")
    columns = ",".join(f"c{number}" for number in range(6))
    (here / "list.csv").write_text(f"path,year,{columns}\nvideos/a.mp4,2019,{columns}\nvideos/b.mp4,2024,{columns}\n")
    framebank.extract("list.csv", "store", model="colour")
    captioned("store", here / "captions.csv", count=30)
    rows = (
        next(iter(scenes(1, 1).values())) + framebank.embed([f"w{n}" for n in range(20)], "store", model="words") * 50
    )
    fill("store", "words", {"whole": rows, "part": rows[5:15]})
    framebank.train("laff", "store", "captions.csv", "fused", model="words", settings={"epochs": 1})
    Image.new("RGB", (20, 20), "yellow").save("yellow.png")
    return visit(head="fused", token=TOKEN, viewport={"width": 1280, "height": 800})


def press_the_query_and_its_filters(page):
    page.locator("#q").fill("red")
    page.get_by_role("button", name="Search").click()
    expect(names(page)).to_have_text(["a", "b"])
    page.locator("#filter").fill("year>2020")
    page.locator("#filter").press("Enter")
    expect(names(page)).to_have_text(["b"])
    page.get_by_role("button", name="Remove year>2020").click()
    page.get_by_role("button", name="2019").click()
    expect(names(page)).to_have_text(["a"])
    page.locator("#then").fill("green")
    page.locator("#within").fill("1")
    page.locator("#within").press("Enter")
    expect(page.locator("#results .span").first).to_have_text("0:04.0 to 0:12.0")
    page.goto("/")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image…").click()
    chooser.value.set_files("yellow.png")
    expect(names(page)).to_have_text(["b", "a"])


def press_the_lists(page, downloads):
    page.goto("/?q=red")
    page.locator("#show").select_option("moments")
    expect(page.locator("#status")).to_contain_text("moments for “red”")
    page.locator("#show").select_option("videos")
    page.locator("#model").select_option("words")
    expect(names(page)).to_have_count(24)
    # Without scrolling to it, which would load more by itself.
    page.locator("#more").evaluate("button => button.focus({ preventScroll: true })")
    page.keyboard.press("Enter")
    expect(names(page)).to_have_count(32)
    page.locator("#top").select_option("96")
    for name, value in {"head": "fused", "rerank": "words"}.items():
        page.locator(f"#{name}").select_option(value)
    found = [hit.id for hit in framebank.search("red", "store", head="fused", rerank="words", top=96)]
    expect(names(page)).to_have_text(found)
    assert len(downloaded(downloads, page.locator("#download-csv")).read_text().splitlines()) == 1 + len(found)
    assert downloaded(downloads, page.locator("#download-trec")).read_text().split()[2::6] == found


def press_a_card(page, downloads):
    page.goto("/?q=red")
    card = page.locator("#results .card").first
    expect(card.locator(".count")).to_have_text("2 moments")
    card.get_by_role("button", name="Show all").click()
    expect(card.get_by_role("button", name="Show less")).to_be_visible()
    assert_clip_lasts(downloaded(downloads, card.locator(".clip")), 4)
    # The middle of the bar is grey.
    for control, seconds in ((".mark >> nth=1", 20), (".marks", 30), (".count", None), (".picture", None)):
        card.locator(control).click()
        expect(page.locator("#player-title")).to_have_text("a")
        assert seconds is None or float(parameters(page)["at"]) == pytest.approx(seconds, abs=0.5)
        page.get_by_role("button", name="Close").click()
        wait_for(page, "location.search == '?q=red'")
    card.locator(".like").click()
    expect(names(page)).to_have_text(["b"])


def press_the_player(page, downloads):
    def seconds():
        return video.evaluate("video => video.currentTime")

    page.goto("/?q=red&play=a&at=1")
    video = settled_video(page)
    expect(page.locator("#moments .card")).to_have_count(2)
    expect(video).to_have_js_property("paused", False)
    video.click()
    expect(video).to_have_js_property("paused", True)
    for control, share in (("#scores", 0.75), ("#strip-marks", 0.5)):
        page.locator(control).click(position={"x": page.locator(control).bounding_box()["width"] * share, "y": 5})
        assert seconds() == pytest.approx(60 * share, abs=0.5)
    page.locator("#strip .mark").last.click()
    assert 20 <= seconds() < 28
    page.locator("#moments .picture").first.click()
    assert 4 <= seconds() < 12
    assert_clip_lasts(downloaded(downloads, page.locator("#moments .clip").last), 4)
    page.mouse.click(3, 3)
    expect(page.locator("#player")).to_be_hidden()
    for control in ("#player-like", "#moments .like >> nth=0"):
        page.goto("/?q=red&play=a&at=1")
        page.locator(control).click()
        expect(page.locator("#status")).to_contain_text("1 hit for more like a")
        expect(page.locator("#player")).to_be_hidden()


def press_the_views(page):
    page.goto("/?q=red&model=words")
    page.get_by_role("link", name="Store").click()
    expect(page.locator("#duplicates-status")).to_contain_text("pair")
    with page.expect_response("**/api/duplicates*"):
        page.get_by_role("button", name="Look for duplicates").click()
    page.locator("#duplicates").get_by_role("link", name="part").click()
    expect(page.locator("#player-title")).to_have_text("part")
    page.get_by_role("button", name="Close").click()
    wait_for(page, "!location.search.includes('play')")
    page.get_by_role("link", name="Search").click()
    expect(names(page)).to_have_count(24)
    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("/api/duplicates")).to_be_visible()


def press_the_stores_lists(page):
    files = [write_colours(f"videos/late{number:02}.mp4", "green") for number in range(22)]
    framebank.extract(files, "store", model="colour")
    run = framebank.remove("store", [file.stem for file in files[:11]]).run
    for file in files:
        file.unlink()
    page.goto("/?view=store")
    expect(page.locator("#removed-status")).to_contain_text("11 removals")
    page.get_by_role("button", name="Check the files").click()
    for name in ("arrived", "missing", "removed"):
        back, forward = page.locator(f"#{name}-pages button").all()
        for button, lines in ((forward, "11 to"), (back, "1 to 10")):
            button.click()
            expect(page.locator(f"#{name}-status")).to_contain_text(lines)
    page.locator("#arrived a").first.click()
    expect(page.locator("#player-title")).to_contain_text("late")
    page.get_by_role("button", name="Close").click()
    page.locator("#since").fill(run)
    page.locator("#since-form button").click()
    expect(page.locator("#arrived-status")).to_have_text(f"Nothing is new or changed since {run}.")


def press_the_words(page, downloads):
    write_words("store", "speech", {"a": [(second, second + 1, f"red number {second}") for second in range(60)]})
    write_words("store", "screen", {"a": [(30, 32, "BREAKING")]})
    page.goto("/?q=red number 7")
    expect(page.locator("#results .passage")).to_have_count(1)
    page.locator("#words").select_option("0")
    expect(page.locator("#results .passage")).to_have_count(0)
    page.goto("/")
    page.locator("#said").fill("31")
    page.locator("#written").fill("breaking")
    page.locator("#written").press("Enter")
    expect(page.locator("#results mark")).to_have_text(["31", "BREAKING"])
    page.locator("#results .passage").first.click()
    video = settled_video(page)
    video.evaluate("video => video.pause()")
    page.locator("#subtitles").uncheck()
    assert video.evaluate("video => video.textTracks[0].mode") == "disabled"
    page.locator("#lines").evaluate("lines => lines.scrollTo(0, 0)")
    page.locator("#follow").click()
    page.locator(".line").nth(50).click()
    assert video.evaluate("video => video.currentTime") >= 50
    page.locator("#moments .passage").last.click()
    assert 30 <= video.evaluate("video => video.currentTime") < 50
    page.locator("#track").select_option("screen")
    expect(page.locator(".line")).to_have_text("0:30.0 BREAKING")
    for name, start in {"SRT": "1", "VTT": "WEBVTT", "Text": "BREAKING"}.items():
        assert downloaded(downloads, page.get_by_role("link", name=name)).read_text().startswith(start)
    page.goto("/?view=store")
    expect(page.locator("#store-words td:first-child")).to_have_text(["On screen", "Speech"])


def assert_clip_lasts(path, seconds):
    with av.open(str(path)) as clip:
        assert clip.duration / av.time_base == pytest.approx(seconds, abs=0.1)


def watched_controls(page):
    """Return the sets that fill with the kinds of controls that are `seen`, and those that are `pressed`."""
    kinds = {"seen": set(), "pressed": set()}
    page.expose_function("reportControl", lambda line: kinds[line.partition(":")[0]].add(line.partition(":")[2]))
    page.add_init_script(WATCH_CONTROLS)
    return kinds["seen"], kinds["pressed"]


def test_every_control_is_pressed_and_does_its_work(page, downloads):
    seen, pressed = watched_controls(page)
    page.goto("/")
    page.get_by_label("Token").fill(TOKEN)
    page.get_by_role("button", name="Open").click()
    press_the_query_and_its_filters(page)
    press_the_lists(page, downloads)
    press_a_card(page, downloads)
    press_the_player(page, downloads)
    press_the_views(page)
    press_the_stores_lists(page)
    press_the_words(page, downloads)
    assert seen - pressed == set()

    # A control that is added and not pressed would be noticed.
    page.goto("/")
    page.evaluate("""() => {
      const made = (tag, properties) => Object.assign(document.createElement(tag), properties);
      document.querySelector("#player form").append(made("button", { textContent: "New" }));
      document.querySelector("footer").append(made("div", { id: "new", onclick() {} }));
      return new Promise(requestAnimationFrame).then(() => reportControl("seen:#q"));
    }""")
    assert seen - pressed == {"#player button New", "#new"}
