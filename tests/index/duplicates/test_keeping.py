"""What `duplicates --keep` leaves out. Each video is cut or coded from known material, so what it holds is known."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import framebank
from framebank import FramebankError
from framebank.index.duplicates import confirming
from framebank.pipeline.store.id_lists import read_ids
from tests.archives import pack, private_cache  # noqa: F401
from tests.scenes import view
from tests.stores import fill
from tests.videos import SHARED, ffmpeg, needs_ffmpeg, needs_shared, write_video

pytestmark = pytest.mark.usefixtures("here", "in_process")

FILM = np.random.default_rng(0).normal(size=(272, 64))


def kept(store="store", **options):
    Path("keep.txt").unlink(missing_ok=True)
    framebank.duplicates(store, keep="keep.txt", **options)
    return set(Path("keep.txt").read_text().split())


def kept_of(source="v", model="colour", **options):
    """The rows of `colour` are mean colours, so that videos of one length and tint are pairs whatever they show."""
    framebank.extract(source, "store", model=model, **options)
    return kept()


def paired(store="store"):
    return {pair[side] for pair in framebank.duplicates(store) for side in ("video", "other")}


def film(path, start=0, end=6, scene=0, text=None, place=(4, 4)):
    """Seconds of a film that pans, and cuts every two seconds."""

    def paint(number, size):
        picture = Image.fromarray(view(100 * scene + number // 20, number % 20 / 25).astype(np.uint8)).resize(size)
        ImageDraw.Draw(picture).text(place, text or "", "white", ImageFont.load_default(16), stroke_width=0.5)
        return np.asarray(picture)

    options = {"preset": "ultrafast"}
    write_video(path, round(10 * (end - start)), first=round(10 * start), size=(192, 112), paint=paint, options=options)


def form(amount, size=(620, 440)):
    page = Image.new("RGB", (620, 440), "white")
    lines = [f"Line {number} is the same on every one of these forms" for number in range(12)] + [f"Total: {amount}"]
    ImageDraw.Draw(page).multiline_text((40, 40), "\n".join(lines), "black", ImageFont.load_default(18), spacing=9)
    return page.resize(size)


@pytest.fixture(autouse=True)
def folder(here):
    os.mkdir("v")


@pytest.mark.parametrize("rows_per_shot", [None, 4])
def test_a_chain_of_overlapping_clips_loses_no_second(rows_per_shot):
    fill("store", "plain", {f"{n:02}": FILM[8 * n : 8 * n + 40] for n in range(30)}, rows_per_shot)
    clips = [int(name) for name in kept()]
    assert {second for n in clips for second in range(8 * n, 8 * n + 40)} == set(range(272))
    assert len(clips) <= 10


@pytest.mark.parametrize("seed", range(8))
def test_random_cuts_of_a_loop_keep_every_second_that_was_selected(seed):
    chance = np.random.default_rng(seed)
    seconds = {f"{n:02}": (chance.integers(90) + np.arange(chance.integers(6, 40))) % 90 for n in range(24)}
    fill("store", "plain", {name: FILM[span] for name, span in seconds.items()})
    for selected in (list(seconds), list(seconds)[::2]):
        names = kept(ids=selected)
        assert names < set(selected)
        assert {at for name in names for at in seconds[name]} == {at for name in selected for at in seconds[name]}


def test_a_video_goes_if_several_hold_it_together_and_stays_for_one_second_of_its_own():
    both = np.vstack([FILM[10:20], FILM[110:120]])
    fill("training", "plain", {"a": FILM[:40], "b": FILM[100:140]})
    fill("store", "plain", {"both": both, "more": np.vstack([FILM[:20], FILM[200:201]])})
    assert kept(against="training") == {"more"}
    fill("store", "plain", {"a": FILM[:40], "b": FILM[100:140]})
    assert kept() == {"a", "b", "more"}


def test_imported_rows_are_copies_only_if_they_are_equal_and_change(caplog):
    black = np.tile(FILM[99], (9, 1))
    rows = {"a": FILM[:9], "a-again": FILM[:9], "a-alike": FILM[:9] + 0.1, "black": black, "black-too": black}
    for name, values in rows.items():
        np.save(f"v/{name}.npy", values)
    framebank.import_features("v", "store", "plain")
    assert kept() == rows.keys() - {"a-again"}
    assert "no file to compare: 4 of the ids: a, a-alike, black, black-too" in caplog.text


def test_forms_that_differ_in_one_digit_stay_and_copies_of_one_go():
    for amount in (1035, 1085, 1095):
        form(amount).save(f"v/{amount}.png")
    form(1035).save("v/coded.jpg", quality=60)
    form(1085, (465, 330)).save("v/0-small.png")
    shutil.copy("v/1095.png", "v/same.png")
    assert kept_of(images=True) == {"1035", "1085", "1095"}
    assert len(paired()) == 6


@pytest.mark.slow
def test_equal_files_are_found_among_many_look_alikes_without_decoding(monkeypatch):
    for number in range(30):
        form(number, (62, 44)).save(f"v/{number:02}.png")
    shutil.copy("v/17.png", "v/again.png")
    monkeypatch.setattr(confirming, "held_spans", lambda *_: None)
    assert kept_of(images=True) == {f"{number:02}" for number in range(30)}


@pytest.mark.slow
def test_slides_that_differ_for_one_second_stay_in_files_folders_and_archives():
    for name, amounts in {"a": [1, 2, 3, 4, 5, 6], "b": [1, 2, 3, 4, 8, 6]}.items():
        slides = [form(amount) for amount in amounts]
        paint = lambda number, _, slides=slides: np.asarray(slides[number // 2])  # noqa: E731
        write_video(f"v/{name}.mp4", 12, rate=2, size=(620, 440), paint=paint)
        os.makedirs(f"frames/{name}-frames")
        for number, slide in enumerate(slides):
            slide.save(f"frames/{name}-frames/{number}.png")
    write_video("b-coded.mp4", 12, rate=2, size=(620, 440), paint=paint, options={"crf": "27"})
    pack("v/more.zip", {"b-coded.mp4": Path("b-coded.mp4").read_bytes()})
    framebank.extract("frames", "store", model="colour", frame_folders=1)
    assert kept_of(["v/a.mp4", "v/b.mp4", "v/more.zip"]) == {"a", "b"}
    assert len(paired()) == 5


@needs_ffmpeg
@pytest.mark.parametrize(
    "edit",
    [
        "null",
        "scale=128:-2",
        "fps=6",
        "crop=iw*0.8:ih*0.8:iw*0.15:ih*0.05",
        "pad=iw:ih+32:0:16",
        "eq=brightness=0.04:contrast=1.15",
        "hue=s=0",
    ],
)
def test_an_edited_copy_of_footage_goes(edit):
    film("v/a.mp4")
    ffmpeg("-i", "v/a.mp4", "-vf", edit, "-crf", 27, "v/b.mp4")
    assert kept_of(model="colour", frames=1) == {"a"}
    assert paired() == {"a", "b"}


@pytest.mark.slow
@needs_ffmpeg
@pytest.mark.parametrize("edit", ["scale=128:-2", "crop=iw*0.8:ih*0.8", "hue=s=0"])
def test_the_copy_that_shows_more_stays_whatever_its_id(edit):
    film("v/z.mp4")
    for name in "ab":
        ffmpeg("-i", "v/z.mp4", "-vf", edit, "-crf", 20 + ord(name) % 4, f"v/{name}.mp4")
    assert kept_of(frames=1) == {"z"}


@pytest.mark.slow
def test_a_mark_in_a_corner_is_an_edit_and_other_words_are_not():
    film("v/marked.mp4", text="TV 7")
    film("v/marked-otherwise.mp4", text="News")
    film("v/subtitled.mp4", text="Hello there", place=(55, 88))
    assert kept_of(frames=1) == {"marked", "marked-otherwise", "subtitled"}
    film("v/plain.mp4")
    assert kept_of() == {"plain", "subtitled"}


@pytest.mark.slow
@pytest.mark.parametrize("shots", [None, "auto"])
def test_excerpts_are_lined_up_to_the_frame(shots):
    film("v/first.mp4", 0, 16)
    film("v/second.mp4", 12, 28)
    film("v/excerpt.mp4", 2.2, 11.2)
    film("v/across.mp4", 7, 21)
    film("v/beyond.mp4", 18, 30)
    assert kept_of(model="number", fps=5, shots=shots) == {"first", "second", "beyond"}


def test_clips_of_one_file_hold_each_other_only_where_they_overlap():
    write_video("v/camera.mp4", 200, paint=lambda _, size: np.full((size[1], size[0], 3), 90, np.uint8))
    Path("clips.csv").write_text(
        "path,id,start,end\n" + "".join(f"v/camera.mp4,{row}\n" for row in ("a,0,5", "b,0.2,5", "c,3,8", "d,12,17"))
    )
    assert kept_of("clips.csv") == {"a", "c", "d"}
    assert paired() == {"a", "b", "c", "d"}


def with_sound(path, sound, *options, pictures=("-f", "lavfi", "-i", "color=gray:s=64x48:r=5:d=4")):
    ffmpeg(*pictures, *(("-f", "lavfi", "-i", sound) if isinstance(sound, str) else ("-i", sound)), *options, path)


@pytest.mark.slow
@needs_ffmpeg
def test_one_picture_over_other_sound_is_no_copy(caplog):
    with_sound("v/low.mp4", "sine=440:d=4")
    with_sound("v/high.mp4", "sine=466:d=4")
    with_sound("v/low-then-high.mp4", "aevalsrc=0.12*sin(2*PI*t*(440+26*floor(t/3))):d=4")
    with_sound("v/mute.mp4", "sine=d=4", "-an")
    with_sound("v/mute-track.mp4", "anullsrc=d=4")
    with_sound("v/quieter.mkv", "sine=440:d=4", "-af", "volume=0.5", "-c:a", "libopus")
    assert kept_of() == {"low", "high", "low-then-high", "mute"}
    assert "unreadable" not in caplog.text


@pytest.mark.slow
@needs_ffmpeg
def test_sound_after_the_last_picture_and_further_tracks_count():
    with_sound("v/a.mp4", "sine=440:d=4")
    with_sound("v/b.mp4", "aevalsrc=0.12*sin(2*PI*t*(440+99*floor(t/6))):d=8")
    with_sound("v/c.mp4", "aevalsrc=0.12*sin(2*PI*t*(440+55*floor(t/6))):d=8")
    ffmpeg("-i", "v/b.mp4", "-f", "lavfi", "-i", "sine=900:d=4", "-map", 0, "-map", 1, "v/d.mp4")
    names = kept_of()
    assert names in ({"c", "d"}, {"b", "c", "d"})
    assert paired() == {"a", "b", "c", "d"}


@pytest.mark.slow
@needs_ffmpeg
def test_footage_with_sound_holds_its_muted_copy_and_not_a_dubbed_one():
    film("v/a-muted.mp4")
    for name, hertz in (("b", 300), ("c", 500)):
        with_sound(f"v/{name}.mp4", f"sine={hertz}:d=6", "-c:v", "copy", pictures=("-i", "v/a-muted.mp4"))
    assert kept_of() == {"b", "c"}


@pytest.mark.slow
@needs_ffmpeg
@needs_shared
def test_real_speech_and_music_are_told_apart_and_their_copies_go():
    speech = sorted((SHARED / "data/speech/librispeech-other").rglob("*.flac"))[:2]
    guitar = SHARED / "data/no-speech/other/guitar.mp3"
    for name, sound in zip("abc", [*speech, guitar], strict=True):
        with_sound(f"v/{name}.mp4", sound, "-t", 4)
        ffmpeg("-i", f"v/{name}.mp4", "-c:v", "copy", "-b:a", "48k", "-ar", 22050, f"v/{name}-coded.mp4")
    with_sound("v/voice-over.mp4", guitar, "-i", speech[0], "-filter_complex", "[1][2]amix", "-t", 4)
    assert kept_of() == {"a", "b", "c", "voice-over"}


@pytest.mark.slow
@needs_ffmpeg
@needs_shared
def test_a_fixed_camera_at_other_times_is_no_copy():
    camera = SHARED / "data/demo/people_one_by_one.mp4"
    for second in (0, 4, 60, 72, 88):
        ffmpeg("-ss", second, "-t", 2, "-i", camera, "-vf", "scale=384:-2", "-preset", "veryfast", f"v/{second}.mp4")
    ffmpeg("-i", "v/60.mp4", "-crf", 26, "v/coded.mp4")
    assert kept_of() == {"0", "4", "60", "72", "88"}
    assert len(paired()) == 6


@pytest.mark.slow
@pytest.mark.parametrize("spoil", [os.remove, lambda path: film(path, scene=1)], ids=["gone", "changed"])
def test_a_file_that_is_lost_holds_nothing_and_only_a_fingerprint_speaks_for_it(spoil, caplog):
    film("v/a.mp4")
    shutil.copy("v/a.mp4", "v/b.mp4")
    film("v/c.mkv")
    assert kept_of() == {"a"}
    spoil("v/a.mp4")
    assert kept() == {"b"}
    spoil("v/b.mp4")
    assert kept() == {"a", "c"}
    assert "gone, changed or unreadable: 2 of the ids: a, c" in caplog.text


def test_against_confirms_too_and_names_what_it_keeps(caplog):
    os.mkdir("archive")
    form(1).save("archive/one.png")
    form(1).save("v/one.jpg")
    form(2).save("v/two.png")
    framebank.extract("archive", "old", model="colour", images=True)
    framebank.extract("v", "store", model="colour", images=True)
    assert kept(against="old") == {"two"}
    assert "in no other video: 1 of the ids: two" in caplog.text
    assert kept(against="store", ids=["two"]) == {"two"}
    assert kept(against="old", drop_shared=True) == set()


@pytest.mark.slow
def test_only_its_own_list_is_replaced():
    film("v/a.mp4")
    film("v/b.mp4", scene=1)
    assert kept_of() == {"a", "b"}
    Path("notes.txt").write_text("a\nwatch again\n")
    Path("ranked.txt").write_text("b\na\n")
    for name, ids in (("v/a.mp4", None), ("notes.txt", None), ("ranked.txt", None), ("keep.txt", "./keep.txt")):
        before = Path(name).read_bytes()
        with pytest.raises(FramebankError, match="choose another name"):
            framebank.duplicates("store", keep=name, ids=ids)
        assert Path(name).read_bytes() == before
    framebank.remove("store", ["a"])
    framebank.compact("store")
    framebank.duplicates("store", keep="keep.txt")
    assert read_ids("keep.txt") == {"b"}
