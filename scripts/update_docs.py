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


def _groups() -> list[Group]:
    return pool(read_runs([RESULTS / "runs.jsonl"]))[0]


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
        row = {"transformation": f"{kind} ±{own[0]['range']}", "layers": str(len(pairs))}
        for label, column in ("variance", "variance_under_transformation"), ("ratio", "ratio"):
            factors = [float(after[column]) / float(before[column]) for before, after in pairs]
            row[f"{label}, after ÷ before"] = f"{min(factors):.2f} to {max(factors):.2f}"
        rows.append(row)
    return tables.markdown(rows)


def blocks() -> dict[str, str]:
    records = {
        path.stem: json.loads(path.read_text()) for path in RESULTS.glob("benchmarks/*.json")
    }
    by_task = tables.by_task(_groups(), None)
    brief = ("model", "runs", "epochs", "test %", "parameters")
    headline = [
        {"task": task} | {c: row[c] for c in brief}
        for task, rows in by_task.items()
        for row in rows
    ]
    return {name: present.markdown(record) for name, record in records.items()} | {
        "speed": _speed_headline(records),
        "accuracy": tables.markdown(headline),
        "runs": "\n\n".join(
            f"### {task}\n\n{tables.markdown(rows)}" for task, rows in by_task.items()
        ),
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
    for draw in plots.accuracies, plots.errors_by_level:
        for _, picture in draw(_groups(), RESULTS):
            print(f"Wrote {picture}")
