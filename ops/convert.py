"""Puts PRC layers in place of a model's convolutions."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
from torch import nn

from .errors import LayerError
from .layers import PRCConv2d
from .shapes import require_positive
from .thin_conv import ThinConv2d

Selection = str | Sequence[str] | Callable[[str, nn.Module], bool]
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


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
) -> nn.Module:
    """Returns a copy of `model` with untrained PRC layers in place of its spatial convolutions.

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
        verbose: Print the report.
    """
    require_positive(G=G, CMP=CMP)
    report = ConversionReport(_count_parameters(model))
    model = copy.deepcopy(model)
    convolutions: dict[str, nn.Module] = {
        n: m for n, m in model.named_modules() if isinstance(m, _CONVOLUTIONS)
    }
    included = set(convolutions) if include is None else _select(convolutions, include)
    excluded = set() if exclude is None else _select(convolutions, exclude)

    replacements: dict[nn.Module, nn.Module] = {}
    for name, conv in convolutions.items():
        reason = "not selected" if name not in included - excluded else _why_left(conv)
        if reason:
            report.left[name] = reason
            continue
        assert isinstance(conv, nn.Conv2d)
        step = CMP // math.gcd(conv.in_channels, CMP)
        filters = math.ceil(G / step) * step
        divides = conv.in_channels * filters // CMP % conv.out_channels == 0
        layer_mix = "conv" if mix == "mean" and not divides else mix
        replacements[conv] = PRCConv2d(
            conv.in_channels,
            conv.out_channels,
            conv.kernel_size,
            conv.stride,
            conv.padding,
            conv.dilation,
            conv.bias is not None,
            G=filters,
            CMP=CMP,
            mix=layer_mix,
            pooling_net=pooling_net,
            connectome=connectome,
            seed=None if seed is None else seed + len(replacements),
            backend=backend,
            device=conv.weight.device,
            dtype=conv.weight.dtype,
        ).train(conv.training)
        report.replaced[name] = (
            f"{conv.in_channels} -> {conv.out_channels}, G={filters}, CMP={CMP}, mix={layer_mix}"
        )

    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and module in replacements:  # a shared layer stays shared
            model.set_submodule(name, replacements[module])
    model = replacements.get(model, model)
    report.parameters_after = _count_parameters(model)
    vars(model)["conversion_report"] = report
    if verbose:
        print(report)
    return model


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


def _why_left(conv: nn.Module) -> str | None:
    if not isinstance(conv, nn.Conv2d):
        return f"{type(conv).__name__} has no PRC form"
    if conv.kernel_size == (1, 1):
        return "1x1, not spatial"
    if torch.nn.parameter.is_lazy(conv.weight):
        return "lazy: run the model once first"
    if type(conv).forward not in (nn.Conv2d.forward, ThinConv2d.forward):
        return f"{type(conv).__name__} has a forward of its own"
    if conv.groups > 1:
        return "grouped: a PRC layer would mix its groups"
    if conv.padding_mode != "zeros":
        return f"pads by '{conv.padding_mode}', and PRC layers pad with zeros"
    return None
