"""rsl_rl, the trainer of Isaac Lab and mjlab, on a batched torch simulator."""

import copy
import importlib
import os
import pkgutil

from tensordict import TensorDict


class RslRlEnv:
    """The part of rsl_rl's VecEnv interface that its runner uses."""

    def __init__(self, simulator):
        self.simulator = simulator
        self.num_envs = simulator.num_envs
        self.num_actions = simulator.single_action_space.shape[0]
        self.device = simulator.device
        self.cfg = {}
        self.observation, _ = simulator.reset(seed=1)

    def get_observations(self):
        return TensorDict({"policy": self.observation}, batch_size=[self.num_envs])

    def step(self, actions):
        self.observation, reward, terminated, truncated, _ = self.simulator.step(actions)
        return self.get_observations(), reward, terminated | truncated, {"time_outs": truncated}


def train_rsl_rl(workload, device, on_step):
    """Train without logging or saving, and call on_step(step) after each iteration."""
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # rsl_rl imports GitPython, which otherwise requires git
    runner_class = importlib.import_module("rsl_rl.runners").OnPolicyRunner
    env = RslRlEnv(pkgutil.resolve_name(workload.env)(workload.num_envs, device=device))
    runner = runner_class(env, copy.deepcopy(workload.peer_kwargs), log_dir=None, device=device)
    batch_size = workload.num_envs * workload.peer_kwargs["num_steps_per_env"]
    runner.iteration_callbacks.append(lambda _, iteration, *metrics: on_step((iteration + 1) * batch_size))
    runner.learn(1_000_000)
