import itertools

import numpy as np
import pytest

from benchmarks.spoken_videos import samples_of
from framebank.extractors.speech.voice_detector import FRAME_SAMPLES
from framebank.extractors.speech.whisper import Segment
from framebank.pipeline.speech.pauses import FRAME_SECONDS, Frames, frames_in
from framebank.pipeline.speech.timing import LONGEST_SECONDS, records_of
from framebank.pipeline.speech.windows import WINDOW_SAMPLES, Window, windows_of
from tests.videos import SHARED, needs_shared


def frames_with(phrases, seconds):
    """Each frame's samples are its number, counted from 1."""
    probabilities = np.zeros(frames_in(seconds), np.float32)
    for start, end in phrases:
        probabilities[frames_in(start) : frames_in(end)] = 1
    return Frames(np.arange(1, len(probabilities) + 1, dtype="f").repeat(FRAME_SAMPLES).reshape(-1, 512), probabilities)


def map_of(values):
    return Window.after_samples(values[WINDOW_SAMPLES:])


def timed(phrases, *segments):
    """The segments' times are on the row's clock, and are moved into the one window that the phrases make."""
    (window,) = map(map_of, windows_of(frames_with(phrases, 100), 0))

    def moved(seconds):
        return np.argmax(window.row_frames >= frames_in(seconds)) * FRAME_SECONDS

    segments = [Segment(moved(start), moved(end), text, 0.9, "en") for start, end, text in segments]
    return [(round(record.start), round(record.end), record.text) for record in records_of(segments, window)]


@pytest.mark.parametrize("seed", range(20))
def test_windows_hold_each_frame_of_speech_once_and_are_cut_in_pauses(seed):
    chance = np.random.default_rng(seed)
    phrases = np.stack([chance.choice([0.3, 0.6, 1, 9], 40), chance.uniform(0.3, 3, 40)], 1).cumsum().reshape(-1, 2)
    frames = frames_with(phrases, phrases.max() + chance.choice([0, 2]))
    inputs, spoken = windows_of(frames, 7), []
    for values in inputs:
        window = map_of(values)
        numbers = values[: len(window.is_speech) * FRAME_SAMPLES : FRAME_SAMPLES][window.is_speech] - 1
        assert np.array_equal(numbers + 7, window.row_frames[window.is_speech])
        assert not window.is_speech[0]
        spoken += numbers.tolist()
    assert spoken == np.flatnonzero(frames.probabilities).tolist()
    assert len(inputs) <= 1 + (np.diff(phrases).sum() + 45) / 22


def test_speech_that_never_pauses_is_cut_where_it_is_quietest():
    samples = np.random.default_rng(0).normal(0, 0.1, (frames_in(50), FRAME_SAMPLES)).astype("f")
    samples[frames_in(24) - 1 : frames_in(24) + 2] /= 10
    _, second = windows_of(Frames(samples, np.ones(len(samples))), 0)
    assert map_of(second).row_frames[0] == frames_in(24)


@needs_shared
def test_faint_speech_and_speech_under_music_are_found_and_music_is_not():
    voice = samples_of(SHARED / "data/speech/librispeech-other/1688-142285-0001.flac")
    music = samples_of(SHARED / "data/no-speech/other/guitar.mp3")[: len(voice)]
    clear = Frames.of(voice).speech()
    for sound in (voice / 500, voice + music * voice.std() / music.std()):
        assert Frames.of(sound).speech()[clear].mean() > 0.9
    assert windows_of(Frames.of(music), 0) == []


def test_a_segment_is_divided_at_a_long_pause_and_at_its_punctuation():
    heard = timed([(10, 12), (50, 53)], (9.7, 53, "It was, I think, so. Then Mr. Hale came in to tea"))
    assert heard == [(10, 12, "It was, I think, so."), (50, 53, "Then Mr. Hale came in to tea")]
    assert timed([(10, 12), (50, 52)], (9.7, 52, "今日は晴れです。明日は雨でしょう。")) == [
        (10, 12, "今日は晴れです。"),
        (50, 52, "明日は雨でしょう。"),
    ]


def test_a_segment_that_begins_early_puts_no_word_before_the_pause():
    heard = timed([(10, 14), (50, 53)], (9.7, 13.5, "one two three four"), (13.5, 53.3, "five six seven"))
    assert heard == [(10, 14, "one two three four"), (50, 53, "five six seven")]


def test_a_phrase_in_which_nothing_was_heard_gets_no_words():
    assert timed([(10, 13), (30, 32), (50, 53)], (9.7, 13, "one two"), (50, 53, "three four")) == [
        (10, 13, "one two"),
        (50, 53, "three four"),
    ]


@pytest.mark.parametrize("seed", range(30))
def test_any_segments_give_each_word_once_in_order_and_within_a_phrase(seed):
    chance = np.random.default_rng(seed)
    phrases = np.stack([chance.choice([1, 9], 3), chance.uniform(0.3, 9, 3)], 1).cumsum().reshape(-1, 2)
    window = map_of(windows_of(frames_with(phrases, 100), 0)[0])
    words = ["a", "longer,", "end.", "«", "oui", "?", "…", "♪", "字", "ー。", "ไทย", "-", "it's"]
    times = np.sort(chance.choice(31, 2 * chance.integers(1, 5))).reshape(-1, 2)
    segments = [Segment(*span, " ".join(chance.choice(words, chance.integers(1, 30))), 0.9, "en") for span in times]
    records = records_of(segments, window)
    said, stored = ("".join(one.text for one in side).replace(" ", "") for side in (segments, records))
    assert stored == said
    assert all(first.start <= first.end <= second.start for first, second in itertools.pairwise(records))
    for record in records:
        assert any(start - 0.04 < record.start <= record.end < end + 0.04 for start, end in phrases)
        assert record.end - record.start < LONGEST_SECONDS + 0.001
