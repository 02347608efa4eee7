"""A torchvision classifier as a backbone, with or without PRC layers."""

from prcn.ops import convert
from torch import Tensor

from prcn.errors import SettingsError

from .base import Backbone


class Torchvision(Backbone):
    """An untrained torchvision model. Greyscale images are repeated to three channels.

    Args:
        name: A classification model of torchvision, such as resnet18.
        G: Convert the model, with this many filters per input channel. Default: leave it as it is.
        CMP: Maps per max-pooling unit, if converted.
        include: Convert only the layers whose names match these patterns.
        exclude: Leave the layers whose names match these patterns.
        num_classes: Default: the data's, else 1000.
        backend: auto, reference, cpu or cuda.
    """

    def __init__(
        self,
        name: str = "resnet18",
        G: int | None = None,
        CMP: int = 2,
        include: list[str] | None = None,
        exclude: list[str] | None = None,
        num_classes: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(locals())
        from torchvision import models

        if name not in (known := models.list_models(models)):
            raise SettingsError(
                f"torchvision has no classifier {name!r}. It has: {', '.join(known)}."
            )
        # These two would return several outputs in training.
        extra = (
            {"aux_logits": False, "init_weights": True}
            if name in ("googlenet", "inception_v3")
            else {}
        )
        self.layers = models.get_model(name, num_classes=num_classes or 1000, **extra)
        if G is not None:
            self.layers = convert(
                self.layers, G=G, CMP=CMP, include=include, exclude=exclude, backend=backend
            )

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.expand(-1, 3, -1, -1))
