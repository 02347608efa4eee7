"""The bare names of release 0.1.0.

It installed `ops`, `datamodules` and `lightning_modules` under those bare names. They now lie under
`prcn`, and a bare name stands for ours wherever the user has no module of that name.
"""

import pkgutil
import re
import sys
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

from .moved import Alias

BARE_NAMES = ("ops", "datamodules", "lightning_modules")


def _is_bare(class_path: str) -> bool:
    package, dot, _ = class_path.partition(".")
    return bool(dot) and package in BARE_NAMES


def under_prcn(class_path: str) -> str:
    """A class path that is known to be ours, by its present name. Imports nothing."""
    return f"prcn.{class_path}" if _is_bare(class_path) else class_path


def _resolves(class_path: str) -> bool:
    try:
        pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError):
        return False
    return True


def present_class_path(class_path: str) -> str:
    """As `under_prcn`, unless the user has a module of that name with such a class in it."""
    if not _is_bare(class_path) or not _resolves(under_prcn(class_path)):
        return class_path
    package = class_path.partition(".")[0]
    is_the_users = _resolves(class_path) and not _is_aliased(package)
    return class_path if is_the_users else under_prcn(class_path)


def with_present_class_paths(argument: str) -> str:
    """A flag or a config's text, with `present_class_path` applied to what looks like one."""
    bare_path = rf"(?<![\w./-])({'|'.join(BARE_NAMES)})(\.\w+)+"
    return re.sub(bare_path, lambda match: present_class_path(match[0]), argument)


def _is_aliased(package: str) -> bool:
    return package in sys.modules and sys.modules[package] is sys.modules.get(f"prcn.{package}")


class _SubmoduleAliases(MetaPathFinder):
    """Makes `ops.layers` the very module `prcn.ops.layers`."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        is_ours = _is_bare(name) and _is_aliased(name.partition(".")[0])
        if is_ours and find_spec(under_prcn(name)):
            return ModuleSpec(name, Alias(under_prcn(name)))
        return None


_SUBMODULE_ALIASES = _SubmoduleAliases()


def _users_module(name: str, our_file: str) -> ModuleSpec | None:
    """One that Python passed over for ours: it lies later on the path, or has no __init__.py."""
    ours = Path(our_file).resolve()
    our_folder = ours.parent.parent if ours.name == "__init__.py" else ours.parent
    our_folders = our_folder, Path(__file__).resolve().parents[2]
    elsewhere = [folder for folder in sys.path if Path(folder).resolve() not in our_folders]
    spec = PathFinder.find_spec(name, elsewhere)
    if spec is None:
        return None
    if spec.origin is None:
        folders = list(spec.submodule_search_locations or [])
        spec.submodule_search_locations = folders  # or Python would search the whole path again
        has_code = any(any(Path(folder).rglob("*.py")) for folder in folders)
        return spec if has_code else None
    is_another_alias = b"prcn.compat.bare_names" in Path(spec.origin).read_bytes()
    return None if is_another_alias else spec


def alias(name: str) -> None:
    """Called while a bare name is being imported. Puts the module that it means in its place."""
    if spec := _users_module(name, str(sys.modules[name].__file__)):
        sys.modules[name] = module_from_spec(spec)
        assert spec.loader is not None
        spec.loader.exec_module(sys.modules[name])
        return
    import_module(f"prcn.{name}")
    # Importing a loaded submodule again would hide a function of its name, such as ops.convert.
    for loaded, module in list(sys.modules.items()):
        if f"{loaded}.".startswith(f"prcn.{name}."):
            sys.modules[loaded.removeprefix("prcn.")] = module
    if _SUBMODULE_ALIASES not in sys.meta_path:
        sys.meta_path.insert(0, _SUBMODULE_ALIASES)
