"""sac.py's update and squashed Gaussian policy, against closed-form values."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from linear_agents import make_batch, make_linear_actor_critic
from support import read_checkpoint, read_metrics, train_short
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

import sac


def test_sac_update(monkeypatch):
    config = sac.Config(hidden=(), gamma=0.5, alpha=0.5, tau=1, target_entropy=-1)
    agent, optimizer = make_linear_actor_critic(sac, config)
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    metrics = sac.update(agent, optimizer, make_batch(sac), 0, config)

    entropy = math.log(2 * math.pi)  # -log pi at the mean of a two-dimensional standard normal
    td_target = 1 + 0.5 * (2 + 0.5 * entropy)  # of the nonterminal row
    expected_critic_loss = ((0.5 - td_target) ** 2 + 0 + (3 - td_target) ** 2 + 1) / 4
    min_q = 0.1 * (td_target - 0.5) / 2  # Q1 at a = 0, after the critic's step
    assert metrics["critic_loss"].item() == pytest.approx(expected_critic_loss)
    assert metrics["actor_loss"].item() == pytest.approx(-0.5 * entropy - min_q)
    assert agent.log_alpha.item() == pytest.approx(math.log(0.5) - 0.1 * (entropy + 2))
    assert_close(agent.actor.body[0].bias, 0.1 * torch.tensor([1 + min_q / 2, 2, 0.5, 0.5]))
    assert_close(agent.target_critics.state_dict(), agent.critics.state_dict())


def test_squashed_gaussian_log_prob_matches_torch_distributions():
    torch.manual_seed(0)
    mean, log_std, noise = torch.randn(3, 5, 3, dtype=torch.float64) / 2
    action, log_prob = sac.sample_squashed_gaussian(mean, log_std, noise)
    reference = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    assert_close(log_prob, reference.log_prob(action).sum(1))


def test_squashed_gaussian_log_prob_is_exact_under_saturation():
    mean = torch.tensor([[100.0, -100.0]])
    _, log_prob = sac.sample_squashed_gaussian(mean, log_std=torch.zeros(1, 2), noise=torch.zeros(1, 2))
    assert log_prob.item() == pytest.approx(2 * (200 - math.log(4)) - math.log(2 * math.pi))


def test_temperature_is_invariant_to_action_scale():
    def make_env(action_scale):
        bound = np.float32(action_scale)
        return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -bound, bound)

    log_alphas = []
    for action_scale in 2, 1024:
        run_dir = f"run-{action_scale}"
        train_short(sac, env=make_env, env_kwargs={"action_scale": action_scale}, run_dir=run_dir)
        log_alphas.append(read_checkpoint(run_dir)["agent"]["log_alpha"])
    assert_close(*log_alphas)


@pytest.mark.parametrize(
    "learning_rate, total_timesteps, expected",
    [(1e-3, 100_000, 1e-3), (1e-3, 6000, 5e-3), (0.03, 3000, 0.03), (1e-5, 3000, 1e-4)],
)
def test_temperature_learning_rate_is_raised_within_bounds(learning_rate, total_timesteps, expected):
    config = sac.Config(learning_rate=learning_rate, total_timesteps=total_timesteps)
    agent = torch.nn.Module()
    agent.log_alpha = torch.nn.Parameter(torch.zeros(()))
    _, temperature_group = sac.get_parameter_groups(agent, config)
    assert temperature_group["lr"] == pytest.approx(expected)


@pytest.mark.parametrize("anneal_lr, low, high", [(True, 0, 0.3), (False, 0.8, 1)])
def test_temperature_falls_faster_in_a_short_annealed_run(anneal_lr, low, high):
    train_short(sac, total_timesteps=200, updates_per_step=1, policy_frequency=1, anneal_lr=anneal_lr)
    assert low < read_metrics()[-1]["alpha"] < high
