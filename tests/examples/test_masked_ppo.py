"""docs/examples/masked_ppo.py."""

import gymnasium as gym
import masked_ppo
import numpy as np
import pytest
from support import make_short_config, read_metrics
from variant_envs import Countdown

import ppo


class InvalidActions(gym.Env):
    """One random action per dimension is invalid, and raises an AssertionError."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.MultiDiscrete([3, 2])

    def action_masks(self):
        first_invalid, second_invalid = self.invalid_actions
        return np.concatenate([np.arange(3) != first_invalid, np.arange(2) != second_invalid])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.invalid_actions = self.np_random.integers([3, 2])
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert (action != self.invalid_actions).all()
        observation, _ = self.reset()
        return observation, 1.0, False, False, {}


def test_invalid_actions_are_never_sampled_and_add_no_entropy():
    fields = make_short_config(ppo, env=InvalidActions, total_timesteps=512, learning_rate=1e-9)

    policy = ppo.train(masked_ppo.Config(**fields))

    env = masked_ppo.ActionMaskWrapper(InvalidActions())
    assert ppo.evaluate(policy, env, 1, max_steps=50, sampled=True) == [50]
    assert read_metrics()[-1]["entropy"] == pytest.approx(np.log(2), abs=0.01)  # 2 valid joint actions


class InvalidMixedActions(InvalidActions):
    action_space = gym.spaces.Tuple([gym.spaces.Box(-1, 1, (2,)), InvalidActions.action_space])

    def step(self, action):
        return super().step(action[1])


def test_masks_only_the_discrete_part_of_a_mixed_action():
    fields = make_short_config(ppo, env=InvalidMixedActions, total_timesteps=256)

    policy = ppo.train(masked_ppo.Config(**fields))

    env = masked_ppo.ActionMaskWrapper(InvalidMixedActions())
    assert ppo.evaluate(policy, env, 1, max_steps=50, sampled=True) == [50]
    continuous_action, _ = policy(env.reset(seed=0)[0])
    assert (np.abs(continuous_action) < 1).all()  # a masked mean would be clipped to -1


@pytest.mark.parametrize(
    "actor_keys, message", [((), "would read the privileged state"), (("policy",), "does not support --actor-keys")]
)
def test_rejects_privileged_observations(actor_keys, message):
    class MaskedCountdown(Countdown):
        def action_masks(self):
            return np.ones(7)

    with pytest.raises(ppo.UsageError, match=message):
        ppo.train(masked_ppo.Config(**make_short_config(ppo, env=MaskedCountdown, actor_keys=actor_keys)))


@pytest.mark.parametrize(
    "mask, message",
    [
        ([1, 1, 1], "must have 5 values of 0 or 1"),
        ([1, 1, 2, 1, 1], "must have 5 values of 0 or 1"),
        ([1, 1, 1, 0, 0], "allows no action"),
    ],
)
def test_rejects_an_invalid_mask(mask, message):
    env = InvalidActions()
    env.action_masks = lambda: np.array(mask)

    with pytest.raises(ValueError, match=message):
        masked_ppo.ActionMaskWrapper(env).reset()
