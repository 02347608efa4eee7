"""Stands in for a cluster: Slurm's commands are shell scripts, and the test runs the jobs."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from submitit.core.utils import DelayedSubmission

SCRIPTS = {
    "sbatch": """
        if [ -e refusal ]; then cat refusal >&2; exit 1; fi
        number=$(( $(ls scripts | wc -l) + 1 ))
        cp "$1" scripts/$number
        echo "Submitted batch job $number"
    """,
    "squeue": "if [ -e silent ]; then echo timed out >&2; exit 1; fi; cat queue",
    "scontrol": "echo 'MaxArraySize            = 3'",
    "scancel": 'echo "$1" >> cancelled',
    "srun": "exit 1",
}


@dataclass
class Job:
    id: str
    name: str
    pickle: Path
    state: str = "PENDING"

    def function(self):
        return DelayedSubmission.load(self.pickle).function

    def run(self):
        self.state = "FAILED"
        with contextlib.suppress(SystemExit):
            self.function()()
            self.state = "COMPLETED"


class Cluster:
    def __init__(self, folder):
        self.folder, self.jobs = folder, {}
        self.act = Job.run  # what happens to each pending job while the launcher sleeps
        (folder / "scripts").mkdir(parents=True)
        (folder / "queue").touch()
        for name, body in SCRIPTS.items():
            (folder / name).write_text(f"#!/bin/sh\ncd '{folder}'\n{body}\n")
            (folder / name).chmod(0o755)

    def arrays(self):
        """The sbatch options of each submission."""
        paths = sorted((self.folder / "scripts").iterdir(), key=lambda path: int(path.name))
        return [dict(re.findall(r"#SBATCH --([\w-]+)=?(.*)", path.read_text())) for path in paths]

    def tick(self, seconds=0):
        for number, options in enumerate(self.arrays(), 1):
            ids = [str(number)]
            if "array" in options:
                last = int(re.match(r"0-(\d+)", options["array"])[1])
                ids = [f"{number}_{index}" for index in range(last + 1)]
            for job_id in ids:
                pickle = Path(options["output"]).parent / f"{job_id}_submitted.pkl"
                self.jobs.setdefault(job_id, Job(job_id, options["job-name"], pickle))
        try:
            for job in self.jobs.values():
                if job.state == "PENDING":
                    self.act(job)
        finally:
            known = [job for job in self.jobs.values() if job.state != "forgotten"]
            lines = [f"{job.id}|{job.state}|Priority|{job.name}\n" for job in known]
            (self.folder / "queue").write_text("".join(["99|RUNNING|None|other|work\n", *lines]))
