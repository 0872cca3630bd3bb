"""The ids of some videos' shots, read without any vector."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from framebank.pipeline.sequences import run_bounds
from framebank.pipeline.store.blocks import runs
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.shard import Shard
from framebank.pipeline.store.store import Store


def shots_by_video(store: Store, origins: np.ndarray) -> dict[str, list[str]]:
    """Return the shots that any feature has of the videos with these origins."""
    shots = defaultdict[str, dict[str, None]](dict)
    if len(origins):
        for feature in (feature for feature in store.video_features() if feature.spec.shots):
            for video, shot in _shots_in(feature, origins):
                shots[video][shot] = None
    return {video: list(of_video) for video, of_video in shots.items()}


def _shots_in(feature: Feature, origins: np.ndarray) -> Iterator[tuple[str, str]]:
    """Yield the ids of these videos and of each of their shots. A shot may come more than once."""
    numbers = feature.numbers_of_origins(origins)
    numbers = numbers[numbers >= 0]
    videos = np.array(feature.ids_of(numbers), object)
    try:
        for shard, of_video, shots in shots_by_shard(feature, numbers):
            pairs = zip(videos[of_video], shard.texts("shot_ids")[shots], strict=True)
            yield from (pair for pair in pairs if pair[0])
    except FileNotFoundError:  # a compaction has replaced a shard
        yield from _shots_in(feature.reopened(), origins)


def shots_by_shard(feature: Feature, numbers: np.ndarray) -> Iterator[tuple[Shard, np.ndarray, np.ndarray]]:
    """Yield shards with, for each shot of these videos, its video's place in `numbers` and its own in `shot_ids`.

    A shot comes once for each chunk that has rows of it. A compacted shard raises FileNotFoundError.
    """
    order = np.argsort(feature.first_entries[numbers])
    counts = np.diff(feature.catalogue.bounds)[numbers[order]]
    positions = feature.catalogue.chunks[runs(feature.catalogue.bounds[numbers[order]], counts)]
    videos, shards = order.repeat(counts), feature.shard_bounds.searchsorted(positions, "right") - 1
    bounds = run_bounds(shards)
    for span in map(slice, bounds[:-1], bounds[1:]):
        shard, entries = feature.shards[shards[span][0]], feature.entries[positions[span]]
        of_row = shard.shot_of_row[runs(entries["offset"], entries["count"].astype(np.int64))]
        chunks = np.arange(len(entries)).repeat(entries["count"])
        firsts = run_bounds(chunks, of_row)[:-1]
        yield shard, videos[span][chunks[firsts]], of_row[firsts]
