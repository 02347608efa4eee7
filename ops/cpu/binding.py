"""Calls into a compiled library with tensors and structs of 64-bit integers."""

import ctypes
import struct
from typing import cast

from torch import Tensor

from ..connectome import NOT_A_PERMUTATION
from ..errors import LayerError
from . import build


def integers(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def images(tensor: Tensor | None) -> bytes:
    """The `Images` struct of lanes.h. The caller keeps the tensor alive."""
    if tensor is None:
        return integers(*[0] * 7)
    return integers(tensor.data_ptr(), *tensor.shape[2:], *tensor.stride())


def call(library: str, function: str, *arguments: Tensor | bytes | float | None) -> None:
    loaded = build.load(library)
    if isinstance(loaded, build.BuildError):
        raise loaded
    status = getattr(loaded, function)(*map(_to_c, arguments))  # the `Status` of runtime.h
    if status == 1:
        raise LayerError(NOT_A_PERMUTATION)
    if status:
        raise MemoryError("The CPU kernel could not allocate its scratch memory.")


def _to_c(value: Tensor | bytes | float | None) -> object:
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, float):
        return ctypes.c_double(value)
    return ctypes.c_void_p(cast(Tensor, value).data_ptr())  # isinstance is slow for tensors


def why_not_built(library: str) -> str | None:
    loaded = build.load(library)
    return str(loaded) if isinstance(loaded, build.BuildError) else None
