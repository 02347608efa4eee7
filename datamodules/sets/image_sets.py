"""Labelled uint8 images, held in memory or read from disk a batch at a time."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ..reading.images import read_image


@dataclass
class MemorySet:
    images: Tensor
    labels: Tensor
    jpeg_copy: bool = False  # of a data set that was published without loss

    def subset(self, indices: Tensor) -> "MemorySet":
        return replace(self, images=self.images[indices], labels=self.labels[indices])

    def read(self, order: Tensor, sizes: list[int], device: torch.device) -> Iterator[Tensor]:
        self.images = self.images.to(device)  # moved once, and kept there
        for indices in order.to(device).split(sizes):
            yield self.images.index_select(0, indices)


@dataclass
class DiskSet:
    paths: Sequence[str]
    labels: Tensor
    channels: int
    size: int
    white_level: float | None = None

    def subset(self, indices: Tensor) -> "DiskSet":
        return replace(
            self, paths=[self.paths[i] for i in indices.tolist()], labels=self.labels[indices]
        )

    def read(self, order: Tensor, sizes: list[int], device: torch.device) -> Iterator[Tensor]:
        """Decodes the next batch while the current one is in use."""

        def decode(index: int) -> Tensor:
            path = Path(self.paths[index])
            return read_image(path, self.channels, self.size, white_level=self.white_level)

        with ThreadPoolExecutor(max(2, torch.get_num_threads())) as pool:
            queued = (pool.map(decode, indices.tolist()) for indices in order.split(sizes))
            upcoming = next(queued, None)
            while upcoming is not None:
                current, upcoming = upcoming, next(queued, None)
                images = list(current)
                nothing = torch.empty(0, self.channels, self.size, self.size, dtype=torch.uint8)
                batch = torch.stack(images) if images else nothing
                if device.type == "cuda":  # from pinned memory, the copy does not hold up the host
                    yield batch.pin_memory().to(device, non_blocking=True)
                else:
                    yield batch.to(device)


ImageSet = MemorySet | DiskSet


def read_through(images: ImageSet, batch_size: int = 256) -> Iterator[Tensor]:
    """On the CPU, in order."""
    if isinstance(images, MemorySet):  # `read` would take them off their GPU
        return (batch.cpu() for batch in images.images.split(batch_size))
    order = torch.arange(len(images.labels))
    return images.read(order, [len(part) for part in order.split(batch_size)], torch.device("cpu"))


def channel_statistics(images: ImageSet) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation on the 0 to 1 scale, from exact counts."""
    counts = torch.zeros(1, 256, dtype=torch.int64)
    for batch in read_through(images):
        counts = counts + torch.stack(
            [c.flatten().bincount(minlength=256) for c in batch.unbind(1)]
        )
    levels = torch.arange(256, dtype=torch.float64) / 255
    shares = counts.double() / counts.sum(1, keepdim=True)
    mean = shares @ levels
    deviation = (shares * (levels - mean[:, None]) ** 2).sum(1).sqrt()
    return mean.float(), torch.where(deviation > 1e-6, deviation, 1).float()


def checksum(sets: Sequence[ImageSet]) -> int:
    """Of the pixels and labels, in order."""
    total = 0
    for images in sets:
        for batch in read_through(images):
            total = zlib.crc32(batch.contiguous().numpy().data, total)
        total = zlib.crc32(images.labels.contiguous().numpy().data, total)
    return total


def image_hashes(images: ImageSet) -> Tensor:
    """A 64-bit number for each image's pixels."""
    digests = [
        hashlib.blake2b(image.tobytes(), digest_size=8).digest()
        for batch in read_through(images)
        for image in batch.numpy()
    ]
    return torch.tensor([int.from_bytes(digest, signed=True) for digest in digests])


def darkness_notes(images: ImageSet) -> list[str]:
    """Says so if no pixel passes a quarter of white, which is where 14 of 16 bits end."""
    brightest = 0
    for batch in read_through(images):
        brightest = max(brightest, int(batch.max()))
        if brightest > 64:
            return []
    return [
        f"The images are very dark: no pixel is above {brightest} of 255. If they hold fewer bits "
        "than they are stored in, state the range, as in --data.white_level=4095 for 12 bits."
    ]
