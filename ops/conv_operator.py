"""`connectome_conv2d` as a torch operator: its kernels, fake kernels and autograd rule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .backends import FUSED
from .connectome import require_permutation
from .registration import define, differentiate, layout_of
from .shapes import conv_shape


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


def _fake_forward(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _bias, _connectome, *sizes, backend, channels_last, keep_winners = rest
    shape = conv_shape(x, weight, *sizes)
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
    computed, filter_grads = FUSED[backend].conv_backward(
        *(shape, grad, x, weight, connectome, winners),
        *(layout_of(channels_last), needs_input, needs_filters),
    )
    if needs_input:
        x_grad = computed.to(x.dtype)
    if needs_filters:  # a row per map: its taps, then its bias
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
    x, weight, _bias, connectome, *ctx.settings, keep_winners = inputs
    if not keep_winners:
        raise RuntimeError("A backward pass needs the winners: pass keep_winners=True.")
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, weight, connectome, output[1])


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 12
    needs = ctx.needs_input_grad[:3]
    grads = backward(grad, *ctx.saved_tensors, *ctx.settings, needs[0], needs[1] or needs[2])
    return *(g if needed else None for g, needed in zip(grads, needs, strict=True)), *[None] * 9


differentiate(forward, _gradients, _save, backward)
