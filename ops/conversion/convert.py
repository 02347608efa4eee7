"""Puts PRC layers in place of a model's convolutions."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import LayerError
from ..layers import PRCConv, PRCConv1d, PRCConv2d, PRCConv3d
from ..shapes import positive
from . import attachments
from .attachments import Convolution
from .calibration import calibrate

Selection = str | Sequence[str] | Callable[[str, nn.Module], bool]

_TRANSPOSED = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
_LAYER_OF_RANK: dict[int, Callable[..., PRCConv]] = {1: PRCConv1d, 2: PRCConv2d, 3: PRCConv3d}


@dataclass
class ConversionReport:
    """By layer name: what each replaced layer became, and why each other one was left."""

    parameters_before: int
    parameters_after: int = 0
    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"replaced  {name or '(model)'}: {new}" for name, new in self.replaced.items()]
        lines += [f"left      {name or '(model)'}: {why}" for name, why in self.left.items()]
        lines.append(f"parameters: {self.parameters_before:,} -> {self.parameters_after:,}")
        return "\n".join(lines)


def convert(
    model: nn.Module,
    *,
    G: int = 8,
    CMP: int = 2,
    include: Selection | None = None,
    exclude: Selection | None = None,
    mix: str = "conv",
    pooling_net: bool = False,
    connectome: str = "random",
    seed: int | None = None,
    backend: str = "auto",
    verbose: bool = True,
    scope: str = "dense",
    calibration: Iterable[Any] | None = None,
    layer: Callable[..., PRCConv] | None = None,
) -> nn.Module:
    """Returns a copy of `model` with PRC layers in place of its spatial convolutions.

    The copy's `conversion_report` says what was replaced, what was left and why.

    Args:
        model: Any module. It is not changed.
        G: Filters per input channel. A layer whose maps CMP would not divide gets the next G up.
        CMP: Maps per max-pooling unit.
        include: Replace only these: name patterns such as `"layer3.*"`, or a function of the name
            and the module.
        exclude: Leave these, given in the same way.
        mix: As in `PRCConv2d`. A layer whose sizes do not allow `"mean"` gets `"conv"`.
        pooling_net: As in `PRCConv2d`.
        connectome: `"random"` or `"identity"`.
        seed: Fixes the connectomes, each layer's differently.
        backend: As in `PRCConv2d`.
        verbose: Print the report, and show the progress of calibration.
        scope: `"dense"` takes ungrouped 2-D convolutions that pad with zeros. `"all"` also takes
            grouped, depthwise, 1-D and 3-D ones, and other padding modes.
        calibration: Input batches, or (input, label) pairs, such as a DataLoader gives. The new
            layers are set to imitate the old ones on them. `None` leaves the new layers untrained.
        layer: A subclass of `PRCConv2d`, or a `functools.partial` of one, for the new layers. One
            of `PRCConv1d` or `PRCConv3d` converts convolutions of that rank.
    """
    G, CMP = positive(G=G, CMP=CMP)
    if scope not in ("dense", "all"):
        raise LayerError(f"scope must be 'dense' or 'all', got {scope!r}.")
    if calibration is not None and mix == "mean":
        raise LayerError("A mean cannot imitate a convolution. Calibrate with mix='conv'.")
    layer_of_rank = _LAYER_OF_RANK if layer is None else {_rank_of(layer): layer}
    report = ConversionReport(_count_parameters(model))
    convolutions = _choose(model, include, exclude, scope, report, set(layer_of_rank))

    layers = {}
    for number, (name, conv) in enumerate(convolutions.items()):
        layers[name] = _layer_for(
            layer_of_rank[len(conv.kernel_size)],
            conv,
            G,
            CMP,
            mix,
            pooling_net=pooling_net,
            connectome=connectome,
            seed=None if seed is None else seed + number,
            backend=backend,
        )
    # The copy then has the new layer wherever the model refers to the old one.
    memo: dict[int, Any] = {id(convolutions[name]): new for name, new in layers.items()}
    converted = attachments.copy_of(model, memo)
    remarks = {
        name: attachments.carry_over(convolutions[name], new, memo) for name, new in layers.items()
    }
    if calibration is not None:
        for name, remark in calibrate(converted, model, layers, calibration, verbose).items():
            remarks[name].append(remark)

    for name, new in layers.items():
        report.replaced[name] = "; ".join([_describe(convolutions[name], new), *remarks[name]])
    report.parameters_after = _count_parameters(converted)
    vars(converted)["conversion_report"] = report
    if verbose:
        print(report)
    return converted


def _choose(
    model: nn.Module,
    include: Selection | None,
    exclude: Selection | None,
    scope: str,
    report: ConversionReport,
    ranks: set[int],
) -> dict[str, Convolution]:
    """The convolutions to replace, by name. The others go into the report."""
    found: dict[str, nn.Module] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Convolution | _TRANSPOSED)
    }
    included = set(found) if include is None else _select(found, include)
    excluded = set() if exclude is None else _select(found, exclude)
    tied = attachments.tied_parameters(model)
    chosen = {}
    for name, conv in found.items():
        if name not in included or name in excluded:
            report.left[name] = "not selected"
        elif not isinstance(conv, Convolution):
            report.left[name] = f"{type(conv).__name__} has no PRC form"
        elif reason := _why_left(conv, scope, tied):
            report.left[name] = reason
        elif len(conv.kernel_size) not in ranks:
            report.left[name] = f"{len(conv.kernel_size)}-D, which the given layer is not"
        else:
            chosen[name] = conv
    return chosen


def _rank_of(layer: Callable[..., PRCConv]) -> int:
    """A function that makes layers is taken to make them for images."""
    return getattr(getattr(layer, "func", layer), "rank", 2)


def _is_depthwise(conv: Convolution) -> bool:
    return conv.groups == conv.in_channels > 1


def _layer_for(
    make_layer: Callable[..., PRCConv],
    conv: Convolution,
    G: int,
    CMP: int,
    mix: str,
    **options: Any,
) -> PRCConv:
    if _is_depthwise(conv):  # its groups have nothing to wire, and a 1×1 mix would dwarf it
        groups, mix = 1, "mean"
        step = CMP * conv.out_channels // conv.in_channels
    else:
        groups = conv.groups
        step = CMP // math.gcd(conv.in_channels // groups, CMP)
    G = math.ceil(G / step) * step
    if mix == "mean" and conv.in_channels * G // CMP % conv.out_channels:
        mix = "conv"
    layer = make_layer(
        conv.in_channels,
        conv.out_channels,
        conv.weight.shape[2:],
        stride=conv.stride,
        padding=conv.padding,
        dilation=conv.dilation,
        bias=conv.bias is not None,
        G=G,
        CMP=CMP,
        groups=groups,
        padding_mode=conv.padding_mode,
        mix=mix,
        device=conv.weight.device,
        dtype=conv.weight.dtype,
        **options,
    )
    return layer.to(conv.weight.device, conv.weight.dtype)  # with what a subclass has added


def _describe(conv: Convolution, layer: PRCConv) -> str:
    mix = "mean" if layer.mix is None else "conv"
    text = f"{layer.in_channels} -> {layer.out_channels}, G={layer.G}, CMP={layer.CMP}, mix={mix}"
    if layer.groups > 1:
        text += f", groups={layer.groups}"
    if _is_depthwise(conv):
        text += "; was depthwise, and is now ungrouped with the mean"
    return text


def _count_parameters(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters() if not torch.nn.parameter.is_lazy(p))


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
        return "grouped (depthwise)" if _is_depthwise(conv) else "grouped"
    if conv.padding_mode != "zeros":
        return f"pads by '{conv.padding_mode}'"
    return None
