"""The stand-in models. Loading one also makes the decoder misbehave on files that are named for it."""

import ctypes
import os
import signal
import time
import zlib

import torch

from framebank.extractors.base import Extractor, Preprocess, Segment
from framebank.index.scoring.sentences import SENTENCES
from framebank.pipeline.decode.container import Video


class Number(Extractor):
    """A row is the 16 bits that `tests.videos` paints on a frame."""

    dim = 16
    batch_size = 4
    preprocess = Preprocess((32, 32), (32, 32), "bilinear", (0, 0, 0), (1, 1, 1))
    has_int8 = True

    def encode(self, pixels):
        return (pixels[..., 1, 4::8, 4::8] > 127).flatten(1).float()


class NumberSegments(Number):
    dim = 64
    segment = Segment(frames=4, window=2.0, stride=1.0)


class Waiting(Number):
    def encode(self, pixels):
        time.sleep(len(pixels) * float(os.environ.get("SECONDS_PER_ROW", "0.02")))
        return super().encode(pixels)


class Overflowing(Number):
    """Past fp16's range from frame 1024 on."""

    def encode(self, pixels):
        bits = super().encode(pixels)
        return bits + 1e6 * bits[:, 10:11]


class Colour(Number):
    """Rows are mean colours, and so are texts. The bank's sentences have none, so its scores have no penalty."""

    dim = 3

    def encode(self, pixels):
        return pixels.float().mean((2, 3)) / 255

    def encode_text(self, texts):
        texts = ["" if text in SENTENCES else text for text in texts]
        return torch.tensor([[float(text.count(name)) for name in ("red", "green", "blue")] for text in texts])

    def token_ids(self, text):
        """It claims to read twelve words."""
        return [zlib.crc32(word.encode()) for word in text.split()[:12]]

    def match(self, pixels, text):
        """It likes what is bright."""
        return self.encode(pixels).mean(1)


def word_vector(word):
    return torch.randn(64, generator=torch.Generator().manual_seed(zlib.crc32(word.encode())))


class Words(Number):
    """A text is the sum of a random vector per word. Tests write its rows themselves."""

    dim = 64

    def encode_text(self, texts):
        return torch.stack([sum(map(word_vector, text.split())) for text in texts])


_packets = Video.packets


def _misbehaving_packets(video):
    name = os.path.basename(video.path)
    if log := os.environ.get("READ_LOG"):
        with open(log, "a") as file:
            print(name, file=file)
    if name.startswith("segfaults"):
        os.kill(os.getpid(), signal.SIGSEGV)
    if name.startswith("hangs"):
        time.sleep(3600)
    if name.startswith("freezes"):
        ctypes.PyDLL(None).sleep(3600)  # keeps the interpreter's lock
    return _packets(video)


Video.packets = _misbehaving_packets
