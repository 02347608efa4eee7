"""1×1 convolutions and first layers, on a CPU kernel made for few inputs per output."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import tracing
from .backends import HasBackend
from .cpu.binding import call, integers
from .shortcuts import (
    FEWEST_CHANNELS,
    LIBRARY,
    can_bypass,
    channels_last,
    is_plain_vector,
    is_unchanged,
    kernels_apply,
    new_channels_last,
)

_MOST_INPUTS_PER_OUTPUT = 128  # past this, torch's convolution is as fast


def _in_torch(x: Tensor, weight: Tensor, bias: Tensor | None, slope: Tensor | None) -> Tensor:
    return F.conv2d(x if slope is None else F.prelu(x, slope), weight, bias)


class _ThinConv(torch.autograd.Function):
    """An optional PReLU, then an unpadded convolution. `x` must be dense and channels-last."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, slope: Tensor | None
    ) -> Tensor:
        (batch, inputs, height, width), (outputs, _, kernel_h, kernel_w) = x.shape, weight.shape
        out = new_channels_last(x, batch, outputs, height - kernel_h + 1, width - kernel_w + 1)
        pixels = out.numel() // outputs
        if kernel_h == kernel_w == 1:
            run = min(max(pixels // 64, 8), 64) * 4
            task = run, run * inputs, run, run
        else:
            task = pixels // batch, x.numel() // batch, out.shape[3], width
        ctx.sizes = pixels, *task, inputs, outputs, kernel_h, kernel_w
        sizes = integers(*ctx.sizes, torch.get_num_threads())
        by_tap = weight.permute(2, 3, 1, 0).contiguous()
        call(LIBRARY, "thin_conv_forward", sizes, x, by_tap, bias, slope, out)
        ctx.save_for_backward(x, weight, bias, slope)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _bias, slope = saved = ctx.saved_tensors
        if tracing.backward_needs_torch(grad):
            return tuple(tracing.recomputed_gradients(_in_torch, saved, ctx.needs_input_grad, grad))
        x = channels_last(x)  # a saved-tensor hook may have changed the layout
        needs_x, _, needs_bias, needs_slope = ctx.needs_input_grad
        pixels, task_pixels, *_, inputs, outputs, kernel_h, kernel_w = ctx.sizes
        x_grad = new_channels_last(x, *x.shape) if needs_x or needs_slope else None
        sums = x.new_empty(-(-pixels // task_pixels), weight.numel() + outputs + 1)
        sizes = integers(*ctx.sizes, torch.get_num_threads())
        tensors = channels_last(grad), x, weight.contiguous(), slope, x_grad, sums
        call(LIBRARY, "thin_conv_backward", sizes, *tensors)
        weight_grad, bias_grad, slope_grad = sums.sum(0).split([weight.numel(), outputs, 1])
        weight_grad = weight_grad.view(kernel_h, kernel_w, inputs, outputs).permute(3, 2, 0, 1)
        return (
            x_grad,
            weight_grad,
            bias_grad if needs_bias else None,
            slope_grad if needs_slope else None,
        )


class ThinConv2d(nn.Conv2d, HasBackend):
    """`nn.Conv2d` with an odd kernel and "same" padding, faster where its filters are small."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        bias: bool = True,
        backend: str = "auto",
        *,
        groups: int = 1,
    ) -> None:
        padding = kernel_size // 2
        super().__init__(
            in_channels, out_channels, kernel_size, padding=padding, groups=groups, bias=bias
        )
        self.backend = backend

    def takes_shortcut(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or not is_unchanged(self, ThinConv2d):
            return False
        weight, bias = self.weight, self.bias
        if not kernels_apply(self.backend, x, weight) or weight.dim() != 4:
            return False
        outputs, inputs, size, width = weight.shape
        if size == 1:
            suits = inputs >= FEWEST_CHANNELS
        else:  # the kernel has no input gradient for these
            suits = not (x.requires_grad and torch.is_grad_enabled())
        return (
            suits
            and size == width
            and self.stride == self.dilation == (1, 1)
            and self.padding == (size // 2, size // 2)
            and self.padding_mode == "zeros"
            and self.groups == 1
            and x.shape[1] == inputs
            and inputs * size * size <= _MOST_INPUTS_PER_OUTPUT
            and outputs >= FEWEST_CHANNELS
            and (bias is None or is_plain_vector(bias, outputs))
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self.takes_shortcut(x):
            return super().forward(x)
        if border := self.weight.shape[2] // 2:
            x = F.pad(x, (border,) * 4)
        out: Tensor = _ThinConv.apply(channels_last(x), self.weight, self.bias, None)
        return out


Pointwise = nn.Conv1d | nn.Conv2d | nn.Conv3d


def pointwise(
    rank: int, in_channels: int, out_channels: int, bias: bool, groups: int, backend: str
) -> Pointwise:
    """A 1×1 convolution over `rank` spatial axes."""
    if rank == 2:
        return ThinConv2d(in_channels, out_channels, 1, bias, backend, groups=groups)
    convolution = nn.Conv1d if rank == 1 else nn.Conv3d
    return convolution(in_channels, out_channels, 1, groups=groups, bias=bias)


class PoolingNetwork(nn.Module):
    """The paper's pooling network: 1×1 convolution, PReLU, 1×1 convolution."""

    def __init__(
        self,
        channels: int,
        bias: bool = True,
        backend: str = "auto",
        *,
        groups: int = 1,
        rank: int = 2,
    ) -> None:
        super().__init__()
        self.first = pointwise(rank, channels, channels, bias, groups, backend)
        self.activation = nn.PReLU()
        self.second = pointwise(rank, channels, channels, bias, groups, backend)

    def reset_parameters(self) -> None:
        self.first.reset_parameters()
        self.activation.reset_parameters()
        self.second.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        x, second = self.first(x), self.second
        out: Tensor
        if (
            isinstance(second, ThinConv2d)
            and second.takes_shortcut(x)
            and second.weight.shape[2] == 1
            and can_bypass(second, ThinConv2d)
            and can_bypass(self.activation, nn.PReLU)
        ):
            slope = self.activation.weight
            out = _ThinConv.apply(channels_last(x), second.weight, second.bias, slope)
        else:
            out = second(self.activation(x))
        return out
