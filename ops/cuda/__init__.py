"""The CUDA back end: launch geometry for the kernels in pool.cu and conv.cu."""

import torch
from torch import Tensor

from ..connectome import require_permutation
from ..errors import LayerError
from ..shapes import ConvShape
from . import runtime

DEVICE_TYPE = "cuda"

_WARP = 32
_POOL_THREADS = 256
_GRADIENT_THREADS = 128
_FORWARD_WARPS = 8
# Enough to fill any card. It is not read from the card, so that all cards add in the same order.
_FILTER_GRADIENT_BLOCKS = 2048
# Larger kernels overflow the registers and the 48 KiB of static shared memory.
_LARGEST_KERNEL = 7
# Offsets within a plane are ints, with room to step past its edge.
_LARGEST_PLANE = 2**27


def why_unavailable() -> str | None:
    return runtime.why_unavailable()


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def fuses(shape: ConvShape) -> bool:
    """False for the shapes that go through torch's convolution and the pooling kernel."""
    return (
        (*shape.stride, *shape.dilation) == (1, 1, 1, 1)
        and max(shape.kernel) <= _LARGEST_KERNEL
        and shape.padding[2] < shape.kernel[1]
        and shape.size[0] * shape.size[1] <= _LARGEST_PLANE
        and shape.out_size[0] * shape.out_size[1] <= _LARGEST_PLANE
    )


def conv_winner_count(shape: ConvShape) -> int:
    return shape.batch * shape.units * shape.out_size[0] * shape.out_size[1]


class ConvPlan:
    """How one shape is specialised and cut into columns."""

    def __init__(self, shape: ConvShape, dtype: torch.dtype) -> None:
        (height, width), (out_h, out_w), (kernel_h, kernel_w) = (
            shape.size,
            shape.out_size,
            shape.kernel,
        )
        rows = min((9, 8, 7, 4), key=lambda rows: _ceil_div(out_h, rows) * (rows + kernel_h - 1))
        self.out_columns = shape.batch * _ceil_div(out_h, rows) * out_w
        self.in_columns = shape.batch * _ceil_div(height, rows) * max(width, out_w)
        self.filters_at_once = min(4, 52 // (shape.taps + 1))  # 52 sums fit in registers
        self.program = runtime.program(
            *("conv", dtype, max(self.in_columns, self.out_columns)),
            KH=kernel_h,
            KW=kernel_w,
            ROWS=rows,
            THREADS=_GRADIENT_THREADS,
            FILTERS_AT_ONCE=self.filters_at_once,
        )
        self.sizes = (
            *(shape.batch, shape.channels, shape.filters, shape.pool_size, shape.outputs),
            *(height, width, out_h, out_w, shape.padding[0], shape.padding[2]),
        )


def conv_forward(
    shape: ConvShape,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    connectome: Tensor,
    winners: Tensor | None,
    layout: torch.memory_format,
) -> Tensor:
    require_permutation(connectome)
    plan, out = ConvPlan(shape, x.dtype), x.new_empty(shape.out_shape)
    output_blocks = _ceil_div(shape.outputs, _FORWARD_WARPS)
    grid = (_ceil_div(plan.out_columns, _WARP) * output_blocks,)
    block = (_WARP, _ceil_div(shape.outputs, output_blocks))
    bias = None if bias is None else bias.contiguous()
    tensors = x.contiguous(), weight.contiguous(), bias, connectome, out, winners
    runtime.launch(plan.program, "conv_forward", grid, block, *tensors, *plan.sizes)
    return out.contiguous(memory_format=layout)


def conv_backward(
    shape: ConvShape,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    connectome: Tensor,
    winners: Tensor,
    layout: torch.memory_format,
    needs_input: bool,
    needs_filters: bool,
) -> tuple[Tensor | None, Tensor | None]:
    plan, grad, block = ConvPlan(shape, x.dtype), grad.contiguous(), (_GRADIENT_THREADS,)
    places = connectome.new_empty(shape.maps, dtype=torch.int32)
    blocks = _ceil_div(shape.maps, _GRADIENT_THREADS)
    runtime.launch(plan.program, "invert", (blocks,), block, connectome, places, shape.maps)

    x_grad = filter_grads = None
    if needs_input:
        x_grad = x.new_empty(x.shape)
        blocks = (
            _ceil_div(plan.in_columns, _GRADIENT_THREADS - shape.kernel[1] + 1) * shape.channels
        )
        tensors = grad, weight.contiguous(), places, winners, x_grad
        runtime.launch(plan.program, "conv_input_gradient", (blocks,), block, *tensors, *plan.sizes)
        x_grad = x_grad.contiguous(memory_format=layout)
    if needs_filters:
        sets = shape.channels * _ceil_div(shape.filters, plan.filters_at_once)
        most_shares = _ceil_div(plan.out_columns, _GRADIENT_THREADS)
        shares = min(most_shares, _ceil_div(_FILTER_GRADIENT_BLOCKS, sets))
        sums = x.new_empty(shares, shape.maps, shape.taps + 1, dtype=torch.float32)
        tensors, grid = (grad, x.contiguous(), places, winners, sums), (sets, shares)
        runtime.launch(plan.program, "conv_filter_gradient", grid, block, *tensors, *plan.sizes)
        filter_grads = sums.sum(0)
    return x_grad, filter_grads


def _launch_pool(
    name: str, tensors: tuple[Tensor, Tensor, Tensor, Tensor | None], planes: int, *sizes: int
) -> None:
    source = tensors[0]
    batch, pixels, run = len(source), source[0, 0].numel(), 16 // source.element_size()
    if pixels > _LARGEST_PLANE:
        raise LayerError("The cuda back end takes at most 2^27 pixels an image. Tile the images.")
    # Only the source can be a view that starts off a 16-byte boundary: the rest are new.
    wide = pixels % run == 0 and source.data_ptr() % 16 == 0
    threads = batch * planes * _ceil_div(pixels, run)
    program = runtime.program("pool", source.dtype, threads, WIDE=int(wide))
    maps, pool_size, outputs = sizes
    grid, block = (_ceil_div(threads, _POOL_THREADS),), (_POOL_THREADS,)
    runtime.launch(program, name, grid, block, *tensors, batch, maps, pixels, pool_size, outputs)


def pool_forward(
    x: Tensor, connectome: Tensor, pool_size: int, outputs: int, winners: Tensor | None
) -> Tensor:
    require_permutation(connectome)
    out = x.new_empty(len(x), outputs, *x.shape[2:])
    tensors = x.contiguous(), connectome, out, winners
    _launch_pool("pool_forward", tensors, outputs, len(connectome), pool_size, outputs)
    return out


def pool_backward(grad: Tensor, connectome: Tensor, pool_size: int, winners: Tensor) -> Tensor:
    maps = len(connectome)
    x_grad = grad.new_empty(len(grad), maps, *grad.shape[2:])
    tensors = grad.contiguous(), connectome, winners, x_grad
    _launch_pool("pool_backward", tensors, maps // pool_size, maps, pool_size, grad.shape[1])
    return x_grad
