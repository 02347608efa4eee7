"""Rewrites the docs' figures from results/.

They lie between `<!-- name -->` and `<!-- end -->`.
"""

import json
import re
from pathlib import Path
from typing import Any

from prcn.bench import present
from prcn.report import plots, tables
from prcn.report.groups import Group, pool
from prcn.report.runs import read_runs

from . import result_tables

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "results"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


def blocks(papers: list[Group], tuned: list[Group]) -> dict[str, str]:
    records = {
        path.stem: json.loads(path.read_text()) for path in RESULTS.glob("benchmarks/*.json")
    }
    return {name: present.markdown(record) for name, record in records.items()} | {
        "speed": _speed_headline(records),
        "accuracy": result_tables.headline(papers, tuned),
        "leads": result_tables.leads(papers),
        "runs": result_tables.by_task(papers),
        "tuned": result_tables.by_task(tuned),
        "invariance": result_tables.invariance(RESULTS / "invariance.csv"),
    }


def updated(page: str, figures: dict[str, str]) -> str:
    def fill(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{figures[match[1]]}\n<!-- end -->"

    return re.sub(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", fill, page, flags=re.DOTALL)


if __name__ == "__main__":
    papers, tuned = (pool(read_runs([RESULTS / f"{n}.jsonl"]))[0] for n in ("runs", "tuned"))
    for group in tuned:
        group.model = "ConvNet, tuned" if group.runs[0]["backend"] == "torch" else "PRC-NPTN, tuned"
    figures = blocks(papers, tuned)
    for path in PAGES:
        path.write_text(updated(path.read_text(encoding="utf-8"), figures), encoding="utf-8")
    for _, picture in (
        *plots.accuracies(papers + tuned, RESULTS),
        *plots.errors_by_level(papers, RESULTS),
    ):
        print(f"Wrote {picture}")
