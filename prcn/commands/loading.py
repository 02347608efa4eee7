"""Using a trained model from Python."""

import copy
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from prcn.datamodules.reading.images import ImageError, opened, read_image
from prcn.errors import CheckpointError, UserError
from prcn.lightning_modules import Classifier
from prcn.lightning_modules.backbones.base import weights_will_be_loaded
from prcn.lightning_modules.callbacks import checkpoint_metadata
from prcn.lightning_modules.callbacks.image_pipeline import apply_pipeline
from prcn.ops import set_backend
from prcn.runs.checkpoints import KEY, read_checkpoint
from prcn.runs.metadata import metadata_of
from prcn.runs.settings import model_arguments

from .instantiating import build_model, find_model_class, use_configured_optimizer


def load_weights(model: LightningModule, checkpoint: dict[str, Any], path: str | Path) -> None:
    checkpoint_metadata.restore(model, checkpoint)
    model.configure_model()
    model.on_load_checkpoint(checkpoint)
    try:
        model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading)
    except RuntimeError as error:
        network = type(getattr(model, "backbone", model)).__name__
        raise CheckpointError(
            f"The weights in {path} do not fit {network} as it is now. Use "
            f"the network as it was trained, or take what fits with `fit --init_from`.\n{error}"
        ) from error


def _config_to_build(stored: dict[str, Any], path: str | Path, given: dict[str, Any]) -> Any:
    """A subclass from Python may be out of reach. The base class serves if its logits are equal."""
    config = copy.deepcopy(stored["config"])
    try:
        if missing := [n for n in stored.get("arguments_not_stored", []) if n not in given]:
            raise CheckpointError(
                f"{path} cannot hold the argument {missing[0]} of {config['model']['class_path']}. "
                f"Pass it: prcn.load(path, {missing[0]}=...)."
            )
        find_model_class(config["model"].get("class_path", "Classifier"))
    except UserError as error:
        if not stored.get("as_classifier"):
            raise
        warnings.warn(f"{error} Loading a Classifier, which gives the same logits.", stacklevel=3)
        config["model"] = dict(stored["as_classifier"])
    return config


def load(checkpoint_path: str | Path, *, backbone: nn.Module | None = None, **given: Any) -> Any:
    """The trained LightningModule, of its own class, on the CPU and in eval mode.

    A classifier takes images with values from 0 to 1, has `classes` and `image_shape`, and has
    nothing frozen.

    Args:
        checkpoint_path: Such as RUN/checkpoints/last.ckpt.
        backbone: Needed only for a network of your own that was built in Python.
        given: Likewise, other arguments of the module that were objects in Python.
    """
    checkpoint = read_checkpoint(checkpoint_path)
    given |= {} if backbone is None else {"backbone": backbone}
    config = _config_to_build(checkpoint[KEY], checkpoint_path, given)
    to_build = copy.deepcopy(config)
    arguments = model_arguments(to_build)
    if "image_shape" in checkpoint[KEY]:  # it is a classifier's
        arguments |= {"freeze": []} if "freeze" in arguments else {}
        if backbone is None and arguments.get("backbone", {}) is None:
            raise CheckpointError(
                f"The backbone of {checkpoint_path} was built in Python, so the checkpoint cannot "
                "rebuild it. Pass one: prcn.load(path, backbone=MyNetwork())."
            )
    with torch.random.fork_rng(devices=[]), weights_will_be_loaded():
        model = build_model(to_build, **given)
    if backbone is None:
        set_backend(model, "auto")  # the training's may not exist on this machine
    load_weights(model, checkpoint, checkpoint_path)
    use_configured_optimizer(model, config)
    metadata = metadata_of(model)
    metadata.config, metadata.is_loaded = config, True
    return model.eval()


def require_classifier(model: LightningModule, user: str) -> Classifier:
    if not isinstance(model, Classifier):
        raise CheckpointError(
            f"`{user}` needs a classifier, and this is a {type(model).__name__}: use prcn.load."
        )
    return model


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


def _through_the_pipeline(pipeline: dict[str, Any], file: Path, shape: tuple[int, ...]) -> Tensor:
    with opened(file, file) as image:
        x = apply_pipeline(pipeline, image, shape)
    if x.shape != shape:
        raise ImageError(
            f"The data module's transform makes {file} {tuple(x.shape)}, but the model takes "
            f"{shape}. Crop the image as the data set's are."
        )
    return x


def what_is_assumed(model: Classifier) -> str | None:
    """Where `preprocess` may differ from the user's data module that the model was tested on."""
    pipeline = metadata_of(model).image_pipeline
    if not pipeline or not pipeline["unknown"]:
        return None
    size = "×".join(map(str, model.image_shape[1:]))
    done = f"each file is scaled whole to {size}, with no crop"
    if pipeline["steps"]:
        done = "each file gets the data set's transform alone"
    return (
        f"The data module's images also went through {', '.join(pipeline['unknown'])}, which "
        f"cannot be repeated: {done}. If that differs, call the model from Python."
    )


def preprocess(model: Classifier, paths: str | Path | Iterable[str | Path]) -> Tensor:
    """Image files as a batch for `model`, read and scaled as its test images were."""
    shape = image_shape(require_classifier(model, "preprocess"))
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
    pipeline = metadata.image_pipeline
    if assumed := what_is_assumed(model):
        warnings.warn(assumed, stacklevel=2)
    if pipeline and pipeline["steps"]:
        inputs = [_through_the_pipeline(pipeline, Path(file), shape) for file in files]
        return torch.stack(inputs).to(model.device)
    pixels = [
        read_image(Path(file), channels, (height, width), white_level=white_level) for file in files
    ]
    return _scaled_as_in_training(
        torch.stack(pixels).to(model.device) / 255, metadata.loader_scaling
    )


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
