"""The times of the rows in another program's table or arrays, found by the rule that manifests follow."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from framebank.pipeline.exchange.reading.array_names import FRAME_NUMBER, singular
from framebank.pipeline.exchange.reading.item_batches import MAX_CELL_BYTES, TIMES_MISFIT, NotTogether
from framebank.pipeline.formats.headings import plain_heading
from framebank.pipeline.formats.id_and_time_cells import may_be_time, seconds_in
from framebank.pipeline.formats.time_headings import (
    TimeColumn,
    instant_column,
    require_alike_units,
    span_columns,
    time_heading,
    unclear_time,
)
from framebank.pipeline.limits import MAX_HOURS
from framebank.pipeline.sequences import bounds_of
from framebank.spelling import option

Times = tuple[np.ndarray | None, np.ndarray | None]

# Seconds since 1970 passed this in 2001.
_EARLIEST_DATE = 1e9
# At 30 frames a second, frames are 33 ms apart. Rows are seldom as many seconds apart.
_LEAST_STEP_IN_MILLISECONDS = 30
OUT_OF_ORDER = "its rows are not in the order of their times"


class RowTimes:
    """Reads times from columns with the given names. A column that may be a time is used, refused, or named to `warn`.

    With `has_rate` the user has given the rows' times, so a column whose meaning is unclear is not refused.
    """

    def __init__(self, names: Iterable[str], has_rate: bool, warn: Callable[[str], None]) -> None:
        names = list(names)
        self._names = {name if singular(name) in names else singular(name): name for name in names}
        self._layout, self._has_rate, self._warn = span_columns(self._names), has_rate, warn
        self.has_starts = "start" in self._layout.used
        self._instants = [] if self.has_starts else list(filter(None, map(instant_column, self._names)))
        has_ends = not self._layout.used.keys().isdisjoint(["end", "duration"])
        self.are_moments = bool(self.has_starts or self._instants) and not has_ends
        """Whether a row has a time but no span, and so lasts until its video's next row."""
        self._frames = [heading for heading in self._names if FRAME_NUMBER.fullmatch(plain_heading(heading))]
        hints = [heading for heading in self._names if plain_heading(heading) in ("fps", "framerate")]
        used = [column.heading for column in (*self._layout.used.values(), *self._instants)]
        self._headings = list(dict.fromkeys([*used, *self._layout.unused, *self._frames, *hints]))
        self.columns = [self._names[heading] for heading in self._headings]
        """The names of the columns that `read` needs."""
        is_order_checked = bool(self._frames) and not self.has_starts
        self._is_row_by_row = not (self._instants or self.are_moments or self._layout.unclear or is_order_checked)

    def read_several(self, columns: Mapping[str, Any], counts: np.ndarray) -> Times:
        """Return the starts and ends of items with these numbers of rows. A column has a cell per row, or just one."""
        if self._is_row_by_row:
            return self.read(columns, counts.sum(), is_one_item=False)
        times = np.full((2, counts.sum()), np.nan)
        for first, stop in itertools.pairwise(bounds_of(counts).tolist()):
            of_item = {
                name: columns[name][first:stop] if columns[name].shape else columns[name] for name in self.columns
            }
            start, end = self.read(of_item, stop - first)
            if start is not None:
                times[:, first:stop] = start, end
        return times[0], times[1]

    def read(self, columns: Mapping[str, Any], count: int, is_one_item: bool = True) -> Times:
        """Return the starts and ends of `count` rows in seconds, or raise ValueError with the cause."""
        arrays = {heading: columns[self._names[heading]] for heading in self._headings}
        used = self._layout.used | self._instant(arrays)
        require_alike_units(used.values())
        times = {role: self._seconds(column, arrays[column.heading], count) for role, column in used.items()}
        times = {role: seconds for role, seconds in times.items() if not np.isnan(seconds).all()}
        if "instant" in times:
            times |= self._from_instants(used["instant"], times["instant"], arrays, count)
        start, end = times.get("start"), times.get("end")
        if start is not None and len(start) != count:
            raise ValueError(TIMES_MISFIT)
        if start is not None and "duration" in times and times["duration"].shape == start.shape:
            end = start + times["duration"]
        # What an empty cell means depends on the other cells of its item.
        if not is_one_item and start is not None and (end is None or np.isnan(start + end).any()):
            raise NotTogether
        if end is None:
            self._check_unused(arrays, [column.heading for column in used.values()], count, start is not None)
        elif start is None:
            raise ValueError(f"its rows have ends, {self._names[used['end'].heading]!r}, and no starts")
        if start is not None and end is None:
            if (np.diff(start) < 0).any():
                raise ValueError(OUT_OF_ORDER)
            # The last row is as long as the one before it.
            end = np.append(start[1:], 2 * start[-1] - start[-2] if count > 1 else start)
        return start, end

    def _instant(self, arrays: dict[str, Any]) -> dict[str, TimeColumn]:
        """Return the column that has each row's moment, if there is one. Dates are no times in a video."""
        found = [column for column in self._instants if arrays[column.heading].shape]
        found = [column for column in found if _holds_times(arrays[column.heading], column.per_second or 1)]
        found = [column for column in found if column.per_second][:1] or found
        if len(found) > 1:
            raise ValueError(f"both {found[0].heading!r} and {found[1].heading!r} may be the rows' times; keep one")
        return {"instant": found[0]} if found else {}

    def _seconds(self, column: TimeColumn, array: Any, count: int) -> np.ndarray:
        name, per_second = self._names[column.heading], column.per_second or 1
        if array.nbytes > MAX_CELL_BYTES * count or math.prod(array.shape) > 2 * count:
            raise ValueError(TIMES_MISFIT)
        cells = np.asarray(array).ravel()
        if cells.dtype.kind == "m":
            seconds = cells / np.timedelta64(1, "s")
        elif cells.dtype.kind in "fiu":
            seconds = cells.astype(float) / per_second
        else:
            try:
                seconds = np.array([seconds_in(cell, per_second) for cell in cells], float)
            except ValueError as error:
                raise ValueError(f"its {name}{error}") from None
        if (np.abs(seconds) > MAX_HOURS * 3600).any():
            raise ValueError(f"its {name} goes past {MAX_HOURS} hours; name any unit but seconds, as in start_us")
        return seconds

    def _from_instants(
        self, column: TimeColumn, seconds: np.ndarray, arrays: dict[str, Any], count: int
    ) -> dict[str, np.ndarray]:
        """Read a column such as `timestamps`, which has each row's start, or a pair of start and end."""
        array, name = arrays[column.heading], self._names[column.heading]
        is_pairs = array.shape[-1] == 2 and len(seconds) == 2 * count
        times = {"start": seconds[::2], "end": seconds[1::2]} if is_pairs else {"start": seconds}
        steps = np.diff(times["start"])
        is_bare_number = column.per_second is None and array.dtype.kind in "fiu"
        if is_bare_number and len(steps) and np.median(steps) >= _LEAST_STEP_IN_MILLISECONDS:
            raise ValueError(f"its {name} may be in seconds, milliseconds or frames; name it {name}_s or {name}_ms")
        for heading in self._headings:
            meaning = time_heading(heading)
            if meaning and meaning.role == "duration" and math.prod(arrays[heading].shape) == count:
                duration = TimeColumn(heading, meaning.per_second)
                durations = self._seconds(duration, arrays[heading], count)
                # The whole video's duration is often repeated in each of its rows.
                if count == 1 or np.ptp(durations) or durations[0] <= seconds[-1] - seconds[0]:
                    require_alike_units([column, duration])
                    return {"duration": durations} | times
        return times

    def _check_unused(self, arrays: dict[str, Any], used: list[str], count: int, has_start: bool) -> None:
        """Refuse a column that may hold the times that are missing, or that shows the rows to be out of order."""
        unused = [heading for heading in self._headings if heading not in used]
        for heading in unused:
            array = arrays[heading]
            if array.shape[:1] != (count,) or array.nbytes > MAX_CELL_BYTES * count:
                continue
            is_unclear = heading in self._layout.unclear and _holds_times(array, math.inf)
            if is_unclear and (has_start or not self._has_rate):
                raise ValueError(
                    unclear_time(self._names[heading]) + ("" if has_start else f", or give {option('fps')}")
                )
            is_number = heading in self._frames and array.dtype.kind in "iu" and len(array.shape) == 1
            if is_number and not has_start and (np.diff(np.asarray(array, np.int64)) < 0).any():
                raise ValueError(f"its rows are not in the order of their {self._names[heading]!r}")
        if unused and not has_start:
            listed = ", ".join(repr(self._names[heading]) for heading in unused)
            self._warn(f"these may be times, and are not used: {listed}")


def _holds_times(array: Any, per_second: float) -> bool:
    """Tell by its first cell whether a column has times in a video, and not dates or words."""
    if array.dtype.kind in "mM" or not math.prod(array.shape):
        return array.dtype.kind == "m"
    # A column that is too large to look into is refused as soon as it is read.
    if array.nbytes > 1 << 24:
        return True
    first = np.asarray(array).flat[0]
    if array.dtype.kind in "fiu":
        return not first >= _EARLIEST_DATE * per_second
    return first is None or may_be_time(first.decode("latin-1") if isinstance(first, bytes) else first)


def cell_array(cells: list[Any]) -> np.ndarray:
    """Return a table's cells as an array: of numbers if they are all numbers, and otherwise each as it is."""
    if all(issubclass(kind, int | float) for kind in set(map(type, cells))):
        return np.array(cells)
    if all(isinstance(cell, list) and len(cell) == len(cells[0]) for cell in cells):
        return np.stack([cell_array(cell) for cell in cells])
    return np.fromiter(cells, object, len(cells))
