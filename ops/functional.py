"""The two operations. They check their arguments, then hand over to a back end."""

from typing import Any

import torch
from torch import Tensor

from . import backends, conv_operator, pool_operator, reference, tracing
from .connectome import require_indices, require_permutation
from .errors import LayerError
from .registration import can_skip_dispatcher
from .shapes import (
    ConvShape,
    Geometry,
    Size,
    Size2d,
    conv_shape,
    geometry_of,
    output_count,
    require_fit,
)

_AXES = {1: "L", 2: "H, W", 3: "D, H, W"}
_KERNEL_AXES = {1: "k", 2: "kh, kw", 3: "kd, kh, kw"}
_MOST_CHECKED_SHAPES = 1024
_checked_shapes: dict[tuple[Any, ...], ConvShape] = {}


def connectome_pool(
    x: Tensor,
    connectome: Tensor,
    pool_size: int,
    out_channels: int | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Max-pools across channels, over the groups that a connectome fixes.

    Unit `u` is the maximum of `x[:, connectome[u·pool_size : (u+1)·pool_size]]`. The first of a
    tie wins and takes the whole gradient; NaN propagates. Each output is the mean of an equal run
    of consecutive units.

    Args:
        x: Maps, `(N, M, H, W)` or `(M, H, W)`.
        connectome: A permutation of `range(M)`.
        pool_size: Maps per unit, the paper's CMP.
        out_channels: Channels of the result. `None` keeps every unit.
        backend: `auto`, `reference`, `cpu` or `cuda`.
    """
    return pool_maps(x, connectome, pool_size, out_channels, backend)


def connectome_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    connectome: Tensor,
    pool_size: int,
    out_channels: int | None = None,
    stride: Size2d = 1,
    padding: Size2d | str = 0,
    dilation: Size2d = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """A depthwise convolution followed by `connectome_pool`, without storing the maps between.

    Map `f` is input channel `f // F` convolved with `weight[f]`, plus `bias[f]`.

    Args:
        x: Images, `(N, C, H, W)` or `(C, H, W)`.
        weight: Filters, `(C·F, 1, kh, kw)`.
        bias: `(C·F,)`, or `None`.
        connectome: A permutation of `range(C·F)`.
        pool_size: Maps per unit, the paper's CMP.
        out_channels: Channels of the result. `None` keeps every unit.
        stride: As in `torch.nn.functional.conv2d`.
        padding: Likewise, `"same"` and `"valid"` included.
        dilation: Likewise.
        backend: `auto`, `reference`, `cpu` or `cuda`.
    """
    return connectome_conv(
        2, x, weight, bias, connectome, pool_size, out_channels, stride, padding, dilation, backend
    )


@torch.fx.wrap  # one node of a torch.fx graph, which chooses its back end when it runs
def pool_maps(
    x: Tensor, connectome: Tensor, pool_size: int, out_channels: int | None, backend: str
) -> Tensor:
    if x.dim() == 3:
        return pool_maps(x[None], connectome, pool_size, out_channels, backend)[0]
    outputs = _check_pool(x, connectome, pool_size, out_channels)
    chosen = backends.choose(backend, x.device.type, x.dtype, int(pool_size))
    return _pool(x, connectome, pool_size, outputs, chosen, backends.may_fall_back(backend))


@torch.fx.wrap
def connectome_conv(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    connectome: Tensor,
    pool_size: int,
    out_channels: int | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    backend: str,
) -> Tensor:
    """`connectome_conv2d` over `rank` spatial axes: 1, 2 or 3."""
    is_batched = x.dim() != rank + 1
    if not is_batched:
        x = x[None]
    if torch._C._is_any_autocast_enabled():
        x, weight = autocast(x), autocast(weight)
        bias = None if bias is None else autocast(bias)
    if rank == 2 and is_batched and can_skip_dispatcher(x, weight, bias, connectome):
        sizes = pool_size, out_channels, stride, padding, dilation
        if (direct := _run_directly(x, weight, bias, connectome, sizes, backend)) is not None:
            return direct
    channels, outputs, geometry = _check_conv(
        rank, x, weight, bias, connectome, pool_size, out_channels, stride, padding, dilation
    )
    if rank == 1:  # a signal is an image of one row
        x, weight, geometry = x.unsqueeze(2), weight.unsqueeze(2), geometry.as_one_row()

    chosen = backends.choose(backend, x.device.type, x.dtype, int(pool_size))
    may_fall_back = backends.may_fall_back(backend)
    if _fuses(chosen, x, weight, pool_size, outputs, geometry):
        out, _ = conv_operator.forward(
            x,
            weight,
            bias,
            _as_indices(connectome, x),
            pool_size,
            outputs,
            geometry.stride,
            geometry.sides,
            geometry.dilation,
            chosen,
            is_channels_last(x),
            _needs_gradient(x, weight, bias),
            may_fall_back,
        )
    else:
        maps = reference.depthwise(x, weight, bias, channels, *geometry)
        out = _pool(maps, connectome, pool_size, outputs, chosen, may_fall_back)
    result: Tensor = out.squeeze(2) if rank == 1 else out
    return result if is_batched else result[0]


def _run_directly(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    connectome: Tensor,
    sizes: tuple[Any, ...],
    backend: str,
) -> Tensor | None:
    """The usual call, with as little Python as it can have. `None` if no fused kernel takes it."""
    dtype, device = x.dtype, x.device
    all_that_is_checked = (
        sizes,
        (x.shape, dtype, device),
        (weight.shape, weight.dtype, weight.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        (connectome.shape, connectome.dtype),
    )
    try:
        shape = _checked_shapes.get(all_that_is_checked)
    except TypeError:  # a size is a list or an array
        return None
    if shape is None:
        _, outputs, geometry = _check_conv(2, x, weight, bias, connectome, *sizes)
        shape = conv_shape(x, weight, int(sizes[0]), int(outputs), *geometry)
        if len(_checked_shapes) >= _MOST_CHECKED_SHAPES:
            _checked_shapes.clear()
        _checked_shapes[all_that_is_checked] = shape

    chosen = backends.choose(backend, device.type, dtype, shape.pool_size)
    if chosen == "reference" or not backends.FUSED[chosen].fuses(shape):
        return None
    may_fall_back = backends.may_fall_back(backend)
    settings = conv_operator.Settings(shape, chosen, is_channels_last(x), may_fall_back)
    indices, needs_gradient = _as_indices(connectome, x), _needs_gradient(x, weight, bias)
    return conv_operator.run_directly(settings, x, weight, bias, indices, needs_gradient)


def _fuses(
    backend: str, x: Tensor, weight: Tensor, pool_size: int, outputs: int, geometry: Geometry
) -> bool:
    if backend == "reference" or x.dim() != 4:
        return False
    return backends.FUSED[backend].fuses(conv_shape(x, weight, pool_size, outputs, *geometry))


def _pool(
    maps: Tensor,
    connectome: Tensor,
    pool_size: int,
    outputs: int,
    backend: str,
    may_fall_back: bool,
) -> Tensor:
    if backend == "reference":
        if tracing.can_read(connectome):
            require_permutation(connectome)
        return reference.pool(maps, _as_indices(connectome, maps), pool_size, outputs)
    out: Tensor
    if maps.dim() == 5:  # pooling treats each pixel alone, so a volume is one tall image
        out = _pool(maps.flatten(2, 3), connectome, pool_size, outputs, backend, may_fall_back)
        return out.unflatten(2, maps.shape[2:4])
    indices, keep_winners = _as_indices(connectome, maps), _needs_gradient(maps)
    out, _ = pool_operator.forward(
        maps, indices, pool_size, outputs, backend, keep_winners, may_fall_back
    )
    return out


def autocast(tensor: Tensor) -> Tensor:
    """The cast that autocast gives a convolution's arguments."""
    device = tensor.device.type
    is_eligible = device != "meta" and tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_eligible and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def is_channels_last(x: Tensor) -> bool:
    return bool(x.stride(1) == 1 and x.shape[2] * x.shape[3] > 1)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _as_indices(connectome: Tensor, x: Tensor) -> Tensor:
    # A trace would record the device of a move, though there is nothing to move.
    if connectome.dtype != torch.int64 or connectome.device != x.device:
        connectome = connectome.to(x.device, torch.int64)
    return connectome.contiguous()


@tracing.untraced
def _check_pool(x: Tensor, connectome: Tensor, pool_size: int, out_channels: int | None) -> int:
    """Returns the number of outputs."""
    _require_input(x, 2)
    outputs = output_count(x.shape[1], pool_size, out_channels)
    require_indices(connectome, x.shape[1])
    return outputs


@tracing.untraced
def _check_conv(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    connectome: Tensor,
    pool_size: int,
    out_channels: int | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
) -> tuple[int, int, Geometry]:
    """Returns the numbers of input and output channels, and the settings for each axis."""
    _require_input(x, rank)
    _require_filters(x, weight, bias, rank)
    maps, _, *kernel = weight.shape
    _, channels, *size = x.shape
    outputs = output_count(maps, pool_size, out_channels)
    require_indices(connectome, maps)
    geometry = geometry_of(kernel, stride, padding, dilation)
    require_fit(size, kernel, geometry.sides, geometry.dilation)
    return channels, outputs, geometry


def _require_input(x: Tensor, rank: int) -> None:
    if x.dim() != rank + 2 or not x.is_floating_point() or any(n == 0 for n in x.shape[1:]):
        axes = _AXES[rank]
        raise LayerError(
            f"The input must be floating-point, of shape (N, C, {axes}) or (C, {axes}), with at "
            f"least one channel and pixel. Got {x.dtype} of shape {tuple(x.shape)}."
        )


def _require_filters(x: Tensor, weight: Tensor, bias: Tensor | None, rank: int) -> None:
    channels, shape = x.shape[1], weight.shape
    if len(shape) != rank + 2 or shape[1] != 1 or shape[0] % channels or not weight.numel():
        raise LayerError(
            f"For {channels} input channels the weight must have shape "
            f"({channels}·F, 1, {_KERNEL_AXES[rank]}). Got {tuple(shape)}."
        )
    if bias is not None and bias.shape != (shape[0],):
        raise LayerError(f"The bias must have shape ({shape[0]},). Got {tuple(bias.shape)}.")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and (tensor.dtype != x.dtype or tensor.device != x.device):
            raise LayerError(
                f"The input is {x.dtype} on {x.device}, but the {name} is {tensor.dtype} on "
                f"{tensor.device}. Convert one of them with .to()."
            )
