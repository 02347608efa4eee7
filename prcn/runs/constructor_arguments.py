"""Remembers how an object was constructed, so that a checkpoint can construct it again."""

import inspect
from functools import partial
from pathlib import PurePath
from typing import Any, Self


def class_path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def as_plain(value: Any) -> Any:
    """A value in the types that YAML and checkpoints hold. Raises TypeError if there are none."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if isinstance(value, dict):
        return {as_plain(key): as_plain(item) for key, item in value.items()}
    if isinstance(value, type):
        return {"class_path": class_path_of(value)}
    if isinstance(value, partial) and isinstance(value.func, type) and not value.args:
        return {"class_path": class_path_of(value.func), "init_args": as_plain(value.keywords)}
    raise TypeError(f"A {type(value).__name__} cannot be written in a config.")


class RecordsArguments:
    """Keeps the constructor's arguments in `arguments`. A subclass need do nothing for that."""

    arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        signature = inspect.signature(cls.__init__)
        try:
            bound = signature.bind_partial(instance, *args, **kwargs)
        except TypeError:
            return instance  # the constructor raises it again, in Python's usual words
        bound.apply_defaults()
        arguments = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                arguments.update(value)
            elif kind is not inspect.Parameter.VAR_POSITIONAL or value:
                arguments[name] = value
        vars(instance)["arguments"] = arguments  # a module takes no attributes before its __init__
        return instance

    def settings(self) -> dict[str, Any]:
        """The class and its arguments, in a config's form. Raises TypeError if they have none."""
        return {"class_path": class_path_of(type(self)), "init_args": as_plain(self.arguments)}
