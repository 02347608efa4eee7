"""In `fit`, steps on a GPU reuse each layer's decoded connectome. CPU tensors stand in here."""

import pytest
import torch
from lightning import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

from prcn.lightning_modules.callbacks.kept_connectomes import KeepConnectomes
from prcn.ops import PRCConv2d, connectome_conv2d
from prcn.ops.storage import connectome_bits


@pytest.fixture
def decodings(monkeypatch):
    calls, weighted = [], connectome_bits._weighted
    monkeypatch.setattr(connectome_bits, "_read_on_cpu", connectome_bits._read_eagerly_on_gpu)
    monkeypatch.setattr(
        connectome_bits, "_weighted", lambda bits: calls.append(1) or weighted(bits)
    )
    return calls


class Checked(LightningModule):
    """Each step compares the layer with a twin that has its present wiring."""

    def __init__(self):
        super().__init__()
        self.layer = PRCConv2d(2, 2, 3, G=8, CMP=2)

    def training_step(self, x):
        indices = connectome_bits.decode(self.layer.connectome_bits)
        out = self.layer(x)
        expected = connectome_conv2d(x, self.layer.weight, self.layer.bias, indices, 2, 2)
        assert torch.equal(out, expected)
        return out.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)


def fit(*callbacks):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=2,
        callbacks=[KeepConnectomes(), *callbacks],
        enable_progress_bar=False,
        **quiet,
    )
    trainer.fit(Checked(), DataLoader(torch.randn(5, 2, 4, 4)))
    assert connectome_bits.KeptIndices.active is None


def test_a_connectome_is_decoded_once_an_epoch(decodings):
    fit()
    assert len(decodings) == 2


class Rewire(Callback):
    def on_train_batch_start(self, trainer, model, *_):
        model.layer.connectome = torch.randperm(16)


class WriteThroughData(Callback):
    def on_train_epoch_start(self, trainer, model):
        model.layer.connectome_bits.data.copy_(connectome_bits.encode(torch.randperm(16)))


@pytest.mark.parametrize(("change", "count"), [(Rewire, 11), (WriteThroughData, 2)])
def test_a_new_wiring_is_used(decodings, change, count):
    fit(change())
    assert len(decodings) == count
