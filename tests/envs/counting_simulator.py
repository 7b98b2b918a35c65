"""A batched simulator whose observations reveal any transition that crosses a reset."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete


class CountingSimulator:
    """Env i observes (i, episode number, t), and its episodes last lengths[i % len(lengths)] steps.

    Every transition has a reward of 1. Even envs terminate, and odd ones are truncated. It is not a VectorEnv,
    and it overwrites the arrays that it returned.

    final_obs_key: the info key of the whole batch's final observations, with NaN in the other rows; None omits it.
    device: where its tensors are; None for NumPy.
    """

    def __init__(
        self,
        num_envs,
        continuous=False,
        mode="SameStep",
        declared_mode="mode",
        final_obs_key="final_obs",
        device=None,
        lengths=(2, 3, 7),
    ):
        self.num_envs = num_envs
        self.single_observation_space = Box(0, np.inf, (3,))
        self.single_action_space = Box(-1, 1, (2,)) if continuous else Discrete(2)
        self.is_next_step = mode == "NextStep"
        declared_mode = gym.vector.AutoresetMode(mode) if declared_mode == "mode" else declared_mode
        self.metadata = {"autoreset_mode": declared_mode} if declared_mode else {}
        self.final_obs_key = final_obs_key
        self.device = device
        self.lengths = np.resize(lengths, num_envs)
        self.state = np.zeros((num_envs, 3), np.float32)
        self.state[:, 0] = np.arange(num_envs)
        self.needs_reset = np.zeros(num_envs, bool)
        self.is_closed = False

    def convert(self, array):
        return torch.from_numpy(array).to(self.device) if self.device else array

    def restart(self, mask):
        self.state[mask, 1] += 1
        self.state[mask, 2] = 0

    def reset(self, *, seed=None, options=None):
        self.needs_reset[:] = False
        self.restart(~self.needs_reset)
        return self.convert(self.state), {}

    def step(self, action):
        assert isinstance(action, torch.Tensor if self.device else np.ndarray)
        assert action.shape == (self.num_envs, *self.single_action_space.shape)
        self.state[:, 2] += 1
        self.restart(self.needs_reset)
        reward = (~self.needs_reset).astype(np.float32)
        done = self.state[:, 2] == self.lengths
        info = {"t": self.convert(self.state[:, 2].copy())}
        if self.is_next_step:
            self.needs_reset = done
        elif done.any():
            final_observation = self.convert(np.where(done[:, None], self.state, np.nan))
            self.restart(done)
            info = {"t": self.convert(self.state[:, 2].copy()), "final_info": info}
            if self.final_obs_key:
                info[self.final_obs_key] = final_observation
        is_even = self.state[:, 0] % 2 == 0
        return *map(self.convert, [self.state, reward, done & is_even, done & ~is_even]), info

    def close(self):
        self.is_closed = True
