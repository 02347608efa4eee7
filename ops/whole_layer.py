"""A PRC layer with its mix and pooling network as one step of autograd, on the CPU kernels.

In a small network, the Python around each kernel takes as long as the kernel. So this shortcut
checks the sizes once for each shape, and passes plain memory from one kernel to the next.
It follows the rule of shortcuts.py, and gives the same values as the layer's parts.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import backends, cpu, reference, tracing
from .connectome_bits import BITS_DTYPE
from .cpu import build
from .cpu.binding import call_with_addresses, images, integers
from .errors import LayerError
from .shapes import ConvShape, conv_shape, geometry_of, output_count
from .shortcuts import (
    LIBRARY,
    backward_needs_torch,
    can_bypass,
    channels_last,
    is_plain,
    is_plain_call,
    kernels_are_wanted,
    require_same_shapes,
)
from .thin_conv import PoolingNetwork, ThinConv2d, pointwise_kernel_suits

# The parameters come in threes: a weight, its bias, and the slope of a PReLU before it. The first
# three are the filters'. Each later three are a *stage*: a 1×1 convolution.
Parameters = tuple[Tensor | None, ...]


class _Stage(NamedTuple):
    sizes: bytes
    input_bytes: int


class _Plan(NamedTuple):
    shape: ConvShape
    parameter_shapes: tuple[torch.Size | None, ...]
    conv_sizes: bytes
    bits_sizes: bytes
    units_layout: bytes  # an `Images` struct without its address
    stages: tuple[_Stage, ...]
    out_shape: tuple[int, int, int, int]
    index_bytes: int
    winner_bytes: int


def try_shortcut(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """The output of a `PRCConv2d`, or `None` if its parts must run one by one."""
    if not is_plain_call(x) or layer.backend != "auto" or layer.padding_mode != "zeros":
        return None
    if not kernels_are_wanted(layer.backend):
        return None
    stages = _stage_parameters(layer._modules)
    bits = layer._buffers.get("connectome_bits")
    if not stages or type(bits) is not Tensor or not backends.may_fall_back("auto"):
        return None
    if bits.dtype is not BITS_DTYPE or not bits.is_cpu or not bits.is_contiguous():
        return None
    parameters = (weight, bias, None, *stages)
    shapes: list[torch.Size | None] = []
    for tensor in parameters:
        if tensor is not None and not (is_plain(tensor) and tensor.is_contiguous()):
            return None
        shapes.append(None if tensor is None else tensor.shape)
    sizes = layer.in_channels, layer.CMP, layer.pooled_channels
    geometry = layer.stride, layer.padding, layer.dilation
    try:
        plan = _plan(
            x.shape,
            tuple(shapes),
            bits.shape,
            sizes,
            geometry,
            torch.get_num_threads(),
            (build.load(cpu.LIBRARY), build.load(LIBRARY)),
        )
    except (TypeError, LayerError):  # a setting is a list, or wrong: the parts will say how
        return None
    if plan is None:
        return None
    if torch.is_grad_enabled():
        out: Tensor = _WholeLayer.apply(plan, bits, x, *parameters)
        return out
    return _forward(plan, bits, x, parameters, keep_winners=False)[0]


def _stage_parameters(parts: dict[str, Any]) -> Parameters | None:
    """`None` unless calling the layer's parts would do nothing but their convolutions."""
    units, mix, network = parts.get("units"), parts.get("mix"), parts.get("pooling_net")
    if units is None or units._forward_hooks or units._forward_pre_hooks:
        return None
    convolutions = [] if mix is None else [(mix, None)]
    if network is not None:
        if not can_bypass(network, PoolingNetwork):
            return None
        inner = network._modules
        activation = inner["activation"]
        if not can_bypass(activation, nn.PReLU):
            return None
        convolutions += [(inner["first"], None), (inner["second"], activation.weight)]
    parameters: Parameters = ()
    for conv, slope in convolutions:
        if not (can_bypass(conv, ThinConv2d) and conv.is_plain_pointwise()):
            return None
        parameters += conv._parameters["weight"], conv._parameters["bias"], slope
    return parameters


@functools.lru_cache(maxsize=1024)
def _plan(
    x: torch.Size,
    parameters: tuple[Any, ...],
    bits: torch.Size,
    sizes: tuple[int, int, int],
    geometry: tuple[Any, Any, Any],
    threads: int,
    libraries: tuple[Any, Any],
) -> _Plan | None:
    """Takes the shapes of the tensors. `None` if they do not fit each other, or the kernels."""
    in_channels, pool_size, channels = sizes
    weight, bias = parameters[:2]
    if any(isinstance(library, build.BuildError) for library in libraries):
        return None
    if len(weight) != 4 or weight[1] != 1 or weight.numel() == 0 or x[2] * x[3] == 1:
        return None
    maps = weight[0]
    filters_fit = x[1] == in_channels and maps % in_channels == 0 and bias in (None, (maps,))
    bits_fit = len(bits) == 2 and bits[0] < 32 and bits[1] == maps
    if not filters_fit or not bits_fit or pool_size > backends.LARGEST_FUSED_POOL:
        return None
    shape = conv_shape(
        torch.empty(x, device="meta"),
        torch.empty(weight, device="meta"),
        pool_size,
        output_count(maps, pool_size, channels),
        *geometry_of(weight[2:], *geometry),
    )

    height, width = shape.out_size
    pixels = shape.batch * height * width
    units_layout = integers(height, width, height * width * channels, 1, width * channels, channels)
    stages = []
    for weight, bias in zip(parameters[3::3], parameters[4::3], strict=True):
        if weight is None or weight[1:] != (channels, 1, 1) or bias not in (None, weight[:1]):
            return None
        if not pointwise_kernel_suits(channels, weight[0]):
            return None
        stage_sizes = integers(pixels, channels, weight[0], threads)
        stages.append(_Stage(stage_sizes, input_bytes=4 * pixels * channels))
        channels = weight[0]
    return _Plan(
        shape=shape,
        parameter_shapes=parameters,
        conv_sizes=cpu.conv_struct(shape, torch.channels_last),
        bits_sizes=integers(*bits),
        units_layout=units_layout,
        stages=tuple(stages),
        out_shape=(shape.batch, channels, height, width),
        index_bytes=8 * maps,
        winner_bytes=cpu.winner_bytes(shape),
    )


def _new_bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def _addresses(tensors: Any) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _forward(
    plan: _Plan, bits: Tensor, x: Tensor, parameters: Parameters, keep_winners: bool
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The output; the connectome's indices followed by the winners; and each stage's input."""
    winner_bytes = plan.winner_bytes if keep_winners else 0
    wiring = _new_bytes(plan.index_bytes + winner_bytes)
    inputs = [_new_bytes(stage.input_bytes) for stage in plan.stages]
    out = torch.empty(
        plan.out_shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last
    )
    indices, addresses = wiring.data_ptr(), _addresses(parameters)
    results = [tensor.data_ptr() for tensor in (*inputs, out)]  # each is the next kernel's input

    call_with_addresses(cpu.LIBRARY, "decode_connectome", plan.bits_sizes, bits.data_ptr(), indices)
    call_with_addresses(
        cpu.LIBRARY,
        "conv_forward",
        plan.conv_sizes,
        images(x),
        addresses[0],
        addresses[1],
        indices,
        integers(results[0]) + plan.units_layout,
        indices + plan.index_bytes if keep_winners else None,
    )
    for i, stage in enumerate(plan.stages):
        own = addresses[3 * i + 3 : 3 * i + 6]
        call_with_addresses(
            LIBRARY, "pointwise_forward", stage.sizes, results[i], *own, results[i + 1]
        )
    return out, wiring, inputs


def _in_torch(shape: ConvShape, indices: Tensor, x: Tensor, *parameters: Any) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        maps = reference.expand(x, parameters[0], parameters[1], shape)
        x = reference.pool(maps, indices, shape.pool_size, shape.outputs)
        for first in range(3, len(parameters), 3):
            weight, bias, slope = parameters[first : first + 3]
            x = F.conv2d(x if slope is None else F.prelu(x, slope), weight, bias)
    return x


class _WholeLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: _Plan, bits: Tensor, x: Tensor, *parameters: Tensor | None
    ) -> Tensor:
        out, wiring, inputs = _forward(plan, bits, x, parameters, keep_winners=True)
        ctx.plan = plan
        ctx.save_for_backward(wiring, x, *parameters, *inputs)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan: _Plan = ctx.plan
        wiring, x, *parameters = ctx.saved_tensors
        inputs = parameters[-len(plan.stages) :]
        del parameters[-len(plan.stages) :]
        wiring = wiring.contiguous()  # a saved-tensor hook may have changed any layout
        needs_x, *needs = ctx.needs_input_grad[2:]
        require_same_shapes(parameters, plan.parameter_shapes)
        if backward_needs_torch(grad, x, *parameters):
            connectome = wiring[: plan.index_bytes].view(torch.int64)
            function = functools.partial(_in_torch, plan.shape, connectome)
            tensors, needed = (x, *parameters), (needs_x, *needs)
            return None, None, *tracing.recomputed_gradients(function, tensors, needed, grad)

        ctx.maybe_clear_saved_tensors()  # so that each stage's input is freed once it is used
        parameters = [None if tensor is None else tensor.contiguous() for tensor in parameters]
        grads = [
            torch.empty_like(tensor) if needed else None
            for tensor, needed in zip(parameters, needs, strict=True)
        ]
        addresses, grad_addresses = _addresses(parameters), _addresses(grads)
        grad = channels_last(grad)
        for i in reversed(range(len(plan.stages))):
            stage, own = plan.stages[i], slice(3 * i + 3, 3 * i + 6)
            weight, _, slope = addresses[own]
            stage_input = inputs.pop().contiguous()
            input_grad = _new_bytes(stage.input_bytes)
            call_with_addresses(
                LIBRARY,
                "pointwise_backward",
                stage.sizes,
                grad.data_ptr(),
                stage_input.data_ptr(),
                weight,
                slope,
                input_grad.data_ptr(),
                *grad_addresses[own],
            )
            grad = input_grad
            del stage_input

        indices = wiring.data_ptr()
        x_grad = torch.empty_like(x, memory_format=torch.channels_last) if needs_x else None
        if needs_x or needs[0] or needs[1]:
            call_with_addresses(
                cpu.LIBRARY,
                "conv_backward",
                plan.conv_sizes,
                images(x),
                addresses[0],
                indices,
                integers(grad.data_ptr()) + plan.units_layout,
                indices + plan.index_bytes,
                images(x_grad),
                grad_addresses[0],
                grad_addresses[1],
            )
        return None, None, x_grad, *grads
