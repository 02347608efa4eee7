"""The real W&B client, offline."""

import json
import os
import struct

import pytest
import wandb
import yaml
from wandb.proto.wandb_internal_pb2 import Record

from tests import callbacks
from tests.running import last, prcn, result_of, small_fit, spawn, tiny_fit

BLOCK, HEADER = 32768, 7


def read_records(path):
    """A .wandb file is a LevelDB log: records cut into pieces that never cross a block."""
    data, at, pending = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, piece = struct.unpack_from("<IHB", data, at)
        pending += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if piece in (1, 4):  # whole, or the last
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_logs_curves_pictures_and_the_config_under_sweep_names(tmp_path, data_root):
    flags = (
        "--wandb=True",
        "--model.backbone.G=4",
        "--model.backbone.CMP=None",
        "--data.val_fraction=0.2",
    )
    process = spawn(
        *small_fit(data_root),
        *flags,
        f"--run_dir={tmp_path}",
        env=os.environ | {"WANDB_RUN_ID": "agent1"},
    )
    assert process.returncode == 0, process.stderr
    (log,) = tmp_path.rglob("run-agent1.wandb")
    config, summary, history = {}, {}, []
    for record in read_records(log):
        config |= values(record.config.update)
        summary |= values(record.summary.update)
        history.append(values(record.history.item))

    expected = {
        "model.backbone.G": 4,
        "model.backbone.CMP": None,
        "data.rotation": 30,
        "trainer.max_epochs": 2,
    }
    expected |= {"model.lr": 0.1, "seed_everything": 0, "data.root": str(data_root)}
    assert {name: config[name] for name in expected} == expected
    for curve in "train_loss", "train_accuracy", "val_loss", "val_accuracy", "lr":
        assert sum(curve in row for row in history) == 2
    assert summary["test_accuracy"] == result_of(tmp_path)["test_accuracy"]
    assert len(list(tmp_path.rglob("sample_inputs*.png"))) == 16
    assert len(list(tmp_path.rglob("confusion_matrix*.png"))) == 1


def test_a_resumed_run_keeps_its_id(tmp_path, pictures, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setenv("FAULT", "sigterm:1:0")
        prcn(*tiny_fit(pictures, tmp_path, "--wandb=true", callbacks.flag("Fault")))
    prcn("fit", f"--ckpt_path={last(tmp_path)}")
    wandb.teardown()
    run_id = (tmp_path / "wandb_id").read_text()
    assert {path.name for path in tmp_path.rglob("*.wandb")} == {f"run-{run_id}.wandb"}


def test_under_an_agent_nothing_is_locked_or_ignored(tmp_path, pictures):
    swept = tmp_path / "swept.yaml"
    swept.write_text(yaml.safe_dump({"wandb_version": 1, "model.lr": {"value": 0.02}}))
    agent = {"SWEEP_ID": "s", "RUN_ID": "r", "PROJECT": "p", "SWEEP_PARAM_PATH": str(swept)}
    environment = os.environ | {f"WANDB_{name}": value for name, value in agent.items()}
    fit = tiny_fit(pictures, tmp_path / "run", "--wandb=True", "--model.lr=0.02", epochs=1)
    process = spawn(*fit, env=environment | {"WANDB_SILENT": "false"})
    assert process.returncode == 0 and "offline" in process.stderr, process.stderr
    assert "warning" not in process.stderr.lower()
    config = {}
    for record in read_records(next(tmp_path.rglob("run-r.wandb"))):
        config |= values(record.config.update) | values(record.run.config.update)
    assert (config["model.lr"], config["model.backbone.G"]) == (0.02, 8)
