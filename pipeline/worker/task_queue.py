"""The tasks that wait in a worker for one of its lanes."""

import threading
from collections import deque

from framebank.pipeline.planning.task import Task

_TOLERATED_REFUSALS = 4
_MAX_BYPASSING = 64


class TaskQueue:
    """Gives a task to an idle NVDEC lane if there is one, since it is the faster, and otherwise to a CPU lane.

    An NVDEC lane opens a file in the worker's own process, even to refuse it. So after several refusals in a row
    more and more tasks bypass those lanes, until one suits them again.
    """

    def __init__(self) -> None:
        self._for_any: deque[Task] = deque()
        self._for_cpu: deque[Task] = deque()
        self._idle_nvdec_lanes = 0
        self._refusals_in_a_row = self._still_to_bypass = 0
        self.is_closed = False
        self._lock = threading.Lock()
        self._nvdec_has_work = threading.Condition(self._lock)
        self._cpu_has_work = threading.Condition(self._lock)

    @property
    def is_empty(self) -> bool:
        return not (self._for_any or self._for_cpu)

    def put(self, task: Task, needs_cpu: bool = False) -> None:
        with self._lock:
            if self._still_to_bypass and not needs_cpu:
                self._still_to_bypass, needs_cpu = self._still_to_bypass - 1, True
            (self._for_cpu if needs_cpu else self._for_any).append(task)
            goes_to_nvdec = not needs_cpu and len(self._for_any) <= self._idle_nvdec_lanes
            (self._nvdec_has_work if goes_to_nvdec else self._cpu_has_work).notify()

    def note_nvdec(self, has_refused: bool) -> None:
        """Take note of how an NVDEC lane's task ended."""
        with self._lock:
            self._refusals_in_a_row = self._refusals_in_a_row + 1 if has_refused else 0
            self._still_to_bypass = min(8 * max(0, self._refusals_in_a_row - _TOLERATED_REFUSALS), _MAX_BYPASSING)

    def take(self, for_nvdec: bool) -> Task | None:
        """Wait for a task that this kind of lane may have. Return None once the queue is closed."""
        with self._lock:
            if for_nvdec:
                self._idle_nvdec_lanes += 1
                self._nvdec_has_work.wait_for(lambda: self.is_closed or self._for_any)
                self._idle_nvdec_lanes -= 1
            else:
                self._cpu_has_work.wait_for(
                    lambda: self.is_closed or self._for_cpu or len(self._for_any) > self._idle_nvdec_lanes
                )
            if self.is_closed:
                return None
            return (self._for_cpu if self._for_cpu and not for_nvdec else self._for_any).popleft()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._nvdec_has_work.notify_all()
            self._cpu_has_work.notify_all()
