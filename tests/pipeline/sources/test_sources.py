import glob
import json
import os

import pytest
from PIL import Image

import framebank
from framebank.errors import FramebankError
from framebank.pipeline.sources.finding.listing import Sources
from tests.videos import ffmpeg, needs_ffmpeg, write_video


@pytest.fixture(autouse=True)
def files(here):
    for name in ("a.mp4", "B.MOV", "notes.txt", "._a.mp4", "sub/c.d.mkv", "sub/deep/a.mp4", ".hidden/e.mp4"):
        (here / "videos" / name).parent.mkdir(parents=True, exist_ok=True)
        (here / "videos" / name).touch()


def ids(*arguments):
    return [source.ids()[0] for source in Sources(arguments)]


def test_a_folder_gives_its_videos_at_any_depth(here):
    (here / "videos/sub/loop").symlink_to(here / "videos")
    assert ids("videos") == ids("./videos/") == ["B", "a", "sub/c.d", "sub/deep/a"]


def test_files_and_globs():
    assert ids("videos/sub/deep/a.mp4") == ["a"]
    assert ids("videos/**/*.mp4") == ["a", "sub/deep/a"]
    assert ids("videos/*") == ["B", "a", "sub/c.d", "sub/deep/a"]


@pytest.mark.parametrize("argument", ["nowhere", "videos/*.avi", "ftp://localhost/a.mp4"])
def test_a_source_that_is_not_there_is_named(argument):
    with pytest.raises(FramebankError) as error:
        Sources([argument])
    assert str(error.value).startswith(argument)


@pytest.mark.parametrize(
    "pattern",
    ["videos/**", "**/*.mp4", "*/*/*.m??", "videos/.*/*.mp4", "videos/[a-z].mp4", "v*/sub/**/a.mp4", "./v*//*"],
)
def test_a_glob_matches_what_pythons_does(here, pattern):
    matches = {os.path.abspath(path) for path in glob.glob(pattern, recursive=True)}
    if "**" not in pattern:
        matches |= {path for match in matches for path in glob.glob(f"{match}/**", recursive=True)}
    expected = sorted(path for path in matches if path.lower().endswith((".mp4", ".mov", ".mkv")))
    assert expected
    assert sorted(source.path for source in Sources([pattern])) == expected
    assert sorted(source.path for source in Sources([here / pattern])) == expected


def test_the_names_that_cameras_and_people_give(here):
    (here / "names").mkdir()
    for name in ("...and then.mp4", "a.insv", "b.LRV", "c.3gpp", "d.vro", "e.tod", "f.mjpeg", "g.xyz", "go.mod"):
        (here / "names" / name).touch()
    (here / "names/h.MOD").write_bytes(b"\0\0\1\xba" + bytes(20))
    assert ids("names") == ids("names/*") == ["...and then", "a", "b", "c", "d", "e", "f", "h"]
    assert ids("names/*.MOD") == ["h"]
    assert ids("names/*.xyz") == ["g"]


def test_a_proxy_does_not_take_the_id_of_its_original(here):
    (here / "videos/B.LRV").touch()
    for argument in ("videos", "videos/B.*"):
        assert [source.path[-3:] for source in Sources([argument]) if source.ids()[0] == "B"] == ["MOV", "LRV"]


@needs_ffmpeg
def test_animations_are_taken_and_stills_and_music_are_not(here):
    (here / "mixed").mkdir()
    red, blue = (Image.new("RGB", (32, 32), colour) for colour in ("red", "blue"))
    for suffix in ("webp", "png", "avif"):
        red.save(f"mixed/still.{suffix}")
        red.save(f"mixed/moving_{suffix}.{suffix}", save_all=True, append_images=[blue])
    sound = ["-f", "lavfi", "-i", "sine=d=0.2"]
    ffmpeg(*sound, "-metadata", "title=theora", "mixed/music.ogg")
    ffmpeg(*sound, "-f", "lavfi", "-i", "color=s=32x32:d=0.2", "-map", "0", "-map", "1", "mixed/theora.ogg")
    os.mkfifo("mixed/pipe.png")
    sources = Sources(["mixed"])
    assert [source.ids()[0] for source in sources] == ["moving_avif", "moving_png", "moving_webp", "theora"]
    assert sources.passed_over.by_extension == {".avif": 1, ".ogg": 1, ".png": 2, ".webp": 1}


@pytest.mark.parametrize("argument", ["videos", "videos/**", "videos/**/*.*"])
def test_a_bad_link_costs_only_itself(here, argument):
    for name, target in {"self.txt": "self.txt", "self.mp4": "self.mp4", "sub/up": "..", "sub/up2": ".."}.items():
        (here / "videos" / name).symlink_to(target)
    assert sorted(ids(argument)) == ["B", "a", "self", "sub/c.d", "sub/deep/a"]


@pytest.mark.skipif(os.geteuid() == 0, reason="nothing is forbidden to root")
def test_a_link_into_a_forbidden_folder_costs_only_itself(here):
    (here / "closed/inner").mkdir(parents=True)
    (here / "videos/link").symlink_to("../closed/inner")
    (here / "closed").chmod(0)
    try:
        assert ids("videos") == ["B", "a", "sub/c.d", "sub/deep/a"]
    finally:
        (here / "closed").chmod(0o700)


@pytest.mark.usefixtures("in_process")
def test_the_report_names_the_files_that_were_passed_over(here):
    write_video("few/a.mp4", 5)
    for name in ("a.jpg", "b.JPG", "README", "._a.mp4"):
        (here / "few" / name).touch()
    report = framebank.extract("few", "store", model="number")
    assert (report.extracted, report.failed) == (1, 0)
    assert "passed over 4 files (2 .jpg, 1 hidden, 1 without extension)" in report.summary()
    saved = json.loads((here / f"store/runs/{report.run}.json").read_text())
    assert sorted(map(os.path.basename, saved["passed_over_files"])) == ["._a.mp4", "README", "a.jpg", "b.JPG"]
    (here / "few/a.mp4").unlink()
    with pytest.raises(FramebankError, match=r"no videos found; passed over 4 files \(2 \.jpg"):
        framebank.extract("few", "store", model="number")
