"""Choosing the shots in which a video is sampled. Stored shots may be corrected ones, so they go before found ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from framebank.pipeline.shots.tables import NoShots, Shot, ShotList, Shots, StoredShots, shots_digest
from framebank.pipeline.steps.shot_finding import FoundShots
from framebank.pipeline.store.feature import Feature
from framebank.pipeline.store.spec import EMBEDDING


class StoredRows(NamedTuple):
    """Rows that a feature has, or had, of a video."""

    feature: Feature
    fields: np.void
    """The video's newest entry, as an element of the feature's entry table."""
    is_current: bool
    """Whether the rows are visible, and are of the content that the video's file has now."""
    is_outdated: bool
    """Whether the rows are known to be of other content."""

    @property
    def has_shots(self) -> bool:
        return self.feature.spec.shots and self.feature.spec.step == EMBEDDING


class ChosenShots(NamedTuple):
    shots: list[Shot] | None = None
    digest: int = 0
    """Rows that were stored with this digest have these shots."""
    made_for: tuple[str, float] | None = None
    """If a table's shots may be those of the file's earlier content: the table, and that content's duration."""


def choose_shots(
    lookup: Shots, feature: Feature, video: str, source: str, stored: Sequence[StoredRows], redo: bool, finds: bool
) -> ChosenShots:
    """Return the shots for one feature's rows of a video, or raise VideoError.

    If the video's task `finds` its shots, and those are the ones to use, there are none yet.
    """
    current = [rows for rows in stored if rows.is_current and rows.has_shots]
    current.sort(key=lambda rows: (rows.feature is feature, rows.fields["generation"]), reverse=True)
    if isinstance(lookup, FoundShots):
        found = {shots_digest(shots): shots for shots in lookup.by_any_version(video)} if current else {}
        for rows in current:
            if (digest := int(rows.fields["shots_digest"])) not in found:
                return _stored_shots(rows, video)
            if not redo:
                return ChosenShots(found[digest], digest)
        if finds:
            return ChosenShots()
    try:
        shots = lookup.of(video, source)
    except NoShots:
        if not current:
            raise
        return _stored_shots(current[0], video)
    alike = [rows for rows in stored if rows.has_shots and rows.fields["shots_digest"] == shots_digest(shots)]
    if isinstance(lookup, ShotList) and not redo and alike and all(rows.is_outdated for rows in alike):
        return ChosenShots(shots, shots_digest(shots), (str(lookup.path), float(alike[0].fields["duration"])))
    if isinstance(lookup, ShotList) and not redo and current and not alike and lookup.is_older_than(source):
        return ChosenShots(shots, shots_digest(shots), (str(lookup.path), shots[-1].end - shots[0].start))
    return ChosenShots(shots, shots_digest(shots))


def _stored_shots(rows: StoredRows, video: str) -> ChosenShots:
    return ChosenShots(StoredShots(rows.feature).of(video, ""), int(rows.fields["shots_digest"]))
