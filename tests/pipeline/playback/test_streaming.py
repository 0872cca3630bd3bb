"""Segments and clips, read back by the ffmpeg command."""

import io
import itertools
import re

import av
import numpy as np
import pytest
import torch
from PIL import Image

from framebank.errors import VideoError
from framebank.pipeline.playback.clips import write_clip
from framebank.pipeline.playback.encoding import shown_size
from framebank.pipeline.playback.snapshots import pictures_at
from framebank.pipeline.playback.streaming import Playback, segments_from
from framebank.pipeline.sources.kinds import source_at
from tests.videos import SHARED, ffmpeg, needs_ffmpeg, needs_shared, number_in, second_in, write_clock, write_video

pytestmark = [needs_ffmpeg, pytest.mark.usefixtures("here")]

RATE = 25
CODECS = {
    "mp2.mpg": "-c:v mpeg2video -c:a mp2",
    "ac3.vob": "-c:v mpeg2video -c:a ac3 -ac 6",
    "aac.ts": "-c:v libx264 -c:a aac",
    "eac3.mkv": "-c:v libx264 -c:a eac3",
    "ac3.mp4": "-c:v libx264 -c:a ac3",
    "pcm.avi": "-c:v mpeg4 -c:a pcm_s16le -ar 22050",
    "b-frames.avi": "-c:v mpeg4 -bf 2 -c:a libmp3lame -ar 44100",
    "wma.wmv": "-c:v wmv2 -c:a wmav2",
}


def segments(path, first=0):
    source = source_at(str(path))
    return segments_from(source, Playback.of(source), first)


def played(here, data):
    """Return the numbers of the frames in a file's bytes, and its left channel."""
    (here / "played").write_bytes(data)
    outputs = "-fps_mode passthrough -f rawvideo -pix_fmt rgb24 frames -af pan=mono|c0=c0 -f f32le sound"
    ffmpeg("-i", "played", *outputs.split())
    frames = torch.from_numpy(np.fromfile("frames", np.uint8).reshape(-1, 48, 64, 3)).permute(0, 3, 1, 2)
    return list(map(number_in, frames)), np.fromfile("sound", "<f4")


def seconds_heard(sound):
    """Listen to the middle of each second."""
    return [second_in(sound[first + 9600 : first + 38_400]) for first in range(0, len(sound) - 38_400, 48_000)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CODECS)
def test_segments_and_clips_have_the_picture_and_sound_of_their_time(here, name):
    path = write_clock(here / name, 12, *CODECS[name].split(), rate=RATE)
    write_clip(str(path), 8, 12, here / "clip.mp4")
    for data in (next(segments(path, 2)), (here / "clip.mp4").read_bytes()):
        numbers, sound = played(here, data)
        assert numbers[::RATE][:4] == pytest.approx([200, 225, 250, 275], abs=2)
        assert seconds_heard(sound) == [8, 9, 10, 11]


@pytest.mark.slow
def test_segments_of_different_conversions_join_without_a_gap_or_a_click(here):
    path = write_clock(here / "v.mov", 10, "-c:a", "pcm_s16le", rate=RATE)
    data = b"".join(next(segments(path, number)) for number in range(3))
    numbers, sound = played(here, data)
    assert numbers == list(range(10 * RATE))
    original = np.frombuffer(ffmpeg("-i", path, "-ac", 2, "-f", "f32le", "-"), "<f4")[::2]
    assert np.abs(sound[4800 : len(original) - 4800] - original[4800:-4800]).max() < 0.1
    for kind, ticks in (("video", 90_000 // RATE), ("audio", 1920)):
        with av.open(io.BytesIO(data)) as joined:
            timestamps = [packet.pts for packet in joined.demux(**{kind: 0}) if packet.size]
        assert timestamps == list(range(0, len(timestamps) * ticks, ticks))


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [1, 10])
def test_continuity_counters_run_on_through_segments_of_different_conversions(here, seconds):
    path = write_clock(here / "v.mov", seconds, "-c:a", "pcm_s16le")
    count = Playback.of(source_at(str(path))).segment_count
    packets = np.frombuffer(b"".join(next(segments(path, number)) for number in range(count)), np.uint8).reshape(
        -1, 188
    )
    pids, has_payload = (packets[:, 1].astype(int) & 31) << 8 | packets[:, 2], packets[:, 3] & 16 > 0
    assert set(packets[:, 0]) == {0x47} and len(set(pids)) == 5
    for pid in set(pids):
        counters = packets[(pids == pid) & has_payload, 3] & 15
        assert counters.tolist() == list(range(16)) * (len(counters) // 16)
    has_flags = (packets[:, 3] & 32 > 0) & (packets[:, 4] > 0)
    assert not (packets[has_flags, 5] & 128).any(), "a discontinuity is flagged"
    numbers, sound = played(here, packets.tobytes())
    assert numbers == list(range(10 * seconds)) and seconds_heard(sound) == list(range(seconds))


@pytest.mark.parametrize(
    "encoding",
    [
        "-pix_fmt yuv420p",
        "-vf scale=out_color_matrix=bt709 -colorspace bt709 -pix_fmt yuv420p10le",
        "-vf scale=out_range=pc -color_range pc -pix_fmt yuvj422p",
        "-c:v png",
    ],
)
def test_a_segment_has_the_colours_of_its_video(here, encoding):
    ffmpeg("-f", "lavfi", "-i", "color=0x20C040:64x48:d=0.2,format=rgb24", *encoding.split(), "v.mkv")
    (here / "segment.ts").write_bytes(next(segments(here / "v.mkv")))
    pixels = np.frombuffer(ffmpeg("-i", "segment.ts", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"), np.uint8)
    assert np.abs(pixels.reshape(-1, 3) - np.array([0x20, 0xC0, 0x40])).max() <= 6


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(
    "name", ["interlaced_1080i.mts", "iphone_dolby_vision.MOV", "rotated_and_mirrored.mp4", "starts_at_10s.mp4"]
)
def test_a_segment_shows_what_the_models_see(name):
    path = SHARED / "data/formats" / name
    with av.open(io.BytesIO(next(segments(path)))) as segment:
        *_, last = itertools.islice(segment.decode(video=0), 25)
        seconds = last.time + 0.5 / Playback.of(source_at(str(path))).rate
    ((_, picture),) = pictures_at(str(path), [seconds])
    assert (last.width, last.height) == pytest.approx(shown_size(picture, max(last.width, last.height)), abs=2)
    images = last.to_image(), Image.fromarray(picture.pixels.permute(1, 2, 0).numpy())
    shown, expected = (np.asarray(image.resize((64, 64)), float) for image in images)
    assert np.abs(shown - expected).mean() < 3


@pytest.mark.slow
def test_sound_stays_in_step_where_recordings_are_joined_and_change_their_channels(here):
    recordings = [
        write_clock(f"{count}.ts", 5, "-c:a", "ac3", "-ac", count, rate=RATE).read_bytes() for count in (2, 6)
    ]
    (here / "joined.ts").write_bytes(b"".join(recordings))
    numbers, sound = played(here, b"".join(segments(here / "joined.ts", 1)))
    assert numbers[RATE // 2 :: RATE] == pytest.approx([112, 12, 37, 62, 87, 112], abs=1)
    assert seconds_heard(sound) == [4, 0, 1, 2, 3, 4]


def test_missing_sound_is_silence_and_moves_nothing(here):
    path = write_clock(here / "v.mkv", 8, "-af", "aselect='between(t,1,2)+between(t,5,6)'", "-c:a", "ac3")
    assert seconds_heard(played(here, b"".join(segments(path)))[1]) == [None, 1, None, None, None, 5, None, None]


@pytest.mark.parametrize(("rate", "frames", "seconds"), [(1, 1, [1]), (2, 17, [4, 4.5]), (60, 330, [4, 1.5])])
def test_the_playlist_states_what_the_segments_hold(here, rate, frames, seconds):
    path = write_video(here / "v.mkv", frames, rate=rate)
    playback = Playback.of(source_at(str(path)))
    assert list(map(float, re.findall(r"#EXTINF:(.*),", playback.playlist(str)))) == pytest.approx(seconds)
    for data, start, length in zip(segments(path), itertools.accumulate([0, *seconds[:-1]]), seconds, strict=True):
        with av.open(io.BytesIO(data)) as segment:
            times = [frame.time for frame in segment.decode()]
        assert times == pytest.approx(np.arange(start, start + length, 1 / (30 if rate == 60 else 10)))


@pytest.mark.parametrize(
    ("name", "codec", "media_type"),
    [("v.mp4", "aac", "video/mp4"), ("v.mp4", "ac3", None), ("v.mkv", "eac3", None), ("v.mov", "pcm_s16le", None)],
)
def test_a_file_is_played_as_it_is_only_if_browsers_know_its_sound(here, name, codec, media_type):
    assert Playback.of(source_at(str(write_clock(here / name, 1, "-c:a", codec)))).media_type == media_type


def sound_of(here, data):
    (here / "played").write_bytes(data)
    return np.frombuffer(ffmpeg("-i", "played", "-af", "pan=mono|c0=c0", "-f", "f32le", "-"), "<f4")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "media_type"),
    [
        ("sound.mp3", "-vn -q:a 5", None),
        ("sound.flac", "-vn", "audio/flac"),
        ("pictures-end-early.mkv", "-vf trim=end=5 -c:a ac3", None),
    ],
)
def test_sound_without_a_picture_is_played_and_cut(here, name, options, media_type):
    source = source_at(str(write_clock(here / name, 12, *options.split())))
    playback = Playback.of(source, with_all_sound=True)
    assert (playback.media_type, playback.has_picture) == (media_type, name.endswith("mkv"))
    assert playback.duration == pytest.approx(12, abs=0.1)
    write_clip(source, 8, 20, here / "clip.mp4")
    for data in (next(segments_from(source, playback, 2)), (here / "clip.mp4").read_bytes()):
        assert seconds_heard(sound_of(here, data)) == [8, 9, 10, 11]
        if playback.has_picture:
            assert set(played(here, data)[0]) == {49}
    with pytest.raises(VideoError, match="it ends at 12"):
        write_clip(source, 13, 14, here / "beyond.mp4")
