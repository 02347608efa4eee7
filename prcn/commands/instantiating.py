"""Makes objects from the `class_path` and `init_args` that configs and checkpoints hold."""

from dataclasses import dataclass
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch.cli import instantiate_class
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from prcn.errors import SettingsError
from prcn.lightning_modules import Classifier

_PARSER_CHATTER = ("Does not validate against", "Subtypes:", "Errors:", "Given value type")


def without_chatter(message: str) -> str:
    """The parser reports on every type that a value could have had. This keeps the causes."""
    lines = (line.strip().removeprefix("- ") for line in message.splitlines())
    causes = (line for line in lines if line and not line.startswith(_PARSER_CHATTER))
    return "\n  ".join(dict.fromkeys(line for line in causes if "NoneType" not in line))


def _parse(parser: ArgumentParser, settings: dict[str, Any]) -> Any:
    try:
        return parser.parse_object({"value": settings})
    except ArgumentError as error:
        raise SettingsError(
            f"{settings['class_path']} cannot be built here: {without_chatter(str(error))}\n"
            "A class of your own must be importable: run from its folder, or set PYTHONPATH."
        ) from error


def build(kind: type, settings: dict[str, Any]) -> Any:
    """An instance of a subclass of `kind`, from its class_path and init_args."""

    # As a function's argument, the class may have untyped arguments of its own, and the parser
    # does not wrap the errors of its constructor.
    def function(value: Any) -> None: ...

    function.__annotations__["value"] = kind
    parser = ArgumentParser(exit_on_error=False)
    parser.add_function_arguments(function, fail_untyped=False)
    return parser.instantiate(_parse(parser, settings)).value


@dataclass
class Factory:
    """Makes an optimiser or a scheduler once its first argument exists. It can be pickled."""

    kind: type
    first_argument: str
    settings: dict[str, Any]

    def __call__(self, first: Any) -> Any:
        parser = ArgumentParser(exit_on_error=False)
        parser.add_subclass_arguments(
            self.kind, "value", skip={self.first_argument}, instantiate=False, fail_untyped=False
        )
        init = _parse(parser, self.settings).value.as_dict()
        init["init_args"] = init.get("init_args", {}) | init.get("dict_kwargs", {})
        try:
            return instantiate_class(first, init)
        except (ValueError, TypeError, KeyError) as error:
            if not init["class_path"].startswith(("torch.", "lightning.")):
                raise  # the user's own code, whose traceback they need
            raise SettingsError(f"{init['class_path']} refuses its settings: {error}") from error


def use_configured_optimizer(model: Classifier, config: dict[str, Any]) -> None:
    """--optimizer and --lr_scheduler take the place of the model's recipe."""
    if config.get("optimizer"):
        model.make_optimizer = Factory(Optimizer, "params", config["optimizer"])
    if config.get("lr_scheduler"):
        model.make_scheduler = Factory(LRScheduler, "optimizer", config["lr_scheduler"])
        model.scheduler_interval = config.get("lr_scheduler_interval") or "epoch"
