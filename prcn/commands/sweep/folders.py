"""Gives each point its run folder: an earlier one that still fits, or else a new one."""

import sys
from collections import Counter, defaultdict
from pathlib import Path

from tqdm import tqdm

from prcn.runs.files import CONFIG, RESULT

from .points import Point, PointRun
from .staleness import StalenessCheck

_MOST_REASONS = 5


class Folders:
    """An outdated folder is left as it is, and counts again if the change is undone."""

    def __init__(self, out: Path, rerun_changed: bool = False) -> None:
        self._out, self._rerun_changed = out, rerun_changed
        self._check = StalenessCheck()
        self._by_key: dict[str | None, list[Path]] = defaultdict(list)
        for folder in sorted(out.iterdir()):
            if folder.is_dir():
                self._by_key[folder.name.rpartition("-")[2]].append(folder)

    def assign(self, points: list[Point]) -> list[PointRun]:
        runs, reasons = [], Counter[str]()
        distinct = {point.key: point for point in points}.values()
        for point in tqdm(distinct, "Checking earlier runs", delay=2, leave=False, disable=None):
            folder, reason = self._find(point)
            runs.append((point, folder))
            if reason:
                reasons[reason] += 1
        for reason, count in reasons.most_common(_MOST_REASONS):
            print(f"Out of date: {count} earlier runs, since {reason}.")
        if reasons:
            print(f"{reasons.total()} points run again, in new folders. The old ones are kept.")
        of_other_code = [self._check.changed_code.get(folder) for _, folder in runs]
        if modules := sorted({name for names in of_other_code for name in names or []}):
            print(
                f"warning: the code of {', '.join(modules)} has changed since "
                f"{sum(map(bool, of_other_code))} earlier runs, which still count. "
                "Add --rerun_changed to repeat them.",
                file=sys.stderr,
            )
        if self._check.data_was_not_compared:
            print(
                "warning: some earlier runs record no fingerprint of their data, so a change in "
                "it cannot be seen. If it has changed, choose another --out.",
                file=sys.stderr,
            )
        return runs

    def _find(self, point: Point) -> tuple[Path, str | None]:
        """The point's folder and, if that is new, why an earlier one would not do."""
        reason, of_other_code = None, []
        earlier = {*self._by_key[point.key], *self._by_key[point.released_key]}
        for folder in sorted(earlier, key=most_advanced_first):
            reason = self._check.what_changed(point, folder)
            if reason is None and not self._check.changed_code.get(folder):
                return folder, None
            if reason is None:
                of_other_code.append(folder)
        if of_other_code and not self._rerun_changed:
            return max(of_other_code, key=_finished_and_newest), None
        if of_other_code:
            modules = ", ".join(self._check.changed_code[of_other_code[0]])
            reason = f"the code of {modules} has changed"
        folder, version = self._out / point.name, 1
        while folder.exists():
            version += 1
            folder = self._out / f"{point.label}-v{version}-{point.key}"
        return folder, reason


def most_advanced_first(folder: Path) -> tuple[bool, bool, Path]:
    return not (folder / RESULT).exists(), not (folder / CONFIG).exists(), folder


def _finished_and_newest(folder: Path) -> tuple[bool, float]:
    return (folder / RESULT).exists(), (folder / CONFIG).stat().st_mtime
