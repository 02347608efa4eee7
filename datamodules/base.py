"""What all data modules share: settings, the validation split and the batches."""

import inspect
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import LightningDataModule
from torch import Tensor

from prcn.errors import DataError

from .batches import Batches, generator_for
from .colours import RandomColours
from .image_sets import ImageSet, MemorySet, channel_statistics
from .transforms import RandomTransform


class ImageDataModule(LightningDataModule):
    """A subclass sets `classes`, `channels` and `size`, and implements `load`.

    Args:
        root: Where the data is, or is downloaded to. Default: $PRCN_DATA, else data/.
        batch_size: Images per step and process.
        rotation: Images turn by up to this many degrees either way.
        shift: Images move by up to this many whole pixels on each axis.
        scale: Images grow or shrink by up to this fraction.
        flip: Half of the images are mirrored left to right.
        transform_test: Validation and test images are transformed too, once and for all.
        val_fraction: The share of the training set that is held out for validation.
        seed: The data seed. It fixes the splits and the test images' transformations.
        jitter: Brightness, contrast and saturation each change by up to this fraction.
        hue: Colours turn by up to this many degrees either way.
        repaint: Images are blended, by up to this share, with a random remapping of their colours.
        border: What fills the gap that a moved image leaves: `black`, or its `edge` pixels.
    """

    classes: Sequence[str]
    channels: int
    size: int

    def __init__(
        self,
        root: str | None = None,
        batch_size: int = 64,
        rotation: float = 0,
        shift: int = 0,
        scale: float = 0,
        flip: bool = False,
        transform_test: bool = True,
        val_fraction: float = 0,
        seed: int = 0,
        jitter: float = 0,
        hue: float = 0,
        repaint: float = 0,
        border: Literal["black", "edge"] = "black",
    ) -> None:
        super().__init__()
        for name, value, fits, allowed in (
            ("batch_size", batch_size, batch_size >= 1, "at least 1"),
            ("rotation", rotation, 0 <= rotation <= 180, "from 0 to 180 degrees"),
            ("shift", shift, 0 <= shift < self.size, f"from 0 to {self.size - 1} pixels"),
            ("scale", scale, 0 <= scale < 1, "at least 0 and below 1"),
            ("val_fraction", val_fraction, 0 <= val_fraction < 1, "at least 0 and below 1"),
            ("seed", seed, seed >= 0, "at least 0"),
            ("jitter", jitter, 0 <= jitter <= 1, "from 0 to 1"),
            ("repaint", repaint, 0 <= repaint <= 1, "from 0 to 1"),
            ("hue", hue, 0 <= hue <= 180, "from 0 to 180 degrees"),
            ("border", border, border in ("black", "edge"), "black or edge"),
        ):
            if not fits:
                raise DataError(f"data.{name} must be {allowed}, got {value}.")
        self.root = Path(root or os.environ.get("PRCN_DATA") or "data").expanduser().resolve()
        self.batch_size, self.val_fraction, self.seed = batch_size, val_fraction, seed
        self.rotation, self.shift, self.scale, self.flip = rotation, shift, scale, flip
        self.jitter, self.hue, self.repaint, self.border = jitter, hue, repaint, border
        self.transform_test = transform_test
        self.sets: dict[str, ImageSet] = {}

    def load(self) -> dict[str, ImageSet]:
        """The sets "train" and "test", and "val" if the data comes with one."""
        raise NotImplementedError

    def validation_groups(self, count: int) -> Tensor:
        """A number per training image. Images that share one stay on one side of the split."""
        return torch.arange(count)

    def setup(self, stage: str | None = None) -> None:
        if not self.sets:
            sets = self.load()
            if self.val_fraction and "val" not in sets:
                groups = self.validation_groups(len(sets["train"].labels))
                held = hold_out(groups, self.val_fraction, generator_for("validation", self.seed))
                sets["train"], sets["val"] = split(sets["train"], held)
            self.sets = sets
        if stage == "validate" and "val" not in self.sets:
            raise DataError(
                "There is no validation set. Train with --data.val_fraction=0.1 for one."
            )
        if stage == "fit" and len(self.train_dataloader()) == 0:
            raise DataError("Training needs at least two images per process. Add images.")

    def normalization(self) -> tuple[Tensor, Tensor]:
        return channel_statistics(self.sets["train"])

    def fingerprint(self) -> str | None:
        """Tells copies of a data set apart by their pixels and labels. None if it streams."""
        checksum = 0
        for _, images in sorted(self.sets.items()):
            if not isinstance(images, MemorySet):
                return None
            for tensor in images.images, images.labels:
                checksum = zlib.crc32(tensor.cpu().contiguous().numpy().data, checksum)
        return f"{checksum:08x}"

    def is_jpeg_copy(self) -> bool:
        """If so, accuracies are not comparable with published ones."""
        return any(isinstance(own, MemorySet) and own.jpeg_copy for own in self.sets.values())

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments as plain values, in a config's form."""
        kinds = [kind for kind in type(self).__mro__ if issubclass(kind, ImageDataModule)]
        names = [name for kind in kinds for name in inspect.signature(kind.__init__).parameters]
        arguments = {name: vars(self)[name] for name in names if name in vars(self)}
        class_path = f"{type(self).__module__}.{type(self).__qualname__}"
        return {"class_path": class_path, "init_args": arguments | {"root": str(self.root)}}

    def _batches(self, name: str) -> Batches:
        training = name == "train"
        transform = RandomTransform(self.rotation, self.shift, self.scale, self.flip, self.border)
        colours = RandomColours(self.jitter, self.hue, self.repaint)
        if not (training or self.transform_test):
            transform, colours = RandomTransform(), RandomColours()
        seed = (
            getattr(self.trainer and self.trainer.lightning_module, "seed", 0)
            if training
            else self.seed
        )
        return Batches(
            self.sets[name],
            self.batch_size,
            transform,
            seed,
            training,
            self.trainer,
            colours=colours,
        )

    def train_dataloader(self) -> Batches:
        return self._batches("train")

    def val_dataloader(self) -> Batches | list[Batches]:
        return self._batches("val") if "val" in self.sets else []

    def test_dataloader(self) -> Batches:
        return self._batches("test")


def hold_out(groups: Tensor, fraction: float, generator: torch.Generator) -> Tensor:
    """Marks the members of a random share of the groups: at least one, and never all."""
    names = groups.unique()
    count = min(max(round(fraction * len(names)), 1), len(names) - 1)
    return torch.isin(groups, names[torch.randperm(len(names), generator=generator)[:count]])


def split(images: ImageSet, held: Tensor) -> tuple[ImageSet, ImageSet]:
    return images.subset((~held).nonzero()[:, 0]), images.subset(held.nonzero()[:, 0])
