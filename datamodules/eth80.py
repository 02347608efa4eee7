"""ETH-80 (Leibe and Schiele): 8 classes of 10 objects, each seen from 41 viewpoints."""

import re
from collections import Counter
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from prcn.errors import DataError, SettingsError

from .base import ImageDataModule
from .reading.download import download
from .reading.files import archives_in, files_under, read_files
from .reading.images import is_image, read_image
from .sets.batches import generator_for
from .sets.image_sets import ImageSet, MemorySet
from .sets.splits import hold_out, split

CLASSES = ("apple", "car", "cow", "cup", "dog", "horse", "pear", "tomato")
OBJECTS, VIEWPOINTS = 10, 41
TOTAL = len(CLASSES) * OBJECTS * VIEWPOINTS
TEST_IMAGES, FIRST_TEST_OBJECT = 980, 8
_NAME = re.compile(rf"({'|'.join(CLASSES)})(\d+)-(\d{{3}})-(\d{{3}})", re.IGNORECASE)


class View(NamedTuple):
    label: int
    object: int
    viewpoint: int  # elevation · 1000 + azimuth


def parse_name(path: PurePath) -> View | None:
    """None for masks, whose names end in -map, and for anything else that is not a view."""
    match = _NAME.fullmatch(path.stem)
    if not match or not is_image(path) or path.parent.name == "maps":
        return None
    return View(CLASSES.index(match[1].lower()), int(match[2]), int(match[3] + match[4]))


def read_views(source: Path, size: int) -> dict[View, Tensor]:
    images, paths = {}, dict[View, PurePath]()
    for path, file in read_files(source, parse_name):
        view = parse_name(path)
        assert view is not None
        if paths.setdefault(view, path) != path:
            raise DataError(
                f"{paths[view]} and {path} are one view. Point --data.root at one copy."
            )
        images[view] = read_image(file, 3, size, name=path)
    return _renumbered(images, source)


def _renumbered(images: dict[View, Tensor], source: Path) -> dict[View, Tensor]:
    """Checks that the set is whole, and numbers each class's objects 1 to 10 in order.

    The files' own numbers have gaps: the cars are 1, 2, 3, 5, 6, 7, 9, 11, 12 and 14.
    """
    counts = Counter((view.label, view.object) for view in images)
    numbers = [sorted(n for owner, n in counts if owner == label) for label in range(len(CLASSES))]
    wrong = [
        f"{CLASSES[label]}{n} has {count} views"
        for (label, n), count in counts.items()
        if count != VIEWPOINTS
    ]
    wrong += [
        f"{name} has {len(own)} objects"
        for name, own in zip(CLASSES, numbers, strict=True)
        if len(own) != OBJECTS
    ]
    if wrong:
        raise DataError(
            f"ETH-80 in {source} is incomplete: {len(images):,} of {TOTAL:,} views. Each class "
            f"needs {OBJECTS} objects of {VIEWPOINTS} views, but {', '.join(wrong[:8])}"
            f"{', ...' if len(wrong) > 8 else ''}. Unpack or fetch it again."
        )
    return {
        view._replace(object=numbers[view.label].index(view.object) + 1): images[view]
        for view in sorted(images)
    }


class ETH80(ImageDataModule):
    """ETH-80 from its archive or an unpacked folder.

    Args:
        protocol: What is held out for testing. `random`: 980 images, as in the paper. `objects`:
            the 8th to 10th object of each class. `views`: 12 of the 41 viewpoints.
        size: Images are scaled to this many pixels square.
        url: The archive that is downloaded if `root` holds none.
    """

    classes = CLASSES
    channels = 3

    def __init__(
        self,
        root: str | None = None,
        *,
        protocol: Literal["random", "objects", "views"] = "random",
        size: int = 50,
        url: str = "http://datasets.d2.mpi-inf.mpg.de/eth80/eth80-cropped256.tgz",
        **kwargs: Any,
    ) -> None:
        if protocol not in ("random", "objects", "views"):
            raise SettingsError(
                f"data.protocol must be random, objects or views, got {protocol!r}."
            )
        if size < 1:
            raise SettingsError(f"data.size must be at least 1, got {size}.")
        self.size = size
        super().__init__(root, **kwargs)
        self.protocol, self.url = protocol, url

    def _source(self) -> Path | None:
        unpacked = sum(parse_name(path) is not None for path in files_under(self.root))
        archives = archives_in(self.root, "eth")
        if archives and unpacked != TOTAL:
            return archives[0]
        return self.root if unpacked else None

    def prepare_data(self) -> None:
        if self._source() is None:
            by_hand = (
                f"Put eth80-cropped256.tgz or eth80-cropped-close128.tgz in {self.root}, "
                "or point --data.root at the archive or its unpacked folder."
            )
            download(self.url, self.root / "eth80.tgz", lambda file: read_views(file, 1), by_hand)

    def load(self) -> dict[str, ImageSet]:
        views = read_views(self._source() or self.root, self.size)
        labels, objects, viewpoints = torch.tensor(list(views)).unbind(1)
        by_protocol = {"random": torch.arange(TOTAL), "objects": objects, "views": viewpoints}
        groups = by_protocol[self.protocol]
        if self.protocol == "objects":
            held = objects >= FIRST_TEST_OBJECT
        else:
            held = hold_out(groups, TEST_IMAGES / TOTAL, generator_for("split", self.seed))
        self._training_groups = groups[~held]
        train, test = split(MemorySet(torch.stack(list(views.values())), labels), held)
        return {"train": train, "test": test}

    def validation_groups(self, count: int) -> Tensor:
        """Validation holds out the same kind of thing as the test does."""
        return self._training_groups
