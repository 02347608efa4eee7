"""The host's share of the CUDA back end, measured without a GPU.

The tensors are on the CPU, and CuPy and torch's streams are stand-ins that do nothing. The rest
runs as on a GPU: the checks, autograd, the plans, the allocations and the packing of arguments.
`--against` runs this file on other commits.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor

from .measure import Work
from .workloads import BothPasses, module_of_prcn

# MNIST's layers on one small image, so that the work which torch does on the CPU is negligible.
HOST_SHAPES = {"mnist-1": (1, 1, 36, 2, 18, 5, 5), "mnist-2": (1, 18, 4, 2, 4, 5, 5)}


def _idle_cupy() -> SimpleNamespace:
    def kernel(*_: object, **__: object) -> None:
        pass

    module = SimpleNamespace(get_function=lambda name: kernel)
    return SimpleNamespace(
        RawModule=lambda **_: module,
        cuda=SimpleNamespace(Stream=SimpleNamespace(from_external=nullcontext)),
    )


@dataclass
class WithoutLaunches:
    passes: BothPasses

    @contextmanager
    def prepared(self) -> Iterator[tuple[Work, tuple[Tensor, ...]]]:
        cuda = module_of_prcn("ops.cuda")
        with ExitStack() as patches:
            patches.enter_context(patch.dict(sys.modules, cupy=_idle_cupy()))
            for owner, name, value in [
                (cuda, "DEVICE_TYPE", "cpu"),
                (cuda.runtime, "why_unavailable", lambda: None),
                (torch.cuda, "device", nullcontext),
                (torch.cuda, "current_stream", lambda device: None),
                (Tensor, "is_cpu", False),  # so that a connectome is checked once, as on a GPU
            ]:
                patches.enter_context(patch.object(owner, name, value))
            yield self.passes.run, ()
