"""Removing a whole feature or step, with what was derived from it."""

from collections.abc import Collection

import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.extractors.registry import ModelChoice
from framebank.pipeline.store.decisions.metadata import NO_ENTRY, Metadata
from framebank.pipeline.store.feature import Feature, first_of
from framebank.pipeline.store.job_remarks import counted
from framebank.pipeline.store.retired import delete_retired, retire, retired_spec
from framebank.pipeline.store.spec import COLUMNS, EMBEDDING, REMOVALS
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.leftovers import free_leftovers
from framebank.spelling import option


def features_to_retire(store: Store, model: str) -> list[str]:
    """Return the names of a kind of words' folders, or else of the one feature or step that a name stands for."""
    return [feature.name for feature in store.of_kind(model)] or [_feature_to_retire(store, model)]


def _feature_to_retire(store: Store, model: str) -> str:
    """The feature may have been retired already."""
    name = ModelChoice.parse(model).name
    known = [known for known, label in store.all_labels.items() if label.spec not in (COLUMNS, REMOVALS)]
    if name in known or name in store.retired:
        return name
    fitting = [known_name for known_name in known if known_name in store.names_for(model)]
    fitting = fitting or [step for step in known if step.partition("@")[0] == name]
    if len(fitting) > 1:
        raise UsageError(f"{store.path}: several features fit; choose one with {option('model')}: {', '.join(fitting)}")
    for retired in () if fitting else sorted(store.retired):
        spec = retired_spec(store.path, retired)
        if name == retired.partition("@")[0] or (
            spec and name == (spec.model if spec.step == EMBEDDING else spec.step)
        ):
            return retired
    if not fitting:
        raise UsageError(f"{store.path}: has no feature {name!r}; it has {', '.join(known) or 'none'}")
    return fitting[0]


def videos_only_in(store: Store, feature: Feature, going: Collection[str]) -> list[str]:
    """Return the videos that would go with one of the features that are `going`. Raise if paths or columns would.

    Beside embeddings or words only those count, since a video with neither is not searched or brought up to date.
    """
    id_digests = feature.id_digests()
    is_alone = np.ones(len(feature), bool)
    loses_path = feature.entries["stamp"][feature.catalogue.locations] != 0
    for other in store.content_features if feature.spec.is_content else store.video_features():
        if other.name not in going and len(other):
            numbers = other.numbers_of_ids(id_digests)
            is_alone &= numbers < 0
            loses_path &= (numbers < 0) | (other.entries["stamp"][other.catalogue.locations[numbers]] == 0)
    alone = np.flatnonzero(is_alone)
    is_known = loses_path.copy()
    if metadata := Metadata(store):
        is_known[alone] |= metadata.sole_entries(feature.origins[alone], id_digests[alone]) != NO_ENTRY
    if is_known.any():
        ids = list(filter(None, feature.ids_of(np.flatnonzero(is_known))))
        loss = f"the {'paths' if loses_path.any() else 'columns'} of {counted(len(ids), 'video')}"
        raise FramebankError(
            f"{feature.folder}: no other feature keeps {loss} ({first_of(ids, len(ids))}). "
            "Extract another model for them, or remove those videos first. Nothing was removed"
        )
    return list(filter(None, feature.ids_of(alone)))


def retire_feature(store: Store, feature: Feature, run: str) -> None:
    retire(store.path, feature.name, feature.spec, run)
    store.refresh()
    finish_retiring(store)


def finish_retiring(store: Store) -> None:
    """Delete what retired features have left: after a kill, or from a job that was running."""
    if names := [name for name in sorted(store.retired) if (store.path / name).as_listed().is_dir()]:
        # The folders go last, since they show the next writer that there is something to finish.
        free_leftovers(store.path)
        for name in names:
            delete_retired(store.path, name)
