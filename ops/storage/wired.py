"""A module that keeps a connectome whole: through casts, moves, loading, pickling and averaging."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import torch_internals
from ..connectome import require_wiring
from . import connectome_bits, copies
from .connectome_bits import BITS_DTYPE, decode, encode


class Wired(torch_internals.ModuleWithStateHooks):
    """Its buffer `connectome_bits` stores the wiring, and `connectome` shows it as indices."""

    connectome_bits: Tensor
    groups: int = 1
    _bits_off_meta: Tensor | None = None  # the meta device holds no values

    def _wire(self, connectome: Tensor, device: torch.device) -> None:
        bits = encode(connectome)
        self.register_buffer("connectome_bits", bits.to(device))
        self._bits_off_meta = bits if self.connectome_bits.is_meta else None

    @property
    def connectome(self) -> Tensor:
        """The permutation of the maps, as int64. Assign another to rewire the layer."""
        return copies.for_attribute(self.connectome_bits)

    @connectome.setter
    def connectome(self, indices: Tensor) -> None:
        require_wiring(indices, self.connectome_bits.shape[1], self.groups)
        if self.connectome_bits.is_meta:
            self._bits_off_meta = encode(indices.long())
        copies.take_changes(self.connectome_bits)  # or an earlier change would undo this one
        copies.rewire(self.connectome_bits, indices.long())

    def after_conversion(self, buffers_before: dict[str, Any]) -> None:
        """The bits follow a move. A cast or `to_empty` leaves their type and values alone."""
        before = buffers_before["connectome_bits"]
        copies.take_changes(before)
        values = self._bits_off_meta if before.is_meta else before
        if self.connectome_bits is not before and values is not None:
            self.connectome_bits = values.to(self.connectome_bits.device)
            self._bits_off_meta = values if self.connectome_bits.is_meta else None

    def after_saving(self, state: dict[str, Any], prefix: str) -> None:
        state[prefix + "connectome"] = copies.for_state_dict(self.connectome_bits)

    def before_loading(self, state: dict[str, Any], prefix: str) -> None:
        key = prefix + "connectome_bits"
        copies.take_changes(self.connectome_bits)
        connectome_bits.leave_only_bits(state, prefix, self.connectome_bits)
        # Torch reports a missing key or a wrong shape itself.
        if key in state and state[key].shape == self.connectome_bits.shape:
            state[key] = state[key].bool().to(BITS_DTYPE)
            require_wiring(decode(state[key]), self.connectome_bits.shape[1], self.groups)
            copies.update_state_dicts(self.connectome_bits, decode(state[key]))
        elif key not in state and prefix + "weight" in state:
            warnings.warn(
                f"'{prefix}weight' is loaded without its connectome, so the layer keeps its own "
                f"wiring. To take the stored one, keep '{key}'.",
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        copies.take_changes(self.connectome_bits)
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        indices = torch_internals.own_tensors(self).get("connectome")
        if indices is not None:  # an earlier release's pickle
            nn.Module.__delattr__(self, "connectome")
            self._wire(indices, indices.device)
