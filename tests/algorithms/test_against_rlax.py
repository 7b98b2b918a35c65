"""Reference values from the tests of DeepMind's rlax (github.com/google-deepmind/rlax)."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from support import make_spaces
from torch import tensor

import dqn
import ppo

# rlax has a discount for each step, in which 0 is a termination. `values` includes the last state.
GAE_TRAJECTORIES = {
    "nonterminal": {
        "gamma": 0.99,
        "rewards": [0, 0, 1, 0, -0.5],
        "values": [1, 4, -3, -2, -1, -1],
        "terminated": [0, 0, 0, 0, 0],
    },
    "terminal": {
        "gamma": 0.9,
        "rewards": [0, 0, 0, 0, 1],
        "values": [-3, -2, -1, 0, 5, -1],
        "terminated": [0, 0, 0, 1, 0],
    },
}


@pytest.mark.parametrize(
    "trajectory_name, gae_lambda, expected",
    [
        ("nonterminal", 1.0, [-1.45118, -4.4557, 2.5396, 0.5249, -0.49]),
        ("nonterminal", 0.7, [-0.676979, -5.248167, 2.4846, 0.6704, -0.49]),
        ("nonterminal", 0.4, [0.56731, -6.042, 2.3431, 0.815, -0.49]),
        ("terminal", 1.0, [3, 2, 1, 0, -4.9]),
        ("terminal", 0.7, [2.2899, 1.73, 1, 0, -4.9]),
        ("terminal", 0.4, [1.725, 1.46, 1, 0, -4.9]),
    ],
)
def test_generalized_advantage_estimation(trajectory_name, gae_lambda, expected):
    trajectory = GAE_TRAJECTORIES[trajectory_name]
    values = tensor(trajectory["values"]).float()[:, None]
    advantage = ppo.compute_advantages(
        reward=tensor(trajectory["rewards"]).float()[:, None],
        value=values[:-1],
        next_value=values[1:],
        terminated=tensor(trajectory["terminated"]).float()[:, None],
        truncated=torch.zeros(5, 1),
        gamma=trajectory["gamma"],
        lam=gae_lambda,
    )
    assert advantage.flatten().tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("n_step, expected", [(3, [2.8, -3.15, 0.7, 1.7, 3.4]), (7, [1.315, 0.63, 0.7, 1.7, 3.4])])
def test_n_step_returns(n_step, expected):
    """rlax's discount varies by step. Rescaling rewards and values converts it to a constant gamma."""
    gamma = 0.8
    rlax_discounts = [0.5, 0.9, 1, 0.5, 0.8]
    correction = np.cumprod([1, *rlax_discounts]) / gamma ** np.arange(6)
    rewards = np.array([1, 0, -1, 0, 1]) * correction[:-1]
    next_values = np.array([3, 1, 5, -5, 3]) * correction[1:]

    spaces = make_spaces(dqn, Box(-9, 9, (1,)), Discrete(2))
    config = dqn.Config(num_envs=1, n_step=n_step, gamma=gamma, buffer_size=20, norm_obs=False, norm_reward=False)
    replay = dqn.ReplayBuffer(spaces, config)
    observation = torch.zeros(1, 1)
    for t in range(5 + n_step - 1):  # a row is inserted n_step - 1 steps later, also across an episode boundary
        next_observation = tensor([[next_values[t % 5]]]).float()  # V(s') = s'
        truncated = tensor([t == 4])
        step = dqn.Step(
            reward=tensor([rewards[t % 5]]).float(),
            next_observation=next_observation,
            terminated=tensor([False]),
            truncated=truncated,
            observation=next_observation,
            info={},
            done=truncated,
            done_index=truncated.nonzero().flatten(),
        )
        replay.record(observation, tensor([[0]]), step)
        observation = step.observation

    assert len(replay) == 5
    policy = dqn.Policy(dqn.Actor(spaces, config), spaces, torch.device("cpu"), config)
    rows = {name: column.flatten() for name, column in replay.fetch(torch.arange(5), policy).items()}
    target = dqn.compute_td_target(rows["reward"], rows["next_observation"], rows["terminated"], rows["discount"])
    assert target.numpy() / correction[:-1] == pytest.approx(expected, abs=1e-5)


def test_double_q_learning():
    """The online network is the identity, so each observation is a row of Q-values."""
    agent = torch.nn.Module()
    agent.actor = torch.nn.Identity()
    agent.target_actor = lambda observation: tensor([[99.0, 1, 98], [91, 2, 66]])
    batch = {
        "observation": tensor([[1.0, 1, 0], [1, 2, 0]]),
        "action": tensor([[0], [1]]),
        "reward": torch.ones(2),
        "next_observation": tensor([[2.0, 10, 1], [11, 20, 1]]),
        "terminated": tensor([1.0, 0]),
        "discount": torch.ones(2),
    }
    td_error, _ = dqn.compute_td_errors(agent, batch, dqn.Config(double=True))
    assert (-td_error).tolist() == [0, 1]  # rlax uses the opposite sign, y - Q


@pytest.mark.parametrize("advantage_sign, expected", [(1, -0.17117467), (-1, 0.19333333)])
def test_clipped_surrogate_loss(advantage_sign, expected):
    distribution = ppo.CategoricalDistribution([3])
    action = tensor([[0], [1], [2]])
    log_prob, _ = distribution(tensor([[1.0, 1, 1], [2, 0, 0], [-1, -2, -3]]), action)
    old_log_prob, _ = distribution(tensor([[1.0, 1, 1], [2, 0, 0], [-3, -2, -1]]), action)
    advantage = advantage_sign * tensor([0.3, 0.2, 0.1])
    loss = ppo.ppo_loss(log_prob - old_log_prob, advantage, clip_coef=0.2)
    assert loss.item() == pytest.approx(expected, abs=1e-4)
