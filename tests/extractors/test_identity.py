"""A store keeps its weights: digests, commits on a stand-in for the hub, and a model's former weights."""

import hashlib
import os
import shutil
import time

import huggingface_hub
import pytest
import torch

import framebank
from framebank.errors import FramebankError
from framebank.extractors import cards, registry
from framebank.extractors.base import ModelCard
from framebank.extractors.weights import digests, hub
from framebank.extractors.weights.statistics import statistics_of
from framebank.pipeline.queries.encoders import Encoder
from framebank.pipeline.store.store import Store
from tests.extractors import checkpoints
from tests.videos import write_video


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.mark.weights
@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("clip-vit-b32", "e6d1bd7789aa45192b3bf90570a789b478bae1b74ebcce7eddd908e83a2b7c31"),
        ("siglip-b16", "ed1eb98ec6d7f1c1ca1b1b974e14bb258d6b03143d4aa905bda995c17190ade2"),
    ],
)
def test_published_weights_have_the_digest_that_stores_record(name, digest):
    assert registry.resolve(name).digest == digest


@pytest.fixture
def hashed(here, monkeypatch):
    """The files that get read whole. Any file counts as large."""
    paths, read_whole = [], hashlib.file_digest
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "cache"))
    monkeypatch.setattr(digests, "CACHED_FROM_BYTES", 0)
    monkeypatch.setattr(hashlib, "file_digest", lambda file, name: paths.append(file.name) or read_whole(file, name))
    return paths


def test_a_digest_is_remembered_until_the_file_changes(here, hashed, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_SECONDS", -1)
    (path := here / "weights").write_bytes(b"old weights")
    assert [digests.sha256_of(path) for _ in range(2)] == [sha256(b"old weights")] * 2
    assert len(hashed) == 1
    # The size, the inode, the modification time and the sampled bytes all stay.
    before = path.stat()
    time.sleep(0.02)
    path.write_bytes(b"new weights")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests.sha256_of(path) == sha256(b"new weights")
    for note in here.glob("cache/framebank/digests/*"):
        note.write_bytes(note.read_bytes()[:-3])
    assert digests.sha256_of(path) == sha256(b"new weights")
    assert len(hashed) == 3


def test_a_file_that_was_just_written_is_not_remembered(here, hashed):
    (path := here / "weights").write_bytes(b"weights")
    digests.sha256_of(path)
    assert not list(here.glob("cache/**/digests/*"))


def test_a_cache_that_cannot_be_written_costs_only_time(here, hashed, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_SECONDS", -1)
    (here / "cache").write_bytes(b"in the way")
    assert digests.sha256_of(here / "cache") == sha256(b"in the way")


class Hub:
    """A repository of one file, whose download fills the cache as the hub's client does."""

    def __init__(self, cache):
        self.cache, self.commits, self.has_only_main = cache, {}, False

    def commit(self, content):
        revision = hashlib.sha1(content).hexdigest()
        self.commits[revision] = content
        return revision

    def download(self, repo, name, revision=None):
        folder, main = self.cache / "models--maker--mine", list(self.commits)[-1]
        if revision and self.has_only_main:
            raise OSError("404")
        path = folder / "snapshots" / (revision or main) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.commits[revision or main])
        if not revision:
            (folder / "refs").mkdir(exist_ok=True)
            (folder / "refs/main").write_text(main)
        return str(path)


@pytest.fixture
def publisher(here, monkeypatch):
    stand_in = Hub(here / "hub")
    card = ModelCard("mine", "stand_in_models:Number", repo="maker/mine", files=("weights",))
    monkeypatch.setitem(registry.registered(), "mine", card)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(stand_in.cache))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", stand_in.download)
    return stand_in


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("where", ["same machine", "new machine"])
def test_a_publishers_new_commit_does_not_split_a_store(publisher, where):
    publisher.commit(b"first")
    framebank.extract(write_video("a.mp4"), "store", model="mine")
    publisher.commit(b"second")
    if where == "new machine":
        shutil.rmtree(publisher.cache)
    else:
        os.remove("store/mine@1fps/feature.json")  # so that only the digest is known
    publisher.download("maker/mine", "weights")
    assert registry.resolve("mine").digest == sha256(b"second")
    framebank.extract(write_video("b.mp4", 1), "store", model="mine")
    (feature,) = Store("store").features
    assert len(feature) == 2
    assert Encoder.of(feature).checkpoint.path.read_bytes() == b"first"


def test_a_pin_outlasts_new_commits_and_works_on_a_mirror(publisher, monkeypatch):
    monkeypatch.setitem(hub.PINS, "maker/mine", hub.Pin(publisher.commit(b"first"), {"weights": sha256(b"first")}))
    publisher.commit(b"second")
    publisher.download("maker/mine", "weights")
    assert registry.resolve("mine").path.read_bytes() == b"first"

    shutil.rmtree(publisher.cache)
    publisher.has_only_main = True
    with pytest.raises(FramebankError, match="is not the file of commit"):
        registry.resolve("mine")
    publisher.commits["f" * 40] = b"first"
    assert registry.resolve("mine").path.read_bytes() == b"first"


def test_a_store_of_ircsns_former_weights_keeps_them(here, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(here))
    checkpoints.ircsn(folder := here / "hub/checkpoints", "vmz")
    former = sha256((folder / cards.FORMER["ircsn"].files[0].name).read_bytes())
    assert registry.resolve(f"ircsn={folder}").digest == former
    checkpoints.ircsn(folder, "mmaction2")
    present = sha256((folder / "ircsn_from_scratch_r152_ig65m_20200807-771c4135.pth").read_bytes())
    for reference in ("ircsn", f"ircsn={folder}"):
        assert registry.resolve(reference).digest == f"imagenet.{present}"
        for stored in (former, present, f"imagenet.{present}"):
            assert registry.resolve(reference, stored).digest == stored


# Out of 255, as in mmaction2's configs.
IMAGENET = [123.675, 116.28, 103.53, 58.395, 57.12, 57.375]
VMZ = [110.2008, 100.63983, 95.99475, 58.14765, 56.46975, 55.332195]
PYTORCHVIDEO = [114.75] * 3 + [57.375] * 3


@pytest.mark.parametrize(
    ("tensor", "others", "digest", "by_card", "in_earlier_stores"),
    [
        ("blocks.0.conv.weight", {}, "0" * 8, PYTORCHVIDEO, PYTORCHVIDEO),
        ("stem.0.weight", {}, "0" * 8, VMZ, VMZ),
        ("stem.0.weight", {"meta": {}}, "0" * 8, VMZ, IMAGENET),
        ("conv1.conv.weight", {}, "771c4135", IMAGENET, VMZ),
        ("conv1.conv.weight", {"meta": {}}, "771c4135", IMAGENET, IMAGENET),
        ("backbone.conv1.conv.weight", {}, "0" * 8, IMAGENET, VMZ),
        ("backbone.conv1.conv.weight", {"meta": {}}, "0" * 8, IMAGENET, IMAGENET),
        ("backbone.conv1.conv.weight", {}, "b9b10241", VMZ, VMZ),
        ("backbone.conv1.conv.weight", {"meta": {}}, "b9b10241", VMZ, IMAGENET),
    ],
)
def test_ircsns_digest_changes_just_where_its_rows_do(here, tensor, others, digest, by_card, in_earlier_stores):
    # In the hub's cache a file's name is its digest, so this one can stand for a published file.
    (here / "blobs").mkdir()
    torch.save({"state_dict": {tensor: torch.zeros(1)}} | others, path := here / "blobs" / (digest * 8))
    new, earlier = (registry.resolve(f"ircsn={path}", stored) for stored in ("", path.name))
    for checkpoint, expected in ((new, by_card), (earlier, in_earlier_stores)):
        statistics = statistics_of(checkpoint)
        assert [255 * value for value in statistics.mean + statistics.std] == pytest.approx(expected)
    assert earlier.digest == path.name
    assert (new.digest == earlier.digest) == (by_card == in_earlier_stores)
