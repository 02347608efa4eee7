"""The built-in training recipe: its optimisers, its schedules, and freezing."""

import math
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from lightning import Trainer
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from prcn.errors import SettingsError
from prcn.runs.checkpoints import LAST_SCHEDULED

Recipe = dict[str, Any]  # the Classifier's arguments, but for the backbone

_MOST_NAMES_LISTED = 40


def check(recipe: Recipe) -> None:
    def require(name: str, fits: bool, allowed: str) -> None:
        if not fits:
            raise SettingsError(f"model.{name} must be {allowed}, got {recipe[name]}.")

    require("optimizer", recipe["optimizer"] in ("sgd", "adam", "adamw"), "sgd, adam or adamw")
    require("schedule", recipe["schedule"] in ("steps", "cosine"), "steps or cosine")
    require("lr", recipe["lr"] > 0, "above 0")
    require("weight_decay", recipe["weight_decay"] >= 0, "at least 0")
    for name in "momentum", "warmup", "label_smoothing":
        require(name, 0 <= recipe[name] <= 1, "from 0 to 1")
    require("momentum", recipe["optimizer"] == "sgd" or recipe["momentum"] < 1, "below 1 for Adam")
    are_fractions = all(0 <= drop <= 1 for drop in recipe["lr_drops"])
    require("lr_drops", are_fractions, "fractions of the epochs, from 0 to 1")


def make_optimizer(
    recipe: Recipe, parameters: Iterable[nn.Parameter], fused: bool
) -> torch.optim.Optimizer:
    groups = [{"params": list(parameters), LAST_SCHEDULED: recipe["lr"]}]
    shared = {"lr": recipe["lr"], "weight_decay": recipe["weight_decay"], "fused": fused or None}
    if recipe["optimizer"] == "sgd":
        return torch.optim.SGD(groups, momentum=recipe["momentum"], **shared)
    adam = torch.optim.Adam if recipe["optimizer"] == "adam" else torch.optim.AdamW
    return adam(groups, betas=(recipe["momentum"], 0.999), **shared)


def learning_rate(
    recipe: Recipe, epoch: int, step: int, steps_per_epoch: float, epochs: int
) -> float:
    """A function of progress alone, so there is no scheduler state to restore or go stale."""
    # A loader without a length gets one rate for the whole epoch.
    within_epoch = (step + 0.5) / steps_per_epoch if math.isfinite(steps_per_epoch) else 0.5
    progress = (epoch + within_epoch) / epochs
    if recipe["schedule"] == "cosine":
        factor = (1 + math.cos(math.pi * min(progress, 1))) / 2
    else:
        drops = sum(epoch >= round(drop * epochs, 6) for drop in recipe["lr_drops"])
        factor = 0.1**drops
    if progress < recipe["warmup"]:
        factor *= progress / recipe["warmup"]
    return float(recipe["lr"] * factor)


def scheduler_settings(scheduler: LRScheduler, interval: str, trainer: Trainer) -> dict[str, Any]:
    """The "lr_scheduler" entry of `configure_optimizers`."""
    settings: dict[str, Any] = {"scheduler": scheduler, "interval": interval}
    if isinstance(scheduler, ReduceLROnPlateau):
        settings["interval"] = "epoch"  # its metrics are logged by the epoch
        settings["monitor"] = getattr(scheduler, "monitor", "val_loss")
        if settings["monitor"].startswith("val_"):
            settings["frequency"] = trainer.check_val_every_n_epoch or 1
    return settings


def _matches(name: str, pattern: str) -> bool:
    """A module's name stands for all that is in it, and "backbone." may be left off."""
    return any(
        fnmatchcase(spelling, pattern) or fnmatchcase(spelling, f"{pattern}.*")
        for spelling in (name, f"backbone.{name}")
    )


def freeze(backbone: nn.Module, patterns: Sequence[str]) -> None:
    parameters = dict(backbone.named_parameters())
    for pattern in patterns:
        matching = [name for name in parameters if _matches(name, pattern)]
        if not matching:
            modules = list(dict.fromkeys(name.rpartition(".")[0] or name for name in parameters))
            more = ", ..." if len(modules) > _MOST_NAMES_LISTED else "."
            raise SettingsError(
                f"model.freeze: {pattern!r} matches no parameter. They are in "
                f"{', '.join(modules[:_MOST_NAMES_LISTED])}{more}"
            )
        for name in matching:
            parameters[name].requires_grad = False
    if patterns and not any(parameter.requires_grad for parameter in parameters.values()):
        raise SettingsError(
            f"model.freeze={list(patterns)} freezes every parameter. Leave at least the head out."
        )


def hold_frozen_statistics(backbone: nn.Module, patterns: Sequence[str]) -> None:
    """A frozen BatchNorm would go on changing its running statistics in training mode."""
    for name, _ in backbone.named_buffers():
        module, _, buffer = name.rpartition(".")
        if buffer == "running_mean" and any(_matches(name, pattern) for pattern in patterns):
            backbone.get_submodule(module).eval()
