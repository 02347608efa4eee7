"""Permanent Random Connectome networks. Importing this compiles nothing."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# Installed, ops, datamodules and lightning_modules lie inside this folder. In a checkout, they lie
# beside it.
if not (Path(__file__).parent / "ops").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from .ops import (
        NPTNConv2d,
        PRCConv1d,
        PRCConv2d,
        PRCConv3d,
        connectome_conv2d,
        connectome_pool,
        convert,
        set_backend,
    )
    from .trained import load, preprocess

__all__ = [
    "NPTNConv2d",
    "PRCConv1d",
    "PRCConv2d",
    "PRCConv3d",
    "connectome_conv2d",
    "connectome_pool",
    "convert",
    "load",
    "preprocess",
    "set_backend",
]


def __getattr__(name: str) -> Any:
    """Names load at first use, so `prcn --help` is instant and the layers need no Lightning."""
    if name not in __all__:
        raise AttributeError(f"module 'prcn' has no attribute {name!r}")
    module = "prcn.trained" if name in ("load", "preprocess") else "prcn.ops"
    return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return __all__
