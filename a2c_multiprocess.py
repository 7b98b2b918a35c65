# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.13", "gymnasium[classic-control]>=1.4", "numpy>=2.4", "matplotlib>=3.11"]
# ///
"""Synchronous advantage actor-critic (A2C) with worker processes, in one file.

Play a few steps in many envs, and work out which actions turned out better than the critic expected. Take one
gradient step that makes those actions likelier, then throw the data away. The envs run in worker processes, but
this process alone holds the network. Under torchrun several such learners average their gradients.
Mnih et al. 2016, https://arxiv.org/abs/1602.01783

    python a2c_multiprocess.py --env CartPole-v1 --cuda
    python a2c_multiprocess.py --resume runs/NAME --total-timesteps 1e6
    torchrun --nproc-per-node 2 a2c_multiprocess.py --env CartPole-v1

Top to bottom: Config, networks, mathematics, the loop. Below the banner is the plumbing, which the loop knows as
EnvPool (steps the envs), Policy (runs the actor on their observations) and open_run (reports, saves and resumes).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(kw_only=True)
class Config:
    """Every setting. Each field is also a flag, and the comment beside it is that flag's help."""

    env: str | Callable[..., gym.Env] = "CartPole-v1"  # a registered id, module:Id or path/to/file.py:name
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # arguments for the env, as key=value
    seed: Whole = 1  # decides the first weights, the exploration and every env's random stream
    total_timesteps: Count = 700_000  # env steps to train for, summed over all envs
    num_envs: Count = 16  # envs played side by side
    hidden: tuple[Count, ...] = (64, 64)  # widths of the hidden layers
    learning_rate: Positive = 7e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0, so that the policy settles
    gamma: Fraction = 0.98  # discount: a reward k steps ahead counts gamma^k
    norm_obs: bool = True  # standardise observations by their running mean and spread

    norm_reward: bool = True  # divide rewards by the running spread of the discounted return
    init_std: Positive = 0.5  # spread of continuous actions at the start, measured in [-1, 1]
    num_steps: Count = 16  # steps per env in one rollout
    gae_lambda: Fraction = 0.95  # 0 trusts the critic after one step; 1 trusts the rollout's own rewards
    norm_adv: bool = True  # standardise each rollout's advantages
    vf_coef: NonNegative = 0.5  # weight of the critic's loss
    ent_coef: NonNegative = 0.0  # weight of the entropy bonus, which keeps the policy exploring
    anneal_ent: bool = False  # lower the entropy bonus linearly to 0
    max_grad_norm: Positive = 0.5  # longer gradients are scaled down to this length
    output_coef: NonNegative = 0.02  # weight of the pull towards 0 on the actor's logits or means

    cuda: bool = False  # use the GPU; without one, warn and use the CPU
    device: str | None = None  # any torch device, such as cuda:1 or mps; never falls back
    num_workers: Whole | None = None  # env subprocesses; 0 steps the envs in this process; None picks by cores
    threads: Count | None = None  # torch's CPU threads; None picks by the size of the network
    compile: bool = False  # torch.compile the networks: a slow start, for large ones
    run_dir: str | Path | None = None  # the run folder; None makes a new one in runs/
    resume: str | Path | None = None  # continue the run in this folder
    log_interval: Count = 2048  # env steps per row of metrics.csv
    save_seconds: NonNegative = 60.0  # time between checkpoints
    eval_episodes: Whole = 100  # episodes of the final evaluation; 0 skips it
    eval_max_steps: Count = 10_000  # evaluation cuts an episode off after this many steps
    tensorboard: bool = False  # also write TensorBoard events to the run folder


# ---- Networks ----


def mlp(inputs: int, hidden: Sequence[int], outputs: int, output_gain: float) -> nn.Sequential:
    """Tanh layers. Orthogonal weights keep the signal's size from layer to layer."""
    layers: list[nn.Module] = []
    gains = [math.sqrt(2)] * len(hidden) + [output_gain]
    for width, gain in zip([*hidden, outputs], gains):
        layer = nn.Linear(inputs, width)
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
        layers += [layer, nn.Tanh()]
        inputs = width
    return nn.Sequential(*layers[:-1])  # no activation after the last layer


class Categorical(nn.Module):
    """One softmax per action dimension. Discrete has one dimension; MultiDiscrete and MultiBinary have several."""

    def __init__(self, choices: Sequence[int]) -> None:
        super().__init__()
        # All dimensions get as many logits as the widest; a huge negative offset rules the spare ones out.
        # With one dimension there are none, and the offset is all 0.
        spare = torch.arange(max(choices)) >= torch.tensor(choices)[:, None]
        self.offset = nn.Buffer(-1e30 * spare)  # [action dims, choices]
        self.size = spare.numel()

    def sample(self, output: Tensor, deterministic: bool) -> Tensor:
        logits = output.view(-1, *self.offset.shape) + self.offset  # [batch, action dims, choices]
        if not deterministic:  # argmax(logits + Gumbel noise) is a draw from softmax(logits), and a cheap one
            logits = logits - torch.empty_like(logits).exponential_().log()
        return logits.argmax(-1)

    def forward(self, output: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """log pi(a|s) and the entropy, each [batch]."""
        log_probs = (output.view(-1, *self.offset.shape) + self.offset).log_softmax(-1)
        log_prob = log_probs.gather(-1, action[..., None]).sum((1, 2))  # of the choices that were taken
        entropy = -(log_probs.exp() * log_probs).sum((1, 2))  # H = -sum p log p
        return log_prob, entropy


class Gaussian(nn.Module):
    """One normal distribution per action dimension. The network gives the mean; the spread is learnt apart."""

    def __init__(self, size: int, std: float) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((size,), math.log(std)))
        self.size = size

    def sample(self, mean: Tensor, deterministic: bool) -> Tensor:
        return mean if deterministic else mean + self.log_std.exp() * torch.randn_like(mean)

    def forward(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """log pi(a|s) and the entropy, each [batch]."""
        log_scale = self.log_std.sum() + 0.5 * self.size * math.log(2 * math.pi)  # log prod(sigma sqrt(2 pi))
        z = (action - mean) * (-self.log_std).exp()  # [batch, action dims], in standard deviations
        log_prob = -0.5 * (z * z).sum(-1) - log_scale
        entropy = log_scale + 0.5 * self.size  # H = log prod(sigma sqrt(2 pi e)), the same in every state
        return log_prob, entropy.expand_as(log_prob)


class Actor(nn.Module):
    """The policy pi(a|s): all that acting needs."""

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.encoder = Encoder(spaces)  # a CNN for images; vectors pass through
        self.head = Categorical(spaces.choices) if spaces.choices else Gaussian(spaces.action_size, config.init_std)
        self.body = mlp(self.encoder.size, config.hidden, self.head.size, 0.01)  # small: start with no preference

    def act(self, observation: Tensor, deterministic: bool) -> Tensor:
        return self.head.sample(self.body(self.encoder(observation)), deterministic)  # [batch, action dims]


class Agent(nn.Module):
    """The actor, and the critic V(s) that judges it. They share only the encoder."""

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.actor = Actor(spaces, config)
        self.critic = mlp(self.actor.encoder.size, config.hidden, 1, 1.0)

    def value(self, observation: Tensor) -> Tensor:
        return self.critic(self.actor.encoder(observation)).squeeze(-1)

    def forward(self, observation: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        """log pi(a|s), the entropy and V(s), each [batch], and the actor's output."""
        features = self.actor.encoder(observation)
        output = self.actor.body(features)  # logits or means
        log_prob, entropy = self.actor.head(output, action)
        return log_prob, entropy, self.critic(features).squeeze(-1), output


# ---- Mathematics ----


def compute_advantages(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, truncated: Tensor, gamma: float, lam: float
) -> Tensor:
    """Generalised advantage estimation, for tensors of shape [steps, envs]."""
    # A time limit is not the end of the world: only a true termination drops the future.
    advantage = reward + gamma * next_value * (1 - terminated) - value  # starts as delta = r + gamma V(s') - V(s)
    # Either kind of ending cuts the sum, because the step after it belongs to another episode.
    carry = gamma * lam * (1 - terminated) * (1 - truncated)
    for t in reversed(range(len(reward) - 1)):
        advantage[t].addcmul_(carry[t], advantage[t + 1])  # A_t = delta_t + gamma lambda A_t+1, in place
    return advantage


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 - Var(target - V) / Var(target): 1 for a perfect critic, and 0 for one no better than a constant."""
    return 1 - (target - value).var(correction=0) / (target.var(correction=0) + 1e-8)


def a2c_loss(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """L = -mean(log pi(a|s) A), for tensors of shape [batch]."""
    # A step down this loss is a step up the expected return, but only for the policy that played. So A2C takes one.
    return -(log_prob * advantage).mean()


def average_gradients(parameters: list[Any]) -> None:
    """Under torchrun each learner, or rank, gets the mean of all ranks' gradients. Without it, this does nothing.

    Weights are never averaged: ranks start from the same ones and take the same step, so they stay equal.
    Workers take no part, with or without torchrun: they hold envs and no weights, so they have nothing to average.
    """
    if count_ranks() > 1:
        total = nn.utils.parameters_to_vector(parameter.grad for parameter in parameters)  # one message, not many
        collective(dist.all_reduce, total)  # the sum over ranks, left on every rank
        for parameter, part in zip(parameters, total.split([parameter.numel() for parameter in parameters])):
            parameter.grad = part.view_as(parameter) / count_ranks()


# ---- The loop ----


def collect_rollout(policy: Policy, envs: EnvPool, num_steps: int) -> dict[str, np.ndarray]:
    """Play num_steps in every env. The arrays are [steps, envs, ...], on the host."""
    rollout = []
    for _ in range(num_steps):
        observation = envs.observation
        action = policy.act(observation)  # one forward pass on the device, for all envs
        step = envs.step(action)  # each worker steps its envs on its own core; only bytes cross the pipes
        rollout.append((observation, action, step.reward, step.next_observation, step.terminated, step.truncated))
    names = ("observation", "action", "reward", "next_observation", "terminated", "truncated")
    return {name: np.array(column) for name, column in zip(names, zip(*rollout))}


@torch.no_grad()
def make_batch(rollout: dict, agent: Agent, policy: Policy, scale_reward: RewardScaler, config: Config) -> Batch:
    """Move a rollout to the device and judge its actions. The tensors are [steps * envs, ...]."""
    device = policy.device
    reward = to_device(scale_reward(rollout["reward"], rollout["terminated"] | rollout["truncated"]), device)
    terminated, truncated = to_device(rollout["terminated"], device), to_device(rollout["truncated"], device)
    action = to_device(rollout["action"], device).flatten(0, 1)
    observation = policy.observe(rollout["observation"]).flatten(0, 1)
    next_value = agent.value(policy.observe(rollout["next_observation"]).flatten(0, 1)).view_as(reward)
    policy.normalizer.update(rollout["observation"])  # only now, so that learning sees the inputs that acting saw
    value = agent.value(observation)
    advantage = compute_advantages(
        reward, value.view_as(reward), next_value, terminated, truncated, config.gamma, config.gae_lambda
    ).flatten()
    target = value + advantage  # what V(s) should have been
    if config.norm_adv:
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
    return dict(observation=observation, action=action, advantage=advantage, target=target)


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, ent_coef: float, config: Config) -> Batch:
    """Take one gradient step on the whole rollout, and return its diagnostics."""
    parameters = list(agent.parameters())
    log_prob, entropy, value, output = agent(batch["observation"], batch["action"])
    policy_loss = a2c_loss(log_prob, batch["advantage"])
    value_loss = nn.functional.mse_loss(value, batch["target"])
    loss = policy_loss + config.vf_coef * value_loss
    if ent_coef:
        loss = loss - ent_coef * entropy.mean()
    if config.output_coef:  # with no clip to limit a step, outputs can grow until no other action is ever tried
        loss = loss + config.output_coef * output.square().mean()
    optimizer.zero_grad()
    loss.backward()
    average_gradients(parameters)
    clip_gradients(parameters, config.max_grad_norm)
    optimizer.step()
    return dict(
        policy_loss=policy_loss,
        value_loss=value_loss,
        entropy=entropy,
        explained_variance=explained_variance(value, batch["target"]),
    )


def train(config: Config) -> Policy:
    """Train, save and evaluate a policy."""
    with join_ranks(config) as rank, open_run(config, rank=rank, gather=gather_ranks) as run:
        device, envs = run.device, run.envs
        agent = Agent(envs.spaces, config).to(device)
        optimizer = torch.optim.Adam(agent.parameters(), config.learning_rate, eps=1e-5, fused=True)
        scale_reward = RewardScaler(config, run.gather)
        policy = run.start(agent, optimizer=optimizer, scale_reward=scale_reward)  # wraps agent.actor; also resumes
        share_weights(agent)
        while run.step < config.total_timesteps:
            left = 1 - run.step / config.total_timesteps  # falls from 1 to 0 over the run
            optimizer.param_groups[0]["lr"] = config.learning_rate * (left if config.anneal_lr else 1)
            ent_coef = config.ent_coef * (left if config.anneal_ent else 1)
            rollout = collect_rollout(policy, envs, config.num_steps)
            batch = make_batch(rollout, agent, policy, scale_reward, config)
            losses = update(agent, optimizer, batch, ent_coef, config)
            run.advance(config.num_steps * config.num_envs, losses)  # reports, saves, and stops on Ctrl-C
    return policy


# ======================================================================================================================
# The algorithm ends here. A section marked "shared" is the same text in every script that has it.
# ======================================================================================================================

SCRIPT = "a2c_multiprocess"
__all__ = ["Config", "Policy", "TrainingError", "UsageError", "evaluate", "load", "load_config", "main", "train"]
__all__ += ["Agent", "Batch", "Diverged", "EnvPool", "Spaces", "make_env", "open_run", "to_device", "to_host", "update"]
__all__ += ["Actor", "Normalizer", "Run", "Step"]
__all__ += ["Count", "Fraction", "NonNegative", "Number", "Positive", "Whole"]
__all__ += ["RewardScaler", "collect_rollout", "compute_advantages", "make_batch", "a2c_loss"]
__all__ += ["average_gradients", "gather_ranks", "join_ranks", "share_weights"]

# ---- shared: imports that only the plumbing needs ----

import argparse
import ast
import atexit
import csv
import ctypes
import importlib.util
import inspect
import io
import itertools
import json
import multiprocessing.resource_tracker
import os
import pickle
import re
import select
import shlex
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from typing import Annotated, NamedTuple, get_args, get_origin, get_type_hints

from gymnasium.vector.utils import CloudpickleWrapper

# ---- Ranks: the learners that torchrun starts ----


def count_ranks() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def collective(operation: Callable, *args: Any) -> None:
    """Run an operation that every rank must join. If one has gone, say so, where gloo would name a socket."""
    try:
        operation(*args)
    except RuntimeError as error:
        raise TrainingError(f"another rank stopped or cannot be reached: see its output ({error})") from None


def gather_ranks(value: Any) -> list:
    """How ranks share their normalisation statistics, their episodes and the decision to stop."""
    values = [value] * count_ranks()
    if len(values) > 1:
        collective(dist.all_gather_object, values, value)
    return values


def share_weights(agent: nn.Module) -> None:
    """Start every rank from rank 0's weights: one seed need not give the same bits on two machines."""
    if count_ranks() > 1:
        for parameter in agent.parameters():
            collective(dist.broadcast, parameter.detach(), 0)


@contextmanager
def join_ranks(config: Any) -> Iterator[int]:
    """Meet the other ranks, if torchrun started any. Gives this one's number."""
    with ExitStack() as undo:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and count_ranks() == 1:
            cuda = (config.cuda or "cuda" in str(config.device)) and torch.cuda.is_available()
            backend = "cpu:gloo,cuda:nccl" if cuda and dist.is_nccl_available() else "gloo"
            collective(dist.init_process_group, backend)
            undo.callback(dist.destroy_process_group)
        yield dist.get_rank() if count_ranks() > 1 else 0


# ---- shared: gradient clipping ----


def clip_gradients(parameters: list[Any], max_norm: float) -> None:
    """nn.utils.clip_grad_norm_, without the sorting by device and dtype that is most of its time on a small network."""
    gradients = [parameter.grad for parameter in parameters]
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_div_(gradients, (norm / max_norm).clamp_(min=1))


# ---- shared: reward scaling ----


class RewardScaler:
    """Divides rewards by the spread of the discounted return, so that the critic's targets are near 1 in size."""

    def __init__(self, config: Config, gather: Gather) -> None:
        self.gamma, self.returns = config.gamma, np.zeros(config.num_envs)
        self.stats = Normalizer((), config.norm_reward, gather)
        self.state_dict, self.load_state_dict = self.stats.state_dict, self.stats.load_state_dict

    def __call__(self, reward: np.ndarray, ended: np.ndarray) -> np.ndarray:
        returns = np.empty_like(reward)  # [steps, envs]
        for t in range(len(reward)):
            returns[t] = self.gamma * self.returns + reward[t]
            self.returns = returns[t] * ~ended[t]
        self.stats.update(returns)
        return (reward / self.stats.std).clip(-10, 10) if self.stats.enabled else reward


# ---- shared: errors and settings ----


class UsageError(ValueError):
    """The run cannot start as asked."""


class TrainingError(RuntimeError):
    """An env or the learning failed."""


class Diverged(TrainingError):
    """The numbers are no longer finite, so they must not be saved."""

    def __init__(self, what: str) -> None:
        super().__init__(f"training diverged: {what}. Try a lower --learning-rate or smaller rewards.")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, raised where the state is consistent."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}.")
        self.number = number


Count = Annotated[int, "a whole number, 1 or more", lambda x: x >= 1]
Whole = Annotated[int, "a whole number, 0 or more", lambda x: 0 <= x < 2**63]
Number = Annotated[float, "a number", math.isfinite]
Positive = Annotated[float, "a number above 0", lambda x: 0 < x < 1e30]
NonNegative = Annotated[float, "a number, 0 or more", lambda x: 0 <= x < math.inf]
Fraction = Annotated[float, "a number from 0 to 1", lambda x: 0 <= x <= 1]
Batch = dict[str, Tensor]
Gather = Callable[[Any], list]  # one value in, every torchrun rank's value out


def alone(value: Any) -> list:
    """The Gather of a run with one rank."""
    return [value]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def convert(name: str, hint: Any, value: Any) -> Any:
    """Give a setting the type that its annotation names, or say what it should have been."""
    if type(None) in get_args(hint):
        return None if value is None else convert(name, get_args(hint)[0], value)
    if get_origin(hint) is tuple:
        return tuple(convert(name, get_args(hint)[0], item) for item in np.atleast_1d(value).tolist())
    if get_origin(hint) is not Annotated and hint not in (int, float):
        return value
    kind, expected, allowed = get_args(hint) or (hint, f"of type {hint.__name__}", math.isfinite)
    with suppress(TypeError, ValueError, OverflowError):
        typed = value if kind is str or isinstance(value, int) else float(value)  # so that 1e6 can be a count
        if kind(typed) == typed and allowed(typed):
            return kind(typed)
    raise UsageError(f"{flag(name)} must be {expected}, not {value}")


def check_settings(config: Config) -> dict[str, Any]:
    """Check and convert the settings in place. Return them as plain values, to be saved."""
    hints = get_type_hints(type(config), include_extras=True)
    vars(config).update({name: convert(name, hint, getattr(config, name)) for name, hint in hints.items()})
    if not isinstance(config.env, str) and not callable(config.env):
        raise UsageError("env must be an id or a function that builds the env: a live env cannot enter a worker")
    name = config.env if isinstance(config.env, str) else f"python:{getattr(config.env, '__name__', 'env')}"
    try:
        return plain({name: getattr(config, name) for name in hints} | {"env": name})
    except TypeError as error:
        raise UsageError(f"--env-kwargs: {error}. Build such an argument in a function, and pass that as env") from None


def say(text: str, end: str = "\n", error: bool = False) -> None:
    """Print. Neither a narrow code page nor a closed pipe may end a run."""
    stream = sys.stderr if error else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with suppress(OSError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream, flush=True)


# ---- shared: spaces ----


class Spaces:
    """Translates between an env's spaces and the network's: vectors or CHW images in, [-1, 1] or indices out."""

    def __init__(self, observations: Any, actions: Any) -> None:
        self.observations, self.actions, self.layout = observations, actions, ""
        try:
            self.shape: tuple[int, ...] = (gym.spaces.flatdim(observations),)
        except (ValueError, NotImplementedError):
            raise UsageError(f"no script takes observations of {observations}: wrap the env to fix a size") from None
        if isinstance(observations, gym.spaces.Box) and 2 <= len(shape := observations.shape) <= 4:
            channels_last = len(shape) > 2 and shape[-1] < min(shape[-3:-1])
            height, width = shape[-3:-1] if channels_last else shape[-2:]
            if min(height, width) >= 16:  # anything smaller is a table, and an MLP suits it
                self.layout = ("THWC" if channels_last else "TCHW")[-len(shape) :]
                self.shape = (self.shape[0] // (height * width), height, width)
        # Images stay bytes, to be small. Vectors stay float64 until they are standardised, to keep a small signal
        # on a large offset.
        kept = np.uint8 if self.layout else np.float64
        self.dtype = kept if gym.spaces.flatten_space(observations).dtype == kept else np.float32  # type: ignore

        self.choices: list[int] = []  # options in each action dimension; empty for continuous actions
        fits = ["ppo", "a2c_multiprocess"]
        if isinstance(actions, gym.spaces.Box):
            self.low, self.high = actions.low.astype(float).ravel(), actions.high.astype(float).ravel()
            bounded = (self.low >= -1e30) & (self.high <= 1e30)
            low, high = np.where(bounded, self.low, -1), np.where(bounded, self.high, 1)
            self.centre, self.radius = (high + low) / 2, (high - low) / 2
            fits += ["sac", "ddpg"] if bounded.all() else []
        elif isinstance(actions, gym.spaces.Discrete):
            self.choices, fits = [int(actions.n)], [*fits, "dqn"]
        elif isinstance(actions, gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
            self.choices = getattr(actions, "nvec", np.full(actions.shape, 2)).ravel().tolist()
        else:
            raise UsageError(f"no script takes actions of {actions}: wrap the env to take a Box or MultiDiscrete")
        if SCRIPT not in fits:
            raise UsageError(f"{SCRIPT}.py cannot act in {actions}. Use {' or '.join(f'{s}.py' for s in fits)}")
        self.action_size = int(np.prod(actions.shape))
        self.action_dtype = np.int64 if self.choices else np.float32

    def __str__(self) -> str:
        seen = f"{self.layout} images as {self.shape}" if self.layout else f"vectors of {self.shape[0]}"
        return f"{seen} -> " + (f"choices {self.choices}" if self.choices else f"{self.action_size} continuous")

    def encode(self, observation: Any) -> np.ndarray:
        """One observation of the env, as the network reads it."""
        if isinstance(self.observations, gym.spaces.Box):
            array, expected = np.asarray(observation, self.dtype), self.observations.shape
        else:
            array, expected = np.asarray(gym.spaces.flatten(self.observations, observation), self.dtype), self.shape
        if array.shape != expected:
            raise ValueError(f"the observation has shape {array.shape}, but its space says {expected}")
        return (np.moveaxis(array, -1, -3) if self.layout.endswith("C") else array).reshape(self.shape)

    def decode(self, actions: np.ndarray) -> list:
        """The network's actions, [envs, action dims], in the env's bounds, start, shape and dtype."""
        if self.choices:
            actions = actions.reshape(-1, *self.actions.shape) + getattr(self.actions, "start", 0)
            if isinstance(self.actions, gym.spaces.Discrete):
                return actions.tolist()
        else:
            actions = (self.centre + self.radius * actions).clip(self.low, self.high)
            actions = actions if self.actions.dtype.kind == "f" else actions.round()
        return [action.reshape(self.actions.shape) for action in actions.astype(self.actions.dtype)]


class Encoder(nn.Module):
    """Passes vectors through. Images go through the convolutions of Mnih et al. 2015, to `size` features."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.size, self.cnn = spaces.shape[0], nn.Sequential()
        if spaces.layout:
            low, high = float(spaces.observations.low.min()), float(spaces.observations.high.max())
            self.centre, self.scale = ((low + high) / 2, (high - low) / 4) if 0 < high - low < 1e30 else (0.0, 1.0)
            for inputs, outputs, kernel, stride in (self.size, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):
                padding = 0 if min(spaces.shape[1:]) >= 36 else kernel // 2  # or a small image shrinks to nothing
                self.cnn.extend([nn.Conv2d(inputs, outputs, kernel, stride, padding), nn.ReLU()])
            self.size, flat = 256, self.cnn(torch.zeros(spaces.shape)).numel() + spaces.shape[0]
            self.dense = nn.Sequential(nn.Linear(flat, self.size), nn.LayerNorm(self.size), nn.Tanh())

    def forward(self, observation: Tensor) -> Tensor:
        if observation.dim() == 2:
            return observation
        # A bright background switches ReLUs off for good, so each channel's mean goes round the convolutions.
        image = (observation - self.centre) / self.scale  # [batch, channels, height, width], from -2 to 2
        mean = image.mean((2, 3), keepdim=True)
        return self.dense(torch.cat([self.cnn(image - mean).flatten(1), mean.flatten(1)], 1))


# ---- shared: the device boundary ----


def pick_device(name: str | torch.device | None, cuda: bool = False) -> torch.device:
    """Decide the device, once. Under torchrun each rank takes its own GPU."""
    reason = "no CUDA device is visible" if torch.backends.cuda.is_built() else "this torch build is CPU-only"
    if name is None and cuda and not torch.cuda.is_available():
        say(f"warning: --cuda was given, but {reason}. Using the CPU.", error=True)
        return torch.device("cpu")
    name = name or (f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if cuda else "cpu")
    try:
        torch.zeros(1).to(name).cpu()
    except Exception as error:
        raise UsageError(f"--device {name} is unusable: {str(error).splitlines()[0]}. Try --device cpu") from None
    return torch.device(name)


def compile_networks(agent: nn.Module, device: torch.device) -> None:
    try:
        torch.compile(torch.neg)(torch.ones(2, device=device))  # fail now, not in the first update
    except Exception as error:
        raise UsageError(f"--compile cannot work here, so leave it out: {str(error).splitlines()[0]}") from None
    for network in agent, *agent.children():
        network.compile()


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """The one way in. Image bytes and indices cross as they are; the rest is cast first, as MPS has no float64."""
    dtype = array.dtype if array.dtype in (np.uint8, np.int64) else np.float32
    return torch.from_numpy(np.ascontiguousarray(array, dtype)).to(device)


def to_host(tensor: Tensor) -> np.ndarray:
    """The one way out. It waits for the device, so it has no place in a minibatch loop."""
    return tensor.detach().cpu().numpy()


class Normalizer:
    """A running mean and variance, in float64 on the host. Calling it standardises; only update() changes it."""

    def __init__(self, shape: tuple[int, ...], enabled: bool, gather: Gather = alone) -> None:
        self.enabled, self.gather, self.count = enabled and len(shape) < 3, gather, 0  # images stay bytes
        self.shape = shape if self.enabled else ()
        self.mean, self.variance, self.std = np.zeros(self.shape), np.ones(self.shape), np.ones(self.shape)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return ((array - self.mean) / self.std).clip(-10, 10) if self.enabled else array

    def update(self, array: np.ndarray) -> None:
        if self.enabled:
            rows = array.reshape(-1, *self.shape).astype(float)
            for count, mean, variance in self.gather((len(rows), rows.mean(0), rows.var(0))):
                self.count += count
                share, shift = count / self.count, mean - self.mean
                self.mean = self.mean + share * shift
                self.variance = (1 - share) * (self.variance + share * shift**2) + share * variance
            self.std = np.sqrt(self.variance) + 1e-8

    def state_dict(self) -> dict[str, Any]:
        return {name: np.asarray(getattr(self, name)).tolist() for name in ("count", "mean", "variance", "std")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: np.array(state[name]) for name in ("count", "mean", "variance", "std")})


class Policy:
    """An actor with its observation statistics. Call it with an env's observation to get an action for that env."""

    def __init__(self, actor: Actor, spaces: Spaces, device: torch.device, normalizer: Normalizer) -> None:
        self.actor, self.spaces, self.device, self.normalizer = actor, spaces, device, normalizer

    def __call__(self, observation: Any, deterministic: bool = True) -> Any:
        return self.spaces.decode(self.act(self.spaces.encode(observation)[None].copy(), deterministic))[0]

    def observe(self, observations: np.ndarray) -> Tensor:
        """Encoded observations, standardised and on the device."""
        return to_device(self.normalizer(observations), self.device)

    def act(self, observations: np.ndarray, deterministic: bool = False) -> np.ndarray:
        """Encoded observations, [envs, ...], to the network's actions, [envs, action dims]."""
        with torch.inference_mode():
            return to_host(self.actor.act(self.observe(observations), deterministic))


# ---- shared: workers ----

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
NO_MAIN_GUARD = 86  # the exit code of a worker that found itself running the calling program again


def make_env(env: str | Callable[..., gym.Env], kwargs: dict[str, Any]) -> gym.Env:
    """Build one env from an id, module:Id, path/to/file.py:name or a function."""
    source, _, name = env.rpartition(":") if isinstance(env, str) else ("", "", "")
    folder = str(Path(source).resolve().parent if source.endswith(".py") else Path.cwd())
    if source and folder not in sys.path:
        sys.path.append(folder)
    try:
        if source.endswith(".py"):
            key = f"env_file_{abs(hash(Path(source).resolve()))}"
            if key not in sys.modules and Path(source).is_file():
                spec: Any = importlib.util.spec_from_file_location(key, source)
                sys.modules[key] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules[key])
            if not callable(env := getattr(sys.modules.get(key), name, "")):
                raise UsageError(f"--env: {source} " + (f"defines no {name}" if key in sys.modules else "is missing"))
        built = gym.make(env, disable_env_checker=True, **kwargs) if isinstance(env, str) else env(**kwargs)
    except (gym.error.Error, ImportError) as error:
        hint = "Give a registered id, module:Id or file.py:name, and install the packages that it needs"
        raise UsageError(f"--env {source and source + ':'}{name}: {error}\n{hint}") from None
    except TypeError as error:
        if re.search("unexpected keyword argument|required .*argument|takes no arguments", str(error)):
            raise UsageError(f"--env-kwargs {kwargs} do not fit the env: {error}") from None
        raise
    if not isinstance(built, gym.Env):
        raise UsageError(f"--env must give a gymnasium.Env, not {type(built)}")
    return built


class Step(NamedTuple):
    """What one step did to every env. Each array is [envs, ...]."""

    reward: np.ndarray
    next_observation: np.ndarray  # where the action led, even if the episode ended there
    terminated: np.ndarray  # the task ended: there is no future
    truncated: np.ndarray  # a time limit cut it off: the future still counts
    observation: np.ndarray  # what to act on next: after an ending, the start of a new episode
    info: np.ndarray  # info[key], for the keys that were asked for
    episode_return: np.ndarray  # so far, this step included
    episode_length: np.ndarray


class EnvGroup:
    """The envs of one worker. Its answers hold bytes and spaces: never a tensor, never an env."""

    def __init__(self, indices: Sequence[int]) -> None:
        self.indices, self.steps = indices, 0
        self.current = 0  # the loops below count with this, so that an error can name its env
        self.envs: list[gym.Env] = []

    def serve(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self, method)(*args)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:  # as text, because not every exception survives pickling
            where = f"env {self.indices[self.current]} failed in {method}, at its step {self.steps}"
            raise TrainingError(f"\n{traceback.format_exc()}{where}: {type(error).__name__}: {error}") from error

    def build(self, env: CloudpickleWrapper, kwargs: dict[str, Any], registry: list[bytes]) -> list[tuple]:
        for entry in registry:
            with suppress(Exception):  # an entry that cannot be rebuilt matters only if it is asked for
                spec = pickle.loads(entry).fn
                gym.registry[spec.id] = spec
        for self.current in range(len(self.indices)):
            self.envs.append(make_env(env.fn, kwargs))
        return [(env.observation_space, env.action_space) for env in self.envs]

    def reset(self, seeds: list[int], max_steps: float, dtype: np.dtype) -> bytes:
        self.spaces = Spaces(self.envs[0].observation_space, self.envs[0].action_space)
        self.rows, self.max_steps = np.zeros(len(self.envs), dtype), max_steps
        self.totals = [(0.0, 0)] * len(self.envs)
        for self.current, index in enumerate(self.indices):
            self.restart(seeds[index])
        return self.rows.tobytes()

    def restart(self, seed: int | None = None) -> None:
        result = self.envs[self.current].reset(seed=seed)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], dict):
            raise TypeError("reset() must return (observation, info); the old Gym API returned only the first")
        self.rows["observation"][self.current], self.totals[self.current] = self.spaces.encode(result[0]), (0.0, 0)

    def step(self, data: bytes) -> bytes:
        self.steps += 1
        actions = np.frombuffer(data, self.spaces.action_dtype).reshape(len(self.envs), -1)
        keys = self.rows.dtype["info"].names or ()
        for self.current, action in enumerate(self.spaces.decode(actions)):
            result = self.envs[self.current].step(action)
            if len(result) != 5:
                raise TypeError(f"step() must return 5 values, not {len(result)}; the old Gym API had no `truncated`")
            observation, reward, terminated, truncated, info = result
            observation, reward = self.spaces.encode(observation), np.asarray(reward, float).item()
            total, length = self.totals[self.current]
            totals = self.totals[self.current] = (total + reward, length + 1)
            terminated, truncated = bool(terminated), bool(truncated) or length + 1 >= self.max_steps
            # Writing the row copies the observation, before a reset can overwrite an array that the env reuses.
            wanted = tuple([info[key] for key in keys])
            self.rows[self.current] = (reward, observation, terminated, truncated, observation, wanted, *totals)
            if terminated or truncated:
                self.restart()
        return self.rows.tobytes()

    def close(self) -> None:
        while self.envs:
            with suppress(Exception):  # must not hide the error that is ending the run
                self.envs.pop().close()


def spin(pipe: Any) -> bool:
    """Watch a pipe for a millisecond before sleeping on it: to wake a process can take longer than a cheap step."""
    if sys.platform != "win32":
        (watcher := select.poll()).register(pipe, select.POLLIN)
        deadline = time.monotonic() + 0.001
        while time.monotonic() < deadline:
            if watcher.poll(0):
                return True
            os.sched_yield()  # any process with real work goes first
    return False


def worker(pipe: Any, indices: Sequence[int]) -> None:
    """A subprocess: answer requests until the pipe closes. It holds envs, and no weights."""

    def leave_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        time.sleep(2)  # an env that is not stuck gets to close first
        os._exit(1)

    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # the parent saves first, then ends us
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=leave_with_parent, daemon=True).start()
    warnings.filterwarnings("ignore", ".*Overriding environment")  # the parent's registry got there first
    group = EnvGroup(indices)
    with suppress(EOFError, OSError):
        pipe.send_bytes(pickle.dumps("ready"))
        while True:
            spin(pipe)
            request = pipe.recv_bytes()
            try:
                reply = group.serve(*pickle.loads(request))
            except Exception as error:
                reply = error if isinstance(error, UsageError | TrainingError) else TrainingError(repr(error))
            pipe.send_bytes(pickle.dumps(reply))
    group.close()


@contextmanager
def children_ignore_signals() -> Iterator[None]:
    """A process started in this block cannot be stopped by Ctrl-C during its seconds of imports."""
    with ExitStack() as undo:
        if sys.platform == "win32":
            ctypes.windll.kernel32.SetConsoleCtrlHandler(None, True)
            undo.callback(ctypes.windll.kernel32.SetConsoleCtrlHandler, None, False)
        else:
            multiprocessing.resource_tracker.ensure_running()  # its first start would unblock the signals
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class EnvPool:
    """Steps config.num_envs envs in spawned workers. `check` is called while it waits, and may raise to stop."""

    def __init__(self, config: Config, info_keys: Sequence[str] = (), check: Callable = lambda: None) -> None:
        count = min(max(count_cores() - 1, 1), 4) if config.num_workers is None else config.num_workers
        self.num_envs, self.num_workers = config.num_envs, min(count, config.num_envs)
        self.shares = [share.tolist() for share in np.array_split(range(self.num_envs), self.num_workers or 1)]
        self.local, self.check, self.steps, self.waiting = EnvGroup(self.shares[0]), check, 0, True
        self.workers: list[tuple[Any, Any]] = []  # (pipe, process)
        try:
            registry = self.spawn() if self.num_workers else []
            env = CloudpickleWrapper(config.env)  # type: ignore[arg-type]
            self.request([("build", env, config.env_kwargs, registry)] * len(self.shares))
            built = [pair for reply in self.replies() for pair in reply]
            self.spaces = Spaces(*built[0])
            if any(str(Spaces(*pair)) != str(self.spaces) for pair in built):
                raise UsageError("--env must give the same spaces every time that it is built")
        except BaseException:
            self.close()
            raise
        seen, info = (self.spaces.dtype, self.spaces.shape), [(key, float) for key in info_keys]
        types = [float, seen, bool, bool, seen, info, float, int]
        self.dtype = np.dtype(list(zip(Step._fields, types)), align=True)  # one row per env, sent as raw bytes

    def spawn(self) -> list[bytes]:
        """Start the workers. Return Gymnasium's registry, so that they learn the ids registered in this process."""
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            os._exit(NO_MAIN_GUARD)  # this is a worker, importing an unguarded program; its parent will explain
        context, registry = multiprocessing.get_context("spawn"), []
        with children_ignore_signals():
            for share in self.shares:
                ours, theirs = context.Pipe()
                process = context.Process(target=worker, args=(theirs, share))
                process.start()
                self.workers.append((ours, process))
                theirs.close()  # or a dead worker's pipe would never read as closed
        atexit.register(self.close)
        torch.optim.Adam([torch.zeros(1)])  # the first optimizer imports for seconds: do that while the workers do
        for spec in gym.registry.values():
            with suppress(Exception):
                registry.append(pickle.dumps(CloudpickleWrapper(spec)))  # type: ignore[arg-type]
        self.replies()  # hear "ready" first: on Windows, a long message to a worker that never starts blocks for ever
        return registry

    def request(self, messages: list[tuple]) -> None:
        self.check()
        self.messages, self.waiting = messages, True
        for (pipe, _), message in zip(self.workers, messages):
            try:
                data = pickle.dumps(message)
            except Exception as error:
                raise UsageError(f"env cannot go to a worker ({error}). Build its parts inside it") from None
            with suppress(OSError):  # the worker is dead, and replies() will say why
                pipe.send_bytes(data)

    def replies(self) -> list:
        replies = [] if self.workers else [self.local.serve(*self.messages[0])]
        for (pipe, process), share in zip(self.workers, self.shares):
            try:
                while not (spin(pipe) or pipe.poll(0.1)):
                    self.check()
                    if not process.is_alive() and not pipe.poll():  # a child of the env may hold the pipe open
                        raise EOFError
                replies.append(pickle.loads(pipe.recv_bytes()))
            except (EOFError, OSError):
                process.join(5)
                if process.exitcode == NO_MAIN_GUARD:
                    fix = 'put the call to train() under `if __name__ == "__main__":`'
                    raise UsageError(f"each worker imports your program, so {fix}") from None
                died = f"the worker of env {', '.join(map(str, share))} died with exit code {process.exitcode}"
                raise TrainingError(f"{died} at its step {self.steps}. --num-workers 0 runs without one") from None
            if isinstance(replies[-1], Exception):
                raise replies[-1]
        self.waiting = False
        return replies

    def reset(self, seed: int | Sequence[int], max_steps: float = math.inf) -> np.ndarray:
        """Start new episodes. Seeds are hashed, so that no two envs or neighbouring runs share a stream."""
        seeds = (np.random.SeedSequence(seed).generate_state(self.num_envs) >> 1).tolist()
        self.episodes: list[tuple[int, float, int]] = []  # (env, return, length) of each that ends
        self.request([("reset", seeds, max_steps, self.dtype)] * len(self.shares))
        return self.wait().observation

    def send(self, actions: np.ndarray) -> None:
        """Start a step, with actions of shape [envs, action dims]. The caller is free until it calls wait()."""
        if not np.isfinite(actions).all():
            raise Diverged(f"the policy's action is not finite, at step {self.steps + 1} of the envs")
        actions, self.steps = np.asarray(actions, self.spaces.action_dtype), self.steps + 1
        self.request([("step", actions[share[0] : share[-1] + 1].tobytes()) for share in self.shares])

    def wait(self) -> Step:
        rows = np.frombuffer(bytearray().join(self.replies()), self.dtype)
        step = Step(*[rows[name] for name in Step._fields])
        for name in "reward", "next_observation", "observation":
            if np.count_nonzero(finite := np.isfinite(getattr(step, name))) < finite.size:
                what = f"a NaN or infinite {name.removeprefix('next_')}"
                raise TrainingError(f"env {np.argwhere(~finite)[0, 0]} returned {what} at its step {self.steps}")
        for i in (step.terminated | step.truncated).nonzero()[0].tolist():
            self.episodes.append((i, step.episode_return.item(i), step.episode_length.item(i)))
        self.observation = step.observation
        return step

    def step(self, actions: np.ndarray) -> Step:
        self.send(actions)
        return self.wait()

    def close(self) -> None:
        atexit.unregister(self.close)
        deadline = time.monotonic() + (1 if self.waiting else 10)  # one that owes an answer may be stuck
        with ExitStack() as last:  # runs even on a second Ctrl-C
            for pipe, process in self.workers:
                last.callback(process.join)
                last.callback(process.kill)
                pipe.close()
            for _, process in self.workers:
                process.join(max(deadline - time.monotonic(), 0))
        self.local.close()


# ---- shared: the run folder ----

FORMAT = 1
# The settings that a resumed run may change. The others decide what its saved state means.
CHANGEABLE = {"env", "env_kwargs", "total_timesteps", "cuda", "device", "num_workers", "threads", "compile", "run_dir"}
CHANGEABLE |= {"resume", "log_interval", "save_seconds", "eval_episodes", "eval_max_steps", "tensorboard"}
CHANGEABLE |= {"max_buffer_gb"}


def plain(value: Any) -> Any:
    """Only CPU tensors and plain values: what torch.load(weights_only=True) opens on any machine."""
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        if value.is_floating_point() and not value.isfinite().all():
            raise Diverged("a weight is not finite")
        return value
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, np.generic | Path | torch.device):
        return value.item() if isinstance(value, np.generic) else str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"a {type(value).__name__} cannot be saved")


def write(path: Path, content: bytes | dict) -> bool:
    """Replace a file atomically, so that a crash leaves the old one whole. A failure only warns."""
    partial, complete = path.with_name(path.name + ".tmp"), False
    try:
        with partial.open("wb") as file:
            file.write(content) if isinstance(content, bytes) else torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        complete = True
        for _ in range(3):
            with suppress(PermissionError):  # Windows, while another program has the file open
                return bool(partial.replace(path))
            time.sleep(0.05)
        return bool(partial.replace(path))
    except (OSError, RuntimeError) as error:
        if not complete:
            with suppress(OSError):
                partial.unlink()
        kept = f"The new one is {partial.name}" if complete else "Is the disk full?"
        warnings.warn(f"could not write {path}: {error}. {kept}", stacklevel=1)
        return False


@contextmanager
def opening(path: Path) -> Iterator[dict[str, Any]]:
    """Read a .pt file without running any of it. Whatever is wrong with its content becomes one clear refusal."""
    if not path.is_file():
        raise UsageError(f"{path} is missing: give the folder of a saved run")
    try:
        saved = {**torch.load(path, map_location="cpu", weights_only=True)}
        if saved["format"] != FORMAT:
            raise UsageError(f"{path} has format {saved['format']}, not {FORMAT}: open it with a newer {SCRIPT}.py")
        if saved["script"] != SCRIPT:
            raise UsageError(f"{path} was saved by {saved['script']}.py: open it with that script")
        yield saved
    except (UsageError, TrainingError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition('. ')[0][:200]}"
        raise UsageError(f"{path} is damaged, or not from this {SCRIPT}.py ({cause}). Use another run") from None


def command(kind: type, action: str, folder: str | Path, env: str) -> str:
    """The command line that opens a run, quoted for this platform's shell."""
    script = Path(getattr(sys.modules[kind.__module__], "__file__", f"{SCRIPT}.py"))
    words = ["python", script.name if script.parent == Path.cwd() else str(script), action, str(folder)]
    words += ["--env", "FILE.py:NAME" if env.startswith("python:") else env] if ":" in env else []
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def load_config(run_dir: str | Path, /, kind: type[Config] = Config, resume: bool = True, **changes: Any) -> Config:
    """A saved run's settings, with changes. train(load_config(folder, total_timesteps=...)) continues the run."""
    with opening(Path(run_dir, "checkpoint.pt" if resume else "policy.pt")) as saved:
        settings = {name: value for name, value in saved["config"].items() if name in kind.__dataclass_fields__}
        if resume and (unknown := sorted(saved["config"].keys() - settings.keys())):
            raise UsageError(f"{run_dir} has a setting {flag(unknown[0])}: resume it with the variant that saved it")
        if ":" in settings["env"] and changes.get("env") is None:
            again = command(kind, "--resume" if resume else "--eval", run_dir, settings["env"])
            raise UsageError(f"a run never imports code by itself. Pass its env again (env= in Python):\n  {again}")
    if not resume or "cuda" in changes:
        settings |= {"cuda": False, "device": None}
    env = changes.pop("env", None) or settings["env"]
    takes_kwargs = not callable(env) or inspect.signature(env).parameters
    changes["env_kwargs"] = (settings["env_kwargs"] if takes_kwargs else {}) | changes.get("env_kwargs", {})
    settings |= {"env": env, "run_dir": None, "resume": run_dir if resume else None} | changes
    return kind(**settings)


def restore_policy(run_dir: str | Path, config: Config, spaces: Spaces, device: torch.device) -> Policy:
    with opening(Path(run_dir, "policy.pt")) as saved, torch.random.fork_rng([]):  # keep the caller's random stream
        policy = Policy(Actor(spaces, config), spaces, device, Normalizer(spaces.shape, config.norm_obs))
        restore(saved, spaces, {"actor": policy.actor, "normalizer": policy.normalizer})
    policy.actor.to(device)
    return policy


def restore(saved: dict[str, Any], spaces: Spaces, parts: dict[str, Any]) -> None:
    if saved["spaces"] != str(spaces):
        raise UsageError(f"the run maps {saved['spaces']}, but this env {spaces}. Check --env and --env-kwargs")
    for name, part in parts.items():
        part.load_state_dict(saved[name])


def draw_curve(rows: list[dict[str, float]], columns: list[str], title: str) -> bytes:
    """The return, large, and each diagnostic beside it, as a PNG."""
    from matplotlib.figure import Figure  # not pyplot: no window, and the caller's backend stays as it is

    names = [name for name in columns if name not in ("step", "seconds")]
    figure, image, width = Figure((12, 4.4)), io.BytesIO(), 2 + len(names) // 2
    grid = figure.add_gridspec(2, width, left=0.06, right=0.98, top=0.86, wspace=0.45, hspace=0.45)
    for i, name in enumerate(names):
        axes = figure.add_subplot(grid[(i - 1) % 2, 2 + (i - 1) // 2] if i else grid[:, :2])
        axes.plot([row["step"] for row in rows], [row.get(name, math.nan) for row in rows], ".-", markersize=2)
        axes.set_title(name.replace("_", " "), fontsize=10)
        axes.xaxis.set_major_formatter(lambda step, _: f"{step / 1e6:g}M" if step >= 1e6 else f"{step / 1e3:g}k")
        axes.tick_params(labelsize=8)
        axes.grid(alpha=0.3)
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("env steps", fontsize=10)
    figure.savefig(image, dpi=90)
    return image.getvalue()


class Run:
    """The bookkeeping of one training run: step count, reports, saves and signals. open_run() makes one."""

    envs: EnvPool

    def __init__(self, config: Config, rank: int, gather: Gather) -> None:
        self.config, self.settings, self.rank, self.gather = config, check_settings(config), rank, gather
        self.device, self.step = pick_device(config.device, config.cuda), 0
        self.signal, self.signalled = 0, math.inf  # which signal came, and when
        self.folder = Path(config.resume or config.run_dir or "runs")
        self.rows: list[dict[str, float]] = []
        self.parts: dict[str, Any] = {}  # what to save; empty while this process must not
        self.board: Any = None
        if config.resume:
            saved = check_settings(load_config(config.resume, type(config), env=config.env))
            for name in sorted(saved.keys() - CHANGEABLE):
                if saved[name] != self.settings[name]:
                    raise UsageError(f"{flag(name)} is {saved[name]} in {self.folder}, and resuming cannot change it")
            if config.run_dir and Path(config.run_dir).resolve() != self.folder.resolve():
                raise UsageError("--resume continues a run in its own folder: drop --run-dir, or copy the folder first")
        if config.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise UsageError("--tensorboard needs a package: pip install tensorboard")

    def on_signal(self, number: int, _: Any) -> None:
        """Only take note, so that no update or save is cut in half. A second Ctrl-C does leave at once."""
        if time.monotonic() > self.signalled + 0.2:  # not sooner: a launcher may pass the same signal on twice
            self.parts = {}
            raise Interrupted(number)
        self.signal, self.signalled = number, min(self.signalled, time.monotonic())

    def check_signal(self) -> None:
        """advance() normally stops the run. If the envs keep it waiting, stop between or during their steps."""
        if time.monotonic() > self.signalled + 1:
            raise Interrupted(self.signal)

    def create_folder(self) -> None:
        name = re.sub(r"[^A-Za-z0-9-]+", "_", self.settings["env"].rpartition(":")[2])[:60]
        name = f"{SCRIPT}-{name}-{self.config.seed}-{time.strftime('%Y%m%d-%H%M%S')}"
        try:
            for n in itertools.count(1):
                self.folder = Path(self.config.run_dir or f"runs/{name}{f'-{n}' if n > 1 else ''}")
                self.folder.mkdir(parents=True, exist_ok=True)
                if not any((self.folder / file).exists() for file in ("checkpoint.pt", "policy.pt", "metrics.csv")):
                    with suppress(FileExistsError):
                        return (self.folder / "config.json").touch(exist_ok=False)  # only one run can win this
                if self.config.run_dir:
                    raise UsageError(f"{self.folder} already holds a run: --resume it, or choose another --run-dir")
        except OSError as error:
            raise UsageError(f"cannot make the run folder ({error}): choose another --run-dir") from None

    def start(self, agent: Agent, **parts: Any) -> Policy:
        """Name all else that has a state_dict() to save. A resumed run gets its state back here."""
        config, spaces = self.config, self.envs.spaces
        normalizer = Normalizer(spaces.shape, config.norm_obs, self.gather)
        self.policy = Policy(agent.actor, spaces, self.device, normalizer)
        parts |= {"agent": agent, "normalizer": normalizer}
        if config.resume:
            with opening(self.folder / "checkpoint.pt") as saved:
                self.step, self.rows = saved["step"], saved["rows"]
                if config.total_timesteps < min(self.step, saved["config"]["total_timesteps"]):
                    raise UsageError(f"--total-timesteps is below the {self.step} steps that the run has taken")
                restore(saved, spaces, parts)
                torch.manual_seed(config.seed + self.step)  # for the device, which may be another one now
                torch.set_rng_state(saved["random"])
        if self.rank:  # each rank explores in its own way
            torch.manual_seed(np.random.SeedSequence([config.seed, self.rank, self.step]).generate_state(1)[0])
        if config.compile:
            compile_networks(agent, self.device)
        self.envs.reset([config.seed, 1 + self.rank, self.step])
        self.began = self.shown = self.saved = time.monotonic()
        self.first_step, self.seconds = self.step, self.rows[-1]["seconds"] if self.rows else 0.0
        self.episodes: list[tuple[int, float, int]] = []
        if self.rank == 0:
            if not config.resume:
                self.create_folder()
            self.parts = parts
            versions = {module.__name__: str(module.__version__) for module in (torch, gym, np)}
            record = {"script": SCRIPT, **self.settings, "versions": versions | {"python": sys.version.split()[0]}}
            write(self.folder / "config.json", json.dumps(record, indent=2).encode())
            if not config.resume:
                self.save()  # from here on, there is always a checkpoint to go back to
            if config.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                self.board = SummaryWriter(self.folder, purge_step=self.step + 1)
            workers = f"{config.num_envs} envs, {self.envs.num_workers} workers"
            say(f"{SCRIPT} | {self.settings['env']} | {self.device} | {spaces} | {workers} | {self.folder}")
        return self.policy

    def advance(self, steps: int, losses: dict[str, Any]) -> None:
        """Count the steps just learnt from. Report, save or stop if it is time."""
        config, before, now = self.config, self.step, time.monotonic()
        news = self.gather((self.signal, self.envs.episodes))
        self.step, self.envs.episodes = self.step + steps * len(news), []
        self.episodes += [episode for _, episodes in news for episode in episodes]
        stop, finished = max(number for number, _ in news), self.step >= config.total_timesteps
        if stop or finished or self.step // config.log_interval > before // config.log_interval:
            self.report(losses, now, finished)
        if stop:
            raise Interrupted(stop)
        if self.parts and not finished and now > self.saved + config.save_seconds:
            self.save()

    def report(self, losses: dict[str, Any], now: float, finished: bool) -> None:
        row = {"step": self.step, "seconds": round(self.seconds + now - self.began, 3)}
        if self.episodes:
            row["episode_return"], row["episode_length"] = np.mean(self.episodes, 0)[1:].tolist()
        elif self.rows:  # none ended since the last row, so its figures stand
            row |= {name: value for name, value in self.rows[-1].items() if name.startswith("episode_")}
        tensors = {name: loss.mean() for name, loss in losses.items() if isinstance(loss, Tensor)}
        means = to_host(torch.stack([*tensors.values()])).tolist() if tensors else []  # one read for them all
        for name, value in (losses | dict(zip(tensors, means))).items():
            row[name] = float(f"{value:.6g}")
            if not math.isfinite(value):
                raise Diverged(f"{name} is {value} at step {self.step}")
        self.rows.append(row)
        self.episodes.clear()
        if self.board:
            for name in row.keys() - {"step", "seconds"}:
                self.board.add_scalar(name, row[name], self.step)
        terminal = sys.stdout is not None and sys.stdout.isatty()
        if self.rank == 0 and (finished or now > self.shown + (0.2 if terminal else 2)):
            self.shown, total = now, max(self.config.total_timesteps, self.step)
            speed = (self.step - self.first_step) / max(now - self.began, 1e-3)
            left = "{}:{:02}".format(*divmod(round((total - self.step) / speed), 60))
            recent = f"{row['episode_return']:.2f}" if "episode_return" in row else "-"
            text = f"step {self.step:>9,}  return {recent:>8}  {speed:6.0f} steps/s  {left} left"
            bar = "#" * (12 * self.step // total)
            say(f"[{bar:.<12}] {text}  " if terminal else text, end="\r" if terminal and not finished else "\n")
            self.write_metrics()

    def write_metrics(self) -> list[str]:
        """The whole table is replaced, so that neither a crash nor a resume can leave a broken or repeated row."""
        names = dict.fromkeys(itertools.chain(("step", "seconds", "episode_return", "episode_length"), *self.rows))
        writer = csv.DictWriter(table := io.StringIO(), list(names), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        write(self.folder / "metrics.csv", table.getvalue().encode())
        return list(names)

    def save(self) -> bool:
        head = dict(format=FORMAT, script=SCRIPT, step=self.step, config=self.settings, spaces=str(self.envs.spaces))
        state = plain({name: part.state_dict() for name, part in self.parts.items()})  # refuses NaN weights
        policy = head | {"actor": plain(self.policy.actor.state_dict()), "normalizer": state["normalizer"]}
        state |= head | {"rows": self.rows, "random": torch.get_rng_state()}
        saved = write(self.folder / "policy.pt", policy) & write(self.folder / "checkpoint.pt", state)
        columns = self.write_metrics()
        if self.rows:
            title = f"{SCRIPT} on {self.settings['env']}, seed {self.config.seed}"
            write(self.folder / "curve.png", draw_curve(self.rows, columns, title))
        self.saved = time.monotonic()
        return saved


@contextmanager
def open_run(config: Config, info_keys: Sequence[str] = (), rank: int = 0, gather: Gather = alone) -> Iterator[Run]:
    """Set up a run. However the block ends, save what is sound, end the workers and undo all global changes."""
    run = Run(config, rank, gather)
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                undo.callback(signal.signal, number, signal.signal(number, run.on_signal) or signal.SIG_DFL)
        run.envs = undo.enter_context(closing(EnvPool(config, info_keys, run.check_signal)))
        undo.callback(lambda: run.board and run.board.close())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        large = run.envs.spaces.layout or max(config.hidden, default=0) >= 256  # threads only slow a small network
        torch.set_num_threads(config.threads or (min(torch.get_num_threads(), count_cores(), 8) if large else 1))
        undo.callback(torch.set_flush_denormal, torch.tensor(1e-40).item() == 0)
        torch.set_flush_denormal(True)  # Adam's averages decay into denormal floats, which CPUs handle very slowly
        torch.manual_seed(config.seed)
        try:
            yield run
        except BaseException as error:
            if run.parts:
                if not isinstance(error, Diverged):
                    with suppress(Diverged):
                        run.save()
                again = command(type(config), "--resume", run.folder, run.settings["env"])
                if callable(config.env):  # perhaps from a notebook cell, which no command line can name
                    again = f"train(load_config({str(run.folder)!r}, env={run.settings['env'].partition(':')[2]}))"
                say(f"\nContinue from the last good checkpoint with:\n  {again}", error=True)
            raise
        if rank == 0:
            if not run.save():
                raise TrainingError(f"the result could not be saved in {run.folder}: see the warning above")
            if config.eval_episodes:
                write(run.folder / "eval.json", score(run.policy, run.envs, config, run.step))
            say(f"saved in {run.folder}")


# ---- shared: loading, evaluation and the command line ----


def load(run_dir: str | Path, env: Any = None, device: str | torch.device = "cpu") -> Policy:
    """A saved policy. Unless the run's env is a plain registered id, pass it again: it is built to read its spaces."""
    config = load_config(run_dir, resume=False, env=env)
    with nullcontext(env) if isinstance(env, gym.Env) else make_env(config.env, config.env_kwargs) as built:
        spaces = Spaces(built.observation_space, built.action_space)
    return restore_policy(run_dir, config, spaces, pick_device(device))


def play(policy: Policy, envs: EnvPool, episodes: int, seed: int, max_steps: int) -> list[float]:
    """Returns of the deterministic policy. Each env has a quota, or short episodes would crowd out long ones."""
    envs.reset([seed, 0, 0], max_steps)
    quota, results = [len(range(i, episodes, envs.num_envs)) for i in range(envs.num_envs)], []
    while any(quota):
        envs.step(policy.act(envs.observation, deterministic=True))
        for i, total, length in envs.episodes:
            if quota[i]:
                quota[i] -= 1
                results.append((total, length))
        envs.episodes.clear()
    if capped := sum(length >= max_steps for _, length in results):
        say(f"note: {capped} of {episodes} episodes stopped at the cap of {max_steps} steps (--eval-max-steps)")
    return [total for total, _ in results]


def evaluate(policy: Policy, env: gym.Env, episodes: int = 10, seed: int = 0, max_steps: int = 10_000) -> list[float]:
    """The deterministic policy's return in each of some episodes of an env, which stays open."""
    envs = EnvPool(Config(env=lambda: env, num_envs=1, num_workers=0))
    if str(envs.spaces) != str(policy.spaces):
        raise UsageError(f"the policy maps {policy.spaces}, but this env {envs.spaces}")
    return play(policy, envs, convert("episodes", Whole, episodes), seed, max_steps)


def score(policy: Policy, envs: EnvPool, config: Config, step: int) -> bytes:
    """Evaluate on seeds that training never used. Print the result, and return the content of eval.json."""
    returns = play(policy, envs, config.eval_episodes, config.seed, config.eval_max_steps)
    mean, std = float(np.mean(returns)), float(np.std(returns))
    say(f"evaluation at step {step:,}: mean return {mean:.2f} +- {std:.2f} over {len(returns)} episodes")
    return json.dumps(dict(mean_return=mean, std_return=std, episodes=len(returns), step=step), indent=2).encode()


def evaluate_folder(folder: Path, config: Config) -> None:
    """--eval. The eval.json of a finished run is left as it is."""
    check_settings(config)
    convert("eval_episodes", Count, config.eval_episodes)
    device = pick_device(config.device, config.cuda)
    with opening(folder / "policy.pt") as saved:
        step = saved["step"]
    with closing(EnvPool(config)) as envs:
        result = score(restore_policy(folder, config, envs.spaces, device), envs, config, step)
    if not (folder / "eval.json").exists():
        write(folder / "eval.json", result)


def key_value(text: str) -> tuple[str, Any]:
    """One of --env-kwargs: the value is JSON, or a Python literal, or else a string."""
    key, value = text.split("=", 1)
    for parse in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError):
            return key, parse(value)
    return key, value


def parse_flags(argv: Sequence[str] | None, kind: type[Config]) -> dict[str, Any]:
    """Make a flag of each field of the Config. Return only those that were given."""
    about = (sys.modules[kind.__module__].__doc__ or "").partition("\n")[0]
    parser = argparse.ArgumentParser(None, "%(prog)s [flags]", about, argument_default=argparse.SUPPRESS)
    source = "".join(inspect.getsource(base) for base in reversed(kind.__mro__[:-1]))
    comments = dict(re.findall(r"^ +(\w+):.*?  # (.*)", source, re.MULTILINE))
    options: dict[type, dict[str, Any]] = {
        bool: dict(action=argparse.BooleanOptionalAction),
        tuple: dict(nargs="+"),
        dict: dict(nargs="+", action="extend", type=key_value, metavar="KEY=VALUE"),
    }
    for name, default in vars(kind()).items():
        names, text = [flag(name), *["--env-id"] * (name == "env")], f"{comments.get(name, '')} (default: {default})"
        parser.add_argument(*names, help=text.replace("%", "%%"), **options.get(type(default), {"metavar": "X"}))
    parser.add_argument("--eval", metavar="DIR", help="evaluate the run in this folder, without training")
    flags = vars(parser.parse_args(argv))
    return flags | {"env_kwargs": dict(flags.get("env_kwargs", ()))}


def main(argv: Sequence[str] | None = None, kind: type[Config] = Config, trainer: Callable = train) -> None:
    """The command line. A variant passes its own Config class and train function."""
    flags = parse_flags(argv, kind)
    try:
        if "eval" in flags:
            folder = Path(flags.pop("eval"))
            if fixed := sorted(flags.keys() - (CHANGEABLE - {"resume", "total_timesteps"} | {"seed", "num_envs"})):
                raise UsageError(f"{flag(fixed[0])} does not go with --eval")
            evaluate_folder(folder, load_config(folder, kind, resume=False, **flags))
        elif "resume" in flags:
            trainer(load_config(flags.pop("resume"), kind, **flags))
        else:
            trainer(kind(**flags))
    except (UsageError, TrainingError, KeyboardInterrupt) as error:
        say(f"{SCRIPT}: {str(error) or 'stopped.'}", error=True)
        if isinstance(error, KeyboardInterrupt):
            sys.exit(128 + getattr(error, "number", signal.SIGINT))
        sys.exit(2 if isinstance(error, UsageError) else 1)


if __name__ == "__main__":  # each worker imports this file again, and must not start training too
    main()
