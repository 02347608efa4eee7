"""What can be shown of the CUDA kernels without a GPU, beyond the shared cases."""

import pytest
import torch
from prcn.ops import cuda
from prcn.ops.cuda import runtime
from prcn.ops.shapes import conv_shape

from tests.emulator import KernelFault, emulated_cuda
from tests.ops.cases import CASES, check_conv, check_pool
from tests.ops.conftest import Target

pytestmark = pytest.mark.cuda_emulated
EMULATED = Target("cuda", "cpu")


def conv_program(dtype, kernel, size, batch=64):
    x, weight = (
        torch.empty(s, device="meta") for s in ((batch, 2, size, size), (4, 1, kernel, kernel))
    )
    shape = conv_shape(x, weight, 2, 2, (1, 1), (kernel // 2,) * 4, (1, 1))
    assert cuda.fuses(shape)
    return cuda.ConvPlan(shape, dtype).program


def compile_with_nvrtc(program, architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="needs a CUDA build of torch")
    _, handle = nvrtc.nvrtcCreateProgram(program.source().encode(), b"kernel.cu", 0, [], [])
    options = [b"--std=c++17", b"-ftz=true", f"-arch=sm_{architecture}".encode()]
    options += [
        b"--ptxas-options=--warn-on-local-memory-usage",
        b"--ptxas-options=--warn-on-spills",
    ]
    (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(handle)[1]
    nvrtc.nvrtcGetProgramLog(handle, log)
    assert status == 0 and not log.strip(b"\0 \n"), log.decode()
    assert nvrtc.nvrtcGetCUBINSize(handle)[1] > 0


@pytest.mark.parametrize("architecture", [75, 80, 90])
@pytest.mark.parametrize("dtype", runtime.ELEMENTS)
def test_nvrtc_compiles_every_kernel_with_nothing_in_local_memory(dtype, architecture):
    pools = [
        runtime.program("pool", dtype, 1, WIDE=1),
        runtime.program("pool", dtype, 2**32, WIDE=0),
    ]
    for program in *pools, conv_program(dtype, 3, 32):
        compile_with_nvrtc(program, architecture)


@pytest.mark.parametrize("kernel", [5, 7])
def test_nvrtc_compiles_the_larger_kernels(kernel):
    compile_with_nvrtc(conv_program(torch.float32, kernel, 9), 90)


def test_nvrtc_compiles_64_bit_thread_numbers():
    compile_with_nvrtc(conv_program(torch.float32, 3, 64, batch=2**23), 90)


def replacing(old, new):
    def edit(source):
        assert old in source
        return source.replace(old, new)

    return edit


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("inside(left + kx, width)", "inside(left + kx, width + 1)", "memory fault"),
        ("inside(y, height)", "y < height", "memory fault"),
        ("exchange[kx][r][thread] =", "exchange[kx][r][thread + 1] =", "undefined behaviour"),
        ("int out_w, int pad_top", "int out_w, i64 pad_top", "wrong arg"),
    ],
)
def test_a_planted_fault_is_caught(old, new, fault):
    with emulated_cuda() as emulator, pytest.raises(KernelFault, match=fault):
        emulator.edit_source = replacing(old, new)
        check_conv(CASES["plain"], EMULATED)


@pytest.mark.parametrize("following", ["if (!exists", "if ((int)threadIdx.x"])
def test_a_removed_barrier_is_caught(following):
    with emulated_cuda() as emulator, pytest.raises(AssertionError, match="not equal"):
        emulator.edit_source = replacing(f"__syncthreads();\n\n  {following}", following)
        check_conv(CASES["plain"], EMULATED)


@pytest.mark.parametrize("check", [check_conv, check_pool])
def test_64_bit_thread_numbers(check):
    assert ("INDEX", "unsigned long long") in conv_program(torch.float32, 3, 64, batch=2**23).macros
    with emulated_cuda() as emulator:
        emulator.edit_source = replacing("INDEX unsigned", "INDEX unsigned long long")
        check(CASES["batch 65"], EMULATED)


def test_threads_that_sum_several_columns(monkeypatch):
    monkeypatch.setattr(cuda, "_FILTER_GRADIENT_BLOCKS", 7)
    with emulated_cuda():
        check_conv(CASES["many blocks"], EMULATED)


def test_sizes_past_an_int_are_refused():
    with pytest.raises(ValueError, match=r"below 2\^31"):
        runtime.pack([2**31])


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("plain", ["conv_forward", "invert", "conv_input_gradient", "conv_filter_gradient"]),
        ("stride", ["pool_forward", "pool_backward"]),
    ],
)
def test_each_launch_takes_the_stream_of_its_device(name, kernels):
    with emulated_cuda() as emulator:
        check_conv(CASES[name], EMULATED)
    assert emulator.launches == [(kernel, "stream of cpu") for kernel in kernels]
