"""Builds the Trainer: the user's settings, callbacks and loggers, and ours."""

import sys
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger

from prcn.errors import SettingsError
from prcn.lightning_modules.callbacks.progress import EpochLines
from prcn.lightning_modules.callbacks.run_folder import RunFolder, new_run_path
from prcn.runs.checkpoints import AtomicCheckpointIO
from prcn.runs.files import CALLBACK_CHECKPOINTS

from .user_callbacks import NEED_A_LOGGER, EarlyChecks, as_list, build_part

_STEPS_PER_REDRAW = 20


def _progress(settings: dict[str, Any], callbacks: list[Callback]) -> list[Callback]:
    is_wanted = settings["enable_progress_bar"] is not False and not settings["barebones"]
    if not is_wanted or any(isinstance(callback, ProgressBar) for callback in callbacks):
        return []
    return [TQDMProgressBar(_STEPS_PER_REDRAW) if sys.stdout.isatty() else EpochLines()]


def build_trainer(
    settings: dict[str, Any],
    config: dict[str, Any],
    command: str,
    own_callbacks: list[Callback],
    folder: RunFolder | None,
) -> Trainer:
    """`settings` holds the Trainer's arguments. The callbacks and loggers come from `config`."""
    if command == "fit" and (settings["max_epochs"] or 0) < 1:
        raise SettingsError(
            "--trainer.max_epochs must be at least 1: the schedule is set in fractions of it."
        )
    users = [build_part(Callback, part) for part in as_list(config["trainer"]["callbacks"])]
    callbacks = [*users, *_progress(settings, users)]
    callbacks += [EarlyChecks(users, config.get("test_weights") == "best"), *own_callbacks]

    logger = config["trainer"]["logger"]
    if isinstance(logger, dict | list):
        logger = [build_part(Logger, part) for part in as_list(logger)]
    if command == "fit":
        home = folder.wanted if folder is not None else new_run_path().resolve()
        # Also keeps Lightning from loading another Slurm job's hpc_ckpt from the working folder.
        settings["default_root_dir"] = settings["default_root_dir"] or str(home)
        for callback in users:
            if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
                callback.dirpath = str(home / CALLBACK_CHECKPOINTS)
        needs_a_logger = any(isinstance(callback, NEED_A_LOGGER) for callback in users)
        if needs_a_logger and not logger and not config["wandb"]:
            logger = CSVLogger(home, name="logs")

    if folder is not None:
        callbacks.append(folder)
    elif settings["enable_checkpointing"] is None:
        settings["enable_checkpointing"] = any(isinstance(c, ModelCheckpoint) for c in users)
    plugins = [*as_list(settings["plugins"]), AtomicCheckpointIO(for_scoring=command != "fit")]
    settings.update(callbacks=callbacks, logger=logger, plugins=plugins)
    try:
        return Trainer(**settings)
    except ValueError as error:  # Lightning's checks of the --trainer flags
        raise SettingsError(str(error)) from error
