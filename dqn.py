# /// script
# requires-python = ">=3.10"
# dependencies = ["torch>=2.10", "gymnasium[classic-control]>=1.0", "numpy>=1.26", "matplotlib>=3.7"]
# ///
"""Deep Q-Network (DQN), in one file.

Learn Q(s, a), the return to expect from each action, and act by taking the best. Each estimate is pulled towards
the reward that followed plus the best estimate at the next state, on transitions replayed at random.
--paper gives the settings of Mnih et al. 2015, https://doi.org/10.1038/nature14236
Double: https://arxiv.org/abs/1509.06461; dueling: https://arxiv.org/abs/1511.06581

    python dqn.py --env CartPole-v1 --cuda
    python dqn.py --resume runs/NAME --total-timesteps 1e6
    python dqn.py --eval runs/NAME

The first half of the file is the lesson: Config, the device, networks, mathematics, scaling, the loop and the workers.
Begin at train(). Any name that the lesson does not define is in the second half, a harness. Spaces describes the env,
and Encoder passes vectors through or turns images into features. run_step(f, ...) calls f(...), compiled with
--compile. open_run gives a Run, which reports, saves and resumes. Types such as Count check the values of Config.
"""

from __future__ import annotations

import argparse
import ast
import copy
import csv
import importlib
import inspect
import io
import json
import math
import multiprocessing.connection
import os
import random
import re
import runpy
import select
import signal
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
from filelock import FileLock
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector.utils import CloudpickleWrapper
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor, nn

SCRIPT = "dqn"  # saved with each run: a changed copy can give itself another name


@dataclass(kw_only=True)
class Config:
    """Every setting. Each field is also a flag, and the comment beside it is that flag's help."""

    env: str | Callable[..., gym.Env] = "CartPole-v1"  # a registered id, module:Id or path/to/file.py:name
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # arguments for the env, as key=value
    seed: Whole = 1  # decides the first weights, the exploration and every env's random stream
    total_timesteps: Count = 150_000  # env steps to train for, summed over all envs
    num_envs: Count = 8  # envs played side by side
    hidden: tuple[Count, ...] = (128, 128)  # widths of the hidden layers
    learning_rate: Positive = 1e-3  # Adam's step size
    anneal_lr: bool = True  # lower the learning rate linearly to 0, so that the policy settles
    gamma: Fraction = 0.99  # discount: a reward k steps ahead counts gamma^k
    norm_obs: bool = True  # standardise observations by their running mean and spread, which wild values do not move
    norm_reward: bool = True  # learn from rewards in a unit that follows the size of the returns
    buffer_size: Count = 1_000_000  # transitions kept for replay
    batch_size: Count = 128  # transitions per gradient step
    recency: Positive = 3.0  # above 1, newer transitions are replayed more often; 1 draws evenly
    learning_starts: Whole = 1000  # env steps of random play before the first update
    updates_per_step: Positive = 0.25  # gradient steps per transition collected; may be a fraction
    tau: Fraction = 1.0  # how far the target network moves towards the learnt one in one update
    target_network_frequency: Count = 400  # env steps between updates of the target network
    start_e: Fraction = 1.0  # epsilon, the share of random actions, at the start
    end_e: Fraction = 0.1  # epsilon at the end: much less, and an action that began badly is hardly tried again
    exploration_fraction: Fraction = 0.1  # share of the run over which epsilon falls
    double: bool = True  # one network picks the next action and the other values it, so noise is not taken for value
    dueling: bool = True  # learn a state's value apart from each action's advantage
    layer_norm: bool = True  # normalise the hidden layers, which bounds the guesses about states never visited
    huber: bool = False  # limit the pull of large errors, as the paper does; the default is the squared error
    n_step: Count = 5  # real rewards in each target at most, before the network's estimate takes over

    observe: Reading = "auto"  # read observations as a vector or an image; auto decides by their shape and type
    cuda: bool = False  # use the GPU; without one, warn and use the CPU
    device: str | None = None  # any torch device, such as cuda:1 or mps; never falls back
    num_workers: Whole | None = None  # env subprocesses; 0 steps the envs in this process; None picks by cores
    threads: Count | None = None  # torch's CPU threads; None picks by the size of the network
    compile: bool = False  # compile the whole gradient step: a slow start, and then a faster run
    run_dir: str | Path | None = None  # the run folder; None makes a new one in runs/
    resume: str | Path | None = None  # continue the run in this folder
    warm_start: str | Path | None = None  # begin a new run from the networks and statistics in this folder
    check_actor: bool = True  # refuse a saved run if this file's actor computes something else from its weights
    log_interval: Count = 500  # env steps per row of metrics.csv
    track_info: tuple[str, ...] = ()  # keys of the env's info to log at the ends of episodes
    save_seconds: NonNegative = 60.0  # time between checkpoints
    max_buffer_gb: Positive = 8.0  # refuse a replay buffer larger than this
    eval_episodes: Whole = 100  # episodes of an evaluation; 0 skips it
    eval_max_steps: Count = 100_000  # evaluation cuts an episode off here, unless the env has a time limit
    eval_interval: Whole = 0  # env steps between evaluations during training, which keep the best policy in best/
    eval_env_kwargs: dict[str, Any] = field(default_factory=dict)  # changes to env_kwargs for evaluations
    eval_sampled: bool = False  # evaluate with sampled actions, and not with the likeliest
    tensorboard: bool = False  # also write TensorBoard events to the run folder


def paper(**given: Any) -> dict[str, Any]:
    """The paper's settings, which --paper chooses. Those given win. In Python, Config(**paper(env=...))."""
    table = dict(num_envs=1, hidden=(512,), batch_size=32, learning_rate=2.5e-4, learning_starts=50_000, huber=True)
    table |= dict(target_network_frequency=10_000, exploration_fraction=0.02, double=False, dueling=False, n_step=1)
    return table | dict(anneal_lr=False, norm_obs=False, norm_reward=False, layer_norm=False, recency=1.0) | given


# ---- The device ----
# Envs live on the host, and speak NumPy. Networks live on the device. All data crosses in to_device and to_host.

Batch = dict[str, Tensor]  # named columns on the device, each [batch, ...]


def pick_device(name: Any, cuda: bool = False) -> torch.device:
    if cuda and not name and not torch.cuda.is_available():
        remedy = "On a Mac, give --device mps" if sys.platform == "darwin" else "pytorch.org has its CUDA builds"
        warn(f"--cuda was given, but torch {torch.__version__} sees no GPU, so the CPU is used. {remedy}")
        cuda = False
    name = name or ("cuda" if cuda else "cpu")
    try:
        (torch.ones(1).to(name) + 1).item()  # a card that this build of torch has no kernels for fails only here
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UsageError(f"--device {name} is unusable. Try --device cpu, or another build of torch: {error}") from None
    return torch.device(name)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """The one way in. Image bytes and indices cross as they are; the rest is cast first, as MPS has no float64."""
    dtype = array.dtype if array.dtype in (np.uint8, np.int64) else np.float32
    return torch.from_numpy(np.ascontiguousarray(array, dtype)).to(device)


def to_host(tensor: Tensor) -> np.ndarray:
    """The one way out. It waits for the device, so it has no place in a minibatch loop."""
    return tensor.detach().cpu().numpy()


# ---- Networks ----


def takes(actions: gym.Space) -> bool:
    """Whether this algorithm can act in a space. A copy that takes other actions says so here."""
    return isinstance(actions, gym.spaces.Discrete)


def mlp(inputs: int, hidden: Sequence[int], outputs: int, norm: bool = False) -> nn.Sequential:
    """ReLU layers. Unlike tanh they do not saturate, which suits values far from 0."""
    layers: list[nn.Module] = []
    for width in *hidden, outputs:
        relu = nn.ReLU(inplace=True)
        layers += [nn.Linear(inputs, width), nn.Sequential(nn.LayerNorm(width), relu) if norm else relu]
        inputs = width
    return nn.Sequential(*layers[:-1])  # no activation after the last layer


class Actor(nn.Module):
    """The Q-network. It is the policy too, which takes the action of highest value: all that acting needs."""

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.encoder = Encoder(spaces, config.norm_obs)
        outputs = spaces.choices[0] + (1 if config.dueling else 0)  # dueling gives V(s) first, and then each A(s, a)
        self.body = mlp(self.encoder.size, config.hidden, outputs, config.layer_norm)
        self.dueling = config.dueling
        self.end_e = config.end_e

    def forward(self, observation: Tensor) -> Tensor:
        """Q(s, a) for every action, [batch, choices]."""
        output = self.body(self.encoder(observation))
        if not self.dueling:
            return output
        value, advantage = output[:, :1], output[:, 1:]
        return value + advantage - advantage.mean(1, keepdim=True)  # Q = V + A - mean(A): every action teaches V

    def act(self, observation: Tensor, deterministic: bool) -> Tensor:
        q = self.forward(observation)
        best = q.argmax(1, keepdim=True)  # [batch, 1]
        if deterministic:
            return best
        # Training does not use this draw: it asks for the best action, and explore() adds the randomness.
        return torch.where(torch.rand_like(q[:, :1]) < self.end_e, torch.randint_like(best, q.shape[1]), best)


class Agent(nn.Module):
    """The Q-network, and the slow copy that gives it its targets."""

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        self.actor = getattr(config, "actor_class", Actor)(spaces, config)  # a variant may bring its own
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False).eval()


# ---- Mathematics ----


def td_target(reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor) -> Tensor:
    """y = r + gamma V(s') (1 - terminated), each [batch]. Where r sums k rewards, the discount is gamma^k."""
    check_shapes(reward=reward, next_value=next_value, terminated=terminated, discount=discount)
    # A time limit is not the end of the world: only a true termination drops the future.
    return reward + discount * next_value * (1 - terminated)


def td_errors(agent: Agent, batch: Batch, config: Config) -> tuple[Tensor, Tensor]:
    """Q(s, a) - y, and Q(s, a), each [batch]."""
    with torch.no_grad():
        next_q = agent.target_actor(batch["next_observation"])  # [batch, choices]
        ranking = agent.actor(batch["next_observation"]) if config.double else next_q
        best = ranking.argmax(1, keepdim=True)
        next_value = next_q.gather(1, best).squeeze(1)  # V(s') = Q_target(s', argmax_a Q(s', a))
        # The replay holds the sum of k rewards as one reward, and gamma^k as its discount.
        target = td_target(batch["reward"], next_value, batch["terminated"], batch["discount"])
    with learning(agent.actor):
        q = agent.actor(batch["observation"]).gather(1, batch["action"]).squeeze(1)
    check_shapes(q=q, target=target)
    return q - target, q


def huber_loss(error: Tensor) -> Tensor:
    """e^2 / 2 up to |e| = 1, and |e| - 1/2 beyond, per sample: one surprise cannot take over the gradient."""
    return nn.functional.huber_loss(error, torch.zeros_like(error), reduction="none")


def td_loss(error: Tensor, config: Config) -> Tensor:
    """e^2 / 2, per sample. Its minimum is the mean return; Huber's is nearer the median, which slights a rare prize."""
    return huber_loss(error) if config.huber else error.square() / 2


def epsilon_at(steps_done: int, config: Config) -> float:
    """All random until learning starts. Then it joins a line from start_e at step 0 down to end_e, and stays there."""
    if steps_done < config.learning_starts:
        return 1.0
    progress = min(steps_done / max(config.exploration_fraction * config.total_timesteps, 1), 1)
    return config.start_e + progress * (config.end_e - config.start_e)


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """target = (1 - tau) target + tau online. A network that chased its own latest output would run away."""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)  # lerp_ for each pair, in one call
    for ours, theirs in zip(target.buffers(), online.buffers()):  # such as a batch norm's, which are averages already
        ours.copy_(theirs)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, parameters: Sequence[Tensor]) -> None:
    """One gradient step on these parameters alone. The others' .grad stays None, so Adam skips them."""
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    if parameters and loss.requires_grad:  # all of them may be frozen
        loss.backward(inputs=parameters)
        optimizer.step()
        for parameter in parameters:  # this does what optimizer.zero_grad() does, in a tenth of the time
            parameter.grad = None


# ---- Scaling and acting ----


class Normalizer:
    """The mean and spread of a random sample of all that was seen, on the host. Calling it standardises."""

    def __init__(self, shape: tuple[int, ...], enabled: bool, raw: Any = None) -> None:
        self.enabled = enabled
        self.raw = raw  # an index of the inputs to leave as they are
        self.count = 0
        self.mean = np.zeros(shape if enabled else ())
        self.std = np.ones_like(self.mean)
        self.sample = np.zeros((min(4096, 64 + 2**19 // self.mean.size), *self.mean.shape))  # fewer rows if wide
        self.random = np.random.default_rng(0)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        if not self.enabled:
            return array
        dtype = np.result_type(array, np.float32)  # as precise as the data, and no more, since that costs time
        scaled = array - self.mean.astype(dtype)
        scaled /= self.std.astype(dtype)
        scaled.clip(-10, 10, out=scaled)
        if self.raw is not None:
            scaled[..., self.raw] = array[..., self.raw]
        return scaled

    def update(self, array: np.ndarray) -> None:
        if not self.enabled:
            return
        before = self.count
        for row in array.reshape(-1, *self.mean.shape):
            self.count += 1
            place = self.count - 1 if self.count <= len(self.sample) else int(self.random.random() * self.count)
            if place < len(self.sample):  # so every row ever seen has the same chance of being in the sample
                self.sample[place] = row
        if int(math.log(self.count, 1.05)) > math.log(before or 0.5, 1.05):  # each time it has seen 5% more
            self.measure(self.sample[: self.count])

    def measure(self, rows: np.ndarray) -> None:
        # One wild value, such as 9999 for a missing reading, would shrink all the others to nothing.
        low, high = np.sort(rows, 0)[[len(rows) // 10, -1 - len(rows) // 10]]  # the 10th and the 90th percentile
        reach = np.where(high > low, 10 * (high - low), np.inf)
        rows = rows.clip(low - reach, high + reach)
        self.mean = rows.mean(0)
        # An input that mostly rests at one value, as a contact force does, has a tiny spread, and its readings would
        # drown out the other inputs. So it is measured by the range of those readings, which a mere flag does not have.
        readings = np.ma.masked_where((high > low) | (rows == low), rows)
        self.std = np.maximum(rows.std(0) + 1e-8, readings.ptp(0).filled(0))

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean.tolist(), "std": self.std.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        self.mean = np.reshape(state["mean"], self.mean.shape)
        self.std = np.reshape(state["std"], self.mean.shape)
        self.random = np.random.default_rng(self.count)
        self.sample[:] = self.random.normal(self.mean, self.std, self.sample.shape)  # stands in for the one not saved


class Policy:
    """An actor with its observation statistics. Call it with an env's observation to get an action for that env."""

    def __init__(self, actor: Any, spaces: Spaces, device: torch.device, config: Config) -> None:
        self.actor = actor.eval()
        self.spaces = spaces
        self.device = device
        self.remembers = hasattr(actor, "reset_state")
        enabled = config.norm_obs and not spaces.layout  # images stay bytes until they reach the Encoder
        self.normalizer = Normalizer(spaces.shape, enabled, getattr(actor, "raw_inputs", None))

    def __call__(self, observation: Any, deterministic: bool = True) -> Any:
        return self.spaces.decode(self.act(self.spaces.encode(observation)[None], deterministic))[0]

    def observe(self, observations: np.ndarray) -> Tensor:
        return to_device(self.normalizer(observations), self.device)

    def act(self, observations: np.ndarray, deterministic: bool = False) -> np.ndarray:
        """Encoded observations, [envs, ...], to the network's actions, [envs, action dims]."""
        with torch.no_grad() if self.remembers else torch.inference_mode():  # autograd may need a memory later
            return to_host(self.actor.act(self.observe(observations), deterministic))

    def reset(self, ended: Any = (True,)) -> None:
        """Tell an actor with a memory which envs begin an episode."""
        if self.remembers:
            self.actor.reset_state(to_device(np.asarray(ended), self.device).bool())


@contextmanager
def learning(*networks: nn.Module) -> Iterator[None]:
    """Dropout and batch norm belong to the passes that are learnt from. Acting and targets do without."""
    for network in networks:
        network.train()
    yield
    for network in networks:
        network.eval()


def anneal(optimizer: torch.optim.Optimizer, share: float) -> None:
    """Give each parameter group a share of the learning rate that it started with, unless it has anneal=False."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * (share if group.get("anneal", True) else 1)


# ---- Replay ----


class RewardUnit:
    """The unit in which rewards are learnt from. It makes values about 10 in size, whatever the env pays in."""

    def __init__(self, gamma: float) -> None:
        self.gamma = gamma
        self.returns: dict[int | str, float] = {}  # each env's fading sum of past rewards, as large as a return
        self.stats = dict(count=0, squares=0.0, largest=0.0)

    def update(self, env: int | str, reward: float, ended: bool) -> None:
        total = reward + self.gamma * self.returns.get(env, 0.0)
        self.returns[env] = 0.0 if ended else total
        self.stats["count"] += 1
        self.stats["squares"] += total * total
        self.stats["largest"] = max(self.stats["largest"], abs(total))

    def size(self) -> float:
        typical = math.sqrt(self.stats["squares"] / max(self.stats["count"], 1))
        return max(typical / 10, self.stats["largest"] / 100) or 1.0  # so a rare prize is worth at most 100


class ReplayBuffer:
    """The latest transitions, in arrays on the host. `extra` names more columns, of one float each."""

    def __init__(self, spaces: Spaces, config: Config, extra: Sequence[str] = ()) -> None:
        seen = (spaces.dtype, spaces.shape)
        taken = (np.int64 if spaces.choices else np.float32, (spaces.action_size,))
        types: dict = dict(observation=seen, action=taken, reward=np.float32, next_observation=seen)
        types |= dict.fromkeys(["terminated", "discount", *extra], np.float32)
        fitting = int(1e9 * config.max_buffer_gb / sum(np.dtype(kind).itemsize for kind in types.values()))
        if fitting < min(config.buffer_size, config.total_timesteps):
            raise UsageError(f"only {fitting:,} transitions fit --max-buffer-gb: raise it, or lower --buffer-size")
        if config.total_timesteps <= config.learning_starts:
            warn("--total-timesteps does not get past --learning-starts, so nothing will be learnt")
        self.capacity = min(config.buffer_size, fitting)  # a row takes up no memory until it is written
        self.columns = {name: np.zeros(self.capacity, kind) for name, kind in types.items()}
        self.config = config
        self.windows: list[list[tuple]] = [[] for _ in range(config.num_envs)]  # steps that wait for later rewards
        self.reward_unit = RewardUnit(config.gamma)
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def store(self, *row: Any) -> None:
        """One value per column, in the network's units. Once the buffer is full, this replaces the oldest row."""
        for column, value in zip(self.columns.values(), row, strict=True):
            column[self.added % self.capacity] = value
        self.added += 1

    def record(self, observation: np.ndarray, action: np.ndarray, step: Step, strayed: Any = ()) -> None:
        """Take in one step of every env. DQN lists in `strayed` the envs that explored, and did not act greedily."""
        for i in strayed:  # what follows such an action says nothing of the policy, so the earlier returns stop here
            self.release(self.windows[i], 0, observation[i], False)
        for i, window in enumerate(self.windows):
            ended = step.terminated[i] or step.truncated[i]
            self.reward_unit.update(i, step.reward.item(i), ended)
            window.append((observation[i], action[i], step.reward.item(i)))
            waiting = 0 if ended else self.config.n_step - 1  # no return crosses an ending
            self.release(window, waiting, step.next_observation[i], step.terminated[i])

    def release(self, window: list[tuple], waiting: int, next_observation: np.ndarray, terminated: Any) -> None:
        """Store all but the last `waiting` steps. A row holds R = sum gamma^j r_j over its k rewards, and gamma^k."""
        while len(window) > waiting:
            total = sum(self.config.gamma**j * reward for j, (_, _, reward) in enumerate(window))
            discount = self.config.gamma ** len(window)
            observation, action, _ = window.pop(0)
            self.store(observation, action, total, next_observation, terminated, discount)

    def add(self, policy: Policy, observation: Any, action: Any, result: tuple) -> None:
        """Take in a step of your own, as the env sees it: `result` is what env.step(action) returned."""
        next_observation, reward, terminated, truncated, _ = result
        spaces = policy.spaces
        action = np.reshape(action, spaces.action_size)
        if not ((spaces.low - 1e-6 <= action) & (action <= spaces.high + 1e-6)).all():
            raise ValueError(f"the action {action} is not in {spaces.actions}")
        if observation is next_observation and isinstance(observation, np.ndarray | dict):
            raise ValueError("the env reuses its observation, so copy it before each step")
        action = action - spaces.low if spaces.choices else (action - spaces.centre) / spaces.radius.clip(1e-30)
        observation, next_observation = np.asarray_chkfinite(
            [spaces.encode(observation), spaces.encode(next_observation)]
        )
        reward = np.asarray_chkfinite(reward).item()
        policy.normalizer.update(observation)
        self.reward_unit.update("your own", reward, terminated or truncated)
        self.store(observation, action, reward, next_observation, terminated, self.config.gamma)

    def sample(self, count: int, policy: Policy) -> Batch:
        """Draw a batch that favours new rows. Uniform draws would replay the oldest ones most often over a run."""
        share = torch.rand(count, dtype=torch.float64).numpy() ** self.config.recency  # 0 is the newest row
        age = (share * len(self)).astype(int)
        return self.fetch((self.added - 1 - age) % self.capacity, policy)

    def batches(self, count: int, policy: Policy) -> list[Batch]:
        """Draw `count` batches as one, so that they cross to the device together. An empty replay has none."""
        drawn = self.sample(count * self.config.batch_size, policy) if count and len(self) else {}
        return [dict(zip(drawn, columns)) for columns in zip(*[column.chunk(count) for column in drawn.values()])]

    def fetch(self, index: np.ndarray, policy: Policy) -> Batch:
        """Rows, on the device. Observations and rewards are stored raw and scaled only now, as the statistics move."""
        rows = {name: column.take(index, 0) for name, column in self.columns.items()}
        rows["reward"] /= self.reward_unit.size() if self.config.norm_reward else 1
        return {
            name: policy.observe(array) if name.endswith("observation") else to_device(array, policy.device)
            for name, array in rows.items()
        }

    def state_dict(self) -> dict[str, Any]:
        filled = {name: torch.from_numpy(column[: len(self)]) for name, column in self.columns.items()}
        return {"added": self.added, "reward_unit": self.reward_unit.stats, **filled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        filled = len(state["reward"])
        for name, column in self.columns.items():
            column[:filled] = state[name].numpy()
        self.added = state["added"] if filled == self.capacity else filled
        self.reward_unit.stats = state["reward_unit"]


def updates_due(step: int, config: Config) -> range:
    """The numbers of the gradient steps that the last config.num_envs transitions have earned."""
    before = max(step - config.num_envs - config.learning_starts, 0)
    now = max(step - config.learning_starts, 0)
    return range(int(before * config.updates_per_step), int(now * config.updates_per_step))


# ---- The loop ----


def explore(best: np.ndarray, choices: int, epsilon: float) -> np.ndarray:
    """The actions to try, [envs, 1], on the host: with probability epsilon a random one, and otherwise the best."""
    chance, pick = torch.rand(2, *best.shape).numpy()  # two numbers in [0, 1) for each env
    return np.where(chance < epsilon, (pick * choices).astype(np.int64), best)


def update_target(agent: Agent, number: int, config: Config) -> None:
    """Move the target network every target_network_frequency env steps, converted to gradient steps."""
    if (number + 1) % max(round(config.target_network_frequency * config.updates_per_step), 1) == 0:
        soft_update(agent.target_actor, agent.actor, config.tau)


def gradient_step(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, _: Any, config: Config) -> Batch:
    error, q = td_errors(agent, batch, config)
    losses = dict(q_value=q, td_loss=td_loss(error, config).mean())
    descend(optimizer, losses["td_loss"], [*agent.actor.parameters()])
    return losses


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, number: int, config: Config) -> Batch:
    """Take gradient step `number`, and return its diagnostics."""
    losses = run_step(gradient_step, agent, optimizer, batch, None, config)  # None: DQN has no number to pass on
    update_target(agent, number, config)
    return losses


def train(config: Config, on_report: Callable | None = None) -> Policy:
    """Train, save and evaluate a policy. on_report(row, policy) sees each row of metrics, and can end the run."""
    device = pick_device(config.device, config.cuda)
    with open_run(config, device=device, on_report=on_report) as run:
        envs = run.envs
        agent = Agent(envs.spaces, config).to(device).eval()
        optimizer = torch.optim.Adam(agent.parameters(), config.learning_rate, fused=True)
        replay = getattr(config, "replay_class", ReplayBuffer)(envs.spaces, config)  # a variant may bring its own
        policy = run.start(agent, optimizer=optimizer, replay=replay)  # wraps agent.actor; also resumes
        losses: dict[str, Any] = {}
        while run.step < config.total_timesteps:
            if config.anneal_lr:
                anneal(optimizer, 1 - run.step / config.total_timesteps)
            observation = envs.observation
            losses["epsilon"] = epsilon_at(run.step, config)
            best = policy.act(observation, deterministic=True)
            action = explore(best, envs.spaces.choices[0], losses["epsilon"])
            envs.send(action)  # the workers step while this process learns
            due = updates_due(run.step, config)  # updates_per_step for each step past learning_starts
            for number, batch in zip(due, replay.batches(len(due), policy)):
                losses |= update(agent, optimizer, batch, number, config)
            step = envs.wait()
            replay.record(observation, action, step, strayed=np.flatnonzero(action != best))
            policy.normalizer.update(observation)
            policy.reset(step.terminated | step.truncated)  # for an actor that has a memory
            run.advance(config.num_envs, losses)  # reports, evaluates and saves when they are due
    return policy


# ---- Workers ----


class Step(NamedTuple):
    """What one step did to every env. Each array is [envs, ...]."""

    reward: np.ndarray
    next_observation: np.ndarray  # where the action led, even if the episode ended there
    terminated: np.ndarray  # the task ended: there is no future
    truncated: np.ndarray  # a time limit cut it off: the future still counts
    observation: np.ndarray  # what to act on next: after an ending, the start of a new episode
    info: np.ndarray  # info[key] for the keys that were asked for, and NaN where the env gave none


class Player:
    """Plays one env, episode after episode, and keeps its score. `keys` are those of its info to pass on."""

    def __init__(self, env: gym.Env, spaces: Spaces, keys: Sequence[str]) -> None:
        # A game's wrappers may clip rewards, or end an episode at each lost life. An inner recorder has the true score.
        recorders = wrappers_of(env, gym.wrappers.RecordEpisodeStatistics)
        self.env = env if recorders else gym.wrappers.RecordEpisodeStatistics(env, stats_key="_score")
        self.recorder: Any = recorders[-1] if recorders else self.env
        self.spaces = spaces
        self.keys = keys
        self.row = np.zeros(1, spaces.row_type(keys))

    def reset(self, seed: int) -> np.ndarray:
        self.env.observation_space.seed(seed + 1)
        self.env.action_space.seed(seed + 2)
        if self.recorder is not self.env:
            self.recorder.reset(seed=seed)  # a new game, and not only the next life
        observation, _ = self.env.reset(seed=seed)
        self.spaces.check(Spaces(self.env, self.spaces.observe).record())  # this copy of the env may differ
        return self.spaces.encode(observation)

    def step(self, action: Any) -> tuple[bytes, dict | None]:
        """This env's part of a Step, as bytes, which cross a pipe quickly. Also the score, if an episode ended."""
        shown, reward, terminated, truncated, info = self.env.step(action)
        observation = next_observation = self.spaces.encode(shown)  # a copy, so that a reset cannot overwrite it
        values = tuple([as_number(info.get(key)) for key in self.keys]) if self.keys else ()
        episode = None
        if terminated or truncated:
            score = self.score(info)
            began = self.recorder.episode_start_time
            observation = self.spaces.encode(self.env.reset()[0])
            episode = score if self.recorder.episode_start_time != began else None  # None if only a life was lost
        self.row[0] = (np.asarray(reward).item(), next_observation, terminated, truncated, observation, values)
        return self.row.tobytes(), episode

    def score(self, info: dict[str, Any]) -> dict[str, float]:
        score = {"episode_return": self.recorder.episode_returns, "episode_length": self.recorder.episode_lengths}
        score |= {f"info_{key}": info[key] for key in self.keys if info.get(key) is not None}
        return {name: as_number(value) for name, value in score.items()}

    def call(self, wrapped: Any) -> Any:
        return wrapped.fn(self.env)  # a CloudpickleWrapper keeps its function there


def worker(pipe: Any, indices: range) -> None:
    """A subprocess. It builds its own envs, holds no weights, and answers requests until its pipe closes."""
    torch.set_num_threads(1)  # or envs that use torch would fight each other for every core
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent saves first, and then closes the pipe
    threading.Thread(target=leave_with_parent, daemon=True).start()
    try:
        pipe.send([])  # says that it has started
        registry, config, spaces, keys = pipe.recv().fn
        find_maker(config.env)  # import the env's file first, or Gymnasium would warn of ids registered twice
        gym.registry.update(registry)  # with the ids that only the parent has registered
        with open_envs(config, indices) as envs:
            players = [Player(env, spaces, keys) for env in envs]
            while True:
                method, arguments = receive(pipe)
                pipe.send([getattr(player, method)(argument) for player, argument in zip(players, arguments)])
    except BaseException:
        with suppress(OSError):  # a closed pipe is the usual way to end
            pipe.send(traceback.format_exc())  # as text, or the parent would see only an EOFError


class EnvPool:
    """Steps config.num_envs envs as one. With no workers they live in this process, where a debugger reaches them."""

    def __init__(self, config: Config, spaces: Spaces, keys: Sequence[str], undo: ExitStack) -> None:
        self.spaces = spaces
        self.row = spaces.row_type(keys)
        self.recipe: Any = (gym.registry, config, spaces, keys)  # for the workers: a live env never crosses a pipe
        self.episodes: list[dict] = []  # the scores of those that have ended, until the run takes them
        self.unseen = list(keys)  # those that no env has given yet
        self.workers: list[tuple[Any, Any, range]] = []
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        usual = 0 if multiprocessing.current_process().daemon else min(max(cores - 1, 1), 4)  # daemons cannot spawn
        count = min(usual if config.num_workers is None else config.num_workers, config.num_envs)
        envs = [] if count else undo.enter_context(open_envs(config, range(config.num_envs)))
        self.players = [Player(env, spaces, keys) for env in envs]
        # Unlike fork, spawn works on every system, and after CUDA has started. Each worker imports this file again.
        context = multiprocessing.get_context("spawn")
        for i in range(count):
            indices = range(config.num_envs * i // count, config.num_envs * (i + 1) // count)
            ours, theirs = context.Pipe()
            process = context.Process(target=worker, args=(theirs, indices))
            process.start()
            theirs.close()  # or a dead worker's pipe would never read as closed
            self.workers.append((ours, process, indices))
            undo.callback(process.kill)  # when the run ends, these three are called from the last to the first
            undo.callback(process.join, 5)  # time to close its envs
            undo.callback(ours.close)

    def start(self, seeds: list[int]) -> None:
        """Once a worker has started, have it build its envs. Then begin an episode in each."""
        for pipe, process, _ in self.workers:
            answer_of(pipe, process)
            pipe.send(CloudpickleWrapper(self.recipe))  # which can carry a lambda, or a class from a notebook
        self.ask("reset", seeds)
        self.observation = np.array(self.answers())

    def ask(self, method: str, arguments: Any) -> None:
        """Have each env's Player call this method, with its own one of the arguments."""
        self.request = (method, arguments)
        for pipe, _, indices in self.workers:
            with suppress(OSError):  # the worker has failed, and answers() will say why
                pipe.send((method, arguments[indices.start : indices.stop]))

    def answers(self) -> list:
        if self.workers:
            return [answer for pipe, process, _ in self.workers for answer in answer_of(pipe, process)]
        method, arguments = self.request
        with env_failures():
            return [getattr(player, method)(argument) for player, argument in zip(self.players, arguments)]

    def send(self, actions: np.ndarray) -> None:
        """Start a step, with actions of shape [envs, action dims]. The caller is free until it calls wait()."""
        self.ask("step", self.spaces.decode(actions))

    def wait(self) -> Step:
        data, episodes = zip(*self.answers())
        self.episodes += filter(None, episodes)
        rows = np.frombuffer(bytearray().join(data), self.row)
        step = Step(*[rows[name] for name in Step._fields])
        for name, array in ("reward", step.reward), ("observation", step.next_observation), ("reset", step.observation):
            if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
                raise TrainingError(f"env {np.argwhere(~np.isfinite(array))[0, 0]} gave a NaN or infinite {name}")
        self.unseen = [key for key in self.unseen if np.isnan(step.info[key]).all()]
        self.observation = step.observation
        return step

    def step(self, actions: np.ndarray) -> Step:
        self.send(actions)
        return self.wait()

    def call(self, function: Any) -> list:
        """function(env) for every env, in the process where it lives. A curriculum changes the envs in this way."""
        self.ask("call", [CloudpickleWrapper(function)] * len(self.observation))
        return self.answers()


# ======================================================================================================================
# The lesson ends here. The harness below fits an env to the networks, and reports, saves and reopens a run.
# ======================================================================================================================

# ---- Envs and their processes ----


def receive(pipe: Any, *sentinels: Any) -> Any:
    """pipe.recv(), after watching the pipe for a millisecond: to wake a process can take longer than a cheap step."""
    deadline = time.monotonic() + 0.001
    late = getattr(pipe, "late", 0)  # if the last two messages came too late for that, watching would waste a core
    while late < 2 and sys.platform != "win32" and time.monotonic() < deadline:
        if select.select([pipe], [], [], 0)[0]:
            pipe.late = 0
            return pipe.recv()
        os.sched_yield()  # any process with real work goes first
    if pipe not in multiprocessing.connection.wait([pipe, *sentinels]):
        raise EOFError  # on Windows, the pipe of a worker that never started stays open
    pipe.late = late + 1 if time.monotonic() > deadline else 0
    return pipe.recv()


def answer_of(pipe: Any, process: Any) -> list:
    try:
        reply = receive(pipe, process.sentinel)
    except (EOFError, OSError):
        process.join(5)
        reply = f'It died with exit code {process.exitcode}. If at once, put train() under `if __name__ == "__main__":`'
    if isinstance(reply, str):
        raise TrainingError(f"a worker failed. --num-workers 0 runs without one.\n{reply.strip()}")
    return reply


def leave_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    time.sleep(2)  # an env that is not stuck gets to close first
    os._exit(1)


@contextmanager
def env_failures() -> Iterator[None]:
    try:
        yield
    except (UsageError, TrainingError):
        raise
    except (Exception, SystemExit) as error:
        raise TrainingError(f"an env failed.\n{traceback.format_exc().strip()}") from error


@contextmanager
def open_envs(config: Config, indices: Sequence[int], **changes: Any) -> Iterator[list[gym.Env]]:
    """Build envs in this process. Afterwards close them, and undo what they did to it."""
    with ExitStack() as undo:
        undo.callback(os.chdir, Path.cwd())
        undo.enter_context(own_generators([config.seed, indices[0]]))  # many envs draw from the global generators
        with env_failures():
            envs = [undo.enter_context(make_env(config, index, **changes)) for index in indices]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UsageError("--env gave the same object twice. Each call must build a new env")
        yield envs


def make_env(config: Config, index: int = 0, /, **changes: Any) -> gym.Env:
    """Build one env from an id, module:Id, module:name, path/to/file.py:name or a function."""
    kwargs = copy.deepcopy({"disable_env_checker": index > 0} | config.env_kwargs | changes)  # an env may change them
    try:
        maker = getattr(config, "find_maker", find_maker)(config.env)
        defaults = defaults_of(maker)
        for name, value in kwargs.items():
            kind = type(defaults.get(name))
            if isinstance(value, str) and (kind is bool or (kind is not str and value.lower() in ("n", "no", "off"))):
                raise UsageError(f"--env-kwargs: {name}={value} is text, which counts as true. Write true or false")
        if "env_index" in defaults:
            kwargs["env_index"] = kwargs.get("env_index", 0) + index
        if callable(maker):  # gym.make keeps the time limit for itself, but a function may need to pass it on
            limit = {"max_episode_steps": kwargs["max_episode_steps"]} if "max_episode_steps" in kwargs else {}
            passes_on = "max_episode_steps" in defaults or (inspect.isfunction(maker) and "kwargs" in defaults)
            maker = EnvSpec("Env", maker, kwargs=limit if passes_on else {})
        env = gym.make(maker, **kwargs)
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "argument" not in str(error):  # a fault in the env needs its traceback
            raise
        raise UsageError(f"cannot make {config.env}. Check --env and --env-kwargs: {error}") from error
    return config.wrapper_class(env) if hasattr(config, "wrapper_class") else env


def find_maker(env: str | Callable[..., gym.Env]) -> Any:
    """The class or function that --env names, or else its registered id."""
    if callable(env) or ":" not in env:
        return env
    source, _, name = env.rpartition(":")
    root = Path.cwd()
    path = Path(source).expanduser().resolve() if source.endswith(".py") else None
    if path:  # import it under its true name, by which pickle and relative imports can find it
        root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        source = ".".join(path.relative_to(root).with_suffix("").parts)
    if str(root) not in sys.path:
        sys.path.append(str(root))
    names = vars(importlib.import_module(source))
    if path and Path(names.get("__file__") or "").resolve() != path:  # another module has its name
        names = runpy.run_path(str(path))
    return name if name in gym.registry else names.get(name, name)


def defaults_of(maker: Any) -> dict[str, Any]:
    """The parameters of a class, a function or a registered id, with their defaults."""
    if isinstance(maker, str):
        maker = gym.registry[maker].entry_point if maker in gym.registry else lambda: None
    parameters = inspect.signature(load_env_creator(maker) if isinstance(maker, str) else maker).parameters
    return {"kwargs" if each.kind is each.VAR_KEYWORD else name: each.default for name, each in parameters.items()}


def wrappers_of(env: gym.Env, kind: Any) -> list[Any]:
    """Those of this kind, from the outermost to the innermost."""
    inner = wrappers_of(env.env, kind) if isinstance(env, gym.Wrapper) else []
    return [env, *inner] if isinstance(env, kind) else inner


# ---- Spaces ----


class Spaces:
    """Translates between an env's spaces and the network's: vectors or CHW images in, [-1, 1] or indices out."""

    def __init__(self, env: Any, observe: str = "auto") -> None:
        clipped = wrappers_of(env, gym.wrappers.ClipAction)  # it reports no bounds, so read them from below it
        hidden = clipped and clipped[0].action_space == env.action_space
        self.actions = clipped[0].env.action_space if hidden else env.action_space
        self.observations = env.observation_space
        self.observe = observe
        for wrapper in wrappers_of(env, gym.Wrapper):
            if any(isinstance(value, RunningMeanStd) for value in vars(wrapper).values()):
                raise UsageError(f"no save holds the statistics of {wrapper.class_name()}, so remove that wrapper")
        flatten(self.observations, copy.deepcopy(self.observations).sample())  # refuses what cannot be read
        if not takes(self.actions):
            others = "dqn.py takes a Discrete, sac.py a bounded Box, and ppo.py also a MultiDiscrete or any Box"
            raise UsageError(f"takes() in {SCRIPT}.py refuses the actions {self.actions}. {others}")
        flat: Any = gym.spaces.flatten_space(self.observations)
        self.layout = image_layout(self.observations, observe)  # such as "HWC", and "" for vectors
        self.shape: tuple[int, ...] = flat.shape
        # Images stay bytes, to be small. Vectors keep their digits until standardising has removed their offset.
        wide = flat.dtype == np.float64 or (flat.dtype.kind in "iu" and flat.high.max().item() > 2**24)
        self.dtype: Any = np.float64 if wide else np.float32
        if self.layout:
            height, width = (self.observations.shape[self.layout.index(axis)] for axis in "HW")
            self.shape = (flat.shape[0] // (height * width), height, width)
            self.dtype = np.uint8 if flat.dtype == np.uint8 else np.float32
        self.choices: list[int] = []  # options in each action dimension; empty for continuous actions
        if isinstance(self.actions, gym.spaces.Box):
            self.low = self.actions.low.astype(float).ravel()
            self.high = self.actions.high.astype(float).ravel()
        else:
            counts = self.actions.n if self.actions.shape == () else getattr(self.actions, "nvec", 2)
            self.choices = np.broadcast_to(counts, self.actions.shape).ravel().tolist()
            self.low = np.zeros(len(self.choices)) + np.ravel(getattr(self.actions, "start", 0))
            self.high = self.low + self.choices - 1
        bounded = np.maximum(-self.low, self.high) <= 1e30  # the other dimensions are clipped, and not rescaled
        self.radius = (np.where(bounded, self.high, 1) - np.where(bounded, self.low, -1)) / 2
        self.centre = np.where(bounded, self.low, -1) + self.radius
        self.action_size = len(self.low)

    def __str__(self) -> str:
        seen = f"{self.layout} images as {self.shape}" if self.layout else f"vectors of {self.shape[0]}"
        return f"{seen} -> " + (f"choices {self.choices}" if self.choices else f"{self.action_size} continuous")

    def record(self) -> dict[str, Any]:
        """What decides the meaning of a run's weights."""
        keys = list(self.observations) if isinstance(self.observations, gym.spaces.Dict) else []
        return dict(shape=self.shape, choices=self.choices, bounds=[self.low.tolist(), self.high.tolist()], keys=keys)

    def check(self, record: dict[str, Any], strict: bool = True) -> None:
        for name, ours in self.record().items():
            if record.get(name, ours) != ours:
                text = f"the env's spaces differ from the policy's in their {name}: {record[name]}, {ours}"
                if strict:
                    raise UsageError(text)
                warn(text)

    def row_type(self, keys: Sequence[str]) -> np.dtype:
        """The layout in memory of one env's part of a Step."""
        seen = (self.dtype, self.shape)
        return np.dtype(list(zip(Step._fields, [float, seen, bool, bool, seen, [(key, float) for key in keys]])), True)

    def encode(self, observation: Any) -> np.ndarray:
        """A copy of one observation of the env, as the network reads it."""
        if not isinstance(self.observations, gym.spaces.Box):
            return flatten(self.observations, observation).astype(self.dtype).reshape(self.shape)
        array = np.array(observation, self.dtype)
        if array.shape != self.observations.shape or (self.dtype == np.uint8 and (array != observation).any()):
            raise ValueError(f"the observation, of shape {array.shape}, does not fit {self.observations}")
        return (np.moveaxis(array, -1, -3) if self.layout.endswith("C") else array).reshape(self.shape)

    def decode(self, actions: np.ndarray) -> Any:
        """The network's actions, [envs, action dims], in the env's bounds, start, shape and dtype."""
        if isinstance(self.actions, gym.spaces.Discrete):
            return (actions[:, 0] + self.actions.start).tolist()
        if not np.isfinite(actions).all():
            raise Diverged("training diverged: an action is not finite. Try a lower --learning-rate")
        real = self.low + actions if self.choices else (self.centre + self.radius * actions).clip(self.low, self.high)
        real = real if self.actions.dtype.kind == "f" else real.round()
        return real.astype(self.actions.dtype).reshape(-1, *self.actions.shape)


def read_spaces(config: Config, /, **changes: Any) -> Spaces:
    with open_envs(config, [0], **changes) as (env,), env_failures():
        env.reset(seed=config.seed)  # some envs settle their spaces only now
        return Spaces(env, config.observe)


def flatten(space: Any, value: Any, name: str = "observation") -> Any:
    """As Gymnasium's, in which a value outside its Discrete or MultiDiscrete space would pass for another."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        keys: Any = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
        return np.concatenate([flatten(space[key], value[key], f"{name}[{key!r}]") for key in keys])
    if isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary):
        return np.ravel(value)
    if not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        raise UsageError(f"cannot read the {name}, a {type(space).__name__}. Wrap the env to drop or encode it")
    if value not in space and np.squeeze(value).tolist() not in space:
        raise ValueError(f"the {name} is {value}, which is not in {space}")
    return gym.spaces.flatten(space, value)


def image_layout(space: Any, observe: str) -> str:
    """The axes of an image, or "" if the space is to be read as a vector."""
    if observe == "vector" or not isinstance(space, gym.spaces.Box) or not 2 <= len(space.shape) <= 4:
        return ""
    layout = "THWC" if len(space.shape) > 2 and space.shape[-1] < min(space.shape[-3:-1]) else "TCHW"
    axes = dict(zip(layout[::-1], space.shape[::-1]))
    side = min(axes["H"], axes["W"])
    # A table of floats can be as large as a small picture, but is seldom square or in colour.
    square = axes["H"] == axes["W"] and ("C" in axes or space.is_bounded())
    picture = space.dtype == np.uint8 or side >= 64 or axes.get("C") in (1, 3) or square
    return layout[-len(space.shape) :] if observe == "image" or (side >= 16 and picture) else ""


class Encoder(nn.Module):
    """Passes vectors through. Images go through the convolutions of Mnih et al. 2015, to `size` features."""

    def __init__(self, spaces: Spaces, standardise: bool = True) -> None:
        super().__init__()
        self.size = 256 if spaces.layout else spaces.shape[0]
        if spaces.layout:
            self.scaler = ImageScaler(spaces, standardise)
            self.cnn = nn.Sequential()
            for inputs, outputs, kernel, stride in (spaces.shape[0], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):
                padding = 0 if min(spaces.shape[1:]) >= 36 else kernel // 2  # or a small image shrinks to nothing
                self.cnn.extend([nn.Conv2d(inputs, outputs, kernel, stride, padding), nn.ReLU(inplace=True)])
            inputs = self.cnn(torch.zeros(spaces.shape)).numel() + spaces.shape[0]
            self.dense = nn.Sequential(nn.Linear(inputs, self.size), nn.LayerNorm(self.size), nn.Tanh())

    def forward(self, observation: Tensor) -> Tensor:
        if observation.dim() == 2:
            return observation
        if not torch.is_grad_enabled() and len(observation) > 128:  # a whole rollout would be huge as floats
            return torch.cat([self.forward(part) for part in observation.split(128)])
        image = self.scaler(observation)  # [batch, channels, height, width]
        # A bright background switches ReLUs off for good, so each channel's mean goes round the convolutions.
        mean = image.mean((2, 3), keepdim=True)
        image = image.sub_(mean).contiguous(memory_format=torch.channels_last)  # the order that convolves fastest
        return self.dense(torch.cat([self.cnn(image).flatten(1), mean.flatten(1)], 1))


class ImageScaler(nn.Module):
    """Brings pixels to about [-2, 2]: by the bounds of their space, or if `adaptive` by the images learnt from."""

    def __init__(self, spaces: Spaces, adaptive: bool) -> None:
        super().__init__()
        low, high = float(spaces.observations.low.min()), float(spaces.observations.high.max())
        if not 0 < high - low < 1e30:
            low, high = -2.0, 2.0
        channels = (spaces.shape[0], 1, 1)
        self.adaptive = adaptive
        self.count = nn.Buffer(torch.zeros(()), persistent=adaptive)
        self.centre = nn.Buffer(torch.full(spaces.shape, (low + high) / 2), persistent=adaptive)  # the mean image
        self.scale = nn.Buffer(torch.full(channels, (high - low) / 4), persistent=adaptive)
        self.low = nn.Buffer(torch.full(channels, 1e38), persistent=adaptive)
        self.high = nn.Buffer(torch.full(channels, -1e38), persistent=adaptive)

    def forward(self, images: Tensor) -> Tensor:
        floats = images.to(torch.float32, copy=True)
        if self.adaptive and self.training and torch.is_grad_enabled():
            self.centre.lerp_(floats.detach().mean(0), 1 / self.count.add_(1))
            self.low.copy_(self.low.minimum(images.detach().amin(0).amin((1, 2), keepdim=True)))
            self.high.copy_(self.high.maximum(images.detach().amax(0).amax((1, 2), keepdim=True)))
            self.scale.copy_(torch.where(self.high > self.low, (self.high - self.low) / 4, self.scale))
        return floats.sub_(self.centre).div_(self.scale)


# ---- Compiling ----


def run_step(function: Callable, agent: Any, optimizer: Any, batch: Batch, scalar: Any, config: Config) -> Batch:
    """function(agent, optimizer, batch, scalar, config), which --compile turns into one graph."""
    graphs = vars(optimizer).setdefault("graphs", {})
    if config.compile and optimizer.state and graphs.get(function, True):  # an eager first step makes Adam's state
        try:
            if function not in graphs:
                graphs[function] = CompiledStep(function, optimizer)
            return graphs[function](agent, batch, scalar, config)
        except Exception as error:
            warn(f"--compile cannot take this update, so it runs uncompiled: {error!r:.300}")
            graphs[function] = None
    return function(agent, optimizer, batch, scalar, config)


class CompiledStep:
    """A gradient step as one graph. It stands in for the optimizer, whose fused kernel cannot be traced."""

    def __init__(self, function: Callable, optimizer: Any) -> None:
        def whole(agent: Any, *arguments: Any) -> Batch:
            return {name: value.detach() for name, value in function(agent, self, *arguments).items()}

        assert type(optimizer) in (torch.optim.Adam, torch.optim.AdamW), "its optimizer is not Adam"
        self.groups = optimizer.param_groups
        self.states = [[optimizer.state[weight] for weight in group["params"]] for group in self.groups]
        whole.__code__ = whole.__code__.replace()  # torch allows one code object only a few graphs, in all its runs
        options: Any = {"fallback_random": True, "cpp.use_decompose_tanh": True}  # eager's random numbers; a fast tanh
        options["cpp_wrapper"] = sys.platform == "linux" and self.groups[0]["params"][0].is_cpu
        tracing_backward = torch._dynamo.config.patch(trace_autograd_ops=True)
        self.graph = tracing_backward(torch.compile(whole, fullgraph=True, options=options))

    def __call__(self, agent: Any, batch: Batch, scalar: Any, config: Config) -> Batch:
        like = self.groups[0]["params"][0]  # numbers that are annealed go in as tensors, or each would need a graph
        self.rates = [like.new_full((), group["lr"]) for group in self.groups]
        return self.graph(agent, batch, like.new_full((), scalar) if isinstance(scalar, float) else scalar, config)

    @torch.no_grad()
    def step(self) -> None:
        for group, rate, states in zip(self.groups, self.rates, self.states):
            coupled = group["weight_decay"] and not group["decoupled_weight_decay"]
            assert not (coupled or group["amsgrad"] or group["maximize"]), "its Adam is not plain"
            beta1, beta2 = group["betas"]
            for weight, state in zip(group["params"], states):
                if weight.grad is not None:
                    count = state["step"].add_(1)
                    size, correction = torch.stack([rate / (1 - beta1**count), (1 - beta2**count).rsqrt()])
                    mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1)
                    square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - beta2)
                    weight.mul_(1 - rate * group["weight_decay"])
                    weight.sub_(size * mean / (square.sqrt() * correction + group["eps"]))

    def zero_grad(self) -> None:
        for weight in chain(*[group["params"] for group in self.groups]):
            weight.grad = None


# ---- The run ----


@dataclass
class Run:
    """What a training loop talks to: it counts the steps, and reports, evaluates and saves when they are due."""

    config: Config
    device: torch.device
    envs: EnvPool
    folder: Path
    on_report: Any
    undo: ExitStack
    step: int = 0
    rows: list[dict[str, Any]] = field(default_factory=list)  # those of metrics.csv
    parts: dict[str, Any] = field(default_factory=dict)  # what to save; empty while nothing is to be saved
    best: dict[str, Any] = field(default_factory=dict)  # the content of best/policy.pt
    board: Any = None

    def start(self, agent: Any, **parts: Any) -> Policy:
        """Name all else that has a state_dict() to save. A resumed run gets its state back here."""
        config = self.config
        self.policy = Policy(agent.actor, self.envs.spaces, self.device, config)
        self.agent = agent
        networks = {"agent": agent, "normalizer": self.policy.normalizer}
        self.origin = describe_code(config.env)
        if config.warm_start and not config.resume:
            self.envs.spaces.check(restore(Path(config.warm_start, "policy.pt"), networks, config), strict=False)
        try:
            self.undo.enter_context(FileLock(self.folder / ".lock", timeout=0))
        except OSError as error:
            raise UsageError(f"{self.folder} is read-only or in use, so choose another --run-dir: {error}") from None
        if config.resume:
            saved = restore(self.folder / "checkpoint.pt", parts | networks, config, self.policy)
            self.step, self.rows = saved["step"], saved["rows"]
            self.origin["code"] = sorted({*saved.get("code", ()), *self.origin["code"]})  # all that has trained it
            torch.manual_seed(config.seed + self.step)
        elif any((self.folder / name).exists() for name in ("checkpoint.pt", "policy.pt", "best")):
            raise UsageError(f"{self.folder} already holds a run: --resume it, or choose another --run-dir")
        self.envs.start(make_seeds([config.seed, 1, self.step], config.num_envs))
        self.policy.reset(np.ones(config.num_envs, bool))
        self.seen = self.envs.observation[:32]  # to probe the actor with
        self.first = self.rows[-1] if self.rows else {"step": 0, "seconds": 0.0}
        self.shown_at = self.saved_at = time.monotonic()
        self.began = time.monotonic() - self.first["seconds"]
        env = " ".join([settings(config)["env"], *(f"{name}={value!r}" for name, value in config.env_kwargs.items())])
        pool = f"{config.num_envs} envs, {len(self.envs.workers)} workers"
        print(f"{SCRIPT} | {env} | {self.device} | {self.envs.spaces} | {pool} | {self.folder}")
        if self.step >= config.total_timesteps:
            print(f"the run has taken {self.step:,} steps, so none are left. To train on, raise --total-timesteps")
            return self.policy
        if config.resume:
            self.keep_earlier()
        else:  # the checkpoint comes first, so that a run that is killed at any time can be resumed
            write(self.folder / "checkpoint.pt", self.snapshot(**parts) | {"rows": []})
        self.parts = parts | networks
        if not config.resume:
            self.save()
        if config.tensorboard:
            writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
            self.board = self.undo.enter_context(writer(self.folder, purge_step=self.step + 1))
        return self.policy

    def keep_earlier(self) -> None:
        """More training can make a policy worse, so a resume first copies the results so far."""
        print(f"resuming from step {self.step:,}")
        if (self.folder / "policy.pt").exists():
            kept = self.folder / f"step-{read(self.folder / 'policy.pt')['step']}"
            kept = kept.with_name(f"{kept.name}-{time.time_ns()}") if kept.exists() else kept
            for name in "policy.pt", "config.json", "eval.json", "best/policy.pt", "best/config.json", "best/eval.json":
                with suppress(FileNotFoundError):
                    write(kept / name, (self.folder / name).read_bytes())
        if self.config.eval_interval and (path := self.folder / "best" / "policy.pt").exists():
            best = copy.deepcopy(self.policy)  # the env may have changed, so the score to beat is measured again
            self.best = restore(path, {"actor": best.actor, "normalizer": best.normalizer}, self.config)
            self.best |= {"eval_return": score(best, self.config, 1)["mean_return"], "config": settings(self.config)}

    def advance(self, steps: int, losses: dict[str, Any]) -> None:
        """Count the steps just learnt from. Report, evaluate or save if it is time."""
        config = self.config
        self.step += steps
        finished = self.step >= config.total_timesteps
        evaluating = config.eval_interval > 0 and (finished or self.step % config.eval_interval < steps)
        if (finished or evaluating or self.step % config.log_interval < steps) and self.report(losses, evaluating):
            raise EndedEarly
        if time.monotonic() > self.saved_at + config.save_seconds:
            with suppress(OSError):  # it has warned, and the next save tries again
                self.save()

    def report(self, losses: dict[str, Any], evaluating: bool) -> bool:
        """Add a row of metrics. Return whether on_report wants the run to end."""
        row = {"step": self.step, "seconds": round(time.monotonic() - self.began, 3)}
        if self.rows and not self.envs.episodes:  # none ended since the last row, so its figures stand
            row |= {name: value for name, value in self.rows[-1].items() if name.startswith(("episode_", "info_"))}
        row |= averages(self.envs.episodes) | averages([losses])
        self.envs.episodes = []
        self.seen = np.concatenate([self.envs.observation[:8], self.seen])[:32]
        if not all(math.isfinite(value) for name, value in row.items() if "loss" in name):
            raise Diverged(f"training diverged: a loss is not finite at step {self.step}. Try a lower --learning-rate")
        if evaluating:
            row["eval_return"] = score(spare(self.policy), self.config, 1)["mean_return"]
            if row["eval_return"] >= self.best.get("eval_return", -math.inf):
                self.best = copy.deepcopy(self.snapshot()) | {"eval_return": row["eval_return"]}
        wanted = {"envs": self.envs} if self.on_report and "envs" in defaults_of(self.on_report) else {}
        answer = self.on_report and self.on_report(row, spare(self.policy), **wanted)
        self.rows.append(averages([row]) | {"step": self.step})
        if self.board:
            for name, value in self.rows[-1].items():
                self.board.add_scalar(name, value, self.step)
        if self.step >= self.config.total_timesteps or time.monotonic() > self.shown_at + 1:
            self.shown_at = time.monotonic()
            show_progress(self.first, self.rows[-1], self.config.total_timesteps)
        return isinstance(answer, bool | np.bool_ | Tensor) and bool(answer)

    def snapshot(self, **parts: Any) -> dict[str, Any]:
        """The content of a .pt file: the networks, and these parts."""
        if not torch.stack([weight.isfinite().all() for weight in self.agent.parameters()]).all():
            raise Diverged("training diverged: a weight is not finite. Try a lower --learning-rate")
        parts |= {"agent": self.agent, "actor": self.policy.actor, "normalizer": self.policy.normalizer}
        content = {"format": FORMAT, "script": SCRIPT, "step": self.step, "config": settings(self.config)}
        content |= {"trace": (torch.tensor(self.seen), [probe(self.policy, self.seen)]), "code": self.origin["code"]}
        return plain(content | self.envs.spaces.record() | {name: part.state_dict() for name, part in parts.items()})

    def files(self, sound: bool) -> Iterator[tuple[str, Any]]:
        """The name and content of each file. The checkpoint comes late, as a nearly full disk has no room for it."""
        record = {"script": SCRIPT, **settings(self.config), **self.origin}
        columns = list(dict.fromkeys(chain(["step", "seconds", "episode_return", "episode_length"], *self.rows)))
        table = io.StringIO()
        writer = csv.DictWriter(table, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        yield "config.json", record
        yield "metrics.csv", table.getvalue().encode()
        if self.best:
            yield "best/policy.pt", self.best
            yield "best/config.json", record
        if sound:
            yield "policy.pt", self.snapshot()
            yield "checkpoint.pt", self.snapshot(**self.parts) | {"rows": self.rows}
        if self.rows:
            yield "curve.png", draw_curve(self.rows, columns[2:], f"{SCRIPT} on {record['env']}")

    def save(self, sound: bool = True) -> None:
        """Write every file again. Networks that are not `sound` leave the saved ones alone."""
        self.saved_at = time.monotonic()
        failed = []
        for name, content in self.files(sound):
            try:
                if name.endswith("policy.pt"):  # an evaluation must not pass for that of a later policy
                    (self.folder / name).with_name("eval.json").unlink(missing_ok=True)
                write(self.folder / name, content)
            except OSError as error:
                warn(f"could not write {name}: {error}")
                failed.append(name)
        if any(name.endswith(".pt") for name in failed):
            held = [f"{path.name} of step {read(path, 'meta')['step']:,}" for path in self.folder.glob("*.pt")]
            raise OSError(f"step {self.step:,} could not be saved whole. {self.folder} holds {' and '.join(held)}")


@contextmanager
def open_run(config: Config, info_keys: Sequence[str] = (), device: Any = None, on_report: Any = None) -> Iterator[Run]:
    """Set up a run. However the block ends, save what is sound, end the workers and undo the global changes."""
    folder = choose_folder(config)
    spaces = read_spaces(config)
    if config.eval_env_kwargs:  # a fault in them should not wait until the training is over
        read_spaces(config, **config.eval_env_kwargs).check(spaces.record())
    with ExitStack() as last, ExitStack() as undo:  # `undo` is closed before the final evaluation, and `last` after
        device = device or pick_device(config.device, config.cuda)
        tune_cpu(config.threads, bool(spaces.layout) or max(config.hidden, default=0) >= 256, device, last)
        envs = getattr(config, "pool_class", EnvPool)(config, spaces, sorted({*info_keys, *config.track_info}), undo)
        run = Run(config, device, envs, folder, on_report, last)
        for number in STOP_SIGNALS:
            free = number == signal.SIGINT or signal.getsignal(number) == signal.SIG_DFL  # nohup ignores SIGHUP
            if free and threading.current_thread() is threading.main_thread():  # no other thread may set a handler
                undo.callback(signal.signal, number, signal.signal(number, interrupt))
        undo.enter_context(own_generators([config.seed]))
        torch.manual_seed(config.seed)
        try:
            with suppress(EndedEarly):
                yield run
            if run.parts:
                run.save()
        except BaseException as error:
            if run.parts and isinstance(error, Diverged):
                run.save(sound=False)
            elif run.parts:
                run.save()
                env = f' --env "{config.env}"' if isinstance(config.env, str) and ":" in config.env else ""
                print(f'\nSaved step {run.step:,}. Continue with --resume "{folder}"{env}', file=sys.stderr)
            raise
        undo.close()  # the training envs are closed before the evaluation builds its own
        if run.parts and not any("episode_return" in row for row in run.rows):
            played = f"each env played only its first {(run.step - run.first['step']) // config.num_envs:,} steps"
            warn(f"no training episode ended: {played}. Raise --total-timesteps, or lower --num-envs")
        if run.parts and envs.unseen:
            warn("the env never gave " + " or ".join(f"info[{key!r}]" for key in envs.unseen))
        if config.eval_episodes and not (folder / "eval.json").exists():
            write(folder / "eval.json", score(run.policy, config) | {"step": run.step})
    run.policy.reset()
    print(f"saved in {folder}")


def tune_cpu(threads: int | None, large: bool, device: torch.device, undo: ExitStack) -> None:
    """Change torch's global settings for one run. What speeds up a large network only slows a small one."""
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads or (min(torch.get_num_threads(), 8) if large else 1))
    undo.callback(torch.set_flush_denormal, False)
    torch.set_flush_denormal(True)  # Adam's averages decay into denormal floats, which CPUs handle very slowly
    cpu: Any = getattr(torch.cpu, "get_capabilities", dict)()  # torch 2.10 cannot tell
    if large and device.type == "cpu" and cpu.get("sse4a") and not cpu.get("amx_bf16"):  # only AMD's CPUs have SSE4a
        matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "bf16"  # picks oneDNN, there twice as fast as MKL; without AMX it stays in float32


def choose_folder(config: Config) -> Path:
    """A resumed run stays in its folder, and keeps the settings that its saved state depends on."""
    ours = settings(config)
    if config.resume:
        before = load_config(config.resume, type(config), env=config.env)
        if lost := before.env_kwargs.keys() - config.env_kwargs.keys():
            raise UsageError(f"{config.resume} gave its env {min(lost)}. Give that again, or use load_config()")
        for name, saved in settings(before).items():
            if ours[name] != saved and (name not in CHANGEABLE or (name == "run_dir" and ours[name] != ours["resume"])):
                raise UsageError(f"resuming cannot change {flag(name)}, which is {saved} in {config.resume}")
    env = re.sub(r"[^A-Za-z0-9-]+", "_", ours["env"].rpartition(":")[2])
    name = f"runs/{SCRIPT}-{env}-{config.seed}-{datetime.now():%Y%m%d-%H%M%S-%f}"
    return Path(config.resume or config.run_dir or name).expanduser().absolute()  # an env may change the directory


def interrupt(number: int, _: Any) -> None:
    """Any stop signal acts as Ctrl-C does. A second one must not cut short the save that the first set off."""
    if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
        raise KeyboardInterrupt(number)


def make_seeds(key: list[int], count: int) -> list[int]:
    return (np.random.SeedSequence(key).generate_state(count) >> 1).tolist()  # hashed, so that no two keys share any


@contextmanager
def own_generators(key: list[int], device: Any = None) -> Iterator[None]:
    """Seed the global generators for a block, and then give the caller's streams back."""
    devices = [device] if device and device.type != "cpu" else []
    with ExitStack() as undo, torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        first, second, third = make_seeds(key, 3)
        random.seed(first)
        np.random.seed(second)
        (torch if devices else torch.default_generator).manual_seed(third)
        yield


# ---- Reports and evaluation ----


def as_number(value: Any) -> float:
    """A number, a bool, an array or a tensor becomes its mean, and None becomes NaN."""
    values = np.asarray(to_host(value.float()) if isinstance(value, Tensor) else value, float)
    return values.sum().item() / values.size if values.size else math.nan


def averages(rows: list[dict]) -> dict[str, float]:
    columns = {name: [as_number(row[name]) for row in rows if name in row] for name in dict.fromkeys(chain(*rows))}
    return {name: sum(column) / len(column) for name, column in columns.items()}


def show_progress(first: dict[str, Any], row: dict[str, Any], total: int) -> None:
    speed = (row["step"] - first["step"]) / max(row["seconds"] - first["seconds"], 1e-3)
    left = max(total - row["step"], 0)
    text = f"[{'#' * (12 - 12 * left // total):.<12}] step {row['step']:>9,}"
    text += f"  return {row.get('episode_return', math.nan):8.2f}  {speed:6.0f} steps/s  {left / speed:5.0f} s left"
    print(text, end="\r" if left and sys.stdout.isatty() else "\n", flush=True)


def draw_curve(rows: list[dict[str, Any]], names: list[str], title: str) -> bytes:
    """The returns, large, and a grid of the other columns beside them, as a PNG."""
    from matplotlib.figure import Figure  # not pyplot: no window, and the caller's backend stays as it is

    height = max(math.ceil((len(names) - 1) / 4), 2)
    width = 2 + math.ceil((len(names) - 1) / height)
    figure = Figure((2.4 * width, 0.6 + 1.9 * height))
    grid = figure.add_gridspec(height, width, left=0.06, right=0.98, top=0.86, wspace=0.4, hspace=0.45)
    for i, name in enumerate(names, -1):  # -1 is the large panel
        axes = figure.add_subplot(grid[:2, :2] if i < 0 else grid[i % height, 2 + i // height])
        axes.plot(*zip(*[(row["step"] / 1000, row[name]) for row in rows if name in row]), ".-", markersize=2)
        axes.set_title(name.replace("_", " "), fontsize=10, parse_math=False)
        axes.grid(alpha=0.3)
        if name == "explained_variance":  # it has no floor, and one dip would flatten the rest
            axes.set_ylim(-1, 1.1)
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("thousands of env steps", fontsize=10)
    figure.savefig(image := io.BytesIO(), dpi=90)
    return image.getvalue()


def play(policy: Policy, env: gym.Env, seed: int, keys: Any, max_steps: int = 100_000, sampled: bool = False) -> dict:
    """The score of one episode, with these keys of its last info. It is cut after max_steps."""
    player = Player(env, policy.spaces, keys)
    with own_generators([seed], policy.device), env_failures():
        observation = player.reset(seed)[None]
        policy.reset()
        for _ in range(max_steps):
            _, episode = player.step(policy.spaces.decode(policy.act(observation, not sampled))[0])
            if episode:
                return episode
            observation = player.row["observation"].copy()
        return player.score({}) | {"cut": True}


def evaluate(policy: Policy, env: gym.Env, episodes: int = 10, seed: int = 0, **how: Any) -> list[float]:
    """The policy's return in each of some episodes of an env, which stays open. `how` is max_steps or sampled."""
    return [play(policy, env, each, (), **how)["episode_return"] for each in make_seeds([seed], episodes)]


def score(policy: Policy, config: Config, stream: int = 0) -> dict[str, Any]:
    """The content of eval.json, from a fresh env and new seeds. Stream 0 is printed, and stream 1 chooses best/."""
    episodes = []
    cut = 0
    with open_envs(config, [config.num_envs], **config.eval_env_kwargs) as (env,):
        max_steps = sys.maxsize if wrappers_of(env, gym.wrappers.TimeLimit) else config.eval_max_steps
        for seed in make_seeds([config.seed, 0, stream], config.eval_episodes):
            episodes.append(play(policy, env, seed, config.track_info, max_steps, config.eval_sampled))
            cut += "cut" in episodes[-1]
            if cut * config.eval_max_steps >= 100_000:  # an env that never ends must not take all day
                break
    returns = np.array([episode["episode_return"] for episode in episodes])
    info = {f"info_{key}": averages(episodes).get(f"info_{key}") for key in config.track_info}
    if stream == 0:
        text = f"evaluation: mean return {returns.mean():.2f} +- {returns.std():.2f} over {len(returns)} episodes"
        text += f", {cut} of them cut at --eval-max-steps" if cut else ""
        print(text, *(f"| {name} {value}" for name, value in info.items()))
    result = {"mean_return": returns.mean(), "std_return": returns.std(), "episodes": len(returns), "cut": cut}
    result |= {"policy": "sampled" if config.eval_sampled else "deterministic", "env": settings(config)["env"]}
    return plain(result | {"env_kwargs": config.env_kwargs | config.eval_env_kwargs} | info)


# ---- Saved runs ----

FORMAT = 2
# The settings that a resumed run may change. The others decide what its saved state means.
CHANGEABLE = {"env", "env_kwargs", "total_timesteps", "num_envs", "cuda", "device", "num_workers", "threads", "compile"}
CHANGEABLE |= {"run_dir", "resume", "check_actor", "log_interval", "track_info", "save_seconds", "max_buffer_gb"}
CHANGEABLE |= {"eval_episodes", "eval_max_steps", "eval_interval", "eval_sampled", "eval_env_kwargs", "tensorboard"}


def plain(value: Any) -> Any:
    """Only CPU tensors and plain values: what torch.load(weights_only=True) opens on any machine."""
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, np.ndarray):
        return {"numpy array": torch.from_numpy(value.copy())}
    if isinstance(value, Tensor | np.generic):
        return value.detach().cpu() if isinstance(value, Tensor) else plain(value.item())
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Path | torch.device):
        return str(value)
    raise UsageError(f"a {type(value).__name__} cannot be saved. If the env needs it, build it in the env's function")


def revive(value: Any) -> Any:
    """Undo what plain() did to NumPy arrays."""
    if isinstance(value, dict):
        return value["numpy array"].numpy() if "numpy array" in value else dict(map(revive, value.items()))
    return type(value)(map(revive, value)) if isinstance(value, list | tuple) else value


def write(path: Path, content: Any) -> None:
    """Write a file under another name and then rename it, so that a crash leaves the old one whole."""
    path.parent.mkdir(parents=True, exist_ok=True)  # again, if it was renamed or deleted meanwhile
    unfinished = path.with_name(path.name + ".tmp")
    try:
        with unfinished.open("wb") as file:
            if path.suffix == ".pt" and isinstance(content, dict):
                torch.save(content, file)
            else:
                file.write(json.dumps(content, indent=2).encode() if isinstance(content, dict) else content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except RuntimeError as error:  # torch.save hides a full disk or a Ctrl-C behind an error of its own
        raise error.__context__ or error from None
    finally:
        unfinished.unlink(missing_ok=True)


def read(path: Path, device: str = "cpu", to_train: bool = False) -> dict[str, Any]:
    """Read a .pt file without running any of it. On the device "meta", its tensors are skipped."""
    upgrade = f'python docs/examples/upgrade.py "{path.parent}"'
    try:
        saved = torch.load(path.expanduser(), device, weights_only=True)
        script, version, config = saved["script"], saved["format"], saved["config"]
    except Exception as error:
        rescue = f". If an earlier version saved it, run: {upgrade}" if "numpy" in str(error) else ""
        raise UsageError(f"{path} is missing or damaged ({type(error).__name__}){rescue}") from None
    if script != SCRIPT or version > FORMAT:
        raise UsageError(f"{path} was saved by {script}.py in format {version}: open it with that script")
    if version < FORMAT and (to_train or config.get("observe", "legacy") == "legacy"):
        raise UsageError(f"an earlier version saved {path}. First run: {upgrade}")
    return saved


def restore(path: Path, parts: dict[str, Any], config: Config, policy: Policy | None = None) -> dict[str, Any]:
    """Give each part its saved state. Given the policy, refuse weights that would mean something else to it."""
    saved = read(path, to_train="agent" in parts)
    if policy:
        policy.spaces.check(saved)
    try:
        for name, part in parts.items():
            part.load_state_dict(revive(saved[name]))
    except (KeyError, RuntimeError, ValueError) as error:
        others = {flag(name): value for name, value in saved["config"].items() if getattr(config, name, 0) != value}
        raise UsageError(f"{path} needs the env, the code and the settings that made it, {others}: {error}") from None
    if policy and config.check_actor and "trace" in saved:
        observations, (*_, actions) = saved["trace"]  # the last release saved each layer's output before the actions
        tolerance = 0.01 * actions.abs().max() + 1e-6 if actions.is_floating_point() else 0  # devices round apart
        if ((probe(policy, observations.numpy()) - actions).abs() > tolerance).float().mean() > 0.1:
            raise UsageError("this Actor computes something else from the saved weights. --no-check-actor overrules")
    return saved


def spare(policy: Policy) -> Policy:
    """A policy that can be played without disturbing what the actor remembers of the episodes in progress."""
    return copy.deepcopy(policy) if policy.remembers else policy


def probe(policy: Policy, observations: np.ndarray) -> Tensor:
    """The actions for a few observations. The same weights under another forward pass are another policy."""
    policy = spare(policy)
    policy.actor.eval()  # Ctrl-C may have cut an update short
    policy.reset(np.ones(len(observations), bool))
    with own_generators([0], policy.device):
        policy.act(observations, deterministic=True)  # a memory shows only at the second step
        return torch.from_numpy(policy.act(observations, deterministic=True))


def describe_code(env: Any) -> dict[str, Any]:
    """For config.json: the program, and a digest of this file, your other modules, and what an env function holds."""
    files = {str(vars(module).get("__file__")) for module in list(sys.modules.values()) if inspect.ismodule(module)}
    foreign = re.compile(rf"-packages|torchinductor|^{re.escape(os.path.dirname(os.__file__))}")
    own = {file for file in files if file.endswith(".py") and not foreign.search(file)} | {__file__}
    held = (inspect.getclosurevars(env)[:2], env.__defaults__) if inspect.isfunction(env) else callable(env) and env
    texts = sorted({Path(file).read_bytes() for file in own if os.path.isfile(file)})
    digest = zlib.crc32(b"".join(texts) + re.sub(r"0x\w+", "", ascii(held)).encode())
    versions = {module.__name__: str(module.__version__) for module in (torch, gym, np)}
    return {"file": Path(sys.argv[0]).name, "code": [f"{digest:08x}"], "versions": versions | {"python": sys.version}}


def load_config(run_dir: str | Path, /, kind: type[Config] = Config, resume: bool = True, **changes: Any) -> Config:
    """A saved run's settings, with changes. train(load_config(folder, total_timesteps=...)) continues the run."""
    saved = read(Path(run_dir, "checkpoint.pt" if resume else "policy.pt"), "meta", resume)["config"]
    if resume and (unknown := saved.keys() - kind.__dataclass_fields__):
        raise UsageError(f"{run_dir} has a setting {flag(min(unknown))}: resume it with the variant that saved it")
    if ":" in saved["env"] and not changes.get("env"):
        raise UsageError(f"a run never imports code by itself. Pass its env again, as in --env {saved['env']}")
    known = {name: value for name, value in saved.items() if name in kind.__dataclass_fields__}
    known |= {"run_dir": None, "resume": run_dir if resume else None, "check_actor": True}
    if not resume or "cuda" in changes:
        known |= {"cuda": False, "device": None}
    changes |= {name: saved.get(name, {}) | changes.get(name, {}) for name in ("env_kwargs", "eval_env_kwargs")}
    return kind(**known | changes | {"env": changes.get("env") or saved["env"]})


def load(run_dir: str | Path, env: Any = None, device: Any = "cpu", actor: Any = None, **changes: Any) -> Policy:
    """A saved policy. Pass its env again unless that is a registered id, and a variant's `actor` or `kind`."""
    config = load_config(run_dir, resume=False, env=env, **changes)
    spaces = Spaces(env, config.observe) if isinstance(env, gym.Env) else read_spaces(config)
    device = pick_device(device)
    with torch.random.fork_rng([]):  # keep the caller's random stream
        actor = (actor or getattr(config, "actor_class", Actor))(spaces, config).to(device)
    policy = Policy(actor, spaces, device, config)
    restore(Path(run_dir, "policy.pt"), {"actor": actor, "normalizer": policy.normalizer}, config, policy)
    policy.reset()
    return policy


# ---- Settings, errors and the command line ----

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]
LIMITS = dict(num_envs=100_000, num_workers=1024, threads=1024, hidden=16_384, num_steps=10**7, batch_size=10**7)
LIMITS |= dict(num_critics=1024, n_step=10_000, updates_per_step=10_000, update_epochs=10_000, eval_episodes=10**7)
Count = Annotated[int, "a whole number, 1 or more", lambda x: x >= 1]
Whole = Annotated[int, "a whole number, 0 or more", lambda x: 0 <= x < 2**62]
Positive = Annotated[float, "a number above 0", lambda x: 0 < x < 1e30]
NonNegative = Annotated[float, "a number, 0 or more", lambda x: 0 <= x < math.inf]
Fraction = Annotated[float, "a number from 0 to 1", lambda x: 0 <= x <= 1]
Reading = Annotated[str, "auto, vector or image", lambda x: x in ("auto", "vector", "image")]


class UsageError(ValueError):
    """The run cannot start as asked."""


class TrainingError(RuntimeError):
    """An env or the learning failed."""


class Diverged(TrainingError):
    """The numbers are no longer finite, so they must not be saved."""


class EndedEarly(BaseException):
    """Carries on_report's wish to stop out of the training loop, to open_run."""


def check_shapes(**tensors: Tensor) -> None:
    """Broadcasting would turn a [batch, 1] beside a [batch] into [batch, batch], and learn nonsense in silence."""
    shapes = [tensor.shape for tensor in tensors.values()]
    if shapes[1:] != shapes[:-1]:
        raise ValueError(f"these must have one shape: {dict(zip(tensors, map(list, shapes)))}")


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def convert(name: str, hint: Any, value: Any) -> Any:
    """Give a setting the type that its annotation names, or say what it should have been."""
    if type(None) in get_args(hint):
        if isinstance(value, str) and not value:
            raise UsageError(f"{flag(name)} is empty")
        return None if value is None else convert(name, get_args(hint)[0], value)
    if get_origin(hint) is tuple:
        return tuple(convert(name, get_args(hint)[0], item) for item in np.atleast_1d(value).tolist())
    if get_origin(hint) is not Annotated and hint not in (bool, int, float):
        return value
    kind, expected, allowed = get_args(hint) or (hint, f"of type {hint.__name__}", math.isfinite)
    with suppress(TypeError, ValueError, OverflowError):
        typed = value if kind is str or isinstance(value, int) else float(value)  # so that 1e6 can be a count
        if name in LIMITS and typed > LIMITS[name]:
            expected = f"{LIMITS[name]:,} at most"
        elif kind(typed) == typed and allowed(typed):
            return kind(typed)
    raise UsageError(f"{flag(name)} must be {expected}, not {value}")


def settings(config: Config) -> dict[str, Any]:
    """Check and convert the settings in place. Return them as plain values, to be saved and compared."""
    hints = get_type_hints(type(config), include_extras=True)
    values = {name: convert(name, hint, getattr(config, name)) for name, hint in hints.items()}
    vars(config).update(values)
    if config.eval_interval and not config.eval_episodes:
        raise UsageError("--eval-interval needs --eval-episodes of 1 or more")
    if callable(config.env):
        values["env"] = f"python:{getattr(config.env, '__name__', 'env')}"
    if '"numpy array"' in json.dumps(plain(values), default=str):  # the mark that plain() gives an array
        raise UsageError("config.json cannot hold an array, so give a list")
    return plain(values)


def key_value(text: str) -> tuple[str, Any]:
    """One of --env-kwargs: the value is JSON, or a Python literal, or else a string."""
    key, value = (part.strip() for part in text.split("=", 1))
    if re.fullmatch(r"\d+(\.\d+)?e\d", value) and float(value).is_integer():  # so that 1e3 can be a count
        return key, int(float(value))
    with suppress(ValueError):
        return key, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    if re.search(r"[,; ]\s*\w+=|[,;]$|^[-\d.]+,\d+$", value):  # a second pair, a comma at the end, or a decimal comma
        raise argparse.ArgumentTypeError(f"{text!r}: write pairs and numbers without commas, and a list in brackets")
    with suppress(ValueError, SyntaxError):
        return key, ast.literal_eval(value)
    return key, value


def parse_flags(argv: Sequence[str], kind: type[Config]) -> dict[str, Any]:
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
        names = ["--env", "--env-id"] if name == "env" else [flag(name)]
        text = f"{comments.get(name, '')} (default: {default})".replace("%", "%%")
        parser.add_argument(*names, help=text, **options.get(type(default), {"metavar": "X"}))
    parser.add_argument("--paper", action="store_true", help="take the paper's settings; flags beside it still win")
    parser.add_argument("--eval", metavar="DIR", help="evaluate the run in this folder, without training")
    words = [re.sub(r"^(?=-\.?\d)", " ", word) for word in argv]  # argparse would take a bare -5e-1 for a flag
    flags = vars(parser.parse_args(words))
    flags = paper(**flags) if flags.pop("paper", False) else flags
    return flags | {name: dict(flags.get(name, ())) for name in ("env_kwargs", "eval_env_kwargs")}


def evaluate_folder(folder: Path, flags: dict[str, Any], **variant: Any) -> None:
    """--eval. The result is written only if the policy has none yet, and was measured on its own env."""
    for name in flags.keys() - CHANGEABLE - {"seed"}:
        raise UsageError(f"{flag(name)} does not go with --eval")
    flags["eval_env_kwargs"] = flags["env_kwargs"] | flags["eval_env_kwargs"]  # what is given beats what was saved
    config = load_config(folder, variant["kind"], resume=False, **flags)
    convert("eval_episodes", Count, settings(config)["eval_episodes"])
    result = score(load(folder, **flags | variant | {"device": pick_device(config.device, config.cuda)}), config)
    saved = read(folder / "policy.pt", "meta")
    own = saved["config"]["env"], saved["config"]["env_kwargs"] | saved["config"].get("eval_env_kwargs", {})
    if (result["env"], result["env_kwargs"]) == own and not (folder / "eval.json").exists():
        write(folder / "eval.json", result | {"step": saved["step"]})


def main(argv: Any = None, kind: type[Config] = Config, trainer: Callable = train, actor: Any = None) -> None:
    """The command line. A variant passes its own Config class, train function or class of actor."""
    flags = parse_flags(sys.argv[1:] if argv is None else argv, kind)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows code page may lack the letters of a path
    try:
        if "eval" in flags:
            return evaluate_folder(Path(flags.pop("eval")).expanduser(), flags, kind=kind, actor=actor)
        config = load_config(flags.pop("resume"), kind, **flags) if "resume" in flags else kind(**flags)
        if actor:
            vars(config)["actor_class"] = actor
        trainer(config)
    except KeyboardInterrupt as stop:
        sys.exit(128 + (stop.args[0] if stop.args else signal.SIGINT))
    except (UsageError, ImportError, MemoryError, OSError, RuntimeError) as error:
        known = isinstance(error, TrainingError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
        if isinstance(error, RuntimeError) and not known:
            raise
        print(f"{SCRIPT}: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, TrainingError | OSError) else 2)


if __name__ == "__main__":  # each worker imports this file again, and must not start training too
    main()
