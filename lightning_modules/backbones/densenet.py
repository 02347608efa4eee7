"""The CIFAR-10 DenseNet: three blocks of bottlenecks, without compression."""

from collections.abc import Callable
from typing import Literal

import torch
from prcn.ops import PRCConv2d
from prcn.ops.norm_pool import NormActPool
from prcn.ops.shapes import require_positive
from prcn.ops.thin_conv import ThinConv2d
from torch import Tensor, nn

from .base import Backbone
from .stack import GlobalAveragePool


class Bottleneck(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], dim=1)


class Dense(Backbone):
    def build(self, spatial: Callable[[int, int], nn.Module]) -> None:
        growth, depth, backend = (self.arguments[n] for n in ("growth", "bottlenecks", "backend"))
        require_positive(growth=growth, bottlenecks=depth)

        def pointwise(inputs: int, outputs: int) -> list[nn.Module]:
            return [
                NormActPool(inputs, backend=backend),
                ThinConv2d(inputs, outputs, 1, False, backend),
            ]

        width = 2 * growth
        layers: list[nn.Module] = [
            ThinConv2d(self.arguments["in_channels"] or 3, width, 3, False, backend)
        ]
        for block in range(3):
            if block:
                layers += [*pointwise(width, width), nn.AvgPool2d(2)]
            for _ in range(depth):
                squeeze, between = (
                    pointwise(width, 4 * growth),
                    NormActPool(4 * growth, backend=backend),
                )
                layers.append(Bottleneck(*squeeze, between, spatial(4 * growth, growth)))
                width += growth
        head = GlobalAveragePool(), nn.Linear(width, self.arguments["num_classes"] or 10)
        self.layers = nn.Sequential(*layers, NormActPool(width, backend=backend), *head)


class DenseNet(Dense):
    """The baseline, with plain convolutions.

    Args:
        growth: Channels that each bottleneck adds.
        bottlenecks: Bottlenecks in a block.
        in_channels: Default: the data's, else 3.
        num_classes: Default: the data's, else 10.
        backend: `reference` turns off the CPU kernels of the small layers.
    """

    def __init__(
        self,
        growth: int = 12,
        bottlenecks: int = 2,
        in_channels: int | None = None,
        num_classes: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(locals())
        self.build(lambda inputs, outputs: nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))


class DenseNetPRC(Dense):
    """The DenseNet with a PRC layer in place of each bottleneck's 3×3 convolution.

    Args:
        G: Filters per input channel.
        CMP: Maps per max-pooling unit. It must divide 4·G.
        growth: Channels that each bottleneck adds.
        bottlenecks: Bottlenecks in a block.
        connectome: `identity` is the ablation without randomisation.
        in_channels: Default: the data's, else 3.
        num_classes: Default: the data's, else 10.
        backend: auto, reference, cpu or cuda.
    """

    def __init__(
        self,
        G: int = 12,
        CMP: int = 4,
        growth: int = 12,
        bottlenecks: int = 2,
        connectome: Literal["random", "identity"] = "random",
        in_channels: int | None = None,
        num_classes: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(locals())

        def layer(inputs: int, outputs: int) -> nn.Module:
            return PRCConv2d(
                inputs,
                outputs,
                3,
                padding=1,
                bias=False,
                G=G,
                CMP=CMP,
                connectome=connectome,
                backend=backend,
            )

        self.build(layer)
