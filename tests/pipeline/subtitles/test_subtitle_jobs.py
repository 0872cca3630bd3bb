import os
import shutil
import wave
from pathlib import Path

import pytest
from PIL import Image

import framebank
from framebank.errors import UsageError
from framebank.pipeline.remote import objects
from framebank.pipeline.sources.source import Source
from framebank.pipeline.store.store import Store
from framebank.pipeline.store.transcripts import Transcripts
from framebank.pipeline.worker import subtitle_feed
from tests.archives import counts, errors, pack, private_cache  # noqa: F401
from tests.buckets import upload
from tests.pipeline.subtitles.test_subtitle_files import DATA, srt
from tests.videos import ffmpeg, needs_ffmpeg, needs_shared, write_video

pytestmark = pytest.mark.usefixtures("in_process", "here", "private_cache")


def extract(sources="v", store="store", **options):
    return framebank.extract(sources, store, **{"text": "subtitles", "device": "cpu"} | options)


def records(store="store"):
    return {transcript.video: transcript.records for transcript in Transcripts(Store(store)).of()}


def words(store="store"):
    return {video: sorted(record.text for record in found) for video, found in records(store).items()}


def lay_out(videos, sidecars=(), folder="v"):
    """Each sidecar has one cue, which says the file's name."""
    for number, name in enumerate(videos):
        write_video(f"{folder}/{name}", 6, rate=1, first=number)
    for name in sidecars:
        Path(folder, name).write_text(srt(name))


def shards(store="store"):
    return set(Path(store).glob("subtitles*/*.h5"))


OWN = {
    "x": ["x-fr.srt", "x.DE.SRT", "x.English.srt", "x.eng.forced.srt", "x.mp4.srt", "x.pt-BR.vtt", "x.srt", "x_en.srt"],
    "x.2": ["x.2.en.srt", "x.2.srt"],
    "x_2": ["x_2.srt"],
    "x_de": ["x_de.en.srt", "x_de.srt"],
    "xy": [],
}
ORPHANS = ["x.3.srt", "x_3.en.srt", "x_en_2.srt", "xen.srt", "x.mkv.srt", "y.srt"]


@pytest.mark.parametrize("place", ["folder", "named", "manifest", "a.zip", "a.tar", "bucket", "objects"])
def test_each_video_gets_its_own_sidecars(place, request):
    lay_out([f"{video}.mp4" for video in OWN], [*ORPHANS, *(name for names in OWN.values() for name in names)])
    folder = upload("v", f"{request.getfixturevalue('s3')}/v") if place in ("bucket", "objects") else "v"
    paths = [f"{folder}/{video}.mp4" for video in OWN]
    Path("list.csv").write_text("\n".join(["path", *paths]))
    sources = {"folder": "v", "named": paths, "manifest": "list.csv", "bucket": folder, "objects": paths}.get(place)
    sources = sources or pack(place, {path.name: path.read_bytes() for path in Path("v").iterdir()})
    report = extract(sources)
    assert words() == OWN
    assert report.passed_over == ({} if place in ("named", "manifest", "objects") else {".srt": len(ORPHANS)})
    assert {record.track: record.language for record in records()["x"]} == {
        **{"-fr.srt": "fr", "DE.SRT": "de", "English.srt": "en", "eng.forced.srt": "en"},
        **{"mp4.srt": "", "pt-BR.vtt": "pt-BR", "srt": "", "_en.srt": "en"},
    }
    before = shards()
    assert counts(extract(sources)) == counts(extract(None)) == {"unchanged": len(OWN)}
    assert before and shards() == before


def test_a_dry_run_counts_new_and_edited_subtitles():
    lay_out(["a.mp4", "b.mp4"], ["a.srt"])
    assert extract(dry_run=True).to_extract == 2
    extract()
    Path("v/a.srt").write_text(srt("edited!"))
    assert extract(dry_run=True).to_extract == 1
    assert words()["a"] == ["a.srt"]


def test_a_sample_of_a_webdataset_has_its_fields():
    lay_out(["a.mp4", "b.mp4"])
    videos = {f"{key}.video.mp4": Path(f"v/{key}.mp4").read_bytes() for key in "ab"}
    extract(pack("s.tar", videos | {"a.en.srt": srt("of a"), "b.speech.vtt": srt("of b")}))
    assert words() == {"a": ["of a"], "b": ["of b"]}


def test_a_changed_sidecar_is_read_again_and_nothing_else_is(monkeypatch):
    lay_out(["a.mp4", "b.mp4"], ["a.srt", "b.srt"])
    extract(model="number")
    embeddings = Store("store").feature().generations.tolist()
    for change, expected in [
        (lambda: Path("v/a.srt").write_text(srt("edited!")), [("edited!", "")]),
        (lambda: Path("v/a.fr.srt").write_text(srt("", "added")), [("edited!", ""), ("added", "fr")]),
        (lambda: os.rename("v/a.fr.srt", "v/a.it.srt"), [("edited!", ""), ("added", "it")]),
        (lambda: [os.remove(f"v/{name}") for name in ("a.srt", "a.it.srt")], []),
    ]:
        change()
        assert counts(extract(None, text=None)) == {"extracted": 1, "unchanged": 1}
        assert [(record.text, record.language) for record in records()["a"]] == expected
    assert Store("store").feature().generations.tolist() == embeddings

    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(str(path)) or listdir(path))
    assert counts(extract(text=None)) == {"unchanged": 2}
    assert listed.count(f"{Path('v').absolute()}/") == 1


def test_a_refused_sidecar_costs_only_its_own_words():
    lay_out(["a.mp4", "b.mp4"], ["a.srt"])
    Path("v/b.fr.srt").write_bytes(srt("café").encode("cp1252"))
    for _ in range(2):
        assert "b.fr.srt: it is not UTF-8" in errors(extract(model="number"))["b.mp4"]
    assert Store("store").feature().ids == ["a", "b"]
    assert counts(extract(subtitle_encoding="cp1251")) == {"extracted": 1, "unchanged": 1}
    assert words()["b"] == ["cafй"]
    assert counts(extract(subtitle_encoding="windows-1252")) == {"extracted": 1, "unchanged": 1}
    assert counts(extract()) == {"unchanged": 2}
    Path("v/b.fr.srt").write_bytes(srt("café", "").encode("cp1252"))
    assert counts(extract()) == {"extracted": 1, "unchanged": 1}

    Path("v/a.srt").write_text("1\n00:00 -> soon\n")
    assert "a.srt: line 2" in errors(extract(None))["a.mp4"]
    assert words() == {"a": ["a.srt"], "b": ["café"]}
    Path("v/a.srt").write_text(srt("mended"))
    assert counts(extract()) == {"extracted": 1, "unchanged": 1}
    assert not any(feature.failures() for feature in Store("store").all_features)


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_refused_before_any_work(name):
    lay_out(["a.mp4"])
    with pytest.raises(UsageError, match="encoding"):
        extract(subtitle_encoding=name)


def test_a_file_past_the_limit_is_not_read():
    lay_out(["a.mp4"], ["a.srt"])
    os.truncate("v/a.srt", subtitle_feed.MAX_SUBTITLE_BYTES + 1)
    assert "a.srt: it is larger than 32 MiB" in errors(extract())["a.mp4"]


def test_subtitles_stay_through_moves_and_upkeep():
    lay_out(["a.mp4"], ["a.en.srt"])
    extract()
    os.rename("v", "w")
    assert not extract(None).failed
    assert counts(extract("w")) == {"moved": 1}
    os.rename("w", "z")
    framebank.relocate("w", "z", "store")
    framebank.copy("store", "other")
    framebank.compact("store")
    for store in ("store", "other"):
        assert counts(extract(None, store)) == {"unchanged": 1}
        assert words(store) == {"a": ["a.en.srt"]}
    Path("copy").mkdir()
    shutil.copy("z/a.mp4", "copy")
    extract("copy")
    assert words() == {"a": ["a.en.srt"]}


def test_rows_stay_while_their_folder_cannot_be_listed(monkeypatch, caplog):
    lay_out(["a.mp4"], ["a.srt"])
    extract()
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listdir("/dev/null" if str(path).endswith("/v/") else path))
    assert counts(extract(None)) == {"unchanged": 1}
    assert words() == {"a": ["a.srt"]}
    assert "cannot be listed" in caplog.text


@pytest.mark.slow
def test_a_buckets_listing_is_used_again(proxy, s3, monkeypatch):
    monkeypatch.setattr(objects, "KEYS_PER_PAGE", 5)
    lay_out([f"{n}.mp4" for n in range(4)], [f"{n}{ending}" for n in range(4) for ending in (".srt", "_en.srt")])
    folder = upload("v", f"{s3}/v")
    extract(folder, model="number")
    extract(folder, "plain", model="number", text=None)
    assert words() == {str(n): [f"{n}.srt", f"{n}_en.srt"] for n in range(4)}
    requests = []
    for store in ("store", "plain"):
        proxy.requests.clear()
        assert counts(extract(folder, store, text=None)) == {"unchanged": 4}
        requests.append(len(proxy.requests))
    assert requests[0] == requests[1]
    objects.write(f"{folder}/2_en.srt", srt("edited").encode())
    assert counts(extract(folder)) == {"extracted": 1, "unchanged": 3}


def test_nothing_is_asked_for_beside_a_web_url(web):
    lay_out(["a.mp4"], ["a.srt"], web.folder)
    extract(f"{web.url}/a.mp4")
    assert words() == {"a": []}
    assert {request.path for request in web.requests} == {"/a.mp4"}


def test_a_clip_gets_the_cues_within_it():
    lay_out(["a.mp4"])
    Path("v/a.srt").write_text(srt("one", "two", "three"))
    Path("list.csv").write_text("path,id,start,end\nv/a.mp4,early,0,2\nv/a.mp4,late,3,6\n")
    extract("list.csv")
    found = {video: [record[:3] for record in cues] for video, cues in records().items()}
    assert found == {"early": [(0, 2, "one")], "late": [(3, 4, "two"), (4, 6, "three")]}


def test_what_is_left_out_is_named(caplog):
    lay_out(["a.mp4"], ["a.chapters.vtt", "a.sub"])
    Path("v/a.en.srt").write_text(srt("in", "in too", "still in", "after the end"))
    Path("v/a.fr.vtt").write_text("WEBVTT\n")
    assert not extract().failed
    assert words() == {"a": ["in", "in too", "still in"]}
    for note in ("chapters, and not speech", "a.sub is not read", "1 of the 4 cues", "'fr.vtt' have no cue"):
        assert note in caplog.text


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "copy"), ("a.mkv", "ass"), ("a.mkv", "webvtt"), ("a.mp4", "mov_text")]
)
def test_tracks_in_the_file_are_on_its_clock(name, codec):
    lay_out(["in.mp4"], folder="parts")
    Path("parts/fr.srt").write_text(srt("", "<i>déjà</i>\nvu, x < y", "fin"))
    Path("parts/en.srt").write_text(srt("start"))
    Path("v").mkdir()
    tracks = ["-map", "0", "-map", "1", "-map", "2", "-c:v", "copy", "-c:s", codec, "-metadata:s:s:0", "language=fre"]
    offset = ["-output_ts_offset", "100"] * name.endswith("mkv")
    ffmpeg("-i", "parts/in.mp4", "-i", "parts/fr.srt", "-i", "parts/en.srt", *tracks, *offset, f"v/{name}")
    expected = [(0, 2, "start", ""), (2, 4, "déjà vu, x < y", "fr"), (4, 6, "fin", "fr")]
    extract()
    assert [(*record[:3], record.language) for record in records()["a"]] == expected
    assert [record.track for record in records()["a"]] == ["#2", "#1", "#1"]
    shutil.copy("parts/fr.srt", "v/a.srt")
    assert extract().extracted == 1
    assert [(*record[:3], record.language) for record in records()["a"]] == expected


@needs_ffmpeg
def test_closed_captions_are_shown_from_one_command_to_the_next():
    lay_out(["in.mp4"], folder="parts")
    # Load "Hi" or "Yo" out of sight, show it, and at last erase it.
    lines = ["00:00:01:00\t9420 9470 c8e9 942f", "00:00:03:00\t9420 94ae 9470 d9ef 942f", "00:00:05:00\t942c"]
    Path("parts/a.scc").write_text("\n\n".join(["Scenarist_SCC V1.0", *lines, ""]))
    ffmpeg("-i", "parts/in.mp4", "-i", "parts/a.scc", "-map", "0", "-map", "1", "-c", "copy", "a.mov")
    extract("a.mov")
    assert [(round(start), round(end), text) for start, end, text, *_ in records()["a"]] == [(1, 3, "Hi"), (3, 5, "Yo")]


@needs_ffmpeg
def test_a_clip_of_a_remote_file_gets_its_cues(web, monkeypatch):
    monkeypatch.setattr(Source, "is_large", lambda self, size: True)
    write_video("in.mp4", 300, rate=1, options={"g": "10"})
    Path("a.srt").write_text(srt(*(f"cue {n}" for n in range(30)), seconds=10))
    ffmpeg("-i", "in.mp4", "-i", "a.srt", "-c", "copy", web.folder / "a.mkv")
    Path("list.csv").write_text(f"path,id,start,end\n{web.url}/a.mkv,a,155,170\n")
    extract("list.csv")
    assert [record[:3] for record in records()["a"]] == [(155, 160, "cue 15"), (160, 170, "cue 16")]


def test_a_sound_file_has_sidecars_and_a_thumbnail_has_none():
    lay_out(["a.mp4"], ["a.srt"])
    Image.new("RGB", (8, 8)).save("v/a.jpg")
    Path("v/b.srt").write_text(srt("heard"))
    with wave.open("v/b.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(48_000))
    extract(images=True)
    assert words() == {"a": ["a.srt"], "a.jpg": [], "b": ["heard"]}


@pytest.mark.slow
def test_the_command_names_a_refused_file_and_what_it_passes_over(command):
    lay_out(["a.mp4", "b.mp4"], ["a.smi"])
    Path("v/b.srt").write_bytes(srt("café").encode("cp1252"))
    said = command("extract", "v", "--store", "store", "--text", "subtitles", "--workers", 1, status=3).stderr
    assert "b.srt: it is not UTF-8; give its encoding, as in --subtitle-encoding" in said
    assert "a.smi is not read" in said


@needs_shared
@pytest.mark.slow
def test_each_real_file_gives_cues_or_is_named_with_the_cause(caplog):
    paths = {f"{n}": path for n, path in enumerate(sorted(DATA.rglob("*.*"))) if path.suffix not in (".md", ".mkv")}
    for video, path in paths.items():
        write_video(f"v/{video}.mp4", first=int(video), times=[0, 10_000_000])
        shutil.copy(path, f"v/{video}{'.meta' * path.stem.endswith('_meta')}{path.suffix}")
    shutil.copy(DATA / "popeye_p2_vobsub.mkv", "v")
    refused, found = errors(extract()), words()
    assert {paths[Path(name).stem].name: "not UTF-8" in cause for name, cause in refused.items()} == {
        "windows-1252.srt": True
    }
    assert "pictures (dvd_subtitle)" in caplog.text
    causes = {}
    for video, path in paths.items():
        if found.get(video) == []:
            (note,) = (line for line in caplog.messages if f"/v/{video}.mp4:" in line)
            causes[path.name] = next(cause for cause in ("not speech", "not read", "no cue") if cause in note)
    assert causes == {
        **dict.fromkeys(("paulallen_meta.vtt", "wwa_chapters_en.vtt", "8. Chapters.vtt"), "not speech"),
        **dict.fromkeys(("example-in.ttml", "test.ttml", "test.smi", "test.sub", "sample.sbv"), "not read"),
        **dict.fromkeys(("no_captions.vtt", "subtitle_with_attached_images_aegisub.ass"), "no cue"),
    }
    by_name = {path.name: len(found.get(video, ())) for video, path in paths.items()}
    assert [by_name[name] for name in ("utf-8.srt", "netflix_chicas_del_cable.vtt", "capability_tester.srt")] == [
        *(1332, 865, 37)
    ]
