"""With --actor-keys, only the critic reads the other keys of a Dict."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from support import has_continuous_actions, read_metrics, resume_run, train_and_evaluate, train_short
from vector_envs import TorchTracking

import ppo


class HiddenBonus(gym.Env):
    """One step. The reward is 1 for matching the sign under "policy", plus a bonus that only "critic" shows."""

    def __init__(self, continuous=False):
        self.observation_space = Dict(critic=Box(-5, 5, (1,)), policy=Box(-1, 1, (1,)))
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        sign, bonus = self.np_random.choice(np.float32([-1, 1]), (2, 1))
        self.observation = {"critic": 2 * bonus, "policy": sign}
        return self.observation, {}

    def step(self, action):
        is_match = np.all((action > 0) == (self.observation["policy"] > 0))
        return self.observation_space.sample(), is_match + self.observation["critic"].item(), True, False, {}


def test_policy_ignores_and_does_not_need_privileged_keys(script):
    env_kwargs = {"continuous": has_continuous_actions(script)}
    train_short(script, env=HiddenBonus, env_kwargs=env_kwargs, actor_keys=["policy"])
    resume_run(script, env=HiddenBonus, total_timesteps=96)
    env = gym.wrappers.FilterObservation(HiddenBonus(**env_kwargs), ["policy"])
    policy = script.load("run", env)
    sign = np.ones(1, np.float32)
    assert policy({"policy": sign}) == policy({"policy": sign, "critic": sign * np.nan})
    assert script.evaluate(policy, env) == script.evaluate(policy, HiddenBonus(**env_kwargs))


@pytest.mark.parametrize("script", ["ppo", "a2c_multiprocess", "ddpg", "sac"], indirect=True)
def test_critic_explains_a_reward_that_only_it_can_see(script):
    """Without the bonus in its input, a critic could explain at most 6% of the reward's variance."""
    is_off_policy = has_continuous_actions(script)
    fields = dict(env=HiddenBonus, env_kwargs={"continuous": is_off_policy}, actor_keys=["policy"], norm_reward=False)
    if is_off_policy:
        train_and_evaluate(script, total_timesteps=700, updates_per_step=1, hidden=(32,), anneal_lr=False, **fields)
        assert read_metrics()[-1]["critic_loss"] < 1
    else:
        train_and_evaluate(script, total_timesteps=2048, num_envs=4, num_steps=16, **fields)
        assert read_metrics()[-1]["explained_variance"] > 0.8


@pytest.mark.parametrize("fields", [dict(env=HiddenBonus), dict(env=TorchTracking, env_kwargs={"privileged": True})])
def test_critic_key_without_actor_keys_is_rejected(fields, tmp_path):
    with pytest.raises(ppo.UsageError, match="as in --actor-keys policy$"):
        train_short(ppo, **fields)
    assert list(tmp_path.iterdir()) == []


def test_naming_every_key_gives_the_actor_all_of_them():
    policy = train_short(ppo, env=HiddenBonus, actor_keys=["policy", "critic"])
    assert policy.actor.encoder.size == 2


@pytest.mark.parametrize("env", [HiddenBonus, "CartPole-v1"])
def test_unknown_key_is_rejected(env):
    with pytest.raises(ppo.UsageError, match="Dict keys are"):
        train_short(ppo, env=env, actor_keys=["actor"])


def test_actor_that_bypasses_the_encoder_is_rejected(monkeypatch):
    class LeakingActor(ppo.Actor):
        def act(self, observation, deterministic):
            return torch.tanh(observation.sum(1, keepdim=True))

    monkeypatch.setattr(ppo.Config, "actor_class", LeakingActor)
    with pytest.raises(ppo.UsageError, match="reads keys outside --actor-keys"):
        train_short(ppo, env=HiddenBonus, env_kwargs={"continuous": True}, actor_keys=["policy"])
