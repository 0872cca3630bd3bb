"""The convolution kernel against torch's layers, and whole networks against their own code."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import framebank
from framebank.extractors.convolution import layers, network
from framebank.extractors.linear import int16
from framebank.extractors.linear.layers import ACTIVATIONS, activate
from framebank.pipeline.store.store import Store
from tests import released
from tests.extractors import checkpoints
from tests.extractors.parity import assert_close, images, loaded, pixels_of
from tests.videos import write_colours

pytestmark = pytest.mark.skipif(not int16.instruction_set(), reason=str(int16.missing_reason()))
INSTRUCTION_SETS = [name for name in int16.INSTRUCTION_SETS if int16.kernel and int16.kernel.supports(name)]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=INSTRUCTION_SETS)
def each_instruction_set(request, monkeypatch):
    monkeypatch.setattr(int16, "instruction_set", lambda: request.param)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_near(ours, theirs, error=1e-3):
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() <= error * (1 + theirs.abs().max())


@st.composite
def windows(draw):
    """A layer's kernel size, stride and padding, and the size of its input."""
    axes = draw(st.sampled_from([2, 2, 3]))

    def each(*choices):
        return draw(st.tuples(*[st.sampled_from(choices)] * axes))

    kernel, stride = draw(st.sampled_from([((1, 3, 3)[-axes:], (1,) * axes), (each(1, 2, 3, 7), each(1, 1, 2, 3))]))
    padding = tuple(min(pad, size // 2) for pad, size in zip(each(0, 1, 3), kernel, strict=True))
    return kernel, stride, padding, tuple(size + more for size, more in zip(kernel, each(0, 1, 4, 9), strict=True))


@pytest.mark.slow
@settings(max_examples=300)
@given(
    windows(),
    st.sampled_from([(1, 3, 64), (1, 17, 5), (1, 300, 33), (2, 48, 48), (12, 4, 4), (3, 1, 2), (70, 1, 1), (5, 1, 1)]),
    st.sampled_from(ACTIVATIONS),
    st.sampled_from(["no", "yes", "in place"]),
)
def test_a_convolution_is_torchs_with_the_same_bits_in_each_instruction_set(window, channels, activation, has_residual):
    (kernel, stride, padding, size), (groups, inputs, outputs) = window, channels
    kind, norm = (nn.Conv2d, nn.BatchNorm2d) if len(size) == 2 else (nn.Conv3d, nn.BatchNorm3d)
    convolution = kind(groups * inputs, groups * outputs, kernel, stride, padding, groups=groups, bias=inputs > 3)
    upstream = checkpoints.stirred(nn.Sequential(convolution, norm(groups * outputs)))
    values = noise(2, groups * inputs, *size)
    expected = upstream(values)
    residual = None if has_residual == "no" else noise(*expected.movedim(1, -1).shape).movedim(-1, 1)
    expected = activate(expected if residual is None else expected + residual, activation)
    outputs = []
    for name in INSTRUCTION_SETS:
        with mock.patch.object(int16, "instruction_set", return_value=name):
            layer = layers.Convolution(*upstream)
        layer.activation, layer.overwrites_residual = activation, has_residual == "in place"
        outputs.append(layer(values, None if residual is None else residual.clone()))
        assert torch.equal(outputs[-1], outputs[0])
    assert_near(outputs[0], expected)


@pytest.mark.usefixtures("each_instruction_set")
@given(windows(), st.sampled_from([1, 20, 64, 70]))
def test_max_pooling_is_torchs(window, channels):
    *settings, size = window
    pool, values = (nn.MaxPool2d if len(size) == 2 else nn.MaxPool3d)(*settings), noise(2, channels, *size) - 3
    assert torch.equal(layers.MaxPool(pool)(values), pool(values))


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("side", [1, 3])
@pytest.mark.parametrize("scale", [0, 1e-12, 1, 1e12])
def test_no_sum_overflows_and_an_outlier_fits(side, scale):
    upstream = nn.Conv2d(512, 2, side, bias=False)
    upstream.weight.fill_(1)[1, 1:] = 0
    values = torch.full((2, 512, 4, 4), float(scale))
    values[1, 1:] = 0
    torch.testing.assert_close(layers.Convolution(upstream)(values), upstream(values), rtol=1e-3, atol=0)


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("side", [1, 3])
def test_an_item_has_the_same_bits_in_any_batch_on_any_threads(side):
    layer, values = layers.Convolution(nn.Conv2d(400, 400, side, padding=side // 2)), noise(9, 400, 13, 13)
    values[0] = torch.nan
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        together = layer(values)
    finally:
        torch.set_num_threads(threads)
    assert together[0].isnan().all()
    assert torch.equal(together[1:], torch.cat([layer(item[None]) for item in values[1:]]))
    with pytest.raises(ValueError, match="do not fit the layer"):
        layer(values[:, 1:])


def test_a_large_outputs_memory_is_used_again_only_when_no_view_of_it_is_left():
    layer, values = layers.Convolution(nn.Conv2d(1, 512, 1)), noise(1, 1, 128, 128)
    view = layer(values)[0, :, :2]
    address, expected = view.data_ptr(), view.clone()
    other = layer(-values)
    assert other.data_ptr() != address
    assert torch.equal(view, expected)
    del view
    assert layer(values).data_ptr() == address


def timm_model(folder, architecture):
    upstream = checkpoints.stirred(timm.create_model(architecture))
    save_file(upstream.state_dict(), folder / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": upstream.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    upstream.reset_classifier(0)
    return upstream


@pytest.mark.parametrize(
    "architecture", ["test_resnet", "test_efficientnet", "test_efficientnet_gn", "test_convnext", "test_byobnet"]
)
def test_timms_networks_give_their_own_rows_in_int16(tmp_path, architecture):
    upstream, model = timm_model(tmp_path, architecture), loaded(f"timm:{tmp_path}", "int16")
    pixels = pixels_of(model, images()[:2])
    assert (model.precision, model.notices) == ("int16", [])
    assert_close(model.encode(pixels), upstream(model.normalised(pixels)), 0.99999)
    assert not any(map(layers.can_replace, network.in_int16(model, upstream, model.normalised(pixels)).modules()))


@pytest.mark.parametrize("name", ["wsl", "ircsn"])
def test_wsl_and_ircsn_give_their_makers_rows_in_int16(tmp_path, name):
    upstream, model = getattr(checkpoints, name)(tmp_path), loaded(f"{name}={tmp_path}", "int16")
    pixels = pixels_of(model, images()[:2])[..., :96, :96]
    values = model.normalised(pixels)
    pixels, values = (pixels[None], values.transpose(0, 1)[None]) if model.segment else (pixels, values)
    assert model.precision == "int16"
    assert_close(model.encode(pixels), upstream(values), 0.99999)


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_a_store_of_the_last_release_takes_more_videos_and_gives_them_the_same_rows(here, second_release):
    """That release ran these in fp32, and gave this layout of irCSN other statistics than its card does."""
    checkpoints.wsl(here / "wsl"), checkpoints.ircsn(here / "ircsn", "mmaction2")
    (here / "timm").mkdir(), timm_model(here / "timm", "test_resnet")
    models = [f"wsl={here / 'wsl'}", f"ircsn={here / 'ircsn'}", f"timm:{here / 'timm'}"]
    shutil.copy(write_colours(here / "old.mp4", "red"), "new.mp4")
    code = f"import framebank; framebank.extract('old.mp4', 'store', model={models}, device='cpu')"
    done = released.python(second_release, "-c", code)
    assert done.returncode == 0, done.stderr
    framebank.extract("new.mp4", "store", model=models, precision="int16")
    features = Store("store").features
    assert len(features) == 3
    for feature in features:
        assert_close(*(torch.tensor(feature[video].features) for video in ("new", "old")), 0.99999)


@pytest.mark.weights
def test_resnet50_keeps_the_bound_on_real_frames():
    """In bf16 it does not."""
    fast, exact = (loaded("timm:resnet50.a1_in1k", precision) for precision in ("int16", "fp32"))
    pixels = pixels_of(fast, images()[:4])
    assert fast.precision == "int16"
    assert_close(fast.encode(pixels), exact.encode(pixels), 0.9999)


class Tangled(nn.Module):
    """A residual that is used again later, one that is broadcast, and a convolution whose output is used twice."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Conv2d(3, 3, 3, padding=1) for _ in range(4))

    def forward(self, values):
        first = self.a(values)
        second = (self.b(values) + first).relu()
        third = first.mean((2, 3), keepdim=True) + self.c(second)
        fourth = self.d(third)
        return self.d(fourth.relu() + fourth) + first


class Branching(Tangled):
    def forward(self, values):
        return self.a(values) if values.sum() > 0 else self.b(values)


class Mutating(Tangled):
    """The tracer takes `+=` for a sum that leaves its terms alone."""

    def forward(self, values):
        first = alias = self.a(values)
        first += self.b(values)
        return first * alias


def test_a_network_is_moved_to_the_kernel_only_if_it_computes_the_same(tmp_path):
    checkpoints.wsl(tmp_path)
    model, values = loaded(f"wsl={tmp_path}", "int16"), noise(2, 3, 8, 8)
    tangled = checkpoints.stirred(Tangled())
    assert_near(network.in_int16(model, tangled, values[:1])(values), tangled(values))
    assert network.in_int16(model, Branching(), values) is None
    assert model.notices == []
    assert network.in_int16(model, checkpoints.stirred(Mutating()), values) is None
    assert model.notices == ["wsl's convolutions run in fp32, since int16 differs too much"]


def test_another_thread_may_run_a_model_while_one_is_loaded(tmp_path):
    checkpoints.wsl(tmp_path)
    model, other, values, outputs = loaded(f"wsl={tmp_path}", "int16"), nn.Linear(8, 2), noise(2, 3, 8, 8), []

    class Interrupted(Tangled):
        def forward(self, pixels):
            with ThreadPoolExecutor(1) as thread:
                outputs.append(thread.submit(other, values).result())
            return super().forward(pixels)

    assert network.in_int16(model, Interrupted(), values) is not None
    assert torch.equal(outputs[0], other(values))


def test_without_the_kernel_a_network_runs_in_fp32(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "kernel", None)
    upstream, model = checkpoints.wsl(tmp_path), loaded(f"wsl={tmp_path}", "int16")
    assert model.precision == "fp32"
    assert model.notices == [f"wsl's convolutions run in fp32, at about half the speed: {int16.NOT_BUILT}"]
    assert_close(model.encode(model.test_input()), upstream(model.normalised(model.test_input())), 0.99999)
