"""Brightness, contrast, saturation and hue of a whole batch, each image by its own amount."""

from dataclasses import dataclass

import torch
from torch import Tensor


def recolour(images: Tensor, amounts: Tensor) -> Tensor:
    """`amounts` is (N, 4): factors of brightness, contrast and saturation, and degrees of hue."""
    brightness, contrast, saturation, degrees = amounts[:, :, None, None, None].unbind(1)
    grey = images.mean(1, keepdim=True)
    level = grey.mean((2, 3), keepdim=True)
    out = (level + contrast * (grey - level)) * brightness
    if images.shape[1] == 3:  # hue turns a colour about the grey axis, from red towards green
        gain, angle = brightness * contrast * saturation, degrees.deg2rad()
        across = images.roll(1, 1) - images.roll(-1, 1)
        out = out + gain * angle.cos() * (images - grey) + gain * angle.sin() / 3**0.5 * across
    return out.clamp_(0, 1)


@dataclass(frozen=True)
class RandomColours:
    jitter: float = 0
    hue: float = 0

    def draw(self, count: int, generator: torch.Generator) -> Tensor | None:
        """The amounts for each of `count` images, or None if nothing would change."""
        if self == RandomColours():
            return None
        draws = torch.rand(count, 4, generator=generator) * 2 - 1
        return torch.cat([1 + draws[:, :3] * self.jitter, draws[:, 3:] * self.hue], dim=1)
