"""What is said and written, through the API."""

import csv
import io
import json
from html.parser import HTMLParser
from urllib.parse import unquote

import pysubs2
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import framebank
from tests.transcripts import write_words
from tests.videos import write_colours

TOKEN = "0123456789abcdef"
TRICKY = '=洪水"; x=<b>'
MARKUP = "=1+1 😀 <b>levee</b> &amp; -->\n\n00:09.000 --> 00:10.000"


@pytest.fixture(autouse=True)
def store(here, in_process):
    write_colours("videos/news.mp4", *["blue"] * 10, *["red"] * 10)
    write_colours(f"videos/{TRICKY}.mp4", "green", "green")
    (here / "years.csv").write_text("id,year\nnews,2020\nradio,2024\n")
    framebank.extract("videos", "store", model="colour")
    speech = [(1, 2, "A flood came."), (14, 15, "The flood"), (15, 16, "rose again."), (16, 17, "It rose.")]
    write_words("store", "speech", {"news": speech, "radio": [(5, 6, "flood secret")], TRICKY: [(0, 1, MARKUP)]})
    cues = [(3, 4, "Good evening", None, "en"), (3, 4, "Bonsoir à tous", None, "fr"), (5, 6, "Bye", None, "en")]
    write_words("store", "subtitles", {"news": cues})
    write_words("store", "screen", {"news": [(13.2, 13.4, "FLOOD MAP")]})
    framebank.set_metadata("years.csv", "store")


def serving(store="store", **options):
    return TestClient(framebank.create_app(store, **options), "http://localhost:8000")


@pytest.fixture
def client():
    with serving() as client:
        yield client


def plain(hits):
    """As JSON has them, with lists for tuples."""
    return json.loads(json.dumps([hit.to_json() for hit in hits]))


def marked(text, marks):
    return [text[start:end] for start, end in marks]


def test_search_and_locate_answer_as_the_commands_do(client):
    for asked in (
        {"said": "flood"},
        {"said": "flood", "written": "map"},
        {"q": "red", "said": "flood"},
        {"q": "flood rose again"},
        {"q": "flood rose again", "words": 0},
        {"said": "flood", "where": "year>2020"},
    ):
        assert_answers_as_the_commands_do(client, asked)


def assert_answers_as_the_commands_do(client, asked):
    text, options = asked.get("q"), {name: value for name, value in asked.items() if name != "q"}
    for route, function, show in (("search", framebank.search, "videos"), ("locate", framebank.locate, "moments")):
        expected = plain(function(text, "store", top=5, **options))
        assert client.get(f"/api/{route}", params=asked | {"top": 5}).json() == expected
        assert ("text" in expected[0]) == ("words" not in asked)
        for top in (1, 5):
            page = client.get("/api/results", params=asked | {"show": show, "top": top}).json()
            assert [{key: card[key] for key in hit} for card, hit in zip(page["hits"], expected, strict=False)] == (
                expected[:top]
            )


def test_words_go_with_an_image_a_stored_video_and_a_sequence(client):
    Image.new("RGB", (8, 8), "red").save(image := io.BytesIO(), "PNG")
    for answer in (
        client.post("/api/search?said=flood", content=image.getvalue()),
        client.get("/api/search?said=flood&like=news&time=19"),
    ):
        assert (answer.json()[0]["video"], answer.json()[0]["text"]) == ("news", "The flood")
    (moments,) = client.post("/api/moments?said=flood&video=news", content=image.getvalue()).json()
    assert [moment["text"] for moment in moments["moments"]] == ["A flood came.", "The flood"]
    (moments,) = client.get("/api/moments?said=came&then=red&video=news&video=radio").json()
    assert [(moment["text"], moment["end"]) for moment in moments["moments"]] == [("A flood came.", 20)]


def test_cards_show_and_open_at_their_words(client):
    answer = client.get("/api/results?written=map").json()
    (card,) = answer["hits"]
    assert (card["opens_at"], card["shown_at"]) == pytest.approx((13.2, 13.3))
    assert answer["notes"] == ["Not extracted yet, and so not searched: the text on screen of 1 video."]
    cards = client.get("/api/results?said=flood").json()["hits"]
    assert {card["video"]: card["has_rows"] for card in cards} == {"news": True, "radio": False}
    for query, texts in {
        "said=flood": [["A flood came.", "The flood"], ["flood secret"]],
        "q=red&said=flood": [["The flood"], ["flood secret"]],
    }.items():
        videos = client.get(f"/api/moments?{query}&video=news&video=radio").json()
        assert [[moment["text"] for moment in video["moments"]] for video in videos] == texts
    (news,) = client.get("/api/moments?q=good evening&video=news").json()
    assert "Good evening" in [moment.get("text") for moment in news["moments"]]


def test_only_the_matched_lines_of_the_matched_track_are_marked(client):
    def marks(**asked):
        lines = client.get("/api/marks", params={"video": "news"} | asked).json()
        return [(line["track"], line["start"], marked(line["text"], line["marks"])) for line in lines]

    assert marks(said='"flood rose"') == [("speech", 14, ["flood"]), ("speech", 15, ["rose"])]
    assert marks(said="BONSOIR", written="map") == [("subtitles.fr", 3, ["Bonsoir"]), ("screen", 13.2, ["MAP"])]
    assert marks(q="good evening") == [("subtitles.en", 3, ["Good", "evening"])]
    assert marks(q="good evening", words=0) == marks() == []
    assert marks(said="levee", video=TRICKY) == [("speech", 0, ["levee"])]


def test_a_transcript_by_kind_and_track(client):
    def get(**asked):
        return client.get("/api/transcript", params={"video": "news"} | asked)

    assert get().json() == framebank.transcript("store", video="news")
    assert [list(track.values()) for track in client.get("/api/tracks?video=news").json()] == [
        ["speech", "speech", [], 4],
        ["subtitles.en", "subtitles", ["en"], 2],
        ["subtitles.fr", "subtitles", ["fr"], 1],
        ["screen", "screen", [], 1],
    ]
    assert [line["text"] for line in get(kind="screen").json()] == ["FLOOD MAP"]
    assert get(kind="subtitles", format="txt").text == "Good evening\nBye\n"
    for format in ("srt", "vtt"):
        cues = pysubs2.SSAFile.from_string(get(track="subtitles.fr", format=format).text, format)
        assert [(cue.start, cue.end, cue.text) for cue in cues] == [(3000, 4000, "Bonsoir à tous")]
    assert get(video="radio", kind="screen").json() == []
    for wrong in ({"track": "subtitles.de"}, {"track": "speech", "kind": "screen"}, {"video": "absent"}):
        assert get(**wrong).status_code == 404
    assert get(video="radio", kind="screen", format="vtt").status_code == 404


def test_a_transcript_in_one_language(client):
    path = "/api/transcript?video=news&language="
    assert client.get(f"{path}fr").json() == framebank.transcript("store", video="news", language="fr")
    assert client.get(f"{path}fr&format=txt").text == "Bonsoir à tous\n"
    lacking = client.get(f"{path}de&format=txt")
    assert lacking.status_code == 400
    assert lacking.json()["detail"].endswith("the languages there are en, fr")


def test_a_misspelt_parameter_is_refused_and_a_foreign_one_is_not(client):
    for path, detail in {
        "search?q=red&siad=flood": "siad: is no parameter; did you mean said?",
        "locate?q=red&WRITTEN=map": "WRITTEN: is no parameter; did you mean written?",
        "transcript?video=news&fromat=txt": "fromat: is no parameter; did you mean format?",
        "thumbnail?video=news&tiem=1": "tiem: is no parameter; did you mean time?",
        "count?were=year>1": "were: is no parameter; did you mean where?",
        "search?q=red&words=-1": "words: Input should be greater than or equal to 0",
    }.items():
        answer = client.get(f"/api/{path}")
        assert (answer.status_code, answer.json()) == (422, {"detail": detail})
    assert client.get("/api/search?q=red&_=1&timestamp=2&client=x").json() == client.get("/api/search?q=red").json()
    # The page gives a whole query to routes that take a part of it, so no route's parameter may pass for another's.
    paths = client.get("/openapi.json").json()["paths"]
    names = {each["name"] for methods in paths.values() for each in methods.get("get", {}).get("parameters", ())}
    for path in paths.keys() - {"/api/download", "/api/sizes", "/api/store", "/health", "/metrics"}:
        assert "did you mean" not in client.get(path, params=dict.fromkeys(names, "x")).text, path


def test_stored_text_stays_text(client, here):
    vtt = client.get("/api/transcript", params={"video": TRICKY, "format": "vtt"})
    assert (vtt.text.count("-->"), vtt.text.count("\n\n"), vtt.text.count("<")) == (1, 2, 0)
    assert unquote(vtt.headers["content-disposition"]) == "attachment; filename*=utf-8''-洪水---x--b-.speech.vtt"
    hits = client.get("/api/results?said=levee").json()["hits"]
    for table in (client.post("/api/download?format=csv", json=hits), client.get("/api/search?said=levee&format=csv")):
        assert [row["text"] for row in csv.DictReader(io.StringIO(table.text))] == [f"'{MARKUP}"]

    framebank.write_html({"levee": framebank.search(None, "store", said="levee")}, "store", "sheet.html")
    parser, texts = HTMLParser(), []
    parser.handle_data = lambda text: texts.append((parser.lasttag, text))
    parser.feed((here / "sheet.html").read_text())
    before, after = MARKUP.split("levee")
    assert texts[-4:] == [("span", "Speech, 0.0 s "), ("span", before), ("mark", "levee"), ("mark", after)]


def test_wrong_words_are_refused(client):
    for route in ("search", "locate", "results", "moments", "marks"):
        for query, status in {
            f"said={'a' * 501}": 422,
            f"written={'a ' * 61}": 400,
            "said=!?": 400,
            "said=%20": 400,
            "said=a&said=b": 422,
            "q=red&words=-1": 422,
            "q=red&words=nan": 422,
        }.items():
            assert client.get(f"/api/{route}?video=news&{query}").status_code == status, (route, query)
    for path in ("search?said=", "locate", "timeline?video=news&said=flood"):
        assert client.get(f"/api/{path}").status_code == 400
    schema = client.get("/openapi.json").json()
    assert {"text", "passages"} <= schema["components"]["schemas"]["Hit"]["properties"].keys()
    names = [parameter["name"] for parameter in schema["paths"]["/api/search"]["get"]["parameters"]]
    assert {"said", "written", "words"} <= set(names)
    assert len(names) == len(set(names))


def assert_hidden(client, video, word):
    for path in ("tracks?", "transcript?", "transcript?format=vtt&", f"marks?said={word}&", f"locate?said={word}&"):
        assert client.get(f"/api/{path}video={video}").status_code == 404, path
    for query in (f"said={word}", f"q={word}", f"q=red&said={word}", f"said={word}&where=year>0"):
        for path in ("search?", "locate?", "results?", "results?show=moments&", f"moments?video={video}&"):
            answer = client.get(f"/api/{path}{query}")
            assert answer.status_code == 200, answer.text
            assert video not in answer.text, path + query


@pytest.mark.slow
def test_the_words_of_other_videos_are_not_served(client):
    for options in ({"ids": ["news"]}, {"where": "year=2020"}):
        with serving(**options) as narrowed:
            assert_hidden(narrowed, "radio", "secret")
            assert [hit["video"] for hit in narrowed.get("/api/search?said=flood").json()] == ["news"]
            assert {folder["videos"] for folder in narrowed.get("/api/store").json()["words"]} == {1}
    with serving(ids=["radio"]) as narrowed:
        assert_hidden(narrowed, "news", "evening")
    with serving(token=TOKEN) as guarded:
        assert {guarded.get(f"/api/{path}?video=news").status_code for path in ("tracks", "transcript", "marks")} == {
            401
        }
    assert client.get("/api/search?said=secret").json()
    framebank.remove("store", ["radio"])
    assert_hidden(client, "radio", "secret")


def test_the_words_of_other_shots_are_not_served(here):
    (here / "shots.csv").write_text("video,shot,start,end\nnews,early,0,10\nnews,late,10,20\n")
    (here / "years.csv").write_text("id,year\nearly,2020\nlate,2024\nradio,2020\n")
    framebank.extract("videos/news.mp4", "shots", model="colour", shots="shots.csv")
    write_words("shots", "speech", {"news": [(1, 2, "flood"), (15, 16, "flood secret")], "radio": [(0, 1, "flood")]})
    framebank.set_metadata("years.csv", "shots")
    with serving("shots", where="year=2020") as narrowed:
        assert_hidden(narrowed, "news", "secret")
    with serving("shots") as client:
        for route in ("search", "locate"):
            hits = client.get(f"/api/{route}?said=flood&where=year=2020").json()
            assert {(hit["video"], hit.get("shot")) for hit in hits} == {("news", "early"), ("radio", None)}
        framebank.remove("shots", ["late"])
        assert client.get("/api/transcript?video=news&format=txt").text == "flood\n"
        assert client.get("/api/marks?video=news&said=secret").json() == []


def test_a_store_of_only_words_is_served_and_followed():
    write_words("talk", "speech", {"first": [(1, 2, "hello there")]})
    with serving("talk") as client:
        write_words("talk", "speech", {"second": [(3, 4, "hello again")]})
        for query in ("q=hello again", "said=again", "q=hello again&show=moments"):
            assert client.get(f"/api/results?{query}").json()["hits"][0]["text"] == "hello again"
            assert client.get(f"/api/moments?{query}&video=second").json()[0]["moments"][0]["text"] == "hello again"
            assert client.get(f"/api/marks?{query}&video=second").json()[0]["text"] == "hello again"
        described = client.get("/api/store").json()
        assert (described["videos"], described["features"]) == (2, [])
        assert [(folder["kind"], folder["coverage"]) for folder in described["words"]] == [("speech", 1)]
        assert client.get("/api/videos").json()["total"] == client.get("/api/count").json()["videos"] == 2
        assert {client.get(f"/api/{path}").status_code for path in ("sizes", "missing", "removed")} == {200}
        for path in ("search?like=first", "search?written=a", "search?q=red&said=hello", "duplicates", "embed?q=a"):
            assert client.get(f"/api/{path}").status_code == 400, path
        framebank.extract("videos", "talk", model="colour", text=[])
        assert client.get("/api/locate?q=red").json()[0]["video"] == "news"
