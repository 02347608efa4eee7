"""Pools runs that differ in their seed alone, and compares the pools."""

import json
import re
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scipy import stats

from prcn.runs.identity import TRANSFORMATIONS

from . import paper
from .runs import Run
from .tasks import as_tested, own_test_ranges

# A heading gives these whenever they are set, though all runs may share them.
_ALWAYS_IN_HEADINGS = (
    "data.protocol",
    "data.rotation",
    "data.shift",
    "data.shear",
    "data.train_size",
    "data.test_noise",
    "data.test_occlusion",
    *(f"data.test_{name}" for name in TRANSFORMATIONS),
)
# A label leaves out a setting that this share of the groups have. It is above a half, so that of
# two recipes at least one is spelled out.
_USUAL_SHARE = 0.6
_SECTION = re.compile(r"^(data|model|trainer|training)\.")
_WHEN_UNSET = {"data.train_size": "all", "test_weights": "last"}


@dataclass
class Group:
    settings: dict[str, Any]
    runs: list[Run]
    model: str = ""  # the network, and whatever sets its recipe apart
    task: str = ""  # the data set, and whatever sets its settings apart

    @property
    def data_set(self) -> str:
        return _data_set(self.settings)

    def percent(self, metric: str = "test_accuracy") -> list[float]:
        return [100 * run[metric] for run in self.runs if run.get(metric) is not None]


def _data_set(settings: dict[str, Any]) -> str:
    return str(settings.get("data.class_path", "")).rpartition(".")[2]


def _whole_floats_as_ints(settings: dict[str, Any]) -> dict[str, Any]:
    """A range of 30 is one of 30.0. To Lightning's Trainer, 1 and 1.0 differ."""
    whole = {
        name: int(value)
        for name, value in settings.items()
        if isinstance(value, float) and value.is_integer() and not name.startswith("trainer.")
    }
    return settings | whole


def partition(groups: list[Group], ignoring: Callable[[str], bool]) -> list[list[Group]]:
    """Sets of groups whose settings agree on all but the ignored names."""
    parts = defaultdict(list)
    for group in groups:
        kept = {name: value for name, value in group.settings.items() if not ignoring(name)}
        parts[json.dumps(_whole_floats_as_ints(kept), sort_keys=True, default=str)].append(group)
    return list(parts.values())


def _in_words(name: str, value: Any) -> str:
    if value is None:
        value = _WHEN_UNSET.get(name, "off")
    elif name.endswith(".class_path"):
        value = value.rpartition(".")[2]
    elif isinstance(value, float):
        value = str(value).removesuffix(".0")
    return f"{_SECTION.sub('', name).removesuffix('.class_path')}={value}"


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
            words.append(_in_words(name, value))
    return words


def is_data(name: str) -> bool:
    return name.startswith("data.") and name != "data.batch_size"


def _is_data_setting(name: str) -> bool:
    return is_data(name) and name != "data.fingerprint"


def _is_recipe(name: str) -> bool:
    if name.startswith(("optimizer.", "lr_scheduler.")):
        return False  # `_class_and_arguments` words these
    return not is_data(name) and not name.startswith("model.backbone.")


def _class_and_arguments(group: Group, others: list[Group], key: str) -> list[str]:
    """An optimiser or scheduler, with the arguments that differ from others of its class."""
    name = f"{key}.class_path"
    if name not in group.settings:
        return []
    same_class = [other for other in others if other.settings.get(name) == group.settings[name]]
    words = differences(group, same_class, lambda setting: setting.startswith(f"{key}."))
    if len(same_class) < len(others):
        words.insert(0, _in_words(name, group.settings[name]))
    return words


def _model_label(group: Group, same_data_set: list[Group]) -> str:
    beside_a_test_range = tuple(
        f"training.{name}" for name in TRANSFORMATIONS if f"data.test_{name}" in group.settings
    )
    words = [paper.identify(group.settings)[1]]
    words += differences(group, same_data_set, _is_recipe, _USUAL_SHARE, beside_a_test_range)
    words += _class_and_arguments(group, same_data_set, "optimizer")
    words += _class_and_arguments(group, same_data_set, "lr_scheduler")
    if leaked := max(run.get("test_images_trained_on", 0) for run in group.runs):
        words.append(f"pretrained on {leaked:,} test images")
    return ", ".join(words)


def _task_label(group: Group, same_data_set: list[Group]) -> str:
    words = [f"{group.data_set} (JPEG copy)" if group.runs[0].get("jpeg_copy") else group.data_set]
    words += differences(group, same_data_set, _is_data_setting, always=_ALWAYS_IN_HEADINGS)
    # The fingerprint shows only where nothing else tells two copies of the data apart.
    same_settings = [other for other in same_data_set if _data_of(other) == _data_of(group)]
    words += differences(group, same_settings, lambda name: name == "data.fingerprint")
    return ", ".join(words)


def _data_of(group: Group) -> dict[str, Any]:
    return {name: value for name, value in group.settings.items() if _is_data_setting(name)}


def _padded(text: str) -> str:
    """So that 4 sorts before 12."""
    return re.sub(r"(?<![\d.])\d+", lambda number: number[0].zfill(9), text)


def _order(group: Group) -> tuple[str, int, str]:
    """By task, then as in the paper."""
    return _padded(group.task), paper.identify(group.settings)[0], _padded(group.model)


def pool(runs: list[Run]) -> tuple[list[Group], list[Run]]:
    """The groups, and the runs that are left out because they repeat a seed."""
    by_data_set = defaultdict(list)
    for run in runs:
        if run["status"] == "finished":
            by_data_set[_data_set(run["settings"])].append(run)
    groups, repeats = [], []
    for own_runs in by_data_set.values():
        own_groups, own_repeats = _pool_one_data_set(own_runs)
        groups += own_groups
        repeats += own_repeats
    return sorted(groups, key=_order), repeats


def _pool_one_data_set(runs: list[Run]) -> tuple[list[Group], list[Run]]:
    own_ranges = own_test_ranges([run["settings"] for run in runs])
    singles = [Group(as_tested(run["settings"], own_ranges), [run]) for run in runs]
    groups, repeats = [], []
    for alike in partition(singles, ignoring=lambda name: False):
        by_seed: dict[int, Run] = {}
        for single in alike:
            (run,) = single.runs
            if run["seed"] in by_seed:
                repeats.append(run)
            else:
                by_seed[run["seed"]] = run
        groups.append(Group(alike[0].settings, [by_seed[seed] for seed in sorted(by_seed)]))
    for group in groups:
        group.model = _model_label(group, groups)
        group.task = _task_label(group, groups)
    return groups, repeats


def difference(values: list[float], baseline: list[float]) -> tuple[float, float | None]:
    """Of the means, with the half-width of Welch's 95% interval if the runs allow one."""
    gap = statistics.mean(values) - statistics.mean(baseline)
    too_few = min(len(values), len(baseline)) < 2
    if too_few or statistics.variance(values) == statistics.variance(baseline) == 0:
        return gap, None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # where one side's seeds all tie
        interval = stats.ttest_ind(values, baseline, equal_var=False).confidence_interval()
    return gap, float(interval.high - interval.low) / 2
