"""What can be learned about any data module from its loaders and batches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from prcn.errors import DataError, SettingsError


def data_module_of(model: LightningModule) -> Any:
    """None if the Trainer was given loaders."""
    return getattr(model.trainer, "datamodule", None)


def is_pair_of_tensors(batch: Any) -> bool:
    is_pair = isinstance(batch, Sequence) and len(batch) == 2
    return is_pair and all(isinstance(part, Tensor) for part in batch)


def is_empty(batch: Any) -> bool:
    return len(images_and_labels(batch)[1]) == 0


def images_and_labels(batch: Any) -> tuple[Tensor, Tensor]:
    """Labels may be of any integer type, of shape (N,) or (N, 1), or be class probabilities."""
    if not is_pair_of_tensors(batch):
        raise DataError(
            f"A batch must be a pair of tensors, (images, labels), but the data gives a "
            f"{type(batch).__name__} of something else. Change its data set or its collate_fn."
        )
    images, labels = batch
    if labels.dim() == 2 and labels.shape[1] > 1:
        return images, labels
    return images, labels.flatten().long()


@contextmanager
def misfits_explained(logits: Any, labels: Tensor, classes: Sequence[str]) -> Iterator[None]:
    """Goes around a loss, and says how a backbone's output does not fit the data."""
    if not isinstance(logits, Tensor) or logits.dim() != 2:
        raise SettingsError(
            "The backbone must return one tensor of logits, of shape (images, classes). "
            "Wrap it in a module that does."
        )
    outputs = logits.shape[1]
    if outputs < len(classes):
        raise SettingsError(
            f"The backbone has {outputs} outputs, but the data has {len(classes)} classes. "
            "Give it more, or use a backbone that takes num_classes."
        )
    try:
        yield
    except IndexError as error:
        least, most = int(labels.min()), int(labels.max())
        if 0 <= least <= most < outputs:
            raise
        raise DataError(
            f"A batch has labels from {least} to {most}, but the backbone has outputs for 0 to "
            f"{outputs - 1}. Renumber them, or raise num_classes."
        ) from error


def class_numbers(labels: Tensor) -> Tensor:
    return labels.argmax(1) if labels.dim() == 2 else labels


def _wrapped(loader: Any) -> Iterator[Any]:
    """A loader, its data set, and the data set of that if it is a Subset."""
    while loader is not None:
        yield loader
        loader = getattr(loader, "dataset", None)


def class_names(data: Any, loader: Any = None) -> list[str] | None:
    """The `classes` of the data module, or of a data set as torchvision's have them."""
    for owner in data, *_wrapped(loader):
        names = getattr(owner, "classes", None)
        if isinstance(names, Iterable) and (names := list(names)):
            return [str(name) for name in names]
    return None


def numbered_classes(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def each_loader(loaders: Any) -> list[Any]:
    """Lightning takes one loader, or a list or dict of them."""
    if isinstance(loaders, dict):
        return list(loaders.values())
    return list(loaders) if isinstance(loaders, list | tuple) else [loaders]


def count_classes(data: Any, loader: Iterable[Any]) -> int:
    """Reads every label, if nothing else tells."""
    if names := class_names(data, loader):
        return len(names)
    if isinstance(count := getattr(data, "num_classes", None), int):
        return count
    labels = (images_and_labels(batch)[1] for batch in loader)
    return max(part.shape[1] if part.dim() == 2 else int(part.max()) + 1 for part in labels)


def loader_scaling(loader: Any, images: Tensor) -> dict[str, Any] | None:
    """How a loader's images differ from values of 0 to 1, so that `predict` can do the same.

    That is the mean and std of a torchvision Normalize, or else the range that was seen.
    """
    for dataset in _wrapped(loader):
        transform = getattr(dataset, "transform", None)
        for step in getattr(transform, "transforms", [transform]):
            if type(step).__name__ == "Normalize":
                mean, std = (torch.as_tensor(x).flatten().tolist() for x in (step.mean, step.std))
                return {"mean": mean, "std": std}
    if images.dtype == torch.uint8:
        return {"mean": [0.0], "std": [1 / 255]}
    least, most = float(images.min()), float(images.max())
    return None if -0.001 <= least <= most <= 1.001 else {"range": [least, most]}


@dataclass
class NormalizedImages:
    """A loader's images as the backbone gets them. It can be gone through more than once."""

    loader: Iterable[Any]
    mean: Tensor
    std: Tensor

    def __iter__(self) -> Iterator[Tensor]:
        for batch in self.loader:
            images = images_and_labels(batch)[0].to(self.mean.device)
            yield (images - self.mean[:, None, None]) / self.std[:, None, None]
