"""The model zoo against other implementations with the same weights, from a real clip to stored rows."""

import re

import av
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torchvision.transforms import v2

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.extractors import registry
from framebank.extractors.base import CLIP_MEAN, CLIP_STD, IMAGENET_MEAN, IMAGENET_STD
from framebank.pipeline.store.store import Store
from tests.extractors import checkpoints
from tests.extractors.parity import assert_close, assert_reads_words, images, loaded, pixels_of, rows_of
from tests.videos import SHARED, textured, write_video

pytestmark = pytest.mark.usefixtures("in_process")

VMZ = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)
TEXTS = ["A dog, running!", "a (picture) of: a word.", "word " * 100]
CLEANED = ["a dog, running", "a picture of a word", " ".join(["word"] * 50)]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A clip, its pictures and their times."""
    path = SHARED / "data/demo/stream.mp4"
    if not path.exists():
        path = write_video(tmp_path_factory.mktemp("clip") / "v.mp4", 90, rate=30, size=(400, 300), paint=textured)
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    return path, frames, np.array([frame.time - frames[0].time for frame in frames])


def shown_at(clip, times):
    return [clip[1][at].to_image() for at in clip[2].searchsorted(np.asarray(times) + 1e-6, "right") - 1]


def extracted(clip, name, folder):
    framebank.extract(clip[0], folder / "store", model=f"{name}={folder}", frames=2)
    rows = Store(folder / "store").feature()[clip[0].stem]
    return torch.from_numpy(rows.features), rows.start, rows.end


def inputs(pictures, size, crop, mean, std, interpolation=v2.InterpolationMode.BICUBIC):
    steps = [v2.Resize(size, interpolation), v2.CenterCrop(crop), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return torch.stack([v2.Compose([*steps, v2.Normalize(mean, std)])(picture) for picture in pictures])


def squashed(pictures):
    return inputs(pictures, (32, 32), 32, CLIP_MEAN, CLIP_STD)


def blip(folder, layout):
    model = checkpoints.blip(folder, layout)
    return lambda pictures: model.vision_proj(model.vision_model(squashed(pictures))[0][:, 0])


def blip2_queries(folder, layout):
    model, ids = checkpoints.blip2(folder, layout), torch.tensor([[2, 3]])
    return lambda pictures: model(squashed(pictures), ids, torch.ones_like(ids)).image_embeds.flatten(1)


def blip2(folder, layout):
    queries = blip2_queries(folder, layout)
    return lambda pictures: F.normalize(queries(pictures).unflatten(1, (32, 256)).mean(1))


def beit(folder, _):
    model = checkpoints.beit(folder)
    published = timm.get_pretrained_cfg("beit_large_patch16_224.in22k_ft_in22k_in1k").to_dict()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=published))
    return lambda pictures: model(torch.stack([transform(picture) for picture in pictures]))


def wsl(folder, _):
    model, bilinear = checkpoints.wsl(folder), v2.InterpolationMode.BILINEAR
    return lambda pictures: model(inputs(pictures, 256, 224, IMAGENET_MEAN, IMAGENET_STD, bilinear))


def tuned_clip(folder, layout):
    model, size = checkpoints.clip(folder, layout), 256 if layout == "actionclip" else 224
    return lambda pictures: model.encode_image(inputs(pictures, size, 224, CLIP_MEAN, CLIP_STD))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make", "layout"),
    [
        ("blip", blip, "lavis"),
        ("blip", blip, "transformers"),
        ("blip2", blip2, "lavis"),
        ("blip2", blip2, "transformers"),
        ("blip2-queries", blip2_queries, "lavis"),
        ("beit", beit, None),
        ("wsl", wsl, None),
        ("actionclip", tuned_clip, "actionclip"),
        ("clip4clip", tuned_clip, "clip4clip"),
    ],
)
def test_a_frame_model_stores_upstreams_rows(clip, tmp_path, name, make, layout):
    upstream = make(tmp_path, layout)
    rows, start, end = extracted(clip, name, tmp_path)
    assert_close(rows, upstream(shown_at(clip, (start + end) / 2)), 0.9999)


def segment(clip, start, end, frames):
    return shown_at(clip, start + (np.arange(frames) + 0.5) * (end - start) / frames)


def video_input(pictures, mean, std):
    pixels = torch.stack([v2.functional.to_image(picture) for picture in pictures]) / 255
    pixels = v2.Compose([v2.Resize(256, antialias=False), v2.CenterCrop(224), v2.Normalize(mean, std)])(pixels)
    return pixels.transpose(0, 1)[None]


@pytest.mark.slow
def test_ircsn_stores_vmzs_rows(clip, tmp_path):
    upstream = checkpoints.ircsn(tmp_path)
    rows, start, end = extracted(clip, "ircsn", tmp_path)
    assert end[0] - start[0] == pytest.approx(64 / 30)
    assert_close(rows[-1:], upstream(video_input(segment(clip, start[-1], end[-1], 32), *VMZ)), 0.99999)


@pytest.mark.parametrize("layout", ["mmaction2-backbone", "mmaction2", "mmaction2-tuned"])
def test_ircsn_reads_mmaction2s_layout_with_its_statistics(tmp_path, layout):
    upstream, model = checkpoints.ircsn(tmp_path, layout), loaded(f"ircsn={tmp_path}")
    pictures, statistics = [images()[0]] * 4, (IMAGENET_MEAN, IMAGENET_STD)
    assert_close(model.encode(pixels_of(model, pictures)[None]), upstream(video_input(pictures, *statistics)), 0.99999)


@pytest.mark.slow
def test_ircsn_is_pytorchvideos(clip, tmp_path):
    csn = pytest.importorskip("pytorchvideo.models.csn")
    upstream = checkpoints.stirred(csn.create_csn(model_depth=50, stem_pool=torch.nn.MaxPool3d))
    torch.save({"model_state": upstream.state_dict()}, tmp_path / "CSN.pyth")
    model, pictures = loaded(f"ircsn={tmp_path / 'CSN.pyth'}"), segment(clip, 0, 2, 8)
    values = torch.nn.Sequential(*upstream.blocks[:5])(video_input(pictures, [0.45] * 3, [0.225] * 3))
    assert_close(model.encode(pixels_of(model, pictures)[None]), values.mean((2, 3, 4)), 0.99999)


def test_video_llama_gives_a_clip_shorter_than_its_window_a_row(clip, tmp_path):
    upstream = checkpoints.video_llama(tmp_path)
    rows, start, end = extracted(clip, "video-llama", tmp_path)
    assert len(rows) == 1
    assert end[0] < 4
    assert_close(rows, upstream(squashed(segment(clip, start[0], end[0], 8))), 0.99999)


def test_blips_text_is_cleaned_and_its_matching_head_gets_the_enc_token(tmp_path):
    upstream, tokenizer = checkpoints.blip(tmp_path), checkpoints.tokenizer(tmp_path)
    model, tokens = loaded(f"blip={tmp_path}"), tokenizer(CLEANED, padding=True, return_tensors="pt")
    states = upstream.text_encoder(tokens.input_ids, tokens.attention_mask)[0]
    torch.testing.assert_close(model.encode_text(TEXTS), upstream.text_proj(states[:, 0]), atol=1e-4, rtol=0)
    assert_reads_words(model, 50)

    ids = tokenizer(CLEANED[2:], truncation=True, max_length=35, return_tensors="pt").input_ids
    with_cls = upstream(ids, squashed(images()[:1])).itm_score.softmax(1)[:, 1]
    ids[:, 0] = len(checkpoints.PIECES) + 1
    with_enc = upstream(ids, squashed(images()[:1])).itm_score.softmax(1)[:, 1]
    assert abs(with_cls - with_enc) > 1e-3
    assert model.match(pixels_of(model, images()[:1]), TEXTS[2]) == pytest.approx(with_enc, abs=2e-4)


def test_blip2s_text_side_and_matching_head(tmp_path):
    upstream, tokenizer = checkpoints.blip2(tmp_path), checkpoints.tokenizer(tmp_path)
    model, pixels = loaded(f"blip2={tmp_path}"), squashed(images()[:1])
    tokens = tokenizer(CLEANED, padding=True, return_tensors="pt")
    expected = upstream(pixels, tokens.input_ids, tokens.attention_mask).text_embeds
    torch.testing.assert_close(F.normalize(model.encode_text(TEXTS)), expected, atol=1e-5, rtol=0)
    assert_reads_words(model, 50)
    tokens = tokenizer(CLEANED[2:], truncation=True, max_length=32, return_tensors="pt")
    logits = upstream(pixels, tokens.input_ids, tokens.attention_mask, True).logits_per_image
    assert model.match(pixels_of(model, images()[:1]), TEXTS[2]) == pytest.approx(logits.softmax(1)[:, 1], abs=2e-4)


def test_the_mistakes_of_published_configs_are_not_taken_over(tmp_path):
    def rows_and_texts(name):
        model = loaded(f"{name}={tmp_path / name}")
        return torch.cat([rows_of(model, images()[:1]), model.encode_text(TEXTS)])

    for name in ("blip", "blip2"):
        config = getattr(checkpoints, name)(tmp_path / name, "transformers").config
        expected = rows_and_texts(name)
        config.text_config.num_attention_heads, config.vision_config.layer_norm_eps = 8, 1e-5
        config.image_token_index = 5
        config.save_pretrained(tmp_path / name)
        assert torch.equal(rows_and_texts(name), expected)


@pytest.mark.parametrize(("name", "make"), [("blip", blip), ("blip2", blip2), ("beit", beit)])
def test_each_precision_and_each_norms_epsilon(tmp_path, monkeypatch, name, make):
    def faint(model, stirred=checkpoints.stirred):
        """Tokens of this size make an epsilon show."""
        for key, tensor in stirred(model).state_dict().items():
            if re.search(r"(^|vision_model\.)(embeddings\.(class|pos|patch)|patch_embed|cls_token)|fc2|n\.proj", key):
                tensor *= 1e-3
        return model

    monkeypatch.setattr(checkpoints, "stirred", faint)
    pictures = [images()[0].resize((256, 256) if name == "beit" else (32, 32))]
    expected = make(tmp_path, "transformers")(pictures)
    for precision, cosine in {"fp32": 0.99999, "auto": 0.99999, "int8": 0.999, "bf16": 0.999}.items():
        assert_close(rows_of(loaded(f"{name}={tmp_path}", precision), pictures), expected, cosine)


def test_lavis_names_choose_the_checkpoint_and_its_picture_size(tmp_path):
    checkpoints.blip(tmp_path)
    model = loaded(f"blip_image_text_matching/base={tmp_path}/model_base_capfilt_large.pth")
    assert (model.checkpoint.card.name, model.preprocess.size) == ("blip-itm-base", (384, 384))
    assert rows_of(model, images()[:1]).shape == (1, 256)
    assert registry.canonical(registry.ModelChoice("blip2_feature_extractor")).name == "blip2"


def test_the_text_sides_of_clip4clip_and_videoclip(tmp_path):
    import open_clip

    upstream = checkpoints.clip(tmp_path, "clip4clip")
    ids = F.pad(open_clip.tokenize(TEXTS, 32), (0, 45))
    assert_close(loaded(f"clip4clip={tmp_path}").encode_text(TEXTS), upstream.encode_text(ids), 0.99999)
    upstream, tokenizer = checkpoints.videoclip(tmp_path), checkpoints.tokenizer(tmp_path)
    expected = [upstream(tokenizer(text, return_tensors="pt").input_ids)[0][0, 1:].mean(0) for text in TEXTS[:2]]
    assert_close(loaded(f"videoclip={tmp_path}").encode_text(TEXTS[:2]), torch.stack(expected), 0.99999)
    assert_reads_words(loaded(f"videoclip={tmp_path}"), 61)
    with pytest.raises(UsageError, match="only a text side"):
        framebank.extract(write_video(tmp_path / "v.mp4"), tmp_path / "store", model=f"videoclip={tmp_path}")


@pytest.mark.parametrize("name", ["blip", "blip2", "wsl", "ircsn", "video-llama"])
@pytest.mark.parametrize("fault", ["missing", "unexpected"])
def test_loading_is_strict(tmp_path, name, fault):
    getattr(checkpoints, name.replace("-", "_"))(tmp_path)
    path = registry.resolve(f"{name}={tmp_path}").path
    content = torch.load(path)
    state = content.get("model", content)
    victim = [key for key in state if key.endswith("bias")][2]
    state[f"{victim}es" if fault == "unexpected" else "surplus"] = state[victim]
    if fault == "missing":
        del state[victim], state["surplus"]
    torch.save(content, path)
    with pytest.raises(FramebankError, match=f"{path.name}: cannot be loaded as {name}: the tensor .* is {fault}"):
        loaded(f"{name}={tmp_path}").warm_up()


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"model": Trap()}, tmp_path / "wsl.pth")
    with pytest.raises(FramebankError, match="nothing else is unpickled"):
        loaded(f"wsl={tmp_path / 'wsl.pth'}")
    assert not (tmp_path / "ran").exists()
