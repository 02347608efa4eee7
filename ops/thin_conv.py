"""1×1 convolutions and first layers, on CPU kernels that suit few channels or few pixels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import tracing
from .backends import HasBackend
from .cpu.binding import call, integers
from .cpu.build import LANES
from .shortcuts import (
    FEWEST_CHANNELS,
    LIBRARY,
    backward_needs_torch,
    can_bypass,
    channels_last,
    is_plain_vector,
    is_unchanged,
    kernels_apply,
    new_channels_last,
    require_same_shapes,
)

_MOST_INPUTS_PER_OUTPUT = 128  # past this, torch is as fast, but for 1×1 kernels on wide vectors


def pointwise_kernel_suits(inputs: int, outputs: int) -> bool:
    is_thin = inputs <= _MOST_INPUTS_PER_OUTPUT
    return min(inputs, outputs) >= FEWEST_CHANNELS and (is_thin or LANES >= 8)


def _pointwise_in_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, slope: Tensor | None
) -> Tensor:
    return F.conv2d(x if slope is None else F.prelu(x, slope), weight, bias)


def _pointwise_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, slope: Tensor | None
) -> Tensor:
    batch, inputs, height, width = x.shape
    outputs = weight.shape[0]
    out = new_channels_last(x, batch, outputs, height, width)
    sizes = integers(batch * height * width, inputs, outputs, torch.get_num_threads())
    call(LIBRARY, "pointwise_forward", sizes, x, weight.contiguous(), bias, slope, out)
    return out


class _Pointwise(torch.autograd.Function):
    """An optional PReLU, then a 1×1 convolution. `x` must be dense and channels-last."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, slope: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, slope)
        return _pointwise_forward(x, weight, bias, slope)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _bias, slope = saved = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_slope = needs = ctx.needs_input_grad
        require_same_shapes([weight], [(grad.shape[1], x.shape[1], 1, 1)])
        if backward_needs_torch(grad, *saved):
            return tuple(tracing.recomputed_gradients(_pointwise_in_torch, saved, needs, grad))
        x, weight = channels_last(x), weight.contiguous()  # a saved-tensor hook may change them
        batch, inputs, height, width = x.shape
        outputs = weight.shape[0]
        grads = (
            torch.empty_like(x) if needs_x or needs_slope else None,
            torch.empty_like(weight) if needs_weight else None,
            x.new_empty(outputs) if needs_bias else None,
            x.new_empty(1) if needs_slope else None,
        )
        sizes = integers(batch * height * width, inputs, outputs, torch.get_num_threads())
        call(LIBRARY, "pointwise_backward", sizes, channels_last(grad), x, weight, slope, *grads)
        return grads


def _run_pointwise(x: Tensor, weight: Tensor, bias: Tensor | None, slope: Tensor | None) -> Tensor:
    run = _Pointwise.apply if torch.is_grad_enabled() else _pointwise_forward
    out: Tensor = run(channels_last(x), weight, bias, slope)
    return out


def _first_layer_in_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv2d(x, weight, bias, padding="same")


def _first_layer_sizes(x: Tensor, weight: Tensor) -> bytes:
    outputs, _, kernel, _ = weight.shape
    return integers(*x.shape, outputs, kernel, torch.get_num_threads())


class _FirstLayer(torch.autograd.Function):
    """A convolution with "same" padding. `x` must be dense, channels-last and need no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.weight_shape = weight.shape
        batch, _, height, width = x.shape
        out = new_channels_last(x, batch, weight.shape[0], height, width)
        sizes = _first_layer_sizes(x, weight)
        call(LIBRARY, "first_layer_forward", sizes, x, weight.contiguous(), bias, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _bias = saved = ctx.saved_tensors
        needs = ctx.needs_input_grad
        require_same_shapes([weight], [ctx.weight_shape])
        if backward_needs_torch(grad, *saved):
            return tuple(tracing.recomputed_gradients(_first_layer_in_torch, saved, needs, grad))
        weight_grad = x.new_empty(weight.shape)
        bias_grad = x.new_empty(weight.shape[0]) if needs[2] else None
        sizes = _first_layer_sizes(x, weight)
        grad, x = channels_last(grad), channels_last(x)
        call(LIBRARY, "first_layer_backward", sizes, grad, x, weight_grad, bias_grad)
        return None, weight_grad, bias_grad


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

    def is_plain_pointwise(self) -> bool:
        """True if its settings are still those of a 1×1 convolution of its own parameters."""
        return (
            self.stride == self.dilation == (1, 1)
            and self.padding == (0, 0)
            and self.padding_mode == "zeros"
            and self.groups == 1
            and self.backend == "auto"
            and "weight" in self._parameters
            and "bias" in self._parameters
        )

    def takes_shortcut(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or not is_unchanged(self, ThinConv2d):
            return False
        weight, bias = self.weight, self.bias
        if not kernels_apply(self.backend, x, weight) or weight.dim() != 4:
            return False
        outputs, inputs, size, width = weight.shape
        if size == 1:
            suits = pointwise_kernel_suits(inputs, outputs)
        else:
            is_thin = inputs * size * size <= _MOST_INPUTS_PER_OUTPUT
            needs_input_grad = x.requires_grad and torch.is_grad_enabled()  # the kernel has none
            suits = is_thin and size % 2 == 1 and not needs_input_grad
        return (
            suits
            and size == width
            and self.stride == self.dilation == (1, 1)
            and self.padding == (size // 2, size // 2)
            and self.padding_mode == "zeros"
            and self.groups == 1
            and x.shape[1] == inputs
            and outputs >= FEWEST_CHANNELS
            and (bias is None or is_plain_vector(bias, outputs))
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self.takes_shortcut(x):
            return super().forward(x)
        weight = self.weight
        if weight.shape[2] == 1:
            return _run_pointwise(x, weight, self.bias, None)
        out: Tensor = _FirstLayer.apply(channels_last(x), weight, self.bias)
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
        if (
            isinstance(second, ThinConv2d)
            and second.takes_shortcut(x)
            and second.weight.shape[2] == 1
            and can_bypass(second, ThinConv2d)
            and can_bypass(self.activation, nn.PReLU)
        ):
            return _run_pointwise(x, second.weight, second.bias, self.activation.weight)
        out: Tensor = second(self.activation(x))
        return out
