"""Choosing the class of a linear layer by precision."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from framebank.extractors.linear import int16
from framebank.extractors.linear.layers import Activation, Affine, AutogradLinear, FloatLinear, Norm, dtype_of

Layer = Callable[..., Any]
"""Takes tokens and returns the outputs. A layer without a norm also takes a residual, and adds the outputs to it."""


def linear_layer(
    weights: Affine,
    precision: str,
    device: torch.device,
    norm: Norm | None = None,
    activation: Activation = "none",
    keeps_fp32: bool = False,
) -> Layer:
    """Return a layer that applies the norm, the weights and the activation.

    `precision` is a floating-point one, `int16`, or one of the two in which texts are encoded:
    - `autograd` is fp32 on the weights as they are, so it costs no time to build and passes gradients.
    - `int16_arrays` is the int16 kernel on NumPy arrays. For the few tokens of a query, tensors cost a tenth more.

    Only those two take a norm with a scale and a shift; for the others, fold them in with `Affine.after_norm`.
    `Int16Linear` explains `keeps_fp32`.
    """
    eps, scale_and_shift = (norm.eps, norm.scale_and_shift) if norm else (None, None)
    if precision == "autograd":
        return AutogradLinear(weights, activation, norm)
    if precision == "int16_arrays":
        packed = int16.PackedLayer(weights.weight, weights.bias, norm=scale_and_shift)
        return (
            packed.on_arrays
            if eps is None
            else functools.partial(packed.on_arrays, activation=activation, norm_eps=eps)
        )
    assert scale_and_shift is None
    if precision == "int16":
        return int16.Int16Linear(weights, activation, eps, keeps_fp32)
    return FloatLinear(weights, device, dtype_of(precision), activation, eps)
