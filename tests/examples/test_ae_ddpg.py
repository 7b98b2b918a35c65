"""docs/examples/ae_ddpg.py."""

import ae_ddpg
import gymnasium as gym
import pytest
import torch
from support import make_spaces
from variant_runs import record_step

import ddpg

SPACES = make_spaces(ddpg, gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-1, 1, (1,)))


def record_episode(replay, rewards):
    for t, reward in enumerate(rewards):
        record_step(ddpg, replay, [reward], [t == len(rewards) - 1])


def test_keeps_the_episodes_that_match_the_best_return_even_if_negative():
    replay = ae_ddpg.EpisodicReplayBuffer(SPACES, ae_ddpg.Config(num_envs=1))

    for rewards in [-900], [-1, -1199], [-100, -200], [-301], [-300]:
        record_episode(replay, rewards)

    assert replay.best_episodes.state_dict()["reward"].tolist() == [-900, -100, -200, -300]


def test_separates_the_episodes_of_several_envs():
    replay = ae_ddpg.EpisodicReplayBuffer(SPACES, ae_ddpg.Config(num_envs=3))

    record_step(ddpg, replay, [1, 2, 3], [False, True, False])
    record_step(ddpg, replay, [4, 6, 0], [True, True, True])

    best = replay.best_episodes.state_dict()
    assert best["reward"].tolist() == [2, 1, 4, 6]
    assert best["terminated"].tolist() == [1, 0, 1, 1]
    assert best["observations"][best["observation_index"], 0].tolist() == [0, 0, 1, 0]
    assert best["observations"][best["next_observation_index"], 0].tolist() == [1, 1, 2, 1]


@pytest.mark.parametrize("field", ["buffer_size", "best_size"])
def test_keeps_the_end_of_an_episode_that_is_longer_than_a_buffer(field):
    replay = ae_ddpg.EpisodicReplayBuffer(SPACES, ae_ddpg.Config(num_envs=1, **{field: 4}))

    record_episode(replay, range(10))

    assert replay.best_episodes.state_dict()["reward"].tolist() == [6, 7, 8, 9]
    assert replay.best_episodes.best_return == 45


@pytest.mark.parametrize("best_share", [0, 0.2, 1])
def test_samples_the_fraction_best_share_from_the_best_episodes(best_share):
    config = ae_ddpg.Config(num_envs=1, buffer_size=2, norm_reward=False, best_share=best_share)
    replay = ae_ddpg.EpisodicReplayBuffer(SPACES, config)
    record_episode(replay, [1])
    record_episode(replay, [0, 0])  # it replaces the best episode in the main buffer
    policy = ddpg.Policy(torch.nn.Identity(), SPACES, torch.device("cpu"), config)

    assert replay.sample(100, policy)["reward"].mean().item() == pytest.approx(best_share)


def test_noise_is_a_clipped_random_walk():
    torch.manual_seed(0)
    noise = ae_ddpg.RandomWalkNoise(SPACES, ae_ddpg.Config(num_envs=10_000), torch.device("cpu"))
    noise.state[:] = 0.25

    sample = noise.sample()
    assert sample.mean().item() == pytest.approx(0.25, abs=0.002)
    assert sample.std().item() == pytest.approx(0.05, abs=0.002)

    noise.state[:] = 0.5
    assert noise.sample().max() == 0.5
