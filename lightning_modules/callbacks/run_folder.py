"""The callback that owns a run's folder: config.yaml, metrics.csv and checkpoints/."""

import shutil
import time
import uuid
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from prcn.errors import FolderTakenError, SettingsError, UserError
from prcn.runs.checkpoints import KEY, read_checkpoint, write_checkpoint
from prcn.runs.files import BEST, CHECKPOINTS, CONFIG, LAST, METRICS, PENDING, RESULT, folder_of
from prcn.runs.metadata import RunMetadata, metadata_of
from prcn.runs.metrics import Monitor, Row, scores_in
from prcn.runs.tables import write_csv
from prcn.runs.writing import replacing, write_text

NEW_RUNS = Path("runs")
_FIRST_COLUMNS = ("lr", "train_loss", "train_accuracy", "val_loss", "val_accuracy")


def new_run_path() -> Path:
    return NEW_RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"


def best_row(history: list[Row]) -> Row | None:
    """By the default monitor."""
    return Monitor().best_row(history)


def _is_the_last_epoch(trainer: Trainer) -> bool:
    epochs, steps = trainer.current_epoch + 1, trainer.global_step
    may_stop = epochs >= (trainer.min_epochs or 0) and steps >= (trainer.min_steps or 0)
    has_reached_a_limit = (
        0 <= (trainer.max_epochs or 0) <= epochs or 0 <= trainer.max_steps <= steps
    )
    return has_reached_a_limit or (trainer.should_stop and may_stop)


class RunFolder(Checkpoint):
    """Saves before the first epoch and after each one. It knows only what the module logs.

    An epoch is first saved as a pending file. Writing `last.ckpt` commits it, and only then may it
    become `best.ckpt`. So a kill at any point leaves a folder from which the run goes on exactly.

    Args:
        path: The folder. None makes a new one under runs/.
        resumed: The folder of the run that is being resumed, which may be written to again.
        extra_files: Texts by file name, written once the folder is ours.
        monitor: What chooses `best.ckpt`. The default need not be logged.
    """

    def __init__(
        self,
        path: Path | None,
        resumed: Path | None,
        extra_files: dict[str, str] | None = None,
        monitor: Monitor | None = None,
    ) -> None:
        self.wanted = (path or new_run_path()).expanduser().resolve()
        self.resumed = resumed
        self._extra_files = extra_files or {}
        self.best_by, self._monitor_is_required = monitor or Monitor(), monitor is not None
        self.history: list[Row] = []
        self.path: Path | None = None  # once it is ours
        self._lock: FileLock | None = None
        self._epoch_started = 0.0
        self._is_epoch_logged = True
        self._has_validated = False
        self._logged: dict[str, Tensor] = {}  # as of the last row
        self._should_stop = False  # an early stop that waits for `min_epochs`

    def refuse_if_taken(self) -> None:
        path = self.wanted
        if (path / RESULT).exists():
            raise FolderTakenError(f"{path} holds a finished run. Choose another --run_dir.")
        if (path / LAST).exists() and path != self.resumed:
            raise FolderTakenError(
                f"{path} holds an unfinished run. Resume it with `fit --ckpt_path={path / LAST}`, "
                "or choose another --run_dir."
            )
        if (path / CONFIG).exists() and not (path / CHECKPOINTS).exists():
            raise FolderTakenError(
                f"{path} has a config.yaml that is not a run's. Choose another --run_dir."
            )

    def _claim(self, metadata: RunMetadata) -> Path:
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
        changes = (metadata.identity or {}).get("resumes", [])
        remarks = [
            f"# This file does not repeat the run: {' '.join(c.split())}.\n" for c in changes
        ]
        config = yaml.safe_dump(metadata.config, sort_keys=False)
        write_text(path / CONFIG, "".join([*remarks, config]))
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
                outcome = self._claim(metadata_of(pl_module))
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
        trainer.should_stop = self._should_stop
        if trainer.is_global_zero:
            self._write_metrics()
            self._restore_best(trainer.ckpt_path)

    def best_checkpoint(self, *places: Path) -> dict[str, Any] | None:
        """That of the best row: from `best.ckpt`, or else from one of those files."""
        best = self.best_by.best_row(self.history)
        for path in self._file(BEST), *places:
            if best is not None and path.exists():
                checkpoint = read_checkpoint(path)
                is_that_epoch = checkpoint["epoch"] == best["epoch"]
                if is_that_epoch and checkpoint["global_step"] == best["step"]:
                    return checkpoint
        return None

    def _restore_best(self, resumed_checkpoint: str | Path | None) -> None:
        """A kill may have left it pending, and a run that goes on elsewhere may never beat it."""
        if resumed_checkpoint is None:
            return
        source = folder_of(resumed_checkpoint) or self._file(".")
        best = self.best_checkpoint(source / PENDING, source / BEST)
        if best is not None:
            write_checkpoint(best, self._file(BEST))
        self._file(PENDING).unlink(missing_ok=True)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            trainer.save_checkpoint(self._file(LAST), weights_only=False)
            if trainer.is_global_zero:  # state that cannot be loaded is named now, not after hours
                read_checkpoint(self._file(LAST))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._is_epoch_logged:  # a resume in the middle of an epoch has no on_train_epoch_start
            self._epoch_started, self._is_epoch_logged = time.perf_counter(), False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_validated |= not trainer.sanity_checking

    def _add_row(self, trainer: Trainer) -> None:
        """Once for each epoch that has ended."""
        epochs: Any = trainer.fit_loop.epoch_progress.current
        if self._is_epoch_logged or epochs.processed == epochs.completed:
            return
        self._is_epoch_logged = True
        # Lightning keeps the last value of every metric. One that was logged again is a new tensor.
        logged = dict(trainer.callback_metrics)
        new = {
            name: float(value)
            for name, value in logged.items()
            if value is not self._logged.get(name) and value.numel() == 1
        }
        self._logged = logged
        row: Row = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        row |= {name: new[name] for name in _FIRST_COLUMNS if name in new}
        row["seconds"] = round(time.perf_counter() - self._epoch_started, 3)
        row |= {name: value for name, value in new.items() if name not in row}
        self.history.append(trainer.strategy.broadcast(row))  # so that all choose the same best
        trainer.progress_bar_metrics.update(scores_in(row))
        self._should_stop = trainer.should_stop and not _is_the_last_epoch(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A ModelCheckpoint saves before this callback's turn. Its file needs the epoch's row too.
        self._add_row(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._add_row(trainer)
        trainer.save_checkpoint(self._file(PENDING), weights_only=False)
        # The last epoch is committed with the end of the training, so no resume can run past it.
        if trainer.is_global_zero and not _is_the_last_epoch(trainer):
            self._commit()
        self._require_the_monitor(trainer)

    def _require_the_monitor(self, trainer: Trainer) -> None:
        had_its_chance = self._has_validated or not sum(trainer.num_val_batches)
        logged = {name: None for row in self.history for name in scores_in(row)}
        if self._monitor_is_required and had_its_chance and self.best_by.name not in logged:
            raise SettingsError(
                f"best.ckpt is chosen by {self.best_by.name}, which is not logged. "
                f"Give --monitor one of {', '.join(logged)}."
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Callbacks such as SWA change the weights at the very end, and those are tested."""
        weights = pl_module.state_dict()
        if trainer.is_global_zero:
            pending = self._file(PENDING)
            checkpoint = read_checkpoint(pending if pending.exists() else self._file(LAST))
            saved = checkpoint["state_dict"]
            saved.update({name: x for name, x in weights.items() if name in saved})
            checkpoint[KEY]["training_ended"] = True
            self._commit(checkpoint)

    def _commit(self, final_checkpoint: dict[str, Any] | None = None) -> None:
        pending, last = self._file(PENDING), self._file(LAST)
        is_best = bool(self.history) and self.best_by.best_row(self.history) is self.history[-1]
        if final_checkpoint is not None:
            write_checkpoint(final_checkpoint, last)
        else:
            with replacing(last) as partial:
                shutil.copyfile(pending, partial)
        if is_best and pending.exists():
            pending.replace(self._file(BEST))
        pending.unlink(missing_ok=True)
        self._write_metrics()

    def _write_metrics(self) -> None:
        """From the history in the checkpoint, so that a resume neither loses nor repeats a row."""
        if self.history:
            write_csv(self._file(METRICS), self.history)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "should_stop": self._should_stop}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]
        self._should_stop = state_dict.get("should_stop", False)
