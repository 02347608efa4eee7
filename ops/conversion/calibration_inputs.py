"""Reads the user's calibration batches, as often as need be, and finds the inputs in them."""

import inspect
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import LayerError

Call = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments of one forward pass

_LABELS = ("label", "labels", "target", "targets")
_TAKES_A_DICT = "batch|data|sample|[Dd]ict|Mapping"  # in the name or the type of an argument


def run(model: nn.Module, call: Call) -> None:
    """On a copy, since a model may change its input in place."""
    arguments, keywords = _map_tensors(Tensor.clone, call)
    model(*arguments, **keywords)


@contextmanager
def repeatable(
    batches: Iterable[Any], like: Tensor, model: nn.Module
) -> Iterator[Callable[[], Iterator[Call]]]:
    """Gives a function that starts a pass over the inputs. An iterator's are kept on disk."""
    if isinstance(batches, Tensor | Mapping) or not hasattr(batches, "__iter__"):
        raise LayerError(
            f"calibration must be an iterable of batches, got a {type(batches).__name__}. "
            "Use a DataLoader, a list of batches, or images.split(32)."
        )

    def moved(x: Tensor) -> Tensor:
        return x.to(like.device, like.dtype if x.is_floating_point() else x.dtype)

    if not isinstance(batches, Iterator):
        yield lambda: (_map_tensors(moved, call) for call in _one_pass(batches, model))
        return
    with tempfile.TemporaryDirectory(prefix="prcn-calibration-") as folder:
        files = []
        for number, call in enumerate(_one_pass(batches, model)):
            files.append(Path(folder, f"{number}.pt"))
            torch.save(_map_tensors(Tensor.clone, call), files[-1])  # a view saves all its base
        yield lambda: (_map_tensors(moved, torch.load(file, weights_only=False)) for file in files)


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _one_pass(batches: Iterable[Any], model: nn.Module) -> Iterator[Call]:
    sizes = []

    def checked(x: Tensor) -> Tensor:
        if not x.isfinite().all():
            raise LayerError("A calibration batch holds NaN or infinity. Leave that one out.")
        sizes.append(x.numel())
        return x.detach().as_subclass(Tensor)

    signature = inspect.signature(model.forward)
    for batch in batches:
        count = len(sizes)
        call = _map_tensors(checked, _call_for(signature, batch))
        if len(sizes) == count:
            raise LayerError(
                "Each calibration batch must be a tensor, or a tuple or dict that holds the "
                f"model's inputs. Got a {type(batch).__name__} with no tensor among them."
            )
        yield call
    if not any(sizes):
        raise LayerError(
            "calibration gave no inputs. Pass at least one batch. If yours can be read only once, "
            "pass iter(batches)."
        )


def _call_for(signature: inspect.Signature, batch: Any) -> Call:
    """A tuple gives the arguments that `forward` needs, in order. A dict gives them by name."""
    named = [p for p in signature.parameters.values() if "VAR" not in p.kind.name]
    needed = [parameter.name for parameter in named if parameter.default is parameter.empty]
    if isinstance(batch, tuple | list) and batch:
        first = batch[0]
        if isinstance(first, Mapping) or (isinstance(first, tuple | list) and len(needed) > 1):
            batch = first  # (inputs, label)

    call: Call
    if isinstance(batch, Mapping):
        inputs = {name: x for name, x in batch.items() if name in needed or name not in _LABELS}
        keywords = {p.name: inputs[p.name] for p in named if p.name in inputs}
        call = (), keywords if named else inputs
        if not keywords and named and re.search(_TAKES_A_DICT, str(named[0])):
            call = (batch,), {}
    else:
        call = tuple(batch[: len(needed) or 1]) if isinstance(batch, tuple | list) else (batch,), {}
    try:
        signature.bind(*call[0], **call[1])
    except TypeError as error:
        raise LayerError(
            f"A calibration batch does not fit the model's forward({', '.join(needed)}): {error}. "
            f"Got a {type(batch).__name__}. Give those inputs as a tuple, or by name in a dict."
        ) from error
    return call


def input_of(batch: Any) -> Tensor:
    """The images of a classifier's batch."""
    x = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(x, Tensor):
        raise LayerError(
            "Each calibration batch must be a tensor, or an (input, label) pair that starts with "
            f"one. Got a {type(x).__name__}."
        )
    return x.detach().as_subclass(Tensor)
