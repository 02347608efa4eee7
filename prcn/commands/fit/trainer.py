"""Builds the Trainer: the user's settings, callbacks and loggers, and ours."""

import sys
from functools import partial
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, LayerSync
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from prcn.errors import SettingsError
from prcn.lightning_modules import Classifier
from prcn.lightning_modules.callbacks import checkpoint_metadata, defaults
from prcn.lightning_modules.callbacks.progress import EpochLines
from prcn.lightning_modules.callbacks.run_folder import RunFolder, new_run_path
from prcn.runs.checkpoints import AtomicCheckpointIO
from prcn.runs.files import CALLBACK_CHECKPOINTS

from ..silencing import messages_hidden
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
    model: LightningModule | None = None,
) -> Trainer:
    """`settings` holds the Trainer's arguments. The callbacks and loggers come from `config`.

    Afterwards it holds those too.
    """
    is_classifier = isinstance(model, Classifier)
    if command == "fit" and is_classifier and (settings["max_epochs"] or 0) < 1:
        raise SettingsError(
            "--trainer.max_epochs must be at least 1: the schedule is set in fractions of it."
        )
    parts = as_list(config["trainer"]["callbacks"])
    users = [build_part(Callback, part, is_classifier) for part in parts]
    callbacks = [*users, *_progress(settings, users)]
    callbacks += [EarlyChecks(users, config), *own_callbacks]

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
    plugins = as_list(settings["plugins"])
    checkpoint_io = AtomicCheckpointIO(
        for_scoring=command != "fit",
        add_metadata=partial(checkpoint_metadata.store, model),
        users_plugin=next((each for each in plugins if isinstance(each, CheckpointIO)), None),
    )
    plugins = [*(each for each in plugins if not isinstance(each, CheckpointIO)), checkpoint_io]
    settings.update(callbacks=callbacks, logger=logger, plugins=plugins)
    trainer = _new_trainer(settings if command == "fit" else _on_one_process(settings))
    defaults.add_to(trainer, defaults.OF_A_CLASSIFIER if is_classifier else defaults.OF_ANY_MODULE)
    return trainer


def _new_trainer(settings: dict[str, Any]) -> Trainer:
    try:
        trainer = Trainer(**settings)
    except (ValueError, ImportError) as error:  # Lightning's checks of the --trainer flags
        raise SettingsError(str(error)) from error
    if type(trainer.strategy).__module__.startswith("lightning.") and (
        type(trainer.strategy) not in (SingleDeviceStrategy, DDPStrategy)
    ):
        raise SettingsError(
            f"{type(trainer.strategy).__name__} is not supported, since a run's checkpoints are "
            "whole files. Use --trainer.strategy=ddp."
        )
    return trainer


def _on_one_process(settings: dict[str, Any]) -> dict[str, Any]:
    """On the first of the devices, whichever launcher has started this process."""
    devices = settings["devices"]
    plugins = [p for p in settings["plugins"] if not isinstance(p, ClusterEnvironment | LayerSync)]
    return settings | {
        "devices": _first_of(devices),
        "num_nodes": 1,
        "strategy": "auto",
        "sync_batchnorm": False,
        "plugins": [*plugins, LightningEnvironment()],
    }


def _first_of(devices: Any) -> Any:
    if isinstance(devices, str) and "," in devices:
        return [int(devices.split(",")[0])]
    return devices[:1] if isinstance(devices, list) else 1


def one_process_trainer(settings: dict[str, Any], trainer: Trainer) -> Trainer:
    """With the callbacks and loggers of `trainer`, which was built from `settings`."""
    parts = {"callbacks": list(vars(trainer)["callbacks"]), "logger": trainer.loggers or False}
    with messages_hidden():
        return _new_trainer(_on_one_process(settings) | parts)
