"""Plain eager calls skip torch's dispatcher. They must behave as the operator does."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from prcn.ops import connectome_conv2d, connectome_pool
from prcn.ops.errors import LayerError
from tests.ops.cases import Case, conv_inputs, run_conv


class SeenByDispatch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.names.append(str(function))
        return function(*arguments, **keywords or {})


class SeenAsFunctions(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.names.append(str(function))
        return function(*arguments, **keywords or {})


def inputs_on(target, dtype=torch.float32):
    *floats, connectome = conv_inputs(Case())
    floats = [torch.randn(t.shape).to(target.device, dtype).requires_grad_() for t in floats]
    return floats, connectome.to(target.device)


def both_passes(floats, connectome, target):
    out = run_conv(Case(), *floats, connectome, target.backend)
    return out, *torch.autograd.grad(out, floats, out.detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", [SeenByDispatch, SeenAsFunctions])
def test_a_mode_sees_the_operator_and_gets_the_same_bits(fused, mode, dtype):
    floats, connectome = inputs_on(fused, dtype)
    direct = both_passes(floats, connectome, fused)
    with mode() as seen:
        watched = both_passes(floats, connectome, fused)
    assert "prcn.connectome_conv2d.default" in seen.names
    torch.testing.assert_close(direct, watched, rtol=0, atol=0)


def test_a_mode_around_only_the_backward_pass_sees_its_operator(fused):
    floats, connectome = inputs_on(fused)
    loss = run_conv(Case(), *floats, connectome, fused.backend).sum()
    with SeenByDispatch() as seen:
        loss.backward()
    assert "prcn.connectome_conv2d_backward.default" in seen.names


def test_lazily_negated_tensors(fused):
    (x, weight, bias), connectome = inputs_on(fused)
    expected = run_conv(Case(), -x, weight, bias, connectome, fused.backend)
    actual = run_conv(Case(), torch._neg_view(x), weight, bias, connectome, fused.backend)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    "change",
    [
        {"weight": torch.ones(12, 1, 3, 3, dtype=torch.float64)},
        {"bias": torch.ones(11)},
        {"connectome": torch.arange(12.0)},
        {"connectome": torch.zeros(12, dtype=torch.int64)},
        {"x": torch.ones(3, 3, 2, 2)},
        {"pool_size": 5},
        {"pool_size": 1.5},
        {"stride": 2.0},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_good_call_lets_no_later_bad_one_through(change):
    names = "x", "weight", "bias", "connectome"
    arguments = dict(zip(names, conv_inputs(Case()), strict=True)) | {"pool_size": 2, "stride": 2}
    connectome_conv2d(**arguments)
    with pytest.raises(LayerError):
        connectome_conv2d(**arguments | change)


def test_sizes_in_lists():
    tensors = conv_inputs(Case())
    expected = connectome_conv2d(*tensors, 2, padding=2)
    assert torch.equal(connectome_conv2d(*tensors, 2, padding=[2, 2]), expected)


def test_a_gpus_connectome_is_checked_again_when_it_changes(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    x, connectome = torch.ones(1, 4, 2, 2), torch.arange(4)
    connectome_pool(x, connectome, 2, backend="reference")
    connectome[0] = 1
    with pytest.raises(LayerError, match="not a permutation"):
        connectome_pool(x, connectome, 2, backend="reference")
