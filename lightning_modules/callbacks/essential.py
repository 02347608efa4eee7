"""The callbacks that a Classifier brings to any Trainer."""

from typing import TYPE_CHECKING, Any, cast

import torch
from lightning import Callback, LightningModule, Trainer

from prcn.errors import SettingsError

from .. import randomness
from ..adapting import fit_to_data
from ..recipe import LAST_SCHEDULED

if TYPE_CHECKING:
    from ..classifier import Classifier


class FitToData(Callback):
    """Sets the model up before other callbacks copy it, as weight averaging does."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            fit_to_data(cast("Classifier", pl_module))


class RecipeSchedule(Callback):
    """Sets the recipe's rate before each step, until a scheduler or a callback takes over."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epochs = trainer.max_epochs or 0  # read now, since SWA adds one

    def _scheduled_groups(self, trainer: Trainer) -> list[dict[str, Any]]:
        if trainer.lr_scheduler_configs:
            return []
        groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
        return [group for group in groups if group.get(LAST_SCHEDULED) == group["lr"]]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        groups = self._scheduled_groups(trainer)
        if groups and self._epochs < 1:
            raise SettingsError(
                "The schedule is set in fractions of the epochs: set --trainer.max_epochs."
            )
        for group in groups:  # today's settings win over a checkpoint's
            group.update(trainer.optimizers[0].defaults)
            group[LAST_SCHEDULED] = group["lr"]

    def _set_rate(self, trainer: Trainer, pl_module: LightningModule, step: int) -> None:
        for group in self._scheduled_groups(trainer):
            rate = cast("Classifier", pl_module).learning_rate(
                trainer.current_epoch, step, trainer.num_training_batches, self._epochs
            )
            group["lr"] = group[LAST_SCHEDULED] = rate

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_rate(trainer, pl_module, step=0)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._set_rate(trainer, pl_module, batch_idx)


class RandomState(Callback):
    """Keeps the generators' states in the checkpoint, so that dropout and shuffling resume."""

    def __init__(self) -> None:
        self._by_rank: list[randomness.State] = []
        self._is_restored = False

    def _collect(self, trainer: Trainer) -> None:
        own = randomness.capture(trainer.strategy.root_device)
        self._by_rank = [own] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(self._by_rank, own)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_restored and self._by_rank:
            own = self._by_rank[trainer.global_rank % len(self._by_rank)]
            randomness.restore(own, trainer.strategy.root_device)
        self._is_restored = False
        self._collect(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._collect(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"by_rank": self._by_rank}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._by_rank, self._is_restored = state_dict["by_rank"], True


def add_to(trainer: Trainer) -> None:
    """Ahead of the user's callbacks. Those that `configure_callbacks` returns would come last."""
    callbacks: list[Callback] = vars(trainer)["callbacks"]
    present = {type(callback) for callback in callbacks}
    kinds = FitToData, RecipeSchedule, RandomState
    callbacks[:0] = [kind() for kind in kinds if kind not in present]
