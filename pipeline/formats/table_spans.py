"""The span of a clip or a shot, from whichever columns a table gives it in."""

from collections.abc import Callable

from framebank.errors import FramebankError
from framebank.pipeline.formats.id_and_time_cells import may_be_time
from framebank.pipeline.formats.tables import TableRow
from framebank.pipeline.formats.time_headings import SpanColumns, span_columns, unclear_time


class SpanReader:
    """Reads the rows of one table. A column that may be a time is used, refused, or named to `warn`."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._headings: tuple[str, ...] = ()
        self._layout = SpanColumns({}, [], [])

    @property
    def used_headings(self) -> list[str]:
        """The columns that gave the span of the last row that had any times."""
        return [column.heading for column in self._layout.used.values()]

    def read(self, record: TableRow) -> tuple[float | None, float | None]:
        """Return the row's start and end in seconds; None where it gives none."""
        if not record.times:
            return None, None
        headings = tuple(record.times)
        if headings != self._headings:
            try:
                self._headings, self._layout = headings, span_columns(headings)
            except ValueError as error:
                raise FramebankError(f"{record.path}: {error}") from None
            if self._layout.unused:
                names = ", ".join(map(repr, self._layout.unused))
                self._warn(f"{record.path}: these columns may be times, and are not used: {names}")
        for heading in self._layout.unclear:
            if may_be_time(record.times[heading]):
                raise record.error(unclear_time(heading))
        times = {role: record.time(*column) for role, column in self._layout.used.items()}
        start, duration = times.get("start"), times.get("duration")
        if start is not None and duration is not None:
            return start, round(start + duration, 9)
        return start, times.get("end")
