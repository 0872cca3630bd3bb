"""Where and how finely to look for lines, which is most of the cost of reading a video.

Time is counted in glances: the frames, four a second, that are compared with each other. There are three kinds of look.

| look | at | when |
|---|---|---|
| quick | sharp edges that are new and stand still, as those of a caption do | at once, or soon if they are many |
| sweep | all that has changed, for text that moves or is faint | every two seconds |
| fine | new edges that have stood still for longer, at a size that shows small print | as its allowance lasts |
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
_COARSE_PIXELS = 576 * 320
_FINE_PIXELS = 1280 * 720
_MOST_ENLARGEMENT = 2
_FINE_ENLARGEMENT = 1.25
# A quick look at the whole picture is followed by this many glances without one. A subtitle lasts longer.
_QUICK_GLANCES = 3
_FINE_STILL_GLANCES = 3
# The allowance for one fine look at the whole picture takes this long to earn, while the picture rests or moves.
_RESTING_GLANCES, _MOVING_GLANCES = 12, 40
_RESTING_SHARE = 0.85
_CHANGE_LEVELS, _EDGE_LEVELS = 20, 48
# Edges may be text if they fill this share of a window of this width and height.
_WINDOW, _DENSE_SHARE = (20, 6), 0.2
_MARGIN_SHARE = 0.04
_OLDEST = 255


class Look(NamedTuple):
    """A band of the picture, as wide as that is, and the factor by which it is resized for the detector."""

    top: int
    bottom: int
    scale: float
    is_fine: bool = False


class Changes:
    """Knows how long each pixel has been as it is, and how long ago each row had each kind of look."""

    def __init__(self, grey: np.ndarray) -> None:
        self.shape = grey.shape
        self._factor = 2 ** max(0, math.ceil(math.log(grey.size / _COMPARED_PIXELS, 4)))
        self._coarse = min(math.sqrt(_COARSE_PIXELS / grey.size), _MOST_ENLARGEMENT)
        self._fine = min(math.sqrt(_FINE_PIXELS / grey.size), _FINE_ENLARGEMENT)
        self._small = self._shrunk(grey)
        # A pixel is compared with its level at its last change, so that a slow fade is noticed too.
        self._levels = self._small.copy()
        self._age = np.zeros_like(self._small)
        self._since_coarse, self._since_fine = np.full((2, len(self._small), 1), _OLDEST)
        self._sweep_in, self._quick_in, self._allowance = 0, 0.0, 1.0

    def add(self, grey: np.ndarray) -> None:
        """Take the next glance."""
        self._small = self._shrunk(grey)
        has_changed = cv2.threshold(cv2.absdiff(self._small, self._levels), _CHANGE_LEVELS, 255, cv2.THRESH_BINARY)[1]
        cv2.copyTo(self._small, has_changed, self._levels)
        self._age = cv2.subtract(cv2.add(self._age, np.ones_like(self._age)), has_changed)
        self._since_coarse, self._since_fine = np.minimum([self._since_coarse + 1, self._since_fine + 1], _OLDEST)
        is_resting = np.count_nonzero(self._age > _FINE_STILL_GLANCES) > _RESTING_SHARE * self._age.size
        self._allowance = min(self._allowance + 1 / (_RESTING_GLANCES if is_resting else _MOVING_GLANCES), 1)
        self._sweep_in, self._quick_in = self._sweep_in - 1, self._quick_in - 1

    def has_touched(self, box: Box) -> bool:
        """Tell whether this glance has changed any pixel of a box."""
        return not self._age[self._slices_of(box)].all()

    def looks(self, known: Sequence[Box], sure: Sequence[Box]) -> list[Look]:
        """Return the looks that are due, and note them as done.

        Edges in `known` boxes call for no quick look, and those in `sure` ones for no fine look.
        """
        may_be_fine = self._allowance > 0 and self._fine > 1.3 * self._coarse
        if may_be_fine and (bands := self._bands(self._new_edges(self._since_fine, _FINE_STILL_GLANCES, sure))):
            self._allowance -= self._note(bands, self._since_fine, self._since_coarse)
            return self._looks_at(bands, self._fine, is_fine=True) + self._coarse_looks(known)
        return self._coarse_looks(known)

    def _coarse_looks(self, known: Sequence[Box]) -> list[Look]:
        bands, scale = [], self._coarse
        if self._sweep_in <= 0:
            is_new = self._age < self._since_coarse.astype(np.uint8)
            bands = self._bands(_dense_rows(is_new))
            if share := self._note(bands, self._since_coarse):
                self._sweep_in, self._quick_in = SWEEP_GLANCES, max(self._quick_in, round(share))
        elif self._quick_in <= 0:
            bands = self._bands(self._new_edges(self._since_coarse, 1, known))
            if share := self._note(bands, self._since_coarse):
                # In a large picture, a narrow band can be afforded at a larger size.
                scale = max(scale, min(scale / math.sqrt(2 * share), 0.5))
                self._quick_in = share * (scale / self._coarse) ** 2 * _QUICK_GLANCES
        return self._looks_at(bands, scale)

    def _new_edges(self, since: np.ndarray, still_glances: int, known: Iterable[Box]) -> np.ndarray:
        """Return which rows have edges that came after their last look, and have stood still since."""
        found = (self._age >= still_glances) & (self._age < since.astype(np.uint8))
        found &= cv2.morphologyEx(self._small, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > _EDGE_LEVELS
        for box in known:
            found[self._slices_of(box)] = False
        return _dense_rows(found)

    def _bands(self, is_wanted: np.ndarray) -> list[tuple[int, int]]:
        """Return the first and the end of each run of wanted rows, with margins."""
        margin = max(round(_MARGIN_SHARE * len(is_wanted)), 4)
        widened = cv2.dilate(is_wanted.view(np.uint8)[:, None], np.ones((2 * margin + 1, 1), np.uint8))[:, 0]
        edges = np.flatnonzero(np.diff(widened, prepend=0, append=0)).tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _note(self, bands: list[tuple[int, int]], *clocks: np.ndarray) -> float:
        """Note a look at the bands, and return their share of the picture."""
        for top, bottom in bands:
            for since in clocks:
                since[top:bottom] = 0
        return sum(bottom - top for top, bottom in bands) / len(self._small)

    def _looks_at(self, bands: list[tuple[int, int]], scale: float, is_fine: bool = False) -> list[Look]:
        return [Look(top * self._factor, min(end * self._factor, self.shape[0]), scale, is_fine) for top, end in bands]

    def _slices_of(self, box: Box) -> tuple[slice, slice]:
        left, top, right, bottom = (max(0, round(side / self._factor)) for side in box.bounds)
        return slice(top, bottom + 1), slice(left, right + 1)

    def _shrunk(self, grey: np.ndarray) -> np.ndarray:
        if self._factor == 1:
            return grey
        below, beside = (-side % self._factor for side in grey.shape)
        whole = cv2.copyMakeBorder(grey, 0, below, 0, beside, cv2.BORDER_REPLICATE) if below or beside else grey
        return cv2.resize(whole, None, fx=1 / self._factor, fy=1 / self._factor, interpolation=cv2.INTER_AREA)


def _dense_rows(found: np.ndarray) -> np.ndarray:
    counts = cv2.boxFilter(found.view(np.uint8), -1, _WINDOW, normalize=False)
    return counts.max(1) >= _DENSE_SHARE * math.prod(_WINDOW)
