"""The callback behind --model.compile=true."""

from typing import Any

import torch
from lightning import Trainer

from .cuda_graph_rules import accumulates_gradients
from .step_overrides import StepOverrides


class CompileForward(StepOverrides):
    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        if not model.recipe["compile"]:
            return
        # A graph's next run overwrites the gradients that accumulation would add to.
        can_use_graphs = model.device.type == "cuda" and not accumulates_gradients(trainer)
        mode = "reduce-overhead" if can_use_graphs and not model.recipe["cuda_graph"] else None
        self.methods = {"forward": torch.compile(model.forward, mode=mode, dynamic=False)}
