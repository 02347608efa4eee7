"""Runs the examples of docs/extending.md in the working folder, on a few made-up photos.

Usage: python run_extending.py PAGE. It uses the prcn that is installed beside that Python.
"""

import importlib
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

# For the command that the page says to kill.
_KILLER = """
import os, pathlib, signal, lightning

class Once(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 1 and not pathlib.Path("killed").exists():
            pathlib.Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
"""


def _write_photos(folder: str, colours: list[str]) -> None:
    for colour in colours:
        Path(folder, colour).mkdir(parents=True)
        for number in range(8):
            photo = Image.new("RGB", (16, 16), colour)
            photo.putpixel((number, 0), (0, 0, 0))
            photo.save(Path(folder, colour, f"{number}.png"))


def run_page(
    page: Path,
    run_command: Callable[[list[str]], object],
    run_code: Callable[[str], object],
    run_apart: Callable[[list[str]], subprocess.CompletedProcess[Any]],
) -> None:
    _write_photos("photos", ["red", "green", "blue"])
    _write_photos("other_photos", ["orange", "purple"])
    text = page.read_text(encoding="utf-8")
    for language, block in re.findall(r"```(python|sh|yaml)\n(.*?)```", text, flags=re.DOTALL):
        if language == "sh":
            for line in block.replace("\\\n", "").splitlines():
                _python, _script, *words = shlex.split(line, comments=True)
                if words[0] in ("fit", "sweep"):
                    words.append(f"--trainer.max_epochs={2 if 'runs/denoiser' in line else 1}")
                if line.endswith("# kill it"):
                    Path("killer.py").write_text(_KILLER, encoding="utf-8")
                    killed = run_apart([*words, "--trainer.callbacks+=killer.Once"])
                    assert killed.returncode == -signal.SIGKILL, killed
                else:
                    run_command(words)
        elif file := re.match(r"# (\w+\.(?:py|yaml))\n", block):
            Path(file[1]).write_text(block, encoding="utf-8")
            importlib.invalidate_caches()  # or a command run in this process may not find it
        else:
            run_code(block)


if __name__ == "__main__":
    command = Path(sys.executable).with_name("prcn")
    run_page(
        Path(sys.argv[1]),
        lambda words: subprocess.run([command, *words], check=True),
        lambda code: subprocess.run([sys.executable, "-c", code], check=True),
        lambda words: subprocess.run([command, *words], check=False),
    )
