"""The sizes of the operation, and the errors for sizes that do not fit."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from .errors import LayerError

Size2d = int | Sequence[int]


class ConvShape(NamedTuple):
    batch: int
    channels: int
    filters: int  # per input channel
    pool_size: int
    outputs: int
    size: tuple[int, int]
    kernel: tuple[int, int]
    stride: Sequence[int]
    padding: Sequence[int]  # top, bottom, left, right
    dilation: Sequence[int]
    out_size: tuple[int, int]

    @property
    def maps(self) -> int:
        return self.channels * self.filters

    @property
    def units(self) -> int:
        return self.maps // self.pool_size

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def out_shape(self) -> tuple[int, int, int, int]:
        return (self.batch, self.outputs, self.out_size[0], self.out_size[1])


def conv_shape(
    x: Tensor,
    weight: Tensor,
    pool_size: int,
    outputs: int,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> ConvShape:
    batch, channels, height, width = x.shape
    maps, _, kernel_h, kernel_w = weight.shape
    out_h = (height + padding[0] + padding[1] - dilation[0] * (kernel_h - 1) - 1) // stride[0] + 1
    out_w = (width + padding[2] + padding[3] - dilation[1] * (kernel_w - 1) - 1) // stride[1] + 1
    if out_h < 1 or out_w < 1:
        raise LayerError(
            f"A {kernel_h}×{kernel_w} kernel with dilation {tuple(dilation)} does not fit a "
            f"{height}×{width} input. Use larger images, more padding or a smaller kernel."
        )
    return ConvShape(
        batch, channels, maps // channels, pool_size, outputs, (height, width),
        (kernel_h, kernel_w), stride, padding, dilation, (out_h, out_w),
    )  # fmt: skip


def pair(name: str, value: Size2d, minimum: int = 1) -> tuple[int, int]:
    values = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(values) != 2 or not all(isinstance(v, int) and v >= minimum for v in values):
        raise LayerError(
            f"{name} must be one or two integers of at least {minimum}, got {value!r}."
        )
    return values[0], values[1]


def four_sides(
    padding: Size2d | str, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[int, int, int, int]:
    """`nn.Conv2d`'s padding argument as (top, bottom, left, right)."""
    if not isinstance(padding, str):
        rows, columns = pair("padding", padding, minimum=0)
        return rows, rows, columns, columns
    if padding == "valid":
        return 0, 0, 0, 0
    if padding != "same":
        raise LayerError(f"padding must be 'same', 'valid' or integers, got {padding!r}.")
    if tuple(stride) != (1, 1):
        raise LayerError("padding='same' needs stride 1. Give the padding in pixels instead.")
    rows, columns = dilation[0] * (kernel[0] - 1), dilation[1] * (kernel[1] - 1)
    return rows // 2, rows - rows // 2, columns // 2, columns - columns // 2


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise LayerError(f"{name} must be a positive integer, got {size!r}.")


def nearest(wanted: int, allowed: Iterable[int]) -> str:
    """The allowed values on either side of `wanted`, as '3 or 6'."""
    values = sorted(allowed)
    below, above = [v for v in values if v < wanted], [v for v in values if v > wanted]
    return " or ".join(map(str, below[-1:] + above[:1]))


def divisors(number: int) -> set[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return {*small, *(number // d for d in small)}


def output_count(maps: int, pool_size: int, out_channels: int | None) -> int:
    """The channels left after the max and the mean."""
    if pool_size < 1 or maps % pool_size:
        raise LayerError(
            f"pool_size={pool_size} does not divide the {maps} maps. "
            f"Use pool_size={nearest(pool_size, divisors(maps))}."
        )
    units = maps // pool_size
    if out_channels is None:
        return units
    if out_channels < 1 or units % out_channels:
        raise LayerError(
            f"out_channels={out_channels} does not divide the {units} units ({maps} maps in pools "
            f"of {pool_size}). Use out_channels={nearest(out_channels, divisors(units))}."
        )
    return out_channels


def require_divisible(maps_per_g: int, G: int, CMP: int, outputs: int | None) -> None:
    """Refuses `maps_per_g·G` maps that do not fill pools of CMP, equally for each output."""
    require_positive(G=G, CMP=CMP)
    maps, means = maps_per_g * G, outputs or 1
    if maps % (CMP * means) == 0:
        return
    step = CMP * means // math.gcd(maps_per_g, CMP * means)
    fixes = f"G={nearest(G, {max(step, G // step * step), (G // step + 1) * step})}"
    if maps % means == 0:
        fixes += f", or CMP={nearest(CMP, divisors(maps // means))}"
    target = f" for each of {outputs} outputs" if outputs else ""
    raise LayerError(
        f"G={G} and CMP={CMP} do not fit: {maps} maps cannot be split into pools of {CMP}{target}. "
        f"Use {fixes}."
    )
