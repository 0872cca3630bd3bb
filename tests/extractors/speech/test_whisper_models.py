"""Finding a Whisper model's files, and naming its languages."""

import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from framebank.errors import FramebankError, UsageError
from framebank.extractors.speech.whisper import Whisper
from framebank.extractors.speech.whisper_models import checked_language, resolve_speech_model
from tests.extractors.speech.whisper_checkpoints import PIECES, TOKENS, saved_whisper, warble, windows_of

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    saved_whisper(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tuned")


def test_a_folder_is_named_in_three_ways(folder):
    found = [resolve_speech_model(name) for name in (str(folder), f"hf:{folder}", f"hf:me/mine={folder}")]
    assert [checkpoint.name for checkpoint in found] == ["hf:tuned", "hf:tuned", "hf:me/mine"]
    assert len({checkpoint.digest for checkpoint in found}) == 1
    assert found[0].languages == ("en", "de", "jv")
    assert pickle.loads(pickle.dumps(found[2])) == resolve_speech_model(found[2].reference)


def test_a_cached_model_is_found_by_its_commit_without_torch(original, tmp_path, monkeypatch):
    shutil.copytree(original, tmp_path / "models--me--mine/snapshots" / ("a" * 40))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    program = """
import sys
from framebank.extractors.speech.whisper_models import resolve_speech_model
print(resolve_speech_model("hf:me/mine", revision="a" * 40).revision, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["a" * 40, "False"]


def test_the_other_forms_of_the_weights_and_the_vocabulary_give_the_same_words(original, folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    added = [{"content": name, "id": token} for name, token in TOKENS.items() if name not in PIECES]
    tokenizer = {"model": {"vocab": {piece: TOKENS[piece] for piece in PIECES}}, "added_tokens": added}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    for name in ("model.safetensors", "vocab.json", "added_tokens.json"):
        (folder / name).unlink()
    first, second = (
        Whisper(resolve_speech_model(str(path)), CPU).transcribe(windows_of(warble(1))) for path in (original, folder)
    )
    assert first == second != [[]]


def test_weights_that_are_not_finite_give_an_error_and_no_empty_transcript(folder):
    state = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    state["model.encoder.conv1.bias"][0] = torch.nan
    save_file(state, folder / "model.safetensors")
    with pytest.raises(FramebankError, match="not finite"):
        Whisper(resolve_speech_model(str(folder)), CPU).transcribe(windows_of(warble(1)))


def test_a_model_for_english_alone_gets_no_other_language(tmp_path):
    saved_whisper(tmp_path, tokens=51864)
    checkpoint = resolve_speech_model(str(tmp_path))
    assert checkpoint.languages == ("en",)
    with pytest.raises(UsageError, match="knows only English"):
        Whisper(checkpoint, CPU, language="de")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "wav2vec2"}, "'wav2vec2', and speech needs a Whisper model"),
        ({"model_type": None, "lang_ids": [1], "suppress_ids": [2]}, "converted for CTranslate2"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"max_source_positions": 500}, "max_source_positions is 500"),
        ({"d_model": None}, "has no d_model"),
        ({"vocab_size": 100}, "more tokens than its weights"),
        ({"decoder_layers": 3}, r"tensor decoder\.layers\.2.* is missing"),
        ({"decoder_layers": 1}, r"tensor decoder\.layers\.1.* is unexpected"),
    ],
)
def test_what_is_no_whole_whisper_is_refused_with_the_cause(folder, change, cause):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(FramebankError, match=f"tuned.*{cause}"):
        Whisper(resolve_speech_model(str(folder)), CPU)


@pytest.mark.parametrize(("name", "advice"), [("openai/whisper-base", "hf:openai/whisper-base"), ("base", "hf:openai")])
def test_a_bare_name_gets_advice(name, advice):
    with pytest.raises(UsageError, match=advice):
        resolve_speech_model(name)


def test_a_language_is_given_by_code_tag_or_name():
    assert {checked_language(text) for text in ("de", "DE", "de-DE", "de_AT", "German")} == {"de"}
    assert [checked_language(text) for text in ("auto", None, "Haitian Creole", "jw")] == [None, None, "ht", "jv"]
    for text in ("Klingon", "", "d"):
        with pytest.raises(UsageError, match="knows no such language"):
            checked_language(text)
