"""The worker: it takes tasks, runs their steps and writes shards. Both runners start it in a process of its own."""

import functools
import math
import os
import queue
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import torch

from framebank.errors import FramebankError, GpuFault
from framebank.pipeline.decode.nvdec.decoder import STREAMS, Nvdec
from framebank.pipeline.decode.nvdec.hardware_frames import UnsuitedToDevice
from framebank.pipeline.decode.pictures.device_picture import Decoder
from framebank.pipeline.decode.pictures.picture import pyav_pictures
from framebank.pipeline.planning.task import Task
from framebank.pipeline.remote.network import guarded_by
from framebank.pipeline.remote.outages import Patience
from framebank.pipeline.sources.remote_file import address_of
from framebank.pipeline.steps.step import Computation, InLane, Scan
from framebank.pipeline.worker.batcher import Batcher, Input
from framebank.pipeline.worker.collector import Collector, RowBuffer
from framebank.pipeline.worker.feed_choosing import feed_of
from framebank.pipeline.worker.feeds import Feed
from framebank.pipeline.worker.gpu import Gpu, GpuBatcher, NvdecLane, check_gpu, sleep_while_waiting
from framebank.pipeline.worker.lane import Computed, Lane, Planned, ToCompute, Totals
from framebank.pipeline.worker.messages import (
    CheckingNvdec,
    Decoded,
    Event,
    Failed,
    Fatal,
    Found,
    Heartbeat,
    Order,
    Ready,
    Setup,
    Slot,
    Split,
    Started,
    Waiting,
)
from framebank.pipeline.worker.prefetch import Prefetcher
from framebank.pipeline.worker.process_lane import ProcessLane
from framebank.pipeline.worker.task_queue import TaskQueue
from framebank.pipeline.worker.thread_lane import ThreadLane
from framebank.system import nvidia

# Python, torch and a decoder for 1080p, without the libraries that all processes share.
_LANE_PROCESS_BYTES = 400 << 20
_HEARTBEAT_SECONDS = 0.5
# A lane that reads a remote file in ranges waits for the network, and meanwhile others can have its core.
_RANGE_LANES_PER_CORE = 3
# A GPU counts as hung when one batch takes this many times as long as a decoder may stall.
_STALLS_PER_BATCH = 5


class Worker:
    """Runs a thread per lane, one that commits, and a watchdog.

    Each lane is a single-threaded pipeline, which on a CPU beats sharing one batch among the cores. Beside a GPU,
    the lanes that decode on the CPU are processes, and their threads here only pass on what they make.
    """

    def __init__(self, setup: Setup, slot: Slot, emit: Callable[[Event], None]) -> None:
        self.stopped = threading.Event()
        self._setup = setup
        self._emit = emit
        self._tasks, self._range_tasks = TaskQueue(), TaskQueue()
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._collector = Collector(setup, emit, when_full=lambda: self._orders.put(None))
        self._stage_seconds = {"model": 0.0, "store": 0.0}
        self._cpu_fallbacks = Counter[str]()
        self._counting = threading.Lock()
        self._patience = Patience(str(setup.store), setup.outage_seconds, lambda *wait: emit(Waiting(*wait)))
        self._tasks_in_lanes: dict[Lane, Task] = {}
        self._busy_lanes: set[Lane] = set()

        self._device = device = _usable_device(slot.device)
        torch.set_num_threads(1)
        # TF32 keeps ten bits, which is not what fp32 promises.
        torch.backends.cudnn.allow_tf32 = False
        try:
            self._gpu = gpu = Gpu(device) if device.type == "cuda" else None
            self._feeds, self._batchers = _load(setup, device, gpu)
        except Exception as error:
            check_gpu(device, error)
            raise
        if gpu and setup.decoder == "pyav":
            emit(CheckingNvdec())
        decoding = choose_decoders(setup.decoder, device, slot.cores, slot.spare_bytes)
        check_gpu(device)
        # A batch of records takes a core for seconds, so at the end of a job the cores share what is left.
        slow = (batcher for batcher in self._batchers.values() if not batcher.computation.dim)
        self._slow_batchers, self._cores = [*dict.fromkeys(slow)] if device.type == "cpu" else [], slot.cores
        keeper = threading.RLock()
        lanes = [self._new_lane(decoder, gpu, keeper) for decoder in decoding.per_lane]
        range_decoders = [] if gpu else decoding.per_lane * _RANGE_LANES_PER_CORE
        self._range_lanes = [self._new_lane(decoder, gpu) for decoder in range_decoders]
        self._lanes = [*lanes, *self._range_lanes]
        self._prefetcher = Prefetcher(len(lanes), self._queue, emit, self._patience.guard)
        for lane in self._lanes:
            self._start_thread(self._run_lane, lane, self._tasks if lane in lanes else self._range_tasks)
        self._start_thread(self._commit_regularly)
        self._start_thread(self._watch_lanes)
        if gpu:
            self._start_thread(self._watch_gpu, gpu)

        host = socket.gethostname()
        computations = [batcher.computation for batcher in self._batchers.values()]
        description: dict[str, str | int] = {
            "host": host,
            "pid": os.getpid(),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "precision": "+".join(sorted({computation.precision for computation in computations})),
            "decoder": decoding.description,
        }
        warnings = [notice for computation in computations for notice in computation.notices]
        if decoding.fell_back:
            warnings.append(f"{host} decodes with {decoding.description}")
        emit(Ready(len(lanes), description, warnings))

    def receive(self, message: Task | Order) -> None:
        if isinstance(message, Order):
            if message is Order.STOP:
                self._patience.end()
            self._orders.put(message)
            return
        self._patience.note_listed(address_of(message.source))
        if message.source.is_remote():
            self._prefetcher.put(message)
        else:
            self._queue(message)

    def _queue(self, task: Task) -> None:
        if task.is_suspect and any(lane.uses_nvdec for lane in self._lanes):
            # It may crash only NVDEC, and if it crashes the CPU's decoder too, that costs only one lane's process.
            self._pass_to_cpu(task, "open in a worker that died")
        elif self._range_lanes and task.copy is None and task.source.is_remote():
            self._range_tasks.put(task)
        else:
            self._tasks.put(task)

    def _new_lane(self, decoder: Decoder, gpu: Gpu | None, keeper: "threading.RLock | None" = None) -> Lane:
        feeds, can_split = self._feeds, self._setup.decoder != "decord"
        if gpu is None:
            return ThreadLane(feeds, decoder, can_split, keeper)
        if isinstance(decoder, Nvdec):
            return NvdecLane(feeds, decoder, gpu)
        return ProcessLane(feeds, decoder, can_split, self._setup.stall_seconds)

    def _start_thread(self, loop: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            try:
                loop(*arguments)
            except Exception as error:
                if not self._tasks.is_closed:  # or else it is a lane whose process was ended under it
                    self._give_up(error)

        threading.Thread(target=guarded, daemon=True).start()

    def _give_up(self, error: Exception) -> None:
        """Tell the driver of an error that no video is to blame for. It answers with the order to stop."""
        try:
            # Asking a GPU that hangs could hang too.
            if not isinstance(error, GpuFault):
                check_gpu(self._device, error)
        except GpuFault as fault:
            error = fault
        self._emit(Fatal(error if isinstance(error, FramebankError) else FramebankError(f"a worker failed: {error!r}")))

    def _run_lane(self, lane: Lane, tasks: TaskQueue) -> None:
        lane.start()
        with torch.inference_mode():
            idle_since = time.perf_counter()
            while (task := tasks.take(for_nvdec=lane.uses_nvdec)) is not None:
                idle_seconds = time.perf_counter() - idle_since
                self._busy_lanes.add(lane)
                try:
                    self._run_through_outages(lane, task)
                    if lane.uses_nvdec:
                        self._tasks.note_nvdec(has_refused=False)
                except UnsuitedToDevice as cause:
                    check_gpu(self._device)
                    self._tasks.note_nvdec(has_refused=True)
                    # A task that is no longer open has failed meanwhile.
                    if self._collector.drop(task.number):
                        self._pass_to_cpu(task, str(cause))
                        continue
                finally:
                    self._busy_lanes.discard(lane)
                    idle_since = time.perf_counter()
                # A lane that stood idle during the download was waiting for storage.
                lane.totals.stage_seconds["open"] += min(idle_seconds, self._prefetcher.release(task))

    def _run_through_outages(self, lane: Lane, task: Task) -> None:
        """Run a task, and fail it only if neither the GPU nor an outage of the sources is the cause."""
        address = address_of(task.source)
        may_retry = self._patience.retrying(address)
        while failed := self._run_task(lane, task):
            check_gpu(self._device)
            if not (self._collector.is_open(task.number) and may_retry(failed.may_pass)):
                self._collector.fail(task.number, failed.error)
                return
        self._patience.note_read(address)

    def _run_task(self, lane: Lane, task: Task) -> Failed | None:
        """Take what the lane makes of a task to the batchers, the collector and the driver, but return a failure."""
        failed = None
        collector = self._collector
        buffers: dict[int, RowBuffer] = {}
        self._tasks_in_lanes[lane] = task
        self._emit(Started(task.number))
        collector.begin(task.number)
        with closing(lane.run(task, functools.partial(collector.is_open, task.number))) as outputs:
            for output in outputs:
                match output:
                    case ToCompute(step_number, row_numbers, values, inputs_of_row):
                        began = time.perf_counter()
                        buffer = buffers[step_number]
                        deliver = functools.partial(collector.put, buffer, row_numbers, inputs_of_row=inputs_of_row)
                        self._batchers[step_number].add(Input(values, deliver))
                        lane.totals.stage_seconds["model"] += time.perf_counter() - began
                    case Computed(step_number, row_number, row):
                        collector.put(buffers[step_number], [row_number], row)
                    case Planned(planned):
                        buffers = {buffer.step_number: buffer for buffer in planned}
                        collector.plan(task.number, planned)
                    case Decoded():
                        collector.mark_decoded(task.number)
                        if task.spare_lanes:
                            self._share_the_tail(lane)
                        self._emit(output)
                    case Split():
                        collector.drop(task.number)
                        self._emit(output)
                    case Found():
                        self._emit(output)
                    case Failed():
                        failed = output
        return failed

    def _share_the_tail(self, lane: Lane) -> None:
        """Run waiting inputs on a lane that would be idle, since the order to flush waits for the other lanes."""
        began = time.perf_counter()
        for batcher in self._slow_batchers:
            while self._tasks.is_empty and len(self._busy_lanes) > 1 and batcher.run_share(self._cores):
                pass
        lane.totals.stage_seconds["model"] += time.perf_counter() - began

    def _pass_to_cpu(self, task: Task, cause: str) -> None:
        """Have a lane that decodes on the CPU do the task from its start."""
        with self._counting:
            self._cpu_fallbacks[cause] += 1
        self._tasks.put(task, needs_cpu=True)

    def _commit_regularly(self) -> None:
        """Commit at every interval, whenever the collector is full, and on each order."""
        interval = self._setup.commit_seconds
        due = time.monotonic() + interval
        try:
            while True:
                try:
                    order = self._orders.get(timeout=max(0, due - time.monotonic()))
                except queue.Empty:
                    order = None
                began = time.perf_counter()
                if order is Order.FLUSH:
                    self._flush()
                flushed, due = time.perf_counter(), time.monotonic() + interval
                with guarded_by(self._patience.guard):
                    self._collector.commit(chunks_after_seconds=0 if order is Order.STOP else interval / 2)
                self._stage_seconds["model"] += flushed - began
                self._stage_seconds["store"] += time.perf_counter() - flushed
                if order is Order.STOP:
                    self._emit(self._heartbeat())
                    return
        except FramebankError as error:
            self._give_up(error)
        finally:
            self._tasks.close()
            self._range_tasks.close()
            self._prefetcher.close()
            for lane in self._lanes:
                lane.close()
            self.stopped.set()

    def _flush(self) -> None:
        try:
            with ThreadPoolExecutor(self._cores) as threads:
                for batcher in self._slow_batchers:
                    # Each thread takes its share of what the ones before it have left.
                    list(threads.map(batcher.run_share, range(self._cores, 0, -1)))
            for batcher in dict.fromkeys(self._batchers.values()):
                batcher.flush()
        except FramebankError as error:  # what is finished is still committed
            self._give_up(error)

    def _watch_gpu(self, gpu: Gpu) -> None:
        seconds = _STALLS_PER_BATCH * self._setup.stall_seconds
        beats, last_awaited = 0, None
        while not self.stopped.wait(_HEARTBEAT_SECONDS):
            awaited = gpu.awaited
            beats, last_awaited = beats + 1 if awaited is not None and awaited is last_awaited else 0, awaited
            if beats * _HEARTBEAT_SECONDS >= seconds:
                raise GpuFault(f"a batch has not ended in {seconds:g} s")

    def _watch_lanes(self) -> None:
        """Fail a task whose decoder is stuck. It counts beats, so that a suspended job does not blame its videos."""
        stall_seconds = self._setup.stall_seconds
        beats_without_progress = dict.fromkeys(self._lanes, 0)
        last_ticks = dict.fromkeys(self._lanes, 0)
        while not self.stopped.wait(_HEARTBEAT_SECONDS):
            for lane in self._lanes:
                task_number, ticks = lane.reading_task, lane.progress_ticks
                is_still = task_number is not None and ticks == last_ticks[lane]
                beats_without_progress[lane] = beats_without_progress[lane] + 1 if is_still else 0
                last_ticks[lane] = ticks
                is_stuck = beats_without_progress[lane] == max(1, round(stall_seconds / _HEARTBEAT_SECONDS))
                if is_stuck and (task := self._tasks_in_lanes[lane]).number == task_number:
                    self._start_thread(self._handle_stall, lane, task)
            self._emit(self._heartbeat())

    def _handle_stall(self, lane: Lane, task: Task) -> None:
        # A read from an NFS server that is down just waits. A request over the network gives signs of life.
        if not task.source.is_remote() and self._patience.outlast(address_of(task.source)):
            lane.progress_ticks += 1
            return
        if lane.reading_task != task.number:
            return  # it has woken meanwhile
        cause = f"no progress in {self._setup.stall_seconds:g} s"
        if lane.uses_nvdec:
            raise GpuFault(f"NVDEC makes {cause}")
        error = f"it hangs the decoder: {cause}"
        if lane.abandon(task.number, error):
            return
        # Once the task is closed, a lane that wakes stores none of its rows.
        if self._collector.drop(task.number) or lane.reading_task == task.number:
            self._emit(Failed(task.number, error, stuck=True))

    def _heartbeat(self) -> Heartbeat:
        totals = Totals()
        for lane in self._lanes:
            totals.add(lane.totals)
        stage_seconds = totals.stage_seconds
        for stage, seconds in self._stage_seconds.items():
            stage_seconds[stage] = stage_seconds.get(stage, 0) + seconds
        with self._counting:
            return Heartbeat(stage_seconds, totals.pictures, dict(self._cpu_fallbacks))


def _usable_device(name: str) -> torch.device:
    try:
        if name.startswith("cuda"):
            sleep_while_waiting(torch.device(name))
        return torch.zeros(1, device=torch.device(name)).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        if name.startswith("cuda"):
            raise GpuFault(f"it cannot be used: {nvidia.survey().problem or cause}") from error
        raise FramebankError(f"the device {name} cannot be used: {cause}") from error


def _load(setup: Setup, device: torch.device, gpu: Gpu | None) -> tuple[list[Feed], dict[int, Batcher]]:
    """Load the steps, and return the feed of each, and the batchers by step number.

    Steps with the same computation share a batcher, and a scan has none.
    """
    device_lock, loaded_steps, shared = (
        threading.Lock(),
        dict[Hashable, Computation | Scan | InLane](),
        dict[Hashable, Batcher](),
    )
    feeds, batchers = [], {}
    for number, step in enumerate(setup.steps):
        spec, key = step.spec, step.computation_key()
        if key not in loaded_steps:
            loaded_steps[key] = gpu.call(step.load, device) if gpu else step.load(device)
        loaded = loaded_steps[key]
        feeds.append(replace(feed_of(spec, loaded), needs_picture=step.needs_picture()))
        if isinstance(loaded, Computation):
            if bool(loaded.dim) == spec.has_records:
                raise FramebankError(
                    f"{spec.name}: its row_type is {spec.row_type}, and its dim is {loaded.dim}; records have 0"
                )
            if key not in shared:
                shared[key] = (
                    GpuBatcher(spec.model, loaded, gpu) if gpu else Batcher(spec.model, loaded, device, device_lock)
                )
            batchers[number] = shared[key]
    return feeds, batchers


class Decoding(NamedTuple):
    per_lane: list[Decoder]
    description: str
    fell_back: bool = False
    """Whether the GPU's decoder was wanted and cannot be used."""


def choose_decoders(name: str, device: torch.device, cores: int, spare_bytes: float = math.inf) -> Decoding:
    """Decide how many lanes a worker has, and which decoder each uses."""
    cpu_lanes = cores
    if device.type == "cuda":
        # One core is for the process that owns the GPU.
        cpu_lanes = max(1, int(min(cores - 1, spare_bytes / _LANE_PROCESS_BYTES)))
    if name == "decord":
        from framebank.pipeline.decode.decord_decoder import decord_pictures

        return Decoding([decord_pictures] * cpu_lanes, name)
    on_cpu: list[Decoder] = [pyav_pictures] * cpu_lanes
    if device.type != "cuda" or name == "pyav-cpu":
        return Decoding(on_cpu, name)
    on_gpu = Nvdec(device)
    if problem := on_gpu.self_check():
        return Decoding(on_cpu, f"{name} on the CPU, since NVDEC failed its self-check: {problem}", True)
    return Decoding([*[on_gpu] * STREAMS, *on_cpu], f"{name} with NVDEC")
