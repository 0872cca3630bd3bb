"""Choosing among sources by their metadata."""

import itertools
from collections.abc import Iterable

from framebank.pipeline.formats.conditions import Filter
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.metadata import Metadata
from framebank.pipeline.store.store import Store


class MetadataFilter:
    """Tests a source's own columns, and for the rest those that the store has under its id."""

    def __init__(self, tests: Filter, store: Store, sources: Iterable[Source]) -> None:
        self._stored = Metadata(store)
        rows = itertools.chain(self._stored, ((source.path, source.metadata or {}) for source in sources))
        self._passes = tests.bind(rows, f"{store.path}, with the sources", self._stored.column_names)

    def __call__(self, source: Source) -> bool:
        names, columns = source.ids(), source.metadata or {}
        if self._stored:
            # Of `x.mkv` and `x.mp4`, the one that has kept its extension must not take the other's columns.
            columns = next(filter(None, self._stored.of(reversed(names))), {}) | columns
        return self._passes(columns)
