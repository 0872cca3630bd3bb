"""The cells of many entries as Arrow tables, with a column of strings for each of the users' columns.

A null stands where there is no cell, and an empty string where one was cleared.
"""

import json
from collections.abc import Callable, Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from framebank.pipeline.sequences import run_bounds

TEXT = pa.large_string()
_BLOCK_BYTES = 4 << 20
_LONE_SURROGATE = r"(?i)\\ud[89a-f]"


def text(value: str | None) -> pa.Scalar:
    return pa.scalar(value, TEXT)


def table_of(columns: dict[str, pa.Array], length: int) -> pa.Table:
    """Return a table that has this length even if it has no columns."""
    return pa.table(columns) if columns else pa.table({"": pa.nulls(length)}).select([])


def flags(truths: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return Arrow's truth values for NumPy. A null is false."""
    return np.array(truths.fill_null(False), bool)


def at(column: pa.Array | pa.ChunkedArray, rows: np.ndarray) -> pa.Array | pa.ChunkedArray:
    """Return the cells in these rows, and a null for -1."""
    return column.take(pa.array(rows, mask=rows < 0))


def parsed_cells(texts: pa.Array, names: Collection[str] | None = None) -> pa.Table:
    """Parse JSON objects of strings: all of their keys, or only these."""
    known = names if names is not None else json.loads(texts[0].as_py() or "{}") if len(texts) else ()
    table = _parsed(texts, dict.fromkeys(known, TEXT), "infer" if names is None else "ignore")
    # Arrow has taken a column that it was not told of for one of times.
    if any(pa.types.is_timestamp(kind) for kind in table.schema.types):
        return parsed_cells(texts, table.column_names)
    return table_of({name: table[name].cast(TEXT) for name in table.column_names}, len(texts))


def cell_generations(details: pa.Array, name: str, of_entries: np.ndarray) -> np.ndarray:
    """Return when each entry's cell in a column was set. `of_entries` serves for format 2, which has no details."""
    table = _parsed(details, {"as_of": pa.int64(), "set_at": pa.struct({name: pa.int64()})}, "ignore")
    return pc.coalesce(pc.struct_field(table["set_at"], [0]), table["as_of"], pa.array(of_entries)).to_numpy()


def newest_in(
    cells: pa.ChunkedArray, owners: np.ndarray, is_fresh: np.ndarray, set_at: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the row of each owner's newest cell, for the owners that have any.

    The rows are entries, sorted by owner and generation. An entry `is_fresh` if its cells are as new as it is. Others
    may hold older cells, so where they disagree, `set_at` is asked for the generations of the cells in some rows.
    """
    rows = np.flatnonzero(flags(cells.is_valid()))
    bounds = run_bounds(owners[rows])
    counts, newest = np.diff(bounds), rows[bounds[1:] - 1]
    newest_of_row = newest.repeat(counts)
    rivals = np.flatnonzero((rows != newest_of_row) & ~is_fresh[newest_of_row])
    rivals = rivals[flags(pc.not_equal(cells.take(rows[rivals]), cells.take(newest_of_row[rivals])))]
    if len(rivals):
        is_disputed = np.isin(newest, newest_of_row[rivals])
        rows = rows[is_disputed.repeat(counts)]
        keys = pa.table({"owner": owners[rows], "generation": set_at(rows), "text": cells.take(rows)})
        order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]).to_numpy()
        newest[is_disputed] = rows[order[np.cumsum(counts[is_disputed]) - 1]]
    return newest


def without_cleared(table: pa.Table) -> pa.Table:
    """Make the cleared cells null, and drop the columns in which no other is left."""
    columns = {}
    for name, cells in zip(table.column_names, table.columns, strict=True):
        is_cleared = pc.equal(cells, text(""))
        columns[name] = pc.if_else(is_cleared, text(None), cells) if pc.any(is_cleared).as_py() else cells
    return table_of({name: cells for name, cells in columns.items() if cells.null_count < len(cells)}, len(table))


def laid_over(upper: pa.Table, lower: pa.Table) -> pa.Table:
    """Return the cells of `upper`, and those of `lower` where it has none."""
    columns = dict(zip(lower.column_names, lower.columns, strict=True))
    for name, cells in zip(upper.column_names, upper.columns, strict=True):
        columns[name] = pc.coalesce(cells, columns[name]) if name in columns else cells
    return table_of(columns, len(lower))


def _parsed(texts: pa.Array, types: dict[str, pa.DataType], others: str) -> pa.Table:
    """Parse JSON objects. No text is an empty object."""
    schema, lengths = pa.schema(types), pc.binary_length(texts)
    if not len(texts):
        return schema.empty_table()
    texts = texts.cast(TEXT)
    if not pc.min(lengths).as_py():
        texts = pc.if_else(pc.equal(lengths, 0), text("{}"), texts)
    reading = pyarrow.json.ReadOptions(block_size=_BLOCK_BYTES + 2 * pc.max(lengths).as_py())
    parsing = pyarrow.json.ParseOptions(schema, unexpected_field_behavior=others)

    def read(objects: pa.Array) -> pa.Table:
        lines = pc.binary_join(pa.LargeListArray.from_arrays([0, len(objects)], objects), text("\n"))[0].as_buffer()
        return pyarrow.json.read_json(pa.BufferReader(lines), reading, parsing)

    if isinstance(texts, pa.ChunkedArray):
        texts = texts.combine_chunks()
    try:
        table = read(texts)
        table.validate(full=True)
    except (pa.ArrowInvalid, UnicodeError):
        # A cell that was made of a file's name may be no Unicode, which is all that Arrow holds.
        is_odd = pc.match_substring_regex(texts, _LONE_SURROGATE)
        return read(pc.replace_with_mask(texts, is_odd, pa.array(_as_unicode(texts.filter(is_odd).to_pylist()), TEXT)))
    return table


def _as_unicode(objects: Iterable[str]) -> list[bytes]:
    return [json.dumps(json.loads(one), ensure_ascii=False).encode(errors="replace") for one in objects]
