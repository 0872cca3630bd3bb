"""The worker: videos in, shards out. Both runners start this one class in a process of its own."""

import os
import queue
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable

import torch

from framebank.extractors import registry
from framebank.extractors.errors import FramebankError
from framebank.pipeline.decode.decoders import Decoder, decoder_named
from framebank.pipeline.work.batcher import Batcher
from framebank.pipeline.work.collector import Collector
from framebank.pipeline.work.lane import Lane
from framebank.pipeline.work.messages import Assignment, Event, Failed, Fatal, Order, Pulse, Ready, Seat, Setup

# One stream keeps one of a GPU's engines (five on an A100, seven on an H100) busy about half of the time.
_NVDEC_LANES = 14
# What feeding NVDEC and the model takes; the other cores decode beside it.
_CORES_FOR_GPU = 3
_PULSE_SECONDS = 0.5


class Worker:
    """Each lane is a single-threaded pipeline, which on a CPU beats sharing one batch among the cores."""

    def __init__(self, setup: Setup, seat: Seat, emit: Callable[[Event], None]) -> None:
        self.stopped = threading.Event()
        self._setup = setup
        self._emit = emit
        self._assignments: queue.SimpleQueue[Assignment] = queue.SimpleQueue()
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._collector = Collector(setup, emit, when_full=lambda: self._orders.put(None))
        self._seconds = {"model": 0.0, "store": 0.0}

        device = _usable(seat.device)
        torch.set_num_threads(1)
        # TF32 keeps ten bits, which is not what fp32 promises.
        torch.backends.cudnn.allow_tf32 = False
        self._batchers = _load(setup, device)
        decoders, decoding = lane_decoders(setup.decoder, device, seat.cores)
        self._lanes = [Lane(setup, self._batchers, self._collector, decoder, emit) for decoder in decoders]
        for lane in self._lanes:
            self._start(self._drive, lane, device)
        self._start(self._keep_books)
        self._start(self._watch)
        precisions = sorted({batcher.extractor.precision for batcher in self._batchers})
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        where: dict[str, str | int] = {"host": socket.gethostname(), "pid": os.getpid(), "device": name}
        emit(Ready(len(self._lanes), where | {"precision": "+".join(precisions), "decoder": decoding}))

    def receive(self, message: Assignment | Order) -> None:
        if isinstance(message, Order):
            self._orders.put(message)
        else:
            self._assignments.put(message)

    def _start(self, loop: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            try:
                loop(*arguments)
            except Exception as error:
                fault = FramebankError(f"a worker failed: {error!r}")
                self._emit(Fatal(error if isinstance(error, FramebankError) else fault))

        threading.Thread(target=guarded, daemon=True).start()

    def _drive(self, lane: Lane, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with torch.inference_mode():
            while True:
                lane.run(self._assignments.get())

    def _keep_books(self) -> None:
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
                    for batcher in dict.fromkeys(self._batchers):
                        batcher.flush()
                flushed, due = time.perf_counter(), time.monotonic() + interval
                self._collector.commit(parts_after_seconds=0 if order is Order.STOP else interval / 2)
                self._seconds["model"] += flushed - began
                self._seconds["store"] += time.perf_counter() - flushed
                if order is Order.STOP:
                    self._emit(self._pulse())
                    return
        except FramebankError as error:
            self._emit(Fatal(error))
        finally:
            self.stopped.set()

    def _watch(self) -> None:
        """Counts pulses, not the clock, so that a job that was suspended does not blame its videos."""
        limit = self._setup.stall_seconds
        still = dict.fromkeys(self._lanes, 0)
        ticks = dict.fromkeys(self._lanes, 0)
        while not self.stopped.wait(_PULSE_SECONDS):
            for lane in self._lanes:
                number = lane.reading
                still[lane] = still[lane] + 1 if number is not None and lane.ticks == ticks[lane] else 0
                ticks[lane] = lane.ticks
                if number is not None and still[lane] == max(1, round(limit / _PULSE_SECONDS)):
                    self._emit(Failed(number, f"it hangs the decoder: no progress in {limit:g} s", stuck=True))
            self._emit(self._pulse())

    def _pulse(self) -> Pulse:
        seconds, pictures = dict(self._seconds), Counter[str]()
        for lane in self._lanes:
            pictures.update(lane.pictures)
            for stage, spent in lane.seconds.items():
                seconds[stage] = seconds.get(stage, 0) + spent
        return Pulse(seconds, dict(pictures))


def _usable(name: str) -> torch.device:
    try:
        device = torch.device(name)
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise FramebankError(f"the device {name} cannot be used: {str(error).splitlines()[0]}") from error


def _load(setup: Setup, device: torch.device) -> list[Batcher]:
    """Per target. Features of one model share it, and its batches."""
    turn = threading.Lock()
    loaded: dict[tuple[str, str, bool], Batcher] = {}
    for target in setup.targets:
        spec = target.spec
        if (spec.model, spec.weights, spec.int8) not in loaded:
            precision = "int8" if spec.int8 else setup.precision
            extractor = registry.load(target.checkpoint, device, precision)
            with registry.loading(spec.model, None), torch.inference_mode():
                extractor.warm_up()
            loaded[spec.model, spec.weights, spec.int8] = Batcher(extractor, turn)
    return [loaded[target.spec.model, target.spec.weights, target.spec.int8] for target in setup.targets]


def lane_decoders(name: str, device: torch.device, cores: int) -> tuple[list[Decoder], str]:
    """One per lane, and a description."""
    on_cpu = decoder_named(name)
    if device.type != "cuda" or name != "pyav":
        return [on_cpu] * cores, name
    from framebank.pipeline.decode.nvdec import Nvdec

    nvdec = Nvdec(device)
    if problem := nvdec.self_check():
        return [on_cpu] * cores, f"{name} on the CPU, since NVDEC failed its self-check: {problem}"
    return [*[nvdec] * _NVDEC_LANES, *[on_cpu] * max(0, cores - _CORES_FOR_GPU)], f"{name} with NVDEC"
