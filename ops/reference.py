"""The operation in plain PyTorch: any device, any floating type, any order of derivative."""

import torch.nn.functional as F
from torch import Tensor

from .shapes import ConvShape


def expand(x: Tensor, weight: Tensor, bias: Tensor | None, shape: ConvShape) -> Tensor:
    """Convolves each input channel with its own filters."""
    top, bottom, left, right = shape.padding
    if (top, left) != (bottom, right):
        x = F.pad(x, (0, right - left, 0, bottom - top))
    return F.conv2d(x, weight, bias, shape.stride, (top, left), shape.dilation, shape.channels)


def pool(maps: Tensor, connectome: Tensor, pool_size: int, outputs: int) -> Tensor:
    """Wires the maps, takes each unit's maximum, and averages the units of each output."""
    wired = maps.index_select(1, connectome)
    # Unlike amax, max gives the whole gradient to the first of a tie.
    units = wired.unflatten(1, (-1, pool_size)).max(dim=2).values
    if units.shape[1] == outputs:
        return units
    return units.unflatten(1, (outputs, -1)).mean(dim=2)
