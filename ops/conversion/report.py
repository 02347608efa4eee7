"""What `convert` did to each layer, and what that saved."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from ..layers import PRCConv
from .attachments import Convolution


class Size(NamedTuple):
    parameters: int
    multiply_adds: int  # for each pixel of the output

    @classmethod
    def of(cls, layer: nn.Module) -> "Size":
        convolutions = [each for each in layer.modules() if isinstance(each, PRCConv | Convolution)]
        return cls(count_parameters(layer), sum(each.weight.numel() for each in convolutions))


def count_parameters(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))


@dataclass
class ConversionReport:
    """By layer name: what each replaced layer became, and why each other one was left."""

    parameters_before: int
    parameters_after: int = 0
    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, tuple[Size, Size]] = field(default_factory=dict)  # before, and after

    def grown(self) -> list[str]:
        return [name for name, (old, new) in self.sizes.items() if new.parameters > old.parameters]

    def __str__(self) -> str:
        lines = []
        for name, description in self.replaced.items():
            lines.append(f"replaced  {name or '(model)'}: {description}")
            if name in getattr(self, "sizes", ()):  # an earlier release's pickle has none
                old, new = self.sizes[name]
                lines.append(
                    f"          parameters {old.parameters:,} -> {new.parameters:,}; "
                    f"multiply-adds a pixel {old.multiply_adds:,} -> {new.multiply_adds:,}"
                    + ("; it has grown" if name in self.grown() else "")
                )
        lines += [f"left      {name or '(model)'}: {why}" for name, why in self.left.items()]
        lines.append(f"parameters: {self.parameters_before:,} -> {self.parameters_after:,}")
        return "\n".join(lines)
