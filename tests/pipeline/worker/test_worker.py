import threading
import time

import numpy as np
import pytest
import torch

import framebank
from framebank.errors import DoesNotFit
from framebank.extractors import registry
from framebank.pipeline.steps.step import Computation
from framebank.pipeline.store.store import Store
from framebank.pipeline.worker.batcher import Batcher, Input
from tests.videos import write_video

pytestmark = pytest.mark.usefixtures("in_process", "here")


def batcher_with(encode):
    model = registry.load(registry.resolve("colour"), torch.device("cpu"))
    return Batcher(
        "colour", Computation(encode, model.dim, model.preprocess, batch_size=8), model.device, threading.Lock()
    )


def test_running_out_of_device_memory_halves_the_batch():
    sizes, rows = [], []

    def encode(pixels):
        sizes.append(len(pixels))
        if len(pixels) > 2:
            raise torch.OutOfMemoryError
        return pixels.float()

    batcher = batcher_with(encode)
    for number in range(11):
        batcher.add(Input(torch.full((3,), number), rows.append))
    batcher.flush()
    assert sizes == [8, 4, 2, 2, 2, 2, 2, 1]
    assert np.array(rows)[:, 0].tolist() == list(range(11))


def test_a_model_that_never_fits_ends_the_job():
    def encode(pixels):
        raise torch.OutOfMemoryError

    batcher = batcher_with(encode)
    batcher.add(Input(torch.zeros(3), print))
    with pytest.raises(DoesNotFit, match="colour does not fit"):
        batcher.flush()


def test_batches_are_filled_across_videos(monkeypatch):
    from stand_in_models import Number

    sizes, encode = [], Number.encode
    monkeypatch.setattr(Number, "encode", lambda self, pixels: sizes.append(len(pixels)) or encode(self, pixels))
    for number in range(8):
        write_video(f"videos/{number}.mp4", 30)
    framebank.extract("videos", "store", model="number")
    assert sizes == [1] + [4] * 6


def test_a_row_that_is_not_finite_fails_its_video_only():
    write_video("videos/fine.mp4")
    write_video("videos/overflows.mp4", first=1010)
    (failure,) = framebank.extract("videos", "store", model="overflowing").failures
    assert failure["error"] == "overflowing gives a row that is not finite in fp16, at 1.0 s"
    assert Store("store").feature().ids == ["fine"]


def test_a_file_that_grows_while_it_is_read_is_not_stored(monkeypatch):
    from stand_in_models import Number

    path, encode = write_video("videos/growing.mkv", 100), Number.encode

    def encode_and_append(self, pixels):
        with path.open("ab") as file:
            file.write(b"more")
        time.sleep(0.1)
        return encode(self, pixels)

    monkeypatch.setattr(Number, "encode", encode_and_append)
    (failure,) = framebank.extract("videos", "store", model="number", frames=8, commit_seconds=0.01).failures
    assert "changed while it was being read" in failure["error"]
    assert framebank.info("store")["features"][0]["videos"] == 0
