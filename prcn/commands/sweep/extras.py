"""Optuna and submitit are installed by the extra `sweeps`."""

from importlib import import_module

from prcn.errors import SettingsError


def require(package: str, purpose: str) -> None:
    try:
        import_module(package)
    except ImportError as error:
        raise SettingsError(
            f"{purpose} needs {package}. Install it with: pip install {package}"
        ) from error
