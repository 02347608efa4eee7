"""The one LightningModule: any backbone, its input normalisation and its training steps."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from prcn.errors import DataError, DivergedError

from . import adapting, contents, graph_rules, graphed_step, loaders, recipe, schedulers
from .callbacks import essential
from .scores import Scores
from .seen import Record

Batch = tuple[Tensor, Tensor]


def _cross_entropy(logits: Tensor, labels: Tensor, label_smoothing: float = 0) -> Tensor:
    try:
        return F.cross_entropy(logits, labels, label_smoothing=label_smoothing)
    except IndexError as error:
        raise DataError(
            f"A batch has labels from {int(labels.min())} to {int(labels.max())}, but the backbone "
            f"has outputs for 0 to {logits.shape[1] - 1}. Renumber them, or raise num_classes."
        ) from error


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
        freeze: Parts of the backbone that do not learn, as name patterns such as `layers.[0-3]`.
        cuda_graph: On one GPU, replay each whole training step as a CUDA graph.
    """

    mean: Tensor
    std: Tensor

    # If set, these take the place of the recipe's optimiser and schedule.
    make_optimizer: Callable[[Iterable[nn.Parameter]], Optimizer] | None = None
    make_scheduler: Callable[[Optimizer], LRScheduler] | None = None
    scheduler_interval: str = "epoch"

    seen: Record | None = None
    data_fingerprint: str | None = None
    test_images_trained_on = 0  # by the checkpoint that this run started from
    setup_randomness: dict[str, Any] | None = None  # under which the data was first set up
    loader_scaling: dict[str, Any] | None = None
    has_learned = False  # the weights and the normalisation come from earlier training
    is_loaded = False  # by prcn.load, so `run_config` tells of an earlier training
    last_rate = 0.0  # of this epoch's latest optimiser step
    _awaits_first_batch = False
    _graphed_step: graphed_step.GraphedStep | None = None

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
        freeze: Sequence[str] = (),
        cuda_graph: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.recipe: recipe.Recipe = {
            "optimizer": optimizer,
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "schedule": schedule,
            "lr_drops": list(lr_drops),
            "warmup": warmup,
            "label_smoothing": label_smoothing,
            "compile": compile,
            "freeze": [freeze] if isinstance(freeze, str) else list(freeze),
            "cuda_graph": cuda_graph,
        }
        recipe.check(self.recipe)
        recipe.freeze(backbone, self.recipe["freeze"])
        self.register_buffer("mean", torch.zeros(1))
        self.register_buffer("std", torch.ones(1))
        self.classes: list[str] = []
        self.image_shape: tuple[int, ...] = ()  # channels, height, width
        self.seed = torch.initial_seed() % 2**32  # of the shuffling and augmentation
        self.run_config: dict[str, Any] | None = None  # the command line's, if it built this
        self.scores = {stage: Scores() for stage in ("train", "val", "test")}
        self._compiled: Callable[[Tensor], Tensor] | None = None

    def forward(self, images: Tensor) -> Tensor:
        if images.dtype == torch.float64:  # as NumPy gives them
            images = images.to(self.mean.dtype)
        mean, std = self.mean[:, None, None], self.std[:, None, None]
        logits: Tensor = self.backbone((images - mean) / std)
        return logits

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._hold_frozen_statistics()
        return self

    def _hold_frozen_statistics(self) -> None:
        recipe.hold_frozen_statistics(self.backbone, self.recipe.get("freeze", []))

    # Setting up

    @property
    def data(self) -> Any:
        """The data module, or None if the Trainer was given loaders."""
        return getattr(self.trainer, "datamodule", None)

    def configure_callbacks(self) -> list[Callback]:
        essential.add_to(self.trainer)
        return []

    def setup(self, stage: str) -> None:
        essential.add_to(self.trainer)  # in case a subclass has its own configure_callbacks
        if self.trainer.world_size > 1:  # DDP copies weights and connectomes from rank 0 likewise
            self.seed = self.trainer.strategy.broadcast(self.seed)
        if stage == "fit":
            adapting.fit_to_data(self)

    def take_normalization(self, mean: Tensor, std: Tensor) -> None:
        self.mean, self.std = mean.to(self.mean, copy=True), std.to(self.std, copy=True)

    def require_classes(self, classes: Sequence[str]) -> None:
        if self.classes and list(classes) != self.classes:
            raise DataError(
                f"The model was trained on the classes {self.classes}, but the data has "
                f"{list(classes)}. Use data with the same classes. `predict` labels other images, "
                "and `fit --init_from` learns other classes."
            )

    def _require_the_datas_classes(self, data_loaders: Any = None) -> None:
        self.require_classes(loaders.class_names(self.data) or self.classes)
        if self.classes != loaders.numbered_classes(len(self.classes)):
            # A torchvision ImageFolder that lacks a class numbers the others differently.
            for loader in loaders.each_loader(data_loaders):
                self.require_classes(loaders.class_names(self.data, loader) or self.classes)

    def on_fit_start(self) -> None:
        self._require_the_datas_classes()
        if not self.training:  # as from prcn.load. Lightning would leave BatchNorm switched off
            super().train()
        adapting.start_on_our_data(self)

    # Optimising

    def configure_optimizers(self) -> Any:
        if self.make_optimizer is not None:
            optimizer = self.make_optimizer(self.parameters())
        else:
            # Lightning cannot clip the gradients of a fused optimiser under mixed precision.
            fused = self.trainer.precision == "32-true" and self.device.type in ("cpu", "cuda")
            optimizer = recipe.make_optimizer(self.recipe, self.parameters(), fused)
        if self.make_scheduler is None:
            return optimizer
        scheduler = self.make_scheduler(optimizer)
        settings = schedulers.lightning_settings(scheduler, self.scheduler_interval, self.trainer)
        return {"optimizer": optimizer, "lr_scheduler": settings}

    def learning_rate(self, epoch: int, step: int, steps_per_epoch: float, epochs: int) -> float:
        return recipe.learning_rate(self.recipe, epoch, step, steps_per_epoch, epochs)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.last_rate = float(optimizer.param_groups[0]["lr"])

    # A graphed step does the work of these three itself, within `training_step`.

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        if self._graphed_step is None:
            super().optimizer_zero_grad(epoch, batch_idx, optimizer)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._graphed_step is None:
            super().backward(loss, *args, **kwargs)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        if self._graphed_step is None:
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        else:
            self.on_before_optimizer_step(optimizer)
            optimizer_closure()

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if all(
            scheduler is not early.scheduler for early in schedulers.stepped_early(self.trainer)
        ):
            with schedulers.refusals_explained(scheduler):
                super().lr_scheduler_step(scheduler, metric)

    # Training

    def on_train_start(self) -> None:
        self._require_the_datas_classes(self.trainer.train_dataloader)
        self._hold_frozen_statistics()
        self._awaits_first_batch = True
        self._graphed_step = None
        if self.recipe.get("cuda_graph") and self.device.type == graphed_step.DEVICE_TYPE:
            self._graphed_step = graphed_step.GraphedStep(self, self._loss_and_logits)
        if self.recipe["compile"]:
            mode = "reduce-overhead" if self._compiler_can_use_cuda_graphs() else None
            self._compiled = torch.compile(self.forward, mode=mode, dynamic=False)

    def _compiler_can_use_cuda_graphs(self) -> bool:
        """A graph's next run overwrites the gradients that accumulation would add to."""
        accumulates = graph_rules.accumulates_gradients(self.trainer)
        return self.device.type == "cuda" and not accumulates and self._graphed_step is None

    def on_train_end(self) -> None:
        self._compiled = self._graphed_step = None  # they cannot be pickled

    def on_train_epoch_start(self) -> None:
        self.scores["train"].clear()
        self.scores["val"].clear()
        self.last_rate = 0.0

    def _loss_and_logits(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = (self._compiled or self)(images)
        if self._awaits_first_batch:
            adapting.learn_from_first_batch(self, images, logits)
            self._awaits_first_batch = False
        return _cross_entropy(logits, labels, self.recipe["label_smoothing"]), logits

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = loaders.images_and_labels(batch)
        loss, logits = (self._graphed_step or self._loss_and_logits)(images, labels)
        self.scores["train"].add(loss, logits, labels)
        return loss

    def on_train_epoch_end(self) -> None:
        self._log_scores("train")
        self.log("lr", self.last_rate, sync_dist=True)
        self._stop_if_diverged()
        schedulers.step_before_the_checkpoint(self.trainer)

    def _stop_if_diverged(self) -> None:
        """Checked once an epoch, before its checkpoint, because a check makes the host wait."""
        # Other buffers may hold infinities on purpose, as attention masks do.
        statistics = [buffer for name, buffer in self.named_buffers() if "running_" in name]
        checks = [value.isfinite().all() for value in (*self.parameters(), *statistics)]
        is_healthy = math.isfinite(self.scores["train"].summary["loss"])
        is_healthy = is_healthy and bool(torch.stack(checks).all())
        if not self.trainer.strategy.reduce_boolean_decision(is_healthy):
            raise DivergedError(
                f"The loss or weights are not finite in epoch {self.current_epoch}, so training "
                "stopped. The last checkpoint is from before that. Lower the learning rate, or set "
                "--trainer.gradient_clip_val."
            )

    # Scoring

    def _start_evaluation(self, stage: str) -> None:
        self.scores[stage].clear()
        self._require_the_datas_classes(getattr(self.trainer, f"{stage}_dataloaders"))
        if self.trainer.world_size > 1:  # each has drifted to BatchNorm statistics of its own
            for buffer in self.buffers():
                torch.distributed.broadcast(buffer, src=0)

    def _evaluate(self, stage: str, batch: Batch) -> None:
        images, labels = loaders.images_and_labels(batch)
        if len(labels):  # a process's share of the last batch can be empty
            logits = self(images)
            self.scores[stage].add(_cross_entropy(logits, labels), logits, labels)

    def _log_scores(self, stage: str) -> None:
        summary = self.scores[stage].summarize(len(self.classes), self.device)
        for name in "loss", "accuracy":
            self.log(f"{stage}_{name}", summary[name], prog_bar=True, sync_dist=True)

    def on_validation_start(self) -> None:
        self._start_evaluation("val")

    def validation_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate("val", batch)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_start(self) -> None:
        self._start_evaluation("test")

    def test_step(self, batch: Batch, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._evaluate("test", batch)

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        contents.store(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        contents.restore(self, checkpoint)
