"""Reads each form in which W&B's agent can write a point's arguments."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from prcn.errors import SettingsError

# The parser merges a mapping into what a config gave only at the level of one of their settings.
_GROUPS = ("model", "trainer")
_FLAG = re.compile(r"--|-[ch]$")
_ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)


def plain_flags(arguments: list[str], bare_flags_are_true: bool = False) -> list[str]:
    """The arguments as `--name=value`, with None and Python's lists and dicts written as JSON.

    `${args_no_boolean_flags}` writes True as a flag without a value. A person who does that has
    forgotten the value, so it is read as true only on request.
    """
    flags, remaining = [], list(arguments)
    while remaining:
        word = remaining.pop(0)
        value_follows = bool(remaining) and not _FLAG.match(remaining[0])
        if word.startswith("--") and "=" in word:
            name, _, text = word.removeprefix("--").partition("=")
            flags += _flags_from_text(name, text)
        elif word.startswith("--") and value_follows:
            flags += _flags_from_text(word.removeprefix("--"), remaining.pop(0))
        elif word.startswith("--") and bare_flags_are_true:
            flags.append(f"{word}=true")
        elif word == "-c" and value_follows:
            flags += _flags_from_text("config", remaining.pop(0))
        elif assignment := _ASSIGNMENT.fullmatch(word):
            flags += _flags_from_text(assignment[1], assignment[2])
        elif word.startswith("{") or (word.endswith(".json") and Path(word).is_file()):
            for name, value in _read_json(word).items():
                flags += _flags_from_value(name, value)
        else:
            flags.append(word)
    return flags


def _read_json(word: str) -> dict[str, Any]:
    try:
        return dict(json.loads(word if word.startswith("{") else Path(word).read_bytes()))
    except (ValueError, TypeError) as error:
        raise SettingsError(
            f"{word} is not a JSON object of settings ({error}). Give them as --name=value."
        ) from error


def _flags_from_text(name: str, text: str) -> list[str]:
    if text == "None" or text.startswith(("{", "[")):
        try:
            return _flags_from_value(name, ast.literal_eval(text))
        except (ValueError, SyntaxError, TypeError):
            pass  # YAML or JSON, which the parser reads itself
    return [f"--{name}={text}"]


def _flags_from_value(name: str, value: Any) -> list[str]:
    if name in _GROUPS and isinstance(value, dict):
        return [flag for key in value for flag in _flags_from_value(f"{name}.{key}", value[key])]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return [f"--{name}={text}"]
