"""The self-check of the CUDA back end's compiled programs, one for each type and kernel size.

It runs below torch's operators, where the sizes are known even under a compiler. The expected
values come from `unfused` on the CPU, since cuDNN's convolutions need not be exact.
"""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..cuda import ConvPlan, PoolPlan
from ..cuda.runtime import Program
from ..shapes import conv_shape, padded_sides
from . import self_check, unfused
from .self_check import GRADIENTS, Comparison

_POOL_SIZE = 3  # and at most two units an output, so that the mean is exact too


class _Case(self_check.Inputs):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.dtype, self.device = dtype, device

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
    ) -> Iterator[Comparison]:
        kernel, one = (program.macro("KH"), program.macro("KW")), (1, 1)
        # More rows than a strip has, and more columns than a block has threads.
        x = self.numbers(5, channels, program.macro("ROWS") + 2, 13)
        maps = channels * filters
        weight, bias = self.numbers(maps, 1, *kernel), self.numbers(maps)
        connectome = self.connectome(maps)
        padding = padded_sides("same", kernel, one, one)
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
        yield from zip(GRADIENTS, actual_grads, expected_grads, strict=True)

    def pool(self, program: Program) -> Iterator[Comparison]:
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

    def comparisons(self, program: Program) -> Iterator[Comparison]:
        if program.name == "pool":
            yield from self.pool(program)
            return
        # With sums that are split into parts, and with sums that are not and so come in runs.
        for channels, maps, outputs in (2, 18, 3), (6, 6, 2):
            if program.macro("ONE_CHANNEL"):
                channels = 1
            yield from self.conv(program, channels, maps // channels, outputs)


def find_problem(program: Program, dtype: torch.dtype, device: torch.device) -> str | None:
    difference = self_check.first_difference(_Case(dtype, device).comparisons(program))
    if difference is None:
        return None
    macros = ", ".join(f"{name}={value}" for name, value in program.macros)
    return (
        f"The {difference} of {program.name}.cu ({macros}) on {device} differs from the "
        "reference's. Please report it."
    )


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def passes(program: Program, like: Tensor) -> bool:
    """Whether the program may run on tensors of that type and device."""
    subject, variant = "cuda back end", (program, like.device)
    if self_check.verdict(subject, variant) is None and _is_capturing(like.device):
        warnings.warn(  # the check waits for the GPU, which a graph cannot
            "A CUDA graph is capturing a kernel that has not been checked yet, so it gets the "
            "slower reference. Run the model once before the capture.",
            stacklevel=2,
        )
        return False
    check = partial(find_problem, program, like.dtype, like.device)
    return self_check.passes(subject, variant, check)
