"""A stand-in for CuPy that runs the product's .cu source on the host, under its own launch code.

Each kernel runs twice on copies of its tensors: once ending at a guard page, once starting at one.
Shared and local arrays, alignment and integer overflow are checked by the compiler's sanitiser.
"""

import contextlib
import ctypes
import functools
import hashlib
import mmap
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch

from prcn.ops import cuda
from prcn.ops.backends import self_check
from prcn.ops.cpu.build import cache_folder
from prcn.ops.cuda import runtime

SHIM = Path(__file__).with_name("shim.h")
FAULTS = [None, "memory fault", "undefined behaviour", "wrong arguments", "divergent barrier"]
FLAGS = ["-std=c++17", "-O0", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"]
FLAGS += [
    "-fsanitize=bounds,alignment,signed-integer-overflow",
    "-fsanitize-undefined-trap-on-error",
]
GUARD = 64 * mmap.PAGESIZE
_libc = ctypes.CDLL(None)


class KernelFault(AssertionError):
    pass


@functools.cache
def compile_for_host(source):
    kernels = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*\)\s+)?(\w+)", source)
    text = "\n".join([SHIM.read_text(), source, *(f"EXPORT({name})" for name in kernels)])
    digest = hashlib.sha256(repr((text, FLAGS)).encode()).hexdigest()[:16]
    target = cache_folder() / f"emulated-{digest}.so"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            built = Path(scratch, "kernel.so")
            command = ["g++", *FLAGS, "-x", "c++", "-", "-o", built]
            subprocess.run(command, input=text, text=True, check=True)
            built.replace(target)
    return ctypes.CDLL(str(target))


class GuardedCopy:
    def __init__(self, tensor, flush_with_end):
        assert tensor.is_contiguous()
        self.tensor, self.size = tensor, tensor.nbytes
        room = (self.size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        self.memory = mmap.mmap(-1, room + 2 * GUARD)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory)) + GUARD
        for guard in (start - GUARD, start + room):
            assert _libc.mprotect(ctypes.c_void_p(guard), GUARD, 0) == 0
        misalignment = tensor.data_ptr() % 16
        self.address = start + (room - self.size if flush_with_end else misalignment)
        ctypes.memmove(self.address, tensor.data_ptr(), self.size)

    def copy_back(self):
        ctypes.memmove(self.tensor.data_ptr(), self.address, self.size)


class Emulator:
    def __init__(self):
        self.edit_source = lambda source: source
        self.launches = []  # (kernel, stream)
        self.tensors = {}
        self.stream = None

    def module(self, code, options):
        library = compile_for_host(self.edit_source(code))
        return types.SimpleNamespace(
            get_function=lambda name: functools.partial(self.run, library, name)
        )

    @contextlib.contextmanager
    def use_stream(self, stream):
        self.stream = stream
        yield
        self.stream = None

    def run(self, library, name, grid, block, arguments):
        self.launches.append((name, self.stream))
        grid, block = (*grid, 1)[:2], (*block, 1)[:2]
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < block[0] * block[1] <= 1024
        for flush_with_end in (True, False):
            copies = {
                at: GuardedCopy(tensor, flush_with_end) for at, tensor in self.tensors.items()
            }
            values = [
                type(value)(copies[int(value)].address) if value.itemsize == 8 and value else value
                for value in arguments
            ]
            buffers = [ctypes.create_string_buffer(value.tobytes()) for value in values]
            status = getattr(library, f"launch_{name}")(
                (ctypes.c_uint * 4)(*grid, *block),
                (ctypes.c_void_p * len(values))(*map(ctypes.addressof, buffers)),
                (ctypes.c_int * len(values))(*(value.itemsize for value in values)),
                len(values),
            )
            if status:
                raise KernelFault(f"{name}: {FAULTS[status]}")
        for copy in copies.values():
            copy.copy_back()


@contextlib.contextmanager
def emulated_cuda():
    """Within this, the cuda back end takes CPU tensors, and nothing is compiled or checked yet."""
    emulator, real_pack = Emulator(), runtime.pack

    def pack(arguments):
        emulator.tensors = {t.data_ptr(): t for t in arguments if isinstance(t, torch.Tensor)}
        return real_pack(arguments)

    cupy = types.ModuleType("cupy")
    cupy.RawModule = emulator.module
    cupy.cuda = types.SimpleNamespace(
        Stream=types.SimpleNamespace(from_external=emulator.use_stream)
    )
    # Only the launch code sees these stand-ins for torch's device guard and stream.
    streams = types.SimpleNamespace(
        device=contextlib.nullcontext, current_stream=lambda device: f"stream of {device}"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setattr(runtime, "torch", types.SimpleNamespace(cuda=streams, version=torch.version))
        patch.setattr(runtime, "pack", pack)
        patch.setattr(runtime, "why_unavailable", lambda: None)
        patch.setattr(runtime, "_kernel", functools.cache(runtime._kernel.__wrapped__))
        patch.setattr(cuda, "conv_plan", functools.cache(cuda.ConvPlan))
        patch.setattr(self_check, "_passed", {})
        patch.setattr(cuda, "DEVICE_TYPE", "cpu")
        yield emulator
