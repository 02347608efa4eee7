"""What goes into a run's result.json."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from prcn.lightning_modules import Classifier
from prcn.ops.layers import ConnectomeConv
from prcn.runs.environment import commit, hardware
from prcn.runs.metadata import metadata_of

FORMAT_VERSION = 1
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, ConnectomeConv)
Row = dict[str, float]  # of metrics.csv


def count_filters(model: nn.Module) -> int:
    """Spatial filters, as the paper's Table 2 counts them."""
    spatial = [
        m for m in model.modules() if isinstance(m, _CONVOLUTIONS) and max(m.kernel_size) > 1
    ]
    return sum(m.weight.shape[0] * m.weight.shape[1] for m in spatial)


def count_multiply_adds(model: nn.Module, image_shape: tuple[int, ...]) -> int:
    """Of the convolutions and matrix products, for one image."""
    image = next(model.parameters()).new_zeros(1, *image_shape)
    modes = {module: module.training for module in model.modules()}
    try:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            model.eval()(image)
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    return counter.get_total_flops() // 2


def backend_in_use(model: nn.Module, device: torch.device) -> str:
    """What the connectome layers would run on. Raises if one that was asked for cannot run."""
    names = {m.chosen_backend(device) for m in model.modules() if isinstance(m, ConnectomeConv)}
    return "+".join(sorted(names)) or "torch"


def _backend_that_ran(model: nn.Module, used: Collection[str]) -> str:
    """A layer whose own code calls none of ours counts as the reference: it is plain PyTorch."""
    has_layers = any(isinstance(module, ConnectomeConv) for module in model.modules())
    return "+".join(sorted(used)) or ("reference" if has_layers else "torch")


def _if_measurable(measure: Callable[[], Any]) -> Any:
    """A user's network may defeat a measure in any way, and that must not lose the run."""
    try:
        return measure()
    except Exception:
        return None


def _epoch_scores(history: list[Row], tested: Row | None) -> dict[str, Any]:
    """Those of the tested epoch, or the latest of each if the last weights were tested."""
    rows = history if tested is None else [tested]
    names = "train_loss", "train_accuracy", "val_loss", "val_accuracy"
    scores: dict[str, Any] = {name: row[name] for row in rows for name in names if name in row}
    scores["test_weights"] = "last" if tested is None else "best"
    scores["tested_epoch"] = rows[-1]["epoch"] if rows else None
    return scores


def describe_run(
    model: Classifier, history: list[Row], tested: Row | None = None, backends: Collection[str] = ()
) -> dict[str, Any]:
    """`tested` is the row of the epoch that was tested, if that was chosen by validation.

    `backends` are those that ran.
    """
    metadata, backend = metadata_of(model), _backend_that_ran(model, backends)
    trainer, backbone = model.trainer, model.backbone
    device = trainer.strategy.root_device
    most_epochs = metadata.config["trainer"]["max_epochs"] if metadata.config else len(history)
    result: dict[str, Any] = {"format_version": FORMAT_VERSION}
    result |= {f"test_{name}": value for name, value in model.scores["test"].summary.items()}
    result |= _epoch_scores(history, tested)
    result |= {
        "parameters": _if_measurable(lambda: sum(p.numel() for p in backbone.parameters())),
        "filters": _if_measurable(lambda: count_filters(backbone)),
        "multiply_adds": _if_measurable(lambda: count_multiply_adds(backbone, model.image_shape)),
        "backend": backend,
        "seed": metadata.seed,
        "epochs": min(len(history), most_epochs),  # SWA adds a pass for BatchNorm alone
        "seconds": round(sum(row["seconds"] for row in history), 3),
        "processes": trainer.world_size,
        "hardware": hardware(device),
        "torch": str(torch.__version__),
    }
    measured = {name: value for name, value in result.items() if _is_a_value(value)}
    return measured | {"commit": commit()}


def _is_a_value(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else value is not None
