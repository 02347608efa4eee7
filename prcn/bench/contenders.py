"""The benchmark's shapes, and the ways of computing the operation that it compares."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from prcn.ops import connectome_conv2d, connectome_pool
from prcn.ops.shapes import output_count, require_positive


@dataclass(frozen=True)
class Shape:
    batch: int
    channels: int
    filters: int
    pool_size: int
    outputs: int
    size: int
    kernel: int
    depth: int = 1  # layers in a row; each one's output is repeated to make the next one's input

    def __post_init__(self) -> None:
        require_positive(**vars(self))
        output_count(self.maps, self.pool_size, self.outputs)

    @property
    def maps(self) -> int:
        return self.channels * self.filters

    @property
    def multiply_adds(self) -> int:
        """Of the forward pass and both gradients, counting every map whether it wins or not."""
        return 3 * self.depth * self.batch * self.maps * self.size**2 * self.kernel**2


SHAPES = {
    "mnist-1": Shape(64, 1, 36, 2, 18, 28, 5),
    "mnist-2": Shape(64, 18, 32, 2, 16, 9, 5),
    "eth-2": Shape(64, 12, 8, 2, 48, 25, 3),
    "dense": Shape(64, 48, 12, 4, 12, 32, 3),
    "wide": Shape(64, 160, 12, 4, 40, 9, 5),
    "large": Shape(16, 24, 12, 4, 72, 64, 3),
}

# Takes x, weight, bias, connectome, pool_size and outputs.
Operation = Callable[[Tensor, Tensor, Tensor | None, Tensor, int, int], Tensor]


def _expand(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv2d(x, weight, bias, padding="same", groups=x.shape[1])


def plain(
    x: Tensor, weight: Tensor, bias: Tensor | None, connectome: Tensor, pool_size: int, outputs: int
) -> Tensor:
    """As the authors and others write it."""
    units = F.max_pool3d(_expand(x, weight, bias)[:, connectome], (pool_size, 1, 1))
    per_output = units.shape[1] // outputs
    return F.avg_pool3d(units, (per_output, 1, 1)) if per_output > 1 else units


def amax(
    x: Tensor, weight: Tensor, bias: Tensor | None, connectome: Tensor, pool_size: int, outputs: int
) -> Tensor:
    wired = _expand(x, weight, bias).index_select(1, connectome)
    units = wired.unflatten(1, (-1, pool_size)).amax(2)
    return units.unflatten(1, (outputs, -1)).mean(2) if units.shape[1] > outputs else units


def pooling_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, connectome: Tensor, pool_size: int, outputs: int
) -> Tensor:
    """The paper's method."""
    return connectome_pool(
        _expand(x, weight, bias), connectome, pool_size, outputs, backend=x.device.type
    )


def fused(
    x: Tensor, weight: Tensor, bias: Tensor | None, connectome: Tensor, pool_size: int, outputs: int
) -> Tensor:
    return connectome_conv2d(
        x, weight, bias, connectome, pool_size, outputs, padding="same", backend=x.device.type
    )


def compiled() -> Operation:
    torch.compiler.reset()  # or the limit on recompilations would silently turn it off
    return torch.compile(amax, dynamic=False, fullgraph=True)
