"""Stores of known rows, written directly."""

import numpy as np

from framebank.index.scoring import bank
from framebank.pipeline.queries.encoders import Encoder, vector_dim
from framebank.pipeline.store.format.entries import Entry, Identity, Kind, Rows, digest
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store


def fill(store, model, videos, rows_per_shot=None, **spec):
    """`videos` has each id's rows, which are a second each."""
    opened, has_shots = Store(store, create=True), rows_per_shot is not None
    spec = FeatureSpec(**{"model": model, "weights": "", "sampling": Sampling("fps", 1.0), "shots": has_shots} | spec)
    feature, generation, entries = opened.claim(Label(spec)), opened.new_generation(), []
    for name, values in videos.items():
        times = np.arange(len(values) + 1.0)
        shots = np.array([f"shot{name}_{n // (rows_per_shot or 1) + 1}" for n in range(len(values))], object)
        rows = Rows(np.array(values, np.float16), times[:-1], times[1:], shots if has_shots else None)
        identity = Identity(name, digest(name), 1)
        entries.append(
            Entry(Kind.ROWS, generation, identity, name, duration=len(values), rows=rows, total_rows=len(values))
        )
    write_shard(feature.folder, spec, entries, "test")


def without_penalties(store):
    """Give each feature a bank that matches nothing, so that a test's known cosines are the scores."""
    opened = Store(store)
    for feature in opened.features:
        zeros = np.zeros((len(bank.SENTENCES), vector_dim(feature)), np.float32)
        bank._write(bank._file_in(opened.path, Encoder.of(feature)), zeros)


def scenes(count, length, dim=64, seed=0, prefix="v"):
    """Videos whose rows drift about a theme of their own."""
    random = np.random.default_rng(seed)
    themes = np.random.default_rng(0).normal(size=(50, dim))[random.integers(50, size=count)]
    lengths = random.integers(1, length + 1, count)
    return {
        f"{prefix}{n:04}": 1 + themes[n] + 0.6 * random.normal(size=dim) + 0.6 * random.normal(size=(lengths[n], dim))
        for n in range(count)
    }
