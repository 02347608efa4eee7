"""Permanent Random Connectome networks. Importing this compiles nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ops import NPTNConv2d, PRCConv2d, connectome_conv2d, connectome_pool, convert, set_backend

    from .trained import load, preprocess

__all__ = [
    "NPTNConv2d",
    "PRCConv2d",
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
    return getattr(import_module("prcn.trained" if name in ("load", "preprocess") else "ops"), name)


def __dir__() -> list[str]:
    return __all__
