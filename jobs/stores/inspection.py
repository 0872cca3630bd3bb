"""Describing and checking a store."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from framebank.errors import FramebankError
from framebank.options.definition import takes
from framebank.options.stores import InspectOptions
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.decisions.metadata import Metadata
from framebank.pipeline.store.decisions.removals import Removals
from framebank.pipeline.store.feature import Feature, some_of
from framebank.pipeline.store.format.entries import Kind, are_finite
from framebank.pipeline.store.format.listing import DERIVED, shard_names
from framebank.pipeline.store.format.receipts import MissingShard, missing_shards
from framebank.pipeline.store.format.shard import TEXT_DATASETS, DamagedShard, Shard, receipt_path
from framebank.pipeline.store.selection import selected_ids
from framebank.pipeline.store.sizes import bytes_below, count_shots
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.upkeep.across_features import misnamed_videos
from framebank.pipeline.store.upkeep.leftovers import derived_from
from framebank.pipeline.store.video_ids import digests_of
from framebank.results import ColumnInfo, FailureInfo, StoreInfo


@takes(InspectOptions)
def info(options: InspectOptions) -> StoreInfo:
    """Describe the store's features with their sizes, its columns, and the files that failed with their causes."""
    opened = Store(options.store)
    wanted = selected_ids(opened, options.ids, options.where, may_be_empty=True)
    features, removals = list(opened.video_features()), Removals(opened)
    removal_count = len(removals.feature) if wanted is None else len(removals.among(wanted))
    # A shot stands for its video, except in the count of shots.
    shots = {s: v for f in features if wanted and f.spec.shots for s, v in f.videos_of(wanted).items() if s != v}
    videos = None if wanted is None else wanted.union(shots.values())
    description, path = described(opened, videos), opened.path.as_listed()
    id_digests, origins = _distinct_videos(features, videos)
    of_videos, of_shots = Metadata(opened).counts(origins, id_digests)
    columns = [
        ColumnInfo(name=name, videos=of_videos.get(name, 0), shots=of_shots.get(name, 0))
        for name in of_videos | of_shots
    ]
    for line in (lines := description["features"] + description["steps"]):
        feature = opened[line["name"]]
        named = {shot for shot, video in shots.items() if video not in (wanted or ())}
        line["shots"] = count_shots(feature, _numbers(feature, wanted)) + len(set(feature.shot_rows(named)[1]))
        line["bytes"] = bytes_below(path / feature.name)
        line["derived_bytes"] = sum(map(bytes_below, derived_from(path, feature.name, feature.spec)))
        line["spec"] = line.pop("spec")  # the longest goes last
    others = {*opened.all_labels, *opened.retired, DERIVED} - {line["name"] for line in lines}
    return StoreInfo(
        videos=len(origins),
        shots=max((line["shots"] for line in lines), default=0),
        removals=removal_count,
        bytes=sum(line["bytes"] for line in lines) + sum(bytes_below(path / name) for name in others),
        features=description["features"],
        steps=description["steps"],
        columns=columns,
        failed=description["failed"],
    )


def _distinct_videos(features: list[Feature], wanted: Collection[str] | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the digest of each video's id, and its origin."""
    tables = [np.stack([f.id_digests(), f.origins])[:, _numbers(f, wanted)] for f in features]
    id_digests, origins = np.hstack([np.zeros((2, 0), np.int64), *tables])
    id_digests, firsts = np.unique(id_digests, return_index=True)
    return id_digests, origins[firsts]


def described(store: Store, wanted: Collection[str] | None) -> dict[str, Any]:
    """Return the features, steps and failures of `info`, without the sizes and shots, which take longer."""
    features = store.features
    failed: dict[int, FailureInfo] = {}
    for feature in store.content_features:
        for entry in feature.failures():
            if wanted is None or entry.identity.id in wanted:
                record = FailureInfo(source=entry.source, error=entry.error, id=entry.identity.id, features=[])
                failed.setdefault(entry.identity.origin, record)["features"].append(feature.name)
    return {
        "features": [_describe(feature, wanted) for feature in features],
        "steps": [_describe(feature, wanted) for feature in store.video_features() if feature not in features],
        "failed": sorted(failed.values(), key=lambda record: record["source"]),
    }


def _describe(feature: Feature, wanted: Iterable[str] | None) -> dict[str, Any]:
    heads = feature.first_entries[_numbers(feature, wanted)]
    videos = feature.entries[["total_rows", "duration"]][heads]
    return {
        "name": feature.name,
        "dim": feature.dim,
        "videos": len(heads),
        "rows": int(videos["total_rows"].sum()),
        "hours": round(float(np.nansum(videos["duration"])) / 3600, 4),
        "unfinished": len(np.unique(feature.entries["origin"][feature.catalogue.unfinished])),
        "shards": len(feature.shards),
        "spec": feature.spec.to_dict(),
    }


def _numbers(feature: Feature, ids: Iterable[str] | None) -> np.ndarray:
    numbers = np.arange(len(feature)) if ids is None else feature.numbers_of_ids(digests_of(ids))
    return numbers[numbers >= 0]


@dataclass
class Verdict:
    """What `verify` found: the numbers of sound shards and rows, and the problems."""

    shards: int = 0
    rows: int = 0
    problems: list[str] = field(default_factory=list)
    """Each names a file or a feature, and the repair. The store is sound if there are none."""

    def as_json(self) -> dict[str, Any]:
        """Return what the command prints as JSON."""
        return {"sound": not self.problems, "shards": self.shards, "rows": self.rows, "problems": self.problems}


@takes(InspectOptions)
def verify(options: InspectOptions) -> Verdict:
    """Check that no shard is damaged or lost, and that each id is one video. `ids` narrows it to those videos."""
    opened, verdict = Store(options.store, uses_header_cache=False), Verdict()
    wanted = selected_ids(opened, options.ids, options.where)
    for name in opened.all_labels:
        folder, earlier_problems = opened.path / name, len(verdict.problems)
        for shard_name in sorted(shard_names(folder)):
            try:
                verdict.rows += _check(folder / shard_name, wanted)
                verdict.shards += 1
            except FileNotFoundError:
                pass  # merged by a compaction, which checked it
            except FramebankError as error:
                verdict.problems.append(str(error))
        try:
            if len(verdict.problems) == earlier_problems:
                losses = (_describe_loss(shard, wanted) for shard in missing_shards(opened[name]))
                verdict.problems += filter(None, losses)
        except FramebankError as error:
            verdict.problems.append(str(error))
    for feature, identities in [] if verdict.problems else misnamed_videos(opened):
        if clashing := [name for name in feature.ids_of(identities) if wanted is None or name in wanted]:
            cause = f"two jobs chose ids at once, and they disagree on {some_of(clashing)}"
            verdict.problems.append(f"{feature.folder}: {cause}. Run compact, which settles them")
    return verdict


def _describe_loss(shard: MissingShard, wanted: set[str] | None) -> str | None:
    if shard.has_damaged_receipt:
        repair = f"Put it back, or delete {receipt_path(shard.path)} and run extract again"
        return f"{shard.path}: the shard is missing, and its receipt is damaged. {repair}"
    losses = []
    for kind, what in {Kind.ROWS: "the rows", Kind.REMOVED: "the removal", Kind.MOVED: "the new path"}.items():
        ids = {entry.identity.id for entry in shard.lost if entry.kind == kind}
        if ids := ids if wanted is None else ids & wanted:
            losses.append(f"{what} of {some_of(ids, limit=20)}")
    if not losses:
        return None
    repair = "Put it back, or run extract or import again, and remove the ids whose files are gone"
    return f"{shard.path}: the shard is missing, and with it {'; '.join(losses)}. {repair}"


def _check(path: StorePath, wanted: set[str] | None) -> int:
    """Read a shard with all its checks, and return how many of its rows were wanted."""
    shard = Shard(path)
    names, *_ = (shard.texts(name) for name in TEXT_DATASETS)
    chosen = shard.entries["count"] > 0
    if wanted is not None:
        chosen &= np.array([name in wanted for name in names], bool)
    rows = shard.rows(shard.entries[chosen]) if chosen.any() else None
    if rows and not shard.spec.has_records and not are_finite(rows.features):
        raise DamagedShard(path, "a row is not finite")
    return int(shard.entries["count"][chosen].sum())
