"""Finding the videos that have a scene like a given one, in the store's own index.

The answer has a row for each scene: the numbers of videos, the nearest first, and -1 to fill up.
"""

import math

import numpy as np

from framebank.index.ann.files import Effort
from framebank.index.ann.searcher import BaseSearcher
from framebank.index.duplicates.neighbours import NEIGHBOURS
from framebank.pipeline.store.feature import Feature

_SCENES_AT_ONCE = 1024
_RESCORED = 64


def from_index(searcher: BaseSearcher, feature: Feature, scenes: np.ndarray) -> np.ndarray:
    """Ask the index that `framebank index` built. One more hit is asked for, since a scene finds itself."""
    effort = Effort(searcher.manifest.efforts["picture"].lists, _RESCORED, math.nan)
    found = np.full((len(scenes), NEIGHBOURS + 1), -1)
    for first in range(0, len(scenes), _SCENES_AT_ONCE):
        all_hits = searcher.indexed_hits(scenes[first : first + _SCENES_AT_ONCE], "picture", NEIGHBOURS + 1, effort)
        number_of = {video: feature.number_of(video) for video in {hit.video for hits in all_hits for hit in hits}}
        for row, hits in enumerate(all_hits, first):
            numbers = [number for hit in hits if (number := number_of[hit.video]) is not None]
            found[row, : len(numbers)] = numbers
    return found
