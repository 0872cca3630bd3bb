"""Deciding whether two videos share a stretch, by lining their rows up in time.

Looking alike is not enough, since two clips of one studio do. Copies also change alike: the step from one row to the
next points the same way in both. An edit such as a watermark moves all rows in about the same way, and so leaves the
steps alone. Black frames have no steps. docs/results.md says what data chose the constants.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from framebank.index.duplicates.offsets import CHANCE_AGREEMENT, MIN_COSINE, likely_offsets
from framebank.index.duplicates.tracks import (
    FULL_STEP,
    Tracks,
    blocks,
    groups,
    inner_products,
    squared_distances,
)
from framebank.pipeline.store.blocks import runs

# Steps over several rows stand out more from noise, and agree also where a copy's rows are of other frames.
_REACH = 3
_MISMATCH_COST = 0.3
# A cut between the same two views, which any two clips of an interview have, gives at most 2.
_MIN_EVIDENCE = 2.3
# Two videos of one length can line up end to end in only one way, so they need less evidence to rule out chance. Their
# strongest cut is not counted.
_MIN_EVIDENCE_OF_WHOLES = 0.5
_SAME_LENGTH_SECONDS = 0.5
# Videos with fewer full steps than this are too still or too short for their steps to tell.
_TELLING_STEPS = 4
_ROWS_LINED_UP_AT_ONCE = 8192


class Stretch(NamedTuple):
    """The spans in seconds that two tracks share, and the mean cosine of the rows that line up in them."""

    span: tuple[float, float]
    other_span: tuple[float, float]
    score: float


class _Trials(NamedTuple):
    """Ways to line pairs up: `counts` rows from `firsts` meet the track `others`, where they come `offsets` later."""

    pairs: np.ndarray
    firsts: np.ndarray
    counts: np.ndarray
    others: np.ndarray
    offsets: np.ndarray

    def take(self, which: slice | np.ndarray) -> "_Trials":
        return _Trials(*(values[which] for values in self))


class _Alignments:
    """The rows that meet in each of some trials, side by side. Those of trial `n` are at the places `of(n)`."""

    def __init__(self, tracks: Tracks, others: Tracks, trials: _Trials) -> None:
        self._tracks, self._others, self.pairs, counts = tracks, others, trials.pairs, trials.counts
        self._stops = np.cumsum(counts)
        self.firsts = self._stops - counts
        self._rows = runs(trials.firsts, counts)
        times = tracks.middles[self._rows] + trials.offsets.repeat(counts)
        self._partners = others.rows_nearest(trials.others.repeat(counts), times)
        self.cosines = np.empty(len(times), np.float32)
        for block in blocks(0, len(times)):
            self.cosines[block] = inner_products(*tracks.table(self._rows[block]), *others.table(self._partners[block]))

    def of(self, trial: int) -> slice:
        return slice(self.firsts[trial], self._stops[trial])

    def evidence_and_motion(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the evidence of a copy, and the motion, for the step from each row. A trial's last row has 0.

        Motion is 1 if both pictures change, and down to 0 if one stands still or they are not alike.
        """
        evidence, motion = np.full(len(self.cosines), -_MISMATCH_COST), np.zeros(len(self.cosines), np.float32)
        is_alike = np.minimum(self.cosines, np.roll(self.cosines, -1)) >= MIN_COSINE
        is_alike[self._stops - 1], evidence[self._stops - 1] = False, 0
        steps = np.flatnonzero(is_alike)
        for block in blocks(0, len(steps)):
            agreement, motion[steps[block]] = self._agreement_and_motion(steps[block])
            evidence[steps[block]] = agreement - CHANCE_AGREEMENT * motion[steps[block]]
        return evidence, motion

    def _agreement_and_motion(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compare the steps from these places to each of the next `_REACH`, by the inner products of their ends."""
        lasts = self._stops[self._stops.searchsorted(steps, "right")] - 1
        places = np.minimum(steps[:, None] + np.arange(_REACH + 1), lasts[:, None])
        vectors, rows = self._tracks.table(self._rows[places])
        others, partners = self._others.table(self._partners[places])
        products = self.cosines[places[:, 1:]] + self.cosines[places[:, :1]]
        products -= inner_products(vectors, rows[:, :1], others, partners[:, 1:])
        products -= inner_products(vectors, rows[:, 1:], others, partners[:, :1])
        squares = squared_distances(vectors, rows[:, :1], vectors, rows[:, 1:])
        other_squares = squared_distances(others, partners[:, :1], others, partners[:, 1:])
        full, other_full = np.maximum(squares, FULL_STEP**2), np.maximum(other_squares, FULL_STEP**2)
        mean = np.full(_REACH, 1 / _REACH, np.float32)
        agreement = (products / np.sqrt(full * other_full)) @ mean
        return agreement, np.sqrt(((squares / full) @ mean) * ((other_squares / other_full) @ mean))

    def best_runs(self) -> Iterator[tuple[int, float, Stretch]]:
        """Yield the pair, the evidence and the stretch of each trial in which a run of rows has enough evidence."""
        evidence, _ = self.evidence_and_motion()
        # A step gives less than 1, so no run goes on into the next trial.
        evidence[self._stops - 1] = self.firsts - self._stops
        totals = np.cumsum(evidence) - evidence
        gains = totals - np.minimum.accumulate(totals)
        most = np.maximum.reduceat(gains, self.firsts)
        best_first = np.argsort(-most, kind="stable")
        trials = best_first[np.unique(self.pairs[best_first], return_index=True)[1]]
        for trial in trials[most[trials] >= _MIN_EVIDENCE].tolist():
            places = self.of(trial)
            last = int(gains[places].argmax())
            first, last = _widened(self.cosines[places], int(totals[places][: last + 1].argmin()), last)
            yield (
                int(self.pairs[trial]),
                most[trial],
                self.stretch(slice(places.start + first, places.start + last + 1)),
            )

    def stretch(self, places: slice) -> Stretch:
        """Return the stretch of the rows at these places."""
        tracks, others, rows, partners = self._tracks, self._others, self._rows[places], self._partners[places]
        return Stretch(
            (float(tracks.start[rows[0]]), float(tracks.end[rows[-1]])),
            (float(others.start[partners[0]]), float(others.end[partners[-1]])),
            float(self.cosines[places].mean()),
        )


def shared_stretches(
    tracks: Tracks, seekers: np.ndarray, seeds: np.ndarray, others: Tracks, sought: np.ndarray, still_distance: float
) -> dict[int, Stretch]:
    """Return the best stretch of each pair that shares one, by the pair's place in `seekers`, `seeds` and `sought`.

    A pair is a track of `tracks`, some rows of it to seek around, and a track of `others`. Videos that hardly change
    match only from end to end, and where their rows' cosine is at least 1 - `still_distance`.
    """
    best: dict[int, tuple[float, Stretch]] = {}
    trials = _likely_trials(tracks, seekers, seeds, others, sought)
    for group in groups(trials.counts, _ROWS_LINED_UP_AT_ONCE):
        for pair, evidence, stretch in _Alignments(tracks, others, trials.take(group)).best_runs():
            if pair not in best or evidence > best[pair][0]:
                best[pair] = evidence, stretch
    stretches = {pair: stretch for pair, (_, stretch) in best.items()}
    is_open = np.abs(tracks.seconds[seekers] - others.seconds[sought]) <= _SAME_LENGTH_SECONDS
    is_open[list(best)] = False
    offsets = others.centres[sought] - tracks.centres[seekers]
    wholes = _Trials(np.arange(len(sought)), tracks.bounds[seekers], tracks.counts[seekers], sought, offsets).take(
        is_open
    )
    for group in groups(wholes.counts, _ROWS_LINED_UP_AT_ONCE):
        for pair, score in _copied_wholes(tracks, others, wholes.take(group), still_distance):
            stretches[pair] = Stretch(tracks.span(seekers[pair]), others.span(sought[pair]), score)
    return stretches


def _likely_trials(
    tracks: Tracks, seekers: np.ndarray, seeds: np.ndarray, others: Tracks, sought: np.ndarray
) -> _Trials:
    """Return a trial for each likely offset of each pair whose tracks have enough steps to give the evidence."""
    voting = np.flatnonzero(tracks.counts[seekers] - 1 > _MIN_EVIDENCE)
    found_pairs, found_offsets = [], []
    for other, group in itertools.groupby(sorted(voting.tolist(), key=sought.item), sought.item):
        pairs = np.fromiter(group, int)
        for place, offset in likely_offsets(tracks, seekers[pairs], seeds[pairs], others, other):
            found_pairs.append(pairs[place])
            found_offsets.append(offset)
    pairs, offsets = np.array(found_pairs, int), np.array(found_offsets)
    firsts = tracks.rows_from(seekers[pairs], others.first_start[sought[pairs]] - offsets)
    stops = tracks.rows_from(seekers[pairs], np.nextafter(others.last_end[sought[pairs]] - offsets, np.inf))
    return _Trials(pairs, firsts, stops - firsts, sought[pairs], offsets).take(stops > firsts)


def _widened(cosines: np.ndarray, first: int, last: int) -> tuple[int, int]:
    """Widen a run by the rows on each side whose cosines are about as high as the run's, whether they change or not."""
    distance = 1 - np.median(cosines[first : last + 1])
    margins = cosines - max(MIN_COSINE, 0.98 - 2 * distance)
    before, after = (np.append(0, np.cumsum(side)).argmax() for side in (margins[:first][::-1], margins[last + 1 :]))
    return first - int(before), last + int(after)


def _copied_wholes(
    tracks: Tracks, others: Tracks, wholes: _Trials, still_distance: float
) -> Iterator[tuple[int, float]]:
    """Yield the pair and score of whole videos that are alike throughout, and change alike or are nearly equal."""
    alignments = _Alignments(tracks, others, wholes)
    firsts, cosines = alignments.firsts, alignments.cosines
    least, means = np.minimum.reduceat(cosines, firsts), np.add.reduceat(cosines, firsts, dtype=float) / wholes.counts
    if not (is_alike := least >= MIN_COSINE).any():
        return
    evidence, motion = alignments.evidence_and_motion()
    is_telling = np.add.reduceat(motion, firsts) >= _TELLING_STEPS
    is_copy = is_alike & (1 - means <= still_distance) & (1 - least <= 2 * still_distance)
    for trial in np.flatnonzero(is_alike & is_telling).tolist():
        steps = evidence[alignments.of(trial)][:-1]
        is_copy[trial] = steps.sum() - np.convolve(steps, np.ones(_REACH), "valid").max() >= _MIN_EVIDENCE_OF_WHOLES
    for trial in np.flatnonzero(is_copy).tolist():
        yield int(wholes.pairs[trial]), float(means[trial])
