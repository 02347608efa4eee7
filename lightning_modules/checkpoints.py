"""The checkpoint format, and reading and writing it safely."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

KEY = "prcn"  # our entry in Lightning's checkpoint
FORMAT_VERSION = 1


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. A run's is RUN/checkpoints/last.ckpt."
        )
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # damaged bytes fail in a dozen ways
            raise ValueError(
                f"{path} is truncated, damaged or not a prcn checkpoint ({type(error).__name__}). "
                "Copy it again, or use another."
            ) from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get(KEY), dict):
        raise ValueError(f"{path} is not a prcn checkpoint. Use one that `prcn fit` wrote.")
    if (version := checkpoint[KEY].get("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, and this prcn reads {FORMAT_VERSION}. Upgrade prcn."
        )
    return checkpoint


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` once written. A failure leaves the old file."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(
            f"Could not write {path} ({error.strerror or error}); any earlier one is unchanged. "
            "Check the free space and the permissions."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="surrogateescape", newline="")


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own may copy across file systems, and passes over some failed writes."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        data = io.BytesIO()  # torch would report a full disk as an obscure RuntimeError
        torch.save(checkpoint, data)
        with replacing(Path(path)) as partial:
            partial.write_bytes(data.getbuffer())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(path)
