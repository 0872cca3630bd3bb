"""What the page's second view shows: features, words, coverage, failures and jobs."""

import json
import time
from contextlib import suppress
from typing import Any

import numpy as np

from framebank.arguments import StrPath
from framebank.index.ann.description import IndexDescription, Unusable
from framebank.index.search.library import Library
from framebank.jobs.server.served import ServedVideos
from framebank.jobs.stores.inspection import described, info
from framebank.pipeline.queries.encoders import has_text_side
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.store import DERIVED, RUNS, Store

_LISTED_FAILURES = 1000
_LISTED_RUNS = 20
_RUN_KEYS = ("run", "status", "features", "to_extract", "extracted", "moved", "unchanged", "failed", "limit")
# A job that runs writes its report every ten seconds.
_SILENT_SECONDS = 120


def overview(served: ServedVideos, library: Library) -> dict[str, Any]:
    """Describe a store's features and words with their coverage, its failed files and its recent jobs."""
    store = served.store
    ids = served.ids_in(store.content_features)
    description = described(store, ids)
    video_count = served.count()
    indexed = _indexed_features(library)
    for feature in description["features"]:
        feature["text"] = has_text_side(store.labels[feature["name"]].spec)
        feature["indexed"] = feature["name"] in indexed
    words = [
        {key: step[key] for key in ("name", "videos", "hours")} | {"kind": step["spec"]["step"]}
        for step in description["steps"]
        if store.all_labels[step["name"]].spec.has_words
    ]
    for folder in (*description["features"], *words):
        folder["coverage"] = min(1, folder["videos"] / max(video_count, 1))
    failures = {"failed": description["failed"][:_LISTED_FAILURES], "failures": len(description["failed"])}
    return {
        "name": store.path.name,
        "revision": revision_of(store),
        "videos": video_count,
        "features": description["features"],
        "words": words,
        "searchable": _searchable(store),
        "runs": _runs(store),
    } | failures


def sizes(store: StrPath, videos: frozenset[str] | None) -> dict[str, Any]:
    """Return what only `info` has, since it takes longer. Bytes are of the whole store, so some `videos` have none."""
    found, is_whole = info(store, ids=videos), videos is None
    features = [
        {"name": feature["name"], "shots": feature["shots"], "bytes": feature["bytes"] if is_whole else None}
        for feature in (*found["features"], *found["steps"])
    ]
    size_bytes = found["bytes"] if is_whole else None
    return {"shots": found["shots"], "bytes": size_bytes, "features": features, "columns": found["columns"]}


def revision_of(store: Store) -> str:
    """Return a text that changes whenever the store's rows or columns do."""
    names = (f"{feature.name}/{shard.path.name}" for feature in store.all_features for shard in feature.shards)
    return f"{digest(' '.join(sorted(names))):x}"


def _indexed_features(library: Library) -> set[str]:
    """Return the features that have an index. Features that are read as one share an index, under the first's name."""
    store, names = library.store, set()
    for name in store.labels:
        with suppress(Unusable):
            IndexDescription.read(store.path.as_listed() / DERIVED / "indexes" / name)
            names.add(name)
    for joint in store.searchable:
        owner, *others = joint.constituents
        if others and owner.name in names and (searcher := library.feature_space(joint.name).searcher()):
            held = searcher.feature.id_digests()[searcher.indexed]
            names.update(other.name for other in others if np.isin(other.id_digests(), held).any())
    return names


def _searchable(store: Store) -> list[dict[str, Any]]:
    """List what can be searched. A `choice` is the model's name where that will do, since it outlasts new features."""
    features = store.searchable
    models = [feature.name.partition("@")[0] for feature in features]
    return [
        {
            "name": feature.name,
            "choice": model if models.count(model) == 1 else feature.name,
            "text": has_text_side(feature.spec),
        }
        for feature, model in zip(features, models, strict=True)
    ]


def _runs(store: Store) -> list[dict[str, Any]]:
    """Summarise the newest jobs from their reports, leaving out reports that cannot be read."""
    runs = []
    folder = store.path.as_listed() / RUNS
    report_names = sorted((name for name in folder.names() if name.endswith(".json")), reverse=True)
    for name in report_names[:_LISTED_RUNS]:
        path = folder / name
        with suppress(OSError, ValueError, KeyError):
            report = json.loads(path.read_bytes())
            run = {key: report[key] for key in _RUN_KEYS}
            if run["status"] == "running" and time.time() - path.modified_ns() / 1e9 > _SILENT_SECONDS:
                run["status"] = "stopped"
            working_seconds = report["working_seconds"]
            runs.append(run | {"speed": report["video_seconds"] / working_seconds if working_seconds else None})
    return runs
