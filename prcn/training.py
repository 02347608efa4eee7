"""fit, validate and test: the LightningCLI."""

import json
import logging
import signal
import sys
import warnings
from pathlib import Path
from typing import Any, NoReturn

import yaml
from lightning import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import SIGTERMException

from prcn.datamodules import ImageDataModule
from prcn.lightning_modules import Classifier
from prcn.lightning_modules.checkpoints import AtomicCheckpointIO, read_checkpoint
from prcn.lightning_modules.run_folder import LAST, RESULT, RunFolder
from prcn.lightning_modules.wandb_logging import WandbLogging

from . import resuming
from .allocator import keep_freed_memory
from .arguments import configs_first, value_of
from .errors import SettingsError
from .result import backend_in_use, describe_run
from .writing import write_text

_STEPS_PER_REDRAW = 20


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        raise SettingsError(f"{message}\nThe flags are listed by --help.") from ex


class TrainingCLI(LightningCLI):
    """Builds the model, data and trainer of one command. `execute` runs it."""

    model: Classifier

    def __init__(self, command: str, arguments: list[str]) -> None:
        _silence_advice()
        self.command, arguments = command, configs_first(arguments)
        self.checkpoint = None
        if path := value_of("--ckpt_path", arguments):
            self.checkpoint = read_checkpoint(path)
            restored = yaml.safe_dump(resuming.restored_config(self.checkpoint, command))
            arguments = [f"--config={restored}", *arguments]
        super().__init__(
            Classifier,
            LightningDataModule,
            subclass_mode_data=True,
            args=arguments,
            run=False,
            seed_everything_default=0,
            trainer_defaults={"logger": False, "max_epochs": 10, "num_sanity_val_steps": 0},
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_class=Parser,
            parser_kwargs={"prog": f"prcn {command}", "description": None},
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # To Lightning, 1 is one batch and 1.0 is all of them. Python caches unions whatever their
        # order, so after some imports the parser would try float first.
        for action in parser._actions:
            if getattr(action, "_typehint", None) == int | float | None:
                vars(action)["_typehint"] = int | float | None
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint. It restores its settings; flags win.",
        )
        parser.add_argument("--wandb", type=bool, default=False, help="Log to Weights & Biases.")
        if self.command == "fit":
            parser.add_argument(
                "--run_dir",
                type=str | None,
                help="The run's folder. Default: a new one under runs/.",
            )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if not args:
            raise SettingsError("Give a --ckpt_path, or a config, as in `fit --config quickstart`.")
        self.config = parser.parse_args(args)
        if self.config.ckpt_path and self.checkpoint is None:
            raise SettingsError(
                "Give --ckpt_path as a flag, not in a config, so that it restores its settings."
            )
        if self.command != "fit" and self.checkpoint is None:
            raise SettingsError(f"`{self.command}` needs --ckpt_path=RUN/{LAST}.")

    def instantiate_classes(self) -> None:
        """The data comes first, because it tells the backbone its channels and classes."""
        self.datamodule = self._instantiate("data")
        if isinstance(self.datamodule, ImageDataModule):
            self._pass_on_data_settings(self.datamodule)
        resolved = yaml.safe_load(self.parser.dump(self.config, skip_none=False, format="yaml"))
        resolved = {
            key: value for key, value in resolved.items() if key not in ("ckpt_path", "run_dir")
        }
        if self.checkpoint is not None:
            resuming.refuse_changes(
                resuming.restored_config(self.checkpoint, self.command), resolved, self.command
            )
        self.model = self._instantiate("model")
        self.model.run_config = resolved
        self.trainer = self._build_trainer(self._instantiate("trainer").as_dict())

    def _instantiate(self, key: str) -> Any:
        only = self.config.clone()
        for other in {"data", "model", "trainer"} - {key}:
            only.pop(other)
        return self.parser.instantiate(only, instantiate_groups=key == "model")[key]

    def _pass_on_data_settings(self, data: ImageDataModule) -> None:
        settled = data.settings()["init_args"]
        for name in {"root", "channels"} & set(settled):
            self.config.data.init_args[name] = settled[name]
        backbone = self.config.model.backbone.get("init_args", {})
        for name, value in ("in_channels", data.channels), ("num_classes", len(data.classes)):
            if name in backbone and backbone[name] is None:
                backbone[name] = value
        if backbone.get("in_channels", data.channels) != data.channels or (
            backbone.get("num_classes", len(data.classes)) < len(data.classes)
        ):
            raise SettingsError(
                f"The data has {data.channels} channels and {len(data.classes)} classes, which the "
                "backbone's in_channels and num_classes do not fit. Leave those unset."
            )

    def _build_trainer(self, settings: dict[str, Any]) -> Trainer:
        if (settings["max_epochs"] or 0) < 1:
            raise SettingsError(
                "--trainer.max_epochs must be at least 1: the schedule is set in fractions of it."
            )
        callbacks: list[Callback] = _as_list(settings["callbacks"])
        if settings["enable_progress_bar"] is not False and not any(
            isinstance(c, ProgressBar) for c in callbacks
        ):
            callbacks.append(TQDMProgressBar(refresh_rate=_STEPS_PER_REDRAW))
        self.folder = None
        if self.command == "fit" and not settings["fast_dev_run"]:
            resumed = None
            if self.checkpoint is not None:
                resumed = resuming.folder_to_resume(
                    self.config.ckpt_path, self.checkpoint, settings["max_epochs"]
                )
            self.folder = RunFolder(
                Path(self.config.run_dir) if self.config.run_dir else resumed, resumed
            )
            callbacks.append(self.folder)
        elif settings["enable_checkpointing"] is None:
            settings["enable_checkpointing"] = False
        self.wandb = WandbLogging(self.folder)
        callbacks += [self.wandb] * self.config.wandb
        plugins = [*_as_list(settings["plugins"]), AtomicCheckpointIO()]
        settings.update(callbacks=callbacks, plugins=plugins)
        return Trainer(**settings)

    def execute(self) -> None:
        backend_in_use(self.model, self.trainer.strategy.root_device)  # fails before any work
        result = None
        try:
            result = self._fit() if self.command == "fit" else self._score()
        except SIGTERMException:
            raise SystemExit(128 + signal.SIGTERM) from None  # Lightning's own exits with 0
        finally:
            self.wandb.finish(result)
            if self.folder is not None:
                self.folder.release()
                path = self.folder.path
                if (
                    result is None
                    and path
                    and (path / LAST).exists()
                    and self.trainer.is_global_zero
                ):
                    print(f"\nStopped. Resume with: fit --ckpt_path={path / LAST}", file=sys.stderr)

    def _fit(self) -> dict[str, Any]:
        self.trainer.fit(self.model, self.datamodule, ckpt_path=self.config.ckpt_path)
        self.trainer.test(self.model, self.datamodule, verbose=False)
        if not self.trainer.is_global_zero or self.folder is None or self.folder.path is None:
            return {}
        result = describe_run(self.model, self.folder.history)
        if isinstance(self.datamodule, ImageDataModule):
            result["data_fingerprint"] = self.datamodule.fingerprint()
            if self.datamodule.is_jpeg_copy():
                result["jpeg_copy"] = True
        write_text(self.folder.path / RESULT, json.dumps(result, indent=2) + "\n")
        self._print_scores("test")
        print(f"Run folder: {self.folder.path}")
        return result

    def _score(self) -> dict[str, Any]:
        getattr(self.trainer, self.command)(
            self.model, self.datamodule, ckpt_path=self.config.ckpt_path, verbose=False
        )
        if self.trainer.is_global_zero:
            self._print_scores("test" if self.command == "test" else "val")
        return {}

    def _print_scores(self, stage: str) -> None:
        if scores := self.model.scores[stage].summary:
            print(
                f"{stage}_accuracy: {scores['accuracy']:.4f}  {stage}_loss: {scores['loss']:.4f}  "
                f"{stage}_samples: {scores['samples']}"
            )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [] if value is None else [value]


def _is_not_an_advert(record: logging.LogRecord) -> bool:
    return "Tip:" not in record.getMessage()


def _silence_advice() -> None:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_not_an_advert)
    # Advice on Lightning's DataLoaders, samplers and loggers, none of which are in use here.
    for advice in ("Total length of `list`", "The number of training batches", ".*LeafSpec"):
        warnings.filterwarnings("ignore", message=advice)


def run(command: str, arguments: list[str]) -> None:
    keep_freed_memory()
    TrainingCLI(command, arguments).execute()
