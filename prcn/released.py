"""Keeps what was written for release 0.1.0 working: its imports, class paths and records.

It installed `ops`, `datamodules` and `lightning_modules` under those bare names. They now lie under
`prcn`, and a bare name stands for ours wherever the user has no module of that name.
"""

import pkgutil
import re
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

BARE_NAMES = ("ops", "datamodules", "lightning_modules")
MOVED_MODULES = {
    "prcn.lightning_modules.run_folder": "prcn.lightning_modules.callbacks.run_folder",
    "prcn.lightning_modules.wandb_logging": "prcn.lightning_modules.callbacks.wandb_logging",
    "prcn.lightning_modules.writing": "prcn.writing",
}

# Its config.yaml spells out Lightning's defaults of that time, and its result.json does not say
# which settings were changed. These are the ones that are not null.
_TRAINER_SETTINGS_OF_A_PLAIN_RUN = {
    "fast_dev_run": False,
    "max_steps": -1,
    "overfit_batches": 0,
    "check_val_every_n_epoch": 1,
    "num_sanity_val_steps": 0,
    "accumulate_grad_batches": 1,
    "inference_mode": True,
    "use_distributed_sampler": True,
    "detect_anomaly": False,
    "barebones": False,
    "sync_batchnorm": False,
    "reload_dataloaders_every_n_epochs": 0,
    "enable_autolog_hparams": True,
}


def changed_trainer_settings(trainer: dict[str, Any]) -> dict[str, Any]:
    """Stands in for `trainer_settings` in a result.json that lacks it."""
    return {
        name: value
        for name, value in trainer.items()
        if value is not None and value != _TRAINER_SETTINGS_OF_A_PLAIN_RUN.get(name)
    }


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


def upgraded_config(config: Any) -> Any:
    """A copy of a config that the release stored. In those, a bare name is always ours."""
    if isinstance(config, list):
        return [upgraded_config(item) for item in config]
    if not isinstance(config, dict):
        return config
    return {
        key: under_prcn(value) if key == "class_path" else upgraded_config(value)
        for key, value in config.items()
    }


def _is_aliased(package: str) -> bool:
    return package in sys.modules and sys.modules[package] is sys.modules.get(f"prcn.{package}")


class _SubmoduleAliases(MetaPathFinder, Loader):
    """Makes `ops.layers` the very module `prcn.ops.layers`, and not a second copy of it."""

    @staticmethod
    def _present_name(name: str) -> str:
        return MOVED_MODULES.get(under_prcn(name), under_prcn(name))

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        is_ours = _is_bare(name) and _is_aliased(name.partition(".")[0])
        if (is_ours or name in MOVED_MODULES) and find_spec(self._present_name(name)):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._present_name(module.__name__))


_SUBMODULE_ALIASES = _SubmoduleAliases()


def _users_module(name: str, our_file: str) -> ModuleSpec | None:
    """One that Python passed over for ours: it lies later on the path, or has no __init__.py."""
    ours = Path(our_file).resolve()
    our_folder = ours.parent.parent if ours.name == "__init__.py" else ours.parent
    our_folders = our_folder, Path(__file__).resolve().parent.parent
    elsewhere = [folder for folder in sys.path if Path(folder).resolve() not in our_folders]
    spec = PathFinder.find_spec(name, elsewhere)
    if spec is None:
        return None
    if spec.origin is None:
        folders = list(spec.submodule_search_locations or [])
        spec.submodule_search_locations = folders  # or Python would search the whole path again
        has_code = any(any(Path(folder).rglob("*.py")) for folder in folders)
        return spec if has_code else None
    is_another_alias = b"prcn.released" in Path(spec.origin).read_bytes()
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
