"""Choosing among a job's sources by their metadata."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from framebank.pipeline.filters.conditions import Filter, Row
from framebank.pipeline.planning.source_metadata import cells_of, line_of
from framebank.pipeline.planning.stored_videos import StoredVideos
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.decisions.corrections import Columns, apply, newest_cells
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of


class MetadataFilter:
    """Tests a source by its video's stored columns, as the source's cells will change them."""

    def __init__(self, tests: Filter, store: Store, sources: Iterable[Source]) -> None:
        self._metadata, self._videos = Metadata(store), StoredVideos(store.extracted_features)
        self._generation = store.new_generation()
        names: set[str] = set()

        def source_rows() -> Iterator[Row]:
            for source in sources:
                names.add(name := _name_of(source))
                yield name, self._columns_of(source)

        # The stored videos count towards the columns' types.
        rows, holder = itertools.chain(self._metadata, source_rows()), f"{store.path}, with the sources"
        self._passes = tests.bind(rows, holder, self._metadata.column_names, names).by_name()

    def __call__(self, source: Source) -> bool:
        return self._passes(_name_of(source))

    def _columns_of(self, source: Source) -> Columns:
        if not self._metadata:
            return cells_of(source)
        if known := self._videos.recognise(source):
            video, origin = known.identity.id, known.identity.origin
            (numbers,) = self._metadata.entries_of(np.array([origin]), digests_of([video]))
        else:
            # An imported video with the id may be this one. An extracted one would have been recognised.
            video, origin = source.ids()[0], 0
            numbers = [] if any(self._videos.with_id(video)) else self._metadata.entries_of_ids([video])[0]
        (histories,) = self._metadata.histories([numbers])
        changed = apply(line_of(source, video, origin, self._generation), histories).changed
        stored = {name: cell.text for name, cell in newest_cells(histories).items()}
        return dict.fromkeys(source.metadata or (), "") | stored | changed


def _name_of(source: Source) -> str:
    return f"{source.path} (row {source.line} of {source.listed_in})" if source.line else source.path
