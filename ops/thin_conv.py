"""1×1 convolutions and first layers, on a CPU kernel made for few inputs per output."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backends import HasBackend
from .cpu.binding import call, integers
from .registration import refuse_second_derivative
from .surroundings import (
    FEWEST_CHANNELS,
    LIBRARY,
    can_bypass,
    channels_last,
    kernels_apply,
    new_channels_last,
)

_MOST_INPUTS_PER_OUTPUT = 128  # past this, torch's convolution is as fast


class _ThinConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, slope: Tensor | None
    ) -> Tensor:
        x = channels_last(x)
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
        offsets = None if bias is None else bias.contiguous()
        call(LIBRARY, "thin_conv_forward", sizes, x, by_tap, offsets, slope, out)
        ctx.save_for_backward(x, weight, slope)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative()
        x, weight, slope = ctx.saved_tensors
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
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=bias
        )
        self.backend = backend

    def takes_shortcut(self, x: Tensor) -> bool:
        size = self.kernel_size[0]
        if size == 1:
            suits = self.in_channels >= FEWEST_CHANNELS
        else:  # the kernel has no input gradient for these
            suits = not (x.requires_grad and torch.is_grad_enabled())
        return (
            suits
            and self.in_channels * size * size <= _MOST_INPUTS_PER_OUTPUT
            and self.out_channels >= FEWEST_CHANNELS
            and kernels_apply(self.backend, x, self.weight)
            and x.shape[1] == self.in_channels
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self.takes_shortcut(x):
            return super().forward(x)
        if border := self.kernel_size[0] // 2:
            x = F.pad(x.detach(), (border,) * 4)
        out: Tensor = _ThinConv.apply(x, self.weight, self.bias, None)
        return out


class PoolingNetwork(nn.Module):
    """The paper's pooling network: 1×1 convolution, PReLU, 1×1 convolution."""

    def __init__(self, channels: int, bias: bool = True, backend: str = "auto") -> None:
        super().__init__()
        self.first = ThinConv2d(channels, channels, 1, bias, backend)
        self.activation = nn.PReLU()
        self.second = ThinConv2d(channels, channels, 1, bias, backend)

    def forward(self, x: Tensor) -> Tensor:
        x, second = self.first(x), self.second
        out: Tensor
        if (
            can_bypass(self.activation, nn.PReLU)
            and can_bypass(second, ThinConv2d)
            and second.takes_shortcut(x)
        ):
            out = _ThinConv.apply(x, second.weight, second.bias, self.activation.weight)
        else:
            out = second(self.activation(x))
        return out
