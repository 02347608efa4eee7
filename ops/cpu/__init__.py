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
    """Room for the winners (winners.h): a byte per unit and pixel, idle lanes included."""
    # A last, partial group is counted as cut into bands of rows. No plan of blocks.h needs more.
    left_over = shape.batch % LANES
    bands = LANES // torch.sym_max(left_over, 1)
    last_rows = torch.sym_min(left_over, 1) * ((shape.out_size[0] + bands - 1) // bands)
    vectors = (shape.batch // LANES * shape.out_size[0] + last_rows) * shape.out_size[1]
    bits = (int(shape.pool_size) - 1).bit_length()
    needed = vectors * shape.units * bits * math.ceil(LANES / 8) + _WINNER_SLACK
    return cast(int, torch.sym_max(vectors * shape.units * LANES, needed))  # symbolic if compiling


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


def _float(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float32 else tensor.float()  # saves a dispatch


def conv_forward(
    shape: ConvShape,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    connectome: Tensor,
    winners: Tensor | None,
    layout: torch.memory_format,
) -> Tensor:
    x = _float(x)
    out = torch.empty(shape.out_shape, dtype=x.dtype, device=x.device, memory_format=layout)
    call(
        _LIBRARY,
        "conv_forward",
        _conv_struct(shape, layout),
        images(x),
        _float(weight).contiguous(),
        None if bias is None else _float(bias).contiguous(),
        connectome,
        images(out),
        winners,
        integers(0 if winners is None else winners.numel()),
    )
    return out


def conv_gradients(
    shape: ConvShape,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    connectome: Tensor,
    winners: Tensor,
    layout: torch.memory_format,
    needs_input: bool,
    needs_filters: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the input, the weight and the bias."""
    grad, x, weight = _float(grad), _float(x), _float(weight).contiguous()
    x_grad = torch.empty_like(x, memory_format=layout) if needs_input else None
    weight_grad = torch.empty_like(weight) if needs_filters else None
    bias_grad = weight.new_empty(shape.maps) if needs_filters else None
    call(
        _LIBRARY,
        "conv_backward",
        _conv_struct(shape, layout),
        images(x),
        weight,
        connectome.contiguous(),  # a saved-tensor hook may have changed these two
        images(grad),
        winners.contiguous(),
        images(x_grad),
        weight_grad,
        bias_grad,
    )
    return x_grad, weight_grad, bias_grad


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
    """The gradient of the input, and a row for each map: that of its taps, then of its bias."""
    x_grad, weight_grad, bias_grad = conv_gradients(
        shape, grad, x, weight, connectome, winners, layout, needs_input, needs_filters
    )
    if weight_grad is None or bias_grad is None:
        return x_grad, None
    return x_grad, torch.cat([weight_grad.flatten(1), bias_grad.unsqueeze(1)], dim=1)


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
