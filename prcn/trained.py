"""Using a trained classifier from Python."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentError, ArgumentParser
from torch import Tensor, nn

from prcn.datamodules.images import read_image
from prcn.lightning_modules import Classifier
from prcn.lightning_modules.checkpoints import KEY, read_checkpoint
from prcn.ops import set_backend

from .errors import SettingsError


def build(kind: type, settings: dict[str, Any]) -> Any:
    """An instance of a subclass of `kind`, from its class_path and init_args."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=kind)
    try:
        return parser.instantiate(parser.parse_object({"value": settings})).value
    except ArgumentError as error:
        raise SettingsError(f"{settings['class_path']} cannot be built here: {error}") from error


def load(checkpoint_path: str | Path, *, backbone: nn.Module | None = None) -> Classifier:
    """The trained classifier, on the CPU and in eval mode.

    It takes images with values from 0 to 1, and has `classes` and `image_shape`.

    Args:
        checkpoint_path: Such as RUN/checkpoints/last.ckpt.
        backbone: Needed only for a network of your own that was built in Python.
    """
    checkpoint = read_checkpoint(checkpoint_path)
    recipe = dict(checkpoint[KEY]["config"]["model"])
    settings = recipe.pop("backbone")
    if backbone is None:
        if settings is None:
            raise SettingsError(
                f"The backbone of {checkpoint_path} was built in Python, so the checkpoint cannot "
                "rebuild it. Pass one: prcn.load(path, backbone=MyNetwork())."
            )
        with torch.random.fork_rng(devices=[]):
            backbone = build(nn.Module, settings)
        set_backend(backbone, "auto")  # the training's may not exist on this machine
    model = Classifier(backbone, **recipe)
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])
    model.run_config = checkpoint[KEY]["config"]
    return model.eval()


def image_shape(model: Classifier) -> tuple[int, ...]:
    if not model.image_shape:
        raise SettingsError(
            "This model was not trained on a prcn data module, so its image size is unknown. "
            "Call it from Python on images that you prepare."
        )
    return model.image_shape


def preprocess(model: Classifier, paths: str | Path | Iterable[str | Path]) -> Tensor:
    """Image files as a batch for `model`, read and scaled as in its training."""
    channels, size, _ = image_shape(model)
    files = [paths] if isinstance(paths, str | Path) else paths
    return (
        torch.stack([read_image(Path(file), channels, size) for file in files]).to(model.device)
        / 255
    )


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
