"""Fits a layer's 1×1 mix to the output of the convolution that it replaced."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import LayerError
from ..layers import PRCConv
from .attachments import Convolution
from .patches import NOT_FINITE, widened


class MixFit:
    """Least squares for each group's mix, drawn towards `prior` where the data say little."""

    def __init__(self, layer: PRCConv, conv: Convolution, prior: Tensor) -> None:
        self.layer = layer
        if conv.bias is not None:  # it is the weight of one more unit, which is always 1
            prior = torch.cat([prior, conv.bias.cpu().double().view(conv.groups, 1, -1)], dim=1)
        self.prior = prior  # (groups, units, outputs)
        groups, units, _ = prior.shape
        self.products = prior.new_zeros(groups, units, units)
        self.with_errors = torch.zeros_like(prior)
        self.unit_sums = prior.new_zeros(groups, units)
        self.pixels = 0
        self.error = self.energy = 0.0
        self._set_mix(prior)  # a layer that is called twice feeds itself

    def _by_group(self, x: Tensor) -> Tensor:
        """(groups, channels of a group, every pixel of every image)."""
        by_channel = widened(x, self.layer.rank).transpose(0, 1).flatten(1)
        return by_channel.unflatten(0, (self.layer.groups, -1))

    def add(self, units: Tensor, target: Tensor) -> None:
        units, target = self._by_group(units), self._by_group(target)
        if units.shape[2] != target.shape[2]:  # the two models took different branches
            return
        if self.layer.bias is not None:
            units = F.pad(units, (0, 0, 0, 1), value=1)
        errors = target - self.prior.to(units).mT @ units
        self.products += (units @ units.mT).cpu()
        self.with_errors += (units @ errors.mT).cpu()
        self.unit_sums += units.sum(2).cpu()
        self.pixels += units.shape[2]
        self.error += errors.square().sum().item()
        self.energy += target.square().sum().item()

    def finish(self) -> str:
        """Sets the mix, and says how well it fits."""
        if not math.isfinite(self.error):
            raise LayerError(NOT_FINITE)
        if self.energy == 0:
            return "set from the old filters alone, since no signal reached it in calibration"
        squares = self.products.diagonal(dim1=1, dim2=2)
        variance = (squares / self.pixels - (self.unit_sums / self.pixels) ** 2).clamp(min=0)
        # The prior counts as one pixel per unit. The rest covers silent units and rounding.
        prior_pixels = variance.shape[1]
        penalty = prior_pixels * (variance + 0.1 * variance.mean()) + 1e-5 * squares + 1e-30
        change = torch.linalg.solve(self.products + penalty.diag_embed(), self.with_errors)
        self._set_mix(self.prior + change)
        gain = (change * (2 * self.with_errors - self.products @ change)).sum().item()
        relative_error = math.sqrt(max(self.error - gain, 0) / self.energy)
        return f"calibrated, with an error of {relative_error:.0%}"

    def _set_mix(self, weights: Tensor) -> None:
        mix = self.layer.mix
        assert mix is not None
        if mix.bias is not None:
            mix.bias.copy_(weights[:, -1].flatten())
            weights = weights[:, :-1]
        mix.weight.copy_(weights.mT.reshape(mix.weight.shape))
