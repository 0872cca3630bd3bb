"""Small random Whisper models, saved by transformers, with a vocabulary that is laid out as the published ones are."""

import json
import string

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import WhisperConfig, WhisperForConditionalGeneration

PIECES = [*sorted(ByteLevel.alphabet()), "Ġone", "Ġtwo", "Ġthree"]
SPECIAL = "endoftext startoftranscript en de jw translate transcribe startoflm startofprev nospeech notimestamps"
TOKENS = {name: token for token, name in enumerate([*PIECES, *(f"<|{name}|>" for name in SPECIAL.split())])}
END, START, FIRST_TIMESTAMP = TOKENS["<|endoftext|>"], TOKENS["<|startoftranscript|>"], len(TOKENS)


def saved_whisper(folder, mels=80, heads=2, tokens=FIRST_TIMESTAMP + 1501, tied=True, **saving):
    """Save a model without a generation config, and return it. Its heads are 32 wide, unless there are more."""
    config = WhisperConfig(
        vocab_size=tokens,
        num_mel_bins=mels,
        d_model=64,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=heads,
        decoder_attention_heads=heads,
        encoder_ffn_dim=96,
        decoder_ffn_dim=96,
        max_target_positions=40,
        tie_word_embeddings=tied,
        pad_token_id=END,
        bos_token_id=END,
        eos_token_id=END,
        decoder_start_token_id=START,
        begin_suppress_tokens=None,
        init_std=0.15,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = WhisperForConditionalGeneration(config).eval().requires_grad_(False)
        for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)
    # A constant channel favours letters and early timestamps, so that the model writes something.
    norm, leanings = model.model.decoder.layer_norm, model.proj_out.weight[:, 0]
    norm.weight[0], norm.bias[0] = 0, 1
    leanings[[TOKENS[letter] for letter in string.ascii_letters]] = 4
    leanings[FIRST_TIMESTAMP:] = torch.linspace(0, -30, tokens - FIRST_TIMESTAMP)
    model.save_pretrained(folder, **saving)
    (folder / "generation_config.json").unlink()
    (folder / "vocab.json").write_text(json.dumps({piece: TOKENS[piece] for piece in PIECES}))
    (folder / "added_tokens.json").write_text(json.dumps(dict(list(TOKENS.items())[len(PIECES) :])))
    return model


def windows_of(*sounds):
    return np.stack([np.pad(sound, (0, 480_000 - len(sound))) for sound in sounds]).astype(np.float32)


def warble(seconds, seed=0):
    """Return a tone that wanders, over some noise."""
    random, times = np.random.default_rng(seed), np.arange(int(seconds * 16_000)) / 16_000
    tone = np.sin(2 * np.pi * random.uniform(200, 2000) * times + 300 * np.sin(random.uniform(1, 5) * times))
    return (0.2 * tone + 0.01 * random.standard_normal(len(times))).astype(np.float32)
