"""`extract --shots auto` in one pass gives what `shots` and then `extract` with its table give."""

import os
import shutil
import weakref
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image

import framebank
from framebank.jobs.runners import job
from framebank.pipeline.planning.task import Task
from framebank.pipeline.steps.shot_finding import ShotFinding
from framebank.pipeline.store.format.shard_writing import write_shard
from framebank.pipeline.store.store import Store
from framebank.pipeline.worker import collector, feeds, kept_frames
from framebank.pipeline.worker.worker import Worker
from tests.buckets import upload
from tests.jobs.extracting.test_shot_finding import SHOTS, extract
from tests.scenes import mix, view, write_cuts, write_edit
from tests.videos import write_video

pytestmark = pytest.mark.usefixtures("in_process", "here")


def contents(store):
    assert framebank.verify(store).problems == []
    return {
        (feature.name, shot, video): [column.tolist() for column in (rows.features, rows.start, rows.end)]
        for feature in Store(store).features
        for block in feature.blocks()
        for shot, video, rows in block
    }


def in_turn(sources, frame_folders=None, **options):
    framebank.shots(sources, "shots.csv", frame_folders=frame_folders)
    framebank.extract(
        sources, "in-turn", shots="shots.csv", frame_folders=frame_folders, **{"model": "number"} | options
    )
    return contents("in-turn")


def write_pans(path, cuts, seconds, **options):
    """Each frame differs from those near it, so a row shows which one it was made from."""

    def picture_at(at):
        return view(int(np.searchsorted(cuts, at + 1e-6)), abs(at % 40 - 20) / 5)

    return write_edit(path, picture_at, seconds, **options)


@pytest.fixture
def decoded_again(monkeypatch):
    """The numbers of the frames that were decoded for rows, and not taken from the scan."""
    numbers, pictures_of = [], feeds.pictures_of

    def spy(video, timeline, wanted, decoder):
        numbers.extend(wanted.tolist())
        return pictures_of(video, timeline, wanted, decoder)

    monkeypatch.setattr(feeds, "pictures_of", spy)
    monkeypatch.setattr(kept_frames, "MAX_QUEUED", 30)
    return numbers


@pytest.mark.parametrize(
    ("options", "is_decoded_once"),
    [
        ({"fps": 1, "model": ["number", "colour"]}, True),
        ({"fps": 0.7, "pixels": "stored"}, True),
        ({"frames": 2}, False),
        ({"keyframes": True}, False),
    ],
)
def test_the_rows_are_those_of_the_two_in_turn(decoded_again, options, is_decoded_once):
    write_pans("videos/a.mp4", [1.3, 2.1, 7.7, 12.4], 15)
    report = extract(**options)
    assert (not decoded_again, len(report.workers), report.shots_found) == (is_decoded_once, 1, 1)
    stored = contents("store")
    assert len(stored) == 5 * len(report.features)
    assert report.rows == sum(len(start) for _, start, _ in stored.values())
    assert report.pictures["cpu"] >= report.rows / len(report.features)
    assert stored == in_turn("videos", **options)


@pytest.mark.slow
def test_segments_clips_and_frame_folders(here, decoded_again):
    write_pans("v.mp4", [1, 3.3, 9], 14)
    (here / "frames/f").mkdir(parents=True)
    for number in range(40):
        Image.fromarray(view(number // 17, number / 50).astype(np.uint8)).save(f"frames/f/{number}.png")
    (here / "clips.csv").write_text("path,id,start,end\nv.mp4,c,1.55,12.5\n")
    for sources, options in (("clips.csv", {}), ("frames", {"frame_folders": 5})):
        extract(sources, model=["number", "number-segments"], **options)
        stored = in_turn(sources, model=["number", "number-segments"], **options)
    assert len(stored) == 12 and stored == contents("store")


@pytest.mark.parametrize(("limit", "value"), [("QUEUE_BYTES", 40_000), ("KEPT_BYTES", 3 * 32 * 32 * 3)])
def test_frames_that_a_wrong_guess_or_a_limit_let_go_are_decoded_again(monkeypatch, decoded_again, limit, value):
    monkeypatch.setattr(kept_frames, limit, value)
    write_edit("videos/a.mp4", lambda at: mix(view(0, at / 50), view(1, at / 50), at, 3.2, 4.2), 9)
    report = extract()
    assert 0 < len(decoded_again) < report.rows
    assert len(stored := contents("store")) == 2 and stored == in_turn("videos")


def test_a_long_shot_holds_few_frames(monkeypatch, decoded_again):
    alive, counts, scanned_frames = weakref.WeakSet(), [], feeds.scanned_frames

    def spy(*arguments):
        for frame in scanned_frames(*arguments):
            alive.add(frame.picture)
            counts.append(len(alive))
            yield frame

    monkeypatch.setattr(feeds, "scanned_frames", spy)
    write_cuts("videos/a.mp4", [], 30)
    extract()
    assert (len(counts), decoded_again) == (300, []) and max(counts) <= kept_frames.MAX_QUEUED + 2


@pytest.mark.slow
def test_a_long_video_is_shared_out_twice_by_the_same_worker_and_resumed():
    write_pans("v.mp4", np.arange(7.4, 300, 7.4), 300, rate=5)
    report, expected = extract("v.mp4"), in_turn("v.mp4")
    assert (report.extracted, report.shots_found, len(report.workers), report.video_seconds) == (1, 1, 1, 300)
    assert len(expected) > 35 and contents("store") == expected

    # An interrupted job leaves some of the scan's rows. They lack the cuts, which shows that they are used.
    write_cuts("plain.mp4", [], 300, rate=1)
    framebank.shots("plain.mp4", store="plain")
    feature = Store("store")[SHOTS]
    own, plain = (
        replace(feature.entry_at(feature.first_entries[0], rows.take(slice(first, first + 30))), first_row=first)
        for rows, first in ((feature["v"], 10), (Store("plain")[SHOTS]["plain"], 40))
    )
    shutil.rmtree("store")
    write_shard(Store("store", create=True).claim(ShotFinding().label()).folder, feature.spec, [own, plain], "killed")
    extract("v.mp4")
    starts = [sorted(start[0] for _, start, _ in rows.values()) for rows in (contents("store"), expected)]
    assert starts[0] == [start for start in starts[1] if not 80 <= start < 140]


def test_a_job_that_ends_while_it_embeds_has_stored_the_shots_and_goes_on(monkeypatch):
    write_pans("videos/a.mp4", [3.3, 9], 20)
    monkeypatch.setenv("SECONDS_PER_ROW", "0.04")

    def write_and_fail(folder, spec, *arguments):
        write_shard(folder, spec, *arguments)
        if spec.shots:
            raise framebank.FramebankError("the disk is gone")

    with monkeypatch.context() as patch, pytest.raises(framebank.FramebankError, match="the disk is gone"):
        patch.setattr(collector, "write_shard", write_and_fail)
        extract(model="waiting", commit_seconds=0.05)
    monkeypatch.setenv("SECONDS_PER_ROW", "0")
    report = extract(model="waiting")
    assert report.shots_found == 0 and report.rows < 21
    assert contents("store") == in_turn("videos", model="waiting")


def test_a_failure_in_one_model_does_not_stand_against_the_shots():
    write_video("videos/a.mp4", 20, first=1024)
    assert "not finite" in extract(model="overflowing").failures[0]["error"]
    assert (extract().extracted, extract().unchanged) == (1, 1)
    assert Store("store")[SHOTS].failures() == []


def test_a_file_that_was_unreadable_for_a_while_keeps_its_shots(here):
    write_pans("videos/a.mp4", [1], 2)
    framebank.shots("videos", store="store")
    os.rename("videos/a.mp4", "a.mp4")
    (here / "videos/a.mp4").touch()
    assert extract().failed == 1
    os.rename("a.mp4", "videos/a.mp4")
    report = extract()
    assert (report.extracted, report.shots_found, report.failed) == (1, 0, 0)
    assert contents("store") == in_turn("videos")


def test_nothing_is_kept_of_a_damaged_video(here, decoded_again):
    write_pans("videos/a.mp4", [], 6)
    data = (here / "videos/a.mp4").read_bytes()
    with av.open("videos/a.mp4") as container:
        packet = list(container.demux(video=0))[40]
    (here / "videos/a.mp4").write_bytes(data[: packet.pos + 100] + b"\x01" * 100 + data[packet.pos + 200 :])
    assert extract().rows == len(decoded_again) >= 6
    assert contents("store") == in_turn("videos")


@pytest.mark.parametrize("is_early", [False, True])
def test_a_video_of_some_minutes_stays_whole_while_many_others_wait(monkeypatch, decoded_again, is_early):
    receive = Worker.receive
    monkeypatch.setattr(
        Worker,
        "receive",
        lambda worker, sent: receive(
            worker, sent._replace(is_early=is_early, spare_lanes=0) if isinstance(sent, Task) else sent
        ),
    )
    write_cuts("videos/a.mp4", [100], 260, rate=1)
    assert (extract(fps=0.1).rows, len(decoded_again) < 5) == (26, is_early)


def test_models_that_do_not_fit_beside_the_kept_frames_get_a_pass_of_their_own(monkeypatch):
    monkeypatch.setattr(job, "usable_memory", lambda: 900 << 20)
    write_pans("videos/a.mp4", [1.3], 3)
    report = extract()
    assert (report.features, report.extracted, report.shots_found) == (["number@1fps-shots"], 1, 1)
    assert contents("store") == in_turn("videos")


def test_a_remote_video_is_downloaded_once(s3, proxy):
    write_pans("videos/a.mp4", [1.3], 3)
    upload("videos", f"{s3}/videos")
    proxy.reset()
    assert extract(f"{s3}/videos").rows == 4
    assert sum(request.method == "GET" and "a.mp4" in request.path for request in proxy.requests) == 1
