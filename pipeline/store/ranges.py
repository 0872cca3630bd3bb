"""Reading a few rows of each of many videos, as rescoring does."""

import numpy as np

from framebank.pipeline.store.blocks import runs
from framebank.pipeline.store.entries import Rows
from framebank.pipeline.store.feature import Feature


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
        shards, offsets = self._shards[parts], self._offsets[parts] + keys - self._keys[parts]
        features, start, end = np.empty((len(keys), self._feature.dim), np.float16), *np.zeros((2, len(keys)))
        shots = np.empty(len(keys), object) if labelled and self._feature.spec.shots else None
        order = np.lexsort((offsets, shards))
        for own in np.split(order, np.flatnonzero(np.diff(shards[order])) + 1) if len(keys) else ():
            shard, rows = self._feature.shards[shards[own[0]]], offsets[own]
            opens = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
            spans = rows[opens].tolist(), np.diff(opens, append=len(rows)).tolist()
            features[own] = shard.unchecked("features", *spans)
            if labelled:
                start[own], end[own] = (shard.unchecked(name, *spans)[:, 0] for name in ("start", "end"))
            if shots is not None:
                shots[own] = shard.shots_at(rows)
        return Rows(features, start, end, shots)
