"""What a checkpoint stores beside Lightning's own entries."""

from typing import TYPE_CHECKING, Any

from lightning import LightningDataModule

from prcn.recording import RecordsArguments, as_plain

from .checkpoints import FORMAT_VERSION, KEY

if TYPE_CHECKING:
    from .classifier import Classifier


def _settings_of(part: object) -> dict[str, Any] | None:
    """None for a part that a config cannot describe."""
    try:
        return part.settings() if isinstance(part, RecordsArguments) else None
    except TypeError:
        return None


def _config_of_objects(model: "Classifier") -> dict[str, Any]:
    """What a config would have said, for a model that is trained from Python."""
    earlier = model.run_config or {}  # a loaded model has that of its first training
    backbone = earlier.get("model", {}).get("backbone") or _settings_of(model.backbone)
    config = {
        "seed_everything": model.seed,
        "model": {"backbone": backbone, **model.recipe},
        "trainer": {
            "max_epochs": model.trainer.max_epochs,
            "gradient_clip_val": model.trainer.gradient_clip_val,
        },
    }
    for key in "optimizer", "lr_scheduler", "lr_scheduler_interval":
        if earlier.get(key):
            config[key] = earlier[key]
    if data := _settings_of(model.data):
        config["data"] = data
    return config


def store(model: "Classifier", checkpoint: dict[str, Any]) -> None:
    is_from_a_command = model.run_config is not None and not model.is_loaded
    checkpoint[KEY] = {
        "format_version": FORMAT_VERSION,
        "config": model.run_config if is_from_a_command else _config_of_objects(model),
        "classes": model.classes,
        "image_shape": list(model.image_shape),
        "seed": model.seed,
        "seen": model.seen,
        "data_fingerprint": model.data_fingerprint,
        "loader_scaling": model.loader_scaling,
        "setup_randomness": model.setup_randomness if is_from_a_command else None,
        "test_images_trained_on": model.test_images_trained_on,
    }
    # A data module's save_hyperparameters() may hold any object, and the config has its settings.
    hyperparameters = LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY
    try:
        if hyperparameters in checkpoint:
            checkpoint[hyperparameters] = as_plain(checkpoint[hyperparameters])
    except TypeError:
        del checkpoint[hyperparameters]


def restore(model: "Classifier", checkpoint: dict[str, Any]) -> None:
    stored = checkpoint[KEY]
    model.classes = stored["classes"]
    model.image_shape = tuple(stored["image_shape"])
    model.seen = model.seen or stored.get("seen")  # once set up, it also has the present data
    model.loader_scaling = stored.get("loader_scaling")
    model.setup_randomness = stored.get("setup_randomness") or model.setup_randomness
    model.test_images_trained_on = stored.get("test_images_trained_on", 0)
    if model.run_config is None or model.run_config["seed_everything"] is False:
        model.seed = stored["seed"]
    model.take_normalization(checkpoint["state_dict"]["mean"], checkpoint["state_dict"]["std"])
    model.has_learned = True
