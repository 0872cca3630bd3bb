"""LAFF's and TeachCLIP's components, against values worked out by hand."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from framebank.heads.folder import Card, RequiredFeature, TextSide
from framebank.heads.retrieval import laff, teachclip
from framebank.heads.retrieval.fitted_start import fit_start
from framebank.heads.retrieval.inputs import FeatureInput
from framebank.heads.training.optimisers import rate_factor
from framebank.heads.training.settings import Settings
from framebank.pipeline.store.blocks import Block
from framebank.pipeline.store.format.entries import Rows
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from tests.extractors import checkpoints

LN3 = math.log(3)


def card(kind, dims, texts, **settings):
    features = [RequiredFeature(spec=FeatureSpec(name, "", Sampling("fps", 1)), dim=dim) for name, dim in dims.items()]
    sides = [TextSide(model=name, weights="", reference="", dim=dims[name]) for name in texts]
    return Card(kind=kind, settings=settings, features=features, texts=sides)


def test_attention_is_a_softmax_over_features_in_each_space():
    tower = laff.FusionTower([torch.nn.Identity()] * 2, [2, 2]).requires_grad_(False)
    tower.attention[0].weight[:], tower.attention[1].weight[:] = torch.tensor([LN3, 0]), 0
    features = [torch.tensor([[1.0, 0, 3, 0]]), torch.tensor([[0.0, 4, 0, 4]])]
    assert [weights.flatten().tolist() for weights, _ in tower.attended(features)] == [
        pytest.approx([0.75, 0.25]),
        [0.5, 0.5],
    ]
    # (0.75, 1) and (1.5, 2), at unit length.
    assert torch.cat(tower(features)).flatten().tolist() == pytest.approx([0.6, 0.8, 0.6, 0.8])


def test_the_published_similarity_is_the_mean_cosine_and_one_inner_product():
    settings = laff.LaffSettings.chosen({}, "published", {"spaces": 3, "width": 4, "pass_through": "a"}).model_dump()
    head = laff.Laff(card("laff", {"a": 4, "b": 6}, ["a"], **settings)).eval()
    a, b, text = torch.randn(5, 4), torch.randn(5, 6), torch.randn(2, 4)
    linear = head.video.transforms[1].linear
    values = torch.stack([a.repeat(1, 3) / (1 + 1e-5) ** 0.5, torch.tanh(b @ linear.weight.T)], 1).view(5, 2, 3, 4)
    expected = 0
    for space, scorer in enumerate(head.video.attention):
        video = (scorer(values[:, :, space]).softmax(1) * values[:, :, space]).sum(1)
        expected = expected + F.normalize(text) @ F.normalize(video).T / 3
    videos = head.embed_videos([a[:, None], b[:, None]])
    torch.testing.assert_close(head.embed_texts([text]) @ videos.T, expected)
    torch.testing.assert_close(videos.norm(dim=1), torch.ones(5))


def test_the_zero_shot_start_is_the_fusion_of_the_features():
    head = laff.Laff(card("laff", {"a": 4, "plain": 5, "b": 6}, ["b", "a"], start="zero-shot")).eval()
    a, plain, b, text_a, text_b = (torch.randn(3, dim) for dim in (4, 5, 6, 4, 6))
    scores = head.embed_texts([text_b, text_a]) @ head.embed_videos([a[:, None], plain[:, None], b[:, None]]).T
    torch.testing.assert_close(
        scores, (F.normalize(text_a) @ F.normalize(a).T + F.normalize(text_b) @ F.normalize(b).T) / 2
    )


def fitted(videos, texts, captions_per_clip):
    head = laff.Laff(card("laff", {name: rows.shape[1] for name, rows in videos.items()}, ["a"]))
    clip_of = torch.arange(len(texts)) // captions_per_clip
    fit_start(head.requires_grad_(False).eval(), [F.normalize(rows) for rows in videos.values()], [texts], clip_of)
    return head


def test_the_fitted_start_damps_the_direction_in_which_one_clips_captions_differ():
    torch.manual_seed(0)
    clips, axes = torch.randn(200, 50), torch.eye(50)
    texts = clips.repeat_interleave(2, 0) + torch.randn(400, 1) * axes[0]
    # That direction has all the variation, 50 times the mean, and the estimate is trusted by 200 / 250.
    kept = axes + fitted({"a": clips}, texts, 2).text.transforms[0].linear.weight
    torch.testing.assert_close(kept, torch.diag(1 - 0.8 * axes[0]), atol=0.01, rtol=0)
    assert not fitted({"a": clips}, texts[::2], 1).text.transforms[0].linear.weight.any()


def test_the_fitted_start_finds_videos_by_a_feature_with_no_text_side():
    torch.manual_seed(0)
    texts = torch.randn(300, 16)
    videos = {"a": torch.randn(300, 16), "plain": texts @ torch.linalg.qr(torch.randn(16, 16))[0]}
    head = fitted({name: rows[:200] for name, rows in videos.items()}, texts[:200], 1)
    scores = head.embed_texts([texts[200:]]) @ head.embed_videos([rows[200:, None] for rows in videos.values()]).T
    assert scores.diagonal().mean() - scores.mean() > 0.25


def test_frame_attention_ignores_padding():
    head = laff.Laff(card("laff", {"a": 2}, ["a"], frame_attention=True)).requires_grad_(False)
    head.frame_attention["0"].weight[:] = torch.tensor([LN3, 0])
    [pooled] = head.pooled([torch.tensor([[[1.0, 0], [0, 4], [0, 0]]])])
    assert pooled[0].tolist() == pytest.approx([0.6, 0.8])


def test_the_triplet_loss_takes_each_spaces_hardest_other_video():
    first = [[0.9, 0.8, 0.1], [0.9, 0.5, 0.6], [0.0, 0.3, 0.4]]
    second = [[0.2, 0.9, 0.3], [0.0, 0.9, 0.0], [0.5, 0.1, 0.5]]
    same = torch.tensor([[1, 1, 0], [1, 1, 0], [0, 0, 1]]).bool()
    assert laff.triplet_loss(torch.tensor([first, second]), same, 0.2) == pytest.approx(0.3 + 0.1 + 0.3 + 0.2)


def test_the_contrastive_loss():
    logits = torch.tensor([[LN3, 0], [LN3, 0]])
    expected = (math.log(4 / 3) + math.log(4) + 2 * math.log(2)) / 4
    assert laff.contrastive_loss(logits, torch.eye(2).bool()) == pytest.approx(expected)
    assert laff.contrastive_loss(logits, torch.ones(2, 2).bool()) == 0


def test_the_teaching_losses():
    agreeing = torch.tensor([[1.0, 0], [0, 2]])
    assert teachclip.video_level_loss(agreeing, 3 * agreeing) == pytest.approx(0, abs=1e-6)
    assert teachclip.video_level_loss(agreeing, -agreeing) == pytest.approx(4)
    student, teacher = torch.randn(2, 5, 5)
    rows = [
        np.corrcoef(a.softmax(0), b.softmax(0))[0, 1]
        for a, b in zip([*student, *student.T], [*teacher, *teacher.T], strict=True)
    ]
    assert teachclip.video_level_loss(student, teacher) == pytest.approx(2 - 2 * np.mean(rows), abs=1e-5)

    logits, cosines, is_frame = (
        torch.tensor([[LN3, 0, 9]]),
        torch.tensor([[0, LN3, 9]]),
        torch.tensor([[True, True, False]]),
    )
    expected = -(0.25 * math.log(0.75) + 0.75 * math.log(0.25)) / 12
    assert teachclip.frame_level_loss(logits, cosines, is_frame, 12) == pytest.approx(expected)


def test_the_teachers_score_by_a_soft_best_frame():
    cosines = torch.tensor([-0.2, -0.2 - 0.01 * LN3])
    frames, text = (
        F.pad(torch.stack([cosines, (1 - cosines**2).sqrt()], 1), (0, 0, 0, 1))[None],
        torch.tensor([[1.0, 0]]),
    )
    best = 0.75 * cosines[0] + 0.25 * cosines[1]
    assert teachclip.frame_teacher(text, frames).item() == pytest.approx(100 * best.item())
    xclip = teachclip.XClipTeacher(2, teachclip.TeachClipSettings()).requires_grad_(False)
    assert xclip(text, frames).item() == pytest.approx(50 * (best + F.normalize(frames.sum(1))[0, 0]).item())


def test_the_student_starts_as_mean_pooling_and_attends_at_a_tenth():
    student = teachclip.Student(card("teachclip", {"a": 2}, ["a"])).requires_grad_(False).eval()
    frames = torch.tensor([[[1.0, 0], [0, 1], [0, 0]]])
    assert student.embed_videos([frames])[0].tolist() == pytest.approx([0.5**0.5] * 2)
    student.aggregator[0].weight[:], student.aggregator[2].weight[:] = torch.eye(2), torch.tensor([LN3 / 200, 0])
    assert student.embed_videos([frames])[0].tolist() == pytest.approx([3 / 10**0.5, 1 / 10**0.5])


def test_the_temporal_block_takes_clips_text_block(tmp_path):
    clip = checkpoints.clip(tmp_path)
    temporal = teachclip.Temporal(64, teachclip.TeachClipSettings())
    temporal.start_from(clip.state_dict())
    frames = F.normalize(torch.randn(2, 5, 64), dim=2)
    expected = 10 * frames + clip.transformer(10 * frames + clip.positional_embedding[:5])
    torch.testing.assert_close(temporal(frames), expected, atol=1e-4, rtol=0)


def test_frames_are_thinned_evenly_and_padded():
    units = [
        (str(n), "v", Rows(np.arange(1, n + 1, dtype=np.float16)[:, None], np.zeros(n), np.zeros(n))) for n in (2, 9)
    ]
    assert FeatureInput(1, 3, thinned=True).of(Block.of(units))[..., 0].tolist() == [[1, 2, 0], [1, 5, 9]]
    assert FeatureInput(1, 3).of(Block.of(units))[..., 0].tolist() == [[1, 2, 0], [1, 2, 3]]
    assert FeatureInput(1).of(Block.of(units))[..., 0].tolist() == [[1.5], [5]]


def test_the_plateau_schedule_is_torchs():
    results = [0.1, 0.3, 0.3, 0.2, 0.3, 0.1, 0.1, 0.1, 0.4, 0.1]
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, "max", 0.5, patience=2)
    for epochs, result in enumerate(results, start=1):
        plateau.step(result)
        expected = 0.99**epochs * optimiser.param_groups[0]["lr"]
        assert rate_factor(Settings(schedule="plateau"), epochs, results[:epochs]) == pytest.approx(expected)
