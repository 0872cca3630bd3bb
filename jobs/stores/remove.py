"""The job that removes videos, shots or a whole feature from a store."""

import logging
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from framebank.errors import FramebankError, UsageError
from framebank.options.definition import takes
from framebank.options.stores import RemoveOptions
from framebank.pipeline.filters.conditions import parse_where
from framebank.pipeline.sources.missing_files import MissingFiles, missing_files
from framebank.pipeline.store.changes import end_run
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.decisions.removals import ONE_SHOT, WHOLE_STORE, Removals, finish_removals, scope_of
from framebank.pipeline.store.decisions.removed_shots import finish_shot_removals
from framebank.pipeline.store.decisions.removing import Removal
from framebank.pipeline.store.feature import Feature, first_of, some_of
from framebank.pipeline.store.format.listing import new_run_name
from framebank.pipeline.store.id_lists import read_ids
from framebank.pipeline.store.job_remarks import counted
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.retiring import features_to_retire, retire_feature, videos_only_in
from framebank.pipeline.store.upkeep.unfinished_writes import settle
from framebank.pipeline.store.video_ids import digests_of
from framebank.results import FailedVideo
from framebank.spelling import option

log = logging.getLogger("framebank")


class Removed(int):
    """The number of videos and shots that `remove` took out."""

    ids: list[str]
    """Their ids, sorted."""
    shots: list[str]
    """Those of `ids` that are shots."""
    earlier: list[str]
    """The ids, or the feature, that were asked for, and had been removed before."""
    feature: str | None = None
    """The name of the feature that went as a whole."""
    failed: list[FailedVideo]
    """The videos that stay, because their files are missing but may only be out of reach."""
    run: str | None = None
    """The run's name, for `since`. A dry run has none."""

    @classmethod
    def of(cls, ids: Iterable[str], earlier: Iterable[str], shots: Iterable[str] = ()) -> Self:
        names = sorted(ids)
        removed = cls(len(names))
        removed.ids, removed.earlier, removed.shots, removed.failed = names, sorted(earlier), sorted(shots), []
        return removed

    def summary(self, is_dry: bool = False) -> str:
        """Return the line that the command prints at its end."""
        videos = sorted(set(self.ids).difference(self.shots))
        parts = [f"the feature {self.feature}"] if self.feature else []
        for noun, ids in {"video": videos, "shot": self.shots}.items():
            parts += [f"{counted(len(ids), noun)} ({first_of(ids, len(ids))})"] if ids else []
        text = f"{'would remove' if is_dry or not self.run else 'removed'} {' and '.join(parts) or '0 videos'}"
        text += f"; {len(self.earlier):,} removed earlier" if self.earlier else ""
        return text + (f"; kept {len(self.failed):,} whose files may only be out of reach" if self.failed else "")

    def as_json(self) -> dict[str, Any]:
        """Return what the command prints as JSON."""
        return {
            "run": self.run,
            "changed": bool(self.run and (self or self.feature)),
            "failed": self.failed,
            "removed": self.ids,
            "shots": self.shots,
            "feature": self.feature,
            "removed_earlier": self.earlier,
            "dry_run": self.run is None,
        }


@takes(RemoveOptions)
def remove(options: RemoveOptions) -> Removed:
    """Remove videos or shots with their columns, until `restore` takes them back. `compact` then frees their space.

    With `missing`, only those videos go whose files are surely deleted. With `model`, videos go from that feature
    alone, and with `all` too, the feature itself goes at once. If an id is unknown, nothing is removed.
    The same call finishes a killed one.
    """
    _check(options)
    store, run = Store(options.store), new_run_name()
    removed = _remove_feature(store, options, run) if options.all else _remove_ids(store, options)
    if not options.dry_run:
        store.refresh()
        end_run(store, run)
        removed.run = run
    return removed


def _check(options: RemoveOptions) -> None:
    (where_filter := parse_where(options.where)).require_values()
    is_narrowed = options.ids is not None or where_filter.texts or options.missing
    if options.model is not None and not options.model.strip():
        raise UsageError(f"{option('model')} is empty; leave it out to remove from every feature")
    if options.all and (is_narrowed or options.model is None):
        raise UsageError(f"{option('all')} removes one whole feature: give {option('model')}, and name no videos")
    if not (is_narrowed or options.all):
        choices = f"{option('ids')}, {option('where')} or {option('missing')}"
        raise UsageError(f"give ids, {choices}; or {option('model')} with {option('all')} for a whole feature")
    if options.deleted not in (None, [], ()) and not options.missing:
        raise UsageError(f"{option('deleted')} needs {option('missing')}")


def _remove_feature(store: Store, options: RemoveOptions, run: str) -> Removed:
    names = features_to_retire(store, str(options.model))
    if not options.dry_run:
        settle(store)
    if not (features := [store[name] for name in names if name in store.all_labels]):
        return Removed.of([], names)
    removed = Removed.of({video for feature in features for video in videos_only_in(store, feature, names)}, [])
    removed.feature = name = ", ".join(names)
    if [f.name for f in store.video_features() if f.spec.shots and len(f)] == names and Metadata(store).has_shots:
        log.warning("%s: no other feature has shots; their columns are hidden until they are extracted again", name)
    for feature in () if options.dry_run else features:
        retire_feature(store, feature, run)
    return removed


def _remove_ids(store: Store, options: RemoveOptions) -> Removed:
    model, where_filter = options.model, parse_where(options.where)
    # A shot that was removed or cut anew must not come to stand for its whole video.
    named, tests = read_ids(options.ids, store, may_be_empty=True, keeps_shots=True), where_filter.texts
    # Clashes of ids are settled first, since a video that lost one of these ids must not inherit it.
    if options.dry_run:
        finished = finish_removals(store, is_dry=True) | finish_shot_removals(store, is_dry=True)
    elif finished := settle(store).removed:
        # Said now, since the filter may not suit what is left, and then be refused.
        log.info("finished a removal that was cut short, of %s", some_of(finished))
    features = store.of_kind(model) or _named(store, model)
    only = features[0] if features else None
    wanted = selected_ids(store, named, tests, features or None, may_be_empty=True)
    removal = Removal(store, wanted or (), only)
    if removal.shots and (only or options.missing):
        other = option("model" if only else "missing")
        raise UsageError(f"shots go from every feature, so {other} cannot be given with {some_of(removal.shots)}")
    earlier = (wanted or set()) - removal.videos - removal.shots
    _require_removed(store, earlier, only)
    missing = MissingFiles()
    if options.missing:
        missing = missing_files(
            store, {v for f in features for v in f.ids} if only and wanted is None else wanted, options.deleted
        )
        removal = Removal(store, missing.gone, only)
    elif named is None and where_filter.has_negation:
        _refuse_everything(removal.videos, features or store.content_features, tests)
    if not options.dry_run:
        removal.commit()
    shots = removal.shots | Removals(store).among(finished, [ONE_SHOT])
    removed = Removed.of(removal.videos | finished | shots, earlier - finished - shots, shots)
    for doubt in missing.doubts():
        log.warning("%s", doubt)
    for folder, videos in missing.doubtful.items():
        error = missing.doubt_about(folder)
        removed.failed += [FailedVideo(id=video, source=missing.paths[video], error=error) for video in videos]
    return removed


def _named(store: Store, model: str | None) -> list[Feature]:
    return [store.records_named(model) or store.feature(model, may_be_empty=True)] if model else []


def _refuse_everything(videos: set[str], features: list[Feature], tests: Iterable[str]) -> None:
    """Refuse a filter with a negation that every video passes, as `rights!=okk` does."""
    passing = digests_of(videos)
    if len(videos) > 1 and all(np.isin(feature.id_digests(), passing).all() for feature in features):
        advice = f"If that is meant, test for the values that they have, or name them with {option('ids')}"
        raise UsageError(
            f"{option('where')} {' and '.join(tests)}: every video passes, so a value may be mistyped. {advice}"
        )


def _require_removed(store: Store, absent: set[str], only: Feature | None) -> None:
    """Raise unless each of these ids, which the store does not have, was removed before."""
    scopes = [WHOLE_STORE, ONE_SHOT, scope_of(only) if only else WHOLE_STORE]
    if unknown := absent - Removals(store).among(absent, scopes):
        raise FramebankError(f"{only.folder if only else store.path}: lacks {some_of(unknown)}. Nothing was removed")
