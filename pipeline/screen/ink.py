"""Telling from a line's own pixels whether it is still there, whatever moves behind it."""

import enum
import itertools

import cv2
import numpy as np

from framebank.extractors.ocr.boxes import Box

_HEIGHT, _MOST_WIDTH = 32, 3200
_MIDDLE = slice(5, -5)
# Whatever is narrower than this, and stands out from both its sides, is a stroke.
_WIDEST_STROKE = np.ones((9, 9), np.uint8)
_LEAST_CONTRAST = 24
_BARE_WIDTH = 2 * _HEIGHT
_GONE_SHARE = 0.3
# So many pixels within the width of a character tell a 6 from an 8.
_EDIT_PIXELS, _CHARACTER_WIDTH = 5, 12


class State(enum.Enum):
    SAME = enum.auto()
    EDITED = enum.auto()
    """Most strokes are there, but somewhere one has come or gone."""
    GONE = enum.auto()


class Ink:
    """The strokes in a box of a grey picture."""

    def __init__(self, grey: np.ndarray, box: Box) -> None:
        self.box = box
        patch = box.cut_from(grey, _HEIGHT, _MOST_WIDTH)
        darkest, lightest = np.percentile(patch[_MIDDLE], [3, 97])
        self._is_dark = 2 * np.median(patch[[0, 1, -2, -1]]) > darkest + lightest
        self._levels, relief = self._levels_and_relief(grey)
        self._contrast = contrast = max(float(np.percentile(relief[_MIDDLE], 96)), _LEAST_CONTRAST)
        stands_out = relief > 0.6 * contrast
        level = np.percentile(self._levels[stands_out], 75) if stands_out.any() else 255
        self._least_level = float(level - 0.3 * contrast)
        self._strokes = self._strokes_in(self._levels, relief)
        # A line may go on in another colour, as a news bar does after its label.
        self._others = [Ink(grey, part) for part in self._bare_parts()]
        self.edit_size = 0
        """The most pixels that the last comparison found changed within a character's width."""

    def state_in(self, grey: np.ndarray) -> State:
        levels, relief = self._levels_and_relief(grey)
        lost = self._lost(levels, relief)
        if np.count_nonzero(lost) >= _GONE_SHARE * np.count_nonzero(self._strokes):
            self.edit_size = int(np.count_nonzero(lost))
            return State.GONE
        gained = self._strokes_in(levels, relief) & (cv2.subtract(levels, self._levels) > int(0.5 * self._contrast))
        by_character = np.convolve((lost | gained)[2:-2].sum(0), np.ones(_CHARACTER_WIDTH))
        edits = (other.edit_size for other in self._others if other.state_in(grey) is not State.SAME)
        self.edit_size = max([int(by_character.max()), *edits])
        return State.EDITED if self.edit_size >= _EDIT_PIXELS else State.SAME

    def keep_shared(self, grey: np.ndarray) -> None:
        """Forget the strokes that another picture of the same text lacks, since those are of the background."""
        self._strokes &= ~self._lost(*self._levels_and_relief(grey))

    def _bare_parts(self) -> list[Box]:
        """Return the long stretches of the box that have no strokes, if the rest has some."""
        width = self._strokes.shape[1]
        inked = np.flatnonzero(self._strokes[_MIDDLE].sum(0) > 2).tolist()
        gaps = itertools.pairwise([0, *inked, width] if inked else [])
        return [
            self.box.part(first / width, stop / width) for first, stop in gaps if _BARE_WIDTH < stop - first < width - 2
        ]

    def _levels_and_relief(self, grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the box's pixels with the ink light, and by how much each stands out."""
        patch = self.box.cut_from(grey, _HEIGHT, _MOST_WIDTH)
        levels = ~patch if self._is_dark else patch
        return levels, cv2.morphologyEx(levels, cv2.MORPH_TOPHAT, _WIDEST_STROKE)

    def _strokes_in(self, levels: np.ndarray, relief: np.ndarray) -> np.ndarray:
        return (relief > int(0.6 * self._contrast)) & (levels >= int(max(self._least_level, 0)))

    def _lost(self, levels: np.ndarray, relief: np.ndarray) -> np.ndarray:
        has_faded = cv2.subtract(self._levels, levels) > int(0.45 * self._contrast)
        return self._strokes & (has_faded | (relief < int(0.15 * self._contrast)))
