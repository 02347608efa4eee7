"""A whole training step as one CUDA graph: both passes, the clipping and the optimiser.

A small network's kernels take a fraction of the time that Python needs to launch them.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from prcn.errors import SettingsError

from .recipe import LAST_SCHEDULED

DEVICE_TYPE = "cuda"
Outputs = tuple[Tensor, Tensor]  # the loss and the logits

# They compile and check the kernels and fill the optimiser's state, which a graph cannot.
_STEPS_BEFORE_CAPTURE = 3
_NOT_SETTINGS = ("params", "lr", LAST_SCHEDULED)  # in an optimiser's group
_HOOKS_WITHIN_A_STEP = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_METHODS_OF_A_STEP = (
    *_HOOKS_WITHIN_A_STEP,
    "training_step",
    "backward",
    "configure_gradient_clipping",
    "optimizer_step",
    "optimizer_zero_grad",
)


def _callbacks(trainer: Trainer) -> list[Callback]:
    callbacks: list[Callback] = vars(trainer)["callbacks"]
    return callbacks


def accumulates_gradients(trainer: Trainer) -> bool:
    is_scheduled = any(isinstance(c, GradientAccumulationScheduler) for c in _callbacks(trainer))
    return trainer.accumulate_grad_batches > 1 or is_scheduled


def _obstacles(model: LightningModule, base: type) -> Iterator[str]:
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
    for method in _METHODS_OF_A_STEP:
        if is_overridden(method, model, base):
            yield f"would skip {type(model).__name__}.{method}, so remove that method"
    for callback in _callbacks(trainer):
        if isinstance(callback, StochasticWeightAveraging):
            yield "would train in StochasticWeightAveraging's last epoch, so use WeightAveraging"
        for hook in _HOOKS_WITHIN_A_STEP:
            if is_overridden(hook, callback):
                yield f"would skip {type(callback).__name__}.{hook}, so remove that callback"


class _Stream:
    """A capture needs a stream of its own, and the steps before it must have used that stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def run(self, step: Callable[[], Outputs]) -> Outputs:
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            outputs = step()
        usual.wait_stream(self._stream)
        return outputs

    def capture(self, step: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs]:
        """Runs nothing yet. Each replay writes to the same outputs."""
        graph = torch.cuda.CUDAGraph()
        # A DataLoader's thread may go on pinning memory meanwhile.
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            outputs = step()
        return graph.replay, outputs


class _Graph(NamedTuple):
    conditions: list[Any]
    replay: Callable[[], None]
    images: Tensor
    labels: Tensor
    outputs: Outputs
    gradients: list[tuple[Tensor, Tensor | None]]  # each parameter, with its gradient


class GraphedStep:
    """Captures a step once its conditions hold still. Any other step runs without the graph.

    Args:
        model: It is being trained.
        base: The class whose training step this takes the place of.
        forward: From images and labels to the loss and the logits.
    """

    def __init__(
        self, model: LightningModule, base: type, forward: Callable[[Tensor, Tensor], Outputs]
    ) -> None:
        self._model, self._base, self._forward = model, base, forward
        self._refuse_obstacles()
        (self._optimizer,) = model.trainer.optimizers
        self._stream = _Stream(model.device)
        self._graph: _Graph | None = None
        self._last_conditions: list[Any] = []
        self._steps_alike = 0
        self._rate_values: list[float] = []
        self._rates: list[Tensor] = []  # on the GPU, so that a replay reads the present ones

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model gets None, since a graph holds the original's addresses."""
        return type(None), ()

    def _refuse_obstacles(self) -> None:
        if obstacle := next(_obstacles(self._model, self._base), None):
            raise SettingsError(f"model.cuda_graph {obstacle}, or set --model.cuda_graph=false.")

    def __call__(self, images: Tensor, labels: Tensor) -> Outputs:
        """Trains on the batch. The next call may overwrite the logits."""
        self._send_rates()
        conditions = self._conditions(images, labels)
        self._steps_alike = self._steps_alike + 1 if conditions == self._last_conditions else 0
        self._last_conditions = conditions
        if self._graph is None or self._graph.conditions != conditions:
            self._refuse_obstacles()
            if self._steps_alike < _STEPS_BEFORE_CAPTURE:
                return self._stream.run(lambda: self._step(images, labels))
            self._graph = None  # frees its memory for the next
            self._graph = self._capture(conditions, images.clone(), labels.clone())

        graph = self._graph
        graph.images.copy_(images)
        graph.labels.copy_(labels)
        graph.replay()
        for parameter, gradient in graph.gradients:
            if parameter.grad is not gradient:  # after validation, or a step without the graph
                parameter.grad = gradient
        loss, logits = graph.outputs
        return loss.clone(), logits

    def _send_rates(self) -> None:
        values = [float(group["lr"]) for group in self._optimizer.param_groups]
        if values != self._rate_values:
            while len(self._rates) < len(values):
                self._rates.append(torch.zeros((), dtype=torch.float32, device=self._model.device))
            for rate, value in zip(self._rates, values, strict=False):
                rate.fill_(value)
            self._rate_values = values

    def _conditions(self, images: Tensor, labels: Tensor) -> list[Any]:
        """What a graph fixes and a callback may change: sizes, settings, modes and addresses."""
        trainer = self._model.trainer
        conditions: list[Any] = [images.shape, images.dtype, labels.shape, labels.dtype]
        conditions += trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        conditions.append(trainer.accumulate_grad_batches)
        for group in self._optimizer.param_groups:
            conditions += [value for name, value in group.items() if name not in _NOT_SETTINGS]
            conditions.append(len(group["params"]))
        for state in self._optimizer.state.values():
            conditions += [value.data_ptr() for value in state.values() if value is not None]
        for module in self._model.modules():
            conditions.append(module.training)
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None:
                    conditions += tensor.data_ptr(), tensor.requires_grad
        return conditions

    def _capture(self, conditions: list[Any], images: Tensor, labels: Tensor) -> _Graph:
        try:
            replay, outputs = self._stream.capture(
                lambda: self._step(images, labels, is_captured=True)
            )
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise SettingsError(
                f"A CUDA graph cannot hold this network's step ({str(error).splitlines()[0]}). It "
                "may read a value from the GPU, as .item() does. Set --model.cuda_graph=false."
            ) from error
        gradients: list[tuple[Tensor, Tensor | None]] = [
            (parameter, parameter.grad) for parameter in self._model.parameters()
        ]
        return _Graph(conditions, replay, images, labels, outputs, gradients)

    def _step(self, images: Tensor, labels: Tensor, is_captured: bool = False) -> Outputs:
        trainer = self._model.trainer
        self._optimizer.zero_grad()
        loss, logits = self._forward(images, labels)
        torch.autograd.backward(loss)
        self._model.configure_gradient_clipping(
            self._optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        )
        self._step_the_optimizer(is_captured)
        return loss.detach(), logits.detach()

    def _step_the_optimizer(self, is_captured: bool) -> None:
        """Changes its groups only for a moment, so schedulers and checkpoints see no change."""
        groups = self._optimizer.param_groups
        originals = [dict(group) for group in groups]
        for group, rate in zip(groups, self._rates, strict=False):
            group["lr"] = rate
            if "capturable" in group:
                group["capturable"] = is_captured
        try:
            self._optimizer.step()
        finally:
            for group, original in zip(groups, originals, strict=True):
                group.update(original)
