"""Runs a command that has been built, and writes its outcome."""

import json
import math
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden

from prcn.datamodules import ImageDataModule
from prcn.errors import DivergedError, SettingsError
from prcn.lightning_modules import Classifier
from prcn.lightning_modules.callbacks.confusion_figure import save_confusion_figure
from prcn.lightning_modules.callbacks.run_folder import RunFolder, best_row
from prcn.lightning_modules.callbacks.wandb_logging import WandbLogging
from prcn.ops.backends.choice import recording
from prcn.runs import random_state
from prcn.runs.checkpoints import read_checkpoint
from prcn.runs.files import BEST, CLASSES, CONFUSION, LAST, RESULT
from prcn.runs.metadata import metadata_of
from prcn.runs.tables import write_csv
from prcn.runs.writing import write_text

from . import requeue
from .data_checks import note
from .result import backend_in_use, describe_run


def split_as_in_training(model: Classifier, data: LightningDataModule) -> None:
    """A user's data module may split at random in `setup`, which runs again for each stage."""
    if isinstance(data, ImageDataModule):
        return
    metadata = metadata_of(model)
    if metadata.setup_random_state is None:
        metadata.setup_random_state = random_state.capture()
    random_state.restore(metadata.setup_random_state)


def _explain_if_from_a_scheduler(error: ValueError, trainer: Trainer) -> None:
    """Such as OneCycleLR's, when it is stepped past its `total_steps`."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    scheduler = frame.f_locals.get("self")
    is_stepped = any(scheduler is config.scheduler for config in trainer.lr_scheduler_configs)
    if is_stepped and type(scheduler).__module__.startswith("torch."):
        raise SettingsError(
            f"{type(scheduler).__name__} does not fit the length of the run: {error} "
            "Change its settings, or --lr_scheduler_interval."
        ) from error


@dataclass
class Run:
    trainer: Trainer
    model: Classifier
    data: LightningDataModule
    folder: RunFolder | None
    wandb: WandbLogging
    result: dict[str, Any] | None = None  # None until it has ended well

    @contextmanager
    def _watched(self) -> Iterator[None]:
        backend_in_use(self.model, self.trainer.strategy.root_device)  # fails before any work
        try:
            yield
        except SIGTERMException:
            raise SystemExit(128 + signal.SIGTERM) from None  # Lightning's own exits with 0
        except ValueError as error:
            _explain_if_from_a_scheduler(error, self.trainer)
            raise
        finally:
            self.wandb.finish(self.result)
            if self.folder is not None:
                self.folder.release()
                self._say_how_to_resume(self.folder.path)

    def _say_how_to_resume(self, path: Path | None) -> None:
        if self.result is None and path and (path / LAST).exists() and self.trainer.is_global_zero:
            print(f"\nStopped. Resume with: fit --ckpt_path={path / LAST}", file=sys.stderr)

    def fit(
        self,
        ckpt_path: str | None,
        trainer_settings: dict[str, Any],
        final_weights: dict[str, Any] | None = None,
    ) -> None:
        """`final_weights` are those of a run that was stopped after its training had ended."""
        if self.folder is not None:
            self.folder.refuse_if_taken()  # before a logger writes there
        requeue.refuse_stray_checkpoints(self.trainer)
        with self._watched(), recording() as backends:
            if final_weights is not None:
                self.trainer.limit_train_batches = 0  # `fit` then only restores the run
            split_as_in_training(self.model, self.data)
            self.trainer.fit(self.model, self.data, ckpt_path=ckpt_path)
            if final_weights is not None:
                self.model.load_state_dict(final_weights)
            split_as_in_training(self.model, self.data)
            tested = self._take_weights_to_test()
            if is_overridden("test_dataloader", self.data, LightningDataModule):
                self.trainer.test(self.model, self.data, verbose=False)
                self._require_finite("test")
            elif self.trainer.is_global_zero:
                note(f"{type(self.data).__name__} has no test_dataloader, so nothing was tested.")
            result = {}
            if self.trainer.is_global_zero and self.folder is not None and self.folder.path:
                result = describe_run(self.model, self.folder.history, tested, backends)
                result["trainer_settings"] = trainer_settings
                result |= self._about_the_data()
                self._write_outcome(self.folder.path, result)
            self.result = result

    def _take_weights_to_test(self) -> dict[str, float] | None:
        """With --test_weights=best, loads the best epoch, and returns its row of metrics.csv."""
        wants_best = (metadata_of(self.model).config or {}).get("test_weights") == "best"
        if not wants_best or self.folder is None or self.folder.path is None:
            return None
        weights = None
        if self.trainer.is_global_zero and (self.folder.path / BEST).exists():
            weights = read_checkpoint(self.folder.path / BEST)["state_dict"]
        weights = self.trainer.strategy.broadcast(weights)
        if weights is None:
            raise SettingsError(
                f"--test_weights=best needs {self.folder.path / BEST}, and there is none. "
                "Resume with --test_weights=last."
            )
        self.model.load_state_dict(weights)
        return best_row(self.folder.history)

    def _about_the_data(self) -> dict[str, Any]:
        if not isinstance(self.data, ImageDataModule):
            return {}
        metadata = metadata_of(self.model)
        facts: dict[str, Any] = {"data_fingerprint": metadata.data_fingerprint}
        facts["train_samples"] = len(self.data.sets["train"].labels)
        if self.data.is_jpeg_copy():
            facts["jpeg_copy"] = True
        if metadata.test_images_trained_on:
            facts["test_images_trained_on"] = metadata.test_images_trained_on
        return facts

    def _write_outcome(self, path: Path, result: dict[str, Any]) -> None:
        scores = self.model.scores["test"]
        if scores.summary and self.model.classes:
            write_csv(path / CLASSES, scores.by_class(self.model.classes))
        if scores.confusion is not None:
            save_confusion_figure(path / CONFUSION, scores.confusion, self.model.classes)
        write_text(path / RESULT, json.dumps(result, indent=2, allow_nan=False) + "\n")
        self._print_scores("test")
        print(f"Run folder: {path}")

    def score(self, command: str, ckpt_path: str) -> None:
        stage = "test" if command == "test" else "val"
        if not is_overridden(f"{stage}_dataloader", self.data, LightningDataModule):
            raise SettingsError(f"`{command}` needs a data module that has a {stage}_dataloader.")
        evaluate = self.trainer.test if command == "test" else self.trainer.validate
        with self._watched():
            split_as_in_training(self.model, self.data)
            evaluate(self.model, self.data, ckpt_path=ckpt_path, verbose=False)
            self._require_finite(stage)
            if self.trainer.is_global_zero:
                self._print_scores(stage)
            self.result = {}

    def _require_finite(self, stage: str) -> None:
        loss = self.model.scores[stage].summary.get("loss", 0)
        if not math.isfinite(loss):
            raise DivergedError(
                f"{stage}_loss is {loss}, so there is no score to record. Look for values that are "
                "not finite in those images; else lower the learning rate, or raise the precision."
            )

    def _print_scores(self, stage: str) -> None:
        if scores := self.model.scores[stage].summary:
            print(
                f"{stage}_accuracy: {scores['accuracy']:.4f}  {stage}_loss: {scores['loss']:.4f}  "
                f"{stage}_samples: {scores['samples']}"
            )
