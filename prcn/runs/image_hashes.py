"""Which images a model has seen, so that none of them can pass for a test image.

A record holds a hash of each image by set: "train", "test" and perhaps "val".
"""

import torch
from torch import Tensor

Record = dict[str, Tensor]
_NONE = torch.zeros(0, dtype=torch.int64)


def is_same(earlier: Record, now: Record, part: str) -> bool:
    return torch.equal(earlier.get(part, _NONE).sort().values, now.get(part, _NONE).sort().values)


def leaks(earlier: Record, now: Record, part: str) -> int:
    """Counts a split's images that were trained on, but for duplicates that it held at the time."""
    images = now.get(part, _NONE)
    was_trained_on = torch.isin(images, earlier["train"])
    return int((was_trained_on & ~torch.isin(images, earlier.get(part, _NONE))).sum())


def copies(record: Record, training_images: int, part: str) -> int:
    """Counts a split's images that the present training set holds too. That comes first."""
    return int(torch.isin(record.get(part, _NONE), record["train"][:training_images]).sum())


def after_training_on(now: Record, earlier: Record | None) -> Record:
    if earlier is None:
        return now
    only_earlier = earlier["train"][~torch.isin(earlier["train"], now["train"])]
    return now | {"train": torch.cat([now["train"], only_earlier])}
