"""Deciding which of a feature's entries count. docs/internals.md states these rules under "Which entry counts"."""

import numpy as np

from framebank.pipeline.sequences import bounds_of
from framebank.pipeline.store.format.entries import Kind, fields_of

_ROW_NUMBER_BITS = 32
_FITS_THE_CACHE = 10_000


class Catalogue:
    """The videos that a table of entries makes visible, and the entries that describe each.

    The result does not depend on the entries' order or on repeats, except that of two equal entries the later one is
    chosen. Unless its docstring says otherwise, an attribute holds positions in `entries`. Visible videos are
    numbered in the order of `origins`. A *chunk* is an entry with some of a video's rows; a short video has just one.
    """

    origins: np.ndarray
    """The origins of the visible videos, sorted."""
    chunks: np.ndarray
    """The entries that hold the rows: those of video n are `chunks[bounds[n] : bounds[n + 1]]`."""
    bounds: np.ndarray
    locations: np.ndarray
    """Per video, the entry that says where its file is now."""
    unfinished: np.ndarray
    """Chunks that are newer than anything complete, ordered by origin, generation and first row."""
    removals: np.ndarray
    failures: np.ndarray
    """Failures that no later success has mended."""
    renamed: np.ndarray
    """Per video, whether an earlier video has the same id, so that this one is read with its origin appended."""
    twins: np.ndarray
    """Chunks of hidden copies of a visible video, which two writers stored at once under one id."""

    def __init__(self, entries: np.ndarray) -> None:
        self.entries = entries
        self._kinds = entries["kind"].copy()
        winners = self._choose_generations()
        self._follow_moves(winners)
        self._find_failures(np.concatenate([winners, self.locations]))
        self._settle_id_clashes()

    @property
    def first_entries(self) -> np.ndarray:
        """Per video, the chunk that has its first rows."""
        return self.chunks[self.bounds[:-1]]

    def needed(self) -> np.ndarray:
        """Return the entries that nothing outranks, which a compaction must keep."""
        kept = (self.chunks, self.unfinished, self.twins, self._live_moves, self.removals, self.failures)
        return np.flatnonzero(np.bincount(np.concatenate(kept)))

    def _choose_generations(self) -> np.ndarray:
        """Choose each origin's highest complete generation, and return the first entry of each.

        A removal is a complete generation of no rows.
        """
        entries = self.entries
        kind, (origin, first_row, count, total_rows) = (
            self._kinds,
            fields_of(entries, "origin", "first_row", "count", "total_rows"),
        )
        positions = np.flatnonzero(kind <= Kind.REMOVED)
        positions = positions[np.argsort(origin[positions])]
        origin = origin[positions]
        # Most origins have one entry, which is whole. Only the others are sorted by five keys, and compared.
        is_plain = _differs_from_previous(origin) & _is_last_of_run(origin)
        is_plain &= ((first_row == 0) & (count == total_rows))[positions]
        begins_version, is_winning, adds_rows, is_complete = flags = np.ones((4, len(positions)), bool)
        others = positions[~is_plain]
        keys = (-others, -count[others], first_row[others], entries["generation"][others], origin[~is_plain])
        positions[~is_plain] = others = others[np.lexsort(keys)]
        flags[:, ~is_plain] = self._compare_versions(others)

        is_removal = (kind == Kind.REMOVED)[positions]
        winners = positions[is_winning & begins_version]
        self.removals = positions[is_winning & begins_version & is_removal]
        # A removal can share its generation with rows, and the version's first entry says which it is.
        is_visible = is_winning & ~is_removal[begins_version][np.cumsum(begins_version) - 1]
        self.origins, is_chosen = origin[is_visible & begins_version], is_visible & adds_rows
        self.chunks = positions[is_chosen]
        self.bounds = np.append(np.flatnonzero(begins_version[is_chosen]), len(self.chunks))
        incomplete = positions[~is_complete & adds_rows]
        self.unfinished = incomplete[self._is_newer(incomplete, winners)]
        return winners

    def _compare_versions(self, positions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Tell for each chunk whether it begins a version, is of the winning one, adds rows, and is of a complete one.

        A version is all the chunks of one origin and generation. The chunks are sorted by origin, generation and first
        row; then the longest is first, and then the latest.
        """
        origin, generation, first_row, row_count, total_rows = (
            self.entries[field][positions] for field in ("origin", "generation", "first_row", "count", "total_rows")
        )
        begins_version = _differs_from_previous(origin) | _differs_from_previous(generation)
        version_of_chunk = np.cumsum(begins_version) - 1
        covered_rows = _running_maximum_per_group(first_row + row_count, version_of_chunk)
        covered_before = np.where(begins_version, 0, np.roll(covered_rows, 1))
        adds_rows = begins_version | (covered_rows > covered_before)
        is_complete = covered_rows[np.roll(begins_version, -1)] == total_rows[begins_version]
        leaves_gap = first_row > covered_before
        is_complete[version_of_chunk[leaves_gap]] = False

        complete_versions, is_winning = np.flatnonzero(is_complete), np.zeros(len(is_complete), bool)
        is_winning[complete_versions[_is_last_of_run(origin[begins_version][complete_versions])]] = True
        return begins_version, is_winning[version_of_chunk], adds_rows, is_complete[version_of_chunk]

    def _follow_moves(self, winners: np.ndarray) -> None:
        """Point each video at its newest move, among those that are about the very content of its rows."""
        entries, self.locations = self.entries, self.first_entries
        moves = np.flatnonzero(self._kinds == Kind.MOVED)
        moves = moves[self._is_newer(moves, winners)]
        videos = positions_in(self.origins, entries["origin"][moves])
        of_visible, first_entries = moves[videos >= 0], self.locations[videos[videos >= 0]]
        content = entries[["fingerprint", "shots_digest"]]
        applied = self._newest(of_visible[content[of_visible] == content[first_entries]])
        self.locations[positions_in(self.origins, entries["origin"][applied])] = applied
        # A newer move that fits no rows is kept too, since its rows may be in a shard that is still to come.
        self._live_moves = np.concatenate([applied, self._newest(moves)])

    def _find_failures(self, successes: np.ndarray) -> None:
        failures = self._newest(np.flatnonzero(self._kinds == Kind.FAILED))
        self.failures = failures[self._is_newer(failures, self._newest(successes))] if len(failures) else failures

    def _settle_id_clashes(self) -> None:
        """Let the earliest of the videos that claim one id keep it. Rename the others, but hide mere copies."""
        entries, first_entries = self.entries, self.first_entries
        self.renamed, self.twins = np.zeros(len(first_entries), bool), first_entries[:0]
        # Entries without rows, such as those of columns, only describe a video, so they claim no id.
        total_rows, id_digests = fields_of(entries, "total_rows", "id_digest")
        if not total_rows.any():
            return
        ids = np.where((total_rows > 0)[first_entries], id_digests[first_entries], self.origins)
        if _differs_from_previous(np.sort(ids)).all():
            return
        order = np.lexsort((self.origins, entries["claimed"][first_entries], ids))
        keeps_id = _differs_from_previous(ids[order])
        losers = order[~keeps_id]
        keeper_of_loser = order[keeps_id][np.cumsum(keeps_id) - 1][~keeps_id]
        self.renamed[losers] = True

        content = entries[["fingerprint", "clip_start", "clip_end"]]
        stays = np.ones(len(first_entries), bool)
        stays[losers] = content[first_entries[losers]] != content[first_entries[keeper_of_loser]]
        chunk_counts = np.diff(self.bounds)
        chunk_stays = np.repeat(stays, chunk_counts)
        self.twins, self.chunks = self.chunks[~chunk_stays], self.chunks[chunk_stays]
        self.bounds = bounds_of(chunk_counts[stays])
        self.origins, self.locations, self.renamed = self.origins[stays], self.locations[stays], self.renamed[stays]

    def _newest(self, positions: np.ndarray) -> np.ndarray:
        """Return the newest of these entries for each origin, in the order of origins."""
        positions = positions[np.lexsort((self.entries["generation"][positions], self.entries["origin"][positions]))]
        return positions[_is_last_of_run(self.entries["origin"][positions])]

    def _is_newer(self, positions: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        """Tell for each entry whether it is newer than its origin's rival. `rivals` is sorted by origin."""
        if not len(positions):
            return np.zeros(0, bool)
        origins, generations = self.entries["origin"], self.entries["generation"]
        rival = positions_in(origins[rivals], origins[positions])
        # An origin with no rival has the position -1, which picks the appended generation.
        return generations[positions] > np.append(generations[rivals], -1)[rival]


def positions_in(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return where each value is in a sorted array, or -1 where it is absent."""
    if not len(ordered):
        return np.full(len(values), -1)
    if min(len(ordered), len(values)) > _FITS_THE_CACHE:  # then sorted values are found several times as fast
        positions, order = np.empty(len(values), int), np.argsort(values)
        positions[order] = ordered[:-1].searchsorted(values[order])
    else:
        positions = ordered[:-1].searchsorted(values)
    return np.where(ordered[positions] == values, positions, -1)


def _running_maximum_per_group(row_numbers: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the maximum so far, starting anew in each group. `groups` never decreases.

    NumPy has no such scan, so each group is lifted above all earlier ones, scanned with them, and lowered again.
    """
    lift = groups << _ROW_NUMBER_BITS
    return np.maximum.accumulate(lift + row_numbers) - lift


def _differs_from_previous(values: np.ndarray) -> np.ndarray:
    differs = np.ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs


def _is_last_of_run(values: np.ndarray) -> np.ndarray:
    return np.roll(_differs_from_previous(values), -1)
