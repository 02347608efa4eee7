"""A benchmark record as Markdown tables and as a plot."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.ticker import FormatStrFormatter, NullFormatter
from tabulate import tabulate

from prcn.commands.plotting import COLOURS, figure

from .contenders import AWKWARD_SHAPES, SHAPES
from .records import Record


def _table(rows: list[dict[str, Any]]) -> str:
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def _time(timing: Record) -> str:
    digits = 3 - sum(timing["ms"] >= limit for limit in (1, 10, 100))  # three figures
    return f"{timing['ms']:.{digits}f} ±{(timing['ms_q3'] - timing['ms_q1']) / 2:.{digits}f}"


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def fastest(timings: Record, family: str) -> float | None:
    """The milliseconds of a contender's best form, such as 'Conv2d, channels-last' for 'Conv2d'."""
    forms = [timing["ms"] for name, timing in timings.items() if name.partition(",")[0] == family]
    return min(forms, default=None)


def ratios(row: Record) -> dict[str, float | None]:
    """How many times better the fused operation is."""
    contenders, single = row["contenders"], row["forward_at_batch_1"]
    plain, fused = contenders["plain"], contenders["fused"]
    in_pytorch = [contenders[name] for name in ("plain", "amax", "compiled") if name in contenders]
    return {
        "plain": plain["ms"] / fused["ms"],
        "best PyTorch": min(timing["ms"] for timing in in_pytorch) / fused["ms"],
        "pooling kernel": contenders["pooling kernel"]["ms"] / fused["ms"],
        "Conv2d": _ratio(fastest(contenders, "Conv2d"), fused["ms"]),
        "separable": _ratio(fastest(contenders, "separable"), fused["ms"]),
        "plain, batch 1 forward": single["plain"]["ms"] / single["fused"]["ms"],
        "saved bytes": plain["saved_bytes"] / fused["saved_bytes"],
        "peak memory": _ratio(plain["peak_bytes"], fused["peak_bytes"]),
    }


def mean_ratios(rows: list[Record]) -> dict[str, float | None]:
    columns = {name: [ratios(row)[name] for row in rows] for name in ratios(rows[0])}
    return {
        name: geometric_mean(filter(None, values)) if all(values) else None
        for name, values in columns.items()
    }


def as_factor(value: float | None) -> str:
    return "" if value is None else f"{value:.{1 if value >= 3 else 2}f}×"


def _times(values: dict[str, float | None]) -> dict[str, str]:
    return {name: as_factor(value) for name, value in values.items()}


def _megabytes(timing: Record) -> str:
    return "" if timing["peak_bytes"] is None else f"{timing['peak_bytes'] / 1e6:.1f}"


def shape_table() -> str:
    return _table(
        [
            {
                "shape": name,
                "kind": kind,
                "batch": shape.batch,
                "C": shape.channels,
                "F": shape.filters,
                "CMP": shape.pool_size,
                "out": shape.outputs,
                "size": shape.size,
                "kernel": shape.kernel,
                "stride": shape.stride,
            }
            for kind, shapes in (("standard", SHAPES), ("awkward", AWKWARD_SHAPES))
            for name, shape in shapes.items()
        ]
    )


def _limits(row: Record, record: Record) -> dict[str, str]:
    contenders, pool = row["contenders"], row["pool_alone"]
    rate = 1000 * row["multiply_adds"] / contenders["fused"]["ms"]
    arithmetic = rate / record["multiply_adds_per_second"]
    bandwidth = 1000 * pool["bytes"] / pool["ms"] / record["copy_bytes_per_second"]
    return {
        "peak MB, plain": _megabytes(contenders["plain"]),
        "peak MB, fused": _megabytes(contenders["fused"]),
        "fused: share of multiply-add peak": f"{arithmetic:.0%}",
        "pool alone: share of copy bandwidth": f"{bandwidth:.0%}",
    }


def _each_time(timings: Record) -> dict[str, str]:
    return {name: _time(timing) for name, timing in timings.items()}


def _operation(record: Record) -> str:
    parts = ["The fused operation's gain over:"]
    times, limits = [], []
    for title, shapes in record["results"].items():
        gains = [{title: name} | _times(ratios(row)) for name, row in shapes.items()]
        gains.append({title: "geometric mean"} | _times(mean_ratios(list(shapes.values()))))
        parts.append(_table(gains))
        for name, row in shapes.items():
            label = f"{name}, {title}" if title.startswith("batch") else name
            times.append({"ms": label} | _each_time(row["contenders"]))
            limits.append({"shape": label} | _limits(row, record))
    return "\n\n".join([*parts, _table(times), _table(limits)])


def _steps(record: Record) -> str:
    rows: dict[str, dict[str, str]] = {}
    for task, networks in record["results"].items():
        for name, timing in networks.items():
            row = rows.setdefault(name, {"network": name})
            row[f"{task}, ms"] = _time(timing)
            row[f"{task}, ÷ PRC"] = f"{timing['ms'] / networks['PRC']['ms']:.2f}"
    return _table(list(rows.values()))


def resnet_gain(timings: Record) -> float | None:
    return _ratio(fastest(timings, "original"), fastest(timings, "converted"))


def _resnet(record: Record) -> str:
    return _table(
        [
            {"ms": case} | _each_time(timings) | {"gain": as_factor(resnet_gain(timings))}
            for case, timings in record["results"].items()
        ]
    )


def _exported(record: Record) -> str:
    rows = []
    for case, timings in record["results"].items():
        original = timings["original"]
        gains = {name: as_factor(original["ms"] / each["ms"]) for name, each in timings.items()}
        del gains["original"]
        rows.append({"runtime": case, "original, ms": _time(original)} | gains)
    return _table(rows)


def _against(record: Record) -> str:
    other, tables = record["against"], []
    for title, group in record["results"].items():
        rows = [
            {
                title: name,
                "gain": f"{row['gain']:.2f}× ±{(row['gain_q3'] - row['gain_q1']) / 2:.2f}",
                "ms": _time(row["this"]),
                f"ms, {other}": _time(row["other"]),
                "peak MB": _megabytes(row["this"]),
                f"peak MB, {other}": _megabytes(row["other"]),
            }
            for name, row in group.items()
        ]
        if title.endswith("shape") and len(group) > 1:
            mean = geometric_mean(row["gain"] for row in group.values())
            rows.append({title: "geometric mean", "gain": f"{mean:.2f}×"})
        tables.append(_table(rows))
    return "\n\n".join(tables)


def _replays(record: Record) -> str:
    return "\n\n".join(
        _table([{f"{title}, ms": name} | _each_time(timings) for name, timings in group.items()])
        for title, group in record["results"].items()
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
        "resnet": _resnet,
        "exported": _exported,
        "against": _against,
        "replays": _replays,
        "epoch": _epoch,
        "graphed": _epoch,
        "scaling": _scaling,
        "sweeps": _sweeps,
    }
    commit = f"; commit {record['commit']}" if record["commit"] else ""
    method = (
        f"{record['hardware']}; torch {record['torch']}{commit}; "
        f"medians of {record['rounds']} rounds, ± half the interquartile range."
    )
    if record.get("unfinished"):
        method += " The run was stopped before its end."
    return f"{tables[record['suite']](record)}\n\n{method}"


def _plot_operation(record: Record, path: Path) -> None:
    groups = record["results"]
    with figure(path, 9, 0.6 + 2.6 * len(groups)) as drawing:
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
                    "color": COLOURS[number % len(COLOURS)],
                    "hatch": "////" if number >= len(COLOURS) else "",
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
            ncols=5,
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
