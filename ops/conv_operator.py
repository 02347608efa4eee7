"""`connectome_conv2d` as a torch operator: its kernels, fake kernels and autograd rule."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from . import reference, tracing
from .backends import FUSED
from .connectome import require_permutation
from .registration import define, differentiate, layout_of, one_per_argument
from .shapes import ConvShape, conv_shape


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    connectome: Tensor,
    pool_size: int,
    outputs: int,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    backend: str,
    channels_last: bool,
    keep_winners: bool,
    may_fall_back: bool = False,
) -> tuple[Tensor, Tensor]:
    shape = conv_shape(x, weight, pool_size, outputs, stride, padding, dilation)
    kernels, layout = FUSED[backend], layout_of(channels_last)
    count = kernels.conv_winner_count(shape) if keep_winners else 0
    winners = x.new_empty(count, dtype=torch.uint8)
    if shape.batch == 0:
        require_permutation(connectome)
        return _empty(x, shape.out_shape, channels_last), winners
    kept = winners if keep_winners else None
    out = kernels.conv_forward(shape, x, weight, bias, connectome, kept, layout)
    return out.to(x.dtype), winners


def _empty(like: Tensor, size: Sequence[int], channels_last: bool) -> Tensor:
    layout = layout_of(channels_last)
    return torch.empty(size, dtype=like.dtype, device=like.device, memory_format=layout)


def _fake_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    connectome: Tensor,
    pool_size: int,
    outputs: int,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    backend: str,
    channels_last: bool,
    keep_winners: bool,
    may_fall_back: bool = False,
) -> tuple[Tensor, Tensor]:
    shape = conv_shape(x, weight, pool_size, outputs, stride, padding, dilation)
    count = FUSED[backend].conv_winner_count(shape) if keep_winners else 0
    return _empty(x, shape.out_shape, channels_last), x.new_empty(count, dtype=torch.uint8)


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    connectome: Tensor,
    winners: Tensor,
    pool_size: int,
    outputs: int,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    backend: str,
    channels_last: bool,
    needs_input: bool,
    needs_filters: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of the input, weight and bias. Those not needed come back empty."""
    shape = conv_shape(x, weight, pool_size, outputs, stride, padding, dilation)
    x_grad, weight_grad, bias_grad = _fake_backward(
        grad, x, weight, channels_last, needs_input and shape.batch == 0, needs_filters
    )
    if shape.batch == 0:
        return x_grad, weight_grad.zero_(), bias_grad.zero_()
    layout = layout_of(channels_last)
    computed, filter_grads = FUSED[backend].conv_backward(
        shape, grad, x, weight, connectome, winners, layout, needs_input, needs_filters
    )
    if computed is not None:
        x_grad = computed.to(x.dtype)
    if filter_grads is not None:  # a row per map: its taps, then its bias
        weight_grad.view(shape.maps, shape.taps).copy_(filter_grads[:, :-1])
        bias_grad.copy_(filter_grads[:, -1])
    return x_grad, weight_grad, bias_grad


def _fake_backward(
    grad: Tensor, x: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    *_, channels_last, needs_input, needs_filters = rest
    return (
        _empty(x, x.shape, channels_last) if needs_input else x.new_empty(0),
        weight.new_empty(weight.shape if needs_filters else 0),
        weight.new_empty(weight.shape[0] if needs_filters else 0),
    )


forward = define("connectome_conv2d", _forward, _fake_forward)
backward = define("connectome_conv2d_backward", _backward, _fake_backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, connectome, *ctx.settings, keep_winners, ctx.may_fall_back = inputs
    if not keep_winners:
        raise RuntimeError("A backward pass needs the winners: pass keep_winners=True.")
    ctx.set_materialize_grads(False)
    kept_bias = bias if ctx.may_fall_back else None  # only the reference needs it
    ctx.save_for_backward(x, weight, kept_bias, connectome, output[1])


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return one_per_argument(ctx, [])
    x, weight, bias, connectome, winners = ctx.saved_tensors
    needs_x, needs_weight, needs_bias = needs = ctx.needs_input_grad[:3]
    if ctx.may_fall_back and tracing.backward_needs_torch(grad):
        shape = conv_shape(x, weight, *ctx.settings[:5])
        function = partial(_on_the_reference, shape, connectome)
        return one_per_argument(
            ctx, tracing.recomputed_gradients(function, (x, weight, bias), needs, grad)
        )
    needs_filters = needs_weight or needs_bias
    grads = backward(grad, x, weight, connectome, winners, *ctx.settings, needs_x, needs_filters)
    wanted = [tensor if needed else None for tensor, needed in zip(grads, needs, strict=True)]
    return one_per_argument(ctx, wanted)


def _on_the_reference(
    shape: ConvShape, connectome: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """In float32, as the kernels work, so that the same maps win."""
    with torch.autocast(x.device.type, enabled=False):
        bias = None if bias is None else bias.float()
        maps = reference.expand(x.float(), weight.float(), bias, shape)
        return reference.pool(maps, connectome, shape.pool_size, shape.outputs).to(x.dtype)


differentiate(forward, _gradients, _save, backward)


def _flops_of_one_pass(weight_shape: torch.Size, out_shape: torch.Size) -> int:
    """A multiply and an add per tap of each map, as torch counts a depthwise convolution."""
    batch, _, height, width = out_shape
    return 2 * math.prod(weight_shape) * batch * height * width


@register_flop_formula(forward.overloadpacket)
def _forward_flops(x: torch.Size, weight: torch.Size, *_: Any, out_shape: Any, **__: Any) -> int:
    return _flops_of_one_pass(weight, out_shape[0])


@register_flop_formula(backward.overloadpacket)
def _backward_flops(
    grad: torch.Size, x: torch.Size, weight: torch.Size, *rest: Any, **_: Any
) -> int:
    needs_input, needs_filters = rest[-2:]
    return _flops_of_one_pass(weight, grad) * sum([needs_input, needs_filters])
