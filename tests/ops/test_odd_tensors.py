"""Tensors whose memory is not what a kernel would take it for."""

import copy
import math
import subprocess
import sys

import pytest
import torch

from prcn.ops import PRCConv2d, connectome_conv2d, connectome_pool, set_backend
from prcn.ops.blocks.norm_pool import NormActPool
from prcn.ops.blocks.thin_conv import ThinConv2d
from prcn.ops.errors import LayerError
from tests.fixtures import ROOT

# Name: the layer, and the size of input at which its output is one pixel.
LAYERS = {
    "whole layer": (lambda: PRCConv2d(4, 8, 3, G=4, CMP=2, mix="conv"), 3),
    "operation": (lambda: PRCConv2d(4, 8, 3, G=4, CMP=2), 3),
    "1×1": (lambda: ThinConv2d(4, 8, 1), 1),
    "first layer": (lambda: ThinConv2d(4, 8, 3), 1),
    "norm": (lambda: NormActPool(4, 2), 2),
}


def images(size):
    return torch.randn(3, size, size, 4).permute(0, 3, 1, 2)


def with_its_reference(layer):
    reference = copy.deepcopy(layer)
    set_backend(reference, "reference")
    return layer, reference


@pytest.mark.parametrize("gradient", ["without memory", "lazily negated"])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_that_torch_keeps_lazily(name, gradient):
    make, size = LAYERS[name]
    x, results = images(size), []
    for layer in with_its_reference(make()):
        out = layer(x)
        if gradient == "without memory":
            out.sgn().sum().backward()
        else:
            out.backward(torch._neg_view(torch.ones_like(out)))
        results.append([parameter.grad for parameter in layer.parameters()])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("change", [torch.Tensor.half, lambda weight: weight[:2].clone()])
@pytest.mark.parametrize("name", ["whole layer", "operation", "1×1", "first layer"])
def test_a_weight_that_changes_before_the_backward_pass_is_an_error(name, change):
    layer = LAYERS[name][0]()
    out = layer(images(6))
    layer.weight.data = change(layer.weight.data)
    with pytest.raises((LayerError, RuntimeError), match="has changed|type"):
        out.sum().backward()


def test_a_hook_may_store_the_pools_winners_in_another_layout(fused):
    def pack(tensor):
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor

    x = torch.randn(2, 8, 3, 3, device=fused.device, requires_grad=True)
    connectome, grads = torch.randperm(8), []
    for backend in fused.backend, "reference":
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            out = connectome_pool(x, connectome, 2, backend=backend)
        grads.append(torch.autograd.grad(out.sum(), x))
    torch.testing.assert_close(*grads)


def test_an_infinite_pixel_in_the_last_row_spoils_only_the_taps_over_it(fused):
    x = torch.ones(1, 1, 12, 12, device=fused.device)
    x[0, 0, -1, 5] = math.inf
    weight = torch.ones(1, 1, 3, 3, device=fused.device, requires_grad=True)
    connectome_conv2d(x, weight, None, torch.arange(1), 1, backend=fused.backend).sum().backward()
    assert weight.grad[0, 0].tolist() == [[100] * 3, [100] * 3, [math.inf] * 3]


def test_an_infinite_running_variance_stays_infinite():
    x = images(4)
    for layer in with_its_reference(NormActPool(4)):
        layer.norm.running_var.fill_(math.inf)
        layer(x)
        assert layer.norm.running_var.tolist() == [math.inf] * 4


def test_a_graph_of_the_gradient_keeps_float32_under_autocast():
    x, grads = images(4).requires_grad_(), []
    layer = ThinConv2d(4, 8, 1)
    for is_autocast in True, False:
        out = layer(x).square().sum()
        with torch.autocast("cpu", enabled=is_autocast):
            grads.append(torch.autograd.grad(out, x, create_graph=True))
    torch.testing.assert_close(*grads, rtol=1e-5, atol=1e-6)


def test_the_layers_need_no_numpy():
    script = """
import sys
sys.modules["numpy"] = None
import prcn, torch
prcn.PRCConv2d(2, 2, 3, G=2, CMP=2)(torch.randn(1, 2, 4, 4)).sum().backward()
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], cwd=ROOT, check=True)
