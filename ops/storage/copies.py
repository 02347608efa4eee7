"""Copies of a connectome's indices that users hold. A change in one of them rewires the layer.

They are what `layer.connectome` returns, its views and arrays, and a state dict's `connectome`.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..backends import torch_internals, tracing
from .connectome_bits import content_of, decode, is_permutation, write


class Connectome(Tensor):
    """What `layer.connectome` returns. A change in place, also in a view, reaches the layer."""

    bits: Tensor
    whole: Tensor  # all the indices, if this is a view

    @classmethod
    def of(cls, bits: Tensor, whole: Tensor, part: Tensor) -> "Connectome":
        with torch.inference_mode(False):  # for the version counter
            shown = part.as_subclass(cls)
        shown.bits, shown.whole = bits, whole
        return shown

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
            if function == Tensor.data.__set__:  # type: ignore[attr-defined]
                function = Tensor.copy_
            version = torch_internals.version_of(target)
            result = function(*args, **kwargs)
            if torch_internals.version_of(target) != version:
                rewire(target.bits, target.whole)
            if function in (Tensor.numpy, Tensor.__array__):
                _watched.setdefault(target.bits, []).append(_Watched(target.whole, array=result))
            if type(result) is tuple:  # of `chunk`, `unbind` and their like
                return tuple(map(target._shown_if_a_view, result))
            return target._shown_if_a_view(result)

    def _shown_if_a_view(self, result: Any) -> Any:
        if type(result) is Tensor and result.untyped_storage() is self.whole.untyped_storage():
            return Connectome.of(self.bits, self.whole, result)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # a clone is a plain tensor

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


class _Watched:
    """A copy that does not tell of its changes: a state dict's, or one behind a NumPy array."""

    def __init__(self, indices: Tensor, array: Any = None) -> None:
        self.indices, self.array = indices, None if array is None else weakref.ref(array)
        self._seen = self._state()

    def _state(self) -> bytes | int:
        """Reading a GPU's memory would stall the host."""
        is_cpu = self.indices.is_cpu
        return content_of(self.indices) if is_cpu else torch_internals.version_of(self.indices)

    def has_changed(self) -> bool:
        seen, self._seen = self._seen, self._state()
        return seen != self._seen


_watched = WeakTensorKeyDictionary()  # bits -> their watched copies


def _can_be_watched(bits: Tensor) -> bool:
    return tracing.is_plain_eager() and type(bits) is Tensor and not bits.is_meta


def take_changes(bits: Tensor) -> None:
    """Rewires by any copy that has changed."""
    if not (_can_be_watched(bits) and (copies := _watched.get(bits))):
        return
    for copy in list(copies):
        # Averaging may spoil a state dict's copy. The bits then tell whether the wirings differed.
        if copy.has_changed() and (copy.array or is_permutation(copy.indices)):
            rewire(bits, copy.indices.round().long())
        if copy.array and copy.array() is None:
            copies.remove(copy)


def rewire(bits: Tensor, indices: Tensor) -> None:
    write(bits, indices)
    update_state_dicts(bits, indices)


def update_state_dicts(bits: Tensor, indices: Tensor) -> None:
    """As their other tensors do, the indices in them follow the layer."""
    for copy in _watched.get(bits, ()):
        if not copy.array:
            copy.indices.copy_(indices)
            copy.has_changed()


def for_attribute(bits: Tensor) -> Tensor:
    if not _can_be_watched(bits):
        return decode(bits)
    take_changes(bits)
    with torch.inference_mode(False):
        indices = decode(bits)
    return Connectome.of(bits, indices, indices)


def for_state_dict(bits: Tensor) -> Tensor:
    """As floats, which a loop that averages a state dict can take. Apple's GPUs lack float64."""
    take_changes(bits)
    with torch.inference_mode(False):
        indices = decode(bits).to(torch.float32 if bits.is_mps else torch.float64)
    if not _can_be_watched(bits):
        return indices
    copies = _watched.setdefault(bits, [])
    if all(copy.array for copy in copies):
        copies.append(_Watched(indices))
    update_state_dicts(bits, indices)
    return next(copy.indices for copy in copies if not copy.array)
