"""Rotation, shift, scale, shear and flip of a whole batch in one resampling."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


def inverse_maps(
    degrees: Tensor, shifts: Tensor, scales: Tensor, mirrored: Tensor, shears: Tensor | None = None
) -> Tensor:
    """(N, 2, 3) maps from an output pixel to its source, both measured from the image's centre.

    The image is sheared (its top leans to the right by `shears` degrees), mirrored, scaled, turned
    anticlockwise, and then shifted by (right, down) pixels.
    """
    cos, sin = degrees.deg2rad().cos() / scales, degrees.deg2rad().sin() / scales
    sign = 1 - 2 * mirrored.float()
    linear = torch.stack([sign * cos, -sign * sin, sin, cos], dim=1).view(-1, 2, 2)
    if shears is not None:
        linear[:, 0] += shears.deg2rad().tan()[:, None] * linear[:, 1]
    return torch.cat([linear, -linear @ shifts.float()[:, :, None]], dim=2)


def _pixel_centres(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device, dtype=torch.float32) - (count - 1) / 2


def warp(images: Tensor, maps: Tensor, whole_pixels: bool = False, border: str = "black") -> Tensor:
    """Resamples images. `whole_pixels` copies values exactly, for shifts and flips."""
    height, width = images.shape[-2:]
    columns, rows = _pixel_centres(width, images.device), _pixel_centres(height, images.device)
    # grid_sample measures each axis from -1 to 1.
    maps = torch.stack([maps[:, 0] * (2 / width), maps[:, 1] * (2 / height)], dim=1)
    across, down, offset = maps[:, :, None, None].unbind(dim=-1)
    # Broadcast sums rather than a matrix product, which TF32 or autocast would round.
    grid = (across * columns + offset) + down * rows[:, None]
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
    shear: float = 0

    @property
    def moves_whole_pixels(self) -> bool:
        return not (self.rotation or self.scale or self.shear)

    def draw(self, count: int, generator: torch.Generator) -> Tensor | None:
        """A map for each of `count` images, or None if nothing would move."""
        if self == RandomTransform(border=self.border):
            return None
        turn, zoom, coin = torch.rand(3, count, generator=generator) * 2 - 1
        shifts = torch.randint(-self.shift, self.shift + 1, (count, 2), generator=generator)
        shears = None
        if self.shear:  # drawn last and only if wanted, so that the other draws stay the same
            shears = (torch.rand(count, generator=generator) * 2 - 1) * self.shear
        return inverse_maps(
            degrees=turn * self.rotation,
            shifts=shifts,
            scales=1 + zoom * self.scale,
            mirrored=(coin < 0) & self.flip,
            shears=shears,
        )

    def apply(self, images: Tensor, maps: Tensor) -> Tensor:
        return warp(images, maps, self.moves_whole_pixels, self.border)
