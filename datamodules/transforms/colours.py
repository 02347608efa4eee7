"""Changes the colours of a whole batch, each image by amounts of its own."""

import math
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


def repaint(images: Tensor, shares: Tensor, waves: Tensor) -> Tensor:
    """Blends each image with a smooth function of its colours, which keeps only its outlines.

    Channel c becomes a sine of `waves[n, c]` · (1, red, green, blue), in turns.
    """
    channels = images.shape[1]
    phases, *slopes = waves[:, :channels, : channels + 1, None, None].unbind(2)
    for slope, channel in zip(slopes, images.split(1, dim=1), strict=True):
        phases = phases + slope * channel
    return images.lerp((1 + (math.tau * phases).sin()) / 2, shares[:, None, None, None])


@dataclass(frozen=True)
class RandomColours:
    jitter: float = 0
    hue: float = 0
    repaint: float = 0

    def draw(self, count: int, generator: torch.Generator) -> Tensor | None:
        """The amounts for each of `count` images, or None if nothing would change."""
        if self == RandomColours():
            return None
        draws = torch.rand(count, 4, generator=generator) * 2 - 1
        amounts = [1 + draws[:, :3] * self.jitter, draws[:, 3:] * self.hue]
        if self.repaint:
            draws = torch.rand(count, 13, generator=generator)
            amounts += [draws[:, :1] * self.repaint, draws[:, 1:] * 2 - 1]
        return torch.cat(amounts, dim=1)

    def apply(self, images: Tensor, amounts: Tensor) -> Tensor:
        images = recolour(images, amounts[:, :4])
        if self.repaint:
            images = repaint(images, amounts[:, 4], amounts[:, 5:].view(-1, 3, 4))
        return images
