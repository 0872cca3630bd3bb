"""The job that compacts a store."""

from framebank.pipeline.store.backends.paths import StorePath, StrPath
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.compaction import merge_shards
from framebank.pipeline.store.upkeep.leftovers import free_leftovers
from framebank.pipeline.store.upkeep.settling import settle


def compact(store: StrPath | StorePath, *, model: str | None = None) -> tuple[int, int]:
    """Merge small shards, and free what removed and replaced videos and deleted features have left.

    Returns the number of shards before and after.
    """
    opened = Store(store)
    if model is None:
        settle(opened)
        free_leftovers(opened.path)
    features = [opened.records_named(model) or opened.feature(model)] if model else opened.all_features
    compacted = merge_shards(features)
    return sum(len(feature.shards) for feature in features), sum(len(feature.shards) for feature in compacted)
