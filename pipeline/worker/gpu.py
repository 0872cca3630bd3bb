"""Keeping a CUDA device busy: one thread launches all kernels, while copies and other batches run beside them.

Three streams are in use. NVDEC's frames and their conversion are on the default stream, uploads on a second, and the
models on a third, which waits for the other two before each batch.
"""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from framebank.errors import FramebankError, GpuFault, causes_of
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.nvdec.decoder import Nvdec, check_header
from framebank.pipeline.decode.nvdec.hardware_frames import UnsuitedToDevice
from framebank.pipeline.decode.opening import AnyVideo
from framebank.pipeline.steps.step import Computation, Row
from framebank.pipeline.worker.batcher import Batcher, ComputationError, Input
from framebank.pipeline.worker.feeds import Feed, PictureGroup, Resized, Resizing, resize_group
from framebank.pipeline.worker.thread_lane import ThreadLane

Result = TypeVar("Result")
Deliver = Callable[[Row], None]

# One batch is in the model, one is on its way up, and the rows of one are on their way down.
_BATCHES_UNDER_WAY = 3
_CU_CTX_SCHED_BLOCKING_SYNC = 4


class Gpu:
    """A CUDA device's streams and threads.

    cuBLAS handles, their workspaces and cuDNN's graphs belong to the thread that first needs them. With one thread
    for all kernels they are built once, by the warm-up.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.upload_stream = torch.cuda.Stream(device)
        self.model_stream = torch.cuda.Stream(device)
        self.room = threading.Semaphore(_BATCHES_UNDER_WAY)
        self.launcher = ThreadPoolExecutor(1, "launcher", torch.cuda.set_device, (device,))
        self.receiver = ThreadPoolExecutor(1, "receiver", torch.cuda.set_device, (device,))
        self.awaited: object | None = None
        """A token that is new for each batch whose rows the receiver waits for."""

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Run a function on the thread that launches kernels, and return its result."""
        return self.launcher.submit(function, *arguments).result()


def sleep_while_waiting(device: torch.device) -> None:
    """Have this process's threads sleep while they wait for a GPU, where CUDA's default has each spin on a core.

    NVDEC's lanes wait for every frame, and would take the cores of the CPU's lanes. FFmpeg sets this flag only on
    contexts of its own, and here it shares torch's.
    """
    with suppress(OSError):  # torch says what is wrong with the driver
        driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.pointer(handle), device.index or 0)):
            driver.cuDevicePrimaryCtxSetFlags_v2(handle.value, _CU_CTX_SCHED_BLOCKING_SYNC)


def check_gpu(device: torch.device, error: BaseException | None = None) -> None:
    """Raise `GpuFault` if the device is a GPU that has failed, or if `error` came from CUDA itself.

    After an illegal address or a failed launch, every call to CUDA gives that error until the process ends.
    """
    if device.type != "cuda":
        return
    # Older versions of torch have no class for CUDA's errors.
    faults = [e for e in causes_of(error) if isinstance(e, RuntimeError) and str(e).startswith("CUDA error")]
    try:
        torch.cuda.default_stream(device).query()
    except RuntimeError as lasting:
        faults.append(lasting)
    if faults:
        raise GpuFault(str(faults[0]).partition("\n")[0]) from error


class NvdecLane(ThreadLane):
    """A lane that decodes on the GPU. It raises `UnsuitedToDevice` for a video that it leaves to the CPU."""

    uses_nvdec = True

    def __init__(self, feeds: list[Feed], decoder: Nvdec, gpu: Gpu) -> None:
        super().__init__(feeds, decoder, can_split=True)
        self._gpu = gpu

    def _admit(self, video: AnyVideo) -> None:
        if not isinstance(video, Video):
            raise UnsuitedToDevice("images")
        check_header(video)

    def _resize(self, group: PictureGroup, resizings: set[Resizing]) -> Resized:
        # Only one group at a time is converted, which bounds the memory that this takes.
        try:
            return self._gpu.call(resize_group, group, resizings)
        except torch.OutOfMemoryError as error:
            raise UnsuitedToDevice("the GPU's memory is full") from error
        except RuntimeError as error:  # such as a fault of the GPU, for which the video must not fail
            raise UnsuitedToDevice("the GPU could not resize its pictures") from error


@dataclass
class _Batch:
    """The inputs of one batch. It holds their memory until the rows are back, so that no stream reuses it early."""

    on_device: list[Input] = field(default_factory=list)
    staged: torch.Tensor | None = None
    """Pinned memory, whose first places hold the inputs that came from the CPU."""
    deliver_staged: list[Deliver] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.on_device) + len(self.deliver_staged)


class GpuBatcher(Batcher):
    """Hands a full batch to the device's threads, and goes on filling the next. A failure is raised by a later call."""

    def __init__(self, name: str, computation: Computation, gpu: Gpu) -> None:
        super().__init__(name, computation, gpu.device, nullcontext())
        self._gpu = gpu
        self._filling = _Batch()
        self._error: FramebankError | None = None
        self._warm_up()

    def add(self, item: Input) -> None:
        """Take an input. One on the CPU is copied, so its memory is free again on return."""
        with self._lock:
            batch = self._filling
            if item.values.is_cpu:
                if batch.staged is None:
                    batch.staged = self._pinned_batch(item.values)
                batch.staged.numpy()[len(batch.deliver_staged)] = item.values.numpy()
                batch.deliver_staged.append(item.deliver)
            else:
                batch.on_device.append(item)
            if len(batch) >= self._batch_size:
                self._submit()

    def flush(self) -> None:
        """Run what is waiting, and return when the rows of all batches have been delivered."""
        with self._lock:
            if len(self._filling):
                self._submit()
        self._gpu.receiver.submit(lambda: None).result()
        self._raise_failure()

    def _warm_up(self) -> None:
        """Run a full batch, so that whatever is built or allocated for that size is there before the first video."""
        blank = self.computation.blank_input()
        # torch keeps pinned memory for reuse, so this allocates all that the job will need.
        for staged in [self._pinned_batch(blank) for _ in range(_BATCHES_UNDER_WAY + 1)]:
            staged.zero_()
        del staged
        for _ in range(self._batch_size):
            self.add(Input(blank, lambda row: None))
        self.flush()

    def _pinned_batch(self, example: torch.Tensor) -> torch.Tensor:
        return torch.empty((self._batch_size, *example.shape), dtype=example.dtype, pin_memory=True)

    def _submit(self) -> None:
        """Send off the batch that is being filled. Waiting for room here, with the lock, holds back all lanes."""
        batch, self._filling = self._filling, _Batch()
        self._raise_failure()
        self._gpu.room.acquire()
        self._gpu.receiver.submit(self._receive, batch, self._gpu.launcher.submit(self._launch, batch))

    def _raise_failure(self) -> None:
        if self._error is not None:
            raise self._error

    def _launch(self, batch: _Batch) -> tuple[list[Any], torch.cuda.Event]:
        """Queue a batch's upload, model and download, without waiting for any. The event marks their end."""
        gpu, staged_count = self._gpu, len(batch.deliver_staged)

        def rows_of(share: slice) -> Any:
            inputs = []
            if batch.staged is not None and share.start < staged_count:
                with torch.cuda.stream(gpu.upload_stream):
                    inputs.append(batch.staged[:staged_count][share].to(gpu.device, non_blocking=True))
                inputs[0].record_stream(gpu.model_stream)
                gpu.model_stream.wait_stream(gpu.upload_stream)
            if on_device := batch.on_device[max(0, share.start - staged_count) : max(0, share.stop - staged_count)]:
                inputs.append(torch.stack([item.values for item in on_device]))
            return self._computed(inputs[0] if len(inputs) == 1 else torch.cat(inputs), non_blocking=True)

        gpu.model_stream.wait_stream(torch.cuda.default_stream(gpu.device))
        with torch.cuda.stream(gpu.model_stream):
            shares = [rows for _, rows in self._in_shares_that_fit(len(batch), rows_of)]
        # A thread that waits for a blocking event sleeps, where it would otherwise spin on a core.
        finished = torch.cuda.Event(blocking=True)
        finished.record(gpu.model_stream)
        return shares, finished

    def _receive(self, batch: _Batch, launched: Future[tuple[list[Any], torch.cuda.Event]]) -> None:
        self._gpu.awaited = object()
        try:
            shares, finished = launched.result()
            finished.synchronize()
            # The collector copies each vector out of pinned memory, which it would hold until it is on disk.
            rows = [row for share in shares for row in self._as_rows(share)]
            deliveries = [*batch.deliver_staged, *(item.deliver for item in batch.on_device)]
            for deliver, row in zip(deliveries, rows, strict=True):
                deliver(row)
        except FramebankError as error:
            self._error = error
        except Exception as error:  # CUDA reports a kernel's fault at the next call that waits
            self._error = ComputationError(f"{self._name} failed: {type(error).__name__}: {error}")
            self._error.__cause__ = error
        finally:
            self._gpu.awaited = None
            self._gpu.room.release()
