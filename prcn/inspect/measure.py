"""The numbers behind `inspect`. Each function returns the rows of one CSV file."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prcn.datamodules.transforms import inverse_maps, warp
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
        images, padding = inputs[0], layer.padding
        if layer.padding_mode != "zeros":
            images = F.pad(images, layer._reversed_padding_repeated_twice, layer.padding_mode)
            padding = "valid"
        maps = F.conv2d(
            images, layer.weight, layer.bias, layer.stride, padding, layer.dilation, images.shape[1]
        )
        visit(names[layer], maps.index_select(1, layer.connectome).unflatten(1, (-1, layer.CMP)))

    hooks = [layer.register_forward_pre_hook(expand) for layer in names]
    try:
        subject.model(images)
    finally:
        for hook in hooks:
            hook.remove()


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
    """Over the trained range of each transformation, or a moderate one if it was not trained on."""
    usual = {"rotation": 30, "shift": max(1, subject.images.shape[-1] // 10), "scale": 0.2}
    variances: dict[tuple[str, str, str], Variances] = defaultdict(Variances)
    spans = {kind: subject.trained[kind] or usual[kind] for kind in TRANSFORMATIONS}
    for kind, span in spans.items() if subject.layers else ():

        def visit(layer: str, pools: Tensor, kind: str = kind) -> None:
            variances[kind, layer, "before max"].add(pools)
            variances[kind, layer, "after max"].add(pools.amax(2))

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
    """A row per map: the unit that it feeds, and the share of pixels at which it wins there."""
    wins: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.int64))

    def visit(layer: str, pools: Tensor) -> None:
        winners = pools.max(2).indices
        counts = [(winners == slot).sum((0, 2, 3)) for slot in range(pools.shape[2])]
        wins[layer] = wins[layer] + torch.stack(counts, dim=1).cpu()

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
