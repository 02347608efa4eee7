"""The benchmarks of the operation alone."""

import math
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prcn.ops import connectome_pool

from . import contenders
from .contenders import SHAPES, Operation, Shape
from .measure import Work, peak_bytes, race, saved_bytes


class Problem:
    """Inputs for one shape: whole numbers, with biases that rule out ties, so results agree."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        def whole_numbers(*size: int) -> Tensor:
            return torch.randint(-3, 4, size, device=device).float()

        self.shape, self.connectome = shape, torch.randperm(shape.maps, device=device)
        self.x = whole_numbers(shape.batch, shape.channels, shape.size, shape.size).requires_grad_()
        self.weight = whole_numbers(shape.maps, 1, shape.kernel, shape.kernel).requires_grad_()
        self.bias = (self.connectome.argsort() % shape.pool_size / 256).requires_grad_()
        per_output = shape.maps // shape.pool_size // shape.outputs
        self.grad = whole_numbers(shape.batch, shape.outputs, shape.size, shape.size) * per_output

    def forward(self, operation: Operation) -> Tensor:
        shape = self.shape
        rest = self.weight, self.bias, self.connectome, shape.pool_size, shape.outputs
        out = operation(self.x, *rest)
        for _ in range(shape.depth - 1):
            out = operation(out.repeat(1, shape.channels // shape.outputs, 1, 1), *rest)
        return out

    def both_passes(self, operation: Operation) -> tuple[Tensor, ...]:
        out = self.forward(operation)
        return out, *torch.autograd.grad(out, (self.x, self.weight, self.bias), self.grad)

    def dense_convolution(self, layout: torch.memory_format) -> Work:
        shape = self.shape
        conv = nn.Conv2d(shape.channels, shape.outputs, shape.kernel, padding="same")
        conv.to(self.x.device, memory_format=layout)  # type: ignore[call-overload]
        x, grad = (tensor.detach().to(memory_format=layout) for tensor in (self.x, self.grad))
        inputs = x.requires_grad_(), *conv.parameters()
        return lambda: torch.autograd.grad(conv(x), inputs, grad)


def check_values(problem: Problem, operations: dict[str, Operation]) -> None:
    if problem.shape.depth > 1:  # later layers' inputs are not whole, so near ties could flip
        problem = Problem(replace(problem.shape, depth=1), problem.x.device)
    # cuDNN's FFT and Winograd convolutions round differently.
    with torch.backends.cudnn.flags(enabled=False):
        expected = problem.both_passes(contenders.plain)
    for name, operation in operations.items():
        results = zip(
            ("output", "input gradient", "weight gradient", "bias gradient"),
            problem.both_passes(operation),
            expected,
            strict=True,
        )
        for what, ours, theirs in results:
            error = float((ours - theirs).detach().norm() / theirs.detach().norm().clamp_min(1))
            if not error < 1e-3:
                raise ValueError(
                    f"The {what} of '{name}' is off by {error:.1e} on {problem.shape}. "
                    "Nothing was timed."
                )


def _measure(
    problem: Problem, operations: dict[str, Operation], rounds: int, others: dict[str, Work]
) -> dict[str, Any]:
    check_values(problem, operations)
    work: dict[str, Work] = {
        name: partial(problem.both_passes, op) for name, op in operations.items()
    }
    results = race(work | others, problem.x.device, rounds)
    for name, result in results.items():
        result["peak_bytes"] = peak_bytes((work | others)[name], problem.x.device)
    return {
        "shape": asdict(problem.shape),
        "multiply_adds": problem.shape.multiply_adds,
        "contenders": results,
    }


def _pool_alone(shape: Shape, device: torch.device, rounds: int) -> dict[str, Any]:
    maps = torch.randn(
        shape.batch, shape.maps, shape.size, shape.size, device=device, requires_grad=True
    )
    connectome = torch.randperm(shape.maps, device=device)
    pool = partial(
        connectome_pool, maps, connectome, shape.pool_size, shape.outputs, backend=device.type
    )
    grad = torch.randn_like(pool())
    # Each pass touches the maps, the outputs and the winners once.
    moved = 2 * (maps.nbytes + grad.nbytes + maps.numel() // shape.pool_size)
    return race({"pool": lambda: torch.autograd.grad(pool(), maps, grad)}, device, rounds)[
        "pool"
    ] | {"bytes": moved}


def compare(shape: Shape, device: torch.device, rounds: int, use_compile: bool) -> dict[str, Any]:
    """Every contender on one shape."""
    problem = Problem(shape, device)
    operations: dict[str, Operation] = {"plain": contenders.plain, "amax": contenders.amax}
    if use_compile:
        operations["compiled"] = contenders.compiled()
    operations |= {"pooling kernel": contenders.pooling_kernel, "fused": contenders.fused}
    dense = {
        "Conv2d": problem.dense_convolution(torch.contiguous_format),
        "Conv2d, channels-last": problem.dense_convolution(torch.channels_last),
    }
    row = _measure(problem, operations, rounds, dense)
    single = Problem(replace(shape, batch=1), device)
    pair = {name: operations[name] for name in ("plain", "fused")}
    check_values(single, pair)
    for name, operation in pair.items():
        row["contenders"][name]["saved_bytes"] = saved_bytes(partial(problem.forward, operation))
    with torch.no_grad():
        row["forward_at_batch_1"] = race(
            {n: partial(single.forward, op) for n, op in pair.items()}, device, rounds
        )
    return row | {"pool_alone": _pool_alone(shape, device, rounds)}


def sweeps(device: torch.device, rounds: int) -> dict[str, Any]:
    """The authors' sweeps, around the `wide` shape."""
    wide = SHAPES["wide"]
    axes = {
        "G": {g: replace(wide, filters=g) for g in range(4, 25, 4)},
        "CMP": {size: replace(wide, pool_size=size) for size in range(1, 5)},
        "width": {w: replace(wide, channels=4 * w, outputs=w) for w in range(20, 121, 20)},
        "depth": {depth: replace(wide, depth=depth) for depth in range(1, 6)},
    }
    operations: dict[str, Operation] = {
        "plain": contenders.plain,
        "pooling kernel": contenders.pooling_kernel,
        "fused": contenders.fused,
    }
    return {
        axis: {
            value: _measure(Problem(shape, device), operations, rounds, {})
            for value, shape in shapes.items()
        }
        for axis, shapes in axes.items()
    }


def scaling(device: torch.device, rounds: int) -> dict[str, Any]:
    """The fused operation on one shape, and on ten times its batch, pixels or channels."""
    base = Shape(32, 24, 12, 4, 24, 19, 3)
    shapes = {
        "base": base,
        "batch": replace(base, batch=10 * base.batch),
        "pixels": replace(base, size=round(base.size * math.sqrt(10))),
        "channels": replace(base, channels=10 * base.channels, outputs=10 * base.outputs),
    }
    work: dict[str, Work] = {}
    for name, shape in shapes.items():
        problem = Problem(shape, device)
        check_values(problem, {"fused": contenders.fused})
        work[name] = partial(problem.both_passes, contenders.fused)
    return {
        name: timing | {"peak_bytes": peak_bytes(work[name], device), "shape": asdict(shapes[name])}
        for name, timing in race(work, device, rounds).items()
    }
