"""A release of torch may drop or change its private calls. That costs only speed."""

import pytest
import torch
import torch.nn.functional as F

from framebank.extractors.linear import layers
from framebank.extractors.linear.layers import cpu_has_bf16
from tests.extractors.parity import assert_close, images, loaded, make_fastest, rows_of
from tests.extractors.test_models import TINY_VIT, open_clip_folder

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="this is not an x86 build of torch")

CPU = torch.device("cpu")
FLOAT_CALLS = [
    ("mkl", "mkl", "_mkl_linear"),
    ("mkl", "mkl", "_mkl_reorder_linear_weight"),
    ("onednn", "mkldnn", "_linear_pointwise"),
    ("onednn", "mkldnn", "_reorder_linear_weight"),
]


class Without:
    """A namespace of `torch.ops` that lacks one call. Deleting the call would only make torch look it up again."""

    def __init__(self, namespace, missing):
        self.namespace, self.missing = namespace, missing

    def __getattr__(self, name):
        if name == self.missing:
            raise AttributeError(f"no operator {name}")
        return getattr(self.namespace, name)


def remove(monkeypatch, namespace, call):
    monkeypatch.setattr(torch.ops, namespace, Without(getattr(torch.ops, namespace), call))


@pytest.fixture(autouse=True)
def untried_kernels():
    layers.kernel_works.cache_clear()
    with torch.no_grad():
        yield
    layers.kernel_works.cache_clear()


@pytest.fixture(scope="module")
def tiny_clip(tmp_path_factory):
    """The model's reference, and open_clip's rows for it."""
    import open_clip

    folder = open_clip_folder(tmp_path_factory.mktemp("clip"), TINY_VIT)
    upstream, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    with torch.no_grad():
        rows = upstream.eval().encode_image(torch.stack([transform(image) for image in images()]))
    return f"open_clip:{folder}", rows


def test_the_installed_kernels_pass_their_trial():
    assert layers.kernel_works("mkl", torch.float32)
    assert layers.kernel_works("onednn", torch.float32)
    assert not cpu_has_bf16() or layers.kernel_works("onednn", torch.bfloat16)


@pytest.mark.parametrize("change", ["removed", "other arguments"])
@pytest.mark.parametrize(("library", "namespace", "call"), FLOAT_CALLS)
def test_rows_stay_right_without_a_kernel(tiny_clip, monkeypatch, caplog, library, namespace, call, change):
    make_fastest(monkeypatch, library)
    if change == "removed":
        remove(monkeypatch, namespace, call)
    else:
        monkeypatch.setattr(getattr(torch.ops, namespace), call, lambda only: only)
    reference, expected = tiny_clip
    assert_close(rows_of(loaded(reference)), expected, 0.9999)
    assert caplog.text.count("models run more slowly") == 1


def test_a_kernel_that_reads_the_freed_weights_is_not_used(monkeypatch):
    make_fastest(monkeypatch, "mkl")
    monkeypatch.setattr(
        torch.ops.mkl, "_mkl_linear", lambda values, _, weight, bias, rows: F.linear(values, weight, bias)
    )
    layer = layers.FloatLinear(layers.Affine(2 * torch.eye(2), torch.ones(2)), CPU, torch.float32)
    assert layer(torch.tensor([[1.0, 2.0]])).tolist() == [[3.0, 5.0]]


def test_rows_stay_right_without_capabilities_or_gelu_in_place(tiny_clip, monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities")
    remove(monkeypatch, "aten", "gelu_")
    reference, expected = tiny_clip
    assert not cpu_has_bf16()
    assert_close(rows_of(loaded(reference)), expected, 0.9999)


def test_the_trial_draws_none_of_the_callers_random_numbers():
    before = torch.get_rng_state()
    layers.kernel_works("mkl", torch.float32)
    assert torch.equal(torch.get_rng_state(), before)
