"""The Slurm launcher, on a stand-in for the cluster. test_real_slurm.py has the real one."""

import os
import signal
import time
from types import SimpleNamespace

import pytest

from prcn.commands.sweep import slurm
from prcn.commands.sweep.process import environment_with
from prcn.commands.sweep.slurm_job import PointJob
from tests.running import last, prcn, read_csv, refused
from tests.sweep.fake_slurm import Cluster, Job
from tests.sweep.helpers import write_sweep


@pytest.fixture
def cluster(tmp_path, monkeypatch, scripted):
    cluster = Cluster(tmp_path / "cluster")
    monkeypatch.setenv("PATH", f"{cluster.folder}{os.pathsep}{os.environ['PATH']}")
    clock = SimpleNamespace(sleep=cluster.tick, monotonic=time.monotonic)
    monkeypatch.setattr(slurm, "time", clock)
    return cluster


def sweep(tmp_path, count, **keys):
    file = write_sweep(tmp_path, {"n": {"min": 1, "max": count}}, **keys)
    return "sweep", file, f"--out={tmp_path / 'out'}", "--launcher=slurm"


def test_flags_reach_sbatch_and_no_run(tmp_path, cluster, scripted):
    flags = ["--partition=gpu", "--account=lab", "--gpus=a100:2", "--cpus=4", "--memory=16G"]
    prcn(*sweep(tmp_path, 3), *flags, "--time=2:30:00", "--jobs=2", "--sbatch=qos=long")
    (options,) = cluster.arrays()
    wanted = {"partition": "gpu", "account": "lab", "gres": "gpu:a100:2", "cpus-per-task": "4"}
    wanted |= {"mem": "16G", "time": "2:30:00", "array": "0-2%2", "qos": "long", "requeue": ""}
    assert {name: options[name] for name in wanted} == wanted and "wckey" not in options
    assert scripted.started == [{"n": 1}, {"n": 2}, {"n": 3}]
    assert len(read_csv(tmp_path / "out" / "summary.csv")) == 3


def test_long_arrays_are_split_and_still_keep_to_jobs(tmp_path, cluster, scripted):
    prcn(*sweep(tmp_path, 7), "--jobs=2")
    assert [(each.get("array"), each.get("dependency")) for each in cluster.arrays()] == [
        ("0-2%2", None),
        ("0-2%2", "afterany:1"),
        (None, "afterany:1:2"),
    ]
    assert [point["n"] for point in scripted.started] == list(range(1, 8))


def interrupt(command, cluster):
    cluster.act = lambda job: signal.raise_signal(signal.SIGINT)
    with pytest.raises(SystemExit) as stop:
        prcn(*command)
    assert stop.value.code == 130
    cluster.act = Job.run


def test_ctrl_c_leaves_the_jobs_and_the_next_command_waits_for_them(
    tmp_path, cluster, scripted, capsys
):
    interrupt(sweep(tmp_path, 4), cluster)
    message = capsys.readouterr().err
    assert "4 points stay queued" in message and "scancel 1 2" in message

    prcn(*sweep(tmp_path, 5))
    assert "4 are still in Slurm's queue" in capsys.readouterr().out
    assert len(cluster.jobs) == 5
    assert [point["n"] for point in scripted.started] == [1, 2, 3, 4, 5]


def test_a_job_whose_submission_was_cut_short_is_replaced(tmp_path, cluster, scripted):
    interrupt(sweep(tmp_path, 2), cluster)
    cluster.jobs["1_1"].pickle.unlink()
    cluster.jobs["1_1"].state = "CANCELLED"  # the queue shows this only after the next tick
    prcn(*sweep(tmp_path, 2))
    assert (cluster.folder / "cancelled").read_text() == "1_1\n"
    assert scripted.started == [{"n": 1}, {"n": 2}]


def test_a_failed_point_is_reported_with_its_log(tmp_path, cluster, scripted, capsys):
    scripted.result = lambda given: None if given["n"] == 2 else {"val_accuracy": 0.5}
    with pytest.raises(SystemExit):
        prcn(*sweep(tmp_path, 2))
    (log,) = tmp_path.glob("out/n=2-*/log.txt")
    assert f"Failed: {log}: error: made to fail" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ("OUT_OF_MEMORY", "Raise --memory"),
        ("CANCELLED", "ended as CANCELLED"),
        ("forgotten", "left the queue"),
        ("TIMEOUT", "Raise --time"),
    ],
)
def test_a_job_that_dies_hard_ends_the_wait(tmp_path, cluster, capsys, state, reason):
    cluster.act = lambda job: setattr(job, "state", state)
    assert "1 of 1 points failed" in refused(capsys, *sweep(tmp_path, 1))
    (failure,) = tmp_path.glob("out/*/error.txt")
    assert reason in failure.read_text()
    assert len(cluster.jobs) == (3 if state == "TIMEOUT" else 1)


def save_an_epoch(folder, number):
    last(folder).parent.mkdir(parents=True, exist_ok=True)
    last(folder).touch()
    os.utime(last(folder), (number, number))


def test_a_point_that_the_cluster_stops_is_sent_again_while_it_advances(tmp_path, cluster):
    states = ["PREEMPTED", "NODE_FAIL", "TIMEOUT", "PREEMPTED"]

    def stop_after_an_epoch(job):
        if not states:
            return job.run()
        save_an_epoch(job.function().folder, len(cluster.jobs))
        job.state = states.pop()
        return None

    cluster.act = stop_after_an_epoch
    prcn(*sweep(tmp_path, 1))
    assert len(cluster.jobs) == 5


def test_a_job_requeues_itself_until_it_stops_advancing(tmp_path):
    job = PointJob(point=None, folder=tmp_path)
    for epoch in 1, 2, 3, 4, 4, 4:
        save_an_epoch(tmp_path, epoch)
        job = job.checkpoint().function
    assert job.checkpoint() is None
    assert "Raise --time" in (tmp_path / "error.txt").read_text()


def test_the_wait_outlasts_a_controller_that_does_not_answer(tmp_path, cluster, capsys):
    def fall_silent_once(job):
        if (cluster.folder / "silent").exists():
            (cluster.folder / "silent").unlink()
            job.run()
        else:
            (cluster.folder / "silent").touch()

    cluster.act = fall_silent_once
    prcn(*sweep(tmp_path, 1))
    assert "trying again" in capsys.readouterr().out and len(cluster.jobs) == 1


def test_bayes_sends_an_array_for_each_round(tmp_path, cluster):
    prcn(*sweep(tmp_path, 100, method="bayes", run_cap=4), "--jobs=2")
    assert [options["array"] for options in cluster.arrays()] == ["0-1%2", "0-1%2"]


def test_slurms_refusal_is_one_message(tmp_path, cluster, capsys):
    (cluster.folder / "refusal").write_text("sbatch: error: invalid partition specified: x\n")
    assert "invalid partition specified: x" in refused(capsys, *sweep(tmp_path, 2))


def test_no_slurm_here(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "not on the PATH" in refused(capsys, *sweep(tmp_path, 2))


def test_lightning_does_not_take_a_point_for_a_slurm_job_of_its_own(monkeypatch):
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_JOB_NAME", "prcn-0")
    assert SLURMEnvironment.detect()
    monkeypatch.setattr(os, "environ", environment_with(threads=1))
    assert not SLURMEnvironment.detect()
