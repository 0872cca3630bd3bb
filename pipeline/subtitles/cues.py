"""Cues as a file has them, and as they are stored: each line once, however often it is shown."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from framebank.errors import VideoError
from framebank.pipeline.limits import MAX_SUBTITLE_CUE_CHARACTERS, MAX_SUBTITLE_CUES
from framebank.pipeline.store.format.entries import Record

# Nobody can read a cue that is this short. It moves the lines up, or is a frame of an animation.
_FLASH_SECONDS = 0.11
_ADJOINING_SECONDS = 0.25
_MAX_ROLLING_LINES = 8
_SAME_START_SECONDS = 0.5


class Cue(NamedTuple):
    """Plain lines, and when they are shown, in seconds."""

    start: float
    end: float
    lines: list[str]
    begins_blank: bool = False
    """Whether an empty line is above them, which is how rolling captions show that no line is carried over."""


@dataclass
class Track:
    """The cues of one subtitle file, or of one track in a video's file."""

    name: str = ""
    language: str = ""
    cues: list[Cue] = field(default_factory=list)
    holds: str = ""
    """What it holds, if that is not speech."""
    has_word_times: bool = False

    def add(self, start: float, end: float, lines: list[str]) -> None:
        """Add a cue, unless it has no words."""
        if sum(map(len, lines)) > MAX_SUBTITLE_CUE_CHARACTERS:
            limit = f"{MAX_SUBTITLE_CUE_CHARACTERS:,} characters, which is the limit"
            raise VideoError(f"its cue at {start:g} s has more than {limit}")
        if shown := list(filter(None, lines)):
            self.cues.append(Cue(start, max(start, end), shown, not lines[0]))
        if len(self.cues) > MAX_SUBTITLE_CUES:
            raise VideoError(f"it has more than {MAX_SUBTITLE_CUES:,} cues, which is the limit")

    def records(self) -> list[Record]:
        """Return a record for each cue, in order of time. Of rolling captions it has only what the cue adds."""
        cues = sorted(self.cues, key=lambda cue: cue.start)
        cues = _without_layers(_unrolled(cues) if _is_rolling(cues, self.has_word_times) else cues)
        return [Record(cue.start, cue.end, " ".join(cue.lines), None, self.language, self.name) for cue in cues]


def _carried(before: Cue, cue: Cue) -> int:
    """Count the lines at the top of a cue that were at the bottom of the one before."""
    most = 0 if cue.begins_blank else min(len(before.lines), len(cue.lines), _MAX_ROLLING_LINES)
    counts = [count for count in range(most, 0, -1) if before.lines[-count:] == cue.lines[:count]]
    # Two lines of "no" that are followed by two lines of "no" have moved up by one.
    if len(counts) > 1 and counts[0] == len(cue.lines) and not _is_flash(cue):
        return counts[1]
    return counts[0] if counts and (counts[0] < len(cue.lines) or _adjoins(before, cue)) else 0


def _grown_line(before: Cue, cue: Cue) -> int | None:
    """Return which line of a cue is the last line of the one before with more words, as live captions add them."""
    if _adjoins(before, cue) and not cue.begins_blank and len(before.lines) <= len(cue.lines):
        at = len(before.lines) - 1
        if before.lines[:at] == cue.lines[:at] and cue.lines[at].startswith(f"{before.lines[at]} "):
            return at
    return None


def _is_flash(cue: Cue) -> bool:
    return cue.end - cue.start < _FLASH_SECONDS


def _adjoins(before: Cue, cue: Cue) -> bool:
    return cue.start - before.end <= _ADJOINING_SECONDS


def _is_rolling(cues: list[Cue], has_word_times: bool) -> bool:
    """Judge a whole track, since one cue that begins as the last ended may be a song's refrain."""
    pairs = [(before, cue) for before, cue in itertools.pairwise(cues) if before.start < cue.start]
    counts = [(_carried(before, cue), before, cue) for before, cue in pairs if _adjoins(before, cue)]
    rolls = sum(0 < count < len(cue.lines) and before.lines != cue.lines for count, before, cue in counts)
    holds = sum(count == len(cue.lines) and _is_flash(cue) for count, _, cue in counts)
    grown = sum(_grown_line(*pair) is not None for pair in pairs)
    if has_word_times and rolls + holds:
        return True
    signs = rolls + (holds if rolls else 0) + (grown if rolls + grown > 2 else 0)
    # A broadcast rolls only while it is live, so a smaller share will do where there are many signs.
    share = 1 / 4 if signs > 3 else 1 / 2 if signs > 1 else 1
    return signs > 0 and signs >= share * len(pairs)


def _unrolled(cues: list[Cue]) -> list[Cue]:
    kept = cues[:1]
    for before, cue in itertools.pairwise(cues):
        last = kept[-1]
        if (at := _grown_line(before, cue)) is not None:
            kept[-1] = last._replace(end=cue.end, lines=[*last.lines[:-1], cue.lines[at]])
            new = cue.lines[at + 1 :]
        elif not (new := cue.lines[_carried(before, cue) :]):
            kept[-1] = last._replace(end=max(last.end, cue.end))
        if new:
            kept.append(cue._replace(lines=new))
    return kept


def _without_layers(cues: list[Cue]) -> list[Cue]:
    """Join the copies of a text that are drawn over each other for an effect, or once for each frame."""
    kept: list[Cue] = []
    latest: dict[tuple[str, ...], tuple[int, Cue]] = {}
    for cue in cues:
        position, twin = latest.get(text := tuple(cue.lines), (0, None))
        if twin and (twin.start == cue.start or (_adjoins(twin, cue) and _is_flash(cue))):
            kept[position] = kept[position]._replace(end=max(kept[position].end, cue.end))
        else:
            position = len(kept)
            kept.append(cue)
        latest[text] = position, cue
    return kept


def distinct_records(tracks: list[Track]) -> list[Record]:
    """Return all tracks' records in order of time. A track that mostly repeats a longer one gives only the rest.

    Tracks in different languages are never repeats, though they share names and "OK".
    """
    all_records = sorted(filter(None, map(Track.records, tracks)), key=lambda rs: (-len(rs), not rs[0].language))
    holders: dict[tuple[str, int], dict[str, int]] = {}
    kept: list[list[Record]] = []
    for records in all_records:
        language = records[0].language
        found = [_holder(holders, record) for record in records]
        repeated = Counter(holder for holder in found if holder is not None)
        if 2 * repeated.total() > len(records):
            records = [record for record, holder in zip(records, found, strict=True) if holder is None]
            holder, count = repeated.most_common(1)[0]
            if not kept[holder][0].language and 2 * count > len(kept[holder]):
                kept[holder] = [record._replace(language=language) for record in kept[holder]]
        for record in records:
            holders.setdefault(_place(record), {}).setdefault(language.partition("-")[0], len(kept))
        kept.append(records)
    return sorted(itertools.chain(*kept), key=lambda record: record.start)


def _place(record: Record, shift: int = 0) -> tuple[str, int]:
    return record.text, int(record.start // _SAME_START_SECONDS) + shift


def _holder(holders: dict[tuple[str, int], dict[str, int]], record: Record) -> int | None:
    """Return the number of a track that has this text at about this time, and is not in another language."""
    language = record.language.partition("-")[0]
    for shift in (0, -1, 1):
        by_language = holders.get(_place(record, shift), {})
        for other in (language, "") if language else by_language:
            if other in by_language:
                return by_language[other]
    return None
