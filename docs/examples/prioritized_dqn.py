"""DQN with prioritized experience replay (PER; Schaul et al. 2016, https://arxiv.org/abs/1511.05952).

    python docs/examples/prioritized_dqn.py --env Acrobot-v1

This is proportional prioritization: a transition is sampled in proportion to |TD error|^alpha, with
the error from its last update. That biases the expected gradient, so importance sampling weights
scale down the loss of the transitions that are sampled more often.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

import dqn


class SumTree:
    """Samples leaves in proportion to their values. Each node is the sum of its children.

    All shapes are fixed and all updates are in place, so a CUDA graph can sample and update it.
    """

    CHILD_COUNT = 32  # a wide tree has few levels, and each level costs several kernel launches

    def __init__(self, leaf_count: int, device: torch.device) -> None:
        self.levels: list[Tensor] = []  # each [parents, CHILD_COUNT], from the leaves up to the root's children
        node_count = leaf_count
        while node_count > 1 or not self.levels:
            node_count = math.ceil(node_count / self.CHILD_COUNT)
            self.levels.append(torch.zeros(node_count, self.CHILD_COUNT, device=device))

    def get_leaves(self) -> Tensor:
        return self.levels[0].view(-1)

    def set_leaves(self, index: Tensor, values: Tensor) -> None:
        for level in self.levels:
            level.view(-1)[index] = values
            index = index // self.CHILD_COUNT
            values = level.index_select(0, index).sum(1)

    def sample_leaves(self, count: int) -> Tensor:
        """The indices of `count` leaves, sampled with replacement."""
        index = torch.zeros(count, dtype=torch.int64, device=self.levels[0].device)
        for level in reversed(self.levels):
            children = level.index_select(0, index)
            # Gumbel-max trick: argmax(p / E), with E ~ Exp(1), samples in proportion to p, and never a p of 0.
            exponential = torch.rand_like(children).clamp_(min=1e-30).log_().neg_()
            index = index * self.CHILD_COUNT + (children / exponential).argmax(1)
        return index


class PrioritizedReplayBuffer(dqn.ReplayBuffer):
    """Has a priority p^alpha for each position of the ring. It is 0 wherever no valid row is."""

    config: "Config"

    def __init__(self, spaces: dqn.Spaces, config: "Config") -> None:
        if config.recency != 1:
            raise dqn.UsageError(f"--recency must be 1, got {config.recency}: the priorities determine the sampling")
        super().__init__(spaces, config)
        self.priorities = SumTree(self.capacity, self.device)
        self.beta = torch.full((), config.beta)  # a tensor, so that annealing it needs no new graph

    def to(self, device: torch.device) -> Self:
        self.priorities.levels = [level.to(device) for level in self.priorities.levels]
        self.beta = self.beta.to(device)
        return super().to(device)

    def fill_priorities(self, start: int, stop: int, priority: Tensor) -> None:
        """Set the priority of the rows with indices from start to stop."""
        position = torch.arange(start, stop, device=self.device) % self.capacity
        self.priorities.set_leaves(position, priority.expand(stop - start))

    def insert(self, rows: dqn.Batch, oldest_reference: int) -> None:
        """New rows get the highest priority, so that they are sampled soon."""
        highest = self.priorities.get_leaves()[: self.insert_count].max() if self else torch.ones_like(self.beta)
        self.fill_priorities(self.insert_count, self.insert_count + len(rows["reward"]), highest)
        super().insert(rows, oldest_reference)

    def evict_rows(self) -> None:
        start = max(self.first_index, self.insert_count - self.capacity)  # new rows have replaced earlier ones
        super().evict_rows()
        if start < self.first_index:
            self.fill_priorities(start, self.first_index, torch.zeros_like(self.beta))

    def sample(self, count: int, policy: dqn.Policy) -> dqn.Batch:
        """Sample with P(i) = p_i / sum p. The weights are (N P(i))^-beta, scaled to a maximum of 1."""
        index = self.priorities.sample_leaves(count)
        weight = self.priorities.get_leaves().index_select(0, index) ** -self.beta
        return self.fetch(index, policy) | {"index": index, "weight": weight / weight.max()}

    def update_priorities(self, index: Tensor, td_error: Tensor) -> None:
        # The offset keeps every transition's probability above 0.
        self.priorities.set_leaves(index, (td_error.abs() + 1e-6) ** self.config.alpha)

    def state_dict(self) -> dict[str, Any]:
        priority = self.priorities.get_leaves()[: min(self.insert_count, self.capacity)]
        return super().state_dict() | {"priority": priority.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "observations" not in state:
            state = dqn.convert_format_2_replay(state)  # it reorders the priorities with their rows
        super().load_state_dict(state)
        self.priorities = SumTree(self.capacity, self.device)
        row_index = torch.arange(self.first_index, self.insert_count)
        priority = state["priority"][row_index % len(state["priority"])]
        self.priorities.set_leaves((row_index % self.capacity).to(self.device), priority.to(self.device))


class Agent(dqn.Agent):
    """Gives the update access to the priorities."""

    replay: PrioritizedReplayBuffer  # set by PrioritizedRun.start()


def update_q_network(agent: Agent, optimizer: Optimizer, batch: dqn.Batch, _: None, config: "Config") -> dqn.Metrics:
    """DQN's gradient step, with an importance sampling weight on each row's loss. It updates the priorities."""
    error, q = dqn.compute_td_errors(agent, batch, config)
    loss = (batch["weight"] * dqn.td_loss(error, config)).mean()
    dqn.step_optimizer(optimizer, loss, [*agent.actor.parameters()])
    agent.replay.update_priorities(batch["index"], error.detach())
    return dict(q_value=q, td_loss=loss)


class PrioritizedRun(dqn.Run):
    """Connects the agent to the replay buffer, and anneals beta."""

    config: "Config"
    agent: Agent

    def start(self, agent: dqn.Agent, **components: dqn.Stateful) -> dqn.Policy:
        replay = components["replay"]
        assert isinstance(agent, Agent) and isinstance(replay, PrioritizedReplayBuffer)
        agent.replay = replay
        policy = super().start(agent, **components)
        self.update_beta()
        return policy

    def advance(self, step_count: int, metrics: dqn.Metrics) -> None:
        super().advance(step_count, metrics)
        self.update_beta()

    def update_beta(self) -> None:
        self.agent.replay.beta.fill_(1 - (1 - self.config.beta) * self.progress_remaining)


@dataclass(kw_only=True)
class Config(dqn.Config):
    recency: dqn.PositiveFloat = 1.0  # must be 1: the priorities determine the sampling
    alpha: dqn.Fraction = 0.6  # priority exponent: 0 is uniform, and 1 proportional to the TD error
    beta: dqn.Fraction = 0.4  # initial importance sampling exponent, annealed to 1

    agent_class = Agent
    replay_class = PrioritizedReplayBuffer
    update_fn = staticmethod(update_q_network)
    run_class = PrioritizedRun


if __name__ == "__main__":
    dqn.main(kind=Config)
