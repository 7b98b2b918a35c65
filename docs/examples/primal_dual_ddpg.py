"""Primal-dual DDPG: maximize the return, subject to a limit on the mean of info["cost"].

    python docs/examples/primal_dual_ddpg.py --env docs/examples/primal_dual_ddpg.py:Cruise --cost-limit 0.25

This is the Lagrangian method for a constrained MDP, after Liang et al. 2018,
https://arxiv.org/abs/1802.06480. A second critic learns the discounted cost. The actor maximizes
Q_reward - lambda Q_cost (the primal step), and the Lagrange multiplier lambda rises while the cost
exceeds the limit (the dual step). A proportional term damps the oscillation of lambda.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import ddpg


class Cruise(gym.Env):
    """Drive for 50 steps. The reward is the speed, and the cost is the fuel: the throttle squared."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (1,))
        self.action_space = gym.spaces.Box(0, 1, (1,))
        self.speed = 0.0
        self.step_count = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.speed = self.np_random.random()
        self.step_count = 0
        return np.array([self.speed], np.float32), {}

    def step(self, action: np.ndarray) -> tuple:
        throttle = float(action[0])
        self.speed = (self.speed + throttle) / 2
        self.step_count += 1
        observation = np.array([self.speed], np.float32)
        return observation, self.speed, False, self.step_count == 50, {"cost": throttle**2}


class Agent(ddpg.Agent):
    """DDPG's agent with two critics, of the reward and of the cost, and the Lagrange multiplier."""

    def __init__(self, spaces: ddpg.Spaces, config: "Config") -> None:
        if config.td3 or config.norm_reward or config.n_step != 1:
            raise ddpg.UsageError("this variant does not support --td3, --norm-reward or an --n-step above 1")
        super().__init__(spaces, config)
        input_size = (spaces.shape[0] if config.actor_keys else self.actor.encoder.size) + spaces.action_size
        self.critics = ddpg.CriticEnsemble(2, input_size, config.hidden, config.layer_norm)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False).eval()
        self.multiplier: Tensor = nn.Buffer(torch.zeros(()))  # lambda
        # The latest step's cost minus the limit. It is a buffer so that a CUDA graph can read it.
        self.constraint_violation: Tensor = nn.Buffer(torch.zeros(()), persistent=False)


class CostReplayBuffer(ddpg.ReplayBuffer):
    """Stores one-step transitions with info["cost"] as an extra column."""

    def __init__(self, spaces: ddpg.Spaces, config: "Config") -> None:
        super().__init__(spaces, config, extra=["cost"])
        self.latest_cost = config.cost_limit  # the mean over the envs

    def record(self, observation: Tensor, action: Tensor, step: ddpg.Step, **extra: Tensor) -> None:
        costs = step.info["cost"]  # on the host
        if step.transition_index is not None:  # a reset step has no cost
            costs = costs[ddpg.to_host(step.transition_index)]
        if np.isnan(costs).any():
            raise ddpg.TrainingError('the env must return info["cost"] at every step')
        super().record(observation, action, step, cost=ddpg.to_device(costs, self.device), **extra)
        self.latest_cost = float(costs.mean())


def update(agent: Agent, optimizer: Optimizer, batch: ddpg.Batch, phase: int, config: "Config") -> ddpg.Metrics:
    """The primal step: update both critics, and then the actor on the Lagrangian."""
    with torch.no_grad():
        next_features = agent.target_actor.encoder(batch["next_observation"])
        next_state = batch["next_observation"] if config.actor_keys else next_features  # the critics' input
        next_q_reward, next_q_cost = agent.target_critics(next_state, agent.target_actor(next_features))
        reward_target = ddpg.compute_td_target(batch["reward"], next_q_reward, batch["terminated"], batch["discount"])
        cost_target = ddpg.compute_td_target(batch["cost"], next_q_cost, batch["terminated"], batch["discount"])

    with ddpg.learning(agent.critics, agent.actor.encoder):
        features = agent.actor.encoder(batch["observation"])
        state = batch["observation"] if config.actor_keys else features
        q = agent.critics(state, batch["action"])  # [2, batch]
    critic_loss = ddpg.critic_loss(q, torch.stack([reward_target, cost_target]))
    ddpg.step_optimizer(optimizer, critic_loss, [*agent.critics.parameters(), *agent.actor.encoder.parameters()])

    features = features.detach()
    with ddpg.learning(agent.actor):
        action = agent.actor(features)
    q_reward, q_cost = agent.critics(state.detach(), action)
    damped_multiplier = (agent.multiplier + config.damping * agent.constraint_violation).clamp(min=0)
    lagrangian = (q_reward - damped_multiplier * q_cost).mean()
    actor_loss = -lagrangian + config.tanh_coef * ddpg.saturation_loss(action)
    ddpg.step_optimizer(optimizer, actor_loss, [*agent.actor.parameters()])

    ddpg.polyak_update(agent.target_actor, agent.actor, config.tau)
    ddpg.polyak_update(agent.target_critics, agent.critics, config.tau)
    return dict(critic_loss=critic_loss, q_value=q_reward, q_cost=q_cost)


class PrimalDualRun(ddpg.Run):
    """Takes the dual step after each env step: lambda = max(0, lambda + dual_rate (cost - limit))."""

    config: "Config"
    agent: Agent
    replay: CostReplayBuffer  # set by start()

    def start(self, agent: ddpg.Agent, **components: ddpg.Stateful) -> ddpg.Policy:
        replay = components["replay"]
        assert isinstance(replay, CostReplayBuffer)
        self.replay = replay
        return super().start(agent, **components)

    def advance(self, step_count: int, metrics: ddpg.Metrics) -> None:
        # Use the measured cost, which includes the exploration noise, and not the critic's estimate.
        cost = self.replay.latest_cost
        violation = cost - self.config.cost_limit
        self.agent.constraint_violation.fill_(violation)
        if self.step >= self.config.learning_starts:
            self.agent.multiplier.add_(self.config.dual_rate * violation).clamp_(min=0)
        super().advance(step_count, metrics | {"multiplier": self.agent.multiplier, "cost": cost})


@dataclass(kw_only=True)
class Config(ddpg.Config):
    env: str | Callable[..., gym.Env] = f"{__file__}:Cruise"  # an env with info["cost"] at every step
    gamma: ddpg.Fraction = 0.9  # discount factor of the reward and the cost; must be below 1
    hidden: tuple[ddpg.PositiveInt, ...] = (64, 64)  # sizes of the hidden layers
    learning_rate: ddpg.PositiveFloat = 3e-3  # Adam's step size
    learning_starts: ddpg.NonNegativeInt = ddpg.ScalableInt(
        500
    )  # env steps with random actions before the first update
    updates_per_step: ddpg.PositiveFloat = ddpg.ScalableFloat(
        0.5
    )  # update-to-data ratio: gradient steps per transition
    tau: ddpg.Fraction = 0.02  # Polyak averaging coefficient of the target networks
    noise: ddpg.NoiseType = "gaussian"  # exploration counts towards the cost, and ou has more variance
    exploration_noise: ddpg.NonNegativeFloat = 0.2  # standard deviation, for actions in [-1, 1]
    norm_reward: bool = False  # must be off: the multiplier is in units of reward per cost
    n_step: ddpg.PositiveInt = 1  # must be 1
    layer_norm: bool = False  # layer normalization in the critics
    tanh_coef: ddpg.NonNegativeFloat = 0.0  # weight of the penalty on tanh saturation
    cost_limit: ddpg.NonNegativeFloat = 0.25  # upper bound on the mean cost per step
    dual_rate: ddpg.PositiveFloat = 0.04  # step size of the Lagrange multiplier
    damping: ddpg.NonNegativeFloat = 4.0  # weight of the latest constraint violation in the multiplier

    agent_class = Agent
    replay_class = CostReplayBuffer
    update_fn = staticmethod(update)
    run_class = PrimalDualRun
    info_keys = ("cost",)


if __name__ == "__main__":
    ddpg.main(kind=Config)
