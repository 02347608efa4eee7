"""Works out what a point's arguments mean, without running it."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

from ..advice import messages_hidden
from ..agent_arguments import plain_flags
from ..recorded import essential
from ..settings import dotted
from .points import Point

# A login node lacks the GPUs that a point asks for. All of these are incidental.
_ON_THIS_MACHINE = [
    "--trainer.accelerator=cpu",
    "--trainer.devices=1",
    "--trainer.num_nodes=1",
    "--trainer.strategy=auto",
    "--wandb=false",
]


def build(arguments: list[str]) -> tuple[dict[str, Any], Any]:
    """The essential settings that `fit` would run with, and its data module."""
    from ..training import TrainingCLI  # slow to import, and most new sweeps never need it

    with messages_hidden(), contextlib.redirect_stdout(io.StringIO()):
        cli = TrainingCLI("fit", [*arguments, *_ON_THIS_MACHINE])
    assert cli.model.run_config is not None
    return essential(dotted(cli.model.run_config)), cli.datamodule


def build_point(point: Point) -> tuple[dict[str, Any], Any]:
    with tempfile.TemporaryDirectory() as scratch:
        arguments = point.arguments_in(Path(scratch))
        return build(plain_flags(arguments, bare_flags_are_true=True))
