"""The CUDA back end as `auto` uses it: a compiled program runs only after passing the self-check.

The choice is made here, below torch's operators, where the sizes are known even under a compiler.
"""

import sys
import warnings
from types import ModuleType

import torch
from torch import Tensor

from ..errors import BackendError
from ..shapes import ConvShape
from . import conv_plan, pool_plan, self_check, unfused
from .runtime import Program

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
    except Exception as error:  # CuPy's errors share no base class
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
    passed = _passed.get(key)
    if passed is None:
        if _capturing(source.device):  # the check waits for the GPU, which a graph cannot
            warnings.warn(
                "A CUDA graph is capturing a kernel that has not been checked yet, so it gets the "
                "slower reference. Run the model once before the capture.",
                stacklevel=2,
            )
            return unfused
        problem, has_warned = _problem(program, source.dtype, source.device), any_failed()
        passed = _passed[key] = problem is None
        if problem and not has_warned:
            warnings.warn(
                f"The cuda back end failed its self-check on {source.device}. {problem} Using the "
                "slower reference; backend='reference' chooses it without this warning.",
                stacklevel=2,
            )
    return _FUSED if passed else unfused


def for_conv(shape: ConvShape, x: Tensor) -> ModuleType:
    """The module whose `conv_forward` and `conv_gradients` may run."""
    return _kernels_for(conv_plan(shape, x.dtype).program, x)


def for_pool(source: Tensor, maps: int, pool_size: int, outputs: int) -> ModuleType:
    return _kernels_for(pool_plan(source, maps, pool_size, outputs).program, source)
