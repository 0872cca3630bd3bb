"""What the scheduler needs of a runner: workers that it can start, send tasks to, and kill."""

import queue
from typing import Protocol

from framebank.pipeline.planning.task import Task
from framebank.pipeline.worker.messages import Event, Order


class WorkerHandle(Protocol):
    """The driver's end of one worker."""

    def send(self, message: Task | Order) -> None:
        """Queue a message for the worker. It never blocks, and messages keep their order."""

    def kill(self) -> None: ...


Events = queue.SimpleQueue[tuple[WorkerHandle, Event]]


class Runner(Protocol):
    """A place where workers can be started: this machine, or a Ray cluster."""

    name: str
    events: Events
    """The events of all workers. Each worker's are in order, and end with `Died`."""

    def room(self) -> int:
        """Return how many more workers could be started now."""

    def start(self) -> WorkerHandle: ...

    def close(self) -> None: ...
