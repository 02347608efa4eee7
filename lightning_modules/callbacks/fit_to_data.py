"""Fits a Classifier to its data: the classes, the image shape and the normalisation."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from prcn.errors import DataError
from prcn.runs.image_hashes import after_training_on
from prcn.runs.metadata import metadata_of

from .. import loaders, recipe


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


def start_on_our_data(model: Any) -> None:
    """Our data modules shuffle by the model's seed, and can say which images they hold."""
    data, metadata = loaders.data_module_of(model), metadata_of(model)
    if hasattr(data, "image_hashes"):
        data.training_seed = metadata.seed
        metadata.image_hashes = after_training_on(data.image_hashes(), metadata.image_hashes)
        metadata.data_fingerprint = data.fingerprint()


def _require_the_datas_classes(model: Any, data_loaders: Any = None) -> None:
    data = loaders.data_module_of(model)
    require_classes(model, loaders.class_names(data) or model.classes)
    if model.classes != loaders.numbered_classes(len(model.classes)):
        # A torchvision ImageFolder that lacks a class numbers the others differently.
        for loader in loaders.each_loader(data_loaders):
            require_classes(model, loaders.class_names(data, loader) or model.classes)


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
        start_on_our_data(model)

    def on_train_start(self, trainer: Trainer, model: Any) -> None:
        _require_the_datas_classes(model, trainer.train_dataloader)
        data = loaders.data_module_of(model)
        model.classes = model.classes or loaders.class_names(data, trainer.train_dataloader) or []
        recipe.hold_frozen_statistics(model.backbone, model.recipe["freeze"])
        self._awaits_first_batch = True

    def on_train_batch_end(
        self, trainer: Trainer, model: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Learns what a data module need not say: its image shape, its classes and its scale."""
        logit_count = model.scores["train"].logit_count  # 0 if a subclass's step keeps no scores
        if not self._awaits_first_batch or not logit_count:
            return
        self._awaits_first_batch = False
        model.classes = model.classes or loaders.numbered_classes(logit_count)
        if not loaders.is_pair_of_tensors(batch):  # a subclass's step has taken it apart
            return
        model.image_shape = tuple(batch[0].shape[1:])
        if not hasattr(loaders.data_module_of(model), "image_hashes"):
            scaling = loaders.loader_scaling(trainer.train_dataloader, batch[0])
            metadata_of(model).loader_scaling = scaling

    def on_validation_start(self, trainer: Trainer, model: Any) -> None:
        _require_the_datas_classes(model, trainer.val_dataloaders)

    def on_test_start(self, trainer: Trainer, model: Any) -> None:
        _require_the_datas_classes(model, trainer.test_dataloaders)
