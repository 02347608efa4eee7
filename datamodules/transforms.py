"""Rotation, shift, scale and flip of a whole batch in one resampling."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


def inverse_maps(degrees: Tensor, shifts: Tensor, scales: Tensor, mirrored: Tensor) -> Tensor:
    """(N, 2, 3) maps from an output pixel to its source, both measured from the image's centre.

    The image is mirrored, scaled, turned anticlockwise, and then shifted by (right, down) pixels.
    """
    cos, sin = degrees.deg2rad().cos() / scales, degrees.deg2rad().sin() / scales
    sign = 1 - 2 * mirrored.float()
    linear = torch.stack([sign * cos, -sign * sin, sin, cos], dim=1).view(-1, 2, 2)
    return torch.cat([linear, -linear @ shifts.float()[:, :, None]], dim=2)


def warp(images: Tensor, maps: Tensor, whole_pixels: bool = False, border: str = "black") -> Tensor:
    """Resamples square images. `whole_pixels` copies values exactly, for shifts and flips."""
    size = images.shape[-1]
    centres = torch.arange(size, device=images.device, dtype=torch.float32) - (size - 1) / 2
    across, down, offset = (maps * (2 / size))[:, :, None, None].unbind(dim=-1)
    # Broadcast sums rather than a matrix product, which TF32 or autocast would round.
    grid = (across * centres + offset) + down * centres[:, None]
    mode = "nearest" if whole_pixels else "bilinear"
    padding = "zeros" if border == "black" else "border"
    return F.grid_sample(images, grid.permute(0, 2, 3, 1), mode, padding, align_corners=False)


@dataclass(frozen=True)
class RandomTransform:
    rotation: float = 0
    shift: int = 0
    scale: float = 0
    flip: bool = False
    border: str = "black"

    @property
    def moves_whole_pixels(self) -> bool:
        return not (self.rotation or self.scale)

    def draw(self, count: int, generator: torch.Generator) -> Tensor | None:
        """A map for each of `count` images, or None if nothing would move."""
        if self == RandomTransform(border=self.border):
            return None
        turn, zoom, coin = torch.rand(3, count, generator=generator) * 2 - 1
        shifts = torch.randint(-self.shift, self.shift + 1, (count, 2), generator=generator)
        return inverse_maps(
            turn * self.rotation, shifts, 1 + zoom * self.scale, (coin < 0) & self.flip
        )

    def apply(self, images: Tensor, maps: Tensor) -> Tensor:
        return warp(images, maps, self.moves_whole_pixels, self.border)
