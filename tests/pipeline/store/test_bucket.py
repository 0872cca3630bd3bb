"""A store in a bucket gives what a local one does, with few requests, and never an old answer."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient

import framebank
from framebank.cli import app
from framebank.errors import FramebankError, UsageError
from framebank.jobs.server import served
from framebank.pipeline.remote import objects
from framebank.pipeline.store.backends import bucket_listing
from framebank.pipeline.store.backends.cache import store_cache
from framebank.pipeline.store.store import Store
from tests.buckets import upload
from tests.stores import fill, scenes
from tests.videos import write_colours, write_video

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def store(proxy, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return f"{s3}/my store"


def fill_both(store, shards=3, videos=20, **options):
    """Write the same rows to `store` and to the folder `local`."""
    for number in range(shards):
        for place in (store, "local"):
            fill(place, "words", scenes(videos, 6, seed=number, prefix=f"s{number}-"), **options)


def rows_of(store):
    units = (unit for block in Store(store).feature().blocks() for unit in block)
    return {name: (rows.features.tobytes(), rows.start.tolist(), rows.end.tolist()) for name, _, rows in units}


def shard_urls(store):
    return [info.url for info in objects.listing(store) if info.url.endswith(".h5")]


def run(*words):
    assert not app(list(map(str, words)), standalone_mode=False)


def requests_of(proxy, action):
    proxy.reset()
    action()
    return [f"{request.method} {request.path}" for request in proxy.requests]


@pytest.mark.slow
def test_videos_are_extracted_searched_served_and_removed(store, in_process, monkeypatch):
    for colour in ("red", "green", "blue"):
        write_colours(f"videos/{colour}.mp4", colour, colour)
    assert framebank.extract("videos", store, model="colour").extracted == 3
    assert framebank.extract("videos", store).unchanged == 3
    assert framebank.search("red", store)[0].video == framebank.locate("red", store)[0].video == "red"
    monkeypatch.setattr(served, "REFRESH_SECONDS", 0)
    with TestClient(framebank.create_app(store), base_url="http://localhost") as client:
        assert client.get("/api/search?q=green").json()[0]["video"] == "green"
        hit = client.get("/api/results?q=red").json()["hits"][0]
        (moment,) = client.get("/api/moments?q=red&video=red").json()[0]["moments"]
        assert (hit["video"], moment["start"], moment["end"]) == ("red", 0, 2)
        assert client.get("/api/store").json()["runs"][0]["status"] == "done"
        assert client.get("/api/duplicates").json() == []
        piece = f"/api/piece.ts?video=red&version={hit['version']}&number=0"
        assert client.get(piece).status_code == 200
        framebank.remove(store, ["red"])
        assert client.get(piece).status_code == 404
        assert "red" not in [hit["video"] for hit in client.get("/api/results?q=red").json()["hits"]]
    assert framebank.compact(store) == (3, 2)  # one holds the removal
    assert list(framebank.open(store).feature()) == ["blue", "green"]
    assert framebank.verify(store).problems == []
    assert sorted(os.listdir()) == ["cache", "videos"]


@pytest.mark.slow
def test_captions_are_kept_in_the_bucket(store, here, in_process):
    from tests.extractors import checkpoints

    checkpoints.blip_captioner(here / "blip"), checkpoints.tokenizer(here / "blip")
    framebank.extract(write_video("v.mp4"), store, model="number")
    assert framebank.caption(store, "captions.jsonl", model="blip=blip") == (1, [])
    assert [step["videos"] for step in framebank.info(store)["steps"]] == [1]


@pytest.mark.slow
def test_a_warm_search_is_one_request_with_an_index_a_head_or_neither(store, proxy):
    fill_both(store, videos=100)
    framebank.compact(store)
    captions = [{"video_id": f"s0-{n:04}", "caption": f"a cat {n}"} for n in range(100)]
    Path("captions.json").write_text(json.dumps({"sentences": captions}))
    framebank.train("laff", store, "captions.json", "head", settings={"epochs": 1})
    run("index", "--store", store)
    assert framebank.search("a cat", store) == framebank.search("a cat", "local")
    for options in ((), ("--exact",), ("--head", "head")):
        for _ in range(2):
            run("search", "a cat", "--store", store, *options)
        (request,) = requests_of(proxy, lambda: run("search", "a cat", "--store", store, *options))  # noqa: B023
        assert "list-type" in request
    fill(store, "words", {"new": np.ones((2, 64))})
    proxy.fail(403, "^(PUT|DELETE|POST)")
    assert [hit.video for hit in framebank.search("a cat", store, head="head", ids=["new"])] == ["new"]


@pytest.mark.slow
def test_a_warm_reader_sees_each_change_at_once(store):
    fill_both(store)
    assert rows_of(store) == rows_of("local")
    for place in (store, "local"):
        fill(place, "words", {"s0-0001": np.ones((2, 64))})
        framebank.remove(place, ["s1-0002"])
    for _ in range(2):
        assert rows_of(store) == rows_of("local")
        framebank.compact(store)


@pytest.mark.parametrize("earlier_merges", [0, 1])
def test_a_compaction_between_two_pages_of_the_listing_hides_nothing(store, monkeypatch, earlier_merges):
    for _ in range(earlier_merges):
        fill_both(store, shards=2, videos=2)
        framebank.compact(store)
    fill_both(store)
    listing, page_break = objects.listing, f"{store}/words@1fps/n"

    def torn_listing(prefix):
        """The merged shard comes too late for the first page, and those that it replaces go before the second."""
        monkeypatch.setattr(objects, "listing", listing)
        yield from [info for info in listing(prefix) if info.url < page_break]
        with monkeypatch.context() as other_machine:
            other_machine.setenv("XDG_CACHE_HOME", "other-cache")
            framebank.compact(store)
        yield from [info for info in listing(prefix) if info.url > page_break]

    rows_of(store)
    monkeypatch.setattr(objects, "listing", torn_listing)
    assert rows_of(store) == rows_of("local")


def test_opening_reads_no_rows_and_verify_reads_the_bucket(store, proxy):
    fill_both(store)
    shutil.rmtree(store_cache().folder)
    requests = requests_of(proxy, lambda: (framebank.info(store), Store(store).feature().ids))
    assert sum(".receipt" in request for request in requests) == 3
    assert not any(".h5" in request for request in requests)
    rows_of(store)
    url = shard_urls(store)[0]
    sound = objects.read(url)
    objects.write(url, sound[: len(sound) // 2] + bytes(2000) + sound[len(sound) // 2 + 2000 :])
    assert f"{url}: the shard is damaged" in framebank.verify(store).problems[0]
    with pytest.raises(FramebankError, match="is damaged"):
        rows_of(store)
    objects.write(url, sound)
    assert rows_of(store) == rows_of("local")


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:-3000] + bytes(3000), lambda _: b""])
def test_damaged_copies_are_fetched_again(store, damage):
    fill_both(store, shards=2, rows_per_shot=2)
    expected = framebank.search("a cat", store)
    for file in store_cache().folder.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert framebank.search("a cat", store) == expected == framebank.search("a cat", "local")


def test_shards_are_read_without_sound_receipts(store):
    fill_both(store, shards=2)
    first, second = (info.url for info in objects.listing(store) if info.url.endswith(".receipt"))
    objects.delete(first)
    objects.write(second, objects.read(second)[:3000])
    shutil.rmtree(store_cache().folder)
    assert rows_of(store) == rows_of("local")


def test_a_store_that_the_first_release_wrote_is_read_from_a_bucket(store, first_release):
    from tests import released

    Path("rows").mkdir()
    np.save("rows/a.npy", np.ones((3, 4)))
    released.python(first_release, "-c", "import framebank; framebank.import_features('rows', 'local', 'm', fps=1)")
    upload("local", store)
    for _ in range(2):
        assert rows_of(store) == rows_of("local")
        framebank.compact(store)


def test_the_cache_is_private_and_drops_what_was_unused_for_longest(store, proxy, monkeypatch):
    monkeypatch.setenv("FRAMEBANK_CACHE_GB", "0.00035")
    stores = [f"{store}{number}" for number in range(3)]
    for place in stores:
        fill(place, "words", {"v": np.ones((1000, 64))})
    for number in (0, 1, 0, 2):
        rows_of(stores[number])
    files = list(store_cache().folder.iterdir())
    assert sum(file.stat().st_size for file in files) <= 350_000
    assert not any(path.stat().st_mode & 0o077 for path in (store_cache().folder, *files))
    assert len(requests_of(proxy, lambda: rows_of(stores[0]))) == 1
    assert any(".h5" in request for request in requests_of(proxy, lambda: rows_of(stores[1])))


@pytest.mark.slow
def test_a_feature_too_large_for_the_cache_is_read_in_ranges(store, proxy, monkeypatch):
    fill_both(store, shards=2, videos=150, rows_per_shot=2)
    framebank.build_index(store)
    shutil.rmtree(store_cache().folder)
    monkeypatch.setenv("FRAMEBANK_CACHE_GB", "0.0001")
    proxy.reset()
    assert rows_of(store) == rows_of("local")
    assert framebank.search("a cat", store) == framebank.search("a cat", "local")
    assert all("range" in request.headers for request in proxy.requests if ".h5" in request.path)


def test_forked_and_spawned_loaders_get_the_rows(store):
    fill_both(store, shards=2, videos=3)
    dataset, expected = (framebank.open(place).feature().dataset(pool="mean") for place in (store, "local"))
    loader = torch.utils.data.DataLoader(dataset, 6, num_workers=1, multiprocessing_context="fork")
    assert torch.equal(next(iter(loader))["features"], torch.stack([item["features"] for item in expected]))
    assert torch.equal(pickle.loads(pickle.dumps(dataset))[0]["features"], expected[0]["features"])


def test_a_store_beside_many_other_objects_is_listed_by_folder(store, monkeypatch):
    monkeypatch.setattr(bucket_listing, "MAX_FOREIGN_OBJECTS", 0)
    fill_both(store, shards=1)
    objects.write(f"{store}/videos/a.mp4", b"x")
    assert rows_of(store) == rows_of("local")


def test_writes_whose_answers_are_lost_do_no_harm(store, proxy, quick_retries):
    for pattern in ("feature.json", r"\.h5"):
        proxy.fail("lost", f"^PUT .*{pattern}", times=1)
    fill_both(store, shards=1)
    assert list(Store(store).labels) == ["words@1fps"]
    assert len(shard_urls(store)) == 1
    assert rows_of(store) == rows_of("local")


def test_a_failing_bucket_is_not_called_damaged(store, proxy, monkeypatch):
    fill_both(store, shards=1)
    monkeypatch.setenv("FRAMEBANK_NETWORK_RETRIES", "0")
    proxy.fail(503, r"\.h5")
    with pytest.raises(FramebankError, match=r"\.h5: the server answered 503"):
        rows_of(store)


def test_a_read_only_bucket_is_searched_and_refuses_writers_before_any_work(store, proxy):
    fill_both(store, shards=1)
    write_colours("v.mp4", "red")
    proxy.reset()
    proxy.fail(403, "^(PUT|DELETE|POST)")
    for write in (
        lambda: framebank.extract("v.mp4", store, model="colour"),
        lambda: framebank.build_index(store),
        lambda: framebank.import_features("absent", store, "words"),
        lambda: framebank.export(store, f"{store}-export"),
    ):
        with pytest.raises(FramebankError, match=r"access is denied|may not write"):
            write()
    assert not any(".h5" in request.path for request in proxy.requests)
    assert framebank.search("a cat", store) == framebank.search("a cat", "local")


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("s3://no-such-bucket/store", "there is no such bucket"),
        ("https://name:hidden@127.0.0.1:9/store", "https:// URL cannot be used"),
        (Path("hdfs://x/store"), "hdfs:// URL cannot be used"),
        ("s3://name:hidden@bucket/store", "takes no credentials"),
        ("s3://", "is not of the form"),
        ("s3//bucket/store", "begins with s3://"),
    ],
)
def test_an_unusable_store_is_refused(store, place, cause):
    with pytest.raises(FramebankError, match=cause) as refusal:
        Store(place, create=True)
    assert "hidden" not in str(refusal.value)
    assert os.listdir() == []


def test_a_whole_bucket_is_a_store_too(store, s3, proxy):
    fill_both(s3, shards=1)
    assert rows_of(s3) == rows_of("local")
    assert len(requests_of(proxy, lambda: rows_of(s3))) == 1


def test_a_url_names_one_store_however_it_is_typed(store):
    fill_both(store, shards=1)
    assert {Store(place).path for place in (store, f"{store}/", Path(store), f"S{store[1:]}")} == {Store(store).path}
    with pytest.raises(UsageError, match="must be a local path"):
        framebank.locate("a cat", store, plot=f"{store}/plot.png")
