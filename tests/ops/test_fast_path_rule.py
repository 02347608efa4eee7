"""Whatever is done to the small layers, the fast paths give what torch's own layers give."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.modules import module as all_modules
from torch.nn.utils import parametrizations, prune

from prcn.ops import set_backend
from prcn.ops.blocks.norm_pool import NormActPool
from prcn.ops.blocks.thin_conv import ThinConv2d
from prcn.ops.layers import PoolingNetwork

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def network():
    model = nn.Sequential()
    model.first = ThinConv2d(3, 8, 3)
    model.block = NormActPool(8, 2, prelu=True)
    model.mix = ThinConv2d(8, 8, 1)
    model.net = PoolingNetwork(8)
    with torch.no_grad():
        for tensor in model.block.norm.weight, model.block.norm.bias, model.block.norm.running_mean:
            tensor.uniform_(0.5, 2)
    return model


def setting(name, value):
    return lambda module: setattr(module, name, value)


def with_tensor(name, change):
    def apply(module):
        if (tensor := getattr(module, name)) is not None:
            tensor.data = change(tensor.data)

    return apply


def strided(tensor):
    return torch.stack([tensor, -tensor], dim=-1)[..., 0]


def replace_forward(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


def replace_conv_forward(module):
    forward = module._conv_forward
    module._conv_forward = lambda *arguments: 2 * forward(*arguments)


def widen_kernel(conv):
    conv.weight = nn.Parameter(torch.randn(8, conv.in_channels, 3, 3) / 8)
    conv.padding = (1, 1)


def make_two_groups(conv):
    if conv.weight.shape[1] == 8:
        conv.weight, conv.groups = nn.Parameter(conv.weight.data[:, :4]), 2


def doubled(tensors):
    return tuple(None if tensor is None else 2 * tensor for tensor in tensors)


HOOKS = {
    "forward_pre_hook": lambda module, inputs: doubled(inputs),
    "forward_hook": lambda module, inputs, out: 0.5 * out,
    "full_backward_pre_hook": lambda module, grads: doubled(grads),
    "full_backward_hook": lambda module, grads, _: doubled(grads),
}
OF_ANY_MODULE = {
    **{
        kind: lambda module, kind=kind: getattr(module, f"register_{kind}")(HOOKS[kind])
        for kind in HOOKS
    },
    "own forward": replace_forward,
    "frozen": lambda module: module.requires_grad_(False),
    "strided weight": with_tensor("weight", strided),
}
OF_A_CONVOLUTION = {
    "stride": setting("stride", (2, 1)),
    "padding": setting("padding", (2, 1)),
    "same": setting("padding", "same"),
    "dilation": setting("dilation", (2, 2)),
    "circular": setting("padding_mode", "circular"),
    "no bias": setting("bias", None),
    "strided bias": with_tensor("bias", strided),
    "own _conv_forward": replace_conv_forward,
    "wider kernel": widen_kernel,
    "groups": make_two_groups,
    "spectral norm": parametrizations.spectral_norm,
    "pruned": lambda conv: prune.l1_unstructured(conv, "weight", 0.5),
}
OF_A_NORM = {
    "eval": nn.Module.eval,
    "not affine": lambda norm: norm.__init__(8, affine=False),
    "no shift": setting("bias", None),
    "cumulative": setting("momentum", None),
    "momentum": setting("momentum", 1),
    "eps": setting("eps", 0.5),
    "untracked": setting("track_running_stats", False),
    "uncounted": setting("num_batches_tracked", None),
    "no statistics": torch.func.replace_all_batch_norm_modules_,
    "strided shift": with_tensor("bias", strided),
    "strided mean": with_tensor("running_mean", strided),
    "strided variance": with_tensor("running_var", strided),
}
OF_A_PRELU = {
    "slope per channel": with_tensor("weight", lambda _: torch.linspace(0.1, 0.8, 8)),
    "negative slope": with_tensor("weight", torch.neg),
}
CHANGES = {
    f"{path}: {name}": (path, change)
    for paths, changes in [
        (["first", "mix", "net.second"], OF_A_CONVOLUTION),
        (["block.norm"], OF_A_NORM),
        (["block.activation", "net.activation"], OF_A_PRELU),
    ]
    for path in paths
    for name, change in (OF_ANY_MODULE | changes).items()
}


def run(model, x, mode):
    """All that a step gives."""
    if mode == "evaluate":
        with torch.no_grad():
            return model.eval()(x), list(model.buffers())
    out = model(x)
    parameters = [p for p in model.parameters() if p.requires_grad]
    loss = out.sin().mean()
    if mode == "second derivative":
        grads = torch.autograd.grad(loss, parameters, create_graph=True)
        loss = sum(grad.square().sum() for grad in grads)
    grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return out, grads, list(model.buffers())


def assert_as_in_torch(changes, mode):
    results = []
    for backend in "auto", "reference":
        torch.manual_seed(0)
        model, x = network(), torch.randn(3, 9, 10, 3).permute(0, 3, 1, 2)
        set_backend(model, backend)
        for path, change in map(CHANGES.get, changes):
            change(model.get_submodule(path))
        results.append(run(model, x, mode))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


MODES = ["train", "evaluate", "second derivative"]


def test_the_unchanged_network_takes_every_fast_path(monkeypatch):
    for module in nn.Conv2d, nn.BatchNorm2d, nn.PReLU:
        monkeypatch.setattr(module, "forward", None)
    assert network()(torch.randn(3, 9, 10, 3).permute(0, 3, 1, 2)).shape == (3, 8, 4, 5)


@pytest.mark.parametrize("change", CHANGES)
def test_each_change(change):
    for mode in MODES:
        assert_as_in_torch([change], mode)


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from(list(CHANGES)), max_size=4, unique_by=lambda name: CHANGES[name][0]),
    st.sampled_from(MODES),
)
def test_changes_together(changes, mode):
    assert_as_in_torch(changes, mode)


@pytest.mark.parametrize("kind", HOOKS)
def test_global_hooks(kind, monkeypatch):
    monkeypatch.setattr(all_modules, "_global_is_full_backward_hook", None)  # torch never resets it
    with getattr(all_modules, f"register_module_{kind}")(HOOKS[kind]):
        assert_as_in_torch([], "train")
