"""Handing features to other teams."""

from pathlib import Path

import numpy as np

from framebank.extractors.errors import FramebankError, UsageError
from framebank.pipeline.atomic import published
from framebank.pipeline.id_lists import Ids, read_ids
from framebank.pipeline.store.store import Store, StrPath


def export(
    store: StrPath, out: StrPath, *, format: str = "npz", model: str | None = None, ids: Ids | None = None
) -> int:
    """Write one `<id>.npz` per video or shot. Returns how many."""
    if format != "npz":
        raise UsageError(f"unknown --format {format!r}; choose npz")
    feature, path, count = Store(store).feature(model), Path(out).absolute(), 0
    if path.exists() and any(path.iterdir()):
        raise FramebankError(f"{out}: is not empty")
    path.parent.mkdir(parents=True, exist_ok=True)
    with published(path) as folder:
        for block in feature.blocks(read_ids(ids)):
            for unit, _, rows in block:
                file = folder / f"{unit}.npz"
                file.parent.mkdir(parents=True, exist_ok=True)
                np.savez(file, features=rows.features.astype(np.float32), start=rows.start, end=rows.end)
                count += 1
    return count
