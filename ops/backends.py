"""Chooses the back end for a call."""

import os
import warnings
from types import ModuleType

import torch
from torch import nn

from . import cpu, cuda
from .errors import BackendError, LayerError

FUSED: dict[str, ModuleType] = {"cpu": cpu, "cuda": cuda}
NAMES = ("auto", "reference", *FUSED)
LARGEST_FUSED_POOL = 256  # a winner is one byte

_warned: set[str] = set()


def require_known(backend: str, what: str = "backend") -> None:
    if backend not in NAMES:
        raise LayerError(f"{what} must be one of {', '.join(NAMES)}; got {backend!r}.")


def requested(backend: str) -> str:
    """The back end asked for, by argument or by PRCN_BACKEND."""
    require_known(backend)
    if backend == "auto":
        backend = os.environ.get("PRCN_BACKEND") or "auto"
        require_known(backend, "PRCN_BACKEND")
    return backend


def _why_not(backend: str, device_type: str, dtype: torch.dtype, pool_size: int) -> str | None:
    if backend not in FUSED:
        return f"there is no fused kernel for {device_type} tensors"
    if device_type != FUSED[backend].DEVICE_TYPE:
        return f"the input is on {device_type}. Move it to {backend}"
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it takes float32, float16 and bfloat16, not {dtype}. Convert the input"
    if pool_size > LARGEST_FUSED_POOL:
        return f"it pools at most {LARGEST_FUSED_POOL} maps, not {pool_size}. Lower CMP"
    reason: str | None = FUSED[backend].why_unavailable()
    return reason


@torch.compiler.assume_constant_result
def choose(backend: str, device_type: str, dtype: torch.dtype, pool_size: int) -> str:
    """The back end that runs. One asked for by name runs or raises; `auto` warns and falls back."""
    backend = requested(backend)
    if backend == "reference" or device_type == "meta":
        return "reference"
    wanted = device_type if backend == "auto" else backend
    reason = _why_not(wanted, device_type, dtype, pool_size)
    if reason is None:
        return wanted
    problem = f"The {wanted} back end cannot run: {reason}."
    if backend != "auto":
        raise BackendError(f"{problem} backend='reference' runs everywhere.")
    if problem not in _warned:
        _warned.add(problem)
        advice = "Using the slower reference; backend='reference' chooses it without this warning."
        warnings.warn(f"{problem} {advice}", stacklevel=3)
    return "reference"


def set_backend(model: nn.Module, backend: str) -> None:
    """Switches every layer of this package in a model."""
    require_known(backend)
    for module in model.modules():
        if isinstance(module, HasBackend):
            module.backend = backend


class HasBackend:
    backend: str
