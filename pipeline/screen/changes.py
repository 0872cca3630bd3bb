"""Where and how finely to look for lines, which is most of the cost of reading a video.

Time is counted in glances: the frames, four a second, that are compared with each other. There are three kinds of look.

| look | at | when |
|---|---|---|
| quick | strong strokes that are new and stand still, as those of a caption do | within three glances |
| sweep | all that has changed, for text that moves or is faint | every two seconds |
| fine | new strokes that have stood still for longer, at a size that shows small print | as its allowance lasts |
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from framebank.extractors.ocr.boxes import Box

GLANCES_PER_SECOND = 4
SWEEP_GLANCES = 8
_COMPARED_PIXELS = 600_000
_COARSE_PIXELS = 512 * 288
_FINE_PIXELS = 1280 * 720
_MOST_ENLARGEMENT = 2
# The detector does well with boxes of this height.
_BOX_HEIGHT = 24
# A quick look is followed by this many glances without one. A subtitle lasts longer.
_QUICK_GLANCES = 3
_FINE_STILL_GLANCES = 3
_FINER_BY = 1.45
# The allowance for one fine look at the whole picture takes this long to earn, while the picture rests or moves.
_RESTING_GLANCES, _MOVING_GLANCES = 12, 80
_RESTING_SHARE = 0.99
_REFUNDED_SHARE = 0.75
_CHANGE_LEVELS = 20
# A stroke is narrower than this, and stands out from both its sides by so many levels of grey.
_STROKE = np.ones((1, 11), np.uint8)
_QUICK_CONTRAST, _FINE_CONTRAST, _SWEEP_CONTRAST = 90, 50, 20
# Strokes may be text if they fill so many pixels of a window of this width and height.
_WINDOW, _DENSE_PIXELS = (20, 6), 20
# A look reaches this far beyond what calls for it, as shares of the picture's height and width.
_MARGINS = 0.045, 0.08
# Whatever its size, a look costs as much as this many pixels more.
_OVERHEAD_PIXELS = 16_000
_OLDEST = 255


class Look(NamedTuple):
    """A part of the picture, and the factor by which it is resized for the detector."""

    left: int
    top: int
    right: int
    bottom: int
    scale: float
    is_fine: bool = False

    @classmethod
    def around(cls, box: Box, shape: Sequence[int]) -> "Look":
        """Return a look at a line and what is near it, in a picture of this shape."""
        sides = np.add(box.bounds, np.array([-2, -0.5, 2, 0.5]) * box.height)
        within = np.clip(sides.round().astype(int), [0, 0, 1, 1], [shape[1] - 1, shape[0] - 1, shape[1], shape[0]])
        return cls._make((*within.tolist(), min(_BOX_HEIGHT / box.height, _MOST_ENLARGEMENT), False))

    @property
    def cost(self) -> float:
        return (self.right - self.left) * (self.bottom - self.top) * self.scale**2 + _OVERHEAD_PIXELS


class Changes:
    """Knows how long each pixel has been as it is, and how long ago it had a coarse look and a fine one."""

    def __init__(self, grey: np.ndarray) -> None:
        self.shape = grey.shape
        self._factor = 2 ** max(0, math.ceil(math.log(grey.size / _COMPARED_PIXELS, 4)))
        self._coarse = min(math.sqrt(_COARSE_PIXELS / grey.size), _MOST_ENLARGEMENT)
        self._fine = min(math.sqrt(_FINE_PIXELS / grey.size), 1)
        self._small = self._shrunk(grey)
        # A pixel is compared with its level at its last change, so that a slow fade is noticed too.
        self._levels = self._small.copy()
        self._age = np.zeros_like(self._small)
        self._since_coarse, self._since_fine = np.full((2, *self._small.shape), _OLDEST, np.uint8)
        self._sweep_in, self._quick_in, self._allowance = 0, 0.0, float(_FINE_PIXELS)

    def add(self, grey: np.ndarray) -> None:
        """Take the next glance."""
        self._small = self._shrunk(grey)
        has_changed = cv2.threshold(cv2.absdiff(self._small, self._levels), _CHANGE_LEVELS, 255, cv2.THRESH_BINARY)[1]
        cv2.copyTo(self._small, has_changed, self._levels)
        for clock in (self._age, self._since_coarse, self._since_fine):
            clock += (clock < _OLDEST).view(np.uint8)
        self._age = cv2.subtract(self._age, has_changed)
        is_resting = np.count_nonzero(self._age >= _FINE_STILL_GLANCES) > _RESTING_SHARE * self._age.size
        earned = grey.size * self._fine**2 / (_RESTING_GLANCES if is_resting else _MOVING_GLANCES)
        self._allowance = min(self._allowance + earned, grey.size * self._fine**2 / 2)
        self._sweep_in, self._quick_in = self._sweep_in - 1, self._quick_in - 1

    def has_touched(self, box: Box) -> bool:
        """Tell whether this glance has changed any pixel of a box."""
        return not self._age[self._area_of(box)].all()

    def looks(self, known: Sequence[Box], sure: Sequence[Box]) -> list[Look]:
        """Return the looks that are due, and note them as done.

        Strokes in `known` boxes call for no quick look, and those in `sure` ones for no fine look.
        """
        looks = self._fine_looks(sure) if self._allowance > 0 and self._fine > _FINER_BY * self._coarse else []
        if self._sweep_in <= 0 and (sweep := self._sweep()):
            return looks + sweep
        return looks + (self._quick_looks(known) if self._quick_in <= 0 else [])

    def refund(self, look: Look) -> None:
        """Give back most of what a fine look has cost, since it has found a line."""
        self._allowance += _REFUNDED_SHARE * look.cost

    def _fine_looks(self, sure: Sequence[Box]) -> list[Look]:
        strokes = self._new_strokes(self._since_fine, _FINE_STILL_GLANCES, _FINE_CONTRAST, sure)
        looks = [look._replace(is_fine=True) for look in self._looks_at(strokes, self._fine, self._since_fine)]
        self._allowance -= sum(look.cost for look in looks)
        return looks

    def _sweep(self) -> list[Look]:
        edges = cv2.morphologyEx(self._small, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > _SWEEP_CONTRAST
        looks = self._looks_at(edges & (self._age < self._since_coarse), self._coarse, self._since_coarse)
        self._sweep_in = SWEEP_GLANCES if looks else _QUICK_GLANCES
        return looks

    def _quick_looks(self, known: Sequence[Box]) -> list[Look]:
        strokes = self._new_strokes(self._since_coarse, 1, _QUICK_CONTRAST, known)
        looks = self._looks_at(strokes, self._coarse, self._since_coarse)
        if cost := sum(look.cost for look in looks):
            # In a large picture, a small part can be afforded at a larger size.
            scale = max(self._coarse, min(self._coarse * math.sqrt(_COARSE_PIXELS / 2 / cost), 0.5))
            looks = [look._replace(scale=scale) for look in looks]
            self._quick_in = _QUICK_GLANCES
        return looks

    def _new_strokes(self, since: np.ndarray, still_glances: int, contrast: int, known: Iterable[Box]) -> np.ndarray:
        """Mark the strokes that came after their last look, and have stood still since."""
        found = (self._age >= still_glances) & (self._age < since)
        for box in known:
            found[self._area_of(box)] = False
        if found.any():
            light = cv2.morphologyEx(self._small, cv2.MORPH_TOPHAT, _STROKE)
            found &= cv2.max(light, cv2.morphologyEx(self._small, cv2.MORPH_BLACKHAT, _STROKE)) > contrast
        return found

    def _looks_at(self, marks: np.ndarray, scale: float, since: np.ndarray) -> list[Look]:
        """Return a look at each band of the picture where the marks are dense, and note it in `since`."""
        if not marks.any():
            return []
        is_dense = cv2.boxFilter(marks.view(np.uint8), -1, _WINDOW, normalize=False) >= _DENSE_PIXELS
        down, across = (max(round(share * side), 4) for share, side in zip(_MARGINS, marks.shape, strict=True))
        rows = cv2.dilate(np.asarray(is_dense.any(1)).view(np.uint8)[:, None], np.ones((2 * down + 1, 1), np.uint8))[
            :, 0
        ]
        looks = []
        for top, bottom in np.flatnonzero(np.diff(rows, prepend=0, append=0)).reshape(-1, 2).tolist():
            columns = np.flatnonzero(is_dense[top:bottom].any(0)).tolist()
            left, right = max(columns[0] - across, 0), columns[-1] + across
            since[top:bottom, left:right] = 0
            sides = np.minimum(np.array([left, top, right, bottom]) * self._factor, self.shape[::-1] * 2)
            looks.append(Look._make((*sides.tolist(), scale, False)))
        return looks

    def _area_of(self, box: Box) -> tuple[slice, slice]:
        left, top, right, bottom = (max(0, round(side / self._factor)) for side in box.bounds)
        return slice(top, bottom + 1), slice(left, right + 1)

    def _shrunk(self, grey: np.ndarray) -> np.ndarray:
        if self._factor == 1:
            return grey
        below, beside = (-side % self._factor for side in grey.shape)
        whole = cv2.copyMakeBorder(grey, 0, below, 0, beside, cv2.BORDER_REPLICATE) if below or beside else grey
        return cv2.resize(whole, None, fx=1 / self._factor, fy=1 / self._factor, interpolation=cv2.INTER_AREA)
