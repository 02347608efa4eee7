"""The CUDA back end as `auto` uses it: a compiled program runs only after passing the self-check.

The choice is made here, below torch's operators, where the sizes are known even under a compiler.
"""

import sys
import warnings
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..errors import BackendError
from ..shapes import ConvShape
from . import conv_plan, conv_winner_count, fuses, pool_plan, self_check, unfused
from .runtime import Program

__all__ = ["conv_winner_count", "fuses"]

_FUSED = sys.modules[__package__]
_passed: dict[tuple[Program, torch.device], bool] = {}


def any_failed() -> bool:
    return not all(_passed.values())


def _capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _problem(program: Program, dtype: torch.dtype, device: torch.device) -> str | None:
    try:
        difference = self_check.first_difference(program, dtype, device)
    except torch.OutOfMemoryError:  # which says nothing about the kernel
        raise
    except BackendError as error:
        return str(error)
    except RuntimeError as error:  # the driver's
        return f"A kernel of {program.name}.cu did not run ({error}). Please report it."
    if difference is None:
        return None
    macros = ", ".join(f"{name}={value}" for name, value in program.macros)
    return (
        f"The {difference} of {program.name}.cu ({macros}) differs from the reference's. "
        "Please report it."
    )


def _kernels_for(program: Program, source: Tensor) -> ModuleType:
    key = program, source.device
    if key not in _passed:
        if _capturing(source.device):  # the check waits for the GPU, which a graph cannot
            warnings.warn(
                "A CUDA graph is capturing a kernel that has not been checked yet, so it gets the "
                "slower reference. Run the model once before the capture.",
                stacklevel=2,
            )
            return unfused
        problem, has_warned = _problem(program, source.dtype, source.device), any_failed()
        _passed[key] = problem is None
        if problem and not has_warned:
            warnings.warn(
                f"The cuda back end failed its self-check on {source.device}. {problem} Using the "
                "slower reference; backend='reference' chooses it without this warning.",
                stacklevel=2,
            )
    return _FUSED if _passed[key] else unfused


def conv_forward(shape: ConvShape, x: Tensor, *rest: Any) -> Any:
    return _kernels_for(conv_plan(shape, x.dtype).program, x).conv_forward(shape, x, *rest)


def conv_backward(shape: ConvShape, grad: Tensor, x: Tensor, *rest: Any) -> Any:
    return _kernels_for(conv_plan(shape, x.dtype).program, x).conv_backward(shape, grad, x, *rest)


def pool_forward(
    x: Tensor, connectome: Tensor, pool_size: int, outputs: int, winners: Tensor | None
) -> Any:
    program = pool_plan(x, x.shape[1], pool_size, outputs).program
    return _kernels_for(program, x).pool_forward(x, connectome, pool_size, outputs, winners)


def pool_backward(grad: Tensor, connectome: Tensor, pool_size: int, winners: Tensor) -> Any:
    program = pool_plan(grad, connectome.shape[0], pool_size, grad.shape[1]).program
    return _kernels_for(program, grad).pool_backward(grad, connectome, pool_size, winners)
