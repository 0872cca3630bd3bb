"""What the page's second view shows: features, coverage, failures and jobs."""

import json
import time
from contextlib import suppress
from typing import Any

import numpy as np

from framebank.pipeline.encoders import has_text_side
from framebank.pipeline.store.inspection import described
from framebank.pipeline.store.store import DERIVED, RUNS, Store

_LISTED_FAILURES = 1000
_LISTED_RUNS = 20
# A job that runs writes its report every ten seconds.
_SILENT_SECONDS = 120


def overview(store: Store, ids: set[str] | None) -> dict[str, Any]:
    found = described(store, ids)
    digests = [np.zeros(0, np.int64), *(feature.entries["id_digest"][feature.heads] for feature in store.features)]
    videos = len(ids or np.unique(np.concatenate(digests)))
    for feature in found["features"]:
        feature["text"] = has_text_side(store.labels[feature["name"]].spec)
        feature["indexed"] = (store.path / DERIVED / "indexes" / feature["name"] / "index.json").exists()
        feature["coverage"] = min(1, feature["videos"] / max(videos, 1))
    failures = {"failed": found["failed"][:_LISTED_FAILURES], "failures": len(found["failed"])}
    return {"name": store.path.name, "videos": videos, "features": found["features"], "runs": _runs(store)} | failures


def _runs(store: Store) -> list[dict[str, Any]]:
    runs = []
    for path in sorted((store.path / RUNS).glob("*.json"), reverse=True)[:_LISTED_RUNS]:
        with suppress(OSError, ValueError, KeyError):
            report = json.loads(path.read_bytes())
            run = {
                key: report[key] for key in ("run", "status", "features", "to_extract", "extracted", "failed", "limit")
            }
            if run["status"] == "running" and time.time() - path.stat().st_mtime > _SILENT_SECONDS:
                run["status"] = "stopped"
            seconds = report["working_seconds"]
            runs.append(run | {"speed": report["video_seconds"] / seconds if seconds else None})
    return runs
