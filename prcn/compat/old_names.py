"""Where the modules and names of earlier releases are now. `moved.py` acts on these tables."""

MOVED_MODULES = {
    "prcn.advice": "prcn.commands.silencing",
    "prcn.agent_arguments": "prcn.commands.agent_arguments",
    "prcn.allocator": "prcn.commands.allocator",
    "prcn.arguments": "prcn.commands.arguments",
    "prcn.bench": "prcn.commands.bench",
    "prcn.building": "prcn.commands.instantiating",
    "prcn.datamodules.batches": "prcn.datamodules.sets.batches",
    "prcn.datamodules.colours": "prcn.datamodules.transforms.colours",
    "prcn.datamodules.corruptions": "prcn.datamodules.transforms.corruptions",
    "prcn.datamodules.download": "prcn.datamodules.reading.download",
    "prcn.datamodules.files": "prcn.datamodules.reading.files",
    "prcn.datamodules.folder_layout": "prcn.datamodules.reading.folder_layout",
    "prcn.datamodules.image_sets": "prcn.datamodules.sets.image_sets",
    "prcn.datamodules.images": "prcn.datamodules.reading.images",
    "prcn.datamodules.splits": "prcn.datamodules.sets.splits",
    "prcn.export": "prcn.commands.export",
    "prcn.grids": "prcn.commands.sweep.points",
    "prcn.inspect": "prcn.commands.inspect",
    "prcn.lightning_modules.adapting": "prcn.lightning_modules.callbacks.fit_to_data",
    "prcn.lightning_modules.callbacks.essential": "prcn.lightning_modules.callbacks.defaults",
    "prcn.lightning_modules.checkpoints": "prcn.runs.checkpoints",
    "prcn.lightning_modules.confusion": "prcn.lightning_modules.callbacks.confusion_figure",
    "prcn.lightning_modules.contents": "prcn.lightning_modules.callbacks.checkpoint_metadata",
    "prcn.lightning_modules.graph_rules": "prcn.lightning_modules.callbacks.cuda_graph_rules",
    "prcn.lightning_modules.graphed_step": "prcn.lightning_modules.callbacks.cuda_graph",
    "prcn.lightning_modules.randomness": "prcn.runs.random_state",
    "prcn.lightning_modules.run_folder": "prcn.lightning_modules.callbacks.run_folder",
    "prcn.lightning_modules.schedulers": "prcn.lightning_modules.callbacks.learning_rate",
    "prcn.lightning_modules.scores": "prcn.lightning_modules.metrics",
    "prcn.lightning_modules.seen": "prcn.runs.image_hashes",
    "prcn.lightning_modules.wandb_logging": "prcn.lightning_modules.callbacks.wandb_logging",
    "prcn.lightning_modules.writing": "prcn.runs.writing",
    "prcn.ops.attachments": "prcn.ops.conversion.attachments",
    "prcn.ops.calibration": "prcn.ops.conversion.calibration",
    "prcn.ops.calibration_inputs": "prcn.ops.conversion.calibration_inputs",
    "prcn.ops.connectome_bits": "prcn.ops.storage.connectome_bits",
    "prcn.ops.conv_operator": "prcn.ops.backends.conv_operator",
    "prcn.ops.convert": "prcn.ops.conversion.convert",
    "prcn.ops.cuda.checked": "prcn.ops.backends.cuda_check",
    "prcn.ops.cuda.self_check": "prcn.ops.backends.cuda_check",
    "prcn.ops.cuda.unfused": "prcn.ops.backends.unfused",
    "prcn.ops.leads": "prcn.ops.conversion.leads",
    "prcn.ops.mix_fit": "prcn.ops.conversion.mix_fit",
    "prcn.ops.norm_pool": "prcn.ops.blocks.norm_pool",
    "prcn.ops.patches": "prcn.ops.conversion.patches",
    "prcn.ops.pool_operator": "prcn.ops.backends.pool_operator",
    "prcn.ops.registration": "prcn.ops.backends.registration",
    "prcn.ops.shortcuts": "prcn.ops.blocks.fast_path",
    "prcn.ops.surroundings": "prcn.ops.blocks.fast_path",
    "prcn.ops.thin_conv": "prcn.ops.blocks.thin_conv",
    "prcn.ops.tracing": "prcn.ops.backends.tracing",
    "prcn.ops.wired": "prcn.ops.storage.wired",
    "prcn.plotting": "prcn.commands.plotting",
    "prcn.predict": "prcn.commands.predict",
    "prcn.recorded": "prcn.runs.results",
    "prcn.recording": "prcn.runs.constructor_arguments",
    "prcn.released": "prcn.compat.bare_names",
    "prcn.report": "prcn.commands.report",
    "prcn.result": "prcn.commands.fit.result",
    "prcn.resuming": "prcn.commands.fit.resuming",
    "prcn.run_files": "prcn.runs.files",
    "prcn.settings": "prcn.runs.settings",
    "prcn.sweep": "prcn.commands.sweep",
    "prcn.sweep.building": "prcn.commands.sweep.resolving",
    "prcn.tables": "prcn.runs.tables",
    "prcn.trained": "prcn.commands.loading",
    "prcn.training": "prcn.commands.fit",
    "prcn.training.slurm": "prcn.commands.fit.requeue",
    "prcn.training.users_parts": "prcn.commands.fit.user_callbacks",
    "prcn.writing": "prcn.runs.writing",
}


def _now_in(module: str, names: str) -> dict[str, str]:
    return {name: f"prcn.{module}:{name}" for name in names.split()}


# By the module as it is called today: the names that have left it, or were renamed.
MOVED_NAMES = {
    "prcn.commands.bench.epoch": _now_in(
        "commands.bench.gpu_runs", "EpochStarts MNIST_IMAGES NoiseMNIST graphed_epochs"
    ),
    "prcn.commands.bench.present": _now_in("commands.bench.figures", "plot"),
    "prcn.commands.bench.steps": _now_in("commands.bench.workloads", "training_step"),
    "prcn.commands.sweep.parameters": {
        "LEAST_SHARE": "prcn.commands.sweep.parameters:LEAST_PROBABILITY"
    },
    "prcn.commands.loading": _now_in("commands.instantiating", "build"),
    "prcn.commands.report.groups": _now_in("commands.report.tasks", "is_data"),
    "prcn.commands.report.runs": {"SWITCHED_OFF": "prcn.compat.formats:DEFAULTS_OF_LATER_SETTINGS"},
    "prcn.commands.sweep.points": _now_in("commands.sweep.file", "read_grid"),
    "prcn.compat.bare_names": {
        **_now_in("compat.formats", "changed_trainer_settings upgraded_config"),
        **_now_in("compat.old_names", "MOVED_MODULES"),
    },
    "prcn.datamodules.transforms": _now_in(
        "datamodules.transforms.geometry", "RandomTransform inverse_maps warp"
    ),
    "prcn.lightning_modules.callbacks.fit_to_data": _now_in(
        "lightning_modules.callbacks.reproducibility", "start_on_our_data"
    ),
    "prcn.lightning_modules.callbacks.learning_rate": {
        "lightning_settings": "prcn.lightning_modules.recipe:scheduler_settings"
    },
    "prcn.ops.backends": _now_in(
        "ops.backends.choice",
        "BackendError FUSED FusedBackend HasBackend LARGEST_FUSED_POOL NAMES choose conv_kernels "
        "may_fall_back pool_kernels requested require_known set_backend",
    ),
    "prcn.ops.blocks.thin_conv": _now_in("ops.layers", "PoolingNetwork"),
    "prcn.ops.layers": _now_in("compat.pickles", "wired_conv"),
    "prcn.ops.reference": _now_in("ops.backends.unfused", "pool_backward"),
    "prcn.ops.shapes": {"four_sides": "prcn.ops.shapes:padded_sides"},
    "prcn.ops.storage.wired": _now_in("ops.storage.copies", "Connectome"),
    "prcn.runs.results": {
        **_now_in("runs.identity", "CORRUPTIONS MOVES TEST_ONLY TRANSFORMATIONS"),
        "INCIDENTAL": "prcn.runs.identity:RUNTIME_ONLY",
        "essential": "prcn.runs.identity:result_settings",
    },
}
