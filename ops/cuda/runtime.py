"""Compiles the .cu files with CuPy and launches them on torch's memory, device and stream."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import LayerError

SOURCES = Path(__file__).parent
ELEMENTS = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat16"}
LARGEST_INT = 2**31 - 1


class Program(NamedTuple):
    """A .cu file and the macros that specialise it."""

    name: str
    macros: tuple[tuple[str, int | str], ...]

    def source(self) -> str:
        defines = [f"#define {name} {value}" for name, value in self.macros]
        files = [SOURCES / "common.cuh", SOURCES / f"{self.name}.cu"]
        return "\n".join([*defines, *(file.read_text(encoding="utf-8") for file in files)])


def program(name: str, dtype: torch.dtype, threads: int, **macros: int) -> Program:
    """Counts threads in 32 bits where it can, since 64-bit division is slow on a GPU."""
    index = "unsigned" if threads <= LARGEST_INT else "unsigned long long"
    return Program(name, (("ELEMENT", ELEMENTS[dtype]), ("INDEX", index), *macros.items()))


def cupy_requirement() -> str:
    return f"cupy-cuda{str(torch.version.cuda).split('.')[0]}x>=14"


@functools.cache
def why_unavailable() -> str | None:
    if torch.version.cuda is None:
        return "this build of torch has no CUDA. Install one that has"
    install = f"pip install '{cupy_requirement()}'"
    try:
        import cupy
    except ImportError as error:
        if error.name == "cupy":
            return f"CuPy is not installed. Run: {install}"
        return f"CuPy does not load ({error}). Uninstall it, then run: {install}"
    try:
        built_for = cupy.cuda.runtime.runtimeGetVersion() // 1000
        if str(built_for) != torch.version.cuda.split(".")[0]:
            return (
                f"CuPy is built for CUDA {built_for} and torch for {torch.version.cuda}. "
                f"Run: pip uninstall cupy-cuda{built_for}x && {install}"
            )
        if not hasattr(cupy.cuda.Stream, "from_external"):
            return f"CuPy {cupy.__version__} is too old. Run: {install}"
        cupy.RawModule(code='extern "C" __global__ void probe() {}').get_function("probe")
    except Exception as error:  # CuPy's driver, NVRTC and header errors share no base class
        return f"CuPy cannot compile here ({error}). Uninstall it, then run: {install}"
    return None


@functools.cache
def _kernel(program: Program, name: str, device_index: int) -> Any:
    """A module is loaded into one device's context, hence the device in the key."""
    import cupy

    return cupy.RawModule(code=program.source(), options=("--std=c++17",)).get_function(name)


def pack(arguments: Sequence[Tensor | int | None]) -> tuple[Any, ...]:
    """Tensors as pointers and sizes as `int`. CuPy passes each NumPy scalar by its own width."""
    import numpy

    sizes = [value for value in arguments if isinstance(value, int)]
    if max(sizes, default=0) > LARGEST_INT:
        raise LayerError(
            f"The cuda back end takes sizes below 2^31, got {max(sizes)}. Split the input."
        )
    return tuple(
        numpy.int32(value)
        if isinstance(value, int)
        else numpy.uint64(0 if value is None else value.data_ptr())
        for value in arguments
    )


def launch(
    program: Program,
    name: str,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    *arguments: Tensor | int | None,
) -> None:
    """Queues a kernel on the current stream of its first argument's device, without waiting."""
    import cupy

    first = arguments[0]
    assert isinstance(first, Tensor)
    if grid[0] > LARGEST_INT:
        raise LayerError("The input needs more blocks than a CUDA grid has. Split the batch.")
    # CuPy follows the CUDA runtime's current device, which torch's guard sets.
    with (
        torch.cuda.device(first.device),
        cupy.cuda.Stream.from_external(torch.cuda.current_stream(first.device)),
    ):
        _kernel(program, name, first.device.index)(grid, block, pack(arguments))
