"""ddpg.py's DDPG and TD3 updates and exploration noise, against closed-form values."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from linear_agents import make_batch, make_linear_actor_critic
from support import make_spaces, train_short
from torch import tensor
from torch.testing import assert_close

import ddpg


def test_ddpg_update():
    config = ddpg.Config(hidden=(), gamma=0.5, tau=0.25)
    agent, optimizer = make_linear_actor_critic(ddpg, config)
    metrics = ddpg.update(agent, optimizer, make_batch(ddpg), 1, config)

    assert metrics["critic_loss"].item() == 2.5**2 / 2  # Q = [0.5, 2] and y = [1 + 0.5 * 4, 2]
    critic_weight = tensor([0, 1.125, 2])  # after the critic's step; the actor's must not change it
    actor_bias = 0.1 * critic_weight[1:]  # lr * dQ/da
    assert_close(agent.critics.body[0].weight.flatten(), critic_weight)
    assert_close(agent.actor.body[0].bias, actor_bias)
    assert_close(agent.target_actor.body[0].bias, 0.25 * actor_bias)
    assert_close(agent.target_critics.body[0].bias.flatten(), tensor([0.75 * 4 + 0.25 * 0.25]))


def test_td3_uses_minimum_of_smoothed_targets_and_delays_policy_update(monkeypatch):
    config = ddpg.Config(hidden=(), gamma=0.5, td3=True, policy_noise=2, noise_clip=0.5)
    agent, optimizer = make_linear_actor_critic(ddpg, config)
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)

    metrics = ddpg.update(agent, optimizer, make_batch(ddpg), 1, config)
    # a' = 0.5, so y = [1 + 0.5 * min(4.5, 2.5), 2]. Q1 = [0.5, 2] and Q2 = [3, 3].
    assert metrics["critic_loss"].item() == (1.75**2 + 0 + 0.75**2 + 1) / 4
    assert not agent.actor.body[0].bias.any()
    assert agent.target_critics.body[0].bias.flatten().tolist() == [4, 2]

    ddpg.update(agent, optimizer, make_batch(ddpg), 2, config)
    assert agent.actor.body[0].bias.all()


def test_target_policy_smoothing_clips_noise_and_action():
    action = ddpg.add_target_policy_noise(tensor([0.9, 0]), noise=tensor([0.3, -2]), noise_clip=0.5)
    assert_close(action, tensor([1, -0.5]))


def test_saturation_loss_gradient_does_not_vanish():
    preactivation = tensor([[0.5], [5.0]], dtype=torch.float64, requires_grad=True)
    ddpg.saturation_loss(preactivation.tanh()).backward()
    assert_close(preactivation.grad, preactivation.detach())  # d mean(u^2) / du = 2 u / 2


@pytest.mark.parametrize("noise_type, autocorrelation", [("gaussian", 0), ("ou", 0.85)])
def test_action_noise_has_expected_autocorrelation_and_is_independent_across_envs(noise_type, autocorrelation):
    torch.manual_seed(0)
    spaces = make_spaces(ddpg, Box(-1, 1, (1,)), Box(-1, 1, (2,)))
    config = ddpg.Config(noise=noise_type, exploration_noise=0.3, num_envs=10_000)
    noise = ddpg.ActionNoise(spaces, config, torch.device("cpu"))
    first = noise.sample().numpy().copy()
    innovation = noise.sample().numpy() - autocorrelation * first
    for samples in first, innovation:
        np.testing.assert_allclose(samples.mean(0), 0, atol=0.01)
        np.testing.assert_allclose(samples.std(0), 0.3, atol=0.01)
    assert np.corrcoef(first.ravel(), innovation.ravel())[0, 1] == pytest.approx(0, abs=0.03)


def test_action_noise_is_reset_at_episode_boundaries(monkeypatch):
    has_nonzero_state = []

    class RecordingNoise(ddpg.ActionNoise):
        def sample(self):
            has_nonzero_state.append(self.state.any().item())
            return super().sample()

    monkeypatch.setattr(ddpg.Config, "noise_class", RecordingNoise)
    train_short(ddpg, noise="ou", env_kwargs={"max_episode_steps": 3}, total_timesteps=12)
    assert has_nonzero_state == [False, True, True] * 2
