"""The text towers and their tokenizers, against open_clip's and transformers'."""

import random

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from framebank.errors import FramebankError
from framebank.extractors import registry
from framebank.extractors.linear import int16
from framebank.extractors.text import clip_tokenizer
from framebank.extractors.text.large_bpe import LargeBpe
from framebank.extractors.text.siglip_text import Siglip2Tokenizer, SiglipTokenizer
from framebank.extractors.transformer.vit import VisionTransformer
from framebank.pipeline.queries.encoders import Encoder
from tests.extractors import checkpoints, hf_checkpoints
from tests.extractors.parity import TEXTS, assert_close, loaded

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
    assert clip_tokenizer.vocabulary()[1] == upstream_clip_tokenizer.encoder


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


@pytest.fixture(scope="module")
def siglip2_tokenizers():
    checkpoint = registry.resolve("hf:google/siglip2-base-patch16-224")
    whole = Tokenizer.from_file(str(checkpoint.companions["tokenizer.json"]))
    whole.enable_truncation(64)
    return Siglip2Tokenizer(checkpoint, 64), whole


@pytest.mark.weights
@settings(max_examples=200)
@given(
    st.lists(texts | st.sampled_from([*TEXTS, "<eos>", "<0x41>", "<td>", "\n\n\n", "     "]), max_size=3).map("".join)
)
def test_siglip2s_tokens_are_those_of_its_whole_tokenizer(siglip2_tokenizers, text):
    ours, whole = siglip2_tokenizers
    assert ours.token_ids(text) == whole.encode(text.lower()).ids


@pytest.mark.parametrize("is_like_gemmas", [True, False])
def test_a_tokenizer_is_cut_down_only_where_that_keeps_its_tokens(tmp_path, monkeypatch, is_like_gemmas):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    whole, text = Tokenizer(models.BPE(unk_token="<unk>")), "3 old dogs on a wet mat?"
    whole.normalizer = normalizers.Replace(" ", "\u2581")
    if not is_like_gemmas:
        whole.pre_tokenizer = pre_tokenizers.ByteLevel()
    whole.train_from_iterator(BATCH, trainers.BpeTrainer(special_tokens=["<unk>"], show_progress=False))
    whole.save(str(tmp_path / "tokenizer.json"))
    for cache in ("absent", "whole", "damaged"):
        if cache == "damaged":
            (file,) = tmp_path.glob("framebank/tokenizers/*")
            file.write_bytes(file.read_bytes()[:-1] + b"?")
        tokenizer = LargeBpe(tmp_path / "tokenizer.json").tokenizer_for(text)
        assert tokenizer.encode(text).ids == whole.encode(text).ids
        assert (tokenizer.get_vocab_size() < whole.get_vocab_size()) == is_like_gemmas


needs_kernel = pytest.mark.skipif(not int16.instruction_set(), reason=str(int16.missing_reason()))
MIXED = [*TEXTS, "a", "a dog", "a dog on a wet street", *BATCH, "a dog"]


@pytest.fixture
def restored_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def fresh_encoder(reference):
    """A process keeps one model for each name and digest, and other tests load the same weights. So name it by path."""
    return Encoder(reference, "", reference)


def assert_same_in_any_batch(encode, texts, thread_counts=()):
    """Compare each text alone with the same text among all, and among a few, in a shuffled order."""
    alone, draw = {text: np.asarray(encode([text]))[0] for text in texts}, random.Random(0)
    for threads in thread_counts or [torch.get_num_threads()]:
        torch.set_num_threads(threads)
        for size in (len(texts), 3):
            batch = draw.sample(texts, size)
            np.testing.assert_array_equal(encode(batch), [alone[text] for text in batch])


@needs_kernel
@pytest.mark.weights
@pytest.mark.usefixtures("restored_threads")
@pytest.mark.parametrize(("name", "count"), [("clip-vit-b32", len(MIXED)), ("siglip-b16", 7)])
def test_published_models_give_a_text_the_same_bits_in_any_batch_and_stay_close_to_fp32(monkeypatch, name, count):
    monkeypatch.setattr(VisionTransformer, "__init__", lambda *_, **__: pytest.fail("texts loaded the image side"))
    model, exact = loaded(name, "auto"), loaded(name, "fp32").encode_text(TEXTS)
    assert_same_in_any_batch(model.encode_text, MIXED[:count], [2])
    assert_close(model.encode_text(TEXTS), exact, 0.99999)
    assert not torch.equal(model.encode_text(TEXTS), exact)


@pytest.mark.usefixtures("restored_threads")
@pytest.mark.parametrize("has_kernel", [pytest.param(True, marks=needs_kernel), False])
@pytest.mark.parametrize("name", ["clip-vit-b32", "hf", "blip", "blip2", "videoclip"])
def test_an_encoder_gives_a_text_the_same_bits_in_any_batch(tmp_path, monkeypatch, name, has_kernel):
    monkeypatch.setattr("framebank.pipeline.queries.encoders.default_device", lambda: torch.device("cpu"))
    if not has_kernel:
        monkeypatch.setattr(int16, "instruction_set", lambda: None)
    if name == "hf":
        hf_checkpoints.save("clip-gelu", tmp_path)
    else:
        getattr(checkpoints, name.partition("-")[0])(tmp_path)
    encoder = fresh_encoder(f"hf:{tmp_path}" if name == "hf" else f"{name}={tmp_path}")
    is_all_in_kernel = has_kernel and encoder.loaded.keeps_texts_apart
    assert_same_in_any_batch(encoder.encode_texts, MIXED, [1, 3] if is_all_in_kernel else [])


@pytest.fixture
def small_clip(tmp_path):
    upstream = checkpoints.clip(tmp_path)
    with torch.no_grad():
        return loaded(f"clip-vit-b32={tmp_path}", "auto"), upstream.encode_text(open_clip.tokenize(BATCH))


@needs_kernel
def test_packed_weights_that_disagree_with_fp32_are_not_used(small_clip, monkeypatch, caplog):
    model, expected = small_clip
    monkeypatch.setattr(int16.Attention, "__call__", lambda self, queries, keys, values: queries)
    assert_close(model.encode_text(BATCH), expected, 0.99999)
    assert "texts are encoded in fp32" in caplog.text


def test_gradients_reach_the_prompts_of_a_batch_and_leave_its_vectors_close(small_clip):
    model, contexts = small_clip[0], torch.ones(1, 2, 64).cumsum(2).requires_grad_()
    vectors = model.encode_prompts(BATCH, contexts, [0] * len(BATCH))
    vectors.square().sum().backward()
    assert contexts.grad.any(2).all()
    with torch.no_grad():
        assert_close(model.encode_prompts(BATCH, contexts, [0] * len(BATCH)), vectors, 0.99999)


def test_weights_that_are_overwritten_while_mapped_are_refused(tmp_path):
    checkpoints.clip(tmp_path)
    encoder = fresh_encoder(f"clip-vit-b32={tmp_path}")
    before, original = encoder.encode_texts(["a dog"]), encoder.checkpoint.path.read_bytes()
    encoder.checkpoint.path.write_bytes(original[:-4000] + bytes(4000))
    with pytest.raises(FramebankError, match="these are not the weights"):
        encoder.encode_texts(["a dog"])
    encoder.checkpoint.path.write_bytes(original)
    assert (encoder.encode_texts(["a dog"]) == before).all()
