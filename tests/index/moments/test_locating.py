import json

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from stand_in_models import word_vector

import framebank
from framebank.errors import FramebankError
from framebank.heads.training.data import held_out
from framebank.heads.training.trainer import Trainer
from framebank.pipeline.playback.clips import write_clip
from tests.extractors import checkpoints
from tests.heads.world import with_moments
from tests.stores import fill
from tests.videos import SHARED, needs_shared, number_in, write_colours, write_video

pytestmark = pytest.mark.usefixtures("here")

SMALL_SETTINGS = {"rows": 16, "clips": 8, "width": 32, "joint": 32, "query_width": 32, "batch_size": 8, "epochs": 6}


@pytest.mark.slow
def test_a_head_learns_works_on_another_store_and_takes_a_long_video_in_windows(here, command):
    with_moments("store", here / "train.csv")
    with_moments("other", here / "test.csv", count=30, seed=1)
    report = framebank.train("mgqp", "store", "train.csv", "head", settings=SMALL_SETTINGS)
    assert list(report["validation"]) == ["head", "best fixed span", "zero-shot"]
    metrics = json.loads(
        command("eval", "moments", "--store=other", "--annotations=test.csv", "--head=head", "--json").stdout
    )
    assert metrics["queries"] == 30
    assert metrics["R@1,IoU=0.5"] >= 80

    rows = np.random.default_rng(0).normal(size=(600, 64))
    rows[403:409] += word_vector("w2").numpy()
    fill("other", "words", {"long": rows})
    hits = framebank.locate("w2", "other", video="long", head="head")
    assert (hits[0].start, hits[0].end) == pytest.approx((403, 409), abs=2)
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)

    rows[420:426] += word_vector("w3").numpy()
    fill("sequence", "words", {"long": rows})
    [hit] = framebank.locate("w2", "sequence", then="w3", within=30, head="head", top=1)
    assert (hit.start, hit.end) == pytest.approx((403, 426), abs=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", ["mgqp", "no-primitives", "no-refiner", "no-incorporator", "mmn", "mmn-feature", "coop", "cocoop"]
)
def test_every_variant_trains_and_loads_again(here, variant):
    checkpoints.clip(here / "clip")
    checkpoints.tokenizer(here / "bert").save_pretrained("bert")
    config = transformers.DistilBertConfig(
        vocab_size=len(checkpoints.PIECES), dim=32, n_layers=1, n_heads=2, hidden_dim=32
    )
    transformers.DistilBertModel(config).save_pretrained("bert")
    fill(
        "store",
        "clip-vit-b32",
        {f"v{number}": np.random.default_rng(number).normal(size=(8, 32)) for number in range(8)},
    )
    (here / "store/clip-vit-b32@1fps/feature.json").write_text(
        (here / "store/clip-vit-b32@1fps/feature.json")
        .read_text()
        .replace("{}", json.dumps({"weights": f"clip-vit-b32={here}/clip"}))
    )
    (here / "a.txt").write_text(
        "".join(f"v{number} 1 {2 + number}##he opens door {number % 3}.\n" for number in range(8))
    )
    settings = SMALL_SETTINGS | {"variant": variant, "epochs": 3, "bert": "bert", "frozen_epochs": 1}
    report = framebank.train("mgqp", "store", "a.txt", "head", settings=settings)
    unseen = held_out((f"v{number}" for number in range(8)), 0.1)
    metrics = framebank.evaluate_moments("store", "a.txt", head="head", ids=unseen)
    assert report["validation"]["head"].items() <= metrics.items()


@pytest.mark.slow
def test_the_published_network_takes_a_step(here, monkeypatch):
    # One step seldom beats the untrained head, which would then be the one that is kept.
    monkeypatch.setattr(Trainer, "best_epoch", lambda self: self._progress.history[-1])
    with_moments("store", here / "train.csv", count=4)
    for name, rate in [("slow", 1e-9), ("fast", 1e-2)]:
        settings = {"epochs": 1, "width": 16, "query_layers": 1, "lr": rate}
        framebank.train("mgqp", "store", "train.csv", name, preset="published", settings=settings)
    slow, fast = (load_file(f"{name}/head.safetensors") for name in ("slow", "fast"))
    matrices = [name for name, tensor in fast.items() if tensor.ndim > 1 and tensor.numel()]
    assert all(tensor.isfinite().all() for tensor in fast.values())
    # Both start from one seed, and a first step of Adam moves each weight that has a gradient by the rate.
    moved = [name for name in matrices if (fast[name] - slow[name]).abs().max() > 1e-3]
    assert len(moved) > 0.8 * len(matrices)


def test_missing_videos_and_unknown_times_are_named(here):
    with_moments("store", here / "a.csv", count=3)
    (here / "a.csv").write_text((here / "a.csv").read_text() + "\nabsent,1,2,w1")
    with pytest.raises(FramebankError, match="lacks 1 of the ids: absent"):
        framebank.evaluate_moments("store", "a.csv")
    assert framebank.evaluate_moments("store", "a.csv", ids=["v0-0", "v0-1"])["R@1,IoU=0.7"] == 100
    np.save("x.npy", np.ones((3, 64)))
    framebank.import_features("x.npy", "timeless", "words")
    with pytest.raises(FramebankError, match="the times of its rows are unknown for 1 of the ids: x"):
        framebank.locate("w1", "timeless", video="x")


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_without_a_video_it_searches_the_store_and_can_draw_and_cut(command):
    write_colours("videos/a.mp4", *["blue"] * 9, *["red"] * 5, *["green"] * 6)
    write_colours("videos/b.mp4", *["green"] * 8)
    framebank.extract("videos", "store", model="colour")
    hits = json.loads(command("locate", r"red $\x$", "--store=store", "--plot=a.png", "--clip=a.mp4", "--json").stdout)
    assert (hits[0]["video"], hits[0]["start"], hits[0]["end"]) == ("a", 9, 14)
    assert Image.open("a.png").size == (900, 400)
    with av.open("a.mp4") as clip:
        assert clip.duration / av.time_base == pytest.approx(5, abs=0.5)
        assert all(
            frame.to_ndarray(format="rgb24").mean((0, 1)) == pytest.approx([255, 0, 0], abs=8)
            for frame in clip.decode()
        )


def test_a_clip_begins_at_the_frame_on_screen(here):
    write_clip(str(write_video("v.ts", 60, options={"g": "25"})), 3.25, 4, here / "clip.mp4")
    with av.open("clip.mp4") as clip:
        frames = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in clip.decode()]

    shown = [(round(time, 2), number_in(torch.from_numpy(pixels).permute(2, 0, 1))) for time, pixels in frames]
    assert shown[:3] == [(0, 32), (0.05, 33), (0.15, 34)]
    assert shown[-1][1] == 39


@needs_shared
@pytest.mark.parametrize(
    ("name", "size"), [("iphone_rotated_90.MOV", (320, 568)), ("mpeg4.avi", None), ("theora.ogv", None)]
)
def test_a_clip_is_upright_and_keeps_its_sound(here, name, size):
    write_clip(str(SHARED / "data/formats" / name), 0.5, 1.5, here / "clip.mp4")
    with av.open("clip.mp4") as clip:
        codec = clip.streams.video[0].codec_context
        assert size in (None, (codec.width, codec.height))
        assert sum(frame.samples for frame in clip.decode(audio=0)) / 48_000 == pytest.approx(1, abs=0.15)


@pytest.mark.gpu
def test_a_head_trained_on_a_gpu_learns(here):
    with_moments("store", here / "train.csv")
    assert (
        framebank.train("mgqp", "store", "train.csv", "head", settings=SMALL_SETTINGS, device="cuda")["validation"][
            "head"
        ]["mIoU"]
        > 60
    )
