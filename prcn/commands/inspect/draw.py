"""The pictures of `inspect`, drawn from the rows that go into its CSV files."""

import math
from pathlib import Path
from typing import Any

import torch
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from prcn.commands.plotting import COLOURS, figure
from prcn.ops.layers import ConnectomeConv2d

from .measure import TRANSFORMATIONS, Rows, Subject

_FORMATS = (".png", ".pdf")
_AXIS_LABELS = {
    "rotation": "rotation (degrees)",
    "shift": "diagonal shift (pixels)",
    "scale": "scale",
}


def _where(rows: Rows, **wanted: Any) -> Rows:
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def _column(rows: Rows, key: str) -> list[Any]:
    return [math.nan if row[key] is None else row[key] for row in rows]


def accuracy(path: Path, rows: Rows, subjects: list[Subject]) -> None:
    with figure(path, 8, 2.7 + 0.2 * math.ceil((len(subjects) + 1) / 4), _FORMATS) as drawing:
        panels = drawing.subplots(1, 3, sharey=True)
        for axes, kind in zip(panels, TRANSFORMATIONS, strict=True):
            lines = []
            for subject in subjects:
                curve = _where(rows, model=subject.name, transformation=kind)
                lines += axes.plot(
                    _column(curve, "amount"), [100 * row["accuracy"] for row in curve]
                )
            spans, centre = [subject.trained[kind] for subject in subjects], kind == "scale"
            for span, line in dict(zip(spans, lines, strict=True)).items():
                colour = line.get_color() if spans.count(span) == 1 < len(spans) else "black"
                axes.axvspan(centre - span, centre + span, color=colour, alpha=0.1, linewidth=0)
            axes.set(xlabel=_AXIS_LABELS[kind], ylim=(0, 102))
            axes.grid(axis="y", alpha=0.3)
        panels[0].set(ylabel="test accuracy (%)", xticks=range(-180, 181, 90))
        handles = [*lines, Patch(color="black", alpha=0.1, linewidth=0)]
        labels = [*(subject.name for subject in subjects), "trained range"]
        drawing.legend(handles, labels, loc="outside upper center", ncols=4)


def invariance(path: Path, rows: Rows, subjects: list[Subject]) -> None:
    with figure(path, 8, 3, _FORMATS) as drawing:
        panels = drawing.subplots(1, 3, sharey=True)
        legend = {}
        for axes, kind in zip(panels, TRANSFORMATIONS, strict=True):
            for number, subject in enumerate(subjects):
                before, after = (
                    _column(
                        _where(rows, model=subject.name, transformation=kind, stage=stage), "ratio"
                    )
                    for stage in ("before max", "after max")
                )
                colour = COLOURS[number % len(COLOURS)]
                at = [
                    layer + 1 + (number - (len(subjects) - 1) / 2) * 0.5 / len(subjects)
                    for layer in range(len(before))
                ]
                axes.vlines(at, before, after, color=colour, linewidth=1)
                axes.scatter(at, before, 30, "white", edgecolors=colour, zorder=2)
                axes.scatter(at, after, 12, colour, zorder=3)
                if before:
                    legend[subject.name] = Line2D([], [], color=colour, linewidth=3)
            spans = " / ".join(
                f"±{s:g}"
                for s in dict.fromkeys(_column(_where(rows, transformation=kind), "range"))
            )
            deepest = max(len(subject.layers) for subject in subjects)
            axes.set(
                title=f"{_AXIS_LABELS[kind]}, {spans}",
                xlabel="connectome layer",
                xlim=(0.5, deepest + 0.5),
            )
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(axis="y", alpha=0.3)
        panels[0].set(
            ylabel="variance under transformation\n÷ variance between images", ylim=(0, None)
        )
        for stage, face, size in ("before pooling", "white", 5.5), ("after pooling", "black", 3.5):
            legend[stage] = Line2D(
                [], [], color="black", marker="o", mfc=face, ms=size, linestyle=""
            )
        drawing.legend(legend.values(), legend, loc="outside upper center", ncols=4)


def connectome(path: Path, rows: Rows, subject: Subject) -> None:
    layers = subject.layers
    with figure(path, 8, 0.3 + 1.6 * len(layers), _FORMATS) as drawing:
        panels = drawing.subplots(len(layers), squeeze=False)[:, 0]
        for number, (axes, (name, layer)) in enumerate(zip(panels, layers.items(), strict=True), 1):
            wires = _where(rows, layer=name)
            source = "map" if layer.in_channels == 1 else "input_channel"
            dots = axes.scatter(
                x=_column(wires, "unit"),
                y=_column(wires, source),
                s=min(24, 4000 / len(wires)),
                c=_column(wires, "win_share"),
                cmap="viridis_r",
                vmin=0,
                vmax=1,
                linewidths=0,
                rasterized=len(wires) > 5000,
            )
            title = f"layer {number} ({name}): {len(wires)} maps in pools of {layer.CMP}"
            axes.set(title=title, xlabel="unit", ylabel=source.replace("_", " "))
            for axis in axes.xaxis, axes.yaxis:
                axis.set_major_locator(MaxNLocator("auto", integer=True))
        drawing.colorbar(
            dots, ax=panels, label="share of pixels won", aspect=15 * len(layers), pad=0.02
        )


def filters(path: Path, wires: Rows, layer: ConnectomeConv2d, most_units: int) -> None:
    """Each unit's filters side by side, over the share of pixels that each wins."""
    units = min(most_units, len(wires) // layer.CMP)
    across = min(units, max(1, 12 // layer.CMP))
    down, (height, width) = math.ceil(units / across), layer.kernel_size
    weights = layer.weight.detach().cpu()[:, 0]
    with figure(path, 8, 0.5 + down * (0.4 + 6.3 / max(12, layer.CMP)), _FORMATS) as drawing:
        panels = drawing.subplots(
            down, across, squeeze=False, gridspec_kw={"wspace": 0.18}
        ).flatten()
        for axes in panels:
            axes.set_axis_off()
        for unit, axes in enumerate(panels[:units]):
            members = wires[unit * layer.CMP : (unit + 1) * layer.CMP]
            tiles = weights[_column(members, "map")]
            tiles = tiles / tiles.abs().max().clamp_min(1e-12)
            gaps = torch.full((layer.CMP, height, 1), math.nan)
            strip = torch.cat([tiles, gaps], dim=2).transpose(0, 1).flatten(1)[:, :-1]
            image = axes.imshow(
                strip.numpy(), cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest"
            )
            axes.set_title(f"unit {unit}", size=8, pad=2)
            for slot, member in enumerate(members):
                centre = slot * (width + 1) + (width - 1) / 2
                axes.text(
                    centre,
                    height - 0.3,
                    f"{member['win_share']:.0%}",
                    ha="center",
                    va="top",
                    size=7,
                )
        drawing.colorbar(
            image, ax=panels, label="weight ÷ the unit's largest", aspect=10 + 5 * down, pad=0.02
        )
        total = len(wires) // layer.CMP
        drawing.suptitle(
            f"{wires[0]['layer']}: filters of {units} of {total} units, and how often each wins",
            size=9,
        )
