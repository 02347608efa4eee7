"""A benchmark record as Markdown tables and as a plot."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.ticker import FormatStrFormatter, NullFormatter
from tabulate import tabulate

from ..plotting import COLOURS, figure

Record = dict[str, Any]


def _table(rows: list[dict[str, Any]]) -> str:
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def _time(timing: Record) -> str:
    digits = 0 if timing["ms"] >= 100 else 1 if timing["ms"] >= 10 else 2
    return f"{timing['ms']:.{digits}f} ±{(timing['ms_q3'] - timing['ms_q1']) / 2:.{digits}f}"


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def ratios(row: Record) -> dict[str, float | None]:
    """How many times better the fused operation is."""
    contenders, single = row["contenders"], row["forward_at_batch_1"]
    plain, fused = contenders["plain"], contenders["fused"]

    def against(*names: str) -> float:
        return float(min(contenders[n]["ms"] for n in names if n in contenders) / fused["ms"])

    return {
        "plain": against("plain"),
        "best PyTorch": against("plain", "amax", "compiled"),
        "pooling kernel": against("pooling kernel"),
        "Conv2d": against("Conv2d", "Conv2d, channels-last"),
        "plain, batch 1 forward": single["plain"]["ms"] / single["fused"]["ms"],
        "saved bytes": plain["saved_bytes"] / fused["saved_bytes"],
        "peak memory": _ratio(plain["peak_bytes"], fused["peak_bytes"]),
    }


def mean_ratios(rows: list[Record]) -> dict[str, float | None]:
    columns = {name: [ratios(row)[name] for row in rows] for name in ratios(rows[0])}
    return {
        name: geometric_mean(filter(None, v)) if all(v) else None for name, v in columns.items()
    }


def _times(values: dict[str, float | None]) -> dict[str, str]:
    return {
        name: "" if value is None else f"{value:.{1 if value >= 3 else 2}f}×"
        for name, value in values.items()
    }


def _megabytes(timing: Record) -> str:
    return "" if timing["peak_bytes"] is None else f"{timing['peak_bytes'] / 1e6:.1f}"


def _operation(record: Record) -> str:
    parts = []
    for title, shapes in record["results"].items():
        gains = [{title: name} | _times(ratios(row)) for name, row in shapes.items()]
        gains.append({title: "geometric mean"} | _times(mean_ratios(list(shapes.values()))))
        times, limits = [], []
        for name, row in shapes.items():
            contenders, pool = row["contenders"], row["pool_alone"]
            times.append({"ms": name} | {n: _time(timing) for n, timing in contenders.items()})
            rate = 1000 * row["multiply_adds"] / contenders["fused"]["ms"]
            arithmetic = rate / record["multiply_adds_per_second"]
            bandwidth = 1000 * pool["bytes"] / pool["ms"] / record["copy_bytes_per_second"]
            limits.append(
                {
                    title: name,
                    "peak MB, plain": _megabytes(contenders["plain"]),
                    "peak MB, fused": _megabytes(contenders["fused"]),
                    "fused: share of multiply-add peak": f"{arithmetic:.0%}",
                    "pool alone: share of copy bandwidth": f"{bandwidth:.0%}",
                }
            )
        parts += ["The fused operation's gain over:", _table(gains), _table(times), _table(limits)]
    return "\n\n".join(parts)


def _steps(record: Record) -> str:
    tasks = record["results"]
    return _table(
        [
            {"network": name}
            | {
                f"{task}, {unit}": cell
                for task, t in tasks.items()
                for unit, cell in (
                    ("ms", _time(t[name])),
                    ("÷ PRC", f"{t[name]['ms'] / t['PRC']['ms']:.2f}"),
                )
            }
            for name in next(iter(tasks.values()))
        ]
    )


def _epoch(record: Record) -> str:
    loops = record["results"]
    return _table(
        [
            {"loop": name, "ms": _time(t), "fit ÷ this": f"{loops['fit']['ms'] / t['ms']:.2f}"}
            for name, t in loops.items()
        ]
    )


def _scaling(record: Record) -> str:
    shapes = record["results"]
    return _table(
        [
            {"ten times the": name}
            | _times(
                {
                    label: _ratio(row[key], shapes["base"][key])
                    for label, key in (("time", "ms"), ("peak memory", "peak_bytes"))
                }
            )
            for name, row in shapes.items()
            if name != "base"
        ]
    )


def _sweeps(record: Record) -> str:
    rows = []
    for axis, points in record["results"].items():
        row = {"sweep": f"{axis} {next(iter(points))} to {list(points)[-1]}"}
        for other in "plain", "pooling kernel":
            gains = [
                p["contenders"][other]["ms"] / p["contenders"]["fused"]["ms"]
                for p in points.values()
            ]
            row[f"gain over {other}"] = f"{min(gains):.1f}× to {max(gains):.1f}×"
        rows.append(row)
    return _table(rows)


def markdown(record: Record) -> str:
    tables = {
        "operation": _operation,
        "steps": _steps,
        "epoch": _epoch,
        "scaling": _scaling,
        "sweeps": _sweeps,
    }
    method = (
        f"{record['hardware']}; torch {record['torch']}; "
        f"medians of {record['rounds']} rounds, ± half the interquartile range."
    )
    return f"{tables[record['suite']](record)}\n\n{method}"


def _plot_operation(record: Record, path: Path) -> None:
    groups = record["results"]
    with figure(path, 8, 0.6 + 2.6 * len(groups)) as drawing:
        for axes, (title, shapes) in zip(
            drawing.subplots(len(groups), squeeze=False)[:, 0], groups.items(), strict=True
        ):
            names = list(next(iter(shapes.values()))["contenders"])
            for number, name in enumerate(names):
                timings = [row["contenders"][name] for row in shapes.values()]
                at = [i + 0.85 * ((number + 0.5) / len(names) - 0.5) for i in range(len(shapes))]
                errors = [
                    [t["ms"] - t["ms_q1"] for t in timings],
                    [t["ms_q3"] - t["ms"] for t in timings],
                ]
                style = {
                    "label": name,
                    "color": COLOURS[number],
                    "error_kw": {"linewidth": 0.7, "marker": ""},
                }
                axes.bar(at, [t["ms"] for t in timings], 0.85 / len(names), yerr=errors, **style)
            axes.set(yscale="log", ylabel="forward + backward (ms)", xlabel=title)
            axes.set_xticks(range(len(shapes)), list(shapes))
            axes.yaxis.set(
                major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter()
            )
        drawing.legend(
            *axes.get_legend_handles_labels(),
            loc="outside upper center",
            ncols=4,
            title=record["hardware"],
        )


def _plot_sweeps(record: Record, path: Path) -> None:
    sweeps = record["results"]
    with figure(path, 8, 4.4) as drawing:
        panels = drawing.subplots(2, len(sweeps), sharex="col", sharey="row")
        for (time, memory), (axis, points) in zip(panels.T, sweeps.items(), strict=True):
            values = [int(value) for value in points]
            for name in next(iter(points.values()))["contenders"]:
                timings = [point["contenders"][name] for point in points.values()]
                time.plot(values, [t["ms"] for t in timings], label=name)
                memory.plot(values, [(t["peak_bytes"] or float("nan")) / 1e6 for t in timings])
            memory.set(xlabel=axis, xticks=values)
        for axes, label in zip(
            panels[:, 0], ("forward + backward (ms)", "peak memory (MB)"), strict=True
        ):
            axes.set(ylabel=label, yscale="log")
            axes.yaxis.set(
                major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter()
            )
        drawing.legend(
            *time.get_legend_handles_labels(),
            loc="outside upper center",
            ncols=3,
            title=record["hardware"],
        )


def plot(record: Record, path: Path) -> None:
    if draw := {"operation": _plot_operation, "sweeps": _plot_sweeps}.get(record["suite"]):
        draw(record, path)
