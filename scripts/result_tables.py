"""The docs' tables of accuracy and invariance, as Markdown."""

import csv
from collections.abc import Iterator
from pathlib import Path

from prcn.report import tables
from prcn.report.groups import Group

# A task has at most one model for each part.
PARTS = {
    "PRC-NPTN": (
        "PRC-NPTN (12, 3)",
        "PRC-NPTN C (8, 4)",
        "DenseNet-PRC (12, 4)",
        "PRC-NPTN, tuned",
    ),
    "ConvNet": ("ConvNet (36)", "ConvNet C", "DenseNet", "ConvNet, tuned"),
    "NPTN": ("NPTN (12, 3)",),
    "identity": ("PRC-NPTN (12, 3), identity", "PRC-NPTN C (8, 4), identity"),
}


def _casts(groups: list[Group]) -> Iterator[tuple[str, dict[str, Group]]]:
    """Each task that compares PRC-NPTN with a ConvNet, and its models by their part."""
    for task in dict.fromkeys(group.task for group in groups):
        cast = {
            part: group
            for part, models in PARTS.items()
            for group in groups
            if group.task == task and group.model in models
        }
        if {"PRC-NPTN", "ConvNet"} <= set(cast):
            yield task, cast


def _accuracy_and_size(group: Group) -> str:
    seeds = "" if len(group.runs) == 3 else f", n = {len(group.runs)}"
    thousands = group.runs[0]["parameters"] / 1000
    return f"{tables.mean_and_deviation(group.percent())} ({thousands:.0f}K{seeds})"


def headline(papers: list[Group], tuned: list[Group]) -> str:
    rows = [
        {
            "task": task,
            "recipe": recipe,
            "epochs": str(cast["PRC-NPTN"].runs[0]["epochs"]),
            **{part: _accuracy_and_size(cast[part]) for part in ("ConvNet", "PRC-NPTN")},
            "difference [95% CI]": tables.against(cast["PRC-NPTN"], cast["ConvNet"]),
        }
        for recipe, groups in (("the paper's", papers), ("tuned", tuned))
        for task, cast in _casts(groups)
    ]
    return tables.markdown(rows)


def leads(groups: list[Group]) -> str:
    rows = [
        {"task": task}
        | {
            f"over {part}": tables.against(cast["PRC-NPTN"], cast.get(part))
            for part in ("ConvNet", "NPTN", "identity")
        }
        for task, cast in _casts(groups)
    ]
    return tables.markdown(rows)


def by_task(groups: list[Group]) -> str:
    sections = []
    for task, rows in tables.by_task(groups, None).items():
        for row in rows:
            del row["seconds"]  # the runs come from several machines
        sections.append(f"### {task}\n\n{tables.markdown(rows)}")
    return "\n\n".join(sections)


def invariance(path: Path) -> str:
    with path.open(encoding="utf-8", newline="") as file:
        measured = list(csv.DictReader(file))
    rows = []
    for kind in dict.fromkeys(row["transformation"] for row in measured):
        own = [row for row in measured if row["transformation"] == kind]
        pairs = list(zip(own[::2], own[1::2], strict=True))  # before the max, after it
        row = {"transformation": f"{kind} ±{float(own[0]['range']):g}", "layers": str(len(pairs))}
        for label, column in ("variance", "variance_under_transformation"), ("ratio", "ratio"):
            factors = [float(after[column]) / float(before[column]) for before, after in pairs]
            row[f"{label}, after ÷ before"] = f"{min(factors):.2f} to {max(factors):.2f}"
        rows.append(row)
    return tables.markdown(rows)
