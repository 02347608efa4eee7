"""Fits a Classifier to its data: the classes, the image shape and the normalisation."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from prcn.errors import DataError
from prcn.runs.metadata import metadata_of

from .. import loaders, recipe
from . import checkpoint_metadata
from .image_pipeline import pipeline_of
from .reproducibility import is_spawned


def take_normalization(model: Any, mean: Tensor, std: Tensor) -> None:
    model.mean, model.std = mean.to(model.mean, copy=True), std.to(model.std, copy=True)


def require_classes(model: Any, classes: Sequence[str]) -> None:
    if model.classes and list(classes) != model.classes:
        raise DataError(
            f"The model was trained on the classes {model.classes}, but the data has "
            f"{list(classes)}. Use data with the same classes. `predict` labels other images, "
            "and `fit --init_from` learns other classes."
        )


def fit_to_data(model: Any) -> None:
    """A model that knows its classes is left as it is."""
    data, metadata = loaders.data_module_of(model), metadata_of(model)
    if data is None or model.classes:
        return
    model.classes = loaders.class_names(data) or []
    model.image_shape = tuple(getattr(data, "image_shape", ()))
    if hasattr(data, "normalization"):
        mean, std = map(torch.as_tensor, data.normalization())
        if not metadata.has_trained_weights or mean.numel() != model.mean.numel():
            take_normalization(model, mean.flatten(), std.flatten())
    if not metadata.has_trained_weights:
        with isolate_rng(include_cuda=False):
            _prepare_backbone(model, data)
        metadata.has_trained_weights = True


def _prepare_backbone(model: Any, data: Any) -> None:
    is_lazy = any(map(nn.parameter.is_lazy, model.parameters()))
    prepare = getattr(model.backbone, "prepare_for_training", None)
    if not is_lazy and prepare is None:
        return
    batches = loaders.NormalizedImages(data.train_dataloader(), model.mean, model.std)
    if is_lazy:  # or the first checkpoint would have no weights
        with torch.no_grad():
            model.backbone(next(iter(batches)))
    if prepare is not None:
        prepare(batches)


def _require_one_order(classes: list[str], of_the_data_set: list[str] | None) -> None:
    """The data module may name the classes, but it is its data set that numbers them."""
    if of_the_data_set and of_the_data_set != classes and set(of_the_data_set) <= set(classes):
        raise DataError(
            f"The data module's classes are {classes}, but its data set numbers them as "
            f"{of_the_data_set}. Give both the same classes, in the same order."
        )


def _learn_the_inputs(model: Any, batch: Any, loader: Any) -> None:
    """What a data module need not say: its image shape, and what it does to a file."""
    if not loaders.is_pair_of_tensors(batch):  # a subclass's step takes it apart
        return
    data, metadata = loaders.data_module_of(model), metadata_of(model)
    model.image_shape = tuple(batch[0].shape[1:])
    if not hasattr(data, "image_hashes"):
        metadata.loader_scaling = loaders.loader_scaling(loader, batch[0])
        with isolate_rng(include_cuda=False):
            metadata.image_pipeline = pipeline_of(data, loader, model.image_shape)


def _require_the_datas_classes(model: Any, data_loaders: Any = None) -> None:
    data = loaders.data_module_of(model)
    require_classes(model, loaders.class_names(data) or model.classes)
    if model.classes != loaders.numbered_classes(len(model.classes)):
        # A torchvision ImageFolder that lacks a class numbers the others differently.
        for loader in loaders.each_loader(data_loaders):
            require_classes(model, loaders.class_names(data, loader) or model.classes)
            _require_one_order(model.classes, loaders.class_names(None, loader))


class FitToData(Callback):
    """Comes before other callbacks, which may copy the model, as weight averaging does."""

    _awaits_first_batch = False

    def setup(self, trainer: Trainer, model: Any, stage: str) -> None:
        if stage == "fit":
            fit_to_data(model)

    def on_fit_start(self, trainer: Trainer, model: Any) -> None:
        _require_the_datas_classes(model)
        if not model.training:  # as from prcn.load. Lightning would leave BatchNorm switched off
            nn.Module.train(model)

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        _require_the_datas_classes(model, trainer.train_dataloader)
        data = loaders.data_module_of(model)
        model.classes = model.classes or loaders.class_names(data, trainer.train_dataloader) or []
        recipe.hold_frozen_statistics(model.backbone, model.recipe["freeze"])
        self._awaits_first_batch = True

    def on_train_batch_end(
        self, trainer: Trainer, model: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        logit_count = model.scores["train"].logit_count  # 0 if a subclass's step keeps no scores
        if self._awaits_first_batch and logit_count:
            self._awaits_first_batch = False
            model.classes = model.classes or loaders.numbered_classes(logit_count)
            _learn_the_inputs(model, batch, trainer.train_dataloader)

    def on_test_batch_start(
        self, trainer: Trainer, model: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """`predict` is to do as the test does, which may crop where the training augments."""
        if batch_idx == dataloader_idx == 0:
            _learn_the_inputs(model, batch, loaders.each_loader(trainer.test_dataloaders)[0])

    def teardown(self, trainer: Trainer, model: Any, stage: str) -> None:
        if stage == "fit" and is_spawned(trainer):
            model.register_state_dict_post_hook(checkpoint_metadata.add_to_state_dict)

    def on_validation_start(self, trainer: Trainer, model: Any) -> None:
        _require_the_datas_classes(model, trainer.val_dataloaders)

    def on_test_start(self, trainer: Trainer, model: Any) -> None:
        _require_the_datas_classes(model, trainer.test_dataloaders)
