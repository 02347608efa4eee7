"""Spares the training steps on a GPU the decoding of each layer's connectome."""

from typing import Any

from lightning import Callback, LightningModule, Trainer

from prcn.ops.storage.connectome_bits import KeptIndices


class KeepConnectomes(Callback):
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._kept = KeptIndices()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        KeptIndices.active = self._kept
        if batch_idx == 0:
            self._kept.refresh(trust_versions=False)

    def _stop(self, *_: Any, **__: Any) -> None:
        KeptIndices.active = None

    # A module can end an epoch early, and then its last batch has no end.
    on_train_batch_end = on_validation_start = on_train_epoch_end = on_exception = _stop

    def __getstate__(self) -> dict[str, Any]:
        return {}  # weak references do not pickle
