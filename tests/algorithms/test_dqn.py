"""dqn.py's targets, losses and exploration, against closed-form values."""

import numpy as np
import pytest
import torch
from linear_agents import make_agent, make_batch, set_linear_weights
from support import read_checkpoint, select_env, train_short
from torch import tensor
from torch.testing import assert_close

import dqn


@pytest.mark.parametrize("double, next_value", [(True, 10), (False, 20)])
def test_td_target_and_huber_update(double, next_value):
    config = dqn.Config(hidden=(), double=double, dueling=False, huber=True)
    agent = make_agent(dqn, config)
    set_linear_weights(agent.actor, [5, 0], [1, 2])  # Q(s) = [1, 2] and Q(s') = [6, 2]
    set_linear_weights(agent.target_actor, [10, 20], [0, 0])  # Q_target(s') = [10, 20]
    batch = make_batch(dqn) | {"discount": tensor([0.25, 0.5])}

    td_error, q = dqn.compute_td_errors(agent, batch, config)
    assert q.tolist() == [2, 1]
    assert (q - td_error).tolist() == [1 + 0.25 * next_value, 2]

    dqn.update(agent, torch.optim.SGD(agent.parameters(), lr=1), batch, 0, config)
    # Both TD errors are at most -1, where the Huber loss has gradient -1.
    assert agent.actor.body[0].bias.tolist() == [1.5, 2.5]


def test_huber_loss_is_quadratic_up_to_one_and_linear_beyond():
    assert dqn.huber_loss(tensor([0.5, -1, 3])).tolist() == [0.125, 0.5, 2.5]


@pytest.mark.parametrize("huber, expected_minimizer", [(False, 10), (True, 1 / 9)])
def test_only_squared_loss_is_minimized_by_mean_of_skewed_targets(huber, expected_minimizer):
    candidates = torch.linspace(0, 20, 2001)
    targets = tensor([100.0] + [0.0] * 9)
    losses = dqn.td_loss(candidates[:, None] - targets, dqn.Config(huber=huber)).double().mean(1)
    assert candidates[losses.argmin()].item() == pytest.approx(expected_minimizer, abs=0.02)


@pytest.mark.parametrize("layer_norm, expected_ratio", [(True, 1), (False, 10)])
def test_layer_norm_bounds_extrapolated_q_values(layer_norm, expected_ratio):
    torch.manual_seed(0)
    actor = make_agent(dqn, dqn.Config(layer_norm=layer_norm)).actor
    output_at_1e5, output_at_1e6 = actor.body(tensor([[1e5], [1e6]]))
    assert_close(output_at_1e6, expected_ratio * output_at_1e5, rtol=0.01, atol=0)


def test_dueling_head_adds_centered_advantages_to_value():
    actor = make_agent(dqn, dqn.Config(hidden=(), dueling=True)).actor
    set_linear_weights(actor, [0, 0, 0], [10, 1, 3])  # V = 10 and A = [1, 3]
    assert actor(torch.zeros(1, 1)).tolist() == [[9, 11]]


def test_stochastic_policy_is_epsilon_greedy_with_final_epsilon():
    torch.manual_seed(0)
    actor = make_agent(dqn, dqn.Config(hidden=(), dueling=False, end_e=0.4)).actor
    set_linear_weights(actor, [0, 0], [0, 1])
    actions = actor.act(torch.zeros(10_000, 1), deterministic=False)
    assert actions.float().mean() == pytest.approx(0.8, abs=0.02)


def test_training_actions_are_epsilon_greedy():
    torch.manual_seed(0)
    greedy_action = torch.zeros(20_000, 1, dtype=torch.int64)
    actions = dqn.select_action(greedy_action, action_count=3, epsilon=0.3)
    np.testing.assert_allclose(np.bincount(actions[:, 0]) / 20_000, [0.8, 0.1, 0.1], atol=0.01)


@pytest.mark.parametrize("step, expected_epsilon", [(99, 1), (250, 0.5), (500, 0.1), (900, 0.1)])
def test_epsilon_schedule(step, expected_epsilon):
    config = dqn.Config(total_timesteps=1000, exploration_fraction=0.5, start_e=0.9, end_e=0.1, learning_starts=100)
    assert dqn.compute_epsilon(step, config) == pytest.approx(expected_epsilon)


@pytest.mark.parametrize("total_timesteps", [100_000, 50_000_000])
def test_paper_epsilon_anneals_over_one_million_steps_in_any_run(total_timesteps):
    config = dqn.Config(**dqn.paper(total_timesteps=total_timesteps))
    epsilons = [dqn.compute_epsilon(step, config) for step in (50_000, 100_000, 1_050_000, 2_000_000)]
    assert epsilons == pytest.approx([1, 0.955, 0.1, 0.1])


def test_exploration_fraction_overrides_paper_schedule():
    config = dqn.Config(**dqn.paper(total_timesteps=200_000, exploration_fraction=0.5))
    assert dqn.compute_epsilon(100_000, config) == pytest.approx(0.1)


@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_update_counts_are_independent_of_num_envs(num_envs, monkeypatch):
    target_updates = []
    monkeypatch.setattr(dqn, "polyak_update", lambda *args: target_updates.append(args))
    train_short(
        dqn,
        num_envs=num_envs,
        total_timesteps=240 + num_envs,  # updates lag one step of all envs behind
        learning_starts=40,
        updates_per_step=0.3,
        target_network_frequency=20,
        **select_env(dqn, "Probe"),
    )
    assert read_checkpoint()["optimizer"]["state"][0]["step"] == 60
    assert len(target_updates) == 10
