"""Downloading the videos that wait in a worker, so that its lanes do not wait for the network."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO, NamedTuple

from framebank.errors import StillAway, cause_of
from framebank.pipeline.planning.task import Task
from framebank.pipeline.remote.network import Guard, guarded_by
from framebank.pipeline.worker.messages import Failed, Fatal, tasks_ahead
from framebank.system.environment import setting

_MEBIBYTES_PER_LANE, _FEWEST_MEBIBYTES, _MOST_MEBIBYTES = 128, 512, 2048


class _Copy(NamedTuple):
    cleanup: ExitStack
    download_seconds: float


class Prefetcher:
    """Copies remote videos into temporary files, within a budget of bytes, and then hands their tasks on.

    A task whose file is read in ranges is handed on at once, and one whose file cannot be had fails. `guard` is
    that of `guarded_by`, for the downloads.
    """

    def __init__(
        self,
        lanes: int,
        hand_on: Callable[[Task], None],
        fail: Callable[[Failed | Fatal], None],
        guard: Guard | None = None,
    ) -> None:
        mebibytes = min(max(_MEBIBYTES_PER_LANE * lanes, _FEWEST_MEBIBYTES), _MOST_MEBIBYTES)
        self._budget = self._free = int(setting("FRAMEBANK_PREFETCH_MB", mebibytes) * 2**20)
        self._hand_on, self._fail, self._guard = hand_on, fail, guard
        self._copies: dict[int, _Copy] = {}
        self._room = threading.Condition()
        self._is_closed = False
        self._threads = ThreadPoolExecutor(lanes + tasks_ahead(lanes), "prefetch")

    def put(self, task: Task) -> None:
        with self._room:
            if not self._is_closed:
                self._threads.submit(self._fetch, task)

    def release(self, task: Task) -> float:
        """Delete the task's copy, if it has one. Return how many seconds the download took."""
        if (copy := self._copies.pop(task.number, None)) is None:
            return 0.0
        copy.cleanup.close()
        return copy.download_seconds

    def close(self) -> None:
        with self._room:
            self._is_closed = True
            self._room.notify_all()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _fetch(self, task: Task) -> None:
        try:
            with guarded_by(self._guard):
                size = task.source.describe().size
                if task.piece is None and size <= self._budget and not task.source.is_read_in_ranges(size):
                    task = task._replace(copy=self._copy(task, size))
        except StillAway as error:
            self._fail(Fatal(error))
        except Exception as error:  # whatever a source does costs only its video
            self._fail(Failed(task.number, cause_of(error)))
        else:
            self._hand_on(task)

    def _copy(self, task: Task, size: int) -> str | None:
        with self._room:
            self._room.wait_for(lambda: self._is_closed or size <= self._free)
            if self._is_closed:
                return None
            self._free -= size
        with ExitStack() as cleanup:
            cleanup.callback(self._give_back, size)
            began, (file, path) = time.perf_counter(), _temporary_file()
            task.source.copy_to(cleanup.enter_context(file))
            file.flush()
            self._copies[task.number] = _Copy(cleanup.pop_all(), time.perf_counter() - began)
        return path

    def _give_back(self, size: int) -> None:
        with self._room:
            self._free += size
            self._room.notify_all()


def _temporary_file() -> tuple[IO[bytes], str]:
    """Return a file and a path to it. On Linux it has no name, so that a killed worker leaves nothing behind."""
    if sys.platform != "linux":
        named = tempfile.NamedTemporaryFile(prefix="framebank-")  # noqa: SIM115
        return named, named.name
    file = tempfile.TemporaryFile()  # noqa: SIM115
    return file, f"{os.path.realpath('/proc/self')}/fd/{file.fileno()}"
