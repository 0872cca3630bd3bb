"""The ids of some videos' shots, read without any vector."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from framebank.pipeline.sequences import run_bounds
from framebank.pipeline.store.blocks import runs
from framebank.pipeline.store.feature import Feature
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
    numbers = feature.sorted_by_disk_position(numbers[numbers >= 0])
    counts = np.diff(feature.catalogue.bounds)[numbers]
    positions = feature.catalogue.chunks[runs(feature.catalogue.bounds[numbers], counts)]
    videos = np.array(feature.ids_of(numbers), object).repeat(counts)
    shards = feature.shard_bounds.searchsorted(positions, "right") - 1
    bounds = run_bounds(shards)
    try:
        for span in map(slice, bounds[:-1], bounds[1:]):
            shard, entries = feature.shards[shards[span][0]], feature.entries[positions[span]]
            of_row = shard.shot_of_row[runs(entries["offset"], entries["count"].astype(np.int64))]
            chunks = np.arange(len(entries)).repeat(entries["count"])
            firsts = run_bounds(chunks, of_row)[:-1]
            pairs = zip(videos[span][chunks[firsts]], shard.texts("shot_ids")[of_row[firsts]], strict=True)
            yield from (pair for pair in pairs if pair[0])
    except FileNotFoundError:  # a compaction has replaced a shard
        yield from _shots_in(feature.reopened(), origins)
