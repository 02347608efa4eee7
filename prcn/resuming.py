"""What a checkpoint restores, and which flags may be given beside it."""

from pathlib import Path
from typing import Any

from prcn.lightning_modules.checkpoints import KEY

from .errors import FolderTakenError, SettingsError
from .run_files import RESULT, folder_of
from .settings import dotted

_ALWAYS_FREE = ("model.backbone.backend", "model.compile")


def restored_config(checkpoint: dict[str, Any], command: str) -> dict[str, Any]:
    """A resumed run gets everything back. Scoring leaves out the training's devices and loggers."""
    config = dict(checkpoint[KEY]["config"])
    if config["model"]["backbone"] is None:
        config["model"] = {
            name: value for name, value in config["model"].items() if name != "backbone"
        }
    if command == "fit":
        return config
    precision = config["trainer"].get("precision")
    kept = {key: config[key] for key in ("seed_everything", "model", "data") if key in config}
    return kept | {"trainer": {"precision": precision}}


def refuse_changes(before: dict[str, Any], now: dict[str, Any], command: str) -> None:
    """Refuses a setting that the checkpoint would override, or that could have no effect."""
    fixed = ("model.backbone.", "model.optimizer") if command == "fit" else ("model.",)
    before, now = dotted(before), dotted(now)
    for name, value in before.items():
        if name.startswith(fixed) and name not in _ALWAYS_FREE and now.get(name) != value:
            raise SettingsError(
                f"--{name}={now.get(name)} conflicts with the checkpoint, which was trained with "
                f"{value}. Leave the flag out, or start a new run without --ckpt_path."
            )


def folder_to_resume(path: str, checkpoint: dict[str, Any], max_epochs: int) -> Path | None:
    """The checkpoint's own run, unless that is finished and more epochs must go in a new folder."""
    folder = folder_of(path)
    if folder is None or not (folder / RESULT).exists():
        return folder
    if max_epochs <= checkpoint["epoch"] + 1:
        raise FolderTakenError(
            f"The run in {folder} is finished. Score it with `test`, or raise --trainer.max_epochs "
            "to go on in a new folder."
        )
    return None
