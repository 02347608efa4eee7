"""Lists the files of a folder or an archive, without the litter that operating systems add."""

import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import IO

from prcn.errors import DataError

ARCHIVE_SUFFIXES = (".tgz", ".tar", ".tar.gz", ".tar.xz", ".tar.bz2", ".zip")


def is_litter(name: str) -> bool:
    return name.startswith(".") and name != ".." or name == "__MACOSX"


def files_under(folder: Path) -> Iterator[Path]:
    """In a fixed order, following links."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        real = {name: os.path.realpath(Path(parent, name)) for name in folders}
        folders[:] = sorted(n for n in folders if not is_litter(n) and real[n] not in seen)
        yield from (Path(parent, name) for name in sorted(names) if not is_litter(name))


def archives_in(root: Path, keyword: str) -> list[Path]:
    """`root` itself if it is a file, else the archives in it whose names hold the keyword."""
    if root.is_file():
        return [root]
    names = (path for path in sorted(root.glob("*")) if not is_litter(path.name))
    return [
        p for p in names if keyword in p.name.lower() and p.name.lower().endswith(ARCHIVE_SUFFIXES)
    ]


def read_files(
    source: Path, wanted: Callable[[PurePath], object]
) -> Iterator[tuple[PurePath, IO[bytes]]]:
    """The wanted files of a folder or archive, each with its path. Nothing is unpacked to disk."""

    def keep(name: str) -> bool:
        return not any(map(is_litter, PurePath(name).parts)) and bool(wanted(PurePath(name)))

    if source.is_dir():
        yield from ((p, io.BytesIO(p.read_bytes())) for p in files_under(source) if wanted(p))
        return
    try:
        if source.suffix.lower() == ".zip":
            with zipfile.ZipFile(source) as zipped:
                for name in filter(keep, zipped.namelist()):
                    yield source / name, io.BytesIO(zipped.read(name))
            return
        with tarfile.open(source) as tar:
            for member in tar:
                if member.isfile() and keep(member.name) and (file := tar.extractfile(member)):
                    yield source / member.name, io.BytesIO(file.read())
    except (
        tarfile.TarError,
        zipfile.BadZipFile,
        EOFError,
        OSError,
        zlib.error,
        lzma.LZMAError,
    ) as error:
        raise DataError(
            f"{source} is truncated or is not an archive ({error}). Delete it and fetch it again."
        ) from error
