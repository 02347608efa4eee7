"""Reads an image file as a person sees it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from prcn.errors import DataError

SUFFIXES = {
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
# Pillow may not decode these. Counted as images, they get named rather than skipped.
SUFFIXES |= {".avif", ".heic", ".heif"}
MOST_PIXELS = 120_000_000


class ImageError(DataError):
    """An image cannot be used. The message names it."""


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in SUFFIXES


@contextmanager
def _opened(file: Path | IO[bytes], name: object) -> Iterator[Image.Image]:
    too_large = f"{name} has more than {MOST_PIXELS // 10**6} megapixels. Scale it down."
    try:
        with Image.open(file) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ImageError(too_large)
            yield image
    except Image.DecompressionBombError as error:
        raise ImageError(too_large) from error
    except ImageError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ImageError(
            f"{name} cannot be read as an image ({error}). Remove it, or save it again as PNG."
        ) from error


def is_grey(path: Path) -> bool:
    """Reads only the header."""
    with _opened(path, path) as image:
        return Image.getmodebase(image.mode) == "L" and image.mode != "P"


def _as_seen(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        white = 1 if image.mode == "F" else 65535
        levels = np.asarray(image, dtype=np.float32) / white
        if not 0 <= levels.min() <= levels.max() <= 1:
            raise DataError(f"its values lie outside 0 to {white}")
        return Image.fromarray((levels * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def read_image(file: Path | IO[bytes], channels: int, size: int, name: object = None) -> Tensor:
    """The whole picture, upright and on white, as uint8 of shape (channels, size, size)."""
    with _opened(file, name or file) as image:
        image.draft(
            None, (4 * size, 4 * size)
        )  # lets a large JPEG decode at a fraction of its size
        seen = _as_seen(image).convert("L" if channels == 1 else "RGB")
        pixels = np.array(seen.resize((size, size), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels).view(size, size, channels).permute(2, 0, 1)


# MOST_PIXELS is the limit here; Pillow's warning starts below it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
