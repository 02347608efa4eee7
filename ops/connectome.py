"""Making and checking connectomes: the permutations that wire maps to pooling units."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .errors import LayerError

NOT_A_PERMUTATION = (
    "The connectome is not a permutation: it must hold each map's index, from 0 up, exactly once. "
    "torch.randperm makes one."
)

_INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_ANY_VERSION = -1
_checked_versions = WeakTensorKeyDictionary()
_permanent = WeakTensorKeyDictionary()


def make_connectome(kind: str | Tensor, maps: int, seed: int | None) -> Tensor:
    """Drawn on the CPU, so that a seed gives the same wiring on every device."""
    if isinstance(kind, Tensor):
        require_indices(kind, maps)
        require_permutation(kind)
        return kind.to("cpu", torch.int64, copy=True)
    if kind == "identity":
        return torch.arange(maps, device="cpu")
    if kind == "random":
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        return torch.randperm(maps, generator=generator, device="cpu")
    raise LayerError(f"connectome must be 'random', 'identity' or a tensor, got {kind!r}.")


def nptn_connectome(in_channels: int, out_channels: int, G: int) -> Tensor:
    """Unit (o, i) pools the G filters that input i has for output o."""
    maps = torch.arange(in_channels * out_channels * G, device="cpu")
    return maps.view(in_channels, out_channels, G).transpose(0, 1).flatten()


def require_indices(connectome: Tensor, maps: int) -> None:
    if connectome.dtype not in _INDEX_TYPES or connectome.shape != (maps,):
        raise LayerError(
            f"The connectome must be a permutation of the maps: integers of shape ({maps},). "
            f"Got {connectome.dtype} of shape {tuple(connectome.shape)}."
        )


def require_permutation(connectome: Tensor) -> None:
    """Reading a GPU tensor stalls the host, so it is checked there only when new or changed."""
    if connectome.is_meta:
        return
    if not connectome.is_cpu:
        version = 0 if connectome.is_inference() else connectome._version
        if _checked_versions.get(connectome) in (version, _ANY_VERSION):
            return
        if connectome.is_cuda and torch.cuda.is_current_stream_capturing():
            return
    if not torch.equal(
        connectome.cpu().long().sort().values, torch.arange(len(connectome), device="cpu")
    ):
        raise LayerError(NOT_A_PERMUTATION)
    if not connectome.is_cpu:
        _checked_versions[connectome] = _ANY_VERSION if connectome in _permanent else version


def mark_permanent(connectome: Tensor) -> None:
    """One check will do for a layer's buffer on a GPU, though DDP rewrites it at every step."""
    if not connectome.is_cpu:
        _permanent[connectome] = True
