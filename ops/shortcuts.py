"""When the CPU kernels for the small layers around the operation apply.

They are a shortcut, not a back end. The rule is positive: a kernel runs only on the exact modules,
settings and tensors that it was written for, with nothing looking on. Otherwise torch's layers run.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from . import backends, tracing
from .cpu.binding import why_not_built
from .errors import CHANGED_SINCE_FORWARD, LayerError

LIBRARY = "small_layers"
FEWEST_CHANNELS = 4  # one 128-bit vector
_METHODS = ("forward", "_conv_forward", "pooled")  # that a kernel stands in for


def is_plain(tensor: object) -> bool:
    """True for an ordinary float32 tensor on the CPU, whose memory holds its values."""
    return (
        (type(tensor) is Tensor or type(tensor) is nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype is torch.float32
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not tensor.is_neg()
        and not tensor._is_zerotensor()
    )


def backward_needs_torch(grad: Tensor, *saved: Tensor | None) -> bool:
    """The rule again, since a gradient can be any tensor, and a model can be cast meanwhile."""
    if tracing.backward_needs_torch(grad):
        return True
    return not all(tensor is None or is_plain(tensor) for tensor in (grad, *saved))


def require_same_shapes(tensors: Iterable[Tensor | None], shapes: Iterable[object]) -> None:
    """`parameter.data = ...` gets past autograd's checks, and a kernel would read past its end."""
    for tensor, shape in zip(tensors, shapes, strict=True):
        if tensor is not None and tensor.shape != shape:
            raise LayerError(CHANGED_SINCE_FORWARD)


def is_plain_vector(tensor: Tensor | None, length: int) -> bool:
    if tensor is None or not is_plain(tensor):
        return False
    return tensor.shape == (length,) and tensor.is_contiguous()


def is_plain_call(x: Tensor) -> bool:
    """True for eager, channels-last float32 on the CPU. A compiler fuses these layers itself."""
    return (
        tracing.is_plain_eager()
        and is_plain(x)
        and x.dim() == 4
        and x.numel() > 0
        and x.stride(1) == 1
        and not torch.overrides.has_torch_function_unary(x)
        and not torch.is_autocast_enabled("cpu")
    )


def kernels_are_wanted(backend: str) -> bool:
    return backends.requested(backend) in ("auto", "cpu") and why_not_built(LIBRARY) is None


def kernels_apply(backend: str, x: Tensor, weight: Tensor) -> bool:
    return is_plain_call(x) and is_plain(weight) and kernels_are_wanted(backend)


def is_unchanged(module: nn.Module, *types: type) -> bool:
    """True for a module of exactly one of these types, with none of its methods replaced."""
    return type(module) in types and vars(module).keys().isdisjoint(_METHODS)


def can_bypass(module: nn.Module, *types: type) -> bool:
    """True if a kernel may do a module's work, because calling it would do nothing else."""
    is_hooked = (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or _has_any_global_hook()
    )
    if is_hooked or not is_unchanged(module, *types):
        return False
    return not isinstance(module, nn.PReLU) or is_plain_vector(module.weight, 1)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def new_channels_last(like: Tensor, *size: int) -> Tensor:
    return torch.empty(
        size, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )
