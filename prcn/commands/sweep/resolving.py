"""Works out what a point's arguments mean, without running it."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

from prcn.commands.agent_arguments import plain_flags
from prcn.commands.silencing import messages_hidden
from prcn.runs.identity import result_settings
from prcn.runs.settings import dotted

from .points import Point

# A login node lacks the GPUs that a point asks for. All of these are runtime-only settings.
_ON_THIS_MACHINE = [
    "--trainer.accelerator=cpu",
    "--trainer.devices=1",
    "--trainer.num_nodes=1",
    "--trainer.strategy=auto",
    "--wandb=false",
]


def build(arguments: list[str]) -> tuple[dict[str, Any], Any]:
    """The settings of `fit` that affect its results, and its data module."""
    from prcn.commands.fit import TrainingCLI  # slow to import, and most new sweeps never need it

    with messages_hidden(), contextlib.redirect_stdout(io.StringIO()):
        cli = TrainingCLI("fit", [*arguments, *_ON_THIS_MACHINE])
    return result_settings(dotted(cli.run_config)), cli.datamodule


def build_point(point: Point) -> tuple[dict[str, Any], Any]:
    with tempfile.TemporaryDirectory() as scratch:
        arguments = point.arguments_in(Path(scratch))
        return build(plain_flags(arguments, bare_flags_are_true=True))
