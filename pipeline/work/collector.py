"""Holding finished rows until they are written as shards."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from framebank.pipeline.sampling import RowPlan
from framebank.pipeline.store.entries import Entry, Rows
from framebank.pipeline.store.shard import write_shard
from framebank.pipeline.work.messages import Committed, Event, Failed, Setup

_COMMIT_BYTES = 64 << 20


@dataclass
class Share:
    """One task's rows for one feature."""

    entry: Entry
    plan: RowPlan
    todo: np.ndarray
    finished: dict[int, np.ndarray] = field(default_factory=dict)
    made: int = 0


@dataclass(eq=False)
class Work:
    number: int
    shares: dict[int, Share]
    started: float = field(default_factory=time.monotonic)
    is_decoded: bool = False

    @property
    def is_complete(self) -> bool:
        return self.is_decoded and all(share.made == len(share.todo) for share in self.shares.values())


class Collector:
    def __init__(self, setup: Setup, emit: Callable[[Event], None], when_full: Callable[[], None]) -> None:
        self._setup = setup
        self._emit = emit
        self._when_full = when_full
        self._open: set[Work] = set()
        self._bytes = 0
        self._lock = threading.Lock()
        self._writing = threading.Lock()

    def begin(self, work: Work) -> None:
        with self._lock:
            self._open.add(work)

    def drop(self, work: Work) -> bool:
        with self._lock:
            was_open = work in self._open
            self._open.discard(work)
        return was_open

    def fail(self, work: Work, error: str) -> None:
        if self.drop(work):
            self._emit(Failed(work.number, error))

    def is_open(self, work: Work) -> bool:
        return work in self._open

    def put(self, work: Work, target: int, rows: list[int], vector: np.ndarray) -> None:
        if not np.isfinite(vector).all():
            when = work.shares[target].plan.start[rows[0]]
            model = self._setup.targets[target].spec.model
            self.fail(work, f"{model} gives a row that is not finite in fp16, at {when:.1f} s")
            return
        with self._lock:
            work.shares[target].finished.update(dict.fromkeys(rows, vector))
            work.shares[target].made += len(rows)
            self._bytes += len(rows) * vector.nbytes
        if self._bytes > _COMMIT_BYTES:
            self._when_full()

    def commit(self, parts_after_seconds: float) -> None:
        """Write whole videos, and the finished rows of those that have been running for a while."""
        with self._writing:
            with self._lock:
                done = [work for work in self._open if work.is_complete]
                self._open.difference_update(done)
                began_by = time.monotonic() - parts_after_seconds
                taken = [(work, target, share) for work in done for target, share in work.shares.items()]
                # The last rows wait for the check that the file did not change under the decoder.
                taken += [
                    (work, target, share)
                    for work in self._open
                    for target, share in work.shares.items()
                    if work.started <= began_by and (share.made < len(share.todo) or work.is_decoded)
                ]
                entries: dict[int, list[Entry]] = defaultdict(list)
                for _, target, share in sorted(taken, key=lambda item: item[0].number):
                    entries[target] += _parts(share)
                    share.finished = {}
                self._bytes = 0
            for number, own in entries.items():
                if own:
                    feature = self._setup.targets[number]
                    write_shard(feature.folder, feature.spec, own, self._setup.run)
            rows = sum(len(entry.rows.start) for own in entries.values() for entry in own if entry.rows)
            if done or rows:
                self._emit(Committed([work.number for work in done], rows))


def _parts(share: Share) -> Iterator[Entry]:
    plan = share.plan
    for _, run in itertools.groupby(enumerate(sorted(share.finished)), lambda pair: pair[1] - pair[0]):
        numbers = [number for _, number in run]
        span = slice(numbers[0], numbers[-1] + 1)
        features = np.stack([share.finished[number] for number in numbers])
        rows = Rows(features, plan.start[span], plan.end[span], None if plan.shots is None else plan.shots[span])
        yield replace(share.entry, rows=rows, first_row=numbers[0], total_rows=len(plan.start))
