import io
import logging
import os
import random
import shutil
import tarfile
import threading

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.planning.task import Task
from framebank.pipeline.remote import objects
from framebank.pipeline.sources.finding.listing import Sources
from framebank.pipeline.sources.finding.looking_up import looked_up
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.store.store import Store
from framebank.pipeline.worker.prefetch import Prefetcher
from tests.buckets import SECRET_KEY, upload
from tests.extractors import checkpoints
from tests.fake_cuda import fake_cuda  # noqa: F401
from tests.pipeline.decode.fake_nvdec import fake_nvdec  # noqa: F401
from tests.videos import SHARED, needs_shared, numbers_in, write_colours, write_video

pytestmark = pytest.mark.usefixtures("here", "in_process", "quick_retries")


def extract(sources, store="store", **options):
    return framebank.extract(sources, store, **{"model": "number", "device": "cpu"} | options)


def numbers(store="store"):
    feature = Store(store).feature()
    return {video: numbers_in(feature[video].features) for video in feature.ids}


def errors(report):
    return {failure["source"].rpartition("/")[2]: failure["error"] for failure in report.failures}


def reads(server):
    return [request for request in server.requests if request.method == "GET" and "list-type" not in request.path]


@pytest.mark.parametrize(
    "argument", ["videos", "videos/", "videos/*", "videos/**/*.mp4", "videos/*.xyz", "videos/x.mkv"]
)
def test_a_prefix_or_glob_finds_what_it_finds_in_a_folder(here, s3, argument):
    names = "x.mkv x.mp4 x.lrv n.txt o.xyz ._x.mp4 .Trash/a.mp4 .Trash/b.mp4 sub/a%20+#?é.MOV sub/deep/c.mp4"
    for name in [*names.split(), "../videos2/d.mp4"]:
        (path := here / "tree/videos" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    still = Image.new("RGB", (4, 4))
    still.save("tree/videos/still.png")
    still.save("tree/videos/moving.png", save_all=True, append_images=[Image.new("RGB", (4, 4), "red")])
    local, remote = Sources(f"tree/{argument}"), Sources(f"{upload('tree', s3)}/{argument}")
    found = [[source.ids() for source in sources] for sources in (local, remote)]
    assert sorted(found[0]) == sorted(found[1]) != []
    assert [ids for ids in found[0] if ids[0] == "x"] == [ids for ids in found[1] if ids[0] == "x"]
    assert local.passed_over.by_extension == remote.passed_over.by_extension


def test_each_video_is_fetched_once_and_a_rerun_fetches_only_what_changed(s3, proxy):
    for number in range(3):
        write_video(f"videos/{number}.mp4", 10, first=10 * number)
    upload("videos", f"{s3}/videos")
    proxy.reset()
    extract(f"{s3}/videos")
    assert [bool(request.headers["if-match"]) for request in reads(proxy)] == [True] * 3
    objects.write(f"{s3}/videos/1.mp4", write_video("new.mp4", 20, first=100))
    proxy.reset()
    assert extract(f"{s3}/videos").unchanged == 2
    assert [request.path.rpartition("/")[2] for request in reads(proxy)] == ["1.mp4"]
    assert numbers() == {"0": [5], "1": [105, 115], "2": [25]}


def test_a_collection_that_moved_into_a_bucket_keeps_its_rows(s3):
    write_video("videos/a.mp4")
    extract("videos")
    upload("videos", f"{s3}/videos")
    shutil.rmtree("videos")
    report = extract(f"{s3}/videos")
    assert (report.moved, report.rows) == (1, 0)


@pytest.mark.slow
def test_ten_thousand_objects_are_described_in_few_requests(web, aws):
    (folder := web.folder / "bucket/videos").mkdir(parents=True)
    for number in range(10_000):
        (folder / f"{number}.mp4").touch()
    aws(web.url)
    urls = [f"s3://bucket/videos/{number}.mp4" for number in random.Random(0).sample(range(10_000), 10_000)]
    stamps = []
    for sources in (lambda: Sources("s3://bucket/videos"), lambda: map(source_at, urls)):
        web.reset()
        stamps.append({source.stamp() for source in looked_up(sources())})
        assert len(web.requests) <= 20
    assert stamps[0] == stamps[1] and len(stamps[0]) == 10_000


def test_a_manifest_in_a_bucket_names_objects_beside_it_and_urls(s3, web):
    objects.write(f"{s3}/set/videos/a b.mp4", write_video("a.mp4", 10))
    write_video(web.folder / "b.mp4", 10, first=10)
    objects.write(f"{s3}/set/lists/all.csv", f"path,id\n../videos/a b.mp4,x\n{web.url}/b.mp4,y\nno.mp4,z\n".encode())
    assert errors(extract(f"{s3}/set/lists/all.csv")) == {"no.mp4": "it cannot be read: there is no such object"}
    assert numbers() == {"x": [5], "y": [15]}
    objects.write(f"{s3}/bad.csv", b"path,start,end\na.mp4,2,1\n")
    with pytest.raises(FramebankError, match=f"^{s3}/bad.csv, line 2"):
        extract(f"{s3}/bad.csv")


def test_members_that_a_manifest_names_share_their_archives_look_up(here, s3, proxy):
    with tarfile.open("all.tar", "w") as archive:
        for number in range(20):
            archive.add(write_video("v.mp4", 2), f"{number}.mp4")
    objects.write(f"{s3}/all.tar", here / "all.tar")
    (here / "list.txt").write_text("".join(f"{s3}/all.tar::{number}.mp4\n" for number in range(20)))
    proxy.reset()
    assert len({source.stamp() for source in looked_up(Sources("list.txt"))}) == 20
    assert len(proxy.requests) <= 5


@pytest.mark.parametrize("lacks", [{"HEAD"}, {"ranges", "etag"}, {"ranges", "etag", "last-modified", "content-length"}])
def test_plain_web_servers_and_signed_urls(here, web, caplog, lacks):
    caplog.set_level(logging.INFO)
    web.lacks, web.allows = lacks, lambda request: "hush" in request.path
    for number in (1, 2):
        write_video(web.folder / f"{number}.mp4", 10, first=10 * number)

    def run(signature):
        web.redirects = {f"/get?id={n}&sig={signature}": f"/{n}.mp4?sig={signature}" for n in (1, 2)}
        web.redirects[f"/local.mp4?sig={signature}"] = f"file://{web.folder}/1.mp4"
        host = web.url.replace("//", "//me:hush@")
        return extract([f"{host}{path}" for path in web.redirects])

    assert list(errors(run("hush1"))) == ["local.mp4"]
    assert numbers() == {"get_1": [15], "get_2": [25]}
    write_video(web.folder / "2.mp4", 20, first=50)
    assert run("hush2").unchanged == 1
    assert numbers() == {"get_1": [15], "get_2": [55, 65]}
    written = b"".join(path.read_bytes() for path in (here / "store").rglob("*") if path.is_file())
    assert b"hush" not in written and "hush" not in caplog.text


def test_different_files_behind_one_stored_url_are_not_taken_for_one(web):
    for number in (1, 2):
        (web.folder / str(number)).write_text("x" * number)
        web.redirects[f"/a.mp4?token={number}"] = f"/{number}"
    with pytest.raises(FramebankError, match="give each an id"):
        list(looked_up(source_at(web.url + path) for path in web.redirects))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_fault_is_retried_and_then_costs_only_its_video(web, aws, monkeypatch, scheme):
    aws(web.url)
    monkeypatch.setenv("FRAMEBANK_NETWORK_TIMEOUT", "0.6")
    faults, urls = [503, 429, "reset", "stall", "short", "stalled body"], []
    for number, fault in enumerate(faults):
        for name, times in ((f"once{number}", 1), (f"always{number}", 99)):
            write_video(web.folder / f"bucket/{name}.mp4", 10)
            # A web file's first request only looks it up.
            web.fail(fault, f"GET /bucket/{name}", times, after=scheme == "http")
            urls.append(f"{web.url}/bucket/{name}.mp4")
    report = extract("s3://bucket" if scheme == "s3" else urls, stall_seconds=1)
    assert numbers() == {f"once{number}": [5] for number in range(6)}
    assert sorted(errors(report)) == [f"always{number}.mp4" for number in range(6)]
    assert all(error.endswith("after 2 retries") for error in errors(report).values())
    assert SECRET_KEY not in str(report.failures)


def test_siblings_are_the_objects_of_one_folder_that_begin_alike(s3):
    for key in ("f/a_1.jpg", "f/b_1.jpg", "f/b_2.jpg", "f/b_3/4.jpg", "f/c_1.jpg"):
        objects.write(f"{s3}/{key}", b"x")
    assert [file.file_name() for file in source_at(f"{s3}/f/b_*.jpg").siblings()] == ["b_1.jpg", "b_2.jpg"]
    assert len(source_at(f"{s3}/f/*.jpg").siblings()) == 4


def test_what_cannot_be_reached_is_not_gone_and_a_changed_object_is_not_read(s3, proxy):
    objects.write(f"{s3}/a.mp4", b"first")
    (listed,) = Sources(s3)
    objects.write(f"{s3}/a.mp4", b"other")
    with pytest.raises(OSError, match="changed"):
        listed.open().read()
    assert source_at(f"{s3}/b.mp4").is_gone() and not source_at("s3://nowhere/b.mp4").is_gone()
    for status in (403, 503):
        proxy.reset()
        proxy.fail(status)
        assert not source_at(f"{s3}/b.mp4").is_gone()


def test_a_missing_bucket_or_denied_access_stops_the_job_before_any_work(here, s3, proxy):
    objects.write(f"{s3}/videos/a.mp4", write_video("a.mp4"))
    proxy.fail(403, r"(GET|HEAD) [^?]*/videos/a\.mp4")
    for argument, cause in [("s3://nowhere/v", "no such bucket"), (f"{s3}/v", "no such object"), (s3, "denied")]:
        with pytest.raises(FramebankError, match=cause):
            extract(["a.mp4", argument])
    assert not (here / "store").exists()
    for line, cause in [("s3://nowhere/a.mp4", "no such bucket"), (f"{s3}/videos/a.mp4", "denied")]:
        (here / "list.txt").write_text(line)
        with pytest.raises(FramebankError, match=cause):
            extract("list.txt")


def test_downloads_stay_within_their_budget(web, monkeypatch):
    monkeypatch.setenv("FRAMEBANK_PREFETCH_MB", "1")
    (web.folder / "a.mp4").write_bytes(data := os.urandom(400_000))
    ready, arrivals = [], threading.Semaphore(0)
    prefetcher = Prefetcher(1, lambda task: (ready.append(task), arrivals.release()), pytest.fail)
    for number in range(3):
        prefetcher.put(Task(source_at(f"{web.url}/a.mp4"), None, {}, number=number))
    assert arrivals.acquire(timeout=30) and arrivals.acquire(timeout=30) and not arrivals.acquire(timeout=0.3)
    prefetcher.release(ready[0])
    assert arrivals.acquire(timeout=30)
    with open(ready[2].copy, "rb") as copy:
        assert copy.read() == data
    prefetcher.close()


def test_a_stream_gives_the_files_bytes_however_it_is_read(web):
    (web.folder / "a").write_bytes(data := random.Random(0).randbytes(12 << 20))
    stream = source_at(f"{web.url}/a").open()
    web.reset()
    assert b"".join(iter(lambda: stream.read(32768), b"")) == data
    assert web.bytes_sent < len(data) + 10 and len(web.requests) < 20
    ranged, generator = source_at(f"{web.url}/a").open_range(1000, 9_000_000), random.Random(1)
    for _ in range(50):
        position, count = ranged.seek(generator.randrange(9_100_000)), generator.choice([1, 70_000, 3 << 20])
        assert ranged.read(count) == data[1000:9_000_000][position : position + count]


def test_thumbnails_playback_matching_and_clips(here, s3):
    objects.write(f"{s3}/a.mp4", write_colours("a.mp4", "red", "blue", "green"))
    extract(s3, model="colour")
    with TestClient(framebank.create_app("store"), "http://localhost") as client:
        thumbnail = Image.open(io.BytesIO(client.get("/api/thumbnail?video=a&time=1.5").content))
        assert np.argmax(thumbnail.getpixel((5, 5))) == 2
        playback = client.get("/api/playback?video=a").json()
        assert (playback["duration"], playback["direct"]) == (3, False)
        assert client.get("/api/clip?video=a").content[4:8] == b"ftyp"
    assert [hit.video for hit in framebank.search("blue", "store", match="colour")] == ["a"]
    framebank.locate("blue", "store", clip="blue.mp4")
    assert (here / "blue.mp4").stat().st_size


@pytest.mark.slow
def test_captions_are_those_of_the_local_file(here, s3):
    objects.write(f"{s3}/a.mp4", write_video("a.mp4"))
    checkpoints.blip_captioner(here / "blip"), checkpoints.tokenizer(here / "blip")
    for name, source in {"local": "a.mp4", "remote": s3}.items():
        extract(source, name)
        assert framebank.caption(name, f"{name}.jsonl", model="blip=blip") == (1, [])
    assert (here / "local.jsonl").read_text() == (here / "remote.jsonl").read_text()


@pytest.mark.slow
def test_beside_a_gpu_both_kinds_of_lane_read_the_one_download(s3, proxy, fake_cuda, fake_nvdec):  # noqa: F811
    write_video("videos/large.mp4", 20, size=(128, 96))
    write_video("videos/small.mp4", 20, first=100)
    upload("videos", s3)
    report = extract(s3, device="cuda:0")
    assert numbers() == {"large": [5, 15], "small": [105, 115]}
    assert (report.cpu_fallbacks, len(reads(proxy))) == ({"small pictures": 1}, 2)


@pytest.mark.slow
@needs_shared
def test_real_clips_give_the_rows_of_a_local_run(here, s3, web):
    paths = sorted((SHARED / "data/msrvtt/videos").iterdir())[:100]
    with tarfile.open("all.tar", "w", dereference=True) as archive:
        for path in paths:
            archive.add(shutil.copy(path, web.folder), path.name)
    objects.write(f"{s3}/all.tar", here / "all.tar")
    (web.folder / "all.txt").write_text("\n".join(path.name for path in paths))
    places = [web.folder, upload(web.folder, f"{s3}/videos"), f"{web.url}/all.txt", f"{s3}/all.tar"]
    for number, place in enumerate(places):
        assert not extract(place, f"store{number}", model="colour", frames=1).failures
    local, *others = (Store(f"store{number}").feature() for number in range(len(places)))
    assert len(local) == 100
    for feature in others:
        assert sorted(feature.ids) == sorted(local.ids)
        assert all(feature[video].checksum() == local[video].checksum() for video in local.ids)
