"""The docs' tables of accuracy and invariance, as Markdown."""

import csv
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from prcn.commands.report import tables
from prcn.commands.report.groups import Group, difference

Cast = dict[str, Group]  # a task's models, by their part

# A task has at most one model for each part.
PARTS = {
    "PRC-NPTN": (
        "PRC-NPTN (12, 3)",
        "PRC-NPTN C (8, 4)",
        "DenseNet-PRC (12, 4)",
        "PRC-NPTN (tuned)",
    ),
    "ConvNet": ("ConvNet (36)", "ConvNet C", "DenseNet", "ConvNet (tuned)"),
    "NPTN": ("NPTN (12, 3)",),
    "separable": ("Separable (tuned)",),
    "maxout": ("Maxout (tuned)",),
    "identity": (
        "PRC-NPTN (12, 3), identity",
        "PRC-NPTN C (8, 4), identity",
        "PRC-NPTN (tuned), identity",
    ),
}
_TAKEN_AWAY = {
    "PRC-NPTN": "",
    "identity": "the random wiring",
    "separable": "the max",
    "maxout": "the depthwise expansion and the wiring",
    "ConvNet": "all of them",
}
LEVELS = {  # of the paper's Figures 3 and 4
    "rotation": ["MNIST", "MNIST, ±30°", "MNIST, ±60°", "MNIST, ±90°"],
    "rotation and shift": [
        "MNIST",
        "MNIST, ±30°, ±4 pixels",
        "MNIST, ±60°, ±8 pixels",
        "MNIST, ±90°, ±12 pixels",
    ],
}
FAMILY = ("PRC-NPTN (36, 1)", "PRC-NPTN (18, 2)", "PRC-NPTN (12, 3)", "PRC-NPTN (9, 4)")
_LEAD = "PRC-NPTN's lead"


def task_name(group: Group) -> str:
    """Shorter than `report`'s, which must suit any study."""
    settings = group.settings
    if group.data_set == "CIFAR10":
        return "CIFAR-10, JPEG copy"
    if group.data_set == "ETH80":
        is_random = settings["data.protocol"] == "random"
        return "ETH-80, random split" if is_random else "ETH-80, held-out objects"
    words = ["MNIST"]
    if rotation := settings.get("data.rotation"):
        words.append(f"±{rotation:g}°")
    if shift := settings.get("data.shift"):
        words.append(f"±{shift} pixels")
    if train_size := settings.get("training.train_size"):
        words.append(f"{train_size:,} images")
    if tested := settings.get("data.test_rotation"):
        words.append(f"trained at ±{settings['training.rotation']:g}°, tested at ±{tested:g}°")
    return ", ".join(words)


def _casts(groups: list[Group]) -> Iterator[tuple[str, Cast]]:
    """Each task that compares PRC-NPTN with a ConvNet."""
    for task in dict.fromkeys(group.task for group in groups):
        cast = {
            part: group
            for part, models in PARTS.items()
            for group in groups
            if group.task == task and group.model in models
        }
        if {"PRC-NPTN", "ConvNet"} <= set(cast):
            yield task, cast


def _accuracy(group: Group) -> str:
    seeds = "" if len(group.runs) == 3 else f", n = {len(group.runs)}"
    return tables.mean_and_deviation(group.scores()) + seeds


def _first_columns(task: str, cast: Cast) -> dict[str, str]:
    prc = cast["PRC-NPTN"]
    return {
        "task": task,
        "recipe": "tuned" if "tuned" in prc.model else "the paper's",
        "epochs": str(prc.runs[0]["epochs"]),
    }


def against_convnet(records: dict[str, list[Group]], chosen: list[tuple[str, str]]) -> str:
    """A row for each chosen file of records and task."""
    rows = []
    for file, task in chosen:
        cast = dict(_casts(records[file]))[task]
        row = _first_columns(task, cast)
        for part in "ConvNet", "PRC-NPTN":
            thousands = cast[part].runs[0]["parameters"] / 1000
            row[part] = f"{_accuracy(cast[part])} ({thousands:.0f}K)"
        row[_LEAD] = tables.against(cast["PRC-NPTN"], cast["ConvNet"])
        rows.append(row)
    return tables.markdown(rows)


def leads(studies: list[list[Group]], rivals: tuple[str, ...]) -> str:
    """A row for each task that has one of the rivals."""
    rows = []
    for task, cast in itertools.chain.from_iterable(map(_casts, studies)):
        if not set(rivals) & set(cast):
            continue
        row = _first_columns(task, cast)
        row["PRC-NPTN"] = _accuracy(cast["PRC-NPTN"])
        for part in rivals:
            row[f"lead over {part}"] = tables.against(cast["PRC-NPTN"], cast.get(part))
        rows.append(row)
    return tables.markdown(rows)


def parts(tuned: list[Group]) -> str:
    cast = dict(_casts(tuned))["MNIST, ±90°"]
    rows = [
        {
            "network": part,
            "takes away": taken_away,
            "parameters": f"{cast[part].runs[0]['parameters']:,}",
            "test %": _accuracy(cast[part]),
            _LEAD: tables.against(cast["PRC-NPTN"], cast[part]) if taken_away else "",
        }
        for part, taken_away in _TAKEN_AWAY.items()
    ]
    return tables.markdown(rows)


def _slopes(by_level: list[Group]) -> list[float]:
    """Each seed's least-squares change of accuracy from one level to the next."""
    by_seed = defaultdict(list)
    for group in by_level:
        for run, score in zip(group.runs, group.scores(), strict=True):
            by_seed[run["seed"]].append(score)
    levels = range(len(by_level))
    return [statistics.linear_regression(levels, scores).slope for scores in by_seed.values()]


def trends(groups: list[Group]) -> str:
    """PRC-NPTN's lead over the ConvNet at each level, and the slope of that lead."""
    casts, rows = dict(_casts(groups)), []
    for transformation, tasks in LEVELS.items():
        prc, convnet = ([casts[task][part] for task in tasks] for part in ("PRC-NPTN", "ConvNet"))
        row = {"transformation": transformation}
        for level, (ours, theirs) in enumerate(zip(prc, convnet, strict=True)):
            gap, _ = difference(ours.scores(), theirs.scores())
            row[f"lead at level {level}"] = f"{gap:+.2f}"
        slope, margin = difference(_slopes(prc), _slopes(convnet))
        assert margin is not None
        row["growth per level"] = f"{slope:+.2f} [{slope - margin:+.2f}, {slope + margin:+.2f}]"
        rows.append(row)
    return tables.markdown(rows)


def family_leads(groups: list[Group], rival: str) -> str:
    """Each equal-sized PRC-NPTN's lead at each level."""
    found = {(group.task, group.model): group for group in groups}
    rows = []
    for task in dict.fromkeys(itertools.chain(*LEVELS.values())):
        row = {"task": task}
        for model in FAMILY:
            row[model] = tables.against(found[task, model], found[task, rival])
        rows.append(row)
    return tables.markdown(rows)


def _add_savings(rows: list[dict[str, str]], groups: list[Group]) -> None:
    """As in the paper's Table 2: against the plain ConvNet of the same architecture, B or C."""
    runs = {group.model: group.runs[0] for group in groups}
    for row in rows:
        own = runs[row["model"]]
        convnet = runs["ConvNet B" if " B" in row["model"] else "ConvNet C"]
        row["factor"] = f"{convnet['parameters'] / own['parameters']:.2f}×"
        row["reduction"] = f"{convnet['filters'] / own['filters']:.2f}×"


def by_task(groups: list[Group]) -> str:
    sections = []
    for task, rows in tables.by_task(groups, None).items():
        for row in rows:
            del row["seconds"]  # the runs come from several machines
        if any(row.get("paper %") for row in rows):
            _add_savings(rows, [group for group in groups if group.task == task])
        sections.append(f"### {task}\n\n{tables.markdown(rows)}")
    return "\n\n".join(sections)


def grid(groups: list[Group]) -> str:
    """Best first. It is for choosing, so it leaves out the test accuracy."""
    metric = "val_accuracy"
    ranked = sorted(groups, key=lambda group: statistics.mean(group.scores(metric)), reverse=True)
    cells = {
        (group.settings["model.backbone.G"], group.settings["model.backbone.CMP"]): group
        for group in ranked
    }
    least_g = min(G for G, _ in cells)
    rows = [
        {
            "G": str(G),
            "CMP": str(CMP),
            "validation %": tables.mean_and_deviation(group.scores(metric)),
            "lead over CMP = 1": tables.against(group, cells[G, 1], metric),
            f"lead over G = {least_g}": tables.against(group, cells[least_g, CMP], metric),
            "parameters": f"{group.runs[0]['parameters']:,}",
            "multiply-adds": f"{group.runs[0]['multiply_adds']:,}",
        }
        for (G, CMP), group in cells.items()
    ]
    return tables.markdown(rows)


def search(groups: list[Group]) -> str:
    """One run a row, with what the choice rested on."""
    rows = []
    for group in groups:
        settings, (run,) = group.settings, group.runs
        network = "ConvNet"
        if "model.backbone.G" in settings:
            network = f"PRC ({settings['model.backbone.G']}, {settings['model.backbone.CMP']})"
        changes = [
            f"{name.removeprefix('training.')} {value:g}"
            for name, value in sorted(settings.items())
            if name.startswith("training.") and name not in ("training.flip", "training.border")
        ]
        rows.append(
            {
                "task": group.task,
                "network": network,
                "widths": ", ".join(map(str, settings["model.backbone.widths"])),
                "rate, batch": f"{settings['model.lr']}, {settings['data.batch_size']}",
                "training images alone": ", ".join(changes),
                "epochs": str(run["epochs"]),
                "validation %": f"{100 * run['val_accuracy']:.2f}",
                "loss": f"{run['val_loss']:.3f}",
            }
        )
    return tables.markdown(rows)


def invariance(path: Path) -> str:
    with path.open(encoding="utf-8", newline="") as file:
        measured = list(csv.DictReader(file))
    rows = []
    for kind in dict.fromkeys(row["transformation"] for row in measured):
        own = [row for row in measured if row["transformation"] == kind]
        pairs = list(zip(own[::2], own[1::2], strict=True))  # before the max, after it
        row = {"transformation": f"{kind} ±{float(own[0]['range']):g}", "layers": str(len(pairs))}
        for label, column in ("variance", "variance_under_transformation"), ("ratio", "ratio"):
            factors = [float(after[column]) / float(before[column]) for before, after in pairs]
            row[f"{label}, after ÷ before"] = f"{min(factors):.2f} to {max(factors):.2f}"
        rows.append(row)
    return tables.markdown(rows)
