"""The cache of encoded texts in a store."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from stand_in_models import Words, word_vector

from framebank.pipeline.queries import encoders
from framebank.pipeline.store.backends.paths import store_path
from framebank.pipeline.store.format.entries import digest

TEXTS = [f"w{number}" for number in range(200)]


@pytest.fixture
def newly_encoded(monkeypatch):
    """Return a function that checks the texts' embeddings, and returns those texts that reached the model."""
    seen, encode_text = [], Words.encode_text
    monkeypatch.setattr(Words, "encode_text", lambda model, texts: seen.extend(texts) or encode_text(model, texts))

    def encode(texts, store):
        seen.clear()
        vectors = encoders.Encoder("words", "", "words").encode_texts(texts, store_path(store))
        np.testing.assert_array_equal(vectors, np.stack([word_vector(text) for text in texts]))
        return set(seen)

    return encode


@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_text_is_encoded_once(newly_encoded, tmp_path, request, in_bucket):
    store = f"{request.getfixturevalue('s3')}/store" if in_bucket else tmp_path
    assert newly_encoded(TEXTS[:120], store) == {*TEXTS[:120]}
    assert newly_encoded(TEXTS[::-1], store) == {*TEXTS[120:]}
    assert not newly_encoded(TEXTS[50:150] * 2, store)


@pytest.mark.parametrize(
    "damaged",
    [
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b"F32", b"I32"),
        lambda data: data[:-100],
        lambda data: b"",
    ],
)
def test_a_damaged_file_is_passed_over(newly_encoded, tmp_path, damaged):
    newly_encoded(TEXTS, tmp_path)
    (file,) = tmp_path.rglob("*.safetensors")
    file.write_bytes(damaged(file.read_bytes()))
    assert newly_encoded(TEXTS, tmp_path) == {*TEXTS}
    assert not newly_encoded(TEXTS, tmp_path)


def test_what_was_computed_in_another_way_is_not_used(newly_encoded, tmp_path, monkeypatch):
    newly_encoded(TEXTS, tmp_path)
    (file,) = tmp_path.rglob("*.safetensors")
    as_first_released = {"keys": np.array([*map(digest, TEXTS)]), "vectors": np.ones((len(TEXTS), 64), np.float32)}
    save_file(as_first_released, file.with_stem("0" * 16))
    monkeypatch.setattr(encoders, "TEXT_VERSION", encoders.TEXT_VERSION + 1)
    assert newly_encoded(TEXTS, tmp_path) == {*TEXTS}
