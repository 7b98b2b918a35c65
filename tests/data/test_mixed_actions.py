"""PPO and A2C take a Dict or Tuple of action spaces."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from support import make_spaces, off_policy_scripts, on_policy_scripts, train_and_evaluate, train_short
from torch.distributions import Categorical, Normal

import ppo

MIXED_SPACE = Dict(
    aim=Box(0, 10, (2,)),
    buttons=Tuple([MultiBinary(2), Box(-3, -1, (), np.float64), MultiDiscrete([2, 5], start=[0, 10])]),
    weapon=Discrete(3, start=-1),
)


class Target(gym.Env):
    """One step. Each component that matches the observed sign gives a reward of up to 1. Optimal: 3."""

    def __init__(self):
        self.observation_space = Box(-1, 1, (1,))
        self.action_space = MIXED_SPACE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.sign]), {}

    def step(self, action):
        assert action in self.action_space
        reward = 1 - abs(action["aim"][1] - 5 - 2 * self.sign) / 2
        reward += float(action["weapon"] == self.sign) + float(action["buttons"][2][1] == 12 + self.sign)
        return np.zeros(1, np.float32), reward, True, False, {}


def test_each_component_is_decoded_to_its_own_bounds_and_type():
    spaces = make_spaces(ppo, Box(0, 1), MIXED_SPACE)
    assert (spaces.choices, spaces.continuous_size) == ([2, 2, 2, 5, 3], 3)
    [action] = spaces.decode(np.float32([[1, 0, 1, 4, 0, -0.5, 7, 0]]))
    expected = dict(
        aim=np.float32([2.5, 10]),
        buttons=(np.int8([1, 0]), np.array(-2.0), np.int64([1, 14])),
        weapon=np.int64(-1),
    )
    assert repr(action) == repr(expected)


@pytest.mark.parametrize("space", [MIXED_SPACE, Tuple([Discrete(2), Discrete(4)]), Dict(a=Box(0, 1), b=Box(2, 3))])
def test_sampled_actions_are_in_the_space_in_numpy_and_torch(space):
    spaces = make_spaces(ppo, Box(0, 1), space)
    actions = ppo.Actor(spaces, ppo.Config()).act(torch.rand(50, 1), deterministic=False).detach()
    assert all(action in space for action in spaces.decode(actions.numpy()))
    assert spaces.decode_batch(actions.numpy()) in gym.vector.utils.batch_space(space, 50)
    for tensor, array in zip(spaces.decode_leaves(actions), spaces.decode_leaves(actions.numpy()), strict=True):
        torch.testing.assert_close(tensor, torch.from_numpy(array))


@on_policy_scripts
def test_log_probability_and_entropy_are_sums_over_the_components(script):
    distribution = script.MixedDistribution([3], 2, std=0.7)
    output = torch.randn(6, 5)
    action = distribution.sample(output, deterministic=False)
    categorical, normal = Categorical(logits=output[:, :3]), Normal(output[:, 3:], 0.7)
    log_prob = categorical.log_prob(action[:, 0]) + normal.log_prob(action[:, 1:]).sum(1)
    entropy = categorical.entropy() + normal.entropy().sum(1)
    torch.testing.assert_close(distribution(output, action), (log_prob, entropy))


@on_policy_scripts
def test_mixed_actions_are_learned_and_saved(script):
    assert train_and_evaluate(script, env=Target, total_timesteps=4096, num_envs=4, num_steps=16) > 2.7
    assert script.load("run")(np.ones(1, np.float32))["weapon"] == 1


def test_mixed_actions_reach_a_batched_simulator(device):
    def make_simulator(num_envs):
        return gym.vector.SyncVectorEnv([Target] * num_envs)

    policy = train_short(ppo, env=make_simulator, device=device)
    assert policy(np.ones(1, np.float32)) in MIXED_SPACE


@off_policy_scripts
def test_off_policy_scripts_name_the_script_that_takes_mixed_actions(script):
    with pytest.raises(script.UsageError, match="ppo.py"):
        train_short(script, env=Target)
