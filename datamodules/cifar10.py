"""CIFAR-10 (Krizhevsky) from the publisher's Python batches, or from class folders."""

import pickle
from pathlib import Path, PurePath
from typing import IO, Any

import torch
from torch import Tensor

from prcn.errors import DataError

from .base import ImageDataModule
from .reading.download import download
from .reading.files import archives_in, files_under, read_files
from .reading.images import is_image, read_image
from .sets.image_sets import ImageSet, MemorySet

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
BATCHES = {f"data_batch_{number}": "train" for number in range(1, 6)} | {"test_batch": "test"}
_PARTS_OF_AN_ARRAY = ("_reconstruct", "_frombuffer", "ndarray", "dtype")


class _ArrayUnpickler(pickle.Unpickler):
    """The batches are pickles, which could run any code. This one builds only arrays."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in _PARTS_OF_AN_ARRAY:
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        if (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _read_batch(path: PurePath, file: IO[bytes]) -> tuple[Tensor, list[int]]:
    try:
        fields = _ArrayUnpickler(file, encoding="latin1").load()
        batch = {key.decode() if isinstance(key, bytes) else key: v for key, v in fields.items()}
        return torch.tensor(batch["data"]).view(len(batch["labels"]), 3, 32, 32), batch["labels"]
    except (pickle.UnpicklingError, EOFError, KeyError, RuntimeError) as error:
        raise DataError(
            f"{path} is truncated or damaged ({error}). Fetch CIFAR-10 again."
        ) from error


def _is_batch(path: PurePath) -> bool:
    return path.name in BATCHES


def _is_picture(path: PurePath) -> bool:
    return (
        is_image(path)
        and path.parent.name in CLASSES
        and path.parent.parent.name in ("train", "test")
    )


def read_cifar(source: Path) -> dict[str, ImageSet]:
    pieces: dict[str, dict[tuple[str, ...], tuple[Tensor, list[int]]]] = {"train": {}, "test": {}}
    for path, file in read_files(source, lambda path: _is_batch(path) or _is_picture(path)):
        if _is_batch(path):
            pieces[BATCHES[path.name]][(path.name,)] = _read_batch(path, file)
        else:
            part, name = path.parts[-3:-1]
            pieces[part][name, path.name] = (
                read_image(file, 3, 32, path)[None],
                [CLASSES.index(name)],
            )
    sets: dict[str, ImageSet] = {}
    for part, found in pieces.items():
        present = {key[0] for key in found}
        batches = {name for name, owner in BATCHES.items() if owner == part}
        needed = set(CLASSES)
        if present & batches:  # the publisher's files are lossless, so they win over a copy
            needed = batches
            found = {key: piece for key, piece in found.items() if key[0] in batches}
        if missing := sorted(needed - present):
            raise DataError(
                f"CIFAR-10 in {source} is incomplete: its {part} set lacks {', '.join(missing)}. "
                "Unpack or fetch it again."
            )
        images, labels = zip(*(found[key] for key in sorted(found)), strict=True)
        sets[part] = MemorySet(
            torch.cat(images),
            torch.tensor([x for some in labels for x in some]),
            jpeg_copy=any(key[-1].lower().endswith((".jpg", ".jpeg")) for key in found),
        )
    return sets


class CIFAR10(ImageDataModule):
    """CIFAR-10 from torchvision's files or {train,test}/<class>/ folders, packed or not.

    Args:
        url: The archive that is downloaded if `root` holds none.
    """

    classes = CLASSES
    channels = 3
    size = 32

    def __init__(
        self,
        root: str | None = None,
        *,
        transform_test: bool = False,
        url: str = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        **kwargs: Any,
    ) -> None:
        super().__init__(root, transform_test=transform_test, **kwargs)
        self.url = url

    def _source(self) -> Path | None:
        if any(_is_batch(path) or _is_picture(path) for path in files_under(self.root)):
            return self.root
        return next(
            (path for path in archives_in(self.root, "cifar") if "100" not in path.name), None
        )

    def prepare_data(self) -> None:
        if self._source() is None:
            name = "cifar-10-python.tar.gz"
            by_hand = f"Put {name} in {self.root}, or point --data.root at it."
            download(self.url, self.root / name, read_cifar, by_hand)

    def load(self) -> dict[str, ImageSet]:
        return read_cifar(self._source() or self.root)
