"""A list of videos: a line for each of some videos or shots, and the files that it is written as."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NotRequired, TypedDict, cast, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framebank.pipeline.formats.headings import listed_heading
from framebank.pipeline.store.decisions.removals import StandingRemoval
from framebank.pipeline.store.format.entries import WHOLE, all_to_bytes

_LINES_AT_ONCE = 16384
_SEPARATORS = {"csv": ",", "tsv": "\t"}
FORMATS = (*_SEPARATORS, "json", "jsonl", "parquet")
_MADE_BY = {b"made_by": b"framebank list"}


class Listed(TypedDict):
    """A video or a shot in a list."""

    id: str
    video: str
    path: str | None
    """None if the rows were imported, and no job has met the file since."""
    duration: float | None
    added: str | None
    features: list[str]
    start: NotRequired[float | None]
    end: NotRequired[float | None]
    removed: NotRequired[str]
    removed_from: NotRequired[str]
    """`store`, `shot`, or the one feature that the video was removed from."""
    metadata: dict[str, str]


def as_times(nanoseconds: np.ndarray) -> pa.Array:
    """Return generations as times, to the second."""
    return pa.array(nanoseconds // 10**9, pa.timestamp("s", "UTC"))


def as_seconds(seconds: np.ndarray) -> pa.Array:
    """Return seconds to the microsecond, and null where they are unknown."""
    return pa.array(seconds.round(6), pa.float64(), mask=~np.isfinite(seconds))


def as_clips(start: np.ndarray, end: np.ndarray) -> dict[str, pa.Array]:
    """Return the `start` and `end` of the videos that are clips of their files, with every digit, if any is."""
    is_clip = (start != WHOLE[0]) | (end != WHOLE[1])
    return {"start": pa.array(start, mask=~is_clip), "end": pa.array(end, mask=np.isinf(end))} if is_clip.any() else {}


@dataclass(frozen=True, eq=False)
class VideoList(Sequence[Listed]):
    """A sequence of dicts, as in the JSON. They are made from Arrow arrays when they are asked for."""

    lines: dict[str, pa.Array]
    """The list's own fields."""
    columns: pa.Table
    """The users' columns, as text."""
    unsure: Sequence[str] = ()
    """In a list of missing files, the ids that it leaves out because their files may only be out of reach."""

    @classmethod
    def of_removals(cls, removals: Sequence[StandingRemoval]) -> "VideoList":
        """List removals. With `restore`, the list is a manifest of the videos that are to come back."""
        nothing = np.full(len(removals), np.nan)

        def texts(field: str) -> pa.Array:
            return pa.array(all_to_bytes(getattr(r, field) for r in removals), pa.large_binary()).view(
                pa.large_string()
            )

        lines = {name: texts(name) for name in ("id", "video", "path")}
        lines["path"] = pc.if_else(pc.equal(lines["path"], ""), None, lines["path"])
        lines |= {"duration": as_seconds(nothing), "added": pa.nulls(len(removals), pa.timestamp("s", "UTC"))}
        lines["features"] = pa.array([[]] * len(removals), pa.list_(pa.string()))
        lines |= as_clips(*np.array([removal.clip for removal in removals]).reshape(-1, 2).T)
        lines["removed"] = as_times(np.array([removal.removed_ns for removal in removals], np.int64))
        return cls(lines | {"removed_from": texts("scope")}, pa.table({}))

    def __len__(self) -> int:
        return len(self.lines["id"])

    @overload
    def __getitem__(self, which: int) -> Listed: ...

    @overload
    def __getitem__(self, which: slice) -> "VideoList": ...

    def __getitem__(self, which: int | slice) -> "Listed | VideoList":
        positions = range(len(self))[which]
        if isinstance(positions, int):
            return next(iter(self.take(np.array([positions]))))
        return self.take(np.arange(positions.start, positions.stop, positions.step))

    def __iter__(self) -> Iterator[Listed]:
        for first in range(0, len(self), _LINES_AT_ONCE):
            lines = pa.table(
                {name: _times_as_text(array[first:][:_LINES_AT_ONCE]) for name, array in self.lines.items()}
            )
            columns = self.columns.slice(first, len(lines)).to_pylist() or [{}] * len(lines)
            for line, cells in zip(_readable(lines).to_pylist(), columns, strict=True):
                line["metadata"] = {name: text for name, text in cells.items() if text}
                yield cast(Listed, line)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<VideoList of {len(self):,} lines>"

    def take(self, positions: np.ndarray | pa.Array) -> "VideoList":
        """Return the lines at these positions."""
        columns = self.columns.take(positions) if self.columns.num_columns else pa.table({})
        return VideoList({name: array.take(positions) for name, array in self.lines.items()}, columns)

    def in_order(self) -> "VideoList":
        """Sort the lines by video, and a video's shots by time."""
        keys = pa.table({name: self.lines[name] for name in ("video", "start") if name in self.lines})
        return self.take(pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]))

    def to_arrow(self) -> pa.Table:
        """Return one table, in which the users' columns follow the list's own fields."""
        headings = [listed_heading(name) for name in self.columns.column_names]
        return _readable(pa.table(self.lines | dict(zip(headings, self.columns.columns, strict=True))))

    def as_text(self) -> pa.Table:
        """Return `to_arrow` with the times and the lists of features as text."""
        table = self.to_arrow()
        cells = (pc.binary_join(a, " ") if pa.types.is_list(a.type) else _times_as_text(a) for a in table.columns)
        return pa.table(list(cells), table.column_names)

    def write(self, file: IO[bytes], format: str) -> None:
        """Write the list in one of `FORMATS`."""
        if format == "parquet":
            import pyarrow.parquet

            table = self.to_arrow().replace_schema_metadata(_MADE_BY)
            pyarrow.parquet.write_table(table, file, use_dictionary=table.column_names[4:])
        elif format in _SEPARATORS:
            import pyarrow.csv

            table = self.as_text()
            headings = _without_formulas(pa.array(table.column_names)).to_pylist()
            table = pa.table(list(map(_without_formulas, table.columns)), headings)
            pyarrow.csv.write_csv(
                table, file, pyarrow.csv.WriteOptions(batch_size=_LINES_AT_ONCE, delimiter=_SEPARATORS[format])
            )
        elif format == "jsonl":
            file.writelines(f"{json.dumps(line)}\n".encode() for line in self)
        else:
            file.writelines(f"{',' if n else '['}\n{json.dumps(line)}".encode() for n, line in enumerate(self))
            file.write(b"\n]\n" if self else b"[]\n")


def is_written_list(format: str, path: Path) -> bool:
    """Tell whether a file is a list as `VideoList.write` leaves it. Other programs save theirs otherwise."""
    if format == "parquet":
        import pyarrow.parquet

        return pyarrow.parquet.read_schema(path).metadata == _MADE_BY
    with path.open("rb") as file:
        if format in _SEPARATORS:
            start = _SEPARATORS[format].join(f'"{name}"' for name in ("id", "video", "path", "duration", "added"))
            return file.read(len(start)) == start.encode()
        if format == "json" and (line := file.readline(4)) != b"[\n":
            return line == b"[]\n"
        line = file.readline(1 << 20).rstrip(b",\n")
        return json.dumps(first := json.loads(line)).encode() == line and first.keys() >= Listed.__required_keys__


def _times_as_text(array: pa.Array) -> pa.Array:
    """Spell times as ISO 8601. A run gives all its videos one time, so each distinct one is spelt once."""
    if not pa.types.is_timestamp(array.type):
        return array
    distinct = pc.unique(array)
    texts = np.datetime_as_string(distinct.to_numpy(zero_copy_only=False), timezone="UTC")
    return pa.array(texts, pa.string(), mask=texts == "NaT").take(pc.index_in(array, distinct))


def _readable(table: pa.Table) -> pa.Table:
    """Escape the bytes of a file's name that are not UTF-8, which none of the formats can hold."""
    try:
        table["path"].validate(full=True)
    except pa.ArrowInvalid:
        paths = table["path"].cast(pa.large_binary()).to_pylist()
        texts = pa.array([path and path.decode("utf-8", "backslashreplace") for path in paths], pa.large_string())
        return table.set_column(table.column_names.index("path"), "path", texts)
    return table


def _without_formulas(cells: pa.Array) -> pa.Array:
    """Put an apostrophe before each text that a spreadsheet would run. Reading a list takes it off again."""
    if not (pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)):
        return cells
    # Most columns have no cell that begins so, which this finds out several times as fast as a pattern.
    if not pc.any(pc.is_in(pc.utf8_slice_codeunits(cells, 0, 1), pa.array("'=+-@ \t\r\n", cells.type))).as_py():
        return cells
    is_number = pc.match_substring_regex(cells, r"^[+-]?\d*\.?\d+$")
    return pc.if_else(is_number, cells, pc.replace_substring_regex(cells, r"^('*\s*[=+\-@])", r"'\1"))
