import itertools
import shutil

import numpy as np
import pytest

import framebank
from framebank.jobs.server.media import thumbnails
from framebank.pipeline.decode.container import Video
from framebank.pipeline.decode.packets import remote_excerpts
from framebank.pipeline.decode.pictures.picture import pyav_pictures
from framebank.pipeline.decode.timeline import read_timeline
from framebank.pipeline.playback import streaming
from framebank.pipeline.playback.streaming import Playback
from framebank.pipeline.sources import source as source_module
from framebank.pipeline.sources.kinds import source_at
from framebank.pipeline.store.store import Store
from tests.videos import SHARED, ffmpeg, needs_ffmpeg, needs_shared, numbered, numbers_in, write_video

pytestmark = pytest.mark.usefixtures("here", "in_process")


def noisy(number, size):
    noise = np.random.default_rng(number).integers(0, 20, (size[1], size[0], 3), np.uint8)
    return numbered(number, size) + noise


@pytest.fixture(scope="module", params=["mp4", "mkv"])
def long_video(request, tmp_path_factory):
    """Five minutes and several megabytes, with B-frames and open GOPs."""
    options = {"preset": "superfast", "qp": "4", "x264-params": "keyint=30:open-gop=1:bframes=3:scenecut=0"}
    return write_video(tmp_path_factory.mktemp("long") / f"long.{request.param}", 3000, options=options, paint=noisy)


def extract(source, store, **options):
    report = framebank.extract(source, store, model="number", device="cpu", **options)
    return report, Store(store).feature()


@pytest.mark.slow
def test_a_clip_reads_only_its_ranges_and_has_the_rows_of_a_local_run(here, web, long_video):
    shutil.copy(long_video, web.folder)
    rows = "path,id,start,end\n{0},first,0,2\n{0},middle,150,153\n{0},last,297,\n{0},beyond,400,401\n"
    (here / "local.csv").write_text(rows.format(long_video))
    (here / "remote.csv").write_text(rows.format(f"{web.url}/{long_video.name}"))
    (local_report, local), (report, remote) = extract("local.csv", "local"), extract("remote.csv", "remote")
    assert web.bytes_sent < long_video.stat().st_size / 5
    assert numbers_in(remote["middle"].features) == [1505, 1515, 1525]
    assert [remote[video].checksum() for video in local.ids] == [local[video].checksum() for video in local.ids]
    assert [failure["error"] for failure in report.failures] == [failure["error"] for failure in local_report.failures]
    assert extract("remote.csv", "remote")[0].unchanged == 3


def test_a_thumbnail_and_the_duration_need_little_of_the_file(web, long_video):
    shutil.copy(long_video, web.folder)
    source = source_at(f"{web.url}/{long_video.name}")
    assert thumbnails(source, [200]) == thumbnails(source_at(str(long_video)), [200])
    playback = Playback.of(source)
    assert (playback.duration, playback.media_type) == (pytest.approx(300), None)
    assert web.bytes_sent < long_video.stat().st_size / 5


def test_streaming_needs_little_of_the_file_and_gives_the_same_segments(web, long_video, monkeypatch):
    monkeypatch.setattr(streaming, "SEGMENTS_PER_EXCERPT", 2)
    shutil.copy(long_video, web.folder)
    remote, local = (
        list(itertools.islice(streaming.segments_from(source, Playback.of(source), 50), 3))
        for source in map(source_at, (f"{web.url}/{long_video.name}", str(long_video)))
    )
    assert remote == local
    assert web.bytes_sent < long_video.stat().st_size / 3


def test_the_pieces_of_a_long_video_do_not_each_download_it(web, long_video, monkeypatch):
    monkeypatch.setattr(source_module, "LARGEST_COPIED_BYTES", 1 << 20)
    shutil.copy(long_video, web.folder)
    _, feature = extract(f"{web.url}/{long_video.name}", "store")
    assert numbers_in(feature["long"].features) == list(range(5, 3000, 10))
    assert web.bytes_sent < 2 * long_video.stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("long_video", ["mp4"], indirect=True)
def test_a_stall_in_a_lane_is_blamed_on_the_network(here, web, long_video, quick_retries):
    shutil.copy(long_video, web.folder)
    (here / "clips.csv").write_text(f"path,start,end\n{web.url}/{long_video.name},150,153\n")
    web.fail("stall", after=11)
    (failure,) = framebank.extract("clips.csv", "store", model="number", device="cpu", stall_seconds=2).failures
    assert failure["error"] == "it cannot be read: the server does not answer in time, after 2 retries"


def shown(source, times):
    """The times and pixels of the frames on screen, and how many seeks the timeline took."""
    with Video(source) as video:
        timeline = read_timeline(video, [(time, time) for time in times])
        frames = np.unique(timeline.frames_at(times))
        pixels = [picture.pixels.numpy().tobytes() for picture in pyav_pictures(video, timeline, frames)]
        return (timeline.times[frames].tolist(), pixels), len(timeline.packets.gaps) if timeline.packets else 0


@pytest.mark.slow
@needs_ffmpeg
def test_excerpts_of_awkward_files_show_the_same_pictures(web, monkeypatch):
    monkeypatch.setattr(remote_excerpts, "READ_WHOLE_BYTES", 0)
    plain = write_video("plain.mp4", 400, options={"g": "25"})
    sound = ("-f", "lavfi", "-i", "anullsrc=r=8000:cl=mono:d=45")
    remuxed = {
        "cut-between-keyframes.mp4": ("-ss", 1.3, "-i", plain),
        "late-picture.mov": ("-itsoffset", 1.5, "-i", plain, *sound, "-c:a", "pcm_s16le"),
        "late-start.mkv": ("-i", plain, "-output_ts_offset", 10),
        "longer-sound.mkv": ("-i", plain, *sound, "-c:a", "pcm_s16le"),
        "fragmented.mp4": ("-i", plain, "-movflags", "frag_keyframe+empty_moov"),
        "no-cues.mkv": ("-i", plain, "-live", 1),
    }
    for name, arguments in remuxed.items():
        ffmpeg(*arguments, "-c:v", "copy", web.folder / name)
    write_video(web.folder / "false-keyframes.mp4", 400, options={"x264-params": "intra-refresh=1:keyint=25"})
    write_video(web.folder / "hevc.mp4", 400, codec="libx265", options={"x265-params": "keyint=25:log-level=0"})
    write_video(web.folder / "pauses.mkv", times=[100 * n + 3000 * (n // 90) for n in range(400)], options={"g": "25"})
    gaps = {}
    for path in web.folder.iterdir():
        for times in ([10.4, 11], [20, 30.05, 99]):
            pictures, count = shown(source_at(f"{web.url}/{path.name}"), times)
            assert pictures == shown(path, times)[0], path.name
            gaps[path.name] = gaps.get(path.name, 0) + count
    assert [name for name, count in gaps.items() if not count] == ["false-keyframes.mp4"]


@needs_shared
@pytest.mark.parametrize("name", ["av1_six_minutes.mp4", "screen_recording_vfr.mp4", "two_video_streams.mp4"])
def test_excerpts_of_real_files_show_the_same_pictures(web, monkeypatch, name):
    monkeypatch.setattr(remote_excerpts, "READ_WHOLE_BYTES", 0)
    web.folder = SHARED / "data/formats"
    with Video(web.folder / name) as video:
        times = [0.85 * read_timeline(video).duration]
    assert shown(source_at(f"{web.url}/{name}"), times) == (shown(web.folder / name, times)[0], 1)
