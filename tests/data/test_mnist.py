import gzip
import hashlib

import pytest
import torch

from prcn.datamodules import MNIST
from prcn.datamodules.reading import download
from tests.fixtures import real_data, write_mnist


def ready(root, **options):
    data = MNIST(root and str(root), **{"url": "unused://"} | options)
    data.prepare_data()
    data.setup("fit")
    return data


def test_real_files_read_byte_for_byte():
    data = ready(real_data("mnist"))
    assert len(data.sets["train"].labels) == 60_000
    header = bytes.fromhex("00000803 00002710 0000001c 0000001c")
    assert (
        hashlib.md5(header + data.sets["test"].images.numpy().tobytes()).hexdigest()
        == "2646ac647ad5339dbf082846283269ea"
    )
    assert [round(float(value), 4) for value in data.normalization()] == [0.1307, 0.3081]


@pytest.mark.parametrize("folder", [".", "MNIST/raw"])
@pytest.mark.parametrize("packed", [True, False])
def test_layouts_are_read_without_writing(tmp_path, monkeypatch, data_root, folder, packed):
    write_mnist(tmp_path / folder, packed=packed)
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setenv("PRCN_DATA", str(tmp_path))
    assert torch.equal(ready(None).sets["train"].images, ready(data_root).sets["train"].images)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_file_that_a_browser_unpacked(tmp_path):
    for path in write_mnist(tmp_path).iterdir():
        path.write_bytes(gzip.decompress(path.read_bytes()))
    assert len(ready(tmp_path).sets["test"].labels) == 37


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("length", [0, 10, 5000])
def test_a_truncated_file_is_named(tmp_path, packed, length):
    (path,) = write_mnist(tmp_path, packed=packed).glob("train-images*")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{path.name} is truncated"):
        ready(tmp_path)


def test_downloads_once(tmp_path, server):
    write_mnist(server.folder)
    for _ in range(2):
        assert len(ready(tmp_path / "new", url=server.url).sets["train"].labels) == 96
    assert len(server.requests) == 4


@pytest.mark.parametrize("path", ["missing", "cut", "stall", "login page"])
def test_a_failed_download_leaves_nothing_and_says_what_to_do(tmp_path, server, monkeypatch, path):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.2)
    for file in write_mnist(server.folder / "login page").iterdir():
        file.write_text("<html>Please log in</html>")
    with pytest.raises(OSError, match=f"Put train-images-idx3-ubyte.gz, .* in {tmp_path / 'new'}"):
        ready(tmp_path / "new", url=f"{server.url}/{path}")
    assert not list((tmp_path / "new").glob("*ubyte*"))


def test_validation_comes_out_of_the_training_set(data_root):
    sets = ready(data_root, val_fraction=0.25).sets
    assert [len(sets[part].labels) for part in ("train", "val", "test")] == [72, 24, 37]
    assert len(torch.cat([sets["train"].images, sets["val"].images]).unique(dim=0)) == 96
