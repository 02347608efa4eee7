"""The callback behind --wandb=true."""

import os
import uuid
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from matplotlib.figure import Figure
from torch import Tensor

from prcn.errors import SettingsError
from prcn.settings import dotted
from prcn.writing import write_text

from .classifier import Classifier
from .run_folder import RunFolder

_SAMPLES = 16
_MOST_LABELLED_CLASSES = 30


def confusion_figure(matrix: Tensor, classes: list[str]) -> Figure:
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true")
    figure.colorbar(axes.imshow(matrix, cmap="Blues"), label="images")
    if len(classes) <= _MOST_LABELLED_CLASSES:
        axes.set_xticks(range(len(classes)), classes, rotation=90, parse_math=False)
        axes.set_yticks(range(len(classes)), classes, parse_math=False)
        for row, column in matrix.nonzero().tolist():
            colour = "white" if matrix[row, column] > matrix.max() / 2 else "black"
            axes.text(
                column,
                row,
                str(int(matrix[row, column])),
                ha="center",
                va="center",
                color=colour,
                size=7,
            )
    return figure


class WandbLogging(Callback):
    """Adds a WandbLogger once the run's folder is known. A resumed run goes on in its W&B run."""

    def __init__(self, folder: RunFolder | None) -> None:
        self._folder = folder
        self.logger: WandbLogger | None = None
        self._samples_logged = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.logger is not None:
            return
        import wandb

        assert isinstance(pl_module, Classifier)
        run_id, path = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:8], None
        if self._folder is not None:
            self._folder.setup(trainer, pl_module, stage)  # Lightning would call it after this one
            path = self._folder.path
        if path and trainer.is_global_zero:
            if (path / "wandb_id").exists():
                run_id = (path / "wandb_id").read_text()
            write_text(path / "wandb_id", run_id)
        project = os.environ.get("WANDB_PROJECT", "prcn")
        logger = WandbLogger(
            name=path.name if path else None, save_dir=path or ".", id=run_id, project=project
        )
        if trainer.is_global_zero:
            try:
                logger.experiment.config.update(
                    dotted(pl_module.run_config or {}), allow_val_change=True
                )
            except wandb.Error as error:
                raise SettingsError(
                    f"W&B could not start ({error}). Run `wandb login`, or set WANDB_MODE=offline."
                ) from error
        self.logger, trainer.loggers = logger, [*trainer.loggers, logger]

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.logger and not self._samples_logged:
            assert isinstance(pl_module, Classifier)
            images, labels = (part[:_SAMPLES].cpu() for part in batch)
            pixels = (images.float() * 255).round().byte().permute(0, 2, 3, 1).numpy()
            names = [
                pl_module.classes[label] if pl_module.classes else str(label)
                for label in labels.tolist()
            ]
            self.logger.log_image("sample_inputs", list(pixels), caption=names)
            self._samples_logged = True

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, Classifier)
        matrix = pl_module.scores["test"].confusion
        if self.logger and matrix is not None and trainer.is_global_zero:
            self.logger.log_image("confusion_matrix", [confusion_figure(matrix, pl_module.classes)])

    def finish(self, result: dict[str, Any] | None) -> None:
        """Closes the run, as failed if there is no result."""
        if self.logger is not None:
            import wandb

            if wandb.run is not None:
                wandb.run.summary.update(result or {})
                wandb.finish(exit_code=int(result is None))
