"""The columns of a Parquet export: each in its type, and in the description whatever a type or a shot would hide."""

import json
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framebank.pipeline.exchange.description import PARQUET_COLUMNS, Description
from framebank.pipeline.formats.typed_cells import ALL_TYPES, TEXT, fitting_types, narrowest, texts_of, typed
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.changes import Since
from framebank.pipeline.store.decisions import cell_tables
from framebank.pipeline.store.decisions.corrections import paired
from framebank.pipeline.store.decisions.metadata import Metadata, headings_beside, shot_origins
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.store import RUNS, Store
from framebank.pipeline.store.video_ids import digests_of, origins_of

_TYPES_SUFFIX = ".types"
_PATH = "path"


class StoreTypes:
    """The types that all cells of each column fit, for the columns `of_videos` and `of_shots`."""

    def __init__(self, store: Store, from_last_run: bool) -> None:
        """`from_last_run` starts from what the latest export has saved, so that only newer cells need be read."""
        self._store, self._since = store, None
        self.of_videos: dict[str, list[str]] = {}
        self.of_shots: dict[str, list[str]] = {}
        folder = store.path / RUNS
        if from_last_run and (saved := [name for name in folder.names() if name.endswith(_TYPES_SUFFIX)]):
            with suppress(FileNotFoundError, ValueError):
                content = json.loads((folder / max(saved)).read_bytes())
                self.of_videos, self.of_shots = content["videos"], content["shots"]
                self._since = Since(content["earliest_ns"], np.array(content["seen"], np.int64))

    def take_in(self, cells: pa.Table, are_of_shots: bool = False) -> None:
        known = self.of_shots if are_of_shots else self.of_videos
        for name, column in zip(cells.column_names, cells.columns, strict=True):
            known[name] = fitting_types(column, known.get(name, ALL_TYPES))

    def take_in_store(self, but: np.ndarray) -> None:
        """Read the cells that are not known yet, except for the videos with the origins in `but`."""
        metadata = Metadata(self._store)
        positions, entries = np.sort(metadata.feature.first_entries), metadata.feature.entries
        positions = positions[self._since.are_new(metadata.feature)[positions]] if self._since else positions
        origins, id_digests, stamps = (entries[field][positions] for field in ("claimed", "id_digest", "stamp"))
        if (are_of_format_2 := origins == 0).any():
            origins[are_of_format_2] = origins_of(self._store, id_digests[are_of_format_2])
        is_unread = positions_in(np.sort(but), origins) < 0
        for are_of_shots in (False, True):
            if len(found := np.flatnonzero(is_unread & ((stamps != 0) == are_of_shots))):
                found = found[np.sort(np.unique(origins[found], return_index=True)[1])]
                self.take_in(metadata.table_with_cleared(origins[found], id_digests[found]), are_of_shots)

    def of(self, name: str, with_shots: bool) -> str:
        """Return the name of a column's type."""
        of_shots = self.of_shots.get(name, ALL_TYPES) if with_shots else ALL_TYPES
        return narrowest([kind for kind in self.of_videos.get(name, ALL_TYPES) if kind in of_shots])

    def save(self, run: str) -> None:
        """Save the types for a run that has ended on this snapshot of the store."""
        since = Since.parse(self._store, run)
        content = {
            "videos": self.of_videos,
            "shots": self.of_shots,
            "earliest_ns": since.earliest_ns,
            "seen": since.seen.tolist(),
        }
        (self._store.path / RUNS / (run + _TYPES_SUFFIX)).publish(json.dumps(content).encode())


class ExportedColumns:
    """The typed cells of an export's videos and shots. `description` has what `import` needs to get the texts back."""

    def __init__(
        self,
        store: Store,
        feature: Feature,
        numbers: np.ndarray,
        units: set[str] | None,
        types: StoreTypes,
        names: Iterable[str] | None = (),
        with_paths: bool = False,
    ) -> None:
        """The columns are `names` and those that these videos have or, with None, all of the store."""
        metadata, numbers = Metadata(store), feature.sorted_by_disk_position(numbers)
        id_digests = feature.id_digests()[numbers]
        # A head's embeddings have origins of their own.
        is_stored = feature.name in store.all_labels and store[feature.name] is feature
        origins = feature.origins[numbers] if is_stored else origins_of(store, id_digests)
        of_videos = metadata.table_with_cleared(origins, id_digests)
        shots, video_of_shot = _shots_with_cells(metadata, feature, numbers, origins, units)
        shot_digests = digests_of(shots)
        of_shots = metadata.table_with_cleared(shot_origins(origins[video_of_shot], shot_digests), shot_digests)
        types.take_in(of_videos)
        types.take_in(of_shots, are_of_shots=True)
        types.take_in_store(but=origins)
        if names is None:
            names = [*types.of_videos, *(types.of_shots if feature.spec.shots else ())]
        self.names = list(dict.fromkeys([*names, *of_videos.column_names, *of_shots.column_names]))
        headings = headings_beside([*PARQUET_COLUMNS, *[_PATH] * with_paths], self.names)

        self._videos, self._shots = _Places(id_digests), _Places(paired(id_digests[video_of_shot], shot_digests))
        self._columns = {_PATH: _paths(feature, numbers)} if with_paths else {}
        self._own: dict[str, tuple[pa.Array, np.ndarray]] = {}
        found: Description = {"columns": dict(zip(headings, self.names, strict=True)), "paths": with_paths}
        found |= {"cleared": {}, "texts": {}, "shot_cells": {}}
        for heading, name in found["columns"].items():
            kind, cells, own = types.of(name, feature.spec.shots), _column(of_videos, name), _column(of_shots, name)
            self._columns[heading] = typed(_without_cleared(cells), kind)
            is_cleared = cell_tables.flags(pc.equal(cells, ""))
            is_hidden = np.zeros(len(numbers), bool)
            if kind != TEXT:
                is_hidden = cell_tables.flags(pc.not_equal(texts_of(self._columns[heading]).fill_null(""), cells))
            if len(with_own := np.flatnonzero(cell_tables.flags(pc.not_equal(own, "")))):
                self._own[heading] = typed(_without_cleared(own), kind), np.isin(np.arange(len(own) + 1), with_own)
                is_hidden[video_of_shot[with_own]] = True
                by_video = found["shot_cells"].setdefault(name, {})
                videos, texts = feature.ids_of(numbers[video_of_shot[with_own]]), own.take(with_own).to_pylist()
                for n, video, text in zip(with_own.tolist(), videos, texts, strict=True):
                    by_video.setdefault(video, {})[shots[n]] = text
            if is_cleared.any():
                found["cleared"][name] = feature.ids_of(numbers[is_cleared])
            if is_hidden.any():
                texts = cells.filter(is_hidden).to_pylist()
                found["texts"][name] = dict(zip(feature.ids_of(numbers[is_hidden]), texts, strict=True))
        self.description = {key: value for key, value in found.items() if value}

    @property
    def fields(self) -> dict[str, pa.DataType]:
        return {heading: values.type for heading, values in self._columns.items()}

    def of_units(self, block: Block) -> list[pa.Array]:
        """Return each column's values for the videos or shots of a block."""
        if not self._columns:
            return []
        id_digests = digests_of(block.videos)
        videos = self._videos.of(id_digests)
        shots = self._shots.of(paired(id_digests, digests_of(block.ids))) if self._own else videos
        found = {heading: cell_tables.at(values, videos) for heading, values in self._columns.items()}
        for heading, (values, has_own) in self._own.items():
            found[heading] = pc.if_else(has_own[shots], cell_tables.at(values, shots), found[heading])
        return list(found.values())


class _Places:
    """Finds where keys are in an array, or gives -1."""

    def __init__(self, keys: np.ndarray) -> None:
        order = np.argsort(keys)
        self._keys, self._places = keys[order], np.append(order, -1)

    def of(self, keys: np.ndarray) -> np.ndarray:
        return self._places[positions_in(self._keys, keys)]


def _shots_with_cells(
    metadata: Metadata, feature: Feature, numbers: np.ndarray, origins: np.ndarray, units: set[str] | None
) -> tuple[list[str], np.ndarray]:
    """Return the exported shots of the videos in which any has cells, and each one's video as a place in `numbers`."""
    shots, videos = list[str](), list[str]()
    if feature.spec.shots and metadata.has_shots:
        for block in feature.blocks_of(numbers[np.unique(metadata.shots_with_cells(origins)[0])]):
            for shot, video in zip(block.ids, block.videos, strict=True):
                if units is None or shot in units or video in units:
                    shots.append(shot)
                    videos.append(video)
    return shots, _Places(feature.id_digests()[numbers] if shots else numbers[:0]).of(digests_of(videos))


def _column(table: pa.Table, name: str) -> pa.Array:
    return table[name].combine_chunks() if name in table.column_names else pa.nulls(len(table), cell_tables.TEXT)


def _without_cleared(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _paths(feature: Feature, numbers: np.ndarray) -> pa.Array:
    """Return where each video's file is, or null if its rows were imported."""
    positions = feature.catalogue.locations[numbers]
    has_place = feature.entries["stamp"][positions] != 0
    return pc.if_else(has_place, feature.text_array("sources", positions), None).cast(pa.string())
