"""What `derived/` holds for each feature, and freeing it once the feature is removed or its folder deleted.

A file goes only if it has a name that framebank gives in that place, and no link is followed, since one may lead to
what another store uses.
"""

import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress

from framebank.pipeline.store.backends.paths import LocalPath, StorePath
from framebank.pipeline.store.format.listing import DERIVED
from framebank.pipeline.store.retired import FEATURE_FILE, UNFINISHED_FILE, retired_names
from framebank.pipeline.store.spec import EMBEDDING, FeatureSpec, folder_safe
from framebank.pipeline.store.store import read_label

log = logging.getLogger("framebank")

_CATALOGUE = r"\d{8}T\d{6}Z-[0-9a-f]{6}\.catalogue"
_INDEX_FILE = r"(index\.faiss|lists\.bin|arrays\.safetensors|checksums\.json)"
WINDOW_FILE = r"[0-9a-f]{16}-[0-9a-f]{12}\.windows"
WORD_PART = r"[0-9a-f]{16}"
# By folder of derived/, the paths below it that framebank writes.
_WRITTEN_FILES = {
    "indexes": rf"[^/]+/(index\.json|[a-z]+-[0-9a-f]{{12}}/{_INDEX_FILE})",
    "catalogues": rf"[^/]+/{_CATALOGUE}",
    "windows": rf"[^/]+/{WINDOW_FILE}",
    "words": rf"[^/]+/{WORD_PART}/(part\.json|meta\.json|records|[0-9a-f]{{32}}\.[a-z]+)",
    "banks": r".+-\w*-[0-9a-f]{16}\.safetensors",
    "texts": r"[^/]+/[0-9a-f]{16}\.safetensors",
    "heads": rf"[^/]+/([^/]+@[^/]+/{FEATURE_FILE}|.+/({_CATALOGUE}|{WINDOW_FILE}))",
}


def head_hints(features: Iterable[str], encoders: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the label's hints for a head's embeddings: the features and text encoders that the head needs."""
    return {"features": json.dumps(list(features)), "encoders": json.dumps(list(encoders))}


def derived_from(store: StorePath, feature: str, spec: FeatureSpec) -> list[StorePath]:
    """Return what `derived/` holds for a feature, with what it shares with others: its model's texts, and heads."""
    derived = store / DERIVED
    heads = (derived / "heads").names()
    heads = [head for head in heads if feature in json.loads(_hints_of(derived / "heads" / head).get("features", "[]"))]

    def is_its(kind: str, name: str) -> bool:
        if kind in ("banks", "texts"):
            return spec.step == EMBEDDING and _is_of_encoder(kind, name, spec.model, spec.weights)
        return name == feature or name in heads

    return [derived / kind / name for kind in _WRITTEN_FILES for name in (derived / kind).names() if is_its(kind, name)]


def free_leftovers(store: StorePath) -> int:
    """Delete the indexes, window tables, header caches, banks, texts and heads' embeddings that no feature uses.

    Return their bytes.
    """
    derived = store / DERIVED
    # Listed before the features, so that nothing of a feature that is made meanwhile can look left over.
    names = {kind: (derived / kind).names() for kind in _WRITTEN_FILES if not _is_link(derived / kind)}
    retired = retired_names(store)
    labels = {name: read_label(store / name) for name in set(store.names()) - retired if "@" in name[1:]}
    encoders = [(label.spec.model, label.spec.weights) for label in labels.values() if label]
    unused_heads = []
    for head in names.get("heads", ()):
        hints = _hints_of(derived / "heads" / head)
        # Embeddings that do not name their features stay.
        if set(json.loads(hints.get("features", "[]"))) <= labels.keys():
            encoders += json.loads(hints.get("encoders", "[]"))
        else:
            unused_heads.append(head)

    def is_unused(kind: str, name: str) -> bool:
        if kind in ("banks", "texts"):
            # A folder with no label, such as a link to a disk that is away, may be of any model.
            return all(labels.values()) and not any(_is_of_encoder(kind, name, *encoder) for encoder in encoders)
        return name in unused_heads or (kind != "heads" and "@" in name and name not in labels)

    unused = [(kind, name) for kind in names for name in names[kind] if is_unused(kind, name)]
    if freed_bytes := sum(_free(derived / kind / name, name, _WRITTEN_FILES[kind]) for kind, name in unused):
        log.info("freed %.1f MB that %s held for deleted features", freed_bytes / 1e6, derived)
    return freed_bytes


def _hints_of(head: StorePath) -> dict[str, str]:
    labels = (read_label(head / name) for name in head.names() if "@" in name)
    return next((label.hints for label in labels if label), {})


def _is_of_encoder(kind: str, name: str, model: str, weights: str) -> bool:
    """Tell whether a bank or a folder of texts is a model's. Imported rows may name no weights, and then any fit."""
    stem = folder_safe(model)[-100:] if kind == "banks" else folder_safe(model)
    return bool(re.match(rf"{re.escape(stem)}-{re.escape(weights[:16]) or '[^-]*'}(-[0-9a-f]{{16}}\.|$)", name))


def _free(path: StorePath, relative: str, written_files: str) -> int:
    """Delete framebank's files at or below a path, and the folders that this empties. Return the files' bytes."""
    if _is_link(path):
        return 0
    freed_bytes = 0
    with suppress(OSError):  # another compaction was first, or a file of the user's keeps the folder
        # A label goes last, so that a compaction that is killed leaves the next one something to go by.
        if names := sorted(path.names(), key=lambda name: ("@" in name, name == "feature.json")):
            freed_bytes = sum(_free(path / name, f"{relative}/{name}", written_files) for name in names)
        elif re.fullmatch(f"{written_files}|{UNFINISHED_FILE}", relative):
            freed_bytes = path.size_bytes()
            path.delete()
        if isinstance(path, LocalPath):
            path.rmdir()
    return freed_bytes


def _is_link(path: StorePath) -> bool:
    return isinstance(path, LocalPath) and path.is_symlink()
