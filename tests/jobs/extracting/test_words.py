"""`extract` with `text`: which steps a job runs, sound files, and steps that fail apart.

A step that names notes stands in for speech, so that the right records and their times are known.
"""

import logging
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from tone_step import Tones

import framebank
from framebank.errors import FramebankError, UsageError
from framebank.jobs.runners import hardware
from framebank.pipeline.steps import transcribing
from framebank.pipeline.store.spec import FeatureSpec, Sampling
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.transcripts import Transcripts
from framebank.pipeline.worker import thread_lane
from tests.buckets import upload
from tests.fake_cuda import fake_cuda  # noqa: F401
from tests.pipeline.decode.fake_nvdec import fake_nvdec  # noqa: F401
from tests.sounds import write_tune
from tests.videos import ffmpeg, write_video

pytestmark = pytest.mark.usefixtures("in_process", "here")

TUNE = [("do", 0.5, 1.5), ("sol", 5, 6)]
SRT = "1\n00:00:01,000 --> 00:00:02,000\nGrüße\n"


@dataclass(frozen=True)
class Notes(Tones):
    model: str
    language: str | None
    precision: str = "auto"

    @classmethod
    def of(cls, model, language, precision):
        return cls(model or "default", language, precision)

    @classmethod
    def following(cls, label):
        return cls(label.hints["weights"], label.hints["language"] or None)

    @property
    def spec(self):
        name = f"{self.model}+{self.language}" if self.language else self.model
        return FeatureSpec(name, "", Sampling("fps", 0.25), step="speech", row_type="records")

    def label(self):
        return Label(self.spec, {"weights": self.model, "language": self.language or ""})

    def needs_picture(self):
        return False


@pytest.fixture(autouse=True)
def notes(monkeypatch):
    monkeypatch.setattr(transcribing, "Transcribing", Notes)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    video = write_tune(folder / "tune.mkv", TUNE, 7)
    other = write_tune(folder / "other.mkv", [("la", 2, 3)], 4)
    ffmpeg("-i", video, "-vn", folder / "tune.mp3", "-vn", "-c:a", "aac", folder / "sound.mp4")
    ffmpeg("-i", other, "-vn", folder / "other.mp3", "-vn", folder / "other.ogg")
    return folder


@pytest.fixture
def put(made):
    def copy(name, to=None):
        (path := Path("in", to or name)).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(made / name, path)

    return copy


def extract(sources="in", **options):
    return framebank.extract(sources, "store", device="cpu", **options)


def heard(kind="speech"):
    """By video, each long note with the half second that it begins at."""
    transcripts = Transcripts(Store("store")).of(kinds=[kind])
    return {
        t.video: [(r.text, round(2 * r.start) / 2) for r in t.records if r.end - r.start > 0.3] for t in transcripts
    }


def counting_model():
    """By video, the speech model whose rows readers see."""
    folders = Transcripts(Store("store")).folders
    return {video: f.feature.spec.model for f in folders for video in f.feature.ids_of(f.numbers)}


def failures():
    return sorted((f.spec.step, entry.identity.id) for f in Store("store").all_features for entry in f.failures())


NOTES = [("do", 0.5), ("sol", 5)]


def test_words_alone_embed_nothing_and_a_bare_job_keeps_them_up_to_date(put):
    put("tune.mkv")
    report = extract(text="Speech, subtitles")
    assert "nothing is embedded" in report.summary()
    assert 6.9 < report.video_seconds < 7.1
    put("other.mkv")
    assert extract().added_ids == ["other"]
    assert heard() == {"tune": NOTES, "other": [("la", 2)]}
    assert heard("subtitles") == {"tune": [], "other": []}
    assert not Store("store").features


@pytest.mark.parametrize(
    "options",
    [{"language": "de"}, {"speech_model": "x", "text": "subtitles"}, {"subtitle_encoding": "cp1252", "text": "speech"}],
)
def test_an_option_without_its_kind_is_refused_before_a_store_is_made(put, options):
    put("tune.mkv")
    with pytest.raises(UsageError, match="needs text="):
        extract(**options)
    assert not Path("store").exists()


def test_a_language_is_followed_where_all_stored_speech_has_it(put, caplog):
    caplog.set_level(logging.INFO, "framebank")
    extract(put("tune.mp3"), text="speech", speech_model="small", language="de")
    put("other.mp3")
    extract()
    assert counting_model() == {"tune": "small+de", "other": "small+de"}
    assert "'de', as all that is stored" in caplog.text


def test_a_video_goes_from_all_folders_of_a_kind_and_stays_away(put):
    put("tune.mkv"), put("other.mkv")
    extract(model="number", text="speech", speech_model="small")
    extract(speech_model="large", ids=["tune"])
    assert framebank.remove("store", ["other"], model="speech").ids == ["other"]
    newest = next(name for name in Store("store").all_labels if "large" in name)
    framebank.remove("store", ["tune"], model=newest)
    assert (extract().extracted, counting_model()) == (0, {})
    assert {removal["removed_from"] for removal in framebank.list_videos("store", removed=True)} == {"speech"}
    assert extract(restore=True).extracted == 2
    assert counting_model().keys() == {"tune", "other"}
    framebank.remove("store", model="speech", all=True)
    assert not Store("store").of_kind("speech")


def test_words_that_a_killed_job_had_not_begun_to_store_are_followed(put):
    put("tune.mkv")
    extract(model="number", text="speech", ids=[])
    extract(model="number")
    assert extract().extracted == 1
    assert heard() == {"tune": NOTES}


def test_a_store_with_sound_files_follows_their_moves_and_takes_new_ones(put):
    put("tune.mkv"), put("other.mp3", "pod.mp3")
    extract(text="speech"), extract(model="number")
    Path("in/pod.mp3").rename("in/pod-2027.mp3"), put("other.ogg", "new.ogg")
    report = extract()
    assert (report.moved_ids, report.added_ids, report.failed) == (["pod"], ["new"], 0)
    assert framebank.remove("store", missing=True) == 0
    assert (heard().keys(), Store("store").feature().ids) == ({"tune", "pod", "new"}, ["tune"])
    assert extract().unchanged == 3


def test_speech_follows_what_was_used_last_and_a_named_model_counts(put):
    first, second = put("tune.mp3"), put("other.mp3")
    extract(first, text="speech", speech_model="small")
    extract(second, text="speech", speech_model="large", language="de")
    put("other.ogg", "third.ogg")
    assert extract(text="speech").added_ids == ["third"]
    assert counting_model() == {"tune": "small", "other": "large+de", "third": "large"}

    assert extract(first, language="AUTO").extracted == 1
    assert counting_model()["tune"] == "large"
    assert extract(first, speech_model="small").replaced_ids == ["tune"]
    assert counting_model()["tune"] == "small"
    assert extract(first, speech_model="small").extracted == extract(None).extracted == 0


def test_sound_files_are_taken_only_where_no_step_needs_a_picture(put):
    put("tune.mkv"), put("other.mp3", "tune.mp3"), put("other.ogg", "a/b.ogg")
    report = extract(model="number", text="speech")
    assert (report.added_ids, report.passed_over) == (["tune"], {".mp3": 1, ".ogg": 1})
    assert "takes sound files" in report.summary()
    with pytest.raises(FramebankError, match=r"no videos found.*takes sound files"):
        extract("in/a", model="number")

    (refused,) = extract(named := put("sound.mp4"), model="number", text="speech").failures
    assert "takes sound files" in refused["error"]
    assert (failures(), [*heard()]) == ([("embedding", "sound"), ("speech", "sound")], ["tune"])
    extract(text="speech")
    assert heard() == {"tune": NOTES, "sound": NOTES, "tune.mp3": [("la", 2)], "a/b": [("la", 2)]}
    assert (failures(), extract(named, model="number").unchanged) == ([], 1)


def test_sound_files_are_found_in_globs_manifests_and_archives(put):
    with tarfile.open("sounds.tar", "w") as archive:
        archive.add(put("other.ogg"), "packed.ogg")
    Path("list.txt").write_text(f"{put('other.mp3', 'a b.mp3')} 3\n")
    put("tune.mp3", "deep/globbed.MP3")
    assert not extract(["sounds.tar", "list.txt", "in/deep/*"], text="speech").failed
    assert heard() == {"packed": [("la", 2)], "a b": [("la", 2)], "globbed": NOTES}
    report = extract("sounds.tar", model="number", text="speech")
    assert (report.unchanged, report.failed) == (1, 0)


def test_sound_files_are_heard_in_buckets_and_at_urls(put, s3, web):
    put("other.ogg"), shutil.copy(put("tune.mp3"), web.folder / "web.mp3")
    assert not extract([upload("in", f"{s3}/sounds"), f"{web.url}/web.mp3"], text=["speech", "subtitles"]).failed
    assert heard() == {"other": [("la", 2)], "tune": NOTES, "web": NOTES}
    report = extract(f"{s3}/sounds", model="number", text="speech")
    assert (report.unchanged, report.to_extract) == (2, 0)


@pytest.mark.slow
@pytest.mark.usefixtures("fake_cuda", "fake_nvdec")
def test_the_lanes_beside_a_gpu_take_sound_files_and_subtitles(put):
    put("tune.mp3"), put("other.mkv"), Path("in/tune.srt").write_text(SRT)
    report = framebank.extract("in", "store", text=["speech", "subtitles"], device="cuda:0")
    assert (report.failed, report.cpu_fallbacks, report.passed_over) == (0, {}, {})
    assert (heard(), heard("subtitles")["tune"]) == ({"tune": NOTES, "other": [("la", 2)]}, [("Grüße", 1)])


@pytest.mark.parametrize("sources", ["in", None])
def test_a_stored_sound_file_is_left_alone_by_steps_of_pictures_until_it_changes(put, monkeypatch, sources):
    put("tune.mp3"), put("sound.mp4"), put("other.mkv")
    extract(text="speech")
    assert extract(sources, model="number").added_ids == ["other"]
    with monkeypatch.context() as patch:
        patch.delattr(thread_lane, "open_video"), patch.delattr(thread_lane, "open_media")
        report = extract(sources)
    assert (report.unchanged, report.to_extract) == (3, 0)

    put("other.mp3", "tune.mp3"), put("other.ogg", "sound.mp4")
    assert sorted(extract(sources).replaced_ids) == ["sound", "tune"]
    assert heard()["tune"] == heard()["sound"] == [("la", 2)]
    put("tune.mkv", "sound.mp4")
    extract(sources)
    assert (Store("store").feature().ids, heard()["sound"], failures()) == (["other", "sound"], NOTES, [])


def test_rows_cover_the_sound_of_a_still_frame_within_a_clip(made):
    ffmpeg("-i", made / "tune.mkv", "-vf", "trim=end_frame=1", "-c:a", "copy", "still.mkv")
    extract("still.mkv", model="number", text="speech")
    durations = {float(feature.entries["duration"][0]) for feature in Store("store").content_features}
    assert (heard(), durations) == ({"still": NOTES}, {0.2})
    Path("clips.csv").write_text(f"path,id,start,end\nstill.mkv,late,4,6.5\n{made}/tune.mp3,early,0,3\n")
    extract("clips.csv", text="speech")
    assert (heard()["late"], heard()["early"]) == (NOTES[1:], NOTES[:1])


@pytest.mark.parametrize("options", [{}, {"model": "number"}, {"model": "number", "shots": "auto"}])
def test_a_long_file_is_shared_among_lanes(monkeypatch, options):
    monkeypatch.setattr("framebank.pipeline.worker.pieces.MIN_SOUND_SECONDS", 8)
    write_tune("in/long.mkv", tune := [("do", 1, 2), ("mi", 21, 22), ("la", 37, 38)], 40)
    pieces, run = [], thread_lane.ThreadLane.run
    monkeypatch.setattr(thread_lane.ThreadLane, "run", lambda s, task, f: pieces.append(task.piece) or run(s, task, f))
    report = extract(text=["speech", "subtitles"], **options)
    assert sum(piece is not None for piece in pieces) > 1
    assert (heard()["long"], heard("subtitles")) == ([note[:2] for note in tune], {"long": []})
    assert (report.extracted, round(report.video_seconds)) == (1, 40)
    assert [feature.spec.shots for feature in Store("store").features] == ["shots" in options] * bool(options)


def test_the_pieces_of_a_sound_file_keep_its_clock(monkeypatch):
    monkeypatch.setattr("framebank.pipeline.worker.pieces.MIN_SOUND_SECONDS", 8)
    ffmpeg("-i", write_tune("long.mkv", [("do", 1, 2), ("la", 29, 30)], 32, channels=1), "-q:a", 7, "long.mp3")
    opened, open_media = [], thread_lane.open_media
    monkeypatch.setattr(thread_lane, "open_media", lambda *given: opened.append(given) or open_media(*given))
    extract("long.mp3", text="speech")
    (transcript,) = Transcripts(Store("store")).of()
    assert len(opened) > 2
    assert [record[:3] for record in transcript.records] == [(1, 2, "do"), (29, 30, "la")]


def test_refused_subtitles_cost_no_other_step(put):
    put("tune.mkv")
    Path("in/tune.srt").write_bytes(SRT.encode("cp1252"))
    report = extract(model="number", text=["speech", "subtitles"])
    assert (report.added_ids, report.failed, report.failures[0]["steps"]) == (["tune"], 1, ["subtitles"])
    assert (failures(), heard(), Store("store").feature().ids) == ([("subtitles", "tune")], {"tune": NOTES}, ["tune"])
    assert extract(subtitle_encoding="cp1252").rows == 1
    assert (failures(), heard("subtitles")) == ([], {"tune": [("Grüße", 1)]})


@pytest.mark.parametrize("shots", [None, "auto"])
def test_pictures_that_cannot_be_decoded_do_not_cost_the_speech(shots):
    whole = write_tune("whole.mkv", TUNE, 60)
    ffmpeg("-i", whole, "-c", "copy", "-bsf:v", "noise=amount=1", "damaged.mkv")
    report = extract("damaged.mkv", model="number", text="speech", shots=shots)
    assert (report.extracted, report.failed, heard()) == (1, 1, {"damaged": NOTES})
    assert {step for step, _ in failures()} - {"shots"} == {"embedding"}


def test_a_file_that_no_step_can_read_is_one_failure():
    write_video("in/good.mp4"), Path("in/empty.mp3").touch()
    report = extract(text=["speech", "subtitles"])
    assert [(failure["id"], failure["error"]) for failure in report.failures] == [("empty", "the file is empty")]
    assert (report.added_ids, failures()) == (["good"], [("speech", "empty"), ("subtitles", "empty")])


def test_a_dry_run_forecasts_the_rows_and_the_hours_of_sound_files():
    Path("in").mkdir()
    ffmpeg("-f", "lavfi", "-i", "sine=440:r=8000:d=90", "in/long.wav")
    forecast = extract(text=["speech", "subtitles"], dry_run=True).forecast
    assert not Path("store").exists()
    assert (forecast.new, forecast.hours, forecast.rows) == (1, 0.025, extract(text=["speech", "subtitles"]).rows)


def test_a_job_file_with_only_text_brings_the_store_up_to_date(monkeypatch):
    commands = []
    monkeypatch.setattr("framebank.jobs.job_file.run_command", lambda words, _: commands.append(words) or 1)
    Path("job.yaml").write_text("store: s\ntext: [speech, screen]\nlanguage: no\n")
    framebank.run("job.yaml")
    assert commands == [["extract", "--store=s", "--text=speech", "--text=screen", "--language=no", "--"]]


@pytest.mark.parametrize("memory", [1, 4, 7, 12, 100])
def test_workers_and_their_lanes_fit_in_memory(memory):
    slots = hardware.slots("cpu", 8, memory, bytes_per_worker=3, workers=None, bytes_per_lane=1)
    lanes = sum(slot.cores for slot in slots)
    assert 2 * len(slots) + lanes <= max(memory, 3)
    assert lanes == max(1, min(8, memory - 2))


@pytest.mark.weights
def test_a_speech_model_is_listed_and_pulled():
    assert [model["level"] for model in framebank.models()].count("speech") == 1
    (files,) = framebank.pull("hf:openai/whisper-tiny").values()
    assert {"model.safetensors", "config.json"} < {path.name for path in files}


def test_a_named_sound_files_refusal_is_forgotten_by_every_step_once_it_is_heard(put):
    sound = put("tune.mp3")
    assert extract(sound, model="number", text=["speech", "subtitles"]).failed == 1
    extract(sound, text="speech")
    assert (failures(), heard()) == ([], {"tune": NOTES})


@pytest.mark.parametrize("model", ["speech", "hf:openai/whisper-base"])
def test_words_that_are_named_as_a_model_get_advice(put, model):
    put("tune.mkv")
    with pytest.raises(UsageError, match="give text='speech'"):
        extract(model=model)
