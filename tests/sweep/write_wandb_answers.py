"""Writes wandb_answers.json: what W&B's own library makes of some parameters.

It pins numpy, so run this in an environment of its own, after `pip install sweeps==0.3.0`.
"""

import json
from pathlib import Path

import numpy as np
from sweeps.grid_search import grid_search_next_runs
from sweeps.params import HyperParameter

SHARES = [0.001, 0.13, 0.38, 0.61, 0.87, 0.999]
DISTRIBUTIONS = [
    {"min": -2, "max": 5},
    {"min": 0.1, "max": 0.9},
    {"min": 0, "max": 0.5},
    {"values": ["a", "b", "c", "d"], "probabilities": [0.2, 0, 0.5, 0.3]},
    {"distribution": "int_uniform", "min": 1, "max": 3},
    {"distribution": "uniform", "min": 1, "max": 3},
    {"distribution": "q_uniform", "min": 10, "max": 100, "q": 30},
    {"distribution": "q_uniform", "min": 0, "max": 1, "q": 0.25},
    {"distribution": "q_uniform", "min": 0, "max": 9},
    {"distribution": "log_uniform", "min": -9, "max": -2},
    {"distribution": "log_uniform_values", "min": 1e-4, "max": 0.1},
    {"distribution": "q_log_uniform", "min": 2, "max": 5, "q": 4},
    {"distribution": "q_log_uniform_values", "min": 8, "max": 256, "q": 8},
    {"distribution": "inv_log_uniform", "min": 1, "max": 4},
    {"distribution": "inv_log_uniform_values", "min": 0.01, "max": 0.5},
    {"distribution": "normal"},
    {"distribution": "normal", "mu": 3, "sigma": 0.5},
    {"distribution": "q_normal", "mu": 20, "sigma": 6, "q": 2},
    {"distribution": "log_normal", "mu": -3, "sigma": 0.7},
    {"distribution": "q_log_normal", "mu": 3, "sigma": 0.7, "q": 0.5},
    {"distribution": "beta", "a": 2, "b": 5},
    {"distribution": "q_beta", "a": 2, "b": 5, "q": 0.1},
]
GRIDS = [
    {"a": {"distribution": "q_uniform", "min": 10, "max": 100, "q": 30}},
    {"a": {"distribution": "q_uniform", "min": 0.1, "max": 0.5, "q": 0.1}},
    {"a": {"distribution": "q_uniform", "min": 1, "max": 4}},
    {"b": {"min": 1, "max": 3}, "a": {"values": [True, None, "x y"]}, "c": {"value": [1, 2]}},
    {"a": {"values": [1, 2, 1]}, "b": {"values": [{"x": 1}, {"x": 2, "y": None}]}},
    {
        "z": {"values": [0, 1]},
        "m": {"parameters": {"k": {"value": 5}, "b": {"parameters": {"g": {"values": [3, 4]}}}}},
        "a.b": {"distribution": "categorical", "values": [0.5, 1e-05]},
    },
]


def quantiles(keys):
    return [np.asarray(HyperParameter("x", keys).ppf(share)).item() for share in SHARES]


def points(parameters):
    runs = grid_search_next_runs([], {"method": "grid", "parameters": parameters}, n=100)
    return [{name: run.config[name]["value"] for name in run.config} for run in runs if run]


if __name__ == "__main__":
    rows = [{"keys": k, "shares": SHARES, "values": quantiles(k)} for k in DISTRIBUTIONS]
    rows += [{"parameters": grid, "points": points(grid)} for grid in GRIDS]
    text = "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"
    Path(__file__).with_name("wandb_answers.json").write_text(text)
