"""What a run's results depend on."""

import re
from typing import Any

from prcn.compat.bare_names import under_prcn

# They decide where and how a run is carried out or shown, not what it learns.
RUNTIME_ONLY = {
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


def result_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The dotted settings that affect results, with one name for each class."""
    kept = {}
    for name, value in settings.items():
        if name in RUNTIME_ONLY or value is None:
            continue
        if name.endswith("class_path"):
            value = _DEFINING_MODULE.sub(r"\1\2", under_prcn(value))
        kept[name] = value
    return kept
