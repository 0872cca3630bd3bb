"""Rows that hold records: any number of texts or events, each with its own times.

A row is still a span that was planned before the step ran, so resuming, the catalogue and compaction treat it as they
do a vector. Its records are one line of JSON, which is parsed only when they are asked for.
"""

import itertools
import json
import math
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from framebank.pipeline.store.format.entries import Record, Rows, digests_of_bytes

_ROUNDING_SECONDS = 0.001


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


def encoded_records(
    records: object, row_start: float, row_end: float, input_seconds: float = 0, overrun_seconds: float = 0
) -> bytes:
    """Return a row's line, with its records moved onto the video's clock and cut at the row's end.

    A step whose inputs all last `input_seconds` cannot tell that a row is shorter, so what it finds after the row's end
    is dropped. Anything else that is no record of the row raises ValueError, which names the fault as a noun.
    A step that finishes a phrase at a row's end has its records cut only `overrun_seconds` later.
    """
    row_end += overrun_seconds
    if not isinstance(records, list | tuple) or not all(isinstance(record, Record) for record in records):
        raise ValueError(f"{records!r:.80} in place of a list of records")
    objects, row_seconds = [], row_end - row_start
    for record in records:
        start, end, text, score, language, track = _with_floats(record)
        if not 0 <= start <= min(end, max(row_seconds, input_seconds) + _ROUNDING_SECONDS) or math.isnan(end):
            rule = "its times must be in order, and in seconds from the row's start"
            raise ValueError(f"a record from {start:g} to {end:g} in a row of {row_seconds:g} s ({rule})")
        if start <= row_seconds + _ROUNDING_SECONDS:
            times = {"start": min(row_start + start, row_end), "end": min(row_start + end, row_end)}
            content = {"text": text, "score": score, "language": language, "track": track}
            objects.append(times | {key: value for key, value in content.items() if value not in ("", None)})
    return json.dumps(objects, separators=(",", ":")).encode() + b"\n"


def _with_floats(record: Record) -> Record:
    """Turn a record's numbers, which may be NumPy's or tensors, into Python's."""
    with suppress(TypeError, ValueError, RuntimeError):
        score = None if record.score is None else float(record.score)
        texts = record.text, record.language, record.track
        if all(isinstance(text, str) for text in texts) and math.isfinite(score or 0):
            return record._replace(start=float(record.start), end=float(record.end), score=score)
    raise ValueError(f"{record!r:.120} (its text must be a string, and its times and score finite numbers)")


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
