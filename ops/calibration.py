"""Sets PRC layers so that they imitate the convolutions that they replaced.

One pass over the batches measures what each convolution sees, which settles the filters
(`leads`). Then one pass for each layer fits its 1×1 mix, from its units in the converted model to
the convolution's output in the original. So a layer also makes up for the errors of those before.
Only sums are kept, so memory does not grow with the number of batches.
"""

import math
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.hub import tqdm  # tqdm's bar if that is installed, else a plain one

from . import attachments, leads
from .attachments import Convolution
from .errors import LayerError
from .layers import PRCConv
from .shapes import geometry_of, in_pad_order

_TIE_BREAKER = 0.02  # noise on copies of a depthwise filter, as a share of its size
_PATCH_VALUES_AT_ONCE = 2**22
_NOT_FINITE = (
    "The model gives NaN or infinity on the calibration batches. "
    "Check its weights, and that the batches are normalised as in its training."
)


def calibrate(
    converted: nn.Module,
    original: nn.Module,
    names: Collection[str],
    batches: Iterable[Any],
    verbose: bool = True,
) -> dict[str, str]:
    """Changes the layers of `converted` that have these names. Returns a remark on each."""
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in original.parameters()):
        raise LayerError(
            "The model has no weights to imitate yet: some are lazy, or on the meta device. "
            "Load its weights before you calibrate."
        )
    original = attachments.copy_of(original, {}).eval()
    convs: dict[str, Any] = {name: original.get_submodule(name) for name in names}
    layers: dict[str, Any] = {name: converted.get_submodule(name) for name in names}
    if not layers:
        return {}
    like = next(iter(convs.values())).weight
    remarks = {}
    with (
        torch.no_grad(),
        torch.autocast(like.device.type, enabled=False),
        _evaluating(converted),
        _repeatable(batches, like) as inputs,
        tqdm(total=len(layers) + 1, desc="Calibrating", unit="pass", disable=not verbose) as bar,
    ):
        watchers = _watch(original, convs, inputs())
        bar.update(1)
        for name, watcher in watchers.items():
            layer, conv = layers[name], convs[name]
            _pass_through_pooling_net(layer)
            if layer.mix is None:
                _copy_depthwise_filters(layer, conv)
                remarks[name] = "copied, and each output is wired to its own channel"
            else:
                with torch.device("cpu"):  # whatever the default device is
                    prior = leads.set_leads(layer, conv, watcher.patches())
                fit = _MixFit(layer, conv, prior)
                for x in inputs() if watcher.most_calls else []:
                    targets = _outputs(original, conv, x, watcher.most_calls)
                    units = _outputs(converted, layer.units, x, watcher.most_calls)
                    for pair in zip(units, targets, strict=False):
                        fit.add(*pair)
                remarks[name] = fit.finish()
            bar.update(1)
    return remarks


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _repeatable(batches: Iterable[Any], like: Tensor) -> Iterator[Callable[[], Iterator[Tensor]]]:
    """Gives a function that starts a pass over the inputs. An iterator's are kept on disk."""
    if isinstance(batches, Tensor) or not hasattr(batches, "__iter__"):
        raise LayerError(
            f"calibration must be an iterable of batches, got a {type(batches).__name__}. "
            "Use a DataLoader, or images.split(32)."
        )

    def for_the_model(x: Tensor) -> Tensor:
        """A copy, since a model may change its input in place."""
        return x.to(like.device, like.dtype if x.is_floating_point() else x.dtype, copy=True)

    if not isinstance(batches, Iterator):
        yield lambda: (for_the_model(input_of(batch)) for batch in batches)
        return
    with tempfile.TemporaryDirectory(prefix="prcn-calibration-") as folder:
        files = []
        for number, batch in enumerate(batches):
            files.append(Path(folder, f"{number}.pt"))
            torch.save(input_of(batch).clone(), files[-1])  # a view would save all of its base
        yield lambda: (for_the_model(torch.load(file)) for file in files)


def input_of(batch: Any) -> Tensor:
    x = batch[0] if isinstance(batch, tuple | list) and batch else batch
    if not isinstance(x, Tensor):
        raise LayerError(
            "Each calibration batch must be a tensor, or an (input, label) pair that starts with "
            f"one. Got a {type(x).__name__}."
        )
    return x.detach().as_subclass(Tensor)


def _widened(x: Tensor, rank: int) -> Tensor:
    """With a batch axis, and in float32 at least."""
    x = x if x.dim() == rank + 2 else x[None]
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _Watcher:
    """A forward hook that sums what a convolution sees."""

    def __init__(self, conv: Convolution) -> None:
        taps = math.prod(conv.kernel_size)
        self.calls = self.most_calls = 0  # in one forward pass of the model
        self.count = 0
        self.sums = torch.zeros(conv.in_channels, taps, dtype=torch.float64, device="cpu")
        self.products = self.sums.new_zeros(conv.in_channels, taps, taps)
        self.energy = self.negative_energy = 0.0

    def __call__(self, conv: Any, args: Any, kwargs: Any, _out: Tensor) -> None:
        self.calls += 1
        self.most_calls = max(self.most_calls, self.calls)
        x = _widened(args[0] if args else kwargs["input"], len(conv.kernel_size))
        if conv.groups == conv.in_channels > 1 or len(x) == 0:  # a depthwise one is just copied
            return
        self.energy += x.square().sum().item()
        self.negative_energy += x.clamp(max=0).square().sum().item()
        if not math.isfinite(self.energy):
            raise LayerError(_NOT_FINITE)
        values_per_image = x[0].numel() * self.sums.shape[1]
        for images in x.split(max(1, _PATCH_VALUES_AT_ONCE // values_per_image)):
            patches = _patches(conv, images)
            self.count += patches.shape[2]
            self.sums += patches.sum(2).cpu()
            self.products += (patches @ patches.mT).cpu()

    def patches(self) -> leads.Patches:
        if self.count == 0:  # take the input for white noise
            white = torch.ones_like(self.sums).diag_embed()
            return leads.Patches(mean=self.sums, covariance=white, negative_share=0.5)
        mean = self.sums / self.count
        return leads.Patches(
            mean=mean,
            covariance=self.products / self.count - mean.unsqueeze(2) * mean.unsqueeze(1),
            negative_share=self.negative_energy / (self.energy or 1),
        )


def _patches(conv: Convolution, x: Tensor) -> Tensor:
    """(channels, taps, every place of the kernel in every image)."""
    stride, sides, dilation = geometry_of(
        conv.kernel_size, conv.stride, conv.padding, conv.dilation
    )
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    x = F.pad(x, in_pad_order(sides), mode)
    for axis, size in enumerate(conv.kernel_size):
        span = dilation[axis] * (size - 1) + 1
        x = x.unfold(2 + axis, span, stride[axis])[..., :: dilation[axis]]
    places_last = x.flatten(-len(stride)).movedim(-1, 2).movedim(0, 2)
    return places_last.flatten(2)


def _watch(
    original: nn.Module, convs: dict[str, Convolution], inputs: Iterator[Tensor]
) -> dict[str, _Watcher]:
    """A watcher for each convolution, in the order in which the model first calls them."""
    watchers = {name: _Watcher(conv) for name, conv in convs.items()}
    called: dict[str, _Watcher] = {}
    samples = 0
    with ExitStack() as hooks:
        for name, conv in convs.items():

            def note_call(*_: Any, name: str = name) -> None:
                called.setdefault(name, watchers[name])

            hooks.enter_context(conv.register_forward_pre_hook(note_call))
            hooks.enter_context(
                conv.register_forward_hook(watchers[name], prepend=True, with_kwargs=True)
            )
        for x in inputs:
            if not x.isfinite().all():
                raise LayerError("A calibration batch holds NaN or infinity. Leave that one out.")
            samples += len(x)
            for watcher in watchers.values():
                watcher.calls = 0
            original(x)
    if samples == 0:
        raise LayerError("calibration gave no inputs. Pass at least one batch, or None.")
    return called | watchers


class _SeenEnough(Exception):
    """Ends a forward pass early."""


def _outputs(model: nn.Module, module: nn.Module, x: Tensor, calls: int) -> list[Tensor]:
    """What `module` gives, before any hook of the user's, each time that the model calls it."""
    outputs = []

    def keep(_module: nn.Module, _inputs: Any, out: Tensor) -> None:
        outputs.append(out.clone())  # the model may change it in place
        if len(outputs) == calls:
            raise _SeenEnough

    with module.register_forward_hook(keep, prepend=True), suppress(_SeenEnough):
        model(x.clone())
    return outputs


class _MixFit:
    """Least squares for each group's mix, drawn towards `prior` where the data say little."""

    def __init__(self, layer: PRCConv, conv: Convolution, prior: Tensor) -> None:
        self.layer = layer
        if conv.bias is not None:  # it is the weight of one more unit, which is always 1
            prior = torch.cat([prior, conv.bias.cpu().double().view(conv.groups, 1, -1)], dim=1)
        self.prior = prior  # (groups, units, outputs)
        groups, units, _ = prior.shape
        self.products = prior.new_zeros(groups, units, units)
        self.with_errors = torch.zeros_like(prior)
        self.unit_sums = prior.new_zeros(groups, units)
        self.pixels = 0
        self.error = self.energy = 0.0
        self._set_mix(prior)  # a layer that is called twice feeds itself

    def _by_group(self, x: Tensor) -> Tensor:
        """(groups, channels of a group, every pixel of every image)."""
        by_channel = _widened(x, self.layer.rank).transpose(0, 1).flatten(1)
        return by_channel.unflatten(0, (self.layer.groups, -1))

    def add(self, units: Tensor, target: Tensor) -> None:
        units, target = self._by_group(units), self._by_group(target)
        if units.shape[2] != target.shape[2]:  # the two models took different branches
            return
        if self.layer.bias is not None:
            units = F.pad(units, (0, 0, 0, 1), value=1)
        errors = target - self.prior.to(units).mT @ units
        self.products += (units @ units.mT).cpu()
        self.with_errors += (units @ errors.mT).cpu()
        self.unit_sums += units.sum(2).cpu()
        self.pixels += units.shape[2]
        self.error += errors.square().sum().item()
        self.energy += target.square().sum().item()

    def finish(self) -> str:
        """Sets the mix, and says how well it fits."""
        if not math.isfinite(self.error):
            raise LayerError(_NOT_FINITE)
        if self.energy == 0:
            return "set from the old filters alone, since no signal reached it in calibration"
        squares = self.products.diagonal(dim1=1, dim2=2)
        variance = (squares / self.pixels - (self.unit_sums / self.pixels) ** 2).clamp(min=0)
        # The prior counts as one pixel per unit. The rest covers silent units and rounding.
        prior_pixels = variance.shape[1]
        penalty = prior_pixels * (variance + 0.1 * variance.mean()) + 1e-5 * squares + 1e-30
        change = torch.linalg.solve(self.products + penalty.diag_embed(), self.with_errors)
        self._set_mix(self.prior + change)
        gain = (change * (2 * self.with_errors - self.products @ change)).sum().item()
        relative_error = math.sqrt(max(self.error - gain, 0) / self.energy)
        return f"calibrated, with an error of {relative_error:.0%}"

    def _set_mix(self, weights: Tensor) -> None:
        mix = self.layer.mix
        assert mix is not None
        if mix.bias is not None:
            mix.bias.copy_(weights[:, -1].flatten())
            weights = weights[:, :-1]
        mix.weight.copy_(weights.mT.reshape(mix.weight.shape))


def _copy_depthwise_filters(layer: PRCConv, conv: Convolution) -> None:
    """A mean cannot undo a random wiring, so an output pools near copies of its own filter."""
    copies = len(layer.weight) // conv.out_channels
    layer.connectome = torch.arange(len(layer.weight))
    weight = conv.weight.repeat_interleave(copies, dim=0)
    size = weight.flatten(1).norm(dim=1).view(-1, *[1] * (weight.dim() - 1))
    layer.weight.copy_(weight + _TIE_BREAKER * size * layer.weight)
    if layer.bias is not None and conv.bias is not None:
        layer.bias.copy_(conv.bias.repeat_interleave(copies))


def _pass_through_pooling_net(layer: PRCConv) -> None:
    if layer.pooling_net is None:
        return
    nn.init.ones_(layer.pooling_net.activation.weight)
    for conv in layer.pooling_net.first, layer.pooling_net.second:
        nn.init.dirac_(conv.weight, conv.groups)
        if conv.bias is not None:
            nn.init.zeros_(conv.bias)
