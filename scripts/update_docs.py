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

from . import result_tables, warm_start_table

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "results"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _speed_headline(records: dict[str, Any]) -> str:
    def row(work: str, over_plain: float | None, over_replaced: float | None) -> dict[str, str]:
        return {
            "speed-up": work,
            "over plain PyTorch": present.as_factor(over_plain),
            "over the convolution or network that it replaces": present.as_factor(over_replaced),
        }

    rows = []
    for title, shapes in records["cpu"]["results"].items():
        gains = present.mean_ratios(list(shapes.values()))
        work = f"the operation, both passes, geometric mean of {len(shapes)} {title}s"
        rows.append(row(work, gains["plain"], gains["Conv2d"]))
    for task, step in records["cpu-steps"]["results"].items():
        prc, convnet = step["PRC"]["ms"], present.fastest(step, "ConvNet")
        assert convnet is not None
        rows.append(
            row(f"a training step on {task}", step["PRC, plain"]["ms"] / prc, convnet / prc)
        )
    for case, timings in records.get("cpu-resnet", {}).get("results", {}).items():
        rows.append(row(f"a converted ResNet-18: {case}", None, present.resnet_gain(timings)))
    return f"{tables.markdown(rows)}\n\nMeasured side by side on {records['cpu']['hardware']}."


def blocks(papers: list[Group], tuned: list[Group]) -> dict[str, str]:
    records = {
        path.stem: json.loads(path.read_text()) for path in RESULTS.glob("benchmarks/*.json")
    }
    benchmarks = dict.fromkeys(["cpu-against", "cpu-resnet"], "No record has been taken yet.")
    benchmarks |= {name: present.markdown(record) for name, record in records.items()}
    return benchmarks | {
        "shapes": present.shape_table(),
        "speed": _speed_headline(records),
        "accuracy": result_tables.headline(papers, tuned),
        "warm-start": warm_start_table.markdown(),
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
