"""Real processes, real kills."""

import json
import os
import resource
import signal
import subprocess
import time

import psutil
import pytest

import framebank
from tests.jobs.watching import BRISK, rows_on_disk, stored, wait_until, workers_of, write_collection
from tests.videos import write_video

pytestmark = pytest.mark.slow

SLOW = {"SECONDS_PER_ROW": "0.05"}


def last_report(store):
    return json.loads(max((store / "runs").glob("*.json"), key=os.path.getmtime).read_text())


def test_a_bad_file_costs_only_itself(tmp_path, command):
    videos = tmp_path / "videos"
    expected = write_collection(videos, 6)
    whole = write_video(videos / "cut.mp4", 100, muxer_options={"movflags": "faststart"}).read_bytes()
    (videos / "cut.mp4").write_bytes(whole[:-300])
    (videos / "empty.mp4").touch()
    (videos / "text.mp4").write_text("not a video")
    (videos / "dangling.mp4").symlink_to("nowhere")
    os.mkfifo(videos / "pipe.mp4")
    for name in ("segfaults", "hangs", "freezes"):
        write_video(videos / f"{name}.mp4")
    log = command("extract", "videos", *BRISK, "--stall-seconds", 1.5, status=3).stderr
    failed = json.loads(command("info", "--store", "store", "--json").stdout)["failed"]
    causes = {
        "cut": "truncated",
        "dangling": "No such file",
        "empty": "empty",
        "freezes": "hangs the decoder",
        "hangs": "hangs the decoder",
        "pipe": "not a regular file",
        "segfaults": "crashes the decoder: Segmentation fault, in each of 3 attempts",
        "text": "not a video",
    }
    assert [failure["id"] for failure in failed] == list(causes)
    for failure in failed:
        assert causes[failure["id"]] in failure["error"]
        assert f"{failure['source']}: {failure['error']}" in log
    assert stored(tmp_path / "store") == expected


def test_a_crash_among_several_lanes_is_traced_to_its_file(tmp_path, command):
    expected = write_collection(tmp_path / "videos", 4, seconds=20)
    write_video(tmp_path / "segfaults.mp4")
    command("extract", "videos/000.mp4", "segfaults.mp4", "videos", *BRISK, "--workers", 1, env=SLOW, status=3)
    assert [failure["id"] for failure in framebank.info(tmp_path / "store")["failed"]] == ["segfaults"]
    assert stored(tmp_path / "store") == expected


@pytest.mark.parametrize(
    ("how", "status"),
    [("SIGKILL", -9), ("SIGINT", 130), ("SIGTERM", 130), ("the driver alone", -9)],
)
def test_the_same_command_finishes_a_job_that_was_ended(tmp_path, command, how, status):
    expected, store = write_collection(tmp_path / "videos", 30), tmp_path / "store"
    process = command.start("extract", "videos", *BRISK, env=SLOW)
    wait_until(lambda: rows_on_disk(store) >= 30, process)
    workers = workers_of(process)
    process.kill() if how == "the driver alone" else os.killpg(process.pid, getattr(signal, how))
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    wait_until(lambda: all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers))
    kept = stored(store)
    assert 0 < len(kept) < 30
    assert kept.items() <= expected.items()
    command("extract", "videos", *BRISK)
    assert stored(store) == expected
    assert last_report(store)["extracted"] == 30 - len(kept)


def test_a_killed_long_video_is_hidden_and_resumes_where_it_stopped(tmp_path, command):
    expected, store = write_collection(tmp_path / "videos", 1, seconds=300), tmp_path / "store"
    process = command.start("extract", "videos", *BRISK, env=SLOW)
    wait_until(lambda: rows_on_disk(store) >= 20, process)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    (feature,), kept = framebank.info(store)["features"], rows_on_disk(store)
    assert (feature["videos"], feature["unfinished"]) == (0, 1)
    command("extract", "videos", *BRISK, env={"SECONDS_PER_ROW": "0"})
    assert stored(store) == expected
    assert last_report(store)["rows"] == 300 - kept


def test_a_killed_worker_is_replaced(tmp_path, command):
    expected = write_collection(tmp_path / "videos", 30)
    process = command.start("extract", "videos", *BRISK, env=SLOW)
    wait_until(lambda: rows_on_disk(tmp_path / "store"), process)
    for worker in workers_of(process):
        worker.kill()
    assert "a worker died (Killed)" in process.communicate()[1]
    assert process.returncode == 0
    assert stored(tmp_path / "store") == expected


def test_a_write_that_fails_halfway_loses_nothing(tmp_path, command):
    expected = write_collection(tmp_path / "videos", 4)
    command("extract", "videos/000.mp4", *BRISK)
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))}
    assert "cannot be written: File too large" in command("extract", "videos", *BRISK, status=1, **limit).stderr
    assert list(stored(tmp_path / "store")) == ["000"]
    assert not list((tmp_path / "store").rglob("*.partial"))
    command("extract", "videos", *BRISK)
    assert stored(tmp_path / "store") == expected


def test_a_full_disk_loses_nothing(tmp_path, command):
    expected, store = write_collection(tmp_path / "videos", 30), tmp_path / "store"
    store.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128k", "tmpfs", store], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        assert "No space left on device" in command("extract", "videos", *BRISK, env=SLOW, status=1).stderr
        assert stored(store).items() < expected.items()
        subprocess.run(["mount", "-o", "remount,size=16m", store], check=True)
        command("extract", "videos", *BRISK)
        assert stored(store) == expected
    finally:
        subprocess.run(["umount", store], check=True)


def test_two_commands_at_once_neither_corrupt_nor_duplicate(tmp_path, command):
    expected = write_collection(tmp_path / "videos", 30)
    processes = [command.start("extract", "videos", *BRISK, "--workers", 1) for _ in range(2)]
    assert [(process.communicate()[0], process.returncode) for process in processes] == [("", 0)] * 2
    assert stored(tmp_path / "store") == expected
    command("compact", "--store", "store")
    assert rows_on_disk(tmp_path / "store") == 30 * 6


def test_memory_is_flat_from_six_minutes_to_an_hour(tmp_path, command):
    peaks = []
    for minutes in (6, 60):
        write_video(tmp_path / f"{minutes}.mp4", 60 * minutes, rate=1, size=(320, 240), options={"preset": "ultrafast"})
        process = command.start("extract", f"{minutes}.mp4", "--store", "store", "--model", "number", "--workers", 1)
        peak, worker = 0, wait_until(lambda process=process: workers_of(process), process)[0]
        try:
            while process.poll() is None:
                peak = max(peak, worker.memory_info().rss)
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            pass
        process.communicate()
        peaks.append(peak)
    assert framebank.info(tmp_path / "store")["features"][0]["rows"] == 66 * 60
    # The hour's pictures alone would be 830 MB.
    assert peaks[1] - peaks[0] < 40 << 20
