"""The layers. They take `nn.Conv2d`'s arguments and run on `connectome_conv2d`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import backends
from .connectome import (
    make_connectome,
    mark_permanent,
    nptn_connectome,
    require_indices,
    require_permutation,
)
from .errors import LayerError
from .functional import connectome_conv2d
from .shapes import Size2d, four_sides, pair, require_divisible, require_positive
from .thin_conv import PoolingNetwork, ThinConv2d


class ConnectomeConv2d(nn.Module, backends.HasBackend):
    """What PRC and NPTN layers share: a bank of depthwise filters and its permanent wiring."""

    connectome: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2d,
        stride: Size2d,
        padding: Size2d | str,
        dilation: Size2d,
        bias: bool,
        *,
        G: int,
        CMP: int,
        connectome: Tensor,
        pooled_channels: int,
        backend: str,
    ) -> None:
        super().__init__()
        backends.require_known(backend)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = pair("kernel_size", kernel_size)
        self.stride, self.dilation = pair("stride", stride), pair("dilation", dilation)
        self.padding = padding if isinstance(padding, str) else pair("padding", padding, minimum=0)
        four_sides(self.padding, self.kernel_size, self.stride, self.dilation)
        self.G, self.CMP, self.pooled_channels, self.backend = G, CMP, pooled_channels, backend
        self.weight = nn.Parameter(torch.empty(len(connectome), 1, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(len(connectome))) if bias else None
        self.register_buffer("connectome", connectome.to(self.weight.device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the filters as a depthwise `nn.Conv2d` does. The connectome stays."""
        bound = (self.kernel_size[0] * self.kernel_size[1]) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() in (3, 4) and x.shape[-3] != self.in_channels:
            raise LayerError(
                f"This layer takes {self.in_channels} channels, but the input of shape "
                f"{tuple(x.shape)} has {x.shape[-3]}."
            )
        return connectome_conv2d(
            *(x, self.weight, self.bias, self.connectome, self.CMP, self.pooled_channels),
            *(self.stride, self.padding, self.dilation),
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding!r}, dilation={self.dilation}, "
            f"bias={self.bias is not None}, G={self.G}, CMP={self.CMP}"
        )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        connectome = state.get(prefix + "connectome")
        # Torch reports a missing key or a wrong shape itself.
        if connectome is not None and connectome.shape == self.connectome.shape:
            require_indices(connectome, len(self.connectome))
            require_permutation(connectome)
        super()._load_from_state_dict(state, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        mark_permanent(self.connectome)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        mark_permanent(self.connectome)


class PRCConv2d(ConnectomeConv2d):
    """A PRC-NPTN layer: G filters per input channel, then a max over fixed random groups of CMP.

    The first seven arguments, `device` and `dtype` are those of `nn.Conv2d`.

    Args:
        G: Filters per input channel.
        CMP: Maps per max-pooling unit. It must divide `in_channels·G`.
        mix: How the units become `out_channels`. `"mean"` averages equal runs of them, so
            `out_channels` must divide their number; `"conv"` learns a 1×1 convolution.
        pooling_net: End with the paper's pooling network: 1×1 convolution, PReLU, 1×1 convolution.
        connectome: `"random"`, `"identity"`, or a permutation of `range(in_channels·G)`.
        seed: Fixes the random connectome. `None` draws it from torch's global generator.
        backend: `auto`, `reference`, `cpu` or `cuda`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2d,
        stride: Size2d = 1,
        padding: Size2d | str = 0,
        dilation: Size2d = 1,
        bias: bool = True,
        *,
        G: int,
        CMP: int,
        mix: str = "mean",
        pooling_net: bool = False,
        connectome: str | Tensor = "random",
        seed: int | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_positive(in_channels=in_channels, out_channels=out_channels)
        if mix not in ("mean", "conv"):
            raise LayerError(f"mix must be 'mean' or 'conv', got {mix!r}.")
        require_divisible(in_channels, G, CMP, out_channels if mix == "mean" else None)
        units = in_channels * G // CMP
        super().__init__(
            *(in_channels, out_channels, kernel_size, stride, padding, dilation, bias),
            G=G,
            CMP=CMP,
            connectome=make_connectome(connectome, in_channels * G, seed),
            pooled_channels=out_channels if mix == "mean" else units,
            backend=backend,
        )
        self.mix = (
            ThinConv2d(units, out_channels, 1, bias=bias, backend=backend)
            if mix == "conv"
            else None
        )
        self.pooling_net = PoolingNetwork(out_channels, bias, backend) if pooling_net else None
        self.to(device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        if self.mix is not None:
            x = self.mix(x)
        return x if self.pooling_net is None else self.pooling_net(x)


class NPTNConv2d(ConnectomeConv2d):
    """An NPTN layer: the max over G filters per pair of input and output, averaged over inputs.

    The other arguments are those of `PRCConv2d`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2d,
        stride: Size2d = 1,
        padding: Size2d | str = 0,
        dilation: Size2d = 1,
        bias: bool = True,
        *,
        G: int,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_positive(in_channels=in_channels, out_channels=out_channels, G=G)
        super().__init__(
            *(in_channels, out_channels, kernel_size, stride, padding, dilation, bias),
            G=G,
            CMP=G,
            connectome=nptn_connectome(in_channels, out_channels, G),
            pooled_channels=out_channels,
            backend=backend,
        )
        self.to(device=device, dtype=dtype)
