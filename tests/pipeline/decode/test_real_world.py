"""Files as cameras, recorders and editors leave them. Each gives the pictures that FFmpeg plays, or is refused."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from framebank.errors import VideoError
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.pictures.picture import pyav_pictures
from framebank.pipeline.decode.timeline import read_timeline
from tests.videos import ffmpeg, needs_ffmpeg, number_in, numbered, write_video

pytestmark = needs_ffmpeg

RED, GREEN, BLUE, GREY = (255, 0, 0), (0, 255, 0), (0, 0, 255), (128, 128, 128)
RED_IN_BLUE = "color=red:s=64x48:r=5:d=1,pad=128:96:40:16:blue"


def make(path, source, *options):
    ffmpeg("-filter_complex", source, *options, path)
    return path


def seconds_of(*colours):
    sources = "".join(f"color={colour}:s=64x48:r=5:d=1[{colour}];" for colour in colours)
    return sources + "".join(f"[{colour}]" for colour in colours) + f"concat={len(colours)}"


def pictures_each_second(path):
    with Video(str(path)) as video:
        timeline = read_timeline(video)
        wanted = timeline.frames_at(np.arange(timeline.start + 0.5, max(timeline.duration, timeline.start + 0.6)))
        return [picture.pixels for picture in pyav_pictures(video, timeline, wanted)]


def assert_colours(path, *colours):
    found = [pixels.float().mean((1, 2)).tolist() for pixels in pictures_each_second(path)]
    np.testing.assert_allclose(found, colours, atol=4)


def test_an_animated_avif_is_read_and_not_its_cover(tmp_path):
    path = make(tmp_path / "v.avif", seconds_of("red", "lime", "blue"), "-c:v", "libaom-av1", "-cpu-used", 8)
    assert_colours(path, RED, GREEN, BLUE)


def test_an_animated_webp_has_its_frames_and_their_times(tmp_path):
    first, *others = (Image.fromarray(numbered(number, (64, 48))) for number in range(4))
    first.save(path := tmp_path / "v.webp", save_all=True, append_images=others, duration=[500, 0, 1400, 700])
    with Video(str(path)) as video:
        timeline = read_timeline(video)
        assert [number_in(p.pixels) for p in pyav_pictures(video, timeline, np.array([1, 3]))] == [1, 3]
    np.testing.assert_allclose([*timeline.times, timeline.duration], [0, 0.5, 0.6, 2, 2.7])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(VideoError, match="truncated"):
        Video(str(path))


@pytest.mark.parametrize("name", ["v.mjpeg", "v.mp4", "v.jpg", "v%d.jpg", "v"])
@pytest.mark.parametrize(("muxer", "codec"), [("mjpeg", "mjpeg"), ("mpjpeg", "mjpeg"), ("swf", "flv")])
def test_a_format_is_told_by_content(tmp_path, name, muxer, codec):
    path = make(tmp_path / "made", "testsrc2=s=320x240:r=25:d=2", "-c:v", codec, "-f", muxer).rename(tmp_path / name)
    assert len(pictures_each_second(path)) == 2


def test_a_name_like_a_pattern_opens_no_other_picture(tmp_path):
    for name, colour in (("1.png", BLUE), ("2.png", BLUE), ("%d.png", RED)):
        Image.new("RGB", (64, 48), colour).save(tmp_path / name)
    assert_colours(tmp_path / "%d.png", RED)
    (tmp_path / "%d.png").write_text("no picture")
    with pytest.raises(VideoError, match="not a video"):
        Video(str(tmp_path / "%d.png"))


def test_text_is_not_drawn_as_a_video(tmp_path):
    (path := tmp_path / "notes.nfo").write_text("Some words about a film.\n" * 200)
    with pytest.raises(VideoError, match="not a video"):
        Video(str(path))


@pytest.mark.parametrize("name", ["v.avi", "v.mov"])
def test_a_palette_is_kept_when_frames_are_skipped(tmp_path, name):
    source = seconds_of("red", "blue") + ",split[a][b];[a]palettegen[p];[b][p]paletteuse"
    assert_colours(make(tmp_path / name, source, "-c:v", "rawvideo"), RED, BLUE)


def test_a_palette_that_changes_is_followed(tmp_path):
    palettes = ",split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
    path = make(tmp_path / "v.avi", seconds_of("red", "lime", "blue") + palettes, "-c:v", "rawvideo")
    assert_colours(path, RED, GREEN, BLUE)


@pytest.mark.parametrize("codec", ["rawvideo", "qtrle"])
def test_quicktimes_grey_is_a_palette_too(tmp_path, codec):
    path = make(tmp_path / "v.mov", "color=gray:s=64x48:r=10:d=2", "-pix_fmt", "gray", "-c:v", codec, "-g", 5)
    assert_colours(path, GREY, GREY)


def assert_only_the_red_part(path):
    assert_colours(path, RED)
    assert pictures_each_second(path)[0].shape == (3, 48, 64)


@pytest.mark.parametrize(("encoder", "codec"), [("libx264", "h264"), ("libx265", "hevc")])
def test_the_streams_crop_applies_on_every_side(tmp_path, encoder, codec):
    crop = f"{codec}_metadata=crop_left=40:crop_right=24:crop_top=16:crop_bottom=32"
    assert_only_the_red_part(make(tmp_path / "v.mp4", RED_IN_BLUE, "-c:v", encoder, "-bsf:v", crop))


@pytest.mark.parametrize("name", ["v.mov", "v.mp4"])
def test_a_clean_aperture_applies(tmp_path, name):
    path = make(tmp_path / name, f"sine=d=1;{RED_IN_BLUE}", "-c:v", "libx264")
    data = bytearray(path.read_bytes())
    aperture = struct.pack(">I4s8i", 40, b"clap", 64, 1, 96, 2, 8, 1, -8, 1)
    at = data.rindex(b"avcC") - 4
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        size_at = data.rindex(parent, 0, at) - 4
        struct.pack_into(">I", data, size_at, int.from_bytes(data[size_at : size_at + 4]) + len(aperture))
    path.write_bytes(data[:at] + aperture + data[at:])
    assert_only_the_red_part(path)


def test_matroskas_pixel_crop_applies(tmp_path):
    path = make(tmp_path / "v.mkv", RED_IN_BLUE, "-metadata:s:v", "title=" + "x" * 15, "-write_crc32", 0, "-live", 1)
    crops = b"\x54\xcc\x81\x28\x54\xbb\x81\x10\x54\xdd\x81\x18\x54\xaa\x81\x20\xec\x80"
    # The crops take the place of the title, so that only the size of the Video element changes.
    data = bytearray(path.read_bytes().replace(b"\x53\x6e\x8f" + b"x" * 15, b""))
    at = data.index(b"\xb0\x81\x80\xba\x81\x60")
    data[at - 1] += len(crops)
    path.write_bytes(data[:at] + crops + data[at:])
    assert_only_the_red_part(path)


@pytest.mark.parametrize("matrix", [0, 3, 8, 10, 11, 12, 13, 14, 15, 17, 200])
def test_an_unusable_matrix_counts_as_none(tmp_path, matrix):
    tag = f"h264_metadata=matrix_coefficients={matrix}"
    assert_colours(make(tmp_path / "v.mp4", seconds_of("red"), "-c:v", "libx264", "-bsf:v", tag), RED)


@pytest.mark.parametrize("pixel_format", ["yuv420p10le", "yuv422p10le"])
def test_chroma_is_interpolated_as_the_ffmpeg_command_does_it(tmp_path, pixel_format):
    path = make(tmp_path / "v.mp4", "testsrc2=s=64x48:r=1:d=1", "-c:v", "libx264", "-pix_fmt", pixel_format)
    expected = np.frombuffer(ffmpeg("-i", path, "-pix_fmt", "rgb24", "-f", "rawvideo", "-"), np.uint8)
    (pixels,) = pictures_each_second(path)
    assert np.abs(pixels.permute(1, 2, 0).flatten().numpy().astype(int) - expected).mean() < 0.1


@pytest.mark.parametrize("name", ["v.mp4", "v.ts", "v.mkv", "v.webp"])
def test_reading_gives_no_warning(tmp_path, recwarn, name):
    pictures_each_second(make(tmp_path / name, "testsrc2=s=64x48:r=2:d=1"))
    assert [str(warning.message) for warning in recwarn] == []


def joined(folder, *options):
    first = make(folder / "a.ts", "color=red:s=64x48:r=10:d=3", "-c:v", "libx264")
    moved = ("-mpegts_start_pid", 0x200, "-tables_version", 1, "-output_ts_offset", 3.2)
    second = make(folder / "b.ts", "color=blue:s=64x48:r=10:d=3", "-c:v", "libx264", *moved, *options)
    first.write_bytes(first.read_bytes() + second.read_bytes())
    return first


def test_a_transport_stream_is_followed_onto_a_new_pid(tmp_path):
    assert_colours(joined(tmp_path), *[RED] * 3, *[BLUE] * 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("-mpegts_service_id", 7, "-mpegts_pmt_start_pid", 0x1100), "another programme"),
        (("-c:v", "mpeg2video"), "damaged"),
    ],
)
def test_a_change_that_cannot_be_followed_is_refused(tmp_path, options, cause):
    with pytest.raises(VideoError, match=cause):
        pictures_each_second(joined(tmp_path, *options))


def test_video_streams_side_by_side_are_no_change(tmp_path):
    source = "color=red:s=128x96:r=10:d=2;color=blue:s=64x48:r=10:d=6"
    assert_colours(make(tmp_path / "v.ts", source, "-c:v", "libx264"), RED, RED)


def test_a_frame_in_avi_stays_until_the_next(tmp_path):
    path = write_video(tmp_path / "v.avi", times=[0, 100, 2000, 2100, 2900], options={"bf": "0"})
    with Video(str(path)) as video:
        np.testing.assert_allclose(read_timeline(video).times, [0, 0.1, 2, 2.1, 2.9])


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {"g": "10", "bf": "0"}),
        ("libx265", {"x265-params": "log-level=none:keyint=10:open-gop=0:bframes=0"}),
    ],
)
def test_settings_that_change_once_are_kept_when_frames_are_skipped(tmp_path, codec, options):
    """Two recordings joined without encoding: the second's parameter sets stand only before its first frame."""
    first = write_video(tmp_path / "a.mp4", 30, codec=codec, options=options)
    second = write_video(tmp_path / "b.mp4", 30, first=30, size=(128, 96), codec=codec, options=options)
    with av.open(first) as one, av.open(second) as other, av.open(path := tmp_path / "v.mkv", "w") as target:
        stream = target.add_stream_from_template(one.streams[0])
        name = other.streams[0].codec_context.codec.canonical_name
        bare = ffmpeg("-i", second, "-c", "copy", "-f", name, "-frames:v", 1, "-")
        units = [unit.rstrip(b"\0") for unit in bare.split(b"\0\0\1")[1:]]
        packets = [packet for source in (one, other) for packet in source.demux() if packet.size]
        packets[30] = av.Packet(b"".join(len(unit).to_bytes(4) + unit for unit in units))
        for number, packet in enumerate(packets):
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 10), number % 10 == 0
            packet.pts, packet.dts, packet.duration = number, number, 1
            target.mux(packet)
    with Video(str(path)) as video:
        pictures = list(pyav_pictures(video, read_timeline(video), np.array([15, 55])))
    assert [(number_in(p.pixels), p.pixels.shape[2]) for p in pictures] == [(15, 64), (55, 128)]
