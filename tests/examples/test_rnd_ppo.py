"""docs/examples/rnd_ppo.py."""

import gymnasium as gym
import rnd_ppo
import torch
from support import make_short_config, make_spaces

import ppo


def test_prediction_error_falls_only_on_visited_observations():
    torch.manual_seed(0)
    rnd = rnd_ppo.RandomNetworkDistillation(make_spaces(ppo, gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(2)))
    optimizer = torch.optim.Adam(rnd.predictor.parameters())
    visited = 0.3 * torch.randn(64, 2)
    initial_error = rnd(visited).mean()

    for _ in range(20):
        rnd_ppo.update_predictor(rnd, optimizer, visited, count=8)

    assert rnd(visited).mean() < initial_error / 20
    assert rnd(visited).mean() < rnd(visited + 3).mean() / 20


def test_bonus_has_zero_mean_and_is_annealed_to_zero():
    bonuses = []

    def record_bonus(run, rollout):
        extrinsic_reward = rollout["reward"].clone()
        batch = rnd_ppo.build_batch(run, rollout)
        bonuses.append((rollout["reward"] - extrinsic_reward).flatten())
        return batch

    class RecordingConfig(rnd_ppo.Config):
        batch_fn = staticmethod(record_bonus)

    ppo.train(RecordingConfig(**make_short_config(ppo, eval_episodes=0), bonus_coef=2, bonus_fraction=0.5))

    std, mean = torch.std_mean(torch.stack(bonuses).float(), dim=1, correction=0)
    torch.testing.assert_close(mean, torch.zeros(4))
    torch.testing.assert_close(std, torch.tensor([2.0, 1.0, 0.0, 0.0]))
