"""Reward normalization makes training invariant to the scale of an env's rewards."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import on_policy_scripts, read_checkpoint, read_metrics, train_short

import sac


class ScaledReward(gym.Wrapper):
    """Multiplies rewards by `reward_scale`, and zeroes the first `zero_reward_steps` of them."""

    def __init__(self, env, reward_scale, zero_reward_steps):
        super().__init__(env)
        self.reward_scale = reward_scale
        self.zero_reward_steps = zero_reward_steps
        self.step_count = 0

    def step(self, action):
        observation, reward, *remainder = self.env.step(action)
        self.step_count += 1
        scale = self.reward_scale if self.step_count > self.zero_reward_steps else 0
        return observation, scale * float(reward), *remainder


def train_with_reward_scale(script, reward_scale, zero_reward_steps):
    """Return the agent's weights, and the last episode return in unscaled units."""

    def make_env():
        return ScaledReward(gym.make(script.Config.env, max_episode_steps=7), reward_scale, zero_reward_steps)

    run_dir = f"run-{reward_scale}"
    train_short(script, env=make_env, total_timesteps=128, run_dir=run_dir)
    return read_checkpoint(run_dir)["agent"], read_metrics(run_dir)[-1]["episode_return"] / reward_scale


@pytest.mark.parametrize("zero_reward_steps", [0, 30], ids=["dense", "delayed"])
def test_weights_are_invariant_to_reward_scale(script, zero_reward_steps):
    expected = train_with_reward_scale(script, 1, zero_reward_steps)
    for reward_scale in 1e-4, 1e6:
        actual = train_with_reward_scale(script, reward_scale, zero_reward_steps)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@on_policy_scripts
@pytest.mark.parametrize("boundary", ["terminated", "truncated"])
def test_on_policy_scale_is_std_of_discounted_returns_within_episodes(script, boundary):
    normalizer = script.RewardNormalizer(script.Config(num_envs=1, gamma=0.5))
    rollout = {
        "reward": torch.tensor([[2.0], [2.0], [4.0]]),
        "terminated": torch.zeros(3, 1, dtype=torch.bool),
        "truncated": torch.zeros(3, 1, dtype=torch.bool),
    }
    rollout[boundary][1] = True
    discounted_returns = [2, 0.5 * 2 + 2, 4]
    torch.testing.assert_close(normalizer(rollout), rollout["reward"] / np.std(discounted_returns))


@on_policy_scripts
@pytest.mark.parametrize("reward", [-0.3, 0.0, 1e6])
def test_on_policy_constant_reward_is_normalized_to_its_sign(script, reward):
    normalizer = script.RewardNormalizer(script.Config(num_envs=3))
    rollout = {
        "reward": torch.full((7, 3), reward),
        "terminated": torch.ones(7, 3, dtype=torch.bool),
        "truncated": torch.zeros(7, 3, dtype=torch.bool),
    }
    assert normalizer(rollout).numpy() == pytest.approx(np.sign(reward))


@pytest.mark.parametrize("num_envs", [1, 2])
@pytest.mark.parametrize(
    "returns, expected_scale",
    [([30, -30], 3), ([0] * 9999 + [500], 5)],
    ids=["tenth_of_rms_return", "hundredth_of_largest_return"],
)
def test_off_policy_scale(returns, expected_scale, num_envs):
    normalizer = sac.RewardNormalizer()
    for step_returns in torch.tensor(returns, dtype=torch.float64).split(num_envs):
        normalizer.update(step_returns)
    assert normalizer.scale == expected_scale


def test_off_policy_zero_rewards_are_normalized_to_zero():
    normalizer = sac.RewardNormalizer()
    normalizer.update(torch.zeros(2, dtype=torch.float64))
    assert torch.zeros(()) / normalizer.scale == 0
