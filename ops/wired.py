"""A module that keeps a connectome whole: through casts, moves, loading, pickling and averaging."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import connectome_bits, tracing
from .connectome import require_wiring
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
        with torch._C.DisableTorchFunctionSubclass():
            kwargs = kwargs or {}
            target = kwargs.get("out", args[0] if args else None)
            if not isinstance(target, Connectome):
                return function(*args, **kwargs)
            version = target._version
            result = function(*args, **kwargs)
            if target._version != version or function == Tensor.data.__set__:  # type: ignore[attr-defined]
                connectome_bits.write(target.bits, target)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # a clone is a plain tensor

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


class Wired(nn.Module):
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The bits follow a move. A cast or `to_empty` leaves their type and values alone."""
        before = self.connectome_bits
        super()._apply(fn, recurse)
        values = self._bits_off_meta if before.is_meta else before
        if self.connectome_bits is not before and values is not None:
            self.connectome_bits = values.to(self.connectome_bits.device)
            self._bits_off_meta = values if self.connectome_bits.is_meta else None
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        key = prefix + "connectome_bits"
        if prefix + "connectome" in state:  # indices, as release 0.1.0 stored them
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
        super()._load_from_state_dict(state, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (indices := self._buffers.pop("connectome", None)) is not None:  # from release 0.1.0
            self._wire(indices, indices.device)
