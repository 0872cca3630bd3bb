"""A store that has very many videos, for timing a rerun over them."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.format.entries import Entry, FileState, Identity, Kind, Rows, digest
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.store import Store


def store_as_extracted(
    store: Path, sources: Sequence[Source], state_of: Callable[[Source], FileState], per_shard: int
) -> None:
    """Add a row of zeros for each source to the store's feature. A rerun looks only at entries, and decodes nothing."""
    feature = Store(store).feature()
    rows = Rows(np.zeros((1, feature.dim), np.float16), np.zeros(1), np.ones(1))

    def entry(source: Source) -> Entry:
        identity = Identity(source.ids()[0], digest(source.path), 1)
        return Entry(Kind.ROWS, 1, identity, source.path, state=state_of(source), rows=rows, total_rows=1)

    for first in range(0, len(sources), per_shard):
        write_shard(feature.folder, feature.spec, list(map(entry, sources[first : first + per_shard])), "benchmark")
