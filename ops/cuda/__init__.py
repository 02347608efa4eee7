"""The CUDA back end: launch geometry for the kernels in pool.cu and conv.cu."""

import functools

import torch
from torch import Tensor

from ..connectome import require_permutation
from ..errors import LayerError
from ..shapes import ConvShape
from . import runtime
from .runtime import Launch, Program

DEVICE_TYPE = "cuda"
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]  # of the input, weight and bias

_WARP = 32
_POOL_THREADS = 128
_GRADIENT_THREADS = 128
_FORWARD_WARPS = 8
# How work is split sets the order of its sums. So that all cards give the same bits, these numbers
# are not read from the card: they are two blocks and eight warps for each of an H100's 132 SMs.
_ENOUGH_BLOCKS = 2 * 132
_ENOUGH_WARPS = 8 * 132
# A warp makes several outputs, up to this many maps, as long as this many warps are left.
_MANY_WARPS = 32 * 132
_MAPS_PER_WARP = 16
_FILTER_GRADIENT_BLOCKS = 2048
# Torch adds the filter gradient's shares. From 256 on, its order may follow the card's SM count.
_MOST_SHARES = 255
# Sums are split for this batch, whatever the real one, so an image's result is the same in any.
_USUAL_BATCH = 64
# Larger kernels overflow the registers and the 48 KiB of static shared memory.
_LARGEST_KERNEL = 7
# Offsets within a plane are ints, with room to step past its edge.
_LARGEST_PLANE = 2**27


def why_unavailable() -> str | None:
    return runtime.why_unavailable()


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _evened(total: int, most: int) -> int:
    """The smallest share that cuts `total` into as few pieces as `most` would. At least 1."""
    return _ceil_div(total, _ceil_div(total, max(1, most)))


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


def _blocks_per_sm(shape: ConvShape, dtype: torch.dtype) -> tuple[int, int, int]:
    """How many blocks must fit on an SM: of the forward, input- and filter-gradient kernels.

    More blocks leave a thread fewer registers, and larger filters and 16-bit types need more.
    """
    if max(shape.kernel) > 5:
        return 1, 2, 2
    if dtype != torch.float32:
        return 2, 4, 2
    return 2, 4, 3


def _conv_program(shape: ConvShape, dtype: torch.dtype) -> Program:
    (height, width), (out_h, out_w) = shape.size, shape.out_size
    kernel_h, kernel_w = shape.kernel
    rows = min((9, 8, 7, 4), key=lambda rows: _ceil_div(out_h, rows) * (rows + kernel_h - 1))
    if out_h == 1:  # a signal
        rows = 1
    forward_blocks, input_gradient_blocks, filter_gradient_blocks = _blocks_per_sm(shape, dtype)
    return runtime.program(
        "conv",
        dtype,
        threads=shape.batch * _ceil_div(max(height, out_h), rows) * max(width, out_w),
        KH=kernel_h,
        KW=kernel_w,
        ROWS=rows,
        WARPS=_FORWARD_WARPS,
        THREADS=_GRADIENT_THREADS,
        FILTERS_AT_ONCE=min(4, 52 // (shape.taps + 1)),  # 52 sums fit in registers
        ONE_CHANNEL=int(shape.channels == 1),
        FORWARD_BLOCKS=forward_blocks,
        INPUT_GRADIENT_BLOCKS=input_gradient_blocks,
        FILTER_GRADIENT_BLOCKS=filter_gradient_blocks,
    )


class ConvPlan:
    """How one shape is specialised, cut into columns and launched.

    The self-check passes `program`, to try a large shape's kernels on a small one. It then gets
    the runs of outputs that a large batch would.
    """

    def __init__(
        self, shape: ConvShape, dtype: torch.dtype, program: Program | None = None
    ) -> None:
        self.shape, self.program = shape, program or _conv_program(shape, dtype)
        self._many_warps = 1 if program else _MANY_WARPS
        (height, width), (out_h, out_w) = shape.size, shape.out_size
        rows = self.program.macro("ROWS")
        self.filters_at_once = self.program.macro("FILTERS_AT_ONCE")
        self.out_columns = shape.batch * _ceil_div(out_h, rows) * out_w
        self.in_columns = shape.batch * _ceil_div(height, rows) * max(width, out_w)
        self.sizes = (  # SIZES in conv.cu
            shape.batch,
            shape.channels,
            shape.filters,
            shape.pool_size,
            shape.outputs,
            height,
            width,
            out_h,
            out_w,
            shape.padding[0],
            shape.padding[2],
        )
        # Sizes, strides and offsets in a row of the filter gradient's sums.
        taps = shape.taps
        self._weight_view = (shape.maps, 1, *shape.kernel), (taps, taps, shape.kernel[1], 1), 0
        self._bias_view = (shape.maps,), (1,), shape.maps * taps
        self.forward = self._plan_forward()
        self.input_gradient = self._plan_input_gradient()
        self.filter_gradient = self._plan_filter_gradient()
        blocks = _ceil_div(shape.maps, _GRADIENT_THREADS)
        wiring = shape.maps, shape.pool_size, shape.units // shape.outputs
        self.invert = Launch(self.program, "invert", (blocks,), (_GRADIENT_THREADS,), *wiring)

    def _usual_warps(self, columns: int) -> int:
        return _ceil_div(columns // self.shape.batch * _USUAL_BATCH, _WARP)

    def _plan_forward(self) -> Launch:
        outputs = self.shape.outputs
        per_output = self.shape.units // outputs
        wanted_parts = _ceil_div(_ENOUGH_WARPS, self._usual_warps(self.out_columns) * outputs)
        units_per_part = _ceil_div(per_output, min(wanted_parts, _FORWARD_WARPS))
        parts = _ceil_div(per_output, units_per_part)

        column_blocks = _ceil_div(self.out_columns, _WARP)
        run = 1
        if parts == 1:  # a warp that has few maps spends most of its time finding its place
            wanted_run = _ceil_div(_MAPS_PER_WARP, self.shape.maps // outputs)
            run = _evened(outputs, min(wanted_run, column_blocks * outputs // self._many_warps))
        runs = _ceil_div(outputs, run)

        runs_that_leave_enough_blocks = column_blocks * runs // _ENOUGH_BLOCKS
        block_runs = _evened(runs, min(_FORWARD_WARPS // parts, runs_that_leave_enough_blocks))
        grid = (column_blocks * _ceil_div(runs, block_runs),)
        block = _WARP, block_runs * parts
        return Launch(self.program, "conv_forward", grid, block, *self.sizes, parts, run)

    def _plan_input_gradient(self) -> Launch:
        shape, parts = self.shape, 1
        warps = self._usual_warps(self.in_columns) * shape.channels
        most_parts = min(shape.filters, _GRADIENT_THREADS // _WARP)
        while warps * parts < _ENOUGH_WARPS and parts < most_parts:
            parts *= 2
        lanes = _GRADIENT_THREADS // parts
        grid = (_ceil_div(self.in_columns, lanes - shape.kernel[1] + 1) * shape.channels,)
        return Launch(self.program, "conv_input_gradient", grid, (lanes, parts), *self.sizes)

    def _plan_filter_gradient(self) -> Launch:
        sets = self.shape.channels * _ceil_div(self.shape.filters, self.filters_at_once)
        shares = min(
            _ceil_div(self.out_columns, _GRADIENT_THREADS),
            _ceil_div(_FILTER_GRADIENT_BLOCKS, sets),
            _MOST_SHARES,
        )
        grid, block = (sets, shares), (_GRADIENT_THREADS,)
        return Launch(self.program, "conv_filter_gradient", grid, block, *self.sizes)

    def run_forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        connectome: Tensor,
        winners: Tensor | None,
    ) -> Tensor:
        out = x.new_empty(*self.shape.out_shape)
        bias = None if bias is None else bias.contiguous()
        tensors = x.contiguous(), weight.contiguous(), bias, connectome, out, winners
        runtime.queue(x.device, (self.forward, tensors))
        return out

    def run_backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        connectome: Tensor,
        winners: Tensor,
        needs_input: bool = True,
        needs_filters: bool = True,
    ) -> Gradients:
        shape, grad = self.shape, grad.contiguous()
        # A saved-tensor hook may have changed their layout.
        connectome, winners = connectome.contiguous(), winners.contiguous()
        # Not cached: the connectome may be rewritten, and a CUDA graph must own what it reads.
        routes = connectome.new_empty(shape.maps, 4, dtype=torch.int32)
        launches: list[tuple[Launch, tuple[Tensor, ...]]] = [(self.invert, (connectome, routes))]
        x_grad = sums = None
        if needs_input:
            x_grad = x.new_empty(*x.shape)
            tensors = grad, weight.contiguous(), routes, winners, x_grad
            launches.append((self.input_gradient, tensors))
        if needs_filters:
            _, shares = self.filter_gradient.grid
            sums = x.new_empty(shares, shape.maps * (shape.taps + 1), dtype=torch.float32)
            launches.append((self.filter_gradient, (grad, x.contiguous(), routes, winners, sums)))
        runtime.queue(x.device, *launches)
        if sums is None:
            return x_grad, None, None
        total = sums.sum(0)
        return x_grad, total.as_strided(*self._weight_view), total.as_strided(*self._bias_view)


conv_plan = functools.lru_cache(maxsize=1024)(ConvPlan)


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
    out = conv_plan(shape, x.dtype).run_forward(x, weight, bias, connectome, winners)
    return out.contiguous(memory_format=layout)


def conv_gradients(
    shape: ConvShape,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    connectome: Tensor,
    winners: Tensor,
    layout: torch.memory_format,
    needs_input: bool,
    needs_filters: bool,
) -> Gradients:
    x_grad, weight_grad, bias_grad = conv_plan(shape, x.dtype).run_backward(
        grad, x, weight, connectome, winners, needs_input, needs_filters
    )
    if x_grad is not None:
        x_grad = x_grad.contiguous(memory_format=layout)
    return x_grad, weight_grad, bias_grad


class PoolPlan:
    """The same for the pooling kernels. `aligned` says that they may use 16-byte loads."""

    def __init__(
        self,
        size: tuple[int, ...],
        pool_size: int,
        outputs: int,
        dtype: torch.dtype,
        aligned: bool,
        program: Program | None = None,
    ) -> None:
        batch, maps, height, width = size
        pixels, units, run = height * width, maps // pool_size, 16 // dtype.itemsize
        if pixels > _LARGEST_PLANE:
            raise LayerError(
                "The cuda back end takes at most 2^27 pixels an image. Tile the images."
            )
        threads_per_channel = batch * _ceil_div(pixels, run)
        wide = aligned and pixels % run == 0
        self.program = program or runtime.program(
            "pool", dtype, threads=threads_per_channel * units, WIDE=int(wide)
        )
        self.size, self.out_size = size, (batch, outputs, height, width)

        def launch(name: str, channels: int) -> Launch:
            grid = (_ceil_div(threads_per_channel * channels, _POOL_THREADS),)
            sizes = batch, maps, pixels, pool_size, outputs
            return Launch(self.program, name, grid, (_POOL_THREADS,), *sizes)

        self.forward = launch("pool_forward", outputs)
        self.backward = launch("pool_backward", units)

    def run_forward(self, x: Tensor, connectome: Tensor, winners: Tensor | None) -> Tensor:
        out = x.new_empty(*self.out_size)
        runtime.queue(x.device, (self.forward, (x.contiguous(), connectome, out, winners)))
        return out

    def run_backward(self, grad: Tensor, connectome: Tensor, winners: Tensor) -> Tensor:
        x_grad = grad.new_empty(*self.size)
        if winners.data_ptr() % 16 or not winners.is_contiguous():  # after a saved-tensor hook
            winners = winners.clone(memory_format=torch.contiguous_format)
        tensors = grad.contiguous(), connectome.contiguous(), winners, x_grad
        runtime.queue(grad.device, (self.backward, tensors))
        return x_grad


_cached_pool_plan = functools.lru_cache(maxsize=1024)(PoolPlan)


def pool_plan(source: Tensor, maps: int, pool_size: int, outputs: int) -> PoolPlan:
    """`source` is the maps or the gradient. Only it can start off a 16-byte boundary."""
    batch, _, height, width = source.shape
    aligned = source.data_ptr() % 16 == 0 or not source.is_contiguous()  # a copy will be
    return _cached_pool_plan(
        (batch, maps, height, width), pool_size, outputs, source.dtype, aligned
    )


def pool_forward(
    x: Tensor, connectome: Tensor, pool_size: int, outputs: int, winners: Tensor | None
) -> Tensor:
    require_permutation(connectome)
    return pool_plan(x, x.shape[1], pool_size, outputs).run_forward(x, connectome, winners)


def pool_backward(grad: Tensor, connectome: Tensor, pool_size: int, winners: Tensor) -> Tensor:
    plan = pool_plan(grad, connectome.shape[0], pool_size, grad.shape[1])
    return plan.run_backward(grad, connectome, winners)
