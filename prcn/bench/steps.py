"""The benchmark of whole training steps: PRC-NPTNs against plain PyTorch and against ConvNets."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prcn.lightning_modules.backbones import MNISTPRC, Backbone, ConvNet, MNISTConvNet, PRCNet
from prcn.ops import PRCConv2d, set_backend

from . import contenders
from .measure import Work, race

BATCH = 64


class PlainLayer(nn.Module):
    def __init__(self, layer: PRCConv2d) -> None:
        super().__init__()
        self.layer = layer
        self.rest = nn.Sequential(*(m for m in (layer.mix, layer.pooling_net) if m is not None))

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        out: Tensor = self.rest(
            contenders.plain(
                x, layer.weight, layer.bias, layer.connectome, layer.CMP, layer.pooled_channels
            )
        )
        return out


def in_plain_pytorch(network: Backbone) -> nn.Module:
    """The same network and weights with none of this project's kernels."""
    layers = copy.deepcopy(network.layers)
    set_backend(layers, "reference")
    return nn.Sequential(
        *(PlainLayer(m) if isinstance(m, PRCConv2d) else m for m in layers.children())
    )


def training_step(
    network: nn.Module, optimizer: torch.optim.Optimizer, clip: bool, images: Tensor, labels: Tensor
) -> None:
    optimizer.zero_grad()
    F.cross_entropy(network(images), labels).backward()
    if clip:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()


def _compare(
    prc: Backbone,
    convnet: Backbone,
    images: Tensor,
    new_optimizer: Callable[..., torch.optim.Optimizer],
    clip: bool,
    rounds: int,
    use_compile: bool,
) -> dict[str, Any]:
    device = images.device
    labels = torch.randint(8, (len(images),), device=device)
    prc, convnet, channels_last = (
        prc.to(device),
        convnet.to(device),
        images.to(memory_format=torch.channels_last),
    )
    networks: dict[str, tuple[Any, Tensor]] = {
        "PRC": (prc, images),
        "PRC, plain": (in_plain_pytorch(prc), images),
        "ConvNet": (convnet, images),
        "ConvNet, plain": (in_plain_pytorch(convnet), images),
        "ConvNet, plain, channels-last": (in_plain_pytorch(convnet), channels_last),
    }
    if use_compile:
        torch.compiler.reset()
        mode = "reduce-overhead" if device.type == "cuda" else None
        for name, network in ("PRC", prc), ("ConvNet", convnet):
            networks[f"{name}, compiled"] = (
                torch.compile(copy.deepcopy(network), mode=mode, dynamic=False),
                images,
            )

    logits: dict[str, Tensor] = {}
    work: dict[str, Work] = {}
    for name, (network, x) in networks.items():
        out = network(x).detach().clone()
        error = (out - logits.setdefault(name.split(",")[0], out)).abs().max()
        if not error < 1e-2:
            raise ValueError(f"The logits of '{name}' are off by {error:.1e}. Nothing was timed.")
        optimizer = new_optimizer(network.parameters(), fused=True)
        work[name] = partial(training_step, network, optimizer, clip, x, labels)
    return race(work, device, rounds)


def steps(device: torch.device, rounds: int, use_compile: bool) -> dict[str, Any]:
    digits, objects = (
        torch.randn(BATCH, 1, 28, 28, device=device),
        torch.randn(BATCH, 3, 50, 50, device=device),
    )
    # A small rate keeps the networks from fitting their one batch, whose gradients would underflow.
    sgd = partial(torch.optim.SGD, lr=1e-4, momentum=0.9, weight_decay=1e-5)
    adam = partial(torch.optim.Adam, lr=1e-5)
    return {
        "MNIST": _compare(MNISTPRC(), MNISTConvNet(), digits, sgd, True, rounds, use_compile),
        "ETH-80": _compare(PRCNet(), ConvNet(), objects, adam, False, rounds, use_compile),
    }
