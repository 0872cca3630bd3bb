"""The columns of a dataset's items, as values that torch can batch."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framebank.pipeline.filters.conditions import cell_of, require_column
from framebank.pipeline.formats.typed_cells import fitting_types, narrowest, typed
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of, origins_of

_HIGHEST_EXACT_FLOAT = 2**53


def column_values(
    store: Store, names: Sequence[str], units: Sequence[tuple[str, str]], are_shots: bool
) -> list[np.ndarray]:
    """Return for each named column a value for each unit, which is given as its id and its video's id."""
    if not names:
        return []
    metadata = Metadata(store)
    whole = _tables_of_store(store, metadata, are_shots)
    known = {name: name for table in whole for name in table.column_names}
    for name in names:
        require_column(name, known, store.path)
    spellings = [cell_of(known, name) for name in names]
    id_digests = digests_of(video for _, video in units)
    origins = origins_of(store, id_digests)
    if are_shots:
        table = metadata.table_of_shots(origins, id_digests, digests_of(shot for shot, _ in units), spellings)
    else:
        table = metadata.table(origins, id_digests, spellings)
    columns = []
    for name in spellings:
        all_cells = pa.chunked_array([chunk for part in whole for chunk in _cells(part, name).chunks])
        columns.append(_values(_cells(table, name), narrowest(fitting_types(all_cells))))
    return columns


def _tables_of_store(store: Store, metadata: Metadata, with_shots: bool) -> list[pa.Table]:
    """Return the cells of all stored videos and, `with_shots`, those of their shots."""
    id_digests = np.unique(np.concatenate([feature.id_digests() for feature in store.video_features()]))
    origins = origins_of(store, id_digests)
    tables = [metadata.table(origins, id_digests)]
    if with_shots and metadata.has_shots:
        shots = metadata.feature.entries[metadata.feature.first_entries[metadata.shots_with_cells(origins)[1]]]
        tables.append(metadata.table(shots["claimed"], shots["id_digest"]))
    return tables


def _cells(table: pa.Table, name: str) -> pa.ChunkedArray:
    return table[name] if name in table.column_names else pa.chunked_array([pa.nulls(len(table), pa.large_string())])


def _values(cells: pa.ChunkedArray, type_name: str) -> np.ndarray:
    """Return numbers and truths as such, or as floats with NaN if a cell is missing, and anything else as text."""
    if type_name in ("boolean", "integer", "float"):
        values = typed(cells, type_name)
        if not values.null_count:
            return values.to_numpy()
        if type_name != "integer" or (pc.max(pc.abs(values)).as_py() or 0) <= _HIGHEST_EXACT_FLOAT:
            return values.cast(pa.float64()).to_numpy()
    return cells.fill_null("").to_numpy().astype(np.dtypes.StringDType())
