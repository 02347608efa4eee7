"""Asks `squeue` about jobs. submitit would ask `sacct`, which needs a cluster with accounting."""

import re
import subprocess
from dataclasses import dataclass

from prcn.errors import UserError

# The cluster stopped the job, through no fault of the run.
INTERRUPTED = ("PREEMPTED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL")
_ENDED = (*INTERRUPTED, "COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE")


class SlurmError(UserError, RuntimeError):
    """Slurm refused a job, or did not answer."""


@dataclass(frozen=True)
class QueuedJob:
    id: str  # such as 12_3, or 12 for a job outside an array
    state: str
    reason: str
    name: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def array_of(job_id: str) -> str:
    return job_id.partition("_")[0]


def index_of(job_id: str) -> int:
    return int(job_id.partition("_")[2] or 0)


def _ask(*command: str) -> str:
    answer = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if answer.returncode:
        raise SlurmError(
            f"`{command[0]}` failed: {answer.stderr.strip()}. Check that Slurm answers `sinfo`."
        )
    return answer.stdout


def read_queue() -> dict[str, QueuedJob]:
    """The user's jobs by id. Slurm forgets one a few minutes after it has ended."""
    options = "--me", "--all", "--array", "--states=all", "--noheader", "--format=%i|%T|%r|%j"
    rows = [line.split("|", maxsplit=3) for line in _ask("squeue", *options).splitlines()]
    return {row[0]: QueuedJob(*row) for row in rows if len(row) == 4}


def cancel(job_id: str) -> None:
    _ask("scancel", job_id)


def longest_array() -> int:
    config = _ask("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=1000))  # 0 means that arrays are switched off
