"""A script's aggregate score over many tasks, for judging a change to its default hyperparameters.

    python tests/benchmarks/suite.py SCRIPT [--arms "" n_step=1 recency=1] [--seeds 51 52] [--before DIR]

An arm is a list of Config overrides. --before adds the script of the same name in another directory,
such as an earlier version. Returns are normalized, so that a random policy scores 0 and the task's
target return 1. The score is the interquartile mean (IQM) over tasks and seeds. The 95% confidence
interval of a difference is a paired bootstrap over tasks, each with all its seeds.
Results are cached in runs/suite.
"""

import argparse
import importlib
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from common import ROOT, print_result, run_in_subprocess

BOOTSTRAP_SAMPLE_COUNT = 2000
RANDOM_POLICY_EPISODES = 30


class Task(NamedTuple):
    total_timesteps: int
    eval_episodes: int
    target_return: float


CONTINUOUS_TASKS = {
    "Pendulum-v1": Task(8000, 30, -150),
    "Reacher-v5": Task(12_000, 30, -3.75),
    "InvertedDoublePendulum-v5": Task(12_000, 10, 9100),
    "LunarLanderContinuous-v3": Task(40_000, 10, 200),
    "Swimmer-v5": Task(40_000, 10, 360),
    "Hopper-v5": Task(40_000, 10, 2828),
    "Walker2d-v5": Task(40_000, 10, 3914),
    "HalfCheetah-v5": Task(40_000, 10, 9815),
    "Ant-v5": Task(40_000, 10, 3881),
}
DISCRETE_TASKS = {
    "CartPole-v1": Task(30_000, 30, 475),
    "Acrobot-v1": Task(30_000, 30, -100),
    "FrozenLake-v1": Task(50_000, 100, 0.7),
    "Taxi-v4": Task(60_000, 100, 8),
    "LunarLander-v3": Task(60_000, 10, 200),
    "MinAtar/Breakout-v1": Task(60_000, 30, 9),
    "MinAtar/SpaceInvaders-v1": Task(60_000, 30, 50),
}
ON_POLICY_TASKS = {
    env_id: task._replace(total_timesteps=4 * task.total_timesteps + 40_000)
    for env_id, task in (CONTINUOUS_TASKS | DISCRETE_TASKS).items()
}
SUITES = {
    "sac": CONTINUOUS_TASKS,
    "ddpg": CONTINUOUS_TASKS,
    "dqn": DISCRETE_TASKS,
    "ppo": ON_POLICY_TASKS,
    "a2c_multiprocess": ON_POLICY_TASKS,
}


def register_env(env_id):
    if env_id.startswith("MinAtar/") and env_id not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()


def get_env_kwargs(env_id):
    return {"max_episode_steps": 2000} if env_id.startswith("MinAtar/") else {}


def make_env(env_id):
    register_env(env_id)
    return gym.make(env_id, **get_env_kwargs(env_id))


def make_breakout():
    """The --env of a command in learning.py."""
    return make_env("MinAtar/Breakout-v1")


def parse_overrides(arm):
    """Convert "n_step=1 huber=true" to a dict. The values are JSON."""
    pairs = [pair.split("=") for pair in arm.split()]
    return {name: json.loads(value) for name, value in pairs}


def train_and_evaluate(source_directory, script_name, arm, env_id, seed):
    sys.path.insert(0, source_directory)
    script = importlib.import_module(script_name)
    register_env(env_id)
    task = SUITES[script_name][env_id]
    fields = dict(
        env=env_id,
        env_kwargs=get_env_kwargs(env_id),
        seed=seed,
        total_timesteps=task.total_timesteps,
        eval_episodes=task.eval_episodes,
        num_workers=0,
        threads=1,
    )
    fields |= parse_overrides(arm)
    with tempfile.TemporaryDirectory() as run_dir:
        script.train(script.Config(**fields, run_dir=run_dir))
        return json.loads(Path(run_dir, "eval.json").read_bytes())["mean_return"]


def get_final_return(source_directory, script_name, arm, env_id, seed):
    """Read a run's evaluation return from the cache, after training in a subprocess if it is missing."""
    cache_directory = ROOT / "runs/suite" / source_directory.name / script_name / (arm or "defaults")
    cache_path = cache_directory / f"{env_id.replace('/', '-')}-{seed}"
    if not cache_path.exists():
        final_return = run_in_subprocess(__file__, source_directory, script_name, arm, env_id, seed)
        cache_directory.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(str(final_return), "utf-8")
    return float(cache_path.read_text("utf-8"))


def get_arm_returns(source_directory, script_name, arm, seeds):
    """The final returns, [tasks, seeds]."""
    returns = [
        [get_final_return(source_directory, script_name, arm, env_id, seed) for seed in seeds]
        for env_id in SUITES[script_name]
    ]
    return np.array(returns)


def measure_random_return(env_id):
    env = gym.wrappers.RecordEpisodeStatistics(make_env(env_id))
    env.action_space.seed(0)
    for seed in range(RANDOM_POLICY_EPISODES):
        env.reset(seed=seed)
        done = False
        while not done:
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            done = terminated or truncated
    return np.mean(env.return_queue)


def compute_iqm(scores):
    """The mean of the middle half of the scores."""
    repeated_scores = np.sort(scores, axis=None).repeat(4)  # the quartiles are then at integer indices
    return repeated_scores[scores.size : -scores.size].mean()


def compute_difference_interval(scores, baseline_scores):
    """The 95% bootstrap confidence interval of the difference in IQM. Scores are [tasks, seeds]."""
    task_count = len(scores)
    resamples = np.random.default_rng(0).integers(task_count, size=(BOOTSTRAP_SAMPLE_COUNT, task_count))
    differences = [compute_iqm(scores[index]) - compute_iqm(baseline_scores[index]) for index in resamples]
    return np.quantile(differences, [0.025, 0.975])


def format_score(scores, baseline_scores):
    score = compute_iqm(scores)
    difference = score - compute_iqm(baseline_scores)
    low, high = compute_difference_interval(scores, baseline_scores)
    return f"{score:.2f}, difference {difference:+.2f} ({low:+.2f} to {high:+.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", choices=SUITES)
    parser.add_argument("--arms", nargs="+", default=[""], help="the first is the baseline")
    parser.add_argument("--seeds", nargs="+", type=int, default=[51, 52])
    parser.add_argument("--before", type=Path, help="a directory with another version of the script")
    options = parser.parse_args()
    arms = [(ROOT, arm) for arm in options.arms]
    if options.before:
        arms.append((options.before, ""))

    tasks = SUITES[options.script]
    random_returns = np.array([[measure_random_return(env_id)] for env_id in tasks])  # [tasks, 1]
    target_returns = np.array([[task.target_return] for task in tasks.values()])
    baseline_scores = None
    for source_directory, arm in arms:
        returns = get_arm_returns(source_directory, options.script, arm, options.seeds)
        scores = (returns - random_returns) / (target_returns - random_returns)
        if baseline_scores is None:
            baseline_scores = scores
        print(f"{source_directory.name} {arm}: {format_score(scores, baseline_scores)}")
        cells = [f"{env_id} {mean:.4g}" for env_id, mean in zip(tasks, returns.mean(axis=1))]
        print("   ", ", ".join(cells), flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--child", source_directory, script_name, arm, env_id, seed]:
            print_result(train_and_evaluate(source_directory, script_name, arm, env_id, int(seed)))
        case _:
            main()
