"""Makes a run the same on each of its processes, and after a resume."""

from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch.utils.data import DistributedSampler

from prcn.errors import DataError
from prcn.runs import random_state
from prcn.runs.image_hashes import after_training_on
from prcn.runs.metadata import metadata_of

from ..loaders import data_module_of


def is_spawned(trainer: Trainer) -> bool:
    """True if Lightning trains in new processes while the main one waits, as in a notebook."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def _without_padding(trainer: Trainer, loader: Any) -> Any:
    """A `DistributedSampler` repeats samples until all processes have as many."""
    sampler = getattr(getattr(loader, "batch_sampler", None) or loader, "sampler", None)
    if not trainer.training and isinstance(sampler, DistributedSampler) and not sampler.drop_last:
        count = len(sampler.dataset)  # type: ignore[arg-type]
        if count < sampler.num_replicas:
            raise DataError(
                f"{sampler.num_replicas} processes cannot share a set of {count}. Use fewer."
            )
        sampler.total_size = count
        sampler.num_samples = len(range(sampler.rank, count, sampler.num_replicas))
    return loader


def start_on_our_data(model: Any) -> None:
    """Our data modules shuffle by the model's seed, and can say which images they hold."""
    data, metadata = data_module_of(model), metadata_of(model)
    if hasattr(data, "image_hashes"):
        data.training_seed = metadata.seed
        metadata.image_hashes = after_training_on(data.image_hashes(), metadata.image_hashes)
        if metadata.config is None or metadata.is_loaded:  # or `fit` has recorded it
            metadata.data_fingerprint = data.fingerprint()


class StartOnOurData(Callback):
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        start_on_our_data(pl_module)


class ResumeBetweenEpochs(Callback):
    """With `max_steps`, Lightning takes any checkpoint for one from the middle of an epoch.

    It would then spend an epoch on the batches that are left, which are none. So the limit is
    lifted while a checkpoint from between two epochs is restored.
    """

    _is_between_epochs = False
    _max_steps: int | None = None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if "loops" in checkpoint and trainer.state.fn == "fit":
            epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]
            self._is_between_epochs = epochs["ready"] == epochs["processed"]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_between_epochs:
            self._max_steps, trainer.fit_loop.epoch_loop.max_steps = trainer.max_steps, -1
        self._is_between_epochs = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._max_steps is not None:
            trainer.fit_loop.epoch_loop.max_steps, self._max_steps = self._max_steps, None

    on_fit_end = on_train_start  # if there was nothing left to train


class SyncProcesses(Callback):
    """All take the first one's seed, as DDP gives them its weights and connectomes.

    In validation and test, they all have its buffers, and no sample is scored twice.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size > 1:
            metadata = metadata_of(pl_module)
            metadata.seed = trainer.strategy.broadcast(metadata.seed)
            vars(trainer.strategy)["process_dataloader"] = partial(_without_padding, trainer)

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
