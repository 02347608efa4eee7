"""Pools runs that differ in their seed alone, and compares the pools."""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scipy import stats

from . import paper
from .runs import SWITCHED_OFF, Run

_STILL = {"data.rotation": 0.0, "data.shift": 0, "data.scale": 0.0, "data.flip": False}
_TASK = ("data.protocol", "data.rotation", "data.shift")
_MOST = 0.6  # above a half, so that of two recipes at least one is spelled out


@dataclass
class Group:
    settings: dict[str, Any]
    runs: list[Run]
    model: str = ""  # the network, and whatever sets its recipe apart
    task: str = ""  # the data set, and whatever sets its settings apart

    @property
    def data_set(self) -> str:
        return str(self.settings.get("data.class_path", "")).rpartition(".")[2]

    def percent(self, metric: str = "test_accuracy") -> list[float]:
        return [100 * run[metric] for run in self.runs if metric in run]


def partition(groups: list[Group], ignoring: Callable[[str], bool]) -> list[list[Group]]:
    """Sets of groups whose settings agree on all but the ignored names."""
    parts = defaultdict(list)
    for group in groups:
        kept = {name: value for name, value in group.settings.items() if not ignoring(name)}
        parts[json.dumps(kept, sort_keys=True)].append(group)
    return list(parts.values())


def differences(
    group: Group,
    others: list[Group],
    wanted: Callable[[str], bool],
    usual: float = 1,
    always: tuple[str, ...] = (),
) -> list[str]:
    """The group's wanted settings, but for those that at least the share `usual` of others have.

    Those in `always` are given whenever they are set.
    """
    words = []
    for name in sorted({name for other in others for name in other.settings if wanted(name)}):
        value = group.settings.get(name)
        alike = sum(other.settings.get(name) == value for other in others)
        if alike < usual * len(others) or (value and name in always):
            text = "off" if value is None else str(value).removesuffix(".0")
            words.append(f"{name.partition('.')[2]}={text}")
    return words


def is_data(name: str) -> bool:
    return name.startswith("data.") and name != "data.batch_size"


def _is_data_setting(name: str) -> bool:
    return is_data(name) and name != "data.fingerprint"


def _is_recipe(name: str) -> bool:
    return not is_data(name) and not name.startswith("model.backbone.")


def _as_tested(settings: dict[str, Any]) -> dict[str, Any]:
    """Files what only training images undergo with the recipe, since the test is the same."""
    if settings.get("data.transform_test", True):
        return settings
    moved = {
        name.replace("data.", "training."): value
        for name, value in settings.items()
        if name in _STILL or name in SWITCHED_OFF
    }
    kept = {name: value for name, value in settings.items() if name not in SWITCHED_OFF}
    return kept | _STILL | {"data.transform_test": True} | {n: v for n, v in moved.items() if v}


def _order(group: Group) -> tuple[str, int, str]:
    """By task, then as in the paper. Numbers are padded so that 4 comes before 12."""
    task, model = (
        re.sub(r"(?<![\d.])\d+", lambda m: m[0].zfill(9), s) for s in (group.task, group.model)
    )
    return task, paper.identify(group.settings)[0], model


def pool(runs: list[Run]) -> tuple[list[Group], list[Run]]:
    """The groups, and the runs that are left out because they repeat a seed."""
    singles = [
        Group(_as_tested(run["settings"]), [run]) for run in runs if run["status"] == "finished"
    ]
    groups, repeats = [], []
    for alike in partition(singles, lambda name: False):
        by_seed: dict[int, Run] = {}
        for run in (single.runs[0] for single in alike):
            if by_seed.setdefault(run["seed"], run) is not run:
                repeats.append(run)
        groups.append(Group(alike[0].settings, [by_seed[seed] for seed in sorted(by_seed)]))
    for group in groups:
        kin = [other for other in groups if other.data_set == group.data_set]
        group.model = ", ".join(
            [paper.identify(group.settings)[1], *differences(group, kin, _is_recipe, _MOST)]
        )
        apart = differences(group, kin, _is_data_setting, always=_TASK)
        twins = [other for other in kin if not differences(group, [other], _is_data_setting)]
        apart += differences(group, twins, lambda name: name == "data.fingerprint")
        copy = " (JPEG copy)" if group.runs[0].get("jpeg_copy") else ""
        group.task = ", ".join([group.data_set + copy, *apart])
    return sorted(groups, key=_order), repeats


def difference(values: list[float], baseline: list[float]) -> tuple[float, float | None]:
    """Of the means, with the half-width of Welch's 95% interval if the runs allow one."""
    gap = statistics.mean(values) - statistics.mean(baseline)
    if min(len(values), len(baseline)) < 2:
        return gap, None
    parts = [
        (statistics.variance(sample) / len(sample), len(sample)) for sample in (values, baseline)
    ]
    variance = sum(part for part, _ in parts)
    if variance == 0:
        return gap, None
    freedom = variance**2 / sum(part**2 / (count - 1) for part, count in parts)
    return gap, float(stats.t.ppf(0.975, freedom)) * math.sqrt(variance)
