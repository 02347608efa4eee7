"""Fits a Classifier to its data: the classes, the image shape and the normalisation."""

from typing import TYPE_CHECKING

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from prcn.errors import SettingsError

from . import loaders
from .seen import after_training_on

if TYPE_CHECKING:
    from .classifier import Classifier


def fit_to_data(model: "Classifier") -> None:
    """Before the optimiser is built. A model that knows its classes is left as it is."""
    data = model.data
    if data is None or model.classes:
        return
    model.classes = loaders.class_names(data) or []
    model.image_shape = tuple(getattr(data, "image_shape", ()))
    if hasattr(data, "normalization"):
        mean, std = map(torch.as_tensor, data.normalization())
        if not model.has_learned or mean.numel() != model.mean.numel():
            model.take_normalization(mean.flatten(), std.flatten())
    if not model.has_learned:
        with isolate_rng(include_cuda=False):
            _ready_backbone(model)
        model.has_learned = True


def _ready_backbone(model: "Classifier") -> None:
    is_lazy = any(map(nn.parameter.is_lazy, model.parameters()))
    prepare = getattr(model.backbone, "prepare_for_training", None)
    if not is_lazy and prepare is None:
        return
    batches = loaders.NormalizedImages(model.data.train_dataloader(), model.mean, model.std)
    if is_lazy:  # or the first checkpoint would have no weights
        with torch.no_grad():
            model.backbone(next(iter(batches)))
    if prepare is not None:
        prepare(batches)


def start_on_our_data(model: "Classifier") -> None:
    """Our data modules shuffle by the model's seed, and can say which images they hold."""
    data = model.data
    if hasattr(data, "image_hashes"):
        data.training_seed = model.seed
        model.seen = after_training_on(data.image_hashes(), model.seen)
        model.data_fingerprint = data.fingerprint()


def learn_from_first_batch(model: "Classifier", images: Tensor, logits: Tensor) -> None:
    """What a data module need not say: its image shape, its classes and its scale."""
    if not isinstance(logits, Tensor) or logits.dim() != 2:
        raise SettingsError(
            f"{type(model.backbone).__name__} must return one tensor of logits, of shape "
            "(images, classes). Wrap it in a module that does."
        )
    loader, outputs = model.trainer.train_dataloader, logits.shape[1]
    model.image_shape = tuple(images.shape[1:])
    if not model.classes:
        numbers = loaders.numbered_classes(outputs)
        model.classes = loaders.class_names(model.data, loader) or numbers
    if not hasattr(model.data, "image_hashes"):
        model.loader_scaling = loaders.loader_scaling(loader, images)
    if outputs < len(model.classes):
        raise SettingsError(
            f"The backbone has {outputs} outputs, but the data has {len(model.classes)} classes. "
            "Give it more, or use a backbone that takes num_classes."
        )
