"""Using a trained classifier from Python."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prcn.datamodules.reading.images import read_image
from prcn.errors import CheckpointError
from prcn.lightning_modules import Classifier
from prcn.lightning_modules.backbones.base import weights_will_be_loaded
from prcn.ops import set_backend
from prcn.runs.checkpoints import KEY, read_checkpoint
from prcn.runs.metadata import metadata_of

from .instantiating import build, use_configured_optimizer


def load_weights(model: Classifier, checkpoint: dict[str, Any], path: str | Path) -> None:
    model.on_load_checkpoint(checkpoint)
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise CheckpointError(
            f"The weights in {path} do not fit {type(model.backbone).__name__} as it is now. Use "
            f"the network as it was trained, or take what fits with `fit --init_from`.\n{error}"
        ) from error


def load(checkpoint_path: str | Path, *, backbone: nn.Module | None = None) -> Classifier:
    """The trained classifier, on the CPU and in eval mode, with nothing frozen.

    It takes images with values from 0 to 1, and has `classes` and `image_shape`.

    Args:
        checkpoint_path: Such as RUN/checkpoints/last.ckpt.
        backbone: Needed only for a network of your own that was built in Python.
    """
    checkpoint = read_checkpoint(checkpoint_path)
    config = checkpoint[KEY]["config"]
    recipe = config["model"] | {"freeze": []}
    settings = recipe.pop("backbone")
    if backbone is None:
        if settings is None:
            raise CheckpointError(
                f"The backbone of {checkpoint_path} was built in Python, so the checkpoint cannot "
                "rebuild it. Pass one: prcn.load(path, backbone=MyNetwork())."
            )
        with torch.random.fork_rng(devices=[]), weights_will_be_loaded():
            backbone = build(nn.Module, settings)
        set_backend(backbone, "auto")  # the training's may not exist on this machine
    model = Classifier(backbone, **recipe)
    load_weights(model, checkpoint, checkpoint_path)
    use_configured_optimizer(model, config)
    metadata = metadata_of(model)
    metadata.config, metadata.is_loaded = config, True
    return model.eval()


def image_shape(model: Classifier) -> tuple[int, ...]:
    if not model.image_shape:
        raise CheckpointError(
            "This checkpoint does not record the size of its images. Use one from after the first "
            "epoch, or call the model from Python on images that you prepare."
        )
    return model.image_shape


def _scaled_as_in_training(images: Tensor, scaling: dict[str, Any] | None) -> Tensor:
    """A user's loader may have normalised its images before the model got them."""
    if scaling is None:
        return images
    if "range" in scaling:
        least, most = scaling["range"]
        warnings.warn(
            f"The model was trained on values from {least:.3g} to {most:.3g}, but image files are "
            "read as 0 to 1, so its labels may be wrong. Train it on values from 0 to 1, or call "
            "it from Python on images that you prepare.",
            stacklevel=3,
        )
        return images
    mean, std = (images.new_tensor(scaling[name])[:, None, None] for name in ("mean", "std"))
    return (images - mean) / std


def preprocess(model: Classifier, paths: str | Path | Iterable[str | Path]) -> Tensor:
    """Image files as a batch for `model`, read and scaled as in its training."""
    shape = image_shape(model)
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise CheckpointError(
            f"The model takes inputs of shape {shape}, which are not grey or colour images. "
            "Call it from Python on inputs that you prepare."
        )
    channels, height, width = shape
    metadata = metadata_of(model)
    data = (metadata.config or {}).get("data") or {}
    white_level = data.get("init_args", {}).get("white_level")
    files = [paths] if isinstance(paths, str | Path) else paths
    pixels = [
        read_image(Path(file), channels, (height, width), white_level=white_level) for file in files
    ]
    return _scaled_as_in_training(
        torch.stack(pixels).to(model.device) / 255, metadata.loader_scaling
    )


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
