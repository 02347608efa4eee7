"""Permanent Random Connectome networks. Importing this compiles nothing."""

import sys
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .compat import moved


class _FoldersOfACheckout(MetaPathFinder):
    """Installed, these packages lie inside this folder. In a checkout, they lie beside it."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name in ("prcn.ops", "prcn.datamodules", "prcn.lightning_modules"):
            return PathFinder.find_spec(name, [str(Path(__file__).parent.parent)])
        return None


if not (Path(__file__).parent / "ops").is_dir():
    sys.meta_path.insert(0, _FoldersOfACheckout())
moved.install()

if TYPE_CHECKING:
    from prcn.commands.loading import load, preprocess
    from prcn.ops import (
        NPTNConv2d,
        PRCConv1d,
        PRCConv2d,
        PRCConv3d,
        connectome_conv2d,
        connectome_pool,
        convert,
        load_converted,
        set_backend,
    )

__all__ = [
    "NPTNConv2d",
    "PRCConv1d",
    "PRCConv2d",
    "PRCConv3d",
    "connectome_conv2d",
    "connectome_pool",
    "convert",
    "load",
    "load_converted",
    "preprocess",
    "set_backend",
]


def __getattr__(name: str) -> Any:
    """Names load at first use, so `prcn --help` is instant and the layers need no Lightning."""
    if name not in __all__:
        raise AttributeError(f"module 'prcn' has no attribute {name!r}")
    module = "prcn.commands.loading" if name in ("load", "preprocess") else "prcn.ops"
    return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return __all__
