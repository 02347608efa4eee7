"""report: turns run folders into Markdown, plots and one self-contained HTML page."""

import base64
import html
import json
from pathlib import Path

from tabulate import tabulate

from ..commands import parser_for
from ..writing import write_text
from . import plots, tables
from .groups import pool
from .runs import Run, read_runs

_METHOD = (
    "A row pools runs that differ in their seed alone: mean ± standard deviation. Differences are "
    "in points of test accuracy, with Welch's 95% interval. Multiply-adds are for one image; "
    "seconds are of training, on whatever machine ran it."
)
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, td:first-child, .left-out :is(th, td) { text-align: left }
td:not(:first-child) { white-space: nowrap }
.left-out td { white-space: normal }
figure { margin: 2rem 0 }
img { max-width: min(100%, 50rem); max-height: 90rem }
"""
_LEFT_OUT = "Runs left out"


def _left_out(runs: list[Run], repeats: list[Run]) -> tables.Table:
    rows = [
        {"run": r["name"], "status": r["status"], "why": r["why"]}
        for r in runs
        if r["status"] != "finished"
    ]
    why = "another run has the same settings and seed"
    return rows + [{"run": run["name"], "status": "repeat", "why": why} for run in repeats]


def _markdown(sections: dict[str, tables.Table], pictures: list[plots.Plot]) -> str:
    parts = ["# prcn report", _METHOD]
    for title, table in sections.items():
        parts += [f"## {tables.as_text(title)}", tables.markdown(table)]
    parts += [f"![]({path.name})\n\n{tables.as_text(caption)}" for caption, path in pictures]
    return "\n\n".join(parts) + "\n"


def _page(sections: dict[str, tables.Table], pictures: list[plots.Plot]) -> str:
    parts = ['<!doctype html><html lang="en"><meta charset="utf-8"><title>prcn report</title>']
    parts += ['<meta name="viewport" content="width=device-width">', f"<style>{_STYLE}</style>"]
    parts += [f"<h1>prcn report</h1><p>{_METHOD}</p>"]
    for title, table in sections.items():
        cells = tabulate(table, headers="keys", tablefmt="html", disable_numparse=True)  # escapes
        kind = "left-out" if title == _LEFT_OUT else "results"
        parts.append(f'<h2>{html.escape(title)}</h2><div class="{kind}">{cells}</div>')
    for caption, path in pictures:
        data, text = base64.b64encode(path.read_bytes()).decode(), html.escape(caption)
        parts.append(
            f'<figure><img alt="{text}" src="data:image/png;base64,{data}">'
            f"<figcaption>{text}</figcaption></figure>"
        )
    return "\n".join(parts) + "\n"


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
    runs, out = (
        read_runs([source.expanduser() for source in options.sources]),
        options.out.expanduser(),
    )
    groups, repeats = pool(runs)
    sections = tables.by_task(groups, options.baseline)
    if left_out := _left_out(runs, repeats):
        sections[_LEFT_OUT] = left_out
    pictures = [
        plot
        for draw in (plots.accuracies, plots.errors_by_level, plots.heat_maps)
        for plot in draw(groups, out)
    ]
    write_text(out / "report.md", _markdown(sections, pictures))
    write_text(out / "report.html", _page(sections, pictures))
    write_text(
        out / "runs.jsonl",
        "".join(json.dumps(run) + "\n" for group in groups for run in group.runs),
    )
    print(_markdown(sections, []), f"Wrote {out / 'report.html'}", sep="\n")
