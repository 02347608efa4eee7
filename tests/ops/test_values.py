"""Values and gradients of every back end against the oracle."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prcn.ops import connectome_conv2d, connectome_pool
from tests.ops import oracle
from tests.ops.cases import (
    CASES,
    Case,
    as_array,
    assert_exact,
    check_conv,
    check_pool,
    conv_inputs,
    expected_conv,
    run_conv,
    upstream_gradient,
)

both_operations = pytest.mark.parametrize("check", [check_conv, check_pool])


@both_operations
@pytest.mark.parametrize("name", CASES)
def test_cases(target, name, check):
    check(CASES[name], target)


@st.composite
def cases(draw):
    def two(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    def divisor(number):
        return draw(st.sampled_from([d for d in range(1, number + 1) if number % d == 0]))

    channels, filters = draw(st.integers(1, 6)), draw(st.integers(1, 6))
    pool_size = divisor(channels * filters)
    kernel = draw(st.sampled_from([(3, 3), (5, 5), (2, 4), (7, 3), (1, 1)]))
    stride, dilation = (two(1, 3), two(1, 2)) if draw(st.booleans()) else ((1, 1), (1, 1))
    padding = two(0, 3)
    size = tuple(
        max(1, d * (k - 1) + 1 - 2 * p) + extra
        for d, k, p, extra in zip(dilation, kernel, padding, two(0, 14), strict=True)
    )
    outputs = divisor(channels * filters // pool_size)
    return Case(
        batch=draw(st.integers(0, 19)),
        channels=channels,
        filters=filters,
        pool_size=pool_size,
        outputs=outputs,
        size=size,
        kernel=kernel,
        stride=stride,
        padding=padding,
        dilation=dilation,
        bias=draw(st.booleans()),
    )


@both_operations
@settings(max_examples=50)
@given(case=cases())
def test_random_shapes(target, check, case):
    torch.manual_seed(0)
    check(case, target)


def channels_last(tensor):
    return tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def sliced(tensor):
    return torch.stack([tensor + 1, tensor], dim=-1)[..., 1]


def off_alignment(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def expanded(tensor):
    return tensor[:1].expand_as(tensor)


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


@both_operations
@pytest.mark.parametrize("arrange", [channels_last, sliced, off_alignment, expanded, transposed])
@pytest.mark.parametrize("name", ["mean of three", "many channels", "one channel"])
def test_layouts(target, name, arrange, check):
    check(CASES[name], target, arrange=arrange)


@both_operations
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [(4, 4), (3, 5)])
def test_half_precision(target, dtype, size, check):
    check(Case(size=size), target, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_results_are_rounded_once(fused, dtype):
    """On real numbers, whose sums a narrow type cannot hold."""
    case = Case(batch=9, size=(12, 13))
    *floats, connectome = conv_inputs(case)
    floats = [torch.randn(t.shape).to(fused.device, dtype).requires_grad_() for t in floats]
    out = run_conv(case, *floats, connectome, fused.backend)
    grad = torch.randn_like(out)
    expected, gradients = expected_conv(case, *floats, connectome)
    actual = out, *torch.autograd.grad(out, floats, grad)
    half_a_step = torch.finfo(dtype).eps / 2
    for ours, theirs in zip(actual, (expected, *gradients(as_array(grad))), strict=True):
        assert ours.dtype == dtype
        np.testing.assert_allclose(as_array(ours), theirs, rtol=half_a_step, atol=2e-5)


def test_half_precision_sums_in_float32(fused):
    x = torch.ones(1, 1024, 1, 8, dtype=torch.bfloat16, device=fused.device)
    out = connectome_pool(x, torch.arange(1024), 1, 1, backend=fused.backend)
    assert (out == 1).all()  # a bfloat16 sum would stall at 256


def test_real_numbers(target):
    case = Case(batch=9, size=(12, 13), kernel=(5, 5), padding="same")
    *floats, connectome = conv_inputs(case)
    floats = [torch.randn(t.shape).to(target.device).requires_grad_() for t in floats]
    out = run_conv(case, *floats, connectome, target.backend)
    grad = torch.randn_like(out)
    expected, gradients = expected_conv(case, *floats, connectome)
    actual = out, *torch.autograd.grad(out, floats, grad)
    for ours, theirs in zip(actual, (expected, *gradients(as_array(grad))), strict=True):
        np.testing.assert_allclose(as_array(ours), theirs, rtol=1e-4, atol=1e-4)


def test_the_first_of_a_tie_takes_the_whole_gradient(target):
    connectome = torch.tensor([2, 0, 1])
    x = torch.ones(1, 3, 2, 2, device=target.device, requires_grad=True)
    connectome_pool(x, connectome, 3, backend=target.backend).sum().backward()
    assert x.grad.sum((0, 2, 3)).tolist() == [0, 0, 4]

    x.grad, weight = None, torch.ones(3, 1, 3, 3, device=target.device)
    connectome_conv2d(
        x, weight, None, connectome, 3, padding=1, backend=target.backend
    ).sum().backward()
    assert x.grad.sum((0, 2, 3)).tolist() == [0, 0, 16]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_pool_of_special_values(target, value):
    x, connectome = torch.randn(2, 6, 4, 4).round(), torch.randperm(6)
    x[torch.rand_like(x) < 0.5] = value
    x = x.to(target.device).requires_grad_()
    out = connectome_pool(x, connectome, 3, backend=target.backend)
    expected, gradient = oracle.pool(as_array(x), connectome.numpy(), 3, 2)
    out.sum().backward()
    assert_exact(out, expected)
    assert_exact(x.grad, gradient(np.ones(out.shape)))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("spoilt", ["input", "weight", "bias"])
def test_conv_of_special_values(target, spoilt, value):
    case = Case(padding="valid", outputs=None)
    x, weight, bias, _ = conv_inputs(case)
    connectome = torch.tensor([0, 4, 5, 1, 6, 8, 9, 7, 2, 10, 3, 11])  # channel 1 in both slots
    {"input": x[1, 1, 3], "weight": weight[4:6, 0, 1], "bias": bias[4:6]}[spoilt].fill_(value)
    floats = [t.to(target.device) for t in (x, weight, bias)]
    expected, _ = expected_conv(case, *floats, connectome)
    assert not np.isfinite(expected).all() and np.isfinite(expected).any()
    assert_exact(run_conv(case, *floats, connectome, target.backend), expected)


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(target, wanted):
    case = Case()
    *floats, connectome = (t.to(target.device) for t in conv_inputs(case))
    floats[wanted].requires_grad_()
    out = run_conv(case, *floats, connectome, target.backend)
    grad = upstream_gradient(case, out)
    out.backward(grad)
    _, gradients = expected_conv(case, *floats, connectome)
    assert_exact(floats[wanted].grad, gradients(as_array(grad))[wanted])


def test_results_repeat_exactly_on_any_number_of_threads(fused):
    case = Case(batch=9, channels=5, outputs=5, size=(20, 30))
    *floats, connectome = conv_inputs(case)
    floats = [torch.randn(t.shape).to(fused.device).requires_grad_() for t in floats]
    results, threads_before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            out = run_conv(case, *floats, connectome, fused.backend)
            results.append((out, *torch.autograd.grad(out, floats, out.detach())))
    finally:
        torch.set_num_threads(threads_before)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
