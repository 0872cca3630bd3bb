"""The local runner: workers are child processes, so that one can be killed whatever its decoder does."""

import pickle
import queue
import subprocess
import threading
from contextlib import suppress

from framebank.jobs.runners.hardware import WORKER_ENVIRONMENT
from framebank.jobs.runners.runner import Events, WorkerHandle
from framebank.pipeline.planning.task import Task
from framebank.pipeline.worker.messages import Died, Order, Setup, Slot
from framebank.system.processes import cause_of_exit, start_python


class LocalRunner:
    """Starts a worker process for each free slot on this machine."""

    name = "local"

    def __init__(self, setup: Setup, slots: list[Slot]) -> None:
        self.events: Events = queue.SimpleQueue()
        self._setup = setup
        self._free = slots
        self._children: list[_Child] = []

    def room(self) -> int:
        return len(self._free)

    def start(self) -> WorkerHandle:
        self._children.append(_Child(self._setup, self._free.pop(), self.events, self._free))
        return self._children[-1]

    def close(self) -> None:
        for child in self._children:
            child.kill()


class _Child:
    """A worker process, with a thread that writes its messages and one that reads its events."""

    def __init__(self, setup: Setup, slot: Slot, events: Events, free: list[Slot]) -> None:
        self._process = start_python(
            "framebank.jobs.runners.child",
            environment=WORKER_ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._outbox.put((setup, slot))
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, args=(events, slot, free), daemon=True).start()

    def send(self, message: Task | Order) -> None:
        self._outbox.put(message)

    def kill(self) -> None:
        self._process.kill()

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            while (message := self._outbox.get()) is not None:
                pickle.dump(message, pipe)
                pipe.flush()

    def _read(self, events: Events, slot: Slot, free: list[Slot]) -> None:
        assert self._process.stdout
        with suppress(EOFError, pickle.UnpicklingError), self._process.stdout as pipe:
            while True:
                events.put((self, pickle.load(pipe)))
        self._outbox.put(None)
        status = self._process.wait()
        free.append(slot)
        events.put((self, Died(cause_of_exit(status))))
