"""The report's tables: as rows of text for people, and of numbers for programs."""

import re
import statistics
from collections.abc import Callable
from typing import Any

from tabulate import tabulate

from prcn.errors import SettingsError

from . import paper
from .groups import Group, difference

Table = list[dict[str, str]]
_SIZES = ("parameters", "filters", "multiply_adds")


def mean_and_deviation(values: list[float]) -> str:
    if not values:
        return ""
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{spread}"


def against(group: Group, baseline: Group | None, metric: str = "test_accuracy") -> str:
    if baseline is None:
        return ""
    if group is baseline:
        return "baseline"
    gap, margin = difference(group.percent(metric), baseline.percent(metric))
    if margin is None:
        return f"{gap:+.2f}"
    return f"{gap:+.2f} [{gap - margin:+.2f}, {gap + margin:+.2f}]"


def _is_plain_convnet(group: Group) -> bool:
    """It has no connectome layer, and is not the maxout control."""
    return group.runs[0].get("backend") == "torch" and "model.backbone.CMP" not in group.settings


def _baseline(groups: list[Group], name: str | None) -> Group | None:
    if name is None:
        candidates = [group for group in groups if _is_plain_convnet(group)]
        candidates += [group for group in groups if group.runs[0].get("backend") == "torch"]
    else:
        candidates = [group for group in groups if group.model == name]
        candidates += [group for group in groups if name in group.model]
        candidates += [group for group in groups if name in paper.spelled_out(group.settings)]
    return candidates[0] if candidates else None


def _mean_of(group: Group, name: str) -> float:
    return statistics.mean(run[name] for run in group.runs)


def _text_row(group: Group, baseline: Group | None) -> dict[str, str]:
    published = paper.identify(group.settings)[2]
    row = {
        "model": group.model,
        "runs": str(len(group.runs)),
        "epochs": f"{_mean_of(group, 'epochs'):g}",
        "validation %": mean_and_deviation(group.percent("val_accuracy")),
        "test %": mean_and_deviation(group.percent()),
        "difference [95% CI]": against(group, baseline),
        "paper %": "" if published is None else f"{published:.2f}",
    }
    for name in _SIZES:
        size = group.runs[0].get(name)
        row[name.replace("_", "-")] = "" if size is None else f"{size:,}"
    return row | {"seconds": f"{_mean_of(group, 'seconds'):.0f}"}


def _number_row(group: Group, baseline: Group | None) -> dict[str, Any]:
    row: dict[str, Any] = {
        "task": group.task,
        "model": group.model,
        "runs": len(group.runs),
        "epochs": _mean_of(group, "epochs"),
    }
    for stage in "val", "test":
        values = group.percent(f"{stage}_accuracy")
        row[f"{stage}_percent"] = statistics.mean(values) if values else None
        row[f"{stage}_percent_std"] = statistics.stdev(values) if len(values) > 1 else None

    row["baseline"] = baseline.model if baseline else None
    row |= dict.fromkeys(("difference", "difference_low", "difference_high"))
    if baseline is not None and group is not baseline:
        gap, margin = difference(group.percent(), baseline.percent())
        row["difference"] = gap
        if margin is not None:
            row |= {"difference_low": gap - margin, "difference_high": gap + margin}

    row["paper_percent"] = paper.identify(group.settings)[2]
    row |= {name: group.runs[0].get(name) for name in _SIZES}
    row["seconds"] = _mean_of(group, "seconds")
    return {name: round(cell, 4) if isinstance(cell, float) else cell for name, cell in row.items()}


def _rows_by_task(
    groups: list[Group],
    baseline_name: str | None,
    make_row: Callable[[Group, Group | None], dict[str, Any]],
) -> dict[str, list[dict[str, Any]]]:
    if baseline_name is not None and _baseline(groups, baseline_name) is None:
        models = "; ".join(dict.fromkeys(group.model for group in groups))
        raise SettingsError(f"--baseline={baseline_name} matches no model. They are: {models}.")
    tables = {}
    for task in dict.fromkeys(group.task for group in groups):
        members = [group for group in groups if group.task == task]
        baseline = _baseline(members, baseline_name)
        tables[task] = [make_row(group, baseline) for group in members]
    return tables


def by_task(groups: list[Group], baseline_name: str | None) -> dict[str, Table]:
    """A table for each task, without its empty columns."""
    tables = {}
    for task, rows in _rows_by_task(groups, baseline_name, _text_row).items():
        filled = [column for column in rows[0] if any(row[column] for row in rows)]
        tables[task] = [{column: row[column] for column in filled} for row in rows]
    return tables


def numbers_by_task(
    groups: list[Group], baseline_name: str | None
) -> dict[str, list[dict[str, Any]]]:
    """As `by_task`, with one number in a cell and the same columns in every table."""
    return _rows_by_task(groups, baseline_name, _number_row)


def as_text(text: str) -> str:
    """Escapes what Markdown would read as a cell's end, a tag, a link or emphasis."""
    return re.sub(r"([\\|<*`]|\](?=\())", r"\\\1", " ".join(text.split()))


def markdown(table: Table) -> str:
    rows = [{column: as_text(cell) for column, cell in row.items()} for row in table]
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)
