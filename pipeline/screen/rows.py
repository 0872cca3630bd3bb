"""From pictures to the records of rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from framebank.extractors.ocr.boxes import reading_order
from framebank.extractors.ocr.reader import Reader
from framebank.pipeline.screen.changes import GLANCES_PER_SECOND
from framebank.pipeline.screen.following import LOOK_BACK_GLANCES, Follower
from framebank.pipeline.screen.lines import SETTLED_GLANCES, Showing
from framebank.pipeline.store.format.entries import Record

# Rows that are made apart each look this far beyond their edge, so that they agree on the lines that cross it.
_CONTEXT_SECONDS = 3


def glance_times(start: float, end: float, earliest: float, latest: float) -> np.ndarray:
    """Return when to glance for rows from `start` to `end`, of a video that lasts from `earliest` to `latest`.

    A glance falls on each row's start, and lines begin and end between glances. So a record touches the edge between
    two rows only if its line goes on.
    """
    first, stop = max(start - _CONTEXT_SECONDS, earliest), min(end + _CONTEXT_SECONDS, latest)
    return first + np.arange(max(1, math.ceil((stop - first) * GLANCES_PER_SECOND - 1e-3))) / GLANCES_PER_SECOND


def rows_of_video(
    reader: Reader,
    pictures: Iterable[np.ndarray],
    first_time: float,
    spans: Iterable[tuple[float, float]],
    tick: Callable[[], None] = lambda: None,
) -> Iterator[list[Record]]:
    """Yield the records of each span, once they are certain. `pictures` are the glances from `first_time` on."""
    follower, glances, has_ended = Follower(reader, tick), iter(pictures), False
    for start, end in spans:
        first, stop = ((time - first_time) * GLANCES_PER_SECOND for time in (start, end))
        while not has_ended and follower.now < stop + SETTLED_GLANCES + LOOK_BACK_GLANCES:
            if (pixels := next(glances, None)) is None:
                has_ended = True
            else:
                follower.add(pixels)
        follower.forget_before(math.floor(first))
        yield _records(follower.showings, first, stop, follower.now if has_ended else None)


def _records(lines: Sequence[Showing], first: float, stop: float, last_glance: int | None) -> list[Record]:
    """Return the records between two moments, in glances. A text that is shown in several places has one."""
    shown: list[tuple[Showing, float, float]] = []
    position_by_text: dict[str, int] = {}
    for line in sorted(lines, key=lambda line: line.first):
        start, end = max(line.first - 0.5, first), min(stop if line.last == last_glance else line.last + 0.5, stop)
        position = position_by_text.get(line.reading.text)
        if start >= end:
            continue
        if position is not None and start <= shown[position][2]:
            shown[position] = *shown[position][:2], max(end, shown[position][2])
        else:
            position_by_text[line.reading.text] = len(shown)
            shown.append((line, start, end))
    records = [
        Record((start - first) / GLANCES_PER_SECOND, (end - first) / GLANCES_PER_SECOND, text, round(score, 3))
        for line, start, end in (shown[position] for position in reading_order([line.box for line, _, _ in shown]))
        for text, score in [line.reading]
    ]
    return sorted(records, key=lambda record: record.start)
