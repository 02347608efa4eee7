"""Runs a user's learning-rate scheduler."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from prcn.errors import SettingsError


def lightning_settings(scheduler: LRScheduler, interval: str, trainer: Trainer) -> dict[str, Any]:
    """The "lr_scheduler" entry of `configure_optimizers`."""
    settings: dict[str, Any] = {"scheduler": scheduler, "interval": interval}
    if isinstance(scheduler, ReduceLROnPlateau):
        settings["interval"] = "epoch"  # its metrics are logged by the epoch
        settings["monitor"] = getattr(scheduler, "monitor", "val_loss")
        if settings["monitor"].startswith("val_"):
            settings["frequency"] = trainer.check_val_every_n_epoch or 1
    return settings


def stepped_early(trainer: Trainer) -> list[LRSchedulerConfig]:
    """Lightning steps these after the epoch's checkpoint, so a resume would lose a step."""
    return [
        config
        for config in trainer.lr_scheduler_configs
        if isinstance(config.scheduler, ReduceLROnPlateau) and config.interval == "epoch"
    ]


def step_before_the_checkpoint(trainer: Trainer) -> None:
    for config in stepped_early(trainer):
        assert isinstance(config.scheduler, ReduceLROnPlateau)
        is_due = (trainer.current_epoch + 1) % config.frequency == 0
        metric = trainer.callback_metrics.get(config.monitor or "")
        if is_due and metric is not None:
            config.scheduler.step(metric)


@contextmanager
def refusals_explained(scheduler: LRScheduler) -> Iterator[None]:
    """Such as OneCycleLR's, when it is stepped past its `total_steps`."""
    try:
        yield
    except ValueError as error:
        if not type(scheduler).__module__.startswith("torch."):
            raise  # the user's own code, whose traceback they need
        raise SettingsError(
            f"{type(scheduler).__name__} does not fit the length of the run: {error} "
            "Change its settings, or --lr_scheduler_interval."
        ) from error
