"""Tells which of torch's tools is at work, since most of them cannot see inside a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def is_transformed() -> bool:
    """True inside `torch.func` or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_only_vmapped() -> bool:
    transforms = {level.key() for level in _functorch.get_interpreter_stack() or []}
    return transforms == {_functorch.TransformType.Vmap} and forward_ad._current_level < 0


def needs_standard_operators() -> bool:
    """True while a model is recorded for a runtime that does not have this package."""
    if torch.jit.is_tracing():
        return True
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def is_plain_eager() -> bool:
    """True if nothing compiles, records, transforms or watches the operators that run now."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or is_transformed()
    )


def can_read(tensor: Tensor) -> bool:
    """True if Python may branch on a tensor's values."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or _functorch.is_functorch_wrapped_tensor(tensor)
        or tensor.is_meta
    )


def untraced(check: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Hides a check of sizes from `torch.jit.trace`, which would turn each size into a tensor."""

    @functools.wraps(check)
    def hidden(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if not torch.jit.is_tracing():
            return check(*arguments, **keywords)
        trace = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            return check(*arguments, **keywords)
        finally:
            torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]

    return hidden


def backward_needs_torch(grad: Tensor) -> bool:
    """True in a backward pass that is itself differentiated, or batched."""
    return torch.is_grad_enabled() or is_transformed() or _functorch.is_legacy_batchedtensor(grad)


def recomputed_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    grad: Tensor,
) -> list[Tensor | None]:
    """Stands in for a kernel's backward pass, by running its plain PyTorch `function` again."""
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Views, or the gradient of a shared weight would include its path through the input.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        out = function(*views)
    wanted = [view for view, need in zip(views, needed, strict=True) if need and view is not None]
    grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=is_differentiated))
    return [next(grads) if need else None for need in needed]
