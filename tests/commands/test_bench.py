"""The benchmark's checks and records. No test asserts a speed."""

import json

import pytest
import torch

from prcn.bench import contenders, epoch, measure, operation, steps
from prcn.bench.contenders import SHAPES, Shape
from tests.running import prcn, refused

QUICKLY = "--rounds=2", "--no-compile"


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setitem(measure._SHORTEST_SAMPLE, "cpu", 1e-9)


def test_a_users_shape_is_recorded_and_plotted(tmp_path, capsys):
    prcn("bench", "--shape=4,3,4,2,3,7,3", f"--out={tmp_path}", *QUICKLY)
    record = json.loads((tmp_path / "cpu-custom.json").read_text())
    timings = record["results"]["shape"]["4,3,4,2,3,7,3"]["contenders"]
    assert {"plain", "amax", "pooling kernel", "fused", "Conv2d"} <= set(timings)
    assert all(0 < t["ms_q1"] <= t["ms"] <= t["ms_q3"] for t in timings.values())
    assert (tmp_path / "cpu-custom.png").exists() and record["hardware"] in capsys.readouterr().out


def test_the_other_suites(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "wide", Shape(1, 8, 12, 4, 2, 3, 3))
    monkeypatch.setattr(steps, "BATCH", 2)
    monkeypatch.setattr(epoch, "STEPS", 1)
    prcn("bench", "--suite", "steps", "epoch", "scaling", "sweeps", f"--out={tmp_path}", *QUICKLY)
    results = {
        path.stem: json.loads(path.read_text())["results"] for path in tmp_path.glob("*.json")
    }
    assert list(results["cpu-sweeps"]) == ["G", "CMP", "width", "depth"]
    assert list(results["cpu-scaling"]) == ["base", "batch", "pixels", "channels"]
    assert "PRC, plain" in results["cpu-steps"]["ETH-80"] and "fit" in results["cpu-epoch"]


def test_wrong_values_are_not_timed(tmp_path, capsys, monkeypatch):
    right = contenders.fused
    monkeypatch.setattr(contenders, "fused", lambda x, *rest: right(x.detach() + 0 * x, *rest))
    errors = refused(capsys, "bench", "--shape=4,3,4,2,3,7,3", f"--out={tmp_path}", *QUICKLY)
    assert "input gradient of 'fused'" in errors and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("shape", "message"), [("1,2", "--shape takes"), ("1,3,4,5,1,7,3", "pool_size=4 or 6")]
)
def test_bad_shapes(capsys, shape, message):
    assert message in refused(capsys, "bench", f"--shape={shape}")


@pytest.mark.parametrize("name", SHAPES)
def test_eight_times_fewer_bytes_are_saved_for_backward(name):
    problem = operation.Problem(SHAPES[name], torch.device("cpu"))
    plain, fused = (
        measure.saved_bytes(lambda op=op: problem.forward(op))
        for op in (contenders.plain, contenders.fused)
    )
    assert plain >= 8 * fused
