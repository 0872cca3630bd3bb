"""Which lines of a video's transcript hold a query's words, and where in them."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pydantic

from framebank.index.scoring.hits import Passage
from framebank.pipeline.store.transcripts import Transcript, tracks_of

_SPACE = re.compile(r"\s")


class MarkedLine(pydantic.BaseModel):
    """A line of `/api/transcript`, and where in its text each matched word begins and ends, in code points."""

    track: str
    start: float
    text: str
    marks: list[tuple[int, int]]


def marked_lines(transcripts: Iterable[Transcript], passages: Sequence[Passage]) -> list[MarkedLine]:
    """Return the lines that have marks of these passages, in the passages' order."""
    lines: dict[tuple[str, int], tuple[int, MarkedLine]] = {}
    for transcript in transcripts:
        for label, records in tracks_of(transcript).items():
            start, end = np.array([record[:2] for record in records]).T
            for rank, passage in enumerate(passages):
                if passage.kind != transcript.kind:
                    continue
                shared = np.minimum(end, passage.end) - np.maximum(start, passage.start)
                # Neighbours that only touch the passage are no part of it, but a still's line has no length.
                near = np.flatnonzero((shared > 1e-3) | ((shared >= 0) & (end - start <= 1e-3))).tolist()
                for number, marks in zip(near, _marks_in([records[n].text for n in near], passage), strict=True):
                    if marks:
                        record = records[number]
                        line = MarkedLine(track=label, start=round(record.start, 3), text=record.text, marks=[])
                        lines.setdefault((label, number), (rank, line))[1].marks.extend(marks)
    return [line for _, line in sorted(lines.values(), key=lambda ranked: ranked[0])]


def _marks_in(texts: Sequence[str], passage: Passage) -> Iterable[list[tuple[int, int]]]:
    """Yield the marks of each text. A passage is some of these texts in a row, or a part of one."""
    whole, done = _SPACE.sub(" ", passage.text), 0
    for text in (_SPACE.sub(" ", text) for text in texts):
        if (position := whole.find(text, done)) >= 0:
            shift, done = -position, position + len(text)
        elif (shift := text.find(whole)) < 0:
            yield []
            continue
        cut = ((max(0, first + shift), min(len(text), last + shift)) for first, last in passage.marks)
        yield [(first, last) for first, last in cut if first < last]
