"""Envs for the tests of the examples: privileged observations, mixed actions, and a next-step simulator."""

from functools import partial

import gymnasium as gym
import numpy as np

CONTINUOUS_ACTIONS = gym.spaces.Box(-1, 1, (1,))
DISCRETE_ACTIONS = gym.spaces.Discrete(2)
MIXED_ACTIONS = gym.spaces.Dict(
    arm=gym.spaces.Tuple([gym.spaces.Box(2, 5, (2,)), gym.spaces.MultiBinary(2)]),
    gear=gym.spaces.Discrete(3, start=-1),
)
# Features of Countdown's encoded observation.
IS_FINAL = 1
STEP_COUNT = 2


class Countdown(gym.Env):
    """Terminates after episode_length steps with a reward of -1 each. The observation marks the terminal state."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, episode_length=3, action_space=MIXED_ACTIONS, privileged=True, render_mode=None):
        subspaces = [("critic", gym.spaces.Box(0, 1, (1,))), ("policy", gym.spaces.Box(0, 100, (3,)))]
        self.observation_space = gym.spaces.Dict(subspaces if privileged else subspaces[1:])
        self.action_space = action_space
        self.episode_length = episode_length
        self.render_mode = render_mode

    def get_observation(self):
        critic_noise, policy_noise = self.np_random.random(2)
        policy = [self.step_count == self.episode_length, self.step_count, policy_noise]
        values = {"critic": [critic_noise], "policy": policy}
        return {key: np.array(values[key], np.float32) for key in self.observation_space}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        assert action in self.action_space
        self.step_count += 1
        return self.get_observation(), -1.0, self.step_count == self.episode_length, False, {"cost": self.step_count}

    def render(self):
        return np.full((4, 4, 3), 50 * self.step_count, np.uint8)


def make_unprivileged_env(render_mode=None):
    return Countdown(privileged=False, render_mode=render_mode)


def make_simulator(num_envs, action_space=MIXED_ACTIONS, min_length=3):
    """Env i has episodes of min_length + i steps, so the envs take their reset steps at different times."""
    env_fns = [partial(Countdown, min_length + index, action_space) for index in range(num_envs)]
    return gym.vector.SyncVectorEnv(env_fns, autoreset_mode=gym.vector.AutoresetMode.NEXT_STEP)
