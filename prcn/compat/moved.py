"""Makes a moved module or name import from its old place, for programs, configs and pickles."""

import pkgutil
import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from .old_names import MOVED_MODULES, MOVED_NAMES

_PACKAGES_WITH_MOVED_MODULES = {name.rpartition(".")[0] for name in MOVED_MODULES}


def present_name(module: str) -> str:
    """A module moves with its package, unless it has an entry of its own."""
    if module in MOVED_MODULES:
        return MOVED_MODULES[module]
    package, dot, rest = module.rpartition(".")
    return f"{present_name(package)}.{rest}" if dot else module


def _old_attribute(module: str, name: str) -> Any:
    if name in MOVED_NAMES.get(module, {}):
        return pkgutil.resolve_name(MOVED_NAMES[module][name])
    if f"{module}.{name}" in MOVED_MODULES:
        return import_module(f"{module}.{name}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_old_attribute, self.name)
        # Importing the old module `ops.convert` later would hide the function of that name.
        for name in list(vars(module)):
            if (old := f"{self.name}.{name}") in MOVED_MODULES:
                sys.modules[old] = import_module(MOVED_MODULES[old])


class Alias(Loader):
    """Puts the very module in the place of its old name, and not a second copy of it."""

    def __init__(self, present: str) -> None:
        self.present = present

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self.present)


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("prcn."):
            return None
        if (present := present_name(name)) != name:
            return ModuleSpec(name, Alias(present)) if find_spec(present) else None
        if name not in MOVED_NAMES and name not in _PACKAGES_WITH_MOVED_MODULES:
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                spec.loader = _WithOldNames(name, str(spec.origin))
                return spec
        return None


def install() -> None:
    sys.meta_path.insert(0, _Finder())
