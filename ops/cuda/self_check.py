"""Compares one compiled program with the reference on small cases, forward and backward.

The inputs are small whole numbers, so every sum is exact and ties are common. The reference runs on
the CPU, since cuDNN's convolutions need not be exact.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..shapes import conv_shape, four_sides
from . import ConvPlan, PoolPlan, unfused
from .runtime import Program

_POOL_SIZE = 3  # and at most two units an output, so that the mean is exact too
# What it is, what the kernel gave, and what the reference gives.
_Comparison = tuple[str, Tensor | None, Tensor | None]


class _Case:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(0)  # the user's stream stays as it is

    def numbers(self, *size: int) -> Tensor:
        return torch.randint(
            -2, 3, size, generator=self.generator, dtype=torch.float64, device="cpu"
        )

    def connectome(self, maps: int) -> Tensor:
        return torch.randperm(maps, generator=self.generator, device="cpu")

    def no_winners(self, count: int) -> Tensor:
        return torch.full((count,), _POOL_SIZE, dtype=torch.uint8, device="cpu")

    def copied(self, *tensors: Tensor) -> list[Any]:
        """As the kernels take them."""
        return [
            tensor.to(self.device, self.dtype if tensor.is_floating_point() else None, copy=True)
            for tensor in tensors
        ]

    def conv(
        self, program: Program, channels: int, filters: int, outputs: int
    ) -> Iterator[_Comparison]:
        kernel, one = (program.macro("KH"), program.macro("KW")), (1, 1)
        # More rows than a strip has, and more columns than a block has threads.
        x = self.numbers(5, channels, program.macro("ROWS") + 2, 13)
        maps = channels * filters
        weight, bias = self.numbers(maps, 1, *kernel), self.numbers(maps)
        connectome = self.connectome(maps)
        padding = four_sides("same", kernel, one, one)
        shape = conv_shape(x, weight, _POOL_SIZE, outputs, one, padding, one)
        plan, layout = ConvPlan(shape, self.dtype, program), torch.contiguous_format
        winners = self.no_winners(x.numel() // channels * shape.units)

        arguments = self.copied(x, weight, bias, connectome, winners)
        actual = plan.run_forward(*arguments)
        expected = unfused.conv_forward(shape, x, weight, bias, connectome, winners, layout)
        yield "output", actual, expected
        yield "choice of winners", arguments[-1], winners

        saved = self.numbers(*shape.out_shape), x, weight, connectome, winners
        actual_grads = plan.run_backward(*self.copied(*saved))
        expected_grads = unfused.conv_gradients(
            shape, *saved, layout, needs_input=True, needs_filters=True
        )
        names = "input gradient", "weight gradient", "bias gradient"
        yield from zip(names, actual_grads, expected_grads, strict=True)

    def pool(self, program: Program) -> Iterator[_Comparison]:
        batch, units, outputs = 5, 6, 3
        plane = (8, 9) if program.macro("WIDE") else (7, 9)
        x = self.numbers(batch, units * _POOL_SIZE, *plane)
        connectome, winners = self.connectome(x.shape[1]), self.no_winners(x.numel() // _POOL_SIZE)
        plan = PoolPlan(x.shape, _POOL_SIZE, outputs, self.dtype, aligned=True, program=program)

        arguments = self.copied(x, connectome, winners)
        actual = plan.run_forward(*arguments)
        yield "output", actual, unfused.pool_forward(x, connectome, _POOL_SIZE, outputs, winners)
        yield "choice of winners", arguments[-1], winners

        grad = self.numbers(batch, outputs, *plane)
        actual = plan.run_backward(*self.copied(grad, connectome, winners))
        yield "input gradient", actual, unfused.pool_backward(grad, connectome, _POOL_SIZE, winners)

    def comparisons(self, program: Program) -> Iterator[_Comparison]:
        if program.name == "pool":
            yield from self.pool(program)
            return
        # With sums that are split into parts, and with sums that are not and so come in runs.
        for channels, maps, outputs in (2, 18, 3), (6, 6, 2):
            if program.macro("ONE_CHANNEL"):
                channels = 1
            yield from self.conv(program, channels, maps // channels, outputs)


def first_difference(program: Program, dtype: torch.dtype, device: torch.device) -> str | None:
    """The name of the first result that is not the reference's, if there is one."""
    for name, actual, expected in _Case(dtype, device).comparisons(program):
        assert actual is not None and expected is not None
        if not torch.equal(actual.cpu(), expected.to(actual.dtype)):
            return name
    return None
