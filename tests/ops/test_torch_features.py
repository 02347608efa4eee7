"""The operators inside torch: opcheck, compile, autocast and autograd's corners."""

import pytest
import torch

from prcn.ops import PRCConv2d, connectome_pool
from prcn.ops.backends import conv_operator, pool_operator
from tests.ops.cases import Case, conv_inputs, run_conv


@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck_conv(fused, channels_last):
    *floats, connectome = (t.to(fused.device) for t in conv_inputs(Case()))
    floats = [t.requires_grad_() for t in floats]
    settings = 2, 3, [1, 1], [1, 1, 1, 1], [1, 1], fused.backend, channels_last
    torch.library.opcheck(conv_operator.forward, (*floats, connectome, *settings, True))
    x, weight, bias = (t.detach() for t in floats)
    out, winners = conv_operator.forward(x, weight, bias, connectome, *settings, True)
    arguments = out, x, weight, connectome, winners, *settings, True, True
    torch.library.opcheck(conv_operator.backward, arguments)


def test_opcheck_pool(fused):
    x = torch.randn(2, 12, 3, 4, device=fused.device, requires_grad=True)
    connectome = torch.randperm(12, device=fused.device)
    arguments = connectome, 2, 3, fused.backend, True
    torch.library.opcheck(pool_operator.forward, (x, *arguments))
    out, winners = pool_operator.forward(x.detach(), *arguments)
    torch.library.opcheck(pool_operator.backward, (out, connectome, winners, 2, fused.backend))


def test_compiles_to_one_graph_at_any_size(target):
    torch.compiler.reset()
    layer = PRCConv2d(3, 4, 3, padding="same", G=8, CMP=2, backend=target.backend).to(target.device)
    connectome = torch.randperm(4, device=target.device)

    def network(x):
        return connectome_pool(layer(x), connectome, 2, backend=target.backend)

    # Inductor takes a while to start, so it is used where its code runs for real.
    real = target.backend == target.device
    compiled = torch.compile(network, fullgraph=True, backend="inductor" if real else "aot_eager")
    for shape in [(2, 3, 6, 7), (19, 3, 8, 5), (32, 3, 7, 7)]:
        x = torch.randn(shape, device=target.device, requires_grad=True)
        ours, eager = (
            (out, *torch.autograd.grad(out.square().sum(), (x, layer.weight, layer.bias)))
            for out in (compiled(x), network(x))
        )
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)


def test_autocast(target):
    layer = PRCConv2d(3, 4, 3, G=8, CMP=2, backend=target.backend).to(target.device)
    x = torch.randn(2, 3, 6, 6, device=target.device, requires_grad=True)
    with torch.autocast(target.device, dtype=torch.bfloat16):
        out = layer(x)
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert x.grad.dtype == layer.weight.grad.dtype == torch.float32
    torch.testing.assert_close(out.float(), layer(x), rtol=0.03, atol=0.03)


def test_reference_has_second_derivatives():
    case = Case(batch=1, channels=2, filters=2, outputs=1, size=(3, 3))
    *floats, connectome = conv_inputs(case)
    floats = [torch.randn(t.shape, dtype=torch.float64, requires_grad=True) for t in floats]
    assert torch.autograd.gradgradcheck(
        lambda *inputs: run_conv(case, *inputs, connectome, "reference"), floats
    )


def test_fused_second_derivatives_name_the_reference(fused):
    layer = PRCConv2d(2, 2, 3, G=2, CMP=2, backend=fused.backend).to(fused.device)
    x = torch.randn(1, 2, 4, 4, device=fused.device, requires_grad=True)
    for out in layer(x), connectome_pool(x, torch.arange(2), 2, backend=fused.backend):
        (grad,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="backend='reference'"):
            grad.sum().backward()


def test_inference_mode_and_unbatched_input(target):
    layer = PRCConv2d(3, 4, 3, G=8, CMP=2, backend=target.backend).to(target.device)
    x = torch.randn(1, 3, 6, 6, device=target.device)
    expected = layer(x)[0]
    with torch.inference_mode():
        assert torch.equal(layer(x[0]), expected)


def test_channels_last_stays_channels_last(fused):
    layer = PRCConv2d(3, 4, 3, G=8, CMP=2, backend=fused.backend).to(fused.device)
    x = torch.randn(2, 3, 6, 6, device=fused.device)
    assert layer(x).is_contiguous()
    assert layer(x.to(memory_format=torch.channels_last)).stride(1) == 1


def test_backward_keeps_only_the_input_and_a_byte_per_unit(fused):
    layer = PRCConv2d(4, 2, 3, padding=1, G=8, CMP=4, backend=fused.backend).to(fused.device)
    x, saved = torch.randn(16, 4, 5, 5, device=fused.device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        layer(x)
    assert sum(saved) == x.nbytes + layer.weight.nbytes + layer.connectome.nbytes + 16 * 8 * 25
