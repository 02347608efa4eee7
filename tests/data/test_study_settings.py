"""Test ranges, shear, noise, occlusion and train_size."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prcn.datamodules import MNIST, Arrays
from prcn.datamodules.base import TRANSFORMATIONS
from prcn.datamodules.sets.batches import generator_for
from prcn.datamodules.sets.splits import balanced_subset
from prcn.datamodules.transforms.geometry import RandomTransform, inverse_maps, warp
from tests.fixtures import write_arrays

RANGES = dict(zip(TRANSFORMATIONS, [40, 2, 0.3, 20, True, 0.3, 90, 0.5], strict=True))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_arrays(tmp_path_factory.mktemp("arrays") / "colour.npz", (20, 30, 3))


def images(file, part, **options):
    data = Arrays(file, val_fraction=0.2, **options)
    data.setup("fit")
    return torch.cat([batch for batch, _ in getattr(data, f"{part}_dataloader")()])


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_test_range_changes_the_test_images_alone(file, name):
    ranged, for_the_test = {name: RANGES[name]}, {f"test_{name}": RANGES[name]}
    plain, tested = images(file, "test"), images(file, "test", **for_the_test)
    assert not torch.equal(tested, plain)
    assert torch.equal(tested, images(file, "test", transform_test=True, **ranged))
    for part in "train", "val":
        assert torch.equal(images(file, part, **for_the_test), images(file, part))
    switched_off = {"transform_test": True, f"test_{name}": 0, **ranged}
    assert torch.equal(images(file, "test", **switched_off), plain)
    assert not torch.equal(images(file, "val", **switched_off), images(file, "val"))


def moved(image, degrees=0.0, shift=(0, 0), shear=0.0):
    values = degrees, shift, 1.0, False, shear
    return warp(image, inverse_maps(*(torch.tensor([value]) for value in values)))


def test_images_that_are_not_square_keep_their_proportions():
    image = torch.zeros(1, 1, 5, 9)
    image[0, 0, 2, 6] = 1  # two pixels right of the centre
    assert moved(image, degrees=90.0)[0, 0, 0, 4] == pytest.approx(1, abs=1e-5)
    assert moved(image, shift=(2, -1))[0, 0, 1, 8] == pytest.approx(1, abs=1e-5)


def test_shear_leans_the_image_and_fills_its_range():
    upright = torch.zeros(1, 1, 5, 5)
    upright[..., 2] = 1
    torch.testing.assert_close(moved(upright, shear=45.0)[0, 0], torch.eye(5).flip(1))
    degrees = RandomTransform(shear=20).draw(2000, generator_for("test"))[:, 0, 1].atan().rad2deg()
    assert degrees.abs().max() <= 20 and degrees.histc(4, -20, 20).min() > 430


def test_noise_and_occlusion_reach_only_test_images_and_repeat(file):
    plain = images(file, "test")
    noise = (images(file, "test", test_noise=0.02) - plain)[plain > 0.1]
    assert noise.std() == pytest.approx(0.02, rel=0.05) and abs(noise.mean()) < 0.001

    hidden = (images(file, "test", test_occlusion=0.25) == 0).all(1)
    assert hidden.sum((1, 2)).tolist() == [10 * 15] * 12 and len(hidden.unique(dim=0)) > 6

    both = {"test_noise": 0.5, "test_occlusion": 0.1}
    corrupted = images(file, "test", **both)
    assert torch.equal(corrupted, images(file, "test", batch_size=5, **both))
    assert not torch.equal(corrupted, images(file, "test", seed=1, **both))
    assert (corrupted.min(), corrupted.max()) == (0, 1)
    for part in "train", "val":
        assert torch.equal(images(file, part, **both), images(file, part))


@given(st.lists(st.integers(1, 12), min_size=2, max_size=5), st.integers(0, 5), st.data())
def test_subsets_are_balanced_and_nested(counts, seed, data):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    sizes = st.integers(len(counts), len(labels))
    few, many = sorted([data.draw(sizes), data.draw(sizes)])
    small, large = balanced_subset(labels, few, seed), balanced_subset(labels, many, seed)
    assert len(small.unique()) == few and set(small.tolist()) <= set(large.tolist())
    taken = labels[small].bincount().tolist()
    assert all(
        own == all_of or own >= max(taken) - 1 for own, all_of in zip(taken, counts, strict=True)
    )


def test_train_size_follows_the_data_seed_and_leaves_the_rest_alone(data_root):
    def loaded(**options):
        data = MNIST(data_root, val_fraction=0.1, **options)
        data.setup("fit")
        return data

    whole, part = loaded(), loaded(train_size=20)
    assert part.sets["train"].labels.bincount().tolist() == [2] * 10
    assert part.fingerprint() == whole.fingerprint()
    assert torch.equal(part.sets["val"].images, whole.sets["val"].images)
    labels = whole.sets["train"].labels
    assert not torch.equal(balanced_subset(labels, 20, 0), balanced_subset(labels, 20, 1))
    for size in 9, 87:
        with pytest.raises(ValueError, match=f"train_size must be from 10 .* to 86 .* got {size}"):
            loaded(train_size=size)


@pytest.mark.parametrize(
    "setting",
    [
        {"test_rotation": 181},
        {"test_shift": 28},
        {"shear": 90},
        {"test_noise": -1},
        {"test_scale": 1},
    ],
)
def test_ranges_are_checked(setting):
    with pytest.raises(ValueError, match=f"data.{next(iter(setting))} must be"):
        MNIST(**setting)


def test_the_border_setting_reaches_the_images(file):
    def has_black(border):
        return bool((images(file, "test", test_shift=8, border=border) == 0).all(1).any())

    assert has_black("black") and not has_black("edge")


def test_the_data_seed_chooses_the_validation_images(file):
    assert not torch.equal(images(file, "val"), images(file, "val", seed=1))
