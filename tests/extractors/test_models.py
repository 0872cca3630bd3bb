"""Each model against its own library, from a real picture to a row."""

import json

import av
import numpy as np
import open_clip
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.extractors import registry
from framebank.extractors.linear import int16
from tests import released
from tests.extractors.parity import TEXTS, assert_close, assert_reads_words, images, loaded, make_fastest, rows_of
from tests.videos import SHARED, needs_shared, textured, write_video

TINY_TEXT = {"context_length": 77, "vocab_size": 49408, "width": 64, "heads": 1, "layers": 1}
TINY_VIT = {"image_size": 64, "layers": 2, "width": 128, "patch_size": 16}
TINY_RESNET = {"image_size": 64, "layers": [1, 1, 1, 1], "width": 16, "patch_size": None}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def upstream_clip():
    path = registry.resolve("clip-vit-b32").path
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", str(path))
    with torch.no_grad():
        rows = model.eval().encode_image(torch.stack([transform(image) for image in images()]))
        return rows, model.encode_text(open_clip.tokenize(TEXTS))


@pytest.mark.weights
@pytest.mark.parametrize("name", ["clip-vit-b32", "open_clip:ViT-B-32/openai"])
def test_clip_is_open_clips(upstream_clip, name):
    model = loaded(name)
    assert_close(rows_of(model), upstream_clip[0], 0.9999)
    assert_close(model.encode_text(TEXTS), upstream_clip[1], 0.99999)
    assert_reads_words(model, 75)


@pytest.mark.weights
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_clip_in_half_precision(upstream_clip, precision):
    assert_close(rows_of(loaded("clip-vit-b32", precision), images()[:2]), upstream_clip[0][:2], 0.999)


@pytest.mark.weights
@pytest.mark.skipif(not int16.instruction_set(), reason=str(int16.missing_reason()))
def test_clip_in_int16(upstream_clip, caplog):
    rows = rows_of(loaded("clip-vit-b32", "int16"))
    assert_close(rows, upstream_clip[0], 0.9999)  # which resizes with PIL
    assert_close(rows, rows_of(loaded("clip-vit-b32")), 0.99999)
    assert "fp32" not in caplog.text


@pytest.mark.usefixtures("in_process")
def test_without_the_kernel_models_run_in_fp32_as_the_same_feature_and_say_so_once(here, monkeypatch, caplog):
    write_video("a.mp4")
    write_video("b.mp4")
    model = f"open_clip:{open_clip_folder(here / 'mine', TINY_VIT)}"
    first = framebank.extract("a.mp4", "store", model=model)
    monkeypatch.setattr(int16, "instruction_set", lambda: None)
    monkeypatch.setattr(int16, "missing_reason", lambda: int16.NOT_BUILT)
    second = framebank.extract("b.mp4", "store", model=model)
    assert (second.features, second.workers[0]["precision"]) == (first.features, "fp32")
    assert caplog.text.count("install a C compiler") == 1
    rows = [torch.from_numpy(framebank.open("store").feature()[name].features) for name in "ab"]
    assert_close(*rows, 0.9999)
    with pytest.raises(FramebankError, match="precision='int16': the int16 kernel was not built"):
        framebank.extract("b.mp4", "store", model=model, precision="int16", redo=True)
    assert framebank.extract("b.mp4", "store", model=model, precision="int8").workers[0]["precision"] == "fp32"
    assert caplog.text.count("int8 models run in fp32") == 1


@pytest.mark.weights
def test_int8_is_close_and_depends_on_nothing_but_the_picture(upstream_clip):
    rows = rows_of(loaded("clip-vit-b32", "int8"))
    assert torch.cosine_similarity(rows.float(), upstream_clip[0]).mean() >= 0.9995
    again = loaded("clip-vit-b32", "int8")
    assert torch.equal(rows.half(), torch.cat([rows_of(again, [image]) for image in images()]).half())


def touchy_frames():
    """Of 4,000 frames of MSR-VTT, the three whose CLIP rows int8 changes most: to cosines from 0.9958 to 0.9988."""
    for clip, eighth in (("video7358", 5), ("video8909", 2), ("video9681", 3)):
        with av.open(SHARED / f"data/msrvtt/videos/{clip}.mp4") as container:
            frames = list(container.decode(video=0))
        yield frames[int((eighth + 0.5) * len(frames) / 8)].to_image()


@needs_shared
@pytest.mark.weights
@pytest.mark.skipif(not int16.beats_fp32(), reason="the default is not in integers here")
@pytest.mark.parametrize(
    ("name", "bits"),
    [("clip-vit-b32", "7"), ("clip-vit-b32", "8"), ("siglip-b16", "8"), ("hf:google/siglip2-base-patch16-224", "8")],
)
def test_the_default_is_a_mix_that_keeps_the_bound_and_depends_on_the_picture_alone(monkeypatch, name, bits):
    monkeypatch.setenv("FRAMEBANK_INT8_BITS", bits)
    monkeypatch.setattr("framebank.extractors.linear.layers.cpu_has_bf16", lambda: False)  # with AMX, SigLIP takes bf16
    model, pictures = loaded(name, "auto"), [*touchy_frames(), *images()[-4:], Image.new("RGB", (64, 48))]
    rows = rows_of(model, pictures)
    assert model.precision == "mixed"
    assert_close(rows, rows_of(loaded(name), pictures), 0.9993)
    assert torch.equal(rows.half(), torch.cat([rows_of(model, [picture]) for picture in pictures]).half())


def test_weights_that_were_never_measured_have_no_int8_by_default(tmp_path):
    assert loaded(f"open_clip:{open_clip_folder(tmp_path / 'mine', TINY_VIT)}", "auto").precision in ("int16", "fp32")


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_an_int8_feature_of_the_last_release_goes_on_taking_videos(second_release, here):
    for name in ("old.mp4", "new.mp4"):
        write_video(name, paint=textured)
    model = f"open_clip:{open_clip_folder(here / 'mine', TINY_VIT)}"
    arguments = ["extract", "old.mp4", "--store", "store", "--model", model, "--precision", "int8", "--workers", 1]
    result = released.python(second_release, "-m", "framebank", *arguments)
    assert result.returncode == 0, result.stderr
    (name,) = framebank.extract(["old.mp4", "new.mp4"], "store").features
    feature = framebank.open("store").feature()
    assert name.endswith("-int8") and sorted(feature) == ["new", "old"]
    assert_close(*(torch.from_numpy(feature[video].features) for video in ("old", "new")), 0.995)


@pytest.mark.weights
def test_siglip_is_that_of_transformers():
    from transformers import SiglipImageProcessor, SiglipModel, SiglipTokenizer

    model, pictures = loaded("siglip-b16"), images()[:3]
    folder = model.checkpoint.path.parent
    output = SiglipModel.from_pretrained(folder)(
        **SiglipImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt"),
        input_ids=SiglipTokenizer.from_pretrained(folder)(
            TEXTS, padding="max_length", max_length=64, truncation=True, return_tensors="pt"
        ).input_ids,
    )
    assert_close(rows_of(model, pictures), output.vision_model_output.pooler_output, 0.9999)
    assert_close(model.encode_text(TEXTS), output.text_model_output.pooler_output, 0.99999)
    assert_reads_words(model, 63)


@pytest.mark.weights
def test_a_timm_model_is_timms():
    model = loaded("timm:resnet18.a1_in1k")
    upstream = timm.create_model(f"local-dir:{model.checkpoint.path.parent}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(upstream))
    assert_close(rows_of(model), upstream(torch.stack([transform(image) for image in images()])), 0.9999)


@pytest.mark.slow
def test_clip_l14_336_loads_its_real_architecture(tmp_path):
    """With random weights, and two blocks of the 24."""
    config = open_clip.get_model_config("ViT-L-14-336-quickgelu")
    config["vision_cfg"]["layers"] = config["text_cfg"]["layers"] = 2
    upstream = open_clip.CLIP(**config).eval()
    save_file(upstream.state_dict(), tmp_path / "open_clip_model.safetensors")
    model, transform = loaded(f"clip-vit-l14-336={tmp_path}"), open_clip.image_transform(336, is_train=False)
    assert_close(rows_of(model, images()[:1]), upstream.encode_image(transform(images()[0])[None]), 0.9999)
    assert_close(model.encode_text(TEXTS), upstream.encode_text(open_clip.tokenize(TEXTS)), 0.99999)


def open_clip_folder(folder, vision, preprocess=None):
    folder.mkdir(exist_ok=True)
    config = {"embed_dim": 32, "vision_cfg": vision, "text_cfg": TINY_TEXT}
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess or {}}))
    return folder


@pytest.mark.parametrize("library", ["torch", "mkl", "onednn"])
@pytest.mark.parametrize("vision", [TINY_VIT, TINY_RESNET], ids=["vit", "resnet"])
def test_a_local_open_clip_folder_brings_its_preprocessing(tmp_path, monkeypatch, vision, library):
    if library != "torch" and not torch.backends.mkl.is_available():
        pytest.skip("this is not an x86 build of torch")
    make_fastest(monkeypatch, library)
    open_clip_folder(tmp_path, vision, {"resize_mode": "squash", "mean": [0.5] * 3, "std": [0.4] * 3})
    upstream, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}")
    expected = upstream.eval().encode_image(torch.stack([transform(image) for image in images()]))
    assert_close(rows_of(loaded(f"open_clip:{tmp_path}")), expected, 0.9999)


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_other_weights_are_another_feature(here):
    write_video("v.mp4")
    names = [
        framebank.extract("v.mp4", "store", model=f"open_clip:{open_clip_folder(here / 'mine', TINY_VIT)}").features[0]
        for _ in range(2)
    ]
    assert names[0] == "open_clip-mine@1fps" != names[1]
    assert framebank.search("a grid", "store", model=names[1])[0].video == "v"
    with pytest.raises(FramebankError, match="not the weights that the rows of open_clip:mine were made with"):
        framebank.search("a grid", "store", model=names[0])


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(("pixels", "width"), [("square", 256), ("stored", 128)])
def test_wide_pixels_are_corrected_inside_the_resize(here, pixels, width):
    from framebank.pipeline.store.store import Store

    def paint(number, size):
        return np.asarray(images()[0].resize(size))

    path = write_video("v.mp4", 1, size=(128, 96), paint=paint, sample_aspect_ratio=2)
    folder = open_clip_folder(here / "mine", TINY_VIT)
    framebank.extract(path, "store", model=f"open_clip:{folder}", pixels=pixels)
    upstream, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    with pytest.importorskip("av").open(path) as container:
        picture = next(container.decode(video=0)).to_image().resize((width * 64 // 96, 64), Image.BICUBIC)
    row = torch.from_numpy(Store("store").feature()["v"].features)
    assert_close(row, upstream.eval().encode_image(transform(picture)[None]), 0.9999)


def test_loading_is_strict(tmp_path):
    weights = open_clip_folder(tmp_path, TINY_VIT) / "open_clip_model.safetensors"
    save_file({k: v for k, v in load_file(weights).items() if k != "visual.proj"}, weights)
    with pytest.raises(FramebankError, match=r"visual\.proj"):
        loaded(f"open_clip:{tmp_path}")
    with pytest.raises(FramebankError, match="cannot be loaded as clip-vit-b32: the tensor proj is missing"):
        loaded(f"clip-vit-b32={tmp_path}")


def test_a_bare_weights_file_is_refused_rather_than_guessed_at(tmp_path):
    (open_clip_folder(tmp_path, TINY_VIT) / "open_clip_config.json").unlink()
    with pytest.raises(FramebankError, match=r"open_clip_config\.json"):
        loaded(f"open_clip:ViT-B-32/{tmp_path}/open_clip_model.safetensors")


@pytest.mark.parametrize("name", ["clip", "open_clip:ViT-Z-1/openai", "open_clip:ViT-B-32/nobody", "timm:nonet"])
def test_an_unknown_model_is_a_wrong_call(name):
    with pytest.raises(UsageError):
        registry.resolve(name)
