"""The CUDA kernels' four jobs in plain PyTorch, with the same arguments and the same winners.

It stands in for a program that fails its self-check, even between a forward and a backward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from .. import reference
from ..connectome import require_permutation
from ..cuda import Gradients
from ..cuda import conv_winner_count as conv_winner_count
from ..shapes import ConvShape


def pool_forward(
    x: Tensor, connectome: Tensor, pool_size: int, outputs: int, winners: Tensor | None
) -> Tensor:
    require_permutation(connectome)
    if winners is not None:
        slots = reference.wire(x, connectome, pool_size).max(dim=2).indices
        winners.view(slots.shape).copy_(slots)
    return reference.pool(x, connectome, pool_size, outputs).contiguous()


def pool_backward(grad: Tensor, connectome: Tensor, pool_size: int, winners: Tensor) -> Tensor:
    batch, _, height, width = grad.shape
    slots = winners.reshape(batch, -1, height, width)
    units_per_output = slots.shape[1] // grad.shape[1]
    places = connectome.argsort()
    unit_of_map, slot_of_map = places // pool_size, places % pool_size
    has_won = slots.index_select(1, unit_of_map) == slot_of_map.view(-1, 1, 1)
    share = grad.index_select(1, unit_of_map // units_per_output) / units_per_output
    return torch.where(has_won, share, 0).contiguous()


def conv_forward(
    shape: ConvShape,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    connectome: Tensor,
    winners: Tensor | None,
    layout: torch.memory_format,
) -> Tensor:
    maps = reference.expand(x, weight, bias, shape)
    out = pool_forward(maps, connectome, shape.pool_size, shape.outputs, winners)
    return out.contiguous(memory_format=layout)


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
) -> Gradients:
    maps_grad = pool_backward(grad, connectome, shape.pool_size, winners)
    top, bottom, left, right = shape.padding
    padded = F.pad(x, (left, right, top, bottom))
    geometry: dict[str, Any] = {"stride": shape.stride, "dilation": shape.dilation}
    x_grad = weight_grad = bias_grad = None
    if needs_input:
        x_grad = conv2d_input(padded.shape, weight, maps_grad, groups=shape.channels, **geometry)
        x_grad = x_grad[:, :, top : top + shape.size[0], left : left + shape.size[1]]
        x_grad = x_grad.clone(memory_format=layout)
    if needs_filters:
        weight_grad = conv2d_weight(
            padded, weight.shape, maps_grad, groups=shape.channels, **geometry
        )
        weight_grad, bias_grad = weight_grad.contiguous(), maps_grad.sum((0, 2, 3))
    return x_grad, weight_grad, bias_grad
