"""The job that compacts a store."""

from framebank.options.definition import takes
from framebank.options.stores import CompactOptions
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.compaction import merge_shards
from framebank.pipeline.store.upkeep.leftovers import free_leftovers
from framebank.pipeline.store.upkeep.unfinished_writes import settle


@takes(CompactOptions, StorePath=StorePath)
def compact(options: CompactOptions) -> tuple[int, int]:
    """Merge small shards, and free what removed and replaced videos and deleted features have left.

    Returns the number of shards before and after.
    """
    model = options.model
    opened = Store(options.store)
    if model is None:
        settle(opened)
        free_leftovers(opened.path)
    features = [opened.records_named(model) or opened.feature(model)] if model else opened.all_features
    compacted = merge_shards(features)
    return sum(len(feature.shards) for feature in features), sum(len(feature.shards) for feature in compacted)
