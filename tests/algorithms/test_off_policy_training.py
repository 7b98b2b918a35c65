"""Warm-up, update counts and input validation that dqn.py, ddpg.py and sac.py have in common."""

from unittest import mock

import pytest
import torch
from linear_agents import make_agent, make_batch
from support import off_policy_scripts, read_checkpoint, train_short

import sac


@pytest.mark.parametrize("learning_starts", [20, 50])
@pytest.mark.parametrize("script", ["sac", "ddpg"], indirect=True)
def test_policy_and_updates_start_at_learning_starts(script, learning_starts, monkeypatch):
    original_select_action = script.select_action
    is_policy_action = []

    def record_policy_use(policy, *args):
        with mock.patch.object(policy, "act", wraps=policy.act) as act:
            action = original_select_action(policy, *args)
        is_policy_action.append(act.called)
        return action

    monkeypatch.setattr(script, "select_action", record_policy_use)
    train_short(script, num_envs=2, total_timesteps=200, learning_starts=learning_starts, updates_per_step=0.5)
    assert is_policy_action == [step >= learning_starts for step in range(0, 200, 2)]
    optimizer_states = read_checkpoint()["optimizer"]["state"].values()
    assert max(state["step"] for state in optimizer_states) == (198 - learning_starts) / 2


def test_warning_if_num_envs_leaves_no_gradient_step(capsys):
    """Both env steps pass before the first update is due."""
    argv = ["--num-envs", "1600", "--total-timesteps", "3200", "--learning-starts", "1600"]
    sac.main([*argv, "--num-workers", "0", "--eval-episodes", "0", "--run-dir", "run"])
    assert read_checkpoint()["optimizer"]["state"] == {}
    assert "no gradient step" in capsys.readouterr().err


@off_policy_scripts
@pytest.mark.parametrize(
    "overrides, expects_warning",
    [({}, False), ({"learning_starts": 64}, True), ({"updates_per_step": 0.01}, True), ({"num_envs": 64}, True)],
    ids=["updates_run", "learning_starts", "updates_per_step", "num_envs"],
)
def test_warning_if_no_gradient_step_runs(script, overrides, expects_warning, capsys):
    train_short(script, **overrides)
    assert ("no gradient step" in capsys.readouterr().err) == expects_warning


@off_policy_scripts
@pytest.mark.parametrize("column", ["reward", "terminated", "discount"])
def test_update_rejects_broadcastable_shape_mismatch(script, column):
    config = script.Config()
    agent = make_agent(script, config)
    batch = make_batch(script)
    batch[column] = batch[column][:, None]
    with pytest.raises(ValueError, match=rf"shape mismatch.*{column}=\[2, 1\]"):
        script.update(agent, torch.optim.Adam(agent.parameters()), batch, 0, config)
