"""Which convolutions `convert` replaces, and with which sizes."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from ..errors import LayerError
from ..shapes import positive
from . import attachments
from .attachments import Convolution
from .report import ConversionReport

Selection = str | Sequence[str] | Callable[[str, nn.Module], bool]

_TRANSPOSED = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d


def by_layer(
    model: nn.Module, argument: str, value: int | Mapping[str, int], default: int
) -> dict[str, int]:
    found = _convolutions_of(model)
    if not isinstance(value, Mapping):
        return dict.fromkeys(found, *positive(**{argument: value}))
    by_layer = dict.fromkeys(found, default)
    for pattern in reversed(list(value)):
        by_layer |= dict.fromkeys(_select(found, pattern), *positive(**{argument: value[pattern]}))
    return by_layer


def _convolutions_of(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Convolution | _TRANSPOSED)
    }


def choose(
    model: nn.Module,
    include: Selection | None,
    exclude: Selection | None,
    scope: str,
    report: ConversionReport,
    ranks: set[int],
) -> tuple[dict[str, Convolution], list[str]]:
    """Those to replace, and those left for an attachment. All that are left go into the report."""
    found = _convolutions_of(model)
    included = set(found) if include is None else _select(found, include)
    excluded = set() if exclude is None else _select(found, exclude)
    tied = attachments.tied_parameters(model)
    chosen, attached = {}, []
    for name, conv in found.items():
        if name not in included or name in excluded:
            report.left[name] = "not selected"
        elif not isinstance(conv, Convolution):
            report.left[name] = f"{type(conv).__name__} has no PRC form"
        elif reason := _why_left(conv, scope, tied):
            report.left[name] = reason
            if reason == attachments.why_irreplaceable(conv, tied):
                attached.append(name)
        elif len(conv.kernel_size) not in ranks:
            report.left[name] = f"{len(conv.kernel_size)}-D, which the given layer is not"
        else:
            chosen[name] = conv
    return chosen, attached


def is_depthwise(conv: Convolution) -> bool:
    return conv.groups == conv.in_channels > 1


def _select(layers: dict[str, nn.Module], selection: Selection) -> set[str]:
    if callable(selection):
        return {name for name, layer in layers.items() if selection(name, layer)}
    chosen = set()
    for pattern in [selection] if isinstance(selection, str) else selection:
        matches = {n for n in layers if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not matches:
            raise LayerError(f"{pattern!r} matches no convolution. They are: {', '.join(layers)}.")
        chosen |= matches
    return chosen


def _why_left(conv: Convolution, scope: str, tied: set[Tensor]) -> str | None:
    if set(conv.kernel_size) == {1}:
        return "1x1, not spatial"
    if any(torch.nn.parameter.is_lazy(parameter) for parameter in conv.parameters()):
        return "lazy: run the model once first"
    if reason := attachments.why_irreplaceable(conv, tied):
        return reason
    if scope == "dense" and (form := _unusual_form(conv)):
        return f'{form}; scope="all" converts it'
    return None


def _unusual_form(conv: Convolution) -> str | None:
    if not isinstance(conv, nn.Conv2d):
        return f"{len(conv.kernel_size)}-D"
    if conv.groups > 1:
        return "grouped (depthwise)" if is_depthwise(conv) else "grouped"
    if conv.padding_mode != "zeros":
        return f"pads by '{conv.padding_mode}'"
    return None
