"""sweep: runs a grid on this machine, one process and one run folder per point."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from filelock import FileLock, Timeout
from tabulate import tabulate
from tqdm import tqdm

from .arguments import find_config
from .commands import parser_for
from .errors import FolderTakenError, SettingsError
from .grids import Grid, Point, read_grid
from .run_files import FAILURE, LAST, LOG, RESULT
from .tables import write_csv


def slot_environments(jobs: int) -> list[dict[str, str]]:
    """Each concurrent job gets its share of the cores and, if there are GPUs, one of them."""
    threads = str(max(1, torch.get_num_threads() // jobs))
    search = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    shared = {**os.environ, "OMP_NUM_THREADS": threads, "PYTHONPATH": os.pathsep.join(search)}
    count = torch.cuda.device_count()
    if not count:
        return [shared] * jobs
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(count)]
    return [shared | {"CUDA_VISIBLE_DEVICES": gpus[slot % count]} for slot in range(jobs)]


def _start(point: Point, folder: Path, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    folder.mkdir(exist_ok=True)
    (folder / FAILURE).unlink(missing_ok=True)
    arguments = [f"--ckpt_path={folder / LAST}"] if (folder / LAST).exists() else point.arguments
    command = [sys.executable, "-P", "-m", "prcn", "fit", *arguments, f"--run_dir={folder}"]
    with (folder / LOG).open("ab") as log:
        return subprocess.Popen(
            command, stdout=log, stderr=log, stdin=subprocess.DEVNULL, env=environment
        )


def _record_failure(folder: Path, status: int) -> str:
    log = (folder / LOG).read_text(errors="replace")
    lines = [line for line in log.splitlines()[-30:] if "error" in line.lower()]
    reason = lines[-1] if lines else f"exit status {status}"
    (folder / FAILURE).write_text(reason + "\n")
    return reason


def _interrupt(number: int, _: FrameType | None) -> None:
    raise SystemExit(128 + number)


def run_points(runs: list[tuple[Point, Path]], jobs: int) -> None:
    waiting = [(point, folder) for point, folder in runs if not (folder / RESULT).exists()]
    print(f"{len(runs)} points, {len(runs) - len(waiting)} already finished")
    environments = slot_environments(max(1, min(jobs, len(waiting))))
    running: dict[int, tuple[subprocess.Popen[bytes], Path]] = {}
    handlers = {
        number: signal.signal(number, _interrupt) for number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        with tqdm(total=len(runs), initial=len(runs) - len(waiting), unit="run") as progress:
            while waiting or running:
                for slot, environment in enumerate(environments):
                    if slot not in running and waiting:
                        point, folder = waiting.pop(0)
                        running[slot] = _start(point, folder, environment), folder
                time.sleep(0.2)
                for slot, (process, folder) in list(running.items()):
                    if (status := process.poll()) is not None:
                        del running[slot]
                        progress.update()
                        if status:
                            progress.write(
                                f"Failed: {folder / LOG}: {_record_failure(folder, status)}"
                            )
    finally:
        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            process.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _summary(grid: Grid, runs: list[tuple[Point, Path]]) -> list[dict[str, Any]]:
    rows = []
    for point, folder in runs:
        finished = (folder / RESULT).exists()
        result = json.loads((folder / RESULT).read_text()) if finished else {}
        status = {"status": "finished" if finished else "failed", "folder": folder.name}
        rows.append({**point.varied, grid.metric: result.get(grid.metric), **status})
    sign = -1 if grid.maximize else 1
    return sorted(rows, key=lambda row: (row[grid.metric] is None, sign * (row[grid.metric] or 0)))


def run(command: str, arguments: list[str]) -> None:
    parser = parser_for(command)
    parser.epilog = (
        "Other flags go to every run. One that names a parameter of the grid pins it, "
        "except --config, which is laid over each point's own."
    )
    parser.add_argument(
        "file", help="a W&B sweep file, or a bundled one such as sweeps/mnist_g_cmp"
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder for the run folders")
    parser.add_argument("--jobs", type=int, help="runs at a time; default: one per GPU, else 1")
    options, flags = parser.parse_known_args(arguments)
    jobs = options.jobs if options.jobs is not None else max(1, torch.cuda.device_count())
    named = {flag.removeprefix("--").partition("=")[0] for flag in flags if flag.startswith("--")}
    if jobs < 1 or named & {"run_dir", "ckpt_path"}:
        raise SettingsError(
            "A sweep needs --jobs of at least 1, and sets --run_dir and --ckpt_path itself."
        )

    grid, out = read_grid(find_config(options.file)), options.out.expanduser().resolve()
    # W&B stays off unless a flag asks for it, and a second config adds to the grid's.
    points = grid.points(overridden=named - {"config"} | {"wandb"})
    for point in points:
        point.arguments += flags
    out.mkdir(parents=True, exist_ok=True)
    existing = {folder.name.rpartition("-")[2]: folder for folder in out.iterdir()}
    runs = list({p.key: (p, existing.get(p.key, out / p.name)) for p in points}.values())
    try:
        with FileLock(out / ".sweep.lock", blocking=False):
            run_points(runs, jobs)
    except Timeout:
        raise FolderTakenError(
            f"Another sweep is running in {out}. Wait, or choose another --out."
        ) from None

    rows = _summary(grid, runs)
    write_csv(out / "summary.csv", rows)
    print(tabulate(rows, headers="keys"))
    if failed := sum(row["status"] == "failed" for row in rows):
        raise SettingsError(f"{failed} of {len(rows)} points failed. Each one's {LOG} says why.")
