"""Reading a still. It is looked at only once, so that is done at two sizes, and each place gets the better reading."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from framebank.extractors.ocr.boxes import Box, reading_order
from framebank.extractors.ocr.reader import Reader, Reading
from framebank.pipeline.screen.texts import letters_of
from framebank.pipeline.store.format.entries import Record

# Each look's greatest enlargement, and the most pixels that it has.
_LOOKS = ((1.5, 400_000), (2.5, 2_000_000))


class _Found(NamedTuple):
    box: Box
    reading: Reading


def records_of_still(reader: Reader, pixels: np.ndarray, tick: Callable[[], None] = lambda: None) -> list[Record]:
    """Return a picture's lines in reading order. `tick` is called for each, as a sign of life."""
    looks: list[list[_Found]] = []
    for enlargement, most_pixels in _LOOKS:
        looks.append([])
        for box in reader.find(pixels, min(enlargement, math.sqrt(most_pixels / math.prod(pixels.shape[:2])))):
            tick()
            if (reading := reader.read(pixels, box)).is_text:
                looks[-1].append(_Found(box, reading))
    lines = _better_of(*looks)
    readings = (lines[position].reading for position in reading_order([line.box for line in lines]))
    return [Record(text=text, score=round(score, 3)) for text, score in readings]


def _better_of(first: Sequence[_Found], second: Sequence[_Found]) -> list[_Found]:
    """Of each group of lines that overlap, return those of the look that has read it better."""
    lines, groups = [*first, *second], np.arange(len(first) + len(second))
    for one, line in enumerate(first):
        for other in range(len(first), len(lines)):
            if line.box.overlaps(lines[other].box):
                groups[groups == groups[other]] = groups[one]
    chosen = []
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        by_look = np.split(members, [members.searchsorted(len(first))])
        chosen += max(([lines[position] for position in look] for look in by_look), key=_worth)
    return chosen


def _worth(lines: Sequence[_Found]) -> float:
    """Count the letters and the words, as far as they are sure."""
    return sum((len(letters_of(text)) + len(text.split()) / 2) * score**4 for _, (text, score) in lines)
