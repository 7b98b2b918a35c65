"""Asynchronous episodic DDPG (AE-DDPG; Zhang et al. 2019, https://arxiv.org/abs/1903.00827).

    python docs/examples/ae_ddpg.py --env Pendulum-v1

Several envs collect data while the learner updates. They explore with random walk noise, which is
more correlated over time than Gaussian noise. As in episodic control, the episodes with the highest
returns also enter a second replay buffer, which supplies a fifth of each batch.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

import ddpg


class RandomWalkNoise(ddpg.ActionNoise):
    """x = clip(x + sigma N(0, 1), -walk_limit, walk_limit), of shape [envs, action dims]."""

    def __init__(self, spaces: ddpg.Spaces, config: "Config", device: torch.device) -> None:
        super().__init__(spaces, config, device)
        self.limit = config.walk_limit

    def sample(self) -> Tensor:
        self.state = (self.state + self.sigma * torch.randn_like(self.state)).clamp(-self.limit, self.limit)
        return self.state


class BestEpisodeBuffer(ddpg.ReplayBuffer):
    """Holds the episodes whose return was at least the highest so far."""

    def __init__(self, spaces: ddpg.Spaces, config: "Config") -> None:
        super().__init__(spaces, replace(config, buffer_size=config.best_size))
        self.best_return = -math.inf  # not 0, because all returns may be negative
        self.is_empty = True  # a graph that read len(self) would be traced again at every change

    def select_episodes(self, returns: np.ndarray) -> np.ndarray:
        """Update best_return with each return in turn, and return a mask of those that reach it."""
        is_best = returns >= np.maximum.accumulate(returns).clip(min=self.best_return)
        self.best_return = float(returns.max(initial=self.best_return))
        return is_best

    def copy_rows(self, source: ddpg.ReplayBuffer, row_index: np.ndarray) -> None:
        """Store these rows of `source`, or as many of the last ones as fit."""
        max_count = min(self.capacity, len(self.observations) // 2)
        position = ddpg.to_device(row_index[-max_count:] % source.capacity, self.device)
        rows = {name: column[position] for name, column in source.columns.items()}
        for name in "observation", "next_observation":
            observation_index = rows.pop(f"{name}_index").to(source.observations.device)
            rows[name] = source.observations[observation_index % len(source.observations)]
        self.store(**rows)
        self.is_empty = not self

    def state_dict(self) -> dict:
        return super().state_dict() | {"record": self.best_return}

    def load_state_dict(self, state: dict) -> None:
        super().load_state_dict(state)
        self.best_return = state["record"]
        self.is_empty = not self


class EpisodicReplayBuffer(ddpg.ReplayBuffer):
    """Samples the fraction best_share of each batch from the best episodes."""

    config: "Config"

    def __init__(self, spaces: ddpg.Spaces, config: "Config") -> None:
        if config.n_step != 1:
            raise ddpg.UsageError(f"--n-step must be 1 in this variant, got {config.n_step}")
        super().__init__(spaces, config)
        self.best_episodes = BestEpisodeBuffer(spaces, config)
        self.best_episodes.reward_normalizer = self.reward_normalizer  # one reward scale per batch
        self.episode_returns = torch.empty(0)  # [envs], of the episodes in progress
        self.episode_lengths = torch.empty(0)

    def to(self, device: torch.device) -> Self:
        self.best_episodes.to(device)
        return super().to(device)

    def record(self, observation: Tensor, action: Tensor, step: ddpg.Step, **extra: Tensor) -> None:
        if observation is not self.last_observation:  # the first step, or an evaluation has reset the simulator
            self.episode_returns = torch.zeros_like(step.reward, dtype=ddpg.get_widest_float(self.device))
            self.episode_lengths = torch.zeros_like(self.episode_returns)
        super().record(observation, action, step, **extra)
        self.episode_returns += step.reward
        if step.transition_index is None:
            self.episode_lengths += 1
        else:  # a reset step belongs to no episode
            self.episode_lengths += step.transition_index == torch.arange(len(action), device=self.device)
        if step.done_index.numel():
            self.finish_episodes(step.done)

    def finish_episodes(self, done: Tensor) -> None:
        """Copy the best of the finished episodes out of this buffer, in which each step has one row per env."""
        returns, lengths = ddpg.to_host(torch.stack([self.episode_returns, self.episode_lengths * done]))
        self.episode_returns.masked_fill_(done, 0)
        self.episode_lengths.masked_fill_(done, 0)
        env_index = lengths.nonzero()[0]
        env_index = env_index[self.best_episodes.select_episodes(returns[env_index])]
        if env_index.size:
            age = np.arange(int(lengths[env_index].max()), 0, -1)  # in steps; 1 is the latest
            row_index = self.insert_count - age * len(done) + env_index[:, None]  # [episodes, steps]
            # The start of a very long episode may already have been overwritten.
            is_valid = (age <= lengths[env_index, None]) & (row_index >= self.first_index)
            self.best_episodes.copy_rows(self, row_index[is_valid])

    def sample(self, count: int, policy: ddpg.Policy) -> ddpg.Batch:
        best_count = round(count * self.config.best_share)
        if self.best_episodes.is_empty or not best_count:
            return super().sample(count, policy)
        regular_rows = super().sample(count - best_count, policy)
        best_rows = self.best_episodes.sample(best_count, policy)
        return {name: torch.cat([regular_rows[name], best_rows[name]]) for name in regular_rows}


class EpisodicRun(ddpg.Run):
    """Adds the second replay buffer to the checkpoint."""

    def start(self, agent: ddpg.Agent, **components: ddpg.Stateful) -> ddpg.Policy:
        replay = components["replay"]
        assert isinstance(replay, EpisodicReplayBuffer)
        return super().start(agent, **components, best=replay.best_episodes)


@dataclass(kw_only=True)
class Config(ddpg.Config):
    num_envs: ddpg.PositiveInt = 8  # number of parallel envs
    exploration_noise: ddpg.NonNegativeFloat = 0.05  # standard deviation of the random walk's steps
    walk_limit: ddpg.NonNegativeFloat = 0.5  # the random walk is clipped to +- this value
    n_step: ddpg.PositiveInt = 1  # must be 1: n-step returns of old episodes are too far off-policy
    layer_norm: bool = False  # off, because a single critic with one-step targets can diverge with it
    best_size: ddpg.PositiveInt = 10_000  # capacity of the buffer of best episodes, in transitions
    best_share: ddpg.Fraction = 0.2  # fraction of each batch that is sampled from the best episodes

    noise_class = RandomWalkNoise
    replay_class = EpisodicReplayBuffer
    run_class = EpisodicRun


if __name__ == "__main__":
    ddpg.main(kind=Config)
