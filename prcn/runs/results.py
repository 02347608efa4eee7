"""Reads a run's results, for `sweep` and `report`. It needs neither torch nor Lightning."""

import contextlib
import csv
import json
import math
from pathlib import Path
from typing import Any

from prcn.errors import DivergedError, StorageError

from .files import METRICS, RESULT


def read_result(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / RESULT).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StorageError(f"its {RESULT} cannot be read: {error}") from error


def refuse_divergence(result: dict[str, Any]) -> None:
    """An old result may be that of a run whose loss was NaN."""
    for name, value in result.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise DivergedError(f"it diverged: its {name} is {value}")


def read_history(folder: Path) -> list[dict[str, float]]:
    """The numbers in each row of metrics.csv."""
    rows: list[dict[str, float]] = []
    if (folder / METRICS).exists():
        with (folder / METRICS).open(encoding="utf-8", errors="replace", newline="") as file:
            for row in csv.DictReader(file):
                rows.append({})
                for name, text in row.items():
                    with contextlib.suppress(TypeError, ValueError):  # a blank, or text
                        rows[-1][name] = float(text)
    return rows


def logged_numbers(folder: Path) -> dict[str, float]:
    """Those in result.json, and the last in each other column of metrics.csv, if finite."""
    last = {name: value for row in read_history(folder) for name, value in row.items()}
    result = read_result(folder)
    refuse_divergence(result)
    last |= {name: value for name, value in result.items() if type(value) in (int, float)}
    return {name: value for name, value in last.items() if math.isfinite(value)}
