"""The base of the bundled backbones."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from prcn.recording import RecordsArguments

_needs_initial_weights = ContextVar("needs_initial_weights", default=True)


def needs_initial_weights() -> bool:
    """False while a backbone is built for a checkpoint, which needs no pretrained weights."""
    return _needs_initial_weights.get()


@contextmanager
def weights_will_be_loaded() -> Iterator[None]:
    token = _needs_initial_weights.set(False)
    try:
        yield
    finally:
        _needs_initial_weights.reset(token)


class Backbone(RecordsArguments, nn.Module):
    """Runs `layers`, and remembers its arguments so that a checkpoint can rebuild it.

    Args:
        arguments: Not used. Subclasses written for release 0.1.0 pass their `locals()`.
    """

    layers: nn.Module

    def __init__(self, arguments: dict[str, Any] | None = None) -> None:
        super().__init__()

    def forward(self, images: Tensor) -> Tensor:
        if images.is_cpu:  # every CPU layer here is at its fastest in this layout
            images = images.to(memory_format=torch.channels_last)
        logits: Tensor = self.layers(images)
        return logits
