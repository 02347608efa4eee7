import numpy as np
import pytest
import torch

from prcn.datamodules import MNIST, Arrays
from prcn.errors import DataError
from tests.fixtures import write_arrays


def ready(path, **options):
    data = Arrays(path, **options)
    data.setup("fit")
    return data


@pytest.fixture
def keras(tmp_path):
    return dict(np.load(write_arrays(tmp_path / "keras.npz", (8, 12, 3))))


def test_keras_keys(tmp_path, keras):
    data = ready(tmp_path / "keras.npz")
    assert data.image_shape == (3, 8, 12) and data.classes == ["0", "1", "2"]
    assert data.sets["test"].images.permute(0, 2, 3, 1).tolist() == keras["x_test"].tolist()
    assert data.sets["test"].labels.tolist() == keras["y_test"].tolist()


def test_medmnist_keys_with_a_validation_set(tmp_path):
    arrays = {}
    for part, count in ("train", 6), ("val", 4), ("test", 2):
        arrays[f"{part}_images"] = np.full((count, 5, 7), 200, np.uint8)
        arrays[f"{part}_labels"] = (np.arange(count, dtype=np.uint8) % 2)[:, None]
    np.savez_compressed(tmp_path / "med.npz", **arrays)
    data = ready(tmp_path / "med.npz")
    assert data.image_shape == (1, 5, 7) and data.sets["val"].labels.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("images", "labels", "options", "classes"),
    [
        (lambda x: x / 255, lambda y: y.astype(float), {}, "012"),
        (lambda x: x.astype(np.float32), lambda y: y + 1, {}, "123"),
        (lambda x: x.astype(np.int64), lambda y: np.array(list("abc"))[y], {}, "abc"),
        (lambda x: x.astype(np.uint16) * 257, lambda y: y, {}, "012"),
        (lambda x: x.astype(np.uint16) * 16, lambda y: y, {"white_level": 4080}, "012"),
        (lambda x: np.asfortranarray(x.transpose(0, 3, 1, 2)), lambda y: y, {}, "012"),
    ],
)
def test_other_ways_to_save_the_same_data(tmp_path, keras, images, labels, options, classes):
    other = {name: images(x) if name[0] == "x" else labels(x) for name, x in keras.items()}
    np.savez(tmp_path / "other.npz", **other)
    data = ready(tmp_path / "other.npz", **options)
    assert data.fingerprint() == ready(tmp_path / "keras.npz").fingerprint()
    assert data.classes == list(classes)


def test_the_transformations_are_those_of_the_other_data(tmp_path, data_root):
    options = {"rotation": 40, "shift": 2, "shear": 10, "jitter": 0.2, "transform_test": True}
    digits = MNIST(data_root, **options)
    digits.setup("fit")
    arrays = {f"x_{part}": own.images[:, 0] for part, own in digits.sets.items()}
    arrays |= {f"y_{part}": own.labels for part, own in digits.sets.items()}
    np.savez(tmp_path / "digits.npz", **arrays)
    data = ready(tmp_path / "digits.npz", **options)
    for loader in "train_dataloader", "test_dataloader":
        ours, theirs = (list(getattr(module, loader)()) for module in (data, digits))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks the array y_test"),
        ({"x_test": None, "y_test": None}, "needs the arrays x_test and y_test"),
        ({"x_train": np.zeros((30, 96))}, r"x_train in .* has shape \(30, 96\)"),
        ({"x_train": np.zeros((30, 8, 8, 8))}, "x_train in .* has shape"),
        ({"x_test": np.zeros((0, 8, 12))}, "x_test in .* has shape"),
        ({"x_test": np.zeros((12, 8, 8), np.uint8)}, "x_test in .* Save all alike"),
        ({"x_test": np.full((12, 8, 12), 0.5)}, "x_test in .* Save all alike"),
        ({"x_train": np.full((30, 8, 12), -1.0)}, "x_train in .* has values from -1"),
        ({"x_train": np.full((30, 8, 12), np.nan)}, "x_train in .* has values from nan"),
        ({"x_train": np.full((30, 8, 12), "a")}, "x_train in .* Save the images as numbers"),
        ({"x_train": np.full(30, None)}, "x_train in .* is not a plain array"),
        ({"y_train": np.arange(29)}, "y_train in .* 30 images need one label each"),
        ({"y_train": np.eye(30)[:, :3]}, "y_train in .* one-hot"),
        ({"y_train": np.arange(30) / 2}, "y_train in .* whole numbers"),
        ({"y_train": np.arange(30) - 1}, "y_train in .* whole numbers"),
        ({"y_train": np.zeros(30)}, "y_train in .* has one class"),
        ({"y_test": np.full(12, 7)}, r"y_test in .* missing from training: \[7\]"),
    ],
)
def test_an_error_names_the_array(tmp_path, changes, message):
    with pytest.raises(DataError, match=message):
        Arrays(write_arrays(tmp_path / "bad.npz", **changes))


def test_damaged_files(tmp_path, keras):
    path = tmp_path / "keras.npz"
    whole = path.read_bytes()
    path.write_bytes(whole[:1000] + bytes(256) + whole[1256:])
    with pytest.raises(DataError, match="x_train in .* is damaged"):
        Arrays(path)
    path.write_bytes(whole[:1000])
    with pytest.raises(DataError, match="truncated"):
        Arrays(path)
