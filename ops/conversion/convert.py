"""Puts PRC layers in place of a model's convolutions."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from .initial_weights import match_statistics
from .report import ConversionReport, Size, count_parameters

Selection = str | Sequence[str] | Callable[[str, nn.Module], bool]

# The key, in a layer's state dict, of what its shapes do not show: CMP, and 1 for a user's class.
RECORD = "conversion"

_DEFAULT_G, _DEFAULT_CMP = 8, 2
_MOST_NAMED = 5  # layers, in a warning
_TRANSPOSED = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
_LAYER_OF_RANK: dict[int, Callable[..., PRCConv]] = {1: PRCConv1d, 2: PRCConv2d, 3: PRCConv3d}


def convert(
    model: nn.Module,
    *,
    G: int | Mapping[str, int] = _DEFAULT_G,
    CMP: int | Mapping[str, int] = _DEFAULT_CMP,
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
            `{"layer4.*": 4, "*": 8}` gives it by pattern: the first match wins.
        CMP: Maps per max-pooling unit, given in the same way.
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
        calibration: Batches, such as a DataLoader gives: tensors, tuples or dicts. The new layers
            are set to imitate the old ones on them. With `None` they are random, with the old
            ones' gain and bias.
        layer: A subclass of `PRCConv2d`, or a `functools.partial` of one, for the new layers. One
            of `PRCConv1d` or `PRCConv3d` converts convolutions of that rank.
    """
    G_of, CMP_of = _by_layer(model, "G", G, _DEFAULT_G), _by_layer(model, "CMP", CMP, _DEFAULT_CMP)
    if scope not in ("dense", "all"):
        raise LayerError(f"scope must be 'dense' or 'all', got {scope!r}.")
    if calibration is not None and mix == "mean":
        raise LayerError("A mean cannot imitate a convolution. Calibrate with mix='conv'.")
    report = ConversionReport(count_parameters(model))
    ranks = set(_LAYER_OF_RANK) if layer is None else {_rank_of(layer)}
    convolutions, attached = _choose(model, include, exclude, scope, report, ranks)

    shared = {"mix": mix, "pooling_net": pooling_net, "connectome": connectome, "backend": backend}
    arguments: dict[str, dict[str, Any]] = {}
    for number, name in enumerate(convolutions):
        own_seed = None if seed is None else seed + number
        arguments[name] = shared | {"G": G_of[name], "CMP": CMP_of[name], "seed": own_seed}
    start = match_statistics if calibration is None else None
    converted, layers, remarks = replace_layers(model, arguments, layer, start)
    if calibration is not None:
        for name, remark in calibrate(converted, model, layers, calibration, verbose).items():
            remarks[name].append(remark)

    for name, new in layers.items():
        report.replaced[name] = "; ".join([_describe(convolutions[name], new), *remarks[name]])
        report.sizes[name] = Size.of(convolutions[name]), Size.of(new)
    report.parameters_after = count_parameters(converted)
    vars(converted)["conversion_report"] = report
    if verbose:
        print(report)
    _warn_of_surprises(report, attached, convolutions if calibration is None else {})
    return converted


def replace_layers(
    model: nn.Module,
    arguments: dict[str, dict[str, Any]],
    layer: Callable[..., PRCConv] | None,
    start: Callable[[PRCConv, Convolution], None] | None = None,
) -> tuple[nn.Module, dict[str, PRCConv], dict[str, list[str]]]:
    """A copy of the model, and by name its new layers and the remarks on them."""
    convolutions: dict[str, Any] = {name: model.get_submodule(name) for name in arguments}
    layers = {}
    for name, conv in convolutions.items():
        make_layer = layer or _LAYER_OF_RANK[len(conv.kernel_size)]
        layers[name] = _layer_for(make_layer, conv, **arguments[name])
        if start is not None:
            start(layers[name], conv)
    # The copy then has the new layer wherever the model refers to the old one.
    memo: dict[int, Any] = {id(convolutions[name]): new for name, new in layers.items()}
    converted = attachments.copy_of(model, memo)
    remarks = {}
    for name, new in layers.items():
        remarks[name] = attachments.carry_over(convolutions[name], new, memo)
        if new.mix is None or layer is not None:
            new.register_state_dict_post_hook(add_record)
            new.register_load_state_dict_pre_hook(drop_record)
    return converted, layers, remarks


def add_record(layer: PRCConv, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix + "connectome" in state:  # else a tracer wants the layer's very tensors
        has_own_class = type(layer) not in _LAYER_OF_RANK.values()
        state[prefix + RECORD] = layer.connectome_bits.new_tensor([layer.CMP, has_own_class])


def drop_record(layer: PRCConv, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state.pop(prefix + RECORD, None)


def _warn_of_surprises(
    report: ConversionReport, attached: list[str], uncalibrated: dict[str, Convolution]
) -> None:
    left = [f"{name} ({report.left[name]})" for name in attached]
    frozen = [name for name, conv in uncalibrated.items() if not conv.weight.requires_grad]
    for names, message in (
        (report.grown(), "These layers have more parameters now: {}. Lower G, or exclude them."),
        (left, "These convolutions were left for what is attached to them: {}."),
        (
            frozen,
            "These layers are random and, like the old ones, frozen: {}. Call requires_grad_() "
            "on them, or give `calibration`.",
        ),
    ):
        if names:
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            warnings.warn(message.format(", ".join(names[:_MOST_NAMED]) + more), stacklevel=3)


def _by_layer(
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


def _choose(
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
