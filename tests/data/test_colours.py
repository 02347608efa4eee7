import pytest
import torch

from prcn.datamodules import CIFAR10
from prcn.datamodules.sets.batches import generator_for
from prcn.datamodules.transforms.colours import RandomColours, recolour, repaint


def changed(images, brightness=1.0, contrast=1.0, saturation=1.0, hue=0.0):
    return recolour(images, torch.tensor([[brightness, contrast, saturation, hue]]))


@pytest.mark.parametrize("channels", [1, 3])
def test_each_change_does_what_it_says(channels):
    image = torch.rand(1, channels, 5, 5)
    torch.testing.assert_close(changed(image), image)
    torch.testing.assert_close(changed(image, brightness=2.0), (2 * image).clamp(max=1))
    torch.testing.assert_close(changed(image, contrast=0.5), (image + image.mean()) / 2)
    torch.testing.assert_close(changed(image, saturation=0.0), image.mean(1, True).expand_as(image))
    torch.testing.assert_close(changed(image, hue=120.0), image.roll(1, 1))  # red becomes green


@pytest.mark.parametrize("channels", [1, 3])
def test_repainting_is_a_function_of_a_pixels_colour(channels):
    images, waves = torch.rand(2, channels, 4, 4), torch.rand(2, 3, 4)
    out = repaint(images, torch.tensor([0.0, 0.5]), waves)
    assert torch.equal(out[0], images[0])
    pixel = images[1, :, 2, 3]
    turns = waves[1, :channels, 0] + waves[1, :channels, 1 : channels + 1] @ pixel
    wave = (1 + torch.sin(2 * torch.pi * turns)) / 2
    torch.testing.assert_close(out[1, :, 2, 3], (pixel + wave) / 2)


def test_each_image_is_repainted_its_own_way():
    colours, images = RandomColours(repaint=1), torch.full((50, 3, 2, 2), 0.5)
    out = colours.apply(images, colours.draw(50, generator_for("test")))
    assert len(out.unique(dim=0)) == 50 and 0 <= out.min() < 0.2 and 0.8 < out.max() <= 1


def test_draws_fill_their_ranges():
    amounts = RandomColours(jitter=0.4, hue=20).draw(2000, generator_for("test"))
    assert amounts.amin(0).tolist() == pytest.approx([0.6, 0.6, 0.6, -20], rel=0.01)
    assert amounts.amax(0).tolist() == pytest.approx([1.4, 1.4, 1.4, 20], rel=0.01)


def test_colours_reach_the_test_images_only_with_transform_test(data_root):
    def first_batches(**options):
        data = CIFAR10(str(data_root), **options)
        data.setup()
        return [next(iter(load()))[0] for load in (data.train_dataloader, data.test_dataloader)]

    plain = first_batches()
    for transform_test in True, False:
        train, test = first_batches(jitter=0.3, hue=10, transform_test=transform_test)
        assert not torch.equal(train, plain[0])
        assert torch.equal(test, plain[1]) != transform_test


@pytest.mark.parametrize(
    "option", [{"jitter": 1.5}, {"hue": -1}, {"repaint": 2}, {"border": "white"}]
)
def test_bad_settings_are_named(option):
    with pytest.raises(ValueError, match=f"data.{next(iter(option))} must be"):
        CIFAR10(**option)
