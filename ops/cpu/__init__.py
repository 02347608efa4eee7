"""The fused CPU back end. It computes in float32; half-precision tensors are converted."""

import math
from typing import cast

import torch
from torch import Tensor

from ..shapes import ConvShape
from .binding import call, images, integers, why_not_built
from .build import LANES

DEVICE_TYPE = "cpu"
_LIBRARY = "connectome"
_WINNER_SLACK = 16  # bytes: winners are read a whole `MaskRun` at a time


def why_unavailable() -> str | None:
    return why_not_built(_LIBRARY)


def fuses(shape: ConvShape) -> bool:
    return True


def conv_winner_count(shape: ConvShape) -> int:
    """The operator's room for winners: a byte per unit and pixel, idle lanes included."""
    room = _vector_pixels(shape) * shape.units * LANES
    return cast(int, torch.sym_max(room, winner_bytes(shape)))  # symbolic when compiling


def winner_bytes(shape: ConvShape) -> int:
    """What the kernels need of that room (winners.h)."""
    bits = (int(shape.pool_size) - 1).bit_length()
    return _vector_pixels(shape) * shape.units * bits * math.ceil(LANES / 8) + _WINNER_SLACK


def _vector_pixels(shape: ConvShape) -> int:
    """Counts a last, partial group as cut into bands of rows. No plan of blocks.h needs more."""
    left_over = shape.batch % LANES
    bands = LANES // torch.sym_max(left_over, 1)
    last_rows = torch.sym_min(left_over, 1) * ((shape.out_size[0] + bands - 1) // bands)
    rows = shape.batch // LANES * shape.out_size[0] + last_rows
    return cast(int, rows) * shape.out_size[1]


def _conv_struct(shape: ConvShape, layout: torch.memory_format) -> bytes:
    """The `Conv` struct of conv.h."""
    top, _, left, _ = shape.padding
    return integers(
        shape.batch,
        shape.channels,
        shape.filters,
        shape.pool_size,
        shape.outputs,
        *shape.kernel,
        *shape.stride,
        *shape.dilation,
        top,
        left,
        *shape.out_size,
        layout == torch.channels_last,
        torch.get_num_threads(),
    )


def conv_forward(
    shape: ConvShape,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    connectome: Tensor,
    winners: Tensor | None,
    layout: torch.memory_format,
) -> Tensor:
    x, weight = x.float(), weight.float().contiguous()
    bias = None if bias is None else bias.float().contiguous()
    out = torch.empty(shape.out_shape, dtype=x.dtype, device=x.device, memory_format=layout)
    arguments = images(x), weight, bias, connectome, images(out), winners
    room = integers(0 if winners is None else winners.numel())
    call(_LIBRARY, "conv_forward", _conv_struct(shape, layout), *arguments, room)
    return out


def conv_backward(
    shape: ConvShape,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    connectome: Tensor,
    winners: Tensor,
    layout: torch.memory_format,
    needs_input: bool,
    needs_filters: bool,
) -> tuple[Tensor | None, Tensor | None]:
    grad, x, weight = grad.float(), x.float(), weight.float().contiguous()
    x_grad = torch.zeros_like(x, memory_format=layout) if needs_input else None
    sums = x.new_empty(shape.maps, shape.taps + 1) if needs_filters else None
    arguments = images(x), weight, connectome, images(grad), winners, images(x_grad), sums
    call(_LIBRARY, "conv_backward", _conv_struct(shape, layout), *arguments)
    return x_grad, sums


def _pool_struct(maps: Tensor, pool_size: int, outputs: int) -> bytes:
    batch, count, height, width = maps.shape
    return integers(batch, count, height * width, pool_size, outputs, torch.get_num_threads())


def pool_forward(
    x: Tensor, connectome: Tensor, pool_size: int, outputs: int, winners: Tensor | None
) -> Tensor:
    x = x.float().contiguous()
    out = x.new_empty(len(x), outputs, *x.shape[2:])
    call(_LIBRARY, "pool_forward", _pool_struct(x, pool_size, outputs), x, connectome, out, winners)
    return out


def pool_backward(grad: Tensor, connectome: Tensor, pool_size: int, winners: Tensor) -> Tensor:
    grad = grad.float().contiguous()
    x_grad = grad.new_empty(len(grad), len(connectome), *grad.shape[2:])
    sizes = _pool_struct(x_grad, pool_size, grad.shape[1])
    call(_LIBRARY, "pool_backward", sizes, grad, connectome, winners, x_grad)
    return x_grad
