"""What a checkpoint stores beside Lightning's own entries."""

from typing import Any

from lightning import LightningDataModule

from prcn.runs.checkpoints import FORMAT_VERSION, KEY
from prcn.runs.constructor_arguments import RecordsArguments, as_plain
from prcn.runs.metadata import metadata_of

from ..loaders import data_module_of
from .fit_to_data import take_normalization


def _settings_of(part: object) -> dict[str, Any] | None:
    """None for a part that a config cannot describe."""
    try:
        return part.settings() if isinstance(part, RecordsArguments) else None
    except TypeError:
        return None


def _config_of_objects(model: Any) -> dict[str, Any]:
    """What a config would have said, for a model that is trained from Python."""
    metadata = metadata_of(model)
    earlier = metadata.config or {}  # a loaded model has that of its first training
    backbone = earlier.get("model", {}).get("backbone") or _settings_of(model.backbone)
    config = {
        "seed_everything": metadata.seed,
        "model": {"backbone": backbone, **model.recipe},
        "trainer": {
            "max_epochs": model.trainer.max_epochs,
            "gradient_clip_val": model.trainer.gradient_clip_val,
        },
    }
    for key in "optimizer", "lr_scheduler", "lr_scheduler_interval":
        if earlier.get(key):
            config[key] = earlier[key]
    if data := _settings_of(data_module_of(model)):
        config["data"] = data
    return config


def store(model: Any, checkpoint: dict[str, Any]) -> None:
    metadata = metadata_of(model)
    is_from_a_command = metadata.config is not None and not metadata.is_loaded
    checkpoint[KEY] = {
        "format_version": FORMAT_VERSION,
        "config": metadata.config if is_from_a_command else _config_of_objects(model),
        "classes": model.classes,
        "image_shape": list(model.image_shape),
        "seed": metadata.seed,
        "seen": metadata.image_hashes,
        "data_fingerprint": metadata.data_fingerprint,
        "loader_scaling": metadata.loader_scaling,
        "setup_randomness": metadata.setup_random_state if is_from_a_command else None,
        "test_images_trained_on": metadata.test_images_trained_on,
    }
    # A data module's save_hyperparameters() may hold any object, and the config has its settings.
    hyperparameters = LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY
    try:
        if hyperparameters in checkpoint:
            checkpoint[hyperparameters] = as_plain(checkpoint[hyperparameters])
    except TypeError:
        del checkpoint[hyperparameters]


def restore(model: Any, checkpoint: dict[str, Any]) -> None:
    stored, metadata = checkpoint[KEY], metadata_of(model)
    # Once the model is set up, its hashes are also those of the present data.
    metadata.image_hashes = metadata.image_hashes or stored.get("seen")
    metadata.loader_scaling = stored.get("loader_scaling")
    metadata.setup_random_state = stored.get("setup_randomness") or metadata.setup_random_state
    metadata.test_images_trained_on = stored.get("test_images_trained_on", 0)
    if metadata.config is None or metadata.config["seed_everything"] is False:
        metadata.seed = stored["seed"]
    metadata.has_trained_weights = True
    model.classes = stored["classes"]
    model.image_shape = tuple(stored["image_shape"])
    take_normalization(model, checkpoint["state_dict"]["mean"], checkpoint["state_dict"]["std"])
