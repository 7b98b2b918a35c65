"""Recurrent PPO with a GRU (Cho et al. 2014, https://arxiv.org/abs/1406.1078), for partially observable envs.

    python docs/examples/recurrent_ppo.py --env docs/examples/recurrent_ppo.py:blind_cartpole

The actor keeps one hidden state per env, which is reset at each episode boundary. An update unrolls
the GRU over each env's rollout again, from its initial hidden state and with the same resets. So a
minibatch is a set of whole sequences, and truncated backpropagation through time (BPTT) covers at
most --num-steps steps, within one episode. A sequence keeps the reset steps of a simulator with
next-step autoreset, and the loss masks them out.

Outside training, call policy.reset() at the start of each episode. `evaluate` and watch.py do.
"""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import ppo


def blind_cartpole(render_mode: str | None = None) -> gym.Env:
    """CartPole without its two velocities, so one observation does not reveal the pole's motion."""
    env = gym.make("CartPole-v1", render_mode=render_mode)
    position_space = gym.spaces.Box(-5, 5, (2,))
    return gym.wrappers.TransformObservation(env, lambda observation: observation[[0, 2]], position_space)


class RecurrentActor(ppo.Actor):
    def __init__(self, spaces: ppo.Spaces, config: "Config") -> None:
        super().__init__(spaces, config)
        self.from_input = nn.Linear(self.encoder.size, 3 * config.memory)  # nn.GRUCell's weight_ih
        self.from_state = nn.Linear(config.memory, 3 * config.memory)  # nn.GRUCell's weight_hh
        self.body = ppo.mlp(config.memory, config.hidden, self.head.size, 0.01)
        self.hidden_state = torch.zeros(1, config.memory)  # [envs, memory]; not a buffer, so not saved

    def project_input(self, observation: Tensor) -> Tensor:
        """The GRU's input term. It has no recurrence, so one call can process a whole rollout."""
        return self.from_input(self.encoder(observation))

    def step_gru(self, input_term: Tensor, hidden_state: Tensor) -> Tensor:
        """nn.GRUCell, given the result of project_input()."""
        sizes = [2 * hidden_state.shape[-1], hidden_state.shape[-1]]
        input_gates, input_candidate = input_term.split(sizes, -1)
        state_gates, state_candidate = self.from_state(hidden_state).split(sizes, -1)
        reset_gate, update_gate = (input_gates + state_gates).sigmoid().chunk(2, -1)
        candidate = (input_candidate + reset_gate * state_candidate).tanh()
        return candidate.lerp(hidden_state, update_gate)  # h' = (1 - z) n + z h

    def reset_state(self, done: Tensor) -> None:
        """Policy.reset() calls this. The number of envs changes only when all of them are reset."""
        if len(done) != len(self.hidden_state) or done.device != self.hidden_state.device:
            self.hidden_state = torch.zeros(len(done), self.hidden_state.shape[1], device=done.device)
        self.hidden_state = self.hidden_state * ~done[:, None]

    def act(self, observation: Tensor, deterministic: bool) -> Tensor:
        self.hidden_state = self.step_gru(self.project_input(observation), self.hidden_state)
        return self.head.sample(self.output(self.hidden_state), deterministic)

    def unroll(self, observation: Tensor, done: Tensor, initial_state: Tensor) -> Tensor:
        """The hidden state after each observation, [steps, envs, memory]. done is [steps, envs]."""
        input_terms = self.project_input(observation.flatten(0, 1)).unflatten(0, done.shape)
        hidden_state = initial_state
        hidden_states = []
        for input_term, not_done in zip(input_terms.unbind(), (1 - done[..., None]).unbind()):
            hidden_states.append(self.step_gru(input_term, hidden_state))
            hidden_state = hidden_states[-1] * not_done
        return torch.stack(hidden_states)


class RecurrentAgent(nn.Module):
    """The actor and the critic share the GRU. With --actor-keys, the critic also reads the whole observation."""

    def __init__(self, spaces: ppo.Spaces, config: "Config") -> None:
        super().__init__()
        actor = config.actor_class(spaces, config)
        assert isinstance(actor, RecurrentActor)
        self.actor = actor
        self.is_asymmetric = bool(config.actor_keys)
        input_size = config.memory + (spaces.shape[0] if self.is_asymmetric else 0)
        self.critic = ppo.mlp(input_size, config.hidden, 1, 1.0)
        self.advantage_normalizer = ppo.AdvantageNormalizer()
        # The hidden state at the start of the current rollout.
        self.initial_state: Tensor = nn.Buffer(torch.zeros(config.num_envs, config.memory), persistent=False)
        self.step_fn: ppo.UpdateFn | None = None  # set by the first update(), which knows the device

    def get_value(self, hidden_states: Tensor, observation: Tensor) -> Tensor:
        """V(s), [steps * envs], from hidden states of [steps * envs, memory] and observations of [steps, envs, ...]."""
        inputs = torch.cat([hidden_states, observation.flatten(0, 1)], 1) if self.is_asymmetric else hidden_states
        return self.critic(inputs).squeeze(-1)

    def forward(self, sequences: ppo.Batch, action: Tensor) -> tuple[Tensor, ...]:
        """log pi(a|s), the entropy and V(s), each [steps * envs]. Reset steps have no gradient."""
        observation = sequences["observation"]
        hidden_states = self.actor.unroll(observation, sequences["done"], sequences["initial_state"]).flatten(0, 1)
        log_prob, entropy = self.actor.head(self.actor.output(hidden_states), action)
        outputs = (log_prob, entropy, self.get_value(hidden_states, observation))
        if "is_reset_step" not in sequences:
            return outputs
        return tuple(torch.where(sequences["is_reset_step"].flatten(), output.detach(), output) for output in outputs)


class RecurrentRun(ppo.Run):
    """Records the next rollout's initial hidden state after any evaluation, which resets a batched simulator."""

    def advance(self, step_count: int, metrics: ppo.Metrics) -> None:
        super().advance(step_count, metrics)
        assert isinstance(self.agent, RecurrentAgent)
        self.agent.initial_state = self.agent.actor.hidden_state


@torch.no_grad()
def build_batch(run: ppo.Run, rollout: ppo.Rollout) -> ppo.Batch:
    """As ppo.judge_rollout, but the tensors stay [steps, envs, ...]. initial_state is [envs, memory]."""
    agent, policy, config = run.agent, run.policy, run.config
    assert isinstance(agent, RecurrentAgent)
    actor = agent.actor
    action, reward = rollout["action"], rollout["reward"].float()
    terminated, truncated = rollout["terminated"].float(), rollout["truncated"].float()
    done = terminated.maximum(truncated)
    observation = policy.observe(rollout["observation"])
    next_observation = policy.observe(rollout["next_observation"])
    policy.normalizer.update(rollout["observation"])  # after observe(), so that pi_old is the policy that acted

    hidden_states = actor.unroll(observation, done, agent.initial_state).flatten(0, 1)
    log_prob, _ = actor.head(actor.output(hidden_states), action.flatten(0, 1))
    value = agent.get_value(hidden_states, observation).view_as(reward)
    # V(s') uses the hidden state before any reset, because a truncated episode bootstraps from it.
    next_hidden_states = actor.step_gru(actor.project_input(next_observation.flatten(0, 1)), hidden_states)
    next_value = agent.get_value(next_hidden_states, next_observation).view_as(reward)
    advantage = ppo.compute_advantages(
        reward, value, next_value, terminated, truncated, config.gamma, config.gae_lambda
    )
    batch = dict(observation=observation, done=done, initial_state=agent.initial_state, action=action)
    batch |= dict(old_log_prob=log_prob.view_as(reward), target=value + advantage)
    if "transition_index" in rollout:  # a row cannot be replaced within a sequence, so it is masked
        batch["is_reset_step"] = rollout["transition_index"] != torch.arange(config.num_envs, device=run.device)
        advantage = advantage.gather(1, rollout["transition_index"])  # keeps reset steps out of the statistics
    return batch | dict(advantage=agent.advantage_normalizer(advantage) if config.norm_adv else advantage)


def select_sequences(batch: ppo.Batch, env_index: Tensor) -> ppo.Batch:
    """The minibatch of these envs' whole sequences."""
    return {name: column.index_select(0 if name == "initial_state" else 1, env_index) for name, column in batch.items()}


def update_minibatch(
    agent: ppo.Agent, optimizer: Optimizer, minibatch: ppo.Batch, ent_coef: float, config: ppo.Config
) -> ppo.Metrics:
    """PPO's gradient step, which passes "observation" on to RecurrentAgent.forward."""
    rows: dict = {name: minibatch[name].flatten(0, 1) for name in ("action", "old_log_prob", "target", "advantage")}
    rows["observation"] = minibatch
    return ppo.update_minibatch(agent, optimizer, rows, ent_coef, config)


def update(
    agent: RecurrentAgent, optimizer: Optimizer, batch: ppo.Batch, ent_coef: float, config: ppo.Config, _: ppo.UpdateFn
) -> ppo.Metrics:
    """As ppo.update, but it shuffles envs instead of transitions, and graphs its own update_minibatch."""
    device = batch["action"].device
    agent.step_fn = agent.step_fn or ppo.GraphedUpdate(update_minibatch, config, device)
    minibatch_count = min(config.num_minibatches, config.num_envs)
    with ppo.learning(agent):
        for _epoch in range(config.update_epochs):
            for env_index in torch.randperm(config.num_envs, device=device).tensor_split(minibatch_count):
                metrics = agent.step_fn(agent, optimizer, select_sequences(batch, env_index), ent_coef, config)
            log_ratio = metrics.pop("log_ratio")
            metrics["approx_kl"] = (log_ratio.exp() - 1 - log_ratio).mean()
            if config.target_kl and metrics["approx_kl"].item() > config.target_kl:
                break
    return metrics


@dataclass(kw_only=True)
class Config(ppo.Config):
    env: str | Callable[..., gym.Env] = f"{__file__}:blind_cartpole"  # a partially observable env
    total_timesteps: ppo.PositiveInt = ppo.ScalableInt(300_000)  # env steps to train for, summed over all envs
    num_envs: ppo.PositiveInt = 64  # number of parallel envs
    num_steps: ppo.PositiveInt = 16  # steps per env in one rollout, and the length of truncated BPTT
    hidden: tuple[ppo.PositiveInt, ...] = (64,)  # sizes of the hidden layers after the GRU
    learning_rate: ppo.PositiveFloat = 3e-3  # Adam's step size
    update_epochs: ppo.PositiveInt = 6  # epochs over each rollout
    num_minibatches: ppo.PositiveInt = 2  # gradient steps per epoch, each on a subset of the envs
    memory: ppo.PositiveInt = 64  # size of the GRU's hidden state

    actor_class = RecurrentActor
    agent_class = RecurrentAgent  # type: ignore[assignment]
    run_class = RecurrentRun
    batch_fn = staticmethod(build_batch)
    update_fn = staticmethod(update)


if __name__ == "__main__":
    ppo.main(kind=Config)
