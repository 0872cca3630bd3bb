"""The feed that finds a video's speech, and gives it to batches in windows.

A row's planned edge would fall within a word. So the row is heard from the best pause after its start to the best
pause after its end. Each of those depends only on the seconds after its edge, and so is the same for the rows on both
sides, whichever piece or run makes them.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from framebank.extractors.speech.voice_detector import FRAME_SAMPLES, SAMPLE_RATE
from framebank.pipeline.decode.sound import can_seek_sound, has_sound, mono_spans
from framebank.pipeline.speech.pauses import Frames, frames_in
from framebank.pipeline.speech.windows import windows_of
from framebank.pipeline.worker.collector import RowBuffer
from framebank.pipeline.worker.feeds import Feed, VideoInLane
from framebank.pipeline.worker.lane import Computed, Output, ToCompute
from framebank.pipeline.worker.sampling import RowPlan

BLOCK_SECONDS = 15
"""Sound is decoded in blocks of this length, and a row's first block holds the pause where the row before it ends."""
# The detector takes some frames to notice speech that is under way.
_SETTLING_SECONDS = 1


@dataclass(frozen=True)
class SpeechFeed(Feed):
    """The windows of each row's speech. A row without any has no records."""

    @property
    def overrun_seconds(self) -> float:
        return BLOCK_SECONDS

    @classmethod
    def outputs(cls, steps: Sequence[tuple[Self, RowBuffer]], opened: VideoInLane) -> Generator[Output, None, None]:
        for _, buffer in steps:
            if not has_sound(opened.video):
                yield from (Computed(buffer.step_number, row_number, []) for row_number in buffer.todo.tolist())
                continue
            for run in buffer.runs_to_do():
                for row_number, windows in _windows_by_row(buffer.plan, range(run[0], run[-1] + 1), opened):
                    if not windows:
                        yield Computed(buffer.step_number, row_number, [])
                    for window in windows:
                        yield ToCompute(buffer.step_number, [row_number], torch.from_numpy(window), len(windows))


def _windows_by_row(plan: RowPlan, rows: range, opened: VideoInLane) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yield the windows of consecutive rows, holding one row's sound at a time."""
    with closing(_blocks(plan, range(rows.start, min(rows.stop + 1, len(plan.start))), opened)) as blocks:
        head = next(blocks)
        first_frame = _pause_in(head) if rows.start else 0
        for row in rows:
            sound = [head[first_frame * FRAME_SAMPLES :], *(next(blocks) for _ in _block_starts(plan, row)[1:])]
            next_first_frame = 0
            if row + 1 < len(plan.start):
                next_first_frame = _pause_in(head := next(blocks))
                sound.append(head[: next_first_frame * FRAME_SAMPLES])
            with opened.decoding():
                windows = windows_of(Frames.of(np.concatenate(sound)), first_frame)
            yield row, windows
            first_frame = next_first_frame


def _pause_in(head: np.ndarray) -> int:
    """Return the frame of a row's first block where the row before it ends. A short last row is left to that row."""
    frames = Frames.of(head)
    if len(head) < (BLOCK_SECONDS - 0.001) * SAMPLE_RATE:
        return len(frames.samples)
    settled = frames_in(_SETTLING_SECONDS)
    return settled + int(frames.cut_costs()[settled:].argmin())


def _block_starts(plan: RowPlan, row: int) -> np.ndarray:
    count = math.ceil(round((plan.end[row] - plan.start[row]) / BLOCK_SECONDS, 6))
    return plan.start[row] + BLOCK_SECONDS * np.arange(max(1, count))


def _blocks(plan: RowPlan, rows: range, opened: VideoInLane) -> Generator[np.ndarray, None, None]:
    """Yield the blocks of consecutive rows.

    A codec's samples depend a little on where its decoding began, which could move a pause. So it begins anew for each
    row, as it would for a piece or after a kill, except in a file that is always decoded from its start.
    """
    video, timeline = opened.video, opened.timeline
    for together in [rows[at : at + 1] for at in range(len(rows))] if can_seek_sound(video, timeline) else [rows]:
        start = np.concatenate([_block_starts(plan, row) for row in together])
        end = np.append(start[1:], plan.end[together[-1]])
        with closing(mono_spans(video, timeline, start, end, SAMPLE_RATE)) as spans:
            for _ in start:
                with opened.decoding():
                    block = next(spans)
                yield block
