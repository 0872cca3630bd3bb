"""The type of a column whose cells are stored as text. docs/internals.md has the rule, "Typed columns"."""

import datetime
import json
from collections.abc import Sequence
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from framebank.pipeline.formats.metadata_cells import cell_text

TEXT = "text"
_MISSING = ["", "-", "?", "n/a", "N/A", "NA", "nan", "NaN", "null", "NULL", "None", "<NA>", "NaT"]
_DAY = r"[12]\d{3}-\d\d-\d\d"
_CLOCK = r"[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?"
_STRING = r'"([^"\\]|\\.)*"'
# A number with a leading zero, or with more digits than its type holds, is a code and stays text.
_TYPES: dict[str, tuple[pa.DataType, str]] = {
    "boolean": (pa.bool_(), "true|false|True|False|TRUE|FALSE"),
    "integer": (pa.int64(), r"0|-?[1-9]\d{0,17}"),
    "float": (pa.float64(), r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][+-]?\d\d?)?"),
    "date": (pa.date32(), _DAY),
    "time": (pa.timestamp("us"), f"{_DAY}({_CLOCK})?"),
    "utc": (pa.timestamp("us", "UTC"), rf"{_DAY}{_CLOCK}(Z|[+-]\d\d:?\d\d)"),
    "list": (pa.list_(pa.string()), rf"\[({_STRING}(, ?{_STRING})*)?\]"),
}
ALL_TYPES = tuple(_TYPES)

Cells: TypeAlias = pa.Array | pa.ChunkedArray


def fitting_types(cells: Cells, among: Sequence[str] = ALL_TYPES) -> list[str]:
    """Keep the types that all cells fit, but for nulls and marks of a missing value such as `n/a`."""
    values = pc.unique(_without_missing(cells).drop_null()) if among else cells
    # Most types fail on the first cell, which spares a pass over the column.
    return [name for name in among if _fits(values[:1], name) and _fits(values, name)]


def narrowest(fitting: Sequence[str]) -> str:
    """Choose among a column's `fitting_types`. Only a column without a value fits them all."""
    return fitting[0] if 0 < len(fitting) < len(ALL_TYPES) else TEXT


def typed(cells: Cells, name: str) -> Cells:
    """Return cells as the type with this name, which they fit."""
    if name == TEXT:
        return cells.cast(pa.string())
    values, kind = _without_missing(cells), _TYPES[name][0]
    if name == "list":
        return pa.array([text and json.loads(text) for text in values.to_pylist()], kind)
    return values.cast(kind)


def texts_of(values: Cells) -> pa.Array:
    """Return the usual way to write each value, or null. It is the same in every release of Arrow."""
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if values.type in (pa.string(), pa.large_string(), pa.bool_(), pa.int64(), pa.date32()):
        return values.cast(pa.large_string())
    return pa.array([None if value is None else _text_of(value) for value in values.to_pylist()], pa.large_string())


def _text_of(value: Any) -> str:
    return value.isoformat().replace("+00:00", "Z") if isinstance(value, datetime.datetime) else cell_text(value)


def _without_missing(cells: Cells) -> Cells:
    return pc.if_else(pc.is_in(cells, pa.array(_MISSING, cells.type)), None, cells)


def _fits(values: Cells, name: str) -> bool:
    if not pc.all(pc.match_substring_regex(values, f"^({_TYPES[name][1]})$"), min_count=0).as_py():
        return False
    try:
        typed(values, name)
    except ValueError:  # such as the 30th of February
        return False
    return True
