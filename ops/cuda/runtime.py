"""Compiles the .cu files with CuPy and launches them on torch's memory, device and stream."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import BackendError, LayerError

SOURCES = Path(__file__).parent
ELEMENTS = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat16"}
LARGEST_INT = 2**31 - 1
_SIGNS_OF_AN_OLD_DRIVER = (
    "libcuda.so",
    "InsufficientDriver",
    "DriverMismatch",
    "DRIVER_MISMATCH",
    "CUDA_ERROR_INVALID_IMAGE",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
)


class Program(NamedTuple):
    """A .cu file and the macros that specialise it."""

    name: str
    macros: tuple[tuple[str, int | str], ...]

    def macro(self, name: str) -> int:
        return int(dict(self.macros)[name])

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


def _advice(error: Exception) -> str | None:
    """What to do about an error of CuPy's. They share no base class, so the text must tell."""
    text = _in_brief(error)
    if isinstance(error, OSError) and error.errno:  # its kernel cache is all that it writes
        return "Set CUPY_CACHE_DIR to a writable folder"
    if "headers" in text or "libnvrtc" in text or "libcudart" in text:
        with_toolkit = cupy_requirement().replace(">=", "[ctk]>=")
        return f"Set CUDA_PATH to a CUDA toolkit, or run: pip install '{with_toolkit}'"
    if any(sign in text for sign in _SIGNS_OF_AN_OLD_DRIVER):
        return _update_the_driver()
    if "--gpu-architecture" in text:
        return f"CUDA {torch.version.cuda} does not support this card. Install a torch that does"
    return None


def _update_the_driver() -> str:
    return f"Install an NVIDIA driver for CUDA {torch.version.cuda} or later"


@functools.cache
def why_unavailable() -> str | None:
    """Touches no device: a context on GPU 0 would cost its memory once for each rank."""
    if torch.version.cuda is None:
        return "this build of torch has no CUDA. Install one that has"
    install = f"pip install '{cupy_requirement()}'"
    major = int(torch.version.cuda.split(".")[0])
    try:
        import cupy

        built_for = cupy.cuda.runtime.runtimeGetVersion() // 1000
        if built_for != major:
            return (
                f"CuPy is built for CUDA {built_for} and torch for {torch.version.cuda}. "
                f"Run: pip uninstall cupy-cuda{built_for}x && {install}"
            )
        if not hasattr(cupy.cuda.Stream, "from_external"):
            return f"CuPy {cupy.__version__} is too old. Run: {install}"
        if cupy.cuda.runtime.driverGetVersion() // 1000 < major:
            return f"the NVIDIA driver is missing or too old. {_update_the_driver()}"
        cupy.cuda.nvrtc.getVersion()  # loads the compiler
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return f"CuPy is not installed. Run: {install}"
        advice = _advice(error) or f"Uninstall it, then run: {install}"
        return f"CuPy does not load ({_in_brief(error)}). {advice}"
    return None


def _in_brief(error: BaseException) -> str:
    """CuPy wraps an import error in a page of text."""
    cause = error.__cause__ if isinstance(error, ImportError) and error.__cause__ else error
    return " ".join(str(cause).split())[:400].rstrip(".")


@functools.cache
def _kernel(program: Program, name: str, device_index: int) -> Any:
    """A module is loaded into one device's context, hence the device in the key."""
    import cupy

    try:
        return cupy.RawModule(code=program.source(), options=("--std=c++17",)).get_function(name)
    except Exception as error:
        advice = _advice(error) or "Please report it"
        raise BackendError(
            f"CuPy could not compile and load {program.name}.cu ({_in_brief(error)}). {advice}."
        ) from error


def integers(*sizes: int) -> tuple[Any, ...]:
    """Sizes as the kernels' `int`. CuPy passes each NumPy scalar by its own width."""
    import numpy

    if max(sizes) > LARGEST_INT:
        raise LayerError(
            f"The cuda back end takes sizes below 2^31, got {max(sizes)}. Split the input."
        )
    return tuple(map(numpy.int32, sizes))


@functools.lru_cache(maxsize=4096)  # torch's allocator gives out the same addresses at each step
def _pointer(address: int) -> Any:
    import numpy

    return numpy.uint64(address)


def pack(arguments: Sequence[Tensor | int | None]) -> tuple[Any, ...]:
    """Tensors as pointers, and sizes as `integers`."""
    packed: list[Any] = []
    for value in arguments:
        if value is None:
            packed.append(_pointer(0))
        elif isinstance(value, int):
            packed += integers(value)
        else:
            packed.append(_pointer(value.data_ptr()))
    return tuple(packed)


class Launch:
    """A kernel with its grid and its sizes, which are packed once for all calls."""

    def __init__(
        self,
        program: Program,
        name: str,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        *sizes: int,
    ) -> None:
        if grid[0] > LARGEST_INT:
            raise LayerError("The input needs more blocks than a CUDA grid has. Split the batch.")
        self.program, self.name, self.grid, self.block = program, name, grid, block
        self.sizes = integers(*sizes) if sizes else ()


def queue(device: torch.device, *launches: tuple[Launch, Sequence[Tensor | int | None]]) -> None:
    """Puts kernels, each with its tensors, on the device's current stream, without waiting."""
    import cupy

    # CuPy follows the CUDA runtime's current device, which torch's guard sets.
    with (
        torch.cuda.device(device),
        cupy.cuda.Stream.from_external(torch.cuda.current_stream(device)),
    ):
        for launch, tensors in launches:
            kernel = _kernel(launch.program, launch.name, device.index)
            kernel(launch.grid, launch.block, pack(tensors) + launch.sizes)
