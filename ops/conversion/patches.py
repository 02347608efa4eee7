"""Measures the patches of input that a convolution sees, keeping only their sums."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import LayerError
from ..shapes import geometry_of, in_pad_order
from .attachments import Convolution

_PATCH_VALUES_AT_ONCE = 2**22
NOT_FINITE = (
    "The model gives NaN or infinity on the calibration batches. "
    "Check its weights, and that the batches are normalised as in its training."
)


@dataclass
class Patches:
    """What a convolution saw, on the CPU in float64. A patch is one channel under the kernel."""

    mean: Tensor  # (channels, taps)
    covariance: Tensor  # (channels, taps, taps)
    negative_share: float  # of the input's energy


def widened(x: Tensor, rank: int) -> Tensor:
    """With a batch axis, and in float32 at least."""
    x = x if x.dim() == rank + 2 else x[None]
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Watcher:
    """A forward hook that sums what a convolution sees."""

    def __init__(self, conv: Convolution) -> None:
        taps = math.prod(conv.kernel_size)
        self.calls = self.most_calls = 0  # in one forward pass of the model
        self.count = 0
        self.sums = torch.zeros(conv.in_channels, taps, dtype=torch.float64, device="cpu")
        self.products = self.sums.new_zeros(conv.in_channels, taps, taps)
        self.energy = self.negative_energy = 0.0

    def __call__(self, conv: Any, args: Any, kwargs: Any, _out: Tensor) -> None:
        self.calls += 1
        self.most_calls = max(self.most_calls, self.calls)
        x = widened(args[0] if args else kwargs["input"], len(conv.kernel_size))
        if conv.groups == conv.in_channels > 1 or len(x) == 0:  # a depthwise one is just copied
            return
        self.energy += x.square().sum().item()
        self.negative_energy += x.clamp(max=0).square().sum().item()
        if not math.isfinite(self.energy):
            raise LayerError(NOT_FINITE)
        values_per_image = x[0].numel() * self.sums.shape[1]
        for images in x.split(max(1, _PATCH_VALUES_AT_ONCE // values_per_image)):
            patches = _patches(conv, images)
            self.count += patches.shape[2]
            self.sums += patches.sum(2).cpu()
            self.products += (patches @ patches.mT).cpu()

    def patches(self) -> Patches:
        if self.count == 0:  # take the input for white noise
            white = torch.ones_like(self.sums).diag_embed()
            return Patches(mean=self.sums, covariance=white, negative_share=0.5)
        mean = self.sums / self.count
        return Patches(
            mean=mean,
            covariance=self.products / self.count - mean.unsqueeze(2) * mean.unsqueeze(1),
            negative_share=self.negative_energy / (self.energy or 1),
        )


def _patches(conv: Convolution, x: Tensor) -> Tensor:
    """(channels, taps, every place of the kernel in every image)."""
    stride, sides, dilation = geometry_of(
        conv.kernel_size, conv.stride, conv.padding, conv.dilation
    )
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    x = F.pad(x, in_pad_order(sides), mode)
    for axis, size in enumerate(conv.kernel_size):
        span = dilation[axis] * (size - 1) + 1
        x = x.unfold(2 + axis, span, stride[axis])[..., :: dilation[axis]]
    places_last = x.flatten(-len(stride)).movedim(-1, 2).movedim(0, 2)
    return places_last.flatten(2)
