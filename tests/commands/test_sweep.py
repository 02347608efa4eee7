import os
from unittest import mock

import pytest
import torch
import yaml

from prcn import sweep
from prcn.arguments import BUNDLED
from prcn.grids import read_grid
from prcn.settings import dotted
from prcn.training import TrainingCLI
from tests import callbacks
from tests.running import prcn, read_csv, refused, result_of

SWEEPS = sorted((BUNDLED / "sweeps").glob("*.yaml"))


@pytest.mark.parametrize("path", SWEEPS, ids=lambda path: path.stem)
def test_every_point_parses_and_builds_what_it_says(path):
    file = yaml.safe_load(path.read_text())
    assert file["command"][-2:] == ["fit", "${args}"]
    grid = read_grid(path)
    picks_hyperparameters = "model.backbone.G" in grid.axes
    assert grid.metric.startswith("val_") == picks_hyperparameters
    for point in grid.points():
        with mock.patch.dict(os.environ):
            # Reversed, so that the config comes last: the agent promises no order.
            config = dotted(TrainingCLI("fit", point.arguments[::-1]).model.run_config)
        wanted = dotted({name: value for name, value in point.varied.items() if name != "config"})
        assert {name: config[name] for name in wanted} == wanted and config["wandb"] is True
        assert (config["data.val_fraction"] > 0) == picks_hyperparameters


def write_grid(folder, **changes):
    parameters = {"model.backbone.CMP": {"values": [None, 2, 1]}, "wandb": {"value": True}}
    parameters["seed_everything"] = {"values": [0, 1]}
    grid = {"method": "grid", "command": ["${program}", "fit", "--config=mnist/prc", "${args}"]}
    (folder / "grid.yaml").write_text(yaml.safe_dump(grid | {"parameters": parameters} | changes))
    return folder / "grid.yaml"


def test_a_sweep_survives_failures_and_picks_up_where_it_stopped(
    tmp_path, data_root, capsys, monkeypatch
):
    out = tmp_path / "out"
    command = [
        "sweep",
        write_grid(tmp_path),
        f"--out={out}",
        "--jobs=2",
        f"--data.root={data_root}",
    ]
    command += ["--trainer.max_epochs=2", "--seed_everything=7", callbacks.flag("Fault")]
    monkeypatch.setenv("FAULT", "sigterm:1:0")
    assert "3 of 3 points failed" in refused(capsys, *command)
    (stopped,) = out.glob("CMP=1-*")
    first_epoch = read_csv(stopped / "metrics.csv")

    monkeypatch.delenv("FAULT")
    assert "1 of 3 points failed" in refused(capsys, *command)
    assert read_csv(stopped / "metrics.csv")[:1] == first_epoch
    assert result_of(stopped)["epochs"] == 2 and result_of(stopped)["seed"] == 7
    assert [row["status"] for row in read_csv(out / "summary.csv")] == [
        "finished",
        "finished",
        "failed",
    ]
    (failure,) = out.glob("*/error.txt")
    assert "CMP=2 do not fit" in failure.read_text() and not list(out.rglob("*.wandb"))

    monkeypatch.setattr(sweep, "_start", None)  # a finished point starts nothing
    prcn(
        *command[:1],
        write_grid(tmp_path, parameters={"model.backbone.CMP": {"values": [1]}}),
        *command[2:],
    )
    assert "1 already finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "bayes"}, "method: grid"),
        ({"parameters": {"model.lr": {"min": 0.1, "max": 1.0}}}, "model.lr needs"),
        (
            {"parameters": {name: {"min": 1, "max": 10**9} for name in "abc"}},
            "more than 10,000 points",
        ),
    ],
)
def test_bad_grids(tmp_path, capsys, changes, message):
    assert message in refused(
        capsys, "sweep", write_grid(tmp_path, **changes), f"--out={tmp_path / 'out'}"
    )


def test_jobs_share_out_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [job["CUDA_VISIBLE_DEVICES"] for job in sweep.slot_environments(3)] == ["3", "5", "3"]
