"""The Slurm launcher on a real Slurm, whose nodes must see pytest's temporary folder."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from prcn.commands.sweep.slurm_queue import read_queue
from tests.running import TRAIN, read_csv, result_of
from tests.sweep.helpers import tiny_run, wait_until, write_sweep

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module", autouse=True)
def needs_slurm():
    # Without a configuration of its own, sinfo would ask the network for one.
    configured = "SLURM_CONF" in os.environ or any(
        Path(path).exists() for path in ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
    )
    if not (configured and shutil.which("sinfo")) or subprocess.run(["sinfo"]).returncode:
        pytest.skip("needs a real Slurm")


@pytest.fixture
def launch(tmp_path, data_root):
    """Starts `sweep`. Whatever it left is ended afterwards."""
    processes = []

    def start(parameters, *flags):
        file = write_sweep(tmp_path, {"config": {"value": "mnist/prc"}} | parameters)
        command = [*TRAIN, "sweep", file, f"--out={tmp_path / 'my out'}", "--launcher=slurm"]
        command += [*tiny_run(data_root), *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
        process.stdout.close()
    for job in jobs_of(tmp_path):
        subprocess.run(["scancel", job.id], check=False)
    wait_until(lambda: all(job.has_ended for job in jobs_of(tmp_path)))


def jobs_of(tmp_path):
    names = {path.stem for path in tmp_path.glob("my out/slurm/prcn-*.json")}
    return [job for job in read_queue().values() if job.name in names]


def test_a_killed_command_submits_nothing_twice_and_reports_failures(tmp_path, launch):
    parameters = {"model.backbone.CMP": {"values": [1, 3, 5]}}
    first = launch(parameters, "--jobs=1")
    assert any("Submitted 3" in line for line in first.stdout)
    first.kill()

    second = launch(parameters, "--jobs=1")
    assert any("still in Slurm's queue" in line for line in second.stdout)
    second.send_signal(signal.SIGINT)
    assert "scancel" in second.communicate()[0] and second.returncode == 130

    output = launch(parameters, "--jobs=1").communicate(timeout=300)[0]
    assert "CMP=5 do not fit" in output and "1 of 3 points failed" in output
    assert len(jobs_of(tmp_path)) == 3
    statuses = [row["status"] for row in read_csv(tmp_path / "my out" / "summary.csv")]
    assert statuses == ["finished", "finished", "failed"]


def epochs_done(tmp_path):
    return sum(len(read_csv(path)) for path in tmp_path.glob("my out/*/metrics.csv"))


@pytest.mark.parametrize(
    "stop",
    [["scancel", "--signal=USR2"], ["scontrol", "requeue"]],
    ids=["warned of the time limit", "pre-empted"],
)
def test_a_stopped_point_resumes(tmp_path, launch, stop):
    sweep = launch({}, "--trainer.max_epochs=60")
    wait_until(lambda: epochs_done(tmp_path) >= 2)
    (job,) = jobs_of(tmp_path)
    subprocess.run([*stop, job.id], check=True)
    wait_until(lambda: jobs_of(tmp_path)[0].state == "PENDING")
    (metrics,) = tmp_path.glob("my out/*/metrics.csv")
    before = read_csv(metrics)
    # Slurm holds a requeued job back for two minutes, until the old one's credential is void.
    subprocess.run(["scontrol", "update", f"JobId={job.id}", "StartTime=now+5"], check=True)

    output = sweep.communicate(timeout=400)[0]
    assert sweep.returncode == 0, output
    assert len(before) < 60 and read_csv(metrics)[: len(before)] == before
    assert result_of(metrics.parent)["epochs"] == 60 and len(jobs_of(tmp_path)) == 1


def test_a_job_that_is_killed_is_reported(tmp_path, launch):
    sweep = launch({}, "--trainer.max_epochs=10000")
    wait_until(lambda: epochs_done(tmp_path))
    subprocess.run(["scancel", "--signal=KILL", jobs_of(tmp_path)[0].id], check=True)
    output = sweep.communicate(timeout=120)[0]
    assert sweep.returncode == 1 and "log.txt: Slurm job" in output
