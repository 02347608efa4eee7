"""BatchNorm, activation and spatial max pool as one layer, fused on the CPU."""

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


class _NormActPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        slope: Tensor | None,
        norm: Any,
        pool: int,
    ) -> Tensor:
        x = channels_last(x)
        batch, channels, height, width = x.shape
        out = new_channels_last(x, batch, channels, height // pool, width // pool)
        picked = torch.empty_like(out) if norm.training else None
        statistics = x.new_empty(4, channels)
        call(
            *(LIBRARY, "norm_pool_forward", integers(*x.shape, pool, torch.get_num_threads())),
            *(x, weight, bias, slope, norm.running_mean, norm.running_var),
            *(float(norm.momentum), float(norm.eps), out, picked, statistics),
        )
        if norm.training:
            norm.num_batches_tracked.add_(1)
        ctx.pool = pool
        ctx.save_for_backward(x, picked, slope, statistics)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative()
        x, picked, slope, statistics = ctx.saved_tensors
        x, picked = channels_last(x), channels_last(picked)  # a saved-tensor hook may change them
        x_grad, sums = torch.empty_like(x), x.new_empty(3, x.shape[1])
        sizes = integers(*x.shape, ctx.pool, torch.get_num_threads())
        tensors = channels_last(grad), x, picked, slope, statistics, x_grad, sums
        call(LIBRARY, "norm_pool_backward", sizes, *tensors)
        bias_grad, weight_grad, slope_grads = sums.unbind()
        slope_grad = None if slope is None else slope_grads.sum(0, keepdim=True)
        return x_grad, weight_grad, bias_grad, slope_grad, None, None


class NormActPool(nn.Module, HasBackend):
    """`BatchNorm2d`, then ReLU or PReLU, then a `pool`×`pool` max pool (none if `pool` is 1)."""

    def __init__(
        self, channels: int, pool: int = 1, prelu: bool = False, backend: str = "auto"
    ) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.activation = nn.PReLU() if prelu else nn.ReLU()
        self.pool, self.backend = pool, backend

    def takes_shortcut(self, x: Tensor) -> bool:
        norm = self.norm
        return (
            can_bypass(norm, nn.BatchNorm2d)
            and can_bypass(self.activation, nn.ReLU, nn.PReLU)
            and kernels_apply(self.backend, x, norm.weight)
            and norm.momentum is not None
            and norm.track_running_stats
            and (norm.training or not torch.is_grad_enabled())
            and x.shape[1] == norm.num_features >= FEWEST_CHANNELS
            and x.numel() > x.shape[1]
            and min(x.shape[2:]) >= self.pool
        )

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        if self.takes_shortcut(x):
            slope = self.activation.weight if isinstance(self.activation, nn.PReLU) else None
            out: Tensor = _NormActPool.apply(x, norm.weight, norm.bias, slope, norm, self.pool)
            return out
        x = self.activation(norm(x))
        return F.max_pool2d(x, self.pool) if self.pool > 1 else x

    def extra_repr(self) -> str:
        return f"pool={self.pool}"
