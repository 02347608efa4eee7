"""Pretrained weights for a torchvision model: by torchvision's name for them, or from a file."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from prcn.errors import CheckpointError, MissingFileError, StorageError

_AUXILIARY_HEADS = ("aux1.", "aux2.", "AuxLogits.")
_OLD_DENSENET_NAME = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\.")  # now norm1, conv2


def published_weights(model_name: str) -> dict[str, Any]:
    """Torchvision's weights for a model, by short and by full name."""
    from torchvision import models

    choices = models.get_model_weights(model_name)
    short = dict(choices.__members__)
    return short | {f"{choices.__name__}.{name}": weights for name, weights in short.items()}


def load_pretrained(model: nn.Module, model_name: str, weights: str) -> None:
    """All must fit but the head, which stays as it is if it has another number of classes."""
    stored = {
        _OLD_DENSENET_NAME.sub(r"\1\2.", key.removeprefix("module.")): value
        for key, value in _read(model_name, weights).items()
    }
    stored = {key: value for key, value in stored.items() if not key.startswith(_AUXILIARY_HEADS)}
    own = model.state_dict()
    head = [name for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)][-1]
    for key, value in own.items():
        fits = key in stored and stored[key].shape == value.shape
        is_optional = key.startswith(f"{head}.") or key.endswith("num_batches_tracked")
        if fits:
            own[key] = stored[key]
        elif not is_optional:
            found = f"has shape {tuple(stored[key].shape)}" if key in stored else "is missing"
            raise CheckpointError(
                f"The weights {weights} do not fit {model_name}: {key} {found}, where the model's "
                f"has shape {tuple(value.shape)}. Name the model that they were made for."
            )
    if surplus := [key for key in stored if key not in own]:
        raise CheckpointError(
            f"The weights {weights} do not fit {model_name}, which has no {surplus[0]}. "
            "Name the model that they were made for."
        )
    model.load_state_dict(own)


def _read(model_name: str, weights: str) -> dict[str, Tensor]:
    published = published_weights(model_name)
    if weights in published:
        return _download(published[weights])
    path = Path(weights).expanduser()
    if not path.is_file():
        names = ", ".join(name for name in published if "." not in name)
        raise MissingFileError(
            f"There is no file {path}, and torchvision has no weights of that name for "
            f"{model_name}. Give a .pt, .pth or .safetensors file, or one of: {names}."
        )
    return _read_file(path)


def _download(weights: Any) -> dict[str, Tensor]:
    try:
        return weights.get_state_dict(progress=True, check_hash=True)
    except (OSError, RuntimeError) as error:
        raise StorageError(
            f"Could not download {weights.url} ({error}). "
            "Fetch it another way, and give its path as the weights."
        ) from error


def _read_file(path: Path) -> dict[str, Tensor]:
    not_a_state_dict = (
        f"{path} is damaged, or is not a state dict. Write one with "
        "torch.save(model.state_dict(), FILE). A checkpoint of `fit` goes to --init_from."
    )
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (
        SafetensorError,
        pickle.UnpicklingError,
        EOFError,
        LookupError,
        RuntimeError,
        OSError,
    ) as error:
        raise CheckpointError(not_a_state_dict) from error
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise CheckpointError(not_a_state_dict)
    return state
