"""inspect: measures and draws the invariance that checkpoints have learned."""

from pathlib import Path

import torch

from prcn.datamodules import ImageDataModule
from prcn.datamodules.batches import generator_for

from ..commands import parser_for
from ..errors import SettingsError
from ..run_files import folder_name, folder_of
from ..tables import write_csv
from ..trained import build, default_device, load
from . import draw, measure

_FEATURE_SAMPLES = 128  # images for the per-layer measures, which expand every map


def _names(checkpoints: list[str], given: list[str] | None) -> list[str]:
    if given is not None and len(given) != len(checkpoints):
        raise SettingsError(
            f"--names needs one name for each of the {len(checkpoints)} checkpoints."
        )
    names = given or [(folder_of(path) or Path(path).with_suffix("")).name for path in checkpoints]
    return [f"{name} ({i})" if names.count(name) > 1 else name for i, name in enumerate(names, 1)]


def _subject(checkpoint: str, name: str, root: str | None, samples: int) -> measure.Subject:
    model = load(checkpoint).to(default_device())
    settings = (model.run_config or {}).get("data")
    if settings is None:
        raise SettingsError(
            f"{checkpoint} was not trained on a prcn data module, so it has no test set."
        )
    if root is not None:
        settings["init_args"]["root"] = root
    data = build(ImageDataModule, settings)
    model.require_classes(data.classes)
    data.prepare_data()
    data.setup("test")
    test = data.sets["test"]
    chosen = torch.randperm(len(test.labels), generator=generator_for("inspect"))[:samples]
    (pixels,) = test.read(chosen, [len(chosen)], model.device)
    trained = {kind: getattr(data, kind) for kind in measure.TRANSFORMATIONS}
    return measure.Subject(name, model, pixels / 255, test.labels[chosen].to(model.device), trained)


@torch.no_grad()
def run(command: str, arguments: list[str]) -> None:
    parser = parser_for(command)
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--out", type=Path, default="inspection", help="default: %(default)s")
    parser.add_argument(
        "--names", nargs="+", help="labels for the checkpoints; default: their run folders"
    )
    parser.add_argument("--data.root", dest="root", help="where the data is, if it has moved")
    parser.add_argument(
        "--samples", type=int, default=1000, help="test images; default: %(default)s"
    )
    parser.add_argument(
        "--units", type=int, default=24, help="units drawn per layer; default: %(default)s"
    )
    options = parser.parse_args(arguments)
    if options.samples < 2 or options.units < 1:
        raise SettingsError("--samples must be at least 2, and --units at least 1.")
    named = zip(options.checkpoints, _names(options.checkpoints, options.names), strict=True)
    subjects = [_subject(path, name, options.root, options.samples) for path, name in named]

    out, curves, variances, wires = options.out.expanduser(), [], [], []
    for number, subject in enumerate(subjects, 1):
        print(f"Measuring {subject.name} on {len(subject.labels)} images")
        curves += measure.accuracy_curves(subject)
        if not subject.layers:
            continue
        variances += measure.invariance(subject, _FEATURE_SAMPLES)
        own = measure.wiring(subject, _FEATURE_SAMPLES)
        wires += own
        folder = out / f"{number}-{folder_name(subject.name)}"
        draw.connectome(folder / "connectome", own, subject)
        for depth, (name, layer) in enumerate(subject.layers.items(), 1):
            of_layer = [row for row in own if row["layer"] == name]
            draw.filters(folder / f"filters-{depth}", of_layer, layer, options.units)
    write_csv(out / "accuracy.csv", curves)
    draw.accuracy(out / "accuracy", curves, subjects)
    if variances:
        write_csv(out / "invariance.csv", variances)
        write_csv(out / "connectome.csv", wires)
        draw.invariance(out / "invariance", variances, subjects)
    print(f"Wrote {out}")
