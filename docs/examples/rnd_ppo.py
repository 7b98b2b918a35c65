"""PPO with random network distillation (RND; Burda et al. 2018, https://arxiv.org/abs/1810.12894).

    python docs/examples/rnd_ppo.py --env MountainCarContinuous-v0

This env has a small action cost, and a positive reward only at the goal. A random policy almost
never reaches the goal, so plain PPO learns to stand still. RND adds an exploration bonus.

A target network keeps its random initial weights. A predictor network learns to match its output on
the observations that the policy visits. The prediction error is low for familiar observations and
high for novel ones, and is added to the env's reward as an intrinsic reward.

The paper has a separate value head for the intrinsic reward, whose return is non-episodic. Here one
critic learns the sum, and the bonus has a mean of 0, so that it does not reward longer episodes. Its
weight is annealed to 0, after which the run learns from the extrinsic reward alone. The reported
returns never include it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import ppo


def build_embedding_network(spaces: ppo.Spaces) -> nn.Module:
    encoder = ppo.Encoder(spaces, normalize=False)  # running image statistics would change the target
    return nn.Sequential(
        encoder,
        nn.Linear(encoder.size, 64),
        nn.ReLU(),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, 32),
    )


class RandomNetworkDistillation(nn.Module):
    """The predictor's squared error against the fixed, random target network."""

    def __init__(self, spaces: ppo.Spaces) -> None:
        super().__init__()
        self.fixed = build_embedding_network(spaces).requires_grad_(False).eval()  # the target network
        self.predictor = build_embedding_network(spaces)

    def forward(self, observation: Tensor) -> Tensor:
        return (self.predictor(observation) - self.fixed(observation)).square().mean(1)  # [batch]


def update_predictor(rnd: RandomNetworkDistillation, optimizer: Optimizer, observation: Tensor, count: int) -> Tensor:
    """Train the predictor for one epoch of `count` minibatches, and return the last loss."""
    permutation = torch.randperm(len(observation), device=observation.device)
    for minibatch in observation[permutation].chunk(count):
        loss = rnd(minibatch).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.detach()


class RndRun(ppo.Run):
    """Creates the RND networks and their optimizer, and adds them to the checkpoint."""

    config: "Config"
    rnd: RandomNetworkDistillation  # these two are set by start()
    rnd_optimizer: Optimizer

    def start(self, agent: ppo.Agent, **components: ppo.Stateful) -> ppo.Policy:
        self.rnd = RandomNetworkDistillation(self.envs.spaces).to(self.device)
        self.rnd_optimizer = torch.optim.Adam(self.rnd.predictor.parameters(), self.config.learning_rate, fused=True)
        return super().start(agent, **components, novelty=self.rnd, novelty_optimizer=self.rnd_optimizer)


def build_batch(run: RndRun, rollout: ppo.Rollout) -> ppo.Batch:
    """Add the intrinsic reward to a rollout, train the predictor on it, and compute PPO's batch."""
    config = run.config
    rows = {"next_observation": run.policy.observe(rollout["next_observation"]).flatten(0, 1)}
    next_observation = ppo.replace_reset_steps(rows, rollout)["next_observation"]
    with torch.no_grad():
        error = run.rnd(next_observation)
    # The error shrinks as the predictor learns, so standardize it within each rollout.
    error = error - error[0]  # equal errors become exactly 0, which the rounding of their mean would prevent
    novelty = (error - error.mean()) / (error.std(correction=0) + 1e-12)
    progress = 1 - run.progress_remaining
    bonus = config.bonus_coef * max(1 - progress / config.bonus_fraction, 0) * novelty
    rollout["reward"] = rollout["reward"] + bonus.view_as(rollout["reward"])

    loss = update_predictor(run.rnd, run.rnd_optimizer, next_observation, config.num_minibatches)
    run.logger.record("novelty_loss", loss)
    run.logger.record("bonus", bonus)
    return ppo.judge_rollout(rollout, run.agent, run.policy, config)


@dataclass(kw_only=True)
class Config(ppo.Config):
    env: str | Callable[..., gym.Env] = "MountainCarContinuous-v0"  # an env with a sparse reward
    total_timesteps: ppo.PositiveInt = ppo.ScalableInt(100_000)  # env steps to train for, summed over all envs
    bonus_coef: ppo.NonNegativeFloat = 0.3  # initial weight of the bonus, added to the normalized reward
    bonus_fraction: ppo.PositiveFloat = 0.7  # fraction of the run over which that weight is annealed to 0

    run_class = RndRun
    batch_fn = staticmethod(build_batch)  # type: ignore[assignment]


if __name__ == "__main__":
    ppo.main(kind=Config)
