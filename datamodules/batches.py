"""Cuts a set into batches for one process of a run."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from lightning import Trainer
from torch import Tensor

from .image_sets import ImageSet
from .transforms import RandomTransform, warp


def generator_for(purpose: str, *keys: int) -> torch.Generator:
    """A random stream of its own for each purpose and keys."""
    digest = hashlib.sha256(repr((purpose, *keys)).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


@dataclass
class Batches:
    """Stands in for a DataLoader, with no workers and no per-image Python.

    Every process gets the same number of batches, and no image is repeated to make that so.
    In training, order and transformations follow from the seed, the epoch and the rank alone,
    so a resumed run sees what an unbroken one would. Otherwise they follow from the seed alone.
    """

    images: ImageSet
    batch_size: int
    transform: RandomTransform
    seed: int
    training: bool
    trainer: Trainer | None = None
    passes: int = 0  # counts the epochs where there is no trainer

    def _process(self) -> tuple[int, int, torch.device]:
        if self.trainer is None:
            return 0, 1, torch.device("cpu")
        return self.trainer.global_rank, self.trainer.world_size, self.trainer.strategy.root_device

    def __len__(self) -> int:
        _, processes, _ = self._process()
        whole, left_over = divmod(len(self.images.labels), self.batch_size * processes)
        # BatchNorm cannot train on a single image.
        return whole + (left_over >= (2 * processes if self.training else 1))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        rank, processes, device = self._process()
        count = len(self.images.labels)
        if self.training:
            epoch = self.trainer.current_epoch if self.trainer else self.passes
            self.passes += 1
            order = torch.randperm(count, generator=generator_for("order", self.seed, epoch))
            maps = self.transform.draw(count, generator_for("augment", self.seed, epoch, rank))
        else:
            order, maps = (
                torch.arange(count),
                self.transform.draw(count, generator_for("test", self.seed)),
            )
        steps = order.split(self.batch_size * processes)[: len(self)]
        shares = [step[rank::processes] for step in steps]
        order, sizes = torch.cat(shares), [len(share) for share in shares]
        labels = self.images.labels[order].to(device).split(sizes)
        batch_maps = None if maps is None else maps[order].to(device).split(sizes)
        for step, pixels in enumerate(self.images.read(order, sizes, device)):
            images = pixels.float().div_(255)
            if batch_maps is not None:
                images = warp(images, batch_maps[step], self.transform.moves_whole_pixels)
            yield images, labels[step]
