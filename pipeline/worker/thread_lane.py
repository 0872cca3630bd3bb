"""The lane that decodes on a thread of the worker. The other kinds of lane are built on it."""

import functools
import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from framebank.errors import VideoError, cause_of
from framebank.pipeline.decode.nvdec.hardware_frames import UnsuitedToDevice
from framebank.pipeline.decode.opening import AnyVideo, open_video, timeline_of
from framebank.pipeline.decode.pictures.device_picture import Decoder
from framebank.pipeline.decode.pictures.picture import pyav_pictures
from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.planning.task import Piece, Task
from framebank.pipeline.remote.network import showing_life
from framebank.pipeline.remote.outages import may_pass
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.store.format.entries import WHOLE, Entry, FileState, Kind, shots_digest
from framebank.pipeline.store.format.records import RecordRows, encoded_records
from framebank.pipeline.worker.collector import RowBuffer
from framebank.pipeline.worker.feeds import Feed, PictureGroup, Resized, Resizing, VideoInLane, resize_group
from framebank.pipeline.worker.kept_frames import KeptFrames, feeds_to_keep_for
from framebank.pipeline.worker.lane import Computed, Lane, Output, Planned
from framebank.pipeline.worker.messages import Decoded, Failed, Found, Split
from framebank.pipeline.worker.sampling import check_shots_fit, plan_rows

# A longer video is cut into pieces, so that it leaves no tail at the end of a job.
_PIECE_SECONDS = 240
MAX_PIECES = 256
"""The most pieces that one video is cut into."""
# A piece with fewer rows is not worth opening the file again.
_MIN_PIECE_ROWS = 16
# The pieces of a video that has been downloaded fetch their bytes again, and those that find shots keep no frames for
# the other steps. So they are this many times as long.
_LONGER_IF_COSTLY = 4


class ThreadLane(Lane):
    """`feeds` has one for each step of the job. `can_split` says whether the decoder can take a piece of a video.

    Of the lanes that share a `keeper`, the first to want it keeps frames from its scans, and never hands that right on:
    a thread holds on to the memory that it has freed, and a worker's memory is counted with one lane's frames.
    """

    def __init__(
        self, feeds: list[Feed], decoder: Decoder, can_split: bool, keeper: "threading.RLock | None" = None
    ) -> None:
        super().__init__()
        self._feeds = feeds
        self._decoder = decoder
        self._can_split = can_split
        self._keeper = keeper
        self._timed_seconds = 0.0

    def run(self, task: Task, is_wanted: Callable[[], bool]) -> Generator[Output, None, None]:
        try:
            yield from self._run(task, is_wanted)
        except UnsuitedToDevice:
            raise
        except Exception as error:  # whatever a file does to a decoder costs only that file
            yield Failed(task.number, cause_of(error), may_pass=may_pass(error))

    def _run(self, task: Task, is_wanted: Callable[[], bool]) -> Iterator[Output]:
        with self._stage("open", task):
            state = task.state or Content(task.source, self._tick, task.copy).state()
            video = open_video(task.source, self._tick, task.copy)
        with video:
            self._admit(video)
            with self._stage("open", task):
                _check_unchanged(task, state)
                spans = None if task.source.clip == WHOLE else [task.source.clip]
                timeline = task.piece.timeline if task.piece else timeline_of(video, spans)
            buffers = self._plan_next(task, timeline, state)
            if task.piece is None and (pieces := self._pieces_of_task(buffers, timeline, task, state)):
                yield Split(task.number, [task._replace(state=state, piece=piece, copy=None) for piece in pieces])
                return
            yield Planned(buffers)
            decoding = functools.partial(self._stage, "decode", task)
            opened = VideoInLane(video, timeline, self._decoder, decoding, self._timed_resize)
            fed = self._after_shots(task, buffers[0], opened, state) if task.finding else self._fed(buffers, opened)
            with closing(fed) as outputs:
                yield from itertools.takewhile(lambda _: is_wanted(), outputs)
        with self._stage("open", task):
            _check_unchanged(task, state)
        yield Decoded(task.number, _video_seconds(task, timeline))

    def _admit(self, video: AnyVideo) -> None:
        """Raise `UnsuitedToDevice` if the header shows that the video is for another kind of lane."""

    def _after_shots(
        self, task: Task, scan: RowBuffer, opened: VideoInLane, state: FileState
    ) -> Generator[Output, None, None]:
        """Find the video's shots, and then run its other steps, on frames that are kept from that decode."""
        assert task.finding
        plan, edges = scan.plan, _span_of(scan)
        keeping = self._keeping_frames(task, opened, *edges)
        for output in self._fed([scan], keeping):
            assert isinstance(output, Computed)
            # By way of the stored form, so that the shots are exactly those that a later job reads.
            start, end = plan.start[[output.row_number]], plan.end[[output.row_number]]
            stored = RecordRows.of([encoded_records(output.row, start[0], end[0])], start, end, None)
            edges += (record.start for record in stored.records)
            yield output
        if task.piece:
            yield Found(task.number, edges)
            return
        with self._stage("open", task):
            _check_unchanged(task, state)
        scan.is_checked = True
        buffers = self._plan_next(task.after_finding(edges), opened.timeline, state)
        yield Planned([scan, *buffers])
        yield from self._fed(buffers, opened._replace(take_kept=keeping.take_kept))

    def _keeping_frames(self, task: Task, opened: VideoInLane, start: float, end: float) -> VideoInLane:
        """Return the video with a place where its scan keeps frames for the task's other steps, if it can and may."""
        assert task.finding
        feeds = feeds_to_keep_for(self._feeds[step_number] for step_number in task.finding.for_steps)
        can_keep = feeds and task.piece is None and self._decoder is pyav_pictures
        if not (can_keep and self._keeper and self._keeper.acquire(blocking=False)):
            return opened
        kept = KeptFrames(feeds, opened, start, end)
        return opened._replace(on_scanned=kept.add, take_kept=kept.finish)

    def _plan_next(self, task: Task, timeline: Timeline, state: FileState) -> list[RowBuffer]:
        """Plan the task's steps, or only the finding of shots if the others wait for that."""
        step_numbers = [task.finding.step_number] if task.finding else task.missing
        return [self._plan(task, step_number, timeline, state) for step_number in step_numbers]

    def _plan(self, task: Task, step_number: int, timeline: Timeline, state: FileState) -> RowBuffer:
        """Work out a step's rows for this video, and which of them this task has to make."""
        source, (generation, shots, already_stored, shots_made_for) = task.source, task.missing[step_number]
        feed = self._feeds[step_number]
        duration = timeline.shown_seconds(*source.clip)
        if shots_made_for:
            check_shots_fit(*shots_made_for, duration)
        plan = plan_rows(timeline, feed.spec.sampling, feed.segment, source.clip, shots)
        is_todo = np.ones(len(plan.start), bool)
        if task.piece:
            is_todo = (plan.frames[:, 0] >= task.piece.first_frame) & (plan.frames[:, 0] < task.piece.stop_frame)
        for first, stop in already_stored:
            is_todo[first:stop] = False
        entry = Entry(
            Kind.ROWS, generation, task.identity, source.path, source.clip, state, shots_digest(shots), duration
        )
        if original := task.original:
            state = state._replace(mtime_ns=original.state.mtime_ns, stamp=original.state.stamp)
            entry = replace(entry, source=original.source, state=state)
        return RowBuffer(task.number, step_number, entry, plan, np.flatnonzero(is_todo), feed.input_seconds)

    def _pieces_of_task(
        self, buffers: list[RowBuffer], timeline: Timeline, task: Task, state: FileState
    ) -> list[Piece]:
        """Cut a video also for the sake of the rows that wait for its shots, counting them as if it were one shot."""
        pieces = self._pieces(buffers, timeline, task)
        if pieces or not task.finding:
            return pieces
        later = self._plan_next(task.after_finding(_span_of(buffers[0])), timeline, state)
        return self._pieces(later, timeline, task)

    def _pieces(self, buffers: list[RowBuffer], timeline: Timeline, task: Task) -> list[Piece]:
        """Cut a long video at keyframes, so that no frame is decoded twice. Return nothing if it stays whole."""
        can_seek = timeline.packets is not None and len(timeline.packets.entries) and self._can_split
        if not can_seek or not any(len(buffer.todo) for buffer in buffers):
            return []
        first_frames = np.sort(np.concatenate([buffer.plan.frames[buffer.todo, 0] for buffer in buffers]))
        seconds = timeline.times[first_frames[-1]] - timeline.times[first_frames[0]]
        longer = _LONGER_IF_COSTLY if task.copy or (task.finding and task.is_early) else 1
        wanted = max(math.ceil(seconds / (longer * _PIECE_SECONDS)), 2 * task.spare_lanes)
        count = min(wanted, len(first_frames) // (longer * _MIN_PIECE_ROWS), MAX_PIECES)
        even_cuts = first_frames[np.arange(1, count) * len(first_frames) // max(count, 1)]
        keyframes = np.append(0, timeline.keyframes)
        cuts = np.unique(keyframes[keyframes.searchsorted(even_cuts, "right") - 1])
        cuts = cuts[cuts > first_frames[0]].tolist()
        return [Piece(timeline, *span) for span in zip([0, *cuts], [*cuts, len(timeline.times)], strict=True) if cuts]

    def _fed(self, buffers: list[RowBuffer], opened: VideoInLane) -> Generator[Output, None, None]:
        """Run each kind of feed once, for all steps that have it, so that those steps share what is decoded."""
        steps_by_kind = defaultdict(list)
        for buffer in buffers:
            if len(buffer.todo):
                feed = self._feeds[buffer.step_number]
                steps_by_kind[type(feed)].append((feed, buffer))
        for kind, steps in steps_by_kind.items():
            yield from kind.outputs(steps, opened)

    def _timed_resize(self, group: PictureGroup, resizings: set[Resizing]) -> Resized:
        with self._stage("resize"):
            resized = self._resize(group, resizings)
        self.totals.pictures["gpu" if self.uses_nvdec else "cpu"] += len(next(iter(resized.values())))
        return resized

    def _resize(self, group: PictureGroup, resizings: set[Resizing]) -> Resized:
        return resize_group(group, resizings)

    def _tick(self) -> None:
        self.progress_ticks += 1

    @contextmanager
    def _stage(self, name: str, reading: Task | None = None) -> Iterator[None]:
        """Time a stage, less those inside it. While it is `reading` a task's file, a stall is blamed on that file."""
        began, outer_task = time.perf_counter() - self._timed_seconds, self.reading_task
        self._tick()
        self.reading_task = reading.number if reading else None
        try:
            with showing_life(self._tick):
                yield
        finally:
            self.reading_task, seconds = outer_task, time.perf_counter() - self._timed_seconds - began
            self._timed_seconds += seconds
            self.totals.stage_seconds[name] += seconds


def _span_of(buffer: RowBuffer) -> list[float]:
    return [float(buffer.plan.start[0]), float(buffer.plan.end[-1])]


def _check_unchanged(task: Task, state: FileState) -> None:
    if task.source.stamp() != state.stamp:
        raise VideoError("the file changed while it was being read")


def _video_seconds(task: Task, timeline: Timeline) -> float:
    start, end = timeline.start, timeline.duration
    if task.piece:
        start, end = np.append(timeline.times, end)[[task.piece.first_frame, task.piece.stop_frame]]
    return max(0.0, float(min(end, task.source.clip[1]) - max(start, task.source.clip[0])))
