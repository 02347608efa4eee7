"""Sorts a run's data settings into its task, which is how it was tested, and its recipe.

Afterwards `data.*` describes the test, and `training.*` what only training images underwent.
"""

import itertools
from typing import Any

from prcn.runs.identity import MOVES, TRANSFORMATIONS, Settings

from .runs import Run

# Every config names these, also when they are off. The others are then left out.
_NOT_MOVED = {"rotation": 0.0, "shift": 0, "scale": 0.0, "flip": False}
_TRAINING_ONLY = {"data.augment", "data.redraw", "data.train_size"}
TRAIN_SIZE = "training.train_size"


def is_data(name: str) -> bool:
    return name.startswith("data.") and name != "data.batch_size"


def is_partly_tested(run: Run) -> bool:
    if "test_metrics" in run:
        return "share_of_test_set" in run
    return "trainer.limit_test_batches" in run["settings"]  # an earlier release's record


def _as_training(settings: Settings, names: set[str]) -> Settings:
    return {
        name.replace("data.", "training.", 1) if name in names else name: value
        for name, value in settings.items()
    }


def by_what_was_tested(settings: list[Settings], runs: list[Run]) -> list[Settings]:
    """A data setting is the training's if two runs that differ in it had the same test batches."""
    tests = []
    for own, run in zip(settings, runs, strict=True):
        test = run.get("test_batches_hash"), {n: x for n, x in own.items() if is_data(n)}
        if test[0] and test not in tests:
            tests.append(test)
    same: list[set[str]] = []
    other: list[set[str]] = []
    for (hash_a, a), (hash_b, b) in itertools.combinations(tests, 2):
        differing = {name for name in a | b if a.get(name) != b.get(name)}
        (same if hash_a == hash_b else other).append(differing)
    training_only = {name for names in same for name in names} - {"data.class_path"}
    for names in other:
        if names <= training_only:  # one of them does change the test
            training_only -= names
    return [_as_training(own, training_only) for own in settings]


def _trained(settings: Settings, name: str) -> Any:
    return settings.get(f"data.{name}", _NOT_MOVED.get(name, 0))


def _tested_by_default(settings: Settings, name: str) -> Any:
    if settings.get("data.transform_test", True):
        return _trained(settings, name)
    return _NOT_MOVED.get(name, 0)


def _tested(settings: Settings, name: str) -> Any:
    return settings.get(f"data.test_{name}", _tested_by_default(settings, name))


def own_test_ranges(runs: list[Settings]) -> set[str]:
    """The transformations for which any of the runs sets a test range that makes a difference."""
    return {
        name
        for settings in runs
        for name in TRANSFORMATIONS
        if _tested(settings, name) != _tested_by_default(settings, name)
    }


def as_tested(settings: Settings, own_ranges: set[str]) -> Settings:
    """For those in `own_ranges`, every run gets both a test range and a training range."""
    filed = {f"data.{name}": off for name, off in _NOT_MOVED.items()} | settings
    filed["data.transform_test"] = True
    transform_test = settings.get("data.transform_test", True)
    for name in TRANSFORMATIONS:
        trained, tested = _trained(settings, name), _tested(settings, name)
        filed.pop(f"data.test_{name}", None)
        if name in own_ranges:
            filed.pop(f"data.{name}", None)
            filed[f"data.test_{name}"] = tested
            filed[f"training.{name}"] = trained
        elif not transform_test:
            filed.pop(f"data.{name}", None)
            if name in _NOT_MOVED:
                filed[f"data.{name}"] = tested
            if trained:
                filed[f"training.{name}"] = trained

    if not transform_test:
        if "data.border" in filed and not own_ranges & set(MOVES):
            filed["training.border"] = filed.pop("data.border")
        # Its validation images were left alone, unlike those of a run that only sets test ranges.
        if settings.get("data.val_fraction") and any(_trained(settings, n) for n in own_ranges):
            filed["training.transform_test"] = False
    is_ours = str(settings.get("data.class_path")).startswith("prcn.")
    return _as_training(filed, _TRAINING_ONLY if is_ours else set())
