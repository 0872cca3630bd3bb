"""For comparing a model with its upstream."""

import functools

import av
import numpy as np
import torch
from PIL import Image, ImageDraw

from framebank.extractors import registry
from framebank.extractors.resize import resize
from framebank.jobs.demo import SCENES
from tests.videos import SHARED

TEXTS = ["A dog, running!", "two people are talking in an old black and white film", "word " * 100]


@functools.cache
def images():
    """Real frames if there are any, and drawn ones."""
    found = []
    for path in sorted(SHARED.glob("data/demo/*")):
        with av.open(path) as container:
            found.append(next(container.decode(video=0)).to_image())
    for paint in SCENES.values():
        found.append(Image.new("RGB", (480, 360), "white"))
        paint(ImageDraw.Draw(found[-1]), 1.0)
    return found


def loaded(reference, precision="fp32"):
    return registry.load(registry.resolve(reference), torch.device("cpu"), precision)


def pixels_of(model, pictures=None):
    pixels = (torch.from_numpy(np.array(picture)).permute(2, 0, 1) for picture in pictures or images())
    return torch.stack([resize(one, model.preprocess) for one in pixels])


def rows_of(model, pictures=None):
    with torch.no_grad():
        return model.encode(pixels_of(model, pictures))


def assert_close(ours, theirs, cosine):
    """In direction and in length, since rows are not normalised."""
    ours, theirs = ours.float(), theirs.float()
    assert ours.shape == theirs.shape
    assert torch.cosine_similarity(ours, theirs, dim=-1).min() >= cosine
    torch.testing.assert_close(ours.norm(dim=-1), theirs.norm(dim=-1), rtol=0.02, atol=0)


def assert_reads_words(model, count):
    """`the` is one token in each vocabulary."""
    fitting = " ".join(["the"] * count)
    assert [model.part_read(text) for text in ("the the ", fitting)] == ["the the ", fitting]
    assert model.part_read(f"{fitting} the the") == fitting


def make_fastest(monkeypatch, library):
    """Describe a machine on which this library multiplies fp32 fastest. oneDNN does on AMD's with AVX-512."""
    is_onednn = library == "onednn"
    capabilities = {**torch.cpu.get_capabilities(), "sse4a": is_onednn, "avx512_f": is_onednn}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: library != "torch")
