"""Finding lines of text in a picture, and reading them. Pictures are uint8 RGB (height, width, 3)."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch

from framebank.extractors.base import loading
from framebank.extractors.ocr.boxes import Box, boxes_in, joined
from framebank.extractors.ocr.files import MODEL, model_files
from framebank.extractors.ocr.networks import DETECTOR_STRIDE, LINE_HEIGHT, Detector, Recogniser

_MOST_LINE_WIDTH = 100 * LINE_HEIGHT
# The recogniser was trained on lines that are padded with grey.
_PADDING, _GREY = 16, 128
# It often ranks a space second to the blank. One is kept from this probability on.
_SPACE_FROM = 0.2
# A line that reads worse than this may be upside down.
_UPRIGHT_FROM = 0.8
_TURNED_BETTER_BY = 0.1


class Reading(NamedTuple):
    text: str
    score: float
    """The mean probability of the characters."""

    @property
    def is_text(self) -> bool:
        """Whether it is sure enough. Textures read as a sign or two, so the shorter a text, the surer it must be."""
        count = sum(map(str.isalnum, self.text))
        return count > 0 and self.score >= 0.6 + 0.3 / count


class Reader:
    """PP-OCRv6 small. It computes on the calling thread, and several may call it at once."""

    def __init__(self, device: torch.device) -> None:
        cv2.setNumThreads(1)
        files = model_files()
        with loading(MODEL, files.detector):
            self._detector = Detector(files.detector, device)
        with loading(MODEL, files.recogniser):
            self._recogniser = Recogniser(files.recogniser, device)

    def find(self, pixels: np.ndarray, scale: float) -> list[Box]:
        """Return the boxes of the lines that show when the picture is resized by `scale`."""
        small = resized(pixels, scale, scale)
        below, beside = (-side % DETECTOR_STRIDE for side in small.shape[:2])
        top, left = below // 2, beside // 2
        padded = cv2.copyMakeBorder(small, top, below - top, left, beside - left, cv2.BORDER_REPLICATE)
        down, across = (pixels.shape[axis] / small.shape[axis] for axis in (0, 1))
        return [
            Box((box.x - left) * across, (box.y - top) * down, box.length / scale, box.height / scale, box.angle)
            for box in joined(boxes_in(self._detector(padded)))
        ]

    def read(self, pixels: np.ndarray, box: Box) -> Reading:
        """Read a line, from whichever end it reads well."""
        reading = self._read(pixels, box)
        is_steep = abs(box.angle) > math.pi / 4
        if reading.score >= _UPRIGHT_FROM and not is_steep:
            return reading
        turned = self._read(pixels, box.turned())
        return turned if turned.score > reading.score + (0 if is_steep else _TURNED_BETTER_BY) else reading

    def _read(self, pixels: np.ndarray, box: Box) -> Reading:
        line = box.cut_from(pixels, LINE_HEIGHT, _MOST_LINE_WIDTH)
        padding = _PADDING + -line.shape[1] % 8
        padded = cv2.copyMakeBorder(line, 0, 0, 0, padding, cv2.BORDER_CONSTANT, value=(_GREY,) * 3)
        probabilities = self._recogniser(padded)
        best, space = probabilities.argmax(1), probabilities.shape[1] - 1
        best[(best == 0) & (probabilities[:, space] >= _SPACE_FROM)] = space
        columns = np.flatnonzero((np.diff(best, prepend=0) != 0) & (best != 0))
        text = " ".join("".join(self._recogniser.symbols[symbol] for symbol in best[columns]).split())
        inked = columns[best[columns] != space]
        return Reading(text, float(probabilities[inked, best[inked]].mean()) if text else 0)


def resized(pixels: np.ndarray, across: float, down: float) -> np.ndarray:
    """Resize a picture by these factors, without aliasing."""
    size = max(1, round(pixels.shape[1] * across)), max(1, round(pixels.shape[0] * down))
    # OpenCV averages areas quickly only for whole factors.
    while pixels.shape[1] >= 1.9 * size[0] and pixels.shape[0] >= 1.9 * size[1]:
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return pixels if pixels.shape[1::-1] == size else cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)
