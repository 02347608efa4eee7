"""report: turns run folders into tables and plots, as Markdown, HTML, CSV and LaTeX."""

import json
import re
from pathlib import Path
from typing import Any

from prcn.commands import parser_for
from prcn.runs.tables import write_csv
from prcn.runs.writing import write_text

from . import curves, latex, pages, plots, tables
from .groups import Group, pool
from .runs import Run, read_runs

_METHOD = (
    "A row pools runs that differ in their seed alone: mean ± standard deviation. Differences are "
    "in points of test accuracy, with Welch's 95% interval. Multiply-adds are for one image; "
    "seconds are of training, on whatever machine ran it."
)
_PLOTS = (
    plots.accuracies,
    plots.errors_by_level,
    curves.by_test_range,
    curves.by_train_size,
    plots.heat_maps,
)


def _left_out(runs: list[Run], repeats: list[Run]) -> tables.Table:
    rows = [
        {"run": run["name"], "status": run["status"], "why": run["why"]}
        for run in runs
        if run["status"] != "finished"
    ]
    why = "another run has the same settings and seed"
    return rows + [{"run": run["name"], "status": "repeat", "why": why} for run in repeats]


def _table_files(titles: list[str]) -> dict[str, Path]:
    """By the title, so that a paper's \\input stays right when more tasks are added."""
    files: dict[str, Path] = {}
    for title in titles:
        stem = re.sub(r"[^a-z0-9]+", "-", title.lower())[:120].strip("-") or "table"
        path, number = Path("tables", f"{stem}.tex"), 1
        while path in files.values():
            number += 1
            path = Path("tables", f"{stem}--{number}.tex")
        files[title] = path
    return files


def _method(groups: list[Group]) -> str:
    return " ".join([_METHOD, *plots.notes_on_g(groups)])


def run(command: str, arguments: list[str]) -> None:
    parser = parser_for(command)
    parser.add_argument(
        "sources", nargs="+", type=Path, help="run folders, folders of them, or runs.jsonl files"
    )
    parser.add_argument("--out", type=Path, default="report", help="default: %(default)s")
    parser.add_argument(
        "--baseline", help="part of a model's name; default: each task's first ConvNet"
    )
    options = parser.parse_args(arguments)
    runs = read_runs([source.expanduser() for source in options.sources])
    out = options.out.expanduser()

    groups, repeats = pool(runs)
    sections = tables.by_task(groups, options.baseline)
    numbers: dict[str, list[dict[str, Any]]] = tables.numbers_by_task(groups, options.baseline)
    if left_out := _left_out(runs, repeats):
        sections[pages.LEFT_OUT] = numbers[pages.LEFT_OUT] = left_out
    table_files = _table_files(list(sections))
    for title, path in table_files.items():
        write_text(out / path, latex.tabular(title, sections[title]))
        write_csv(out / path.with_suffix(".csv"), numbers[title])

    pictures = [plot for draw in _PLOTS for plot in draw(groups, out, (".png", ".pdf"))]
    method = _method(groups)
    write_text(out / "report.md", pages.markdown(method, sections, pictures))
    write_text(out / "report.html", pages.web_page(method, sections, pictures))
    write_text(out / "report.tex", latex.document(method, table_files, pictures))
    rows = [json.dumps(run, default=str) + "\n" for group in groups for run in group.runs]
    write_text(out / "runs.jsonl", "".join(rows))
    print(pages.markdown(method, sections, pictures=[]))
    print(f"Wrote {out / 'report.html'}, and the tables as CSV and LaTeX in {out / 'tables'}")
