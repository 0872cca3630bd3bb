"""The bank of generic sentences, which tells how well a video matches any text at all.

Some videos score high for every text, and crowd out the right ones. So a text's score loses a penalty: a share of the
mean of each row's best scores for the bank (nearest-neighbour normalisation, arXiv 2410.24114). docs/results.md says
which data chose the constants. Importing this module does not import torch.
"""

from __future__ import annotations

import logging
from contextlib import suppress

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from framebank.errors import FramebankError
from framebank.index.scoring.sentences import SENTENCES
from framebank.index.scoring.vectors import unit_length
from framebank.pipeline.queries.encoders import TEXT_VERSION, Encoder
from framebank.pipeline.store.backends.paths import StorePath
from framebank.pipeline.store.format.entries import digest
from framebank.pipeline.store.spec import folder_safe
from framebank.pipeline.store.store import DERIVED
from framebank.system.cache import Cache

log = logging.getLogger("framebank")

NEIGHBOURS = 32
WEIGHT = 2 / 3
DILUTION_WEIGHT = 0.25
LEAD_WEIGHT = 0.15
VERSION = f"{digest(repr((SENTENCES, TEXT_VERSION, NEIGHBOURS, WEIGHT, DILUTION_WEIGHT, LEAD_WEIGHT))):016x}"
"""What is derived with the bank records this, and is made again when it changes."""


class QueryBank:
    """The sentences' embeddings in one space. A row's penalty is `weight` x the mean of its `neighbours` best.

    `is_pooled` says that the space is a head's which gives a short video one row; see `windowing`.
    """

    def __init__(
        self,
        embeddings: np.ndarray,
        neighbours: int = NEIGHBOURS,
        weight: float = WEIGHT,
        key: int | None = None,
        is_pooled: bool = False,
    ) -> None:
        self.embeddings, self.neighbours, self.weight = np.ascontiguousarray(embeddings), int(neighbours), float(weight)
        self.key = digest(self.embeddings.data, int(VERSION, 16)) if key is None else int(key)
        """Identifies the bank in stored penalties. It is passed in if the embeddings' last bits vary by machine."""
        self.vectors, self.is_pooled = unit_length(embeddings), bool(is_pooled)


def bank_embeddings(encoder: Encoder, store: StorePath) -> np.ndarray:
    """Return the sentences' embeddings, not normalised, from the store or the user's cache, or else make them."""
    in_store = _file_in(store, encoder)
    if (embeddings := _read(in_store)) is not None:
        return embeddings
    # Without weights, nothing tells that the model of another store is the same one.
    in_cache = Cache("banks").file(in_store.name) if encoder.checkpoint.weights else None
    if in_cache and (content := in_cache.read()):
        return load(content)["embeddings"]
    log.info("%s: encoding %s generic sentences for text search, once", encoder.model, len(SENTENCES))
    embeddings = encoder.encode_texts(SENTENCES)
    _write(in_store, embeddings)
    if in_cache:
        in_cache.write(save({"embeddings": embeddings}))
    return embeddings


def stored_bank(encoder: Encoder, store: StorePath) -> QueryBank:
    """Return the bank, after putting it into the store if that lacks it, so that nobody's search has to make it."""
    in_store = _file_in(store, encoder)
    if (embeddings := _read(in_store)) is None:
        _write(in_store, embeddings := bank_embeddings(encoder, store))
    return QueryBank(embeddings)


def _file_in(store: StorePath, encoder: Encoder) -> StorePath:
    weights = encoder.weights or encoder.checkpoint.digest
    return store / DERIVED / "banks" / f"{folder_safe(encoder.model)[-100:]}-{weights[:16]}-{VERSION}.safetensors"


def _read(path: StorePath) -> np.ndarray | None:
    """Return the embeddings in a file, or None if it is absent or damaged."""
    with suppress(OSError, KeyError, SafetensorError, FramebankError):
        tensors = load(path.as_listed().read_bytes())
        if digest(tensors["embeddings"].tobytes()) == tensors["checksum"]:
            return tensors["embeddings"]
    return None


def _write(path: StorePath, embeddings: np.ndarray) -> None:
    with suppress(OSError, FramebankError):  # a read-only place costs only time
        path.publish(save({"embeddings": embeddings, "checksum": np.array([digest(embeddings.tobytes())])}))
