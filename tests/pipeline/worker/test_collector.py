"""What a worker holds between two commits."""

import functools
import threading
import weakref

import numpy as np
import torch
from brightness_step import Brightness

from framebank.pipeline.steps.step import Computation
from framebank.pipeline.store.format.entries import Entry, Identity, Kind
from framebank.pipeline.worker.batcher import Batcher, Input
from framebank.pipeline.worker.collector import Collector, RowBuffer
from framebank.pipeline.worker.messages import Setup
from framebank.pipeline.worker.sampling import RowPlan


def test_rows_that_wait_for_a_commit_keep_no_tensor_of_their_batch():
    storages = []

    def encode(pixels):
        activations = pixels.half().repeat(1, 100)
        storages.append(weakref.ref(activations.untyped_storage()))
        return activations[:, :3]

    times = np.arange(13.0)
    plan = RowPlan(times[:-1], times[1:], np.arange(12)[:, None], None)
    buffer = RowBuffer(0, 0, Entry(Kind.ROWS, 1, Identity("v", 1, 1), "v"), plan, np.arange(12))
    collector = Collector(Setup("run", (Brightness(),), (), "pyav", 30, 30), print, print)
    batcher = Batcher("model", Computation(encode, 3, None, batch_size=4), torch.device("cpu"), threading.Lock())
    for number in range(12):
        batcher.add(Input(torch.full((3,), number), functools.partial(collector.put, buffer, [number])))
    assert [storage() is None for storage in storages] == [True] * 3
    (entry,) = buffer.take_chunks()
    assert entry.rows.features.tolist() == [[number] * 3 for number in range(12)]
