"""Each path through the CPU kernel of the fused convolution, against the oracle."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.ops.cases import (
    Case,
    as_array,
    assert_exact,
    check_conv,
    conv_inputs,
    expected_conv,
    run_conv,
    upstream_gradient,
)
from tests.ops.conftest import Target

CPU = Target("cpu", "cpu")
LAYOUTS = [torch.contiguous_format, torch.channels_last]
both_layouts = pytest.mark.parametrize("layout", LAYOUTS, ids=["channels first", "channels last"])


def check(case, layout=torch.contiguous_format):
    def arrange(tensor):
        return tensor.contiguous(memory_format=layout) if tensor.dim() == 4 else tensor

    check_conv(case, CPU, arrange=arrange)


def results(case, x, weight, bias, connectome, grad, backend="cpu"):
    floats = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
    out = run_conv(case, *floats, connectome, backend)
    return out, *torch.autograd.grad(out, floats, grad)


@both_layouts
@pytest.mark.parametrize("size", [(2, 2), (7, 7), (16, 16), (13, 30)])
def test_every_batch_that_fills_no_vector(layout, size):
    for batch in range(1, 19):
        check(Case(batch=batch, channels=2, outputs=2, size=size), layout)


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("kernel", [3, 4, 5, 7])
def test_every_width_of_tile(kernel, stride):
    for columns in range(1, 14):
        case = Case(
            batch=16,
            channels=1,
            outputs=1,
            size=(5, columns * stride),
            kernel=(kernel, kernel),
            stride=(stride, stride),
            padding=(kernel // 2, kernel // 2),
        )
        check(case)


@pytest.mark.parametrize("rows", [6, 7])
@pytest.mark.parametrize("kernel_h", range(1, 10))
def test_filters_of_every_height_take_rows_in_pairs(kernel_h, rows):
    for padding in (0, kernel_h // 2, kernel_h + 1):
        height = max(1, rows + kernel_h - 1 - 2 * padding)
        check(Case(batch=16, size=(height, 8), kernel=(kernel_h, 3), padding=(padding, 1)))


@pytest.mark.parametrize("pool_size", [1, 2, 3, 4, 5, 8, 9, 17, 70])
def test_winners_of_every_number_of_bits(pool_size):
    check(Case(batch=5, channels=4, filters=pool_size, pool_size=pool_size, outputs=2))


@both_layouts
@pytest.mark.parametrize("pool_size", [1, 2, 3, 4, 5, 8])
def test_strips_of_every_width_and_few_rows(pool_size, layout):
    for width in range(7, 35):
        sizes = {"filters": pool_size, "pool_size": pool_size, "size": (2 + width % 3, width)}
        check(Case(batch=7, channels=16, outputs=16 if width % 2 else 8, **sizes), layout)


@pytest.mark.parametrize("needed", [(0,), (1,), (2,), (1, 2)])
def test_strips_give_each_gradient_alone(needed):
    case = Case(batch=2, size=(5, 20))
    *floats, connectome = conv_inputs(case)
    grad = upstream_gradient(case, run_conv(case, *floats, connectome, "cpu"))
    expected = expected_conv(case, *floats, connectome)[1](as_array(grad))
    wanted = [floats[index].requires_grad_() for index in needed]
    ours = torch.autograd.grad(run_conv(case, *floats, connectome, "cpu"), wanted, grad)
    for actual, index in zip(ours, needed, strict=True):
        assert_exact(actual, expected[index])


VIEWS = {
    "a crop": lambda tensor: torch.nn.functional.pad(tensor, (1, 2, 1, 1))[..., 1:-1, 1:-2],
    "a channels-last crop": lambda tensor: torch.nn.functional.pad(tensor, (1, 0)).contiguous(
        memory_format=torch.channels_last
    )[..., 1:],
    "every other channel": lambda tensor: tensor.repeat_interleave(2, 1)[:, ::2],
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
}


@pytest.mark.parametrize("name", VIEWS)
def test_strips_read_any_view(name):
    def arrange(tensor):
        return VIEWS[name](tensor) if tensor.dim() == 4 else tensor

    check_conv(Case(batch=2, size=(70, 16)), CPU, arrange=arrange)


LARGE = {
    "long rows": Case(batch=16, channels=1, outputs=1, size=(5, 270)),
    "one row": Case(batch=2, channels=2, outputs=2, size=(1, 4500), kernel=(1, 5), padding=(0, 2)),
    "halved groups": Case(batch=4, channels=1, outputs=1, size=(64, 64)),
    "patches of several blocks": Case(batch=1, channels=1, outputs=1, size=(75, 70)),
    "patches smaller than the filter": Case(batch=1, size=(5, 6), kernel=(7, 7), padding=(3, 3)),
    "stem": Case(batch=3, size=(33, 30), kernel=(7, 7), stride=(2, 2), padding=(3, 3)),
    "an odd number of filters at stride 2": Case(
        channels=2, filters=7, outputs=7, size=(9, 20), kernel=(5, 5), stride=(2, 2)
    ),
    "several chunks of channels": Case(batch=3, channels=70, outputs=140, size=(4, 4)),
    "several runs of maps": Case(batch=9, channels=2, filters=90, outputs=2, size=(8, 8)),
    "one column": Case(batch=5, size=(40, 1)),
    "strips of several bands": Case(batch=9, channels=2, outputs=4, size=(41, 62)),
    "strips of several chunks": Case(batch=3, channels=35, outputs=70, size=(5, 14)),
    "strips of a long mean": Case(batch=2, channels=20, filters=6, pool_size=3, outputs=2),
}


@both_layouts
@pytest.mark.parametrize("name", LARGE)
def test_work_that_is_cut_up(name, layout):
    check(LARGE[name], layout)


@both_layouts
@pytest.mark.parametrize("name", [*LARGE, "an infinite pixel"])
def test_results_repeat_exactly_on_any_number_of_threads(name, layout):
    case = LARGE.get(name, Case(batch=21, channels=6, size=(9, 9)))
    *floats, connectome = conv_inputs(case)
    x, weight, bias = (torch.randn(tensor.shape) for tensor in floats)
    x = x.contiguous(memory_format=layout)
    if name == "an infinite pixel":
        x[0, 0, 0, 0] = math.inf
    grad = torch.randn_like(run_conv(case, x, weight, bias, connectome, "cpu"))
    by_threads, threads_before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            by_threads.append(results(case, x, weight, bias, connectome, grad))
    finally:
        torch.set_num_threads(threads_before)
    for other in by_threads[1:]:
        torch.testing.assert_close(other, by_threads[0], rtol=0, atol=0, equal_nan=True)


def test_an_image_gives_the_same_output_in_any_batch():
    case = Case(batch=19, size=(12, 12))
    x, weight, bias, connectome = conv_inputs(case)
    x, weight = torch.randn_like(x), torch.randn_like(weight)
    together = run_conv(case, x, weight, bias, connectome, "cpu")
    for batch in (1, 2, 9):
        apart = run_conv(case, x[:batch], weight, bias, connectome, "cpu")
        assert torch.equal(apart, together[:batch])


@pytest.mark.parametrize("kernel", [3, 5, 7])
def test_gradients_are_about_as_precise_as_torchs(kernel):
    case = Case(batch=16, pool_size=1, size=(20, 20), kernel=(kernel, kernel), padding="same")
    *floats, connectome = conv_inputs(case)
    floats = [torch.randn(tensor.shape) + 1 for tensor in floats]
    out, gradients = expected_conv(case, *floats, connectome)
    grad = torch.randn(out.shape)
    _, *ours = results(case, *floats, connectome, grad)
    for actual, expected in zip(ours, gradients(as_array(grad)), strict=True):
        assert np.linalg.norm(as_array(actual) - expected) < 1e-6 * np.linalg.norm(expected)


UNPADDED = Case(size=(12, 12), padding="valid")
SPOILT_CASES = {
    "3×3": UNPADDED,
    "5×5": replace(UNPADDED, kernel=(5, 5)),
    "stride 2": replace(UNPADDED, stride=(2, 2)),
    "dilated": replace(UNPADDED, dilation=(2, 2)),
    "padded": replace(UNPADDED, padding=(1, 1)),
    "in strips": replace(UNPADDED, padding=(1, 1), size=(4, 29)),
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("spoilt", ["input", "weight", "gradient"])
@pytest.mark.parametrize("batch", [1, 2, 5, 16, 19])
@pytest.mark.parametrize("name", SPOILT_CASES)
def test_non_finite_values_reach_only_what_they_touch(name, batch, spoilt):
    """Idle lanes and rows hold zeros, which must not meet an infinity."""
    case = replace(SPOILT_CASES[name], batch=batch)
    for value, row, column in [(math.inf, -1, 5), (-math.inf, -2, -1), (math.nan, 0, 0)]:
        x, weight, bias, connectome = conv_inputs(case)
        grad = upstream_gradient(case, run_conv(case, x, weight, bias, connectome, "cpu"))
        tensor = {"input": x, "weight": weight, "gradient": grad}[spoilt]
        tensor[-1, -1, row, column % tensor.shape[3]] = value
        out, gradients = expected_conv(case, x, weight, bias, connectome)
        ours = results(case, x, weight, bias, connectome, grad)
        for actual, expected in zip(ours, (out, *gradients(as_array(grad))), strict=True):
            assert_exact(actual, expected)


def test_huge_finite_values_do_not_overflow_in_a_transform():
    case = Case(batch=16, channels=1, outputs=2, size=(8, 8))
    x, weight, bias, connectome = conv_inputs(case)
    x, weight = torch.full_like(x, 2.0**127), weight * 2.0**-120
    grad = torch.full((16, 2, 8, 8), 2.0**-100)
    _, gradients = expected_conv(case, x, weight, bias, connectome)
    _, _, weight_grad, _ = results(case, x, weight, bias, connectome, grad)
    assert_exact(weight_grad, gradients(as_array(grad))[1])
