"""The machine and the commit that a run or a benchmark records."""

import platform
import re
import subprocess
from pathlib import Path

import torch


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name, info = platform.machine(), Path("/proc/cpuinfo")
    if info.exists() and (found := re.search(r"model name\s*: (.*)", info.read_text())):
        name = found[1].strip()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def commit() -> str | None:
    """Of the checkout that this code runs from, if it is one."""
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty"]
    try:
        described = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    except OSError:  # git is not installed
        return None
    return described.stdout.strip() or None
