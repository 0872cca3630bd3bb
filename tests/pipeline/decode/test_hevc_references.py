"""Frames that are decoded without the pictures that they do not depend on, against decoding every picture."""

import itertools

import av
import numpy as np
import pytest

from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.frames import FrameReader, decode_frames
from framebank.pipeline.decode.packets.hevc_references import MAX_PACKETS_AHEAD, HevcReferences
from framebank.pipeline.decode.timeline import read_timeline
from tests.videos import SHARED, needs_shared, textured, write_video

STREAMS = {
    "B-frames": ("v.mp4", ""),
    "in a transport stream": ("v.ts", "keyint=30"),
    "temporal layers": ("v.mp4", "temporal-layers=3"),
    "open GOP": ("v.mkv", "keyint=18:open-gop=1"),
    "slices": ("v.mp4", "slices=2:ctu=16"),
    "order counts that wrap": ("v.mp4", "log2-max-poc-lsb=4:ref=1"),
    "scaling lists": ("v.mp4", "scaling-list=lists.txt"),
}


def write_hevc(path, parameters=""):
    options = {"x265-params": f"log-level=none:b-adapt=0:bframes=3:scenecut=0:{parameters}", "preset": "veryfast"}
    # This size needs a crop in the SPS.
    return write_video(path, 90, size=(132, 100), codec="libx265", options=options, paint=textured)


def write_scaling_lists(path):
    lines = []
    for side, mode, plane in itertools.product((4, 8, 16, 32), ("INTRA", "INTER"), ("LUMA", "CHROMAU", "CHROMAV")):
        if side < 32 or plane == "LUMA":
            name, values = f"{mode}{side}X{side}_{plane}", 16 + (np.arange(min(64, side**2)) + len(lines)) % 7
            lines += [f"{name} =\n{','.join(map(str, values))}", *[f"{name}_DC =\n17"] * (side > 8)]
    path.write_text("\n".join(lines) + "\n")


def needless(path, wanted, change=lambda number, packet: packet):
    """Say of each packet whether the wanted ones can do without it."""
    with Video(str(path)) as video:
        packets = [change(number, packet) for number, packet in enumerate(video.packets())]
        return [mark for _, _, mark in HevcReferences(video.codec).marked(enumerate(packets), wanted)]


def hashes(frames):
    return [hash(frame.to_ndarray().tobytes()) for frame in frames]


def all_hashes(path):
    with av.open(path) as container:
        return hashes(container.decode(video=0))


def assert_frames_are_exact(path, patterns, undamaged=None):
    expected = all_hashes(undamaged or path)
    for wanted in map(list, patterns):
        with Video(str(path)) as video:
            timeline = read_timeline(video)
            # Without a lead the reader fails at a missing frame, where `decode_frames` would try again.
            shown = FrameReader(video, timeline, timeline.packets).frames(np.array(wanted), lead_seconds=0)
            assert hashes(one.frame for one in shown) == [expected[frame] for frame in wanted]


@pytest.mark.parametrize(("name", "parameters"), STREAMS.values(), ids=STREAMS)
def test_frames_are_exact_without_the_needless_pictures(here, name, parameters):
    write_scaling_lists(here / "lists.txt")
    path = write_hevc(here / name, parameters)
    assert sum(needless(path, {89})) > 35
    assert_frames_are_exact(path, [[89], [0, 87], *(range(first, 90, 13) for first in range(4))])


@pytest.mark.slow
@needs_shared
def test_an_iphones_b_frames_are_needless_though_it_marks_them_as_references():
    path = SHARED / "data/formats/hevc_hlg_edit_list.mp4"
    with av.open(path) as container:
        times = np.array([packet.pts for packet in container.demux(video=0) if packet.size])
    is_b_frame = times < np.maximum.accumulate(times)
    wanted = int(np.flatnonzero(~is_b_frame)[9])
    assert needless(path, {wanted})[:wanted] == is_b_frame[:wanted].tolist()
    assert_frames_are_exact(path, [[14, 31, 48, 65]])


def test_nothing_is_left_out_before_a_packet_that_is_not_understood(tmp_path):
    path = write_hevc(tmp_path / "v.mp4")
    for rubbish in (b"\0\0\0\4\2\1\x80\0", b"\0\0\0\1\2", b"\xff" * 9, b"\0\0\0\3\x42\1\1"):
        marks = needless(path, {40}, lambda number, packet, data=rubbish: av.Packet(data) if number == 20 else packet)
        assert len(marks) == 90 and not any(marks[:21])


def test_damage_to_needless_pictures_changes_no_wanted_frame(tmp_path):
    path = write_hevc(tmp_path / "v.mp4")
    data = bytearray(path.read_bytes())
    with av.open(path) as container:
        for packet in itertools.compress(container.demux(video=0), needless(path, {89})):
            for position in range(packet.pos + 16, packet.pos + packet.size):  # after the slice's header
                data[position] = 0xFF
    (damaged := tmp_path / "damaged.mp4").write_bytes(data)
    assert all_hashes(damaged) != all_hashes(path)
    assert_frames_are_exact(damaged, [[89]], undamaged=path)


@pytest.mark.parametrize("mistaken", [1, 2, 5, 37])
def test_a_picture_that_is_left_out_by_mistake_changes_no_frame(tmp_path, monkeypatch, mistaken):
    def marked(self, packets, wanted):
        return ((number, packet, number == mistaken) for number, packet in packets)

    monkeypatch.setattr(HevcReferences, "marked", marked)
    path, wanted = write_hevc(tmp_path / "v.mp4"), np.array([3, 7, 39, 89])
    with Video(str(path)) as video:
        shown = hashes(one.frame for one in decode_frames(video, read_timeline(video), wanted))
    assert shown == np.array(all_hashes(path))[wanted].tolist()


def test_few_packets_are_held_back(tmp_path):
    with Video(str(write_hevc(tmp_path / "v.mp4"))) as video:
        packets = enumerate(video.packets())
        next(HevcReferences(video.codec).marked(packets, {89}))
        assert next(packets)[0] == MAX_PACKETS_AHEAD
