"""Extraction beside a GPU, with stand-ins for CUDA and NVDEC, and real processes that decode."""

import functools
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from moody_source import Moody

import framebank
from framebank.errors import DoesNotFit, FramebankError
from framebank.extractors.base import Preprocess
from framebank.extractors.registry import ModelChoice
from framebank.jobs.runners import scheduler
from framebank.jobs.runners.job import Job
from framebank.jobs.runners.options import RunOptions
from framebank.pipeline.decode.nvdec.decoder import Nvdec
from framebank.pipeline.planning.feature_choosing import FeatureOptions, choose_embeddings
from framebank.pipeline.steps.step import Computation
from framebank.pipeline.store.store import Store
from framebank.pipeline.worker import process_lane, thread_lane, worker
from framebank.pipeline.worker.batcher import Input
from framebank.pipeline.worker.gpu import Gpu, GpuBatcher
from framebank.pipeline.worker.thread_lane import ThreadLane
from framebank.pipeline.worker.worker import choose_decoders
from tests.fake_cuda import CUDA, fake_cuda  # noqa: F401
from tests.jobs.watching import stored, wait_until, write_collection
from tests.pipeline.decode.fake_nvdec import fake_nvdec  # noqa: F401
from tests.videos import numbers_in, write_video

# ruff: noqa: F811

pytestmark = pytest.mark.usefixtures("in_process", "here")

LARGE = (128, 96)
TINY = Preprocess((1, 1), (1, 1), "bilinear", (0, 0, 0), (1, 1, 1))


def decoding_processes():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if "process_lane" in " ".join(child.cmdline())]


@pytest.fixture
def threads_for_processes(fake_nvdec, monkeypatch):
    """Spares a test the seconds that a process takes to start, the self-check, and videos cut into pieces."""
    monkeypatch.setattr(
        worker, "ProcessLane", lambda feeds, decoder, can_split, _: ThreadLane(feeds, decoder, can_split)
    )
    monkeypatch.setattr(Nvdec, "self_check", lambda _: None)
    monkeypatch.setattr(thread_lane, "MAX_PIECES", 1)


@pytest.mark.slow
def test_both_kinds_of_lane_store_the_rows_of_a_cpu_run(fake_cuda, fake_nvdec):
    for number in range(3):
        write_video(f"videos/large-{number}.mp4", 50, first=100 * number, size=LARGE, options={"g": "12"})
        write_video(f"videos/small-{number}.mp4", 50, first=1000 + 100 * number)
    write_video("videos/old.avi", 50, size=LARGE, codec="mpeg4")
    Path("videos/text.mp4").write_text("not a video")
    models = ["number", "number-segments"]
    report = framebank.extract("videos", "gpu", model=models, device="cuda:0")
    on_cpu = framebank.extract("videos", "cpu", model=models, device="cpu")
    for name in models:
        feature, expected = Store("gpu").feature(name), Store("cpu").feature(name)
        assert feature.ids == expected.ids
        assert all(np.array_equal(feature[video].features, expected[video].features) for video in expected.ids)
    assert numbers_in(Store("gpu").feature("number")["large-1"].features) == [105, 115, 125, 135, 145]
    assert report.failures == on_cpu.failures != []
    assert report.cpu_fallbacks == {"small pictures": 3, "the codec mpeg4": 1}
    assert "passed from NVDEC to the CPU: small pictures (3), the codec mpeg4 (1)" in report.summary()
    assert json.loads(Path(f"gpu/runs/{report.run}.json").read_text())["cpu_fallbacks"] == report.cpu_fallbacks
    assert report.pictures["gpu"] * 4 == report.pictures["cpu"] * 3 > 0
    assert not decoding_processes()


def test_the_cpu_takes_over_in_the_middle_of_a_video(fake_nvdec, threads_for_processes):
    write_video("v.mp4", 100, rate=1, size=LARGE, options={"g": "250"})
    fake_nvdec.fails_after = 80
    report = framebank.extract("v.mp4", "store", model="number", device="cuda:0", commit_seconds=0.05)
    assert stored("store") == {"v": list(range(100))}
    assert report.pictures == {"gpu": 64, "cpu": 100}
    assert report.cpu_fallbacks == {"NVDEC failed: Invalid data found when processing input": 1}


def test_kernels_are_per_batch_and_all_on_one_thread(fake_cuda, threads_for_processes, monkeypatch):
    from stand_in_models import Number

    monkeypatch.setattr(Number, "batch_size", 64)
    monkeypatch.setattr(Number, "encode", lambda self, pixels: self.normalised(pixels)[:, 0, 0, :16])
    kernels = {}
    for rows in (8, 8, 64, 128):
        fake_cuda.kernels.clear(), fake_cuda.threads.clear(), fake_cuda.copies.clear()
        write_video(f"{rows}.mp4", rows, rate=1, size=LARGE, options={"g": "250"})
        assert framebank.extract(f"{rows}.mp4", f"{rows}", model="number", device="cuda:0", redo=True).rows == rows
        kernels[rows] = fake_cuda.kernels.total()
        # The driver's thread only tries the device.
        assert len(fake_cuda.threads - {threading.current_thread()}) == 1
    assert kernels[8] == kernels[64]
    # Colour takes 10 and the resize 7. Stacking, normalising and rounding the rows to fp16 take 5.
    assert kernels[128] - kernels[64] <= 22


def test_a_video_that_was_open_in_a_dead_worker_is_kept_from_nvdec(fake_nvdec, threads_for_processes, monkeypatch):
    monkeypatch.setattr(scheduler, "TaskState", functools.partial(scheduler.TaskState, is_suspect=True))
    write_video("v.mp4", 20, size=LARGE)
    report = framebank.extract("v.mp4", "store", model="number", device="cuda:0")
    assert (report.cpu_fallbacks, fake_nvdec.packets) == ({"open in a worker that died": 1}, 0)
    assert stored("store") == {"v": [5, 15]}


def batcher_with(compute, batch_size=4):
    return GpuBatcher("model", Computation(compute, 3, TINY, batch_size=batch_size), Gpu(CUDA))


def pixel(number):
    return torch.full((3, 1, 1), number, dtype=torch.uint8)


def test_batches_fill_while_the_model_runs_and_no_copy_blocks(fake_cuda):
    may_compute, rows = threading.Event(), []
    may_compute.set()
    batcher = batcher_with(lambda pixels: may_compute.wait() and pixels.flatten(1).float())
    may_compute.clear()
    fake_cuda.copies.clear()
    reused = pixel(0)
    for number in range(15):
        batcher.add(Input(reused.fill_(number), rows.append))
    one_too_many = threading.Thread(target=batcher.add, args=(Input(pixel(15), rows.append),))
    one_too_many.start()
    one_too_many.join(0.1)
    assert one_too_many.is_alive() and not rows
    may_compute.set()
    one_too_many.join()
    batcher.flush()
    assert np.array(rows)[:, 0].tolist() == list(range(16))
    assert +fake_cuda.copies == {"up, pinned": 4, "down, pinned": 4}


def test_the_warm_up_runs_a_full_batch_on_the_thread_that_runs_all_others(fake_cuda):
    calls = []
    batcher = batcher_with(lambda pixels: calls.append((threading.get_ident(), len(pixels))) or pixels.flatten(1))
    assert [size for _, size in calls] == [4]
    for _ in range(4):
        batcher.add(Input(pixel(1), len))
    batcher.flush()
    assert calls == calls[:1] * 2


def test_a_mixed_batch_that_does_not_fit_is_halved(fake_cuda):
    limit, rows = 8, {}

    def compute(pixels):
        if len(pixels) > limit:
            raise torch.OutOfMemoryError
        return pixels.flatten(1)

    batcher, limit = batcher_with(compute, 8), 2
    for number in range(21):
        pixels = pixel(number) if number % 3 else pixel(number).cuda()
        batcher.add(Input(pixels, lambda row, number=number: rows.update({number: row[0]})))
    batcher.flush()
    assert rows == {number: number for number in range(21)}
    limit = 0
    batcher.add(Input(pixel(0), len))
    with pytest.raises(DoesNotFit):
        batcher.flush()


def test_a_model_that_fails_on_its_thread_ends_the_job(fake_cuda):
    with pytest.raises(FramebankError, match=r"model failed: RuntimeError: .* same device"):
        batcher_with(lambda pixels: pixels.flatten(1) * torch.ones(3))


def test_nvdec_is_given_few_videos_while_none_suits_it(threads_for_processes):
    expected = write_collection(Path("videos"), 60, seconds=1)
    report = framebank.extract("videos", "store", model="number", device="cuda:0")
    assert 5 <= report.cpu_fallbacks["small pictures"] <= 20
    assert stored("store") == expected


def test_processes_are_limited_by_cores_and_by_memory(fake_cuda, monkeypatch):
    monkeypatch.setattr(Nvdec, "self_check", lambda _: "there is none")
    slots = [(16, 1 << 40), (16, 2 << 30), (16, -1), (1, 1 << 40)]
    assert [len(choose_decoders("pyav", CUDA, *slot).per_lane) for slot in slots] == [15, 5, 1, 1]


@pytest.mark.slow
def test_a_process_that_crashes_or_hangs_costs_only_its_file(fake_cuda, here, monkeypatch):
    monkeypatch.setenv("READ_LOG", str(here / "log"))
    monkeypatch.setattr(process_lane, "ATTEMPTS", 2)
    monkeypatch.setattr(Nvdec, "self_check", lambda _: "there is none")
    expected = write_collection(here / "videos", 2)
    for name in ("crashes-always", "never-opens", "crashes-once"):
        write_video(f"videos/{name}.mp4", 10)
    sources = [Moody(str(path), len(str(path.parent)) + 1) for path in sorted((here / "videos").iterdir())]
    sources.append(sources.pop(0))
    store = Store("store", create=True)
    steps = choose_embeddings(store, [ModelChoice.parse("number")], FeatureOptions(None, None, None, None))
    report = Job(store, sources, steps, RunOptions("cuda:0", stall_seconds=2)).run()
    assert {Path(failure["source"]).stem: failure["error"] for failure in report.failures} == {
        "crashes-always": "it crashes the decoder: Segmentation fault, in each of 2 attempts",
        "never-opens": "it hangs the decoder: no progress in 2 s",
    }
    assert stored("store") == expected | {"crashes-once": [5]}
    assert report.workers_lost == 0
    assert not decoding_processes()


KILLED_WORKER = """
import sys
from moody_source import Moody
from brightness_step import Brightness
from framebank.pipeline.decode.pictures.picture import pyav_pictures
from framebank.pipeline.worker.feed_choosing import feed_of
from framebank.pipeline.worker.process_lane import ProcessLane
from framebank.pipeline.planning.task import Task

lane = ProcessLane([feed_of(Brightness.spec, Brightness().load("cpu"))], pyav_pictures, True, 60)
list(lane.run(Task(Moody(sys.argv[1]), None, {}), lambda: True))
"""


@pytest.mark.slow
def test_a_killed_worker_leaves_neither_a_stuck_process_nor_shared_memory(here):
    log, path = here / "log", write_video(here / "never-opens.mp4")
    worker = subprocess.Popen([sys.executable, "-c", KILLED_WORKER, path], env=os.environ | {"READ_LOG": str(log)})
    stuck = psutil.Process(int(wait_until(lambda: log.exists() and log.read_text().split(), worker)[1]))
    mapped = Path(f"/proc/{stuck.pid}/maps").read_text()
    worker.kill()
    worker.wait()
    wait_until(lambda: not stuck.is_running() or stuck.status() == psutil.STATUS_ZOMBIE, seconds=10)
    assert "memfd:framebank" in mapped
    assert "/dev/shm" not in mapped
