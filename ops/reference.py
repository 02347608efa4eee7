"""The operation in plain PyTorch: any device, any floating type, any order of derivative."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .shapes import ConvShape, in_pad_order


def expand(x: Tensor, weight: Tensor, bias: Tensor | None, shape: ConvShape) -> Tensor:
    """Convolves each input channel with its own filters."""
    return depthwise(x, weight, bias, shape.channels, shape.stride, shape.padding, shape.dilation)


def depthwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    channels: int,
    stride: Sequence[int],
    sides: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """`expand` for images or volumes. `sides` is the padding before and after each axis."""
    before, after = tuple(sides[::2]), tuple(sides[1::2])
    if before != after:  # torch's convolution pads both sides alike
        surplus = [side - before[place // 2] for place, side in enumerate(sides)]
        x = F.pad(x, in_pad_order(surplus))
    convolve = F.conv2d if len(before) == 2 else F.conv3d
    return convolve(x, weight, bias, stride, before, dilation, channels)


def pool(maps: Tensor, connectome: Tensor, pool_size: int, outputs: int) -> Tensor:
    """Wires the maps, takes each unit's maximum, and averages the units of each output."""
    wired = maps.index_select(1, connectome)
    # Unlike amax, max gives the whole gradient to the first of a tie.
    units = wired.unflatten(1, (-1, pool_size)).max(dim=2).values
    if not torch.jit.is_tracing() and units.shape[1] == outputs:  # a trace cannot compare sizes
        return units
    return units.unflatten(1, (outputs, -1)).mean(dim=2)


def pool_backward(grad: Tensor, connectome: Tensor, pool_size: int, winners: Tensor) -> Tensor:
    """The gradient of the maps, given each unit's winning slot as (N, units, H, W)."""
    units_per_output = winners.shape[1] // grad.shape[1]
    unit_of_map = connectome.argsort() // pool_size
    slot_of_map = connectome.argsort() % pool_size
    has_won = winners.index_select(1, unit_of_map) == slot_of_map.view(-1, 1, 1)
    share = grad.index_select(1, unit_of_map // units_per_output) / units_per_output
    return torch.where(has_won, share, 0)
