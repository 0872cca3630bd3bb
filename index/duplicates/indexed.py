"""Finding the videos that have a scene like a given one, in the store's own index.

The answer has a row for each scene: the numbers of videos, the nearest first, padded with -1.
"""

import numpy as np

from framebank.index.ann import costs
from framebank.index.ann.searcher import BaseSearcher
from framebank.index.duplicates.scenes import NEIGHBOURS
from framebank.index.scoring.rule import Rule
from framebank.pipeline.store.feature import Feature

_SCENES_AT_ONCE = 1024
# A scene finds itself too.
_TOP = NEIGHBOURS + 1


def from_index(searcher: BaseSearcher, feature: Feature, scenes: np.ndarray) -> np.ndarray:
    """Search the videos of the index that `framebank index` built, by the faster way."""
    description, found = searcher.description, np.full((len(scenes), _TOP), -1)
    for first in range(0, len(scenes), _SCENES_AT_ONCE):
        queries = scenes[first : first + _SCENES_AT_ONCE]
        work = costs.Work(len(queries), _TOP, 1.0, feature.dim, is_long_lived=True)
        parameters = costs.chosen_parameters(description, "picture", work, is_loaded=True)
        searcher, results = searcher.best_despite_compaction(queries, Rule(description.pool), _TOP, parameters)
        for row, matches in enumerate(results, first):
            numbers = feature.numbers_of_ids(matches.video_digests[np.argsort(-matches.scores)[:_TOP]])
            found[row, : len(numbers)] = numbers
    return found
