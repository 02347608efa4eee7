"""Hashes the data behind any DataLoader, so that a change in a user's data set is seen."""

import hashlib
import random
import zlib
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

_MOST_SAMPLES = 512  # that are read, since each may be a file to decode


def _as_bytes(value: Any) -> Iterator[bytes]:
    """Each part of it. Passes over what is neither an array nor a number."""
    if isinstance(value, Tensor) and value.layout is torch.strided:
        yield value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, Mapping):
        yield from _as_bytes(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _as_bytes(item)
    elif isinstance(value, int | float):
        yield repr(value).encode()
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != object:  # noqa: E721
        yield value.tobytes()  # NumPy's arrays and Pillow's images


def _update(digest: Any, value: Any) -> None:
    for part in _as_bytes(value):
        digest.update(part)


def _seed_everything() -> None:
    """A random augmentation must draw the same each time."""
    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def _hash(datasets: list[Any], most_samples: int) -> str:
    digest = hashlib.sha256()
    for dataset in datasets:
        _update(digest, len(dataset))
        while isinstance(dataset, Subset):  # a random split follows from the seed, a setting
            dataset = dataset.dataset
        for name in "tensors", "targets", "labels":  # these are at hand whole
            _update(digest, getattr(dataset, name, None))
        _seed_everything()
        for index in range(0, len(dataset), 1 + len(dataset) // (most_samples + 1)):
            _update(digest, dataset[index])
    return digest.hexdigest()[:16]


def _hash_of_loaders(loaders: Any) -> str | None:
    flat = (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened
    datasets = [getattr(loader, "dataset", None) for loader in flat]
    can_be_indexed = [isinstance(d, Sized) and not isinstance(d, IterableDataset) for d in datasets]
    if not datasets or not all(can_be_indexed):
        return None
    draws_by_itself = _hash(datasets, 4) != _hash(datasets, 4)
    return None if draws_by_itself else _hash(datasets, _MOST_SAMPLES)


def loaders_hash(make_loaders: Callable[[], Any]) -> str | None:
    """Of one loader or several. None unless each has a data set that gives the same twice."""
    with isolate_rng(include_cuda=False):
        _seed_everything()
        try:
            return _hash_of_loaders(make_loaders())
        except Exception:  # such as one that needs a worker's set-up. The run reports real faults
            return None


class HashTestBatches(Callback):
    """Hashes what the model was tested on, whatever the batch size. `report` finds tasks by it."""

    def __init__(self) -> None:
        self._checksums: dict[tuple[int, int], int] = {}  # by loader, and place in the batch

    def on_test_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        for place, part in enumerate(_as_bytes(batch)):
            key = dataloader_idx, place
            self._checksums[key] = zlib.crc32(part, self._checksums.get(key, 0))

    def hash(self) -> str | None:
        """None if the batches hold no tensor."""
        return f"{zlib.crc32(repr(self._checksums).encode()):08x}" if self._checksums else None
