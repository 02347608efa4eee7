"""When the CPU kernels for the small layers around the operation apply.

They are a shortcut, not a back end: wherever they do not apply, torch's own layers run.
"""

import torch
from torch import Tensor, nn

from . import backends
from .cpu.binding import why_not_built

LIBRARY = "surroundings"
FEWEST_CHANNELS = 4  # one 128-bit vector


def kernels_apply(backend: str, x: Tensor, weight: Tensor) -> bool:
    """True for eager, channels-last float32 on the CPU. A compiler fuses these layers itself."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and weight.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.dim() == 4
        and x.numel() > 0
        and x.stride(1) == 1
        and not torch.is_autocast_enabled("cpu")
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and backends.requested(backend) in ("auto", "cpu")
        and why_not_built(LIBRARY) is None
    )


def can_bypass(module: nn.Module, *types: type) -> bool:
    """True if a kernel may do a module's work: it has not been replaced, and nothing hooks it."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return type(module) in types and not hooked and getattr(module, "num_parameters", 1) == 1


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def new_channels_last(like: Tensor, *size: int) -> Tensor:
    return torch.empty(
        size, dtype=like.dtype, device=like.device, memory_format=torch.channels_last
    )
