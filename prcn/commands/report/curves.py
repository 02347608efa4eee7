"""Plots of test accuracy against one data setting, with a line for each model."""

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from prcn.commands.plotting import figure

from .groups import Group, is_data, partition
from .plots import Plot, Suffixes, draw_line, explain_g, shared_task

Line = dict[float, list[float]]  # each run's accuracy, by its place on the x axis

_TEST_RANGES = {
    "rotation": "test rotation (± degrees)",
    "shift": "test shift (± pixels)",
    "scale": "test scale (± fraction)",
    "shear": "test shear (± degrees)",
    "jitter": "test jitter (± fraction)",
    "hue": "test hue (± degrees)",
    "repaint": "test repaint (share)",
    "flip": "test flip (1 is on)",
    "noise": "test noise (standard deviation; white is 1)",
    "occlusion": "test occlusion (share of the image)",
}
_MOST_TICKS = 10
_SIZE = "data.train_size"
_EPOCHS_IN_LABEL = re.compile(r", max_epochs=-?\d+")


def by_test_range(groups: list[Group], out: Path, suffixes: Suffixes = (".png",)) -> Iterator[Plot]:
    for name, label in _TEST_RANGES.items():
        yield from _curves(groups, f"data.test_{name}", label, out, suffixes)


def by_train_size(groups: list[Group], out: Path, suffixes: Suffixes = (".png",)) -> Iterator[Plot]:
    yield from _curves(groups, _SIZE, "training images", out, suffixes)


def _place(group: Group, setting: str) -> float | None:
    if setting == _SIZE:  # release 0.1.0 did not record the size of the whole set
        return group.settings.get(setting) or group.runs[0].get("train_samples")
    return float(group.settings.get(setting, 0))


def _epochs_by_size(family: list[Group]) -> dict[float, int]:
    """Each size's epochs, if they follow the size alone, as when a study keeps the steps equal."""
    epochs: dict[float, int] = {}
    for group in family:
        size = _place(group, _SIZE)
        max_epochs = group.settings.get("trainer.max_epochs")
        if size is None or max_epochs is None:
            return {}
        if size in epochs and epochs[size] != max_epochs:
            return {}
        epochs[size] = max_epochs
    return epochs if len(set(epochs.values())) > 1 else {}


def _lines(family: list[Group], setting: str, epochs_on_axis: bool) -> dict[str, Line]:
    lines: dict[str, Line] = defaultdict(dict)
    for group in family:
        model = _EPOCHS_IN_LABEL.sub("", group.model) if epochs_on_axis else group.model
        if (place := _place(group, setting)) is not None:
            lines[model][place] = group.percent()
    return lines


def _tick_label(place: float, epochs: dict[float, int]) -> str:
    label = f"{place:,.10g}"
    return f"{label}\n({epochs[place]:,} epochs)" if epochs else label


def _curves(
    groups: list[Group], setting: str, label: str, out: Path, suffixes: Suffixes
) -> Iterator[Plot]:
    """A plot for each set of tasks that differ in this setting alone."""
    numbers = itertools.count(1)
    for family in partition(groups, ignoring=lambda name: name == setting or not is_data(name)):
        epochs = _epochs_by_size(family) if setting == _SIZE else {}
        lines = _lines(family, setting, epochs_on_axis=bool(epochs))
        if not any(len(line) > 1 for line in lines.values()):
            continue
        short_name = setting.removeprefix("data.").replace("_", "-")
        path = out / f"accuracy-by-{short_name}-{next(numbers)}"
        legend = [textwrap.fill(model, 80) for model in lines]
        height = 3 + 0.18 * sum(entry.count("\n") + 1 for entry in legend)
        with figure(path, 5.5, height, suffixes) as drawing:
            axes = drawing.add_subplot(xlabel=label, ylabel="test accuracy (%)")
            axes.set_title(textwrap.fill(shared_task(family), 70))
            for number, (entry, line) in enumerate(zip(legend, lines.values(), strict=True)):
                places = sorted(line)
                draw_line(axes, number, entry, places, [line[place] for place in places])
            if setting == _SIZE:
                axes.set_xscale("log")
                axes.minorticks_off()
            ticks = sorted({place for line in lines.values() for place in line})
            ticks = ticks[:: 1 + len(ticks) // _MOST_TICKS]
            axes.set_xticks(ticks, [_tick_label(tick, epochs) for tick in ticks])
            drawing.legend(*axes.get_legend_handles_labels(), loc="outside upper left", fontsize=8)
            explain_g(drawing, family)
        caption = f"{shared_task(family)}: test accuracy by {label}, mean ± standard deviation."
        yield caption, path.with_suffix(".png")
