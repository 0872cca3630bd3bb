"""GPUs that fail: scripted workers for the scheduler's rules, and real ones beside the stand-ins for CUDA and NVDEC."""

import itertools
import queue
import threading

import pytest
from moody_gpu import MoodyNvdec

import framebank
from framebank.errors import FramebankError, GpuFault
from framebank.jobs.runners import job, scheduler
from framebank.jobs.runners.report import Report
from framebank.jobs.runners.scheduler import Scheduler
from framebank.pipeline.decode.nvdec import decoder
from framebank.pipeline.decode.nvdec.decoder import Nvdec
from framebank.pipeline.planning.task import MissingRows, Task
from framebank.pipeline.sources.local import LocalFile
from framebank.pipeline.store.format.entries import Identity
from framebank.pipeline.store.store import Store
from framebank.pipeline.worker.messages import (
    CheckingNvdec,
    Committed,
    Decoded,
    Died,
    Fatal,
    Order,
    Ready,
    Seated,
    Started,
)
from tests.conftest import InProcessRunner
from tests.fake_cuda import fake_cuda  # noqa: F401
from tests.jobs.nvidia_driver import install_driver
from tests.jobs.watching import stored
from tests.pipeline.decode.fake_nvdec import fake_nvdec  # noqa: F401
from tests.pipeline.worker.test_feeding import LARGE, threads_for_processes  # noqa: F401
from tests.videos import write_video

# ruff: noqa: F811

FAULT = "CUDA error: an illegal memory access was encountered"


class ScriptedGpus:
    """A runner with a worker of two lanes on each GPU. As on Ray, a new worker gets any GPU that is free.

    `fails(gpu, video)` says whether a batch with that video fails, or with None the start. `check` gives the events
    that follow the beginning of NVDEC's self-check.
    """

    name = "scripted"

    def __init__(self, gpus, fails=lambda gpu, video: False, check=lambda: [Ready(2, {})]):
        self.events, self.free, self.fails, self.check = queue.SimpleQueue(), list(gpus), fails, check
        self.begun, self.stored = [], []

    def room(self):
        return len(self.free)

    def start(self):
        return ScriptedWorker(self, self.free.pop())


class ScriptedWorker:
    def __init__(self, runner, gpu):
        self.runner, self.gpu, self.batch, self.is_alive, self.has_failed = runner, gpu, {}, True, False
        self.emit(Seated(gpu))

    def emit(self, *events):
        for event in events if self.is_alive else ():
            self.runner.events.put((self, event))
            self.has_failed |= isinstance(event, Fatal)
            if isinstance(event, Died):
                self.is_alive = False
                self.runner.free.append(self.gpu)

    def send(self, message):
        runner = self.runner
        if message is Order.STOP:
            self.emit(Died("exit status 0"))
        elif message in (Order.BEGIN, Order.BEGIN_WITHOUT_NVDEC):
            runner.begun.append((self.gpu, message))
            if runner.fails(self.gpu, None):
                self.emit(Fatal(GpuFault(FAULT)))
            else:
                self.emit(*([CheckingNvdec(), *runner.check()] if message is Order.BEGIN else [Ready(2, {})]))
        elif not self.has_failed:
            if message is not Order.FLUSH:
                self.batch[message.number] = message.identity.id
                self.emit(Started(message.number), Decoded(message.number, 1))
            if message is Order.FLUSH or len(self.batch) == 4:
                self.run_batch()

    def run_batch(self):
        batch, self.batch = self.batch, {}
        if any(self.runner.fails(self.gpu, video) for video in batch.values()):
            self.emit(Fatal(GpuFault(FAULT)))
        else:
            self.runner.stored += batch.values()
            self.emit(Committed(list(batch), len(batch)))

    def kill(self):
        self.emit(Died("Ray lost it: ActorDiedError", blameless=True))


def run(runner, count, failed=None):
    """Return the errors of the videos that failed, by id. Each other video must be stored once."""
    failed, videos = {} if failed is None else failed, [str(number) for number in range(count)]
    tasks = (Task(LocalFile(video), Identity(video, 0, 0), {0: MissingRows(1)}) for video in videos)
    Scheduler(runner, tasks, Report("run", []), lambda task, error: failed.update({task.identity.id: error}), 60).run(
        int
    )
    assert sorted([*runner.stored, *failed]) == sorted(videos)
    return failed


@pytest.mark.parametrize("at_start", [False, True])
def test_a_gpu_that_keeps_failing_is_retired_and_costs_no_video(caplog, at_start):
    runner = ScriptedGpus(["good", "bad"], lambda gpu, video: gpu == "bad" and (at_start or video is not None))
    assert run(runner, 200) == {}
    assert caplog.text.count("bad keeps failing") == 1
    assert [gpu for gpu, _ in runner.begun].count("bad") <= 6


@pytest.mark.parametrize("gpus", ["a", "ab"])
@pytest.mark.parametrize("bad", [{"0"}, {"29"}, {"3", "4", "5", "17", "28"}])
def test_files_that_make_any_gpu_fail_cost_only_themselves(gpus, bad):
    failed = run(ScriptedGpus(gpus, lambda _, video: video in bad), 30)
    assert failed == dict.fromkeys(bad, f"it makes the GPU fail: {FAULT}, in each of 3 attempts")


@pytest.mark.parametrize("count", [2, 50])
def test_if_the_only_gpu_always_fails_the_job_ends_and_blames_no_video(count):
    with pytest.raises(FramebankError, match=f"only keeps failing .{FAULT}"):
        run(ScriptedGpus(["only"], lambda _, video: video is not None), count, failed := {})
    assert failed == {}


@pytest.mark.parametrize("events", [[], [Died("Segmentation fault")], [Fatal(GpuFault(FAULT))]])
def test_a_self_check_that_hangs_or_crashes_switches_nvdec_off(monkeypatch, caplog, events):
    monkeypatch.setattr(scheduler, "NVDEC_CHECK_SECONDS", 0.1)
    assert run(runner := ScriptedGpus(["gpu"], check=lambda: events), 5) == {}
    assert [order for _, order in runner.begun] == [Order.BEGIN, Order.BEGIN_WITHOUT_NVDEC]
    assert "NVDEC's self-check failed" in caplog.text


@pytest.fixture
def restarting(here, fake_cuda, threads_for_processes, monkeypatch):
    """Real workers on threads, each of which finds the GPU sound. Returns what the three sound videos must give."""

    class RestartingRunner(InProcessRunner):
        def start(self):
            fake_cuda.restart()
            self._worker = InProcessRunner(self._setup, [self._slot])
            self._worker.events, send = self.events, self._worker.send

            def send_and_make_room(message):
                if message is not Order.BEGIN:
                    send(message)
                if message is Order.STOP:
                    self._worker = None

            self._worker.send = send_and_make_room
            self.events.put((self._worker, Seated("the GPU")))
            return self._worker.start()

    monkeypatch.setattr(job, "LocalRunner", RestartingRunner)
    for number in range(3):
        write_video(f"videos/{number}.mp4", 20, first=100 * number, size=LARGE)
    return {str(number): [100 * number + 5, 100 * number + 15] for number in range(3)}


def extract(**options):
    return framebank.extract("videos", "store", model="number", device="cuda:0", **options)


@pytest.mark.slow
def test_a_fault_in_nvdec_costs_the_worker_and_no_video(restarting, fake_cuda, fake_nvdec, monkeypatch, caplog):
    planes, calls = decoder.nv12_planes, itertools.count()
    monkeypatch.setattr(decoder, "nv12_planes", lambda frame: planes(frame) if next(calls) else fake_cuda.fail())
    report = extract()
    assert (stored("store"), report.failed) == (restarting, 0)
    assert report.workers_lost == caplog.text.count(f"the GPU failed ({FAULT})") == 1


@pytest.mark.slow
def test_a_video_that_makes_the_model_fault_is_found(restarting, fake_cuda, monkeypatch):
    from stand_in_models import Number

    write_video("videos/1-bad.mp4", 20, first=1024, size=LARGE)
    encode = Number.encode
    monkeypatch.setattr(
        Number, "encode", lambda *given: fake_cuda.fail() if (rows := encode(*given))[:, 10].any() else rows
    )
    (failure,) = extract().failures
    assert failure["source"].endswith("1-bad.mp4") and failure["error"].startswith("it makes the GPU fail")
    assert stored("store") == restarting


@pytest.mark.slow
@pytest.mark.parametrize("where", ["NVDEC", "a batch"])
def test_a_gpu_that_hangs_costs_the_worker_and_no_video(restarting, fake_nvdec, monkeypatch, caplog, where):
    from stand_in_models import Number

    owner, name = (decoder, "nv12_planes") if where == "NVDEC" else (Number, "encode")
    call, calls, may_end, stop = getattr(owner, name), [], threading.Event(), InProcessRunner.send

    def hang_once(*given):
        calls.append(fake_nvdec.packets)
        # The model's first calls are its warm-up.
        if fake_nvdec.packets and not any(calls[:-1]):
            may_end.wait(60)
        return call(*given)

    monkeypatch.setattr(owner, name, hang_once)
    # A thread cannot be killed, as a process that hangs would be.
    monkeypatch.setattr(InProcessRunner, "send", lambda self, m: (m is Order.STOP and may_end.set(), stop(self, m)))
    report = extract(stall_seconds=0.6)
    assert (stored("store"), report.failed) == (restarting, 0)
    assert f"the GPU failed ({where}" in caplog.text


def test_nvdec_can_be_switched_off(restarting, fake_nvdec, monkeypatch):
    monkeypatch.setattr(Nvdec, "__init__", None)
    report = extract(decoder="pyav-cpu")
    assert (stored("store"), report.pictures["gpu"], report.workers[0]["decoder"]) == (restarting, 0, "pyav-cpu")


@pytest.fixture
def driver(monkeypatch):
    return install_driver(monkeypatch)


def test_a_worker_asks_the_driver_to_sleep_while_it_waits(driver, restarting):
    """In cuda.h, CU_CTX_SCHED_BLOCKING_SYNC is 4."""
    extract(decoder="pyav-cpu", limit=1)
    assert driver.context_flags == {0: 4}


@pytest.mark.slow
def test_a_real_process_that_crashes_in_the_self_check_is_replaced_without_nvdec(here, fake_cuda, caplog):
    write_video("v.mp4", 20)
    report = framebank.extract("v.mp4", "store", steps=[MoodyNvdec()], device="cuda:0")
    assert [worker["decoder"] for worker in report.workers] == ["pyav-cpu"]
    assert "NVDEC's self-check failed (Segmentation fault)" in caplog.text
    assert Store("store")["brightness-mean@1fps"].ids == ["v"]
