"""The short --help. The parser's own runs to more than a thousand lines."""

import inspect
import textwrap

from docstring_parser import parse

from prcn.commands import COMMANDS
from prcn.datamodules import ImageDataModule
from prcn.lightning_modules import Classifier

from .parsing import FIT_FLAGS, RUN_FLAGS

_NAME_WIDTH = 26
_CONFIG = {"config": "A file, or a bundled name such as mnist/prc. Flags win over it."}
_OPTIMIZING = {
    "seed_everything": "Seeds the weights, connectomes, order and augmentation.",
    "optimizer": "Any class, in place of the model's recipe: RMSprop, --optimizer.lr=0.01",
    "lr_scheduler": "Any class, in place of the model's schedule, such as StepLR.",
}
_BACKBONE = {
    "model.backbone.G": "Filters per input channel; in NPTN, MNISTNPTN and MNISTPRC, per pair of "
    "input and output channel.",
    "model.backbone.CMP": "Maps per max-pooling unit.",
    "model.backbone.layer": "A subclass of PRCConv2d, with flags of its own.",
}
_MODEL = {"model": "Any LightningModule, whose arguments become flags. Default: Classifier."}
_DATA = {"data": "prcn.datamodules.MNIST, ETH80, CIFAR10, ImageFolder or Arrays, or your own."}
_TRAINER = {
    "trainer.max_epochs": "The length of the run, and of the schedule.",
    "trainer.devices": "How many GPUs or processes. Default: every GPU.",
    "trainer.precision": "Such as bf16-mixed.",
    "trainer.callbacks+": "Adds a callback, by its class.",
}
_THE_REST = """\
the rest:
  --help=all                every flag, with all of Lightning's Trainer
  --print_config            the settings that a command line comes to
  --data.help=CLASS         a class's own flags. Also --model.backbone.help and --optimizer.help"""


def _documented(kind: type, prefix: str) -> dict[str, str]:
    """A class's arguments. One whose text is "Likewise." is named with the one before it."""
    flags: dict[str, str] = {}
    for parameter in parse(inspect.getdoc(kind) or "").params:
        if parameter.description == "Likewise.":
            previous = next(reversed(flags))
            joint = ", " if "Likewise" in flags[previous] else " Likewise: "
            flags[previous] += joint + parameter.arg_name
        else:
            flags[prefix + parameter.arg_name] = parameter.description or ""
    return flags


def _model_flags(kind: type) -> dict[str, str]:
    parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    flags = {f"model.{name}": "See its class." for name in named[1:]} | _documented(kind, "model.")
    if issubclass(kind, Classifier):
        flags |= _documented(Classifier, "model.") | _BACKBONE
    return flags


def _section(title: str, flags: dict[str, str]) -> str:
    lines = [f"{title}:"]
    for name, explanation in flags.items():
        start = f"  --{name}".ljust(_NAME_WIDTH + 1) + " "
        lines += textwrap.wrap(
            explanation, 110, initial_indent=start, subsequent_indent=" " * (_NAME_WIDTH + 2)
        )
    return "\n".join(lines)


def short_help(command: str, model: type = Classifier) -> str:
    own = RUN_FLAGS | FIT_FLAGS if command == "fit" else RUN_FLAGS
    run = _CONFIG | {name: explanation for name, (_, _, explanation) in own.items()}
    data = _documented(ImageDataModule, "data.")
    if command == "fit":
        sections = [
            _section("the run", run | _OPTIMIZING),
            _section("the model", _MODEL | _model_flags(model)),
            _section("the data", _DATA | data),
            _section("the trainer", _TRAINER),
        ]
    else:
        sections = [_section("the run", run), _section("the data", data)]
    start = "--config=NAME" if command == "fit" else "--ckpt_path=FILE"
    usage = f"usage: prcn {command} {start} [--FLAG=VALUE ...]\n{COMMANDS[command][1]}"
    return "\n\n".join([usage, *sections, _THE_REST])
