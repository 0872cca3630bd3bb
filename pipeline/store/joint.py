"""Reading several features of one model and one set of weights as one. What is stored stays apart."""

import functools
from collections.abc import Sequence

import numpy as np

from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import ENTRY, digest

# A kind of entry that the catalogue passes over.
_HIDDEN = 255


class JointFeature(Feature):
    """The videos of several features, its *constituents*, each video once. It is for reading only.

    It has the `folder` and `spec` of the first constituent, and so shares that feature's index and derived data.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        self._constituents = list(features)
        self.name = joint_name([feature.name for feature in features])
        self.folder, self.spec, self.dim = features[0].folder, features[0].spec, features[0].dim
        self.shards = [shard for feature in features for shard in feature.shards]
        self.shard_bounds = bounds_of(np.array([len(shard.entries) for shard in self.shards], np.int64))
        self.entries = np.concatenate([feature.entries.view(np.uint8) for feature in features]).view(ENTRY)
        self.entries["kind"][~np.concatenate(_entries_that_count(features))] = _HIDDEN
        self._successor = None
        self._indexes = {}

    @property
    def constituents(self) -> list[Feature]:
        return self._constituents

    def reopened(self) -> Feature:
        return JointFeature([feature.reopened() for feature in self.constituents])

    def is_current(self) -> bool:
        return all(feature.is_current() for feature in self.constituents)

    @functools.cached_property
    def generations(self) -> np.ndarray:
        """A job gives a video one generation in all features, so a digest of the feature's name is mixed in."""
        # The first constituent keeps its generations, so that its index still fits.
        marks = np.array([0, *(digest(feature.name) for feature in self.constituents[1:])])
        ends = np.cumsum([len(feature.entries) for feature in self.constituents])
        feature_of_video = ends.searchsorted(self.first_entries, "right")
        return self.entries["generation"][self.first_entries] ^ marks[feature_of_video]


def joint_name(names: Sequence[str]) -> str:
    """Return a name such as `clip-vit-b32@1fps-imported+1fps` for features whose names agree up to the `@`."""
    return "+".join([names[0], *(name.partition("@")[2] for name in names[1:])])


def constituent_names(name: str) -> list[str]:
    """Return the names that `joint_name` was given."""
    model, _, samplings = name.partition("@")
    return [f"{model}@{sampling}" for sampling in samplings.split("+")]


def _entries_that_count(features: Sequence[Feature]) -> list[np.ndarray]:
    """Return for each feature a mask of the entries of those videos whose best copy is in that feature.

    Extracted rows go before imported ones, known times before unknown ones, and full precision before int8. After
    that the copy with the most rows is the best.
    """
    sizes, names = [len(feature) for feature in features], [feature.name for feature in features]
    ids = np.concatenate([feature.id_digests() for feature in features])
    least_to_most_decisive = (
        np.repeat(np.argsort(np.argsort(names)), sizes),
        -np.concatenate([feature.row_counts for feature in features]),
        np.repeat([feature.spec.int8 for feature in features], sizes),
        np.concatenate([np.isnan(feature.entries["duration"][feature.first_entries]) for feature in features]),
        np.repeat([feature.spec.imported for feature in features], sizes),
    )
    by_id = np.argsort(ids)
    is_repeated = np.diff(ids[by_id]) == 0
    # Most videos are in one feature only, and are spared the slower sort by all keys.
    copies = np.union1d(by_id[:-1][is_repeated], by_id[1:][is_repeated])
    copies = copies[np.lexsort([key[copies] for key in (*least_to_most_decisive, ids)])]
    is_best = np.ones(len(ids), bool)
    is_best[copies[1:][np.diff(ids[copies]) == 0]] = False

    marks = []
    for feature, is_kept in zip(features, np.split(is_best, np.cumsum(sizes)[:-1]), strict=True):
        catalogue, counts = feature.catalogue, np.zeros(len(feature.entries), bool)
        counts[catalogue.chunks[np.repeat(is_kept, np.diff(catalogue.bounds))]] = True
        counts[catalogue.locations[is_kept]] = True
        marks.append(counts)
    return marks
