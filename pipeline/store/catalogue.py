"""Which entries count. This is a function of a feature's entries alone, in any order and with any repeats."""

import numpy as np

from framebank.pipeline.store.entries import Kind


class Catalogue:
    """Every array here holds positions in `entries`. Visible videos are numbered in the order of `origins`."""

    origins: np.ndarray
    parts: np.ndarray
    """The entries that hold the rows: those of video n are `parts[bounds[n] : bounds[n + 1]]`."""
    bounds: np.ndarray
    locations: np.ndarray
    """Per video, the entry that says where its file is now."""
    unfinished: np.ndarray
    """Parts newer than anything whole, ordered by origin, generation and first row."""
    removals: np.ndarray
    failures: np.ndarray
    """Those that nothing newer has mended."""
    renamed: np.ndarray
    """Per video, whether an earlier one has its id, so that it goes by its id and origin."""
    twins: np.ndarray
    """Parts of copies of a visible video that two writers stored at once under one id. They stay hidden."""

    def __init__(self, entries: np.ndarray) -> None:
        self.entries = entries
        settled = self._choose_rows()
        self._follow_moves()
        self._find_failures(np.concatenate([settled, self.locations]))
        self._settle_id_clashes()

    @property
    def heads(self) -> np.ndarray:
        return self.parts[self.bounds[:-1]]

    def needed(self) -> np.ndarray:
        """All that a compaction must keep."""
        kept = (self.parts, self.locations, self.unfinished, self.removals, self.failures, self.twins)
        return np.unique(np.concatenate(kept))

    def _choose_rows(self) -> np.ndarray:
        """Per origin, the highest generation that is whole. A removal is whole with no rows."""
        entries = self.entries
        at = np.flatnonzero(entries["kind"] <= Kind.REMOVED)
        origin, generation, first, count = (entries[f][at] for f in ("origin", "generation", "first_row", "count"))
        order = np.argsort(origin)
        if (np.diff(origin[order]) == 0).any():
            order = np.lexsort((-count, first, generation, origin))
        at, origin, generation, first, count = (column[order] for column in (at, origin, generation, first, count))

        opens = _changes(origin) | _changes(generation)
        group, starts = np.cumsum(opens) - 1, np.flatnonzero(opens)
        reach = np.maximum.accumulate((group << 32) + first + count) - (group << 32)
        reached_before = np.where(opens, 0, np.roll(reach, 1))
        adds_rows = opens | (reach > reached_before)
        whole = reach[np.roll(opens, -1)] == entries["total_rows"][at[starts]]
        whole[group[first > reached_before]] = False

        candidates = np.flatnonzero(whole)
        winners = candidates[np.roll(_changes(origin[starts[candidates]]), -1)]
        settled = at[starts[winners]]
        is_removal = entries["kind"][settled] == Kind.REMOVED
        self.removals = settled[is_removal]
        self.origins = entries["origin"][settled[~is_removal]]
        visible = np.zeros(len(starts), bool)
        visible[winners[~is_removal]] = True
        chosen = visible[group] & adds_rows
        self.parts = at[chosen]
        self.bounds = np.append(np.flatnonzero(opens[chosen]), len(self.parts))
        partial = at[~whole[group] & adds_rows]
        self.unfinished = partial[self._is_newer(partial, settled)]
        return settled

    def _follow_moves(self) -> None:
        entries, self.locations = self.entries, self.heads
        moves = np.flatnonzero(entries["kind"] == Kind.MOVED)
        videos = positions_in(self.origins, entries["origin"][moves])
        moves, videos = moves[videos >= 0], videos[videos >= 0]
        move, head = entries[moves], entries[self.locations[videos]]
        applies = move["generation"] > head["generation"]
        for field in ("fingerprint", "shots_digest"):
            applies &= move[field] == head[field]
        moves = self._newest(moves[applies])
        self.locations[positions_in(self.origins, entries["origin"][moves])] = moves

    def _find_failures(self, successes: np.ndarray) -> None:
        failures = self._newest(np.flatnonzero(self.entries["kind"] == Kind.FAILED))
        self.failures = failures[self._is_newer(failures, self._newest(successes))] if len(failures) else failures

    def _settle_id_clashes(self) -> None:
        entries, heads = self.entries, self.heads
        self.renamed, self.twins = np.zeros(len(heads), bool), heads[:0]
        ids = entries["id_digest"][heads]
        if _changes(np.sort(ids)).all():
            return
        order = np.lexsort((self.origins, entries["claimed"][heads], ids))
        is_first = _changes(ids[order])
        later, holder = order[~is_first], order[is_first][np.cumsum(is_first) - 1][~is_first]
        content = entries[["fingerprint", "clip_start", "clip_end"]]
        self.renamed[later] = True
        stays = np.ones(len(heads), bool)
        stays[later] = content[heads[later]] != content[heads[holder]]
        sizes = np.diff(self.bounds)
        self.twins, self.parts = self.parts[np.repeat(~stays, sizes)], self.parts[np.repeat(stays, sizes)]
        self.bounds = np.append(0, np.cumsum(sizes[stays]))
        self.origins, self.locations, self.renamed = self.origins[stays], self.locations[stays], self.renamed[stays]

    def _newest(self, at: np.ndarray) -> np.ndarray:
        """One entry per origin, in the order of origins."""
        at = at[np.lexsort((self.entries["generation"][at], self.entries["origin"][at]))]
        return at[np.roll(_changes(self.entries["origin"][at]), -1)]

    def _is_newer(self, at: np.ndarray, than: np.ndarray) -> np.ndarray:
        """`than` has one entry per origin, in their order."""
        origins, generations = self.entries["origin"], self.entries["generation"]
        rival = positions_in(origins[than], origins[at])
        return generations[at] > np.append(generations[than], -1)[rival]


def positions_in(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where each value is in a sorted array, or -1."""
    if not len(ordered):
        return np.full(len(values), -1)
    at = np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)
    return np.where(ordered[at] == values, at, -1)


def _changes(values: np.ndarray) -> np.ndarray:
    changes = np.ones(len(values), bool)
    changes[1:] = values[1:] != values[:-1]
    return changes
