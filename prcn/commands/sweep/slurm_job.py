"""What a Slurm job does on its node: it runs one point, and is requeued until that is finished."""

import os
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path

from submitit.helpers import DelayedSubmission

from prcn.runs.files import LAST, RESULT

from .points import Point
from .process import environment_with, reason_in_log, record_failure, start, wait_for

MOST_IDLE_ATTEMPTS = 3
NO_PROGRESS = (
    f"It was stopped {MOST_IDLE_ATTEMPTS} times in a row before it finished an epoch. Raise --time."
)
_STOPPED = (-signal.SIGTERM, 128 + signal.SIGTERM)
_SECONDS_TO_AWAIT_REQUEUE = 5


def _saved_at(folder: Path) -> int | None:
    return (folder / LAST).stat().st_mtime_ns if (folder / LAST).exists() else None


@dataclass(frozen=True)
class PointJob:
    """submitit calls it, and calls `checkpoint` when Slurm warns of pre-emption or the limit."""

    point: Point
    folder: Path
    saved_at: int | None = None  # when the checkpoint that this attempt starts from was written
    idle_attempts: int = 0

    def next_attempt(self) -> "PointJob | None":
        """None once more attempts would be in vain."""
        saved_at = _saved_at(self.folder)
        idle_attempts = self.idle_attempts + 1 if saved_at == self.saved_at else 0
        if idle_attempts >= MOST_IDLE_ATTEMPTS:
            record_failure(self.folder, NO_PROGRESS)
            return None
        return replace(self, saved_at=saved_at, idle_attempts=idle_attempts)

    def checkpoint(self) -> DelayedSubmission | None:
        job = None if (self.folder / RESULT).exists() else self.next_attempt()
        return None if job is None else DelayedSubmission(job)

    def __call__(self) -> None:
        if (self.folder / RESULT).exists():
            return
        environment = environment_with(threads=int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
        status = wait_for(start(self.point, self.folder, environment))
        if (self.folder / RESULT).exists():
            return
        if status in _STOPPED:
            time.sleep(_SECONDS_TO_AWAIT_REQUEUE)  # the warning of pre-emption may follow SIGTERM
        else:
            record_failure(self.folder, reason_in_log(self.folder, status))
        raise SystemExit(1)  # so that Slurm shows the job as failed
