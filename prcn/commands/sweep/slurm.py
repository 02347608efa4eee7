"""Sends points to Slurm as job arrays, through submitit, and waits for them."""

import contextlib
import io
import json
import shlex
import shutil
import sys
import time
import uuid
from collections import Counter
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, JobPaths

from prcn.errors import SettingsError
from prcn.runs.files import FAILURE, LOG, RESULT
from prcn.runs.writing import write_text

from . import slurm_queue
from .points import PointRun
from .process import python_path, record_failure
from .progress import Progress
from .signals import exit_on_signals, signals_held
from .slurm_job import PointJob
from .slurm_queue import INTERRUPTED, QueuedJob, SlurmError, array_of, index_of

_WARNING_SECONDS = 10  # enough to requeue: every epoch is saved already
_LONGEST_POLL_SECONDS = 30
_SECONDS_FOR_FILES_TO_APPEAR = 60  # a shared file system shows a node's files late


class SlurmLauncher:
    """Keeps its records, and submitit's, in `out`/slurm.

    Args:
        out: The sweep's folder, which the nodes must share.
        sbatch: Options of sbatch, by their long names.
        jobs: How many run at once. None leaves that to Slurm.
    """

    def __init__(self, out: Path, sbatch: dict[str, Any], jobs: int | None) -> None:
        for command in "sbatch", "srun", "squeue", "scontrol":
            if not shutil.which(command):
                raise SettingsError(
                    f"--launcher=slurm needs Slurm's `{command}`, which is not on the PATH. "
                    "Run this on a cluster's login node, or use --launcher=local."
                )
        if "%" in str(out):
            raise SettingsError(f"Slurm reads the % in {out} as a pattern. Choose another --out.")
        self.folder, self.sbatch, self.jobs = out / "slurm", sbatch, jobs
        self.active: dict[str, PointJob] = {}  # by job id
        self._completed_at: dict[str, float] = {}

    def run_points(self, runs: list[PointRun], metric: str | None = None) -> None:
        queue = slurm_queue.read_queue()  # first, so that a job that ends meanwhile is seen
        with exit_on_signals(), Progress(runs, metric) as progress:
            try:
                new = self._adopt([PointJob(*run) for run in progress.unfinished], queue)
                if self.active:
                    progress.say(f"{len(self.active)} are still in Slurm's queue")
                self._submit(new, progress)
                self._wait(progress)
            except BaseException:
                self._say_what_stays()
                raise

    def _adopt(self, jobs: list[PointJob], queue: dict[str, QueuedJob]) -> list[PointJob]:
        """Takes over those that an earlier command left in the queue. Returns the others."""
        by_folder = {str(job.folder): job for job in jobs}
        paths = self.folder.glob("prcn-*.json")
        records = {path.stem: json.loads(path.read_bytes()) for path in paths}
        for queued in queue.values():
            if queued.has_ended or queued.name not in records:
                continue
            folder = records[queued.name][index_of(queued.id)]
            if folder not in by_folder:
                continue
            if JobPaths(self.folder, queued.id).submitted_pickle.exists():
                self.active[queued.id] = by_folder.pop(folder)
            else:  # the command was killed before submitit told the job what to run
                slurm_queue.cancel(queued.id)
        return list(by_folder.values())

    def _submit(self, jobs: list[PointJob], progress: Progress) -> None:
        if not jobs:
            return
        length = slurm_queue.longest_array()
        for first in range(0, len(jobs), length):
            part = jobs[first : first + length]
            with signals_held():  # so that Ctrl-C's message names this array too
                ids = self._submit_array(part)
                self.active.update(zip(ids, part, strict=True))
            progress.say(f"Submitted {len(part)} as job {array_of(ids[0])}")

    def _submit_array(self, jobs: list[PointJob]) -> list[str]:
        # The record comes first and goes by the job's name, so no kill leaves a job unknown.
        name = f"prcn-{uuid.uuid4().hex[:8]}"
        write_text(self.folder / f"{name}.json", json.dumps([str(job.folder) for job in jobs]))
        for job in jobs:
            job.folder.mkdir(exist_ok=True)
            (job.folder / LOG).touch()  # so that `report` lists it as unfinished
            (job.folder / FAILURE).unlink(missing_ok=True)

        options = {"requeue": True} | self.sbatch
        if self.jobs is not None and self.active:  # Slurm's limit holds within one array only
            options["dependency"] = ":".join(["afterany", *self._arrays()])
        executor = submitit.SlurmExecutor(self.folder, max_num_timeout=sys.maxsize)
        executor.update_parameters(
            job_name=name,
            ntasks_per_node=1,
            array_parallelism=self.jobs or len(jobs),
            signal_delay_s=_WARNING_SECONDS,
            stderr_to_stdout=True,
            wckey=None,
            setup=[f"export PYTHONPATH={shlex.quote(python_path())}"],
            additional_parameters=options,
        )
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # it would print the refusal too
                return [job.job_id for job in executor.submit_array(jobs)]
        except FailedJobError as error:
            refusal = " ".join(str(error).replace("sbatch: error:", "").split())
            raise SlurmError(
                f"Slurm refused the jobs: {refusal}. Change the flags for Slurm; if the queue is "
                "full, run this again later."
            ) from error

    def _arrays(self) -> list[str]:
        return sorted({array_of(job_id) for job_id in self.active}, key=int)

    def _wait(self, progress: Progress) -> None:
        started = time.monotonic()
        while self.active:
            time.sleep(min(0.5 + (time.monotonic() - started) / 20, _LONGEST_POLL_SECONDS))
            try:
                queue = slurm_queue.read_queue()
            except SlurmError as error:
                progress.show_activity(f"trying again, since {error}")
                continue
            again = []
            for job_id, job in list(self.active.items()):
                state = queue[job_id].state if job_id in queue else None
                if job_id in queue and not queue[job_id].has_ended:
                    continue
                if state == "COMPLETED" and self._result_is_late(job_id):
                    continue
                del self.active[job_id]
                if attempt := self._settle(job_id, job, state):
                    again.append(attempt)
                else:
                    progress.ended(job.folder)
            if alive := [queue[job_id] for job_id in self.active]:
                progress.show_activity(_describe(alive))
            self._submit(again, progress)

    def _result_is_late(self, job_id: str) -> bool:
        waited = time.monotonic() - self._completed_at.setdefault(job_id, time.monotonic())
        is_there = (self.active[job_id].folder / RESULT).exists()
        return not is_there and waited < _SECONDS_FOR_FILES_TO_APPEAR

    def _settle(self, job_id: str, job: PointJob, state: str | None) -> PointJob | None:
        """For a job that has ended: its next attempt, or else its result or error in its folder."""
        if (job.folder / RESULT).exists():
            return None
        if state in INTERRUPTED:
            return job.next_attempt()
        if state == "OUT_OF_MEMORY":
            record_failure(job.folder, f"Slurm job {job_id} ran out of memory. Raise --memory.")
        elif not (job.folder / FAILURE).exists():
            ending = f"ended as {state}" if state else "left the queue"
            log = JobPaths(self.folder, job_id).stdout
            record_failure(job.folder, f"Slurm job {job_id} {ending}. Its own log is {log}")
        return None

    def _say_what_stays(self) -> None:
        if self.active:
            arrays = " ".join(self._arrays())
            print(
                f"\n{len(self.active)} points stay queued or running on Slurm. Run the same "
                f"command to wait for them, or cancel them with: scancel {arrays}",
                file=sys.stderr,
            )


def _describe(jobs: list[QueuedJob]) -> str:
    """Such as "2 running, 7 pending (Resources)"."""
    counts = Counter(
        f"pending ({job.reason})" if job.state == "PENDING" else job.state.lower() for job in jobs
    )
    return ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
