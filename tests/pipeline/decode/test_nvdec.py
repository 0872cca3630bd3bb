"""The GPU's tensor code against the CPU's path, on the CPU everywhere and on a GPU where there is one."""

import av
import numpy as np
import pytest
import torch

import framebank
from benchmarks.workloads import random_clip_weights
from framebank.extractors.base import Preprocess
from framebank.extractors.resize import resize, resize_by_matrices
from framebank.pipeline.decode import colour, nvdec
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.decoders import pyav_pictures
from framebank.pipeline.decode.picture import UnsuitedToDevice
from framebank.pipeline.decode.timeline import read_timeline
from framebank.pipeline.store.store import Store
from tests.videos import number_in, textured, write_video

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LARGE = (640, 360)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", colour.LUMA_SHARES)
def test_colour_conversion_is_swscales(device, matrix, full_range):
    planes = np.random.default_rng(0).integers(0, 256, (96, 128), np.uint8)
    frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
    frame.colorspace, frame.color_range = matrix, 2 if full_range else 1
    expected = frame.reformat(format="rgb24", interpolation="BICUBIC").to_ndarray()
    luma, chroma = torch.from_numpy(planes[:64]), torch.from_numpy(planes[64:]).view(2, 32, 64).permute(1, 2, 0)
    pixels = colour.nv12_to_rgb(luma.to(device), chroma.to(device), matrix, full_range)
    assert np.abs(pixels.permute(1, 2, 0).cpu().numpy().astype(int) - expected).mean() < 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize(("size", "aspect"), [((1280, 720), 1), ((120, 160), 1), ((720, 576), 1.42)])
def test_resize_by_matrices_is_the_cpus(device, interpolation, size, aspect):
    pixels = torch.from_numpy(textured(0, size)).permute(2, 0, 1)
    preprocess = Preprocess((224, 224), 248, interpolation, (0, 0, 0), (1, 1, 1))
    difference = resize_by_matrices(pixels.to(device), preprocess, aspect).cpu().int() - resize(
        pixels, preprocess, aspect
    )
    assert difference.abs().max() <= 2
    assert difference.abs().float().mean() < 0.05


def test_the_cpu_takes_over_in_the_middle_of_a_video(tmp_path, monkeypatch):
    def two_then_unsuited(self, video, timeline, wanted):
        yield from pyav_pictures(video, timeline, wanted[:2])
        raise UnsuitedToDevice

    monkeypatch.setattr(nvdec.Nvdec, "pictures", two_then_unsuited)
    with Video(write_video(tmp_path / "v.mp4", 40, size=LARGE, options={"g": "12"})) as video:
        pictures = nvdec.Nvdec(torch.device("cuda"))(video, read_timeline(video), np.array([3, 13, 14, 39]))
        assert [number_in(picture.pixels) for picture in pictures] == [3, 13, 14, 39]


@pytest.mark.parametrize(("offset", "verdict"), [(0, None), (1, "its pictures differ from the CPU's")])
def test_the_self_check_notices_one_level(monkeypatch, offset, verdict):
    def shifted(self, video, timeline, wanted):
        for picture in pyav_pictures(video, timeline, wanted):
            picture.pixels.clamp_(max=255 - offset).add_(offset)
            yield picture

    monkeypatch.setattr(nvdec.Nvdec, "pictures", shifted)
    problem = nvdec.Nvdec(torch.device("cuda")).self_check()
    assert problem.startswith(verdict) if verdict else problem is None


@pytest.mark.gpu
def test_this_gpu_passes_the_self_check():
    assert nvdec.Nvdec(torch.device("cuda:0")).self_check() is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options", "on_gpu"),
    [
        ("h264.mp4", {"options": {"g": "12"}}, True),
        ("open-gop.ts", {"options": {"x264-params": "keyint=12:open-gop=1"}}, True),
        ("full-709.mkv", {"colorspace": 1, "color_range": 2}, True),
        ("hevc.mp4", {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=none"}}, True),
        ("vp9.webm", {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}}, True),
        ("ten-bit.mp4", {"pix_fmt": "yuv420p10le"}, False),
        ("interlaced.mp4", {"options": {"x264-params": "tff=1"}}, False),
    ],
)
def test_nvdec_gives_the_cpus_pictures(tmp_path, name, options, on_gpu):
    wanted = np.array([0, 5, 11, 12, 37, 39])
    with Video(write_video(tmp_path / name, 40, size=LARGE, paint=textured, **options)) as video:
        timeline = read_timeline(video)
        expected = list(pyav_pictures(video, timeline, wanted))
        pictures = list(nvdec.Nvdec(torch.device("cuda:0"))(video, timeline, wanted))
    for picture, truth in zip(pictures, expected, strict=True):
        assert picture.pixels.is_cuda == on_gpu
        assert (picture.pixels.cpu().float() - truth.pixels).abs().mean() < 0.01


@pytest.mark.gpu
def test_a_gpu_run_stores_what_a_cpu_run_does(tmp_path):
    for number in range(20):
        write_video(tmp_path / f"videos/{number}.mp4", 30, first=7 * number, size=LARGE, paint=textured)
    model = f"clip-vit-b32={random_clip_weights(tmp_path)}"
    report = framebank.extract(tmp_path / "videos", tmp_path / "gpu", models=model, device="cuda:0")
    framebank.extract(tmp_path / "videos", tmp_path / "cpu", models=model, device="cpu", workers=1)
    assert report.pictures["gpu"] > 0
    on_gpu, on_cpu = (Store(tmp_path / name).feature() for name in ("gpu", "cpu"))
    assert on_gpu.ids == on_cpu.ids
    for video in on_cpu.ids:
        rows = [torch.from_numpy(feature[video].features).float() for feature in (on_gpu, on_cpu)]
        assert torch.cosine_similarity(*rows).min() >= 0.9999
