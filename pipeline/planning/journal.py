"""Writing the entries that have no rows: moves, metadata and failures. Only the driver does."""

import functools
import json
import threading
import time
from collections import defaultdict

from framebank.pipeline.planning.task import Task
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Entry, Kind
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import COLUMNS
from framebank.pipeline.store.store import Label, Store

_MAX_WAITING = 50_000


class Journal:
    """Gathers entries, and commits them as a shard per feature. `features` has the feature of each of a job's steps."""

    def __init__(self, store: Store, features: list[Feature], run: str, commit_seconds: float) -> None:
        self.written_to: set[Feature] = set()
        self._store = store
        self._features = features
        self._run = run
        self._commit_seconds = commit_seconds
        self._waiting: dict[Feature, list[Entry]] = defaultdict(list)
        self._last_commit = time.monotonic()
        self._lock = threading.RLock()

    def add(self, feature: Feature, entry: Entry) -> None:
        with self._lock:
            self._waiting[feature].append(entry)
            if len(self._waiting[feature]) >= _MAX_WAITING:
                self.commit()

    def add_metadata(self, entry: Entry) -> None:
        self.add(self._metadata_feature, entry)

    @functools.cached_property
    def _metadata_feature(self) -> Feature:
        return self._store.claim(Label(COLUMNS))

    def add_failure(self, task: Task, error: str) -> None:
        source = task.source
        # What a job without sources needs, to try the file again as it was named.
        facts = {
            "listed_in": source.line and source.listed_in,
            "given_id": bool(source.given_id),
            "replaces": source.replaces and task.identity.claimed < min(m.generation for m in task.missing.values()),
            "refuses_still": source.refuses_still,
        }
        details = json.dumps({key: value for key, value in facts.items() if value}) if any(facts.values()) else ""
        for step_number, missing in task.missing.items():
            entry = Entry(
                Kind.FAILED, missing.generation, task.identity, source.path, source.clip, error=error, details=details
            )
            self.add(self._features[step_number], entry)

    def commit_if_due(self) -> None:
        if time.monotonic() - self._last_commit > self._commit_seconds:
            self.commit()

    def commit(self) -> None:
        with self._lock:
            while self._waiting:
                feature, entries = self._waiting.popitem()
                write_shard(feature.folder, feature.spec, entries, self._run)
                self.written_to.add(feature)
            self._last_commit = time.monotonic()


class DryJournal(Journal):
    """A journal that writes nothing, for a dry run."""

    def add(self, feature: Feature, entry: Entry) -> None:
        pass

    def add_metadata(self, entry: Entry) -> None:
        pass
