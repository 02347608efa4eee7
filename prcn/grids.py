"""The names that release 0.1.0 had here. Sweep files are now read in `prcn.sweep`."""

from pathlib import Path

from .errors import SettingsError
from .run_files import folder_name
from .sweep.file import read_sweep
from .sweep.points import MOST_POINTS, Grid, Point

__all__ = ["MOST_POINTS", "Grid", "Point", "folder_name", "read_grid"]


def read_grid(path: Path) -> Grid:
    sweep = read_sweep(path)
    if sweep.method != "grid":
        raise SettingsError(f"{path} needs `method: grid`. `prcn sweep` runs the other methods.")
    return sweep.grid()
