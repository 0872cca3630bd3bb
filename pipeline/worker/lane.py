"""A lane takes one video at a time from its source to the inputs of batches, decoding it once for all steps.

It knows nothing of models or of the store, and only yields what it has made. So it runs the same on a thread of the
worker and in a process of its own.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from framebank.errors import VideoError, cause_of
from framebank.extractors.base import Preprocess, Segment
from framebank.extractors.resize import resize
from framebank.pipeline.decode.decoders import Decoder
from framebank.pipeline.decode.nvdec.hardware_frames import UnsuitedToDevice
from framebank.pipeline.decode.opening import AnyVideo, open_video, pictures_of, timeline_of
from framebank.pipeline.decode.pictures.device_picture import DevicePicture, in_groups
from framebank.pipeline.decode.pictures.picture import Picture
from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.planning.task import Piece, Task
from framebank.pipeline.remote.network import showing_life
from framebank.pipeline.shots.tables import shots_digest
from framebank.pipeline.sources.fingerprint import Content
from framebank.pipeline.steps.step import Scan
from framebank.pipeline.store.format.entries import WHOLE, Entry, FileState, Kind
from framebank.pipeline.store.spec import Sampling
from framebank.pipeline.worker.collector import RowBuffer
from framebank.pipeline.worker.feeds import scanned
from framebank.pipeline.worker.messages import Decoded, Failed, Split
from framebank.pipeline.worker.sampling import check_shots_fit, plan_rows

# A longer video is cut into pieces, so that it leaves no tail at the end of a job.
_PIECE_SECONDS = 240
_MAX_PIECES = 256
# A piece with fewer rows is not worth opening the file again.
_MIN_PIECE_ROWS = 16
# The pieces of a video that has been downloaded fetch their bytes again, so they are this many times as long.
_LONGER_IF_COPIED = 4


class Resizing(NamedTuple):
    """How a step wants its frames. Steps that agree share the resized frame."""

    preprocess: Preprocess
    corrects_pixel_shape: bool

    def apply(self, picture: Picture) -> torch.Tensor:
        return resize(picture.pixels, self.preprocess, picture.pixel_aspect if self.corrects_pixel_shape else 1.0)


class StepInputs(NamedTuple):
    """What a lane has to know of a step."""

    sampling: Sampling
    segment: Segment | None
    feed: Resizing | Scan
    """How its frames are resized for its batches, or else the scan that the lane itself runs."""


class Planned(NamedTuple):
    """The rows that the task will make, for each of its steps."""

    buffers: list[RowBuffer]


class Frames(NamedTuple):
    """One input of a step, and the rows that are made from it. `pixels` hold only until the lane goes on."""

    step_number: int
    row_numbers: list[int]
    pixels: torch.Tensor


class Scanned(NamedTuple):
    """A finished row of a step that is a `Scan`."""

    step_number: int
    row_number: int
    row: np.ndarray


Output = Planned | Frames | Scanned | Split | Decoded | Failed
"""A task gives `Planned`, its `Frames` or `Scanned` and `Decoded`, or else `Split`. `Failed` can end it early."""


@dataclass
class Totals:
    """What a lane has done since it started."""

    stage_seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("open", "decode", "resize", "model"), 0.0)
    )
    pictures: dict[str, int] = field(default_factory=lambda: {"cpu": 0, "gpu": 0})

    def add(self, other: "Totals") -> None:
        for stage, seconds in other.stage_seconds.items():
            self.stage_seconds[stage] += seconds
        for place, count in other.pictures.items():
            self.pictures[place] += count


class Lane:
    """Does tasks one after another. `can_split` says whether the decoder can take a piece of a video."""

    def __init__(self, steps: list[StepInputs], decoder: Decoder, can_split: bool) -> None:
        self.totals = Totals()
        self.reading_task: int | None = None
        """The number of the task whose file this lane is waiting on."""
        self.progress_ticks = 0
        """It grows for as long as the lane is not stuck."""
        self._steps = steps
        self._decoder = decoder
        self._can_split = can_split

    def run(self, task: Task, is_wanted: Callable[[], bool]) -> Generator[Output, None, None]:
        """Yield what the task gives, for as long as `is_wanted()`. Only a GPU's lane raises: `UnsuitedToDevice`."""
        try:
            yield from self._run(task, is_wanted)
        except UnsuitedToDevice:
            raise
        except Exception as error:  # whatever a file does to a decoder costs only that file
            yield Failed(task.number, cause_of(error))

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
            buffers = [self._plan(task, step_number, timeline, state) for step_number in task.missing]
            if task.piece is None and (pieces := self._pieces(buffers, timeline, task)):
                yield Split(task.number, [task._replace(state=state, piece=piece, copy=None) for piece in pieces])
                return
            yield Planned(buffers)
            for part in (self._scans, self._inputs):
                with closing(part(task, buffers, video, timeline)) as outputs:
                    yield from itertools.takewhile(lambda _: is_wanted(), outputs)
        with self._stage("open", task):
            _check_unchanged(task, state)
        yield Decoded(task.number, _video_seconds(task, timeline))

    def _admit(self, video: AnyVideo) -> None:
        """Raise `UnsuitedToDevice` if the header shows that the video is for another kind of lane."""

    def _plan(self, task: Task, step_number: int, timeline: Timeline, state: FileState) -> RowBuffer:
        """Work out a step's rows for this video, and which of them this task has to make."""
        source, (generation, shots, already_stored, shots_made_for) = task.source, task.missing[step_number]
        sampling, segment, _ = self._steps[step_number]
        duration = timeline.shown_seconds(*source.clip)
        if shots_made_for:
            check_shots_fit(*shots_made_for, duration)
        plan = plan_rows(timeline, sampling, segment, source.clip, shots)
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
        return RowBuffer(task.number, step_number, entry, plan, np.flatnonzero(is_todo))

    def _pieces(self, buffers: list[RowBuffer], timeline: Timeline, task: Task) -> list[Piece]:
        """Cut a long video at keyframes, so that no frame is decoded twice. Return nothing if it stays whole."""
        first_frames = np.sort(np.concatenate([buffer.plan.frames[buffer.todo, 0] for buffer in buffers]))
        can_seek = timeline.packets is not None and len(timeline.packets.entries) and self._can_split
        if not can_seek or not len(first_frames):
            return []
        seconds = timeline.times[first_frames[-1]] - timeline.times[first_frames[0]]
        longer = _LONGER_IF_COPIED if task.copy else 1
        wanted = max(math.ceil(seconds / (longer * _PIECE_SECONDS)), 2 * task.spare_lanes)
        count = min(wanted, len(first_frames) // (longer * _MIN_PIECE_ROWS), _MAX_PIECES)
        even_cuts = first_frames[np.arange(1, count) * len(first_frames) // max(count, 1)]
        keyframes = np.append(0, timeline.keyframes)
        cuts = np.unique(keyframes[keyframes.searchsorted(even_cuts, "right") - 1])
        cuts = cuts[cuts > first_frames[0]].tolist()
        return [Piece(timeline, *span) for span in zip([0, *cuts], [*cuts, len(timeline.times)], strict=True) if cuts]

    def _scans(
        self, task: Task, buffers: list[RowBuffer], video: AnyVideo, timeline: Timeline
    ) -> Generator[Output, None, None]:
        """Make the rows of the steps that look at every frame."""
        for buffer in buffers:
            if isinstance(scan := self._steps[buffer.step_number].feed, Scan):
                with closing(scanned(scan, buffer, video, timeline)) as rows:
                    for _ in buffer.todo:
                        with self._stage("decode", task):
                            row_number, row = next(rows)
                        yield Scanned(buffer.step_number, row_number, row)

    def _inputs(
        self, task: Task, buffers: list[RowBuffer], video: AnyVideo, timeline: Timeline
    ) -> Generator[Output, None, None]:
        """Decode each wanted frame once, and hold its resized copies only until the last input that needs them."""
        inputs_ending_at: dict[int, list[tuple[int, Resizing, list[int], list[int]]]] = defaultdict(list)
        needed_until: dict[int, dict[Resizing, int]] = defaultdict(dict)
        for buffer in buffers:
            if isinstance(resizing := self._steps[buffer.step_number].feed, Scan):
                continue
            for frames, row_numbers in _distinct_inputs(buffer):
                inputs_ending_at[frames[-1]].append((buffer.step_number, resizing, frames, row_numbers))
                for frame in frames:
                    needed_until[frame][resizing] = max(needed_until[frame].get(resizing, 0), frames[-1])
        if not needed_until:
            return

        wanted, done_count = sorted(needed_until), 0
        held: dict[tuple[int, Resizing], torch.Tensor] = {}
        with closing(pictures_of(video, timeline, np.array(wanted), self._decoder)) as pictures:
            groups = in_groups(pictures)
            while done_count < len(wanted):
                with self._stage("decode", task):
                    group = next(groups)
                count, place = (1, "cpu") if isinstance(group, Picture) else (len(group), "gpu")
                decoded, done_count = wanted[done_count : done_count + count], done_count + count
                self.totals.pictures[place] += count
                with self._stage("resize"):
                    resized = self._resize(group, {resizing for frame in decoded for resizing in needed_until[frame]})
                for position, frame in enumerate(decoded):
                    held.update(((frame, resizing), resized[resizing][position]) for resizing in needed_until[frame])
                    for step_number, resizing, frames, row_numbers in inputs_ending_at.pop(frame, ()):
                        segment = self._steps[step_number].segment
                        pixels = [held[number, resizing] for number in frames]
                        yield Frames(step_number, row_numbers, torch.stack(pixels) if segment else pixels[0])
                held = {key: pixels for key, pixels in held.items() if needed_until[key[0]][key[1]] > decoded[-1]}

    def _resize(
        self, group: Picture | list[DevicePicture], resizings: set[Resizing]
    ) -> dict[Resizing, Sequence[torch.Tensor]]:
        """Resize each picture of the group in each of the ways."""
        if isinstance(group, Picture):
            return {resizing: [resizing.apply(group)] for resizing in resizings}
        pictures = DevicePicture.converted(group)
        return {resizing: resizing.apply(pictures).unbind() for resizing in resizings}

    def _tick(self) -> None:
        self.progress_ticks += 1

    @contextmanager
    def _stage(self, name: str, reading: Task | None = None) -> Iterator[None]:
        """Time a stage. While it is `reading` a task's file, the worker's watchdog blames a stall on that file."""
        began = time.perf_counter()
        self._tick()
        self.reading_task = reading.number if reading else None
        try:
            with showing_life(self._tick):
                yield
        finally:
            self.reading_task = None
            self.totals.stage_seconds[name] += time.perf_counter() - began


def _distinct_inputs(buffer: RowBuffer) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the frames of each distinct input, with the numbers of the rows that are made from it."""
    rows_by_frames: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for row_number, frames in zip(buffer.todo.tolist(), buffer.plan.frames[buffer.todo].tolist(), strict=True):
        rows_by_frames[tuple(frames)].append(row_number)
    return ((list(frames), row_numbers) for frames, row_numbers in rows_by_frames.items())


def _check_unchanged(task: Task, state: FileState) -> None:
    if task.source.stamp() != state.stamp:
        raise VideoError("the file changed while it was being read")


def _video_seconds(task: Task, timeline: Timeline) -> float:
    start, end = timeline.start, timeline.duration
    if task.piece:
        start, end = np.append(timeline.times, end)[[task.piece.first_frame, task.piece.stop_frame]]
    return max(0.0, float(min(end, task.source.clip[1]) - max(start, task.source.clip[0])))
