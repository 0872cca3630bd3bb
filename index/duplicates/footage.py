"""Decoding two videos side by side, to see which seconds of a suspected copy its *holder* really has."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from framebank.index.duplicates.keeping import CopyMatch, Span, intersection
from framebank.index.duplicates.pictures import (
    LARGEST_SIDE,
    WHOLE_PICTURE,
    Box,
    PictureComparer,
    fitted_boxes,
    is_moving,
    loses_colour,
    sketches,
)
from framebank.index.duplicates.sound import sound_is_held
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.opening import AnyVideo
from framebank.pipeline.decode.pictures.picture import Picture
from framebank.pipeline.decode.sound import has_sound
from framebank.pipeline.decode.timeline import Timeline
from framebank.pipeline.playback.previews import previews

SAMPLE_SECONDS = 4
"""Two videos are lined up, in time and in space, on a sample of this length."""
_SAMPLE_STEP_SECONDS = 1 / 3
_SAMPLE_SIDE = 256
_FINEST_SECONDS = 1 / 60
_MOST_OFFSET_ERROR_SECONDS = 3
_MOST_FITS = 5
_FEWEST_COMPARED = 8
# Another shape of pixels makes up to this much of a difference, and loses nothing.
_LEAST_SHARE_OF_PIXELS = 0.74
# The mean square of the change between two sketches, in levels. A codec's flicker stays below this.
_FLICKER = 0.1
# A camera that sees nothing happen gives more than this, and a copy keeps some of that noise.
_SENSOR_NOISE, _LEAST_NOISE_CORRELATION = 0.008, 0.25
# Both levels are higher in proportion for a picture with fewer pixels than this.
_PIXELS_OF_NOISE_LEVELS = 160_000
_MOST_UNSHARED_CHANGE = 0.5


class OpenVideo(NamedTuple):
    """An open video, and the number of pixels in its pictures."""

    video: AnyVideo
    timeline: Timeline
    pixel_count: int

    def pictures(self, frames: np.ndarray, side: int) -> Iterator[Image.Image]:
        """Yield the frames with these rising numbers, no larger than `side`."""
        for picture in previews(self.video, self.timeline, frames, side):
            image = as_image(picture)
            image.thumbnail((side, side), Image.Resampling.BICUBIC)
            yield image

    def frame_times(self, times: np.ndarray) -> np.ndarray:
        """Move each time to just after its frame appears, since a copy at a lower rate shows that moment for longer."""
        appears = self.timeline.times[self.timeline.frames_at(times)]
        return np.where(times - appears <= 1, appears + _FINEST_SECONDS / 4, times)


def as_image(picture: Picture) -> Image.Image:
    return Image.fromarray(picture.pixels.permute(1, 2, 0).contiguous().numpy())


def held_spans(
    match: CopyMatch, copy: OpenVideo, holder: OpenVideo, sample_start: float, must_move: bool
) -> CopyMatch | None:
    """Return the spans of a suggested match in which the holder has the video's pictures and its sound, if any.

    A picture is compared for each row, and at least one a second. A difference well inside the match ends the work.
    """
    times = copy.frame_times(np.arange(*_sample_span(match, sample_start), _SAMPLE_STEP_SECONDS))
    frames, firsts, shown = np.unique(copy.timeline.frames_at(times), return_index=True, return_inverse=True)
    sample = list(copy.pictures(frames, _SAMPLE_SIDE))
    moves = is_moving([sample[number] for number in shown])
    if must_move and not moves:
        return None
    offset, partners, boxes = _lined_up(match, holder, times[firsts], sample, moves)
    is_coarser = holder.pixel_count * _area(boxes[1]) < _LEAST_SHARE_OF_PIXELS * copy.pixel_count * _area(boxes[0])
    if is_coarser or loses_colour(sample, partners):
        return None
    sure_start, sure_end = match.spans[0][0] + match.offset_error, match.spans[-1][1] - match.offset_error
    start, end = intersection(match.possible_span, (match := match._replace(offset=offset)).overlap)
    if end <= start:
        return None
    count = max(_FEWEST_COMPARED, round((end - start) / min(1, match.video.row_seconds)))
    bounds = np.linspace(start, end, count + 1)
    pictures = _PictureCheck(copy, holder, PictureComparer(sample, partners, boxes, moves))
    verdicts = zip(
        _sound_verdicts(match, copy, holder, bounds, moves),
        pictures.verdicts(copy.frame_times((bounds[1:] + bounds[:-1]) / 2), offset),
        strict=True,
    )
    spans: list[Span] = []
    for (first, last), verdict in zip(itertools.pairwise(bounds.tolist()), verdicts, strict=True):
        if all(verdict):
            spans.append((spans.pop()[0] if spans and spans[-1][1] == first else first, last))
        elif sure_start <= first and last <= sure_end:
            return None
    return match._replace(spans=tuple(spans)) if spans and pictures.changed_alike() else None


def _sample_span(match: CopyMatch, start: float) -> Span:
    return intersection((start, start + SAMPLE_SECONDS), (match.spans[0][0], match.spans[-1][1]))


def _area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def _lined_up(
    match: CopyMatch, holder: OpenVideo, times: np.ndarray, sample: list[Image.Image], moves: bool
) -> tuple[float, list[Image.Image], tuple[Box, Box]]:
    """Return the offset to the frame, the holder's picture for each of a sample's, and the boxes that correspond."""
    reach = math.ceil(min(match.offset_error, _MOST_OFFSET_ERROR_SECONDS) / _FINEST_SECONDS) if len(sample) > 1 else 0
    offsets = match.offset + _FINEST_SECONDS * np.array(sorted(range(-reach, reach + 1), key=abs))
    frames, partners = np.unique(holder.timeline.frames_at(np.add.outer(offsets, times)), return_inverse=True)
    pictures = list(holder.pictures(frames, _SAMPLE_SIDE))

    def best_offset(boxes: tuple[Box, Box]) -> tuple[float, int]:
        sketched, others = (_standardised(sketches(*side)) for side in zip((sample, pictures), boxes, strict=True))
        errors = np.array([np.mean((sketched - others[row]) ** 2) for row in partners])
        # Where the pictures hardly tell, the rows' offset stays.
        best = int(errors.argmin()) if errors.min() < (0.95 if moves else 0.5) * errors[0] - 1e-4 else 0
        return errors[best], best

    # In a pan, another box can pass for another time. So each is sought from the other, beginning with either.
    boxes_at: dict[int, tuple[Box, Box]] = {}
    fits = []
    for best in (best_offset((WHOLE_PICTURE, WHOLE_PICTURE))[1], 0):
        while best not in boxes_at and len(boxes_at) < _MOST_FITS:
            boxes_at[best] = boxes = fitted_boxes(sample, [pictures[number] for number in partners[best]], moves)
            error, best = best_offset(boxes)
            fits.append((error, best, boxes))
    _, best, boxes = min(fits)
    return float(offsets[best]), [pictures[number] for number in partners[best]], boxes


def _standardised(values: np.ndarray) -> np.ndarray:
    """Remove the brightness and the contrast of each sketch, which an edit may have changed."""
    return (values - values.mean(1, keepdims=True)) / (values.std(1, keepdims=True) + 4)


class _PictureCheck:
    """Compares a video's frames with the holder's, holding only a few at a time."""

    def __init__(self, copy: OpenVideo, holder: OpenVideo, comparison: PictureComparer) -> None:
        self._copy, self._holder, self._comparison = copy, holder, comparison
        self._noise_scale = max(1, _PIXELS_OF_NOISE_LEVELS / copy.pixel_count)
        self._step_count = 0
        self._step_products = np.zeros((2, 2))

    def verdicts(self, times: np.ndarray, offset: float) -> Iterator[bool]:
        """Yield for each time whether its frame is the holder's `offset` later, or the one before or after that."""
        copy_frames = self._copy.timeline.frames_at(times)
        last_frame = len(self._holder.timeline.times) - 1
        partners = np.add.outer(self._holder.timeline.frames_at(times + offset), (0, -1, 1)).clip(0, last_frame)
        copy_pictures = _FrameBuffer(self._copy, copy_frames)
        held_pictures = _FrameBuffer(self._holder, partners)
        before = None
        for (frame, near), repeats in itertools.groupby(zip(copy_frames.tolist(), partners.tolist(), strict=True)):
            (picture,), others = copy_pictures.at([frame]), held_pictures.at(list(dict.fromkeys(near)))
            (sketch,) = sketches([picture], self._comparison.boxes[0])
            is_frozen = before is not None and np.mean((sketch - before[0]) ** 2) <= _FLICKER
            partner = next((other for other in others if self._comparison.shows(picture, other, is_frozen)), None)
            now = None if partner is None else np.vstack([sketch, sketches([partner], self._comparison.boxes[1])])
            if before is not None and now is not None:
                self._step_count += sketch.size
                self._step_products += (now - before) @ (now - before).T
            before = now
            yield from (partner is not None for _ in repeats)

    def changed_alike(self) -> bool:
        """Tell whether the holder has the video's changes, however faint, as the same view filmed later would not."""
        (copied, shared), (_, held) = self._step_products
        correlation = max(shared, 0) / (math.sqrt(copied * held) + 1e-9)
        scale = self._step_count * self._noise_scale
        if min(copied, held) > _SENSOR_NOISE * scale and correlation < _LEAST_NOISE_CORRELATION:
            return False
        return bool(copied * (1 - correlation**2) <= _MOST_UNSHARED_CHANGE * copied + _FLICKER * scale)


class _FrameBuffer:
    """Gives the pictures of some frames, which are asked for in rising order, and forgets earlier ones."""

    def __init__(self, footage: OpenVideo, frames: np.ndarray) -> None:
        wanted = np.unique(frames)
        self._coming = zip(wanted.tolist(), footage.pictures(wanted, LARGEST_SIDE), strict=True)
        self._pictures: dict[int, Image.Image] = {}

    def at(self, frames: list[int]) -> list[Image.Image]:
        self._pictures = {frame: picture for frame, picture in self._pictures.items() if frame >= min(frames)}
        while max(frames) not in self._pictures:
            self._pictures.update([next(self._coming)])
        return [self._pictures[frame] for frame in frames]


def _sound_verdicts(
    match: CopyMatch, copy: OpenVideo, holder: OpenVideo, bounds: np.ndarray, moves: bool
) -> Iterator[bool]:
    """Yield for the span between each two bounds whether its sound is held.

    Footage that moves may be a muted copy. Over a picture that does not, the sound is all that tells videos apart.
    """
    if not has_sound(copy.video) and (moves or not has_sound(holder.video)):
        return itertools.repeat(True, len(bounds) - 1)
    # The sound of a whole file can begin before its pictures, and go on long after them.
    start, end = match.video.span
    widened = bounds.copy()
    if start <= copy.timeline.start and bounds[0] - start < 1:
        widened[0] = 0
    if end >= copy.timeline.duration - _FINEST_SECONDS and end - bounds[-1] < 1 and isinstance(copy.video, Video):
        container = copy.video.container
        file_end = ((container.start_time or 0) + (container.duration or 0)) / av.time_base - copy.timeline.origin
        widened[-1] = file_end if file_end > end + 1 else bounds[-1]
    return sound_is_held(copy[:2], holder[:2], widened, match.offset, may_be_muted=moves)
