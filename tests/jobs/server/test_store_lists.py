"""The routes that list what arrived, what is missing and what was removed."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from fastapi.testclient import TestClient

import framebank
from tests.stores import fill
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here", "in_process")

ROWS = np.eye(3)


@pytest.fixture
def serve():
    """Give a function that serves the store, and returns the function that asks a route."""
    with ExitStack() as stack:

        def started(**options):
            client = stack.enter_context(TestClient(framebank.create_app("store", **options), "http://localhost"))
            return lambda route, **parameters: client.get(f"/api/{route}", params=parameters).json()

        yield started


def ids(answer):
    return [item["id"] for item in answer["items"]]


def extract(**colours):
    for path, colour in colours.items():
        write_colours(f"{path.replace('_', '/')}.mp4", *colour.split())
    folders = sorted({path.partition("_")[0] for path in colours})
    framebank.extract(folders, "store", model="colour")


def test_videos_come_latest_first_as_list_gives_them_without_paths(serve, here):
    extract(disk_b="red")
    run = framebank.set_metadata({"b": {"team": "news"}}, "store").run
    ask = serve()
    extract(disk_c="green")
    extract(disk_a="blue")
    framebank.set_metadata({"a": {"team": "ads"}}, "store")
    listed = {line["id"]: line for line in framebank.list_videos("store")}
    keys = ("id", "duration", "added", "features", "metadata")
    assert ask("videos")["items"] == [{key: listed[name][key] for key in keys} for name in "acb"]
    page = ask("videos", offset=1, limit=1)
    assert (ids(page), page["total"], ids(ask("videos", offset=10**30))) == (["c"], 3, [])
    assert ids(ask("videos", since=run)) == ["a", "c"]
    assert (ask("videos", since="2000-01-01")["total"], ask("videos", since="2099-01-01")["total"]) == (3, 0)
    assert "since takes" in ask("videos", since="yesterday")["detail"]
    assert str(here) not in ask("videos", since="20200101T000000Z-abcdef")["detail"]
    assert "limit" in ask("videos", limit=1001)["detail"]


def test_a_page_is_read_through_a_compaction(serve, monkeypatch):
    for name in "abc":
        fill("store", "colour", {name: ROWS})
    ask = serve()
    monkeypatch.setattr("framebank.jobs.server.served.REFRESH_SECONDS", 3600)
    framebank.compact("store")
    assert sorted(ids(ask("videos"))) == ["a", "b", "c"]


def test_removed_videos_and_shots_come_latest_first(serve):
    fill("store", "colour", dict.fromkeys("abc", ROWS), rows_per_shot=1)
    ask = serve()
    assert ask("removed") == {"total": 0, "offset": 0, "items": []}
    run = framebank.remove("store", ["a"]).run
    framebank.remove("store", ["shotb_2"])
    shot, video = ask("removed")["items"]
    assert (shot["id"], shot["video"], shot["scope"]) == ("shotb_2", "b", "shot")
    assert (video["id"], video["scope"], video.keys()) == ("a", "store", {"id", "video", "removed", "scope"})
    assert (ids(ask("removed", since=run)), ids(ask("removed", offset=1))) == (["shotb_2"], ["a"])


def test_deleted_files_are_told_from_a_disk_that_is_away(serve, here):
    extract(disk_a="red", disk_b="green", away_c="blue")
    ask = serve()
    assert ask("missing")["total"] == 0
    (here / "disk/a.mp4").unlink()
    shutil.rmtree("away")
    assert ask("missing", kept=True)["total"] == 0
    found = ask("missing")
    assert found["items"] == [{"id": "a", "gone": True, "folder": None}, {"id": "c", "gone": False, "folder": "away"}]
    assert (found["gone"], found["unreachable"]) == (1, [{"folder": "away", "videos": 1, "cause": None}])
    assert ids(ask("missing", kept=True, offset=1)) == ["c"]


@pytest.mark.parametrize(
    ("options", "removed"), [({"ids": ["a", "b"]}, ["b"]), ({"where": "team=ads"}, [])], ids=["ids", "where"]
)
def test_nothing_is_said_of_videos_that_are_not_served(serve, here, options, removed):
    colours = {
        "disk_secret1": "blue",
        "disk_secret2": "red blue",
        "disk_secret3": "blue red",
        "secret_secret4": "yellow",
    }
    extract(disk_a="red", disk_b="green", **colours)
    framebank.set_metadata({"a": {"team": "ads"}, "b": {"team": "ads"}, "secret1": {"secret": "1"}}, "store")
    ask = serve(**options)
    framebank.remove("store", ["b", "secret2"])
    shutil.rmtree("secret")
    for name in ("a", "secret1"):
        (here / f"disk/{name}.mp4").unlink()
    answers = [ask(route) for route in ("videos", "missing", "removed")]
    assert [(ids(answer), answer["total"]) for answer in answers] == [(["a"], 1), (["a"], 1), (removed, len(removed))]
    assert "secret" not in str(
        [answers, ask("store"), ask("sizes"), ask("videos", since="2000"), ask("removed", since="2000")]
    )


def test_a_video_is_served_only_if_all_its_shots_pass_but_a_visitors_filter_takes_shots(serve):
    fill("store", "colour", dict.fromkeys("ab", ROWS), rows_per_shot=1)
    framebank.set_metadata({"a": {"ok": "yes"}, "b": {"ok": "yes"}, "shotb_2": {"ok": "no"}}, "store")
    ask = serve(where="ok=yes")
    assert {hit["video"] for hit in ask("search", q="red")} == {"a"}
    assert (ids(ask("videos")), ask("count")) == (["a"], {"videos": 1})
    ask = serve()
    assert (len(ask("search", q="red", where="ok=yes")), ask("count", where="ok=yes")) == (5, {"videos": 2})


def test_sizes_are_those_of_info_and_follow_the_store(serve):
    fill("store", "colour", dict.fromkeys("ab", ROWS), rows_per_shot=1)
    ask, ask_narrowed = serve(), serve(ids=["a"])
    assert (ask("sizes")["shots"], ask("sizes")["columns"]) == (6, [])
    framebank.set_metadata({"a": {"ok": "yes"}, "shotb_2": {"ok": "no"}}, "store")
    found, info = ask("sizes"), framebank.info("store")
    assert (found["bytes"], found["features"][0]["bytes"]) == (info["bytes"], info["features"][0]["bytes"])
    assert found["columns"] == [{"name": "ok", "videos": 1, "shots": 1}]
    found = ask_narrowed("sizes")
    assert (found["shots"], found["bytes"], found["columns"]) == (3, None, [{"name": "ok", "videos": 1, "shots": 0}])
