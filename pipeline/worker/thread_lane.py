"""The lane that decodes on a thread of the worker. The other kinds of lane are built on it."""

import functools
import itertools
import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from framebank.errors import VideoError, cause_of
from framebank.pipeline.decode.container import NoPicture, SoundFile
from framebank.pipeline.decode.nvdec.hardware_frames import UnsuitedToDevice
from framebank.pipeline.decode.opening import AnyMedia, AnyVideo, open_media, open_video, timeline_of, whole_timeline_of
from framebank.pipeline.decode.pictures.device_picture import Decoder
from framebank.pipeline.decode.pictures.picture import pyav_pictures
from framebank.pipeline.decode.sound import can_seek_sound, has_sound
from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.planning.coverage import SOUND_ONLY
from framebank.pipeline.planning.task import Piece, Task
from framebank.pipeline.remote.network import showing_life
from framebank.pipeline.remote.outages import may_pass
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.store.format.entries import WHOLE, Entry, FileState, Kind
from framebank.pipeline.store.format.records import RecordRows, encoded_records
from framebank.pipeline.worker.collector import RowBuffer
from framebank.pipeline.worker.feeds import Feed, PictureGroup, Resized, Resizing, VideoInLane, resize_group
from framebank.pipeline.worker.kept_frames import KeptFrames, feeds_to_keep_for
from framebank.pipeline.worker.lane import Computed, Lane, Output, Planned
from framebank.pipeline.worker.messages import Decoded, Failed, Found, Split
from framebank.pipeline.worker.pieces import pieces_of_pictures, pieces_of_sound
from framebank.pipeline.worker.sampling import check_shots_fit, plan_rows

MAX_PIECES = 256
"""The most pieces that a video's pictures, or its sound, are cut into."""


class _Reading(NamedTuple):
    """What a lane has learned of a task's file before it plans the rows."""

    state: FileState
    timelines: dict[bool, Timeline]
    """By whether a step needs a picture, the time that its rows cover."""
    details: str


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
        except NoPicture as error:
            # Such a file is not for this job, so its other steps are not tried alone.
            yield Split(task.number, [task._replace(error=cause_of(error), copy=None)])
        except Exception as error:  # whatever a file does to a decoder costs only that file
            yield Failed(task.number, cause_of(error), may_pass=may_pass(error))

    def _run(self, task: Task, is_wanted: Callable[[], bool]) -> Iterator[Output]:
        with self._stage("open", task):
            state = task.state or Content(task.source, self._tick, task.copy).state()
            task, video = self._open(task)
        with video:
            if self._of_kind(task, needs_picture=True).missing:
                self._admit(cast(AnyVideo, video))
            with self._stage("open", task):
                _check_unchanged(task, state)
                is_sound = isinstance(video, SoundFile) and not video.has_pictures
                reading = _Reading(state, self._timelines(task, video), json.dumps({SOUND_ONLY: True}) * is_sound)
            buffers = self._plan_next(task, reading)
            if task.piece is None and (pieces := self._split(task, buffers, reading, video)):
                yield Split(task.number, [piece._replace(state=state, copy=None) for piece in pieces])
                return
            yield Planned(buffers)
            decoding, timeline = functools.partial(self._stage, "decode", task), next(iter(reading.timelines.values()))
            computing = functools.partial(self._stage, "model")
            opened = VideoInLane(video, timeline, self._decoder, decoding, computing, self._timed_resize, task)
            if task.finding:
                fed = self._after_shots(task, buffers[0], opened, reading)
            else:
                fed = self._fed(buffers, opened, reading)
            with closing(fed) as outputs:
                yield from itertools.takewhile(lambda _: is_wanted(), outputs)
        with self._stage("open", task):
            _check_unchanged(task, state)
        yield Decoded(task.number, max(_video_seconds(task, timeline) for timeline in reading.timelines.values()))

    def _open(self, task: Task) -> tuple[Task, AnyMedia]:
        """Open the task's file, and return it after the task that is left to do for it."""
        if self._of_kind(task, needs_picture=True).missing:
            try:
                return task, open_video(task.source, self._tick, task.copy)
            except NoPicture:
                if not task.was_sound:
                    raise
        return self._of_kind(task, needs_picture=False), open_media(task.source, self._tick, task.copy)

    def _of_kind(self, task: Task, needs_picture: bool) -> Task:
        """Return the task with only the steps that need a picture, or only the others."""
        missing = {n: rows for n, rows in task.missing.items() if self._feeds[n].needs_picture == needs_picture}
        return task._replace(missing=missing, finding=task.finding if needs_picture else None)

    def _timelines(self, task: Task, video: AnyMedia) -> dict[bool, Timeline]:
        """Return those of `_Reading` that the task's steps need, the pictures' first."""
        clip, kinds = task.source.clip, {self._feeds[step_number].needs_picture for step_number in task.missing}
        if task.piece:
            return {True in kinds: task.piece.timeline}
        timelines = {True: timeline_of(video, None if clip == WHOLE else [clip])} if True in kinds else {}
        if kinds != {True}:
            timelines[False] = whole_timeline_of(video, clip, timelines.get(True))
        return timelines

    def _admit(self, video: AnyVideo) -> None:
        """Raise `UnsuitedToDevice` if the header shows that the video is for another kind of lane."""

    def _after_shots(
        self, task: Task, scan: RowBuffer, opened: VideoInLane, reading: _Reading
    ) -> Generator[Output, None, None]:
        """Find the video's shots, and then run its other steps, on frames that are kept from that decode."""
        assert task.finding
        plan, edges = scan.plan, _span_of(scan)
        keeping = self._keeping_frames(task, opened, *edges)
        for output in self._fed([scan], keeping, reading):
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
            _check_unchanged(task, reading.state)
        scan.is_checked = True
        buffers = self._plan_next(task.after_finding(edges), reading)
        yield Planned([scan, *buffers])
        yield from self._fed(buffers, opened._replace(take_kept=keeping.take_kept), reading)

    def _keeping_frames(self, task: Task, opened: VideoInLane, start: float, end: float) -> VideoInLane:
        """Return the video with a place where its scan keeps frames for the task's other steps, if it can and may."""
        assert task.finding
        feeds = feeds_to_keep_for(self._feeds[step_number] for step_number in task.finding.for_steps)
        can_keep = feeds and task.piece is None and self._decoder is pyav_pictures
        if not (can_keep and self._keeper and self._keeper.acquire(blocking=False)):
            return opened
        kept = KeptFrames(feeds, opened, start, end)
        return opened._replace(on_scanned=kept.add, take_kept=kept.finish)

    def _plan_next(self, task: Task, reading: _Reading) -> list[RowBuffer]:
        """Plan the task's steps, or only the finding of shots if the others wait for that."""
        step_numbers = [task.finding.step_number] if task.finding else task.missing
        return [self._plan(task, step_number, reading) for step_number in step_numbers]

    def _plan(self, task: Task, step_number: int, reading: _Reading) -> RowBuffer:
        """Work out a step's rows for this video, and which of them this task has to make."""
        source, (generation, shots, already_stored, shots_made_for) = task.source, task.missing[step_number]
        feed, state = self._feeds[step_number], reading.state
        timeline = reading.timelines[feed.needs_picture]
        duration = timeline.shown_seconds(*source.clip)
        if shots_made_for:
            check_shots_fit(*shots_made_for, duration)
        plan = plan_rows(timeline, feed.spec.sampling, feed.segment, source.clip, shots)
        is_todo = np.ones(len(plan.start), bool)
        if task.piece:
            is_todo = (plan.frames[:, 0] >= task.piece.first_frame) & (plan.frames[:, 0] < task.piece.stop_frame)
        for first, stop in already_stored:
            is_todo[first:stop] = False
        made_from = task.inputs_digest(step_number, feed.spec)
        entry = Entry(Kind.ROWS, generation, task.identity, source.path, source.clip, state, made_from, duration)
        entry = replace(entry, details=reading.details)
        if original := task.original:
            state = state._replace(mtime_ns=original.state.mtime_ns, stamp=original.state.stamp)
            entry = replace(entry, source=original.source, state=state)
        todo = np.flatnonzero(is_todo)
        return RowBuffer(
            task.number, step_number, entry, plan, todo, feed.input_seconds, overrun_seconds=feed.overrun_seconds
        )

    def _split(self, task: Task, buffers: list[RowBuffer], reading: _Reading, video: AnyMedia) -> list[Task]:
        """Return the pieces of a long file, or nothing if it stays whole. Pictures and sound get separate ones."""
        if task.finding:
            # A video is cut also for the sake of the rows that wait for its shots, counted as if it were one shot.
            pieces = self._pieces(task, buffers, True, reading, video)
            if not pieces:
                later = self._of_kind(task, needs_picture=True).after_finding(_span_of(buffers[0]))
                pieces = self._pieces(task, self._plan_next(later, reading), True, reading, video)
            return [task._replace(piece=piece) for piece in pieces]
        by_kind = {kind: self._pieces(task, buffers, kind, reading, video) for kind in reading.timelines}
        if not any(by_kind.values()):
            return []
        return [
            self._of_kind(task, kind)._replace(piece=piece)
            for kind, timeline in reversed(reading.timelines.items())
            for piece in by_kind[kind] or [Piece(timeline, 0, len(timeline.times))]
        ]

    def _pieces(
        self, task: Task, buffers: list[RowBuffer], needs_picture: bool, reading: _Reading, video: AnyMedia
    ) -> list[Piece]:
        timeline = reading.timelines[needs_picture]
        first_frames = [
            buffer.plan.frames[buffer.todo, 0]
            for buffer in buffers
            if len(buffer.todo) and self._feeds[buffer.step_number].needs_picture == needs_picture
        ]
        if first_frames and needs_picture and self._can_split:
            return pieces_of_pictures(task, timeline, first_frames, MAX_PIECES)
        if first_frames and not needs_picture and has_sound(video) and can_seek_sound(video, timeline):
            return pieces_of_sound(task, timeline, first_frames, MAX_PIECES)
        return []

    def _fed(self, buffers: list[RowBuffer], opened: VideoInLane, reading: _Reading) -> Generator[Output, None, None]:
        """Run each kind of feed once, for all steps that have it, so that those steps share what is decoded."""
        steps_by_kind = defaultdict(list)
        for buffer in sorted(buffers, key=lambda buffer: _turn_of(self._feeds[buffer.step_number])):
            if len(buffer.todo):
                feed = self._feeds[buffer.step_number]
                steps_by_kind[type(feed), feed.needs_picture].append((feed, buffer))
        for (kind, needs_picture), steps in steps_by_kind.items():
            yield from kind.outputs(steps, opened._replace(timeline=reading.timelines[needs_picture]))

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


def _turn_of(feed: Feed) -> int:
    """Order subtitles, pictures and sound. What ran before a failure runs again, and sound seldom fails."""
    return 1 if feed.needs_picture else 2 * bool(feed.blank.numel())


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
