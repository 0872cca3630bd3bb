"""The GPU's tensor code against the CPU's path, on the CPU everywhere and on a GPU where there is one."""

from unittest import mock

import av
import numpy as np
import pytest
import torch

import framebank
from framebank.extractors.base import Preprocess
from framebank.extractors.resize import resize, resize_by_matrices
from framebank.jobs.doctor.samples import write_random_weights
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.nvdec.decoder import Nvdec
from framebank.pipeline.decode.nvdec.hardware_frames import UnsuitedToDevice
from framebank.pipeline.decode.pictures import colour
from framebank.pipeline.decode.pictures.device_picture import DevicePicture
from framebank.pipeline.decode.pictures.picture import pyav_pictures
from framebank.pipeline.decode.timeline import read_timeline
from framebank.pipeline.store.store import Store
from framebank.system import nvidia
from tests.jobs.nvidia_driver import needs_nvdec
from tests.videos import textured, write_video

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
    pixels = colour.nv12_to_rgb(luma[None].to(device), chroma[None].to(device), matrix, full_range)[0]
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


@pytest.mark.gpu
@needs_nvdec
def test_this_gpu_passes_the_self_check():
    assert Nvdec(torch.device("cuda:0")).self_check() is None


@pytest.mark.gpu
@needs_nvdec
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("h264.mp4", {"options": {"g": "12"}}),
        ("cropped.mp4", {"options": {"x264-params": "keyint=12:crop-rect=6,4,2,0"}}),
        ("open-gop.ts", {"options": {"x264-params": "keyint=12:open-gop=1"}}),
        ("full-709.mkv", {"colorspace": 1, "color_range": 2}),
        ("hevc.mp4", {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=none"}}),
        ("vp9.webm", {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}}),
    ],
)
def test_nvdec_gives_the_cpus_pictures_with_a_new_decoder_and_a_kept_one(tmp_path, monkeypatch, name, options):
    monkeypatch.setattr(Video, "new_decoder", mock.create_autospec(Video.new_decoder, side_effect=Video.new_decoder))
    decoder, wanted = Nvdec(torch.device("cuda:0")), np.array([0, 5, 11, 12, 37, 39])
    for first in (0, 7):
        path = write_video(tmp_path / f"{first}-{name}", 40, first=first, size=LARGE, paint=textured, **options)
        with Video(path) as video:
            timeline = read_timeline(video)
            expected = torch.stack([picture.pixels for picture in pyav_pictures(video, timeline, wanted)])
            pixels = DevicePicture.converted(list(decoder(video, timeline, wanted))).pixels
        assert pixels.is_cuda
        assert (pixels.cpu() - expected).abs().mean() < 0.01
        assert Video.new_decoder.call_count == 1


@pytest.mark.gpu
@needs_nvdec
def test_a_stream_that_the_hardware_cannot_take_is_refused(tmp_path):
    """No NVDEC decodes H.264 this wide."""
    with Video(write_video(tmp_path / "v.mp4", 3, size=(8704, 64))) as video, pytest.raises(UnsuitedToDevice):
        list(Nvdec(torch.device("cuda:0"))(video, read_timeline(video), np.array([2])))


@pytest.mark.gpu
def test_a_job_through_nvdec_and_fp16_stores_the_cpus_rows(tmp_path):
    """scripts/gpu.sh begins with this, so it needs no package that an extraction does not."""
    for number in range(20):
        write_video(tmp_path / f"videos/{number}.mp4", 30, first=7 * number, size=LARGE, paint=textured)
    for number in range(6):
        write_video(tmp_path / f"videos/small-{number}.mp4", 30, first=7 * number, size=(320, 240), paint=textured)
    write_random_weights(tmp_path / "random.safetensors")
    model = f"clip-vit-b32={tmp_path}/random.safetensors"
    report = framebank.extract(tmp_path / "videos", tmp_path / "gpu", model=model, device="cuda:0")
    framebank.extract(tmp_path / "videos", tmp_path / "cpu", model=model, device="cpu", precision="fp32", workers=1)
    assert report.workers[0]["precision"] == "fp16"
    on_gpu, on_cpu = (Store(tmp_path / name).feature() for name in ("gpu", "cpu"))
    assert on_gpu.ids == on_cpu.ids
    rows, expected = (
        np.concatenate([feature[video].features for video in feature.ids]) for feature in (on_gpu, on_cpu)
    )
    cosines = torch.cosine_similarity(torch.tensor(rows).float()[:, None], torch.tensor(expected).float(), dim=2)
    assert cosines.diagonal().min() >= 0.9999
    # Random weights tell these pictures apart, so the row of another frame would not pass.
    assert (cosines >= 0.9999).sum() == len(rows) == 78
    if problem := nvidia.video_library_problem():
        pytest.skip(f"the rows are right, but no GPU decoder made them. {problem}")
    assert report.pictures.get("gpu") and report.pictures.get("cpu"), report.workers
    assert set(report.cpu_fallbacks) <= {"small pictures"}
