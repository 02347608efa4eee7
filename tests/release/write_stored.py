"""Wrote stored/, with the code of release 1a991cb. Never run it with later code.

From a checkout of that commit: PYTHONPATH=. python PATH/write_stored.py PATH/stored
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
from tests import fixtures

SCRATCH = Path("/tmp/prcn-release")  # the checkpoints name it, so it must be a neutral path
DIGITS = ["--config=mnist/prc", "--model.backbone.width=2", "--data.root=digits"]
DIGITS += ["--data.batch_size=16", "--data.rotation=30", "--data.shift=2"]
DIGITS += ["--data.val_fraction=0.2", "--trainer.max_epochs=2"]
PICTURES = ["--config=image_folder", "--model.backbone.widths=[4,4]", "--data.root=pictures"]
PICTURES += ["--data.size=12", "--data.batch_size=8", "--data.jitter=0.2", "--trainer.max_epochs=3"]
SWEEP = {
    "method": "grid",
    "metric": {"name": "val_accuracy", "goal": "maximize"},
    "command": ["${program}", "fit", *DIGITS, "${args}"],
    "parameters": {"seed_everything": {"values": [0, 1]}},
}


def public_names():
    """Each module's own functions and classes, with their parameters."""
    names = {}
    for package in "ops", "datamodules", "lightning_modules", "prcn":
        found = pkgutil.walk_packages(import_module(package).__path__, f"{package}.")
        for name in [package, *(info.name for info in found if "__main__" not in info.name)]:
            names[name] = {
                key: list(inspect.signature(value).parameters) if inspect.isfunction(value) else []
                for key, value in vars(import_module(name)).items()
                if callable(value) and getattr(value, "__module__", "") == name and key[0] != "_"
            }
    return names


def write_start(path):
    """What a run begins with. Training itself differs by CPU, where a near tie flips a max."""
    from prcn.training import TrainingCLI

    start = {}
    for name, flags in ("digits", DIGITS), ("pictures", PICTURES):
        cli = TrainingCLI("fit", [*flags, "--seed_everything=3"])
        cli.trainer.strategy.connect(cli.model)
        cli.datamodule.trainer = cli.trainer
        cli.datamodule.setup("fit")
        loaders = cli.datamodule.train_dataloader(), cli.datamodule.test_dataloader()
        batches = [[part[:3].clone() for part in next(iter(loader))] for loader in loaders]
        start[name] = {"weights": cli.model.backbone.state_dict(), "batches": batches}
    torch.save(start, path)


def write(out):
    from lightning_modules.run_folder import RunFolder

    from datamodules import MNIST
    from lightning_modules import Classifier
    from lightning_modules.backbones import MNISTNPTN

    fixtures.write_mnist(Path("digits"))
    fixtures.write_files(Path("pictures"), fixtures.picture_files())
    main(["fit", *DIGITS, "--run_dir=stored/digits"])
    main(["fit", *PICTURES, "--run_dir=stored/pictures"])
    Path("stored/sweep.yaml").write_text(yaml.safe_dump(SWEEP))
    main(["sweep", "stored/sweep.yaml", "--out=stored/sweep"])

    def stop(self, trainer, *_):
        if trainer.current_epoch == 1:
            raise InterruptedError

    RunFolder.on_train_batch_start = stop
    try:
        main(["fit", *DIGITS, "--run_dir=stored/stopped"])
    except SystemExit:
        del RunFolder.on_train_batch_start

    trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(MNISTNPTN(G=2, width=2)), MNIST("digits", rotation=10))
    trainer.save_checkpoint("stored/python.ckpt")

    torch.manual_seed(0)
    own = nn.Sequential(
        prcn.PRCConv2d(3, 4, 3, G=8, CMP=2, pooling_net=True),
        prcn.NPTNConv2d(4, 4, 3, padding="same", G=2),
        prcn.convert(nn.Sequential(nn.Conv2d(4, 4, 3, stride=2)), verbose=False),
    )
    classifier = prcn.load("stored/pictures/checkpoints/last.ckpt")
    torch.save({"own": own, "classifier": classifier}, "stored/pickled.pt")
    torch.save(own.state_dict(), "stored/own_state.pt")

    grey, colour = torch.rand(2, 1, 28, 28), torch.rand(2, 3, 12, 12)
    with torch.no_grad():
        outputs = {
            "digits": prcn.load("stored/digits/checkpoints/last.ckpt")(grey),
            "python": prcn.load("stored/python.ckpt")(grey),
            "pictures": classifier(colour),
            "own": own(colour),
        }
    torch.save({"grey": grey, "colour": colour, **outputs}, "stored/outputs.pt")
    write_start("stored/start.pt")
    Path("stored/names.json").write_text(json.dumps(public_names(), indent=1) + "\n")
    litter = shutil.ignore_patterns(".*lock", "best.ckpt", "log.txt")
    shutil.copytree("stored", out, ignore=litter)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    SCRATCH.mkdir()
    os.chdir(SCRATCH)
    write(target)
    shutil.rmtree(SCRATCH)
