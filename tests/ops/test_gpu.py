"""What only a GPU can show. `make gpu-check` runs these with the shared cases."""

import subprocess
import sys

import pytest
import torch

from prcn.ops import PRCConv2d, connectome_pool
from prcn.ops.backends import self_check
from tests.fixtures import ROOT

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[1, 2], ids=["fused", "pooling kernel"])
def layer(request):
    return PRCConv2d(8, 8, 3, request.param, 1, G=4, CMP=2, backend="cuda").cuda()


def step(layer, x):
    x = x.detach().requires_grad_()
    out = layer(x)
    return out.detach(), *torch.autograd.grad(out, (x, layer.weight, layer.bias), out.detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_self_check_passes_and_draws_no_random_number(layer, dtype, monkeypatch):
    monkeypatch.setattr(self_check, "_passed", {})
    layer.backend, x = "auto", torch.randn(4, 8, 16, 16, device="cuda", dtype=dtype)
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    step(layer.to(dtype), x)
    assert list(self_check._passed.values()) == [True, True]  # the reference, and one program
    torch.testing.assert_close((torch.get_rng_state(), torch.cuda.get_rng_state()), states)


def test_an_unchecked_kernel_stays_out_of_a_graph(layer, monkeypatch):
    x, graph = torch.randn(4, 8, 16, 16, device="cuda"), torch.cuda.CUDAGraph()
    monkeypatch.setattr(self_check, "_passed", {})
    with torch.no_grad():
        layer.backend = "reference"
        expected = layer(x)
        layer.backend = "auto"
        with pytest.warns(UserWarning, match="capturing"), torch.cuda.graph(graph):
            captured = layer(x)
    graph.replay()
    torch.testing.assert_close(captured, expected, rtol=1e-2, atol=1e-2)
    assert list(self_check._passed) == [("cuda back end", layer.CMP)]  # and no program


def test_no_context_is_opened_on_a_gpu_that_is_not_used():
    script = """
import torch
from prcn.ops import PRCConv2d, cuda
assert cuda.why_unavailable() is None
assert not torch._C._cuda_hasPrimaryContext(0)
if torch.cuda.device_count() > 1:
    torch.cuda.set_device(1)
    PRCConv2d(2, 2, 3, G=2, CMP=2).cuda()(torch.ones(1, 2, 5, 5, device="cuda")).sum().backward()
    assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_side_stream(layer):
    values = torch.randn(32, 8, 16, 16, device="cuda")
    expected, x, side = step(layer, values), torch.zeros_like(values), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would still see zeros
        x.copy_(values)
        actual = step(layer, x)
    side.synchronize()
    torch.testing.assert_close(actual, expected)


def test_graph_replay(layer):
    x, side, graph = (
        torch.randn(32, 8, 16, 16, device="cuda"),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(layer, x)
    with torch.cuda.graph(graph, stream=side):
        captured = step(layer, x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(layer, x))


def test_a_step_does_not_wait_for_the_gpu(layer):
    x = torch.randn(32, 8, 16, 16, device="cuda")
    step(layer, x)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    layer.connectome_bits.copy_(layer.connectome_bits.clone())  # as DDP does
    step(layer, x)
    assert not torch.cuda.current_stream().query()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_second_gpu(layer):
    x = torch.randn(4, 8, 16, 16, device="cuda:0")
    expected = step(layer, x)
    actual = step(layer.to("cuda:1"), x.to("cuda:1"))
    torch.testing.assert_close(actual, expected, check_device=False)
    assert torch.cuda.current_device() == 0


def test_tensors_past_2_to_the_31():
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")
    x = torch.zeros(2**17 + 2, 4, 64, 64, device="cuda", dtype=torch.float16)
    x[-2:].normal_()
    layer = PRCConv2d(4, 4, 3, padding=1, G=2, CMP=2, backend="cuda").to(x)
    for operation in layer, lambda x: connectome_pool(x, torch.arange(4), 2, backend="cuda"):
        results = []
        for images in x.detach().requires_grad_(), x[-2:].clone().requires_grad_():
            out = operation(images)
            (grad,) = torch.autograd.grad(out, images, out.detach())
            results.append((out[-2:].detach().clone(), grad[-2:].clone()))
            del out, grad
        torch.testing.assert_close(*results, rtol=0, atol=0)
