"""The real W&B client, offline."""

import json
import os
import struct

from wandb.proto.wandb_internal_pb2 import Record

from tests.running import result_of, small_fit, spawn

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
