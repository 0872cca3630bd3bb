"""What Whisper writes: beams on scripted probabilities, and the published base model on real speech."""

import itertools
import re

import av
import numpy as np
import pytest
import torch

from framebank.extractors.speech import beams, whisper
from framebank.extractors.speech.beams import is_loop
from framebank.extractors.speech.language_changes import blocks_of, stretches_of
from framebank.extractors.speech.segments import is_made_up, segments_of
from framebank.extractors.speech.vocabulary import Vocabulary
from framebank.extractors.speech.whisper_models import WhisperShape, resolve_speech_model
from tests.extractors.speech.whisper_checkpoints import END, FIRST_TIMESTAMP, TOKENS, saved_whisper, warble, windows_of
from tests.videos import SHARED, needs_shared

ONE, TWO, THREE, NO_TIMESTAMPS = (TOKENS[name] for name in ("Ġone", "Ġtwo", "Ġthree", "<|notimestamps|>"))
SIZE = FIRST_TIMESTAMP + 1501


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    saved_whisper(folder)
    return resolve_speech_model(str(folder))


@pytest.fixture(scope="module")
def vocabulary(checkpoint):
    return Vocabulary(checkpoint.vocabulary, SIZE)


def at(seconds):
    return FIRST_TIMESTAMP + round(50 * seconds)


def run_script(search, script):
    """Run a search in which `script` gives a text's next tokens, with their probabilities."""

    def logits(*_):
        rows = torch.full((len(search.live), SIZE), -30.0)
        for row, beam in zip(rows, search.live, strict=True):
            for token, probability in script(beam.tokens).items():
                row[token] = np.log(probability)
        return rows

    beams.run_searches([search], logits(), logits)
    return search.best()


def by_last_token(table):
    return lambda tokens: table[tokens[-1] if tokens else None]


def beam_of(*tokens, score=-0.1):
    return beams.Beam(tokens, (score,) * len(tokens), score * len(tokens))


def test_beams_find_the_text_that_a_likelier_first_word_hides(vocabulary, monkeypatch):
    unsure = dict.fromkeys((TOKENS[letter] for letter in "abcd"), 0.25)
    table = {None: {at(0): 1}, at(0): {ONE: 0.6, TWO: 0.4}, ONE: unsure, TWO: {THREE: 1}, at(2): {END: 1}}
    script = by_last_token(table | {token: {at(2): 1} for token in (THREE, *unsure)})
    assert run_script(beams.Search(vocabulary, 20), script).tokens == (at(0), TWO, THREE, at(2), END)
    monkeypatch.setattr(beams, "BEAMS", 1)
    assert run_script(beams.Search(vocabulary, 20), script).tokens[1] == ONE


@pytest.mark.parametrize(("must_reach", "text"), [(0, " one"), (500, " one two")])
def test_a_segment_that_opens_well_before_the_end_is_written(vocabulary, must_reach, text):
    table = {None: {at(0): 1}, at(0): {ONE: 1}, ONE: {at(2): 1}, at(2): {at(3): 1}, at(3): {END: 0.99, TWO: 0.01}}
    script = by_last_token(table | {TWO: {at(11): 1}, at(11): {END: 1}})
    assert vocabulary.text_of(run_script(beams.Search(vocabulary, 20, must_reach), script).tokens) == text


def test_a_loop_is_cut_off_early(vocabulary):
    beam = run_script(beams.Search(vocabulary, 400), by_last_token({None: {at(0): 1}, at(0): {ONE: 1}, ONE: {ONE: 1}}))
    assert len(beam.tokens) <= 32 and is_loop(vocabulary.text_of(beam.tokens))


def test_a_model_tuned_without_timestamps_gives_one_segment(vocabulary):
    table = {None: {NO_TIMESTAMPS: 1}, NO_TIMESTAMPS: {ONE: 1}, ONE: {TWO: 0.4, at(1): 0.6}, TWO: {END: 1}}
    beam = run_script(beams.Search(vocabulary, 20), by_last_token(table))
    assert [segment[:3] for segment in segments_of(beam, vocabulary, 7.5, "en")] == [(0, 7.5, "one two")]


def transcribed(checkpoint, monkeypatch, seconds, *scripts):
    """Transcribe a window, with one script for each time that some of it is decoded."""
    remaining = list(scripts)
    monkeypatch.setattr(whisper, "run_searches", lambda searches, *_: run_script(*searches, remaining.pop(0)))
    (segments,) = whisper.Whisper(checkpoint, torch.device("cpu"), language="de").transcribe(
        windows_of(warble(seconds))
    )
    assert not remaining and {segment.language for segment in segments} == {"de"}
    return [segment[:3] for segment in segments]


def saying(*tokens):
    return lambda so_far: {(*tokens, END)[len(so_far)]: 1}


def test_skipped_speech_is_heard_again_on_the_windows_clock(checkpoint, monkeypatch):
    found = transcribed(checkpoint, monkeypatch, 9, saying(at(0), ONE, at(4)), saying(at(0.5), TWO, at(6)))
    assert found == [(0, 4, "one"), (4.5, 9, "two")]


def test_a_large_model_halves_a_window_of_unsure_language_in_its_pause(checkpoint, monkeypatch):
    monkeypatch.setattr(WhisperShape, "has_local_states", False)
    monkeypatch.setattr(whisper, "ONE_LANGUAGE", 1.1)
    script = saying(at(0), ONE, at(30))
    monkeypatch.setattr(whisper, "run_searches", lambda searches, *_: [run_script(one, script) for one in searches])
    sound = warble(8)
    sound[3 * 16_000 : int(3.5 * 16_000)] = 0
    (segments,) = whisper.Whisper(checkpoint, torch.device("cpu")).transcribe(windows_of(sound))
    np.testing.assert_allclose([segment[:2] for segment in segments], [(0, 3.25), (3.25, 8)], atol=0.03)


@pytest.mark.parametrize(("second_share", "text"), [(0.99, "two"), (0.35, "one")])
def test_a_poor_text_gives_way_only_to_a_good_one_in_the_next_language(checkpoint, monkeypatch, second_share, text):
    def unsure(word, share):
        others = dict.fromkeys((TOKENS[letter] for letter in "abcdefgh"), (1 - share) / 8)
        tokens = (at(0), *[word, THREE] * 2, word, at(4), END)
        return lambda so_far: {(next := tokens[len(so_far)]): share} | (others if next < END else {})

    scripts = [unsure(ONE, 0.15), unsure(TWO, second_share)]
    monkeypatch.setattr(WhisperShape, "has_local_states", False)
    monkeypatch.setattr(whisper, "is_made_up", lambda *_: False)
    monkeypatch.setattr(beams, "BEAMS", 1)
    monkeypatch.setattr(whisper, "run_searches", lambda searches, *_: run_script(*searches, scripts.pop(0)))
    [[segment]] = whisper.Whisper(checkpoint, torch.device("cpu")).transcribe(windows_of(warble(4)))
    assert segment.text.split()[0] == text and not scripts


def test_a_loop_is_decoded_again_without_repeats(checkpoint, monkeypatch):
    def looping(tokens):
        return {ONE: 0.96, END: 0.04} if tokens else {at(0): 1}

    assert transcribed(checkpoint, monkeypatch, 3, looping, looping) == [(0, 3, "one one one one")]


def test_segments_keep_to_the_sound_and_lose_their_tags(vocabulary):
    def spelt(text):
        return [TOKENS[letter] for letter in text.replace(" ", "Ġ")]

    tokens = [at(0), *spelt("[Music]"), at(1), at(1), *spelt("so (laughs) yes"), at(6), at(6), ONE, at(8), END]
    found = segments_of(beam_of(*tokens), vocabulary, 5, "en")
    assert [segment[:3] for segment in found] == [(0, 1, ""), (1, 5, "so yes")]
    assert found[1].score == pytest.approx(np.exp(-0.1))
    # What was cut off is left for another try.
    assert len(segments_of(beam_of(at(0), ONE, at(1), at(1), TWO), vocabulary, 5, "en")) == 1


def test_loops_and_made_up_words_are_told_from_speech():
    assert is_loop("Thank you. " * 9) and is_loop("谢谢大家" * 20)
    assert not is_loop("Thank you. Thank you. No, thank you, and good night to all of you.") and not is_loop("")
    few, many = (beam_of(*[ONE] * count, score=-0.6) for count in (5, 60))
    assert [is_made_up(few, 0.1), is_made_up(few, 0.7), is_made_up(many, 0.7)] == [False, True, False]
    assert is_made_up(beam_of(ONE, END, score=-1), 0)


def test_a_window_is_cut_in_the_pause_between_two_languages_and_not_at_an_unsure_block():
    sound = warble(12)
    sound[int(7.1 * 16_000) : int(7.7 * 16_000)] *= 0.01
    probabilities = np.array([[0.9, 0, 0], [0.1, 0, 0.8], [0.9, 0, 0], [0.5, 0.4, 0], [0, 0.9, 0], [0, 0.6, 0.3]])
    (first, cut, before), (again, stop, after) = stretches_of(probabilities, blocks_of(600), sound)
    assert (first, before, again, stop, after) == (0, 0, cut, len(sound), 1)
    assert 7.1 < cut / 16_000 < 7.7


@needs_shared
@pytest.mark.weights
def test_the_base_model_keeps_both_languages_of_a_window():
    import jiwer

    folder = SHARED / "data/speech"
    rows = [line.split("\t") for line in (folder / "references.tsv").read_text().splitlines()[1:]]
    spoken = [next(row for row in rows if row[1] == code and 5 < float(row[2]) < 13) for code in ("de", "en")]
    sounds = [sound_of(folder / row[0]) for row in spoken]
    model = whisper.Whisper(resolve_speech_model("hf:openai/whisper-base"), torch.device("cpu"))
    (segments,) = model.transcribe(windows_of(np.concatenate(sounds)))
    found = [(code, list(own)) for code, own in itertools.groupby(segments, lambda segment: segment.language)]
    assert [code for code, _ in found] == ["de", "en"]
    assert found[1][1][0].start == pytest.approx(len(sounds[0]) / 16_000, abs=1.5)
    for (_, own), row in zip(found, spoken, strict=True):
        texts = (row[3], " ".join(segment.text for segment in own))
        assert jiwer.wer(*(" ".join(re.findall(r"\w+", text.lower())) for text in texts)) < 0.3


def sound_of(path):
    resampler = av.AudioResampler("flt", "mono", 16_000)
    with av.open(path) as file:
        frames = [part for frame in (*file.decode(audio=0), None) for part in resampler.resample(frame)]
    sound = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return 0.05 * sound / sound.std()
