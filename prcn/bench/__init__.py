"""bench: checks the kernels' values, then times them beside their rivals."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from prcn.ops import backends

from ..allocator import keep_freed_memory
from ..commands import parser_for
from ..errors import SettingsError
from ..result import commit, hardware
from ..writing import write_text
from . import epoch, measure, operation, present, steps
from .contenders import SHAPES, Shape

SUITES = ("operation", "steps", "epoch", "scaling", "sweeps")
_GPU_BATCH = 1024


def parse_shape(text: str) -> Shape:
    sizes = text.split(",")
    if text in SHAPES:
        return SHAPES[text]
    if len(sizes) != 7 or not all(size.strip().isdigit() for size in sizes):
        raise SettingsError(
            f"--shape takes batch,C,F,CMP,out,size,kernel or one of {', '.join(SHAPES)}; "
            f"got {text!r}."
        )
    return Shape(*map(int, sizes))


def _operation(
    shapes: dict[str, Shape], device: torch.device, options: argparse.Namespace
) -> dict[str, Any]:
    groups = {"shape": shapes}
    if device.type == "cuda" and not options.shape:
        groups[f"batch {_GPU_BATCH}"] = {
            name: replace(s, batch=_GPU_BATCH) for name, s in shapes.items()
        }
    return {
        title: {
            name: operation.compare(shape, device, options.rounds, options.compile)
            for name, shape in tqdm(group.items(), title, unit="shape")
        }
        for title, group in groups.items()
    }


def run(command: str, arguments: list[str]) -> None:
    parser = parser_for(command)
    parser.add_argument(
        "--suite",
        nargs="+",
        choices=[*SUITES, "all"],
        default=["operation"],
        help="default: operation",
    )
    parser.add_argument(
        "--shape",
        action="append",
        help="batch,C,F,CMP,out,size,kernel, or a standard shape's name; repeatable",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--rounds", type=int, default=9, help="turns that each contender gets; default: %(default)s"
    )
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="include torch.compile",
    )
    parser.add_argument(
        "--out", type=Path, default="results/benchmarks", help="default: %(default)s"
    )
    options = parser.parse_args(arguments)
    shapes = {text: parse_shape(text) for text in options.shape} if options.shape else SHAPES
    suites = SUITES if "all" in options.suite else options.suite
    if options.rounds < 2 or (options.shape and "operation" not in suites):
        raise SettingsError(
            "--rounds must be at least 2, and --shape goes with the operation suite."
        )
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SettingsError("Torch sees no GPU here. Use --device=cpu.")
    device = torch.device(options.device)
    backends.choose(device.type, device.type, torch.float32, 1)

    keep_freed_memory()  # as `fit` does, and for every contender alike
    machine = {"hardware": hardware(device), "torch": str(torch.__version__), "commit": commit()}
    runners = {
        "operation": lambda: _operation(shapes, device, options),
        "steps": lambda: steps.steps(device, options.rounds, options.compile),
        "epoch": lambda: epoch.epoch(device, options.rounds),
        "scaling": lambda: operation.scaling(device, options.rounds),
        "sweeps": lambda: operation.sweeps(device, options.rounds),
    }
    for suite in suites:
        torch.manual_seed(0)
        record: dict[str, Any] = {"suite": suite, **machine, "rounds": options.rounds}
        if suite == "operation":
            record["multiply_adds_per_second"] = round(measure.peak_multiply_adds(device))
            record["copy_bytes_per_second"] = round(measure.copy_bandwidth(device))
        record["results"] = runners[suite]()
        ending = f"-{suite}" if suite != "operation" else "-custom" if options.shape else ""
        path = options.out / f"{device.type}{ending}.json"
        write_text(path, json.dumps(record, indent=1) + "\n")
        present.plot(record, path.with_suffix(""))
        print(f"\n{present.markdown(record)}\nWrote {path}")
