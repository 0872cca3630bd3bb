"""What the store's other folders mean for a job's step: it can be needless for a video, or its rows outranked."""

import functools
import json
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from framebank.pipeline.planning.shot_choosing import StoredRows
from framebank.pipeline.sources.finding.video_names import SOUND_SUFFIXES, has_suffix
from framebank.pipeline.steps.shot_finding import FINDING
from framebank.pipeline.steps.step import Step
from framebank.pipeline.store.decisions.corrections import paired
from framebank.pipeline.store.decisions.removals import hide_entries
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.spec import EMBEDDING, FeatureSpec
from framebank.pipeline.store.store import Store

SOUND_ONLY = "sound_only"
"""A key of the `details` of rows, which is set if their file has no picture."""
_STEPS_OF_PICTURES = (EMBEDDING, FINDING, "screen", "caption")


def sound_files(store: Store) -> dict[int, str]:
    """Return by origin the paths of the sound files that a job has taken: stored, unfinished or failed."""
    others = [feature for feature in store.extracted_features if feature.spec.step not in _STEPS_OF_PICTURES]
    if not others:
        return {}
    of_pictures = [feature for feature in store.extracted_features if feature not in others]
    seen = np.concatenate([np.zeros(0, np.int64), *(feature.origins for feature in of_pictures)])
    refused = {origin for f in of_pictures for origin in f.entries["origin"][f.catalogue.failures].tolist()}
    paths = {}
    for feature in others:
        for failure in feature.failures() if feature.spec.has_words else ():
            if failure.identity.origin not in refused and has_suffix(failure.source, SOUND_SUFFIXES):
                paths[failure.identity.origin] = failure.source
        for chunk in map(feature.entry_at, feature.catalogue.unfinished.tolist()):
            if chunk.detail(SOUND_ONLY):
                paths[chunk.identity.origin] = chunk.source
        numbers = np.flatnonzero(~np.isin(feature.origins, seen))
        all_texts = feature.all_texts_of(("details", "sources"), numbers)
        for origin, texts in zip(feature.origins[numbers].tolist(), all_texts, strict=True):
            if texts and texts[-2] and json.loads(texts[-2]).get(SOUND_ONLY):
                paths[origin] = texts[-1]
    return paths


def forget_refusals_of_sound(store: Store, generation: int) -> None:
    """Hide the failures from before a `generation` that steps of pictures had with files now stored as sound."""
    failing = [f for f in store.extracted_features if f.spec.step in _STEPS_OF_PICTURES and len(f.catalogue.failures)]
    path_digests = [digest(path) for path in sound_files(store).values()] if failing else []
    refusals = [feature.entries[feature.catalogue.failures] for feature in failing]
    stale = [r[np.isin(r["source_digest"], path_digests) & (r["generation"] < generation)] for r in refusals]
    keys = np.concatenate([np.zeros(0, np.int64), *(paired(r["origin"], r["generation"]) for r in stale)])
    # A refusal is recorded in each of its job's steps, those of words too.
    for feature in store.extracted_features if len(keys) else ():
        failures = feature.entries[feature.catalogue.failures]
        is_stale = np.isin(paired(failures["origin"], failures["generation"]), keys)
        if is_stale.any():
            with suppress(FileNotFoundError):  # a compaction has replaced a shard, and the next job will see to it
                hide_entries(feature, feature.catalogue.failures[is_stale])


class Coverage:
    """Answers the planner's questions about step n of `steps`.

    For a step whose spec is in `replaceable`, current rows in another folder of its kind will do. Any other step of
    words was asked for by name, so its rows must be the newest of their kind, which are those that readers see.
    """

    def __init__(
        self,
        store: Store,
        steps: Sequence[Step] = (),
        replaceable: Collection[FeatureSpec] = (),
        takes_sound: bool = False,
    ) -> None:
        self._store = store
        self._steps = steps
        self._replaceable = replaceable
        self._takes_sound = takes_sound
        self._outranked = {
            number: _outranked_origins(store, step.spec)
            for number, step in enumerate(steps)
            if step.spec.has_words and step.spec not in replaceable
        }

    def is_sound(self, origin: int, path: str) -> bool:
        """Tell whether a file had no picture when it was last read or, where sound files are taken, is named as one."""
        return origin in self._sounds or (self._takes_sound and has_suffix(path, SOUND_SUFFIXES))

    def spares(self, step_number: int, origin: int, path: str, stored: Sequence[StoredRows], must_renew: bool) -> bool:
        """Tell whether a step is needless for a video. With `must_renew`, no other folder's rows will do."""
        if not self._steps:
            return False
        step, current = self._steps[step_number], [rows.feature.spec for rows in stored if rows.is_current]
        if step.needs_picture():
            # A changed file with a video's extension may have got pictures.
            return self.is_sound(origin, path) and (bool(current) or has_suffix(path, SOUND_SUFFIXES))
        may_yield = step.spec in self._replaceable and step.spec not in current and not must_renew
        return may_yield and any(spec.step == step.spec.step for spec in current)

    def are_outranked(self, step_number: int, origins: np.ndarray) -> np.ndarray:
        """Tell for each video whether the step's rows must be made again, to count instead of another folder's."""
        outranked = self._outranked.get(step_number, np.zeros(0, np.int64))
        return outranked.searchsorted(origins, "right") > outranked.searchsorted(origins)

    @functools.cached_property
    def _sounds(self) -> dict[int, str]:
        return sound_files(self._store) if any(step.needs_picture() for step in self._steps) else {}


def _outranked_origins(store: Store, spec: FeatureSpec) -> np.ndarray:
    feature = store.with_spec(spec)
    is_outranked = np.zeros(len(feature), bool)
    for other in store.extracted_features:
        if other.spec.step == spec.step and other.spec != spec:
            there = other.numbers_of_origins(feature.origins)
            is_outranked |= np.append(other.generations, -1)[there] > feature.generations
    return feature.origins[is_outranked]
