"""Each path through the CPU kernels of the small layers. Whole numbers make the sums exact."""

import copy
import math

import pytest
import torch

from prcn.ops import set_backend
from prcn.ops.blocks import thin_conv
from prcn.ops.blocks.norm_pool import NormActPool
from prcn.ops.blocks.thin_conv import ThinConv2d
from prcn.ops.layers import PoolingNetwork
from tests.ops.cases import whole_numbers


@pytest.fixture(autouse=True)
def kernels_at_any_width(monkeypatch):
    """On four lanes, wide 1×1 convolutions would be left to torch."""
    monkeypatch.setattr(thin_conv, "_MOST_INPUTS_PER_OUTPUT", 1024)


def images(batch, channels, height, width):
    return whole_numbers(batch, height, width, channels, largest=2).permute(0, 3, 1, 2)


def with_whole_weights(layer):
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.copy_(whole_numbers(*parameter.shape, largest=1))
    return layer


def results(layer, x, grad):
    out = layer(x)
    wanted = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    return out, *torch.autograd.grad(out, wanted, grad.to(out))


def assert_as_in_torch(layer, x, grad=None, tolerance=0):
    twin = copy.deepcopy(layer).double()
    set_backend(twin, "reference")
    grad = images(*layer(x).shape) if grad is None else grad
    ours, theirs = results(layer, x, grad), results(twin, x.double(), grad)
    for actual, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(
            actual.double(), expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True
        )
    return ours[0]


def test_pointwise_with_every_size_of_tile():
    for channels in range(4, 70, 3):
        for pixels in range(1, 12):
            layer = with_whole_weights(ThinConv2d(channels, 73 - channels, 1))
            out = assert_as_in_torch(layer, images(1, channels, 1, pixels).requires_grad_())
            assert type(out.grad_fn).__name__ == "_PointwiseBackward"


def test_pointwise_in_the_default_layout_with_every_size_of_tile():
    for channels in range(1, 80, 3):
        for width in range(12, 28, 3):
            layer = with_whole_weights(ThinConv2d(channels + 1, 83 - channels, 1, width % 2 == 0))
            x = images(2, channels + 1, 3, width).contiguous().requires_grad_()
            out = assert_as_in_torch(layer, x)
            assert type(out.grad_fn).__name__ == "_PlanarPointwiseBackward" and out.is_contiguous()


@pytest.mark.parametrize("width", range(3, 12))
def test_pointwise_in_the_default_layout_on_few_pixels(width):
    x = images(5, 9, 3, width).contiguous().requires_grad_()
    out = assert_as_in_torch(with_whole_weights(ThinConv2d(9, 21, 1)), x)
    assert type(out.grad_fn).__name__ == "_PlanarPointwiseBackward"


@pytest.mark.parametrize("frozen", ["input", "weight", "bias"])
def test_pointwise_in_the_default_layout_over_many_parts(frozen):
    layer, x = with_whole_weights(ThinConv2d(9, 5, 1)), images(7, 9, 15, 15).contiguous()
    for name, tensor in {"input": x, "weight": layer.weight, "bias": layer.bias}.items():
        tensor.requires_grad_(name != frozen)
    assert_as_in_torch(layer, x)


def test_pointwise_in_the_default_layout_repeats_on_any_number_of_threads():
    layer, x = ThinConv2d(9, 5, 1), torch.randn(7, 9, 15, 15, requires_grad=True)
    grad, threads_before, by_threads = torch.randn(7, 5, 15, 15), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            by_threads.append(results(layer, x, grad))
    finally:
        torch.set_num_threads(threads_before)
    torch.testing.assert_close(*by_threads, rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_compiled_network_runs_the_same_kernels(layout):
    torch.compiler.reset()
    parts = ThinConv2d(2, 8, 3), NormActPool(8, 2), PoolingNetwork(8), NormActPool(8, prelu=True)
    eager = torch.nn.Sequential(*parts)
    twin = copy.deepcopy(eager)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for batch in 3, 5:  # the second makes the batch symbolic
        x, grad = torch.randn(batch, 2, 12, 12).to(memory_format=layout), images(batch, 8, 6, 6)
        ours, theirs = results(compiled, x, grad), results(eager, x, grad)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    torch.testing.assert_close(twin.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_a_compiled_pass_in_eval_mode_leaves_a_waiting_backward_pass_alone():
    torch.compiler.reset()
    block, x = NormActPool(8, 2).eval(), images(2, 8, 4, 4)
    waiting = block(x)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(block, backend="aot_eager")(x), waiting)
    waiting.sum().backward()


POINTWISE = {  # batch, inputs, outputs, size
    "many parts": (9, 12, 12, 25),
    "several panels": (3, 100, 70, 9),
    "several bundles": (2, 300, 270, 8),
    "few pixels": (1, 128, 37, 3),
    "one pixel": (1, 512, 8, 1),
    "one part of several chunks": (1, 64, 100, 13),
}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_that_is_cut_up(name, bias):
    batch, inputs, outputs, size = POINTWISE[name]
    x = images(batch, inputs, size, size).requires_grad_()
    assert_as_in_torch(with_whole_weights(ThinConv2d(inputs, outputs, 1, bias)), x)


@pytest.mark.parametrize("channels", [12, 70])
@pytest.mark.parametrize("frozen", [None, "first", "activation", "second"])
def test_pooling_network_with_a_frozen_part(channels, frozen):
    network = with_whole_weights(PoolingNetwork(channels))
    torch.nn.init.constant_(network.activation.weight, -0.5)
    if frozen:
        network.get_submodule(frozen).requires_grad_(False)
    assert_as_in_torch(network, images(5, channels, 9, 8))


@pytest.mark.parametrize("outputs", [4, 12, 24, 70])
@pytest.mark.parametrize("shape", [(40, 3, 5, 60), (2, 1, 40, 30), (1, 2, 2, 300), (3, 3, 1, 1)])
def test_first_layer_in_strips(shape, outputs):
    for kernel in 3, 5:
        layer = with_whole_weights(ThinConv2d(shape[1], outputs, kernel))
        out = assert_as_in_torch(layer, images(*shape))
        assert type(out.grad_fn).__name__ == "_FirstLayerBackward"


def test_an_infinite_pixel_spoils_only_its_own_channel_of_a_weight_gradient():
    layer, x = with_whole_weights(ThinConv2d(12, 12, 1)), images(2, 12, 9, 9)
    x[0, 1, 4, 4] = math.inf
    assert_as_in_torch(layer, x.requires_grad_())


@pytest.mark.parametrize("pool", [1, 2, 3, 4])
@pytest.mark.parametrize("slope", [None, 0.25, 0.0, -0.5])
def test_norm_act_pool_over_many_tasks(pool, slope):
    layer = NormActPool(12, pool, prelu=slope is not None)
    with torch.no_grad():
        layer.norm.weight.copy_(torch.linspace(-1, 1.2, 12).round(decimals=1))  # one is zero
        layer.norm.bias.fill_(0.3)
        if slope is not None:
            layer.activation.weight.fill_(slope)
    assert_as_in_torch(layer, images(6, 12, 21, 19).requires_grad_(), tolerance=1e-3)


def test_relu_stops_an_infinite_gradient():
    layer, x = NormActPool(8), images(4, 8, 5, 5)
    x[0, 0, 0, 0] = -9
    grad = images(4, 8, 5, 5)
    grad[0, 0, 0, 0] = math.inf
    assert all(t.isfinite().all() for t in results(layer, x.requires_grad_(), grad))


def test_results_repeat_exactly_on_any_number_of_threads():
    network = torch.nn.Sequential(
        ThinConv2d(3, 12, 3),
        NormActPool(12, 2),
        PoolingNetwork(12),
        ThinConv2d(12, 300, 1),
        NormActPool(300, prelu=True),
        ThinConv2d(300, 200, 1),
        NormActPool(200, 9),
        ThinConv2d(200, 512, 1),
        ThinConv2d(512, 30, 1),
    )
    x, grad = torch.randn(7, 20, 20, 3).permute(0, 3, 1, 2), torch.randn(7, 30, 1, 1)
    by_threads, threads_before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            by_threads.append(results(network, x, grad))
    finally:
        torch.set_num_threads(threads_before)
    for other in by_threads[1:]:
        torch.testing.assert_close(other, by_threads[0], rtol=0, atol=0)
