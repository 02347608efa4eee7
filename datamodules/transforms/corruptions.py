"""Noise and occlusion, for testing how robust a model is."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RandomCorruption:
    noise: float = 0  # a standard deviation, on the scale from 0 to 1
    occlusion: float = 0  # a share of the image's area

    def draw(self, count: int, generator: torch.Generator) -> Tensor | None:
        """A seed for each image, so that what it gets does not depend on its batch."""
        if self == RandomCorruption():
            return None
        return torch.randint(2**62, (count,), generator=generator)

    def apply(self, images: Tensor, seeds: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        side = math.sqrt(self.occlusion)
        rows, columns = round(side * height), round(side * width)
        for image, seed in zip(images, seeds.tolist(), strict=True):
            generator = torch.Generator().manual_seed(seed)
            down, across = torch.rand(2, generator=generator).tolist()
            top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
            image[:, top : top + rows, left : left + columns] = 0
            if self.noise:
                image += self.noise * torch.randn(image.shape, generator=generator).to(image)
        return images.clamp_(0, 1)
