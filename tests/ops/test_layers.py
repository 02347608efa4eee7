import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

from prcn.ops import NPTNConv2d, PRCConv2d, connectome_conv2d, connectome_pool


def outputs_and_gradients(layer, x):
    out = layer(x)
    return out, *torch.autograd.grad(out.square().sum(), list(layer.parameters()))


@pytest.mark.parametrize("options", [{}, {"mix": "conv"}, {"pooling_net": True, "bias": False}])
def test_state_dict_deepcopy_and_pickle_carry_the_connectome(target, options):
    first, second = (
        PRCConv2d(3, 4, 3, G=8, CMP=2, seed=seed, backend=target.backend, **options).to(
            target.device
        )
        for seed in (1, 2)
    )
    x = torch.randn(2, 3, 6, 6, device=target.device)
    assert not torch.equal(first.connectome, second.connectome)
    second(x).sum().backward()  # would fill any cache of the old wiring
    second.load_state_dict(first.state_dict())
    expected = outputs_and_gradients(first, x)
    for twin in second, copy.deepcopy(first), pickle.loads(pickle.dumps(first)):
        torch.testing.assert_close(outputs_and_gradients(twin, x), expected, rtol=0, atol=0)


def test_seed_fixes_the_connectome_alone():
    first, second = (PRCConv2d(4, 4, 3, G=8, CMP=2, seed=5) for _ in range(2))
    assert torch.equal(first.connectome, second.connectome)
    assert not torch.equal(first.weight, second.weight)


def test_identity_and_given_connectomes():
    assert PRCConv2d(2, 1, 3, G=2, CMP=2, connectome="identity").connectome.tolist() == [0, 1, 2, 3]
    given = torch.tensor([3, 1, 0, 2], dtype=torch.int32)
    assert PRCConv2d(2, 1, 3, G=2, CMP=2, connectome=given).connectome.tolist() == [3, 1, 0, 2]


def test_nptn_is_the_mean_over_inputs_of_the_max_over_filters(target):
    layer = NPTNConv2d(2, 5, 3, G=3, backend=target.backend)
    x = torch.randn(2, 2, 6, 6)
    maps = F.conv2d(x, layer.weight, layer.bias, groups=2).view(2, 2, 5, 3, 4, 4)
    out = layer.to(target.device)(x.to(target.device))
    torch.testing.assert_close(out.cpu(), maps.amax(3).mean(1))


def test_builds_on_the_meta_device():
    with torch.device("meta"):
        assert PRCConv2d(3, 4, 3, G=8, CMP=2)(torch.empty(2, 3, 6, 6)).shape == (2, 4, 4, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"G": 10, "CMP": 2}, r"Use G=8 or 16\."),
        ({"G": 8, "CMP": 4}, r"Use G=16, or CMP=3 or 6\."),
        ({"G": 3, "CMP": 2, "mix": "conv"}, r"Use G=2 or 4, or CMP=1 or 3\."),
        ({"G": 0}, "G must be a positive integer"),
        ({"CMP": 1.5}, "CMP must be a positive integer"),
        ({"mix": "sum"}, "mix must be"),
        ({"connectome": "ordered"}, "connectome must be"),
        ({"connectome": torch.zeros(24, dtype=torch.long)}, "not a permutation"),
        ({"backend": "gpu"}, "backend must be one of"),
        ({"padding": "same", "stride": 2}, "needs stride 1"),
        ({"padding": -1}, "padding must be"),
    ],
)
def test_impossible_layers(options, message):
    with pytest.raises(ValueError, match=message):
        PRCConv2d(3, 4, 3, **{"G": 8, "CMP": 2, **options})


@pytest.mark.parametrize("batch", [0, 1])
@pytest.mark.parametrize(
    "connectome",
    [[0, 1, 1, 3], [0, 1, 2, 4], [-1, 0, 1, 2], [0, 1, 2, 2**32 + 3], [0, 1], [0.0, 1, 2, 3]],
)
def test_a_connectome_must_be_a_permutation(target, connectome, batch):
    connectome = torch.tensor(connectome, device=target.device)
    x, weight = (torch.ones(n, c, 3, 3, device=target.device) for n, c in ((batch, 4), (4, 1)))
    with pytest.raises(ValueError, match="permutation"):
        connectome_pool(x, connectome, 2, backend=target.backend)
    with pytest.raises(ValueError, match="permutation"):
        connectome_conv2d(x, weight, None, connectome, 2, backend=target.backend)


def test_a_connectome_is_checked_again_after_a_change(target):
    x, connectome = (
        torch.ones(1, 4, 2, 2, device=target.device),
        torch.arange(4, device=target.device),
    )
    connectome_pool(x, connectome, 2, backend=target.backend)
    connectome[0] = 99
    with pytest.raises(ValueError, match="permutation"):
        connectome_pool(x, connectome, 2, backend=target.backend)


def test_loading_a_broken_connectome_leaves_the_layer_whole():
    layer = PRCConv2d(2, 2, 3, G=2, CMP=2)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="permutation"):
        layer.load_state_dict({name: torch.zeros_like(value) for name, value in before.items()})
    torch.testing.assert_close(layer.state_dict(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pool_size": 5}, "pool_size=4 or 6"),
        ({"pool_size": 0}, "pool_size=1"),
        ({"out_channels": 4}, "out_channels=3 or 6"),
        ({"x": torch.ones(1, 5, 4, 4)}, "weight must have shape"),
        ({"x": torch.ones(1, 3, 2, 2)}, "does not fit"),
        ({"x": torch.ones(4, 4)}, "input must be"),
        ({"x": torch.ones(1, 3, 4, 4, dtype=torch.uint8)}, "input must be"),
        ({"bias": torch.ones(3)}, "bias must have shape"),
        ({"bias": torch.ones(12, dtype=torch.float64)}, "Convert one"),
        ({"stride": 0}, "stride must be"),
    ],
)
def test_bad_arguments(change, message):
    good = {"x": torch.ones(1, 3, 4, 4), "weight": torch.ones(12, 1, 3, 3), "bias": None}
    with pytest.raises(ValueError, match=message):
        connectome_conv2d(**{**good, "connectome": torch.arange(12), "pool_size": 2, **change})


def test_wrong_channel_count_is_refused_even_if_it_divides():
    with pytest.raises(ValueError, match="takes 4 channels"):
        PRCConv2d(4, 4, 3, G=2, CMP=2)(torch.ones(1, 2, 5, 5))
