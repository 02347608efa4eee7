"""Fetches a file so that its final name never holds a partial or wrong one."""

from collections.abc import Callable
from pathlib import Path

import requests
from filelock import FileLock
from tqdm import tqdm

from prcn.errors import StorageError

TIMEOUT_SECONDS = 30


def download(url: str, target: Path, check: Callable[[Path], object], by_hand: str) -> None:
    """`check` raises ValueError for wrong content. `by_hand` says which files to put where."""
    partial = target.with_name(f".partial-{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(".download.lock")):
            if target.exists():  # another process fetched it meanwhile
                return
            try:
                _fetch(url, partial, target.name)
                check(partial)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        raise StorageError(
            f"Could not download {url} to {target.parent}: {error}\n{by_hand}"
        ) from error


def _fetch(url: str, file: Path, label: str) -> None:
    with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response:
        response.raise_for_status()
        total = int(response.headers.get("content-length", 0)) or None
        with file.open("wb") as out, tqdm.wrapattr(out, "write", total=total, desc=label) as shown:
            for chunk in response.iter_content(1 << 16):
                shown.write(chunk)
