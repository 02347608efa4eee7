"""The report's tables, as rows of text."""

import re
import statistics

from tabulate import tabulate

from ..errors import SettingsError
from . import paper
from .groups import Group, difference

Table = list[dict[str, str]]


def mean_and_deviation(values: list[float]) -> str:
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{spread}" if values else ""


def against(group: Group, baseline: Group | None) -> str:
    if baseline is None or group is baseline:
        return "baseline" if baseline else ""
    gap, margin = difference(group.percent(), baseline.percent())
    return f"{gap:+.2f}" + (
        "" if margin is None else f" [{gap - margin:+.2f}, {gap + margin:+.2f}]"
    )


def _baseline(groups: list[Group], name: str | None) -> Group | None:
    if name is None:
        candidates = [group for group in groups if group.runs[0].get("backend") == "torch"]
    else:
        candidates = [g for g in groups if g.model == name] or [
            g for g in groups if name in g.model
        ]
    return candidates[0] if candidates else None


def _row(group: Group, baseline: Group | None) -> dict[str, str]:
    first, published = group.runs[0], paper.identify(group.settings)[2]
    sizes = {
        name.replace("_", "-"): first.get(name)
        for name in ("parameters", "filters", "multiply_adds")
    }
    return {
        "model": group.model,
        "runs": str(len(group.runs)),
        "epochs": f"{statistics.mean(run['epochs'] for run in group.runs):g}",
        "validation %": mean_and_deviation(group.percent("val_accuracy")),
        "test %": mean_and_deviation(group.percent()),
        "difference [95% CI]": against(group, baseline),
        "paper %": "" if published is None else f"{published:.2f}",
        **{name: "" if size is None else f"{size:,}" for name, size in sizes.items()},
        "seconds": f"{statistics.mean(run['seconds'] for run in group.runs):.0f}",
    }


def by_task(groups: list[Group], baseline_name: str | None) -> dict[str, Table]:
    """A table for each task, without its empty columns."""
    if baseline_name is not None and _baseline(groups, baseline_name) is None:
        models = "; ".join(dict.fromkeys(group.model for group in groups))
        raise SettingsError(f"--baseline={baseline_name} matches no model. They are: {models}.")
    tables = {}
    for task in dict.fromkeys(group.task for group in groups):
        members = [group for group in groups if group.task == task]
        rows = [_row(group, _baseline(members, baseline_name)) for group in members]
        filled = [column for column in rows[0] if any(row[column] for row in rows)]
        tables[task] = [{column: row[column] for column in filled} for row in rows]
    return tables


def as_text(text: str) -> str:
    """Escapes what Markdown would read as a cell's end, a tag, a link or emphasis."""
    return re.sub(r"([\\|<*`]|\](?=\())", r"\\\1", " ".join(text.split()))


def markdown(table: Table) -> str:
    rows = [{column: as_text(cell) for column, cell in row.items()} for row in table]
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)
