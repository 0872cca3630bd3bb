"""Reading a store as its next writer would leave it, without writing to it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from framebank.pipeline.store.backends.paths import LocalPath, StorePath
from framebank.pipeline.store.backends.untouched import Overlay, WouldChange, read_only
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.unfinished_writes import settle


@contextmanager
def settled_view(path: StorePath, may_be_absent: bool = False) -> Iterator[Store]:
    """Yield a snapshot in which old formats are migrated, removals finished and ids settled.

    The shards that this takes are written to a temporary folder.
    """
    store, is_settled = Store(read_only(path), create=may_be_absent), False
    # Rows go first, so that the snapshot has the columns and the removals that were committed before them.
    list(store.video_features())
    with suppress(WouldChange):
        settle(store)
        is_settled = True
    if is_settled:
        yield store
        return
    with tempfile.TemporaryDirectory(prefix="framebank-") as scratch:
        settle(overlaid := _OverlaidStore(store, LocalPath(scratch)))
        yield overlaid


class _OverlaidStore(Store):
    """A store that writes elsewhere, and reads through the shards that are open already."""

    def __init__(self, store: Store, scratch: LocalPath) -> None:
        super().__init__(Overlay(store.path, scratch), uses_header_cache=False)
        self._features = {f.name: Feature(self.path / f.name, f.spec, f.shards) for f in store.all_features}
