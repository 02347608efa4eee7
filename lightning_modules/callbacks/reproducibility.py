"""Makes a run the same on each of its processes, and after a resume."""

from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from prcn.runs import random_state
from prcn.runs.metadata import metadata_of


class SyncProcesses(Callback):
    """All take the first one's seed, as DDP gives them its weights and connectomes."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size > 1:
            metadata = metadata_of(pl_module)
            metadata.seed = trainer.strategy.broadcast(metadata.seed)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.world_size > 1:  # each has drifted to BatchNorm statistics of its own
            for buffer in pl_module.buffers():
                torch.distributed.broadcast(buffer, src=0)

    on_test_start = on_validation_start


class RandomState(Callback):
    """Keeps the generators' states in the checkpoint, so that dropout and shuffling resume."""

    def __init__(self) -> None:
        self._by_rank: list[random_state.State] = []
        self._is_restored = False

    def _collect(self, trainer: Trainer) -> None:
        own = random_state.capture(trainer.strategy.root_device)
        self._by_rank = [own] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(self._by_rank, own)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_restored and self._by_rank:
            own = self._by_rank[trainer.global_rank % len(self._by_rank)]
            random_state.restore(own, trainer.strategy.root_device)
        self._is_restored = False
        self._collect(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._collect(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"by_rank": self._by_rank}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._by_rank, self._is_restored = state_dict["by_rank"], True
