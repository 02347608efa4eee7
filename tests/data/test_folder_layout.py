"""Which folders are splits and which are classes."""

import gzip

import pytest

from prcn.datamodules import ImageFolder
from prcn.datamodules.reading.files import read_files
from prcn.errors import DataError
from tests.fixtures import noise_files, png, write_files, write_tar


def read(root):
    data = ImageFolder(root, size=4)
    data.setup()
    return data, {part: len(images.labels) for part, images in data.sets.items()}


def write_splits(root, *names):
    for count, name in enumerate(names, 2):
        write_files(root, noise_files(range(10 * count, 11 * count), f"{name}/"))
    return root


@pytest.mark.parametrize(
    ("names", "counts"),
    [
        (["seg_train", "seg_test"], {"train": 6, "test": 9}),
        (["seg_train/seg_train", "seg_test/seg_test"], {"train": 6, "test": 9}),
        (["traindata", "testimages"], {"train": 6, "test": 9}),
        (["train", "dev", "test"], {"train": 6, "val": 9, "test": 12}),
        (["Training Set", "TestData", "val2017"], {"train": 6, "test": 9, "val": 12}),
        (["training_set"], {"train": 3, "test": 3}),
    ],
)
def test_the_usual_spellings_of_splits(tmp_path, names, counts):
    data, found = read(write_splits(tmp_path, *names))
    assert (data.classes, found, data.notes()) == (["a", "b", "c"], counts, [])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["seg_train", "training", "test"], "seg_train and .*training are both the train split"),
        (["train", "valid", "dev"], "dev and .*valid are both the val split"),
        (["train", "eval"], "unclear which split .*eval is"),
        (["train", "other"], "train may be the training split, or a class beside other"),
        ([".", "test"], "test looks like a split"),
        (["val", "test"], "looks like a split"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        read(write_splits(tmp_path, *names))


def test_splits_without_class_folders_are_not_classes(tmp_path):
    write_files(
        tmp_path, {f"{name}/{i}.png": png("red") for name in ("train", "test") for i in "12"}
    )
    with pytest.raises(DataError, match="holds only splits"):
        read(tmp_path)


def test_classes_may_have_the_words_of_splits_in_their_names(tmp_path):
    names = ["freight_train", "test tube", "valid"]
    write_files(tmp_path, {f"{name}/{i}.png": png("red") for name in [*names, "bus"] for i in "12"})
    assert read(tmp_path)[0].classes == ["bus", *names]


def test_what_is_passed_over_or_nested_is_noted(tmp_path):
    write_splits(tmp_path, "train", "test", "unlabelled")
    write_files(tmp_path, {"train/a/maps/mask.png": png("white"), "train/loose.png": png("red")})
    unlabelled, nested, loose = read(tmp_path)[0].notes()
    assert "unlabelled is passed over" in unlabelled and "1 images in" in loose
    assert "1 of the 7 images" in nested and str(tmp_path / "train/a/maps") in nested


@pytest.mark.parametrize(("link", "target"), [("a/up", ".."), ("a/here", "."), ("all", ".")])
def test_a_link_that_loops_adds_nothing(tmp_path, link, target):
    before = read(write_files(tmp_path, noise_files(range(5))))[0].fingerprint()
    (tmp_path / link).symlink_to(target)
    assert read(tmp_path)[0].fingerprint() == before


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("d", "gone", "d is a link to gone, which leads nowhere"),
        ("d", "d", "d is a link to d, which leads nowhere"),
        ("a/more", "gone", "more is a link to gone"),
        ("a/more", "../b", "in both"),
        ("d", "a", "in both"),
    ],
)
def test_a_link_that_dangles_or_doubles_is_named(tmp_path, link, target, message):
    (write_files(tmp_path, noise_files(range(5))) / link).symlink_to(target)
    with pytest.raises(DataError, match=message):
        read(tmp_path)


def test_a_linked_class_is_read(tmp_path):
    write_files(tmp_path, noise_files(range(5), "root/") | {"far/1.png": png("red")})
    (tmp_path / "root" / "d").symlink_to(tmp_path / "far")
    assert read(tmp_path / "root")[0].classes == ["a", "b", "c", "d"]


def test_an_archive_with_changed_bytes_is_refused(tmp_path):
    archive = write_tar(tmp_path / "data.tgz", {"batch": b"a" * 1000})
    stored = gzip.compress(gzip.decompress(archive.read_bytes()), compresslevel=0)
    archive.write_bytes(stored.replace(b"a" * 100, b"b" * 100, 1))
    with pytest.raises(DataError, match="CRC"):
        list(read_files(archive, lambda _: True))


@pytest.mark.parametrize("other", ["test_old", "training", "eval"])
def test_the_exact_name_wins_with_a_note(tmp_path, other):
    data, _ = read(write_splits(tmp_path, "train", "test", other))
    assert [f"{other} is passed over" in note for note in data.notes()] == [True]
