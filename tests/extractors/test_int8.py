"""The kernel's int8 layers against a float64 product."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from framebank.errors import FramebankError
from framebank.extractors.linear import int8, int16
from framebank.extractors.linear.layers import ACTIVATIONS, Affine, activate
from tests.extractors.test_int16 import AVAILABLE, KINDS, SEEDS, SIZES, matrix

LEVELS = st.sampled_from([63, 127])


def packed(weight, levels, class_tokens=0, bias=None, loops=None):
    rounding = int16.Int8Rounding(torch.ones(weight.shape[1]), levels, class_tokens)
    return int16.PackedLayer(weight, torch.zeros(len(weight)) if bias is None else bias, int8=rounding, loops=loops)


def hadamard(size):
    return torch.ones(1, 1) if size == 1 else torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard(size // 2))


def relative_error(result, expected):
    return float((result - expected).norm() / expected.norm())


@pytest.mark.slow
@settings(max_examples=150)
@given(st.integers(1, 20), SIZES, SIZES, KINDS, KINDS, LEVELS, SEEDS)
def test_the_product_is_near_float64s_with_the_same_bits_in_all_loops(rows, inputs, outputs, kind, other, levels, seed):
    tokens, weight = matrix(kind, rows, inputs, seed), matrix(other, outputs, inputs, seed + 1)
    result, *others = (packed(weight, levels, loops=name)(tokens[None])[0] for name in AVAILABLE)
    # A token's difference from the mean is at most twice as long as the longest token.
    bound = 0.2 * tokens.double().norm(dim=1).max() * weight.double().norm(dim=1)
    assert ((result - tokens.double() @ weight.double().T).abs() <= bound).all()
    assert all(torch.equal(result, one) for one in others)


@pytest.mark.parametrize("levels", [63, 127])
@pytest.mark.parametrize("filled", [1, 2, 16, 32, 512])
def test_no_sum_overflows_where_the_rotation_gathers_equal_signs(levels, filled):
    """After the rotation, the first values of tokens and weights are all the largest, which is the worst case."""
    gathered = hadamard(512)[:filled].sum(0)
    both_ways = torch.stack([gathered, -gathered])
    for name in AVAILABLE:
        result = packed(both_ways, levels, loops=name)(both_ways[None])[0]
        torch.testing.assert_close(result, both_ways @ both_ways.T, rtol=0.03, atol=0)


@pytest.mark.parametrize(("levels", "most"), [(63, 0.025), (127, 0.012)])
def test_outlying_channels_cost_no_accuracy(levels, most):
    tokens, weight = matrix("normal", 50, 768, 0), matrix("normal", 96, 768, 1)
    tokens[:, [5, 600]] *= 50
    assert relative_error(packed(weight, levels)(tokens[None])[0], tokens @ weight.T) < most


def test_class_tokens_and_what_a_pictures_tokens_share_go_through_int16():
    tokens, weight = matrix("normal", 100, 300, 0).view(2, 50, -1), matrix("normal", 40, 300, 1)
    expected, layer = tokens @ weight.T, packed(weight, 127, class_tokens=1)
    result = layer(tokens)
    assert relative_error(result[:, 0], expected[:, 0]) < 3e-4 < 3e-3 < relative_error(result, expected)
    tokens += 1000 * matrix("normal", 2, 300, 2)[:, None]
    assert relative_error(layer(tokens), tokens @ weight.T) < 3e-4


@settings(max_examples=60)
@given(st.integers(1, 20), st.integers(0, 1), st.sampled_from(ACTIVATIONS), st.booleans(), st.booleans(), SEEDS)
def test_norm_bias_activation_and_residual(count, class_tokens, activation, has_norm, adds, seed):
    tokens = matrix("normal", 3 * count, 200, seed).view(3, count, -1) + 1
    layer = Affine(matrix("normal", 37, 200, seed + 1) / 200**0.5, torch.linspace(-3, 3, 37))
    layer.weight[:, 7] = 0
    residual = matrix("normal", 3 * count, 37, seed + 2).view(3, count, -1)
    normed = F.layer_norm(tokens.double(), (200,), eps=1e-5) if has_norm else tokens.double()
    expected = activate(normed @ layer.weight.double().T + layer.bias + adds * residual, activation)
    linear = int8.Int8Linear(layer, activation, 1e-5 if has_norm else None, class_tokens)
    torch.testing.assert_close(linear(tokens, residual if adds else None).double(), expected, atol=0.12, rtol=0)


@pytest.mark.parametrize("levels", [63, 127])
def test_a_picture_gets_the_same_bits_in_any_batch_and_beside_a_nan(monkeypatch, levels):
    tokens, layer = matrix("outliers", 1100, 300, 0).view(22, 50, -1), packed(matrix("normal", 70, 300, 1), levels, 1)
    expected = torch.cat([*map(layer, tokens.split(1))])
    tokens[3, 20, 7], expected[3, 1:] = np.inf, np.nan
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        torch.testing.assert_close(layer(tokens), expected, atol=0, rtol=0, equal_nan=True)


def test_weights_have_8_bits_with_vnni_unless_the_user_says_otherwise(monkeypatch):
    monkeypatch.delenv("FRAMEBANK_INT8_BITS", raising=False)
    for loops, bits in (("avx2", 7), ("avx_vnni", 8), ("avx512_vnni", 8)):
        monkeypatch.setattr(int16, "instruction_set", lambda loops=loops: loops)
        assert int8.weight_bits() == bits
    monkeypatch.setenv("FRAMEBANK_INT8_BITS", "7")
    assert int8.weight_bits() == 7
    monkeypatch.setenv("FRAMEBANK_INT8_BITS", "seven")
    with pytest.raises(FramebankError, match="must be 7 or 8, not 'seven'"):
        int8.weight_bits()
