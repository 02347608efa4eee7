"""Points that differ in their test images alone train once, and score as if each had trained."""

import pytest
import torch
import yaml

from prcn.commands.sweep import shared_training
from tests import callbacks
from tests.running import assert_same_weights, checkpoint_of, last, prcn, read_csv, result_of
from tests.sweep.helpers import tiny_run, write_sweep

RANGES = {"data.test_rotation": {"values": [0, 90]}}


@pytest.fixture
def sweep(tmp_path, data_root, in_process, capsys):
    """Runs a sweep, and returns how many of its points trained."""

    def run(parameters, *flags):
        file = write_sweep(tmp_path, {"config": {"value": "mnist/prc"}} | parameters)
        capsys.readouterr()
        prcn("sweep", file, f"--out={tmp_path / 'out'}", *tiny_run(data_root), *flags)
        return capsys.readouterr().out.count("Epoch 1/")

    return run


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize("weights", ["last", "best"])
def test_a_copy_equals_a_run_that_trained(tmp_path, data_root, sweep, in_process, weights):
    flags = ["--data.rotation=30", "--trainer.max_epochs=3", f"--test_weights={weights}"]
    noises = {"data.test_noise": {"values": [0, 0.5]}}
    assert sweep(RANGES | noises, *flags) == 1
    assert len({result_of(folder)["test_loss"] for folder in in_process}) == 4

    copy, alone = in_process[-1], tmp_path / "alone"
    flags += ["--data.test_rotation=90", "--data.test_noise=0.5", f"--run_dir={alone}"]
    prcn("fit", "--config=mnist/prc", *tiny_run(data_root), *flags)
    assert result_of(copy) | {"seconds": 0} == result_of(alone) | {"seconds": 0}
    assert config_of(copy) == config_of(alone) == checkpoint_of(copy)["prcn"]["config"]
    best = torch.load(copy / "checkpoints" / "best.ckpt", weights_only=True)
    assert best["prcn"]["config"] == config_of(alone)
    assert_same_weights(copy, alone)
    assert read_csv(copy / "classes.csv") == read_csv(alone / "classes.csv")
    assert len(read_csv(copy / "metrics.csv")) == 3


def test_each_seed_and_training_range_trains(sweep, in_process):
    others = {"seed_everything": {"values": [0, 1]}, "data.rotation": {"values": [0, 30]}}
    assert sweep(RANGES | others) == 4 and len(in_process) == 8
    assert sweep(RANGES | others) == 0 and len(in_process) == 8


def test_a_range_that_is_added_later_does_not_train(sweep, in_process):
    assert sweep({"data.test_rotation": {"values": [60, 90]}}) == 1
    assert sweep({"data.test_rotation": {"values": [30, 60, 90]}}) == 0
    assert config_of(in_process[2])["data"]["init_args"]["test_rotation"] == 30


def test_a_sweep_that_stops_after_copying_keeps_each_points_range(sweep, in_process, monkeypatch):
    copy_training = shared_training._copy_training

    def copy_and_stop(*arguments):
        copy_training(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        patch.setattr(shared_training, "_copy_training", copy_and_stop)
        sweep(RANGES)
    assert sweep(RANGES) == 0
    ranges = [config_of(folder)["data"]["init_args"]["test_rotation"] for folder in in_process]
    assert ranges == [0, 90]


def test_a_users_callback_sees_every_training(sweep):
    assert sweep(RANGES, callbacks.flag("Fault")) == 2


def test_a_point_trains_if_the_checkpoint_was_deleted(sweep, in_process):
    sweep(RANGES)
    for folder in in_process:
        last(folder).unlink()
    assert sweep({"data.test_rotation": {"values": [0, 45, 90]}}) == 1


@pytest.mark.parametrize("bad", [-1, 500])  # its folder sorts first, or last
def test_a_bad_range_fails_alone(tmp_path, sweep, bad):
    with pytest.raises(SystemExit):
        sweep({"data.test_rotation": {"values": [30, bad]}})
    (finished,) = (tmp_path / "out").glob("*/result.json")
    assert config_of(finished.parent)["data"]["init_args"]["test_rotation"] == 30
