"""The report as LaTeX. A table needs only the package booktabs."""

import re
import unicodedata
from pathlib import Path

from .plots import Plot
from .tables import Best, Table

_AS_TEXT = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # At the start of a row, these would be read as options of the line break before it.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    "±": r"$\pm$",
    "×": r"$\times$",
}
# pdfLaTeX has these whatever the font's encoding.
_LETTERS = "àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿćčďěğıłńňőœřśşšťůűźżž"
_OTHER_CHARACTER = (
    "% XeLaTeX and LuaLaTeX print the character. pdfLaTeX may lack it, and prints its number.\n"
    r"\providecommand{\prcnchar}[2]{\ifdefined\Umathcode #1\else{[U+#2]}\fi}"
)
_TEXT_COLUMNS = ("model", "run", "status", "why", "note")
_LONGEST_UNWRAPPED = 45

_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs}
\usepackage{graphicx}
\setlength{\parindent}{0pt}
\newsavebox{\content}
% Shrinks what is larger than the page.
\newcommand{\fitted}[1]{%
  \sbox{\content}{#1}%
  \ifdim\wd\content>\linewidth \sbox{\content}{\resizebox{\linewidth}{!}{\usebox{\content}}}\fi
  \ifdim\dimexpr\ht\content+\dp\content>0.85\textheight
    \sbox{\content}{\resizebox*{!}{0.85\textheight}{\usebox{\content}}}\fi
  \usebox{\content}}"""


def _character(character: str) -> str:
    if character in _AS_TEXT:
        return _AS_TEXT[character]
    if character.isascii() and character.isprintable():
        return character
    if character in f"{_LETTERS}{_LETTERS.upper()}ß°":
        return character
    return rf"\prcnchar{{{character if character.isprintable() else '?'}}}{{{ord(character):04X}}}"


def as_text(text: str) -> str:
    one_line = unicodedata.normalize("NFC", " ".join(text.split()))
    return "".join(map(_character, one_line)).replace("--", "-{}-")


def _as_number(cell: str) -> str:
    """With minus signs in place of hyphens."""
    number = re.sub(r"-(?=\d)", "$-$", as_text(cell))
    return rf"\textbf{{{number}}}" if isinstance(cell, Best) else number


def _text_cell(cell: str) -> str:
    if len(cell) <= _LONGEST_UNWRAPPED:
        return as_text(cell)
    breakable = re.sub(r"([/=])", r"\1\\allowbreak{}", as_text(cell))
    return rf"\parbox[t]{{20em}}{{\raggedright {breakable}\strut}}"


def tabular(title: str, table: Table) -> str:
    columns = list(table[0])
    alignment = "".join("l" if column in _TEXT_COLUMNS else "r" for column in columns)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    lines += [" & ".join(map(as_text, columns)) + r" \\", r"\midrule"]
    for row in table:
        cells = [
            _text_cell(cell) if column in _TEXT_COLUMNS else _as_number(cell)
            for column, cell in row.items()
        ]
        lines.append(" & ".join(cells) + r" \\")
    lines += [r"\bottomrule", r"\end{tabular}%"]
    if any(r"\prcnchar" in line for line in lines):
        lines.insert(0, f"{_OTHER_CHARACTER}%")
    return "\n".join([f"% {as_text(title)}", *lines]) + "\n"


def document(method: str, table_files: dict[str, Path], pictures: list[Plot]) -> str:
    """Includes each table and plot, by its path from the report's folder."""
    parts = [_PREAMBLE, _OTHER_CHARACTER, r"\begin{document}", as_text(method)]
    for title, path in table_files.items():
        parts.append(rf"\subsection*{{\raggedright {as_text(title)}}}")
        parts.append(rf"\fitted{{\input{{{path.as_posix()}}}}}")
    for caption, path in pictures:
        picture = rf"\fitted{{\includegraphics{{{path.stem}.pdf}}}}"
        parts.append(rf"\bigskip\parbox{{\linewidth}}{{{picture}\par {as_text(caption)}}}")
    return "\n\n".join([*parts, r"\end{document}"]) + "\n"
