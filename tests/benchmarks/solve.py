"""Seconds from process launch to a solved task: our defaults, beside the peers with RL Zoo hyperparameters.

A task is solved when the mean return over 20 episodes reaches -200 on Pendulum or 475 on CartPole.
Evaluation time is excluded. Run it on an idle machine. The whole table takes about an hour.

    python tests/benchmarks/solve.py [SCRIPT:ENV ...] [--who ours sb3 sbx] [--seeds 1 2 3]
"""

import argparse
import dataclasses
import importlib
import math
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from common import make_peer_model, print_result, run_in_subprocess

EVALUATION_EPISODES = 20
REWARD_THRESHOLDS = {"Pendulum-v1": -200, "CartPole-v1": 475}


class Row(NamedTuple):
    eval_interval: int
    peer_algorithm: str
    peer_num_envs: int
    peer_timesteps: int
    peer_kwargs: dict  # from rl-zoo3 2.9.2


def make_linear_schedule(initial_value):
    return lambda progress_remaining: initial_value * progress_remaining


PPO_PENDULUM = dict(n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4)
PPO_CARTPOLE = dict(
    n_steps=32,
    batch_size=256,
    gae_lambda=0.8,
    gamma=0.98,
    n_epochs=20,
    learning_rate=make_linear_schedule(1e-3),
    clip_range=make_linear_schedule(0.2),
)
DQN_CARTPOLE = dict(
    learning_rate=2.3e-3,
    batch_size=64,
    buffer_size=100_000,
    learning_starts=1000,
    train_freq=256,
    target_update_interval=10,
    gradient_steps=128,
    exploration_fraction=0.16,
    exploration_final_eps=0.04,
    policy_kwargs={"net_arch": [256, 256]},
)
DDPG_PENDULUM = dict(
    gamma=0.98,
    buffer_size=200_000,
    learning_starts=10_000,
    policy_kwargs={"net_arch": [400, 300]},
)
ROWS = {
    "ppo:Pendulum-v1": Row(4096, "PPO", 4, 100_000, PPO_PENDULUM),
    "ppo:CartPole-v1": Row(2048, "PPO", 8, 100_000, PPO_CARTPOLE),
    "a2c_multiprocess:CartPole-v1": Row(2048, "A2C", 8, 500_000, {}),
    "dqn:CartPole-v1": Row(1024, "DQN", 1, 50_000, DQN_CARTPOLE),
    "sac:Pendulum-v1": Row(500, "SAC", 1, 20_000, dict(learning_rate=1e-3)),
    "ddpg:Pendulum-v1": Row(500, "DDPG", 1, 20_000, DDPG_PENDULUM),
}


class TaskSolved(Exception):
    """Stops training. Its arguments are the seconds since launch and the step."""


class ThresholdEvaluator:
    """Evaluates every eval_interval steps, and raises TaskSolved at the reward threshold."""

    def __init__(self, env_id, eval_interval, launch_time):
        self.env_id = env_id
        self.eval_interval = eval_interval
        self.launch_time = launch_time
        self.evaluation_seconds = 0.0
        self.interval_index = 0

    def evaluate_if_due(self, step, select_actions):
        if step // self.eval_interval <= self.interval_index:
            return
        self.interval_index = step // self.eval_interval
        start_time = time.time()
        if self.compute_mean_return(select_actions) >= REWARD_THRESHOLDS[self.env_id]:
            raise TaskSolved(start_time - self.launch_time - self.evaluation_seconds, step)
        self.evaluation_seconds += time.time() - start_time

    def compute_mean_return(self, select_actions):
        """Run one episode in each env of a vector env. Every library gets the same seeds."""
        envs = gym.make_vec(self.env_id, EVALUATION_EPISODES, "sync")
        returns = np.zeros(EVALUATION_EPISODES)
        is_running = np.ones(EVALUATION_EPISODES, bool)
        observations, _ = envs.reset(seed=10_000)
        while is_running.any():
            actions = np.array(select_actions(observations))
            observations, rewards, terminated, truncated, _ = envs.step(actions)
            returns += rewards * is_running
            is_running &= ~(terminated | truncated)
        return returns.mean()


def train_ours(script_name, seed, evaluator):
    script = importlib.import_module(script_name)

    class EvaluatedRun(script.Run):
        def advance(self, step_count, metrics):
            super().advance(step_count, metrics)
            evaluator.evaluate_if_due(self.step, self.select_actions)

        def select_actions(self, observations):
            actions = self.policy.act(observations, deterministic=True)
            return self.policy.spaces.decode(script.to_host(actions))

    @dataclasses.dataclass(kw_only=True)
    class Config(script.Config):
        run_class = EvaluatedRun

    with tempfile.TemporaryDirectory() as run_dir:
        script.train(Config(env=evaluator.env_id, seed=seed, run_dir=run_dir, eval_episodes=0))


def train_peer(peer, row, seed, evaluator):
    # Imported here, so that each library's time includes only its own imports.
    import torch
    from stable_baselines3.common.noise import NormalActionNoise

    algorithm = row.peer_algorithm
    torch.set_num_threads(1 if algorithm in ("PPO", "A2C") else 2)  # the faster count in speed.py
    kwargs = row.peer_kwargs | {"seed": seed}
    if algorithm == "DDPG":
        kwargs["action_noise"] = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    if peer == "sbx":  # it has no gSDE
        kwargs = {name: value for name, value in kwargs.items() if "sde" not in name}
    model = make_peer_model(peer, algorithm, evaluator.env_id, row.peer_num_envs, **kwargs)

    def select_actions(observations):
        return model.predict(observations, deterministic=True)[0]

    def on_step(*_):
        # The callback precedes the update that a step triggers, so evaluate one step later.
        evaluator.evaluate_if_due(model.num_timesteps - 1, select_actions)
        return True

    model.learn(row.peer_timesteps, on_step)


def measure_time_to_solve(row_name, library, seed, launch_time):
    """Return the seconds and the step at which the task was solved, or (inf, 0) if it never was."""
    script_name, env_id = row_name.split(":")
    row = ROWS[row_name]
    evaluator = ThresholdEvaluator(env_id, row.eval_interval, launch_time)
    try:
        if library == "ours":
            train_ours(script_name, seed, evaluator)
        else:
            train_peer(library, row, seed, evaluator)
    except TaskSolved as solved:
        return solved.args
    return math.inf, 0


def print_time_to_solve(row_name, library, seeds):
    results = [run_in_subprocess(__file__, row_name, library, seed, time.time()) for seed in seeds]
    median_seconds = statistics.median(seconds for seconds, _ in results)
    per_seed = ", ".join(f"{seconds:.1f} s at step {step}" for seconds, step in results)
    print(f"{row_name} {library}: {median_seconds:.1f} s ({per_seed})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--who", dest="libraries", nargs="+", default=["ours", "sb3", "sbx"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1, 13))
    options = parser.parse_args()
    for row_name in options.rows:
        for library in options.libraries:
            if library == "sbx" and ROWS[row_name].peer_algorithm == "A2C":
                continue  # SBX has no A2C
            print_time_to_solve(row_name, library, options.seeds)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--child", row_name, library, seed, launch_time]:
            print_result(measure_time_to_solve(row_name, library, int(seed), float(launch_time)))
        case _:
            main()
