import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from prcn.ops import PRCConv2d, convert
from torch import nn
from torchvision import models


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
