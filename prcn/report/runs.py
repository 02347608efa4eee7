"""Reads run folders, and the files of rows that stand in for them in results/."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from ..errors import MissingFileError, SettingsError
from ..released import changed_trainer_settings, under_prcn
from ..run_files import FAILURE, LOG, RESULT
from ..settings import dotted

Run = dict[str, Any]

# They decide where and how a run is carried out or shown, not what it learns.
_INCIDENTAL = {
    *("seed_everything", "wandb", "model.compile", "model.backbone.backend"),
    *("data.url", "data.max_memory_mb"),
    *(
        f"trainer.{name}"
        for name in (
            *("accelerator", "strategy", "devices", "num_nodes", "logger", "log_every_n_steps"),
            *("enable_progress_bar", "enable_model_summary", "default_root_dir", "profiler"),
        )
    ),
}


# Left out at these values, so that a run pools with one whose config does not name them.
SWITCHED_OFF = {"data.jitter": 0, "data.hue": 0, "data.repaint": 0, "data.border": "black"}


def _with_present_names(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: under_prcn(value) if name.endswith("class_path") else value
        for name, value in settings.items()
    }


def _settings(config: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    trainer = result.pop("trainer_settings", None)
    if trainer is None:
        trainer = changed_trainer_settings(config.get("trainer", {}))
    settings = {
        name: value
        for name, value in _with_present_names(dotted(config | {"trainer": trainer})).items()
        if name not in _INCIDENTAL and value not in (None, SWITCHED_OFF.get(name))
    }
    # A published data set is the same wherever it lies, but copies such as a lossy one are not.
    if fingerprint := result.pop("data_fingerprint", None):
        settings.pop("data.root", None)
        settings["data.fingerprint"] = fingerprint
    return settings | {"trainer.processes": result.pop("processes", 1)}


def _read_folder(folder: Path) -> Run:
    if not (folder / RESULT).exists():
        failed = (folder / FAILURE).exists()
        why = (folder / FAILURE).read_text().strip() if failed else "it has no result yet"
        return {"name": str(folder), "status": "failed" if failed else "unfinished", "why": why}
    try:
        result = json.loads((folder / RESULT).read_bytes())
        settings = _settings(yaml.safe_load((folder / "config.yaml").read_bytes()), result)
        return {
            "name": folder.name,
            "status": "finished",
            "settings": settings,
            "test_accuracy": result["test_accuracy"],
            **result,
        }
    except (OSError, ValueError, KeyError, AttributeError, yaml.YAMLError) as error:
        return {
            "name": str(folder),
            "status": "failed",
            "why": f"its files cannot be read: {error!r}",
        }


def _read_rows(path: Path) -> list[Run]:
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        for row in rows:
            if row["status"] == "finished":
                row["settings"] = _with_present_names(row["settings"])
        return rows
    except (ValueError, KeyError, TypeError) as error:
        raise SettingsError(f"{path} is not a runs.jsonl that `report` wrote ({error}).") from error


def read_runs(sources: list[Path]) -> list[Run]:
    runs, seen = [], set()
    for source in sources:
        if source.is_file():
            runs += _read_rows(source)
        elif not source.is_dir():
            raise MissingFileError(
                f"{source} does not exist. Give run folders, or folders that hold them."
            )
        for parent, folders, files in os.walk(source):
            folders.sort()
            if {RESULT, FAILURE, LOG} & set(files) or (
                "config.yaml" in files and "checkpoints" in folders
            ):
                folders.clear()
                if Path(parent).resolve() not in seen:
                    seen.add(Path(parent).resolve())
                    runs.append(_read_folder(Path(parent)))
    if not runs:
        raise MissingFileError(f"There are no runs in {', '.join(map(str, sources))}.")
    return runs
