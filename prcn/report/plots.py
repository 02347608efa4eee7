"""The report's plots. Each function writes the ones that the runs allow, and yields their files."""

import itertools
import math
import statistics
import textwrap
from collections.abc import Iterator
from pathlib import Path

from ..plotting import COLOURS, figure
from .groups import Group, is_data, partition

Plot = tuple[str, Path]  # caption, file
_LEVEL = ("data.rotation", "data.shift")
_GRID = ("model.backbone.G", "model.backbone.CMP")


def _deviation(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0


def accuracies(groups: list[Group], out: Path) -> Iterator[Plot]:
    tasks = partition(groups, lambda name: not is_data(name))
    if not tasks:
        return
    with figure(out / "accuracy", 7, sum(0.75 + 0.28 * len(task) for task in tasks)) as drawing:
        ratios = [len(task) + 0.5 for task in tasks]
        panels = drawing.subplots(len(tasks), squeeze=False, height_ratios=ratios)[:, 0]
        for axes, task in zip(panels, tasks, strict=True):
            for row, group in enumerate(task):
                values = group.percent()
                axes.scatter(values, [row] * len(values), 18, COLOURS[0], alpha=0.6, linewidths=0)
                axes.scatter([statistics.mean(values)], [row], 130, "black", marker="|")
            axes.set_yticks(
                range(len(task)), [textwrap.fill(group.model, 50) for group in task], size=8
            )
            axes.set(title=task[0].task, ylim=(len(task) - 0.5, -0.5))
            axes.locator_params(axis="x", nbins=6)
            axes.grid(axis="x", alpha=0.3)
        axes.set_xlabel("test accuracy (%)")
    yield "Test accuracy: each run (dots) and the mean (bar).", out / "accuracy.png"


def _level(group: Group) -> tuple[float, float]:
    rotation, shift = (group.settings.get(name, 0) for name in _LEVEL)
    return rotation, shift


def errors_by_level(groups: list[Group], out: Path) -> Iterator[Plot]:
    """Like the paper's Figures 3 and 4."""
    numbers = itertools.count(1)
    for family in partition(groups, lambda name: name in _LEVEL or not is_data(name)):
        levels = sorted({_level(group) for group in family})
        progressions = {
            "rotation (± degrees)": [(r, s) for r, s in levels if not s],
            "shift (± pixels)": [(r, s) for r, s in levels if not r],
            "rotation, shift": [(r, s) for r, s in levels if bool(r) == bool(s)],
        }
        progressions = {label: steps for label, steps in progressions.items() if len(steps) > 1}
        if not progressions:
            continue
        models = list(dict.fromkeys(group.model for group in family))
        path = out / f"error-by-level-{next(numbers)}"
        with figure(path, max(6, 2.7 * len(progressions)), 2.8 + 0.1 * len(models)) as drawing:
            panels = drawing.subplots(1, len(progressions), squeeze=False)[0]
            for axes, (label, steps) in zip(panels, progressions.items(), strict=True):
                places = [rotation or shift for rotation, shift in steps]
                for model in models:
                    errors = {
                        _level(g): [100 - v for v in g.percent()]
                        for g in family
                        if g.model == model
                    }
                    samples = [errors.get(step, [math.nan]) for step in steps]
                    means, spreads = zip(
                        *((statistics.mean(s), _deviation(s)) for s in samples), strict=True
                    )
                    axes.errorbar(places, means, spreads, label=model)
                ticks = [f"{r:g}, {s:g}" if "," in label else f"{r + s:g}" for r, s in steps]
                axes.set_xticks(places, ticks)
                axes.set(xlabel=label, ylabel="test error (%)", ylim=(0, None))
            drawing.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
        yield (
            f"{family[0].data_set}: test error by level, mean ± standard deviation.",
            path.with_suffix(".png"),
        )


def heat_maps(groups: list[Group], out: Path) -> Iterator[Plot]:
    pooled = [group for group in groups if all(name in group.settings for name in _GRID)]
    grids = [family for family in partition(pooled, lambda name: name in _GRID) if len(family) > 2]
    for number, family in enumerate(grids, 1):
        stage = "val" if all(group.percent("val_accuracy") for group in family) else "test"
        cells = {
            tuple(g.settings[name] for name in _GRID): statistics.mean(
                g.percent(f"{stage}_accuracy")
            )
            for g in family
        }
        rows, columns = (sorted({cell[axis] for cell in cells}) for axis in (0, 1))
        middle = (min(cells.values()) + max(cells.values())) / 2
        with figure(out / f"g-cmp-{number}", 4.5, 3.2) as drawing:
            axes = drawing.add_subplot(xlabel="CMP", ylabel="G", facecolor="0.75")
            values = [[cells.get((g, size), math.nan) for size in columns] for g in rows]
            image = axes.imshow(values, cmap="Blues", origin="lower", aspect="auto")
            drawing.colorbar(
                image, label=f"{'validation' if stage == 'val' else 'test'} accuracy (%)"
            )
            axes.set_xticks(range(len(columns)), columns)
            axes.set_yticks(range(len(rows)), rows)
            for (g, size), value in cells.items():
                colour = "white" if value > middle else "black"
                axes.text(
                    columns.index(size),
                    rows.index(g),
                    f"{value:.2f}",
                    ha="center",
                    va="center",
                    color=colour,
                )
        caption = f"{family[0].task}: G × CMP, all else as in {family[0].model}. Grey was not run."
        yield caption, out / f"g-cmp-{number}.png"
