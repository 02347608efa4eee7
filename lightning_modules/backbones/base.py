"""The base of the bundled backbones."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


class Backbone(nn.Module):
    """Runs `layers`, and remembers its arguments so that a checkpoint can rebuild it.

    A subclass starts its constructor with `super().__init__(locals())`.
    """

    layers: nn.Module

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        values = {
            name: arguments[name]
            for name in inspect.signature(type(self)).parameters
            if name in arguments
        }
        self.arguments: dict[str, Any] = {
            name: list(v) if isinstance(v, tuple) else v for name, v in values.items()
        }

    def settings(self) -> dict[str, Any]:
        class_path = f"{type(self).__module__}.{type(self).__qualname__}"
        return {"class_path": class_path, "init_args": self.arguments}

    def forward(self, images: Tensor) -> Tensor:
        if images.is_cpu:  # every CPU layer here is at its fastest in this layout
            images = images.to(memory_format=torch.channels_last)
        logits: Tensor = self.layers(images)
        return logits
