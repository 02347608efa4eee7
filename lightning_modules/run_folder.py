"""The callback that owns a run's folder: config.yaml, metrics.csv and checkpoints/."""

import csv
import io
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from prcn.errors import FolderTakenError
from prcn.run_files import LAST, RESULT, folder_of  # noqa: F401 (a released name)
from prcn.writing import write_text

from .classifier import Classifier


class RunFolder(Checkpoint):
    """Saves before the first epoch and after each one, and `best.ckpt` if there is validation.

    Args:
        path: The folder. None makes a new one under runs/.
        resumed: The folder of the run that is being resumed, which may be written to again.
    """

    def __init__(self, path: Path | None, resumed: Path | None) -> None:
        self._wanted, self._resumed = path, resumed
        self.history: list[dict[str, float]] = []
        self.path: Path | None = None
        self._lock: FileLock | None = None
        self._epoch_started = 0.0

    def _claim(self) -> Path:
        path = self._wanted
        if path is None:
            Path("runs").mkdir(exist_ok=True)
            path = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="runs"))
            path.chmod(Path("runs").stat().st_mode)
        path = path.expanduser().resolve()
        if (path / RESULT).exists():
            raise FolderTakenError(f"{path} holds a finished run. Choose another --run_dir.")
        path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / ".lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise FolderTakenError(
                f"Another run is using {path}. Choose another --run_dir."
            ) from None
        if (path / LAST).exists() and path != self._resumed:
            raise FolderTakenError(
                f"{path} holds an unfinished run. Resume it with `fit --ckpt_path={path / LAST}`, "
                "or choose another --run_dir."
            )
        if (path / "config.yaml").exists() and not (path / "checkpoints").exists():
            raise FolderTakenError(
                f"{path} has a config.yaml that is not a run's. Choose another --run_dir."
            )
        (path / "checkpoints").mkdir(exist_ok=True)
        return path

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.path is not None:
            return
        outcome: Path | OSError | None = None
        if trainer.is_global_zero:
            try:
                outcome = self._claim()
                write_text(
                    outcome / "config.yaml", yaml.safe_dump(pl_module.run_config, sort_keys=False)
                )
                print(f"Run folder: {outcome}")
            except OSError as error:
                outcome = error
        outcome = trainer.strategy.broadcast(outcome)
        if isinstance(outcome, OSError):
            raise outcome
        self.path = outcome

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_metrics(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            self._save(trainer, LAST)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch_started = time.perf_counter()
        assert isinstance(pl_module, Classifier)
        pl_module.scores["val"].summary = {}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Classifier)
        row: dict[str, float] = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        row["lr"] = trainer.optimizers[0].param_groups[0]["lr"]
        for stage in "train", "val":
            summary = pl_module.scores[stage].summary
            row |= {f"{stage}_{name}": summary[name] for name in ("loss", "accuracy") if summary}
        best = max((old.get("val_accuracy", -1) for old in self.history), default=-1)
        self.history.append(row | {"seconds": round(time.perf_counter() - self._epoch_started, 3)})
        if row.get("val_accuracy", -1) > best:
            self._save(trainer, "checkpoints/best.ckpt")
        self._save(trainer, LAST)
        self._write_metrics(trainer)

    def _save(self, trainer: Trainer, name: str) -> None:
        assert self.path is not None
        trainer.save_checkpoint(self.path / name, weights_only=False)  # with the optimiser's state

    def _write_metrics(self, trainer: Trainer) -> None:
        """From the history in the checkpoint, so that a resume neither loses nor repeats a row."""
        if trainer.is_global_zero and self.history and self.path is not None:
            text = io.StringIO()
            table = csv.DictWriter(text, list({name: None for row in self.history for name in row}))
            table.writeheader()
            table.writerows(self.history)
            write_text(self.path / "metrics.csv", text.getvalue())

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]
