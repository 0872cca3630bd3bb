"""A lane in a process of its own, so that the cores that decode for a GPU do not share one interpreter's lock.

The process writes resized frames and sound into memory that it shares with the worker, and sends a parcel that says
what is there. It decodes on while the worker copies them out, and waits for an answer before it writes again.

The memory is an anonymous file: it is not limited by /dev/shm, and goes with the last process that has it. The kernel
kills the process when the worker dies, however that happens. Both need Linux, as NVDEC does here.
"""

import ctypes
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from framebank.errors import FramebankError
from framebank.pipeline.decode.pictures.device_picture import Decoder
from framebank.pipeline.planning.task import Task
from framebank.pipeline.worker.feeds import Feed
from framebank.pipeline.worker.lane import Lane, Output, ToCompute, Totals
from framebank.pipeline.worker.messages import Failed
from framebank.pipeline.worker.thread_lane import ThreadLane
from framebank.spelling import current_spelling, set_spelling
from framebank.system.processes import cause_of_exit, start_python

# This holds 55 pictures of 224 x 224.
_SHARED_BYTES = 8 << 20
_PARCEL_SECONDS = 1.0
ATTEMPTS = 3
"""A process can be killed for the machine's lack of memory, so one death does not condemn a file."""
# The worker feeds the GPU, so it goes first where cores are short.
_NICENESS = 5
_PR_SET_PDEATHSIG = 1
_GONE = (EOFError, OSError)


class _Shared(NamedTuple):
    """Stands for `ToCompute` whose values are in the shared memory."""

    step_number: int
    row_numbers: list[int]
    offset: int
    inputs_of_row: int


class _Parcel(NamedTuple):
    """What the process has made and done since its last parcel. All but a task's last are answered."""

    outputs: list[Output | _Shared]
    totals: Totals
    is_last: bool


class _SharedInputs:
    """The shared memory, as places for the steps' inputs. Offsets are in bytes."""

    def __init__(self, descriptor: int, feeds: list[Feed]) -> None:
        self._blanks = [feed.blank for feed in feeds]
        self.size = max(_SHARED_BYTES, *map(_aligned_bytes, self._blanks))
        os.ftruncate(descriptor, self.size)
        memory = mmap.mmap(descriptor, self.size)
        self._typed = [torch.frombuffer(memory, dtype=blank.dtype) for blank in self._blanks]

    def at(self, offset: int, step_number: int) -> torch.Tensor:
        blank = self._blanks[step_number]
        return self._typed[step_number].as_strided(blank.shape, blank.stride(), offset // blank.itemsize)


def _aligned_bytes(values: torch.Tensor) -> int:
    """Round a tensor's size up, so that float32 samples can follow pixels."""
    return values.nbytes + -values.nbytes % 4


class ProcessLane(Lane):
    """The worker's end. It replaces a process that crashes or is abandoned."""

    def __init__(self, feeds: list[Feed], decoder: Decoder, can_split: bool, stall_seconds: float) -> None:
        super().__init__()
        self._feeds = feeds
        # Parcels are also the sign of life, so several must come in the time that counts as a stall.
        self._arguments = feeds, decoder, can_split, min(_PARCEL_SECONDS, stall_seconds / 4), current_spelling()
        self._process: subprocess.Popen[bytes] | None = None
        self._abandoned: Failed | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def start(self) -> None:
        """Start a process, and wait until it is ready. It lives no longer than the calling thread."""
        for _ in range(ATTEMPTS):
            self._spawn()
            with suppress(*_GONE):
                self._send(self._arguments)
                self._connection.recv_bytes()
                return
            cause = self._reap()
        raise FramebankError(f"a process that decodes for the GPU cannot start ({cause}); is memory short?")

    def run(self, task: Task, is_wanted: Callable[[], bool]) -> Generator[Output, None, None]:
        """Yield what the task gives. After a crash it begins again, with a new `Planned`."""
        for _ in range(ATTEMPTS):
            if self._process is None or self._process.poll() is not None:
                self._reap()
                self.start()
            self._abandoned = None
            with suppress(*_GONE):
                yield from self._outputs(task, is_wanted)
                return
            cause = self._reap()
            if self._abandoned is not None and self._abandoned.task_number == task.number:
                yield self._abandoned
                return
        yield Failed(task.number, f"it crashes the decoder: {cause}, in each of {ATTEMPTS} attempts")

    def abandon(self, task_number: int, error: str) -> bool:
        self._abandoned = Failed(task_number, error)
        self._kill()
        return True

    def close(self) -> None:
        self._is_closed = True
        self._kill()

    def _outputs(self, task: Task, is_wanted: Callable[[], bool]) -> Iterator[Output]:
        self._send(task)
        while True:
            self.reading_task = task.number
            try:
                parcel: _Parcel = pickle.loads(self._connection.recv_bytes())
            finally:
                self.reading_task = None
            self.progress_ticks += 1
            self.totals.add(parcel.totals)
            for output in parcel.outputs:
                if isinstance(output, _Shared):
                    step_number, row_numbers, offset, inputs_of_row = output
                    yield ToCompute(step_number, row_numbers, self._inputs.at(offset, step_number), inputs_of_row)
                else:
                    yield output
            if parcel.is_last:
                return
            self._send(is_wanted())

    def _send(self, message: object) -> None:
        self._connection.send_bytes(pickle.dumps(message))

    def _spawn(self) -> None:
        # Some builds of Python lack `os.memfd_create`.
        libc = ctypes.CDLL(None, use_errno=True)
        with self._lock:
            if self._is_closed:
                raise FramebankError("the worker is stopping")
            if (memory := libc.memfd_create(b"framebank", 1)) < 0:  # 1 is MFD_CLOEXEC
                raise FramebankError(f"no memory can be shared with a decoder: {os.strerror(ctypes.get_errno())}")
            ours, theirs = socket.socketpair()
            with theirs, open(memory, "rb"):
                self._connection, self._inputs = Connection(ours.detach()), _SharedInputs(memory, self._feeds)
                descriptors = theirs.fileno(), memory
                self._process = start_python(
                    __name__,
                    *descriptors,
                    environment={"CUDA_VISIBLE_DEVICES": ""},
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                )

    def _kill(self) -> None:
        with self._lock:
            if self._process is not None:
                self._process.kill()
                self._process.wait()

    def _reap(self) -> str:
        """Clear away a process that has ended or broken off, and return how it ended."""
        if self._process is None:
            return ""
        self._connection.close()
        # A process that is on its way out must not be taken for one that was killed.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._kill()
        with self._lock:
            status, self._process = self._process.returncode, None
        return cause_of_exit(status)


class _SendingLane(ThreadLane):
    """The lane inside the process. It gathers its outputs into parcels, since each one wakes a thread of the worker."""

    def __init__(self, connection: Connection, memory: int) -> None:
        feeds, decoder, can_split, self._parcel_seconds, spelling = connection.recv()
        set_spelling(spelling)
        super().__init__(feeds, decoder, can_split)
        self._connection = connection
        self._inputs = _SharedInputs(memory, feeds)
        self._outputs: list[Output | _Shared] = []
        self._used_bytes = 0
        self._awaits_answer = False

    def send_outputs_of(self, task: Task) -> None:
        self._is_wanted, self._due = True, time.monotonic() + self._parcel_seconds
        for output in self.run(task, lambda: self._is_wanted):
            # Sharing may send a parcel, and so begin a new list.
            item = self._share(output) if isinstance(output, ToCompute) else output
            self._outputs.append(item)
        self._send(is_last=True)

    def _share(self, item: ToCompute) -> _Shared:
        if self._used_bytes + _aligned_bytes(item.values) > self._inputs.size:
            self._send(is_last=False)
        self._await_answer()
        offset, self._used_bytes = self._used_bytes, self._used_bytes + _aligned_bytes(item.values)
        self._inputs.at(offset, item.step_number).copy_(item.values)
        return _Shared(item.step_number, item.row_numbers, offset, item.inputs_of_row)

    def _tick(self) -> None:
        if time.monotonic() > self._due:
            self._send(is_last=False)

    def _send(self, is_last: bool) -> None:
        self._await_answer()
        self._connection.send(_Parcel(self._outputs, self.totals, is_last))
        self._outputs, self._used_bytes, self.totals = [], 0, Totals()
        self._awaits_answer, self._due = not is_last, time.monotonic() + self._parcel_seconds

    def _await_answer(self) -> None:
        if self._awaits_answer:
            self._is_wanted, self._awaits_answer = self._connection.recv(), False


def serve(socket_descriptor: int, memory_descriptor: int) -> None:
    """Do the worker's tasks until it goes. This is all that the process runs."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    os.nice(_NICENESS)
    torch.set_num_threads(1)
    connection = Connection(socket_descriptor)
    with suppress(*_GONE), torch.inference_mode():
        lane = _SendingLane(connection, memory_descriptor)
        # No task comes before this, so the process cannot get stuck on one and outlive a worker that died early.
        connection.send_bytes(b"ready")
        while True:
            lane.send_outputs_of(connection.recv())


if __name__ == "__main__":
    # Under its real name, by which the worker unpickles the parcels.
    from framebank.pipeline.worker import process_lane

    process_lane.serve(int(sys.argv[1]), int(sys.argv[2]))
