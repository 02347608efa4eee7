"""Registers operators with `torch.library`."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from . import tracing
from .errors import BackendError

# A copy of this package under another name gets operators of its own, so both can be imported.
_PACKAGE = re.sub(r"\W", "_", __package__ or "")
NAMESPACE = "prcn" if __package__ == "prcn.ops" else f"prcn_{_PACKAGE}"
_library = torch.library.Library(NAMESPACE, "DEF")
_PLAIN_TYPES = Tensor, nn.Parameter


def define(name: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Lighter per call than `torch.library.custom_op`, which counts at batch 1."""
    schema = torch.library.infer_schema(kernel, mutates_args=())
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def differentiate(
    operator: Any, backward: Callable[..., Any], save: Callable[..., None], backward_operator: Any
) -> None:
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)
    torch.library.register_autograd(backward_operator, refuse_second_derivative, lib=_library)


def can_skip_dispatcher(*tensors: Tensor | None) -> bool:
    """True if torch's dispatcher would only pass the call on, at the cost of a small layer."""
    if not tracing.is_plain_eager() or torch.overrides.has_torch_function(tensors):
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        # The last two do not hold their values in their memory.
        if type(tensor) not in _PLAIN_TYPES or tensor.is_neg() or tensor._is_zerotensor():
            return False
    return True


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise BackendError(
        "The fused back ends have no second derivatives. Use backend='auto', which takes them "
        "from the reference, or backend='reference'."
    )


def one_per_argument(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """The gradients of an operator's first arguments, and `None` for each other one."""
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


def layout_of(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format
