"""The entries without rows that the driver writes: moves, failures, and failures forgotten."""

import threading
import time
from collections import defaultdict
from pathlib import Path

from framebank.pipeline.store.entries import Entry
from framebank.pipeline.store.shard import write_shard
from framebank.pipeline.store.spec import FeatureSpec

_MAX_WAITING = 50_000


class Journal:
    def __init__(self, run: str, commit_seconds: float) -> None:
        self.has_written = False
        self._run = run
        self._commit_seconds = commit_seconds
        self._waiting: dict[tuple[Path, FeatureSpec], list[Entry]] = defaultdict(list)
        self._written = time.monotonic()
        self._lock = threading.RLock()

    def add(self, folder: Path, spec: FeatureSpec, entry: Entry) -> None:
        with self._lock:
            self._waiting[folder, spec].append(entry)
            if len(self._waiting[folder, spec]) >= _MAX_WAITING:
                self.commit()

    def commit_if_due(self) -> None:
        if time.monotonic() - self._written > self._commit_seconds:
            self.commit()

    def commit(self) -> None:
        with self._lock:
            while self._waiting:
                (folder, spec), entries = self._waiting.popitem()
                write_shard(folder, spec, entries, self._run)
                self.has_written = True
            self._written = time.monotonic()
