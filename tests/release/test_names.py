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

# Internal functions, which no `__all__`, doc, config or pickle offered, and their modules.
REMOVED = {
    "datamodules.image_folder": {"scan"},
    "datamodules.images": {"is_grey"},
    "lightning_modules.adapting": {"learn_from_first_batch"},
    "lightning_modules.graph_rules": {"conditions"},
    "lightning_modules.schedulers": {
        "refusals_explained",
        "step_before_the_checkpoint",
        "stepped_early",
    },
    "ops.conv_operator": {"run_directly"},
    "ops.cpu": {"conv_backward"},
    "ops.cpu.binding": {"call_with_addresses"},
    "ops.cuda": {"conv_backward"},
    "ops.cuda.checked": {"any_failed", "for_conv", "for_pool"},
    "ops.cuda.runtime": {"launch"},
    "ops.cuda.self_check": {"first_difference"},
    "ops.reference": {"depthwise"},
    "ops.shapes": {"pair", "require_fit"},
    "ops.shortcuts": {"is_plain_call", "kernels_apply", "kernels_are_wanted"},
    "ops.surroundings": {"kernels_apply"},
    "ops.whole_layer": {"try_shortcut"},
    "report.curves": {"by_test_range", "by_train_size"},
    "report.groups": {"differences"},
    "sweep.building": {"build_point"},
}


@pytest.mark.parametrize(("name", "names"), NAMES)
def test_each_released_function_and_class_is_there_with_its_parameters(name, names):
    removed = REMOVED.get(name.removeprefix("prcn."), set())
    if not removed:
        import_module(name)
    for attribute, parameters in names.items():
        if attribute in removed:
            continue
        value = getattr(import_module(name), attribute)
        if parameters and attribute != "wired_conv":  # pickles call that one by keyword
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
import ops.norm_pool, prcn.ops.convert, prcn.training.slurm, prcn.sweep.local
assert ops.norm_pool is prcn.ops.blocks.norm_pool and callable(prcn.ops.convert)
assert prcn.ops.thin_conv.PoolingNetwork is ops.layers.PoolingNetwork
assert prcn.sweep.local is prcn.commands.sweep.local
"""
    run_python(script, tmp_path, ROOT)


@pytest.mark.parametrize("name", ["prcn.tests", "prcn.prcn", "prcn.train", "prcn.sweep.missing"])
def test_nothing_else_imports_as_a_part_of_prcn(name):
    with pytest.raises(ModuleNotFoundError):
        import_module(name)


@pytest.mark.parametrize("file", ["ops.py", "ops/__init__.py", "ops/mine.py"])
def test_a_users_own_module_is_neither_hidden_nor_in_the_way(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("MINE = 1")
    name = "ops.mine" if "mine" in file else "ops"
    script = f"""
import {name}, importlib.util
assert {name}.MINE == 1
assert importlib.util.find_spec("prcn.ops").origin == {str(ROOT / "ops" / "__init__.py")!r}
"""
    run_python(
        script, ROOT / "prcn" / "compat" / "aliases", ROOT, tmp_path
    )  # ours come first on the path
