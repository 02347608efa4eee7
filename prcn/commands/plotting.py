"""One look for all figures."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from cycler import cycler
from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
MARKERS = "osD^vPX*"


@contextmanager
def figure(
    path: Path, width: float, height: float, suffixes: tuple[str, ...] = (".png",)
) -> Iterator[Figure]:
    """Yields a figure of that many inches, and saves it afterwards."""
    with matplotlib.rc_context(
        {
            "font.size": 9,
            "axes.titlesize": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.prop_cycle": cycler(color=COLOURS) + cycler(marker=list(MARKERS)),
            "lines.markersize": 3,
            "lines.linewidth": 1.3,
            "legend.frameon": False,
            "pdf.fonttype": 42,  # journals refuse the default, Type 3
            "text.parse_math": False,  # labels come from users' folder names
        }
    ):
        drawing = Figure(figsize=(width, height), layout="constrained")
        yield drawing
        path.parent.mkdir(parents=True, exist_ok=True)
        for suffix in suffixes:
            drawing.savefig(path.with_name(path.name + suffix), dpi=160)
