from typing import NamedTuple

import pytest
import torch

from tests.emulator import emulated_cuda


class Target(NamedTuple):
    backend: str
    device: str


FUSED = [
    "cpu",
    pytest.param("emulated", marks=pytest.mark.cuda_emulated),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def open_target(name):
    if name == "emulated":
        with emulated_cuda():
            yield Target("cuda", "cpu")
    elif name == "cuda":
        # Fall-back shapes use torch's convolution, and cuDNN's is not exact on whole numbers.
        with torch.backends.cudnn.flags(enabled=False):
            yield Target("cuda", "cuda")
    else:
        yield Target(name, "cpu")


@pytest.fixture(params=["reference", *FUSED])
def target(request):
    yield from open_target(request.param)


@pytest.fixture(params=FUSED)
def fused(request):
    yield from open_target(request.param)
