"""Features that were removed as a whole, which are *retired*.

One file, `retired/NAME.json`, commits that: from then on the store has no such feature, whatever its folder still
holds, or gets from a job that was running. The file stays until the feature is made again.
"""

import json
import re
from contextlib import suppress

from framebank.pipeline.store.backends.cache import cached_copy
from framebank.pipeline.store.backends.paths import LocalPath, StorePath
from framebank.pipeline.store.format.shard import RECEIPTS
from framebank.pipeline.store.spec import FeatureSpec

RETIRED = "retired"
_SUFFIX = ".json"
_SHARD = r"[^/]+-[0-9a-f]{12}"
FEATURE_FILE = rf"(feature\.json|zz-last-merge|{_SHARD}\.h5|receipts/{_SHARD}[^/]*)"
"""The paths below a feature's folder that framebank writes."""
UNFINISHED_FILE = r"(.*/)?\.[0-9a-f]{16}\.partial(/[^/]+)?"


def retired_names(store: StorePath) -> set[str]:
    names = (store / RETIRED).names()
    return {name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX) and "@" in name[1:]}


def retired_spec(store: StorePath, name: str) -> FeatureSpec | None:
    """Return the spec that a retired feature had, or None if it is not retired, or its file is damaged."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return FeatureSpec.from_dict(json.loads(_file_of(store, name).read_bytes())["spec"])
    return None


def retire(store: StorePath, name: str, spec: FeatureSpec, run: str) -> None:
    """Commit the removal of a feature."""
    _file_of(store, name).publish(json.dumps({"spec": spec.to_dict(), "run": run}, indent=2).encode())


def delete_retired(store: StorePath, name: str) -> None:
    """Delete what a retired feature's folder holds. The user's own files stay, and so does the target of a link."""
    folder = store / name
    paths = [f"{RECEIPTS}/{receipt}" for receipt in (folder / RECEIPTS).names()] + folder.names()
    # Asked after the listing, so that no listed shard can be of a job that has made the feature again.
    if not _file_of(store, name).exists():
        return
    if isinstance(folder, LocalPath) and folder.is_symlink():
        folder.delete()
        return
    written = [folder / path for path in paths if re.fullmatch(f"{FEATURE_FILE}|{UNFINISHED_FILE}", path)]
    folder.each(lambda path: path.delete(), written)
    cached_copy(str(folder), "catalogue").drop()
    for emptied in (folder / RECEIPTS, folder):
        if isinstance(emptied, LocalPath):
            with suppress(OSError):
                emptied.rmdir()


def free_name(store: StorePath, name: str) -> None:
    """Let a retired feature be made again, with none of its old rows."""
    delete_retired(store, name)
    _file_of(store, name).delete()


def _file_of(store: StorePath, name: str) -> StorePath:
    return store / RETIRED / (name + _SUFFIX)
