"""The boxes of lines of text: making them from the detector's map, cutting them out, and putting them in order."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

MAX_BOXES = 400
"""The most lines that are read in one picture. The largest are taken."""
_CORE_FROM, _LEAST_MEAN = 0.3, 0.5
# The detector was trained to mark a line's core. The line is wider on each side by this times area / perimeter.
_UNSHRINKING = 1.6
# A box is level if that takes at most this many times the area.
_LEVEL_WITHIN = 1.2
_VERTICAL_FROM = 1.5


class Box(NamedTuple):
    """A rectangle by its centre, in pixels. Its length runs at `angle` radians, clockwise from the x axis."""

    x: float
    y: float
    length: float
    height: float
    angle: float = 0

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """The left, top, right and bottom."""
        cos, sin = abs(math.cos(self.angle)), abs(math.sin(self.angle))
        across, down = (cos * self.length + sin * self.height) / 2, (sin * self.length + cos * self.height) / 2
        return self.x - across, self.y - down, self.x + across, self.y + down

    def turned(self) -> "Box":
        """Return the same rectangle, read from its other end."""
        return self._replace(angle=self.angle + math.pi)

    def part(self, start: float, end: float) -> "Box":
        """Return the stretch between two shares of the length."""
        along = (start + end - 1) / 2 * self.length
        x, y = self.x + along * math.cos(self.angle), self.y + along * math.sin(self.angle)
        return self._replace(x=x, y=y, length=(end - start) * self.length)

    def offset_of(self, other: "Box") -> tuple[float, float]:
        """Return how far along this box, and how far below its middle line, the other's centre is."""
        cos, sin, across, down = math.cos(self.angle), math.sin(self.angle), other.x - self.x, other.y - self.y
        return across * cos + down * sin, down * cos - across * sin

    def shared_length(self, other: "Box") -> float:
        """Return the length that two boxes share if they are on one line of text, which is negative for a gap."""
        along, below = self.offset_of(other)
        if abs(below) > 0.4 * max(self.height, other.height):
            return -math.inf
        return min(self.length / 2, along + other.length / 2) - max(-self.length / 2, along - other.length / 2)

    def overlaps(self, other: "Box") -> bool:
        """Tell whether two boxes hold some of the same text, and do not merely touch."""
        return self.shared_length(other) > min(self.length, other.length) / 3

    def cut_from(self, pixels: np.ndarray, height: int, most_width: int) -> np.ndarray:
        """Return the box's pixels, upright and `height` high."""
        # A warp only samples, so a large box is first cut out larger, and then averaged.
        factor = min(math.ceil(self.height / height / 1.5), 4)
        width = min(max(round(self.length * height / self.height), height // 4), most_width)
        size, cos, sin = np.array([width, height]) * factor, math.cos(self.angle), math.sin(self.angle)
        steps = np.array([[cos, -sin], [sin, cos]]) * [self.length, self.height] / size
        corner = np.array([self.x, self.y]) - 0.5 - steps @ ((size - 1) / 2)
        flags = (
            cv2.INTER_CUBIC if self.height < height and pixels.ndim == 3 else cv2.INTER_LINEAR
        ) | cv2.WARP_INVERSE_MAP
        cut = cv2.warpAffine(pixels, np.c_[steps, corner], size.tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE)
        return cut if factor == 1 else cv2.resize(cut, (width, height), interpolation=cv2.INTER_AREA)


def boxes_in(probabilities: np.ndarray) -> list[Box]:
    """Return the lines that the detector's map shows."""
    cores = cv2.dilate((probabilities > _CORE_FROM).view(np.uint8), np.ones((2, 2), np.uint8))
    outlines = sorted(cv2.findContours(cores, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], key=cv2.contourArea)
    boxes = []
    for outline in outlines[: -MAX_BOXES - 1 : -1]:
        left, top, width, height = cv2.boundingRect(outline)
        inside = cv2.fillPoly(np.zeros((height, width), np.uint8), [outline], 1, offset=(-left, -top))
        core = _core_of(outline)
        is_sure = cv2.mean(probabilities[top : top + height, left : left + width], inside)[0] >= _LEAST_MEAN
        if is_sure and min(core.length, core.height) >= 2:
            margin = _UNSHRINKING * core.length * core.height / (core.length + core.height)
            box = core._replace(length=core.length + margin, height=core.height + margin)
            if box.height >= _VERTICAL_FROM * box.length:
                box = Box(box.x, box.y, box.height, box.length, box.angle + math.pi / 2)
            boxes.append(box)
    return boxes


def _core_of(outline: np.ndarray) -> Box:
    """Return the smallest box around an outline, within an eighth of a turn of level."""
    (x, y), (length, height), degrees = cv2.minAreaRect(outline)
    quarters = round(degrees / 90)
    length, height = (height, length) if quarters % 2 else (length, height)
    left, top, columns, rows = cv2.boundingRect(outline)
    if (rows - 1) * (columns - 1) <= _LEVEL_WITHIN * length * height:
        return Box(left + (columns - 1) / 2, top + (rows - 1) / 2, columns - 1, rows - 1)
    return Box(x, y, length, height, math.radians(degrees - 90 * quarters))


def joined(boxes: Sequence[Box]) -> list[Box]:
    """Join level boxes of one height that touch, since the detector may part a line at any wide space."""
    lines: list[Box] = []
    for box in sorted(boxes, key=lambda box: box.bounds[0]):
        for position, line in enumerate(lines):
            smaller, larger = sorted((line.height, box.height))
            is_alike = line.angle == box.angle == 0 and smaller > 0.75 * larger and abs(line.y - box.y) < 0.2 * larger
            if is_alike and line.shared_length(box) > -0.2 * smaller:
                left, top = np.minimum(line.bounds, box.bounds)[:2].tolist()
                right, bottom = np.maximum(line.bounds, box.bounds)[2:].tolist()
                lines[position] = Box((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)
                break
        else:
            lines.append(box)
    return lines


def reading_order(boxes: Sequence[Box]) -> list[int]:
    """Return the boxes' positions from top to bottom, and from left to right where they are side by side."""
    rows: list[list[int]] = []
    for position in sorted(range(len(boxes)), key=lambda position: boxes[position].y):
        box, first = boxes[position], boxes[rows[-1][0]] if rows else None
        if first is None or box.y - first.y > min(box.height, first.height) / 2:
            rows.append([])
        rows[-1].append(position)
    return [position for row in rows for position in sorted(row, key=lambda position: boxes[position].x)]
