"""A copy of a script with a changed train(): new metrics, saved components, info keys or name."""

import math
import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from script_edits import add_metrics
from support import (
    are_tensors_equal,
    capture_exit,
    import_edited_copy,
    make_argv,
    make_short_config,
    read_checkpoint,
    read_json,
    read_metrics,
    resume_run,
    train_short,
)


def test_added_metrics_of_any_numeric_type_are_logged_as_their_mean(script):
    metrics = "dict(flag=True, array=np.arange(3), mask=torch.ones(2).bool(), empty=np.empty(0), missing=math.nan)"
    train_short(import_edited_copy(script, add_metrics(script, metrics)))

    row = read_metrics()[-1]
    assert row["flag"] == row["array"] == row["mask"] == 1
    assert math.isnan(row["empty"])
    assert math.isnan(row["missing"])


def test_nan_in_an_added_loss_stops_the_run(script):
    edited = import_edited_copy(script, add_metrics(script, "dict(auxiliary_loss=math.nan)"))
    with pytest.raises(edited.DivergenceError, match="auxiliary_loss"):
        train_short(edited)


class StateHolder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_added_component_with_numpy_arrays_is_saved_and_restored(script):
    edited = import_edited_copy(script, ("optimizer=optimizer, ", "optimizer=optimizer, counts=COUNTS, "))
    state = {"visits": np.arange(6, dtype=np.uint16).reshape(2, 3).T, "flags": [np.array([True, False])]}
    edited.COUNTS = StateHolder(state)
    train_short(edited)

    edited.COUNTS = StateHolder(None)
    resume_run(edited, total_timesteps=80)

    np.testing.assert_equal(edited.COUNTS.state, state)
    assert edited.COUNTS.state["visits"].dtype == np.uint16


class CostAtSecondStep(gym.Wrapper):
    def step(self, action):
        *transition, _ = super().step(action)
        is_second_step = self.get_wrapper_attr("_elapsed_steps") == 2
        return *transition, {"cost": 7} if is_second_step else {}


def test_requested_info_key_is_nan_on_steps_without_it(script, capsys):
    def make_env():
        return CostAtSecondStep(gym.make(script.Config.env))

    config = script.Config(**make_short_config(script, env=make_env, num_envs=1))
    with script.open_run(config, ["cost", "typo"], device=torch.device("cpu")) as run:
        run.start(script.Agent(run.envs.spaces, config))
        costs = [run.envs.step(torch.zeros(1, 1, dtype=torch.int64)).info["cost"][0] for _ in range(2)]

    np.testing.assert_equal(costs, [np.nan, 7])
    assert re.findall(r"info\['(\w+)'\]", capsys.readouterr().err) == ["typo"]


def test_renamed_copy_trains_identically_and_only_it_opens_its_runs(script, capsys):
    edited = import_edited_copy(script, (f'SCRIPT = "{script.SCRIPT}"', 'SCRIPT = "mine"'))
    edited.main(make_argv(script))
    train_short(script, run_dir="stock")

    stock = read_checkpoint("stock")
    assert read_json("config.json")["script"] == "mine"
    assert are_tensors_equal(read_checkpoint()["agent"], stock["agent"])
    assert are_tensors_equal(edited.load("run").actor.state_dict(), stock["actor"])
    code, stderr = capture_exit(script.main, ["--eval", "run"], capsys)
    assert code == 2
    assert "saved by mine.py" in stderr
