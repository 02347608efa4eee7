"""Reads the user's calibration batches, as often as need be."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import LayerError


@contextmanager
def repeatable(batches: Iterable[Any], like: Tensor) -> Iterator[Callable[[], Iterator[Tensor]]]:
    """Gives a function that starts a pass over the inputs. An iterator's are kept on disk."""
    if isinstance(batches, Tensor) or not hasattr(batches, "__iter__"):
        raise LayerError(
            f"calibration must be an iterable of batches, got a {type(batches).__name__}. "
            "Use a DataLoader, or images.split(32)."
        )

    def for_the_model(x: Tensor) -> Tensor:
        """A copy, since a model may change its input in place."""
        return x.to(like.device, like.dtype if x.is_floating_point() else x.dtype, copy=True)

    if not isinstance(batches, Iterator):
        yield lambda: map(for_the_model, _one_pass(batches))
        return
    with tempfile.TemporaryDirectory(prefix="prcn-calibration-") as folder:
        files = []
        for number, x in enumerate(_one_pass(batches)):
            files.append(Path(folder, f"{number}.pt"))
            torch.save(x.clone(), files[-1])  # a view would save all of its base
        yield lambda: (for_the_model(torch.load(file)) for file in files)


def _one_pass(batches: Iterable[Any]) -> Iterator[Tensor]:
    samples = 0
    for batch in batches:
        x = input_of(batch)
        if not x.isfinite().all():
            raise LayerError("A calibration batch holds NaN or infinity. Leave that one out.")
        samples += len(x)
        yield x
    if samples == 0:
        raise LayerError(
            "calibration gave no inputs. Pass at least one batch. If yours can be read only once, "
            "pass iter(batches)."
        )


def input_of(batch: Any) -> Tensor:
    x = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(x, Tensor):
        raise LayerError(
            "Each calibration batch must be a tensor, or an (input, label) pair that starts with "
            f"one. Got a {type(x).__name__}."
        )
    return x.detach().as_subclass(Tensor)
