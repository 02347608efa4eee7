"""Rewrites the docs' figures from results/.

They lie between `<!-- name -->` and `<!-- end -->`.
"""

import csv
import json
import re
from pathlib import Path
from typing import Any

from prcn.bench import present
from prcn.report import plots, tables
from prcn.report.groups import Group, pool
from prcn.report.runs import read_runs

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "results"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HEADLINE_MODELS = (
    *("ConvNet (36)", "ConvNet C", "ConvNet, tuned"),
    *("PRC-NPTN (12, 3)", "PRC-NPTN C (8, 4)", "PRC-NPTN, tuned"),
)


def _groups(name: str) -> list[Group]:
    return pool(read_runs([RESULTS / f"{name}.jsonl"]))[0]


def _tuned() -> list[Group]:
    groups = _groups("tuned")
    for group in groups:
        group.model = "ConvNet, tuned" if group.runs[0]["backend"] == "torch" else "PRC-NPTN, tuned"
    return groups


def _task_tables(groups: list[Group]) -> str:
    by_task = tables.by_task(groups, None)
    return "\n\n".join(f"### {task}\n\n{tables.markdown(rows)}" for task, rows in by_task.items())


def _accuracy_headline() -> str:
    rows = []
    for recipe, groups in ("the paper's", _groups("runs")), ("tuned", _tuned()):
        for task, (convnet, prc) in tables.by_task(
            [group for group in groups if group.model in HEADLINE_MODELS], None
        ).items():
            row = {"task": task, "recipe": recipe, "epochs": prc["epochs"]}
            for name, own in ("ConvNet", convnet), ("PRC-NPTN", prc):
                thousands = int(own["parameters"].replace(",", "")) / 1000
                seeds = "" if own["runs"] == "3" else f", n = {own['runs']}"
                row[name] = f"{own['test %']} ({thousands:.0f}K{seeds})"
            rows.append(row | {"difference [95% CI]": prc["difference [95% CI]"]})
    return tables.markdown(sorted(rows, key=lambda row: row["task"]))


def _speed_headline(records: dict[str, Any]) -> str:
    operation = records["cpu"]
    gains = present.mean_ratios(list(operation["results"]["shape"].values()))
    rows = [
        {
            "speed-up": "the operation, both passes, geometric mean of six shapes",
            "over plain PyTorch": f"{gains['plain']:.1f}×",
            "over the convolution or ConvNet that it replaces": f"{gains['Conv2d']:.2f}×",
        }
    ]
    for task, step in records["cpu-steps"]["results"].items():
        convnet = min(timing["ms"] for name, timing in step.items() if name.startswith("ConvNet"))
        ratios = (
            f"{step['PRC, plain']['ms'] / step['PRC']['ms']:.1f}×",
            f"{convnet / step['PRC']['ms']:.2f}×",
        )
        rows.append(dict(zip(rows[0], (f"a training step on {task}", *ratios), strict=True)))
    return f"{tables.markdown(rows)}\n\nMeasured side by side on {operation['hardware']}."


def _invariance() -> str:
    with (RESULTS / "invariance.csv").open(encoding="utf-8", newline="") as file:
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


def blocks() -> dict[str, str]:
    records = {
        path.stem: json.loads(path.read_text()) for path in RESULTS.glob("benchmarks/*.json")
    }
    return {name: present.markdown(record) for name, record in records.items()} | {
        "speed": _speed_headline(records),
        "accuracy": _accuracy_headline(),
        "runs": _task_tables(_groups("runs")),
        "tuned": _task_tables(_tuned()),
        "invariance": _invariance(),
    }


def updated(page: str, figures: dict[str, str]) -> str:
    def fill(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{figures[match[1]]}\n<!-- end -->"

    return re.sub(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", fill, page, flags=re.DOTALL)


if __name__ == "__main__":
    figures = blocks()
    for path in PAGES:
        path.write_text(updated(path.read_text(encoding="utf-8"), figures), encoding="utf-8")
    groups = _groups("runs")
    for _, picture in (
        *plots.accuracies(groups + _tuned(), RESULTS),
        *plots.errors_by_level(groups, RESULTS),
    ):
        print(f"Wrote {picture}")
