"""Reading a few rows of each of many videos, as rescoring does."""

import itertools

import numpy as np

from framebank.pipeline.store.blocks import runs
from framebank.pipeline.store.entries import Rows
from framebank.pipeline.store.feature import Feature

_LOW_BITS = (1 << 32) - 1


class Ranges:
    def __init__(self, feature: Feature) -> None:
        self._feature = feature
        parts, entries = feature.catalogue.parts, feature.entries
        videos = np.repeat(np.arange(len(feature)), np.diff(feature.catalogue.bounds))
        self._keys = (videos << 32) + entries["first_row"][parts]
        self._shards = (feature.shard_bounds.searchsorted(parts, "right") - 1).astype(np.int32)
        self._offsets = entries["offset"][parts]

    def read(self, videos: np.ndarray, firsts: np.ndarray, counts: np.ndarray, labelled: bool) -> Rows:
        """Not checked against checksums. Unless `labelled`, their times are zeros and they have no shots.

        Raises FileNotFoundError once a compaction has replaced a shard.
        """
        keys = runs((videos.astype(np.int64) << 32) + firsts, counts)
        parts = self._keys.searchsorted(keys, "right") - 1
        places = (self._shards[parts].astype(np.int64) << 32) + self._offsets[parts] + keys - self._keys[parts]
        order = np.argsort(places)
        places = places[order]
        opens = np.flatnonzero(np.diff(places, prepend=-2) != 1)
        spans = np.c_[places[opens] & _LOW_BITS, np.diff(opens, append=len(places))].tolist()
        numbers, first_spans = np.unique(places[opens] >> 32, return_index=True)
        shards = [self._feature.shards[number] for number in numbers.tolist()]
        datasets = ("features", "start", "end") if labelled else ("features",)
        own_spans = itertools.pairwise([*first_spans.tolist(), len(spans)])
        read = [shard.unchecked(datasets, spans[slice(*own)]) for shard, own in zip(shards, own_spans, strict=True)]

        back, (features, *times) = np.argsort(order), map(b"".join, zip(*read, strict=True))
        start, end = (np.frombuffer(own, "<f8")[back] for own in times) if labelled else np.zeros((2, len(keys)))
        shots = None
        if labelled and self._feature.spec.shots:
            rows = np.split(places & _LOW_BITS, opens[first_spans[1:]])
            shots = np.concatenate([shard.shots_at(own) for shard, own in zip(shards, rows, strict=True)])[back]
        return Rows(np.frombuffer(features, "<f2").reshape(len(keys), -1)[back], start, end, shots)
