"""The numbers behind `inspect`. Each function returns the rows of one CSV file."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prcn.datamodules.transforms.geometry import inverse_maps, warp
from prcn.lightning_modules import Classifier
from prcn.ops.layers import ConnectomeConv2d

Rows = list[dict[str, Any]]
TRANSFORMATIONS = ("rotation", "shift", "scale")
_LEVELS = 7  # of a transformation, over which a feature's variance is taken
_BATCH = 32


@dataclass
class Subject:
    """A trained model with untransformed test images."""

    name: str
    model: Classifier
    images: Tensor
    labels: Tensor
    trained: dict[str, float]  # the largest rotation, shift and change of scale in training

    @property
    def layers(self) -> dict[str, ConnectomeConv2d]:
        modules = self.model.backbone.named_modules()
        return {name: module for name, module in modules if isinstance(module, ConnectomeConv2d)}


def transformed(images: Tensor, kind: str, amount: float) -> Tensor:
    """Degrees anticlockwise, pixels both right and down, or a factor of size."""
    amounts = {"rotation": 0.0, "shift": 0.0, "scale": 1.0, kind: float(amount)}
    degrees, shift, scale = (torch.tensor([amounts[name]]) for name in TRANSFORMATIONS)
    maps = inverse_maps(degrees, shift.expand(1, 2), scale, torch.tensor([False]))
    return warp(images, maps.to(images.device).expand(len(images), 2, 3), kind == "shift")


def accuracy_curves(subject: Subject) -> Rows:
    reach = max(min(subject.images.shape[-2:]) // 2, int(subject.trained["shift"]) + 4)
    step = max(1, reach // 7)
    sweeps: dict[str, list[float]] = {
        "rotation": list(range(-180, 181, 15)),
        "shift": [step * i for i in range(-(reach // step), reach // step + 1)],
        "scale": [tenths / 10 for tenths in range(3, 21)],
    }
    rows = []
    for kind, amounts in sweeps.items():
        for amount in amounts:
            batches = subject.images.split(4 * _BATCH)
            predicted = torch.cat(
                [subject.model(transformed(x, kind, amount)).argmax(1) for x in batches]
            )
            distance = abs(amount - (kind == "scale"))
            rows.append(
                {
                    "model": subject.name,
                    "transformation": kind,
                    "amount": amount,
                    "trained": distance <= subject.trained[kind] + 1e-9,
                    "accuracy": int((predicted == subject.labels).sum()) / len(predicted),
                    "samples": len(predicted),
                }
            )
    return rows


def _visit_pools(subject: Subject, images: Tensor, visit: Callable[[str, Tensor], None]) -> None:
    """Runs the model, giving `visit` each layer's maps as (images, units, CMP, height, width)."""
    names = {layer: name for name, layer in subject.layers.items()}

    def expand(layer: ConnectomeConv2d, inputs: tuple[Tensor]) -> None:
        visit(names[layer], layer.wired_maps(inputs[0], layer.weight, layer.bias))

    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(expand))
        subject.model(images)


class Variances:
    """Of each feature, under a transformation and between images; then averaged over features."""

    def __init__(self) -> None:
        self.images, self.within, self.squares = 0, 0.0, 0.0
        self.sums = self.origin = torch.zeros(())

    def add(self, features: Tensor) -> None:
        """Takes one image at every level of the transformation."""
        if self.images == 0:
            self.origin = features  # sums about a sample keep float32 accurate
        centred = features - self.origin
        self.images += 1
        self.within += float((features - features.mean(0)).square().mean())
        self.squares += float(centred.square().mean())
        self.sums = self.sums + centred

    def summary(self) -> dict[str, float | None]:
        within = self.within / self.images
        between = self.squares / self.images - float((self.sums / self.images).square().mean())
        ratio = within / between if between > 0 else None
        return {
            "variance_under_transformation": within,
            "variance_between_images": between,
            "ratio": ratio,
        }


def invariance(subject: Subject, samples: int) -> Rows:
    """Over the trained range of each transformation, or a small one if it was not trained on."""
    usual = {"rotation": 30, "shift": max(1, subject.images.shape[-1] // 10), "scale": 0.2}
    variances: dict[tuple[str, str, str], Variances] = defaultdict(Variances)
    spans = {kind: subject.trained[kind] or usual[kind] for kind in TRANSFORMATIONS}
    for kind, span in spans.items() if subject.layers else ():

        def visit(layer: str, pools: Tensor, kind: str = kind) -> None:
            variances[kind, layer, "before max"].add(pools)
            variances[kind, layer, "after max"].add(subject.layers[layer].reduce(pools))

        amounts = torch.linspace(-span, span, _LEVELS) + (kind == "scale")
        versions = [
            transformed(subject.images[:samples], kind, amount) for amount in amounts.tolist()
        ]
        for images in torch.stack(versions, dim=1):
            _visit_pools(subject, images, visit)
    return [
        {
            "model": subject.name,
            "transformation": kind,
            "range": spans[kind],
            "layer": layer,
            "stage": stage,
        }
        | measured.summary()
        for (kind, layer, stage), measured in variances.items()
    ]


def wiring(subject: Subject, samples: int) -> Rows:
    """A row per map: the unit that it feeds, and its share of that unit's gradient.

    Under the max, that is the share of pixels at which it wins.
    """
    wins: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64))

    def visit(layer: str, pools: Tensor) -> None:
        with torch.enable_grad():
            units = subject.layers[layer].reduce(pools.requires_grad_())
            (gradient,) = torch.autograd.grad(units.sum(), pools)
        wins[layer] = wins[layer] + gradient.abs().sum((0, 3, 4)).cpu()

    for images in subject.images[:samples].split(_BATCH):
        _visit_pools(subject, images, visit)
    rows = []
    for name, counts in wins.items():
        layer = subject.layers[name]
        shares = (counts / counts.sum(1, keepdim=True)).flatten().tolist()
        for place, index in enumerate(layer.connectome.tolist()):
            rows.append(
                {
                    "model": subject.name,
                    "layer": name,
                    "unit": place // layer.CMP,
                    "slot": place % layer.CMP,
                    "map": index,
                    "input_channel": index // (len(shares) // layer.in_channels),
                    "win_share": round(shares[place], 6),
                }
            )
    return rows
