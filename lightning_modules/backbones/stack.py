"""The paper's ETH-80 networks: a stack of 3×3 layers, a global average pool and a head.

The first layer is always a plain convolution. They take images of any size and channel count.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

from prcn.ops import NPTNConv2d, PRCConv2d
from prcn.ops.norm_pool import NormActPool
from prcn.ops.thin_conv import ThinConv2d
from torch import Tensor, nn

from prcn.errors import SettingsError

from .base import Backbone

_NETWORK_C = (12, 24, 48, 64, 128)


class GlobalAveragePool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


class Stack(Backbone):
    def build(self, layer: Callable[[int, int], nn.Module]) -> None:
        widths, hidden, backend = (self.arguments[name] for name in ("widths", "hidden", "backend"))
        if not widths or min(*widths, *hidden, 1) < 1:
            raise SettingsError(f"widths and hidden must be positive, got {widths} and {hidden}.")
        channels, classes = self.arguments["in_channels"] or 3, self.arguments["num_classes"] or 8
        if (pools := self.arguments["pools"]) is None:
            pools = [2] * (len(widths) - 1)
        if len(pools) != len(widths) - 1 or min(pools, default=1) < 1:
            raise SettingsError(
                f"{len(widths)} widths need {len(widths) - 1} pools of 1 or more, got {pools}."
            )
        self.smallest_image = math.prod(pools)
        layers: list[nn.Module] = [ThinConv2d(channels, widths[0], 3, backend=backend)]
        for (inputs, outputs), pool in zip(pairwise(widths), pools, strict=True):
            layers += [NormActPool(inputs, pool, backend=backend), layer(inputs, outputs)]
        layers += [NormActPool(widths[-1], backend=backend), GlobalAveragePool()]
        features = [widths[-1], *hidden]
        for inputs, outputs in pairwise(features):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(features[-1], classes))

    def forward(self, images: Tensor) -> Tensor:
        if min(images.shape[2], images.shape[3]) < self.smallest_image:
            raise SettingsError(
                f"This network pools images down by {self.smallest_image}, so they must be at "
                "least that many pixels square. Raise --data.size, or give it fewer widths."
            )
        return super().forward(images)


class ConvNet(Stack):
    """ConvNets B and C. The defaults are C.

    Args:
        widths: Channels of each 3×3 layer.
        hidden: Widths of the head's hidden layers.
        pointwise: Add a 1×1 convolution after each 3×3 layer but the first.
        in_channels: Default: the data's, else 3.
        num_classes: Default: the data's, else 8.
        backend: `reference` turns off the CPU kernels of the small layers.
        pools: The max pool after each layer but the last; 1 is none. Default: all 2.
    """

    def __init__(
        self,
        widths: Sequence[int] = _NETWORK_C,
        hidden: Sequence[int] = (),
        pointwise: bool = False,
        in_channels: int | None = None,
        num_classes: int | None = None,
        backend: str = "auto",
        pools: Sequence[int] | None = None,
    ) -> None:
        super().__init__(locals())

        def layer(inputs: int, outputs: int) -> nn.Module:
            conv = nn.Conv2d(inputs, outputs, 3, padding=1)
            if not pointwise:
                return conv
            between = NormActPool(outputs, backend=backend)
            return nn.Sequential(conv, between, ThinConv2d(outputs, outputs, 1, backend=backend))

        self.build(layer)


class NPTN(Stack):
    """NPTNs. The defaults are NPTN-large B (3).

    Args:
        G: Filters per pair of input and output channel.
        widths: Channels of each 3×3 layer.
        hidden: Widths of the head's hidden layers.
        in_channels: Default: the data's, else 3.
        num_classes: Default: the data's, else 8.
        backend: auto, reference, cpu or cuda.
        pools: The max pool after each layer but the last; 1 is none. Default: all 2.
    """

    def __init__(
        self,
        G: int = 3,
        widths: Sequence[int] = (12, 24, 48, 48),
        hidden: Sequence[int] = (300, 200),
        in_channels: int | None = None,
        num_classes: int | None = None,
        backend: str = "auto",
        pools: Sequence[int] | None = None,
    ) -> None:
        super().__init__(locals())
        self.build(
            lambda inputs, outputs: NPTNConv2d(inputs, outputs, 3, padding=1, G=G, backend=backend)
        )


class PRCNet(Stack):
    """PRC-NPTNs B and C. The defaults are C (8, 4).

    Args:
        G: Filters per input channel.
        CMP: Maps per max-pooling unit.
        widths: Channels of each 3×3 layer.
        hidden: Widths of the head's hidden layers.
        connectome: `identity` is the ablation without randomisation.
        in_channels: Default: the data's, else 3.
        num_classes: Default: the data's, else 8.
        backend: auto, reference, cpu or cuda.
        pools: The max pool after each layer but the last; 1 is none. Default: all 2.
    """

    def __init__(
        self,
        G: int = 8,
        CMP: int = 4,
        widths: Sequence[int] = _NETWORK_C,
        hidden: Sequence[int] = (),
        connectome: Literal["random", "identity"] = "random",
        in_channels: int | None = None,
        num_classes: int | None = None,
        backend: str = "auto",
        pools: Sequence[int] | None = None,
    ) -> None:
        super().__init__(locals())

        def layer(inputs: int, outputs: int) -> nn.Module:
            return PRCConv2d(
                inputs,
                outputs,
                3,
                padding=1,
                G=G,
                CMP=CMP,
                mix="conv",
                connectome=connectome,
                backend=backend,
            )

        self.build(layer)
