"""FFmpeg's own software decoders in NVDEC's place. Above the hardware they run the same code, set-ups included."""

import av
import av.logging
import numpy as np
import pytest
import torch

from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.nvdec import decoder


class FakeNvdec:
    def __init__(self):
        self.set_ups = 0
        """The calls of `get_format`, each of which builds a hardware decoder anew; counted under `counting_set_ups`."""
        self.decoders_made = 0
        self.packets = 0
        self.fails_after = None
        """From this many packets on, decoding fails as it does when FFmpeg cannot set the hardware up."""
        self.uncut = (0, 0)
        """The rows and columns of border that frames keep at the top and left, as they do on a GPU."""

    def planes(self, frame):
        luma, first, second = (
            np.frombuffer(plane, np.uint8, count=plane.line_size * (plane.height - 1) + plane.width)
            for plane in frame.planes
        )
        luma, first, second = (
            np.lib.stride_tricks.as_strided(data, (plane.height, plane.width), (plane.line_size, 1))
            for data, plane in zip((luma, first, second), frame.planes, strict=True)
        )
        (top, left), chroma = self.uncut, np.stack([first, second], -1)
        planes = np.pad(luma, ((top, 0), (left, 0))), np.pad(chroma, ((top // 2, 0), (left // 2, 0), (0, 0)))
        tensors = [torch.from_numpy(plane) for plane in planes]
        for tensor in tensors:
            tensor.untyped_storage().place = "cuda"  # where tests.fake_cuda looks
        return tensors


class _WatchedDecoder:
    def __init__(self, codec, fake):
        vars(self).update(_codec=codec, _fake=fake)
        fake.decoders_made += 1

    def __getattr__(self, name):
        return getattr(self._codec, name)

    def __setattr__(self, name, value):
        setattr(self._codec, name, value)

    def decode(self, packet):
        fake = self._fake
        fake.packets += 1
        if fake.fails_after is not None and fake.packets > fake.fails_after:
            raise av.error.InvalidDataError(1094995529, "Invalid data found when processing input")
        with av.logging.Capture() as logs:
            frames = self._codec.decode(packet)
        fake.set_ups += sum("chosen by get_format" in message for _, _, message in logs)
        return frames


@pytest.fixture
def fake_nvdec(fake_cuda, monkeypatch):
    torch.set_num_threads(1)  # as in a worker; on tensors this small, more threads only wait for each other
    fake, new_decoder = FakeNvdec(), Video.new_decoder
    monkeypatch.setattr(Video, "new_decoder", lambda video, _: _WatchedDecoder(new_decoder(video, None), fake))
    monkeypatch.setattr(decoder, "nv12_planes", fake.planes)
    monkeypatch.setattr(decoder, "MIN_PIXELS", 128 * 96)
    return fake


@pytest.fixture
def counting_set_ups():
    level, skips_repeats = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.DEBUG)
    av.logging.set_skip_repeated(False)
    yield
    av.logging.set_level(level)
    av.logging.set_skip_repeated(skips_repeats)
