"""Runs points on this machine, one process each."""

import os
import subprocess
import time
from pathlib import Path

from prcn.runs.files import RESULT

from .points import PointRun
from .process import environment_with, reason_in_log, record_failure, start, wait_for
from .progress import Progress
from .signals import exit_on_signals


def gpu_count() -> int:
    import torch  # only here: a Slurm job and a refused file do without it

    return torch.cuda.device_count()


def slot_environments(jobs: int) -> list[dict[str, str]]:
    """Each concurrent job gets its share of the cores and, if there are GPUs, one of them."""
    import torch

    shared = environment_with(threads=max(1, torch.get_num_threads() // jobs))
    count = gpu_count()
    if not count:
        return [shared] * jobs
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(count)]
    return [shared | {"CUDA_VISIBLE_DEVICES": gpus[slot % count]} for slot in range(jobs)]


def run_points(runs: list[PointRun], jobs: int, metric: str | None = None) -> None:
    running: dict[int, tuple[subprocess.Popen[bytes], Path]] = {}  # by slot
    with exit_on_signals(), Progress(runs, metric) as progress:
        waiting = list(progress.unfinished)
        environments = slot_environments(max(1, min(jobs, len(waiting))))
        try:
            while waiting or running:
                for slot, environment in enumerate(environments):
                    if slot not in running and waiting:
                        point, folder = waiting.pop(0)
                        running[slot] = start(point, folder, environment), folder
                time.sleep(0.05)
                for slot, (process, folder) in list(running.items()):
                    if process.poll() is None:
                        continue
                    del running[slot]
                    status = wait_for(process)
                    if not (folder / RESULT).exists():
                        record_failure(folder, reason_in_log(folder, status))
                    progress.ended(folder)
        finally:
            for process, _ in running.values():
                process.terminate()
            for process, _ in running.values():
                wait_for(process)
