"""Any supported pair of spaces trains and is saved with the run. Other spaces are rejected."""

import gymnasium as gym
import numpy as np
import pytest
import user_envs
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from support import REPORTED, USERS, capture_exit, has_continuous_actions, train_short

import ppo

UNIT_BOX = Box(-1, 1, (1,))


class RandomEnv(gym.Env):
    """Returns random observations, and asserts that each action is like action_space.sample()."""

    def __init__(self, observation_space, action_space, reward=0.0):
        self.observation_space = observation_space
        self.action_space = action_space
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        expected = self.action_space.sample()
        assert self.action_space.contains(action)
        assert (type(action), action.dtype, action.shape) == (type(expected), expected.dtype, expected.shape)
        return self.observation_space.sample(), self.reward, False, False, {}


@pytest.mark.parametrize(
    "observation_space, action_space, reward",
    [
        (Box(0, 1, ()), Box(-3, 5, ()), np.array([1.0])),
        (Box(0, 1, (2, 3), bool), Box(0.1, 0.7, (2, 2), np.float16), 1),
        (Box(-9, 9, (2,), np.int8), Box(-2, 7, (2,), np.int32), np.float32(1)),
        (MultiDiscrete([[2, 3], [4, 5]]), MultiDiscrete([[2, 3], [4, 1]], start=[[-1, 0], [5, 2]]), True),
        (MultiBinary([2, 2]), MultiBinary([2, 3]), np.array([[1]])),
        (Tuple([Discrete(3, start=-1), Dict(a=UNIT_BOX)]), Discrete(1, start=4), 1.0),
        (Dict([("z", Discrete(2)), ("a", UNIT_BOX)]), MultiDiscrete([2, 3], np.uint8), 1.0),
        (Box(0, 1, (16, 16)), Discrete(3, dtype=np.int8), 1.0),
        (Box(-np.inf, np.inf, (20, 36, 1), np.float64), Box(-np.inf, np.inf, (2,)), 1.0),
        (Box(0, 255, (2,), np.uint8), Box(1, 1, (1,)), 1.0),
    ],
    ids=[
        "scalar_box",
        "bool_and_float16",
        "integer_box",
        "multi_discrete",
        "multi_binary",
        "nested",
        "unsorted_dict",
        "int8_discrete",
        "unbounded",
        "zero_width",
    ],
)
def test_spaces_train_evaluate_and_load(observation_space, action_space, reward):
    train_short(ppo, env=lambda: RandomEnv(observation_space, action_space, reward))
    policy = ppo.load("run")
    assert policy.spaces.observation_space == observation_space
    assert policy.spaces.action_space == action_space

    env = RandomEnv(observation_space, action_space, reward)
    env.step(policy(observation_space.sample(), deterministic=False))
    assert ppo.evaluate(policy, env, episodes=1, max_steps=3) == [3]


@pytest.mark.parametrize(
    "script, observation_space, action_space, pattern",
    [
        ("ppo", Sequence(UNIT_BOX), UNIT_BOX, "cannot read the observation, a Sequence"),
        ("ppo", Dict(a=UNIT_BOX, b=Dict(mission=Text(9))), UNIT_BOX, r"observation\['b'\]\['mission'\], a Text"),
        ("ppo", UNIT_BOX, Dict(a=UNIT_BOX, b=Text(9)), "rejects the action space Dict"),
        ("sac", UNIT_BOX, Dict(a=UNIT_BOX), "rejects the action space Dict"),
        ("sac", UNIT_BOX, Box(0, np.inf, (1,)), "ppo.py also .* any Box"),
    ],
    indirect=["script"],
    ids=["sequence_observation", "text_observation", "text_action", "dict_action", "unbounded_action"],
)
def test_unsupported_space_is_rejected(script, observation_space, action_space, pattern):
    with pytest.raises(script.UsageError, match=pattern):
        train_short(script, env=lambda: RandomEnv(observation_space, action_space))


@pytest.mark.parametrize("flag", ["--eval", "--resume"])
def test_saved_run_rejects_changed_action_bounds_or_dict_keys(script, flag, capsys):
    if has_continuous_actions(script):
        env, changed_kwarg, mismatch = f"{USERS}:Aim", "reach=2", "bounds"
    else:
        env, changed_kwarg, mismatch = f"{USERS}:NamedParts", "other=fuel", "keys"
    train_short(script, env=env)
    argv = [flag, "run", "--env", env, "--env-kwargs", changed_kwarg]
    exit_code, stderr = capture_exit(script.main, argv, capsys)
    assert exit_code == 2
    assert mismatch in stderr


def test_envs_with_different_spaces_are_rejected():
    with pytest.raises(ppo.UsageError, match="spaces differ"):
        train_short(ppo, env=lambda env_index: user_envs.Aim(reach=1 + env_index))


def test_spaces_are_read_after_first_reset():
    policy = train_short(ppo, env=f"{REPORTED}:LateChoices")
    assert policy.spaces.choices == [4]
