"""The recipe's optimisers, and a user's own."""

import json

import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from prcn import load
from prcn.lightning_modules import Classifier
from tests import callbacks
from tests.running import assert_same_weights, column, last, prcn, refused, tiny_fit

SPY = callbacks.flag("Spy")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.7}),
        ("adam", torch.optim.Adam, {"betas": (0.7, 0.999)}),
        ("adamw", torch.optim.AdamW, {"betas": (0.7, 0.999)}),
    ],
)
def test_the_recipe_trains_as_a_plain_loop_does(name, kind, options):
    images, labels = torch.rand(6, 1, 2, 2), torch.arange(6) % 3
    ours, plain = (nn.Sequential(nn.Flatten(), nn.Linear(4, 3)) for _ in range(2))
    plain.load_state_dict(ours.state_dict())
    recipe = {"lr": 0.1, "momentum": 0.7, "weight_decay": 0.3, "label_smoothing": 0.2}
    model = Classifier(ours, name, lr_drops=[0.5], **recipe)
    loader = DataLoader(TensorDataset(images, labels), batch_size=6)
    trainer = Trainer(max_epochs=4, accelerator="cpu", **QUIET)
    trainer.fit(model, loader)

    optimizer = kind(plain.parameters(), weight_decay=0.3, **options)
    for rate in 0.1, 0.1, 0.01, 0.01:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        F.cross_entropy(plain(images), labels, label_smoothing=0.2).backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    (scores,) = trainer.test(model, loader, verbose=False)  # without smoothing
    assert scores["test_loss"] == pytest.approx(F.cross_entropy(plain(images), labels).item())


STEP = ["--lr_scheduler=StepLR", "--lr_scheduler.step_size=1", "--lr_scheduler.gamma=0.5"]
RMSPROP = ["--optimizer=RMSprop", "--optimizer.lr=0.01"]
# No loss falls by 99% in an epoch, so the rate halves after each epoch but the first.
PLATEAU = ["--lr_scheduler=ReduceLROnPlateau", "--lr_scheduler.monitor=val_loss"]
PLATEAU += ["--lr_scheduler.patience=0", "--lr_scheduler.threshold=0.99"]
PLATEAU += ["--lr_scheduler.factor=0.5", "--data.val_fraction=0.2"]
EACH_STEP = [*STEP, "--lr_scheduler_interval=step"]
SWA = {"class_path": "StochasticWeightAveraging"}
SWA["init_args"] = {"swa_lrs": 0.05, "swa_epoch_start": 2, "annealing_epochs": 1}


@pytest.mark.parametrize(
    ("flags", "kind", "rates"),
    [
        (RMSPROP, "RMSprop", [0.01] * 4),
        (RMSPROP + STEP, "RMSprop", [0.01, 0.005, 0.0025, 0.00125]),
        (STEP, "AdamW", [0.005, 0.0025, 0.00125, 0.000625]),
        (RMSPROP + EACH_STEP, "RMSprop", [0.01 * 0.5**step for step in (2, 5, 8, 11)]),
        (RMSPROP + PLATEAU, "RMSprop", [0.01, 0.01, 0.005, 0.0025]),
    ],
)
def test_a_users_optimizer_wins_and_resumes_exactly(
    tmp_path, pictures, monkeypatch, flags, kind, rates
):
    flags = [*flags, SPY, callbacks.flag("Fault")]
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    prcn(*tiny_fit(pictures, whole, *flags, epochs=4))
    assert type(callbacks.Spy.optimizer).__name__ == kind
    assert list(callbacks.Spy.rates.values()) == column(whole, "lr") == pytest.approx(rates)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setenv("FAULT", "sigterm:2:0")
        prcn(*tiny_fit(pictures, stopped, *flags, epochs=4))
    prcn("fit", f"--ckpt_path={last(stopped)}")
    assert column(stopped, "lr") == column(whole, "lr")
    assert_same_weights(stopped, whole)


@pytest.mark.parametrize(
    ("flag", "rates"),
    [
        (f"--trainer.callbacks+={json.dumps(SWA)}", {2: 0.05, 3: 0.05}),
        (callbacks.flag("OwnRate"), {1: 0.123, 2: 0.123, 3: 0.123}),
    ],
)
def test_a_callback_may_take_over_the_rate(tmp_path, pictures, flag, rates):
    prcn(*tiny_fit(pictures, tmp_path, flag, SPY, epochs=4))
    assert column(tmp_path, "lr") == list(callbacks.Spy.rates.values())
    assert {epoch: callbacks.Spy.rates[epoch] for epoch in rates} == pytest.approx(rates)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--optimizer=RMSprop", "--optimizer.lr=-1"], "RMSprop refuses its settings"),
        (PLATEAU[:2], "there is no validation set"),
        (["--model.lr=0"], "model.lr must be above 0, got 0"),
        (["--model.weight_decay=-1"], "model.weight_decay must be at least 0, got -1"),
    ],
)
def test_settings_that_cannot_work(tmp_path, pictures, capsys, flags, message):
    assert message in refused(capsys, *tiny_fit(pictures, tmp_path, *flags))
    assert not last(tmp_path).exists()


def test_a_scheduler_that_runs_out_is_named(tmp_path, pictures, capsys):
    flags = "--lr_scheduler=OneCycleLR", "--lr_scheduler.max_lr=0.1", "--lr_scheduler.total_steps=4"
    fit = tiny_fit(pictures, tmp_path, *flags, "--lr_scheduler_interval=step")
    assert "OneCycleLR does not fit the length of the run" in refused(capsys, *fit)


def test_a_resume_refuses_what_the_schedulers_state_would_override(tmp_path, pictures, capsys):
    prcn(*tiny_fit(pictures, tmp_path, *STEP, epochs=1))
    for flag in "--lr_scheduler.gamma=0.9", "--optimizer=SGD", "--model.lr=1":
        resume = "fit", f"--ckpt_path={last(tmp_path)}", "--trainer.max_epochs=2"
        assert "conflicts with the checkpoint" in refused(capsys, *resume, flag)


def test_the_trainers_clipping_bounds_a_step(tmp_path, pictures):
    one_step = (
        "--trainer.limit_train_batches=1",
        "--optimizer=SGD",
        "--trainer.gradient_clip_val=0.01",
    )
    weights = []
    for rate in 0, 1:
        prcn(
            *tiny_fit(pictures, tmp_path / str(rate), *one_step, f"--optimizer.lr={rate}", epochs=1)
        )
        weights.append(nn.utils.parameters_to_vector(load(last(tmp_path / str(rate))).parameters()))
    assert (weights[1] - weights[0]).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_a_monitor_that_the_first_epoch_has_not_logged_is_an_error(tmp_path, pictures, capsys):
    flags = PLATEAU[0], "--lr_scheduler.monitor=loss"
    assert "train_loss" in refused(capsys, *tiny_fit(pictures, tmp_path, *flags))
