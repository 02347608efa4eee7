"""Sweep files for tests, and stand-ins for the processes of their points."""

import io
import json
import time
from types import SimpleNamespace

import yaml

from prcn.commands.agent_arguments import plain_flags
from tests.running import last, prcn

BY_VALIDATION = {"name": "val_accuracy", "goal": "maximize"}


def write_sweep(folder, parameters, **keys):
    content = {"method": "grid", "metric": BY_VALIDATION, "parameters": parameters} | keys
    (folder / "sweep.yaml").write_text(yaml.safe_dump(content))
    return folder / "sweep.yaml"


def tiny_run(data_root):
    """The flags of a run that takes a fraction of a second."""
    return [
        "--model.backbone.width=2",
        f"--data.root={data_root}",
        "--data.val_fraction=0.2",
        "--trainer.max_epochs=1",
        "--trainer.accelerator=cpu",
    ]


def settings_of(point):
    pairs = [flag.removeprefix("--").split("=", 1) for flag in plain_flags(point.arguments)]
    return {name: yaml.safe_load(text) for name, text in pairs}


def write_result(folder, result):
    """None stands for a run that fails."""
    folder.mkdir(exist_ok=True)
    (folder / "error.txt").unlink(missing_ok=True)
    (folder / "log.txt").write_text("error: made to fail\n" if result is None else "")
    if result is not None:
        (folder / "result.json").write_text(json.dumps(result))


def ended_process(status):
    return SimpleNamespace(
        poll=lambda: status, wait=lambda: status, terminate=lambda: None, stdin=io.BytesIO()
    )


def start_in_process(point, folder):
    folder.mkdir(exist_ok=True)
    (folder / "log.txt").touch()
    arguments = plain_flags(point.arguments_in(folder), bare_flags_are_true=True)
    if last(folder).exists():
        arguments = [f"--ckpt_path={last(folder)}"]
    try:
        prcn("fit", *arguments, f"--run_dir={folder}")
    except SystemExit as stop:
        return ended_process(stop.code)
    return ended_process(0)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return found
