"""Each way in which CuPy can fail gets the advice that helps."""

import sys
from types import SimpleNamespace

import pytest
import torch

from prcn.ops.cuda import runtime
from prcn.ops.errors import BackendError

why_unavailable = runtime.why_unavailable.__wrapped__


class CompileException(Exception):
    pass


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture(autouse=True)
def torch_for_cuda_13(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.fixture
def cupy(monkeypatch):
    """It has nothing that could open a context, so a probe that tried would fail."""
    versions = SimpleNamespace(runtimeGetVersion=lambda: 13020, driverGetVersion=lambda: 13000)
    cuda = SimpleNamespace(
        runtime=versions,
        nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
        Stream=SimpleNamespace(from_external=None),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    return sys.modules["cupy"]


def test_the_probe_touches_no_device(cupy):
    assert why_unavailable() is None


def test_an_old_driver(cupy):
    cupy.cuda.runtime.driverGetVersion = lambda: 12080
    assert why_unavailable().endswith("Install an NVIDIA driver for CUDA 13.0 or later")


def test_a_missing_compiler(cupy):
    cupy.cuda.nvrtc.getVersion = raising(RuntimeError('Failure finding "libnvrtc.so.13"'))
    assert why_unavailable().endswith("pip install 'cupy-cuda13x[ctk]>=14'")


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("raise PermissionError(13, 'Permission denied', '/home/me/.cupy')", "Set CUPY_CACHE_DIR"),
        ("raise OSError('libcuda.so.1: cannot open shared object file')", "NVIDIA driver"),
        ("raise ImportError('Failed') from ImportError('libnvrtc.so.13: cannot open')", "[ctk]"),
        ("raise ImportError('undefined symbol')", "Uninstall it"),
        ("import a_package_that_cupy_needs", "Uninstall it"),
    ],
)
def test_an_import_that_fails(tmp_path, monkeypatch, source, advice):
    (tmp_path / "cupy.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    assert advice in why_unavailable()


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (RuntimeError("Failed to find CUDA headers. Please install"), "cupy-cuda13x[ctk]"),
        (RuntimeError("cudaErrorInsufficientDriver: CUDA driver version is"), "NVIDIA driver"),
        (OSError(28, "No space left on device"), "CUPY_CACHE_DIR"),
        (CompileException("invalid value for --gpu-architecture (-arch)"), "support this card"),
        (CompileException('identifier "x" is undefined'), "Please report it"),
    ],
)
def test_a_kernel_that_does_not_compile(cupy, error, advice):
    cupy.RawModule = raising(error)
    with pytest.raises(BackendError) as raised:
        runtime._kernel.__wrapped__(runtime.program("pool", torch.float32, 1, WIDE=0), "name", 0)
    assert advice in str(raised.value) and "Uninstall" not in str(raised.value)
