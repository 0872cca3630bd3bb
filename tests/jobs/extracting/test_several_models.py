import itertools

import numpy as np
import pytest

import framebank
from framebank.errors import DoesNotFit
from framebank.extractors.cards import RUCMM
from framebank.pipeline.steps.embedding import Embedding
from framebank.pipeline.store.store import Store
from framebank.pipeline.worker import thread_lane
from tests.extractors import checkpoints
from tests.videos import textured, write_video

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.mark.slow
def test_seven_models_in_one_pass_decode_once_and_give_the_rows_of_seven_passes(here, monkeypatch):
    checkpoints.rucmm(here / "weights")
    write_video("videos/v.mp4", 20, paint=textured)
    opened, video = [], thread_lane.open_video
    monkeypatch.setattr(thread_lane, "open_video", lambda path, *rest: opened.append(path) or video(path, *rest))
    report = framebank.extract("videos", "together", model="rucmm=weights")
    assert (len(opened), report.pictures["cpu"]) == (1, 20)
    assert report.features[:2] == ["clip-vit-l14-336@2fps", "blip@2fps"]
    for name in RUCMM:
        framebank.extract("videos", "apart", model=f"{name}=weights/{name}", fps=2)
        together, apart = (Store(store).feature(name)["v"] for store in ("together", "apart"))
        np.testing.assert_array_equal(together.start, apart.start)
        np.testing.assert_allclose(together.features, apart.features, rtol=2e-3, atol=1e-4)


def test_models_that_do_not_fit_together_take_turns(here, monkeypatch):
    load, numbers = Embedding.load, itertools.count(1)

    def refusing_the_third(step, device):
        if next(numbers) == 3:
            raise DoesNotFit("the third does not fit")
        return load(step, device)

    monkeypatch.setattr(Embedding, "load", refusing_the_third)
    report = framebank.extract(write_video("v.mp4"), "store", model=["number", "colour", "number-segments"])
    assert (report.extracted, len(report.features), len(report.workers)) == (1, 3, 2)
    assert [len(feature) for feature in Store("store").features] == [1, 1, 1]
