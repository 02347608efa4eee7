"""Wrote stored_3754a86/, with the code of that release. Never run it with later code.

From a checkout of that commit: PYTHONPATH=. python PATH/write_stored_3754a86.py PATH/stored_3754a86
"""

import inspect
import json
import os
import pkgutil
import shutil
import sys
from importlib import import_module
from pathlib import Path

import torch
import yaml
from lightning import Trainer
from torch import nn

import prcn
from prcn.cli import main
from prcn.datamodules import MNIST, ImageFolder
from prcn.lightning_modules import Classifier, backbones
from tests import fixtures

SCRATCH = Path("/tmp/prcn-release")  # the checkpoints name it, so it must be a neutral path
PICTURES = ["--config=image_folder", "--model.backbone.widths=[4,4]", "--data.root=pictures"]
PICTURES += ["--data.size=12", "--data.batch_size=8", "--data.val_fraction=0.25"]
PICTURES += ["--trainer.max_epochs=4"]
# No loss falls by 99% in an epoch, so the rate halves after each epoch but the first.
PLATEAU = ["--optimizer=RMSprop", "--optimizer.lr=0.01", "--lr_scheduler=ReduceLROnPlateau"]
PLATEAU += ["--lr_scheduler.monitor=val_loss", "--lr_scheduler.patience=0"]
PLATEAU += ["--lr_scheduler.threshold=0.99", "--lr_scheduler.factor=0.5"]
SWEEP = {
    "method": "grid",
    "metric": {"name": "val_accuracy", "goal": "maximize"},
    "command": ["${program}", "fit", *PICTURES, "${args}"],
    "parameters": {"seed_everything": {"values": [1, 2]}},
}
GREY, COLOUR = (2, 1, 28, 28), (2, 3, 32, 32)


def public_names():
    """Each module's own functions and classes with their parameters, and its constants."""
    names = {}
    for package in "prcn.ops", "prcn.datamodules", "prcn.lightning_modules", "prcn":
        found = pkgutil.walk_packages(import_module(package).__path__[:1], f"{package}.")
        for name in [package, *(info.name for info in found if "__main__" not in info.name)]:
            module = import_module(name)
            names[name] = {
                key: list(inspect.signature(value).parameters) if inspect.isfunction(value) else []
                for key, value in vars(module).items()
                if key in getattr(module, "__all__", ())
                or (key[0] != "_" and getattr(value, "__module__", "") == name)
                or (key[0] != "_" and f"\n{key} = " in inspect.getsource(module) and key.isupper())
            }
    return names


def with_few_values(model):
    """So that git stores a large model in little room."""
    for parameter in model.parameters():
        parameter.data = parameter.sign().detach() * parameter.abs().mean().item()
    return model


def bundled_kinds():
    """By name: a model, and the shape of its input."""
    stack = {"widths": [4, 4], "hidden": [5]}
    dense = {"growth": 2, "bottlenecks": 1}
    shufflenet = backbones.Torchvision("shufflenet_v2_x0_5", G=2, num_classes=3)
    networks = {
        "MNISTConvNet": (backbones.MNISTConvNet(width=4, pooling_net=True), GREY),
        "MNISTNPTN": (backbones.MNISTNPTN(G=2, width=2), GREY),
        "MNISTPRC": (backbones.MNISTPRC(G=2, width=4), GREY),
        "ConvNet": (backbones.ConvNet(**stack, pointwise=True, CMP=2), COLOUR),
        "NPTN": (backbones.NPTN(**stack), COLOUR),
        "PRCNet": (backbones.PRCNet(**stack), COLOUR),
        "DenseNet": (backbones.DenseNet(**dense), COLOUR),
        "DenseNetPRC": (backbones.DenseNetPRC(G=2, CMP=2, **dense), COLOUR),
        "Torchvision": (with_few_values(shufflenet), COLOUR),
    }
    plain = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.ReLU(), nn.Conv2d(4, 4, 3))
    traced = nn.Sequential(prcn.PRCConv2d(3, 4, 3, G=8, CMP=2, mix="conv", pooling_net=True))
    return {name: (Classifier(net), shape) for name, (net, shape) in networks.items()} | {
        "PRCConv1d": (prcn.PRCConv1d(2, 2, 3, G=4, CMP=2, pooling_net=True), (2, 2, 9)),
        "PRCConv2d": (prcn.PRCConv2d(3, 3, 3, G=4, CMP=2, padding_mode="reflect"), COLOUR),
        "PRCConv3d": (prcn.PRCConv3d(2, 2, 2, G=4, CMP=2, mix="conv"), (2, 2, 4, 4, 4)),
        "NPTNConv2d": (prcn.NPTNConv2d(3, 2, 3, G=2), COLOUR),
        "converted": (prcn.convert(plain, verbose=False), COLOUR),
        "fx": (torch.fx.symbolic_trace(traced), COLOUR),
    }


def write_models():
    torch.manual_seed(0)
    kinds = bundled_kinds()
    kinds["loaded"] = prcn.load("stored/pictures/checkpoints/last.ckpt"), (2, 3, 12, 12)
    trained = Classifier(backbones.MNISTPRC(G=2, width=2))
    trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    digits = MNIST("digits", rotation=10)
    trainer.fit(trained, digits)
    trainer.save_checkpoint("stored/python.ckpt")
    kinds["trained"] = trained, GREY
    inputs = {shape: torch.rand(shape) for _, shape in kinds.values()}
    with torch.no_grad():
        cases = {name: (m.eval(), inputs[s], m(inputs[s])) for name, (m, s) in kinds.items()}
    torch.save(cases, "stored/pickled.pt")

    pictures = ImageFolder("pictures", size=4, rotation=10, jitter=0.1, test_noise=0.1)
    pictures.setup("fit")
    loader = pictures.test_dataloader()
    torch.save((pictures, loader, next(iter(loader))), "stored/pickled_data.pt")

    layer, x = prcn.PRCConv2d(3, 3, 3, G=4, CMP=2, backend="cpu"), torch.rand(2, 3, 6, 6)
    program = torch.export.export(layer.requires_grad_(False), (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the checkout's folder
    torch.export.save(program, "stored/with_operator.pt2")
    torch.save((x, layer(x)), "stored/with_operator.pt")


def write_runs():
    from prcn.lightning_modules.callbacks.run_folder import RunFolder

    main(["fit", *PICTURES, "--run_dir=stored/pictures"])
    main(["fit", *PICTURES, *PLATEAU, "--run_dir=stored/plateau"])
    Path("stored/sweep.yaml").write_text(yaml.safe_dump(SWEEP))
    main(["sweep", "stored/sweep.yaml", "--out=stored/sweep"])

    def stop(self, trainer, *_):
        if trainer.current_epoch == 2:
            raise SystemExit(1)

    RunFolder.on_train_epoch_start = stop
    try:
        main(["fit", *PICTURES, *PLATEAU, "--run_dir=stored/stopped"])
    except SystemExit:
        del RunFolder.on_train_epoch_start


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    SCRATCH.mkdir()
    os.chdir(SCRATCH)
    fixtures.write_mnist(Path("digits"))
    fixtures.write_files(Path("pictures"), fixtures.picture_files())
    write_runs()
    write_models()
    Path("stored/names.json").write_text(json.dumps(public_names(), indent=1) + "\n")
    shutil.copytree("stored", target, ignore=shutil.ignore_patterns(".*lock", "log.txt", "*.png"))
    shutil.rmtree(SCRATCH)
