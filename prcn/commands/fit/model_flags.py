"""`--model=CLASS`: finds the LightningModule's class, so that its arguments can become flags."""

from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser
from lightning import LightningModule

from prcn.lightning_modules import Classifier
from prcn.runs.settings import parse_yaml, read_yaml

from ..instantiating import find_model_class
from .parsing import config_flag, is_class_name


def _as_config(argument: str) -> dict[str, Any] | None:
    """A flag that may name the model's class, as the config that means the same."""
    name, _, value = argument.partition("=")
    if name == "--config":
        return parse_yaml(value, name)
    if name == "--model.class_path" or (name == "--model" and is_class_name(value)):
        return {"model": {"class_path": value}}
    if name == "--model":
        file = Path(value).expanduser()
        is_file = not value.startswith("{") and file.is_file()
        return {"model": read_yaml(file)} if is_file else parse_yaml(f"model: {value}", name)
    return None


def _take_class_path(config: dict[str, Any]) -> Any:
    """Leaves the model's arguments directly under `model`, as the parser has them."""
    for key in [key for key in config if str(key).startswith("model.init_args.")]:
        config[key.replace(".init_args", "", 1)] = config.pop(key)
    class_path, model = config.pop("model.class_path", None), config.get("model")
    if not isinstance(model, dict):
        return class_path
    model |= model.pop("init_args", None) or {}
    return model.pop("class_path", class_path)


def _keep_what_fits(config: dict[str, Any], kind: type) -> None:
    accepted = {
        name.split(".")[0]
        for name in ArgumentParser().add_class_arguments(kind, fail_untyped=False)
    }
    if isinstance(model := config.get("model"), dict):
        config["model"] = {key: x for key, x in model.items() if key.split(".")[0] in accepted}


def with_model_class(arguments: list[str]) -> tuple[type[LightningModule], list[str]]:
    """The last class that is named, and the arguments without it.

    Of the settings that earlier configs gave for another class, those that still fit stay.
    """
    configs = {place: _as_config(argument) for place, argument in enumerate(arguments)}
    kind: type[LightningModule] = Classifier
    named_at = 0
    for place, config in configs.items():
        if (
            config
            and (path := _take_class_path(config))
            and (named := find_model_class(path)) is not kind
        ):
            kind, named_at = named, place
    ready = []
    for place, argument in enumerate(arguments):
        if (config := configs[place]) is None:
            name, equals, value = argument.partition("=")
            if name.startswith("--model.init_args"):
                name = name.replace(".init_args", "", 1)
            ready.append(name + equals + value)
            continue
        if place < named_at:
            _keep_what_fits(config, kind)
        ready.append(config_flag(config))
    return kind, ready
