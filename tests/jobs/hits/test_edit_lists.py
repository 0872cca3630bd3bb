"""Edit lists give the timecodes that the files have. OpenTimelineIO is the oracle."""

import struct
import zipfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import opentimelineio as otio
import pytest
from opentimelineio.opentime import RationalTime, from_timecode, to_timecode

import framebank
from framebank.errors import FramebankError
from framebank.index.scoring.hits import Hit
from framebank.jobs.hits.timecodes import Timecode
from tests.videos import write_video

pytestmark = pytest.mark.usefixtures("here", "in_process")

FILM, NTSC = Fraction(24000, 1001), Fraction(30000, 1001)


def record(name, rate, timecode=None, in_container=False):
    """Write three seconds as a camera would."""
    with av.open(name, "w") as file:
        stream = file.add_stream("mpeg4", rate, width=32, height=32)
        if timecode:
            (file if in_container else stream).metadata["timecode"] = timecode
        for _ in range(round(3 * rate)):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24")))
        file.mux(stream.encode())
    return name


def listed(files, format, start=1.0, end=2.0):
    framebank.extract(files, "store", model="colour")
    return framebank.edit_list([Hit(1, Path(f).stem, Path(f).stem, start, end) for f in files], "store", format)


def events(edl):
    """The source in and out, and the record in and out, of each event."""
    return [line.split()[4:] for line in edl.splitlines() if line[:3].isdigit()]


@pytest.mark.parametrize(("rate", "drop"), [(25, False), (FILM, False), (NTSC, False), (NTSC, True), (2 * NTSC, True)])
def test_labels_and_frame_numbers_agree_with_the_oracle(rate, drop):
    rate = float(rate)
    around_minutes = [round(60 * minute * rate) + n for minute in (1, 2, 10, 11, 601) for n in range(-6, 7)]
    for number in [0, *around_minutes, *np.random.default_rng(0).integers(0, 2_000_000, 200).tolist()]:
        label = to_timecode(RationalTime(number, rate), rate, drop)
        assert str(Timecode.of_frame(number, rate, drop)) == label
        assert Timecode.parse(label, rate).frame_number(rate) == number


@pytest.mark.parametrize("first_rate", [25, FILM, NTSC, 60])
def test_each_event_has_its_files_timecode_whatever_the_lists_rate(first_rate):
    files = [
        record("first.mov", first_rate, "01:00:00:00"),
        record("film.mov", FILM, "10:00:00:00"),
        record("drop.mov", NTSC, "15:09:00;02"),
        record("ntsc.mov", NTSC, "20:00:00:00"),
        record("fast.mov", 50, "05:00:00:48"),
        record("odd.mov", Fraction(15, 2)),
    ]
    edl = listed(files, "edl")
    seconds = ["01:00:01", "10:00:01", "15:09:01", "20:00:01", "05:00:01", "00:00:01"]
    assert [event[0][:8] for event in events(edl)] == seconds
    clips = otio.adapters.read_from_string(edl, "cmx_3600", rate=float(first_rate)).find_clips()
    assert [clip.duration().to_seconds() for clip in clips] == pytest.approx([1] * 6, abs=0.01)


def test_drop_frame_events_are_marked_and_skip_their_labels():
    edl = listed([record("drop.mov", NTSC, "01:00:58;10"), record("plain.mov", NTSC, "01:00:58:10")], "edl")
    assert events(edl) == [
        ["01:00:59;10", "01:01:00;12", "00:00:00;00", "00:00:01;00"],
        ["01:00:59:10", "01:01:00:10", "00:00:01;00", "00:00:02;00"],
    ]
    marks = [line[:3] if line[0] == "0" else line for line in edl.splitlines() if line.startswith(("FCM", "0"))]
    assert marks == ["FCM: DROP FRAME", "001", "FCM: NON-DROP FRAME", "002"]


def in_a_data_track(name, hours, minutes, seconds, frames):
    """Turn a timecode track into Sony's rtmd track, to which the video's track does not refer."""
    data = Path(record("plain.mov", 25, "00:00:00:00")).read_bytes()
    data = bytearray(data.replace(b"tmcd", b"rtmd").replace(b"tref", b"skip"))
    offset_of_sample = data.rindex(b"stco") + 12
    data[offset_of_sample : offset_of_sample + 4] = struct.pack(">I", len(data) + 8)
    Path(name).write_bytes(data + struct.pack(">I4s13x3BxB", 26, b"mdat", hours, minutes, seconds, frames))
    return name


def test_a_timecode_is_found_in_any_track_or_in_the_container():
    label = "07:12:30:05"
    files = [
        in_a_data_track("sony.mp4", 7, 12, 30, 5),
        record("track.mkv", 25, label),
        record("container.mkv", 25, label, in_container=True),
        record("riff.avi", 25, label, in_container=True),
        record("no_drop_frame_at_25.mkv", 25, "07:12:30;05"),
    ]
    assert [event[:2] for event in events(listed(files, "edl"))] == [["07:12:31:05", "07:12:32:05"]] * 5
    for clip in otio.adapters.read_from_string(listed(files, "otio")).find_clips():
        assert clip.source_range.start_time == from_timecode("07:12:31:05", 25)
        assert clip.available_range().start_time == from_timecode(label, 25)
        assert clip.available_range().duration.value == 75


def test_timecodes_begin_anew_at_midnight_and_a_hit_past_a_day_is_refused():
    files = [record("late.mov", 25, "23:59:59:10")]
    assert events(listed(files, "edl"))[0][:2] == ["00:00:00:10", "00:00:01:10"]
    with pytest.raises(FramebankError, match=r"late\.mov.*24 hours"):
        listed(files, "edl", 90_000, 90_001)


@pytest.mark.usefixtures("in_process", "here")
def test_an_archive_s_member_is_named_by_its_id(caplog):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(write_video("talk.mp4"), "day/talk.mp4")
    framebank.extract("a.zip", "store", model="number")
    text = framebank.edit_list([Hit(1.0, "day/talk", "day/talk", 0, 1)], "store")
    assert "::" not in text and "day/talk" in text and "no file that an editor can open" in caplog.text
