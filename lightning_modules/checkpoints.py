"""The checkpoint format, and reading and writing it safely."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from prcn.errors import CheckpointError, MissingFileError
from prcn.writing import replacing

KEY = "prcn"  # our entry in Lightning's checkpoint
FORMAT_VERSION = 1


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    path = Path(path).expanduser()
    if not path.is_file():
        raise MissingFileError(
            f"There is no checkpoint at {path}. A run's is RUN/checkpoints/last.ckpt."
        )
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # damaged bytes fail in a dozen ways
            raise CheckpointError(
                f"{path} is truncated, damaged or not a prcn checkpoint ({type(error).__name__}). "
                "Copy it again, or use another."
            ) from error
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get(KEY), dict):
        raise CheckpointError(f"{path} is not a prcn checkpoint. Use one that `prcn fit` wrote.")
    if (version := checkpoint[KEY].get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format {version}, and this prcn reads {FORMAT_VERSION}. Upgrade prcn."
        )
    return checkpoint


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
