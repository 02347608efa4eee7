"""What goes into a run's result.json."""

import copy
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prcn.lightning_modules import Classifier
from prcn.ops import backends
from prcn.ops.layers import ConnectomeConv2d

FORMAT_VERSION = 1


def count_filters(model: nn.Module) -> int:
    """Two-dimensional spatial filters, as the paper's Table 2 counts them."""
    spatial = [m for m in model.modules() if isinstance(m, nn.Conv2d | ConnectomeConv2d)]
    return sum(m.weight.shape[0] * m.weight.shape[1] for m in spatial if m.kernel_size != (1, 1))


def count_multiply_adds(model: nn.Module, image_shape: tuple[int, ...]) -> int:
    """Of the convolutions and linear layers, for one image."""
    model, total = copy.deepcopy(model).cpu().float().eval(), 0
    backends.set_backend(model, "reference")

    def count(layer: nn.Module, _: Any, out: Tensor) -> None:
        nonlocal total
        channels = layer.out_features if isinstance(layer, nn.Linear) else out.shape[1]
        total += layer.get_parameter("weight").numel() * out.numel() // channels

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | ConnectomeConv2d | nn.Linear):
            layer.register_forward_hook(count)
    with torch.no_grad():
        model(torch.zeros(1, *image_shape))
    return total


def backend_in_use(model: nn.Module, device: torch.device) -> str:
    """That of the connectome layers, or "torch" for a network that has none."""
    layers = [layer for layer in model.modules() if isinstance(layer, ConnectomeConv2d)]
    names = {backends.choose(m.backend, device.type, m.weight.dtype, m.CMP) for m in layers}
    return "+".join(sorted(names)) or "torch"


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    names = (
        [line for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    name = names[0].partition(":")[2].strip() if names else platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def commit() -> str | None:
    """Of the checkout that this code runs from, if it is one."""
    checkout = Path(__file__).parent.parent
    if not (checkout / ".git").exists():
        return None
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return (
            subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip()
            or None
        )
    except OSError:
        return None


def describe_run(model: Classifier, history: list[dict[str, float]]) -> dict[str, Any]:
    trainer, backbone = model.trainer, model.backbone
    device = trainer.strategy.root_device
    result: dict[str, Any] = {"format_version": FORMAT_VERSION}
    result |= {f"test_{name}": value for name, value in model.scores["test"].summary.items()}
    result |= {
        name: value for row in history for name, value in row.items() if name.startswith("val_")
    }
    return result | {
        "parameters": sum(parameter.numel() for parameter in backbone.parameters()),
        "filters": count_filters(backbone),
        "multiply_adds": count_multiply_adds(backbone, model.image_shape)
        if model.image_shape
        else None,
        "backend": backend_in_use(backbone, device),
        "seed": model.seed,
        "epochs": len(history),
        "seconds": round(sum(row["seconds"] for row in history), 3),
        "processes": trainer.world_size,
        "hardware": hardware(device),
        "torch": str(torch.__version__),
        "commit": commit(),
    }
