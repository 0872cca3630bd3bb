"""What the scheduler needs of a runner: workers that it can start, tell and kill."""

import queue
from typing import Protocol

from framebank.pipeline.work.messages import Assignment, Event, Order


class Handle(Protocol):
    def send(self, message: Assignment | Order) -> None:
        """Never blocks, and keeps the order."""

    def kill(self) -> None: ...


Events = queue.SimpleQueue[tuple[Handle, Event]]


class Runner(Protocol):
    name: str
    events: Events
    """Every worker's events in its own order, ending with `Died`."""

    def room(self) -> int:
        """How many more workers could be started now."""

    def start(self) -> Handle: ...

    def close(self) -> None: ...
