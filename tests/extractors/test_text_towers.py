"""The text towers and their tokenizers, against open_clip's and transformers'."""

import open_clip
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from framebank.errors import FramebankError
from framebank.extractors import clip_tokenizer, int16, registry, text_tower
from framebank.extractors.siglip_text import SiglipTokenizer
from framebank.pipeline.encoders import Encoder
from tests.extractors import checkpoints
from tests.extractors.parity import assert_close, loaded

ODDITIES = [
    *("a", "the", "Dog", "aaaa", "hahaha", "don't", "WE'LL", "1234", "!!!", "_", "</w>", "photosynthesising"),
    *(" ", "  ", "\t", "\r\n", "\x00", "\x1c", "\x1b[1m", "\x85", "\xa0", "\xad", "\u200d", "\ufeff", "\u2581"),
    *("&amp;", "&amp;amp;lt;", "&#39;", "<start_of_text>", "<END_OF_TEXT>", "</s>", "<unk>", "<pad>", "<", "/s>"),
    *("caf\xc3\xa9", "e\u0301", "\u0130", "\u017f", "\ufb01", "\u03a3", "\uff21", "\u2019", "\xbd", "\u72d7"),
    "\U0001f468\u200d\U0001f467",
]
texts = st.lists(st.sampled_from(ODDITIES) | st.text(max_size=6), max_size=12).map("".join)
BATCH = [f"{count} {thing} on a wet street" for count in range(4) for thing in ("dogs", "red cars", "men", "old hats")]


@pytest.fixture(scope="module")
def upstream_clip_tokenizer():
    return open_clip.SimpleTokenizer()


@settings(max_examples=400)
@given(texts)
@example("a\udcffb")
def test_clips_tokens_are_open_clips(upstream_clip_tokenizer, text):
    assert clip_tokenizer.token_ids(text) == upstream_clip_tokenizer.encode(text)


def test_clips_vocabulary_is_open_clips(upstream_clip_tokenizer):
    assert clip_tokenizer._vocabulary()[1] | clip_tokenizer._MARKERS == upstream_clip_tokenizer.encoder


@pytest.fixture(scope="module")
def siglip_tokenizers():
    import transformers

    checkpoint = registry.resolve("siglip-b16")
    return SiglipTokenizer(checkpoint, 64), transformers.SiglipTokenizer.from_pretrained(checkpoint.path.parent)


@pytest.mark.weights
@pytest.mark.filterwarnings("ignore:This sequence already has")
@settings(max_examples=400)
@given(texts)
@example("dog " * 62 + "</s> cat")
@example("dog " * 100)
def test_siglips_tokens_are_those_of_transformers(siglip_tokenizers, text):
    ours, upstream = siglip_tokenizers
    assert ours.token_ids(text) == upstream(text, padding="max_length", max_length=64, truncation=True).input_ids


@pytest.mark.weights
def test_siglip_passes_over_undecodable_bytes(siglip_tokenizers):
    assert siglip_tokenizers[0].token_ids("a \udcffdog") == siglip_tokenizers[0].token_ids("a dog")


@pytest.mark.weights
@pytest.mark.parametrize("name", ["clip-vit-b32", "siglip-b16"])
def test_a_batch_is_packed_and_a_query_is_not(name):
    if not int16.instruction_set():
        pytest.skip("this is not an x86 processor with the int16 kernel")
    model = loaded(name, "int16")
    expected = model.encode_text(BATCH[:2])
    assert not {"_image_encoder", "_image_side", "_packed_blocks"} & {*vars(model), *vars(model.text_tower)}
    batch = model.encode_text(BATCH)
    assert model.text_tower.batch_precision == "int16"
    assert not torch.allclose(batch[:2], expected, rtol=0, atol=1e-5)
    assert_close(batch[:2], expected, 0.9999)
    assert torch.equal(model.encode_text(BATCH[:2]), expected)


@pytest.fixture
def small_clip(tmp_path):
    upstream = checkpoints.clip(tmp_path)
    with torch.no_grad():
        return loaded(f"clip-vit-b32={tmp_path}", "fp32"), upstream.encode_text(open_clip.tokenize(BATCH))


def test_a_batch_in_half_precision(small_clip):
    model, expected = small_clip
    model.text_tower.batch_precision = "fp16"
    assert_close(model.encode_text(BATCH), expected, 0.9999)
    assert model.text_tower.batch_precision == "fp16"


def test_packed_blocks_that_disagree_with_fp32_are_not_used(small_clip, monkeypatch, caplog):
    model, expected = small_clip
    model.text_tower.batch_precision = "fp16"
    monkeypatch.setattr(text_tower._PackedBlock, "after_attention", lambda self, tokens, attended: tokens)
    assert_close(model.encode_text(BATCH), expected, 0.99999)
    assert "texts are encoded in fp32" in caplog.text


def test_gradients_reach_the_prompts_of_a_batch(small_clip):
    model, contexts = small_clip[0], torch.ones(1, 2, 64).cumsum(2).requires_grad_()
    model.text_tower.batch_precision = "int16"
    model.encode_prompts(BATCH, contexts, [0] * len(BATCH)).square().sum().backward()
    assert contexts.grad.any(2).all()


def test_weights_that_are_overwritten_while_mapped_are_refused(tmp_path, monkeypatch):
    # Another test may have loaded the same weights from a file of its own.
    monkeypatch.setattr("framebank.pipeline.encoders._loaded", {})
    checkpoints.clip(tmp_path)
    encoder = Encoder("clip-vit-b32", "", f"clip-vit-b32={tmp_path}")
    before, original = encoder.encode_texts(["a dog"]), encoder.checkpoint.path.read_bytes()
    encoder.checkpoint.path.write_bytes(original[:-4000] + bytes(4000))
    with pytest.raises(FramebankError, match="these are not the weights"):
        encoder.encode_texts(["a dog"])
    encoder.checkpoint.path.write_bytes(original)
    assert (encoder.encode_texts(["a dog"]) == before).all()
