"""Starts a new layer with the output statistics of the convolution that it replaces.

A network without normalisation learns only if each layer keeps the gain that it was given.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.choice import set_backend
from ..layers import PRCConv
from .attachments import Convolution

_PROBE_PIXELS = 400  # of the output. A channel's gain is then right to about 4%


@torch.no_grad()
def match_statistics(layer: PRCConv, conv: Convolution) -> None:
    """Each output gets the old bias, and as strong a response to white noise."""
    if conv.weight.is_meta:
        return
    for module in layer.modules():  # without biases, the layer is as scale-free as a convolution
        if isinstance(module, PRCConv | Convolution) and module.bias is not None:
            nn.init.zeros_(module.bias)
    if layer.mix is not None:  # the max gives all units one mean, which this takes out again
        weight = layer.mix.weight
        weight -= weight.mean(1, keepdim=True) * (weight.shape[1] > 1)

    at_rest, strength = _response(layer)
    gain = conv.weight.float().flatten(1).norm(dim=1).cpu() / strength.clamp(min=1e-12)
    old_bias = 0 if conv.bias is None else conv.bias.float().cpu()
    bias = old_bias - gain * at_rest

    last: Any = layer.mix if layer.pooling_net is None else layer.pooling_net.second
    if last is None:  # each map then serves one output
        maps_per_output = len(layer.weight) // layer.out_channels
        output_of_map = layer.connectome.cpu().argsort() // maps_per_output
        last, gain, bias = layer, gain[output_of_map], bias[output_of_map]
    last.weight *= gain.view(-1, *[1] * (last.weight.dim() - 1)).to(last.weight)
    if last.bias is not None:
        last.bias.copy_(bias)


def _response(layer: PRCConv) -> tuple[Tensor, Tensor]:
    """By output: its value for an input of zeros, and the RMS of what white noise adds to that."""
    twin = copy.deepcopy(layer).to("cpu", torch.float32).eval()
    set_backend(twin, "reference")  # so that no kernel is built
    twin.padding, twin.stride = "valid", (1,) * layer.rank
    side = math.ceil(_PROBE_PIXELS ** (1 / layer.rank))
    spans = zip(layer.kernel_size, layer.dilation, strict=True)
    size = 1, layer.in_channels, *(side + (kernel - 1) * dilation for kernel, dilation in spans)
    noise = torch.randn(size, generator=torch.Generator().manual_seed(0), device="cpu").float()
    with torch.autocast("cpu", enabled=False):
        at_rest, excited = twin(torch.cat([0 * noise, noise])).flatten(2)
    return at_rest.mean(1), (excited - at_rest).square().mean(1).sqrt()
