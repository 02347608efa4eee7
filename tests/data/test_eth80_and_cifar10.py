import pickle
import shutil

import pytest
import torch

from prcn.datamodules import CIFAR10, ETH80
from prcn.datamodules.cifar10 import CLASSES
from tests.fixtures import cifar_files, eth80_files, png, real_data, write_files, write_tar


def sets_of(kind, root, **options):
    data = kind(str(root), **{"url": "unused://"} | options)
    data.prepare_data()
    data.setup("fit")
    return data.sets


def identities(images):
    """Rows of (30·class, object, view), from the fixture's colours."""
    return images.images[:, :, 0, 0]


def test_real_eth80():
    sets = sets_of(ETH80, real_data("eth80-50.tgz"))
    assert sets["train"].images.shape == (2300, 3, 50, 50)
    assert torch.cat([sets["train"].labels, sets["test"].labels]).bincount().tolist() == [410] * 8


def test_eth80_reads_the_same_from_any_nesting(tmp_path, data_root):
    flat = {f"a/b/{name.rpartition('/')[2]}": data for name, data in eth80_files().items()}
    folder = write_files(tmp_path / "unpacked", flat | {"__MACOSX/a/._car1-000-000.png": b"litter"})
    zipped = shutil.make_archive(tmp_path / "views", "zip", folder)
    expected = sets_of(ETH80, data_root, size=2)["test"]
    assert (
        torch.equal(identities(expected)[:, 0], 30 * expected.labels)
        and len(expected.labels) == 980
    )
    for root in folder, zipped:
        assert torch.equal(sets_of(ETH80, root, size=2)["test"].images, expected.images)


@pytest.mark.parametrize(
    ("protocol", "column", "counts"), [("objects", 1, [5, 2, 3]), ("views", 2, [20, 9, 12])]
)
def test_protocols_hold_out_whole_objects_or_views(data_root, protocol, column, counts):
    sets = sets_of(ETH80, data_root, size=1, protocol=protocol, val_fraction=0.3)
    groups = [set(identities(sets[part])[:, column].tolist()) for part in ("train", "val", "test")]
    assert [len(group) for group in groups] == counts and len(set.union(*groups)) == sum(counts)
    assert protocol != "objects" or groups[2] == {8, 9, 10}


def test_the_data_seed_alone_fixes_the_split(data_root):
    first, again, other = (
        identities(sets_of(ETH80, data_root, size=1, seed=seed)["test"]) for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_incomplete_and_truncated_eth80(tmp_path, data_root):
    files = eth80_files()
    del files["eth80-cropped256/cow3/cow3-000-045.png"]
    with pytest.raises(ValueError, match="3,279 of 3,280 views.*cow3 has 40"):
        sets_of(ETH80, write_tar(tmp_path / "short.tgz", files), size=1)
    (tmp_path / "cut.tgz").write_bytes((data_root / "eth80.tgz").read_bytes()[:9000])
    with pytest.raises(ValueError, match="cut.tgz is truncated"):
        sets_of(ETH80, tmp_path / "cut.tgz", size=1)


@pytest.mark.parametrize(
    ("kind", "name", "count"), [(ETH80, "eth80.tgz", 980), (CIFAR10, "cifar-10-python.tar.gz", 10)]
)
def test_download(tmp_path, server, data_root, kind, name, count):
    with pytest.raises(OSError, match="Put .* or point --data.root"):
        sets_of(kind, tmp_path / "new", url=f"{server.url}/{name}")
    shutil.copy(data_root / name, server.folder)
    assert len(sets_of(kind, tmp_path / "new", url=f"{server.url}/{name}")["test"].labels) == count


def test_cifar10_batches_and_class_folders_agree(tmp_path):
    pictures = {
        f"copy/{part}/{name}/0.png": png((20 * label, 0, 0), (32, 32))
        for part in ("train", "test")
        for label, name in enumerate(CLASSES)
    }
    batches = sets_of(CIFAR10, write_files(tmp_path / "batches", cifar_files()))
    assert len(batches["train"].labels) == 50
    for root in (
        write_files(tmp_path / "folders", pictures),
        write_tar(tmp_path / "c.tgz", pictures),
    ):
        test = sets_of(CIFAR10, root)["test"]
        assert torch.equal(test.images, batches["test"].images) and test.labels.tolist() == list(
            range(10)
        )


def test_cifar10_names_missing_batches_and_runs_no_pickled_code(tmp_path):
    folder = write_files(tmp_path, cifar_files()) / "cifar-10-batches-py"
    (folder / "data_batch_2").unlink()
    with pytest.raises(ValueError, match="lacks data_batch_2"):
        sets_of(CIFAR10, tmp_path)
    (folder / "data_batch_2").write_bytes(pickle.dumps(print))
    with pytest.raises(ValueError, match="data_batch_2 .* builtins.print"):
        sets_of(CIFAR10, tmp_path)
