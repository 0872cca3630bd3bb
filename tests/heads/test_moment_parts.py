"""MMN's and MGQP's components, against values worked out by hand."""

import json
import math

import numpy as np
import pytest
import torch

import framebank
from framebank.errors import FramebankError
from framebank.extractors.text import clip_tokenizer
from framebank.heads.datasets.moments import cleaned, read_moments
from framebank.heads.moments import mmn
from framebank.heads.moments.settings import MomentSettings
from framebank.heads.moments.spans import best_fixed_span, moment_metrics, suppressed
from framebank.heads.moments.text_sides import FrozenTextTower, Mgqp, refined
from framebank.pipeline.queries.encoders import Encoder
from tests.extractors import checkpoints
from tests.videos import SHARED, needs_shared

DATA = SHARED / "data/moments"


def test_resampling_can_drop_the_last_row():
    assert mmn.resampled(2 * torch.eye(4), 2).tolist() == [[0.5, 0.5, 0, 0], [0, 0, 1, 0]]
    assert mmn.resampled(torch.eye(2), 4).argmax(1).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("clips", "pooling", "cells"), [(16, [15], 136), (64, [15, 8, 8], 1104), (128, [15, 8, 8, 8], 2548)]
)
def test_the_map_has_the_published_cells(clips, pooling, cells):
    assert mmn.valid_cells(clips, pooling).sum() == cells


def test_a_cell_holds_the_maximum_of_its_clips():
    values = mmn.max_map(torch.tensor([[[2.0, 1, 3, 0]]]), mmn.valid_cells(4, [1, 1]))
    assert values[0, 0].tolist() == [[2, 2, 0, 3], [0, 1, 3, 0], [0, 0, 3, 3], [0, 0, 0, 0]]


def test_the_map_grows_and_shrinks_back_with_its_weights():
    side = mmn.VideoSide(8, MomentSettings(rows=4, clips=2, pooling=[1], layers=2, kernel=3, width=4, joint=5))
    # How many of the three valid cells each 3 x 3 window covers.
    counts = [[1, 2, 2, 1], [1, 3, 3, 2], [1, 3, 3, 2], [0, 1, 1, 1]]
    np.testing.assert_allclose(side.weights0[0, 0], [[1 / n if n else 0 for n in row] for row in counts])
    np.testing.assert_allclose(side.weights1[0, 0], [[1 / 9, 1 / 9], [1 / 8, 1 / 9]])
    assert side.cells.tolist() == [[0, 0.5], [0, 1], [0.5, 1]]
    assert side(torch.randn(3, 4, 8)).shape == (3, 3, 2, 5)


def test_the_refiner():
    prompts, sentence, video = (
        torch.tensor([[[1.0, 0], [0.6, 0.8]]]),
        torch.tensor([[1.0, 0]]),
        torch.tensor([[0.0, 1]]),
    )
    # a = (1, 0) + 0.6 (0.6, 0.8), and b = 0.8 (0.6, 0.8).
    np.testing.assert_allclose(
        refined(prompts, sentence, video)[0], [[2.36, 0.48, 1.48, 0.64], [1.96, 1.28, 1.08, 1.44]], 1e-6
    )


def test_the_iou_loss():
    loss = mmn.iou_loss(torch.full((1, 3), math.log(3)), torch.tensor([[0.2, 0.75, 1]]), 0.5, 1)
    assert loss == pytest.approx(-(math.log(0.25) + math.log(0.75)) / 2)


def test_the_contrastive_losses_with_their_quirks():
    """Sentences 0 and 1 are of video 0 and overlap; sentence 2 is of video 1, and its best cell is below 0.5."""
    cosines = torch.tensor([[[0.5, 0.1], [0.2, 0.0]], [[0.3, 0.6], [0.1, 0.1]], [[0.2, 0.4], [0.0, 0.7]]])
    overlaps, mutual = (
        torch.tensor([[0.9, 0.2], [0.6, 0.8], [0.1, 0.4]]),
        torch.tensor([[1, 0.6, 1], [0.6, 1, 1], [1, 1, 1]]),
    )
    by_cell, by_sentence = mmn.contrastive_losses(cosines, torch.tensor([0, 0, 1]), overlaps, mutual, 1, margin=0.4)

    def mean_loss(*rows):
        return np.mean([math.log(sum(map(math.exp, row))) - row[0] for row in rows])

    assert by_cell == pytest.approx(mean_loss([1, 2], [2, 4], [3, 0, 1]), abs=1e-5)
    assert by_sentence == pytest.approx(mean_loss([1, 0, 1, 2, 0], [2, 0, 0, 1, 1], [3, 0, 7, 2, 4]), abs=1e-5)


def test_nms_drops_only_what_overlaps_by_more_than_the_threshold():
    spans = np.array([[0, 10], [0, 5], [0, 6], [10, 20], [11, 20]]) / 3
    assert suppressed(spans, np.array([0.9, 0.5, 0.8, 0.1, 0.1]), 0.5, 5) == [0, 1, 3]


def test_rank_at_n():
    predictions = [[(0, 5)], [(20, 30), (0, 8)], [], [(50, 60)]]
    truths = [[(0, 10)], [(0, 10)], [(0, 10)], [(0, 10), (50, 60)]]
    metrics = moment_metrics(predictions, truths)
    assert [metrics[f"R@{n},IoU={m}"] for n in (1, 5) for m in (0.5, 0.7)] == [50, 25, 75, 50]
    assert metrics["mIoU"] == 37.5
    assert moment_metrics(predictions, truths, strict=True)["R@1,IoU=0.5"] == 25
    assert (
        moment_metrics([[best_fixed_span([(2, 4), (4, 8), (9, 10)], [10, 20, 10])]], [[(0.2, 0.4)]])["R@1,IoU=0.7"]
        == 100
    )


@pytest.mark.slow
@needs_shared
def test_the_metric_gives_the_published_values(command):
    files = ["--annotations", DATA / "qvhighlights/highlight_val_release.jsonl"]
    files += ["--predictions", DATA / "qvhighlights/sample_val_preds.jsonl"]
    metrics = json.loads(command("eval", "moments", *files, "--json").stdout)
    assert [round(metrics[key], 2) for key in ("queries", "R@1,IoU=0.5", "R@1,IoU=0.7")] == [1550, 53.94, 34.84]
    folder = DATA / "charades_sta/zero_shot_baseline"
    metrics = framebank.evaluate_moments(
        None, folder / "selection_manifest.csv", predictions=folder / "predictions.json"
    )
    for key, published in json.loads((folder / "metrics.json").read_text()).items():
        assert metrics[key.replace("_IoU_", ",IoU=")] == pytest.approx(100 * published, abs=1e-4)


@pytest.mark.parametrize("name", ["clip-vit-b32", "open_clip", "blip", "blip2", "videoclip"])
def test_gradients_reach_the_context_and_not_the_tower(tmp_path, name):
    if name == "open_clip":
        from tests.extractors.test_models import TINY_VIT, open_clip_folder

        reference = f"open_clip:{open_clip_folder(tmp_path, TINY_VIT)}"
    else:
        getattr(checkpoints, name.partition("-")[0])(tmp_path)
        reference = f"{name}={tmp_path}"
    check_prompts(Encoder(name, "", reference))


@pytest.mark.weights
def test_gradients_pass_through_siglips_tower():
    check_prompts(Encoder("siglip-b16", "", "siglip-b16"))


def check_prompts(encoder):
    texts, tower, model = ["a man opens a door", "a man opens a box"], FrozenTextTower(encoder, None), encoder.loaded
    before = torch.from_numpy(encoder.encode_texts(texts))
    side = Mgqp(before.shape[1], MomentSettings(contexts=4), tower, tower.word_width)
    start = side.contexts.detach().clone()
    side(texts, tower.sentences(texts), tower.sentences(texts)).square()[..., 0].sum().backward()
    torch.optim.SGD(side.parameters(), 1).step()
    assert (side.contexts != start).any(2).all()
    assert model.word_table().weight.grad is None
    assert torch.equal(torch.from_numpy(encoder.encode_texts(texts)), before)

    # With the vector of the word `the` as its context, a prompt is the text that begins with that word.
    looked_up = []
    with model.word_table().register_forward_hook(lambda *call: looked_up.append(call[2][0, model.first_word].clone())):
        expected = model.encode_text([f"the the {text}" for text in texts])
    word = looked_up[0] if looked_up else model.word_table().weight[clip_tokenizer.token_ids("the")[0]]
    contexts = torch.stack([torch.zeros(2, len(word)), word.expand(2, -1)])
    assert torch.cosine_similarity(model.encode_prompts(texts, contexts, [1, 1]), expected).min() > 0.99999


@needs_shared
@pytest.mark.parametrize(
    ("name", "count", "video", "span"),
    [
        ("charades_sta/charades_sta_test.txt", 3720, "3MSZA", (24.3, 30.4)),
        ("tacos/test_excerpt.json", 344, None, None),
        ("activitynet_captions/val_2_excerpt.json", 202, None, None),
        ("didemo/test_data_excerpt.json", 200, "26292851@N04_4253489686_265c3c8051.m4v", (20, 25)),
        ("youcook2/youcookii_annotations_trainval_excerpt.json", 209, "GLd3aX16zBg", (90, 102)),
        ("qvhighlights/highlight_val_release.jsonl", 1550, "NUsG9BgSes0_210.0_360.0", (82, 150)),
    ],
)
def test_each_data_set_as_it_is_distributed(name, count, video, span):
    moments, _ = cleaned(DATA / name, read_moments(DATA / name))
    assert len(moments) == count
    assert all(m.text == m.text.strip() and 0 <= m.spans[0][0] < m.spans[0][1] <= (m.duration or 99) for m in moments)
    assert video is None or (moments[0].video, moments[0].spans[0]) == (video, span)


@needs_shared
def test_the_known_defects_of_charades_are_counted(tmp_path):
    durations = json.loads((DATA / "charades_sta/durations.json").read_text())
    (tmp_path / "Charades_v1_train.csv").write_text("id,length\n" + "".join(f"{v},{d}\n" for v, d in durations.items()))
    (path := tmp_path / "train.txt").symlink_to(DATA / "charades_sta/charades_sta_train.txt")
    moments, repairs = cleaned(path, read_moments(path))
    assert (len(moments), repairs) == (12408, {"clipped to the video": 1802})
    (path := tmp_path / "own.txt").write_text("LEOL6 8.0 5.5##reversed\nLEOL6 2 5##fine\n")
    assert cleaned(path, read_moments(path))[1] == {"dropped: start not before end": 1}


def test_tacos_counts_in_frames_and_youcook_has_subsets(tmp_path):
    (path := tmp_path / "a.json").write_text(
        '{"s.avi": {"fps": 20, "num_frames": 100, "timestamps": [[10, 120], [110, 120]], "sentences": ["a ", "b"]}}'
    )
    moments, repairs = cleaned(path, read_moments(path))
    assert (moments[0][:4], repairs) == (
        ("s.avi", "a", [(0.5, 5)], 5),
        {"clipped to the video": 1, "dropped: outside the video": 1},
    )
    steps = {"duration": 9, "annotations": [{"segment": [1, 2], "sentence": "x"}]}
    path.write_text(json.dumps({"database": {name: steps | {"subset": name} for name in ("training", "validation")}}))
    assert [moment.video for moment in read_moments(path, "validation")] == ["validation"]
    path.write_text('{"v": {"timestamps": []}}')
    with pytest.raises(
        FramebankError, match=r"a\.json: is not in a known layout of moments: an entry has no 'duration'"
    ):
        read_moments(path)
