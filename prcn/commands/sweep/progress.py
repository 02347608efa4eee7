"""Shows how far a sweep is: a bar on a terminal, and a line for each point elsewhere."""

import contextlib
import sys
from pathlib import Path

from tqdm import tqdm

from prcn.errors import UserError
from prcn.runs.files import FAILURE, LOG, RESULT
from prcn.runs.results import logged_numbers

from .points import PointRun


class Progress:
    def __init__(self, runs: list[PointRun], metric: str | None) -> None:
        self._metric = metric
        self.unfinished = [run for run in runs if not (run[1] / RESULT).exists()]
        self._total, self._ended = len(runs), len(runs) - len(self.unfinished)
        self._activity = ""
        print(f"{self._total} points, {self._ended} already finished", flush=True)
        self._bar = tqdm(total=self._total, initial=self._ended, unit="run", disable=None)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def say(self, text: str) -> None:
        tqdm.write(text)
        sys.stdout.flush()

    def show_activity(self, activity: str) -> None:
        self._bar.set_postfix_str(activity)
        if self._bar.disable and activity != self._activity:
            self.say(f"{self._ended}/{self._total} ended; {activity}")
        self._activity = activity

    def ended(self, folder: Path) -> None:
        self._ended += 1
        self._bar.update()
        if not (folder / RESULT).exists():
            self.say(f"Failed: {folder / LOG}: {(folder / FAILURE).read_text().strip()}")
            return
        if self._bar.disable:
            self.say(f"{self._ended}/{self._total} ended; finished {folder.name}")
        with contextlib.suppress(UserError):  # the summary reports a result that is of no use
            if self._metric and self._metric not in logged_numbers(folder):
                self.say(f"warning: {folder.name} logged no {self._metric} to be ranked by.")
