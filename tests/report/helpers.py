"""Made-up run folders, as the release wrote them."""

import json

import yaml

from tests.running import prcn, result_of

CONVNET = {
    "class_path": "lightning_modules.backbones.MNISTConvNet",
    "width": 36,
    "pooling_net": False,
}


def write_run(
    folder, accuracy, seed, backbone=CONVNET, lr=0.1, pixels="a", max_epochs=None, **data
):
    folder = folder / str(len(list(folder.iterdir())))
    folder.mkdir()
    data = {
        "class_path": "datamodules.MNIST",
        "root": f"/data/{seed}",
        "rotation": 0,
        "shift": 0,
    } | data
    config = {"seed_everything": seed, "model": {"backbone": backbone, "lr": lr}, "data": data}
    if max_epochs is not None:
        config["trainer"] = {"max_epochs": max_epochs}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    result = {
        "test_accuracy": accuracy,
        "seed": seed,
        "epochs": 8,
        "seconds": 10,
        "parameters": 1000,
    }
    result |= {
        "backend": "torch" if "Conv" in backbone["class_path"] else "cpu",
        "data_fingerprint": pixels,
    }
    (folder / "result.json").write_text(json.dumps(result))
    return folder


def report(source, out, *flags):
    prcn("report", source, f"--out={out}", *flags)
    lines = (out / "report.md").read_text().replace("**", "").splitlines()
    return [[cell.strip() for cell in line.split(" | ")] for line in (x.strip("| ") for x in lines)]


def prc(G=3, **more):
    return {
        "class_path": "lightning_modules.backbones.MNISTPRC",
        "G": G,
        "pooling_net": True,
        "connectome": "random",
    } | more


def lines_of(drawing):
    lines = {}
    for bars in drawing.axes[0].containers:
        points = bars.lines[0].get_xydata().tolist()
        lines[bars.get_label()] = [(x, round(y, 6)) for x, y in points]
    return lines


def amend(folder, **changes):
    (folder / "result.json").write_text(json.dumps(result_of(folder) | changes))
