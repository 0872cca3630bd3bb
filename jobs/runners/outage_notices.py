"""Telling the user that a job waits, and that it goes on: once each, however many of its processes wait."""

import datetime
import logging
import threading
import time
from collections import Counter

log = logging.getLogger("framebank")


class OutageNotices:
    """Follows who waits. `limit_seconds` is how long they will."""

    def __init__(self, limit_seconds: float) -> None:
        self._limit = datetime.timedelta(seconds=round(limit_seconds))
        self._waits = Counter[object]()
        self._began: float | None = None
        self._is_stopping = False
        self._lock = threading.Lock()

    def note(self, waiter: object, place: str, fault: str | None) -> None:
        """Note that one of a process's waits begins with a fault, or ends with None."""
        with self._lock:
            self._waits[waiter] += 1 if fault else -1
            if fault and self._began is None:
                self._began = time.monotonic()
                log.warning("%s: %s. The job waits for it, for up to %s, and loses nothing", place, fault, self._limit)

    def forget(self, waiter: object) -> None:
        with self._lock:
            self._waits.pop(waiter, None)

    def is_waiting(self, waiter: object) -> bool:
        return self._waits[waiter] > 0

    @property
    def has_wait(self) -> bool:
        return self._began is not None

    def announce_stop(self) -> None:
        """Say what an interruption costs, if the job waits."""
        if self.has_wait and not self._is_stopping:
            self._is_stopping = True
            log.warning("stopping. Rows that wait for the store are dropped; the same command does what is left")

    def announce_end(self) -> None:
        """Say that the job goes on, if it has waited and nobody does now.

        This is apart from `note`, since a driver that has waited has yet to hear of its workers' waits.
        """
        with self._lock:
            if self._began is not None and not +self._waits:
                waited, self._began = datetime.timedelta(seconds=round(time.monotonic() - self._began)), None
                log.warning("the job goes on, after waiting for %s", waited)
