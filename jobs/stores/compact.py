"""The job that compacts a store."""

from typing import Any

from framebank.index.words.upkeep import purge_words
from framebank.options.definition import takes
from framebank.options.stores import CompactOptions
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.changes import end_run
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.listing import DERIVED, new_run_name
from framebank.pipeline.store.sizes import bytes_below
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.compaction import merge_shards
from framebank.pipeline.store.upkeep.leftovers import free_leftovers
from framebank.pipeline.store.upkeep.unfinished_writes import settle


class Compacted(tuple[int, int]):
    """The number of shards before and after `compact`."""

    run: str
    changed: bool
    bytes: tuple[int, int]
    """The size before and after: of the store with what is derived from it, or of the one feature."""

    def summary(self) -> str:
        """Return the line that the command prints at its end."""
        before, after = (f"{size / 1e6:,.1f} MB" for size in self.bytes)
        return f"{self[0]} shards are now {self[1]}; {before} are now {after}"

    def as_json(self) -> dict[str, Any]:
        """Return what the command prints as JSON."""
        counts = {"shards_before": self[0], "shards_after": self[1]}
        sizes = {"bytes_before": self.bytes[0], "bytes_after": self.bytes[1]}
        return {"run": self.run, "changed": self.changed, "failed": [], **counts, **sizes}


@takes(CompactOptions, StorePath=StorePath)
def compact(options: CompactOptions) -> Compacted:
    """Merge small shards, and free what removed and replaced videos and deleted features have left.

    Returns the number of shards before and after.
    """
    model, opened, run = options.model, Store(options.store), new_run_name()
    only = [opened.records_named(model) or opened.feature(model)] if model else None
    shards_before, bytes_before = _shard_paths(only or opened.all_features), _size(opened, only)
    has_freed = False
    if only is None:
        has_freed = any((opened.path / name).as_listed().is_dir() for name in opened.retired)
        settle(opened)
        has_freed |= free_leftovers(opened.path) > 0
    shards_after = _shard_paths(merge_shards(only or opened.all_features))
    opened.refresh()
    has_freed |= purge_words(opened)
    compacted = Compacted((len(shards_before), len(shards_after)))
    compacted.run, compacted.bytes = run, (bytes_before, _size(opened, only))
    compacted.changed = has_freed or shards_after != shards_before
    end_run(opened, run)
    return compacted


def _shard_paths(features: list[Feature]) -> set[StorePath]:
    return {shard.path for feature in features for shard in feature.shards}


def _size(store: Store, only: list[Feature] | None) -> int:
    names = [feature.name for feature in only] if only else [*store.all_labels, *store.retired, DERIVED]
    return sum(bytes_below(store.path.as_listed() / name) for name in names)
