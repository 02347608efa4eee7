"""Reads a W&B sweep file, and spells out its points as `wandb agent` would."""

import hashlib
import itertools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from .errors import SettingsError
from .run_files import folder_name

MOST_POINTS = 10_000


@dataclass
class Point:
    varied: dict[str, Any]  # the parameters that differ between points
    arguments: list[str]

    @property
    def key(self) -> str:
        """Depends on every argument, so runs with other settings never share a folder."""
        return hashlib.sha256(repr(self.arguments).encode()).hexdigest()[:8]

    @property
    def name(self) -> str:
        words = [f"{name.rpartition('.')[2]}={value}" for name, value in self.varied.items()]
        return f"{folder_name('-'.join(words))}-{self.key}"


@dataclass
class Grid:
    axes: dict[str, list[Any]]
    fixed_arguments: list[str]
    metric: str
    maximize: bool

    def points(self, overridden: Collection[str] = ()) -> list[Point]:
        axes = {
            name: values for name, values in sorted(self.axes.items()) if name not in overridden
        }
        combinations = list(itertools.islice(itertools.product(*axes.values()), MOST_POINTS + 1))
        if len(combinations) > MOST_POINTS:
            raise SettingsError(
                f"The grid has more than {MOST_POINTS:,} points. Give it fewer values."
            )
        points = []
        for values in combinations:
            chosen = dict(zip(axes, values, strict=True))
            varied = {name: value for name, value in chosen.items() if len(axes[name]) > 1}
            points.append(
                Point(varied, [*self.fixed_arguments, *(f"--{k}={v}" for k, v in chosen.items())])
            )
        return points


def _values(name: str, spec: Any) -> list[Any]:
    if isinstance(spec, dict):
        if "value" in spec:
            return [spec["value"]]
        if isinstance(spec.get("values"), list) and spec["values"]:
            return list(spec["values"])
        if isinstance(spec.get("min"), int) and isinstance(spec.get("max"), int):
            return list(range(spec["min"], spec["max"] + 1)[: MOST_POINTS + 1])
    raise SettingsError(
        f"The parameter {name} needs `value`, a list of `values`, or whole `min` and `max`."
    )


def read_grid(path: Path) -> Grid:
    try:
        sweep = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise SettingsError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(sweep, dict) or not isinstance(sweep.get("parameters"), dict):
        raise SettingsError(f"{path} is not a sweep file: it has no `parameters`.")
    if sweep.get("method") != "grid":
        raise SettingsError(f"{path} needs `method: grid`. Other methods run with `wandb sweep`.")
    command = [str(word) for word in sweep.get("command", [])]
    after_fit = command[command.index("fit") + 1 :] if "fit" in command else []
    metric = sweep.get("metric") or {"name": "test_accuracy", "goal": "maximize"}
    return Grid(
        {name: _values(name, spec) for name, spec in sweep["parameters"].items()},
        [word for word in after_fit if not word.startswith("${")],
        metric["name"],
        metric.get("goal") == "maximize",
    )
