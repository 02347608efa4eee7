"""Calls into a compiled library with tensors and structs of 64-bit integers."""

import ctypes
import struct
from typing import Any, NoReturn, cast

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
    if status := _entry(library, function)(*map(_to_c, arguments)):
        _raise_for(status)


def call_with_addresses(library: str, function: str, *arguments: int | bytes | None) -> None:
    """Quicker than `call`, for a function that takes only pointers."""
    entry = _entry(library, function)
    if entry.argtypes is None:
        entry.argtypes = [ctypes.c_void_p] * len(arguments)
    if status := entry(*arguments):
        _raise_for(status)


def _entry(library: str, function: str) -> Any:
    loaded = build.load(library)
    if isinstance(loaded, build.BuildError):
        raise loaded
    return getattr(loaded, function)


def _raise_for(status: int) -> NoReturn:
    """The `Status` of runtime.h."""
    if status == 1:
        raise LayerError(NOT_A_PERMUTATION)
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
