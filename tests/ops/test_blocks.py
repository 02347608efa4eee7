"""The CPU fast paths of the small layers against torch's own layers in float64."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prcn.ops.blocks.norm_pool import NormActPool
from prcn.ops.blocks.thin_conv import ThinConv2d
from prcn.ops.layers import PoolingNetwork

channels, side = st.integers(4, 45), st.integers(3, 14)


def images(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


def assert_matches_torch(layer, x, input_gradient=True):
    twin, results = copy.deepcopy(layer).double(), []
    for module, inputs in (layer, x), (twin, x.double()):
        out = module(inputs.requires_grad_(input_gradient))
        wanted = [*module.parameters(), inputs] if input_gradient else list(module.parameters())
        grad = torch.linspace(-9, 9, out.numel()).cos().view(out.shape).to(out)
        results.append([out, *torch.autograd.grad(out, wanted, grad), *module.buffers()])
        assert type(out.grad_fn).__name__.startswith("_") == (module is layer)
    for ours, theirs in zip(*results, strict=True):
        tolerance = 1e-4 * max(1, theirs.abs().max().item())
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance)


@given(
    st.integers(1, 9), channels, side, side, st.integers(1, 3), st.sampled_from([None, 0.25, -0.5])
)
def test_norm_act_pool(batch, channels, height, width, pool, slope):
    torch.manual_seed(0)
    layer = NormActPool(channels, pool, prelu=slope is not None)
    with torch.no_grad():
        layer.norm.weight.normal_()
        layer.norm.bias.normal_()
        if slope:
            layer.activation.weight.fill_(slope)
    x = (2 * images(batch, channels, height, width)).round() + 5  # with ties
    assert_matches_torch(layer, x)
    with torch.no_grad():
        assert layer.eval().takes_fast_path(x)
        torch.testing.assert_close(layer(x), layer(x.contiguous()), rtol=1e-4, atol=1e-4)


def test_a_large_mean_does_not_swamp_the_variance():
    layer, x = NormActPool(8), images(16, 8, 30, 30) + 1e4
    layer.norm.momentum = 1.0
    layer(x)
    torch.testing.assert_close(layer.norm.running_var, x.double().var((0, 2, 3)).float())


@pytest.mark.parametrize("training", [True, False])
def test_norm_act_pool_propagates_nan(training):
    layer, x = NormActPool(8, 2).train(training), images(2, 8, 4, 4)
    x[0, 3, 1, 0], x[1, 2, :2, :2] = math.nan, -math.inf
    with torch.no_grad():
        ours, theirs = layer(x), layer(x.contiguous())
    assert ours.isnan().any()
    torch.testing.assert_close(ours, theirs, equal_nan=True)


@given(st.integers(1, 9), channels, channels, side, side, st.booleans())
def test_pointwise(batch, inputs, outputs, height, width, bias):
    torch.manual_seed(0)
    assert_matches_torch(ThinConv2d(inputs, outputs, 1, bias), images(batch, inputs, height, width))
    assert_matches_torch(PoolingNetwork(inputs, bias), images(batch, inputs, height, width))


@given(st.integers(1, 5), st.integers(1, 4), channels, side, side, st.sampled_from([3, 5]))
def test_first_layer(batch, inputs, outputs, height, width, kernel):
    torch.manual_seed(0)
    layer, x = ThinConv2d(inputs, outputs, kernel), images(batch, inputs, height, width)
    assert_matches_torch(layer, x, input_gradient=False)
    assert not layer.takes_fast_path(x.requires_grad_())


def test_the_reference_back_end_turns_the_fast_paths_off():
    x = images(2, 8, 4, 4)
    assert not NormActPool(8, backend="reference").takes_fast_path(x)
    assert not ThinConv2d(8, 8, 1, backend="reference").takes_fast_path(x)


@pytest.mark.parametrize("build", [lambda: NormActPool(8, 2), lambda: PoolingNetwork(8)])
def test_saved_tensor_hooks_may_change_the_layout(build):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        assert_matches_torch(build(), images(4, 8, 6, 6))


@pytest.mark.parametrize("build", [lambda: NormActPool(8, 2), lambda: PoolingNetwork(8)])
def test_hooked_and_replaced_activations_are_not_bypassed(build):
    layer, x, calls = build(), images(4, 8, 6, 6), []
    layer.activation.register_forward_hook(lambda *_: calls.append(1))
    layer(x)
    assert calls == [1]
    layer.activation = torch.nn.GELU()
    torch.testing.assert_close(layer(x), layer(x.contiguous()))
