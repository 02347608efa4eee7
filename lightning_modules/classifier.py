"""The one LightningModule: any backbone, its input normalisation and its training recipe."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn

from prcn.errors import DivergedError, SettingsError

from .backbones import Backbone
from .checkpoints import FORMAT_VERSION, KEY
from .scores import Scores

Batch = tuple[Tensor, Tensor]


class Classifier(LightningModule):
    """Maps images with values from 0 to 1 to logits.

    Args:
        backbone: A network from normalised images to logits.
        optimizer: sgd, adam or adamw.
        lr: The learning rate at its highest.
        momentum: SGD's momentum, or Adam's first beta.
        weight_decay: The optimiser's weight decay.
        schedule: `steps` divides the rate by 10 at each of `lr_drops`; `cosine` lowers it to 0.
        lr_drops: Fractions of `max_epochs`.
        warmup: The fraction of training over which the rate first rises from 0.
        label_smoothing: As in `torch.nn.CrossEntropyLoss`, in training only.
        compile: Train through torch.compile, with CUDA graphs on a GPU.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        optimizer: Literal["sgd", "adam", "adamw"] = "sgd",
        lr: float = 0.1,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        schedule: Literal["steps", "cosine"] = "steps",
        lr_drops: Sequence[float] = (0.5, 0.75),
        warmup: float = 0.0,
        label_smoothing: float = 0.0,
        compile: bool = False,
    ) -> None:
        super().__init__()
        if optimizer not in ("sgd", "adam", "adamw") or schedule not in ("steps", "cosine"):
            raise SettingsError(
                "model.optimizer is sgd, adam or adamw; model.schedule is steps or cosine."
            )
        if not (lr > 0 and weight_decay >= 0):
            raise SettingsError("model.lr must be above 0, and model.weight_decay at least 0.")
        fractions = {
            "momentum": [momentum],
            "warmup": [warmup],
            "label_smoothing": [label_smoothing],
        }
        for name, values in (fractions | {"lr_drops": list(lr_drops)}).items():
            if not all(0 <= value <= 1 for value in values):
                raise SettingsError(f"model.{name} takes fractions from 0 to 1, got {values}.")
        self.backbone = backbone
        self.recipe: dict[str, Any] = {
            "optimizer": optimizer,
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "schedule": schedule,
            "lr_drops": list(lr_drops),
            "warmup": warmup,
            "label_smoothing": label_smoothing,
            "compile": compile,
        }
        self.register_buffer("mean", torch.zeros(1))
        self.register_buffer("std", torch.ones(1))
        self.classes: list[str] = []
        self.image_shape: tuple[int, ...] = ()  # channels, height, width
        self.seed = torch.initial_seed() % 2**32  # of the shuffling, augmentation and dropout
        self.run_config: dict[str, Any] | None = None  # the command line's, if it built this
        self.scores = {stage: Scores() for stage in ("train", "val", "test")}
        self._compiled: Callable[[Tensor], Tensor] | None = None

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.backbone(
            (images - self.mean[:, None, None]) / self.std[:, None, None]
        )
        return logits

    def setup(self, stage: str) -> None:
        data = self._datamodule()
        if stage == "fit" and not self.classes and hasattr(data, "normalization"):
            self.classes, self.image_shape = (
                list(data.classes),
                (data.channels, data.size, data.size),
            )
            self.mean, self.std = (values.to(self.mean) for values in data.normalization())
        if self.trainer.world_size > 1:  # DDP copies weights and connectomes from rank 0 likewise
            self.seed = self.trainer.strategy.broadcast(self.seed)

    def _datamodule(self) -> Any:
        return getattr(self.trainer, "datamodule", None)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        recipe = self.recipe
        # Lightning cannot clip the gradients of a fused optimiser under mixed precision.
        fused = self.trainer.precision == "32-true" and self.device.type in ("cpu", "cuda")
        shared = {
            "lr": recipe["lr"],
            "weight_decay": recipe["weight_decay"],
            "fused": fused or None,
        }
        if recipe["optimizer"] == "sgd":
            return torch.optim.SGD(self.parameters(), momentum=recipe["momentum"], **shared)
        adam = torch.optim.Adam if recipe["optimizer"] == "adam" else torch.optim.AdamW
        return adam(self.parameters(), betas=(recipe["momentum"], 0.999), **shared)

    def learning_rate(self, epoch: int, step: int, steps_per_epoch: float, epochs: int) -> float:
        """A function of progress alone, so there is no scheduler state to restore or go stale."""
        recipe, progress = self.recipe, (epoch + (step + 0.5) / steps_per_epoch) / epochs
        if recipe["schedule"] == "cosine":
            factor = (1 + math.cos(math.pi * min(progress, 1))) / 2
        else:
            factor = 0.1 ** sum(epoch >= round(drop * epochs, 6) for drop in recipe["lr_drops"])
        if progress < recipe["warmup"]:
            factor *= progress / recipe["warmup"]
        return float(recipe["lr"] * factor)

    def on_train_start(self) -> None:
        if (self.trainer.max_epochs or 0) < 1:
            raise SettingsError(
                "The schedule is set in fractions of the epochs: set --trainer.max_epochs."
            )
        for optimizer in self.trainer.optimizers:  # today's settings win over a checkpoint's
            for group in optimizer.param_groups:
                group.update(optimizer.defaults)
        if self.recipe["compile"]:
            mode = "reduce-overhead" if self.device.type == "cuda" else None
            self._compiled = torch.compile(self.forward, mode=mode, dynamic=False)

    def on_train_end(self) -> None:
        self._compiled = None  # it cannot be pickled

    def on_train_epoch_start(self) -> None:
        self.scores["train"].clear()
        # So that dropout too repeats after a resume.
        torch.manual_seed(hash((self.seed, self.current_epoch, self.global_rank)) % 2**63)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        trainer, (images, labels) = self.trainer, batch
        progress = trainer.current_epoch, batch_idx, trainer.num_training_batches
        rate = self.learning_rate(*progress, trainer.max_epochs or 1)
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = rate
        logits = (self._compiled or self)(images)
        loss = F.cross_entropy(logits, labels, label_smoothing=self.recipe["label_smoothing"])
        self.scores["train"].add(loss, logits, labels)
        return loss

    def on_train_epoch_end(self) -> None:
        self._log_scores("train")
        self.log("lr", self.trainer.optimizers[0].param_groups[0]["lr"], sync_dist=True)
        # Checked once an epoch, before its checkpoint, because a check makes the host wait.
        finite = torch.stack([value.isfinite().all() for value in self.state_dict().values()]).all()
        healthy = math.isfinite(self.scores["train"].summary["loss"]) and bool(finite)
        if not self.trainer.strategy.reduce_boolean_decision(healthy):
            raise DivergedError(
                f"The loss or weights are not finite in epoch {self.current_epoch}, so training "
                "stopped. The last checkpoint is from before that. Lower --model.lr, or set "
                "--trainer.gradient_clip_val."
            )

    def require_classes(self, classes: Sequence[str]) -> None:
        if self.classes and list(classes) != self.classes:
            raise SettingsError(
                f"The model was trained on the classes {self.classes}, but the data has "
                f"{list(classes)}. Use data with the same classes, or `predict`."
            )

    def on_fit_start(self) -> None:
        self.require_classes(getattr(self._datamodule(), "classes", self.classes))

    def _start_evaluation(self, stage: str) -> None:
        self.scores[stage].clear()
        self.require_classes(getattr(self._datamodule(), "classes", self.classes))
        if self.trainer.world_size > 1:  # each has drifted to BatchNorm statistics of its own
            for buffer in self.buffers():
                torch.distributed.broadcast(buffer, src=0)

    def _evaluate(self, stage: str, batch: Batch) -> None:
        images, labels = batch
        if len(labels):  # a process's share of the last batch can be empty
            logits = self(images)
            self.scores[stage].add(F.cross_entropy(logits, labels), logits, labels)

    def _log_scores(self, stage: str) -> None:
        summary = self.scores[stage].summarize(len(self.classes), self.device)
        for name in "loss", "accuracy":
            self.log(f"{stage}_{name}", summary[name], prog_bar=True, sync_dist=True)

    def on_validation_start(self) -> None:
        self._start_evaluation("val")

    def validation_step(self, batch: Batch) -> None:
        self._evaluate("val", batch)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_start(self) -> None:
        self._start_evaluation("test")

    def test_step(self, batch: Batch) -> None:
        self._evaluate("test", batch)

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _config_of_objects(self) -> dict[str, Any]:
        """What a config would have said, for a model that was built in Python."""
        backbone = self.backbone.settings() if isinstance(self.backbone, Backbone) else None
        config = {"seed_everything": self.seed, "model": {"backbone": backbone, **self.recipe}}
        config["trainer"] = {
            "max_epochs": self.trainer.max_epochs,
            "gradient_clip_val": self.trainer.gradient_clip_val,
        }
        if hasattr(self._datamodule(), "settings"):
            config["data"] = self._datamodule().settings()
        return config

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = {
            "format_version": FORMAT_VERSION,
            "config": self.run_config or self._config_of_objects(),
            "classes": self.classes,
            "image_shape": list(self.image_shape),
            "seed": self.seed,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint[KEY]
        self.classes, self.image_shape = stored["classes"], tuple(stored["image_shape"])
        if self.run_config is None or self.run_config["seed_everything"] is False:
            self.seed = stored["seed"]
        self.mean, self.std = (
            checkpoint["state_dict"][n].to(self.mean, copy=True) for n in ("mean", "std")
        )
