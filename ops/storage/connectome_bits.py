"""The form in which a layer stores its connectome, which weight averaging cannot spoil.

Row `j` holds bit `j` of each index as a float, and any value but zero counts as set. An average of
one wiring keeps its zeros, in any precision. An average of two has the bits of both, and that is
never a permutation, so it is refused.
"""

import ctypes
import functools
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ..backends import torch_internals, tracing
from ..backends.registration import define
from ..connectome import mark_permanent, require_permutation
from ..errors import LayerError

BITS_DTYPE = torch.float16

_last_read_on_cpu = WeakTensorKeyDictionary()  # bits -> (their bytes, their indices)
_checked_on_gpu = WeakTensorKeyDictionary()


def encode(indices: Tensor) -> Tensor:
    rows = max(1, (len(indices) - 1).bit_length())
    shifts = torch.arange(rows, device=indices.device).unsqueeze(1)
    return ((indices >> shifts) & 1).to(BITS_DTYPE)


def _place_values(rows: int, device: torch.device) -> Tensor:
    return 2 ** torch.arange(rows, device=device).unsqueeze(1)


@functools.cache
def _kept_place_values(rows: int, device: torch.device) -> Tensor:
    # A copy from the host is complete when it returns, so any stream may read it.
    return _place_values(rows, torch.device("cpu")).to(device)


def decode(bits: Tensor) -> Tensor:
    return (bits.bool() * _place_values(bits.shape[0], bits.device)).sum(0)


def write(bits: Tensor, indices: Tensor) -> None:
    bits.copy_(encode(indices))
    _checked_on_gpu.pop(bits, None)


def read(bits: Tensor) -> Tensor:
    """The indices, for one forward pass. The caller must not change them."""
    if tracing.is_plain_eager() and type(bits) is Tensor:
        return _read_on_cpu(bits) if bits.is_cpu else _read_eagerly_on_gpu(bits)
    if bits.is_cuda and _is_compiled_to_run():
        return _read_on_gpu_operator(bits)
    return decode(bits)


def content_of(tensor: Tensor) -> bytes:
    dense = tensor.contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def _read_on_cpu(bits: Tensor) -> Tensor:
    """Comparing is quicker than decoding. A version counter would miss writes through `.data`."""
    content = content_of(bits)
    last_content, indices = _last_read_on_cpu.get(bits, (None, None))
    if content != last_content:
        with torch.inference_mode(False):  # a later call may save them for its backward pass
            indices = decode(bits)
        _last_read_on_cpu[bits] = content, indices
    return indices


class KeptIndices:
    """While it is `active`, passes on a GPU reuse the indices of bits that have not changed.

    It is not the default, because a write through `.data` leaves a tensor's version as it was. The
    indices keep their address, so a CUDA graph may read them.
    """

    active: ClassVar["KeptIndices | None"] = None

    def __init__(self) -> None:
        self._entries = WeakTensorKeyDictionary()  # bits -> (their version, their indices)

    def refresh(self, trust_versions: bool = True) -> None:
        for bits, (version, indices) in list(self._entries.items()):
            if not trust_versions or version != torch_internals.version_of(bits):
                self._decode_again(bits, indices)

    def _decode_again(self, bits: Tensor, indices: Tensor) -> None:
        # DDP rewrites the same bits at each pass, while an earlier one may have saved the indices.
        torch.sum(_weighted(bits), 0, out=indices.data)
        self._entries[bits] = torch_internals.version_of(bits), _checked_once(bits, indices)

    def indices_of(self, bits: Tensor) -> Tensor | None:
        """`None` if they would have to be made during a capture, or could not be trained with."""
        indices: Tensor | None
        version, indices = self._entries.get(bits, (None, None))
        if version == torch_internals.version_of(bits):
            return indices
        if _is_capturing(bits) or torch.is_inference_mode_enabled() or bits.is_inference():
            return None
        if indices is None:
            indices = bits.new_empty(bits.shape[1], dtype=torch.int64)
        self._decode_again(bits, indices)
        return indices


def _is_capturing(bits: Tensor) -> bool:
    return bits.is_cuda and torch.cuda.is_current_stream_capturing()


def _weighted(bits: Tensor) -> Tensor:
    return bits.bool() * _kept_place_values(bits.shape[0], bits.device)


def _read_eagerly_on_gpu(bits: Tensor) -> Tensor:
    """With fewer launches. Nothing may be kept from a CUDA graph, which owns its memory."""
    if KeptIndices.active and (indices := KeptIndices.active.indices_of(bits)) is not None:
        return indices
    if _is_capturing(bits):
        return _read_on_gpu(bits)
    return _checked_once(bits, _weighted(bits).sum(0))


def _read_on_gpu(bits: Tensor) -> Tensor:
    return _checked_once(bits, decode(bits))


def _checked_once(bits: Tensor, indices: Tensor) -> Tensor:
    """A check stalls the host, so a buffer gets only one, though DDP rewrites it at every step."""
    if bits not in _checked_on_gpu:
        require_permutation(indices)
        _checked_on_gpu[bits] = True
    mark_permanent(indices)
    return indices


def _is_compiled_to_run() -> bool:
    return (
        torch.compiler.is_compiling()
        and not torch.compiler.is_exporting()
        and not torch_internals.are_functorch_transforms_active()
    )


# As an operator it runs at each call of a compiled graph, which then does not stall either.
_read_on_gpu_operator = define("read_connectome", _read_on_gpu, decode)


def is_permutation(indices: Tensor) -> bool:
    """But for the rounding errors of an average."""
    expected = torch.arange(indices.numel(), dtype=torch.float64)
    return torch.allclose(indices.cpu().double().flatten().sort().values, expected, atol=1e-3)


def from_indices_in_state(indices: Tensor) -> Tensor:
    """The bits of a state dict's `connectome`, which is a float if state dicts were averaged."""
    if indices.is_floating_point() and not indices.is_meta:
        if not torch.allclose(indices, indices.round(), rtol=1e-6, atol=0):
            raise LayerError(
                "The connectome is not a permutation: it holds fractions, as an average of "
                "different wirings does. Average only copies of one model."
            )
        indices = indices.round()
    require_permutation(indices.long())
    return encode(indices.long())


def leave_only_bits(state: dict[str, Any], prefix: str, present: Tensor) -> None:
    """A state dict may have a layer's wiring as bits, as indices or as both. One may be edited."""
    key = prefix + "connectome_bits"
    indices, bits = state.pop(prefix + "connectome", None), state.get(key)
    if indices is None:
        return
    if bits is None:
        # With its filters, our own copy is alone only if the bits were left out on purpose.
        if not (indices.dtype == torch.float64 and prefix + "weight" in state):
            state[key] = from_indices_in_state(indices)
    elif not indices.is_floating_point() and not indices.is_meta:
        state[key] = from_indices_in_state(indices)
    elif not indices.is_meta and is_permutation(indices):  # else a cast has spoilt them
        stored, given = decode(bits).cpu(), indices.round().long().cpu()
        own = given if present.is_meta else decode(present).cpu()
        if torch.equal(stored, own):
            state[key] = encode(given).to(bits.device)
        elif not torch.equal(given, stored) and not torch.equal(given, own):
            warnings.warn(
                f"'{key}' and '{prefix}connectome' differ, and the first is loaded. To load the "
                "second, give it as integers.",
                stacklevel=2,
            )


def with_connectome_bits(state: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """A state dict with each wiring under the keys and in the forms of `model`'s.

    `load_state_dict` takes any form. This is for code that matches keys and shapes first.
    """
    updated = dict(state)
    for name, bits in model.named_buffers(remove_duplicate=False):
        if name.rpartition(".")[2] == "connectome_bits":
            leave_only_bits(updated, name.removesuffix("connectome_bits"), bits)
            if name in updated:
                updated[name.removesuffix("_bits")] = decode(updated[name]).double()
    return updated
