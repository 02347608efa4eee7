"""Reads what a run recorded, for `sweep` and `report`. It needs neither torch nor Lightning."""

import contextlib
import csv
import json
import math
import re
from pathlib import Path
from typing import Any

from .errors import DivergedError, StorageError
from .released import under_prcn
from .run_files import METRICS, RESULT

# They decide where and how a run is carried out or shown, not what it learns.
INCIDENTAL = {
    "wandb",
    "model.compile",
    "model.cuda_graph",
    "model.backbone.backend",
    "data.url",
    "data.max_memory_mb",
    "trainer.accelerator",
    "trainer.benchmark",
    "trainer.strategy",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.logger",
    "trainer.log_every_n_steps",
    "trainer.enable_progress_bar",
    "trainer.enable_model_summary",
    "trainer.default_root_dir",
    "trainer.profiler",
}

# Each has a range for training, data.NAME, and may have another for testing, data.test_NAME.
MOVES = ("rotation", "shift", "scale", "shear", "flip")
TRANSFORMATIONS = (*MOVES, "jitter", "hue", "repaint")
# These have only data.test_NAME.
CORRUPTIONS = ("noise", "occlusion")
TEST_ONLY = tuple(f"data.test_{name}" for name in TRANSFORMATIONS + CORRUPTIONS)


# A bundled class can be named through its package, or through the module that defines it.
_DEFINING_MODULE = re.compile(
    r"^(prcn\.lightning_modules\.backbones|prcn\.datamodules)"
    r"\.(?:mnist|stack|densenet|torchvision_models|eth80|cifar10|image_folder|arrays)(\.\w+)$"
)


def essential(settings: dict[str, Any]) -> dict[str, Any]:
    """Dotted settings without the incidental and unset ones, and with one name for each class."""
    kept = {}
    for name, value in settings.items():
        if name in INCIDENTAL or value is None:
            continue
        if name.endswith("class_path"):
            value = _DEFINING_MODULE.sub(r"\1\2", under_prcn(value))
        kept[name] = value
    return kept


def read_result(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / RESULT).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StorageError(f"its {RESULT} cannot be read: {error}") from error


def refuse_divergence(result: dict[str, Any]) -> None:
    """Release 0.1.0 wrote a result for a run whose loss was NaN."""
    for name, value in result.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise DivergedError(f"it diverged: its {name} is {value}")


def logged_numbers(folder: Path) -> dict[str, float]:
    """Those in result.json, and the last in each other column of metrics.csv, if finite."""
    last = {}
    if (folder / METRICS).exists():
        with (folder / METRICS).open(encoding="utf-8", errors="replace", newline="") as file:
            for row in csv.DictReader(file):
                for name, text in row.items():
                    with contextlib.suppress(TypeError, ValueError):  # a blank, or text
                        last[name] = float(text)
    result = read_result(folder)
    refuse_divergence(result)
    last |= {name: value for name, value in result.items() if type(value) in (int, float)}
    return {name: value for name, value in last.items() if math.isfinite(value)}
