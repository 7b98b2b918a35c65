"""docs/examples/prioritized_dqn.py."""

import gymnasium as gym
import numpy as np
import prioritized_dqn
import pytest
import torch
from support import make_short_config, make_spaces, read_checkpoint
from variant_runs import record_step

import dqn

SPACES = make_spaces(dqn, gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2))
POLICY = dqn.Policy(torch.nn.Identity(), SPACES, torch.device("cpu"), dqn.Config(norm_obs=False))


def make_replay(**overrides):
    config = prioritized_dqn.Config(num_envs=1, n_step=1, norm_reward=False, **overrides)
    return prioritized_dqn.PrioritizedReplayBuffer(SPACES, config)


@pytest.mark.parametrize("leaf_count", [3, 32, 33, 40_000])
def test_sum_tree_samples_in_proportion_to_the_latest_values(leaf_count):
    torch.manual_seed(0)
    tree = prioritized_dqn.SumTree(leaf_count, torch.device("cpu"))
    index = torch.tensor([0, leaf_count // 2, leaf_count - 1])
    tree.set_leaves(index, torch.tensor([1e9, 2, 5]))
    tree.set_leaves(index[:1], torch.ones(1))

    sampled_index, counts = tree.sample_leaves(20_000).unique(return_counts=True)

    assert sampled_index.equal(index)
    np.testing.assert_allclose(counts / 20_000, [1 / 8, 2 / 8, 5 / 8], atol=0.015)


def test_samples_by_priority_and_the_weights_correct_the_bias():
    torch.manual_seed(0)
    replay = make_replay(alpha=0.5, beta=1.0, buffer_size=8)
    for reward in range(3):
        record_step(dqn, replay, [reward], [False])
    replay.update_priorities(torch.arange(3), td_error=torch.tensor([1.0, -4, 25]))

    batch = replay.sample(40_000, POLICY)

    reward, weight = batch["reward"].long(), batch["weight"]
    np.testing.assert_allclose(reward.bincount() / 40_000, [1 / 8, 2 / 8, 5 / 8], atol=0.01)
    np.testing.assert_allclose(reward.bincount(weight) / weight.sum(), 1 / 3, atol=0.01)
    assert weight.max() == 1


def test_never_samples_a_row_whose_observations_are_overwritten():
    torch.manual_seed(0)
    replay = make_replay(buffer_size=16)
    replay.observations = replay.observations[:20]  # as for large images, whose ring has a small margin
    for reward in range(50):
        record_step(dqn, replay, [reward], [True])

    rewards = replay.sample(1000, POLICY)["reward"].unique()

    assert 0 < len(replay) < 16
    assert rewards.tolist() == list(range(50 - len(replay), 50))


@pytest.mark.parametrize("buffer_size", [4, 8, 100])
def test_priorities_stay_with_their_rows_in_a_buffer_of_another_size(buffer_size):
    torch.manual_seed(0)
    saved = make_replay(buffer_size=8, alpha=1.0)
    for reward in range(1, 12):
        record_step(dqn, saved, [reward], [False])
    saved.update_priorities(torch.arange(8), saved.fetch(torch.arange(8), POLICY)["reward"])
    replay = make_replay(buffer_size=buffer_size, beta=1.0)

    replay.load_state_dict(saved.state_dict())

    batch = replay.sample(1000, POLICY)
    assert batch["reward"].unique().tolist() == list(range(4, 12))[-buffer_size:]
    torch.testing.assert_close(batch["weight"], batch["reward"].min() / batch["reward"])


def test_beta_is_annealed_across_a_resume():
    betas = []

    def record_beta(agent, *arguments):
        betas.append(agent.replay.beta.item())
        return prioritized_dqn.update_q_network(agent, *arguments)

    class RecordingConfig(prioritized_dqn.Config):
        update_fn = staticmethod(record_beta)

    dqn.train(prioritized_dqn.Config(**make_short_config(dqn, updates_per_step=0.5), beta=0.2))
    dqn.train(dqn.load_config("run", RecordingConfig, total_timesteps=72))

    assert betas == pytest.approx([0.2 + 0.8 * step / 72 for step in (64, 66, 68, 70)])


def test_training_sets_priorities_from_td_errors_and_gives_new_rows_the_maximum():
    last_update = {}

    def record_update(agent, optimizer, batch, schedule_value, config):
        td_error, _ = dqn.compute_td_errors(agent, batch, config)
        last_update["td_error"] = td_error.detach()
        return prioritized_dqn.update_q_network(agent, optimizer, batch, schedule_value, config)

    class RecordingConfig(prioritized_dqn.Config):
        update_fn = staticmethod(record_update)

    dqn.train(RecordingConfig(**make_short_config(dqn, n_step=1, updates_per_step=2), alpha=0.5))

    priorities = read_checkpoint()["replay"]["priority"]
    for expected in (last_update["td_error"].abs() + 1e-6).sqrt():
        assert torch.isclose(priorities, expected).any()
    assert priorities[-1] == priorities[:-2].max() != 1  # the last step stored 2 rows
