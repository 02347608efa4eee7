"""A kill after any file that a run writes leaves a run that ends as an unbroken one does."""

import os
import shutil

import pytest
import torch

from tests.own_modules import SEGMENTER
from tests.running import assert_same_weights, last, prcn, read_csv, result_of

EARLY_STOP = (
    *("--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=val/wrong"),
    *("--trainer.callbacks.patience=1", "--trainer.callbacks.min_delta=1"),
)
WAYS_OF_STOPPING = {
    "max_epochs": ["--trainer.max_epochs=2"],
    "max_steps": ["--trainer.max_steps=7"],
    "max_steps without validation": [
        *("--trainer.max_steps=7", "--trainer.limit_val_batches=0"),
        "--monitor=train/loss",
    ],
    "early stopping": EARLY_STOP,
    "early stopping with min_epochs": [*EARLY_STOP, "--trainer.min_epochs=3"],
}


def rows_of(run):
    return [row | {"seconds": None} for row in read_csv(run / "metrics.csv")]


def best_of(run):
    return torch.load(run / "checkpoints" / "best.ckpt")["state_dict"]


@pytest.mark.parametrize("way", WAYS_OF_STOPPING)
def test_a_kill_after_each_file(tmp_path, monkeypatch, way):
    """A kill leaves the folder as it is, so a copy of the folder at that moment stands for one."""
    run, moments, replace = tmp_path / "run", [], os.replace

    def replace_and_copy(source, target):
        replace(source, target)
        if last(run).exists() and not (run / "result.json").exists():
            moments.append(shutil.copytree(run, tmp_path / str(len(moments))))

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", replace_and_copy)
        prcn(*SEGMENTER, *WAYS_OF_STOPPING[way], f"--run_dir={run}")
    assert len(moments) >= 8
    for folder in moments:
        prcn("fit", f"--ckpt_path={last(folder)}")
        assert_same_weights(folder, run)
        assert rows_of(folder) == rows_of(run)
        assert result_of(folder)["test/wrong"] == result_of(run)["test/wrong"]
        torch.testing.assert_close(best_of(folder), best_of(run), rtol=0, atol=0)
