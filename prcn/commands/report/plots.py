"""The report's plots. Each function writes the ones that the runs allow, and yields their files."""

import itertools
import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prcn.commands.plotting import COLOURS, MARKERS, figure

from . import paper
from .groups import Group, partition
from .tasks import is_data

Plot = tuple[str, Path]  # caption, PNG file
Suffixes = tuple[str, ...]
Level = tuple[float, float]  # rotation, shift

_LEVEL = ("data.rotation", "data.shift")
_GRID = ("model.backbone.G", "model.backbone.CMP")
_LINE_STYLES = ("-", "--", ":", "-.")  # the next one, each time that the colours run out


def notes_on_g(groups: list[Group]) -> list[str]:
    """What G counts in these backbones: one sentence for each meaning."""
    names = defaultdict(set)
    for group in groups:
        meaning = paper.meaning_of_g(group.settings)
        if meaning and "model.backbone.G" in group.settings:
            names[meaning].add(group.settings["model.backbone.class_path"].rpartition(".")[2])
    return [
        f"G counts {meaning} in {' and '.join(sorted(names[meaning]))}."
        for meaning in sorted(names)
    ]


def explain_g(drawing: Figure, groups: list[Group]) -> None:
    """In the picture itself, since a PDF goes into a paper without our caption."""
    if notes := notes_on_g([group for group in groups if "G=" in group.model]):
        drawing.supxlabel("\n".join(notes), size=7)


def line_style(number: int) -> dict[str, Any]:
    lap, place = divmod(number, len(COLOURS))
    dashes = _LINE_STYLES[lap % len(_LINE_STYLES)]
    return {"color": COLOURS[place], "marker": MARKERS[place], "linestyle": dashes}


def draw_line(
    axes: Axes, number: int, label: str, places: list[float], samples: list[list[float]]
) -> None:
    """The mean of each sample, with its standard deviation."""
    means = [statistics.mean(sample) for sample in samples]
    spreads = [statistics.stdev(sample) if len(sample) > 1 else 0 for sample in samples]
    axes.errorbar(places, means, spreads, label=label, **line_style(number))


def by_task(groups: list[Group]) -> list[list[Group]]:
    names = dict.fromkeys(group.task for group in groups)
    return [[group for group in groups if group.task == name] for name in names]


def accuracies(groups: list[Group], out: Path, suffixes: Suffixes = (".png",)) -> Iterator[Plot]:
    """Or whichever metric the groups show."""
    if not groups:
        return
    tasks, metric = by_task(groups), groups[0].metric
    labels = [[textwrap.fill(group.model, 50) for group in task] for task in tasks]
    # A panel's rows are evenly spaced, so its longest label sets their height.
    rows = [len(own) * max(1, max(label.count("\n") + 1 for label in own) / 2) for own in labels]
    height = sum(0.75 + 0.28 * count for count in rows)
    with figure(out / metric.file_name, 7, height, suffixes) as drawing:
        ratios = [count + 0.5 for count in rows]
        panels = drawing.subplots(len(tasks), squeeze=False, height_ratios=ratios)[:, 0]
        for axes, task, own_labels in zip(panels, tasks, labels, strict=True):
            for row, group in enumerate(task):
                values = group.scores()
                axes.scatter(values, [row] * len(values), 18, COLOURS[0], alpha=0.6, linewidths=0)
                axes.scatter([statistics.mean(values)], [row], 130, "black", marker="|")
            axes.set_yticks(range(len(task)), own_labels, size=8)
            axes.set(title=textwrap.fill(task[0].task, 60), ylim=(len(task) - 0.5, -0.5))
            axes.locator_params(axis="x", nbins=6)
            axes.grid(axis="x", alpha=0.3)
        axes.set_xlabel(metric.axis_label())
        explain_g(drawing, groups)
    yield (
        f"Each run's {metric.words()} (dots), and the mean (bar).",
        out / f"{metric.file_name}.png",
    )


def _level(group: Group) -> Level:
    rotation, shift = (group.settings.get(name, 0) for name in _LEVEL)
    return rotation, shift


def _progressions(family: list[Group]) -> dict[str, list[Level]]:
    """The levels of each panel, by its label."""
    panels: dict[str, list[Level]] = {
        "rotation (± degrees)": [],
        "shift (± pixels)": [],
        "rotation, shift": [],
    }
    for rotation, shift in sorted({_level(group) for group in family}):
        if not shift:
            panels["rotation (± degrees)"].append((rotation, shift))
        if not rotation:
            panels["shift (± pixels)"].append((rotation, shift))
        if bool(rotation) == bool(shift):
            panels["rotation, shift"].append((rotation, shift))
    return {label: levels for label, levels in panels.items() if len(levels) > 1}


def _draw_errors(axes: Axes, family: list[Group], levels: list[Level]) -> None:
    places = [rotation or shift for rotation, shift in levels]
    for number, model in enumerate(dict.fromkeys(group.model for group in family)):
        errors = {
            _level(group): [100 - x if group.metric.is_percent else x for x in group.scores()]
            for group in family
            if group.model == model
        }
        samples = [errors.get(level, [math.nan]) for level in levels]
        draw_line(axes, number, textwrap.fill(model, 45), places, samples)
    if any(rotation and shift for rotation, shift in levels):
        axes.set_xticks(places, [f"{rotation:g}, {shift:g}" for rotation, shift in levels])
    else:
        axes.set_xticks(places, [f"{place:g}" for place in places])


def errors_by_level(
    groups: list[Group], out: Path, suffixes: Suffixes = (".png",)
) -> Iterator[Plot]:
    """Like the paper's Figures 3 and 4."""
    numbers = itertools.count(1)
    for family in partition(groups, ignoring=lambda name: name in _LEVEL or not is_data(name)):
        progressions = _progressions(family)
        if not progressions:
            continue
        legend_lines = sum(len(textwrap.wrap(model, 45)) for model in {g.model for g in family})
        width, height = max(6, 2.7 * len(progressions)), 2.8 + 0.1 * legend_lines
        path, metric = out / f"error-by-level-{next(numbers)}", family[0].metric
        words, axis_label = metric.words(), metric.axis_label()
        if metric.is_percent:
            words, axis_label = (text.replace("accuracy", "error") for text in (words, axis_label))
        with figure(path, width, height, suffixes) as drawing:
            panels = drawing.subplots(1, len(progressions), squeeze=False)[0]
            for axes, (label, levels) in zip(panels, progressions.items(), strict=True):
                _draw_errors(axes, family, levels)
                axes.set(
                    xlabel=label, ylabel=axis_label, ylim=(0 if metric.is_percent else None, None)
                )
            drawing.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
            explain_g(drawing, family)
        caption = f"{shared_task(family)}: {words} by level, mean ± standard deviation."
        yield caption, path.with_suffix(".png")


def shared_task(groups: list[Group]) -> str:
    """The parts of their tasks' names that all of the groups have."""
    parts = [group.task.split(", ") for group in groups]
    return ", ".join(part for part in parts[0] if all(part in others for others in parts))


def _draw_heat_map(drawing: Figure, family: list[Group]) -> None:
    metric = family[0].metric
    has_validation = all(group.scores(metric.on("val")) for group in family)
    shown = metric.on("val") if has_validation else metric.name
    cells = {}
    for group in family:
        G, CMP = (group.settings[name] for name in _GRID)
        cells[G, CMP] = statistics.mean(group.scores(shown))
    rows = sorted({G for G, _ in cells})
    columns = sorted({CMP for _, CMP in cells})

    meaning = paper.meaning_of_g(family[0].settings)
    axes = drawing.add_subplot(xlabel="CMP", facecolor="0.75")
    axes.set_ylabel(f"G ({meaning})" if meaning else "G")
    values = [[cells.get((G, CMP), math.nan) for CMP in columns] for G in rows]
    image = axes.imshow(values, cmap="Blues", origin="lower", aspect="auto")
    drawing.colorbar(image, label=metric.axis_label(shown))
    axes.set_xticks(range(len(columns)), columns)
    axes.set_yticks(range(len(rows)), rows)
    middle = (min(cells.values()) + max(cells.values())) / 2
    for (G, CMP), value in cells.items():
        colour = "white" if value > middle else "black"
        x, y = columns.index(CMP), rows.index(G)
        axes.text(x, y, f"{value:.{metric.decimals}f}", ha="center", va="center", color=colour)


def heat_maps(groups: list[Group], out: Path, suffixes: Suffixes = (".png",)) -> Iterator[Plot]:
    with_both = [group for group in groups if all(name in group.settings for name in _GRID)]
    families = partition(with_both, ignoring=lambda name: name in _GRID)
    for number, family in enumerate([family for family in families if len(family) > 2], 1):
        with figure(out / f"g-cmp-{number}", 4.5, 3.2, suffixes) as drawing:
            _draw_heat_map(drawing, family)
        caption = f"{family[0].task}: G × CMP, all else as in {family[0].model}. Grey was not run."
        yield caption, out / f"g-cmp-{number}.png"
