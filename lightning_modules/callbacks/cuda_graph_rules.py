"""When a CUDA graph can stand for a training step. A replay repeats kernels, and runs no Python."""

from collections.abc import Iterator
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW

from prcn.errors import SettingsError
from prcn.ops.backends import torch_internals
from prcn.runs.checkpoints import LAST_SCHEDULED

from .learning_rate import LogLearningRate

_HOOKS_WITHIN_A_STEP = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_METHODS_OF_A_STEP = (
    *_HOOKS_WITHIN_A_STEP,
    "backward",
    "configure_gradient_clipping",
    "optimizer_step",
    "optimizer_zero_grad",
)
_REFUSED_CALLBACKS = {
    callbacks.ModelPruning: "would skip ModelPruning's hooks, so remove that callback",
    callbacks.StochasticWeightAveraging: "would train in StochasticWeightAveraging's last epoch, "
    "so use WeightAveraging",
}
# A graph reads the rate from the GPU, so it may change.
_RATES = {"lr", LAST_SCHEDULED}
_PLAIN_TYPES = {bool, int, float, str}


def refusal(obstacle: str) -> SettingsError:
    return SettingsError(f"model.cuda_graph {obstacle}, or set --model.cuda_graph=false.")


def _callbacks(trainer: Trainer) -> list[Callback]:
    own: list[Callback] = vars(trainer)["callbacks"]
    return own


def accumulates_gradients(trainer: Trainer) -> bool:
    scheduler = callbacks.GradientAccumulationScheduler
    is_scheduled = any(isinstance(callback, scheduler) for callback in _callbacks(trainer))
    return trainer.accumulate_grad_batches > 1 or is_scheduled


def _has_hooks(module: nn.Module) -> bool:
    tensors = torch_internals.own_tensors(module).values()
    return torch_internals.has_hooks(module) or any(
        tensor is not None and torch_internals.has_gradient_hooks(tensor) for tensor in tensors
    )


def obstacles(model: Any) -> Iterator[str]:
    """Each with its remedy, worded for `refusal`."""
    trainer = model.trainer
    if trainer.world_size > 1:
        yield "runs on one GPU, so set --trainer.devices=1"
    if trainer.precision != "32-true":
        yield "runs in float32, so set --trainer.precision=32-true"
    if accumulates_gradients(trainer):
        yield "cannot accumulate gradients, so use a larger batch instead"
    for optimizer in trainer.optimizers:
        is_fused = all(group.get("fused") for group in optimizer.param_groups)
        if type(optimizer) not in (SGD, Adam, AdamW) or not is_fused:
            yield "needs torch's SGD, Adam or AdamW with fused=true, so use one of those"
        if torch_internals.has_step_hooks(optimizer):
            yield "would skip the optimiser's hooks, so remove them"
    for method in _METHODS_OF_A_STEP:
        if getattr(type(model), method) is not getattr(LightningModule, method):
            yield f"would skip {type(model).__name__}.{method}, so remove that method"
    for name, module in model.named_modules():
        if _has_hooks(module):
            yield f"would skip the hooks of {name or 'the model'}, so remove them"
    for callback in _callbacks(trainer):
        yield from (why for kind, why in _REFUSED_CALLBACKS.items() if isinstance(callback, kind))
        for hook in _HOOKS_WITHIN_A_STEP:
            if is_overridden(hook, callback) and not isinstance(callback, LogLearningRate):
                yield f"would skip {type(callback).__name__}.{hook}, so remove that callback"


def conditions(model: Any, images: Tensor, labels: Tensor) -> list[Any]:
    """What a graph fixes and a callback may change: sizes, settings, modes and addresses."""
    trainer = model.trainer
    (optimizer,) = trainer.optimizers
    found: list[Any] = [images.shape, images.dtype, labels.shape, labels.dtype, optimizer]
    found += trainer.gradient_clip_val, trainer.gradient_clip_algorithm
    found += trainer.accumulate_grad_batches, model.recipe["label_smoothing"]
    found.append(torch_internals.has_step_hooks(optimizer))
    for group in optimizer.param_groups:
        settings = group | {"params": len(group["params"])}
        found += [value for name, value in settings.items() if name not in _RATES]
    for state in optimizer.state.values():
        found += [value.data_ptr() for value in state.values() if value is not None]
    for module in model.modules():
        found += module, _has_hooks(module)
        for value in vars(module).values():
            if type(value) in _PLAIN_TYPES:
                found.append(value)
            elif type(value) is Tensor:
                found.append(value.data_ptr())
        for tensor in torch_internals.own_tensors(module).values():
            if tensor is not None:
                found += tensor.data_ptr(), tensor.requires_grad
    return found
