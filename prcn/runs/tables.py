"""Writes CSV files in which users' text stays text."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .writing import write_text


def _as_text(value: Any) -> Any:
    """A spreadsheet would run these as formulas; a leading apostrophe stops it."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(
        ("=", "+", "-", "@", "\t", "\r")
    )
    return f"'{value}" if is_formula else value


def write_csv(path: Path, rows: Sequence[dict[str, Any]], columns: Sequence[str] = ()) -> None:
    text = io.StringIO()
    table = csv.DictWriter(text, columns or list({name: None for row in rows for name in row}))
    table.writerow({name: _as_text(name) for name in table.fieldnames})
    table.writerows({name: _as_text(value) for name, value in row.items()} for row in rows)
    write_text(path, text.getvalue())
