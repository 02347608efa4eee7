"""The report as Markdown, and as one HTML page that needs no other file."""

import base64
import html

from tabulate import tabulate

from . import tables
from .plots import Plot

LEFT_OUT = "Runs left out"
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


def markdown(method: str, sections: dict[str, tables.Table], pictures: list[Plot]) -> str:
    parts = ["# prcn report", tables.as_text(method)]
    for title, table in sections.items():
        parts += [f"## {tables.as_text(title)}", tables.markdown(table)]
    for caption, path in pictures:
        parts += [f"![]({path.name})", tables.as_text(caption)]
    return "\n\n".join(parts) + "\n"


def web_page(method: str, sections: dict[str, tables.Table], pictures: list[Plot]) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>prcn report</title>',
        '<meta name="viewport" content="width=device-width">',
        f"<style>{_STYLE}</style>",
        f"<h1>prcn report</h1><p>{html.escape(method)}</p>",
    ]
    for title, table in sections.items():
        rows = tables.escaped(table, html.escape, bold="<strong>{}</strong>")
        cells = tabulate(rows, headers="keys", tablefmt="unsafehtml", disable_numparse=True)
        kind = "left-out" if title == LEFT_OUT else "results"
        parts.append(f'<h2>{html.escape(title)}</h2><div class="{kind}">{cells}</div>')
    for caption, path in pictures:
        data = base64.b64encode(path.read_bytes()).decode()
        text = html.escape(caption)
        parts.append(
            f'<figure><img alt="{text}" src="data:image/png;base64,{data}">'
            f"<figcaption>{text}</figcaption></figure>"
        )
    return "\n".join(parts) + "\n"
