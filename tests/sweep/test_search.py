"""`method: random` and `method: bayes`."""

import statistics
import sys

import pytest

from tests.running import prcn, read_csv, refused
from tests.sweep.helpers import write_sweep

SPACE = {"x": {"min": 0.0, "max": 1.0}, "kind": {"values": [[1], [2]]}, "fixed": {"value": 3}}
each_method = pytest.mark.parametrize("method", ["random", "bayes"])


@pytest.fixture
def search(tmp_path, scripted):
    """Runs a search for x = 0.3, and returns the points that it started."""
    scripted.result = lambda given: {"val_accuracy": 1 - abs(given.get("x", 0) - 0.3)}

    def run(out, method, *flags, parameters=SPACE, **keys):
        scripted.started.clear()
        file = write_sweep(tmp_path, parameters, method=method, **{"run_cap": 8} | keys)
        prcn("sweep", file, f"--out={tmp_path / out}", "--jobs=2", *flags)
        return list(scripted.started)

    return run


@each_method
def test_the_seed_decides_the_points(search, method):
    points = search("a", method)
    assert len({point["x"] for point in points}) == 8
    assert all(point["fixed"] == 3 and point["kind"] in ([1], [2]) for point in points)
    assert search("b", method) == points
    assert search("c", method, "--search_seed=1") != points


@each_method
def test_a_search_that_was_stopped_goes_on_as_if_it_had_not_been(search, scripted, method):
    unbroken = search("a", method, run_cap=10)
    score = scripted.result

    def stop_at_the_eighth(given):
        if len(scripted.started) == 7:
            raise SystemExit(130)
        return score(given)

    scripted.result = stop_at_the_eighth
    with pytest.raises(SystemExit):
        search("b", method, run_cap=10)
    scripted.result = score
    assert search("b", method, run_cap=10) == unbroken[7:]
    assert search("b", method, run_cap=10) == []
    assert len(search("b", method, "--run_cap=12")) == 2


@pytest.mark.parametrize(("goal", "best"), [("maximize", 0.3), ("minimize", 1.0)])
def test_bayes_closes_in_on_the_goal(search, goal, best):
    metric = {"name": "val_accuracy", "goal": goal}
    distance = {}
    for method in "random", "bayes":
        points = search(method, method, run_cap=30, metric=metric)
        distance[method] = statistics.median(abs(point["x"] - best) for point in points[15:])
    assert distance["bayes"] < 0.75 * distance["random"]


def test_bayes_goes_on_past_failures_and_avoids_them(search, scripted):
    scripted.result = lambda given: None if given["x"] > 0.5 else {"val_accuracy": -given["x"]}
    with pytest.raises(SystemExit):
        search("a", "bayes", run_cap=20)
    assert len(scripted.started) == 20
    assert sum(point["x"] > 0.5 for point in scripted.started[10:]) <= 2


def test_bayes_stops_at_once_if_no_run_logs_its_metric(search, scripted):
    with pytest.raises(SystemExit):
        search("a", "bayes", metric={"name": "typo"})
    assert len(scripted.started) == 2


@each_method
def test_a_small_space_is_run_once_over(search, tmp_path, method):
    points = search("a", method, parameters={"n": {"min": 1, "max": 7}}, run_cap=20)
    assert sorted(point["n"] for point in points) == list(range(1, 8))
    assert len(read_csv(tmp_path / "a" / "summary.csv")) == 7


@pytest.mark.parametrize(
    ("package", "flag"), [("optuna", "--jobs=1"), ("submitit", "--launcher=slurm")]
)
def test_a_missing_extra_comes_with_its_install_command(
    tmp_path, capsys, monkeypatch, package, flag
):
    monkeypatch.setitem(sys.modules, package, None)
    file = write_sweep(tmp_path, SPACE, method="random", run_cap=1)
    assert f"pip install {package}" in refused(capsys, "sweep", file, f"--out={tmp_path}", flag)
