"""The callback that owns a run's folder: config.yaml, metrics.csv and checkpoints/."""

import time
import uuid
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from prcn.errors import FolderTakenError, UserError
from prcn.runs.checkpoints import KEY, read_checkpoint, write_checkpoint
from prcn.runs.files import BEST, CHECKPOINTS, CONFIG, LAST, METRICS, RESULT, folder_of
from prcn.runs.metadata import metadata_of
from prcn.runs.tables import write_csv
from prcn.runs.writing import write_text

from ..classifier import Classifier

Row = dict[str, float]
NEW_RUNS = Path("runs")


def new_run_path() -> Path:
    return NEW_RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"


def best_row(history: list[Row]) -> Row | None:
    """The first epoch with the highest validation accuracy."""
    validated = [row for row in history if "val_accuracy" in row]
    return max(validated, key=lambda row: row["val_accuracy"], default=None)


class RunFolder(Checkpoint):
    """Saves before the first epoch and after each one, and `best.ckpt` if there is validation.

    Args:
        path: The folder. None makes a new one under runs/.
        resumed: The folder of the run that is being resumed, which may be written to again.
        extra_files: Texts by file name, written once the folder is ours.
    """

    def __init__(
        self, path: Path | None, resumed: Path | None, extra_files: dict[str, str] | None = None
    ) -> None:
        self.wanted = (path or new_run_path()).expanduser().resolve()
        self._resumed = resumed
        self._extra_files = extra_files or {}
        self.history: list[Row] = []
        self.path: Path | None = None  # once it is ours
        self._lock: FileLock | None = None
        self._epoch_started = 0.0
        self._is_epoch_logged = True

    def refuse_if_taken(self) -> None:
        path = self.wanted
        if (path / RESULT).exists():
            raise FolderTakenError(f"{path} holds a finished run. Choose another --run_dir.")
        if (path / LAST).exists() and path != self._resumed:
            raise FolderTakenError(
                f"{path} holds an unfinished run. Resume it with `fit --ckpt_path={path / LAST}`, "
                "or choose another --run_dir."
            )
        if (path / CONFIG).exists() and not (path / CHECKPOINTS).exists():
            raise FolderTakenError(
                f"{path} has a config.yaml that is not a run's. Choose another --run_dir."
            )

    def _claim(self, config: Any) -> Path:
        path = self.wanted
        path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / ".lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise FolderTakenError(
                f"Another run is using {path}. Choose another --run_dir."
            ) from None
        self.refuse_if_taken()
        (path / CHECKPOINTS).mkdir(exist_ok=True)
        write_text(path / CONFIG, yaml.safe_dump(config, sort_keys=False))
        for name, text in self._extra_files.items():
            write_text(path / name, text)
        print(f"Run folder: {path}", flush=True)
        return path

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.path is not None:
            return
        outcome: Path | Exception | None = None
        if trainer.is_global_zero:
            try:
                outcome = self._claim(metadata_of(pl_module).config)
            except (OSError, UserError) as error:
                outcome = error
        outcome = trainer.strategy.broadcast(outcome)  # so that all processes stop together
        if isinstance(outcome, Exception):
            raise outcome
        self.path = outcome

    def _file(self, name: str) -> Path:
        assert self.path is not None
        return self.path / name

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._write_metrics()
            self._bring_best_along(trainer.ckpt_path)

    def _bring_best_along(self, resumed_checkpoint: str | Path | None) -> None:
        """A run that goes on in a new folder may never beat its best epoch."""
        source, best = resumed_checkpoint and folder_of(resumed_checkpoint), best_row(self.history)
        if source and best and source != self.path and (source / BEST).exists():
            checkpoint = read_checkpoint(source / BEST)
            if checkpoint["epoch"] == best["epoch"]:
                write_checkpoint(checkpoint, self._file(BEST))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            self._save(trainer, LAST)
            if trainer.is_global_zero:  # state that cannot be loaded is named now, not after hours
                read_checkpoint(self._file(LAST))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._is_epoch_logged:  # a resume in the middle of an epoch has no on_train_epoch_start
            self._epoch_started, self._is_epoch_logged = time.perf_counter(), False

    def _add_row(self, trainer: Trainer, model: LightningModule) -> None:
        """Once for each epoch that has ended."""
        assert isinstance(model, Classifier)
        if self._is_epoch_logged or not model.scores["train"].summary:
            return
        self._is_epoch_logged = True
        row: Row = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        row["lr"] = metadata_of(model).last_lr
        for stage in "train", "val":
            if summary := model.scores[stage].summary:
                row[f"{stage}_loss"] = summary["loss"]
                row[f"{stage}_accuracy"] = summary["accuracy"]
        row["seconds"] = round(time.perf_counter() - self._epoch_started, 3)
        for name, value in trainer.callback_metrics.items():  # what the user's callbacks logged
            if name not in row and name not in ("val_loss", "val_accuracy") and value.numel() == 1:
                row[name] = float(value)
        self.history.append(row)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A ModelCheckpoint saves before this callback's turn. Its file needs the epoch's row too.
        self._add_row(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._add_row(trainer, pl_module)
        if self.history and best_row(self.history) is self.history[-1]:
            self._save(trainer, BEST)
        self._save(trainer, LAST)
        if trainer.is_global_zero:
            self._write_metrics()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Callbacks such as SWA change the weights at the very end, and those are tested."""
        if trainer.is_global_zero:
            checkpoint = read_checkpoint(self._file(LAST))
            saved = checkpoint["state_dict"]
            saved.update({name: x for name, x in pl_module.state_dict().items() if name in saved})
            checkpoint[KEY]["training_ended"] = True
            write_checkpoint(checkpoint, self._file(LAST))

    def _save(self, trainer: Trainer, name: str) -> None:
        trainer.save_checkpoint(self._file(name), weights_only=False)  # with the optimiser's state

    def _write_metrics(self) -> None:
        """From the history in the checkpoint, so that a resume neither loses nor repeats a row."""
        if self.history:
            write_csv(self._file(METRICS), self.history)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]
