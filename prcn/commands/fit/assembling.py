"""Turns the arguments of one command into its data, its model and its Trainer."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning import Callback, LightningDataModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch import nn

from prcn.commands.arguments import value_of
from prcn.commands.instantiating import build, use_configured_optimizer
from prcn.commands.loading import load_weights
from prcn.datamodules import ImageDataModule
from prcn.errors import SettingsError
from prcn.lightning_modules import Classifier
from prcn.lightning_modules.backbones.base import weights_will_be_loaded
from prcn.lightning_modules.callbacks.fit_to_data import take_normalization
from prcn.lightning_modules.callbacks.run_folder import RunFolder
from prcn.lightning_modules.callbacks.wandb_logging import WandbLogging
from prcn.runs.checkpoints import read_checkpoint
from prcn.runs.files import LAST, SLURM_JOB
from prcn.runs.metadata import metadata_of

from . import data_sizes, fine_tuning, parsing, requeue, resuming
from .data_checks import DataChecks, TrainedOn
from .help import short_help
from .resolved import resolved_config
from .running import Run
from .trainer import build_trainer

_TRAINER_DEFAULTS = {"logger": False, "max_epochs": 10, "num_sanity_val_steps": 0}


class TrainingCLI(LightningCLI):
    """Builds the model, data and trainer of one command, and writes nothing. `execute` runs it."""

    model: Classifier

    def __init__(self, command: str, arguments: list[str]) -> None:
        self.command = command
        if {"--help", "-h"} & set(arguments):
            print(short_help(command))
            raise SystemExit(0)
        arguments = ["--help" if word == "--help=all" else word for word in arguments]
        arguments, self._config_files = parsing.read_configs(arguments)
        self._job_mark = requeue.job_mark(arguments) if command == "fit" else None
        self.checkpoint: dict[str, Any] | None = None
        super().__init__(
            Classifier,
            LightningDataModule,
            subclass_mode_data=True,
            args=self._with_checkpoint_settings(arguments),
            run=False,
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=command == "fit",
            load_from_checkpoint_support=False,
            parser_class=parsing.Parser,
            parser_kwargs={"prog": f"prcn {command}", "description": None},
        )

    # Parsing

    def _with_checkpoint_settings(self, arguments: list[str]) -> list[str]:
        """A checkpoint's settings go first, so that configs and flags win over them."""
        init_from = value_of("--init_from", arguments)
        if init_from and value_of("--ckpt_path", arguments):
            raise SettingsError(
                "--ckpt_path resumes a run, and --init_from starts a new one. Give one of them."
            )
        run_dir = value_of("--run_dir", arguments)
        if self._job_mark and (own := requeue.own_unfinished_run(self._job_mark, run_dir)):
            arguments = [f"--ckpt_path={own / LAST}"]
        if path := value_of("--ckpt_path", arguments):
            self.checkpoint = read_checkpoint(path)
            if self.command == "fit":
                resuming.require_training_state(path, self.checkpoint)
            restored = resuming.restored_config(self.checkpoint, self.command)
            return [parsing.config_flag(restored), *arguments]
        if init_from and not value_of("--config", arguments):
            starting = fine_tuning.starting_config(read_checkpoint(init_from))
            return [parsing.config_flag(starting), *arguments]
        return arguments

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parsing.add_trainer_flags(parser)
        parser.set_defaults({f"trainer.{name}": x for name, x in _TRAINER_DEFAULTS.items()})
        parser.add_lightning_class_args(Classifier, "model")
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True)
        parsing.add_own_flags(parser, self.command)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if not args:
            raise SettingsError("Give a --ckpt_path, or a config, as in `fit --config quickstart`.")
        assert isinstance(parser, parsing.Parser)
        parser.config_files = self._config_files
        self.config = parser.parse_args(args)
        if self.config.ckpt_path and self.checkpoint is None:
            raise SettingsError(
                "Give --ckpt_path as a flag, not in a config, so that it restores its settings."
            )
        if self.command != "fit" and self.checkpoint is None:
            raise SettingsError(f"`{self.command}` needs --ckpt_path=RUN/{LAST}.")

    # Building

    def instantiate_classes(self) -> None:
        """The data comes first, because it tells the backbone its channels and classes."""
        self.run_config = config = resolved_config(self.parser, self.config)
        self.messages: list[str] = []
        self._started_from: TrainedOn | None = None
        self.datamodule = build(LightningDataModule, config["data"])
        sizes = self._settle_data_settings(config)
        if self.checkpoint is not None:
            before = resuming.restored_config(self.checkpoint, self.command)
            resuming.refuse_changes(before, config, self.command)
        self.model = self._build_model(config, sizes)
        self._build_trainer(config)

    def _settle_data_settings(self, config: dict[str, Any]) -> data_sizes.DataSizes | None:
        """Writes what the data decides into the config. Reads a user's data only if need be."""
        data, backbone = self.datamodule, config["model"]["backbone"].get("init_args", {})
        if isinstance(data, ImageDataModule):
            arguments = config["data"].get("init_args", {})
            settled = {"root": str(data.root), "channels": data.channels}
            arguments.update({name: x for name, x in settled.items() if name in arguments})
        elif self.checkpoint is not None or not (
            config["init_from"] or data_sizes.leaves_sizes_open(backbone)
        ):
            return None
        sizes = data_sizes.sizes_of(data, config["data"])
        data_sizes.fill_in(backbone, sizes)
        return sizes

    def _build_model(
        self, config: dict[str, Any], sizes: data_sizes.DataSizes | None
    ) -> Classifier:
        recipe = dict(config["model"])
        init_from = config.get("init_from")
        with weights_will_be_loaded() if self.checkpoint or init_from else nullcontext():
            backbone = build(nn.Module, recipe.pop("backbone"))
        model = Classifier(backbone, **recipe)
        metadata_of(model).config = config
        use_configured_optimizer(model, config)
        if self.checkpoint is not None:
            load_weights(model, self.checkpoint, self.config.ckpt_path)
        elif init_from:
            assert sizes is not None
            source = read_checkpoint(init_from)
            self._started_from = TrainedOn(init_from, source, config["data"])
            self.messages.append(fine_tuning.take_weights(model, source, init_from, sizes.classes))
            if len(model.mean) not in (1, sizes.channels):
                take_normalization(model, model.mean.mean(0, True), model.std.mean(0, True))
        if config.get("optimizer"):
            self.messages.append(
                "--optimizer takes the place of the model's optimiser and schedule."
            )
        return model

    def _run_folder(self, config: dict[str, Any]) -> RunFolder | None:
        if self.command != "fit" or config["trainer"]["fast_dev_run"]:
            return None
        resumed = None
        if self.checkpoint is not None:
            epochs = config["trainer"]["max_epochs"] or 0
            resumed = resuming.folder_to_resume(self.config.ckpt_path, self.checkpoint, epochs)
        path = Path(self.config.run_dir) if self.config.run_dir else resumed
        return RunFolder(path, resumed, {SLURM_JOB: self._job_mark} if self._job_mark else {})

    def _build_trainer(self, config: dict[str, Any]) -> None:
        self.folder = self._run_folder(config)
        self.wandb = WandbLogging(self.folder)
        self.trained_on = None
        if self.checkpoint is not None and not self.config.allow_changed_data:
            self.trained_on = TrainedOn(self.config.ckpt_path, self.checkpoint, config["data"])
        callbacks: list[Callback] = [DataChecks(self.command, self.trained_on, self._started_from)]
        if config["wandb"]:
            callbacks.append(self.wandb)

        # Strategies, plugins and profilers are built by the parser.
        only_trainer = self.config.clone()
        for key in "model", "data", "trainer.callbacks", "trainer.logger":
            only_trainer.pop(key)
        settings = self.parser.instantiate(only_trainer, instantiate_groups=False).trainer.as_dict()
        self.trainer = build_trainer(settings, config, self.command, callbacks, self.folder)

    def changed_trainer_settings(self) -> dict[str, Any]:
        """Those that are not at their defaults. `report` tells runs apart by them."""
        return {
            name: value
            for name, value in self.run_config["trainer"].items()
            if name == "max_epochs" or value != self.parser.get_default(f"trainer.{name}")
        }

    def _final_weights(self) -> dict[str, Any] | None:
        checkpoint, config = self.checkpoint, self.run_config
        if checkpoint is None or not resuming.has_only_its_test_left(checkpoint, config):
            return None
        return dict(checkpoint["state_dict"])

    def execute(self) -> None:
        if self.trainer.is_global_zero:
            for message in self.messages:
                print(message, flush=True)
        run = Run(self.trainer, self.model, self.datamodule, self.folder, self.wandb)
        if self.command == "fit":
            run.fit(self.config.ckpt_path, self.changed_trainer_settings(), self._final_weights())
        else:
            run.score(self.command, self.config.ckpt_path)
