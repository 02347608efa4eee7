"""`connectome_pool` as a torch operator: its kernels, fake kernels and autograd rule."""

from typing import Any

import torch
from torch import Tensor

from ..connectome import require_permutation
from . import tracing, unfused
from .choice import pool_kernels
from .registration import define, differentiate, one_per_argument


def _new_winners(x: Tensor, pool_size: int, keep_winners: bool) -> Tensor:
    batch, maps, height, width = x.shape
    size = (batch, maps // pool_size, height, width) if keep_winners else (0,)
    return x.new_empty(size, dtype=torch.uint8)


def _forward(
    x: Tensor,
    connectome: Tensor,
    pool_size: int,
    outputs: int,
    backend: str,
    keep_winners: bool,
    may_fall_back: bool = False,
) -> tuple[Tensor, Tensor]:
    if x.numel() == 0:
        require_permutation(connectome)
        return _fake_forward(x, connectome, pool_size, outputs, backend, keep_winners)
    winners = _new_winners(x, pool_size, keep_winners)
    kept = winners if keep_winners else None
    kernels = pool_kernels(backend, may_fall_back, x, x.shape[1], pool_size, outputs)
    return kernels.pool_forward(x, connectome, pool_size, outputs, kept).to(x.dtype), winners


def _fake_forward(
    x: Tensor,
    connectome: Tensor,
    pool_size: int,
    outputs: int,
    backend: str,
    keep_winners: bool,
    may_fall_back: bool = False,
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], outputs, *x.shape[2:]), _new_winners(x, pool_size, keep_winners)


def _backward(
    grad: Tensor,
    connectome: Tensor,
    winners: Tensor,
    pool_size: int,
    backend: str,
    may_fall_back: bool = False,
) -> Tensor:
    if grad.numel() == 0:
        return _fake_backward(grad, connectome)
    maps, outputs = connectome.shape[0], grad.shape[1]
    kernels = pool_kernels(backend, may_fall_back, grad, maps, pool_size, outputs)
    return kernels.pool_backward(grad, connectome, pool_size, winners).to(grad.dtype)


def _fake_backward(grad: Tensor, connectome: Tensor, *_: Any) -> Tensor:
    return grad.new_empty(grad.shape[0], connectome.shape[0], *grad.shape[2:])


forward = define("connectome_pool", _forward, _fake_forward)
backward = define("connectome_pool_backward", _backward, _fake_backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _x, connectome, ctx.pool_size, _outputs, ctx.backend, keep_winners, ctx.may_fall_back = inputs
    if not keep_winners:
        raise RuntimeError("A backward pass needs the winners: pass keep_winners=True.")
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(connectome, output[1])


def _gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return one_per_argument(ctx, [])
    connectome, winners = ctx.saved_tensors
    if ctx.may_fall_back and tracing.backward_needs_torch(grad):
        x_grad = unfused.pool_backward(grad, connectome, ctx.pool_size, winners)
    else:
        x_grad = backward(grad, connectome, winners, ctx.pool_size, ctx.backend, ctx.may_fall_back)
    return one_per_argument(ctx, [x_grad])


differentiate(forward, _gradients, _save, backward)
