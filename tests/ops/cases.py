"""The cases that every back end passes. Small whole numbers make sums exact and ties common."""

from dataclasses import dataclass

import torch

from prcn.ops import connectome_conv2d, connectome_pool
from tests.ops import oracle


@dataclass(frozen=True)
class Case:
    batch: int = 3
    channels: int = 3
    filters: int = 4
    pool_size: int = 2
    outputs: int | None = 3
    size: tuple = (7, 6)
    kernel: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple | str = (1, 1)
    dilation: tuple = (1, 1)
    bias: bool = True

    @property
    def maps(self):
        return self.channels * self.filters

    @property
    def out_channels(self):
        return self.outputs or self.maps // self.pool_size

    @property
    def sides(self):
        if self.padding == "same":
            rows, columns = (d * (k - 1) for d, k in zip(self.dilation, self.kernel, strict=True))
            return rows // 2, (rows + 1) // 2, columns // 2, (columns + 1) // 2
        rows, columns = (0, 0) if self.padding == "valid" else self.padding
        return rows, rows, columns, columns


CASES = {
    "plain": Case(),
    "empty batch": Case(batch=0),
    "one image": Case(batch=1, size=(19, 11)),
    "batch 65": Case(batch=65, size=(5, 4)),
    "one pixel": Case(size=(1, 1)),
    "one channel": Case(
        channels=1, filters=18, pool_size=3, outputs=6, kernel=(5, 5), padding=(2, 2)
    ),
    "many channels": Case(batch=2, channels=37, filters=2, outputs=None, size=(4, 5)),
    "mean of three": Case(outputs=2, size=(8, 8)),
    "no max": Case(pool_size=1),
    "one unit": Case(pool_size=12, outputs=1),
    "pool of 256": Case(batch=1, channels=2, filters=128, pool_size=256, outputs=1, size=(4, 4)),
    "many blocks": Case(batch=17, channels=2, filters=5, outputs=5, size=(23, 31)),
    "wide": Case(batch=1, channels=1, outputs=1, size=(3, 300)),
    "no bias": Case(bias=False),
    "valid": Case(padding="valid", kernel=(5, 5), size=(9, 13)),
    "full padding": Case(padding=(2, 2)),
    "padding past the kernel": Case(padding=(4, 5)),
    "tall padding": Case(padding=(4, 0)),
    "even kernel, same": Case(kernel=(2, 4), padding="same"),
    "rectangular kernel": Case(kernel=(7, 3), padding=(3, 0)),
    "pointwise": Case(kernel=(1, 1), padding=(0, 0)),
    "kernel 7": Case(kernel=(7, 7), padding="same"),
    "kernel 9": Case(kernel=(9, 9), padding="same"),
    "stride": Case(stride=(2, 3), size=(11, 12)),
    "stride down only": Case(stride=(2, 1), size=(12, 7)),
    "stride past the kernel": Case(stride=(4, 4), size=(14, 14), padding=(0, 0)),
    "dilation": Case(dilation=(2, 3), padding="same"),
}


def whole_numbers(*shape, largest=3):
    return torch.randint(-largest, largest + 1, shape).float()


def conv_inputs(case):
    x = whole_numbers(case.batch, case.channels, *case.size)
    weight = whole_numbers(case.maps, 1, *case.kernel, largest=2)
    return x, weight, whole_numbers(case.maps) if case.bias else None, torch.randperm(case.maps)


def as_array(tensor):
    return None if tensor is None else tensor.detach().cpu().double().numpy()


def assert_exact(actual, expected):
    expected = torch.from_numpy(expected.copy()).to(actual.dtype)
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=0, atol=0, equal_nan=True)


def run_conv(case, x, weight, bias, connectome, backend):
    settings = case.pool_size, case.outputs, case.stride, case.padding, case.dilation
    return connectome_conv2d(x, weight, bias, connectome, *settings, backend=backend)


def expected_conv(case, x, weight, bias, connectome):
    settings = case.pool_size, case.out_channels, case.stride, case.sides, case.dilation
    return oracle.conv(*map(as_array, (x, weight, bias)), connectome.cpu().numpy(), *settings)


def upstream_gradient(case, out):
    """A multiple of the mean's divisor, so that the gradients stay whole."""
    per_output = case.maps // case.pool_size // case.out_channels
    return (whole_numbers(*out.shape, largest=2) * per_output).to(out)


def check_conv(case, target, dtype=torch.float32, arrange=lambda tensor: tensor):
    *floats, connectome = conv_inputs(case)
    floats = [
        None if t is None else arrange(t.to(target.device, dtype)).requires_grad_() for t in floats
    ]
    out = run_conv(case, *floats, connectome.to(target.device), target.backend)
    expected, gradients = expected_conv(case, *floats, connectome)
    assert out.dtype == dtype
    assert_exact(out, expected)
    grad = arrange(upstream_gradient(case, out))
    out.backward(grad)
    for tensor, expected_grad in zip(floats, gradients(as_array(grad)), strict=True):
        if tensor is not None:
            assert_exact(tensor.grad, expected_grad)


def check_pool(case, target, dtype=torch.float32, arrange=lambda tensor: tensor):
    x = arrange(whole_numbers(case.batch, case.maps, *case.size).to(target.device, dtype))
    connectome = torch.randperm(case.maps)
    settings = connectome.to(target.device), case.pool_size, case.outputs
    out = connectome_pool(x.requires_grad_(), *settings, backend=target.backend)
    expected, gradient = oracle.pool(
        as_array(x), connectome.numpy(), case.pool_size, case.out_channels
    )
    assert out.dtype == dtype
    assert_exact(out, expected)
    grad = arrange(upstream_gradient(case, out))
    out.backward(grad)
    assert_exact(x.grad, gradient(as_array(grad)))
