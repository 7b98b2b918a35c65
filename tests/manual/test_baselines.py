"""The stored baseline curves, their recipes, and the tables that report them."""

import importlib
import json
import shlex

import compare
import gymnasium as gym
import numpy as np
import pytest
from support import ROOT

STORED_RUNS = [path.parent for path in sorted(ROOT.glob("docs/baselines/*/*/*/eval.json"))]


@pytest.fixture
def baselines(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/benchmarks")
    env_ids = set(gym.registry)
    yield importlib.import_module("baselines")
    for env_id in gym.registry.keys() - env_ids:  # the benchmarks' envs, which other tests' workers cannot import
        del gym.registry[env_id]


def parse_command(command):
    """The Config that a script's command line gives."""
    program, *arguments = shlex.split(command)
    configs = []
    script = importlib.import_module(program.removesuffix(".py"))
    script.main(arguments, trainer=configs.append)
    script.validate_config(configs[0])
    return configs[0]


def test_every_recipe_parses(baselines):
    for table in baselines.TABLES.values():
        for row_name in table.recipes:
            assert parse_command(table.get_command(row_name)).eval_episodes == 20


def test_streaming_page_has_each_recipe_on_one_line(baselines):
    page = (ROOT / "docs/streaming.md").read_text("utf-8")
    for recipe in baselines.TABLES["streaming"].recipes.values():
        assert f"python {recipe} " in page


def test_stored_runs_have_the_current_hyperparameters():
    """After a default changes, its tables must be measured again."""
    assert STORED_RUNS
    for run_dir in STORED_RUNS:
        stored = json.loads((run_dir / "config.json").read_bytes())
        current = vars(parse_command(stored["command"][0].removeprefix("python ")))
        names = current.keys() & compare.extract_hyperparameters(stored).keys()
        assert {name: stored[name] for name in names} == json.loads(json.dumps({name: current[name] for name in names}))


def test_results_page_reports_the_stored_runs(baselines):
    page = (ROOT / "docs/results.md").read_text("utf-8")
    for row_directory in {run_dir.parent for run_dir in STORED_RUNS}:
        runs = baselines.read_stored_runs(row_directory)
        decimals = baselines.TABLES[row_directory.parent.name].decimals
        assert baselines.format_row(row_directory.name, runs, decimals) in page


def test_compare_reads_every_stored_run():
    runs = compare.read_runs([str(ROOT / "docs/baselines")], None, "step", "episode_return")
    assert len(runs) == len(STORED_RUNS)
    assert all(run.eval_return is not None for run in runs)


def test_downsampling_averages_equal_step_intervals(baselines):
    rows = np.array([[10, 1, 0], [20, 2, 4], [30, 3, 10], [40, 4, 20]], float)
    assert baselines.downsample_curve(rows, point_count=2) == [(20, 2, 2), (40, 4, 15)]


def test_confidence_interval_matches_students_t(baselines):
    assert baselines.format_mean([1000, 2000, 3000]) == "2000 ± 2484"
