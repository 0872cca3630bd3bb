"""Holding finished rows until they are written as shards."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from framebank.pipeline.steps.step import Row
from framebank.pipeline.store.format.entries import Entry, Record, Rows
from framebank.pipeline.store.format.records import RecordRows, encoded_records
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.worker.messages import Committed, Event, Failed, Setup
from framebank.pipeline.worker.sampling import RowPlan

_COMMIT_BYTES = 64 << 20


@dataclass
class RowBuffer:
    """The rows of one task and step, from when they are planned until they are on disk."""

    task_number: int
    step_number: int
    entry: Entry
    """What the shard will say about them."""
    plan: RowPlan
    todo: np.ndarray
    """The numbers of the rows that this task makes."""
    input_seconds: float = 0
    """How much of the video each input of the step stands for, if that is fixed."""
    overrun_seconds: float = 0
    """How far a row's records may reach past its end, within the plan."""
    partly_made: dict[int, list[Sequence[Record]]] = field(default_factory=dict)
    """By row number, the records of each input so far, for a row that is made from several."""
    unwritten: dict[int, Any] = field(default_factory=dict)
    """By row number, a vector or a line of records."""
    made: int = 0
    is_checked: bool = False
    """Whether the file is known not to have changed under these rows, though the task goes on."""
    began: float = field(default_factory=time.monotonic)

    @property
    def is_full(self) -> bool:
        return self.made == len(self.todo)

    def line_of(self, row_number: int, row: Row) -> bytes:
        start, end = self.plan.start[row_number], self.plan.end[row_number]
        overrun = min(self.overrun_seconds, max(0, self.plan.end[-1] - end))
        return encoded_records(row, start, end, self.input_seconds, overrun)

    def runs_to_do(self) -> list[np.ndarray]:
        """Divide `todo` into runs of consecutive rows."""
        return np.split(self.todo, np.flatnonzero(np.diff(self.todo) > 1) + 1)

    def take_chunks(self, has_records: bool = False) -> Iterator[Entry]:
        """Empty the buffer into one entry per run of consecutive rows."""
        unwritten, self.unwritten, plan = self.unwritten, {}, self.plan
        for _, run in itertools.groupby(enumerate(sorted(unwritten)), lambda pair: pair[1] - pair[0]):
            numbers = [number for _, number in run]
            span = slice(numbers[0], numbers[-1] + 1)
            values = [unwritten[number] for number in numbers]
            spans = plan.start[span], plan.end[span], None if plan.shots is None else plan.shots[span]
            rows = RecordRows.of(values, *spans) if has_records else Rows(np.stack(values), *spans)
            yield replace(self.entry, rows=rows, first_row=numbers[0], total_rows=len(plan.start))


class Collector:
    """Takes rows from all lanes and batches of a worker, and commits them together."""

    def __init__(self, setup: Setup, emit: Callable[[Event], None], when_full: Callable[[], None]) -> None:
        self._setup = setup
        self._emit = emit
        self._when_full = when_full
        self._buffers: dict[int, list[RowBuffer]] = {}
        self._decoded: set[int] = set()
        self._unwritten_bytes = 0
        self._lock = threading.Lock()
        self._writing = threading.Lock()

    def begin(self, task_number: int) -> None:
        with self._lock:
            self._buffers[task_number] = []

    def plan(self, task_number: int, buffers: list[RowBuffer]) -> None:
        """Set the rows that an open task will make. A task that is tried again starts with new buffers."""
        with self._lock:
            if task_number in self._buffers:
                self._buffers[task_number] = buffers

    def mark_decoded(self, task_number: int) -> None:
        """Note that the file was read to the end and did not change, so that the task's last rows may be written."""
        with self._lock:
            if task_number in self._buffers:
                self._decoded.add(task_number)

    def drop(self, task_number: int) -> bool:
        """Forget a task's unwritten rows. Return False if it was not open."""
        with self._lock:
            self._decoded.discard(task_number)
            return self._buffers.pop(task_number, None) is not None

    def fail(self, task_number: int, error: str) -> None:
        if self.drop(task_number):
            self._emit(Failed(task_number, error))

    def is_open(self, task_number: int) -> bool:
        return task_number in self._buffers

    def put(self, buffer: RowBuffer, row_numbers: list[int], row: Row, inputs_of_row: int = 1) -> None:
        """Take what one input gave: a row, which stands for several if they show the same frames, or a part of one."""
        if inputs_of_row > 1:
            with self._lock:
                parts = buffer.partly_made.setdefault(row_numbers[0], [])
                parts.append(cast(Sequence[Record], row))
                if len(parts) < inputs_of_row:
                    return
                del buffer.partly_made[row_numbers[0]]
            row = sorted(itertools.chain(*parts), key=lambda record: record.start)
        spec, plan = self._setup.steps[buffer.step_number].spec, buffer.plan
        try:
            if spec.has_records:
                lines = [buffer.line_of(number, row) for number in row_numbers]
                values: dict[int, Any] = dict(zip(row_numbers, lines, strict=True))
                size_bytes = sum(map(len, lines))
            else:
                vector = _checked_copy(row)
                values, size_bytes = dict.fromkeys(row_numbers, vector), len(row_numbers) * vector.nbytes
        except ValueError as fault:
            self.fail(buffer.task_number, f"{spec.model} gives {fault}, at {plan.start[row_numbers[0]]:.1f} s")
            return
        with self._lock:
            buffer.unwritten.update(values)
            buffer.made += len(row_numbers)
            self._unwritten_bytes += size_bytes
        if self._unwritten_bytes > _COMMIT_BYTES:
            self._when_full()

    def commit(self, chunks_after_seconds: float) -> None:
        """Write finished videos, and the finished rows of those that have been running for a while."""
        with self._writing:
            finished, entries = self._take(began_by=time.monotonic() - chunks_after_seconds)
            # Shots are found by the first step, and no row of a shot may be on disk before they are.
            for step_number, chunks in sorted(entries.items()):
                if chunks:
                    spec = self._setup.steps[step_number].spec
                    write_shard(self._setup.folders[step_number], spec, chunks, self._setup.run)
            if self._setup.finds_shots_first:
                entries.pop(0, None)
            rows = sum(len(chunk.rows.start) for chunks in entries.values() for chunk in chunks if chunk.rows)
            if finished or rows:
                self._emit(Committed(finished, rows))

    def _take(self, began_by: float) -> tuple[list[int], dict[int, list[Entry]]]:
        """Return the finished tasks, and per step the entries to write."""
        finished, entries = [], defaultdict[int, list[Entry]](list)
        with self._lock:
            for task_number, buffers in sorted(self._buffers.items()):
                is_decoded = task_number in self._decoded
                if is_finished := is_decoded and all(buffer.is_full for buffer in buffers):
                    finished.append(task_number)
                    del self._buffers[task_number]
                    self._decoded.remove(task_number)
                for buffer in buffers:
                    # The last rows wait for the check that the file did not change under the decoder.
                    if is_finished or (
                        buffer.began <= began_by and (is_decoded or buffer.is_checked or not buffer.is_full)
                    ):
                        entries[buffer.step_number] += buffer.take_chunks(
                            self._setup.steps[buffer.step_number].spec.has_records
                        )
            self._unwritten_bytes = 0
        return finished, entries


def _checked_copy(row: Row) -> np.ndarray:
    # A view would keep its batch's tensor until the commit. That small aligned block lies among the freed frames,
    # and keeps glibc from using their memory again, so the worker would grow by a megabyte or more for each batch.
    vector = np.array(row, np.float16)
    if not np.isfinite(vector).all():
        raise ValueError("a row that is not finite in fp16")
    return vector
