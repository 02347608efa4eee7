import pytest
import torch
from torch import nn

from prcn.commands.inspect import measure
from prcn.lightning_modules import Classifier
from prcn.ops import PRCConv2d
from tests.running import last, prcn, read_csv, result_of, small_fit


def test_inspect_writes_pictures_and_their_numbers(tmp_path, data_root):
    for name in "prc", "convnet":
        flags = (
            f"--config=mnist/{name}",
            "--data.transform_test=false",
            f"--run_dir={tmp_path / name}",
        )
        prcn(*small_fit(data_root, 3), *flags)
    out = tmp_path / "out"
    prcn("inspect", last(tmp_path / "prc"), last(tmp_path / "convnet"), f"--out={out}", "--units=3")
    pictures = {path.relative_to(out).with_suffix("").as_posix() for path in out.rglob("*.png")}
    assert pictures == {
        "accuracy",
        "invariance",
        "1-prc/connectome",
        "1-prc/filters-1",
        "1-prc/filters-2",
    }

    curves = {
        (r["model"], r["transformation"], float(r["amount"])): r
        for r in read_csv(out / "accuracy.csv")
    }
    for name in "prc", "convnet":
        assert (
            float(curves[name, "shift", 0]["accuracy"])
            == result_of(tmp_path / name)["test_accuracy"]
        )
    assert [curves["prc", "rotation", degrees]["trained"] for degrees in (30, 45)] == [
        "True",
        "False",
    ]
    assert len(read_csv(out / "invariance.csv")) == 3 * 2 * 2
    assert len(read_csv(out / "connectome.csv")) == 36 + 576


def test_variances_match_their_definition():
    features, variances = torch.randn(6, 7, 5) * torch.rand(6, 1, 5) + 100, measure.Variances()
    for image in features:
        variances.add(image)
    within, between = (features.var(dim, correction=0).mean().item() for dim in (1, 0))
    assert list(variances.summary().values()) == pytest.approx(
        [within, between, within / between], rel=1e-4
    )


@torch.no_grad()
def test_a_pool_of_turned_filters_is_invariant_and_the_matching_one_wins():
    layer = PRCConv2d(1, 1, 5, bias=False, G=4, CMP=4)
    pattern = torch.randn(1, 5, 5)
    layer.weight.copy_(torch.stack([pattern.rot90(turns, (1, 2)) for turns in range(4)]))
    images = pattern + 0.3 * torch.randn(40, 1, 5, 5)
    trained = {"rotation": 270, "shift": 0, "scale": 0}  # seven levels, a quarter turn apart
    subject = measure.Subject("turned", Classifier(nn.Sequential(layer)), images, None, trained)
    before, after = (row["ratio"] for row in measure.invariance(subject, 40)[:2])
    assert before > 1 and after < 1e-6
    assert {row["map"]: row["win_share"] for row in measure.wiring(subject, 40)} == {
        0: 1,
        1: 0,
        2: 0,
        3: 0,
    }
