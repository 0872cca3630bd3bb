import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import framebank
from framebank.errors import UsageError
from framebank.index.search.ranking import Ranker
from framebank.jobs.runners import job
from framebank.jobs.server import cards, media, served, service, store_routes
from framebank.jobs.server.responses import for_visitors
from framebank.pipeline.queries.encoders import Encoder
from tests.heads.world import captioned, with_moments
from tests.stores import fill, scenes
from tests.videos import write_colours

TRICKY = "=<img src=x onerror=alert(1)>"
TOKEN = "0123456789abcdef"
MEDIA_ROUTES = ("thumbnail", "playback", "video", "stream.m3u8", "piece.ts", "clip")


@pytest.fixture(autouse=True)
def store(here, in_process):
    write_colours("videos/a/mixed.mp4", "blue", "blue", "red", "green")
    write_colours(f"videos/{TRICKY}.avi", "yellow")
    (here / "videos/broken.mp4").write_text("no video")
    framebank.extract("videos", "store", model=["colour", "number"])


@pytest.fixture
def client():
    with TestClient(framebank.create_app("store"), "http://localhost:8000") as client:
        yield client


def png(colour):
    Image.new("RGB", (2000, 1500), colour).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def test_it_answers_as_the_commands_do(client):
    assert client.get("/api/search?q=red").json() == [hit.to_json() for hit in framebank.search("red", "store")]
    located = framebank.locate("red", "store", video="a/mixed")
    assert client.get("/api/locate?q=red&video=a/mixed").json() == [hit.to_json() for hit in located]
    sequence = "/api/locate?q=red&then=green&within=0&min_score=0.9"
    assert [(hit["start"], hit["end"]) for hit in client.get(sequence).json()] == [(2, 4)]
    assert client.get("/api/locate?q=red&within=1").status_code == 400
    assert client.post("/api/search?top=1", content=png("lime")).json()[0]["start"] == 3
    assert client.get("/api/search?like=a/mixed&time=2.5&top=1").json()[0]["start"] == 2
    assert client.get("/api/timeline?q=red&video=a/mixed").json()["score"] == pytest.approx([0, 0, 1, 0], abs=0.02)
    rows = client.get("/api/features?video=a/mixed&model=colour&start=2&end=3").json()
    assert (rows["start"], rows["features"]) == ([2], [pytest.approx([1, 0, 0], abs=0.02)])
    assert f'"\'{TRICKY}"' in client.get("/api/search?q=red&format=csv").text
    assert client.get("/api/search?q=blue&format=trec&top=1").text.startswith("1 0 a/mixed 1 0.9")


def test_the_store_its_health_and_its_metrics(client):
    found = client.get("/api/store").json()
    assert [(feature["text"], feature["coverage"]) for feature in found["features"]] == [(True, 1), (False, 1)]
    assert found["failed"][0]["source"].endswith("broken.mp4")
    assert found["runs"][0]["speed"] > 0
    assert client.get("/health").json() == {"status": "ok"}
    metrics = client.get("/metrics").text
    assert 'framebank_request_seconds_count{route="/api/store",status="200"} 1' in metrics
    assert 'framebank_videos{feature="colour@1fps"} 2' in metrics
    assert "/api/locate" in client.get("/openapi.json").json()["paths"]


def test_thumbnails_and_clips_show_the_second_that_is_asked_for(client):
    image = Image.open(io.BytesIO(client.get("/api/thumbnail?video=a/mixed&time=2.5").content))
    assert image.getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=8)
    with av.open(io.BytesIO(client.get("/api/clip?video=a/mixed&start=3").content)) as clip:
        assert next(clip.decode()).to_image().getpixel((5, 5)) == pytest.approx((0, 255, 0), abs=8)
    part = client.get("/api/video?video=a/mixed", headers={"range": "bytes=4-7"})
    assert (part.status_code, part.content) == (206, b"ftyp")
    assert not client.get("/api/playback", params={"video": TRICKY}).json()["direct"]


def test_it_serves_stored_videos_only(client, here):
    for name in ("videos/a/mixed.mp4", str(here / "videos/a/mixed.mp4"), "../videos/a/mixed", "broken"):
        assert client.get("/api/video", params={"video": name}).status_code == 404
    (here / "videos/a/mixed.mp4").write_text("another file")
    assert "has changed since it was stored" in client.get("/api/video?video=a/mixed").json()["detail"]
    assert client.get(f"/api/search?q=red&model=colour={here}").status_code == 400
    assert client.get(f"/api/search?q=red&head={here}").status_code == 400


def test_with_ids_the_other_videos_do_not_exist():
    with TestClient(framebank.create_app("store", ids=[TRICKY]), "http://localhost") as client:
        for path in ("search?q=red", "locate?q=red"):
            assert {hit["video"] for hit in client.get(f"/api/{path}").json()} == {TRICKY}
        for path in (*MEDIA_ROUTES, "features", "timeline", "locate"):
            assert client.get(f"/api/{path}?q=red&video=a/mixed&number=0").status_code == 404
        assert client.get("/api/moments?q=red&video=a/mixed").json() == []
        for path in ("search", "results", "moments", "timeline"):
            assert client.get(f"/api/{path}", params={"like": "a/mixed", "video": TRICKY}).status_code == 404


@pytest.mark.slow
def test_each_limit_refuses_by_name(client, monkeypatch):
    def refusal(response):
        return f"{response.status_code} {response.json()['detail']}"

    assert refusal(client.get(f"/api/search?q={'a' * 1001}")) == "422 q: String should have at most 1000 characters"
    assert refusal(client.get("/api/search?q=a&top=1001")) == "422 top: Input should be less than or equal to 1000"
    assert refusal(client.post("/api/search", content=bytes(11 << 20))) == "413 an image may have at most 10 MiB"
    assert refusal(client.post("/api/search", content=b"x")).startswith("400 the image: is not a JPEG")
    assert refusal(client.get("/api/clip?video=a/mixed&end=601")).startswith("422 a clip lasts from 0 to 600 s")
    assert refusal(client.get("/api/piece.ts?video=a/mixed&number=1")) == "400 the last piece of 'a/mixed' is number 0"
    assert refusal(client.get("/api/moments?q=a" + "&video=v" * 25)).startswith(
        "422 video: List should have at most 24"
    )
    assert refusal(client.get("/api/embed?" + "&q=a" * 65)).startswith("422 q: List should have at most 64")
    assert refusal(client.post("/api/download?format=csv", json=[{"video": "v"}])).startswith("422 score: Field req")
    assert refusal(client.get("/api/search?q=+")) == "400 the query is empty"

    busy, release = threading.Barrier(3), threading.Event()
    monkeypatch.setattr(media, "write_clip", lambda *call: (busy.wait(), release.wait(), call[3].touch()))
    with ThreadPoolExecutor() as threads:
        running = [threads.submit(client.get, "/api/clip?video=a/mixed") for _ in range(2)]
        busy.wait()
        assert refusal(client.get("/api/clip?video=a/mixed")).startswith("503 2 clips are being cut")
        release.set()
    assert [own.result().status_code for own in running] == [200, 200]


@pytest.mark.slow
def test_a_parameter_that_is_given_twice_is_a_list_or_is_refused(client):
    lists, paths = set(), client.get("/openapi.json").json()["paths"]
    for path, method, operation in ((path, *item) for path, methods in paths.items() for item in methods.items()):
        for name in (parameter["name"] for parameter in operation.get("parameters", ())):
            answer = client.request(method, path, params=[(name, "1"), (name, "2")])
            if (answer.status_code, answer.json()) != (
                422,
                {"detail": f"{name}: is given 2 times, and takes one value"},
            ):
                lists.add(name if name in ("where", "then") else f"{path} {name}")
    assert lists == {"where", "then", "/api/embed q", "/api/moments video"}
    assert client.get("/api/search?q=red&then=a&then=b").status_code == 422
    assert client.get("/api/locate?q=blue&then=red&then=green&top=1").json()[0]["end"] == 4


def test_a_feature_is_indexed_if_the_index_that_it_shares_holds_it():
    def indexed():
        return {feature["name"]: feature["indexed"] for feature in client.get("/api/store").json()["features"]}

    fill("joint", "words", scenes(60, 3))
    framebank.build_index("joint")
    fill("joint", "words", scenes(5, 3, prefix="i"), imported=True)
    with TestClient(framebank.create_app("joint"), "http://localhost") as client:
        assert indexed() == {"words@1fps": True, "words@1fps-imported": False}
        framebank.build_index("joint")
        assert indexed() == {"words@1fps": True, "words@1fps-imported": True}


def test_only_loopback_names_and_its_own_page_are_answered(client):
    for host, status in {
        "127.0.0.1:1": 200,
        "[::1]:80": 200,
        "localhost.example": 421,
        "127.0.0.1.example:80": 421,
    }.items():
        assert client.get("/health", headers={"host": host}).status_code == status
    assert client.get("/api/store", headers={"sec-fetch-site": "cross-site"}).status_code == 403
    with pytest.raises(UsageError, match="needs a token"):
        framebank.serve("store", host="0.0.0.0")


def test_with_a_token_nothing_is_answered_without_it():
    with TestClient(framebank.create_app("store", token=TOKEN), "http://search.example") as client:
        for path in ("/", "/?token=wrong", "/api/store", "/metrics", "/docs", "/api/video?video=a/mixed"):
            assert client.get(path).status_code == 401
        assert client.get("/api/store", headers={"authorization": f"Bearer {TOKEN}"}).status_code == 200
        assert str(client.get(f"/?token={TOKEN}&q=red").url) == "http://search.example/?q=red"
        assert client.get("/api/store").status_code == 200


def test_queries_that_wait_together_are_one_batch_and_fail_alone():
    sizes, release = [], threading.Event()
    running = service.Service("store", [], None, (), sizes.append)
    for queries, expected in ((["red", "blue", "green"], [3]), (["red", " "], [2, 1, 1])):
        running.call(release.wait)
        time.sleep(0.1)
        futures = [running.search(service.RankingChoice(), query, 1 + at) for at, query in enumerate(queries)]
        release.set()
        assert len(futures[0].result()) == 1
        assert (futures[-1].exception() is None) == (len(queries) == 3)
        assert sizes == expected
        sizes.clear()
        release.clear()
    running.close()


def test_the_pages_searches_are_batched_and_keep_the_version_that_was_searched(monkeypatch):
    sizes, release, search = [], threading.Event(), Ranker.search
    running = service.Service("store", [], None, (), sizes.append)

    def ask(text):
        return cards.results(running, cards.PageQuery(text, service.RankingChoice()), as_moments=False, top=1)

    def search_and_replace(*arguments):
        hits = search(*arguments)
        write_colours("videos/a/mixed.mp4", "green")
        framebank.extract("videos", "store")
        return hits

    (before,) = ask("red").result()["hits"]
    monkeypatch.setattr(Ranker, "search", search_and_replace)
    running.call(release.wait)
    red, yellow = ask("red"), ask("red green")
    release.set()
    running.close()
    assert sizes == [1, 2]
    assert red.result()["hits"] == [before]
    assert yellow.result()["hits"][0]["video"] == TRICKY


@pytest.mark.slow
def test_a_search_waits_for_the_moments_of_a_few_rows_only(client, monkeypatch):
    turns, find, search = [], cards.MomentFinder.find, Ranker.search
    videos = ["a/mixed", "absent", TRICKY]
    together = client.get("/api/moments", params={"q": "red", "video": videos}).json()

    def find_beside_a_search(finder, videos):
        turns.append(videos[0])
        finder.service.search(service.RankingChoice(), "red", 1)
        return find(finder, videos)

    monkeypatch.setattr(cards, "ROWS_A_TURN", 0)
    monkeypatch.setattr(cards.MomentFinder, "find", find_beside_a_search)
    monkeypatch.setattr(Ranker, "search", lambda *arguments: turns.append("search") or search(*arguments))
    answers = client.get("/api/moments", params={"q": "red", "video": videos}).json()
    assert [answer["video"] for answer in answers] == ["a/mixed", TRICKY]
    assert answers == together
    assert turns.index("search") < turns.index(TRICKY)


@pytest.fixture
def two_recent_texts(monkeypatch):
    monkeypatch.setattr(service, "RECENT_TEXTS", 2)


@pytest.mark.slow
def test_a_page_encodes_its_text_once_and_only_recent_texts_are_kept(two_recent_texts, client, monkeypatch):
    encoded, encode = [], Encoder.encode_texts
    monkeypatch.setattr(
        Encoder, "encode_texts", lambda self, texts, **options: encoded.extend(texts) or encode(self, texts, **options)
    )
    for route in ("results", "moments", "timeline", "locate"):
        assert client.get(f"/api/{route}", params={"q": "red", "video": "a/mixed"}).json()
    assert encoded == ["red"]
    for text in ("green", "red", "blue", "red", "green"):
        [expected] = framebank.search(text, "store", top=1)
        del encoded[-1]
        assert client.get("/api/search", params={"q": text, "top": 1}).json() == [expected.to_json()]
    assert encoded == ["red", "green", "blue", "green"]


@pytest.mark.slow
def test_new_videos_are_found_without_a_restart(client):
    framebank.build_index("store")
    assert len(client.get("/api/search?q=red").json()) == 2
    framebank.extract(write_colours("new.mp4", "red"), "store")
    assert client.get("/api/search?q=red").json()[0]["video"] == "new"
    assert client.get("/api/thumbnail?video=new").status_code == 200


@pytest.mark.slow
def test_heads_are_offered_by_name(here):
    with_moments("world", here / "moments.csv", count=6, seed=5)
    captioned("world", here / "captions.csv", count=8)
    framebank.train("laff", "world", "captions.csv", "heads/fused", settings={"epochs": 1})
    framebank.train("mgqp", "world", "moments.csv", "heads/moments", settings={"epochs": 1})
    with TestClient(framebank.create_app("world", head=["heads/fused", "heads/moments"]), "http://localhost") as client:
        captioned("world", here / "more.csv", count=2, seed=1)
        found = client.get("/api/search?q=w1&head=fused").json()
        assert found == [hit.to_json() for hit in framebank.search("w1", "world", head="heads/fused")]
        assert len(found) == 10
        expected = framebank.locate("w1", "world", head="heads/moments")
        assert client.get("/api/locate?q=w1&head=moments").json() == [hit.to_json() for hit in expected]
        for head, video in (("fused", "v0-1"), ("moments", "v5-1")):
            assert client.get(f"/api/results?q=w1&head={head}").json()["hits"]
            assert client.get(f"/api/moments?q=w1&head={head}&video={video}").json()[0]["moments"]
            assert client.get(f"/api/timeline?q=w1&head={head}&video={video}").json()["score"]


@pytest.mark.slow
def test_embed_gives_the_functions_vectors(client):
    answer = client.get("/api/embed?q=red&q=green+blue").json()
    assert answer == {"feature": "colour@1fps", "vectors": framebank.embed(["red", "green blue"], "store").tolist()}
    expected = framebank.embed(Image.open(io.BytesIO(png("orange"))), "store")
    assert client.post("/api/embed", content=png("orange")).json()["vectors"] == expected.tolist()


@pytest.mark.slow
def test_every_route_forgets_a_removed_video_without_a_search_between():
    for options in ({}, {"ids": ["a/mixed", TRICKY]}):
        framebank.extract("videos", "store", restore=True)
        with TestClient(framebank.create_app("store", **options), "http://localhost") as client:
            addresses = [f"/api/{route}?video=a/mixed&number=0" for route in (*MEDIA_ROUTES, "features")]
            assert {client.get(address).status_code for address in addresses} == {200}
            framebank.remove("store", ["a/mixed"])
            assert {client.get(address).status_code for address in addresses} == {404}
            assert 'framebank_videos{feature="colour@1fps"} 1' in client.get("/metrics").text
            assert [hit["video"] for hit in client.get("/api/search?q=red").json()] == [TRICKY]
            assert client.get("/api/store").json()["videos"] == 1


@pytest.mark.slow
def test_a_moved_file_is_found_at_once_and_keeps_its_version(client, here, monkeypatch):
    monkeypatch.setattr(served, "REFRESH_SECONDS", 1000)
    version = client.get("/api/playback?video=a/mixed").json()["version"]
    (here / "videos").rename("moved")
    detail = client.get("/api/video?video=a/mixed").json()["detail"]
    assert "If it has moved, run `framebank relocate`" in detail
    assert "videos" not in detail
    framebank.extract("moved", "store")
    assert client.get(f"/api/video?video=a/mixed&version={version}").status_code == 200


@pytest.mark.slow
def test_rows_of_old_content_never_get_the_new_content(client, monkeypatch):
    """A job that is killed has not yet dropped the other features' rows."""
    monkeypatch.setattr(job, "hide_outdated_rows", lambda store: None)
    write_colours("videos/a/mixed.mp4", "green")
    framebank.extract("videos", "store", model="number")
    (hit,) = client.get("/api/results?q=red&top=1").json()["hits"]
    for route in MEDIA_ROUTES:
        answer = client.get(f"/api/{route}", params={"video": "a/mixed", "version": hit["version"], "number": 0})
        assert answer.status_code == 410


def test_only_an_answer_for_one_version_may_be_kept(client):
    version = client.get("/api/playback?video=a/mixed").json()["version"]
    for route in MEDIA_ROUTES:
        assert client.get(f"/api/{route}?video=a/mixed&number=0").headers["cache-control"] == "no-store"
    assert "max-age" in client.get(f"/api/thumbnail?video=a/mixed&version={version}").headers["cache-control"]
    assert f"version={version}" in client.get("/api/stream.m3u8?video=a/mixed").text


@pytest.mark.slow
def test_pieces_in_a_row_come_from_one_conversion(client, monkeypatch):
    framebank.extract(write_colours("long.mp4", *["red"] * 16), "store")
    firsts, segments_from = [], media.segments_from
    monkeypatch.setattr(media, "segments_from", lambda *call: firsts.append(call[2]) or segments_from(*call))
    pieces = [client.get(f"/api/piece.ts?video=long&number={number}").content for number in (0, 1, 3, 2, 1)]
    assert firsts == [0, 3, 1]
    assert pieces[1] == pieces[4]


@pytest.mark.slow
def test_tests_of_metadata_narrow_a_request_and_a_server(here):
    def found(client, address):
        answer = client.get(f"/api/{address}").json()
        return {hit["video"] for hit in (answer["hits"] if "results" in address else answer)}

    write_colours("new.mp4", "red")
    (here / "list.csv").write_text("path,id,year\nvideos/a/mixed.mp4,a/mixed,2020\nnew.mp4,new,2024\n")
    framebank.extract("list.csv", "store")
    with TestClient(framebank.create_app("store", where="year>2000"), "http://localhost") as client:
        for route in ("search", "locate", "results"):
            assert found(client, f"{route}?q=red") == {"a/mixed", "new"}
            assert found(client, f"{route}?q=red&where=year<2022") == {"a/mixed"}
            assert found(client, f"{route}?q=red&where=year<2022&where=year>2021") == set()
        assert [client.get(f"/api/count{tests}").json()["videos"] for tests in ("", "?where=year<2022")] == [2, 1]
        assert (
            client.get("/api/search?q=red&where=yaer=1").json()["detail"].startswith("the store has no column 'yaer'")
        )
        (here / "list.csv").write_text("path,id,year\nvideos/a/mixed.mp4,a/mixed,2020\nnew.mp4,new,1999\n")
        framebank.extract("list.csv", "store")
        assert found(client, "search?q=red") == {"a/mixed"}
        assert client.get("/api/thumbnail?video=new").status_code == 404


def test_a_filters_error_tells_nothing_of_a_video_that_is_not_offered(here):
    (here / "list.csv").write_text(f'path,id,size\nvideos/a/mixed.mp4,a/mixed,secret 1\n"videos/{TRICKY}.avi",,2\n')
    framebank.extract("list.csv", "store")
    with TestClient(framebank.create_app("store", ids=[TRICKY]), "http://localhost") as client:
        assert [hit["video"] for hit in client.get("/api/search?q=red&where=size>1").json()] == [TRICKY]


def test_the_apis_errors_are_json_whatever_a_program_accepts(client):
    assert client.get("/api/search", headers={"accept": "text/html, */*"}).json()["detail"].startswith("give one query")


def test_a_video_that_the_reranker_lacks_has_its_moments_from_the_ranking():
    fill("store", "words", {TRICKY: np.ones((1, 64))})
    with TestClient(framebank.create_app("store"), "http://localhost") as client:
        (found,) = client.get("/api/moments?q=red&model=colour&rerank=words&video=a/mixed").json()
        assert [(moment["start"], moment["end"]) for moment in found["moments"]] == [(2, 3)]
        (note,) = client.get("/api/results?like=a/mixed&model=colour&rerank=words").json()["notes"]
        assert note.startswith("The reranker was left out")


def test_a_video_without_times_costs_the_others_no_moments(client, here):
    (here / "rows").mkdir()
    np.save("rows/untimed.npy", np.float32([[1, 0, 0]]))
    framebank.import_features("rows", "store", "colour")
    assert "untimed" in {hit["video"] for hit in client.get("/api/results?q=red").json()["hits"]}
    assert client.get("/api/results?q=red&show=moments").json()["hits"][0]["video"] == "a/mixed"
    assert "import them with `fps`" in client.get("/api/locate?q=red&video=untimed").json()["detail"]


def test_more_like_a_shot_leaves_out_only_that_shot():
    fill("shots", "colour", {"v": np.eye(3).repeat(2, 0), "w": np.eye(3)[:2]}, rows_per_shot=2)
    with TestClient(framebank.create_app("shots"), "http://localhost") as client:
        hits = client.get("/api/results?like=v&time=2.5").json()["hits"]
        assert hits[0]["shot"] == "shotw_1"
        assert {hit["shot"] for hit in hits} == {"shotw_1", "shotv_1", "shotv_3"}


@pytest.mark.slow
def test_duplicates_are_those_of_the_command_and_follow_the_store(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(20, 64))
    fill("copies", "words", {"one": rows, "part": rows[5:15]} | scenes(5, 10))
    calls, search = [], store_routes.duplicates
    monkeypatch.setattr(
        store_routes, "duplicates", lambda *call, **options: calls.append(1) or search(*call, **options)
    )
    with TestClient(framebank.create_app("copies"), "http://localhost") as client:
        for _ in range(2):
            assert client.get("/api/duplicates").json() == framebank.duplicates("copies") != []
        assert len(calls) == 1
        framebank.remove("copies", ["part"])
        assert client.get("/api/duplicates").json() == []


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("/data/my store: holds no videos yet", "the store holds no videos yet"),
        ("/data/my store/colour@1fps: has no video 'a/b'", "colour@1fps: has no video 'a/b'"),
        ("/home/my name/heads/fused: a head takes a text", "fused: a head takes a text"),
        ("it cannot be read from https://host:8443/secret/v.mp4: 403", "it cannot be read from v.mp4: 403"),
        ("[Errno 2] No such file: '/a/b/c.bin'", "[Errno 2] No such file: 'c.bin'"),
        ("the filter date=2024/3/5: write a number", "the filter date=2024/3/5: write a number"),
        ("/data/my store: several features fit", "several features fit"),
        ("/home/o'brien/clips/a.mp4: is gone", "a.mp4: is gone"),
    ],
)
def test_messages_lose_the_servers_folders(message, shown):
    assert for_visitors(message, "/data/my store") == shown
