"""A sweep file's `command`, and the arguments that W&B's agent makes of it."""

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from prcn.errors import SettingsError

ARGS = "${args}"
JSON_FILE = "${args_json_file}"
_BEFORE_FIT = ("${env}", "${interpreter}", "${program}", "-m", "-u")
_INTERPRETER = re.compile(r"env|python[\d.]*")
_PROGRAMS = ("train.py", "prcn")
_VARIABLE = re.compile(r"\$\{envvar:([A-Z0-9_]*)\}")


def _without_booleans(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{name}"] if value else []
    return [f"--{name}={value}"]


# What each macro writes for one parameter.
_FORMS: dict[str, Callable[[str, Any], list[str]]] = {
    ARGS: lambda name, value: [f"--{name}={value}"],
    "${args_no_equals}": lambda name, value: [f"--{name}", str(value)],
    "${args_no_hyphens}": lambda name, value: [f"{name}={value}"],
    "${args_no_boolean_flags}": _without_booleans,
    "${args_append_hydra}": lambda name, value: [f"+{name}={value}"],
    "${args_override_hydra}": lambda name, value: [f"++{name}={value}"],
}
_MACROS = (*_FORMS, "${args_json}", JSON_FILE)


def as_json(values: dict[str, Any]) -> str:
    return json.dumps(values, default=str)  # YAML reads 2024-01-01 as a date


def expand(words: list[str], values: dict[str, Any]) -> list[str]:
    """Leaves JSON_FILE, whose path is known once the point has a folder."""
    arguments = []
    for word in words:
        if word in _FORMS:
            for name, value in values.items():
                arguments += _FORMS[word](name, value)
        elif word == "${args_json}":
            arguments.append(as_json(values))
        else:
            arguments.append(word)
    return arguments


def _variable(match: re.Match[str]) -> str:
    name = match[1]
    if name not in os.environ:
        print(f"warning: {name} is not set, so {match[0]} becomes `{name}`.", file=sys.stderr)
    return os.environ.get(name, name)


def _starts_our_program(word: str) -> bool:
    name = PurePath(word).name
    return word in _BEFORE_FIT or name in _PROGRAMS or bool(_INTERPRETER.fullmatch(name))


def words_after_fit(command: Any, program: Any) -> list[str]:
    """Refuses a command that would do anything but start `fit` with the point's arguments."""
    if not command:
        command = ["${program}", ARGS]
    if not isinstance(command, list):
        raise SettingsError('`command` must be a list, such as ["${program}", fit, "${args}"].')
    words = [_VARIABLE.sub(_variable, str(word)) for word in command]
    if "${program}" in words and PurePath(str(program)).name not in _PROGRAMS:
        raise SettingsError(
            f"`program: {program}` is not supported: `sweep` runs train.py. "
            "Name that, or use `wandb agent`."
        )
    if "fit" not in words and words[-1] == ARGS:  # W&B's default command
        words.insert(-1, "fit")
    if "fit" not in words:
        raise SettingsError("`command` does not run `fit`. Add it after the program.")

    place = words.index("fit")
    for word in words[:place]:
        if not _starts_our_program(word):
            raise SettingsError(
                f"`{word}` is not supported before `fit` in `command`. Put flags after `fit`, and "
                "set variables in the shell that runs `sweep`."
            )
    after = words[place + 1 :]
    for word in after:
        if "${" in word and word not in _MACROS:
            raise SettingsError(
                f"`{word}` in `command` is not supported. A macro is a word of its own, and one "
                f"of {', '.join(_MACROS)}."
            )
    if not set(after) & set(_MACROS):
        raise SettingsError(f"`command` would not pass the parameters on. Add {ARGS} after `fit`.")
    return after
