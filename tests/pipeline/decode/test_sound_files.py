"""Sound files, and the whole time of a video: lengths and places are known from how the files are made."""

import functools
import re

import numpy as np
import pytest

from framebank.errors import VideoError
from framebank.pipeline.decode import timeline as timeline_module
from framebank.pipeline.decode.container import NoPicture, SoundFile
from framebank.pipeline.decode.opening import open_media, open_video, timeline_of, whole_timeline_of
from framebank.pipeline.decode.sound import mono_spans
from framebank.pipeline.store.format.entries import WHOLE
from tests.videos import ffmpeg, second_in, write_clock

SECONDS = 6
FORMATS = {
    "a.mp3": "-q:a 4",
    "no-header.mp3": "-q:a 4 -write_xing 0",
    "a.wav": "",
    "a.flac": "",
    "a.m4a": "-aac_coder fast -movflags faststart",
    "a.ogg": "-c:a libvorbis",
    "a.opus": "-compression_level 0",
    "a.aac": "-aac_coder fast",
    "a.wma": "",
    "a.aiff": "",
    "a.mka": "-c:a flac",
    "a.webm": "-compression_level 0",
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    clock = write_clock(folder / "clock.mkv", SECONDS, "-c:a", "flac", "-g", "10")
    ffmpeg("-i", clock, *(part for name, how in FORMATS.items() for part in ("-vn", *how.split(), folder / name)))
    return folder


def whole_time(path, clip=WHOLE):
    with open_media(str(path)) as media:
        return whole_timeline_of(media, clip)


def seconds_heard(path, seconds):
    """Which second of the clock is heard in the middle of each of these seconds, with a new seek for each."""
    with open_media(str(path)) as media:
        spans = functools.partial(mono_spans, media, whole_timeline_of(media, WHOLE))
        return [second_in(next(spans(np.array([at + 0.3]), np.array([at + 0.7]), 48_000))) for at in seconds]


@pytest.mark.parametrize("name", FORMATS)
def test_a_sound_file_has_its_length_and_its_clock(files, name):
    assert whole_time(files / name).duration == pytest.approx(SECONDS, abs=0.07)
    assert seconds_heard(files / name, [5, 0, 3]) == [5, 0, 3]
    with pytest.raises(NoPicture, match="takes sound files"):
        open_video(str(files / name))


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "no-header.mp3"])
def test_a_truncated_sound_file_fails(files, tmp_path, name):
    data = (files / name).read_bytes()
    for size in (len(data) * 2 // 3 + 1, 20, 0):
        (tmp_path / name).write_bytes(data[:size])
        with pytest.raises(VideoError, match=r"truncated|empty"):
            whole_time(tmp_path / name)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.flv", "a.mpg"])
def test_a_truncated_video_does_not_pass_for_whole_sound(files, tmp_path, name):
    ffmpeg(
        "-t", 2, "-i", files / "clock.mkv", "-r", 25, "-ar", 44100, "-movflags", "faststart", path := tmp_path / name
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 101])
    with pytest.raises(VideoError, match="truncated"):
        whole_time(path)


def test_a_header_is_not_believed(files, tmp_path):
    data = (files / "a.mp3").read_bytes()
    frame_count_at = re.search(b"Xing", data).end() + 4
    (tmp_path / "long.mp3").write_bytes(data[:frame_count_at] + (10**6).to_bytes(4) + data[frame_count_at + 4 :])
    assert whole_time(tmp_path / "long.mp3").duration == pytest.approx(SECONDS, abs=0.07)
    for kind in ("wav", "flac"):
        (tmp_path / f"piped.{kind}").write_bytes(ffmpeg("-i", files / "a.wav", "-f", kind, "-"))
        assert whole_time(tmp_path / f"piped.{kind}").duration == pytest.approx(SECONDS, abs=0.01)


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg", "a.opus", "a.aac"])
def test_joined_files_are_heard_one_after_the_other(files, tmp_path, name):
    second = tmp_path / f"second-{name}"
    ffmpeg("-i", files / "a.wav", *FORMATS[name].split(), second)
    (tmp_path / name).write_bytes((files / name).read_bytes() + second.read_bytes())
    assert whole_time(tmp_path / name).duration == pytest.approx(2 * SECONDS, abs=0.2)
    assert seconds_heard(tmp_path / name, [2, SECONDS + 4]) == [2, 4]


@pytest.mark.parametrize("name", ["cover.mp3", "cover.m4a", "cover.flac"])
def test_cover_art_is_no_picture(files, tmp_path, name):
    cover = ["-f", "lavfi", "-i", "color=s=32x32:d=0.04", "-c:v", "png", "-disposition:v", "attached_pic"]
    ffmpeg("-t", 1, "-i", files / "a.wav", *cover, "-map", 0, "-map", 1, tmp_path / name)
    with open_media(str(tmp_path / name)) as media:
        assert isinstance(media, SoundFile)
        assert not media.has_pictures


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_the_time_is_that_of_the_sound_where_it_begins_earlier_and_lasts_longer(files, tmp_path, name):
    pictures = ["-itsoffset", 2, "-t", 1, "-i", files / "clock.mkv", "-map", "1:v", "-fps_mode", "passthrough"]
    ffmpeg("-i", files / "a.m4a", *pictures, "-map", "0:a", "-c:a", "copy", tmp_path / name)
    with open_video(str(tmp_path / name)) as video:
        shown = timeline_of(video).shown_seconds(*WHOLE)
    whole = whole_time(tmp_path / name)
    assert (whole.start, whole.duration) == (0, pytest.approx(SECONDS, abs=0.07))
    assert whole.shown_seconds(*WHOLE) == shown == pytest.approx(1, abs=0.11)
    assert seconds_heard(tmp_path / name, [0, 5]) == [0, 5]


def test_no_picture_is_decoded_where_frames_would_have_to_be_counted(files, tmp_path, monkeypatch):
    ffmpeg("-i", files / "clock.mkv", "-c:v", "mpeg4", "-bf", 2, "-c:a", "mp3", path := tmp_path / "old.avi")
    with open_video(str(path)) as video:
        pictures = timeline_of(video)
        beside_pictures = whole_timeline_of(video, WHOLE, pictures)
    assert pictures.packets is None
    monkeypatch.setattr(timeline_module, "decode_packet", None)
    alone = whole_time(path)
    assert alone.duration == beside_pictures.duration == pytest.approx(SECONDS, abs=0.15)
    assert alone.shown_seconds(*WHOLE) == pytest.approx(pictures.shown_seconds(*WHOLE), abs=0.11)


def test_the_sound_beside_an_unknown_video_codec_is_heard(files, tmp_path):
    (tmp_path / "odd.mkv").write_bytes(
        (files / "clock.mkv").read_bytes().replace(b"V_MPEG4/ISO/AVC", b"V_NO/SUCH/CODEC")
    )
    with pytest.raises(VideoError, match="no decoder"):
        open_video(str(tmp_path / "odd.mkv"))
    assert seconds_heard(tmp_path / "odd.mkv", [4]) == [4]


def test_a_playlist_named_like_sound_opens_no_other_file(files, tmp_path):
    for text in (
        f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{files}/a.mp3\n",
        "ffconcat version 1.0\nfile a.mp3\n",
    ):
        (tmp_path / "a.mp3").write_bytes((files / "a.mp3").read_bytes())
        (tmp_path / "list.m4a").write_text(text)
        with pytest.raises(VideoError, match="supported format"):
            whole_time(tmp_path / "list.m4a")
