"""Groups, padding modes, 1-D and 3-D, and every form of argument that nn.Conv2d takes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from prcn.ops import NPTNConv2d, PRCConv1d, PRCConv2d, PRCConv3d
from prcn.ops.backends import conv_operator, pool_operator
from tests.ops import oracle
from tests.ops.cases import as_array, assert_exact, whole_numbers

LAYERS = {1: PRCConv1d, 2: PRCConv2d, 3: PRCConv3d}
CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
SIZES = {1: (11,), 2: (7, 6), 3: (5, 6, 7)}
FORMS = {
    "plain": {"padding": 1},
    "grouped": {"padding": 1, "groups": 2},
    "depthwise": {"groups": 4},
    "stride": {"stride": 2, "padding": 2},
    "dilation": {"dilation": 2, "padding": "same"},
    "even kernel": {"kernel_size": 2, "padding": "same"},
    "reflect": {"padding": 2, "padding_mode": "reflect"},
    "replicate": {"padding": 1, "padding_mode": "replicate", "stride": 2},
    "circular": {"kernel_size": 2, "padding": "same", "padding_mode": "circular", "groups": 2},
}

each_rank = pytest.mark.parametrize("rank", LAYERS)


def check_against_oracle(layer, conv, x, device):
    """`conv` is torch's convolution with the same arguments, which settles the padding."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.copy_(whole_numbers(*parameter.shape, largest=2))
    last_axis_first = np.reshape(conv._reversed_padding_repeated_twice, (-1, 2))
    expected, gradients = oracle.conv(
        *map(as_array, (x, layer.weight, layer.bias)),
        layer.connectome.numpy(),
        layer.CMP,
        conv.out_channels,
        conv.stride,
        last_axis_first[::-1].ravel(),
        conv.dilation,
        conv.padding_mode,
    )
    x = x.to(device).requires_grad_()
    out = layer.to(device)(x)
    assert_exact(out, expected)
    grad = 4 * whole_numbers(*out.shape)  # a multiple of the mean's divisor
    actual = torch.autograd.grad(out, (x, layer.weight, layer.bias), grad.to(device))
    for ours, theirs in zip(actual, gradients(as_array(grad)), strict=True):
        assert_exact(ours, theirs)


@each_rank
@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients(target, rank, form):
    options = {"kernel_size": 3, **FORMS[form]}
    layer = LAYERS[rank](4, 4, **options, G=4, CMP=2, backend=target.backend)
    conv = CONVOLUTIONS[rank](4, 4, **options)
    check_against_oracle(layer, conv, whole_numbers(3, 4, *SIZES[rank]), target.device)


@pytest.mark.parametrize("mode", oracle.NUMPY_MODES)
def test_each_axis_of_a_volume_has_its_own_settings(target, mode):
    options = {"stride": (1, 2, 3), "padding": (2, 0, 1), "dilation": (2, 1, 1)}
    layer = PRCConv3d(
        2, 2, (2, 3, 1), **options, padding_mode=mode, G=4, CMP=2, backend=target.backend
    )
    conv = nn.Conv3d(2, 2, (2, 3, 1), **options, padding_mode=mode)
    check_against_oracle(layer, conv, whole_numbers(2, 2, 5, 6, 7), target.device)


def test_signals_run_on_the_fused_convolution_and_volumes_on_the_pooling_kernel(fused):
    signals = PRCConv1d(2, 2, 3, G=2, CMP=2, backend=fused.backend).to(fused.device)
    with FlopCounterMode(display=False) as counter:
        signals(torch.randn(2, 2, 9, device=fused.device))
    assert list(counter.get_flop_counts()["Global"]) == [conv_operator.forward.overloadpacket]

    volumes = PRCConv3d(2, 2, 3, G=2, CMP=2, backend=fused.backend).to(fused.device)
    with torch.profiler.profile() as profile:
        volumes(torch.randn(2, 2, 4, 4, 4, device=fused.device))
    assert pool_operator.forward.name() in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    "build",
    [
        lambda: PRCConv1d(12, 12, 3, groups=3, G=4, CMP=2, mix="conv", pooling_net=True),
        lambda: PRCConv2d(12, 12, 3, groups=3, G=4, CMP=2),
        lambda: PRCConv2d(12, 12, 3, groups=3, G=4, CMP=2, mix="conv", pooling_net=True),
        lambda: PRCConv3d(12, 12, 3, groups=3, G=4, CMP=2, mix="conv", pooling_net=True),
        lambda: NPTNConv2d(12, 12, 3, groups=3, G=2),
    ],
)
def test_no_output_depends_on_another_group(build):
    layer = build()
    x = torch.randn(2, *SIZES[layer.rank], 12).movedim(-1, 1).requires_grad_()
    for group in range(3):
        (grad,) = torch.autograd.grad(layer(x).chunk(3, dim=1)[group].sum(), x)
        assert [bool(part.any()) for part in grad.chunk(3, dim=1)] == [g == group for g in range(3)]


def test_a_connectome_that_mixes_groups_is_refused():
    grouped, ungrouped = (PRCConv2d(4, 4, 3, G=8, CMP=2, groups=groups) for groups in (2, 1))
    with pytest.raises(ValueError, match="mixes the layer's 2 groups"):
        grouped.load_state_dict(ungrouped.state_dict())
    with pytest.raises(ValueError, match="mixes the layer's 2 groups"):
        PRCConv2d(4, 4, 3, G=8, CMP=2, groups=2, connectome=ungrouped.connectome)


@pytest.mark.parametrize(
    "form",
    [
        np.int64,
        torch.tensor,
        lambda n: [n, n],
        lambda n: torch.Size([n, n]),
        lambda n: np.array([n, n]),
        lambda n: torch.tensor([n, n]),
        lambda n: (np.int32(n), n),
        lambda n: iter([n, n]),
        lambda n: (n,),
    ],
)
def test_sizes_in_any_form(form):
    layer = PRCConv2d(np.int64(3), np.int64(4), form(3), form(2), form(1), form(2), G=8, CMP=2)
    conv, x = nn.Conv2d(3, 4, 3, 2, 1, 2), torch.randn(2, 3, 9, 8)
    assert layer(x).shape == conv(x).shape
    sizes = layer.in_channels, *layer.kernel_size, *layer.stride, *layer.padding, *layer.dilation
    assert {type(size) for size in sizes} == {int}


@each_rank
@pytest.mark.parametrize("form", FORMS)
def test_it_has_the_attributes_of_a_convolution(rank, form):
    options = {"kernel_size": 3, "bias": False, **FORMS[form]}
    layer, conv = LAYERS[rank](4, 4, **options, G=4, CMP=2), CONVOLUTIONS[rank](4, 4, **options)
    for name in [*conv.__constants__, "transposed", "bias"]:
        assert getattr(layer, name) == getattr(conv, name)
    assert layer._reversed_padding_repeated_twice == list(conv._reversed_padding_repeated_twice)
    for batch in (), (0,), (2,):
        x = torch.randn(*batch, 4, *SIZES[rank])
        assert layer(x).shape == conv(x).shape


def test_settings_changed_after_construction_count():
    layer, x = PRCConv2d(3, 4, 3, G=8, CMP=2, mix="conv"), torch.randn(2, 3, 9, 9)
    options = {"stride": 2, "padding": 2, "dilation": 2, "padding_mode": "reflect"}
    twin = PRCConv2d(3, 4, 3, G=8, CMP=2, mix="conv", **options)
    twin.load_state_dict(layer.state_dict())
    for name, value in options.items():
        setattr(layer, name, value)
    assert torch.equal(layer(x), twin(x))
    assert torch.equal(layer._conv_forward(x, twin.weight, twin.bias), twin(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3}, r"Use groups=2 or 4\."),
        ({"groups": 0}, "groups must be a positive integer"),
        ({"groups": 4, "G": 3, "mix": "conv"}, r"3 maps of a group .* Use G=2 or 4"),
        ({"padding_mode": "mirror"}, "padding_mode must be one of"),
        ({"stride": (1, 1, 1)}, "one per axis"),
        ({"stride": 1.0}, "stride must be integers"),
        ({"bias": 2}, "groups=2"),
    ],
)
def test_impossible_forms(options, message):
    with pytest.raises(ValueError, match=message):
        PRCConv2d(4, 4, 3, **{"G": 8, "CMP": 2, **options})


@pytest.mark.parametrize(
    ("rank", "shape", "message"),
    [
        (1, (2, 4, 5, 5), r"\(N, C, L\)"),
        (1, (2, 3, 5), "takes 4 channels"),
        (1, (2, 4, 2), "does not fit"),
        (3, (2, 4, 5), r"\(N, C, D, H, W\)"),
        (3, (4, 2, 5, 5), "3×3×3 kernel .* does not fit a 2×5×5 input"),
    ],
)
def test_inputs_of_the_wrong_shape(rank, shape, message):
    with pytest.raises(ValueError, match=message):
        LAYERS[rank](4, 4, 3, G=2, CMP=2)(torch.ones(shape))
