# /// script
# requires-python = ">=3.14"
# dependencies = ["torch>=2.16", "gymnasium[classic-control]>=1.4", "numpy>=2.6", "matplotlib>=3.11", "filelock>=4.8"]
# ///
"""Soft Actor-Critic (SAC), in one file.

The critics learn the value Q(s, a) of each action from a replay buffer. The actor maximizes that value plus the
entropy of its own policy, weighted by a temperature alpha that is tuned during training. Exploration is therefore
part of the objective, and needs no noise schedule. Haarnoja et al. 2018, https://arxiv.org/abs/1812.05905

    python sac.py --env Pendulum-v1 --cuda
    python sac.py --resume runs/NAME --total-timesteps 1e6
    python sac.py --eval runs/NAME

Start at train(). The file has four parts: 1. the algorithm, 2. its data (Policy, normalizers, ReplayBuffer),
3. the envs and their worker processes (SubprocVecEnv, BatchedVecEnv), and 4. infrastructure (Spaces, graphs,
Run, checkpoints and the command line). Field types such as PositiveInt are checked when a run starts.
"""

from __future__ import annotations

import argparse
import ast
import copy
import csv
import difflib
import importlib.metadata
import inspect
import io
import json
import math
import multiprocessing.connection
import os
import pickle
import random
import re
import runpy
import select
import shlex
import signal
import sys
import threading
import time
import traceback
import uuid
import warnings
import weakref
import zlib
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from dataclasses import dataclass, field, fields
from datetime import datetime
from functools import partial, update_wrapper
from itertools import chain
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self, get_args, get_origin, get_type_hints

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from filelock import FileLock
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor, nn
from torch.optim import Optimizer

SCRIPT = "sac"  # saved with each run; an edited copy can use another name
MANY_ENVS = 128


class ScalableInt(int):
    """A default that get_scaled_defaults() replaces in a run with MANY_ENVS envs or more."""


class ScalableFloat(float):
    """The same for a float."""


@dataclass(kw_only=True)
class Config:
    """Each field is also a command-line flag, and its comment is the flag's help."""

    env: str | Callable | gym.vector.VectorEnv = "Pendulum-v1"  # an id, module:Id or path/to/file.py:name
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # arguments for the env, as key=value
    seed: NonNegativeInt = 1  # seeds the initial weights, exploration and every env
    total_timesteps: PositiveInt = ScalableInt(15_000)  # env steps to train for, summed over all envs
    num_envs: PositiveInt = 1  # number of parallel envs
    hidden: tuple[PositiveInt, ...] = (128, 128)  # sizes of the hidden layers
    learning_rate: PositiveFloat = ScalableFloat(1e-3)  # Adam's step size
    anneal_lr: bool = True  # anneal the networks' learning rate linearly to 0
    gamma: Fraction = 0.99  # discount factor: a reward k steps ahead has weight gamma^k
    norm_obs: bool = True  # normalize observations with running, outlier-robust statistics
    norm_reward: bool = True  # divide rewards by a running scale of the discounted return
    buffer_size: PositiveInt = 1_000_000  # capacity of the replay buffer, in transitions
    batch_size: PositiveInt = ScalableInt(128)  # transitions per gradient step
    recency: PositiveFloat = 3.0  # a sample's age is buffer length * U(0, 1)^recency; 1 is uniform
    learning_starts: NonNegativeInt = ScalableInt(500)  # env steps with random actions before the first update
    updates_per_step: PositiveFloat = ScalableFloat(2.0)  # update-to-data ratio: gradient steps per transition
    n_step: PositiveInt = ScalableInt(2)  # rewards in each TD target before it bootstraps
    layer_norm: bool = True  # layer normalization in the critics, which limits extrapolation error
    tau: Fraction = 0.01  # Polyak averaging coefficient of the target networks
    policy_frequency: PositiveInt = ScalableInt(4)  # critic updates per actor update
    num_critics: PositiveInt = 2  # their minimum counters overestimation bias (clipped double Q)
    alpha: PositiveFloat = ScalableFloat(1.0)  # initial temperature: the coefficient of the entropy bonus
    autotune: bool = True  # learn alpha, so that the entropy approaches target_entropy
    target_entropy: float = -0.5  # per action dimension, for actions in [-1, 1]

    observe: ObservationMode = "auto"  # read observations as a vector or an image; auto infers it
    actor_keys: tuple[str, ...] = ()  # the Dict keys that the actor reads; the critic reads all
    autoreset_mode: AutoresetMode | None = None  # same-step or next-step, if a simulator does not declare it
    cuda: bool = False  # use the GPU; without one, warn and use the CPU
    device: str | None = None  # any torch device, such as cuda:1 or mps; never falls back
    cuda_graphs: bool = False  # on CUDA, replay updates and action selection as CUDA graphs
    compile: bool = False  # compile the gradient step: a slower start and a faster run
    num_workers: NonNegativeInt | None = None  # env subprocesses; 0 uses none; None picks by core count
    threads: PositiveInt | None = None  # torch's CPU threads; None picks by network size
    run_dir: str | Path | None = None  # the run directory; None creates one in runs/
    resume: str | Path | None = None  # continue the run in this directory
    warm_start: str | Path | None = None  # start from the networks and normalizer in this directory
    check_actor: bool = True  # on load or resume, reject weights on which this actor acts differently
    log_interval: PositiveInt = ScalableInt(500)  # env steps per row of metrics.csv
    track_info: tuple[str, ...] = ()  # info keys to log per episode: KEY (last step), KEY:max or KEY:sum
    save_seconds: NonNegativeFloat = 60.0  # time between checkpoints
    max_buffer_gb: PositiveFloat = 8.0  # reject a replay buffer larger than this
    eval_episodes: NonNegativeInt = 100  # episodes per evaluation; 0 skips it
    eval_max_steps: PositiveInt = 100_000  # truncates evaluation episodes if the env has no time limit
    eval_interval: NonNegativeInt = 0  # env steps between evaluations that select best/; 0 for none
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)  # overrides env_kwargs in evaluations
    eval_sampled: bool = False  # evaluate the stochastic policy instead of the deterministic one
    tensorboard: bool = False  # also write TensorBoard events to the run directory

    # Extension points, which a subclass can set. None selects the default, named in the comment.
    actor_class: ClassVar[type[Actor] | None] = None  # Actor
    agent_class: ClassVar[type[Agent] | None] = None  # Agent
    replay_class: ClassVar[type[ReplayBuffer] | None] = None  # ReplayBuffer
    update_fn: ClassVar[Callable[..., Metrics] | None] = None  # update; a staticmethod
    wrapper_class: ClassVar[Callable[..., gym.Env] | None] = None  # none; a class or staticmethod that wraps each env
    pool_class: ClassVar[type[SubprocVecEnv] | None] = None  # SubprocVecEnv, the vectorized env
    run_class: ClassVar[type[Run] | None] = None  # Run
    info_keys: ClassVar[tuple[str, ...]] = ()  # keys of the env's info to provide in step.info


def paper(**overrides: Any) -> dict[str, Any]:
    """The paper's hyperparameters, which --paper selects. In Python: Config(**paper(env=...))."""
    values = dict(hidden=(256, 256), batch_size=256, learning_rate=3e-4, anneal_lr=False, tau=0.005)
    values |= dict(updates_per_step=1.0, policy_frequency=1, target_entropy=-1.0, n_step=1, alpha=1.0)
    values |= dict(norm_obs=False, norm_reward=False, layer_norm=False, recency=1.0)
    return values | overrides


def get_scaled_defaults(num_envs: int) -> dict[str, float]:
    """Take a few large batches per step of all envs, as FastTD3 does, instead of some per transition."""
    values: dict[str, float] = dict(total_timesteps=3000 * num_envs, learning_starts=10 * num_envs)
    values |= dict(batch_size=min(max(num_envs // 4, 256), 4096), updates_per_step=12 / num_envs)
    values["learning_rate"] = 3e-3 * math.sqrt(min(num_envs / 1024, 1))  # larger batches have less noise
    values |= dict(n_step=8, alpha=0.01)  # the data is nearly on-policy, and alpha has few updates in which to fall
    return values | dict(policy_frequency=2, log_interval=25 * num_envs)


# ---- Device ----
# Networks, rollouts, replay and statistics are on `device`. An env's step enters it once, in VecEnv.make_step().

Array = np.ndarray | Tensor
Batch = dict[str, Tensor]  # named tensors on the device, each [batch, ...]
Metrics = dict[str, Any]  # named tensors, arrays or numbers; the mean of each is logged


def pick_device(name: str | torch.device | None, cuda: bool = False) -> torch.device:
    if cuda and not name and not torch.cuda.is_available():
        hint = "On a Mac, use --device mps" if sys.platform == "darwin" else "See pytorch.org"
        warn(f"--cuda was given, but torch {torch.__version__} finds no GPU. Using the CPU. {hint}")
        cuda = False
    name = name or ("cuda" if cuda else "cpu")
    try:
        (torch.ones(1).to(name) + 1).item()  # an unsupported GPU fails only at its first kernel
    except (AssertionError, ImportError, RuntimeError) as error:
        hint = "Try --device cpu, or another build of torch"
        raise UsageError(f"--device {name} is unusable. {hint}: {error}") from None
    return torch.device(name)


def get_widest_float(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32  # MPS has no float64


def as_tensor(array: Array) -> Tensor:
    if isinstance(array, Tensor):
        return array
    array = np.asarray(array)
    return torch.from_numpy(array if array.flags.carray else array.copy())  # contiguous and writable


def to_device(array: Array, device: torch.device) -> Tensor:
    """Move a network's input to the device. Pixels and indices keep their dtype, and the rest is float32."""
    tensor = as_tensor(array)
    return tensor.to(device, tensor.dtype if tensor.dtype in (torch.uint8, torch.int64) else torch.float32)


def to_device_packed(arrays: dict[str, Array], device: torch.device) -> Batch:
    """Move host arrays in one transfer. They keep their dtypes, so float64 stays where the device has none."""
    if device.type == "cpu":
        return {name: torch.from_numpy(a) if isinstance(a, np.ndarray) else a.cpu() for name, a in arrays.items()}
    tensors = {name: as_tensor(array) for name, array in arrays.items()}
    chunks = {}
    for name, tensor in tensors.items():
        if tensor.dtype == torch.float64 and get_widest_float(device) != torch.float64:
            tensors[name] = tensor.cpu()
        elif tensor.is_cpu:  # its bytes, padded so that the next tensor is aligned
            chunks[name] = np.append(tensor.numpy().ravel().view(np.uint8), np.zeros(16 - tensor.nbytes % 16, np.uint8))
        else:
            tensors[name] = tensor.to(device)
    if chunks:
        packed = torch.from_numpy(np.concatenate([*chunks.values()])).to(device)
        for name, chunk in zip(chunks, packed.split([len(chunk) for chunk in chunks.values()])):
            tensors[name] = chunk[: tensors[name].nbytes].view(tensors[name].dtype).view(tensors[name].shape)
    return tensors


def to_host(tensor: Tensor) -> np.ndarray:
    """Device to host. This synchronizes with the device, so keep it out of gradient steps."""
    return tensor.numpy(force=True)


# ---- Networks ----


def takes(action_space: gym.Space) -> bool:
    """Whether the algorithm supports this action space."""
    if not isinstance(action_space, gym.spaces.Box):
        return False
    return bool(np.abs([action_space.low, action_space.high]).max() <= 1e30)


def mlp(
    input_size: int,
    hidden: Sequence[int],
    output_size: int,
    linear: Callable[[int, int], nn.Module] = nn.Linear,
    norm: bool = False,
) -> nn.Sequential:
    """A ReLU network, with layer normalization before each activation if `norm`."""
    layers: list[nn.Module] = []
    for size in hidden:
        layers.append(linear(input_size, size))
        if norm:
            layers.append(nn.LayerNorm(size, elementwise_affine=False))
        layers.append(nn.ReLU(inplace=True))
        input_size = size
    return nn.Sequential(*layers, linear(input_size, output_size))


class Actor(nn.Module):
    """The policy pi(a|s): a diagonal Gaussian, squashed into [-1, 1] by tanh."""

    raw_inputs: slice | np.ndarray | None = None  # an index of features that are not to be normalized

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.encoder = Encoder(spaces, config.norm_obs)
        self.body = mlp(self.encoder.size, config.hidden, 2 * spaces.action_size)

    def get_mean_and_log_std(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.body(features).chunk(2, -1)  # each [batch, action dims]
        return mean, log_std.clamp(-10, 2)  # for numerical stability

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """A sampled action and its log pi(a|s)."""
        mean, log_std = self.get_mean_and_log_std(features)
        return sample_squashed_gaussian(mean, log_std, torch.randn_like(mean))

    def act(self, observation: Tensor, deterministic: bool) -> Tensor:
        mean, log_std = self.get_mean_and_log_std(self.encoder(observation))
        return (mean if deterministic else mean + log_std.exp() * torch.randn_like(mean)).tanh()


def sample_squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(mean + std noise), [batch, action dims], and log pi(a|s), [batch]."""
    u = mean + log_std.exp() * noise  # the reparameterization trick: u is differentiable in mean and std
    gaussian_log_prob = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    # The tanh Jacobian correction: pi(a) = N(u) / (da/du). This form of log(1 - tanh(u)^2) never overflows.
    log_det_jacobian = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))
    return u.tanh(), (gaussian_log_prob - log_det_jacobian).sum(-1)


class EnsembleLinear(nn.Module):
    """`count` independent linear layers as one batched matrix product, which is faster than a loop."""

    def __init__(self, count: int, input_size: int, output_size: int) -> None:
        super().__init__()
        bound = input_size**-0.5  # nn.Linear's initialization
        self.weight = nn.Parameter(torch.empty(count, input_size, output_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, 1, output_size).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and self.weight.shape[2] == 1 and len(x) > 1:
            return (x * self.weight.mT).sum(-1, keepdim=True) + self.bias  # equivalent, and fusable
        return torch.baddbmm(self.bias, x, self.weight)  # [count, batch, inputs] -> [count, batch, outputs]


class CriticEnsemble(nn.Module):
    """`count` independent estimates of Q(s, a): the expected return of taking a in s, then following the policy."""

    def __init__(self, count: int, input_size: int, hidden: Sequence[int], norm: bool = False) -> None:
        super().__init__()
        self.count = count
        self.body = mlp(input_size, hidden, 1, partial(EnsembleLinear, count), norm)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([features, action], -1)  # [batch, input_size], shared by all critics
        return self.body(inputs.expand(self.count, -1, -1)).squeeze(-1)  # [critics, batch]


class Agent(nn.Module):
    """The actor, the critics, their target networks and the temperature."""

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.actor = (config.actor_class or Actor)(spaces, config)
        # With actor_keys, the critics read the whole observation, which includes the privileged keys.
        input_size = (spaces.shape[0] if config.actor_keys else self.actor.encoder.size) + spaces.action_size
        self.critics = CriticEnsemble(config.num_critics, input_size, config.hidden, config.layer_norm)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False).eval()
        self.log_alpha = nn.Parameter(torch.tensor(math.log(config.alpha)), requires_grad=config.autotune)


# ---- Losses ----


def compute_td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor) -> Tensor:
    """y = r + discount V(s') (1 - terminated), each [batch]. For a k-step reward r, discount is gamma^k."""
    check_shapes(reward=reward, next_value=next_value, terminated=terminated, discount=discount)
    # Bootstrap from next_value on truncation. Only terminated = 1 zeroes it.
    return reward + discount * next_value * (1 - terminated)


def critic_loss(q: Tensor, target: Tensor) -> Tensor:
    """L = mean((Q(s, a) - y)^2), for q of shape [critics, batch] and the TD target y of shape [batch]."""
    return (q - target).square().mean()


def actor_loss(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """L = mean(alpha log pi(a|s) - min Q(s, a)). The gradient flows through the critics into the action."""
    return (alpha * log_prob - q.amin(0)).mean()


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """L = log(alpha) (H - H_target): alpha rises while the entropy is below its target."""
    return log_alpha * (entropy - target_entropy)


# ---- Training ----


@torch.no_grad()
def polyak_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Polyak averaging: target = (1 - tau) target + tau online. A slowly changing target stabilizes TD learning."""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)  # lerp_ on every pair
    for target_buffer, online_buffer in zip(target.buffers(), online.buffers()):
        target_buffer.copy_(online_buffer)  # running statistics, such as batch norm's, are already averages


def step_optimizer(optimizer: Optimizer, loss: Tensor, parameters: Sequence[Tensor]) -> None:
    """Take a gradient step on these parameters only. The others have grad = None, so the optimizer skips them."""
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    if parameters and loss.requires_grad:  # they may all be frozen
        loss.backward(inputs=parameters)
        optimizer.step()
        for parameter in parameters:  # optimizer.zero_grad(), with less overhead
            parameter.grad = None


def get_parameter_groups(agent: Agent, config: Config) -> list[dict[str, Any]]:
    """The temperature has its own learning rate, which is not annealed, so that alpha converges early in any run."""
    network_parameters = [parameter for parameter in agent.parameters() if parameter is not agent.log_alpha]
    alpha_lr = config.learning_rate
    if config.anneal_lr:  # Adam moves log_alpha by about lr per update, so a short run needs a higher lr
        update_count = config.total_timesteps * config.updates_per_step / config.policy_frequency
        max_lr = min(10 * alpha_lr, 0.01)  # above 0.01, alpha would overshoot
        alpha_lr = max(alpha_lr, min(15 / update_count, max_lr))
    return [dict(params=network_parameters), dict(params=[agent.log_alpha], lr=alpha_lr, anneal=False)]


def select_action(policy: Policy, observation: Tensor, step: int, config: Config) -> Tensor:
    """Actions for training, [envs, action dims]: uniform until learning_starts, and then sampled from the policy."""
    if step < config.learning_starts:
        return torch.empty(len(observation), policy.spaces.action_size, device=policy.device).uniform_(-1, 1)
    return policy.act(observation)


def update(agent: Agent, optimizer: Optimizer, batch: Batch, phase: int, config: Config) -> Metrics:
    """Update the critics and, if phase is a multiple of policy_frequency, the actor and the temperature."""
    with torch.no_grad():
        alpha = agent.log_alpha.exp() if config.autotune else torch.full_like(agent.log_alpha, config.alpha)
        next_features = agent.actor.encoder(batch["next_observation"])
        next_state = batch["next_observation"] if config.actor_keys else next_features  # the critics' input
        next_action, next_log_prob = agent.actor(next_features)  # SAC has no target actor
        next_q = agent.target_critics(next_state, next_action).amin(0)  # clipped double Q, [batch]
        next_value = next_q - alpha * next_log_prob  # the soft value V(s')
        target = compute_td_target(batch["reward"], next_value, batch["terminated"], batch["discount"])

    with learning(agent.critics, agent.actor.encoder):
        features = agent.actor.encoder(batch["observation"])
        state = batch["observation"] if config.actor_keys else features
        q = agent.critics(state, batch["action"])  # [critics, batch]
    metrics = dict(q_value=q, critic_loss=critic_loss(q, target))
    critic_parameters = [*agent.critics.parameters(), *agent.actor.encoder.parameters()]
    step_optimizer(optimizer, metrics["critic_loss"], critic_parameters)

    features = features.detach()  # only the critic loss trains the encoder, as in SAC-AE and DrQ
    if phase % config.policy_frequency == 0:
        with learning(agent.actor):
            action, log_prob = agent.actor(features)
        loss = actor_loss(agent.critics(state.detach(), action), log_prob, alpha)
        entropy = -log_prob.detach().mean()  # a sample estimate of H
        metrics |= dict(actor_loss=loss, entropy=entropy, alpha=alpha)
        if config.autotune:  # alpha and entropy are detached, so each term trains only its own parameters
            loss = loss + temperature_loss(agent.log_alpha, entropy, config.target_entropy * action.shape[1])
        named_parameters = agent.actor.named_parameters()
        actor_parameters = [parameter for name, parameter in named_parameters if not name.startswith("encoder.")]
        step_optimizer(optimizer, loss, [*actor_parameters, agent.log_alpha])
    polyak_update(agent.target_critics, agent.critics, config.tau)
    return metrics


def train(config: Config, on_report: OnReport | None = None) -> Policy:
    """Train, save and evaluate a policy. on_report(row, policy) receives each row of metrics.csv."""
    device = pick_device(config.device, config.cuda)
    with open_run(config, device=device, on_report=on_report) as run:  # starts the envs; saves on exit
        envs = run.envs
        agent = (config.agent_class or Agent)(envs.spaces, config).to(device).eval()
        optimizer = torch.optim.Adam(get_parameter_groups(agent, config), config.learning_rate, fused=True)
        replay = (config.replay_class or ReplayBuffer)(envs.spaces, config).to(device)
        policy = run.start(agent, optimizer=optimizer, replay=replay)  # checkpoints hold these; a resume restores them
        update_fn = GraphedUpdate(config.update_fn or update, config, device)  # as a graph if enabled
        sample_batch = partial(replay.sample, config.batch_size, policy)  # the update calls it, inside its graph
        metrics: Metrics = {}

        while run.step < config.total_timesteps:
            if config.anneal_lr:
                update_learning_rate(optimizer, run.progress_remaining)
            observation = envs.observation
            action = select_action(policy, observation, run.step, config)
            envs.step_async(action)  # the workers step while this process runs the updates
            for update_index in updates_due(run.step, config) if replay else ():
                phase = min(update_index % config.policy_frequency, 1)  # 0 or 1: each value needs a graph
                metrics |= update_fn(agent, optimizer, sample_batch, phase, config)
            step = envs.step_wait()
            replay.record(observation, action, step)
            policy.normalizer.update(observation)
            policy.reset(step.done)  # for a recurrent actor
            run.advance(config.num_envs, metrics)  # logs, evaluates and saves when due
    return policy


# ---- Policy and observation normalization ----
# Part 2 of 4: the data that the networks read.


class Policy:
    """An actor with its observation normalizer. policy(observation) returns an action for the env."""

    def __init__(self, actor: Actor, spaces: Spaces, device: torch.device, config: Config) -> None:
        for message in find_misspellings(actor, ["raw_inputs", "reset_state"]):
            warn(message)
        self.actor = actor.eval()
        self.spaces = spaces
        self.device = device
        # An actor needs only act(). A hidden state and unnormalized inputs are optional.
        self.is_recurrent = hasattr(actor, "reset_state")
        raw_inputs = getattr(actor, "raw_inputs", None)
        normalize = config.norm_obs and not spaces.layout  # the Encoder normalizes images
        dtype = torch.float64 if spaces.dtype == np.float64 else torch.float32
        self.normalizer = ObservationNormalizer(spaces.shape, normalize, raw_inputs, dtype, spaces.get_device(device))
        self.graphed_actor: GraphedActor | None = None  # set while a run uses CUDA graphs or --compile

    def __call__(self, observation: Any, deterministic: bool = True) -> Any:
        encoded = self.spaces.encode(self.spaces.fill_privileged_keys(observation))
        return self.spaces.decode(to_host(self.act(encoded[None], deterministic)))[0]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"graphed_actor": None}  # a graph cannot be copied or pickled

    def observe(self, observations: Array) -> Tensor:
        """Normalize encoded observations, and return them on the device."""
        return to_device(self.normalizer(observations), self.device)

    def act(self, observations: Array, deterministic: bool = False) -> Tensor:
        """Map encoded observations, [envs, ...], to the actor's actions, [envs, action dims]."""
        if self.graphed_actor and isinstance(observations, Tensor):
            return self.graphed_actor(self, observations, deterministic)
        # Inference mode is faster, but autograd could not use a hidden state computed in it.
        with torch.no_grad() if self.is_recurrent else torch.inference_mode():
            return self.actor.act(self.observe(observations), deterministic)

    def reset(self, done: Array | Sequence[bool] = (True,)) -> None:
        """Reset a recurrent actor's hidden state in the envs that start a new episode."""
        if self.is_recurrent:
            actor: Any = self.actor
            actor.reset_state(torch.as_tensor(done).to(self.device, torch.bool))


class ObservationNormalizer:
    """Compresses each feature with one strictly increasing function, and then standardizes it.

        y = atan((x - median) / width) + tail_gain atan((x - median) / tail_width)

    The first term is nearly linear for typical values. It is bounded, so an outlier, such as 9999 for a missing
    reading, cannot dominate the scale. The second keeps rare, large values distinguishable, which clipping would not.
    """

    STATISTICS = ("mean", "std", "median", "width", "tail_width", "tail_gain")

    def __init__(
        self,
        shape: tuple[int, ...],
        enabled: bool,
        raw_inputs: slice | np.ndarray | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
    ) -> None:
        shape = shape if enabled else ()
        full = partial(torch.full, shape, dtype=torch.float32, device=device)
        self.enabled = enabled
        self.count = 0
        # A graph reads these tensors at fixed addresses, so they are only ever updated in place.
        self.median = full(0, dtype=dtype)  # float64 keeps the precision of a feature with a large offset
        self.width = full(3)
        self.tail_width = full(7)
        self.tail_gain = full(0.7)
        self.mean = full(0)
        self.std = full(0.43)  # the slope at the median, so that small values pass unchanged before the first update
        self.is_linear = False  # for checkpoints of FORMAT 2: clip((x - mean) / std, -10, 10), frozen
        self.is_raw: Tensor | None = None  # a mask of the features to pass through unchanged
        if enabled and raw_inputs is not None:
            is_raw = np.zeros(shape, bool)
            is_raw[raw_inputs] = True
            self.is_raw = torch.from_numpy(is_raw).to(self.mean.device)
        capacity = min(4096, 64 + 2**19 // self.mean.numel())  # at most about 4 MB
        self.reservoir = self.median.new_zeros(capacity, *shape)  # a uniform sample of all observations
        self.rng = np.random.default_rng(0)

    def __call__(self, observations: Array) -> Tensor:
        if not self.enabled:
            return as_tensor(observations)
        x = as_tensor(observations).to(self.median)
        if self.is_linear:
            normalized = ((x - self.mean) / self.std).clamp_(-10, 10)
        else:
            normalized = self.compress((x - self.median).float()).sub_(self.mean).div_(self.std)
        return normalized if self.is_raw is None else torch.where(self.is_raw, x, normalized)

    def compress(self, offset: Tensor) -> Tensor:
        return (offset / self.width).atan_().addcmul_((offset / self.tail_width).atan_(), self.tail_gain)

    def update(self, observations: Array) -> None:
        if not self.enabled:
            return
        rows = as_tensor(observations).reshape(-1, *self.mean.shape)
        if self.is_linear and self.count:
            self.count += len(rows)
            return
        previous_exponent = math.log(self.count or 0.5, 1.1)
        self.update_reservoir(rows)
        if int(math.log(self.count, 1.1)) > previous_exponent:  # count has crossed a power of 1.1
            self.update_statistics(self.reservoir[: self.count])

    def update_reservoir(self, rows: Tensor) -> None:
        """Reservoir sampling: once the reservoir is full, a row enters with probability capacity / count."""
        capacity = self.reservoir.shape[0]
        count = self.count + rows.shape[0]
        if self.count < capacity:
            self.reservoir[self.count : count] = rows[: capacity - self.count]
            rows = rows[capacity - self.count :]
        if count > capacity and (sample_size := min(self.rng.binomial(rows.shape[0], capacity / count), capacity)):
            source, target = [self.sample_indices(sample_size, size) for size in (len(rows), capacity)]
            self.reservoir[target] = rows.to(self.reservoir)[source]
        self.count = count

    def sample_indices(self, count: int, size: int) -> Tensor:
        """Distinct indices below size, from a random start and a random coprime stride. They need no transfer."""
        start, stride = self.rng.integers(size, size=2).tolist()
        while math.gcd(stride, size) != 1:
            stride += 1
        return (start + stride * torch.arange(count, device=self.reservoir.device)) % size

    def update_statistics(self, rows: Tensor) -> None:
        # On a CPU, NumPy sorts 10 times faster than torch.
        ordered = torch.from_numpy(np.sort(rows.numpy(), 0)) if rows.is_cpu else rows.sort(0).values
        minimum, p10, median, p90, maximum = [ordered[round(q * (len(rows) - 1))] for q in (0, 0.1, 0.5, 0.9, 1)]
        self.median.copy_(median)
        # A sparse feature has p90 = p10. Many with varying readings, such as contact forces, would dominate the
        # dense features, so they get a larger spread than a binary one does. A constant feature has none at all.
        highest_reading = torch.where(rows == median, minimum, rows).amax(0)
        lowest_reading = torch.where(rows == median, maximum, rows).amin(0)
        sparse_spread = (maximum - minimum).maximum(3 * (highest_reading - lowest_reading))
        spread = median.abs().clamp(min=1)
        for candidate in sparse_spread, p90 - p10:
            spread = torch.where(candidate > 1e-30, candidate, spread)
        spread = spread.clamp(max=1e37).float()  # 7 times that fits float32
        self.width.copy_(3 * spread)
        offset = (rows - median).float().nan_to_num_()  # a sentinel can be near the largest float
        distance = offset.abs()
        outlier_threshold = 7 * spread
        max_distance = distance.amax(0).maximum(outlier_threshold)
        # Outliers that differ from each other carry information, so their tail is steep and nearly linear.
        # A single sentinel value does not.
        nearest_outlier = torch.where(distance > outlier_threshold, distance, max_distance).amin(0)
        outlier_diversity = 1 - nearest_outlier / max_distance
        self.tail_gain.copy_(0.7 + 72 * outlier_diversity)
        self.tail_width.copy_(max_distance * (1 + 3 * outlier_diversity)).clamp_(max=1e38)
        compressed = self.compress(offset)
        self.mean.copy_(compressed.mean(0))
        std = compressed.sub_(self.mean).square_().mean(0).sqrt()
        # std is 0.17 for a Gaussian feature, far less for a sparse one, and over 0.3 only with outliers. Both of
        # those end up below unit variance, or their rare values would saturate the first layer.
        self.std.copy_(std.clamp(min=0.15).maximum(3 * std - 0.6))
        self.is_linear = False

    def state_dict(self) -> dict[str, Any]:
        names = ("mean", "std") if self.is_linear else self.STATISTICS
        state = {"count": self.count} | {name: getattr(self, name).tolist() for name in names}
        if not self.is_linear:
            state |= {"reservoir": self.reservoir[: self.count].clone(), "rng": self.rng.bit_generator.state}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.is_linear = "median" not in state
        if self.is_linear:
            self.mean, self.std = self.mean.to(self.median), self.std.to(self.median)
        for name in state.keys() & self.STATISTICS:
            statistic = getattr(self, name)
            statistic.copy_(torch.tensor(state[name], dtype=statistic.dtype).view_as(statistic))
        if not self.is_linear:
            self.reservoir[: self.count] = torch.as_tensor(state["reservoir"], dtype=self.median.dtype)
            self.rng.bit_generator.state = state["rng"]


@contextmanager
def learning(*networks: nn.Module) -> Iterator[None]:
    """Training mode (dropout, batch norm) for a block. Acting and targets run in evaluation mode."""
    try:
        for network in networks:
            network.train()
        yield
    finally:
        for network in networks:
            network.eval()


def update_learning_rate(optimizer: Optimizer, fraction: float) -> None:
    """Set lr = fraction * initial_lr in each parameter group, except in those with anneal=False."""
    for group in optimizer.param_groups:
        initial_lr = group.setdefault("initial_lr", group["lr"])
        group["lr"] = initial_lr * fraction if group.get("anneal", True) else initial_lr


# ---- Replay buffer ----


class RewardNormalizer:
    """Tracks the scale by which rewards are divided. Values then have a magnitude of about 10 in any env."""

    def __init__(self) -> None:
        # Statistics of the discounted return R = gamma R + r, over all steps.
        self.count = 0
        self.squares = torch.zeros((), dtype=torch.float64)  # sum(R^2)
        self.largest = torch.zeros((), dtype=torch.float64)  # max |R|
        self.scale = torch.ones(())

    def to(self, device: torch.device) -> None:
        self.squares = self.squares.to(get_widest_float(device)).to(device)
        self.largest = self.largest.to(get_widest_float(device)).to(device)
        self.scale = self.scale.to(device)

    def update(self, returns: Tensor) -> None:
        self.count += returns.numel()
        self.squares += returns.dot(returns)
        self.largest = self.largest.maximum(returns.abs().max())
        self.update_scale()

    def update_scale(self) -> None:
        """A tenth of the root mean square of R. The second term limits a rare, large return to 100."""
        scale = (self.squares / (100 * max(self.count, 1))).sqrt_().maximum(self.largest / 100)
        self.scale.copy_(scale.clamp_(min=1e-30))  # in place, for a graph

    def state_dict(self) -> dict[str, Any]:
        return dict(count=self.count, squares=self.squares.item(), largest=self.largest.item())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.squares.fill_(state["squares"])
        self.largest.fill_(state["largest"])
        self.update_scale()


class ReplayBuffer:
    """A ring buffer of n-step transitions, with one row per step and env. `extra` names more float columns.

    Each observation is stored once, in a second ring, and a row holds the indices of its two observations.
    The entry with index i of either ring is at i % len(ring).
    """

    def __init__(self, spaces: Spaces, config: Config, extra: Sequence[str] = ()) -> None:
        action_spec = np.dtype((np.int64 if spaces.choices else np.float32, (spaces.action_size,)))
        specs: dict[str, np.dtype] = dict.fromkeys(["observation_index", "next_observation_index"], np.dtype(np.int64))
        specs |= {"action": action_spec} | dict.fromkeys(["reward", "terminated", "discount", *extra], np.dtype("f4"))
        observation_spec = np.dtype((spaces.dtype, spaces.shape))
        row_bytes = observation_spec.itemsize * 17 / 16 + sum(spec.itemsize for spec in specs.values())
        max_capacity = int(1e9 * config.max_buffer_gb / row_bytes)
        if max_capacity < min(config.buffer_size, config.total_timesteps):
            raise UsageError(f"only {max_capacity:,} transitions fit --max-buffer-gb: raise it, or lower --buffer-size")
        self.capacity = min(config.buffer_size, max_capacity)
        # An episode has one more observation than it has steps. The margin is a 16th, or 16 MB if that is more.
        margin = max(self.capacity // 16, min(self.capacity, 2**24 // observation_spec.itemsize))
        margin += 2 * config.num_envs * (config.n_step + 1)  # for the pending steps
        # The operating system allocates a page of these zeros only when it is first written.
        self.observations = torch.from_numpy(np.zeros(self.capacity + margin, observation_spec))
        self.columns = {name: torch.from_numpy(np.zeros(self.capacity, spec)) for name, spec in specs.items()}
        self.spaces = spaces
        self.config = config
        self.device = torch.device("cpu")
        self.reward_normalizer = RewardNormalizer()

        self.observation_count = 0
        self.insert_count = 0
        self.first_index = 0  # of the oldest valid row
        self.oldest_reference = np.zeros(self.capacity, np.int64)  # a lower bound on each row's observation_index
        self.size = torch.zeros((), dtype=torch.int64)  # len(self) and insert_count - 1, as a graph reads them
        self.newest_index = torch.zeros((), dtype=torch.int64)

        # The episodes in progress, for record().
        self.last_observation: Tensor | None = None
        self.last_observation_index = torch.empty(0)
        self.discount = torch.empty(0)  # gamma, for each env
        self.returns = torch.empty(0)  # R = gamma R + r
        self.pending_steps: list[PendingStep] = []  # those whose n-step return is incomplete
        self.recent_counts: deque[int] = deque(maxlen=config.n_step + 1)  # observation_count before each step
        # The episode in progress, for add().
        self.last_added_observation: np.ndarray | None = None
        self.added_return = 0.0

    def __len__(self) -> int:
        return self.insert_count - self.first_index

    def to(self, device: torch.device) -> Self:
        """Move the buffer to the device. Observations that would take over half of its free memory stay."""
        self.device = device
        self.columns = {name: column.to(device) for name, column in self.columns.items()}
        self.size = self.size.to(device)
        self.newest_index = self.newest_index.to(device)
        self.reward_normalizer.to(device)
        if device.type == "cuda" and self.observations.nbytes > torch.cuda.mem_get_info(device)[0] / 2:
            size = f"{self.observations.nbytes / 1e9:.1f} GB"
            warn(f"the replay buffer's observations ({size}) stay on the host. A smaller --buffer-size is faster")
        elif self.spaces.get_device(device).type != "cpu":
            stored = self.observations[: self.observation_count]
            self.observations = torch.empty_like(self.observations, device=device)
            self.observations[: len(stored)] = stored
        return self

    def record(self, observation: Tensor, action: Tensor, step: Step, **extra: Tensor) -> None:
        """Add one step of every env. It becomes one row per env once its n-step return is complete."""
        self.recent_counts.append(self.observation_count)
        if observation is not self.last_observation:  # the first step, or an evaluation has reset the simulator
            self.truncate_returns(torch.ones_like(step.done))
            self.last_observation_index = self.store_observations(observation)
            self.discount = torch.full_like(step.reward, self.config.gamma)
            self.returns = torch.zeros_like(step.reward, dtype=get_widest_float(self.device))
        if self.config.norm_reward:
            self.returns = step.reward.add(self.returns, alpha=self.config.gamma)
            self.reward_normalizer.update(self.returns)

        next_index = self.store_observations(step.next_observation)
        rows = dict(observation_index=self.last_observation_index, next_observation_index=next_index, action=action)
        rows |= dict(reward=step.reward, terminated=step.terminated, discount=self.discount, **extra)
        self.pending_steps.append(PendingStep(rows, step.done, step.transition_index))
        self.last_observation = step.observation
        self.last_observation_index = next_index
        if step.done_index.numel():  # these envs also have the first observation of a new episode
            first_index = self.store_observations(step.observation[step.done_index.to(step.observation.device)])
            self.last_observation_index = next_index.index_copy(0, step.done_index, first_index)
            self.returns.index_fill_(0, step.done_index, 0)

        if len(self.pending_steps) == self.config.n_step:
            rows = compute_n_step_rows(self.pending_steps, self.config.gamma)
            transition_index = self.pending_steps.pop(0).transition_index
            if transition_index is not None:
                rows = {name: column[transition_index] for name, column in rows.items()}
            self.insert(rows, self.recent_counts[0])

    def truncate_returns(self, mask: Tensor) -> None:
        """In the envs of this mask, keep the next recorded step out of the n-step returns of earlier steps."""
        if self.pending_steps:
            self.pending_steps[-1].is_last = self.pending_steps[-1].is_last | mask

    def store(self, observation: Array, next_observation: Array, **columns: Array) -> None:
        """Add complete transitions. Every argument is [count, ...], and `columns` has each other column."""
        observation_count = self.observation_count
        rows = {name: as_tensor(value).to(self.columns[name]) for name, value in columns.items()}
        rows["observation_index"] = self.store_observations(as_tensor(observation))
        rows["next_observation_index"] = self.store_observations(as_tensor(next_observation))
        self.insert(rows, observation_count)

    def add(self, policy: Policy, observation: Any, action: Any, result: tuple) -> None:
        """Add a one-step transition in the env's own units. `result` is what env.step(action) returned."""
        next_observation, reward, terminated, truncated, _ = result
        if observation is next_observation and isinstance(observation, np.ndarray | dict):
            raise ValueError("the env reuses its observation object, so copy it before each step")
        spaces = policy.spaces
        action = np.reshape(action, spaces.action_size)
        if not ((spaces.low - 1e-6 <= action) & (action <= spaces.high + 1e-6)).all():
            raise ValueError(f"the action {action} is not in {spaces.action_space}")
        action = (action - spaces.action_bias) / spaces.action_scale.clip(1e-30)
        observations = np.asarray_chkfinite([spaces.encode(observation), spaces.encode(next_observation)])
        reward = np.asarray_chkfinite(reward).item()

        policy.normalizer.update(observations[0])
        self.added_return = reward + self.config.gamma * self.added_return
        self.reward_normalizer.update(self.reward_normalizer.squares.new_tensor([self.added_return]))
        self.added_return *= not (terminated or truncated)
        is_stored = self.last_added_observation is not None and (observations[0] == self.last_added_observation).all()
        self.store_observations(torch.from_numpy(observations[1:] if is_stored else observations))
        self.last_added_observation = observations[1]
        row = dict(action=action, reward=reward, terminated=terminated, discount=self.config.gamma)
        row |= dict(observation_index=self.observation_count - 2, next_observation_index=self.observation_count - 1)
        rows = {name: as_tensor(np.array([value])).to(self.columns[name]) for name, value in row.items()}
        self.insert(rows, self.observation_count - 2)

    def store_observations(self, observations: Tensor) -> Tensor:
        """Write observations to their ring, and return their indices."""
        start = self.observation_count
        self.observation_count += observations.shape[0]
        self.last_added_observation = None
        self.evict_rows()
        write_ring(self.observations, start, observations)
        return torch.arange(start, self.observation_count, device=self.device)

    def insert(self, rows: Batch, oldest_reference: int) -> None:
        """Write rows over the oldest ones. They become valid last, so a signal cannot save an incomplete row."""
        count = rows["reward"].shape[0]
        self.first_index = min(max(self.first_index, self.insert_count + count - self.capacity), self.insert_count)
        for name, column in self.columns.items():
            write_ring(column, self.insert_count, rows[name])
        if self.recent_counts:  # keeps the bounds sorted, since pending steps are inserted later
            oldest_reference = min(oldest_reference, self.recent_counts[0])
        self.oldest_reference.put(np.arange(count) + self.insert_count % self.capacity, oldest_reference, mode="wrap")
        self.insert_count += count
        self.evict_rows()
        self.size.fill_(len(self))
        self.newest_index.fill_(self.insert_count - 1)

    def evict_rows(self) -> None:
        """Drop the oldest rows if their observations are overwritten, which very short episodes can cause."""
        self.first_index = max(self.first_index, self.insert_count - self.capacity)
        first_observation = self.observation_count - self.observations.shape[0]
        if self.oldest_reference[self.first_index % self.capacity] < first_observation:
            indices = range(self.first_index, self.insert_count)
            self.first_index += bisect_left(indices, first_observation, key=self.get_oldest_reference)
            self.size.fill_(len(self))

    def get_oldest_reference(self, row_index: int) -> int:
        return self.oldest_reference.item(row_index % self.capacity)

    def sample(self, count: int, policy: Policy) -> Batch:
        """Sample with a bias towards recent steps. Uniform sampling replays the oldest most often over a run."""
        num_envs = self.config.num_envs
        relative_age = torch.rand(count, device=self.device).pow_(self.config.recency)  # 0 is newest
        age = relative_age.mul_(self.size).long()
        if num_envs > 1:  # the bias applies to the step, and the env is uniform
            age = age - age % num_envs + torch.randint_like(age, num_envs)
        return self.fetch((self.newest_index - age % self.size) % self.capacity, policy)

    def fetch(self, index: Tensor, policy: Policy) -> Batch:
        """The rows at these positions of the ring. They are stored raw, and normalized with today's statistics."""
        batch = {name: column.index_select(0, index) for name, column in self.columns.items()}
        observation_index = torch.cat([batch.pop("observation_index"), batch.pop("next_observation_index")])
        observation_index = observation_index.to(self.observations.device) % self.observations.shape[0]
        observations = policy.observe(self.observations.index_select(0, observation_index))
        if self.config.norm_reward:
            batch["reward"] = batch["reward"] / self.reward_normalizer.scale
        if self.device != policy.device:
            batch = {name: column.to(policy.device) for name, column in batch.items()}
        batch["observation"], batch["next_observation"] = observations.tensor_split(2)
        return batch

    def state_dict(self) -> dict[str, Any]:
        rings = {name: column[: self.insert_count] for name, column in self.columns.items()}
        rings["observations"] = self.observations[: self.observation_count]
        rings["oldest_reference"] = torch.from_numpy(self.oldest_reference[: self.insert_count])
        # torch.save would write the whole storage of a slice. One made from NumPy has only the filled part.
        state: dict[str, Any] = {name: torch.from_numpy(to_host(ring)) for name, ring in rings.items()}
        state |= dict(added=self.insert_count, first_index=self.first_index, observation_count=self.observation_count)
        return state | {"reward_unit": self.reward_normalizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The capacity can differ from the saved one."""
        if "observations" not in state:
            state = convert_format_2_replay(state)
        if len(state["observations"]) > len(self.observations):
            self.observations = self.observations.new_zeros(state["observations"].shape)
        self.insert_count = state["added"]
        self.first_index = state["first_index"]
        self.observation_count = state["observation_count"]
        rings = self.columns | {"oldest_reference": torch.from_numpy(self.oldest_reference)}
        for name, ring in rings.items():
            copy_ring(state[name], ring, self.insert_count)
        copy_ring(state["observations"], self.observations, self.observation_count)
        self.evict_rows()
        self.size.fill_(len(self))
        self.newest_index.fill_(self.insert_count - 1)
        self.reward_normalizer.load_state_dict(state["reward_unit"])


@dataclass
class PendingStep:
    rows: Batch  # one-step transitions, [envs, ...]
    is_last: Tensor  # whether an n-step return ends with this step, as it does at an episode boundary
    transition_index: Tensor | None  # see Step


def compute_n_step_rows(steps: list[PendingStep], gamma: float) -> Batch:
    """The first step's rows, with reward = sum_j gamma^j r_j and discount = gamma^k, over its next k steps."""
    rows = steps[-1].rows
    for step in reversed(steps[:-1]):
        extended = {
            "reward": step.rows["reward"].add(rows["reward"], alpha=gamma),
            "discount": gamma * rows["discount"],
            "terminated": rows["terminated"],
            "next_observation_index": rows["next_observation_index"],
        }
        rows = step.rows | {name: torch.where(step.is_last, step.rows[name], extended[name]) for name in extended}
    return rows


def write_ring(ring: Tensor, start: int, values: Tensor) -> None:
    """Set ring[(start + i) % len(ring)] = values[i]."""
    start %= ring.shape[0]
    free_count = ring.shape[0] - start
    if values.shape[0] <= free_count:
        ring[start : start + values.shape[0]] = values
    else:
        for i, chunk in enumerate([values[:free_count], *values[free_count:].split(len(ring))]):
            write_ring(ring, 0 if i else start, chunk)


def copy_ring(source: Tensor, target: Tensor, count: int) -> None:
    """Copy a ring that has received `count` entries into one of any length, oldest first."""
    if len(source):
        oldest = count - len(source)
        write_ring(target, oldest, source[oldest % len(source) :])
        write_ring(target, count - oldest % len(source), source[: oldest % len(source)])


def convert_format_2_replay(state: dict[str, Any]) -> dict[str, Any]:
    """In FORMAT 2, each row holds both of its observations."""
    count = len(state["reward"])
    order = torch.arange(count).roll(-state["added"])  # oldest first
    rows = {name: column[order] for name, column in state.items() if isinstance(column, Tensor)}
    rows["observations"] = torch.stack([rows.pop("observation"), rows.pop("next_observation")], 1).flatten(0, 1)
    rows["observation_index"] = rows["oldest_reference"] = 2 * torch.arange(count)
    rows["next_observation_index"] = rows["observation_index"] + 1
    return state | rows | dict(added=count, first_index=0, observation_count=2 * count)


def describe_updates(config: Config) -> str:
    count = config.updates_per_step * config.num_envs
    return f"{count:g} gradient steps on batches of {config.batch_size:,} per step of all envs"


def updates_due(step: int, config: Config) -> range:
    """The indices of the updates to run at this step: updates_per_step per transition after learning_starts."""
    previous_count = max(step - config.num_envs - config.learning_starts, 0)
    count = max(step - config.learning_starts, 0)
    return range(int(previous_count * config.updates_per_step), int(count * config.updates_per_step))


# ---- Vectorized envs ----
# Part 3 of 4: the envs, and the worker processes that step them.


class Step(NamedTuple):
    """The result of one step of every env, on the device. Each tensor is [envs, ...], except done_index."""

    reward: Tensor
    next_observation: Tensor  # s', before any reset: SB3's terminal_observation at an episode's end
    terminated: Tensor  # s' is a terminal state, whose value is 0
    truncated: Tensor  # a time limit ended the episode: bootstrap from the value of s'
    observation: Tensor  # what the policy sees next: s', or the first observation of a new episode
    info: dict[str, np.ndarray]  # on the host: a value for each requested key; NaN where the env gave none
    done: Tensor  # terminated or truncated
    done_index: Tensor  # the envs that are done. Its length is known without a synchronization
    # Only with next-step autoreset, where a step that resets an env is no transition and counts as truncated.
    # Entry i is the env whose row a learner must use for env i: i itself or, in a reset step, a random other.
    transition_index: Tensor | None = None


class VecEnv:
    """What a training loop steps: a SubprocVecEnv of ordinary envs, or a BatchedVecEnv around one simulator."""

    spaces: Spaces  # set by build()

    def __init__(self, config: Config, env_indices: range, info_keys: Sequence[str] = ()) -> None:
        self.config = config
        self.env_indices = env_indices
        self.info_keys = info_keys
        self.missing_info_keys = list(info_keys)  # those that no env has returned yet
        self.device = torch.device("cpu")  # of the tensors in a Step; set by build()
        self.observation = torch.empty(0)  # [envs, ...], encoded: the input for the next action
        self.episodes: list[dict[str, float]] = []  # statistics of finished episodes, until they are logged
        self.episode_env_indices: list[int] = []  # the env of each episode that the last step finished
        self.env_source: dict[str, str] = {}  # see describe_env_source()
        self.is_interruptible = True  # whether an evaluation may run now

    def step_async(self, actions: Tensor) -> None:
        """Start a step with the actor's actions, [envs, action dims]. step_wait() returns its result."""
        raise NotImplementedError

    def step_wait(self) -> Step:
        raise NotImplementedError

    def step(self, actions: Tensor) -> Step:
        self.step_async(actions)
        return self.step_wait()

    def make_step(
        self, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, info: dict, **arrays: Array
    ) -> Step:
        """Move a step to the device. `arrays` has the observation, and next_observation if that differs."""
        check_finite("reward", reward)
        self.missing_info_keys = [key for key in self.missing_info_keys if np.isnan(info[key]).all()]
        done = terminated | truncated
        arrays |= dict(reward=reward.astype(np.float32), terminated=terminated, truncated=truncated)
        arrays |= dict(done=done, done_index=done.nonzero()[0])
        tensors = to_device_packed(arrays, self.device)
        self.observation = tensors["observation"]
        tensors.setdefault("next_observation", self.observation)
        return Step(info=info, **tensors)

    def close(self) -> None:
        raise NotImplementedError


def get_row_dtype(spaces: Spaces, info_keys: Sequence[str]) -> np.dtype:
    """The structured dtype of one env's step. Raw bytes cross a pipe faster than pickled arrays."""
    specs = dict(reward=float, terminated=bool, truncated=bool, observation=(spaces.dtype, spaces.shape))
    return np.dtype([*specs.items(), ("info", float, (len(info_keys),))], align=True)


class EpisodeMonitor:
    """Accumulates one episode's return, length and info values, in float64."""

    def __init__(self, info_keys: Sequence[str]) -> None:
        self.info_keys = info_keys
        self.episode_return = 0.0
        self.episode_length = 0
        self.info_values = [math.nan] * len(info_keys)

    def update(self, reward: float, info_values: Sequence[float]) -> None:
        self.episode_return += reward
        self.episode_length += 1
        for i, key in enumerate(self.info_keys):
            self.info_values[i] = float(reduce_info_values(key, self.info_values[i], info_values[i]))

    def get_statistics(self) -> dict[str, float]:
        return describe_episode(self.episode_return, self.episode_length, dict(zip(self.info_keys, self.info_values)))


def reduce_info_values(key: str, previous: np.ndarray | float, latest: np.ndarray | float) -> np.ndarray | float:
    """An episode's value of an info key after one more step. NaN stands for no value."""
    match split_info_key(key)[1]:
        case "max":
            return np.fmax(previous, latest)
        case "sum":
            return np.where(np.isnan(previous + latest), np.fmax(previous, latest), previous + latest)
    return latest


def describe_episode(episode_return: float, episode_length: float, info: dict[str, float]) -> dict[str, float]:
    """A missing info value counts as 0. info_KEY_present averages to the fraction that had it."""
    statistics = {"episode_return": episode_return, "episode_length": episode_length}
    for key, value in info.items():
        column = "_".join(["info", *filter(None, split_info_key(key))])
        statistics[column] = 0.0 if math.isnan(value) else value
        statistics[f"{column}_present"] = float(not math.isnan(value))
    return statistics


def split_info_key(key: str) -> tuple[str, str]:
    """Split "success:max" or "cost:sum" into key and reduction. The reduction "" is the last step's value."""
    name, _, reduction = key.rpartition(":")
    return (name, reduction.lower()) if name and reduction.lower() in ("max", "sum") else (key, "")


class AutoResetEnv:
    """One env, which resets itself when an episode ends or reaches max_steps. It has been reset with `seed`."""

    def __init__(self, env: gym.Env, seed: int, observe: str, info_keys: Sequence[str], max_steps: float) -> None:
        self.env = env
        self.max_steps = max_steps
        self.info_keys = info_keys
        self.episode_monitor = EpisodeMonitor(info_keys)
        # Atari wrappers clip rewards and terminate at each lost life. A wrapper below them has the true score.
        wrappers = find_wrappers(env, gym.wrappers.RecordEpisodeStatistics)
        self.statistics_wrapper = wrappers[-1] if wrappers else None
        self.seed_spaces(seed)
        raw_observation = self.restart(seed)
        self.spaces = Spaces(env, observe)  # after the reset, in which some envs set their spaces
        self.first_observation = self.spaces.encode(raw_observation)
        self.row = np.zeros(1, get_row_dtype(self.spaces, info_keys))
        self.pause_count = 0  # the number of coming steps that only repeat the last row

    def seed_spaces(self, seed: int) -> None:
        self.env.observation_space.seed(seed + 1)
        self.env.action_space.seed(seed + 2)

    def restart(self, seed: int | None = None) -> Any:
        """Start a new game, even where reset() would only continue with the next life."""
        if self.statistics_wrapper and self.statistics_wrapper.episode_lengths:
            self.statistics_wrapper.reset(seed=seed)
        return self.env.reset(seed=seed)[0]

    def step(self, action: Any) -> tuple[bytes, np.ndarray | None, dict[str, float] | None]:
        """Return a row of get_row_dtype() and, if the episode has ended, its final observation and statistics."""
        if self.pause_count:
            self.pause_count -= 1
            return self.row.tobytes(), None, None
        raw_observation, raw_reward, terminated, truncated, info = self.env.step(action)
        reward = float(raw_reward) if isinstance(raw_reward, float) else convert_reward(raw_reward)
        next_observation = self.spaces.encode(raw_observation)  # a copy, which a reset cannot overwrite
        info_values = [to_float(info.get(split_info_key(key)[0])) for key in self.info_keys]
        self.episode_monitor.update(reward, info_values)
        reached_max_steps = not (terminated or truncated) and self.episode_monitor.episode_length >= self.max_steps
        truncated = truncated or reached_max_steps
        observation, final_observation, episode = next_observation, None, None
        if terminated or truncated:
            final_observation = next_observation
            observation, episode = self.finish_episode(reached_max_steps)
        self.row[0] = (reward, terminated, truncated, observation, info_values)
        return self.row.tobytes(), final_observation, episode

    def finish_episode(self, reached_max_steps: bool) -> tuple[np.ndarray, dict[str, float] | None]:
        """Reset the env. Return its first observation, and the statistics, or None if only a life was lost."""
        episode = self.episode_monitor.get_statistics() | ({"cut": 1.0} if reached_max_steps else {})
        if self.statistics_wrapper:
            episode["episode_return"] = to_float(self.statistics_wrapper.episode_returns)
            episode["episode_length"] = self.statistics_wrapper.episode_lengths
            start_time = self.statistics_wrapper.episode_start_time
        observation = self.spaces.encode(self.restart() if reached_max_steps else self.env.reset()[0])
        if self.statistics_wrapper and self.statistics_wrapper.episode_start_time == start_time:
            return observation, None  # reset() did not reach the wrapper, so the game continues
        self.episode_monitor = EpisodeMonitor(self.info_keys)
        return observation, episode


def convert_reward(reward: Any) -> float:
    array = np.asarray(reward, float)
    if array.size != 1:
        raise ValueError(f"the reward must be a scalar, but has shape {array.shape}")
    return array.item()


class EnvGroup:
    """The envs of one process. Its methods are the commands that a worker executes."""

    def __init__(self) -> None:
        self.envs: list[AutoResetEnv] = []
        self.exit_stack = ExitStack()

    def build(self, worker_args: tuple, env_indices: range, seeds: list[int]) -> list[dict[str, Any]]:
        registry, config, info_keys, max_steps = worker_args
        with suppress(ImportError):  # make_env() reports it
            resolve_env_fn(config.env)  # import the env's module first, or it would register its ids twice
        gym.registry.update(registry)  # add the ids that only the main process has registered
        self.exit_stack.enter_context(fork_seeded_rng(seeds[:1]))  # many envs use the global RNGs
        if len(env_indices) > 1:
            check_independence(config, env_indices[:2])
        for env, seed in zip(open_envs(config, env_indices, self.exit_stack), seeds):
            step_limit = math.inf if find_wrappers(env, gym.wrappers.TimeLimit) else max_steps
            self.envs.append(AutoResetEnv(env, seed, config.observe, info_keys, step_limit))
        return self.describe()

    def describe(self) -> list[dict[str, Any]]:
        """Plain data only, so that the main process need not import the envs' modules."""
        first = self.envs[0]
        shared = {"spaces": first.spaces.serialize(), "source": describe_env_source(first.env)}
        return [
            shared | {"signature": env.spaces.get_signature(), "observation": env.first_observation}
            for env in self.envs
        ]

    def step(self, action_bytes: bytes, dtype: str) -> list[tuple]:
        actions = np.frombuffer(action_bytes, dtype).reshape(len(self.envs), -1)
        return [env.step(action) for env, action in zip(self.envs, self.envs[0].spaces.decode(actions))]

    def pause(self, step_counts: list[int]) -> list:
        for env, step_count in zip(self.envs, step_counts):
            env.pause_count = step_count
        return []

    def inspect_env(self, env: str) -> list[bool]:
        return [is_batched_simulator(env)]

    def call(self, function: Callable[[gym.Env], Any]) -> list:
        return [function(env.env) for env in self.envs]

    def close(self) -> None:
        self.exit_stack.close()


class WorkerFailure(NamedTuple):
    """An exception as text, since an exception object may not be picklable."""

    message: str
    is_usage_error: bool = False


def run_worker(child_conn: Connection) -> None:
    """A worker's main loop. It holds envs and no weights, and executes commands until its pipe closes."""
    torch.set_num_threads(1)  # envs that use torch would otherwise oversubscribe the cores
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent saves, and then closes the pipe
    threading.Thread(target=exit_on_parent_death, daemon=True).start()
    reader = PipeReader(child_conn)
    with closing(EnvGroup()) as group, suppress(OSError):  # OSError: the parent has closed the pipe
        try:
            child_conn.send([])  # ready
            while True:
                command, arguments = reader.receive()
                child_conn.send_bytes(pickle.dumps(getattr(group, command)(*arguments)))  # faster than send()
        except UsageError as error:
            child_conn.send(WorkerFailure(str(error), is_usage_error=True))
        except BaseException:
            child_conn.send(WorkerFailure(traceback.format_exc().strip()))


def exit_on_parent_death() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    time.sleep(2)  # time for the main thread to close its envs
    os._exit(1)


class PipeReader:
    """Busy-waits for 1 ms before it blocks, since waking a process can take longer than an env step."""

    def __init__(self, connection: Connection, *sentinels: int) -> None:
        self.connection = connection
        self.sentinels = sentinels  # handles that become ready when the sender exits
        self.slow_count = 0  # consecutive messages that took over 1 ms; from 2 on, do not busy-wait
        if sys.platform != "win32":
            self.poller = select.poll()
            self.poller.register(connection, select.POLLIN)

    def receive(self) -> Any:
        deadline = time.monotonic() + 0.001
        while sys.platform != "win32" and self.slow_count < 2 and time.monotonic() < deadline:
            if self.poller.poll(0):
                self.slow_count = 0
                return self.connection.recv()
            os.sched_yield()
        if self.connection not in multiprocessing.connection.wait([self.connection, *self.sentinels]):
            raise EOFError  # on Windows, the pipe of a worker that failed to start stays open
        self.slow_count = self.slow_count + 1 if time.monotonic() > deadline else 0
        return self.connection.recv()


class SubprocWorker:
    """The main process's handle on an EnvGroup in a subprocess."""

    def __init__(self) -> None:
        # Unlike fork, spawn works on every system and after CUDA has started. It imports this file again.
        context = multiprocessing.get_context("spawn")
        self.parent_conn, child_conn = context.Pipe()
        self.process = context.Process(target=run_worker, args=(child_conn,))
        with ExitStack() as exit_stack:
            if sys.platform != "win32":  # the worker inherits this mask, so Ctrl-C cannot interrupt its imports
                previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                exit_stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
            self.process.start()
        child_conn.close()  # otherwise recv() would not see EOF when the worker dies
        self.reader = PipeReader(self.parent_conn, self.process.sentinel)
        self.is_ready = False

    def send_command(self, command: str, *arguments: object) -> None:
        if not self.is_ready:
            self.receive_result()
            self.is_ready = True
        with suppress(OSError):  # the worker has failed, and receive_result() will report why
            serialize = pickle.dumps if command == "step" else pickle_by_value
            self.parent_conn.send_bytes(serialize((command, arguments)))

    def receive_result(self) -> list:
        try:
            result = self.reader.receive()
        except (EOFError, OSError):
            self.process.join(5)
            hint = "" if self.is_ready else ' Call train() under `if __name__ == "__main__":`'
            result = WorkerFailure(f"It died with exit code {self.process.exitcode}.{hint}")
        if not isinstance(result, WorkerFailure):
            return result
        if result.is_usage_error:
            raise UsageError(result.message)
        raise TrainingError(f"a worker failed. To debug it, use --num-workers 0.\n{result.message}")

    def close(self) -> None:
        try:
            self.parent_conn.close()
            self.process.join(5 if self.is_ready else 0)  # time to close its envs
        finally:
            self.process.kill()
            self.process.join()


class LocalWorker:
    """An EnvGroup in the main process, for --num-workers 0, where a debugger can reach the envs."""

    def __init__(self) -> None:
        self.group = EnvGroup()
        self.pending_call: Callable[[], list] = list

    def send_command(self, command: str, *arguments: object) -> None:
        self.pending_call = partial(getattr(self.group, command), *arguments)

    def receive_result(self) -> list:
        with report_env_errors():
            return self.pending_call()

    def close(self) -> None:
        self.group.close()


@contextmanager
def report_env_errors() -> Iterator[None]:
    """Report a failure of env code in the main process as a worker's failure is reported."""
    try:
        with torch.enable_grad():  # on exit, undoes an env's torch.set_grad_enabled(False)
            yield
    except (UsageError, TrainingError):
        raise
    except (Exception, SystemExit) as error:
        raise TrainingError(f"an env failed.\n{traceback.format_exc().strip()}") from error


class SubprocVecEnv(VecEnv):
    """Steps several envs as one batch. The constructor starts the workers; build() creates their envs."""

    def __init__(self, config: Config, env_indices: range, info_keys: Sequence[str] = ()) -> None:
        super().__init__(config, env_indices, info_keys)
        self.row_dtype = np.dtype(float)
        self.lockstep_length = 0  # the length of the last episode that ended in every env on the same step
        self.worker_count = min(get_worker_count(config), len(env_indices))
        self.workers: list[SubprocWorker | LocalWorker] = [SubprocWorker() for _ in range(self.worker_count)]
        self.workers = self.workers or [LocalWorker()]
        bounds = [len(env_indices) * i // len(self.workers) for i in range(len(self.workers) + 1)]
        self.env_slices = [slice(start, stop) for start, stop in zip(bounds, bounds[1:])]

    def __str__(self) -> str:
        return f"{len(self.env_indices)} envs, {self.worker_count} workers"

    def finds_batched_simulator(self) -> bool:
        """Whether config.env needs a BatchedVecEnv. Only a worker imports the module of an ordinary env."""
        if not isinstance(self.config.env, str) or ":" not in self.config.env:
            return is_batched_simulator(self.config.env)
        self.workers[0].send_command("inspect_env", self.config.env)
        return self.workers[0].receive_result()[0]

    def build(self, seeds: list[int], device: torch.device, max_steps: float = math.inf) -> None:
        """Create and reset the envs. max_steps truncates the episodes of envs that have no TimeLimit."""
        worker_args = (gym.registry, self.config, self.info_keys, max_steps)
        for worker, env_slice in zip(self.workers, self.env_slices):
            worker.send_command("build", worker_args, self.env_indices[env_slice], seeds[env_slice])
        self.set_descriptions(self.receive_results(), device)

    def set_descriptions(self, descriptions: list[dict[str, Any]], device: torch.device) -> None:
        self.device = device
        self.spaces = Spaces.deserialize(descriptions[0]["spaces"], self.config)
        for description in descriptions:
            self.spaces.check_signature(description["signature"])
        self.env_source = descriptions[0]["source"]
        self.row_dtype = get_row_dtype(self.spaces, self.info_keys)
        observation = np.array([description["observation"] for description in descriptions])
        check_finite("observation in reset()", observation)
        self.observation = torch.from_numpy(observation).to(self.spaces.get_device(device))

    def receive_results(self) -> list:
        return [result for worker in self.workers for result in worker.receive_result()]

    def step_async(self, actions: Tensor) -> None:
        host_actions = to_host(actions)
        check_actions(host_actions)
        for worker, env_slice in zip(self.workers, self.env_slices):
            worker.send_command("step", host_actions[env_slice].tobytes(), host_actions.dtype.str)

    def step_wait(self) -> Step:
        row_bytes, final_observations, episodes = zip(*self.receive_results())
        rows = np.frombuffer(b"".join(row_bytes), self.row_dtype)
        arrays = {"observation": rows["observation"].copy()}
        if any(final is not None for final in final_observations):
            pairs = zip(final_observations, arrays["observation"])
            arrays["next_observation"] = np.array([latest if final is None else final for final, latest in pairs])
            check_finite("observation", arrays["next_observation"])
        check_finite("observation in reset()" if len(arrays) > 1 else "observation", arrays["observation"])
        self.episode_env_indices = [i for i, episode in enumerate(episodes) if episode]
        self.episodes += filter(None, episodes)
        if all(episodes):
            self.lockstep_length = int(min(episode["episode_length"] for episode in episodes))
        info = {key: rows["info"][:, i] for i, key in enumerate(self.info_keys)}
        return self.make_step(rows["reward"], rows["terminated"].copy(), rows["truncated"].copy(), info, **arrays)

    def pause(self, step_counts: list[int]) -> None:
        """Make env i ignore its next step_counts[i] actions. Its rows in those steps are not transitions."""
        for worker, env_slice in zip(self.workers, self.env_slices):
            worker.send_command("pause", step_counts[env_slice])
        self.receive_results()

    def call(self, function: Callable[[gym.Env], Any]) -> list:
        """Return function(env) for every env, computed in the env's own process."""
        for worker in self.workers:
            worker.send_command("call", function)
        return self.receive_results()

    def close(self) -> None:
        with ExitStack() as exit_stack:
            while self.workers:
                exit_stack.callback(self.workers.pop().close)


def get_worker_count(config: Config) -> int:
    if not isinstance(config.env, str) and is_batched_simulator(config.env):
        return 0
    if config.num_workers is not None:
        return config.num_workers
    if multiprocessing.current_process().daemon:  # a daemon, such as a Pool worker, cannot spawn
        return 0
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(core_count - 1, 1), 4)


def check_finite(name: str, array: np.ndarray) -> None:
    if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
        env_index = np.argwhere(~np.isfinite(array))[0, 0]
        raise TrainingError(f"env {env_index} returned a NaN or infinite {name}")


def check_actions(actions: np.ndarray) -> None:
    if actions.dtype.kind == "f" and np.count_nonzero(np.isfinite(actions)) < actions.size:
        raise DivergenceError("an action")


def pickle_by_value(value: object) -> bytes:
    """Pickle with cloudpickle, which also handles lambdas and classes defined in a notebook."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: object) -> object:
            if inspect.ismodule(item) and type(item) is not type(sys):  # such as torch._dynamo.config
                return importlib.import_module, (item.__name__,)
            if inspect.isfunction(item):
                try:  # cloudpickle evaluates annotations, which may name a TYPE_CHECKING import
                    inspect.get_annotations(item)
                except NameError:
                    item.__annotations__ = {}
            return super().reducer_override(item)

    buffer = io.BytesIO()
    try:
        Pickler(buffer).dump(value)
    except TypeError as error:
        raise UsageError(f"cannot send a function to the workers: {error}. Use --num-workers 0") from error
    return buffer.getvalue()


# ---- Batched simulators ----


class BatchedVecEnv(VecEnv):
    """Adapts a batched simulator: a Gymnasium vector env, or any object with that interface, in NumPy or torch.

    It is built once, in the main process. Its observations and actions stay on the device.
    """

    simulator: Any  # set by build()

    def __init__(self, config: Config, env_indices: range, info_keys: Sequence[str] = ()) -> None:
        super().__init__(config, range(env_indices.start, env_indices.start + config.num_envs), info_keys)
        self.exit_stack = ExitStack()
        self.rng = np.random.default_rng(0)
        self.max_steps = math.inf  # an evaluation counts an episode as finished at this length
        self.is_next_step = False  # the autoreset mode; otherwise the step that ends an episode also resets
        self.uses_tensors = False
        self.actions = torch.empty(0)  # between step_async() and step_wait()
        self.simulator_observation = torch.empty(0)  # self.observation, on the simulator's device
        self.step_count = 0  # since the last reset of all envs
        self.is_resetting = np.zeros(config.num_envs, bool)  # whether the env's next step only resets it
        self.has_finished = np.zeros(config.num_envs, bool)  # whether it has finished an episode since that reset
        self.episode_returns = np.zeros(config.num_envs)
        self.episode_lengths = np.zeros(config.num_envs)
        self.episode_info = np.full((len(info_keys), config.num_envs), math.nan)

    def __str__(self) -> str:
        mode = "next-step" if self.is_next_step else "same-step"
        return f"{len(self.env_indices)} envs in a simulator on {self.simulator_observation.device}, {mode} autoreset"

    def build(self, seeds: list[int], device: torch.device, max_steps: float = math.inf) -> None:
        self.device = device
        self.max_steps = max_steps
        self.rng = np.random.default_rng(seeds[0])
        self.exit_stack.enter_context(chdir(Path.cwd()))
        with report_env_errors(), fork_seeded_rng(seeds[:1], device):
            self.simulator = make_simulator(self.config, self.env_indices.start)
            if id(self.simulator) != id(self.config.env):  # an instance belongs to the caller
                self.exit_stack.callback(close_env, self.simulator)
            check_simulator(self.simulator, self.config)
            self.is_next_step = get_autoreset_mode(self.simulator, self.config) == "next-step"
            space_pair = SpacePair(self.simulator.single_observation_space, self.simulator.single_action_space)
            self.spaces = Spaces(space_pair, self.config.observe, self.config.actor_keys)
            self.env_source = describe_env_source(self.simulator)
            self.reset(seeds[0])

    def reset(self, seed: int) -> None:
        with report_env_errors():
            raw_observation, _ = self.simulator.reset(seed=seed)
            leaves = iterate_leaves(self.spaces.observation_space, raw_observation)
            self.uses_tensors = any(isinstance(value, Tensor) for _, value in leaves)
            self.simulator_observation = self.encode(raw_observation)
        check_finite("observation in reset()", to_host(flag_non_finite(self.simulator_observation)))
        self.observation = self.simulator_observation.to(self.spaces.get_device(self.device))
        self.step_count = 0
        self.is_resetting[:] = self.has_finished[:] = self.is_interruptible = False
        self.clear_episodes(np.arange(len(self.env_indices)))

    @contextmanager
    def restart_for_evaluation(self, seed: int) -> Iterator[None]:
        """Reset every env for a block. Afterwards, training continues in new episodes."""
        training_episodes, self.episodes = self.episodes, []
        self.max_steps = self.config.eval_max_steps
        with fork_seeded_rng([seed], self.device):  # a simulator's reset() may seed the global RNGs
            self.reset(seed)
            yield
            self.reset(int(self.rng.integers(2**31)))
        self.episodes, self.max_steps = training_episodes, math.inf

    def encode(self, raw_observation: Any) -> Tensor:
        observation = self.spaces.encode_batch(raw_observation)  # a copy: the simulator may reuse its memory
        if len(observation) != len(self.env_indices):
            raise ValueError(f"expected observations of {len(self.env_indices)} envs, got {len(observation)}")
        return observation

    def step_async(self, actions: Tensor) -> None:
        self.actions = actions.to(self.simulator_observation.device)

    def step_simulator(self) -> tuple:
        if not self.uses_tensors:
            check_actions(to_host(self.actions))
        actions = self.spaces.decode_batch(self.actions if self.uses_tensors else to_host(self.actions))
        raw_observation, *results = self.simulator.step(actions)
        return self.encode(raw_observation), *results

    def step_wait(self) -> Step:
        with report_env_errors():
            observation, *raw_values, info = self.step_simulator()
            values = [as_tensor(value).to(observation.device).flatten() for value in raw_values]
            if any(len(value) != len(observation) for value in values):
                shapes = [list(value.shape) for value in raw_values]
                raise ValueError(f"reward, terminated and truncated must be one scalar per env, got shapes {shapes}")
            next_observation = self.find_next_observation(observation, values[1].logical_or(values[2]), info)
            # One transfer brings all that the host needs for the episode statistics and the checks.
            values += map(flag_non_finite, [self.actions, next_observation, observation])
            dtype = get_widest_float(observation.device)
            reward, terminated, truncated, *flags = to_host(torch.stack([value.to(dtype) for value in values]))
            terminated, truncated = terminated != 0, truncated != 0
            done = terminated | truncated
            info_values = {key: read_batched_info(info, split_info_key(key)[0], done) for key in self.info_keys}
            check_actions(flags[0])
            check_finite("observation", flags[1])
            check_finite("observation in reset()", flags[2])
            is_reset_step = self.is_resetting
            arrays: dict[str, Array] = {}
            if self.is_next_step:
                self.check_next_step_mode(reward, done, info)
                arrays["transition_index"] = self.sample_transition_index()
                reward[is_reset_step] = 0
                self.is_resetting = done.copy()
                if done.all():  # take the reset step now, so that every Step has a transition
                    observation, reset_reward, *_, info = self.step_simulator()
                    self.check_next_step_mode(to_host(as_tensor(reset_reward)).ravel(), ~done, info)
                    check_finite("observation in reset()", to_host(flag_non_finite(observation)))
                    self.is_resetting[:] = False
        self.update_episodes(reward, done, info_values, ~is_reset_step)
        self.simulator_observation = observation
        if done.any() and next_observation is not observation:
            arrays["next_observation"] = next_observation
        truncated |= is_reset_step
        return self.make_step(reward, terminated, truncated, info_values, observation=observation, **arrays)

    def find_next_observation(self, observation: Tensor, done: Tensor, info: dict) -> Tensor:
        """The observation before any reset. If the simulator does not give it, the last known one stands in."""
        if self.is_next_step:
            return observation
        final: Any = info.get("final_obs", info.get("final_observation"))  # Gymnasium and ALE, or ManiSkill
        if final is None:
            final = self.simulator_observation
        elif isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object):  # one per env
            rows = to_host(observation).copy()
            for env_index in to_host(done).nonzero()[0]:
                rows[env_index] = self.spaces.encode(final[env_index])
            return torch.from_numpy(rows).to(observation.device)
        else:  # a whole batch, in which only the rows of finished envs are meaningful
            final = self.encode(final)
        return torch.where(done.view(-1, *[1] * len(self.spaces.shape)), final, observation)

    def check_next_step_mode(self, reward: np.ndarray, done: np.ndarray, info: dict) -> None:
        """A reset step has no reward, or one constant that a wrapper adds. It ends no episode."""
        rewards = reward[self.is_resetting]
        expected_reward = 0 if self.config.autoreset_mode else rewards[:1]
        if (rewards != expected_reward).any() or done[self.is_resetting].any() or "final_obs" in info:
            raise TrainingError("the autoreset mode is next-step, but the step after an episode's end was no reset")

    def sample_transition_index(self) -> np.ndarray:
        index = np.arange(len(self.is_resetting))
        index[self.is_resetting] = self.rng.choice(index[~self.is_resetting], self.is_resetting.sum())
        return index

    def update_episodes(self, reward: np.ndarray, done: np.ndarray, info: dict, is_transition: np.ndarray) -> None:
        self.episode_returns += reward
        self.episode_lengths += is_transition
        for key, values in zip(self.info_keys, self.episode_info):
            np.copyto(values, reduce_info_values(key, values, info[key]), where=is_transition)
        finished = np.flatnonzero(done | (self.episode_lengths >= self.max_steps))
        self.episode_env_indices = finished.tolist()
        for i in self.episode_env_indices:
            info_values = dict(zip(self.info_keys, self.episode_info[:, i].tolist()))
            episode = describe_episode(self.episode_returns.item(i), self.episode_lengths.item(i), info_values)
            self.episodes.append(episode if done[i] else episode | {"cut": 1.0})
        self.clear_episodes(finished)
        # An evaluation resets the envs. If that came sooner, training would never see the end of an episode.
        self.has_finished |= done
        self.step_count += 1
        self.is_interruptible = self.has_finished.all().item() or self.step_count >= self.config.eval_max_steps

    def clear_episodes(self, env_index: np.ndarray) -> None:
        self.episode_returns[env_index] = self.episode_lengths[env_index] = 0
        self.episode_info[:, env_index] = math.nan

    def call(self, function: Callable[[Any], Any]) -> list:
        """Return [function(simulator)]."""
        return [function(self.simulator)]

    def close(self) -> None:
        self.exit_stack.close()


def flag_non_finite(batch: Tensor) -> Tensor:
    """NaN for each env whose row has a NaN or infinite value, and otherwise 0."""
    if not batch.is_floating_point():
        return batch.new_zeros(len(batch))
    return (batch * 0).flatten(1).sum(1)


def read_batched_info(info: dict, key: str, done: np.ndarray) -> np.ndarray:
    """info[key] for each env, or NaN. After a same-step reset, the episode's own value is in final_info."""
    values = np.full(len(done), math.nan)
    if key in info:
        raw = info[key]
        array = np.asarray(to_host(raw) if isinstance(raw, Tensor) else raw, float)
        values[:] = array.reshape(len(done), -1).mean(1) if array.size > 1 else array.item()
    if f"_{key}" in info:  # Gymnasium's mask of the envs that have this key
        values[~to_host(as_tensor(info[f"_{key}"]))] = math.nan
    if isinstance(info.get("final_info"), dict):
        values[done] = read_batched_info(info["final_info"], key, done)[done]
    return values


def build_vec_env(
    envs: SubprocVecEnv, seeds: list[int], device: torch.device, max_steps: float = math.inf
) -> SubprocVecEnv | BatchedVecEnv:
    """Build the envs in their workers, or close those and build a batched simulator. Close both on a failure."""
    with ExitStack() as exit_stack:
        exit_stack.callback(envs.close)
        result: SubprocVecEnv | BatchedVecEnv = envs
        if envs.finds_batched_simulator():
            envs.close()
            result = exit_stack.enter_context(closing(BatchedVecEnv(envs.config, envs.env_indices, envs.info_keys)))
        result.build(seeds, device, max_steps)
        exit_stack.pop_all()
    return result


# ---- Env construction ----


def make_env(config: Config, index: int = 0, /, **overrides: Any) -> gym.Env:
    """Create one env from config.env. `overrides` replace entries of config.env_kwargs."""
    with report_construction_errors(config):
        if is_batched_simulator(config.env):
            raise UsageError(f"{get_env_name(config)} is a batched simulator, and this needs an ordinary env")
        env_fn = resolve_env_fn(config.env)
        kwargs = get_env_kwargs(env_fn, {"disable_env_checker": index > 0} | config.env_kwargs | overrides, index)
        if callable(env_fn):
            # gym.make consumes max_episode_steps. Also pass it to a function that accepts it.
            defaults = get_parameter_defaults(env_fn)
            takes_limit = "max_episode_steps" in defaults or (inspect.isfunction(env_fn) and "**" in defaults)
            limit = {name: value for name, value in kwargs.items() if name == "max_episode_steps" and takes_limit}
            env = gym.make(EnvSpec("Env", env_fn, kwargs=limit), **kwargs)
        else:
            env = gym.make(env_fn, **kwargs)
    return config.wrapper_class(env) if config.wrapper_class else env


def make_simulator(config: Config, index: int) -> Any:
    """Create a batched simulator with config.num_envs envs."""
    if config.wrapper_class:
        raise UsageError("wrapper_class wraps ordinary envs. Wrap a batched simulator in the function that builds it")
    if "num_envs" in config.env_kwargs:
        raise UsageError("give the number of envs as --num-envs, not in --env-kwargs")
    if hasattr(config.env, "step") and not inspect.isclass(config.env):
        if config.env_kwargs:
            raise UsageError("env is a simulator that is already built, so it cannot take env_kwargs")
        return config.env
    with report_construction_errors(config):
        env_fn = resolve_env_fn(config.env)
        kwargs = get_env_kwargs(env_fn, config.env_kwargs | {"num_envs": config.num_envs}, index)
        return gym.make_vec(env_fn, **kwargs) if isinstance(env_fn, str) else env_fn(**kwargs)


def is_batched_simulator(env: Any) -> bool:
    """Whether this is a vector env, a function or class of num_envs, or an id with only a vector entry point."""
    try:
        env_fn = resolve_env_fn(env)
        if isinstance(env_fn, str):
            return env_fn in gym.registry and gym.registry[env_fn].entry_point is None
        return "num_envs" in get_parameter_defaults(env_fn) if callable(env_fn) else hasattr(env_fn, "num_envs")
    except ImportError:  # make_env() reports it
        return False


def get_env_kwargs(env_fn: str | Callable, kwargs: dict[str, Any], index: int) -> dict[str, Any]:
    """A checked copy of kwargs, with env_index if env_fn takes it."""
    kwargs = copy.deepcopy(kwargs)
    defaults = get_parameter_defaults(env_fn)
    for name, value in kwargs.items():
        check_boolean_string(name, value, defaults.get(name))
    if "env_index" in defaults:
        kwargs["env_index"] = kwargs.get("env_index", 0) + index
    return kwargs


@contextmanager
def report_construction_errors(config: Config) -> Iterator[None]:
    try:
        yield
    except (gym.error.Error, ImportError, TypeError) as error:
        if "must inherit from the gymnasium.Env" in str(error):
            hint = "return a gymnasium.Env, or take num_envs and return a vector env"
            raise UsageError(f"{get_env_name(config)} must {hint}: {error}") from error
        if isinstance(error, TypeError) and "argument" not in str(error):
            raise  # a bug in the env needs its traceback
        raise UsageError(f"cannot make {config.env}. Check --env and --env-kwargs: {error}") from error


def check_simulator(simulator: Any, config: Config) -> None:
    for name in "single_observation_space", "single_action_space":
        if not isinstance(getattr(simulator, name, None), gym.Space):
            hint = "docs/examples/simulators.py has a wrapper"
            raise UsageError(f"--env takes num_envs, so its result needs a Gymnasium space as {name}. {hint}")
    if getattr(simulator, "num_envs", config.num_envs) != config.num_envs:
        raise UsageError(f"the simulator has {simulator.num_envs} envs, but --num-envs is {config.num_envs}")
    for env in simulator, *getattr(getattr(simulator, "unwrapped", None), "envs", [])[:1]:
        check_stateless_wrappers(env)


def get_autoreset_mode(simulator: Any, config: Config) -> str:
    """A wrong guess would drop real transitions or learn across resets, so the mode must be declared or given."""
    # The attribute comes first, as several vector envs write to one metadata dict that their base class shares.
    declared = getattr(getattr(simulator, "unwrapped", simulator), "autoreset_mode", None)
    declared = declared or getattr(simulator, "metadata", {}).get("autoreset_mode")
    given = config.autoreset_mode
    modes = {parse_autoreset_mode(mode) for mode in (declared, given) if mode}
    if modes in ({"next-step"}, {"same-step"}):
        return modes.pop()
    if given:
        raise UsageError(f"--autoreset-mode is {given}, but the simulator declares {declared}")
    if declared:
        raise UsageError(f"the simulator's autoreset_mode must be next-step or same-step, not {declared}")
    hint = "same-step if the step that ends an episode returns the next one's first observation, or else next-step"
    raise UsageError(f'the simulator has no metadata["autoreset_mode"]. Pass --autoreset-mode: {hint}')


def parse_autoreset_mode(mode: object) -> str:
    """Spell a gym.vector.AutoresetMode, "SameStep" or "same_step" as "same-step"."""
    return re.sub(r"[-_ ]?step$", "-step", str(getattr(mode, "value", mode)).lower())


def check_stateless_wrappers(env: object) -> None:
    for wrapper in [*find_wrappers(env, gym.Wrapper), *find_wrappers(env, gym.vector.VectorWrapper)]:
        if any(isinstance(value, RunningMeanStd) for value in vars(wrapper).values()):
            raise UsageError(f"checkpoints cannot hold the statistics of {type(wrapper).__name__}: remove it")


def open_envs(config: Config, env_indices: range, exit_stack: ExitStack) -> list[gym.Env]:
    """Create envs, which exit_stack closes. It also restores the working directory, which an env may change."""
    exit_stack.enter_context(chdir(Path.cwd()))
    envs = []
    for index in env_indices:
        envs.append(make_env(config, index))
        exit_stack.callback(close_env, envs[-1])
    return envs


def close_env(env: gym.Env) -> None:
    try:
        env.close()
    except SystemExit:  # pygame programs often end close() with sys.exit()
        pass
    except Exception as error:
        warn(f"env.close() raised {error!r}")


def check_boolean_string(name: str, value: object, default: object) -> None:
    if isinstance(value, str) and not isinstance(default, str):  # noqa: SIM102
        if isinstance(default, bool) or value.lower() in ("n", "no", "off"):
            raise UsageError(f"--env-kwargs: {name}={value} is a string, which counts as true. Write true or false")


def resolve_env_fn(env: Any) -> str | Callable:
    """Import the class or function that module:name or path/to/file.py:name refers to. An id stays a string."""
    if not isinstance(env, str) or ":" not in env:
        return env
    module_name, _, name = env.rpartition(":")
    import_root = Path.cwd()
    path = Path(module_name).expanduser().resolve() if module_name.endswith(".py") else None
    if path:  # import the file under its package-qualified name, which pickle and relative imports need
        import_root = next(parent for parent in path.parents if not (parent / "__init__.py").exists())
        module_name = ".".join(path.relative_to(import_root).with_suffix("").parts)
    if str(import_root) not in sys.path:
        sys.path.append(str(import_root))
    namespace = vars(importlib.import_module(module_name))
    if path and Path(namespace.get("__file__") or "").resolve() != path:  # another module has that name
        namespace = runpy.run_path(str(path))
    return name if name in gym.registry else namespace.get(name, name)


def get_parameter_defaults(function: str | Callable) -> dict[str, Any]:
    """Map the parameters of a class, function or registered env id to their defaults. "**" is **kwargs."""
    target: Any = function
    if isinstance(function, str):
        target = gym.registry[function].entry_point if function in gym.registry else lambda: None
    target = load_env_creator(target) if isinstance(target, str) else target
    # 3 is annotationlib.Format.FORWARDREF: an annotation may name a TYPE_CHECKING import.
    options: dict[str, Any] = {"annotation_format": 3} if sys.version_info >= (3, 14) else {}
    parameters = inspect.signature(target, **options).parameters.values()
    return {"**" if each.kind is each.VAR_KEYWORD else each.name: each.default for each in parameters}


def find_wrappers[T](env: object, wrapper_class: type[T]) -> list[T]:
    """The env's wrappers of this class, outermost first."""
    inner = find_wrappers(env.env, wrapper_class) if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else []
    return [env, *inner] if isinstance(env, wrapper_class) else inner


def check_independence(config: Config, env_indices: range) -> None:
    """Reject envs that share a simulator, by testing on two temporary envs whether one affects the other."""
    with ExitStack() as exit_stack:
        envs = open_envs(config, env_indices, exit_stack)
        if envs[0].unwrapped is envs[1].unwrapped:
            raise UsageError("--env returned the same object twice. Each call must create a new env")
        has_shared_state = False
        with suppress(Exception):  # an env may reject the test's actions; a real bug will recur in training
            has_shared_state = detect_shared_state(envs, config.observe)
    if has_shared_state:
        hint = f"Use --num-workers {config.num_envs} for one process per env, or one simulator per env_index"
        raise UsageError(f"envs in one process have shared state: stepping one changes what another returns. {hint}")


def detect_shared_state(envs: list[gym.Env], observe: str) -> bool:
    """Whether the first env's trajectory changes exactly when steps of the second are interleaved with it."""
    expected = record_trajectory(envs[:1], observe)
    for trial in range(1, 24):  # independent, deterministic envs return at trial 1
        interleave = trial.bit_count() % 2 == 1  # an aperiodic order, which no cycle of scenarios can match
        has_changed = record_trajectory(envs if interleave else envs[:1], observe) != expected
        if has_changed != interleave:
            return False
    return True


def record_trajectory(envs: list[gym.Env], observe: str) -> list[bytes]:
    """Step the envs in turn with fixed seeds and actions, and return the first env's transitions."""
    with fork_seeded_rng([0]):
        first, *others = [AutoResetEnv(env, seed, observe, (), math.inf) for seed, env in enumerate(envs)]
    trajectory = []
    for t in range(12):
        for env in *others, first:
            with fork_seeded_rng([t, env is first]):  # sharing a global RNG or a space is harmless
                env.seed_spaces(t)
                row, *_ = env.step(env.spaces.decode(np.zeros((1, env.spaces.action_size), int))[0])
        trajectory.append(row)
    return trajectory


# ---- Spaces ----
# Part 4 of 4: infrastructure. From here on, all five scripts have the same text.


class SpacePair(NamedTuple):
    """Stands in for an env where only its spaces are known."""

    observation_space: gym.Space
    action_space: gym.Space


class Spaces:
    """Converts between an env and the networks, which read vectors or CHW images and return [-1, 1] or indices."""

    def __init__(self, env: gym.Env | SpacePair, observe: str = "auto", actor_keys: Sequence[str] = ()) -> None:
        check_stateless_wrappers(env)
        self.observation_space: Any = env.observation_space
        self.action_space: Any = env.action_space
        for clip_action in find_wrappers(env, gym.wrappers.ClipAction)[:1]:
            if clip_action.action_space == env.action_space:  # it reports infinite bounds
                self.action_space = clip_action.env.action_space
        flatten_observation(self.observation_space, copy.deepcopy(self.observation_space).sample())  # validates
        if not takes(self.action_space):
            hint = "dqn.py takes a Discrete, sac.py a bounded Box, ppo.py also a Dict, a Tuple or any Box"
            raise UsageError(f"takes() in {SCRIPT}.py rejects the action space {self.action_space}. {hint}")

        flat_space: Any = gym.spaces.flatten_space(self.observation_space)
        self.layout = infer_image_layout(self.observation_space, observe)  # such as "HWC"; "" for vectors
        self.shape: tuple[int, ...] = flat_space.shape  # of an encoded observation
        # A large offset, such as a timestamp's, needs float64 until the normalizer has subtracted it.
        leaves = map(gym.spaces.flatten_space, get_leaf_spaces(self.observation_space))
        self.dtype: type = np.float64 if any(map(needs_float64, leaves)) else np.float32
        if self.layout:
            sizes = dict(zip(self.layout, self.observation_space.shape or ()))
            height, width = sizes["H"], sizes["W"]
            self.shape = (flat_space.shape[0] // (height * width), height, width)
            self.dtype = np.uint8 if flat_space.dtype == np.uint8 else np.float32

        # With actor_keys, the other keys of a Dict are privileged: only the critic reads them.
        self.actor_features: np.ndarray | None = None  # an index into the encoded observation; None for all
        self.privileged_defaults: dict[str, Any] = {}  # a valid value for each privileged key
        if actor_keys:
            subspaces = self.observation_space.spaces if isinstance(self.observation_space, gym.spaces.Dict) else {}
            keys = list(subspaces)
            if not set(actor_keys) <= set(keys):
                raise UsageError(f"--actor-keys has {list(actor_keys)}, but the observation's Dict keys are {keys}")
            sizes_by_key = [gym.spaces.flatdim(subspaces[key]) for key in keys]
            self.actor_features = np.flatnonzero(np.repeat([key in actor_keys for key in keys], sizes_by_key))
            sample = copy.deepcopy(self.observation_space).sample()
            self.privileged_defaults = {key: sample[key] for key in keys if key not in actor_keys}

        # The actor outputs one vector: the discrete dimensions of every leaf space, and then the continuous ones.
        action_spaces = get_leaf_spaces(self.action_space)
        bounds = np.concatenate([get_action_bounds(space) for space in action_spaces], 1)
        is_box = [isinstance(space, gym.spaces.Box) for space in action_spaces]
        leaf_sizes = [math.prod(space.shape) for space in action_spaces]
        is_continuous = np.repeat(is_box, leaf_sizes)
        order = np.argsort(is_continuous, stable=True)
        self.low, self.high = bounds[:, order]
        self.action_size = len(order)  # "action dims" in shape comments
        self.continuous_size = int(is_continuous.sum())
        discrete_size = self.action_size - self.continuous_size
        # The number of actions in each discrete dimension; empty for a Box.
        self.choices: list[int] = (self.high[:discrete_size] - self.low[:discrete_size] + 1).astype(int).tolist()
        starts = np.argsort(order)[np.cumsum([0, *leaf_sizes[:-1]])].tolist()
        self.action_leaves = [(space, slice(i, i + size)) for space, i, size in zip(action_spaces, starts, leaf_sizes)]

        is_bounded = np.maximum(-self.low, self.high) <= 1e30  # other dimensions are not rescaled
        self.action_scale = (np.where(is_bounded, self.high, 1) - np.where(is_bounded, self.low, -1)) / 2
        self.action_bias = np.where(is_bounded, self.low, -1) + self.action_scale
        self.action_scale[:discrete_size] = 1
        self.action_bias[:discrete_size] = self.low[:discrete_size]
        self.device_constants: dict[torch.device, Sequence[Tensor]] = {}  # see decode_leaves()

    def __str__(self) -> str:
        inputs = f"{self.layout} images as {self.shape}" if self.layout else f"vectors of {self.shape[0]}"
        if self.privileged_defaults:
            inputs += f" (only the critic reads {', '.join(self.privileged_defaults)})"
        outputs = [f"choices {self.choices}"] if self.choices else []
        if self.continuous_size:
            bounds = [f"[{low:g}, {high:g}]" for low, high in zip(self.low, self.high)][len(self.choices) :]
            outputs.append(f"{self.continuous_size} continuous in {' '.join(dict.fromkeys(bounds))}")
        return f"{inputs} -> {' and '.join(outputs)}"

    def serialize(self) -> dict[str, Any]:
        return {name: serialize_space(getattr(self, name)) for name in SpacePair._fields}

    @staticmethod
    def deserialize(specs: dict[str, Any], config: Config) -> Spaces:
        space_pair = SpacePair(*[deserialize_space(specs[name]) for name in SpacePair._fields])
        return Spaces(space_pair, config.observe, config.actor_keys)

    def get_device(self, device: torch.device) -> torch.device:
        """Where encoded observations are kept. Without float64 on the device, that needs the host."""
        is_supported = self.dtype != np.float64 or get_widest_float(device) == torch.float64
        return device if is_supported else torch.device("cpu")

    def get_signature(self) -> dict[str, Any]:
        """The properties that two envs must share for one policy to act in both."""
        keys = list(self.observation_space) if isinstance(self.observation_space, gym.spaces.Dict) else []
        return dict(shape=self.shape, choices=self.choices, bounds=[self.low.tolist(), self.high.tolist()], keys=keys)

    def check_signature(self, signature: dict[str, Any], strict: bool = True) -> None:
        for name, value in self.get_signature().items():
            if signature.get(name, value) != value:
                message = f"the env's spaces differ from the policy's in their {name}: {signature[name]}, {value}"
                if strict:
                    raise UsageError(message)
                warn(message)

    def encode(self, observation: Any) -> np.ndarray:
        """Copy one observation of the env into an array of self.shape and self.dtype."""
        space = self.observation_space
        if not isinstance(space, gym.spaces.Box):
            return flatten_observation(space, observation).astype(self.dtype).reshape(self.shape)
        array: np.ndarray = np.array(observation, self.dtype)
        if array.shape != space.shape or (self.dtype == np.uint8 and (array != observation).any()):
            raise ValueError(f"the observation, of shape {array.shape}, does not fit {space}")
        return (np.moveaxis(array, -1, -3) if self.layout.endswith("C") else array).reshape(self.shape)

    def encode_batch(self, observations: Any) -> Tensor:
        """encode() for a simulator's batch of arrays or tensors, on its own device."""
        dtype = getattr(torch, np.dtype(self.dtype).name)
        columns = []
        for space, value in iterate_leaves(self.observation_space, observations):
            tensor = as_tensor(value).detach()
            if tensor.shape[1:] != space.shape or (dtype == torch.uint8 and tensor.is_floating_point()):
                raise ValueError(f"observations of shape {list(tensor.shape)} and {tensor.dtype} do not fit {space}")
            if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
                for column, low, high in zip(tensor.reshape(tensor.shape[0], -1).unbind(1), *get_action_bounds(space)):
                    one_hot = column[:, None] == torch.arange(int(low), int(high) + 1, device=tensor.device)
                    columns.append((one_hot / one_hot.sum(1, keepdim=True)).to(dtype))  # NaN if not in the space
            else:
                tensor = tensor.movedim(-1, -3) if self.layout.endswith("C") else tensor
                columns.append(tensor.reshape(tensor.shape[0], -1).to(dtype))
        return torch.cat(columns, 1).view(-1, *self.shape)

    def fill_privileged_keys(self, observation: Any) -> Any:
        """The actor reads no privileged key, so a policy's input can omit them."""
        return {**observation, **self.privileged_defaults} if self.privileged_defaults else observation

    def decode_leaves(self, actions: Array) -> list[Any]:
        """Map the actor's actions, [envs, action dims], to a batch of each leaf of the action space."""
        constants: Any = (self.action_bias, self.action_scale, self.low, self.high)
        if isinstance(actions, Tensor):
            if actions.device not in self.device_constants:
                stacked = torch.tensor(np.array(constants), dtype=get_widest_float(actions.device))
                self.device_constants[actions.device] = stacked.to(actions.device).unbind()
            constants = self.device_constants[actions.device]
        bias, scale, low, high = constants
        values = (bias + scale * actions).clip(low, high)
        leaves = []
        for space, columns in self.action_leaves:
            leaf = values[:, columns].reshape(-1, *space.shape)
            leaf = leaf if space.dtype.kind == "f" else leaf.round()
            is_tensor = isinstance(leaf, Tensor)
            leaves.append(leaf.to(getattr(torch, space.dtype.name)) if is_tensor else leaf.astype(space.dtype))
        return leaves

    def decode_batch(self, actions: Array) -> Any:
        """The input of a batched simulator's step(), in NumPy or in torch as `actions` is."""
        return assemble_leaves(self.action_space, iter(self.decode_leaves(actions)))

    def decode(self, actions: np.ndarray) -> list[Any]:
        """One action per env, of the type of action_space.sample()."""
        if isinstance(self.action_space, gym.spaces.Discrete):  # the same result, in a fifth of the time
            return list((actions[:, 0] + self.action_space.start).astype(self.action_space.dtype))
        check_actions(actions)
        leaves = self.decode_leaves(actions)
        if isinstance(self.action_space, gym.spaces.Box):
            return [leaves[0][i, ...] for i in range(len(actions))]  # the ellipsis keeps a 0-d array an array
        return [assemble_leaves(self.action_space, iter(row)) for row in zip(*leaves)]


def iterate_leaves(space: gym.Space, value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each leaf of nested Dict and Tuple spaces with its part of `value`, in flattening order."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key in space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space)):
            yield from iterate_leaves(space[key], value[key])  # type: ignore[index]
    else:
        yield space, value


def get_leaf_spaces(space: gym.Space) -> list[Any]:
    return [leaf for leaf, _ in iterate_leaves(space, space)]


def assemble_leaves(space: gym.Space, leaves: Iterator[Any]) -> Any:
    """The inverse of iterate_leaves()."""
    if isinstance(space, gym.spaces.Discrete):
        return next(leaves)
    if isinstance(space, gym.spaces.Dict):
        return {key: assemble_leaves(item, leaves) for key, item in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(assemble_leaves(item, leaves) for item in space)
    leaf = next(leaves)
    return leaf if isinstance(leaf, Tensor) else np.asarray(leaf)  # a Box of shape () has 0-d arrays


def get_action_bounds(space: Any) -> np.ndarray:
    """The lowest and the highest value of each dimension of a leaf space, [2, dimensions]."""
    if isinstance(space, gym.spaces.Box):
        return np.array([space.low.ravel(), space.high.ravel()], float)
    counts = space.n if isinstance(space, gym.spaces.Discrete) else getattr(space, "nvec", 2)  # 2: MultiBinary
    low = (np.zeros(space.shape) + getattr(space, "start", 0)).ravel()
    return np.array([low, low + np.ravel(counts) - 1])


def needs_float64(box: Any) -> bool:
    return box.dtype == np.float64 or (box.dtype.kind in "iu" and box.high.max().item() > 2**24)


def serialize_space(space: gym.Space) -> tuple[str, dict[str, Any]]:
    """A class name in gym.spaces and its constructor's arguments, as plain data."""
    match space:
        case gym.spaces.Dict():
            return "Dict", {key: serialize_space(item) for key, item in space.items()}
        case gym.spaces.Tuple():
            return "Tuple", {str(i): serialize_space(item) for i, item in enumerate(space)}
        case gym.spaces.Box():
            return "Box", dict(low=space.low, high=space.high, dtype=str(space.dtype))
        case gym.spaces.Discrete():
            return "Discrete", dict(n=space.n, start=space.start, dtype=str(space.dtype))
        case gym.spaces.MultiDiscrete():
            return "MultiDiscrete", dict(nvec=space.nvec, start=space.start, dtype=str(space.dtype))
        case gym.spaces.MultiBinary():
            return "MultiBinary", dict(n=space.n)
    raise UsageError(f"serialize_space() does not support {space}")


def deserialize_space(spec: tuple[str, dict[str, Any]]) -> gym.Space:
    name, arguments = spec
    if name == "Dict":
        return gym.spaces.Dict([(key, deserialize_space(item)) for key, item in arguments.items()])
    if name == "Tuple":
        return gym.spaces.Tuple(map(deserialize_space, arguments.values()))
    classes = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)
    return {space_class.__name__: space_class for space_class in classes}[name](**arguments)


def flatten_observation(space: gym.Space, value: Any, name: str = "observation") -> np.ndarray:
    """gym.spaces.flatten, plus a check that each discrete value is in its space."""
    if isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary):
        return np.asarray(value).ravel()
    if isinstance(space, gym.spaces.Discrete) and isinstance(value, int | np.integer):
        one_hot = np.zeros(space.n, np.float32)  # the general case below takes several times longer
        if 0 <= (index := int(value) - int(space.start)) < len(one_hot):
            one_hot[index] = 1
            return one_hot
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        items: Any = space.spaces.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return np.concatenate([flatten_observation(item, value[key], f"{name}[{key!r}]") for key, item in items])
    if not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        raise UsageError(f"cannot read the {name}, a {type(space).__name__}. Wrap the env to drop or encode it")
    if value not in space and np.squeeze(value).tolist() not in space:
        raise ValueError(f"the {name} is {value}, which is not in {space}")
    return np.asarray(gym.spaces.flatten(space, value))


def infer_image_layout(space: gym.Space, observe: str) -> str:
    """The axes of an image space (Time, Channels, Height, Width), or "" to read the space as a vector."""
    if observe == "vector" or not isinstance(space, gym.spaces.Box) or not 2 <= len(space.shape) <= 4:
        return ""
    is_channels_last = len(space.shape) > 2 and space.shape[-1] < min(space.shape[-3:-1])
    layout = ("THWC" if is_channels_last else "TCHW")[-len(space.shape) :]
    sizes = dict(zip(layout, space.shape))
    short_side = min(sizes["H"], sizes["W"])
    # A table of floats can be as large as a small image, but is rarely square or has 1 or 3 channels.
    is_square = sizes["H"] == sizes["W"] and ("C" in sizes or space.is_bounded())
    is_image = space.dtype == np.uint8 or short_side >= 64 or sizes.get("C") in (1, 3) or is_square
    return layout if observe == "image" or (short_side >= 16 and is_image) else ""


class Encoder(nn.Module):
    """The feature extractor: the identity for vectors, and the Nature CNN (Mnih et al. 2015) for images."""

    def __init__(self, spaces: Spaces, normalize: bool = True) -> None:
        super().__init__()
        self.size = 256 if spaces.layout else spaces.shape[0]  # the number of output features
        self.is_selective = spaces.actor_features is not None  # with --actor-keys, it drops the other features
        if spaces.actor_features is not None:
            self.size = len(spaces.actor_features)
            self.feature_index = nn.Buffer(torch.from_numpy(spaces.actor_features), persistent=False)
        if spaces.layout:
            self.scaler = ImageNormalizer(spaces, normalize)
            self.cnn = nn.Sequential()
            in_channels = spaces.shape[0]
            for out_channels, kernel_size, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
                padding = 0 if min(spaces.shape[1:]) >= 36 else kernel_size // 2  # for small images
                self.cnn.append(nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding))
                self.cnn.append(nn.ReLU(inplace=True))
                in_channels = out_channels
            flat_size = self.cnn(torch.zeros(spaces.shape)).numel() + spaces.shape[0]
            self.dense = nn.Sequential(nn.Linear(flat_size, self.size), nn.LayerNorm(self.size), nn.Tanh())

    def forward(self, observation: Tensor) -> Tensor:
        if observation.dim() == 2:
            return observation.index_select(1, self.feature_index) if self.is_selective else observation
        if not torch.is_grad_enabled() and len(observation) > 128:  # bounds the memory for a whole rollout
            return torch.cat([self.forward(chunk) for chunk in observation.split(128)])
        image = self.scaler(observation)  # [batch, channels, height, width]
        # A bright background causes dead ReLUs, so each channel's mean bypasses the convolutions.
        mean = image.mean((2, 3), keepdim=True)
        image = image.sub_(mean).contiguous(memory_format=torch.channels_last)  # faster convolutions
        return self.dense(torch.cat([self.cnn(image).flatten(1), mean.flatten(1)], 1))


class ImageNormalizer(nn.Module):
    """Maps pixels to about [-2, 2]: by the space's bounds or, if `adaptive`, by the training images."""

    def __init__(self, spaces: Spaces, adaptive: bool) -> None:
        super().__init__()
        low, high = float(spaces.observation_space.low.min()), float(spaces.observation_space.high.max())
        if not 0 < high - low < 1e30:
            low, high = -2.0, 2.0
        per_channel = (spaces.shape[0], 1, 1)
        self.adaptive = adaptive
        self.count = nn.Buffer(torch.zeros(()), persistent=adaptive)
        self.centre = nn.Buffer(torch.full(spaces.shape, (low + high) / 2), persistent=adaptive)  # mean image
        self.scale = nn.Buffer(torch.full(per_channel, (high - low) / 4), persistent=adaptive)
        self.low = nn.Buffer(torch.full(per_channel, 1e38), persistent=adaptive)  # running minimum
        self.high = nn.Buffer(torch.full(per_channel, -1e38), persistent=adaptive)  # running maximum

    def forward(self, images: Tensor) -> Tensor:
        floats = images.to(torch.float32, copy=True)
        if self.adaptive and self.training and torch.is_grad_enabled():
            self.centre.lerp_(floats.detach().mean(0), 1 / self.count.add_(1))
            self.low.copy_(self.low.minimum(images.detach().amin(0).amin((1, 2), keepdim=True)))
            self.high.copy_(self.high.maximum(images.detach().amax(0).amax((1, 2), keepdim=True)))
            self.scale.copy_(torch.where(self.high > self.low, (self.high - self.low) / 4, self.scale))
        return floats.sub_(self.centre).div_(self.scale)


# ---- CUDA graphs and compilation ----
# With small networks, a GPU mostly waits for Python to launch kernels. A CUDA graph launches them all at once.
# Capturing the Python function directly would freeze every Python value in it. So TorchDynamo traces it first,
# and its guards trace it again when such a value changes. --compile also fuses the kernels with TorchInductor.

UpdateFn = Callable[[Any, Any, Any, Any, Config], Metrics]  # (agent, optimizer, batch, schedule_value, config)
BatchSampler = Callable[[], Batch]


def uses_cuda_graphs(config: Config, device: torch.device) -> bool:
    return config.cuda_graphs and device.type == "cuda"


class GraphedUpdate:
    """Has the signature and the result of update_fn, but runs it as one graph where that is enabled and possible.

    schedule_value is the argument that varies between calls, such as PPO's ent_coef or SAC's phase. A float
    becomes a tensor, and any other type gets one graph per value. The graph's optimizer is a TraceableAdam.
    The batch can be a BatchSampler. Sampling and normalization are then part of the graph.
    """

    def __init__(self, update_fn: UpdateFn, config: Config, device: torch.device) -> None:
        def update_on_batch(batch: Batch, agent: Agent, *arguments: Any) -> Metrics:
            return detach_metrics(update_fn(agent, self.adam, batch, *arguments))

        def sample_and_update(_: Batch, sample_batch: BatchSampler, agent: Agent, *arguments: Any) -> Metrics:
            return detach_metrics(update_fn(agent, self.adam, sample_batch(), *arguments))

        self.update_fn = update_fn
        self.name = getattr(update_fn, "__name__", "update")
        self.device = device
        self.is_fused = not config.compile  # Inductor fuses Adam itself
        self.adam: TraceableAdam | None = None
        self.traced_update: TracedFunction | None = None
        self.traced_sample_and_update: TracedFunction | None = None
        if config.compile or uses_cuda_graphs(config, device):
            self.traced_update = TracedFunction(update_on_batch, self.name, config, device)
            self.traced_sample_and_update = TracedFunction(sample_and_update, self.name, config, device)

    def __call__(
        self,
        agent: nn.Module,
        optimizer: Optimizer,
        batch: Batch | BatchSampler,
        schedule_value: object,
        config: Config,
    ) -> Metrics:
        errors: list[str] = []
        if callable(batch) and self.traced_sample_and_update:
            with catch_tracing_error(errors.append):
                value = self.prepare_inputs(optimizer, schedule_value)
                return self.traced_sample_and_update({}, batch, agent, value, config)
            self.traced_sample_and_update = None
        batch = batch() if callable(batch) else batch
        if self.traced_update:
            with catch_tracing_error(lambda error: warn(f"{self.name} cannot be traced, so it runs eagerly: {error}")):
                metrics = self.traced_update(batch, agent, self.prepare_inputs(optimizer, schedule_value), config)
                for error in errors:
                    warn(f"{self.name} cannot be traced with its sampling, so sampling runs eagerly: {error}")
                return metrics
            self.traced_update = None
        return self.update_fn(agent, optimizer, batch, schedule_value, config)

    def prepare_inputs(self, optimizer: Optimizer, schedule_value: object) -> object:
        """Bring self.adam up to date, and return schedule_value as the graph takes it."""
        if not self.adam or self.adam.is_stale(optimizer):
            self.adam = TraceableAdam(optimizer, self.is_fused)
        self.adam.copy_learning_rates()
        if isinstance(schedule_value, float):
            return torch.full((), schedule_value, device=self.device)
        return schedule_value


@contextmanager
def catch_tracing_error(report: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise  # part of the block may have run
    except Exception as error:
        report(f"{error!r:.300}")


def detach_metrics(metrics: Metrics) -> Metrics:
    return {name: value.detach() if isinstance(value, Tensor) else value for name, value in metrics.items()}


class GraphedActor:
    """Normalization and actor.act as one graph, for the batch sizes of training and evaluation."""

    def __init__(self, config: Config, device: torch.device) -> None:
        def select_action(batch: Batch, policy: Policy, deterministic: bool) -> Tensor:
            return policy.actor.act(policy.observe(batch["observation"]), deterministic)

        self.batch_sizes = {config.num_envs, 1}
        self.select_action = TracedFunction(select_action, "Actor.act", config, device)

    @torch.no_grad()
    def __call__(self, policy: Policy, observation: Tensor, deterministic: bool) -> Tensor:
        if observation.shape[0] in self.batch_sizes:
            with catch_tracing_error(lambda error: warn(f"Actor.act cannot be traced, so it runs eagerly: {error}")):
                return self.select_action({"observation": observation}, policy, deterministic)
            self.batch_sizes.clear()
        return policy.actor.act(policy.observe(observation), deterministic)


class TracedFunction:
    """function(batch, *arguments) under TorchDynamo, with the backward pass in the same graph."""

    def __init__(self, function: Callable, name: str, config: Config, device: torch.device) -> None:
        self.argument_ids: set[int] = set()  # of the current call
        function.__code__ = function.__code__.replace()  # a copy has its own Dynamo cache and recompile limit
        weakref.finalize(self, torch._dynamo.reset_code, function.__code__)  # that cache holds GPU memory
        backend = partial(compile_graph, name, config, device, self.argument_ids)
        update_wrapper(backend, compile_graph)  # error messages name the backend
        compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)
        # Traced NumPy calls would sample from torch's RNG instead of NumPy's.
        self.function = torch._dynamo.config.patch(trace_autograd_ops=True, trace_numpy=False)(compiled)

    def __call__(self, batch: Batch, *arguments: object) -> Any:
        self.argument_ids.clear()
        self.argument_ids.update(map(id, [*batch.values(), *arguments]))
        return self.function(batch, *arguments)


def compile_graph(
    name: str, config: Config, device: torch.device, argument_ids: set[int], graph: torch.fx.GraphModule, inputs: list
) -> Callable:
    """Dynamo's backend, called once per traced graph. `inputs` lists the arguments, parameters and optimizer state."""
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    uses_host = any(isinstance(value, Tensor) and value.device.type != device.type for value in values)
    if uses_host and uses_cuda_graphs(config, device):  # a replay runs only kernels: it would reuse a stale value
        raise NotImplementedError("it uses a tensor on the CPU")
    function: Any = graph.forward
    if config.compile:
        options = {"fallback_random": True, "cpp.use_decompose_tanh": True}  # eager's RNG; a faster tanh
        options["cpp_wrapper"] = sys.platform == "linux" and device.type == "cpu"
        function = torch._inductor.compile(graph, inputs, options)
    if not uses_cuda_graphs(config, device):
        return function
    copied_indices = [i for i, tensor in enumerate(inputs) if id(tensor) in argument_ids]
    return CudaGraphFunction(function, name, copied_indices, device)


class CudaGraphFunction:
    """Captures function(*inputs) after two eager calls, and replays it from then on.

    A graph reads and writes fixed addresses. Inputs at copied_indices (the batch) are copied into static
    tensors. The others (parameters, optimizer state) are used in place, and captured again if they move.
    """

    def __init__(self, function: Callable, name: str, copied_indices: list[int], device: torch.device) -> None:
        self.function = function
        self.name = name
        self.copied_indices = copied_indices
        self.stream = torch.cuda.Stream(device)
        self.is_enabled = True
        self.addresses: list[int] = []
        self.address_change_count = 0
        self.warm_up_count = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.static_copies: list[Tensor] = []
        self.static_outputs: Sequence[Tensor] = ()

    def disable(self, reason: str) -> None:
        warn(f"{self.name} {reason}, so it runs eagerly, without a CUDA graph")
        self.is_enabled = False

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not self.is_enabled:
            return self.function(*inputs)
        addresses = [tensor.data_ptr() for tensor in inputs]
        for i in self.copied_indices:
            addresses[i] = 0
        if addresses != self.addresses:
            self.addresses, self.graph, self.warm_up_count = addresses, None, 0
            self.address_change_count += 1
            if self.address_change_count > 8:
                self.disable("keeps replacing a tensor instead of updating it in place")
        if self.warm_up_count < 2:
            return self.warm_up(inputs)
        if self.graph is None:
            self.graph = self.capture(inputs)
        if self.copied_indices:
            torch._foreach_copy_(self.static_copies, [inputs[i] for i in self.copied_indices])
        self.graph.replay()
        return [output.clone() for output in self.static_outputs]  # the next replay overwrites them

    def warm_up(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Run eagerly on the capture stream, and look for what a graph cannot reproduce."""
        versions = [inputs[i]._version for i in self.copied_indices]
        current_stream = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(current_stream)
        with warnings.catch_warnings(record=True, action="always") as caught, ExitStack() as exit_stack:
            exit_stack.callback(current_stream.wait_stream, self.stream)
            exit_stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            exit_stack.enter_context(torch.cuda.stream(self.stream))
            torch.cuda.set_sync_debug_mode("warn")
            outputs = self.function(*inputs)
        self.warm_up_count += 1
        synchronized = any("called a synchronizing" in str(warning.message) for warning in caught)
        if synchronized and self.warm_up_count == 2:  # the first call may synchronize to tune kernels
            self.disable("synchronizes with the host, as .item() or a boolean mask does")
        elif versions != [inputs[i]._version for i in self.copied_indices]:
            self.disable("modifies its batch in place")
        return outputs

    def capture(self, inputs: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        static_inputs = [tensor.clone() if i in self.copied_indices else tensor for i, tensor in enumerate(inputs)]
        self.static_copies = [static_inputs[i] for i in self.copied_indices]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            self.static_outputs = self.function(*static_inputs)
        return graph


class TraceableAdam:
    """Steps an Adam or AdamW optimizer's own state, in code that Dynamo traces without a graph break."""

    def __init__(self, optimizer: Optimizer, fused: bool) -> None:
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            raise NotImplementedError(f"the optimizer is {type(optimizer).__name__}, not Adam or AdamW")
        self.fused = fused
        self.groups = optimizer.param_groups
        self.parameters = [parameter for group in self.groups for parameter in group["params"]]
        has_gradient_hooks = any(each._backward_hooks or each._post_accumulate_grad_hooks for each in self.parameters)
        if has_gradient_hooks or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            raise NotImplementedError("the optimizer or a parameter has hooks")
        device = self.parameters[0].device
        for group in self.groups:
            is_coupled = group["weight_decay"] and not group["decoupled_weight_decay"]
            if is_coupled or group["amsgrad"] or group["maximize"] or not (group["fused"] or device.type == "cpu"):
                raise NotImplementedError("Adam needs fused=True, without amsgrad, maximize or L2 weight_decay")
        for parameter in self.parameters:
            if parameter.requires_grad and not optimizer.state.get(parameter):
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[parameter] = {"step": torch.zeros((), device=device), **moments}
        self.states = [[optimizer.state.get(parameter, {}) for parameter in group["params"]] for group in self.groups]
        self.learning_rates = [torch.zeros((), device=device) for _ in self.groups]

    def is_stale(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer's groups or state have been replaced, as load_state_dict() or a reset does."""
        pairs = zip(self.parameters, chain(*self.states))
        is_reset = any(state and optimizer.state.get(parameter) is not state for parameter, state in pairs)
        return is_reset or self.groups is not optimizer.param_groups

    def copy_learning_rates(self) -> None:
        """Learning rates are annealed, so the graph reads them from tensors."""
        for learning_rate, group in zip(self.learning_rates, self.groups, strict=True):
            learning_rate.fill_(group["lr"])

    @torch.no_grad()
    def step(self) -> None:
        for group, learning_rate, states in zip(self.groups, self.learning_rates, self.states):
            rows = [
                (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"], state["step"])
                for parameter, state in zip(group["params"], states)
                if parameter.grad is not None
            ]
            beta1, beta2 = group["betas"]
            if self.fused and rows:  # one kernel for all parameters
                parameters, gradients, exp_avgs, exp_avg_sqs, step_counts = map(list, zip(*rows))
                torch._foreach_add_(step_counts, 1)
                options = {name: group[name] for name in ("weight_decay", "eps", "amsgrad", "maximize")}
                options |= dict(lr=learning_rate, beta1=beta1, beta2=beta2)
                torch._fused_adamw_(parameters, gradients, exp_avgs, exp_avg_sqs, [], step_counts, **options)
                continue
            for parameter, gradient, exp_avg, exp_avg_sq, step_count in rows:  # for Inductor to fuse
                step_count.add_(1)
                # Stacking makes Inductor compute these two scalars once, not once per element.
                scalars = [learning_rate / (1 - beta1**step_count), (1 - beta2**step_count).rsqrt()]
                step_size, bias_correction = torch.stack(scalars)
                exp_avg.lerp_(gradient, 1 - beta1)
                exp_avg_sq.lerp_(gradient.square(), 1 - beta2)
                parameter.mul_(1 - learning_rate * group["weight_decay"])
                parameter.sub_(step_size * exp_avg / (exp_avg_sq.sqrt() * bias_correction + group["eps"]))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters:
            parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.zero_()


# ---- Run ----

OnReport = Callable[..., object]  # on_report(row, policy) or on_report(row, policy, envs); True stops training


@contextmanager
def open_run(
    config: Config, info_keys: Sequence[str] = (), device: torch.device | None = None, on_report: OnReport | None = None
) -> Iterator[Run]:
    """Set up a run for a training loop. Save it however the loop ends, and evaluate it if it ends normally."""
    validate_config(config)
    check_resume_config(config)
    device = device or pick_device(config.device, config.cuda)
    with ExitStack() as exit_stack:
        run = (config.run_class or Run)(config, device, on_report, exit_stack)
        run.source_files.add(inspect.stack(0)[2].filename)  # the caller: frame 1 is contextlib
        with ExitStack() as training_stack:  # closes the training envs before the final evaluation
            run.build_envs(info_keys, training_stack)
            training_stack.enter_context(fork_seeded_rng([config.seed, run.step], device))
            torch.manual_seed(config.seed)
            with run.save_on_exit(), suppress(StopTraining):
                yield run
        run.finish()
    run.policy.reset()
    print(f"saved in {run.directory.path}")


class Run:
    """What a training loop calls: it counts env steps, and schedules logging, evaluation and checkpoints."""

    envs: SubprocVecEnv | BatchedVecEnv  # set by build_envs()
    agent: Agent  # these three are set by start()
    policy: Policy
    checkpointer: Checkpointer

    def __init__(self, config: Config, device: torch.device, on_report: OnReport | None, exit_stack: ExitStack) -> None:
        self.config = config
        self.device = device
        self.on_report = on_report
        self.exit_stack = exit_stack  # closed after the final evaluation
        self.step = load_checkpoint(Path(config.resume, "checkpoint.pt"), "meta")["step"] if config.resume else 0
        self.is_training = False  # from start() on, unless a resumed run has no steps left
        self.is_eval_pending = False
        self.initial_checksum = math.nan  # of the agent's parameters
        self.source_files = {__file__}
        self.directory = exit_stack.enter_context(closing(RunDirectory(get_run_path(config))))
        self.signals = exit_stack.enter_context(closing(StopSignals()))
        self.logger = exit_stack.enter_context(closing(MetricsLogger(config)))
        self.evaluator = exit_stack.enter_context(closing(Evaluator(config, self.get_env_indices().stop, device)))

    @property
    def progress_remaining(self) -> float:
        """Falls from 1 to 0 over the run."""
        return 1 - self.step / self.config.total_timesteps

    def get_env_indices(self) -> range:
        return range(self.config.num_envs)

    def build_envs(self, info_keys: Sequence[str], training_stack: ExitStack) -> None:
        config = self.config
        info_keys = sorted({*info_keys, *config.info_keys, *config.track_info})
        envs = (config.pool_class or SubprocVecEnv)(config, self.get_env_indices(), info_keys)
        training_stack.callback(envs.close)
        importlib.import_module("torch._dynamo")  # optimizers need this slow import: overlap it with the workers'
        if config.eval_env_kwargs:  # report a mistake in them now, not after training
            with self.evaluator.open_env(seed=0) as evaluation_envs:
                evaluation_signature = evaluation_envs.spaces.get_signature()
        seeds = make_seeds([config.seed, 1, self.step], config.num_envs)  # 1: training, 0: evaluation
        self.envs = build_vec_env(envs, seeds, self.device)
        if isinstance(self.envs, BatchedVecEnv):  # evaluations use it too, unless they have their own arguments
            self.exit_stack.callback(self.envs.close)
            self.evaluator.simulator = self.evaluator.simulator or self.envs
        if config.eval_env_kwargs:
            self.envs.spaces.check_signature(evaluation_signature)
        if not config.resume:
            check_privileged_keys(self.envs.spaces, config)
        self.evaluator.training_source = self.envs.env_source
        self.evaluator.prefetch_worker()
        configure_cpu(config, self.envs.spaces, self.exit_stack)

    def start(self, agent: Agent, **components: Stateful) -> Policy:
        """Register what checkpoints hold besides the agent, restore it on a resume, and return the policy."""
        config = self.config
        self.agent = agent
        self.policy = Policy(agent.actor, self.envs.spaces, self.device, config)
        provenance = Provenance(config, self.source_files, self.envs.env_source)
        self.checkpointer = Checkpointer(self.directory, agent, self.policy, components, provenance, config)
        self.checkpointer.add_probe_observations(self.envs.observation[:32])
        check_actor_inputs(self.policy, self.checkpointer.probe_observations)
        if config.resume:
            self.step, self.logger.metrics_history = self.checkpointer.resume()
        else:
            self.checkpointer.start_new_run()
        self.policy.reset(np.ones(config.num_envs, bool))
        if (config.compile or uses_cuda_graphs(config, self.device)) and not self.policy.is_recurrent:
            self.policy.graphed_actor = GraphedActor(config, self.device)
            self.exit_stack.callback(setattr, self.policy, "graphed_actor", None)
        self.print_header()
        if self.step >= config.total_timesteps:
            print(f"the run has taken {self.step:,} steps, so none are left. To continue, raise --total-timesteps")
            return self.policy
        if config.resume:
            print(f"resuming from step {self.step:,}")
            torch.manual_seed(config.seed + self.step)
            self.checkpointer.back_up_results()
            self.checkpointer.reevaluate_best(self.evaluator)
        else:  # the checkpoint is written first, so that a run can be resumed whenever it is killed
            with self.signals.defer():
                self.directory.write("checkpoint.pt", self.checkpointer.build_checkpoint(0, metrics_history=[]))
                self.save()
        self.logger.start(self.directory.path, self.step)
        self.initial_checksum = compute_checksum(agent)
        self.is_training = True
        self.signals.raise_pending()
        return self.policy

    def print_header(self) -> None:
        env_kwargs = [f"{name}={value!r}" for name, value in self.config.env_kwargs.items()]
        env = " ".join([get_env_name(self.config), *env_kwargs])
        print(SCRIPT, env, self.device, self.envs.spaces, self.envs, self.directory.path, sep=" | ", flush=True)
        if self.config.num_envs >= MANY_ENVS:
            values = {name: getattr(self.config, name) for name in get_scaled_defaults(self.config.num_envs)}
            flags = " ".join(f"{format_flag(name)} {value:.10g}" for name, value in values.items())
            print(f"for {self.config.num_envs:,} envs: {describe_updates(self.config)} | {flags}", flush=True)

    def advance(self, step_count: int, metrics: Metrics) -> None:
        """Add step_count env steps. Log, evaluate and save when their intervals have passed."""
        config = self.config
        self.signals.raise_pending()
        self.step += step_count
        is_last = self.step >= config.total_timesteps
        self.is_eval_pending |= config.eval_interval > 0 and (is_last or self.step % config.eval_interval < step_count)
        is_eval_due = self.is_eval_pending and (is_last or self.can_evaluate())
        self.is_eval_pending &= not is_eval_due
        is_log_due = is_last or is_eval_due or self.step % config.log_interval < step_count
        if is_log_due and self.report(metrics, is_eval_due):
            raise StopTraining
        if time.monotonic() > self.checkpointer.save_time + config.save_seconds:
            with suppress(OSError):  # save() has warned, and the next one tries again
                self.save()

    def can_evaluate(self) -> bool:
        return self.envs.is_interruptible or self.evaluator.simulator is not self.envs

    def report(self, metrics: Metrics, is_eval_due: bool) -> bool:
        """Log a row of metrics. Return whether on_report asks to stop."""
        row = self.logger.build_row(self.step, self.envs.episodes, metrics)
        self.envs.episodes = []
        self.checkpointer.add_probe_observations(self.envs.observation[:8])
        for name, value in row.items():
            if "loss" in name and not math.isfinite(value):
                raise DivergenceError(f"{name} at step {self.step}")
        if is_eval_due:
            row["eval_return"] = self.evaluator.evaluate(self.policy, is_final=False)["mean_return"]
            self.checkpointer.update_best(self.step, row["eval_return"])
            self.evaluator.prefetch_worker()
            if self.evaluator.simulator is self.envs:  # it has been reset
                self.policy.reset(np.ones(self.config.num_envs, bool))
        should_stop = None
        if self.on_report:
            extra = {"envs": self.envs} if "envs" in get_parameter_defaults(self.on_report) else {}
            should_stop = self.on_report(row, copy_if_recurrent(self.policy), **extra)
        self.logger.write_row(row, self.step)
        return isinstance(should_stop, bool | np.bool_ | Tensor) and bool(should_stop)

    def save(self, include_weights: bool = True) -> None:
        with self.signals.defer():
            self.checkpointer.save(self.step, self.logger.metrics_history, include_weights)

    @contextmanager
    def save_on_exit(self) -> Iterator[None]:
        """Save after a block, whether it returns, raises or is interrupted."""
        try:
            try:
                yield
            finally:
                self.signals.is_deferred = True  # an earlier signal raises into the except branch, which saves
        except BaseException as error:
            if self.is_training:
                has_diverged = isinstance(error, DivergenceError)
                self.save(include_weights=not has_diverged)
                if not has_diverged:
                    self.print_resume_command()
            raise  # a pending signal must not replace this error
        else:
            if self.is_training:
                self.save()
            if self.signals.pending_signal:
                self.print_resume_command()
        finally:
            self.signals.is_deferred = False
        self.signals.raise_pending()

    def print_resume_command(self) -> None:
        env = self.config.env
        env_flag = f' --env "{env}"' if isinstance(env, str) and ":" in env else ""
        print(f'\nSaved step {self.step:,}. Continue with --resume "{self.directory.path}"{env_flag}', file=sys.stderr)

    def warn_about_training(self) -> None:
        """Report a run that cannot have learned or logged what was intended."""
        config = self.config
        if compute_checksum(self.agent) == self.initial_checksum:
            names = ("total_timesteps", "learning_starts", "num_envs", "n_step", "updates_per_step")
            values = ", ".join(f"{name}={value}" for name, value in vars(config).items() if name in names)
            warn(f"no gradient step ran, with {values}. Raise --total-timesteps")
        if not any("episode_return" in row for row in self.logger.metrics_history):
            step_count = (self.step - self.logger.start_step) // config.num_envs
            hint = "Raise --total-timesteps, or lower --num-envs"
            warn(f"no training episode ended in {step_count:,} steps of each env. {hint}")
        if self.envs.missing_info_keys:
            warn("the env never returned " + " or ".join(f"info[{key!r}]" for key in self.envs.missing_info_keys))

    def finish(self) -> None:
        if self.is_training:
            self.warn_about_training()
        if self.config.eval_episodes and (self.is_training or not (self.directory.path / "eval.json").exists()):
            result = self.evaluator.evaluate(self.policy) | {"step": self.step}
            if not self.directory.is_owned():  # it was renamed or deleted during the evaluation
                self.save()
            self.directory.write("eval.json", result)


def check_privileged_keys(spaces: Spaces, config: Config) -> None:
    """Simulators put state that a real robot cannot measure under a key such as "critic"."""
    keys = spaces.get_signature()["keys"]
    other_keys = [key for key in keys if not {"critic", "privileged"} & set(re.split(r"[^a-z]", str(key).lower()))]
    if other_keys != keys and not config.actor_keys:
        hint = f"Name those that the actor may read, as in --actor-keys {' '.join(other_keys or keys)}"
        raise UsageError(f"the observation's keys, {keys}, include privileged state. {hint}")


def check_actor_inputs(policy: Policy, observations: Tensor) -> None:
    """Reject an edited actor that reads privileged features, which Encoder would have dropped."""
    if policy.spaces.privileged_defaults:
        masked = np.full(observations.shape, math.nan)
        masked[:, policy.spaces.actor_features] = to_host(observations)[:, policy.spaces.actor_features]
        if not compute_probe_actions(policy, masked).equal(compute_probe_actions(policy, observations)):
            raise UsageError("this actor reads keys outside --actor-keys. Pass its input through Encoder")


def compute_checksum(network: nn.Module) -> int:
    return zlib.crc32(b"".join(to_host(parameter.float()).tobytes() for parameter in network.parameters()))


class StopSignals:
    """Turns each stop signal into a KeyboardInterrupt, which is deferred while a save is in progress."""

    def __init__(self) -> None:
        self.is_deferred = False
        self.pending_signal: int | None = None
        self.previous_handlers: dict[int, Any] = {}
        if threading.current_thread() is not threading.main_thread():  # only it can set handlers
            return
        for name in "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1":
            number = getattr(signal, name, None)
            if number and (name == "SIGINT" or signal.getsignal(number) == signal.SIG_DFL):  # respects nohup
                self.previous_handlers[number] = signal.signal(number, self.handle_signal)

    def handle_signal(self, number: int, frame: object) -> None:
        self.pending_signal = self.pending_signal or number
        if not self.is_deferred:
            self.raise_pending()

    def raise_pending(self) -> None:
        if self.pending_signal:
            self.is_deferred = True  # further signals wait for the save that follows
            raise KeyboardInterrupt(self.pending_signal)

    @contextmanager
    def defer(self) -> Iterator[None]:
        """Signals in this block only set pending_signal, which the next Run.advance() raises."""
        was_deferred, self.is_deferred = self.is_deferred, True
        try:
            yield
        finally:
            self.is_deferred = was_deferred

    def close(self) -> None:
        for number, handler in self.previous_handlers.items():
            signal.signal(number, handler)


def configure_cpu(config: Config, spaces: Spaces, exit_stack: ExitStack) -> None:
    """Change torch's global CPU settings until exit_stack closes. Threads slow a small network down."""
    is_large = bool(spaces.layout) or max(config.hidden, default=0) >= 256 or config.num_envs >= 1024
    exit_stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(config.threads or (min(torch.get_num_threads(), 8) if is_large else 1))
    exit_stack.callback(torch.set_flush_denormal, False)
    torch.set_flush_denormal(True)  # Adam's moments decay into denormal floats, which are very slow


def make_seeds(key: list[int], count: int) -> list[int]:
    """31-bit seeds hashed from the key, so that runs with adjacent seeds share none."""
    return (np.random.SeedSequence(key).generate_state(count) >> 1).tolist()


@contextmanager
def fork_seeded_rng(key: list[int], device: torch.device | None = None) -> Iterator[None]:
    """Seed the global RNGs of Python, NumPy and torch for a block, and restore their states afterwards."""
    devices = [device] if device and device.type != "cpu" else []
    with ExitStack() as exit_stack:
        exit_stack.enter_context(torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu"))
        exit_stack.callback(random.setstate, random.getstate())
        exit_stack.callback(np.random.set_state, np.random.get_state())
        python_seed, numpy_seed, torch_seed = make_seeds(key, 3)
        random.seed(python_seed)
        np.random.seed(numpy_seed)
        (torch if devices else torch.default_generator).manual_seed(torch_seed)
        yield


# ---- Logging ----


class MetricsLogger:
    """Holds the rows of metrics.csv, and sends each to the console and to TensorBoard."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.metrics_history: list[dict[str, float]] = []
        self.recorded_metrics: Metrics = {}
        self.tensorboard = importlib.import_module("torch.utils.tensorboard") if config.tensorboard else None
        self.writer: Any = None
        self.start_step = 0
        self.start_seconds = 0.0  # of training before a resume
        self.start_time = self.print_time = time.monotonic()

    def start(self, run_dir: Path, step: int) -> None:
        self.start_step = step
        self.start_seconds = self.metrics_history[-1]["seconds"] if self.metrics_history else 0.0
        self.start_time = self.print_time = time.monotonic()
        if self.tensorboard:
            self.writer = self.tensorboard.SummaryWriter(run_dir, purge_step=step + 1)

    def record(self, name: str, value: Tensor | np.ndarray | float) -> None:
        """Set a metric from outside the update. Its latest value goes into each row."""
        self.recorded_metrics[name] = value

    def build_row(self, step: int, episodes: list[dict[str, float]], metrics: Metrics) -> dict[str, Any]:
        seconds = self.start_seconds + time.monotonic() - self.start_time
        previous_row = self.metrics_history[-1] if self.metrics_history else {}
        row = {"step": step, "seconds": round(seconds, 3)}
        if episodes:
            row |= summarize_episodes(episodes, previous_row)
        else:
            row |= {name: value for name, value in previous_row.items() if name.startswith(("episode_", "info_"))}
        return row | {name: to_float(value) for name, value in (metrics | self.recorded_metrics).items()}

    def write_row(self, row: dict[str, Any], step: int) -> None:
        row = {name: to_float(value) for name, value in row.items()} | {"step": step}
        self.metrics_history.append(row)
        if self.writer:
            for name, value in row.items():
                self.writer.add_scalar(name, value, step)
        if step >= self.config.total_timesteps or time.monotonic() > self.print_time + 1:
            self.print_progress(step, row.get("episode_return", math.nan))

    def print_progress(self, step: int, episode_return: float) -> None:
        self.print_time = time.monotonic()
        speed = (step - self.start_step) / max(self.print_time - self.start_time, 1e-3)
        steps_left = max(self.config.total_timesteps - step, 0)
        bar = "#" * (12 - 12 * steps_left // self.config.total_timesteps)
        text = f"[{bar:.<12}] step {step:>9,}  return {episode_return:8.2f}"
        text += f"  {speed:6.0f} steps/s  {steps_left / speed:5.0f} s left"
        print(text, end="\r" if steps_left and sys.stdout.isatty() else "\n", flush=True)

    def close(self) -> None:
        if self.writer:
            self.writer.close()


def to_float(value: object) -> float:
    """The mean of a number, array or tensor. None and an empty array give NaN."""
    values = np.asarray(to_host(value.float()) if isinstance(value, Tensor) else value, float)
    return values.sum().item() / values.size if values.size else math.nan


def summarize_episodes(episodes: list[dict[str, float]], previous_row: dict[str, float]) -> dict[str, float]:
    """The mean of each statistic. info_KEY_present is left out until some episode lacks KEY."""
    means = {name: sum(episode.get(name, 0) for episode in episodes) / len(episodes) for name in episodes[0]}
    return {
        name: mean
        for name, mean in means.items()
        if mean != 1 or name in previous_row or not (name.endswith("_present") and name[:-8] in means)
    }


def get_columns(metrics_history: list[dict[str, float]]) -> list[str]:
    return list(dict.fromkeys(chain(["step", "seconds", "episode_return", "episode_length"], *metrics_history)))


def format_csv(metrics_history: list[dict[str, float]]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, get_columns(metrics_history), lineterminator="\n")
    writer.writeheader()
    writer.writerows(metrics_history)
    return text.getvalue().encode()


def plot_metrics(metrics_history: list[dict[str, float]], title: str) -> bytes:
    """A PNG with episode_return in a large panel, and a grid of the other columns beside it."""
    from matplotlib.figure import Figure  # unlike pyplot, this leaves the caller's backend alone

    _, _, main_column, *other_columns = get_columns(metrics_history)
    row_count = max(math.ceil(len(other_columns) / 4), 2)
    column_count = 2 + math.ceil(len(other_columns) / row_count)
    figure = Figure((2.4 * column_count, 0.6 + 1.9 * row_count))
    grid = figure.add_gridspec(row_count, column_count, left=0.06, right=0.98, top=0.86, wspace=0.4, hspace=0.45)
    panels = {main_column: grid[:2, :2]}
    panels |= {name: grid[i % row_count, 2 + i // row_count] for i, name in enumerate(other_columns)}
    for name, panel in panels.items():
        rows = [row for row in metrics_history if name in row]
        axes = figure.add_subplot(panel)
        axes.plot([row["step"] / 1000 for row in rows], [row[name] for row in rows], ".-", markersize=2)
        axes.set_title(name.replace("_", " "), fontsize=10, parse_math=False)
        axes.grid(alpha=0.3)
        if name == "explained_variance":  # it has no lower bound
            axes.set_ylim(-1, 1.1)
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("thousands of env steps", fontsize=10)
    image = io.BytesIO()
    figure.savefig(image, dpi=90)
    return image.getvalue()


# ---- Evaluation ----


def run_episodes(
    policy: Policy, envs: VecEnv, count: int, seed: int, sampled: bool, max_cut_steps: float = math.inf
) -> list[dict[str, float]]:
    """Run `count` episodes, and return their statistics.

    Each env has a quota. Taking the first episodes that finish in any env would favour short ones.
    An env that never terminates stops early, once its episodes cut at max_steps total max_cut_steps.
    """
    envs.spaces.check_signature(policy.spaces.get_signature())
    env_count = len(envs.env_indices)
    quotas = np.diff(np.arange(env_count + 1) * count // env_count)  # they differ by at most 1
    cut_step_counts = np.zeros(env_count)
    episodes = []
    with fork_seeded_rng([seed], policy.device):
        policy.reset(np.ones(env_count, bool))
        while quotas.any():
            step = envs.step(policy.act(envs.observation, deterministic=not sampled))
            policy.reset(step.done)
            for i, episode in zip(envs.episode_env_indices, envs.episodes):
                if quotas[i]:
                    episodes.append(episode)
                    cut_step_counts[i] += episode["episode_length"] * ("cut" in episode)
                    quotas[i] = quotas[i] - 1 if cut_step_counts[i] < max_cut_steps else 0
            envs.episodes = []
    return episodes


def evaluate(
    policy: Policy, env: Any, episodes: int = 10, seed: int = 0, *, max_steps: int = 100_000, sampled: bool = False
) -> list[float]:
    """The policy's return in each of several episodes of an env or a batched simulator, which stays open."""
    observe = "image" if policy.spaces.layout else "vector"
    [env_seed] = make_seeds([seed], 1)
    envs: VecEnv
    if hasattr(env, "single_observation_space"):
        envs = BatchedVecEnv(Config(env=env, num_envs=env.num_envs, observe=observe), range(1))
        envs.build([env_seed], policy.device, max_steps)
    else:
        if policy.spaces.privileged_defaults:
            spaces = policy.spaces
            env = gym.wrappers.TransformObservation(env, spaces.fill_privileged_keys, spaces.observation_space)
        envs = SubprocVecEnv(Config(num_workers=0, observe=observe), range(1))
        worker = LocalWorker()
        with fork_seeded_rng([seed]):
            worker.group.envs = [AutoResetEnv(env, env_seed, observe, (), max_steps)]
        envs.workers = [worker]
        envs.set_descriptions(worker.group.describe(), policy.device)
    with closing(envs):
        return [episode["episode_return"] for episode in run_episodes(policy, envs, episodes, env_seed, sampled)]


class Evaluator:
    """Evaluates a policy with the VecEnv code of training: on a new env in a new worker, or on the simulator."""

    def __init__(self, config: Config, env_index: int, device: torch.device) -> None:
        self.config = copy.copy(config)
        self.config.env_kwargs = config.env_kwargs | config.eval_env_kwargs
        self.env_indices = range(env_index, env_index + 1)
        self.device = device
        self.next_envs: SubprocVecEnv | None = None
        self.simulator: BatchedVecEnv | None = None  # kept between evaluations: some can be built only once
        self.training_source: dict[str, str] = {}

    def create_envs(self) -> SubprocVecEnv:
        return (self.config.pool_class or SubprocVecEnv)(self.config, self.env_indices, self.config.track_info)

    def prefetch_worker(self) -> None:
        """Start the next evaluation's worker, so that its imports overlap with training."""
        if self.config.eval_episodes and not self.next_envs and not self.simulator:
            self.next_envs = self.create_envs()

    @contextmanager
    def open_env(self, seed: int) -> Iterator[VecEnv]:
        if not self.simulator:
            started_envs, self.next_envs = self.next_envs or self.create_envs(), None
            envs = build_vec_env(started_envs, [seed], self.device, self.config.eval_max_steps)
            if isinstance(envs, SubprocVecEnv):
                with closing(envs):
                    yield envs
                return
            self.simulator = envs
        with self.simulator.restart_for_evaluation(seed):
            yield self.simulator

    def evaluate(self, policy: Policy, is_final: bool = True) -> dict[str, Any]:
        """The content of eval.json. The evaluations that select best/ have another seed, and print nothing."""
        config = self.config
        [seed] = make_seeds([config.seed, 0, 0 if is_final else 1], 1)
        with self.open_env(seed) as envs:
            if self.training_source not in ({}, envs.env_source) and not config.eval_env_kwargs:
                warn("the env's source file has changed since training started. Evaluation uses the new version")
            policy = copy_if_recurrent(policy)
            episodes = run_episodes(policy, envs, config.eval_episodes, seed, config.eval_sampled, 100_000)
        max_steps_count = sum("cut" in episode for episode in episodes)
        returns = np.array([episode["episode_return"] for episode in episodes])
        info = {name: mean for name, mean in summarize_episodes(episodes, {}).items() if name.startswith("info_")}
        if is_final:
            text = f"evaluation: mean return {returns.mean():.2f} +- {returns.std():.2f} over {len(returns)} episodes"
            text += f", {max_steps_count} of them truncated at --eval-max-steps" if max_steps_count else ""
            print(text, *(f"| {name} {value}" for name, value in info.items()))
        result = dict(mean_return=returns.mean(), std_return=returns.std(), episodes=len(returns), cut=max_steps_count)
        conditions = dict(env=get_env_name(config), env_kwargs=config.env_kwargs)
        conditions["policy"] = "sampled" if config.eval_sampled else "deterministic"
        return to_serializable({**result, **conditions, **info})

    def close(self) -> None:
        for envs in self.next_envs, self.simulator:
            if envs:
                envs.close()


def copy_if_recurrent(policy: Policy) -> Policy:
    """A policy that can act without changing the hidden state of the training episodes."""
    return copy.deepcopy(policy) if policy.is_recurrent else policy


# ---- Checkpoints ----

FORMAT = 3


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class RunDirectory:
    """A run's directory, locked for the run's duration. It never writes into a directory of another run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.token = uuid.uuid4().hex.encode()  # the content of .owner, which moves along in a rename
        self.lock: FileLock | None = None

    def acquire(self, resume: bool = False) -> None:
        self.close()
        try:
            self.lock = FileLock(self.path / ".lock", timeout=0)
            self.lock.acquire()
            if not resume and any((self.path / name).exists() for name in ("checkpoint.pt", "policy.pt", "best")):
                raise UsageError(f"{self.path} already holds a run: --resume it, or choose another --run-dir")
            (self.path / ".owner").write_bytes(self.token)
        except OSError as error:
            raise UsageError(f"{self.path} is read-only or in use, so choose another --run-dir: {error}") from None

    def is_owned(self) -> bool:
        try:
            return (self.path / ".owner").read_bytes() == self.token
        except (FileNotFoundError, NotADirectoryError):
            return False

    def ensure_owned(self) -> None:
        """Recreate a directory that was renamed or deleted. If another run has its path, move to a new one."""
        if not self.is_owned():
            try:
                self.acquire()
            except UsageError:
                previous_path = self.path
                self.path = self.path.with_name(f"{self.path.name}-{uuid.uuid4().hex[:8]}")
                warn(f"{previous_path} no longer belongs to this run, which continues in {self.path}")
                self.acquire()

    def write(self, name: str, content: dict[str, Any] | bytes) -> None:
        self.ensure_owned()
        if name.endswith("policy.pt"):  # eval.json describes the policy that is being replaced
            (self.path / name).with_name("eval.json").unlink(missing_ok=True)
        write_atomic(self.path / name, content)

    def close(self) -> None:
        if self.lock:
            if self.is_owned():
                (self.path / ".owner").unlink()
            self.lock.release()


def get_run_path(config: Config) -> Path:
    env_name = re.sub(r"[^A-Za-z0-9-]+", "_", get_env_name(config).rpartition(":")[2])
    default_path = f"runs/{SCRIPT}-{env_name}-{config.seed}-{datetime.now():%Y%m%d-%H%M%S-%f}"
    return Path(config.resume or config.run_dir or default_path).expanduser().absolute()


class Provenance:
    """What produced a run: copies of the script and a variant's file, the command line, and package versions."""

    def __init__(self, config: Config, source_files: set[str], env_source: dict[str, str]) -> None:
        classes = [*type(config).__mro__, vars(config).get("actor_class", Config)]
        modules = [sys.modules.get(each.__module__) for each in classes]
        paths = {Path(file).resolve() for file in source_files | {getattr(each, "__file__", "") for each in modules}}
        sources = sorted((path.name, path.read_bytes()) for path in paths if path.is_file())
        digest = zlib.crc32(b"".join(content for _, content in sources) + env_source.get("digest", "").encode())
        self.files = {f"source/{digest:08x}/{name}": content for name, content in sources}
        self.digests = [f"{digest:08x}"]  # a resume adds those of the earlier launches
        self.commands = [shlex.join(["python", *sys.argv])]
        self.versions = {module.__name__: str(module.__version__) for module in (torch, gym, np)}
        self.versions["python"] = sys.version
        if env_source.get("version"):
            self.versions[env_source["package"]] = env_source["version"]

    def serialize(self) -> dict[str, Any]:
        return dict(file=Path(sys.argv[0]).name, code=self.digests, command=self.commands, versions=self.versions)


def describe_env_source(env: object) -> dict[str, str]:
    """The package that defines the env's class, its version, and a checksum of the class's file."""
    module_name = type(getattr(env, "unwrapped", env)).__module__
    package = module_name.partition(".")[0]
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        version = str(getattr(sys.modules.get(package), "__version__", ""))
    path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    digest = f"{zlib.crc32(path.read_bytes()):08x}" if path.is_file() else ""
    return {"package": package, "version": version, "digest": digest}


class Checkpointer:
    """Writes and restores the files of a run."""

    def __init__(
        self,
        directory: RunDirectory,
        agent: Agent,
        policy: Policy,
        components: dict[str, Stateful],
        provenance: Provenance,
        config: Config,
    ) -> None:
        self.directory = directory
        self.agent = agent
        self.policy = policy
        self.networks: dict[str, Any] = {"agent": agent, "normalizer": policy.normalizer}
        self.components = components  # what only checkpoint.pt holds, such as the optimizer
        self.provenance = provenance
        self.config = config
        self.best: dict[str, Any] = {}  # the content of best/policy.pt
        self.written_best: object = None  # writing it again would delete a best/eval.json that is still valid
        self.probe_observations = torch.empty(0)
        self.save_time = time.monotonic()

    def add_probe_observations(self, observations: Tensor) -> None:
        """Keep 32 recent observations, on which each save records the actor's actions."""
        self.probe_observations = torch.stack([*observations, *self.probe_observations][:32])

    def start_new_run(self) -> None:
        if self.config.warm_start:
            saved = restore_components(Path(self.config.warm_start, "policy.pt"), self.networks, self.config)
            self.policy.spaces.check_signature(saved, strict=False)
        self.directory.acquire()

    def resume(self) -> tuple[int, list[dict[str, float]]]:
        """Restore every component. Return the step and the metrics history."""
        self.directory.acquire(resume=True)
        path = self.directory.path / "checkpoint.pt"
        saved = restore_components(path, self.components | self.networks, self.config, self.policy)
        self.provenance.digests = sorted({*saved.get("code", ()), *self.provenance.digests})
        self.provenance.commands = [*saved.get("command", ()), *self.provenance.commands]
        return saved["step"], saved["rows"]

    def back_up_results(self) -> None:
        """Further training can make a policy worse, so a resume first copies its results to step-N/."""
        run_dir = self.directory.path
        if (run_dir / "policy.pt").exists():
            backup = f"step-{load_checkpoint(run_dir / 'policy.pt', 'meta')['step']}"
            if (run_dir / backup).exists():
                backup += f"-{time.time_ns()}"
            for name in "policy.pt", "config.json", "eval.json", "best/policy.pt", "best/config.json", "best/eval.json":
                if (run_dir / name).exists():
                    self.directory.write(f"{backup}/{name}", (run_dir / name).read_bytes())

    def reevaluate_best(self, evaluator: Evaluator) -> None:
        """A resume may change the env, so the return that a new best policy must reach is measured again."""
        path = self.directory.path / "best" / "policy.pt"
        if self.config.eval_interval and path.exists():
            policy = copy.deepcopy(self.policy)
            self.best = restore_components(path, {"actor": policy.actor, "normalizer": policy.normalizer}, self.config)
            self.best["eval_return"] = evaluator.evaluate(policy, is_final=False)["mean_return"]
            self.best["config"] = serialize_config(self.config)

    def update_best(self, step: int, eval_return: float) -> None:
        if eval_return >= self.best.get("eval_return", -math.inf):
            self.best = copy.deepcopy(self.build_checkpoint(step)) | {"eval_return": eval_return}

    def build_checkpoint(self, step: int, metrics_history: list[dict[str, float]] | None = None) -> dict[str, Any]:
        """The content of policy.pt or, given metrics_history, of checkpoint.pt."""
        if not torch.stack([parameter.isfinite().all() for parameter in self.agent.parameters()]).all():
            raise DivergenceError("a parameter")
        content = {"format": FORMAT, "script": SCRIPT, "step": step, "config": serialize_config(self.config)}
        content |= {"code": self.provenance.digests, "command": self.provenance.commands}
        content |= self.policy.spaces.get_signature() | self.policy.spaces.serialize()
        probe_actions = compute_probe_actions(self.policy, self.probe_observations)
        # restore_components() compares the actor with these inputs and outputs.
        content["trace"] = (self.probe_observations, [probe_actions])
        components = self.networks | {"actor": self.policy.actor}
        if metrics_history is not None:
            components |= self.components
            content["rows"] = metrics_history
        return to_serializable(content | {name: each.state_dict() for name, each in components.items()})

    def generate_files(
        self, step: int, metrics_history: list[dict[str, float]], include_weights: bool
    ) -> Iterator[tuple[str, dict[str, Any] | bytes]]:
        """Yield each file's name and content. The checkpoint is late, as it may not fit a nearly full disk."""
        config_json = {"script": SCRIPT, **serialize_config(self.config), **self.provenance.serialize()}
        yield "config.json", config_json
        yield "metrics.csv", format_csv(metrics_history)
        if self.best and not (self.best is self.written_best and (self.directory.path / "best/policy.pt").exists()):
            yield "best/policy.pt", self.best
        if self.best:
            yield "best/config.json", config_json
        if include_weights:
            yield "policy.pt", self.build_checkpoint(step)
            yield "checkpoint.pt", self.build_checkpoint(step, metrics_history)
        for name, content in self.provenance.files.items():
            if not (self.directory.path / name).exists():
                yield name, content
        if metrics_history:
            yield "curve.png", plot_metrics(metrics_history, f"{SCRIPT} on {get_env_name(self.config)}")

    def save(self, step: int, metrics_history: list[dict[str, float]], include_weights: bool) -> None:
        """Write every file. After a divergence, include_weights=False keeps the last finite weights."""
        failed_names = []
        for name, content in self.generate_files(step, metrics_history, include_weights):
            try:
                self.directory.write(name, content)
            except OSError as error:
                warn(f"could not write {name}: {error}")
                failed_names.append(name)
        if "best/policy.pt" not in failed_names:
            self.written_best = self.best
        self.save_time = time.monotonic()  # after the save, which may take longer than save_seconds
        if any(name.endswith(".pt") for name in failed_names):
            paths = filter(Path.exists, [self.directory.path / "checkpoint.pt", self.directory.path / "policy.pt"])
            on_disk = " and ".join(f"{path.name} of step {load_checkpoint(path, 'meta')['step']:,}" for path in paths)
            raise OSError(f"step {step:,} could not be saved completely. {self.directory.path} holds {on_disk}")


def to_serializable(value: Any) -> Any:
    """Convert to CPU tensors and built-in types, which torch.load(weights_only=True) reads on any machine."""
    if isinstance(value, dict):
        return {to_serializable(key): to_serializable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(to_serializable, value))
    if isinstance(value, np.ndarray):
        return {"numpy array": torch.from_numpy(value.copy())}
    if isinstance(value, np.generic):
        return to_serializable(value.item())
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Path | torch.device):
        return str(value)
    raise UsageError(f"a {type(value).__name__} cannot be saved. If the env needs it, create it in the env's function")


def from_serializable(value: Any) -> Any:
    """Restore the NumPy arrays that to_serializable() converted."""
    if isinstance(value, dict):
        return value["numpy array"].numpy() if "numpy array" in value else dict(map(from_serializable, value.items()))
    return type(value)(map(from_serializable, value)) if isinstance(value, list | tuple) else value


def write_atomic(path: Path, content: dict[str, Any] | bytes) -> None:
    """Write a temporary file and rename it, so that a crash leaves the previous file intact."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(path.name + ".tmp")
    try:
        with temporary_path.open("wb") as file:
            if isinstance(content, bytes):
                file.write(content)
            elif path.suffix == ".pt":
                torch.save(content, file)
            else:
                file.write(json.dumps(content, indent=2).encode())
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except RuntimeError as error:  # torch.save wraps the OSError of a full disk
        raise error.__context__ or error from None
    finally:
        temporary_path.unlink(missing_ok=True)


def load_checkpoint(path: Path, device: str = "cpu") -> dict[str, Any]:
    """Read a .pt file without executing code from it. The device "meta" skips the tensors' data."""
    upgrade_command = f'python docs/examples/upgrade.py "{path.parent}"'
    try:
        saved = {**torch.load(path.expanduser(), device, weights_only=True)}
        script, version, _ = saved["script"], saved["format"], saved["config"]
    except Exception as error:
        hint = f". If an earlier version saved it, run: {upgrade_command}" if "numpy" in str(error) else ""
        raise UsageError(f"{path} is missing or damaged ({type(error).__name__}){hint}") from None
    if script != SCRIPT or version > FORMAT:
        raise UsageError(f"{path} was saved by {script}.py in format {version}: open it with that script")
    if version < 2:
        raise UsageError(f"{path} has format {version}. First run: {upgrade_command}")
    return saved


def restore_components(
    path: Path, components: dict[str, Any], config: Config, policy: Policy | None = None
) -> dict[str, Any]:
    """Load each component's state from a file. Given the policy, also check that it acts as the saved one did."""
    saved = load_checkpoint(path)
    if policy:
        policy.spaces.check_signature(saved)
    try:
        for name, component in components.items():
            component.load_state_dict(from_serializable(saved[name]))
    except (KeyError, RuntimeError, ValueError) as error:
        saved_config = saved["config"].items()
        changed = {format_flag(name): value for name, value in saved_config if getattr(config, name, None) != value}
        raise UsageError(f"{path} needs the env, the code and the config that saved it, {changed}: {error}") from None
    if policy and config.check_actor and "trace" in saved:
        observations, (*_, expected) = saved["trace"]
        actual = compute_probe_actions(policy, observations)
        tolerance = 0.01 * expected.abs().max() + 1e-6 if expected.is_floating_point() else 0  # for rounding
        mismatch_fraction = ((actual - expected).abs() > tolerance).float().mean()
        if mismatch_fraction > 0.1:  # rounding can also flip a few argmaxes
            raise UsageError("this Actor computes other actions from the saved weights. --no-check-actor overrides")
    return saved


def compute_probe_actions(policy: Policy, observations: Array) -> Tensor:
    """Deterministic actions, saved with the weights to detect that the actor's forward pass has been edited."""
    policy = copy.copy(copy_if_recurrent(policy))  # a copy runs without CUDA graphs
    policy.actor.eval()
    policy.reset(np.ones(len(observations), bool))
    with fork_seeded_rng([0], policy.device):
        policy.act(observations, deterministic=True)  # a hidden state affects only the second step
        return policy.act(observations, deterministic=True).cpu().clone()


def load_config(run_dir: str | Path, /, kind: type[Config] = Config, resume: bool = True, **changes: Any) -> Config:
    """A saved run's Config (of class `kind`), with changes. train(load_config(run_dir, ...)) resumes the run."""
    saved = load_checkpoint(Path(run_dir, "checkpoint.pt" if resume else "policy.pt"), "meta")["config"]
    field_names = {each.name for each in fields(kind)}
    if resume and (unknown := saved.keys() - field_names):
        raise UsageError(
            f"{run_dir} has the flag {format_flag(min(unknown))}: resume it with the variant that saved it"
        )
    if ":" in saved["env"] and not changes.get("env"):
        raise UsageError(f"opening a run never imports code. Pass its env again, as in --env {saved['env']}")
    values = {name: value for name, value in saved.items() if name in field_names}
    values |= {"run_dir": None, "resume": run_dir if resume else None, "check_actor": True}
    if not resume or "cuda" in changes:
        values |= {"cuda": False, "device": None}
    values |= changes | {"env": changes.get("env") or saved["env"]}
    for name in "env_kwargs", "eval_env_kwargs":
        values[name] = saved.get(name, {}) | changes.get(name, {})
    return kind(**values)


def load(
    run_dir: str | Path,
    env: str | Callable[..., gym.Env] | gym.Env | None = None,
    device: str | torch.device = "cpu",
    actor: type[Actor] | None = None,
    **changes: Any,
) -> Policy:
    """Load a saved policy. For a variant, pass its Config class as `kind`, or its actor class as `actor`."""
    path = Path(run_dir, "policy.pt")
    saved = load_checkpoint(path)
    has_spaces = "observation_space" in saved  # from format 3 on
    config = load_config(run_dir, resume=False, env=env or (saved["config"]["env"] if has_spaces else None), **changes)
    device = pick_device(device)
    if isinstance(env, gym.Env) and not config.actor_keys:  # with them, the env needs no privileged keys
        spaces = Spaces(env, config.observe)
    elif has_spaces:
        spaces = Spaces.deserialize(from_serializable(saved), config)
    else:
        config.num_workers = 0  # the caller may have no __main__ guard
        with closing(Evaluator(config, 0, device)) as evaluator, evaluator.open_env(config.seed) as envs:
            spaces = envs.spaces
    with torch.random.fork_rng([]):  # initializing the weights must not advance the caller's RNG
        network = (actor or config.actor_class or Actor)(spaces, config).to(device)
    policy = Policy(network, spaces, device, config)
    restore_components(path, {"actor": network, "normalizer": policy.normalizer}, config, policy)
    policy.reset()
    return policy


# ---- Errors, validation and the command line ----

PositiveInt = Annotated[int, "an integer, 1 or more", lambda x: x >= 1]
NonNegativeInt = Annotated[int, "an integer, 0 or more", lambda x: 0 <= x < 2**62]
PositiveFloat = Annotated[float, "a number above 0", lambda x: 0 < x < 1e30]
NonNegativeFloat = Annotated[float, "a number, 0 or more", lambda x: 0 <= x < math.inf]
Fraction = Annotated[float, "a number from 0 to 1", lambda x: 0 <= x <= 1]
ObservationMode = Annotated[str, "auto, vector or image", lambda x: x in ("auto", "vector", "image")]
AutoresetMode = Annotated[
    str, "same-step or next-step", lambda x: parse_autoreset_mode(x) in ("same-step", "next-step")
]

MAX_VALUES = dict(num_envs=100_000, num_workers=1024, threads=1024, num_critics=1024, hidden=16_384)
MAX_VALUES |= dict.fromkeys(["num_steps", "batch_size", "eval_episodes"], 10**7)
MAX_VALUES |= dict.fromkeys(["n_step", "updates_per_step", "update_epochs"], 10_000)

# The fields that a resume may change. The saved state depends on all the others.
RESUME_FIELDS = {"env", "env_kwargs", "total_timesteps", "num_envs", "run_dir", "resume", "check_actor"}
RESUME_FIELDS |= {"cuda", "device", "num_workers", "threads", "compile", "cuda_graphs", "max_buffer_gb"}
RESUME_FIELDS |= {"autoreset_mode", "log_interval", "track_info", "save_seconds", "tensorboard"}
RESUME_FIELDS |= {"eval_episodes", "eval_max_steps", "eval_interval", "eval_sampled", "eval_env_kwargs"}


class UsageError(ValueError):
    """The run cannot start with the given arguments."""


class TrainingError(RuntimeError):
    """An env or the optimization failed."""


class DivergenceError(TrainingError):
    """A value is NaN or infinite, so the current weights must not be saved."""

    def __str__(self) -> str:
        return f"training diverged: {self.args[0]} is not finite. Try a lower --learning-rate"


class StopTraining(BaseException):
    """Leaves the training loop when on_report returns True. open_run() catches it."""


def check_shapes(**tensors: Tensor) -> None:
    """Broadcasting [batch, 1] against [batch] would silently give [batch, batch], and a wrong loss."""
    shapes = [tensor.shape for tensor in tensors.values()]
    if shapes[1:] != shapes[:-1]:
        actual = ", ".join(f"{name}={list(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"shape mismatch: expected equal shapes, got {actual}")


def find_misspellings(instance: object, optional_names: list[str], known_names: Sequence[str] = ()) -> Iterator[str]:
    """Describe each attribute that looks like a misspelled extension point, which would be ignored."""
    for name in set(dir(instance)) - {*optional_names, *known_names}:
        for match in difflib.get_close_matches(name, optional_names, n=1, cutoff=0.85):
            yield f"{type(instance).__name__}.{name} is not an extension point. Did you mean {match}?"


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def coerce_field(name: str, annotation: Any, value: Any) -> Any:
    """Convert a field's value to its annotated type, or raise a UsageError that says what was expected."""
    if type(None) in get_args(annotation):
        if isinstance(value, str) and not value:
            raise UsageError(f"{format_flag(name)} is empty")
        return None if value is None else coerce_field(name, get_args(annotation)[0], value)
    if get_origin(annotation) is tuple:
        return tuple(coerce_field(name, get_args(annotation)[0], item) for item in np.atleast_1d(value).tolist())
    if get_origin(annotation) is not Annotated and annotation not in (bool, int, float):
        return value
    base_type, expected, is_valid = get_args(annotation) or (
        annotation,
        f"of type {annotation.__name__}",
        math.isfinite,
    )
    with suppress(TypeError, ValueError, OverflowError):
        parsed = value if base_type is str or isinstance(value, int) else float(value)  # 1e6 can be an int
        if name in MAX_VALUES and parsed > MAX_VALUES[name]:
            expected = f"{MAX_VALUES[name]:,} at most"
        elif base_type(parsed) == parsed and is_valid(parsed):
            return base_type(parsed)
    raise UsageError(f"{format_flag(name)} must be {expected}, not {value}")


def validate_config(config: Config) -> None:
    """Scale the defaults to num_envs. Check every field, and convert it in place to its annotated type."""
    annotations = get_type_hints(type(config), include_extras=True)
    field_names = [each.name for each in fields(config)]
    if not isinstance(config.env, str) and not callable(config.env):  # a simulator that is already built
        if not hasattr(config.env, "num_envs"):
            raise UsageError("env must be an id, a function or class that builds an env, or a vector env")
        config.num_envs = config.env.num_envs
    num_envs = coerce_field("num_envs", PositiveInt, config.num_envs)
    for name, value in get_scaled_defaults(num_envs).items():
        if num_envs >= MANY_ENVS and isinstance(getattr(config, name), ScalableInt | ScalableFloat):
            setattr(config, name, value)
    for name in field_names:
        setattr(config, name, coerce_field(name, annotations[name], getattr(config, name)))
    extension_points = [name for name in Config.__annotations__ if name not in field_names]
    for message in find_misspellings(config, extension_points, field_names):
        raise UsageError(message)
    if config.eval_interval and not config.eval_episodes:
        raise UsageError("--eval-interval needs --eval-episodes of 1 or more")
    if '"numpy array"' in json.dumps(serialize_config(config), default=str):  # to_serializable()'s marker
        raise UsageError("config.json cannot hold a NumPy array, so give a list")


def serialize_config(config: Config) -> dict[str, Any]:
    values = {each.name: getattr(config, each.name) for each in fields(config)}
    return to_serializable(values | {"env": get_env_name(config)})


def get_env_name(config: Config) -> str:
    return config.env if isinstance(config.env, str) else f"python:{getattr(config.env, '__name__', 'env')}"


def check_resume_config(config: Config) -> None:
    """Reject a resume that changes a field on which the saved state depends."""
    if not config.resume:
        return
    saved_config = load_config(config.resume, type(config), env=config.env)
    validate_config(saved_config)
    if missing := saved_config.env_kwargs.keys() - config.env_kwargs.keys():
        raise UsageError(f"{config.resume} has env_kwargs[{min(missing)!r}]. Pass it again, or use load_config()")
    values = serialize_config(config)
    fixed_names = values.keys() - RESUME_FIELDS
    if values["run_dir"] != values["resume"]:
        fixed_names.add("run_dir")
    for name, saved_value in serialize_config(saved_config).items():
        if name in fixed_names and values[name] != saved_value:
            raise UsageError(f"resuming cannot change {format_flag(name)}, which is {saved_value} in {config.resume}")


def parse_key_value(text: str) -> tuple[str, Any]:
    """Parse one key=value of --env-kwargs. The value is JSON, a Python literal, or else a string."""
    key, value = (part.strip() for part in text.split("=", 1))
    if re.fullmatch(r"\d+(\.\d+)?e\d", value) and float(value).is_integer():  # 1e3 can be an int
        return key, int(float(value))
    with suppress(ValueError):
        return key, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    if re.search(r"[,; ]\s*\w+=|[,;]$|^[-\d.]+,\d+$", value):  # a second pair, a trailing or a decimal comma
        raise argparse.ArgumentTypeError(f"{text!r}: write pairs and numbers without commas, and a list in brackets")
    with suppress(ValueError, SyntaxError):
        return key, ast.literal_eval(value)
    return key, value


def parse_flags(argv: Sequence[str], config_class: type[Config]) -> dict[str, Any]:
    """Parse one flag per field of config_class, with the field's comment as its help. Return those given."""
    description = (sys.modules[config_class.__module__].__doc__ or "").partition("\n")[0]
    parser = argparse.ArgumentParser(None, "%(prog)s [flags]", description, argument_default=argparse.SUPPRESS)
    source = "".join(inspect.getsource(base) for base in reversed(config_class.__mro__[:-1]))
    comments = dict(re.findall(r"^ +(\w+):.*?  # (.*)", source, re.MULTILINE))
    options_by_type: dict[type, dict[str, Any]] = {
        bool: dict(action=argparse.BooleanOptionalAction),
        tuple: dict(nargs="+"),
        dict: dict(nargs="+", action="extend", type=parse_key_value, metavar="KEY=VALUE"),
    }
    for name, default in vars(config_class()).items():
        flag_names = ["--env", "--env-id"] if name == "env" else [format_flag(name)]
        help_text = f"{comments.get(name, '')} (default: {default})".replace("%", "%%")
        parser.add_argument(*flag_names, help=help_text, **options_by_type.get(type(default), {"metavar": "X"}))
    parser.add_argument("--paper", action="store_true", help="use the paper's hyperparameters; other flags override")
    parser.add_argument("--eval", metavar="DIR", help="evaluate the run in this directory, without training")
    argv = [re.sub(r"^(?=-\.?\d)", " ", argument) for argument in argv]  # argparse reads -5e-1 as a flag
    flags = vars(parser.parse_args(argv))
    if flags.pop("paper", False):
        flags = paper(**flags)
    return flags | {name: dict(flags.get(name, ())) for name in ("env_kwargs", "eval_env_kwargs")}


def evaluate_saved_run(run_dir: Path, flags: dict[str, Any], kind: type[Config], actor: type[Actor] | None) -> None:
    """--eval. Writes eval.json only if the policy has none, and the env is the run's own."""
    allowed_names = (RESUME_FIELDS | {"seed"}) - {"resume", "run_dir"}
    for name in flags.keys() - allowed_names:
        raise UsageError(f"{format_flag(name)} cannot be combined with --eval")
    flags["eval_env_kwargs"] = flags["env_kwargs"] | flags["eval_env_kwargs"]  # flags override saved values
    config = load_config(run_dir, kind, resume=False, **flags)
    validate_config(config)
    coerce_field("eval_episodes", PositiveInt, config.eval_episodes)
    path = run_dir / "policy.pt"
    modification_time = path.stat().st_mtime_ns
    saved = load_checkpoint(path, "meta")
    flags["device"] = pick_device(config.device, config.cuda)
    with closing(Evaluator(config, config.num_envs, flags["device"])) as evaluator:
        evaluator.prefetch_worker()
        result = evaluator.evaluate(load(run_dir, actor=actor, kind=kind, **flags))
    saved_env_kwargs = saved["config"]["env_kwargs"] | saved["config"].get("eval_env_kwargs", {})
    is_own_env = (result["env"], result["env_kwargs"]) == (saved["config"]["env"], saved_env_kwargs)
    is_same_policy = path.exists() and path.stat().st_mtime_ns == modification_time  # the run may be live
    if is_own_env and is_same_policy and not (run_dir / "eval.json").exists():
        write_atomic(run_dir / "eval.json", result | {"step": saved["step"]})


def main(
    argv: Sequence[str] | None = None,
    kind: type[Config] = Config,
    trainer: Callable[[Any], object] = train,
    actor: type[Actor] | None = None,
) -> None:
    """The command line. A variant passes its Config subclass as `kind`, or its own train function or actor class."""
    flags = parse_flags(sys.argv[1:] if argv is None else argv, kind)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows code page cannot encode every path
    try:
        if "eval" in flags:
            return evaluate_saved_run(Path(flags.pop("eval")).expanduser(), flags, kind, actor)
        config = load_config(flags.pop("resume"), kind, **flags) if "resume" in flags else kind(**flags)
        if actor:
            vars(config)["actor_class"] = actor  # for this instance only
        trainer(config)
    except KeyboardInterrupt as interrupt:
        sys.exit(128 + (interrupt.args[0] if interrupt.args else signal.SIGINT))
    except (UsageError, ImportError, MemoryError, OSError, RuntimeError) as error:
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
        if isinstance(error, RuntimeError) and not isinstance(error, TrainingError) and not is_out_of_memory:
            raise  # a bug, which needs its traceback
        print(f"{SCRIPT}: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, TrainingError | OSError) else 2)


if __name__ == "__main__":  # each worker imports this file again, and must not start training too
    main()
