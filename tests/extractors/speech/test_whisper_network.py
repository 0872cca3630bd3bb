"""Whisper's spectrogram, encoder, decoder and rules for timestamps, against transformers' own."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor
from transformers.generation import WhisperTimeStampLogitsProcessor

from framebank.extractors.linear import int16
from framebank.extractors.speech import beams
from framebank.extractors.speech.decoding import Decoding
from framebank.extractors.speech.spectrogram import Spectrogram
from framebank.extractors.speech.whisper import Whisper
from framebank.extractors.speech.whisper_models import resolve_speech_model
from tests.extractors.speech.whisper_checkpoints import (
    END,
    FIRST_TIMESTAMP,
    START,
    TOKENS,
    saved_whisper,
    warble,
    windows_of,
)

CPU = torch.device("cpu")
PROMPT = [START, TOKENS["<|de|>"], TOKENS["<|transcribe|>"]]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    model = saved_whisper(folder)
    return resolve_speech_model(str(folder)), model


def features_of(sound, mels=80):
    return WhisperFeatureExtractor(mels)(sound, sampling_rate=16_000, return_tensors="pt").input_features


def error_of(found, expected):
    return float((found.float().cpu() - expected).norm() / expected.norm())


@pytest.mark.parametrize(("mels", "seconds"), [(80, 30), (128, 29.99), (80, 2.345), (128, 0.02)])
def test_the_spectrogram_is_that_of_transformers(mels, seconds):
    sound = warble(seconds)
    torch.testing.assert_close(Spectrogram(mels, CPU)(sound).T, features_of(sound, mels)[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("device", "precision", "shape", "bound"),
    [
        ("cpu", "fp32", {"max_shard_size": "300KB"}, 1e-4),
        ("cpu", "auto", {"mels": 128, "tied": False}, 3e-3),
        ("cpu", "auto", {"heads": 4}, 3e-3),
        ("cpu", "fp16", {}, 2e-2),
        pytest.param("cuda", "auto", {}, 2e-2, marks=pytest.mark.gpu),
    ],
)
def test_branching_texts_get_the_logits_of_transformers(tmp_path, device, precision, shape, bound):
    model = saved_whisper(tmp_path, **shape)
    whisper = Whisper(resolve_speech_model(str(tmp_path)), torch.device(device), precision)
    sounds = [warble(30), warble(3, seed=1)]
    states = model.model.encoder(features_of(sounds, shape.get("mels", 80))).last_hidden_state
    encoded = [whisper.encoder(whisper.spectrogram(sound)) for sound in sounds]
    assert error_of(torch.stack([window.states for window in encoded]), states) < bound

    decoding, texts = Decoding(whisper.decoder, encoded), [(0, []), (1, [])]
    # The texts branch and swap, outgrow the first slots, and at last the first window leaves.
    for step, parents in enumerate([[0, 1], [0, 0, 1], [1, 0, 2, 2], [0, 1] + [3] * 520, [2, 9], [1]]):
        tokens = [(7 * step + row) % END for row in range(len(parents))]
        texts = [(texts[parent][0], [*texts[parent][1], token]) for parent, token in zip(parents, tokens, strict=True)]
        logits = whisper.decoder.logits(decoding.step(tokens, parents))
        windows, ids = zip(*texts[:4], strict=True)
        expected = model(encoder_outputs=(states[list(windows)],), decoder_input_ids=torch.tensor(ids)).logits
        assert error_of(logits[:4], expected[:, -1]) < bound
    assert all(whisper.transcribe(windows_of(*sounds)))


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_a_span_is_all_that_a_restarted_text_hears(small, precision):
    checkpoint, model = small
    whisper = Whisper(checkpoint, CPU, precision)
    window = whisper.encoder(whisper.spectrogram(warble(5)), 250)
    decoding = Decoding(whisper.decoder, [window, window])
    decoding.step([START], [0])
    decoding.restart({1: slice(100, 200)})
    expected = model(encoder_outputs=(window.states[None, 100:200],), decoder_input_ids=torch.tensor([[START]])).logits
    assert error_of(whisper.decoder.logits(decoding.step([START], [1])), expected[0]) < 3e-3


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_thinned_padding_counts_as_often_as_the_padding_it_stands_for(tmp_path, precision):
    model = saved_whisper(tmp_path)
    # Without positions the padding's states are all alike, so thinning them out must change nothing.
    model.model.encoder.embed_positions.weight.zero_()
    model.save_pretrained(tmp_path)
    whisper, sound = Whisper(resolve_speech_model(str(tmp_path)), CPU, precision), warble(4)
    window = whisper.encoder(whisper.spectrogram(sound), 200)
    assert len(window.states) < 400
    expected = model(features_of(sound), decoder_input_ids=torch.tensor([[START]])).logits[0]
    assert error_of(whisper.decoder.logits(Decoding(whisper.decoder, [window]).step([START], [0])), expected) < 3e-3


@pytest.mark.parametrize("seed", range(8))
def test_one_beam_takes_the_tokens_of_transformers_rules(small, monkeypatch, seed):
    monkeypatch.setattr(beams, "BEAMS", 1)
    vocabulary = Whisper(small[0], CPU, "fp32").vocabulary
    logits = torch.randn(40, 1, FIRST_TIMESTAMP + 1501, generator=torch.Generator().manual_seed(seed)) * 3
    logits[..., FIRST_TIMESTAMP:] -= torch.linspace(2, 8, 1501)
    logits[..., END] += 4
    config = SimpleNamespace(
        no_timestamps_token_id=FIRST_TIMESTAMP - 1, eos_token_id=END, bos_token_id=END, max_initial_timestamp_index=50
    )
    rules, expected = WhisperTimeStampLogitsProcessor(config, len(PROMPT)), []
    for scores in logits.clone():
        scores[:, [*vocabulary.marks, *range(END + 1, FIRST_TIMESTAMP)]] = -np.inf
        expected.append(int(rules(torch.tensor([PROMPT + expected]), scores).argmax()))
        if expected[-1] == END:
            break
    search, steps = beams.Search(vocabulary, len(logits)), iter(logits)
    beams.run_searches([search], next(steps), lambda tokens, parents: next(steps))
    assert list(search.best().tokens) == expected


@pytest.mark.skipif(not int16.instruction_set(), reason="the int16 kernel needs an x86 processor with AVX2")
def test_a_windows_segments_depend_on_neither_its_batch_nor_other_threads(small):
    whisper = Whisper(small[0], CPU)
    windows = windows_of(warble(6), np.zeros(1), warble(1, seed=1), warble(3, seed=2))
    together = whisper.transcribe(windows)
    assert [bool(segments) for segments in together] == [True, False, True, True]
    with ThreadPoolExecutor(2) as pool:
        assert [alone for (alone,) in pool.map(whisper.transcribe, windows[:, None])] == together
    assert whisper.transcribe(windows[:0]) == []
