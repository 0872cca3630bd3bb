"""Stores and sources that are away. The clock of waits and retries runs fast, and their limits are the defaults."""

import os
import shutil
import signal
import socket
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import framebank
from framebank.errors import FramebankError
from framebank.jobs.runners import job
from framebank.jobs.runners import report as report_module
from framebank.pipeline.remote import network, outages
from framebank.pipeline.sources import source
from framebank.pipeline.worker import thread_lane, worker
from framebank.pipeline.worker.messages import Order
from tests.buckets import FileServer, upload, write_keys
from tests.jobs.watching import stored, wait_until, write_collection
from tests.videos import write_video

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("here", "in_process", "fast_clock")]

SPEED = 400
TEN_MINUTES = 600 / SPEED


@pytest.fixture
def fast_clock(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: SPEED * time.monotonic(), sleep=lambda s: time.sleep(s / SPEED))
    for module in (network, outages):
        monkeypatch.setattr(module, "time", clock)


@pytest.fixture
def outage(monkeypatch):
    """A function that has `begin` called when a worker gets its `at`-th task, and `end` ten minutes later."""
    timers, receive = [], worker.Worker.receive

    def plan(begin, end=None, at=4):
        def receive_and_begin(self, message):
            if not isinstance(message, Order) and message.number == at and not timers:
                begin()
                timers.append(threading.Timer(TEN_MINUTES, end or int))
                timers[0].start()
            receive(self, message)

        monkeypatch.setattr(worker.Worker, "receive", receive_and_begin)

    yield plan
    timers[0].join()


def extract(sources, store="store", **options):
    return framebank.extract(sources, store, model="number", device="cpu", commit_seconds=0.05, **options)


def notices(caplog):
    return caplog.text.count("The job waits for it, for up to 0:30:00"), caplog.text.count("the job goes on")


def served(server, count=8):
    expected = write_collection(server.folder, count, seconds=2)
    return expected, [f"{server.url}/{video}.mp4" for video in expected]


@pytest.mark.parametrize("fault", [503, "reset"])
def test_a_store_that_is_away_for_ten_minutes_costs_no_rows(s3, proxy, outage, caplog, monkeypatch, fault):
    expected = write_collection(Path("videos"), 12, seconds=2)
    Path("videos/005-text.mp4").write_text("not a video")
    if fault == 503:  # the driver then waits too, to write its report
        monkeypatch.setattr(report_module, "time", outages.time)
    outage(lambda: proxy.fail(fault), proxy.reset)
    report = extract("videos", f"{s3}/store", stall_seconds=0.6)
    assert stored(f"{s3}/store") == expected
    assert (report.rows, report.workers_lost, notices(caplog)) == (24, 0, (1, 1))
    assert [failure["id"] for failure in framebank.info(f"{s3}/store")["failed"]] == ["005-text"]


@pytest.mark.parametrize("request_line", ["GET .*list-type.*videos", "DELETE"])
def test_listing_the_sources_and_merging_shards_wait_too(s3, proxy, caplog, monkeypatch, request_line):
    expected = write_collection(Path("videos"), 4, seconds=2)
    upload("videos", f"{s3}/videos")
    settle = job.settle

    def settle_and_fail(store):
        monkeypatch.setattr(job, "settle", settle)
        proxy.fail(503, request_line, times=60)
        return settle(store)

    monkeypatch.setattr(job, "settle", settle_and_fail)
    framebank.extract(f"{s3}/videos", f"{s3}/store", model="waiting", device="cpu", commit_seconds=0.01, fps=4)
    assert set(stored(f"{s3}/store")) == set(expected)
    assert notices(caplog) == (1, 1)


def test_past_the_limit_the_job_ends_and_a_rerun_goes_on(s3, proxy, outage, monkeypatch):
    expected = write_collection(Path("videos"), 8, seconds=2)
    monkeypatch.setenv("FRAMEBANK_OUTAGE_SECONDS", "120")
    outage(lambda: proxy.fail(503))
    with pytest.raises(
        FramebankError, match=rf"^{s3}/store: the server answered 503, for 0:02:00 .* run the job again"
    ):
        extract("videos", f"{s3}/store")
    with pytest.raises(FramebankError, match="503, after 6 retries"):  # other commands do not wait
        framebank.info(f"{s3}/store")
    proxy.reset()
    assert not extract("videos", f"{s3}/store").failed
    assert stored(f"{s3}/store") == expected


@pytest.mark.parametrize("request_line", ["/store/", "/videos/", "DELETE"])
def test_ctrl_c_ends_a_job_that_waits(s3, proxy, outage, caplog, here, monkeypatch, request_line):
    """The job waits to commit, for its sources, or to delete the shards that it has merged, several at a time."""
    expected = write_collection(Path("videos"), 12, seconds=2)
    Path("videos/000-text.mp4").write_text("not a video")
    upload("videos", f"{s3}/videos")
    monkeypatch.setenv("FRAMEBANK_OUTAGE_SECONDS", "1e6")

    def interrupt():
        wait_until(lambda: "The job waits" in caplog.text, seconds=30)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    outage(lambda: proxy.fail(503, request_line), interrupt, at=0)
    with pytest.raises(KeyboardInterrupt):
        extract(f"{s3}/videos", f"{s3}/store")
    assert caplog.text.count("the same command does what is left") == 1
    proxy.reset()
    assert extract(f"{s3}/videos", f"{s3}/store").failed == 1
    assert stored(f"{s3}/store") == expected


def test_keys_that_expire_before_new_ones_are_written(s3, proxy, outage, caplog, here, monkeypatch):
    expected = write_collection(Path("videos"), 8, seconds=2)
    upload("videos", f"{s3}/videos")
    write_keys("credentials", "old")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(here / "credentials"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    outage(lambda: setattr(proxy, "valid_key", lambda: "new"), lambda: write_keys(here / "credentials", "new"), at=0)
    assert not extract(f"{s3}/videos", f"{s3}/store").failed
    assert stored(f"{s3}/store") == expected
    assert proxy.refused and notices(caplog) == (1, 1)


@pytest.mark.parametrize("in_ranges", [False, True])
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_sources_that_are_away_pause_the_job(web, aws, outage, caplog, monkeypatch, scheme, in_ranges):
    expected = write_collection(web.folder / "bucket", 8, seconds=2)
    aws(web.url)
    if in_ranges:
        monkeypatch.setattr(source, "LARGEST_COPIED_BYTES", 0)
    outage(lambda: web.fail("reset"), web.reset)
    report = extract("s3://bucket" if scheme == "s3" else [f"{web.url}/bucket/{video}.mp4" for video in expected])
    assert (report.failed, notices(caplog)) == (0, (1, 1))
    assert stored("store") == expected


def test_a_web_server_that_goes_away_during_the_look_ups(web, caplog):
    expected, urls = served(web)
    web.fail(503, after=3, times=150)
    assert not extract(urls).failed
    assert stored("store") == expected


def test_a_dead_host_or_a_bad_url_among_good_ones_fails_only_its_videos(web, tmp_path, caplog):
    expected, urls = served(web)
    (tmp_path / "other").mkdir()
    with FileServer(tmp_path / "other") as dying, FileServer(tmp_path / "other") as dead:
        write_video(dying.folder / "dying.mp4"), write_video(web.folder / "bad.mp4")
        dead.fail("reset"), web.fail(500, "bad", after=1), dying.fail("reset", after=1)
        report = extract([*urls, f"{web.url}/bad.mp4", f"{dead.url}/dead.mp4", f"{dying.url}/dying.mp4"])
        assert len(dead.requests) == 7
        assert extract([f"{dead.url}/{number}.mp4" for number in range(3)]).failed == 3
    assert sorted(Path(failure["source"]).stem for failure in report.failures) == ["bad", "dead", "dying"]
    assert (stored("store"), notices(caplog)) == (expected, (0, 0))


def test_a_mistyped_host_does_not_get_retries_for_each_url(web, caplog):
    expected, urls = served(web, 2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        report = extract([*urls, *(f"http://127.0.0.1:{deaf.getsockname()[1]}/x{n}.mp4" for n in range(100))])
    assert (report.failed, stored("store"), notices(caplog)) == (100, expected, (0, 0))
    assert 32 <= sum("after 6 retries" in failure["error"] for failure in report.failures) < 64


@pytest.mark.parametrize("place", ["store", "sources", "manifest"])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [("bucket", "there is no such bucket"), ("host", "cannot be reached"), ("keys", "access is denied")],
)
def test_a_mistake_at_the_start_is_not_waited_for(s3, proxy, aws, caplog, place, mistake, message):
    expected = write_collection(Path("videos"), 4, seconds=2)
    upload("videos", s3)
    bucket = f"{s3}-mistyped" if mistake == "bucket" else s3
    Path("list.txt").write_text("".join(f"{bucket}/{video}.mp4\n" for video in expected))
    arguments = {"store": ("videos", f"{bucket}/store"), "sources": (bucket,), "manifest": ("list.txt",)}[place]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if mistake == "host":
            aws(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        if mistake == "keys":
            proxy.valid_key = lambda: "another"
        with pytest.raises(FramebankError, match=message):
            extract(*arguments)
    assert notices(caplog) == (0, 0)


def test_a_denied_object_that_is_all_that_is_left_just_fails(s3, proxy, caplog):
    write_collection(Path("videos"), 2, seconds=2)
    upload("videos", s3)
    proxy.fail(403, r"001\.mp4")
    assert [extract(s3).failed for _ in range(2)] == [1, 1]
    assert notices(caplog) == (0, 0)


@pytest.mark.parametrize("folder", ["videos", "store"])
def test_a_disk_that_is_unmounted_pauses_the_job(here, outage, caplog, folder):
    expected = write_collection(here / "videos", 8, seconds=2)

    def unmount():
        os.rename(here / folder, here / "elsewhere")
        os.mkdir(here / folder)

    # This fails if anything was written below the bare mount point.
    outage(unmount, lambda: os.rename(here / "elsewhere", here / folder))
    assert not extract("videos").failed
    assert (stored("store"), notices(caplog)) == (expected, (1, 1))


def test_a_disk_that_hangs_is_not_blamed_on_its_videos(outage, caplog, monkeypatch):
    expected, is_up = write_collection(Path("videos"), 8, seconds=2), threading.Event()
    is_up.set()
    monkeypatch.setenv("FRAMEBANK_NETWORK_TIMEOUT", "0.1")
    monkeypatch.setenv("FRAMEBANK_OUTAGE_SECONDS", "1e6")
    for module, name in ((thread_lane, "open_video"), (os, "statvfs")):
        call = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, call=call: is_up.wait() and call(*given))

    def come_back_once_missed():
        wait_until(lambda: "its disk does not answer" in caplog.text, seconds=30)
        is_up.set()

    outage(is_up.clear, come_back_once_missed)
    assert not extract("videos", stall_seconds=0.6).failed
    assert stored("store") == expected


def test_a_folder_that_is_deleted_beside_others_just_fails(outage, caplog):
    write_collection(Path("videos/kept"), 4, seconds=2), write_collection(Path("videos/lost"), 2, seconds=2)
    outage(lambda: shutil.rmtree("videos/lost"))
    assert (extract("videos").failed, notices(caplog)) == (2, (0, 0))
