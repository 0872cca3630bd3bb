"""The feed that reads the text on screen."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import numpy as np
import torch

from framebank.pipeline.decode.pictures.picture import Picture
from framebank.pipeline.decode.stills_by_pillow import StillTimeline
from framebank.pipeline.steps.screen_reading import LoadedScreenReading
from framebank.pipeline.store.format.entries import Record
from framebank.pipeline.worker.collector import RowBuffer
from framebank.pipeline.worker.feeds import Feed, Resizing, VideoInLane, decoded_frames
from framebank.pipeline.worker.lane import Computed, Output


class _AsShown(NamedTuple):
    """Stands for a `Resizing` that keeps the whole picture, with square pixels and at most so many of them."""

    most_pixels: int

    def apply(self, picture: Picture) -> torch.Tensor:
        """Return uint8 (height, width, 3) on the CPU, or several of those for a group from a GPU."""
        from framebank.extractors.ocr.reader import resized

        pixels = picture.pixels.to(torch.uint8).movedim(-3, -1).contiguous().cpu()
        across, down = max(picture.pixel_aspect, 1), max(1 / picture.pixel_aspect, 1)
        scale = min(1, math.sqrt(self.most_pixels / (math.prod(pixels.shape[-3:-1]) * across * down)))
        shown = [resized(one, scale * across, scale * down) for one in pixels.reshape(-1, *pixels.shape[-3:]).numpy()]
        return torch.from_numpy(shown[0] if pixels.ndim == 3 else np.stack(shown))


_OF_VIDEO, _OF_STILL = cast(Resizing, _AsShown(1920 * 1088)), cast(Resizing, _AsShown(4096 * 4096))


@dataclass(frozen=True)
class ScreenFeed(Feed):
    """Each row's lines. What is read next depends on what has been read, so the lane itself runs the models."""

    loaded: LoadedScreenReading

    @classmethod
    def outputs(cls, steps: Sequence[tuple[Self, RowBuffer]], opened: VideoInLane) -> Generator[Output, None, None]:
        for feed, buffer in steps:
            for run in buffer.runs_to_do():
                with closing(feed._rows(buffer, run, opened)) as rows:
                    for row_number in run.tolist():
                        with opened.computing():
                            records = next(rows)
                        yield Computed(buffer.step_number, row_number, records)

    def _rows(self, buffer: RowBuffer, run: np.ndarray, opened: VideoInLane) -> Generator[list[Record], None, None]:
        """Yield the records of rows that follow each other."""
        # These need the extra, which other jobs do without.
        from framebank.pipeline.screen.rows import glance_times, rows_of_video
        from framebank.pipeline.screen.stills import records_of_still

        def tick() -> None:
            with opened.decoding():
                pass

        reader, plan = self.loaded.reader(), buffer.plan
        if isinstance(opened.timeline, StillTimeline):
            (pixels,) = _pictures(np.zeros(1, int), _OF_STILL, opened)
            yield records_of_still(reader, pixels, tick)
            return
        # The context stays within the clip, since a remote file's timeline may be right only there.
        times = glance_times(plan.start[run[0]], plan.end[run[-1]], plan.start[0], plan.end[-1])
        with closing(_pictures(opened.timeline.frames_at(times), _OF_VIDEO, opened)) as pictures:
            spans = zip(plan.start[run].tolist(), plan.end[run].tolist(), strict=True)
            yield from rows_of_video(reader, pictures, float(times[0]), spans, tick)


def _pictures(frames: np.ndarray, resizing: Resizing, opened: VideoInLane) -> Generator[np.ndarray, None, None]:
    """Yield the picture of each of these frames, which may repeat."""
    numbers, counts = np.unique(frames, return_counts=True)
    with closing(decoded_frames({number: {resizing} for number in numbers.tolist()}, opened)) as decoded:
        for count, (_, resized) in zip(counts.tolist(), decoded, strict=True):
            yield from [resized[resizing].numpy()] * count
