"""The step of speech, mostly with a stand-in recogniser that hears numbers."""

import functools
import itertools
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from counting_step import RATE, ROW_SECONDS, WORD_SECONDS, Counter, Counting, counting
from PIL import Image

import framebank
from benchmarks.speech import Heard, begins_alike, has_language, share_of_utterances, word_error
from benchmarks.spoken_videos import Utterance, recordings, samples_of, spoken_sound
from framebank.errors import FramebankError, UsageError
from framebank.pipeline.speech.timing import LONGEST_SECONDS
from framebank.pipeline.steps.transcribing import Transcribing
from framebank.pipeline.store.store import Label, Store
from framebank.pipeline.store.transcripts import Transcripts
from framebank.pipeline.worker import pieces, thread_lane
from tests.fake_cuda import fake_cuda  # noqa: F401
from tests.jobs.watching import wait_until
from tests.videos import SHARED, ffmpeg, needs_ffmpeg, needs_shared, write_video

pytestmark = [pytest.mark.usefixtures("in_process", "here"), needs_ffmpeg, needs_shared]

TINY = "hf:openai/whisper-tiny"
# A phrase crosses the first edge, speech without pauses the second, and a phrase runs into a last row of 3 s.
PHRASES = [(1, 6), (6, 8), (20, 4), (37, 12), (47, 6), *((62.2 + 4.25 * number, 8) for number in range(10)), (117, 10)]
SECONDS = 3 * ROW_SECONDS + 3


@functools.cache
def counted(phrases=tuple(PHRASES), seconds=SECONDS):
    voices = [samples_of(SHARED / "data/speech" / recording.file) for recording in recordings("librispeech")[10:19]]
    return counting(np.concatenate(voices), phrases, seconds)


def write_spoken(path, sound, delay=0, codec="pcm_s16le"):
    sound.tofile("sound.raw")
    pictures = ["-f", "lavfi", "-i", f"color=red:s=32x32:r=1:d={delay + len(sound) / RATE}"]
    ffmpeg(*pictures, "-itsoffset", delay, "-f", "f32le", "-ar", RATE, "-i", "sound.raw", "-g", 5, "-c:a", codec, path)


def records_in(store):
    assert framebank.verify(store).problems == []
    return {transcript.video: transcript.records for transcript in Transcripts(Store(store)).of()}


def heard(source, store="store", step=None, **options):
    assert framebank.extract(source, store, steps=[step or Counting()], **options).failures == []
    return records_in(store)


def assert_heard(records, words, delay=0):
    """Each word is there once and whole, in a short record that begins with its first word and ends with its last."""
    assert [word.rstrip(".") for record in records for word in record.text.split()] == [word for word, _ in words]
    starts = iter(at + delay for _, at in words)
    for record in records:
        times = list(itertools.islice(starts, len(record.text.split())))
        assert (record.start, record.end) == pytest.approx((times[0], times[-1] + WORD_SECONDS), abs=0.7)
        assert max(np.diff(times), default=0) < 1
        assert record.end - record.start <= LONGEST_SECONDS


def test_pieces_store_what_one_task_does_and_no_word_is_cut_at_an_edge(monkeypatch):
    sound, words = counted()
    write_spoken("v.mkv", sound)
    monkeypatch.setattr(pieces, "MIN_SOUND_SECONDS", 1)
    tasks, run = [], thread_lane.ThreadLane.run
    monkeypatch.setattr(thread_lane.ThreadLane, "run", lambda *given: tasks.append(given[1]) or run(*given))
    in_pieces = heard("v.mkv", "pieces")
    assert sum(task.piece is not None for task in tasks) > 1
    assert_heard(in_pieces["v"], words)
    assert any(record.start < ROW_SECONDS < record.end for record in in_pieces["v"])
    monkeypatch.setattr(thread_lane, "MAX_PIECES", 1)
    assert heard("v.mkv", "whole") == in_pieces


@pytest.mark.slow
def test_a_job_that_is_killed_and_resumed_stores_what_one_run_does():
    sound, words = counted()
    write_spoken("v.mp4", sound, codec="aac")
    call = "framebank.extract('v.mp4', 'store', steps=[Counting(2, 1)], device='cpu', commit_seconds=0.1)"
    # On two cores, two pieces could end at once and leave nothing to resume.
    one_core = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    script = f"import os, framebank; from counting_step import Counting; {one_core}; {call}"
    process = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, start_new_session=True)
    wait_until(lambda: list(Path("store").glob("speech*/*.h5")), process)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert 0 < framebank.extract("v.mp4", "store", steps=[Counting()]).rows < 4
    assert_heard(records_in("store")["v"], words)
    assert heard("v.mp4", "at-once") == records_in("store")


@pytest.mark.slow
def test_a_lane_in_a_process_gives_a_gpu_the_same_windows(fake_cuda):  # noqa: F811
    sound, words = counted()
    write_spoken("v.mkv", sound)
    assert_heard(heard("v.mkv", device="cuda:0", decoder="pyav-cpu")["v"], words)


def test_delayed_sound_and_clips_are_on_the_files_clock():
    sound, words = counted(((1, 6), (10, 8), (20, 4)), 25)
    write_spoken("v.mkv", sound, delay=3)
    Path("clips.csv").write_text("id,path,start,end\nwhole,v.mkv,,\nmiddle,v.mkv,12,20\nsilent,v.mkv,8,12\n")
    records = heard("clips.csv")
    assert_heard(records["whole"], words, delay=3)
    assert_heard(records["middle"], words[6:14], delay=3)
    assert records["silent"] == []


def test_bad_packets_keep_the_clock():
    sound, words = counted(((1, 6), (10, 8), (20, 4)), 25)
    write_spoken("good.mkv", sound + np.random.default_rng(0).normal(0, 0.001, len(sound)).astype("f"), codec="aac")
    ffmpeg("-i", "good.mkv", "-c", "copy", "-bsf:a", "noise=amount='between(pts*tb,5,8)'", "v.mkv")
    assert_heard(heard("v.mkv")["v"], words)


def test_what_has_no_speech_is_done_without_the_model(monkeypatch):
    write_video("in/mute.mp4")
    write_spoken("in/hiss.mkv", np.random.default_rng(0).normal(0, 0.05, 5 * RATE).astype("f"))
    write_spoken("in/instant.mkv", np.zeros(100, "f"))
    Image.new("RGB", (32, 32)).save("in/still.png")
    monkeypatch.delattr(Counter, "transcribe")
    assert heard("in", images=True) == {"mute": [], "hiss": [], "instant": [], "still": []}
    assert framebank.extract("in", "store", images=True, steps=[Counting()]).unchanged == 4


def test_a_few_clips_share_batches_and_keep_both_cores_busy(monkeypatch):
    sound, words = counted(((1, 6),), 5)
    write_spoken("0.mkv", sound)
    for number in range(1, 4):
        Path(f"{number}.mkv").write_bytes(Path("0.mkv").read_bytes())
    sizes, transcribe, running, at_once = [], Counter.transcribe, set(), []

    def watched(self, windows):
        running.add(threading.current_thread())
        segments = transcribe(self, windows)
        sizes.append(len(windows)), at_once.append(len(running)), running.discard(threading.current_thread())
        return segments

    monkeypatch.setattr(Counter, "transcribe", watched)
    monkeypatch.setattr(Counter, "batch_size", 8)
    records = heard([f"{number}.mkv" for number in range(4)], step=Counting(0.3))
    assert (sum(sizes), max(sizes), max(at_once)) == (4, 2, 2)
    for of_video in records.values():
        assert_heard(of_video, words)


@pytest.mark.slow
def test_a_slow_batch_is_no_hung_decoder(monkeypatch):
    sound, words = counted(((1, 6),), 5)
    write_spoken("v.mkv", sound)
    monkeypatch.setattr(Counter, "batch_size", 1)
    assert_heard(heard("v.mkv", step=Counting(2), stall_seconds=1)["v"], words)


@pytest.mark.weights
def test_whisper_hears_real_speech_in_two_languages_and_a_bare_job_goes_on():
    spoken = [*recordings("librispeech")[2:5], recordings("fleurs/fleurs-de")[1]]
    sound, utterances = spoken_sound(spoken, 36, 0, gaps=(1, 4))
    write_spoken("v.mp4", sound, codec="aac")
    assert framebank.extract("v.mp4", "store", text="speech", speech_model=TINY).extracted == 1
    truth = {"v": utterances}
    found = Heard({"v": [Utterance(r.start, r.end, r.text, r.language) for r in records_in("store")["v"]]}, 0)
    assert {utterance.language for utterance in utterances} == {"en", "de"}
    assert word_error(truth, found) < 0.5
    assert share_of_utterances(truth, found, begins_alike) == share_of_utterances(truth, found, has_language) == 1
    assert framebank.extract("v.mp4", "store").unchanged == 1


@pytest.mark.weights
def test_a_folder_is_continued_with_its_own_weights_and_language():
    found, german = Transcribing.of(TINY, None), Transcribing.of(TINY, "German")
    assert german.spec.name.startswith("speech-hf-openai-whisper-tiny+de@")
    assert found.spec != german.spec
    for step in (found, german):
        assert Transcribing.following(step.label()) == Transcribing.following(Label(step.spec)) == step
        assert step.on_this_node() == step
    Path("tiny").symlink_to(found.checkpoint.config.parent)
    local = Transcribing.of("tiny", None)
    other = replace(local, spec=replace(local.spec, weights="0" * 16))
    with pytest.raises(FramebankError, match="made with other weights"):
        Transcribing.following(other.label())
    with pytest.raises(FramebankError, match="not the driver's weights"):
        other.on_this_node()
    with pytest.raises(UsageError, match="no such language"):
        Transcribing.of(TINY, "Elvish")
