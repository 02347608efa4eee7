"""Promise 1: a program written against a release keeps its imports."""

import inspect
import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tests.fixtures import ROOT

NAMES = [
    pytest.param(module, names, id=f"{file.parent.name}-{module}")
    for file in sorted(Path(__file__).parent.glob("stored*/names.json"))
    for module, names in json.loads(file.read_text()).items()
]


@pytest.mark.parametrize(("name", "names"), NAMES)
def test_each_released_function_and_class_is_there_with_its_parameters(name, names):
    module = import_module(name)
    for attribute, parameters in names.items():
        value = getattr(module, attribute)
        if parameters:
            assert list(inspect.signature(value).parameters)[: len(parameters)] == parameters


def run_python(script, folder, *path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, check=True)


def test_bare_names_are_the_same_objects(tmp_path):
    script = """
import ops.convert, ops.cuda.runtime, prcn, prcn.ops.cuda.runtime
from ops.layers import PRCConv2d
assert ops is prcn.ops and PRCConv2d is prcn.PRCConv2d and callable(prcn.convert)
assert ops.cuda.runtime is prcn.ops.cuda.runtime
"""
    run_python(script, tmp_path, ROOT)


@pytest.mark.parametrize("file", ["ops.py", "ops/__init__.py", "ops/mine.py"])
def test_a_users_own_module_is_neither_hidden_nor_in_the_way(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("MINE = 1")
    name = "ops.mine" if "mine" in file else "ops"
    script = f"""
import {name}, prcn.released
assert {name}.MINE == 1
assert prcn.released.find_spec("prcn.ops").origin == {str(ROOT / "ops" / "__init__.py")!r}
"""
    run_python(script, ROOT / "aliases", ROOT, tmp_path)  # ours come first on the path
