"""`hf:` models against transformers, and those that must be refused."""

import shutil

import av
import httpx
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers as tf
from huggingface_hub import constants
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors.torch import load_file, save_file

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.extractors import registry
from framebank.extractors.base import Segment
from framebank.extractors.registry import ModelChoice
from framebank.extractors.weights.hf_models import CONFIG, PROCESSOR
from framebank.index.scoring.sentences import SENTENCES
from framebank.pipeline.queries.encoders import Encoder, has_text_side
from framebank.pipeline.store.store import Store
from tests.extractors.hf_checkpoints import KINDS, PICTURE, edit, save
from tests.extractors.parity import TEXTS, assert_close, images, loaded, pixels_of, rows_of
from tests.videos import SHARED, write_video

DEMO = SHARED / "data/demo"
needs_demo = pytest.mark.skipif(not DEMO.is_dir(), reason="the demo clips are absent")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_is_that_of_transformers(tmp_path, kind):
    upstream, processor = save(kind, tmp_path)
    model, pictures = loaded(f"hf:{tmp_path}", "auto"), images()[:4]
    if model.segment:
        pictures = [picture.resize((131, 90)) for picture in pictures]
        inputs, rows = processor([pictures], return_tensors="pt"), model.encode(pixels_of(model, pictures)[None])
    else:
        inputs, rows = processor(images=pictures, return_tensors="pt"), rows_of(model, pictures)
    assert_close(rows, KINDS[kind][1](upstream, inputs), 0.9999)
    assert model.dim == rows.shape[1]
    if kind.startswith("clip"):
        tokens = processor(text=TEXTS, padding=True, truncation=True, max_length=77, return_tensors="pt")
        expected = upstream.get_text_features(**tokens).pooler_output
        assert_close(model.encode_text(TEXTS), expected, 0.99999)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("videomae", "videomae.encoder.layer.0.attention.attention.{q_bias,v_bias,key.weight}"),
        ("beit", "beit.encoder.layer.0.{attention.attention.query.bias,intermediate.dense.weight,lambda_1}"),
        ("dinov2-registers", "encoder.layer.0.{attention.attention.key.bias,layer_scale1.lambda1,mlp.fc1.weight}"),
        ("dinov2-gated", "encoder.layer.0.{attention.output.dense.weight,mlp.weights_in.weight}"),
    ],
)
def test_the_small_checkpoints_have_the_published_names(tmp_path, kind, names):
    """These are transformers 4's names, under which the models were published. No test has their real weights."""
    save(kind, tmp_path)
    prefix, endings = names.removesuffix("}").split("{")
    assert {prefix + ending for ending in endings.split(",")} <= load_file(tmp_path / "model.safetensors").keys()


@pytest.mark.parametrize("kind", ["clip", "vit", "dinov2"])
def test_plain_transformers_run_in_int8(tmp_path, kind):
    save(kind, tmp_path)
    assert_close(rows_of(loaded(f"hf:{tmp_path}", "int8")), rows_of(loaded(f"hf:{tmp_path}")), 0.99)


@pytest.mark.parametrize("options", [{"max_shard_size": "100KB"}, {"save_original_format": False}], ids=str)
def test_other_ways_to_save_give_the_same_rows(tmp_path, options):
    save("vit", tmp_path / "plain")
    save("vit", tmp_path / "other", **options)
    assert torch.equal(rows_of(loaded(f"hf:{tmp_path}/other")), rows_of(loaded(f"hf:{tmp_path}/plain")))


def test_half_precision_that_overflows_gives_way_to_fp32(tmp_path, caplog):
    save("vit", tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    save_file(state | {"embeddings.cls_token": state["embeddings.cls_token"] * 1e7}, tmp_path / "model.safetensors")
    model = loaded(f"hf:{tmp_path}", "fp16")
    model.half_is_on_trial = True  # as by default on a GPU
    model.warm_up()
    assert "runs in fp32" in caplog.text
    assert torch.equal(rows_of(model), rows_of(loaded(f"hf:{tmp_path}")))


@pytest.mark.parametrize(
    ("file", "settings", "reason"),
    [
        ("config.json", {"auto_map": {"AutoModel": "mine.Model"}}, "code of its own"),
        ("config.json", {"model_type": "bert"}, "model_type is 'bert'"),
        ("config.json", {"model_type": "siglip2"}, "NaFlex"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantised"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("config.json", {"num_hidden_layers": 3}, r"layers\.2\..* is missing"),
        ("config.json", {"num_hidden_layers": 1}, r"layers\.1\..* is unexpected"),
        ("preprocessor_config.json", {"do_flip_channel_order": True}, "do_flip_channel_order"),
        ("preprocessor_config.json", {"image_processor_type": "ConvNextImageProcessor"}, "ConvNextImageProcessor"),
        ("preprocessor_config.json", {"resample": 1}, "filter 1"),
        ("preprocessor_config.json", {"size": {"shortest_edge": 32}}, "one size"),
        ("preprocessor_config.json", {"size": {"longest_edge": 32}}, "longest_edge"),
        ("preprocessor_config.json", {"do_center_crop": True, "crop_size": 40}, "pads"),
        ("preprocessor_config.json", {"size": 64}, "64x64, but its weights are for another size"),
    ],
)
def test_what_cannot_be_served_rightly_is_refused_with_the_reason(tmp_path, file, settings, reason):
    save("vit", tmp_path)
    edit(tmp_path / file, **settings)
    with pytest.raises(FramebankError, match=reason):
        loaded(f"hf:{tmp_path}")


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_a_missing_file_is_named(tmp_path, name):
    save("vit", tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(FramebankError, match=f"it has no {name}"):
        registry.resolve(f"hf:{tmp_path}")


def test_a_tower_that_has_lost_its_projection_is_refused(tmp_path):
    save("tower-of-clip", tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    del state["visual_projection.weight"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(FramebankError, match="visual_projection"):
        loaded(f"hf:{tmp_path}")


def test_a_pooler_that_was_never_trained_is_refused(tmp_path):
    save("beit", tmp_path)
    tf.BeitForMaskedImageModeling(tf.BeitConfig(**PICTURE)).save_pretrained(tmp_path)
    with pytest.raises(FramebankError, match=r"pooler\.layernorm\.bias is missing, and would be random"):
        loaded(f"hf:{tmp_path}").warm_up()


def test_torchs_format_is_read_only_as_plain_tensors(tmp_path):
    upstream, _ = save("vit", tmp_path)
    expected, state = rows_of(loaded(f"hf:{tmp_path}")), load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    torch.save(state, tmp_path / "pytorch_model.bin")
    assert torch.equal(rows_of(loaded(f"hf:{tmp_path}")), expected)
    torch.save(state | {"config": upstream.config}, tmp_path / "pytorch_model.bin")
    with pytest.raises(FramebankError, match="nothing else is unpickled"):
        loaded(f"hf:{tmp_path}")


def test_names():
    assert ModelChoice.parse("hf:openai/clip-vit-base-patch32") == ModelChoice("clip-vit-b32")
    with pytest.raises(UsageError, match="a model on the hub is hf:facebook/dinov2-small"):
        registry.resolve("facebook/dinov2-small")
    with pytest.raises(UsageError, match="neither a folder nor OWNER/NAME"):
        registry.resolve("hf:./absent")


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    ("kind", "name"), [("clip", "hf-mine@1fps"), ("tower-of-clip", "hf-mine@1fps"), ("videomae", "hf-mine@segments")]
)
def test_a_store_remembers_a_folder_and_knows_its_text_side_without_it(here, kind, name):
    save(kind, here / "weights/mine")
    framebank.extract(write_video("a.mp4"), "store", model="hf:weights/mine")
    assert framebank.extract(write_video("b.mp4"), "store").features == [name]
    feature = framebank.open("store").feature("hf:weights/mine")
    assert len(feature) == 2
    if kind == "clip":
        assert len(framebank.search("a dog", "store")) == 2
    shutil.rmtree("weights")
    assert has_text_side(feature.spec) == (kind == "clip")


@pytest.mark.usefixtures("in_process")
def test_a_store_keeps_its_commit_when_the_publisher_moves_on(here, monkeypatch):
    first, second = "1" * 40, "2" * 40
    save("clip", here / first)
    save("clip-gelu", here / second)
    main = first

    def download(repo, name, revision=None):
        commit = revision or main
        if not (here / commit / name).is_file():
            response = httpx.Response(404, request=httpx.Request("GET", "http://localhost"))
            raise RemoteEntryNotFoundError(name, response=response)
        snapshot = here / f"cache/models--some--clip/snapshots/{commit}"
        snapshot.mkdir(parents=True, exist_ok=True)
        return shutil.copy(here / commit / name, snapshot)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(here / "cache"))
    names = framebank.extract(write_video("a.mp4"), "store", model="hf:some/clip").features
    main = second
    shutil.rmtree("cache")
    assert framebank.extract(write_video("b.mp4"), "store", model="hf:some/clip").features == names
    shutil.rmtree("cache")
    assert Encoder.of(Store("store").feature()).checkpoint.path.parent.name == first
    assert registry.resolve("hf:some/clip").path.parent.name == second


@pytest.fixture
def no_bank(monkeypatch):
    """The bank's sentences would take longer to encode than all the rest, and `pool="mean"` needs none."""
    encode_texts = Encoder.encode_texts

    def all_but_the_bank(encoder, texts, *options, **keywords):
        if tuple(texts) == SENTENCES:
            raise FramebankError("this test needs no bank")  # `extract` warns, and keeps the rows
        return encode_texts(encoder, texts, *options, **keywords)

    monkeypatch.setattr(Encoder, "encode_texts", all_but_the_bank)


def from_transformers(model):
    return tf.AutoModel.from_pretrained(model.checkpoint.path.parent, use_kernels=False).eval()


@pytest.mark.weights
def test_dinov2_is_that_of_transformers():
    model, pictures = loaded("hf:facebook/dinov2-small", "auto"), images()[:4]
    inputs = tf.AutoImageProcessor.from_pretrained(model.checkpoint.path.parent)(pictures, return_tensors="pt")
    assert_close(rows_of(model, pictures), from_transformers(model)(**inputs).pooler_output, 0.999)


@pytest.mark.weights
@needs_demo
@pytest.mark.usefixtures("in_process", "no_bank")
def test_siglip2_is_that_of_transformers_and_understands_german(here):
    clips = [DEMO / f"{name}.mp4" for name in ("cars", "cartoon_rabbit", "flower", "bottles")]
    framebank.extract(clips, "store", model="hf:google/siglip2-base-patch16-224", frames=1)
    queries = {
        "Autos auf einem Parkplatz": "cars",
        "Ein Hase im Zeichentrickfilm": "cartoon_rabbit",
        "Eine Blume": "flower",
    }
    assert {query: framebank.search(query, "store", pool="mean")[0].video for query in queries} == queries

    model, pictures = Encoder.of(Store("store").feature()).loaded, images()[:2]
    upstream, processor = from_transformers(model), tf.AutoProcessor.from_pretrained(model.checkpoint.path.parent)
    texts = ["Zwei Männer, die über die Straße gehen!", TEXTS[2]]
    lower_case = [text.lower() for text in texts]
    inputs = processor(pictures, lower_case, padding="max_length", max_length=64, truncation=True, return_tensors="pt")
    output = upstream(**inputs)
    assert_close(rows_of(model, pictures), output.vision_model_output.pooler_output, 0.999)
    assert_close(model.encode_text(texts), output.text_model_output.pooler_output, 0.9999)


def on_screen(path, times):
    shown = dict.fromkeys(times)
    with av.open(path) as container:
        for frame in container.decode(video=0):
            if frame.time > max(shown):
                break
            shown |= {time: frame for time in shown if frame.time <= time}
    return [frame.to_image() for frame in shown.values()]


@pytest.mark.weights
@needs_demo
@pytest.mark.usefixtures("in_process")
def test_vjepa2_from_a_video_to_its_segment(here):
    """A window has 4 frames here, since 64 take minutes. No weight depends on their number: positions are rotary."""
    name = "hf:facebook/vjepa2-vitl-fpc64-256"
    assert loaded(name).segment == Segment(frames=64, window=16, stride=16)
    published = registry.resolve(name)
    (folder := here / "shorter").mkdir()
    for path in (published.path, published.companions[PROCESSOR]):
        (folder / path.name).symlink_to(path)
    edit(shutil.copy(published.companions[CONFIG], folder / CONFIG), frames_per_clip=4)

    (here / "clips.csv").write_text(f"id,path,start,end\nrabbit,{DEMO}/cartoon_rabbit.mp4,2.01,3.01\n")
    framebank.extract("clips.csv", "store", model="hf:shorter", pixels="stored")
    rows = framebank.open("store").feature()["rabbit"]
    frames = on_screen(DEMO / "cartoon_rabbit.mp4", 2.01 + (np.arange(4) + 0.5) / 4)
    inputs = tf.AutoVideoProcessor.from_pretrained(published.path.parent)([frames], return_tensors="pt")
    upstream = tf.AutoModel.from_pretrained(published.path.parent, use_kernels=False).eval()
    assert_close(torch.from_numpy(rows.features), upstream.get_vision_features(**inputs).mean(1), 0.9999)


@pytest.mark.weights
@needs_demo
@pytest.mark.usefixtures("in_process", "no_bank")
def test_xclip_from_a_video_to_its_segments_and_a_search(here):
    (here / "clips.csv").write_text(
        f"id,path,start,end\ncars,{DEMO}/cars.mp4,1.01,13.01\nflower,{DEMO}/flower.mp4,0,4\n"
    )
    framebank.extract("clips.csv", "store", model="hf:microsoft/xclip-base-patch32", pixels="stored")
    rows = framebank.open("store").feature()["cars"]
    np.testing.assert_allclose([rows.start, rows.end], [[1.01, 3.01], [11.01, 13.01]], atol=1e-3)

    model = Encoder.of(Store("store").feature()).loaded
    upstream, folder = from_transformers(model), model.checkpoint.path.parent
    frames = on_screen(DEMO / "cars.mp4", 3.01 + (np.arange(8) + 0.5) * 10 / 8)
    inputs = tf.VideoMAEImageProcessor.from_pretrained(folder)(frames, return_tensors="pt")
    assert_close(torch.from_numpy(rows.features[1:]), upstream.get_video_features(**inputs).pooler_output, 0.999)
    tokenizer = tf.CLIPTokenizer.from_pretrained(folder)
    tokens = tokenizer(TEXTS, padding=True, truncation=True, max_length=77, return_tensors="pt")
    assert_close(model.encode_text(TEXTS), upstream.get_text_features(**tokens).pooler_output, 0.9999)
    assert framebank.search("parking a car", "store", pool="mean")[0].video == "cars"
    assert framebank.search("a flower", "store", pool="mean")[0].video == "flower"
