"""Finds the command, and turns the errors that users can fix into one message."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

# Name: its module, and what it does.
COMMANDS = {
    "fit": ("training", "train a model, or resume a run, then test it"),
    "validate": ("training", "score a checkpoint on the validation set"),
    "test": ("training", "score a checkpoint on the test set"),
    "predict": ("predict", "label image files"),
    "sweep": ("sweep", "run a W&B grid file on this machine, with no account"),
    "report": ("report", "turn run folders into tables, plots and one HTML page"),
    "inspect": ("inspect", "measure and draw the invariance that checkpoints have learned"),
    "export": ("export", "write a checkpoint as ONNX or a torch.export program"),
    "bench": ("bench", "check the kernels' values, then time them"),
}


def parser_for(command: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        f"prcn {command}", description=COMMANDS[command][1], allow_abbrev=False
    )


def _is_for_the_user(error: Exception) -> bool:
    # By name, so that finding the command imports neither torch nor Lightning.
    named = type(error).__name__ in ("BackendError", "MisconfigurationException")
    return named or isinstance(error, ValueError | OSError | FloatingPointError)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        "prcn",
        usage="prcn COMMAND [--help] ...",
        description="Permanent Random Connectome networks.\n\ncommands:\n"
        + "\n".join(f"  {name:10}{purpose}" for name, (_, purpose) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, help=argparse.SUPPRESS)
    command = parser.parse_args(arguments[:1] or ["--help"]).command
    try:
        import_module(f"prcn.{COMMANDS[command][0]}").run(command, arguments[1:])
    except Exception as error:
        if os.environ.get("PRCN_TRACEBACK") or not _is_for_the_user(error):
            raise
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from error
