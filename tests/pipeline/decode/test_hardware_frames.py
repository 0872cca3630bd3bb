"""What is asked of a hardware decoder: few set-ups, no retries, and the CPU's pictures."""

import av
import numpy as np
import pytest
import torch

from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.nvdec.decoder import Nvdec
from framebank.pipeline.decode.nvdec.hardware_frames import UnsuitedToDevice
from framebank.pipeline.decode.pictures.device_picture import DevicePicture, in_groups
from framebank.pipeline.decode.pictures.picture import pyav_pictures
from framebank.pipeline.decode.timeline import read_timeline
from tests.fake_cuda import CUDA, fake_cuda  # noqa: F401
from tests.pipeline.decode.fake_nvdec import counting_set_ups, fake_nvdec  # noqa: F401
from tests.videos import ffmpeg, needs_ffmpeg, textured, write_video

# ruff: noqa: F811

SIZE = (128, 96)


def x264(settings):
    return {"options": {"x264-params": f"scenecut=0:b-adapt=0:{settings}"}}


STREAMS = {
    "b-frames.mp4": x264("keyint=12"),
    "no-b-frames.mkv": x264("keyint=12:bframes=0"),
    "all-idr.mp4": x264("keyint=1"),
    "one-gop.mp4": x264("keyint=250"),
    "open-gop.mp4": x264("keyint=12:open-gop=1"),
    "annex-b.ts": x264("keyint=12"),
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=none", "preset": "ultrafast"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8", "deadline": "realtime"}},
}


def clip(path, first=0, **options):
    return write_video(path, 60, first=first, size=SIZE, paint=textured, **options)


def check_pictures(decoder, path, wanted):
    """Take as many pictures as are wanted and no more, as a lane may."""
    with Video(path) as video:
        timeline, wanted = read_timeline(video), np.array(wanted)
        expected, pictures = list(pyav_pictures(video, timeline, wanted)), decoder(video, timeline, wanted)
        for truth in expected:
            picture = DevicePicture.converted([next(pictures)])
            assert picture.pixels.is_cuda
            assert picture.pixel_aspect == truth.pixel_aspect
            assert (picture.pixels[0].cpu() - truth.pixels).abs().mean() < 0.01
        pictures.close()


@pytest.mark.usefixtures("counting_set_ups")
@pytest.mark.parametrize("name", STREAMS)
def test_videos_of_one_kind_share_one_set_up(tmp_path, fake_nvdec, name):
    decoder = Nvdec(CUDA)
    paths = [clip(tmp_path / f"{first}-{name}", first, **STREAMS[name]) for first in (0, 7)]
    for turn, wanted in enumerate(([5, 15, 25, 35, 45, 55], [0, 11, 12, 13, 58, 59], [3, 4], [1, 23, 35, 47])):
        check_pictures(decoder, paths[turn % 2], wanted)
        assert fake_nvdec.set_ups == fake_nvdec.decoders_made == 1


@pytest.mark.usefixtures("counting_set_ups")
@pytest.mark.parametrize("name", ["b-frames.mp4", "open-gop.mp4"])
def test_any_frames_cost_at_most_one_set_up(tmp_path, fake_nvdec, name):
    decoder, path, random = Nvdec(CUDA), clip(tmp_path / name, **STREAMS[name]), np.random.default_rng(0)
    for _ in range(25):
        before, first = fake_nvdec.set_ups, random.integers(50)
        check_pictures(decoder, path, np.unique(random.integers(first, min(first + 30, 60), 6)))
        assert fake_nvdec.set_ups - before <= 1


def test_groups_of_pictures_that_are_not_wanted_are_passed_over(tmp_path, fake_nvdec):
    check_pictures(Nvdec(CUDA), clip(tmp_path / "v.mp4", **x264("keyint=12")), [0, 24, 48])
    assert fake_nvdec.packets <= 5


@needs_ffmpeg
def test_a_kept_decoder_brings_nothing_from_the_video_before(tmp_path, fake_nvdec):
    plain = clip(tmp_path / "plain.mp4")
    with av.open(plain) as source, av.open(tmp_path / "turned.mp4", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        stream.set_display_rotation(90, hflip=True)
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    ffmpeg("-i", plain, "-c", "copy", "-aspect", "2:1", tmp_path / "wide.mp4")
    ffmpeg("-i", plain, "-c", "copy", "-colorspace", "bt709", "-color_range", "pc", tmp_path / "tagged.mkv")
    decoder = Nvdec(CUDA)
    for name in ("plain.mp4", "turned.mp4", "wide.mp4", "tagged.mkv") * 2:
        check_pictures(decoder, tmp_path / name, [2, 30])


@needs_ffmpeg
def test_a_decoder_whose_stream_changed_its_parameter_sets_is_not_kept(tmp_path, fake_nvdec):
    for name, settings in (("first", "qp=20"), ("second", "qp=35")):
        clip(tmp_path / f"{name}.ts", **x264(f"keyint=30:bframes=0:{settings}"))
    (tmp_path / "list").write_text("file first.ts\nfile second.ts\n")
    ffmpeg("-f", "concat", "-i", tmp_path / "list", "-c", "copy", tmp_path / "joined.mp4")
    decoder = Nvdec(CUDA)
    for _ in range(2):
        check_pictures(decoder, tmp_path / "joined.mp4", [5, 100])
    assert fake_nvdec.decoders_made == 2


def test_top_and_left_borders_are_cut(tmp_path, fake_nvdec):
    fake_nvdec.uncut = (4, 6)
    check_pictures(Nvdec(CUDA), clip(tmp_path / "v.mp4", **x264("crop-rect=6,4,2,0")), [0, 30])


@pytest.mark.parametrize("name", ["b-frames.mp4", "hevc.mp4", "vp9.webm"])
def test_a_decoder_that_fails_is_tried_once(tmp_path, fake_nvdec, name):
    fake_nvdec.fails_after = 0
    with pytest.raises(UnsuitedToDevice, match="NVDEC could not be set up"):
        check_pictures(Nvdec(CUDA), clip(tmp_path / name, **STREAMS[name]), [5, 25, 45])
    assert fake_nvdec.packets == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (x264("tff=1"), "interlaced"),
        ({"color_trc": 16}, "HDR"),
        (x264("keyint=12:open-gop=1"), "sampled sparsely"),
    ],
)
def test_what_only_the_cpu_can_do_never_reaches_the_hardware(tmp_path, fake_nvdec, options, cause):
    with pytest.raises(UnsuitedToDevice, match=cause):
        check_pictures(Nvdec(CUDA), clip(tmp_path / "v.mp4", **options), [0, 48])
    assert fake_nvdec.packets == 0


def test_a_change_of_size_is_not_taken_for_a_crop(tmp_path, fake_nvdec):
    recordings = [
        write_video(tmp_path / f"{width}.ts", times=range(start, start + 1000, 100), size=(width, 96)).read_bytes()
        for start, width in ((1000, 128), (2000, 112))
    ]
    (tmp_path / "both.ts").write_bytes(b"".join(recordings))
    with pytest.raises(UnsuitedToDevice, match="change their shape"):
        check_pictures(Nvdec(CUDA), tmp_path / "both.ts", [9, 15])


@pytest.mark.parametrize(("offset", "verdict"), [(0, None), (1, "its pictures differ from the CPU's")])
def test_the_self_check_notices_one_level(fake_nvdec, monkeypatch, offset, verdict):
    def shifted(frame):
        luma, chroma = fake_nvdec.planes(frame)
        return luma.clamp(max=254) + offset, chroma

    monkeypatch.setattr("framebank.pipeline.decode.nvdec.decoder.nv12_planes", shifted)
    problem = Nvdec(CUDA).self_check()
    assert problem.startswith(verdict) if verdict else problem is None


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["hevc", "vp9"])
def test_the_self_check_covers_the_other_codecs(fake_nvdec, monkeypatch, codec):
    new_decoder, latest = Video.new_decoder, []

    def planes(frame):
        luma, chroma = fake_nvdec.planes(frame)
        return luma.clamp(max=254) + (latest[-1] == codec), chroma

    monkeypatch.setattr(Video, "new_decoder", lambda v, on: latest.append(v.codec.name) or new_decoder(v, on))
    monkeypatch.setattr("framebank.pipeline.decode.nvdec.decoder.nv12_planes", planes)
    assert Nvdec(CUDA).self_check().endswith(f"levels, in {codec}")


@pytest.mark.slow
def test_a_gpu_that_lacks_a_codec_decodes_the_others(fake_nvdec, monkeypatch, tmp_path):
    new_decoder = Video.new_decoder

    def without_vp9(video, hardware):
        fake_nvdec.fails_after = 0 if video.codec.name == "vp9" else None
        return new_decoder(video, hardware)

    monkeypatch.setattr(Video, "new_decoder", without_vp9)
    nvdec, path = Nvdec(CUDA), write_video(tmp_path / "v.webm", 3, codec="libvpx-vp9")
    assert nvdec.self_check() is None
    with Video(path) as video, pytest.raises(UnsuitedToDevice, match="lacks the codec vp9"):
        list(nvdec(video, read_timeline(video), np.array([1])))


@pytest.mark.parametrize(("height", "width", "sizes"), [(1080, 1920, [16, 16, 8]), (2160, 3840, [4] * 10)])
def test_larger_pictures_come_in_smaller_groups(height, width, sizes):
    plane = torch.empty(height, width, device="meta")
    assert [len(group) for group in in_groups([DevicePicture(plane, plane, None)] * 40)] == sizes
