"""What training data of any kind needs: a split by video, and arrays that may not fit in memory."""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from framebank.errors import FramebankError
from framebank.pipeline.store.format.entries import digest
from framebank.system.resources import usable_memory

_MAX_VALIDATION_VIDEOS = 1000
MEMORY_SHARE = 0.25
"""The share of the usable memory that one training's arrays may take. Further arrays are mapped from disk."""


def held_out(videos: Iterable[str], share: float) -> set[str]:
    """Choose the validation videos, leaving at least two on each side.

    A hash of the id decides and not the seed, so that runs with other seeds, and fine-tunings, validate on the same
    videos.
    """
    ordered = sorted(set(videos), key=digest)
    if len(ordered) < 4:
        raise FramebankError(f"training needs at least 4 annotated videos that are stored, and has {len(ordered)}")
    count = max(2, round(share * len(ordered)))
    return set(ordered[: min(count, _MAX_VALIDATION_VIDEOS, len(ordered) - 2)])


class Arrays:
    """Allocates arrays in memory up to `MEMORY_SHARE` of what is usable, and then in nameless files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bytes_left = MEMORY_SHARE * usable_memory()

    def zeros(self, shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if size_bytes <= self._bytes_left:
            self._bytes_left -= size_bytes
            return np.zeros(shape, dtype)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            return np.memmap(file, dtype, "w+", shape=shape)
