"""The C kernel against a float64 product, on each instruction set that this machine has."""

import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from framebank.extractors.linear import int16
from framebank.extractors.linear.layers import ACTIVATIONS, Affine, activate
from framebank.extractors.transformer.attention import kernel_attention

if int16.instruction_set() is None:
    pytest.skip(int16.missing_reason(), allow_module_level=True)

SIZES = st.one_of(st.integers(1, 40), st.sampled_from([255, 256, 257, 511, 513, 769]))
SEEDS = st.integers(0, 2**32 - 1)
KINDS = st.sampled_from(["normal", "zeros", "sparse", "outliers", "constant", "signs", "huge", "tiny"])
HEAD_WIDTHS = st.sampled_from([1, 12, 64, 72, 88])
AVAILABLE = [name for name in int16.INSTRUCTION_SETS if int16.kernel.supports(name)]


@pytest.fixture(params=AVAILABLE)
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(int16, "instruction_set", lambda: request.param)


def matrix(kind, rows, columns, seed):
    random = np.random.default_rng(seed)
    values = random.standard_normal((rows, columns))
    is_rare = random.random(values.shape) < 0.02
    changed = {
        "zeros": 0 * values,
        "sparse": values * is_rare,
        "outliers": values * np.where(is_rare, 1e6, 1),
        # With equal or opposite directions, a sum comes closest to overflowing.
        "constant": np.sign(values[:, :1]) * np.ones(columns),
        "signs": np.sign(values[:, :1]) * (-1.0) ** np.arange(columns),
        "huge": values * 1e15,
        "tiny": values * 1e-15,
    }
    return torch.from_numpy(changed.get(kind, values)).float()


@pytest.mark.slow
@pytest.mark.usefixtures("instruction_set")
@settings(max_examples=150)
@given(SIZES, SIZES, SIZES, KINDS, KINDS, SEEDS)
def test_the_product_is_within_its_rounding_bound(rows, inputs, outputs, token_kind, weight_kind, seed):
    tokens, weight = matrix(token_kind, rows, inputs, seed), matrix(weight_kind, outputs, inputs, seed + 1)
    result = int16.PackedLayer(weight, torch.zeros(outputs))(tokens)
    # In a block of 256, half a step on each value moves the direction by at most 8 / 16383, on either side.
    bound = 1e-3 * tokens.double().norm(dim=1)[:, None] * weight.double().norm(dim=1)
    assert ((result - tokens.double() @ weight.double().T).abs() <= bound).all()


@pytest.mark.usefixtures("instruction_set")
@settings(max_examples=60)
@given(SIZES, SIZES.filter(lambda size: size > 8), st.sampled_from(ACTIVATIONS), st.booleans(), st.booleans(), SEEDS)
def test_norm_bias_activation_and_residual(rows, inputs, activation, has_norm, adds, seed):
    tokens, weight = 3 * matrix("normal", rows, inputs, seed) + 1, matrix("normal", 37, inputs, seed + 1) / inputs**0.5
    bias, residual = torch.linspace(-100, 100, 37) ** 3 / 1e4, matrix("normal", rows, 37, seed + 2)
    normed = F.layer_norm(tokens.double(), (inputs,), eps=1e-5) if has_norm else tokens.double()
    expected = activate(F.linear(normed, weight.double(), bias.double()) + adds * residual, activation)
    layer = int16.PackedLayer(weight, bias)
    result = layer(tokens, activation, 1e-5 if has_norm else None, residual if adds else None)
    torch.testing.assert_close(result.double(), expected, atol=4e-3, rtol=1e-5)
    assert (result is residual) == adds


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_exact_to_float32(activation):
    bias = torch.cat([torch.linspace(-30, 30, 6001), torch.tensor([-3e38, -1e10, -100, 100, 1e10, 1e38])])
    result = int16.PackedLayer(torch.zeros(len(bias), 1), bias)(torch.zeros(1, 1), activation)[0]
    torch.testing.assert_close(result.double(), activate(bias.double(), activation), atol=1e-6, rtol=1e-6)


@pytest.mark.usefixtures("instruction_set")
@settings(max_examples=40)
@given(SIZES, st.sampled_from([np.nan, np.inf, -np.inf]), st.sampled_from(ACTIVATIONS), SEEDS)
def test_a_value_that_is_not_finite_spoils_its_token_or_output_and_no_other(inputs, value, activation, seed):
    tokens, weight = matrix("normal", 11, inputs, seed), matrix("normal", 35, inputs, seed + 1)
    clean = int16.PackedLayer(weight, torch.zeros(35))(tokens, activation)
    tokens[3, seed % inputs] = weight[33, seed // 7 % inputs] = value
    clean[3], clean[:, 33] = np.nan, np.nan
    result = int16.PackedLayer(weight, torch.zeros(35))(tokens, activation)
    torch.testing.assert_close(result, clean, atol=0, rtol=0, equal_nan=True)


def test_a_token_gets_the_same_bits_in_any_batch_on_any_threads_and_instruction_set(monkeypatch):
    tokens, weight = matrix("outliers", 1100, 300, 0), matrix("normal", 70, 300, 1)
    expected = torch.stack([*map(int16.PackedLayer(weight, torch.ones(70)), tokens)])
    for name in AVAILABLE:
        for threads in (1, 3):
            monkeypatch.setattr(int16, "instruction_set", lambda name=name: name)
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            assert torch.equal(int16.PackedLayer(weight, torch.ones(70))(tokens), expected)


@pytest.mark.usefixtures("instruction_set")
@given(SIZES, SIZES.filter(lambda size: size > 8), SEEDS)
def test_a_norm_has_its_scale_and_shift(rows, inputs, seed):
    tokens, weight = matrix("normal", rows, inputs, seed) + 1, matrix("normal", 37, inputs, seed + 1) / inputs**0.5
    scale, shift = matrix("normal", 2, inputs, seed + 2)
    expected = F.layer_norm(tokens.double(), (inputs,), scale.double(), shift.double()) @ weight.double().T
    result = int16.PackedLayer(weight, torch.zeros(37), norm=Affine(scale, shift))(tokens, norm_eps=1e-5)
    torch.testing.assert_close(result.double(), expected, atol=4e-3, rtol=0)


def test_layers_keep_their_weights_while_others_come_and_go():
    """Together they fill several of the slabs that layers share, and one is larger than a slab."""
    tokens, layers = torch.ones(1, 2048), {}
    for level, outputs in enumerate([3000, 3000, 3000, 9000, 8, 3000, 3000], 1):
        layers[level] = int16.PackedLayer(torch.full((outputs, 2048), float(level)), torch.zeros(outputs))
        layers.pop(level - 3, None)
        for kept, layer in layers.items():
            assert (layer(tokens) / 2048 - kept).abs().max() < 0.01


@settings(max_examples=80)
@given(st.integers(1, 20), st.integers(1, 70), st.integers(1, 3), HEAD_WIDTHS, SEEDS)
def test_attention_is_that_of_float64_and_ignores_unseen_tokens(query_count, key_count, heads, head_width, seed):
    queries = matrix("normal", query_count, heads * head_width, seed) * (30 if seed % 3 else 1)
    keys, values = (matrix("normal", key_count, heads * head_width, seed + number) for number in (1, 2))
    mask = np.random.default_rng(seed).random((query_count, key_count)) < 0.5
    mask[:, seed % key_count] = True
    result = int16.Attention(mask, heads)(queries.numpy(), keys.numpy(), values.numpy())
    by_head = (array.double().unflatten(1, (heads, -1)).transpose(0, 1) for array in (queries, keys, values))
    expected = F.scaled_dot_product_attention(*by_head, torch.from_numpy(mask)).transpose(0, 1).flatten(1)
    np.testing.assert_allclose(result, expected, atol=1e-4)
    seen = mask[-1]
    alone = int16.Attention(mask[-1:, seen], heads)(queries.numpy()[-1:], keys.numpy()[seen], values.numpy()[seen])
    np.testing.assert_array_equal(alone, result[-1:])


@pytest.mark.usefixtures("instruction_set")
@settings(max_examples=60)
@given(st.sampled_from([1, 2, 7, 50, 197]), st.integers(1, 3), HEAD_WIDTHS, st.booleans(), st.booleans(), SEEDS)
def test_attention_in_pictures_is_that_of_float64_in_any_batch(count, heads, head_width, is_pooled, has_bias, seed):
    width = heads * head_width
    qkv = matrix("normal", 3 * count, 3 * width, seed).view(3, count, -1) * (6 if seed % 3 else 1)
    queries, keys, values = qkv.double().unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    projections = [qkv]
    if is_pooled:
        queries, projections = queries[:, :, :1], [qkv[:, :1, :width].contiguous(), qkv[:, :, width:].contiguous()]
    bias = matrix("normal", heads * queries.shape[2], count, seed + 1).view(heads, -1, count) * has_bias
    expected = ((queries @ keys.mT / head_width**0.5 + bias).softmax(-1) @ values).transpose(1, 2).flatten(2)
    options = {"heads": heads, "mask": bias if has_bias else None}
    result = kernel_attention(*projections, **options)
    torch.testing.assert_close(result.double(), expected, atol=5e-4, rtol=0)
    assert torch.equal(kernel_attention(*(projection[1:2] for projection in projections), **options), result[1:2])


def test_attention_in_pictures_keeps_a_nan_in_its_picture_and_refuses_what_does_not_fit():
    qkv = torch.ones(2, 5, 24)
    qkv[1, 2, 9] = np.nan
    assert kernel_attention(qkv, heads=1).isnan().flatten(1).tolist() == [[False] * 40, [True] * 40]
    with pytest.raises(ValueError, match="do not fit"):
        kernel_attention(qkv, heads=1, mask=torch.ones(1, 5, 4))


def test_attention_passes_a_nan_on_and_refuses_what_does_not_fit():
    ones, causal = np.ones((3, 8), np.float32), np.tri(3, dtype=bool)
    keys = ones.copy()
    keys[1, 0] = np.nan
    assert np.isnan(int16.Attention(causal, 1)(ones, keys, ones)).all(1).tolist() == [False, True, True]
    for mask, heads, keys in ((causal, 3, ones), (causal, 1, ones[:2]), (~causal, 1, ones)):
        with pytest.raises(ValueError, match="do not fit"):
            int16.Attention(mask, heads)(ones, keys, keys)


def test_shapes_that_do_not_fit_are_refused():
    layer = int16.PackedLayer(torch.ones(4, 6), torch.ones(4))
    assert layer(torch.ones(0, 6)).shape == (0, 4)
    with pytest.raises(ValueError, match="takes 6 inputs"):
        layer(torch.ones(2, 3))
    with pytest.raises(ValueError, match="do not fit"):
        layer(torch.ones(2, 6), add_to=torch.ones(1, 4))
    with pytest.raises(ValueError, match="do not fit"):
        int16.PackedLayer(torch.ones(4, 6), torch.ones(5))
    with pytest.raises(ValueError, match="do not fit"):
        int16.PackedLayer(torch.ones(4, 6), torch.ones(4), norm=Affine(torch.ones(5), torch.ones(5)))


def test_a_layer_that_fails_its_check_runs_in_fp32(caplog):
    """The weights ignore a channel that is a million times as large as the rest, which rounding then loses."""
    tokens, weight = matrix("normal", 4, 64, 0), matrix("normal", 8, 64, 1)
    tokens[:, 0], weight[:, 0] = 1e6, 0
    int16.warn_of_fp32_layers.cache_clear()
    with caplog.at_level(logging.WARNING, "framebank"):
        results = [int16.Int16Linear(Affine(weight, torch.ones(8)))(tokens) for _ in range(2)]
    assert torch.equal(results[0], F.linear(tokens, weight, torch.ones(8)))
    assert caplog.text.count("run in fp32") == 1


def test_gradients_pass_through_a_layer_that_keeps_fp32():
    weight, tokens = matrix("normal", 8, 64, 0), torch.ones(200, 64, requires_grad=True)
    layer = int16.Int16Linear(Affine(weight, torch.zeros(8)), keeps_fp32=True)
    layer(tokens.detach())
    layer(tokens).sum().backward()
    torch.testing.assert_close(tokens.grad[0], weight.sum(0))


@pytest.mark.parametrize("kind", ["normal", "zeros", "constant", "signs", "tiny"])
@pytest.mark.parametrize(("queries", "keys", "head_width"), [(1, 1, 32), (4, 33, 96), (23, 1500, 64), (7, 100, 128)])
def test_attention_to_packed_keys_is_exact_enough_and_the_same_in_all_loops(
    monkeypatch, kind, queries, keys, head_width
):
    width = 2 * head_width
    asked, given = matrix("normal", queries, width, 0), matrix(kind, keys, 2 * width, 1)
    bias = matrix("normal", 1, keys, 2)[0]
    bias[1::3] = -np.inf
    query, key, value = (part.double().view(-1, 2, head_width).transpose(0, 1) for part in (asked, *given.chunk(2, 1)))
    expected = ((query @ key.mT / head_width**0.5 + bias).softmax(-1) @ value).transpose(0, 1).flatten(1)
    results = []
    for name in AVAILABLE:
        monkeypatch.setattr(int16, "instruction_set", lambda name=name: name)
        packed = int16.PackedKeys(given.numpy(), 2, width)
        results.append(packed(asked.numpy(), bias.numpy()))
        assert np.array_equal(results[-1], results[0])
        assert np.array_equal(packed(asked.numpy()[-1:], bias.numpy()), results[0][-1:])
    np.testing.assert_allclose(results[0], expected, atol=1e-3 * float(value.abs().max()) + 1e-30)


def test_attention_to_packed_keys_passes_a_nan_on_and_refuses_what_does_not_fit():
    tokens, bias = np.ones((3, 96), np.float32), np.zeros(3, np.float32)
    for column, spoilt_rows in ((0, [1]), (32, [0, 1, 2]), (64, [0, 1, 2])):
        spoilt = tokens.copy()
        spoilt[1, column] = np.nan
        assert np.flatnonzero(np.isnan(int16.PackedKeys(spoilt, 1, 32)(spoilt, bias)).any(1)).tolist() == spoilt_rows
    for keys, width, queries, its_bias in (
        (tokens, 48, tokens, bias),
        (tokens, 64, tokens, bias),
        (tokens[:0], 32, tokens, bias[:0]),
        (tokens, 32, tokens[:, :8].copy(), bias),
        (tokens, 32, tokens, bias[:2]),
    ):
        with pytest.raises(ValueError, match="do not fit"):
            int16.PackedKeys(keys, 1, width)(queries, its_bias)
