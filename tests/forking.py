"""New processes without the seconds of imports: they are forks of one that has made those."""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["prcn.commands.fit", "pytest"])


def _run_script(command, folder, environment, logs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), number)
    sys.argv = command
    multiprocessing.set_start_method(None, force=True)
    try:
        runpy.run_path(command[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()


def run_script(command, cwd=None, env=None, timeout=240):
    """As `subprocess.run` of a Python script, with its output as text."""
    with tempfile.TemporaryDirectory() as scratch:
        logs = [Path(scratch, name) for name in ("out", "err")]
        for log in logs:
            log.touch()
        arguments = command, cwd or Path.cwd(), dict(env or os.environ), logs
        process = CONTEXT.Process(target=_run_script, args=arguments)
        process.start()
        process.join(timeout)
        status = process.exitcode
        process.kill()
        assert status is not None, f"{command} did not end"
        return subprocess.CompletedProcess(command, status, *(log.read_text() for log in logs))
