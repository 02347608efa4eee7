"""Sets, logs and resumes the learning rate."""

import warnings
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from prcn.errors import SettingsError
from prcn.runs.checkpoints import LAST_SCHEDULED
from prcn.runs.metadata import metadata_of


class RecipeSchedule(Callback):
    """Sets the recipe's rate before each step, until a scheduler or a callback takes over."""

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        self._epochs = trainer.max_epochs or 0  # read now, since SWA adds one
        if not trainer.lr_scheduler_configs and model.make_optimizer is None:
            self._adopt_groups(trainer, model.recipe["lr"])

    def _adopt_groups(self, trainer: Trainer, recipes_lr: float) -> None:
        """A subclass's own optimiser follows the schedule if it starts from the recipe's rate."""
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                if group["lr"] == recipes_lr:
                    group[LAST_SCHEDULED] = recipes_lr
                else:
                    warnings.warn(
                        f"configure_optimizers sets a rate of {group['lr']}, which is not the "
                        f"recipe's lr of {recipes_lr}, so the recipe's schedule leaves it alone. "
                        "Use recipe['lr'] to follow the schedule, or return a scheduler.",
                        stacklevel=1,
                    )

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
        is_the_only_group = sum(len(each.param_groups) for each in trainer.optimizers) == 1
        for group in (
            groups if is_the_only_group else []
        ):  # today's settings win over a checkpoint's
            group.update(trainer.optimizers[0].defaults)
            group[LAST_SCHEDULED] = group["lr"]

    def _set_rate(self, trainer: Trainer, model: Any, step: int) -> None:
        for group in self._scheduled_groups(trainer):
            rate = model.learning_rate(
                trainer.current_epoch, step, trainer.num_training_batches, self._epochs
            )
            group["lr"] = group[LAST_SCHEDULED] = rate

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_rate(trainer, pl_module, step=0)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._set_rate(trainer, pl_module, batch_idx)


class LogLearningRate(Callback):
    """Logs the rate of each epoch's last step as `lr`."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metadata_of(pl_module).last_lr = 0.0

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        metadata_of(pl_module).last_lr = float(optimizer.param_groups[0]["lr"])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Not through `log`, which would refuse a module's own call with that name.
        lr = metadata_of(pl_module).last_lr
        trainer.callback_metrics["lr"] = torch.tensor(lr, dtype=torch.float64, device="cpu")
        for logger in trainer.loggers:
            logger.log_metrics({"lr": lr}, step=max(trainer.global_step - 1, 0))


class ResumePlateauSchedulers(Callback):
    """Makes up for the steps of `ReduceLROnPlateau` that a resume would lose.

    Lightning steps it after the epoch's checkpoint, and not at all in the first epoch of a resume.
    """

    _KEY = "prcn_plateau_steps"

    def __init__(self) -> None:
        self._due: dict[int, int] = {}  # by a scheduler's place: its step count before the step
        self._from_checkpoint: dict[int, float] = {}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due = {
            place: config.scheduler.last_epoch
            for place, config in enumerate(trainer.lr_scheduler_configs)
            if isinstance(config.scheduler, ReduceLROnPlateau)
            and pl_module.automatic_optimization
            and config.interval == "epoch"
            and (trainer.current_epoch + 1) % config.frequency == 0
        }

    def _steps_not_taken(self, trainer: Trainer) -> dict[int, float]:
        """The monitored value for each scheduler whose step is due."""
        steps = {}
        for place, count in self._due.items():
            config = trainer.lr_scheduler_configs[place]
            value = trainer.callback_metrics.get(config.monitor or "")
            if config.scheduler.last_epoch == count and value is not None:
                steps[place] = float(value)
        return steps

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for place, value in (self._from_checkpoint or self._steps_not_taken(trainer)).items():
            pl_module.lr_scheduler_step(trainer.lr_scheduler_configs[place].scheduler, value)
        self._due, self._from_checkpoint = {}, {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[self._KEY] = self._steps_not_taken(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._from_checkpoint = checkpoint.get(self._KEY, {})
