import socket

import numpy as np
import pytest

from framebank.extractors.errors import VideoError
from framebank.pipeline.decode import container, timeline
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.decoders import pyav_pictures
from framebank.pipeline.decode.timeline import read_timeline
from tests.videos import ffmpeg, needs_ffmpeg, number_in, textured, write_video

CONTAINERS = {
    "index last.mp4": {},
    "index first.mp4": {"muxer_options": {"movflags": "faststart"}},
    "fragmented.mp4": {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}},
    "v.mkv": {},
    "live.mkv": {"muxer_options": {"live": "1"}},
    "v.avi": {"codec": "mpeg4"},
    "v.wmv": {"codec": "wmv2"},
    "v.flv": {},
    "v.ts": {},
    "v.m2ts": {},
    "v.mpg": {"codec": "mpeg2video", "rate": 25},
    "v.mxf": {"codec": "mpeg2video", "rate": 25},
    "v.gif": {"codec": "gif", "pix_fmt": "rgb8"},
    "v.ivf": {"codec": "libvpx"},
}


def decode_all(path):
    with Video(str(path)) as video:
        found = read_timeline(video)
        return list(pyav_pictures(video, found, np.arange(len(found.times))))


def cuts(data):
    return [data[: int(len(data) * share) | 1] for share in (0.3, 0.55, 0.8)]


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_truncated_file_is_refused(tmp_path, name):
    path = write_video(tmp_path / name, 60, paint=textured, size=(160, 96), **CONTAINERS[name])
    assert len(decode_all(path)) == 60
    for cut in cuts(path.read_bytes()):
        path.write_bytes(cut)
        with pytest.raises(VideoError, match="truncated"):
            decode_all(path)


@needs_ffmpeg
def test_a_truncated_ogg_file_is_refused(tmp_path):
    ffmpeg("-f", "lavfi", "-i", "testsrc=d=6", path := tmp_path / "v.ogv")
    assert len(decode_all(path)) == 150
    for cut in cuts(path.read_bytes()):
        path.write_bytes(cut)
        with pytest.raises(VideoError, match="truncated"):
            decode_all(path)


@pytest.mark.parametrize("name", ["index first.mp4", "fragmented.mp4", "v.mkv", "v.avi", "v.ts", "v.flv", "v.wmv"])
def test_a_download_that_stopped_and_left_zeros_is_refused(tmp_path, name):
    path = write_video(tmp_path / name, 200, paint=textured, size=(160, 96), options={"g": "10"}, **CONTAINERS[name])
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(VideoError, match="truncated"):
        decode_all(path)


@pytest.mark.parametrize("name", ["index last.mp4", "v.mkv", "v.avi"])
def test_bytes_after_a_whole_file_do_no_harm(tmp_path, name):
    path = write_video(tmp_path / name, 20, **CONTAINERS[name])
    path.write_bytes(path.read_bytes() + b"a camera's own trailer" * 9)
    assert len(decode_all(path)) == 20


@pytest.mark.parametrize(("lost", "fails"), [(range(20, 22), False), (range(20, 40), True)])
def test_a_short_loss_holds_the_last_frame_and_a_long_one_fails(tmp_path, lost, fails):
    path = write_video(tmp_path / "v.mp4", 60, options={"g": "1"})
    data = bytearray(path.read_bytes())
    with Video(str(path)) as video:
        for packet in list(video.packets())[lost.start : lost.stop]:
            data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(data)
    if fails:
        with pytest.raises(VideoError, match=r"nothing decodes from 2\.0 s to 3\.9 s"):
            decode_all(path)
    else:
        assert [number_in(p.pixels) for p in decode_all(path)] == [19 if n in lost else n for n in range(60)]


def test_a_playlist_opens_neither_a_file_nor_a_url(tmp_path):
    write_video(tmp_path / "other.ts")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.ts"
        for text in ("ffconcat version 1.0\nfile other.ts\n", hls.format("other.ts"), hls.format(url)):
            for name in ("list.mp4", "list.m3u8"):
                (tmp_path / name).write_text(text)
                with pytest.raises(VideoError, match="not a video"):
                    Video(str(tmp_path / name))
        with pytest.raises(BlockingIOError):
            server.accept()


def test_limits_are_refused_by_name(tmp_path, monkeypatch):
    with pytest.raises(VideoError, match="the limit is 100"):
        decode_all(write_video(tmp_path / "long.mkv", times=[0, 101 * 3600 * 1000], options={"bf": "0"}))
    monkeypatch.setattr(timeline, "MAX_FRAMES", 10)
    with pytest.raises(VideoError, match="more than 10 frames"):
        decode_all(write_video(tmp_path / "v.mp4"))
    monkeypatch.setattr(container, "MAX_PIXELS", 1000)
    with pytest.raises(VideoError, match="the picture is 64x48"):
        decode_all(tmp_path / "v.mp4")
