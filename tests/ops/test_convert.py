import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision import models
from torchvision.ops import StochasticDepth

from prcn.ops import PRCConv2d, convert
from prcn.ops.layers import PRCConv


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down = nn.Conv2d(3, 7, 3, padding="same"), nn.Conv2d(7, 13, 4, 2, 1)
        self.middle = nn.Conv2d(13, 13, 3, padding=2, dilation=2)
        self.up, self.last = nn.ConvTranspose2d(13, 7, 2, 2), nn.Conv2d(14, 2, 3, padding=1)

    def forward(self, x):
        skip = self.first(x).relu()
        deep = self.up(self.middle(self.down(skip).relu()).relu())
        return self.last(torch.cat([skip, deep], 1))


@pytest.mark.parametrize(
    ("build", "replaced", "steps"),
    [
        (lambda: models.resnet18(num_classes=2), 17, 6),
        (lambda: models.densenet121(num_classes=2), 59, 6),
        (UNet, 4, 60),
    ],
    ids=["resnet18", "densenet121", "unet"],
)
def test_converted_models_keep_their_shapes_and_learn(build, replaced, steps):
    original, images = build(), torch.randn(8, 3, 32, 32)
    model = convert(original, G=4, CMP=2)
    layers = [module for module in model.modules() if isinstance(module, PRCConv2d)]
    assert len(layers) == replaced and model(images).shape == original(images).shape
    labels = (images[:, 0] > 0).long() if build is UNet else torch.arange(8) % 2
    # Only the new layers train, so the fall in the loss is theirs.
    optimizer = torch.optim.Adam(
        nn.ModuleList(layers).parameters(), 1e-2 if build is UNet else 1e-3
    )
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(images), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]


def small_network(convolution, norm, pool):
    return nn.Sequential(
        convolution(3, 8, 3, padding=1, padding_mode="replicate"),
        norm(8),
        nn.ReLU(),
        convolution(8, 8, 3, padding=1, groups=8),
        convolution(8, 12, 3, stride=2, groups=2),
        norm(12),
        nn.ReLU(),
        pool(1),
        nn.Flatten(),
        nn.Linear(12, 2),
    )


def short_convnext():
    """ConvNeXt-T's stem and blocks, one block a stage, with layer scales that let them count."""
    widths = (24, 48), (48, 96), (96, None)
    stages = [models.convnext.CNBlockConfig(*pair, num_layers=1) for pair in widths]
    return models.ConvNeXt(stages, layer_scale=1, num_classes=2)


def short_resnext():
    bottleneck = models.resnet.Bottleneck
    return models.ResNet(bottleneck, [1] * 4, num_classes=2, groups=32, width_per_group=4)


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (lambda: models.mobilenet_v3_small(num_classes=2), (32, 32)),
        (lambda: models.efficientnet_b0(num_classes=2), (32, 32)),
        (short_resnext, (32, 32)),
        (short_convnext, (32, 32)),
        (lambda: small_network(nn.Conv1d, nn.BatchNorm1d, nn.AdaptiveAvgPool1d), (20,)),
        (lambda: small_network(nn.Conv3d, nn.BatchNorm3d, nn.AdaptiveAvgPool3d), (5, 6, 7)),
    ],
    ids=["mobilenet_v3", "efficientnet", "resnext", "convnext", "1-D", "3-D"],
)
def test_every_spatial_convolution_can_be_converted_and_learns(build, size):
    original, x, labels = build(), torch.randn(8, 3, *size), torch.arange(8) % 2
    model = convert(original, G=4, CMP=2, scope="all", verbose=False)
    assert set(model.conversion_report.left.values()) <= {"1x1, not spatial"}
    assert model(x).shape == original(x).shape
    for module in model.modules():  # the loss must fall by learning, and not by chance
        if isinstance(module, nn.Dropout | StochasticDepth):
            module.eval()
        if isinstance(module, nn.Linear):  # MobileNet's head starts too faint to move the loss
            module.reset_parameters()
    layers = nn.ModuleList(module for module in model.modules() if isinstance(module, PRCConv))
    model.requires_grad_(False)
    optimizer = torch.optim.Adam(layers.requires_grad_().parameters(), 3e-3)
    first_loss = F.cross_entropy(model(x), labels).item()
    for _ in range(100):
        loss = F.cross_entropy(model(x), labels)
        if loss < 0.7 * first_loss:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.7 * first_loss


def test_the_default_scope_says_how_to_get_the_rest():
    original = nn.ModuleList(
        [
            nn.Conv2d(6, 12, 3, groups=3),
            nn.Conv2d(6, 18, 3, groups=6),
            nn.Conv2d(6, 6, 3, padding_mode="circular"),
            nn.Conv1d(6, 6, 3),
            nn.Conv3d(6, 6, (3, 1, 1)),
            nn.Conv3d(6, 6, 1),
            nn.ConvTranspose2d(6, 6, 3),
        ]
    )
    left = convert(original, verbose=False).conversion_report.left
    model = convert(original, G=3, CMP=4, scope="all", verbose=False)
    hinted = [name for name, reason in left.items() if 'scope="all"' in reason]
    assert hinted == list(model.conversion_report.replaced) == list("01234")
    assert (model[0].groups, model[0].G, model[2].padding_mode) == (3, 4, "circular")
    assert (model[1].groups, model[1].G, model[1].mix) == (1, 12, None)
    assert "was depthwise" in model.conversion_report.replaced["1"]
    with pytest.raises(ValueError, match="scope must be"):
        convert(original, scope="every")


@given(*[st.integers(1, 9)] * 4, st.sampled_from(["conv", "mean"]))
def test_any_channel_counts(inputs, outputs, G, CMP, mix):
    conv, x = (
        nn.Conv2d(inputs, outputs, (3, 2), (2, 1), (1, 2), (1, 2)),
        torch.randn(2, inputs, 7, 6),
    )
    layer = convert(conv, G=G, CMP=CMP, mix=mix, verbose=False)
    assert layer(x).shape == conv(x).shape and layer.CMP == CMP and G <= layer.G < G + CMP


def test_the_report_and_what_is_kept(capsys):
    shared = nn.Conv2d(4, 4, 3, bias=False)
    others = (
        nn.Conv2d(4, 4, 1),
        nn.Conv2d(4, 4, 3, groups=2),
        nn.Conv2d(4, 4, 3, padding_mode="reflect"),
    )
    original = nn.Sequential(shared, shared, *others, nn.Conv1d(4, 4, 3)).double().eval()
    before = copy.deepcopy(original.state_dict())
    model = convert(original, G=8, CMP=2)
    assert model[0] is model[1] and model[0].bias is None and not model[0].training
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float64}
    assert model[2] is not original[2] and torch.equal(model[2].weight, original[2].weight)
    torch.testing.assert_close(original.state_dict(), before)

    report = model.conversion_report
    assert list(report.replaced) == ["0"] and list(report.left) == ["2", "3", "4", "5"]
    assert report.parameters_after - report.parameters_before == 32 * 9 + 16 * 4 - 16 * 9
    assert "left      3: grouped" in capsys.readouterr().out


def test_choosing_layers():
    def replaced(**options):
        return list(convert(UNet(), **options).conversion_report.replaced)

    assert replaced(include=["first", "m*"]) == ["first", "middle"]
    assert replaced(exclude="first") == ["down", "middle", "last"]
    assert replaced(include=lambda name, conv: conv.in_channels > 10) == ["middle", "last"]
    with pytest.raises(ValueError, match="'frist' matches no convolution"):
        replaced(exclude="frist")
