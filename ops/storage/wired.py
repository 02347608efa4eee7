"""A module that keeps a connectome whole: through casts, moves, loading, pickling and averaging."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import torch_internals, tracing
from ..connectome import require_wiring
from . import connectome_bits
from .connectome_bits import BITS_DTYPE, decode, encode


class Connectome(Tensor):
    """What `layer.connectome` returns: the indices, and a change in place reaches the layer."""

    bits: Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]
        with torch_internals.without_torch_function():
            kwargs = kwargs or {}
            target = kwargs.get("out", args[0] if args else None)
            if not isinstance(target, Connectome):
                return function(*args, **kwargs)
            version = torch_internals.version_of(target)
            result = function(*args, **kwargs)
            if torch_internals.version_of(target) != version or function == Tensor.data.__set__:  # type: ignore[attr-defined]
                connectome_bits.write(target.bits, target)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # a clone is a plain tensor

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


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
        bits = self.connectome_bits
        if type(bits) is not Tensor or not tracing.is_plain_eager():
            return decode(bits)
        with torch.inference_mode(False):  # for the version counter
            indices = decode(bits).as_subclass(Connectome)
        indices.bits = bits
        return indices

    @connectome.setter
    def connectome(self, indices: Tensor) -> None:
        require_wiring(indices, self.connectome_bits.shape[1], self.groups)
        if self.connectome_bits.is_meta:
            self._bits_off_meta = encode(indices.long())
        connectome_bits.write(self.connectome_bits, indices.long())

    def after_conversion(self, buffers_before: dict[str, Any]) -> None:
        """The bits follow a move. A cast or `to_empty` leaves their type and values alone."""
        before = buffers_before["connectome_bits"]
        values = self._bits_off_meta if before.is_meta else before
        if self.connectome_bits is not before and values is not None:
            self.connectome_bits = values.to(self.connectome_bits.device)
            self._bits_off_meta = values if self.connectome_bits.is_meta else None

    def before_loading(self, state: dict[str, Any], prefix: str) -> None:
        key = prefix + "connectome_bits"
        if prefix + "connectome" in state:  # indices in place of bits
            state[key] = connectome_bits.from_indices_in_state(state.pop(prefix + "connectome"))
        # Torch reports a missing key or a wrong shape itself.
        if key in state and state[key].shape == self.connectome_bits.shape:
            state[key] = state[key].bool().to(BITS_DTYPE)
            require_wiring(decode(state[key]), self.connectome_bits.shape[1], self.groups)
        elif key not in state and prefix + "weight" in state:
            warnings.warn(
                f"'{prefix}weight' is loaded without its connectome, so the layer keeps its own "
                f"wiring. To take the stored one, keep '{key}' or '{prefix}connectome'.",
                stacklevel=2,
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        indices = torch_internals.own_tensors(self).get("connectome")
        if indices is not None:  # an earlier release's pickle
            nn.Module.__delattr__(self, "connectome")
            self._wire(indices, indices.device)
