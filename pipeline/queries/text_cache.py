"""The cache of texts' embeddings under a store's `derived/texts`. Its files are immutable."""

import secrets
from contextlib import suppress

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from framebank.errors import FramebankError
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.format.entries import digest


def read_cached(folder: StorePath, wanted_keys: np.ndarray) -> dict[int, np.ndarray]:
    """Return the embeddings of the texts with these keys. Damaged files are passed over.

    Of a file that has none of the texts that are still missing, only the keys are read.
    """
    embeddings: dict[int, np.ndarray] = {}
    names = []
    with suppress(FramebankError):
        names = sorted(name for name in folder.names() if name.endswith(".safetensors"))
    missing = set(wanted_keys.tolist())
    for name in names:
        if not missing:
            break
        with (
            suppress(OSError, SafetensorError, FramebankError),
            (folder / name).open_raw() as file,
            # By descriptor, since the local copy of a bucket's file may already be evicted from the disk cache.
            safe_open(f"/dev/fd/{file.fileno()}", "numpy") as tensors,
        ):
            keys = tensors.get_tensor("keys")
            if missing.isdisjoint(keys.ravel().tolist()):
                continue
            vectors = tensors.get_tensor("vectors")
            if tensors.metadata() == _checksum(keys, vectors):
                is_wanted = np.isin(keys, wanted_keys)
                embeddings.update(zip(keys[is_wanted].tolist(), vectors[is_wanted], strict=True))
                missing.difference_update(keys.tolist())
    return embeddings


def add_to_cache(folder: StorePath, keys: np.ndarray, vectors: np.ndarray) -> None:
    """Write embeddings to a new file of the cache, unless the store is read-only."""
    content = save({"keys": keys, "vectors": vectors}, _checksum(keys, vectors))
    with suppress(OSError, FramebankError):
        (folder / f"{secrets.token_hex(8)}.safetensors").publish(content)


def _checksum(keys: np.ndarray, vectors: np.ndarray) -> dict[str, str]:
    layout = f"{keys.dtype} {keys.shape} {vectors.dtype} {vectors.shape}"
    return {"checksum": f"{digest(vectors.data, digest(keys.data, digest(layout))):016x}"}
