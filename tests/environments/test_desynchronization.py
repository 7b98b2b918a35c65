"""PPO and A2C spread envs whose episodes have one fixed length over the phases of an episode."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import on_policy_scripts, read_metrics

EPISODE_LENGTH = 40
NUM_ENVS = 4

pytestmark = on_policy_scripts


class StepCounter(gym.Env):
    """The observation is the step within the episode, and each step has reward 1."""

    observation_space = gym.spaces.Box(0, EPISODE_LENGTH, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.step_count += 1
        return np.float32([self.step_count]), 1.0, False, self.step_count == EPISODE_LENGTH, {}


def collect_training_rollouts(script, **fields):
    """Train, and return the rollouts that were learned from, concatenated to [steps, envs, ...]."""
    rollouts = []

    def record_rollout(run, rollout):
        rollouts.append(rollout)
        return script.judge_rollout(rollout, run.agent, run.policy, run.config)

    config_class = type("Config", (script.Config,), {"batch_fn": staticmethod(record_rollout)})
    defaults = dict(env=StepCounter, num_envs=NUM_ENVS, num_steps=16, total_timesteps=640, num_workers=0)
    defaults |= dict(norm_reward=False, log_interval=64, eval_episodes=0, run_dir="run")
    script.train(config_class(**defaults | fields))
    return {name: torch.cat([rollout[name] for rollout in rollouts]) for name in rollouts[0]}


@pytest.mark.parametrize("num_workers", [0, 2])
def test_phases_become_evenly_spaced_and_no_episode_is_shortened(script, num_workers):
    rollout = collect_training_rollouts(script, num_workers=num_workers)
    phases = rollout["observation"][-1].flatten().sort().values
    assert phases.diff().tolist() == [EPISODE_LENGTH / NUM_ENVS] * (NUM_ENVS - 1)
    assert (rollout["next_observation"] == rollout["observation"] + 1).all()
    assert (rollout["reward"] == 1).all()
    assert (rollout["next_observation"][rollout["truncated"]] == EPISODE_LENGTH).all()
    rows = [row for row in read_metrics() if row.get("episode_return")]
    assert {(row["episode_return"], row["episode_length"]) for row in rows} == {(EPISODE_LENGTH, EPISODE_LENGTH)}


@pytest.mark.parametrize("fields", [{"total_timesteps": 320}, {"num_steps": 20}], ids=["short_run", "long_rollout"])
def test_no_extra_step_is_taken_if_it_is_costly_or_needless(script, fields):
    phases = collect_training_rollouts(script, **fields)["observation"].squeeze(-1)
    assert (phases == torch.arange(len(phases))[:, None] % EPISODE_LENGTH).all()
