"""Turns the arguments of one command into its data, its model and its Trainer."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from lightning import Callback, LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from prcn.commands.arguments import value_of
from prcn.commands.instantiating import build, build_model, use_configured_optimizer
from prcn.commands.loading import load_weights
from prcn.datamodules import ImageDataModule
from prcn.errors import SettingsError
from prcn.lightning_modules import Classifier
from prcn.lightning_modules.backbones.base import weights_will_be_loaded
from prcn.lightning_modules.callbacks import checkpoint_metadata
from prcn.lightning_modules.callbacks.fit_to_data import take_normalization
from prcn.lightning_modules.callbacks.run_folder import RunFolder
from prcn.lightning_modules.callbacks.wandb_logging import WandbLogging
from prcn.runs.checkpoints import read_checkpoint
from prcn.runs.constructor_arguments import class_path_of
from prcn.runs.files import LAST, SLURM_JOB
from prcn.runs.metadata import metadata_of
from prcn.runs.metrics import Monitor
from prcn.runs.settings import model_arguments

from . import data_sizes, fine_tuning, parsing, requeue, resuming
from .data_checks import DataChecks, TrainedOn
from .help import short_help
from .model_flags import with_model_class
from .recording_identity import RecordIdentity, identity_before_loading
from .resolved import resolved_config
from .running import Run
from .trainer import build_trainer, one_process_trainer

_TRAINER_DEFAULTS = {"logger": False, "max_epochs": 10, "num_sanity_val_steps": 0}


class TrainingCLI(LightningCLI):
    """Builds the model, data and trainer of one command, and writes nothing. `execute` runs it.

    A sweep asks what a point means with `builds_trainer=False`, since it may lack the devices.
    """

    def __init__(self, command: str, arguments: list[str], builds_trainer: bool = True) -> None:
        self.command, self._builds_trainer = command, builds_trainer
        if class_path := value_of("--model.help", arguments):
            arguments = [f"--model={class_path}", "--help"]
        wants_help = bool({"--help", "-h"} & set(arguments))
        arguments = [word for word in arguments if word not in ("--help", "-h")]
        arguments = ["--help" if word == "--help=all" else word for word in arguments]
        arguments, self._config_files = parsing.read_configs(arguments)
        if wants_help:
            print(short_help(command, with_model_class(arguments)[0]))
            raise SystemExit(0)
        self._job_mark = requeue.job_mark(arguments) if command == "fit" else None
        self.checkpoint: dict[str, Any] | None = None
        self._module_class, arguments = with_model_class(self._with_checkpoint_settings(arguments))
        super().__init__(
            self._module_class,
            LightningDataModule,
            subclass_mode_data=True,
            args=arguments,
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
        parser.add_lightning_class_args(self._module_class, "model")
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
        if self._module_class is not Classifier:
            class_path = class_path_of(self._module_class)
            config["model"] = {"class_path": class_path, "init_args": config.get("model") or {}}
        self.messages: list[str] = []
        self._started_from: TrainedOn | None = None
        self.datamodule = build(LightningDataModule, config["data"])
        sizes = self._settle_data_settings(config)
        if self.checkpoint is not None:
            before = resuming.restored_config(self.checkpoint, self.command)
            resuming.refuse_changes(before, config, self.command, self._is_classifier)
        self.model = self._build_model(config, sizes)
        if self._builds_trainer:
            self._build_trainer(config)

    @property
    def _is_classifier(self) -> bool:
        return issubclass(self._module_class, Classifier)

    def _settle_data_settings(self, config: dict[str, Any]) -> data_sizes.DataSizes | None:
        """Writes what the data decides into the config. Reads a user's data only if need be."""
        data, backbone = self.datamodule, model_arguments(config)
        if isinstance(backbone.get("backbone"), dict):
            backbone = backbone["backbone"].get("init_args", {})
        if isinstance(data, ImageDataModule):
            arguments = config["data"].get("init_args", {})
            settled = {"root": str(data.root), "channels": data.channels}
            arguments.update({name: x for name, x in settled.items() if name in arguments})
        elif (
            not self._is_classifier
            or self.checkpoint is not None
            or not (config["init_from"] or data_sizes.leaves_sizes_open(backbone))
        ):
            return None
        sizes = data_sizes.sizes_of(data, config["data"])
        data_sizes.fill_in(backbone, sizes, check=self._is_classifier)
        return sizes

    def _build_model(
        self, config: dict[str, Any], sizes: data_sizes.DataSizes | None
    ) -> LightningModule:
        init_from = config.get("init_from")
        with weights_will_be_loaded() if self.checkpoint or init_from else nullcontext():
            model = build_model(config)
        metadata_of(model).config = config
        use_configured_optimizer(model, config)
        if self.checkpoint is not None and self._is_classifier:
            load_weights(model, self.checkpoint, self.config.ckpt_path)
        elif self.checkpoint is not None:  # Lightning loads the weights, after the module's `setup`
            checkpoint_metadata.restore(model, self.checkpoint)
        elif init_from:
            classes = sizes.classes if sizes and self._is_classifier else None
            source = read_checkpoint(init_from)
            self._started_from = TrainedOn(init_from, source, config["data"])
            self.messages.append(fine_tuning.take_weights(model, source, init_from, classes))
            if (
                isinstance(model, Classifier)
                and sizes
                and len(model.mean) not in (1, sizes.channels)
            ):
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
        is_chosen = config["monitor"] or config["monitor_mode"] or config["test_weights"] == "best"
        monitor = Monitor.of_config(config) if is_chosen else None
        if monitor and config["monitor"] and not config["monitor_mode"]:
            best = "lowest" if monitor.minimize else "highest"
            self.messages.append(f"The {best} {monitor.name} counts as best (--monitor_mode).")
        extra_files = {SLURM_JOB: self._job_mark} if self._job_mark else {}
        return RunFolder(path, resumed, extra_files, monitor)

    def _build_trainer(self, config: dict[str, Any]) -> None:
        self.folder = self._run_folder(config)
        self.wandb = WandbLogging(self.folder)
        self.trained_on = None
        if self.checkpoint is not None and not self.config.allow_changed_data:
            self.trained_on = TrainedOn(self.config.ckpt_path, self.checkpoint, config["data"])
        callbacks: list[Callback] = [DataChecks(self.command, self.trained_on, self._started_from)]
        if self.command == "fit":
            identity = identity_before_loading(config, self.model, self.datamodule)
            callbacks.append(
                RecordIdentity(identity, self.checkpoint, self.config.allow_changed_data)
            )
        if config["wandb"]:
            callbacks.append(self.wandb)

        # Strategies, plugins and profilers are built by the parser.
        only_trainer = self.config.clone()
        for key in "model", "data", "trainer.callbacks", "trainer.logger":
            only_trainer.pop(key, None)
        settings = self.parser.instantiate(only_trainer, instantiate_groups=False).trainer.as_dict()
        self._trainer_arguments = settings
        self.trainer = build_trainer(
            settings, config, self.command, callbacks, self.folder, self.model
        )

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
            run.one_process_trainer = partial(
                one_process_trainer, self._trainer_arguments, self.trainer
            )
            run.fit(self.config.ckpt_path, self.changed_trainer_settings(), self._final_weights())
        else:
            run.score(self.command, self.config.ckpt_path)
