"""Runs the command line, in this process or in another."""

import csv
import json
import os
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from prcn.cli import main
from tests.fixtures import ROOT
from tests.forking import run_script

TRAIN = [sys.executable, str(ROOT / "train.py")]


def prcn(*arguments, draws_confusion=False):
    """The confusion matrix would take a third of a tiny run's time."""
    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ))  # Lightning leaves its seed there
        if arguments[0] in ("fit", "sweep") and not draws_confusion:
            patches.enter_context(mock.patch("prcn.commands.fit.running.save_confusion_figure"))
        main([str(argument) for argument in arguments])


def refused(capsys, *arguments):
    """The one message of a command that must fail."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        prcn(*arguments)
    errors = capsys.readouterr().err
    assert stop.value.code != 0 and "Traceback" not in errors and errors.count("error: ") == 1
    return errors.partition("error: ")[2]


def spawn(*arguments, **options):
    return run_script([TRAIN[1], *map(str, arguments)], **options)


def small_fit(data_root, epochs=2):
    return [
        *("fit", "--config=mnist/prc", f"--data.root={data_root}", "--data.batch_size=16"),
        *("--data.rotation=30", "--data.shift=2", f"--trainer.max_epochs={epochs}"),
        "--trainer.accelerator=cpu",
    ]


def tiny_fit(root, run, *flags, epochs=2):
    """The smallest network, on a folder of pictures or an .npz file."""
    data = ["--data.size=8"] if root.is_dir() else ["--data=prcn.datamodules.Arrays"]
    return [
        *("fit", "--config=image_folder", *data, f"--data.root={root}", "--data.batch_size=8"),
        *("--data.shift=1", "--model.backbone.widths=[4,4]", f"--trainer.max_epochs={epochs}"),
        *("--trainer.accelerator=cpu", f"--run_dir={run}", *flags),
    ]


def column(run, name):
    return [float(row[name]) for row in read_csv(run / "metrics.csv")]


def last(run):
    return run / "checkpoints" / "last.ckpt"


def checkpoint_of(run):
    return torch.load(last(run), weights_only=True)


def result_of(run):
    return json.loads((run / "result.json").read_text())


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def assert_same_weights(run, other):
    torch.testing.assert_close(
        checkpoint_of(run)["state_dict"], checkpoint_of(other)["state_dict"], rtol=0, atol=0
    )
