"""A store's words: the records of speech, subtitles and text on screen, as every reader must see them.

A kind can have several folders, as when a better model has heard some videos again. Of those, a video's newest rows
count. Words in a removed shot are left out, and a line on screen that goes on into the next row is one record.
"""

import difflib
import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from framebank.arguments import TEXT_KINDS
from framebank.errors import FramebankError
from framebank.pipeline.store.catalogue import positions_in
from framebank.pipeline.store.decisions.corrections import paired
from framebank.pipeline.store.decisions.removed_shots import RemovedShots
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.format.entries import Record, Rows, digest
from framebank.pipeline.store.spec import folder_safe
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.video_ids import digests_of
from framebank.spelling import option

SAID = ("speech", "subtitles")
WRITTEN = ("screen",)
_SAME_LINE_SIMILARITY = 0.75
_VIDEOS_AT_ONCE = 512
_VIDEO, _START = operator.attrgetter("video"), operator.attrgetter("start")
_ROUNDING_SECONDS = 0.002
# A line that overlaps a shot by less may only have been timed late or early.
_SCREEN_TIMING_SECONDS = 0.3


class Transcript(NamedTuple):
    """One video's records of one kind, in order of time."""

    video: str
    kind: str
    records: list[Record]


@dataclass(frozen=True)
class TextFolder:
    """A folder of records, and those of its videos whose rows count."""

    feature: Feature
    numbers: np.ndarray
    versions: np.ndarray
    """For each of those videos, a number that changes whenever its transcript may."""

    @property
    def kind(self) -> str:
        return self.feature.spec.step


class Transcripts:
    """A snapshot of a store's words. It is false if the store has no folder for any."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.features = [store[name] for name, label in store.all_labels.items() if label.spec.has_words]

    def __bool__(self) -> bool:
        return bool(self.features)

    @property
    def kinds(self) -> list[str]:
        """The kinds that at least one video has been through, whether or not it had words."""
        return [kind for kind in TEXT_KINDS if any(len(f) for f in self.features if f.spec.step == kind)]

    @functools.cached_property
    def folders(self) -> list[TextFolder]:
        folders, (shortened, states) = [], self._removed_shots.states()
        for feature in self.features:
            counts = np.ones(len(feature), bool)
            for other in (f for f in self.features if f is not feature and f.spec.step == feature.spec.step):
                there = other.numbers_of_origins(feature.origins)
                counts &= feature.generations > np.append(other.generations, -1)[there]
            numbers = np.flatnonzero(counts)
            removals = np.append(states, 0)[positions_in(shortened, feature.origins[numbers])]
            folders.append(
                TextFolder(feature, numbers, paired(feature.versions[numbers], removals) ^ digest(feature.name))
            )
        return folders

    def read(self, folder: TextFolder, numbers: np.ndarray) -> Iterator[tuple[int, Transcript]]:
        """Yield the transcripts of a folder's videos with these numbers, each after its number, in the disk's order."""
        feature = folder.feature
        for group in filter(len, feature.in_disk_order(numbers)):
            origins = feature.origins[group]
            videos = zip(
                group.tolist(), feature.read(group), origins, self._removed_shots.concern(origins), strict=True
            )
            for number, stored, origin, has_lost_shots in videos:
                if stored:
                    video, rows = stored
                    records = _joined(rows) if folder.kind in WRITTEN else rows.records
                    transcript = Transcript(video, folder.kind, sorted(records, key=_START))
                    yield number, self._outside_removed_shots(transcript, int(origin)) if has_lost_shots else transcript

    def of(self, videos: Iterable[str] | None = None, kinds: Sequence[str] = TEXT_KINDS) -> Iterator[Transcript]:
        """Yield the transcripts that these videos have, or all, in no order. A video without words has an empty one."""
        digests = None if videos is None else digests_of(list(videos))
        for folder in (folder for folder in self.folders if folder.kind in kinds):
            numbers = folder.numbers
            if digests is not None:
                named = np.unique(folder.feature.numbers_of_ids(digests))
                numbers = named[positions_in(numbers, named) >= 0]
            yield from (transcript for _, transcript in self.read(folder, numbers))

    def by_video(self, ids: Collection[str] | None, kinds: Sequence[str] = TEXT_KINDS) -> Iterator[list[Transcript]]:
        """Yield each video's transcripts, in the order of the ids and of `kinds`. A shot's id gives its words."""
        features = [feature for feature in self.features if feature.spec.step in kinds]
        whole = {video for feature in features for video in (feature.ids if ids is None else feature.videos_of(ids))}
        spans = defaultdict(list)
        for feature in (feature for feature in self._store.features if feature.spec.shots and ids):
            shots = {name for name, video in feature.videos_of(ids or ()).items() if name != video}
            for _, video, rows in itertools.chain.from_iterable(feature.blocks(shots)):
                spans[video].append((rows.start[0], rows.end[-1]))
        videos = sorted(whole.union(spans))
        for first in range(0, len(videos), _VIDEOS_AT_ONCE):
            found = sorted(
                self.of(videos[first : first + _VIDEOS_AT_ONCE], kinds), key=lambda one: kinds.index(one.kind)
            )
            for video, group in itertools.groupby(sorted(found, key=_VIDEO), _VIDEO):
                yield [one if video in whole else _cut_to(one, _merged(spans[video])) for one in group]

    @functools.cached_property
    def _removed_shots(self) -> RemovedShots:
        return RemovedShots(self._store)

    def _outside_removed_shots(self, transcript: Transcript, origin: int) -> Transcript:
        removed = _merged(span[:2] for shot in self._removed_shots.of(origin)[0] for span in shot.spans)
        return _cut_to(transcript, np.concatenate([[-np.inf], removed.ravel(), [np.inf]]).reshape(-1, 2))


def _merged(spans: Iterable[tuple[float, float]]) -> np.ndarray:
    """Return the start and end of each stretch that the spans cover, in order."""
    merged: list[list[float]] = []
    for start, end in sorted(span for span in spans if not math.isnan(sum(span))):
        if merged and start <= merged[-1][1] + _ROUNDING_SECONDS:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return np.array(merged, float).reshape(-1, 2)


def _cut_to(transcript: Transcript, spans: np.ndarray) -> Transcript:
    """Keep the words in these spans: a line on screen in each that shows it, and a said one if most of it is there."""
    records = []
    for record in transcript.records:
        start, end = np.maximum(spans[:, 0], record.start), np.minimum(spans[:, 1], record.end)
        shared, half = end - start, (record.end - record.start) / 2
        if transcript.kind in WRITTEN:
            kept = np.flatnonzero(shared >= min(half, _SCREEN_TIMING_SECONDS)).tolist()
        else:
            kept = [int(shared.argmax())] if (shared >= 0).any() and shared.clip(0).sum() >= half else []
        records += [record._replace(start=float(start[n]), end=float(end[n])) for n in kept]
    return transcript._replace(records=sorted(records, key=_START))


def in_language(videos: Iterable[list[Transcript]], language: str) -> Iterator[list[Transcript]]:
    """Keep the records of a language, as `pt` does those of `pt-BR`. Text on screen has none, and stays."""
    prefix, others, is_found = f"{language}-".lower().replace("_", "-"), set[str](), False

    def fits(record: Record) -> bool:
        return f"{record.language}-".lower().startswith(prefix)

    for transcripts in videos:
        said = [record for one in transcripts if one.kind in SAID for record in one.records]
        is_found, others = is_found or any(map(fits, said)), others | {record.language for record in said}
        yield [one._replace(records=[*filter(fits, one.records)]) if one.kind in SAID else one for one in transcripts]
    if others and not is_found:
        known = ", ".join(sorted(others - {""})) or "not known"
        raise FramebankError(f"{option('language', language)}: nothing is in it; the languages there are {known}")


def tracks_of(transcript: Transcript) -> dict[str, list[Record]]:
    """Divide a transcript into what a player would show apart, with labels such as `speech` and `subtitles.en`.

    The fullest comes first. Speech is one track, however often its language changes.
    """
    if transcript.kind != "subtitles":
        return {transcript.kind: transcript.records} if transcript.records else {}
    by_track = defaultdict(list)
    for record in transcript.records:
        by_track[record.language, record.track].append(record)
    tracks, counts = {}, Counter[str]()
    for (language, _), records in sorted(by_track.items(), key=lambda track: (-len(track[1]), track[0])):
        label = f"subtitles.{folder_safe(language)}".rstrip(".")
        counts[label] += 1
        tracks[label if counts[label] == 1 else f"{label}.{counts[label]}"] = records
    return tracks


def _joined(rows: Rows) -> list[Record]:
    """Join the records of a line that one row ends with and the next begins with.

    Rows that were made apart may read a line a little differently.
    """
    records: list[Record] = []
    for_edge: dict[float, dict[str, int]] = {round(edge, 3): {} for edge in rows.start[1:].tolist()}
    for start, group in itertools.groupby(rows.records, lambda record: round(record.start, 3)):
        ending, beginning = for_edge.get(start, {}), list(group)
        same = [ending.pop(record.text, None) for record in beginning]
        for record, position in zip(beginning, same, strict=True):
            if position is None and (close := difflib.get_close_matches(record.text, ending, 1, _SAME_LINE_SIMILARITY)):
                position = ending.pop(close[0])
            if position is None:
                position = len(records)
                records.append(record)
            records[position] = records[position]._replace(end=record.end)
            for_edge.get(round(record.end, 3), {})[record.text] = position
    return records
