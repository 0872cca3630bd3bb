"""Half precision, training and search on a GPU. Each test runs on fake CUDA tensors, and on a real GPU if there is one.

None needs a download: the models are real architectures, tiny and with random weights.
"""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from stand_in_models import Colour

import framebank
from framebank.extractors import registry
from framebank.extractors.backbones.clip import Clip
from framebank.extractors.text.clip_text import ClipText
from framebank.heads.training.data import held_out
from framebank.index.search.library import Library
from framebank.pipeline.queries import encoders
from framebank.system import nvidia
from framebank.system.devices import on_device
from tests.extractors import checkpoints
from tests.extractors.parity import assert_close
from tests.fake_cuda import fake_cuda  # noqa: F401
from tests.heads.world import captioned, with_moments
from tests.jobs.nvidia_driver import install_driver
from tests.stores import fill
from tests.videos import write_colours

pytestmark = pytest.mark.usefixtures("here")

SMALL_MGQP = {"rows": 16, "clips": 8, "width": 32, "joint": 32, "query_width": 32, "batch_size": 8}
BACKBONES = ["clip-vit-b32", "blip", "blip2", "beit", "wsl", "ircsn", "video-llama"]
QUERY = "he opens door 1."


class Gpu:
    """Gives a test the GPU once it has worked out on the CPU what to expect."""

    def __init__(self, request, monkeypatch):
        self._request, self._monkeypatch = request, monkeypatch
        self._survey = nvidia.survey
        monkeypatch.setattr(nvidia, "survey", lambda: nvidia.Gpus({}, "the GPU is switched off"))
        monkeypatch.setattr(encoders, "loaded_models", {})
        # Any request to the hub is then an error, such as transformers' for its GPU kernels.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def switch_on(self):
        encoders.loaded_models.clear()
        self._monkeypatch.setattr(nvidia, "survey", self._survey)
        self._fake = self._request.getfixturevalue("fake_cuda") if self._request.param == "fake" else None
        self._work_before = self._work()

    def was_used(self):
        """Tell whether the GPU has worked since this was last asked."""
        before, self._work_before = self._work_before, self._work()
        return self._work_before > before

    def _work(self):
        return (
            self._fake.kernels.total() if self._fake else torch.cuda.memory_stats().get("allocation.all.allocated", 0)
        )


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    return Gpu(request, monkeypatch)


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    """A folder with a CLIP and a DistilBERT."""
    folder = tmp_path_factory.mktemp("models")
    checkpoints.clip(folder / "clip")
    checkpoints.tokenizer(folder / "bert").save_pretrained(folder / "bert")
    config = transformers.DistilBertConfig(
        vocab_size=len(checkpoints.PIECES), dim=32, n_layers=1, n_heads=2, hidden_dim=32
    )
    transformers.DistilBertModel(config).save_pretrained(folder / "bert")
    return folder


@pytest.fixture
def clip_store(tiny_models):
    fill("store", "clip-vit-b32", {f"v{n}": np.random.default_rng(n).normal(size=(8, 32)) for n in range(8)})
    label = Path("store/clip-vit-b32@1fps/feature.json")
    label.write_text(label.read_text().replace("{}", json.dumps({"weights": f"clip-vit-b32={tiny_models}/clip"})))
    Path("moments.txt").write_text("".join(f"v{n} 1 {2 + n}##he opens door {n % 3}.\n" for n in range(8)))


def assert_same_hits(hits, expected):
    assert len(hits) == len(expected) > 0
    assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in expected], abs=5e-3)


@pytest.mark.parametrize(
    ("gpu", "name"),
    # A CPU takes minutes over irCSN's 3D convolutions in fp16.
    [("fake", name) for name in BACKBONES if name != "ircsn"]
    + [pytest.param("real", name, marks=pytest.mark.gpu) for name in BACKBONES],
    indirect=["gpu"],
)
def test_a_backbone_at_its_default_precision_gives_the_cpus_rows(gpu, here, name):
    maker = "clip" if name == "clip-vit-b32" else name.replace("-", "_")
    getattr(checkpoints, maker)(here / "weights")
    checkpoint = registry.resolve(f"{name}=weights")

    @torch.no_grad()
    def embeddings(device, precision):
        model = registry.load(checkpoint, torch.device(device), precision)
        model.warm_up()
        assert model.precision == "fp16" or device == "cpu" or not model.half_is_safe
        results = [model.encode(model.test_input())]
        if checkpoint.card.text:
            results.append(model.encode_text([QUERY, "a dog"]))
        return [result.cpu() for result in results]

    expected = embeddings("cpu", "fp32")
    gpu.switch_on()
    for result, on_cpu in zip(embeddings("cuda:0", "auto"), expected, strict=True):
        assert_close(result, on_cpu, 0.999)
    assert gpu.was_used()


def test_search_by_text_and_picture_gives_the_cpus_hits(gpu, clip_store):
    Image.radial_gradient("L").convert("RGB").save("picture.png")
    queries = [
        lambda: framebank.search(QUERY, "store"),
        lambda: framebank.search(None, "store", image="picture.png"),
        lambda: framebank.locate(QUERY, "store"),
    ]
    expected = [query() for query in queries]
    gpu.switch_on()
    for query, on_cpu in zip(queries, expected, strict=True):
        assert_same_hits(query(), on_cpu)
    assert gpu.was_used()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("laff", {}),
        ("laff", {"preset": "published-ml", "settings": {"spaces": 2, "width": 32}}),
        ("teachclip", {"settings": {"teachers": "xclip,frames"}}),
    ],
    ids=["laff", "published laff", "teachclip"],
)
def test_a_retrieval_head_trains_there_and_searches_as_on_a_cpu(gpu, here, kind, options):
    captioned("store", here / "train.csv", count=20)
    options = options | {"settings": {"epochs": 2, "batch_size": 16} | options.get("settings", {})}
    framebank.train(kind, "store", "train.csv", "cpu", device="cpu", **options)
    shutil.copytree("store", "copy")
    expected = framebank.search("w1 w2", "copy", head="cpu")

    gpu.switch_on()
    assert_same_hits(framebank.search("w1 w2", "store", head="cpu"), expected)
    assert gpu.was_used()
    assert framebank.train(kind, "store", "train.csv", "head", device="cuda", **options)["epochs"] == 2
    assert gpu.was_used()
    assert framebank.evaluate_retrieval("store", "train.csv", head="head")["queries"] == 80


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["mgqp", "no-refiner", "no-incorporator", "mmn", "mmn-feature", "coop", "cocoop"])
def test_a_moment_head_trains_there_and_scores_as_it_validated(gpu, clip_store, tiny_models, variant):
    settings = {"variant": variant, "epochs": 2, "bert": str(tiny_models / "bert"), "frozen_epochs": 1}
    gpu.switch_on()
    report = framebank.train(
        "mgqp", "store", "moments.txt", "head", device="cuda", settings=SMALL_MGQP | settings | {"context_epochs": 1}
    )
    assert gpu.was_used()
    unseen = held_out((f"v{n}" for n in range(8)), 0.1)
    metrics = framebank.evaluate_moments("store", "moments.txt", head="head", ids=unseen)
    assert report["validation"]["head"].items() <= metrics.items()


@pytest.mark.slow
def test_a_moment_head_locates_as_on_a_cpu(gpu, here):
    with_moments("store", here / "train.csv", count=8)
    framebank.train("mgqp", "store", "train.csv", "head", device="cpu", settings=SMALL_MGQP | {"epochs": 1})
    expected = framebank.locate("w2", "store", head="head")
    gpu.switch_on()
    assert_same_hits(framebank.locate("w2", "store", head="head"), expected)
    assert gpu.was_used()


@pytest.fixture
def install_gpu(request, monkeypatch):
    """Gives a function that installs a GPU of some compute capability. The stand-in driver describes the fake one."""

    def install(capability):
        install_driver(monkeypatch, capabilities=(capability,))
        survey = nvidia.survey
        fake = request.getfixturevalue("fake_cuda")
        monkeypatch.setattr(nvidia, "survey", survey)
        return fake

    return install


def full_on_a_gpu(function):
    """Make a function run out of memory when it is given a GPU, or a model on one."""

    def call(*arguments):
        devices = [getattr(argument, "device", argument) for argument in arguments]
        if any(isinstance(device, torch.device) and device.type == "cuda" for device in devices):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return function(*arguments)

    return call


@pytest.mark.parametrize("fault", ["no context", "little memory", "the model", "its text tower"])
def test_search_takes_the_cpu_where_the_gpu_is_full(clip_store, install_gpu, monkeypatch, caplog, fault):
    with on_device("cpu"):
        expected = framebank.search(QUERY, "store")
    monkeypatch.setattr(encoders, "loaded_models", {})
    fake = install_gpu(90)

    owner, name, replacement = {
        "no context": (torch.cuda, "mem_get_info", mock.Mock(side_effect=RuntimeError("CUDA error: out of memory"))),
        "little memory": (torch.cuda, "mem_get_info", lambda device: (100 << 20, 16 << 30)),
        "the model": (Clip, "__init__", full_on_a_gpu(Clip.__init__)),
        "its text tower": (ClipText, "__init__", full_on_a_gpu(ClipText.__init__)),
    }[fault]
    monkeypatch.setattr(owner, name, replacement)
    for _ in range(2):
        assert_same_hits(framebank.search(QUERY, "store"), expected)
    assert fake.kernels.total() == 0
    (notice,) = caplog.messages
    assert "cuda:0 is passed over" in notice or "so it runs on the CPU" in notice


def test_a_picture_takes_the_cpu_where_its_tower_does_not_fit(clip_store, install_gpu, monkeypatch, caplog):
    Image.radial_gradient("L").convert("RGB").save("picture.png")
    with on_device("cpu"):
        expected = framebank.search(None, "store", image="picture.png")
    monkeypatch.setattr(encoders, "loaded_models", {})
    install_gpu(90)
    monkeypatch.setattr(Clip, "encode", full_on_a_gpu(Clip.encode))
    assert_same_hits(framebank.search(None, "store", image="picture.png"), expected)
    assert "so it runs on the CPU" in caplog.text


def test_the_part_that_is_read_of_a_text_is_found_on_a_full_gpu(clip_store, install_gpu, monkeypatch):
    monkeypatch.setattr(encoders, "loaded_models", {})
    install_gpu(90)
    monkeypatch.setattr(ClipText, "__init__", full_on_a_gpu(ClipText.__init__))
    assert Library("store").feature_space(None).part_read(QUERY) == QUERY


@pytest.mark.usefixtures("in_process")
def test_a_matching_head_takes_the_cpu_where_the_gpu_is_full(install_gpu, monkeypatch, caplog):
    with on_device("cpu"):
        videos = [write_colours(Path(f"{colour}.mp4"), colour) for colour in ("red", "blue")]
        framebank.extract(videos, "store", model="colour", device="cpu")
        expected = framebank.search("red", "store", match="colour")
    monkeypatch.setattr(encoders, "loaded_models", {})
    install_gpu(90)
    monkeypatch.setattr(Colour, "match", full_on_a_gpu(Colour.match))
    assert_same_hits(framebank.search("red", "store", match="colour"), expected)
    assert "so it runs on the CPU" in caplog.text


def train_briefly(kind, out, **options):
    """Train on `clip_store`, whose text encoder is a real one."""
    Path("captions.csv").write_text("video,caption\n" + "".join(f"v{n},he opens door {n}.\n" for n in range(8)))
    annotations, settings = ("moments.txt", SMALL_MGQP) if kind == "mgqp" else ("captions.csv", {})
    return framebank.train(kind, "store", annotations, out, epochs=1, settings=settings, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "is_usable"), [(61, False), (90, True)], ids=["too old", "usable"])
def test_search_locate_and_train_use_a_gpu_only_if_torch_can(clip_store, install_gpu, caplog, capability, is_usable):
    fake = install_gpu(capability)
    calls = {
        "search": lambda: framebank.search(QUERY, "store"),
        "locate": lambda: framebank.locate(QUERY, "store"),
        "train laff": lambda: train_briefly("laff", "laff"),
        "train mgqp": lambda: train_briefly("mgqp", "mgqp"),
        "search with a head": lambda: framebank.search(QUERY, "store", head="laff"),
        "locate with a head": lambda: framebank.locate(QUERY, "store", head="mgqp"),
    }
    for name, call in calls.items():
        fake.kernels.clear()
        fake.copies.clear()
        assert call(), name
        assert (fake.kernels.total() > 0, fake.copies.total() > 0) == (is_usable, is_usable), name
    assert caplog.text.count("running on the CPU only: cuda:0, Stand-in GPU, has compute capability 6.1") == (
        0 if is_usable else 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["laff", "teachclip", "mgqp"])
def test_training_on_the_cpu_puts_nothing_on_a_usable_gpu(clip_store, install_gpu, kind):
    fake = install_gpu(90)
    assert train_briefly(kind, "head", device="cpu")["epochs"] == 1
    assert fake.kernels.total() == fake.copies.total() == 0
    # The choice ends with the training. A search now uses the GPU, for the same text encoder.
    framebank.search(QUERY, "store")
    assert fake.kernels.total() > 0
