"""SAC with demonstrations and behavior cloning (Nair et al. 2018, https://arxiv.org/abs/1709.10089).

    python docs/examples/demonstrations_sac.py --env MountainCarContinuous-v0

A random policy almost never reaches this env's goal, so plain SAC learns to stand still. A few
demonstration episodes solve that exploration problem. They have their own replay buffer, which
supplies a fixed number of rows of every batch; in the main buffer, they would soon be a negligible
fraction. The critics learn the goal's value from them, and a behavior cloning loss trains the actor
to imitate their actions. Its weight is annealed to 0, so that the policy can surpass the expert.

To use recorded demonstrations, edit collect_demonstrations(). ReplayBuffer.add takes transitions in
the env's own units. The expert needs an ordinary env, so a batched simulator is rejected.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

import sac


def select_expert_action(observation: np.ndarray) -> np.ndarray:
    """Accelerate in the direction of the car's velocity."""
    velocity = observation[1]
    return np.array([0.9 if velocity >= 0 else -0.9], np.float32)


def collect_demonstrations(buffer: sac.ReplayBuffer, policy: sac.Policy, config: "Config") -> None:
    with sac.make_env(config, config.num_envs) as env:
        for episode_index in range(config.demonstrations):
            observation, _ = env.reset(seed=config.seed + episode_index)
            done = False
            while not done:
                observation = copy.deepcopy(observation)  # the env may reuse its array
                action = select_expert_action(observation)
                result = env.step(action)
                buffer.add(policy, observation, action, result)
                observation, _, terminated, truncated, _ = result
                done = terminated or truncated


class DemonstrationReplayBuffer(sac.ReplayBuffer):
    """Appends config.shown demonstration rows to each batch, and adds the cloning loss's weight."""

    config: "Config"
    demonstrations: sac.ReplayBuffer  # these two are set by set_demonstrations()
    cloning_weight: Tensor  # as a tensor, it can change without the update being traced again

    def set_demonstrations(self, collected: sac.ReplayBuffer) -> None:
        """Copy the demonstrations to the device, into a buffer that they fill exactly."""
        config = replace(self.config, buffer_size=len(collected))
        self.demonstrations = sac.ReplayBuffer(self.spaces, config).to(self.device)
        self.demonstrations.load_state_dict(collected.state_dict())
        self.demonstrations.reward_normalizer = self.reward_normalizer  # one reward scale per batch
        self.cloning_weight = torch.full((), self.config.cloning_coef, device=self.device)

    def sample(self, count: int, policy: sac.Policy) -> sac.Batch:
        rows = super().sample(count, policy)
        index = torch.randint(self.demonstrations.capacity, [self.config.shown], device=self.device)
        expert_rows = self.demonstrations.fetch(index, policy)
        batch = {name: torch.cat([rows[name], expert_rows[name]]) for name in rows}
        return batch | {"cloning_weight": self.cloning_weight}


def cloning_loss(actor: sac.Actor, observation: Tensor, expert_action: Tensor) -> Tensor:
    """The behavior cloning loss: L = mean((tanh(mean(s)) - a)^2)."""
    mean, _ = actor.get_mean_and_log_std(actor.encoder(observation).detach())
    return (mean.tanh() - expert_action).square().mean()


def update(agent: sac.Agent, optimizer: Optimizer, batch: sac.Batch, phase: int, config: "Config") -> sac.Metrics:
    """SAC's update on the whole batch, and then a behavior cloning step on its demonstration rows."""
    metrics = sac.update(agent, optimizer, batch, phase, config)
    loss = cloning_loss(agent.actor, batch["observation"][-config.shown :], batch["action"][-config.shown :])
    sac.step_optimizer(optimizer, batch["cloning_weight"] * loss, [*agent.actor.parameters()])
    return metrics | {"cloning_loss": loss}


class DemonstrationRun(sac.Run):
    """Collects the demonstrations, adds them to the checkpoint, and anneals the cloning weight."""

    config: "Config"
    replay: DemonstrationReplayBuffer  # set by start()

    def build_envs(self, info_keys: Sequence[str], training_stack: ExitStack) -> None:
        if sac.is_batched_simulator(self.config.env):
            raise sac.UsageError("collect_demonstrations() needs an ordinary env, but --env is a batched simulator")
        super().build_envs(info_keys, training_stack)

    def start(self, agent: sac.Agent, **components: sac.Stateful) -> sac.Policy:
        replay = components["replay"]
        assert isinstance(replay, DemonstrationReplayBuffer)
        self.replay = replay
        collected = sac.ReplayBuffer(self.envs.spaces, self.config)  # on the host, where unused capacity is free
        collected.reward_normalizer = replay.reward_normalizer  # the demonstrations count towards the reward scale
        policy = super().start(agent, **components, demonstrations=collected)
        if not collected:  # a resume has restored them
            collect_demonstrations(collected, policy, self.config)
        replay.set_demonstrations(collected)
        self.update_cloning_weight()
        return policy

    def advance(self, step_count: int, metrics: sac.Metrics) -> None:
        super().advance(step_count, metrics)
        self.update_cloning_weight()

    def update_cloning_weight(self) -> None:
        self.replay.cloning_weight.fill_(self.config.cloning_coef * self.progress_remaining)


@dataclass(kw_only=True)
class Config(sac.Config):
    env: str | Callable[..., gym.Env] = "MountainCarContinuous-v0"  # the env of select_expert_action()
    total_timesteps: sac.PositiveInt = sac.ScalableInt(10_000)  # env steps to train for, summed over all envs
    alpha: sac.PositiveFloat = 0.1  # initial temperature; low, as demonstrations replace exploration
    demonstrations: sac.PositiveInt = 5  # number of demonstration episodes
    shown: sac.PositiveInt = 32  # demonstration transitions appended to each batch
    cloning_coef: sac.NonNegativeFloat = 1.0  # initial weight of the cloning loss, annealed to 0

    replay_class = DemonstrationReplayBuffer
    update_fn = staticmethod(update)
    run_class = DemonstrationRun


if __name__ == "__main__":
    sac.main(kind=Config)
