"""The scheduler's queue of tasks. They are planned ahead and kept on disk, so any number needs no memory."""

import contextvars
import pickle
import tempfile
import threading
from collections.abc import Generator
from contextlib import closing

from framebank.errors import FramebankError
from framebank.pipeline.planning.task import Task


class Backlog:
    """A first-in, first-out queue in a temporary file, which a thread fills from `tasks`."""

    def __init__(self, tasks: Generator[Task, None, None]) -> None:
        self.planned = 0
        self.taken = 0
        self.is_complete = False
        self._error: BaseException | None = None
        self._closed = False
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._read_offset = self._write_offset = 0
        self._lock = threading.Lock()
        self._changed = threading.Event()
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._plan, tasks), daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return self.planned - self.taken

    def wait(self, seconds: float) -> None:
        """Wait until there is a task, or planning has ended, for at most this long."""
        if not self and not self.is_complete and self._changed.wait(seconds):
            self._changed.clear()

    def take(self) -> Task | None:
        """Return the next task, or None if there is none yet. An error of the planner is raised here."""
        if self._error:
            raise self._error
        if not self:
            return None
        with self._lock:
            self._spool.seek(self._read_offset)
            task: Task = pickle.load(self._spool)
            self._read_offset = self._spool.tell()
        self.taken += 1
        return task

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._spool.close()

    def _plan(self, tasks: Generator[Task, None, None]) -> None:
        try:
            with closing(tasks):
                for task in tasks:
                    with self._lock:
                        if self._closed:
                            return
                        self._append(task)
                    self.planned += 1
                    self._changed.set()
            self.is_complete = True
        except BaseException as error:
            self._error = error
        self._changed.set()

    def _append(self, task: Task) -> None:
        try:
            self._spool.seek(self._write_offset)
            self._write_offset += self._spool.write(pickle.dumps(task))
        except OSError as error:
            raise FramebankError(f"{tempfile.gettempdir()}: cannot hold the task list: {error.strerror}") from error
