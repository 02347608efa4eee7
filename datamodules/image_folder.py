"""Your own images, in a folder of class folders."""

import unicodedata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prcn.errors import DataError

from .base import ImageDataModule, hold_out, split
from .batches import generator_for
from .files import files_under, is_litter
from .image_sets import DiskSet, ImageSet, MemorySet, read_through
from .images import ImageError, is_grey, is_image

_PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_PARTS |= {"val": "val", "valid": "val", "validation": "val"}


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_litter(path.name))


def _scan_classes(folder: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for path in _subfolders(folder):
        files = [str(file) for file in files_under(path) if is_image(file)]
        if not files:
            raise DataError(f"The class folder {path} holds no images. Add some, or remove it.")
        # macOS spells accents differently from other systems.
        classes.setdefault(unicodedata.normalize("NFC", path.name), []).extend(files)
    if not classes:
        raise DataError(
            f"{folder} holds no class folders. Put each class's images in its own folder."
        )
    return classes


def scan(root: Path) -> dict[str, dict[str, list[str]]]:
    """Image paths by part (train, val, test) and class."""
    if not root.is_dir():
        raise DataError(f"{root} is not a folder. Point --data.root at a folder of class folders.")
    parts = {_PARTS[p.name.lower()]: p for p in _subfolders(root) if p.name.lower() in _PARTS}
    # A class may itself be called "train": the part is the one that holds folders.
    if "train" not in parts or not _subfolders(parts["train"]):
        parts = {"train": root}
    found = {part: _scan_classes(folder) for part, folder in parts.items()}
    if len(found["train"]) < 2:
        raise DataError(
            f"{parts['train']} has one class folder, {next(iter(found['train']))}, and training "
            "needs two or more. If the classes lie inside it, point --data.root there."
        )
    for part, classes in found.items():
        if unknown := sorted(set(classes) - set(found["train"])):
            raise DataError(
                f"{parts[part]} has classes that are missing from training: {', '.join(unknown)}. "
                f"Add them to {parts['train']}, or remove them."
            )
    return found


def _all_grey(paths: list[str]) -> bool:
    """Reads every header, so that all the images that cannot be opened are named at once."""
    grey, problems = True, []
    for path in paths:
        try:
            grey &= is_grey(Path(path))
        except ImageError as error:
            problems.append(str(error))
    if problems:
        more = [f"... and {len(problems) - 20} more."] * (len(problems) > 20)
        raise ImageError("\n".join(problems[:20] + more))
    return grey


class ImageFolder(ImageDataModule):
    """Class folders, with or without train, val and test folders above them.

    Args:
        size: Images are scaled, whole, to this many pixels square.
        channels: 1 or 3. Default: 1 if every image is greyscale.
        test_fraction: The share of each class held out for testing, if there is no test folder.
        max_memory_mb: A set whose scaled images take more than this streams from disk.
    """

    def __init__(
        self,
        root: str | None = None,
        *,
        size: int = 64,
        channels: int | None = None,
        test_fraction: float = 0.2,
        max_memory_mb: float = 1024,
        transform_test: bool = False,
        **kwargs: Any,
    ) -> None:
        if size < 1 or channels not in (None, 1, 3) or not 0 < test_fraction < 1:
            raise DataError(
                "data.size must be positive, data.channels 1 or 3, and data.test_fraction between "
                f"0 and 1. Got {size}, {channels} and {test_fraction}."
            )
        self.size = size
        super().__init__(root, transform_test=transform_test, **kwargs)
        self.test_fraction, self.max_memory_mb = test_fraction, max_memory_mb
        self._files = scan(self.root)
        self.classes = sorted(self._files["train"])
        paths = [path for part in self._files.values() for files in part.values() for path in files]
        detected = 1 if _all_grey(paths) else 3
        self.channels = channels or detected
        self.streams = len(paths) * self.channels * size**2 > max_memory_mb * 2**20

    def _read(self, classes: dict[str, list[str]]) -> ImageSet:
        paths = [path for files in classes.values() for path in files]
        counts = torch.tensor([len(files) for files in classes.values()])
        labels = torch.tensor([self.classes.index(name) for name in classes]).repeat_interleave(
            counts
        )
        on_disk = DiskSet(paths, labels, self.channels, self.size)
        if not self.streams:
            return MemorySet(torch.cat(list(read_through(on_disk))), labels)
        for _ in read_through(on_disk):  # a damaged image is named now, not hours into training
            pass
        return on_disk

    def _hold_out_of_each_class(self, labels: Tensor, fraction: float, purpose: str) -> Tensor:
        held = torch.zeros_like(labels, dtype=torch.bool)
        for label in range(len(self.classes)):
            members = (labels == label).nonzero()[:, 0]
            held[members] = hold_out(members, fraction, generator_for(purpose, self.seed, label))
        if not held.any():
            raise DataError(
                f"{self.root} has too few images to hold any out. Add more to each class."
            )
        return held

    def load(self) -> dict[str, ImageSet]:
        sets = {part: self._read(classes) for part, classes in self._files.items()}
        for part, fraction in ("test", self.test_fraction), ("val", self.val_fraction):
            if fraction and part not in sets:
                held = self._hold_out_of_each_class(sets["train"].labels, fraction, part)
                sets["train"], sets[part] = split(sets["train"], held)
        return sets
