"""Choosing among a job's sources by their metadata."""

import itertools
from collections.abc import Iterable

import numpy as np

from framebank.pipeline.formats.conditions import Filter
from framebank.pipeline.sources.source import Source
from framebank.pipeline.steps.gathering import cells_of, line_of
from framebank.pipeline.steps.identities import StoredVideos
from framebank.pipeline.store.corrections import apply, newest_cells
from framebank.pipeline.store.metadata import Metadata
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.videos import digests_of


class MetadataFilter:
    """Tests the columns that a source's video will have once the job has stored the source's own."""

    def __init__(self, tests: Filter, store: Store, sources: Iterable[Source]) -> None:
        self._metadata, self._videos = Metadata(store), StoredVideos(store.extracted_features)
        self._generation = store.new_generation()
        rows = itertools.chain(self._metadata, ((source.path, cells_of(source)) for source in sources))
        self._passes = tests.bind(rows, f"{store.path}, with the sources", self._metadata.column_names)

    def __call__(self, source: Source) -> bool:
        if not self._metadata:
            return self._passes(cells_of(source))
        if known := self._videos.recognise(source):
            video, origin = known.identity.id, known.identity.origin
            (numbers,) = self._metadata.entries_of(np.array([origin]), digests_of([video]))
        else:
            # An imported video with the id may be this one. An extracted one is not, or it had been recognised.
            video, origin = source.ids()[0], 0
            numbers = [] if any(self._videos.with_id(video)) else self._metadata.entries_of_ids([video])[0]
        histories = self._metadata.histories(numbers)
        changed = apply(line_of(source, video, origin, self._generation), histories).changed
        return self._passes({name: cell.text for name, cell in newest_cells(histories).items()} | changed)
