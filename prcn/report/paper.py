"""The paper's names for its networks, and its accuracies where we have them (Table 2)."""

from typing import Any

_B = {"widths": [12, 24, 48, 48], "hidden": [300, 200]}
_C = {"widths": [12, 24, 48, 64, 128], "hidden": []}
_RANDOM, _IDENTITY = {"connectome": "random"}, {"connectome": "identity"}
_MNIST_PRC = {"G": 3, "pooling_net": True}
_DENSE = {"growth": 12, "bottlenecks": 2}
_FROM_THE_DATA = ("in_channels", "num_classes")

# Name, backbone class, its arguments, and the accuracy on ETH-80's random split.
NETWORKS: list[tuple[str, str, dict[str, Any], float | None]] = [
    ("ConvNet (36)", "MNISTConvNet", {"width": 36, "pooling_net": False}, None),
    ("ConvNet FC", "MNISTConvNet", {"width": 36, "pooling_net": True}, None),
    ("ConvNet (512)", "MNISTConvNet", {"width": 512, "pooling_net": False}, None),
    ("NPTN (12, 3)", "MNISTNPTN", {"G": 3}, None),
    ("PRC-NPTN (12, 3)", "MNISTPRC", _MNIST_PRC | _RANDOM, None),
    ("PRC-NPTN (12, 3), identity", "MNISTPRC", _MNIST_PRC | _IDENTITY, None),
    ("ConvNet B", "ConvNet", _B | {"pointwise": False}, 95.61),
    ("ConvNet B (1×1)", "ConvNet", _B | {"pointwise": True}, 94.54),
    ("NPTN-large B (3)", "NPTN", _B | {"G": 3}, 94.63),
    ("NPTN-small B (3)", "NPTN", _B | {"G": 3, "widths": [12, 8, 24, 48]}, 95.09),
    ("PRC-NPTN B (8, 2)", "PRCNet", _B | _RANDOM | {"G": 8, "CMP": 2}, 96.72),
    ("ConvNet C", "ConvNet", _C | {"pointwise": False}, 93.90),
    ("ConvNet C (1×1)", "ConvNet", _C | {"pointwise": True}, 95.98),
    ("PRC-NPTN C (8, 2)", "PRCNet", _C | _RANDOM | {"G": 8, "CMP": 2}, 95.93),
    ("PRC-NPTN C (8, 4)", "PRCNet", _C | _RANDOM | {"G": 8, "CMP": 4}, 96.40),
    ("PRC-NPTN C (8, 4), identity", "PRCNet", _C | _IDENTITY | {"G": 8, "CMP": 4}, None),
    ("DenseNet", "DenseNet", _DENSE, None),
    ("DenseNet-PRC (12, 4)", "DenseNetPRC", _DENSE | _RANDOM | {"G": 12, "CMP": 4}, None),
]


def identify(settings: dict[str, Any]) -> tuple[int, str, float | None]:
    """A backbone's place in the paper's order, its name, and the paper's accuracy on this task."""
    prefix = "model.backbone."
    arguments = {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}
    kind = arguments.pop("class_path").removeprefix("prcn.lightning_modules.backbones.")
    arguments = {name: value for name, value in arguments.items() if name not in _FROM_THE_DATA}
    task = [
        settings.get(f"data.{name}") for name in ("class_path", "protocol", "rotation", "shift")
    ]
    is_the_papers_task = task == ["prcn.datamodules.ETH80", "random", 0, 0]
    for place, (name, known_kind, known_arguments, accuracy) in enumerate(NETWORKS):
        if (kind, arguments) == (known_kind, known_arguments):
            return (
                place,
                name,
                accuracy if is_the_papers_task else None,
            )
    return len(NETWORKS), f"{kind}({', '.join(f'{k}={v}' for k, v in arguments.items())})", None
