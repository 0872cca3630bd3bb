"""Filling one computation's batches from any number of videos and threads."""

import itertools
import math
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from framebank.errors import DoesNotFit, FramebankError
from framebank.pipeline.steps.step import Computation, Row


class ComputationError(FramebankError):
    """A step failed on a batch. No video is to blame, so the job ends."""


class Input(NamedTuple):
    """The frames or sound of one row, and the function that takes that row."""

    values: torch.Tensor
    deliver: Callable[[Row], None]


class Batcher:
    """Runs a batch on the thread that fills it, so no thread waits for another on a CPU, and nothing queues up.

    `device_lock` is held while a batch is on a device that is not the CPU. CUDA has a batcher of its own.
    """

    def __init__(
        self, name: str, computation: Computation, device: torch.device, device_lock: AbstractContextManager[object]
    ) -> None:
        self.computation = computation
        self._name = name
        self._device = device
        self._batch_size = computation.batch_size
        self._waiting: list[Input] = []
        self._lock = threading.Lock()
        self._device_lock = nullcontext() if device.type == "cpu" else device_lock

    def add(self, item: Input) -> None:
        with self._lock:
            self._waiting.append(item)
            if len(self._waiting) < self._batch_size:
                return
            inputs, self._waiting = self._waiting, []
        self._run(inputs)

    def flush(self) -> None:
        """Run what is waiting, though it does not fill a batch."""
        with self._lock:
            inputs, self._waiting = self._waiting, []
        self._run(inputs)

    def run_share(self, threads: int) -> bool:
        """Run one thread's share of what is waiting, and return whether there was any."""
        with self._lock:
            count = math.ceil(len(self._waiting) / threads)
            inputs, self._waiting = self._waiting[:count], self._waiting[count:]
        self._run(inputs)
        return bool(inputs)

    def _run(self, inputs: list[Input]) -> None:
        def rows_of(share: slice) -> Any:
            with self._device_lock:
                return self._computed(torch.stack([item.values for item in inputs[share]]).to(self._device))

        for share, rows in self._in_shares_that_fit(len(inputs), rows_of):
            for item, row in zip(inputs[share], self._as_rows(rows), strict=True):
                item.deliver(row)

    def _computed(self, batch: torch.Tensor, non_blocking: bool = False) -> Any:
        """Return the batch's records, or its vectors as an fp16 tensor on the CPU."""
        rows: Any = self.computation.compute(batch)
        if not self.computation.dim:
            return list(rows)
        return torch.as_tensor(rows).to(torch.float16).to("cpu", non_blocking=non_blocking)

    def _as_rows(self, computed: Any) -> Sequence[Row]:
        return computed.numpy() if self.computation.dim else computed

    def _in_shares_that_fit(self, count: int, rows_of: Callable[[slice], Any]) -> Iterator[tuple[slice, Any]]:
        """Compute `count` inputs, halving the batch size for good whenever the device runs out of memory."""
        first, dim = 0, self.computation.dim
        while size := min(self._batch_size, count - first):
            share = slice(first, first + size)
            try:
                with torch.inference_mode():
                    rows = rows_of(share)
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise DoesNotFit(f"{self._name} does not fit in the memory of {self._device}") from error
                self._batch_size = min(self._batch_size, size // 2)
                continue
            except Exception as error:
                raise ComputationError(
                    f"{self._name} failed: {type(error).__name__}: {error}{_place_of(error)}"
                ) from error
            if dim and rows.shape != (size, dim):
                raise ComputationError(f"{self._name} gave rows of shape {tuple(rows.shape)} for {size} inputs")
            if len(rows) != size:
                raise ComputationError(f"{self._name} gave {len(rows)} lists of records for {size} inputs")
            yield share, rows
            first += size


def _place_of(error: Exception) -> str:
    """Name the last line of the step's own file in a traceback, which does not survive the way to the driver."""
    frames = traceback.extract_tb(error.__traceback__)
    in_step = list(itertools.dropwhile(lambda frame: frame.name != "_computed", frames))[1:]
    lines = [frame.lineno for frame in in_step if frame.filename == in_step[0].filename]
    return f" ({in_step[0].filename}, line {lines[-1]})" if lines else ""
