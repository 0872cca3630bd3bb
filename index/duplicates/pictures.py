"""Telling whether one video's picture shows all that another's does.

A picture that stands still may be a page or a form, where one word matters, so only its size and coding may differ.
Two videos that move alike are the same footage, and may also differ by a crop, by colours and by a mark in a corner.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of a picture's width and height."""
WHOLE_PICTURE: Box = (0, 0, 1, 1)
LARGEST_SIDE = 2048

_BAR_LEVEL = 32
_SMALLEST_CROP = 0.5
_GREY_LEVELS = 3
_CELL_PIXELS = 8
_SKETCH_SIDE, _GLANCE_SIDE = 24, 96
# In a picture that moves, this share of a sketch changes by this many levels in most thirds of a second.
_MOVING_SHARE, _MOVING_LEVELS, _MOVING_STEPS = 0.05, 2, 0.6
_MARK_WIDTH, _MARK_HEIGHT = 0.6, 0.25
_LUMA = torch.tensor([0.299, 0.587, 0.114])


class Tolerance(NamedTuple):
    """How far two pictures may differ in any one cell, in levels of 255."""

    side: int
    """Larger pictures are shrunk to this."""
    detail: float
    detail_by_contrast: float
    """A codec errs more at edges, so this share of the contrast nearby is added to `detail`."""
    colour: float


_STILL = Tolerance(LARGEST_SIDE, 10, 0.16, 24)
_MOVING = Tolerance(960, 20, 0.3, 64)


def sketches(pictures: Sequence[Image.Image], box: Box = WHOLE_PICTURE) -> np.ndarray:
    """Return a tiny grey copy of each picture's box, as pictures x values. Codecs hardly change these."""
    size = (_SKETCH_SIDE, _SKETCH_SIDE)
    return np.array([np.asarray(_cut(picture.convert("F"), box, size)).ravel() for picture in pictures])


class Glance(NamedTuple):
    """A picture's size, and a copy so small that thousands can be remembered."""

    width: int
    height: int
    grey: np.ndarray

    @classmethod
    def of(cls, picture: Image.Image) -> "Glance":
        return cls(*picture.size, np.asarray(_cut(picture.convert("L"), WHOLE_PICTURE, (_GLANCE_SIDE, _GLANCE_SIDE))))

    def plainly_differs(self, other: "Glance") -> bool:
        """Tell whether two large pictures of one shape differ by more than any coding or resizing explains."""
        is_large = min(*self[:2], *other[:2]) >= 4 * _GLANCE_SIDE
        has_same_shape = math.isclose(self.width / self.height, other.width / other.height, rel_tol=0.005)
        return is_large and has_same_shape and np.abs(self.grey.astype(int) - other.grey).max() > _STILL.colour


def is_moving(pictures: Sequence[Image.Image]) -> bool:
    """Tell whether pictures a third of a second apart keep changing, as footage does and slides do not."""
    changed = (np.abs(np.diff(sketches(pictures), axis=0)) > _MOVING_LEVELS).mean(1)
    return len(changed) > 2 and (changed >= _MOVING_SHARE).mean() >= _MOVING_STEPS


def loses_colour(pictures: Sequence[Image.Image], others: Sequence[Image.Image]) -> bool:
    """Tell whether `others` are grey where `pictures` are not."""
    copied, held = (
        np.mean([np.ptp(np.asarray(picture), axis=2).mean() for picture in side]) for side in (pictures, others)
    )
    return bool(copied > _GREY_LEVELS + 4 * held)


def _within_bars(pictures: Sequence[Image.Image]) -> Box:
    """Return the box inside the black bars that all of these pictures have, if any."""
    brightest = np.max([np.asarray(picture.convert("L").resize(pictures[0].size)) for picture in pictures], 0)
    columns, lines = (np.flatnonzero(brightest.max(axis) > _BAR_LEVEL) for axis in (0, 1))
    height, width = brightest.shape
    if not len(lines) or np.ptp(lines) * np.ptp(columns) < brightest.size / 5:
        return WHOLE_PICTURE
    return columns[0] / width, lines[0] / height, (columns[-1] + 1) / width, (lines[-1] + 1) / height


def fitted_boxes(pictures: Sequence[Image.Image], others: Sequence[Image.Image], may_crop: bool) -> tuple[Box, Box]:
    """Return a box of `pictures` that has only black around it, and the box of `others` that is most like it."""
    picture, other = _three_in_one(pictures), _three_in_one(others)

    def error(box: Box, other_box: Box, side: int) -> float:
        return _unlikeness(_cut(picture, box, (side, side)), _cut(other, other_box, (side, side)))

    plain_error = error(WHOLE_PICTURE, WHOLE_PICTURE, 96)
    box, other_content = _within_bars(pictures), _within_bars(others)
    starts = [(box, other_content), (box, box), (WHOLE_PICTURE, other_content)]
    if may_crop:
        crops = itertools.product((0.9, 0.8, 0.7, 0.6), (0, 0.5, 1), (0, 0.5, 1))
        starts += [(box, _crop_of(other_content, *crop)) for crop in crops]
    box, other_box = min(starts, key=lambda boxes: error(boxes[0], boxes[1], 32))
    if may_crop or (box, other_box) != (WHOLE_PICTURE, WHOLE_PICTURE):
        for side, step in ((32, 1 / 32), (48, 1 / 96), (96, 1 / 256), (96, 1 / 768)):
            other_box = _improved(_cut(picture, box, (side, side)), other, other_box, step)
    # A search always gains a little, also where the pictures were in line already.
    return (box, other_box) if error(box, other_box, 96) < 0.7 * plain_error - 1e-4 else (WHOLE_PICTURE, WHOLE_PICTURE)


def _improved(target: Image.Image, other: Image.Image, box: Box, step: float) -> Box:
    """Move the edges of a box of `other`, a step at a time, for as long as that makes it more like `target`."""
    moves = step * np.vstack([np.eye(4), [[1, 0, 1, 0], [0, 1, 0, 1], [1, 1, -1, -1]]])
    least, has_improved = _unlikeness(target, _cut(other, box, target.size)), True
    while has_improved:
        has_improved = False
        for move in (*moves, *-moves):
            left, top, right, bottom = np.clip(box + move, 0, 1).tolist()
            if min(right - left, bottom - top) >= _SMALLEST_CROP / 2:
                error = _unlikeness(target, _cut(other, (left, top, right, bottom), target.size))
                if error < least:
                    box, least, has_improved = (left, top, right, bottom), error, True
    return box


class PictureComparer:
    """Compares pictures of a video with those of its holder, once samples of both have shown how they relate."""

    def __init__(
        self, pictures: Sequence[Image.Image], others: Sequence[Image.Image], boxes: tuple[Box, Box], moves: bool
    ) -> None:
        self.boxes, self._moves = boxes, moves
        self._colours = torch.eye(4, 3)
        if moves:
            copied, other = (
                np.vstack([np.asarray(_cut(picture, box, (32, 32))).reshape(-1, 3) for picture in side]).astype(float)
                for side, box in zip((pictures, others), boxes, strict=True)
            )
            other = np.c_[other, np.ones(len(other))]
            # The ridge keeps colours that the samples lack as they are.
            ridge = len(other) * np.diag([4, 4, 4, 1e-6])
            change = np.linalg.solve(other.T @ other + ridge, other.T @ (copied - other[:, :3]))
            self._colours += torch.from_numpy(change).float()

    def shows(self, picture: Image.Image, other: Image.Image, is_frozen: bool) -> bool:
        """Tell whether `other` shows all that `picture` does. A picture `is_frozen` if it has not changed of late."""
        is_in_line = self.boxes == (WHOLE_PICTURE, WHOLE_PICTURE)
        tolerance = _MOVING if self._moves and not (is_frozen and is_in_line) else _STILL
        box, other_box = self.boxes
        if box != WHOLE_PICTURE and not _is_black_around(picture, box):
            return False
        width, height = picture.width * (box[2] - box[0]), picture.height * (box[3] - box[1])
        scale = min(1, tolerance.side / max(width, height))
        size = max(2 * _CELL_PIXELS, round(width * scale)), max(2 * _CELL_PIXELS, round(height * scale))
        copied, held = (
            torch.from_numpy(np.array(_cut(*side, size))).float() for side in ((picture, box), (other, other_box))
        )
        if self._moves:
            held = (held @ self._colours[:3] + self._colours[3]).clamp(0, 255)
        if not is_in_line:
            copied, held = copied[2:-2, 2:-2], held[2:-2, 2:-2]  # the edge of a bar bleeds into the picture
        differs, contrast, held_contrast = _differing_cells(copied, held, tolerance)
        return not differs.any() or (self._moves and _is_mark(differs, contrast, held_contrast))


def _differing_cells(
    copied: torch.Tensor, held: torch.Tensor, tolerance: Tolerance
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return where two (height, width, 3) pictures differ, and the contrast of each, by cell."""

    def highest(values: torch.Tensor) -> torch.Tensor:
        return functional.max_pool2d(values[None], _CELL_PIXELS, ceil_mode=True)[0]

    def around(cells: torch.Tensor) -> torch.Tensor:
        return functional.max_pool2d(cells[None], 3, 1, 1)[0]

    luma, held_luma = (_smoothed(picture @ _LUMA) for picture in (copied, held))
    contrast, held_contrast = (highest(values) + highest(-values) for values in (luma, held_luma))
    shift = functional.avg_pool2d((copied - held)[1:-1, 1:-1].permute(2, 0, 1), _CELL_PIXELS, ceil_mode=True)
    luma_shift = torch.einsum("chw,c->hw", shift, _LUMA)
    difference = luma - held_luma
    detail = torch.maximum(highest(difference) - luma_shift, highest(-difference) + luma_shift)
    allowed = tolerance.detail_by_contrast * around(torch.maximum(contrast, held_contrast))
    differs = (detail > tolerance.detail + allowed) | (shift.abs().amax(0) > tolerance.colour + allowed)
    return differs, contrast, held_contrast


def _smoothed(values: torch.Tensor) -> torch.Tensor:
    """Blur over three pixels each way, which hides how a picture was resized. The outermost pixels are lost."""
    values = values[:-2] + 2 * values[1:-1] + values[2:]
    return (values[:, :-2] + 2 * values[:, 1:-1] + values[:, 2:]) / 16


def _is_mark(differs: torch.Tensor, contrast: torch.Tensor, held_contrast: torch.Tensor) -> bool:
    """Tell whether the differing cells lie in one corner, and are something that the holder's picture is free of."""
    lines, columns = (differs.nonzero() + 0.5).div(torch.tensor(differs.shape)).T
    is_in_corner = all(
        places.max() < share or places.min() > 1 - share
        for places, share in ((lines, _MARK_HEIGHT), (columns, _MARK_WIDTH))
    )
    return is_in_corner and bool(held_contrast[differs].mean() < 0.7 * contrast[differs].mean())


def _is_black_around(picture: Image.Image, box: Box) -> bool:
    grey = picture.convert("L")
    margin = 2 + max(grey.size) // 128
    left, top, right, bottom = (round(value) for value in _in_pixels(box, grey))
    grey.paste(0, (left - margin, top - margin, right + margin, bottom + margin))
    return bool(np.asarray(grey).max() <= 2 * _BAR_LEVEL)


def _three_in_one(pictures: Sequence[Image.Image]) -> Image.Image:
    """Return the first, middle and last picture in grey, as the channels of one."""
    chosen = (pictures[0], pictures[len(pictures) // 2], pictures[-1])
    return Image.merge("RGB", [picture.convert("L").resize(pictures[0].size) for picture in chosen])


def _crop_of(box: Box, share: float, across: float, down: float) -> Box:
    width, height = box[2] - box[0], box[3] - box[1]
    left, top = box[0] + across * (1 - share) * width, box[1] + down * (1 - share) * height
    return left, top, min(1, left + share * width), min(1, top + share * height)


def _unlikeness(picture: Image.Image, other: Image.Image) -> float:
    """Return 1 less the correlation of two pictures of one size."""
    one, two = (np.asarray(side, np.float32).ravel() for side in (picture, other))
    one, two = one - one.mean(), two - two.mean()
    return 1 - float(one @ two) / (float(np.linalg.norm(one) * np.linalg.norm(two)) + 1e-9)


def _in_pixels(box: Box, picture: Image.Image) -> Box:
    return box[0] * picture.width, box[1] * picture.height, box[2] * picture.width, box[3] * picture.height


def _cut(picture: Image.Image, box: Box, size: tuple[int, int]) -> Image.Image:
    return picture.resize(size, Image.Resampling.BICUBIC, _in_pixels(box, picture))
