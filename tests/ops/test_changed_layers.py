"""Whatever is done to a layer, its kernels give what the reference gives."""

import pytest
import torch
from torch import nn

from prcn.ops import PRCConv2d, set_backend
from prcn.ops.errors import LayerError
from tests.ops.test_fast_path_rule import (
    HOOKS,
    MODES,
    OF_A_CONVOLUTION,
    OF_A_PRELU,
    OF_ANY_MODULE,
    run,
    setting,
    strided,
    with_tensor,
)

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def new_layer(**options):
    defaults = {"padding": 1, "G": 4, "CMP": 2, "mix": "conv", "pooling_net": True}
    return PRCConv2d(4, 8, 3, **defaults | options)


def images(batch=3):
    return torch.randn(batch, 9, 10, 4).permute(0, 3, 1, 2)


def replace_pooled(layer):
    pooled = layer.pooled
    layer.pooled = lambda *arguments: 2 * pooled(*arguments)


OF_THE_LAYER = {
    "stride": setting("stride", (2, 1)),
    "stride as a list": setting("stride", [2, 2]),
    "same": setting("padding", "same"),
    "dilation": setting("dilation", (2, 2)),
    "circular": setting("padding_mode", "circular"),
    "no bias": setting("bias", None),
    "strided weight": with_tensor("weight", strided),
    "strided bits": with_tensor("connectome_bits", strided),
    "negated bits": with_tensor("connectome_bits", torch.neg),
    "rewired": setting("connectome", torch.arange(16).flip(0)),
    "own pooled": replace_pooled,
    "frozen filters": lambda layer: layer.weight.requires_grad_(False),
    "no mix": setting("mix", None),
    "no network": setting("pooling_net", None),
    "another mix": setting("mix", nn.Identity()),
    "hooked units": lambda layer: layer.units.register_forward_hook(HOOKS["forward_hook"]),
}
OF_THE_NETWORK = {name: change for name, change in OF_ANY_MODULE.items() if "weight" not in name}
CHANGES = {
    f"{path}: {name}": (path, change)
    for path, changes in [
        ("", OF_THE_LAYER),
        ("mix", OF_ANY_MODULE | OF_A_CONVOLUTION),
        ("pooling_net", OF_THE_NETWORK),
        ("pooling_net.first", OF_ANY_MODULE | OF_A_CONVOLUTION),
        ("pooling_net.activation", OF_ANY_MODULE | OF_A_PRELU),
    ]
    for name, change in changes.items()
}


def on_the_kernels_and_the_reference(work):
    results = []
    for backend in "auto", "reference":
        torch.manual_seed(0)
        layer = new_layer()
        set_backend(layer, backend)
        results.append(work(layer))
    return results


@pytest.mark.parametrize("name", CHANGES)
def test_each_change(name):
    def work(layer):
        layer(images())  # nothing of this call may be remembered wrongly
        path, change = CHANGES[name]
        change(layer.get_submodule(path))
        return [run(layer, images(), mode) for mode in MODES]

    torch.testing.assert_close(*on_the_kernels_and_the_reference(work), rtol=1e-4, atol=1e-6)


def test_saved_tensor_hooks_may_change_the_layout():
    def work(layer):
        with torch.autograd.graph.saved_tensors_hooks(strided, lambda tensor: tensor):
            return run(layer, images().requires_grad_(), "train")

    torch.testing.assert_close(*on_the_kernels_and_the_reference(work))


def test_bad_input_gets_the_usual_errors():
    layer = new_layer(padding=0)
    with pytest.raises(LayerError, match="takes 4 channels"):
        layer(images()[:, :2])
    with pytest.raises(LayerError, match="does not fit"):
        layer(images()[:, :, :2])
    layer.connectome_bits.zero_()
    with pytest.raises(LayerError, match="permutation"):
        layer(images())


def test_a_retained_graph_can_run_backward_twice():
    layer = new_layer()
    loss = layer(images()).square().sum()
    first = torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, list(layer.parameters())), first)
