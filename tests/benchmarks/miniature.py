"""A miniature of ../shared/data, with what the benchmarks read."""

import csv
import json
import shutil

import numpy as np

from benchmarks.streaming import FILES
from tests.videos import SHARED, textured, write_video

CLIPS = 12
CHARADES_VIDEOS = 12
_CAPTIONS_PER_CLIP = 2


def write_miniature(folder):
    _write_msrvtt(SHARED / "data/msrvtt", folder / "msrvtt")
    _write_charades(SHARED / "data/moments/charades_sta", folder / "moments/charades_sta")
    for number in range(5):
        write_video(folder / f"demo/{number}.mp4", 60, first=10 * number, paint=textured)
    write_video(folder / "shots/cut.mp4", 60, rate=30, paint=_with_a_cut)
    (folder / "shots/transitions.csv").write_text("video,first_frame,last_frame\ncut,30,30\n")
    for name in ("speech", "no-speech", "subtitles", "ocr"):
        (folder / name).symlink_to(SHARED.resolve() / "data" / name)
    (folder / "demo/4.mp4").rename(folder / "demo/people_one_by_one.mp4")
    shutil.copyfile(folder / "shots/cut.mp4", folder / "shots/ngc.mp4")
    (folder / "formats").mkdir()
    for name in FILES.values():
        shutil.copyfile(folder / "shots/cut.mp4", folder / "formats" / name)
    return folder


def _with_a_cut(number, size):
    picture = textured(0, size)
    return picture if number < 30 else np.ascontiguousarray(picture[::-1, ::-1] // 2)


def _write_msrvtt(source, folder):
    """The shortest clips, each of another YouTube video, so that every fold has some."""
    annotations = json.loads((source / "test_videodatainfo_500.json").read_bytes())
    longest_first = sorted(annotations["videos"], key=lambda video: video["start time"] - video["end time"])
    videos = list({video["url"]: video for video in longest_first}.values())[-CLIPS:]
    (folder / "videos").mkdir(parents=True)
    sentences = []
    for clip in (clips := [video["video_id"] for video in videos]):
        shutil.copyfile(source / f"videos/{clip}.mp4", folder / f"videos/{clip}.mp4")
        sentences += [each for each in annotations["sentences"] if each["video_id"] == clip][:_CAPTIONS_PER_CLIP]
    for size in ("500", "1k"):
        (folder / f"test_videodatainfo_{size}.json").write_text(json.dumps({"videos": videos, "sentences": sentences}))
    heading, *rows = csv.reader((source / "MSRVTT_JSFUSION_test_500.csv").read_text().splitlines())
    for name, kept in {"test_500": [row for row in rows if row[2] in clips], "test": rows[:30]}.items():
        with (folder / f"MSRVTT_JSFUSION_{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([heading, *kept])


def _write_charades(source, folder):
    (folder / "clip_vit_b32_1fps").mkdir(parents=True)
    files = sorted(source.glob("clip_vit_b32_1fps/*.npy"))[:CHARADES_VIDEOS]
    for path in (*files, source / "durations.json"):
        shutil.copyfile(path, folder / path.relative_to(source))
    lines, videos = (source / "charades_sta_test.txt").read_text().splitlines(True), {path.stem for path in files}
    (folder / "charades_sta_test.txt").write_text("".join(line for line in lines if line.split()[0] in videos))
