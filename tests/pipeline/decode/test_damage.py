import socket
import struct

import numpy as np
import pytest

from framebank.errors import VideoError
from framebank.pipeline.decode import container
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.packets import scan
from framebank.pipeline.decode.pictures.picture import pyav_pictures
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
    "v.swf": {"codec": "flv"},
    "v.apng": {"codec": "apng", "pix_fmt": "rgb24"},
    "v.y4m": {"codec": "rawvideo"},
    "v.mjpeg": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "v.mjpg": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
}


def decode_all(path):
    with Video(str(path)) as video:
        timeline = read_timeline(video)
        return list(pyav_pictures(video, timeline, np.arange(len(timeline.times))))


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


@pytest.mark.slow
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


@pytest.mark.parametrize("bytes_past_packet", [-3, 0, 2, 4, 100])
def test_an_m2ts_download_is_refused_wherever_in_a_packet_it_stopped(tmp_path, bytes_past_packet):
    path = write_video(tmp_path / "v.m2ts", 30, paint=textured, size=(160, 96), options={"g": "10"})
    data = path.read_bytes()
    packet_count = len(data) // 192
    for packet in range(packet_count // 2, packet_count // 2 + 31):
        if packet % 32 == 0:
            continue  # where a frame ends with an aligned unit, what is left is a whole stream
        path.write_bytes(data[: packet * 192 + bytes_past_packet].ljust(len(data), b"\0"))
        with pytest.raises(VideoError, match="truncated"):
            decode_all(path)


def test_an_m2ts_download_that_stopped_within_a_frame_after_an_aligned_unit_is_refused(tmp_path):
    path = write_video(tmp_path / "v.m2ts", 6, paint=textured, size=(640, 480))
    data = path.read_bytes()
    path.write_bytes(data[:6144].ljust(len(data), b"\0"))
    with pytest.raises(VideoError, match="truncated"):
        decode_all(path)


@pytest.mark.parametrize("units", [1, 16])
def test_aligned_units_of_zeros_after_a_whole_m2ts_do_no_harm(tmp_path, units):
    path = write_video(tmp_path / "v.m2ts", 20)
    path.write_bytes(path.read_bytes() + bytes(6144 * units))
    assert [number_in(picture.pixels) for picture in decode_all(path)] == list(range(20))


TRAILERS = {
    "text": lambda size: b"a camera's own trailer" * 9,
    "text that begins as a packet would": lambda size: b"GPS 51.5 N",
    "noise": lambda size: np.random.default_rng(0).bytes(3000),
    "a few zeros": lambda size: bytes(100),
    "zeros up to a cluster's end": lambda size: bytes(-size % 32768),
    "a megabyte of zeros": lambda size: bytes(1 << 20),
}


@pytest.mark.parametrize("trailer", TRAILERS.values(), ids=TRAILERS)
@pytest.mark.parametrize("name", [name for name in CONTAINERS if name not in ("v.ivf", "v.mjpg")])
def test_bytes_after_a_whole_file_do_no_harm(tmp_path, name, trailer):
    path = write_video(tmp_path / name, 20, **CONTAINERS[name])
    data = path.read_bytes()
    path.write_bytes(data + trailer(len(data)))
    assert [number_in(picture.pixels) for picture in decode_all(path)] == list(range(20))


@pytest.mark.parametrize(
    ("name", "edit"),
    [("v.gif", lambda data: data[:-1]), ("v.ts", lambda data: data + b"\x47\x1f\xff\x10" + b"\xff" * 60)],
    ids=["a GIF without its closing byte", "part of a null packet"],
)
def test_an_unfinished_ending_that_holds_no_frame_does_no_harm(tmp_path, name, edit):
    path = write_video(tmp_path / name, 20, **CONTAINERS[name])
    path.write_bytes(edit(path.read_bytes()))
    assert len(decode_all(path)) == 20


@pytest.mark.parametrize("name", ["v.ts", "v.m2ts", "v.mpg", "v.gif", "v.mkv", "index first.mp4"])
def test_a_trailer_does_not_hide_a_cut(tmp_path, name):
    path = write_video(tmp_path / name, 6, paint=textured, size=(640, 480), **CONTAINERS[name])
    path.write_bytes(path.read_bytes()[:9001] + b"a camera's own trailer" * 9)
    with pytest.raises(VideoError, match="truncated"):
        decode_all(path)


@pytest.mark.parametrize(
    ("name", "marker", "offset", "layout"),
    [
        ("index first.mp4", b"mdat", -4, ">I"),
        ("index last.mp4", b"moov", -4, ">I"),
        ("v.avi", b"RIFF", 4, "<I"),
        ("v.mkv", b"\x18\x53\x80\x67", 4, ">Q"),
        ("v.flv", b"filesize", 9, ">d"),
        ("v.wmv", bytes.fromhex("a1dcab8c47a9cf11"), 40, "<Q"),
        ("v.swf", b"FWS", 4, "<I"),
    ],
)
def test_an_overstated_size_is_no_cut(tmp_path, name, marker, offset, layout):
    path = write_video(tmp_path / name, 20, **CONTAINERS[name])
    data = bytearray(path.read_bytes())
    at = data.index(marker) + offset
    struct.pack_into(layout, data, at, struct.unpack_from(layout, data, at)[0] + 8)
    path.write_bytes(data)
    assert len(decode_all(path)) == 20


@needs_ffmpeg
def test_a_header_inside_a_packets_data_is_no_cut(tmp_path):
    sources = ("-f", "lavfi", "-i", "testsrc2=d=0.4", "-f", "lavfi", "-i", "sine=d=1")
    ffmpeg(*sources, "-target", "pal-dvd", path := tmp_path / "v.vob")
    data = bytearray(path.read_bytes())
    data[-100:-94] = b"\0\0\1\xe0\xff\xff"
    path.write_bytes(data)
    assert len(decode_all(path)) == 10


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
    monkeypatch.setattr(scan, "MAX_FRAMES", 10)
    with pytest.raises(VideoError, match="more than 10 frames"):
        decode_all(write_video(tmp_path / "v.mp4"))
    monkeypatch.setattr(container, "MAX_PIXELS", 1000)
    with pytest.raises(VideoError, match="the picture is 64x48"):
        decode_all(tmp_path / "v.mp4")
