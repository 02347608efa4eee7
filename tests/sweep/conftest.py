from types import SimpleNamespace

import pytest

from prcn.agent_arguments import plain_flags
from prcn.sweep import folders, local, slurm_job
from tests.running import last, prcn
from tests.sweep.helpers import ended_process, settings_of, write_result


@pytest.fixture
def scripted(monkeypatch):
    """Points train nothing: `scripted.result(settings)` is their result, and never goes stale."""
    script = SimpleNamespace(started=[], result=lambda settings: {"val_accuracy": 0.5})

    def start(point, folder, environment):
        result = script.result(settings_of(point))
        script.started.append(settings_of(point))
        write_result(folder, result)
        return ended_process(1 if result is None else 0)

    monkeypatch.setattr(local, "start", start)
    monkeypatch.setattr(slurm_job, "start", start)
    monkeypatch.setattr(folders.StalenessCheck, "what_changed", lambda *_: None)
    return script


@pytest.fixture
def in_process(monkeypatch):
    """Points train in this process, which spares their imports. Lists the folders started."""
    started = []

    def start(point, folder, environment):
        started.append(folder)
        folder.mkdir(exist_ok=True)
        (folder / "log.txt").touch()
        arguments = plain_flags(point.arguments_in(folder), bare_flags_are_true=True)
        if last(folder).exists():
            arguments = [f"--ckpt_path={last(folder)}"]
        try:
            prcn("fit", *arguments, f"--run_dir={folder}")
        except SystemExit as stop:
            return ended_process(stop.code)
        return ended_process(0)

    monkeypatch.setattr(local, "start", start)
    return started
