"""The two operations. They check their arguments, then hand over to a back end."""

import torch
from torch import Tensor

from . import backends, conv_operator, pool_operator, reference
from .connectome import require_indices, require_permutation
from .errors import LayerError
from .shapes import Size2d, conv_shape, four_sides, output_count, pair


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
    if x.dim() == 3:
        return connectome_pool(x[None], connectome, pool_size, out_channels, backend=backend)[0]
    _require_images(x)
    outputs = output_count(x.shape[1], pool_size, out_channels)
    connectome = _as_indices(connectome, x.shape[1], x)
    backend = backends.choose(backend, x.device.type, x.dtype, int(pool_size))
    return _pool(x, connectome, pool_size, outputs, backend)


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
    if x.dim() == 3:
        settings = pool_size, out_channels, stride, padding, dilation
        return connectome_conv2d(x[None], weight, bias, connectome, *settings, backend=backend)[0]
    _require_images(x)
    x, weight, bias = autocast(x), autocast(weight), None if bias is None else autocast(bias)
    _require_filters(x, weight, bias)
    outputs = output_count(weight.shape[0], pool_size, out_channels)
    connectome = _as_indices(connectome, weight.shape[0], x)
    stride, dilation = pair("stride", stride), pair("dilation", dilation)
    sides = four_sides(padding, weight.shape[2:], stride, dilation)
    shape = conv_shape(x, weight, pool_size, outputs, stride, sides, dilation)

    backend = backends.choose(backend, x.device.type, x.dtype, int(pool_size))
    if backend == "reference" or not backends.FUSED[backend].fuses(shape):
        maps = reference.expand(x, weight, bias, shape)
        return _pool(maps, connectome, pool_size, outputs, backend)
    out: Tensor = conv_operator.forward(
        *(x, weight, bias, connectome, pool_size, outputs, stride, sides, dilation, backend),
        *(is_channels_last(x), _needs_gradient(x, weight, bias)),
    )[0]
    return out


def _pool(maps: Tensor, connectome: Tensor, pool_size: int, outputs: int, backend: str) -> Tensor:
    if backend == "reference":
        if not torch.compiler.is_compiling():  # a traced graph cannot branch on values
            require_permutation(connectome)
        return reference.pool(maps, connectome, pool_size, outputs)
    keep_winners = _needs_gradient(maps)
    out: Tensor
    out, _ = pool_operator.forward(maps, connectome, pool_size, outputs, backend, keep_winners)
    return out


def autocast(tensor: Tensor) -> Tensor:
    """The cast that autocast gives a convolution's arguments."""
    device = tensor.device.type
    if device == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device))


def is_channels_last(x: Tensor) -> bool:
    return bool(x.stride(1) == 1 and x.shape[2] * x.shape[3] > 1)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _as_indices(connectome: Tensor, maps: int, x: Tensor) -> Tensor:
    require_indices(connectome, maps)
    return connectome.to(x.device, torch.int64).contiguous()


def _require_images(x: Tensor) -> None:
    if x.dim() != 4 or not x.is_floating_point() or x.shape[1] * x.shape[2] * x.shape[3] == 0:
        raise LayerError(
            "The input must be floating-point, of shape (N, C, H, W) or (C, H, W), with at least "
            f"one channel and pixel. Got {x.dtype} of shape {tuple(x.shape)}."
        )


def _require_filters(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    channels = x.shape[1]
    if (
        weight.dim() != 4
        or weight.shape[1] != 1
        or weight.shape[0] % channels
        or not weight.numel()
    ):
        raise LayerError(
            f"For {channels} input channels the weight must have shape ({channels}·F, 1, kh, kw). "
            f"Got {tuple(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise LayerError(f"The bias must have shape ({len(weight)},). Got {tuple(bias.shape)}.")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and (tensor.dtype != x.dtype or tensor.device != x.device):
            raise LayerError(
                f"The input is {x.dtype} on {x.device}, but the {name} is {tensor.dtype} on "
                f"{tensor.device}. Convert one of them with .to()."
            )
