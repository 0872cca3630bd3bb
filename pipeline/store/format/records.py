"""Rows that hold records: any number of texts or events, each with its own times.

A row is still a span that was planned before the step ran, so resuming, the catalogue and compaction treat it as they
do a vector. Its records are one line of JSON, which is parsed only when they are asked for.
"""

import itertools
import json
import math
from collections.abc import Iterable
from numbers import Real

import numpy as np

from framebank.pipeline.store.format.entries import Record, Rows, digests_of_bytes


class RecordRows(Rows):
    """Rows whose `features` are the lines that `encoded_records` makes, in place of vectors."""

    @classmethod
    def of(cls, lines: Iterable[bytes], start: np.ndarray, end: np.ndarray, shots: np.ndarray | None) -> "RecordRows":
        return cls(np.fromiter(lines, object, len(start)), start, end, shots)

    @property
    def records(self) -> list[Record]:
        """The records of all rows, row after row."""
        return [Record(**fields) for line in self.features for fields in json.loads(line)]

    def checksum(self) -> int:
        return int(self.checksums(np.array([0, len(self.start)]))[0])

    def checksums(self, bounds: np.ndarray) -> np.ndarray:
        spans = itertools.starmap(slice, itertools.pairwise(bounds.tolist()))
        return digests_of_bytes(
            b"".join([*self.features[span], self.start[span].tobytes(), self.end[span].tobytes()]) for span in spans
        )


def encoded_records(records: object, row_start: float, row_end: float) -> bytes:
    """Return a row's line, with its records moved onto the video's clock and cut to the row's span.

    Raises ValueError, with what is wrong as a noun, for anything but valid records.
    """

    def on_the_clock(seconds: float) -> float:
        return float(min(row_start + max(float(seconds), 0), row_end))

    if not isinstance(records, list | tuple) or not all(map(_is_record, records)):
        raise ValueError(f"{records!r:.80} in place of a list of records")
    objects = []
    for record in records:
        if not (record.start <= record.end and math.isfinite(record.score or 0)):
            raise ValueError(f"a record whose times run backwards, or whose numbers are not finite: {record!r:.120}")
        fields: dict[str, object] = {"start": on_the_clock(record.start), "end": on_the_clock(record.end)}
        fields |= {"text": record.text} if record.text else {}
        objects.append(fields if record.score is None else fields | {"score": float(record.score)})
    return json.dumps(objects, separators=(",", ":")).encode() + b"\n"


def _is_record(value: object) -> bool:
    if not isinstance(value, Record):
        return False
    return isinstance(value.text, str) and all(isinstance(n, Real) for n in (value.start, value.end, value.score or 0))


def from_fp16(step: str, rows: Rows) -> RecordRows:
    """Convert the rows in which format 2 kept captions and shot boundaries as fp16 numbers."""
    records_in = _caption_in if step == "caption" else _boundaries_in
    lines = map(encoded_records, map(records_in, rows.features), rows.start, rows.end)
    return RecordRows.of(lines, *rows[1:])


def _caption_in(row: np.ndarray) -> list[Record]:
    """The row holds UTF-8 bytes, padded with zeros."""
    return [Record(text=row.astype(np.uint8).tobytes().rstrip(b"\0").decode(errors="ignore"))]


def _boundaries_in(row: np.ndarray) -> list[Record]:
    """The row holds microseconds from its start as quotients and remainders of 2048, padded with -1."""
    microseconds = row.astype(np.int64).reshape(-1, 2) @ [2048, 1]
    return [Record(seconds, seconds) for seconds in (microseconds[microseconds >= 0] / 1e6).tolist()]
