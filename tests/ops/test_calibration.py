"""`convert(calibration=...)` makes the new layers imitate the old ones."""

import copy
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from prcn.ops import convert
from prcn.ops.conversion.leads import match_leads

CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}


def error(model, original, x):
    with torch.no_grad():
        ours, theirs = (m.eval()(x.clone()).float() for m in (model, original))
    return ((ours - theirs).norm() / (theirs - theirs.mean()).norm()).item()


def of_low_rank(conv, rank):
    """Each input channel's filters then span `rank` directions, the first of them positive."""
    outputs, inputs, *kernel = conv.weight.shape
    directions = torch.randn(conv.groups, inputs, rank, math.prod(kernel))
    directions[:, :, 0] = 1
    shares = torch.randn(conv.groups, outputs // conv.groups, inputs, rank)
    shares[..., 0] *= 4
    weight = torch.einsum("goir,girt->goit", shares, directions)
    conv.weight.data = weight.reshape(conv.weight.shape) / 30
    return conv


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 8, 3, bias=False),
        nn.ReLU(inplace=True),
        nn.Dropout(),
    )


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 6), st.booleans())
def test_each_unit_gets_one_lead_and_channels_share_them_evenly(channels, G, CMP, is_random):
    channels *= CMP // math.gcd(channels * G, CMP)
    torch.manual_seed(0)
    connectome = torch.randperm(channels * G) if is_random else torch.arange(channels * G)
    leads = match_leads(connectome, G, CMP)
    for channel, maps in enumerate(leads):
        assert G // CMP <= len(maps) <= math.ceil(G / CMP) and all(m // G == channel for m in maps)
    is_lead = torch.isin(connectome, torch.tensor(sum(leads, [])))
    assert (is_lead.view(-1, CMP).sum(1) == 1).all()


@pytest.mark.parametrize("rank", CONVOLUTIONS)
@pytest.mark.parametrize(
    ("is_signed", "bias", "directions"), [(False, False, 4), (True, True, 4), (True, False, 2)]
)
@pytest.mark.parametrize(
    "form",
    [
        {"padding": 1, "stride": 2},
        {"groups": 2, "padding": "same", "dilation": 2, "padding_mode": "circular"},
    ],
)
def test_filters_with_few_directions_are_imitated_closely(rank, is_signed, bias, directions, form):
    kernel = 5 if rank == 1 else 3
    conv = of_low_rank(CONVOLUTIONS[rank](4, 6, kernel, bias=bias, **form), directions)
    x = torch.randn(12, 4, *{1: [60], 2: [9, 8], 3: [5, 6, 5]}[rank])
    x = x if is_signed else x.relu()
    options = {"scope": "all", "verbose": False, "seed": 0}
    warm, cold = convert(conv, calibration=x[:8].split(3), **options), convert(conv, **options)
    assert error(warm, conv, x[8:]) < 0.12 and error(cold, conv, x[8:]) > 0.9
    assert torch.equal(warm.connectome, cold.connectome)
    cold.load_state_dict(warm.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"G": 2, "CMP": 4},
        {"G": 3, "CMP": 2},
        {"G": 4, "CMP": 1},
        {"G": 24, "CMP": 2},
        {"pooling_net": True},
        {"connectome": "identity"},
    ],
)
def test_any_layer_gets_closer_than_a_cold_one(options):
    original, x = network(), torch.randn(24, 3, 10, 10)
    warm = convert(original, calibration=[x[:16]], verbose=False, **options)
    cold = convert(original, verbose=False, **options)
    assert error(warm, original, x[16:]) < 0.8 * error(cold, original, x[16:])


@pytest.mark.parametrize("multiplier", [1, 3])
def test_a_depthwise_convolution_is_copied(multiplier):
    conv, x = nn.Conv2d(6, 6 * multiplier, 3, groups=6), torch.randn(4, 6, 8, 8)
    layer = convert(conv, scope="all", calibration=[x], verbose=False)
    assert error(layer, conv, x) < 0.03 and "own channel" in str(layer.conversion_report)


def test_every_filter_can_still_learn():
    x = torch.randn(16, 3, 12, 12)
    model = convert(network(), calibration=[x], verbose=False)
    model(x).square().sum().backward()
    for layer in model[0], model[3]:
        assert layer.weight.grad.flatten(1).any(1).float().mean() > 0.9


def test_the_original_the_modes_and_the_statistics_stay(capsys):
    original, x = network(), torch.randn(8, 3, 10, 10)
    original[3].eval().requires_grad_(False)
    before = copy.deepcopy(original.state_dict())
    model = convert(original, calibration=[x])
    torch.testing.assert_close(original.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(model[1].state_dict(), original[1].state_dict(), rtol=0, atol=0)
    assert [m.training for m in model] == [m.training for m in original]
    assert not any(m._forward_hooks for m in [*model.modules(), *original.modules()])
    printed = capsys.readouterr()
    assert "3/3" in printed.err and "calibrated" in printed.out


def test_batches_in_any_form_give_the_same_model():
    original, x = network(), torch.randn(12, 3, 10, 10)
    pairs = DataLoader(TensorDataset(x, torch.zeros(12)), batch_size=5)
    outputs = []
    for batches in [x], pairs, iter(pairs), (part.double() for part in x.split(2)):
        torch.manual_seed(0)
        outputs.append(convert(original, calibration=batches, verbose=False).eval()(x))
    for out in outputs[1:]:
        torch.testing.assert_close(out, outputs[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("is_repeatable", [True, False])
def test_memory_does_not_grow_with_the_batches(is_repeatable):
    class Peak(TorchDispatchMode):
        """The most bytes that tensors made inside it hold at once."""

        def __init__(self):
            super().__init__()
            self.alive, self.bytes = weakref.WeakSet(), 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor):
                self.alive.add(out.untyped_storage())
                self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.alive))
            return out

    class Batches:
        def __init__(self, count):
            self.count = count

        def __iter__(self):
            return (torch.randn(8, 3, 16, 16) for _ in range(self.count))

    peaks = []
    for batches in Batches(3), Batches(6):
        with Peak() as peak:
            convert(
                network(), calibration=batches if is_repeatable else iter(batches), verbose=False
            )
        peaks.append(peak.bytes)
    assert 0 < peaks[1] <= peaks[0]


def test_layers_that_are_hooked_shared_out_of_order_or_never_called():
    class Tangled(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused, self.twice = nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3, padding=1)
            self.first = nn.Conv2d(3, 4, 3)
            self.first.register_forward_hook(lambda module, inputs, out: 3 * out.relu())

        def forward(self, x):
            return self.twice(self.twice(self.first(x.mul_(2))).relu())

    original, x = Tangled(), torch.randn(8, 3, 10, 10)
    before = x.clone()
    model = convert(original, G=18, calibration=[x], verbose=False)
    assert torch.equal(x, before)
    assert error(model, original, x) < 0.2
    assert "no signal reached it" in model.conversion_report.replaced["unused"]
    assert error(model.unused, original.unused, torch.randn(2, 4, 8, 8)) < 0.2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_floating_types(dtype):
    original, x = network().to(dtype), torch.randn(8, 3, 10, 10, dtype=dtype)
    model = convert(original, G=18, calibration=[x], verbose=False, backend="reference")
    assert error(model, original, x) < 0.15


def test_dead_channels_and_blank_images_give_finite_weights():
    original = network()
    original[1].bias.data[:4] = -100
    for x in torch.randn(1, 3, 5, 5), torch.zeros(2, 3, 8, 8):
        model = convert(original, calibration=[x], verbose=False)
        assert all(p.abs().max() <= 100 for p in model.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "gave no inputs"),
        ({"calibration": iter([])}, "gave no inputs"),
        ({"calibration": torch.ones(4, 3, 8, 8)}, r"images\.split"),
        ({"calibration": 256}, "iterable of batches"),
        ({"calibration": [{"image": torch.ones(4, 3, 8, 8)}]}, "Got a dict"),
        ({"calibration": [torch.full((4, 3, 8, 8), math.nan)]}, "NaN"),
        ({"calibration": [torch.ones(4, 3, 8, 8)], "mix": "mean"}, "mix='conv'"),
    ],
)
def test_what_cannot_calibrate(options, message):
    with pytest.raises(ValueError, match=message):
        convert(network(), verbose=False, **options)


def test_a_stream_that_runs_dry_is_not_taken_for_a_blank_one():
    class Stream:
        batches = iter([torch.ones(4, 3, 8, 8)])

        def __iter__(self):
            return self.batches

    with pytest.raises(ValueError, match=r"iter\(batches\)"):
        convert(network(), calibration=Stream(), verbose=False)


def test_a_model_without_weights_cannot_be_imitated():
    for model in network().to("meta"), network().append(nn.LazyLinear(2)):
        with pytest.raises(ValueError, match="no weights to imitate"):
            convert(model, calibration=[torch.ones(4, 3, 8, 8)], verbose=False)
