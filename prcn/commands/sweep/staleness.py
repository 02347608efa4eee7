"""Tells whether a run folder still holds what its point means today.

The same arguments mean another run once a config that they name, or the data, has changed.
"""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prcn.commands.agent_arguments import plain_flags
from prcn.commands.arguments import find_config
from prcn.commands.silencing import messages_hidden
from prcn.errors import SettingsError
from prcn.runs.files import CONFIG, LAST, RESULT
from prcn.runs.identity import TEST_ONLY, TRANSFORMATIONS, result_settings
from prcn.runs.results import read_result
from prcn.runs.settings import dotted, read_yaml

from .points import Point
from .resolving import build, build_point

# Runs that differ only in these load the same images, so those are loaded once.
_APPLIED_AFTER_LOADING = {
    "data.batch_size",
    *(f"data.{name}" for name in TRANSFORMATIONS),
    *TEST_ONLY,
}


class StalenessCheck:
    def __init__(self) -> None:
        self._fingerprints: dict[str, str | None] = {}  # by the settings that choose the images
        self.data_was_not_compared = False

    def what_changed(self, point: Point, folder: Path) -> str | None:
        """None if the folder can be counted or resumed as this point."""
        if not (folder / CONFIG).exists():
            return f"its {CONFIG} is gone" if (folder / RESULT).exists() else None
        try:
            with messages_hidden(), contextlib.redirect_stdout(io.StringIO()):
                return self._compare(point, folder)
        except Exception as error:
            if not getattr(error, "user_can_fix", False):
                raise
            return str(error).splitlines()[0].rstrip(".")

    def _compare(self, point: Point, folder: Path) -> str | None:
        now, data = build_point(point)
        trained_on = _recorded_fingerprint(folder)
        before = result_settings(dotted(read_yaml(folder / CONFIG)))
        if before != now:  # perhaps only by settings that were added since: fill those in
            stored = [f"--config={folder / CONFIG}"]
            if trained_on and (folder / RESULT).exists() and "data.root" in now:
                stored.append(f"--data.root={now['data.root']}")  # data may move; its pixels decide
            before, _ = build(stored)

        for name in sorted(before.keys() | now.keys()):
            if before.get(name) != now.get(name):
                return f"{name} was {before.get(name)}, and is now {now.get(name)}"
        if now.get("init_from") and _is_newer(Path(now["init_from"]), folder / CONFIG):
            return f"{now['init_from']} has changed"
        if trained_on is None:
            self.data_was_not_compared |= (folder / RESULT).exists()
        elif trained_on != self._fingerprint(now, data):
            return "the data has changed"
        return None

    def _fingerprint(self, settings: dict[str, Any], data: Any) -> str | None:
        choice = {
            name: value
            for name, value in settings.items()
            if name.startswith("data.") and name not in _APPLIED_AFTER_LOADING
        }
        if repr(choice) not in self._fingerprints:
            data.prepare_data()
            data.setup("fit")
            self._fingerprints[repr(choice)] = data.fingerprint()
        return self._fingerprints[repr(choice)]


def _is_newer(path: Path, other: Path) -> bool:
    return path.expanduser().stat().st_mtime > other.stat().st_mtime


def _recorded_fingerprint(folder: Path) -> str | None:
    if (folder / RESULT).exists():
        return read_result(folder).get("data_fingerprint")
    if (folder / LAST).exists():
        from prcn.runs.checkpoints import KEY, read_checkpoint

        return read_checkpoint(folder / LAST)[KEY].get("data_fingerprint")
    return None


def _named_configs(points: list[Point]) -> dict[str, bytes]:
    flags = {flag for point in points for flag in plain_flags(point.arguments)}
    contents = {}
    for name in {flag.removeprefix("--config=") for flag in flags if flag.startswith("--config=")}:
        with contextlib.suppress(OSError):  # its points will say so
            contents[name] = find_config(name).read_bytes()
    return contents


@contextlib.contextmanager
def configs_unchanged(points: list[Point]) -> Iterator[None]:
    """A point reads its config when it starts, which in a queue may be days after the others."""
    before = _named_configs(points)
    yield
    after = _named_configs(points)
    for name in before:
        if before[name] != after.get(name):
            raise SettingsError(
                f"The config {name} changed while the sweep ran, so its runs may differ. "
                "Run the sweep again: it repeats only those that are out of date."
            )
