import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import prcn as package
from prcn.runs.tables import write_csv
from tests.fixtures import PICTURE_COLOURS, png, write_files
from tests.running import last, prcn, read_csv, refused, small_fit, tiny_fit


def test_predict_labels_a_folder_as_python_does(tmp_path, picture_checkpoint, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"=1+1.png": png((210, 9, 9), (50, 20)), 'deep/é, "x".PNG': png((9, 210, 9))}
    write_files(tmp_path, files | {"._hidden.png": b"litter", "notes.txt": b""})
    prcn("predict", f"--ckpt_path={picture_checkpoint}", "--input=.", "--output=out/labels.csv")
    rows = read_csv(tmp_path / "out" / "labels.csv")
    assert list(rows[0]) == ["path", "label", "confidence"]
    assert [(row["path"], row["label"]) for row in rows] == [
        ("'=1+1.png", "'=rouge é"),
        ('deep/é, "x".PNG', "green"),
    ]

    model = package.load(picture_checkpoint)
    assert model.classes == list(PICTURE_COLOURS) and model.image_shape == (3, 16, 16)
    confidences = model(package.preprocess(model, files)).softmax(1).amax(1).tolist()
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidences, abs=1e-4)


def test_predict_names_a_bad_image_and_keeps_the_rest(tmp_path, picture_checkpoint, capsys):
    write_files(tmp_path, {"bad.jpg": b"text", "good.png": png("blue")})
    command = "predict", f"--ckpt_path={picture_checkpoint}", f"--output={tmp_path / 'out.csv'}"
    assert "bad.jpg cannot be read" in refused(capsys, *command, f"--input={tmp_path}")
    assert [row["label"] for row in read_csv(tmp_path / "out.csv")] == ["blue sky"]
    assert "no images" in refused(capsys, *command, f"--input={tmp_path / 'missing'}")


def test_predict_never_names_a_spare_output(tmp_path, pictures):
    prcn(*tiny_fit(pictures, tmp_path, "--model.backbone.num_classes=5", epochs=1))
    checkpoint = torch.load(last(tmp_path))
    checkpoint["state_dict"]["backbone.layers.5.bias"][[1, 4]] = torch.tensor([50.0, 100.0])
    torch.save(checkpoint, last(tmp_path))
    output = tmp_path / "labels.csv"
    prcn("predict", f"--ckpt_path={last(tmp_path)}", f"--input={pictures}", f"--output={output}")
    assert {row["label"] for row in read_csv(output)} == {"blue sky"}


@pytest.mark.parametrize("text", ["=1", "+1", "-1", "@SUM(1)", " =1", "\t1"])
def test_text_that_a_spreadsheet_would_run_stays_text(tmp_path, text):
    write_csv(tmp_path / "table.csv", [{"name": text, "number": -1}])
    assert read_csv(tmp_path / "table.csv") == [{"name": f"'{text}", "number": "-1"}]


def test_data_with_other_classes_is_refused(tmp_path, picture_checkpoint, capsys):
    write_files(tmp_path, {f"{name}/{i}.png": png("red") for name in "abc" for i in range(3)})
    errors = refused(capsys, "test", f"--ckpt_path={picture_checkpoint}", f"--data.root={tmp_path}")
    assert "trained on the classes" in errors


STRANGER = """
import json, sys, numpy, onnx, onnxruntime, torch
images, expected = numpy.load("images.npy"), numpy.load("logits.npy")
assert {node.domain for node in onnx.load("model.onnx").graph.node} == {""}
session = onnxruntime.InferenceSession("model.onnx")
program = torch.export.load("model.pt2").module()
for count in 1, 5:
    for logits in (
        session.run(["logits"], {"images": images[:count]})[0],
        program(torch.from_numpy(images[:count])).detach().numpy(),
    ):
        numpy.testing.assert_allclose(logits, expected[:count], rtol=1e-4, atol=1e-4)
assert not {"prcn", "ops", "lightning_modules"} & set(sys.modules)
print(session.get_modelmeta().custom_metadata_map["classes"])
"""


@pytest.mark.parametrize("network", ["pictures", "digits"])
def test_exports_give_the_same_logits_without_this_project(
    tmp_path, picture_checkpoint, data_root, network
):
    checkpoint = picture_checkpoint
    if network == "digits":
        prcn(*small_fit(data_root, 1), f"--run_dir={tmp_path / 'run'}")
        checkpoint = last(tmp_path / "run")
    model = package.load(checkpoint)
    images = torch.rand(5, *model.image_shape)
    np.save(tmp_path / "images.npy", images.numpy())
    np.save(tmp_path / "logits.npy", model(images).detach().numpy())
    for name in "model.onnx", "model.pt2":
        prcn("export", checkpoint, f"--output={tmp_path / name}")
    process = subprocess.run(
        [sys.executable, "-I", "-c", STRANGER], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == model.classes


def test_export_refuses_other_formats(picture_checkpoint, capsys):
    assert ".onnx or .pt2" in refused(
        capsys, "export", picture_checkpoint, f"--output={picture_checkpoint}"
    )
