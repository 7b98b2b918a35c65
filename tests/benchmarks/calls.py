"""The latency of single calls, beside Stable-Baselines3 (SB3). Run it on an idle machine.

python tests/benchmarks/calls.py
"""

import contextlib
import io
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import stable_baselines3 as sb3
import torch
from common import ROOT
from stable_baselines3.common.evaluation import evaluate_policy

import ppo
import sac

ENV_ID = "Pendulum-v1"
# The same work as the README's command: ppo.py's defaults, normalization, a save and an evaluation.
SB3_PROGRAM = f"""
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

torch.set_num_threads(1)
model = PPO(
    "MlpPolicy",
    VecNormalize(make_vec_env("{ENV_ID}", 16)),
    learning_rate=lambda progress_remaining: 1e-3 * progress_remaining,
    n_steps=128,
    batch_size=256,
    n_epochs=8,
)
model.learn(200_000)
model.save("model")
evaluate_policy(model, VecNormalize(make_vec_env("{ENV_ID}", 1)), 100)
"""


def time_call(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def compare_latency(label, our_function, sb3_function, repeat_count):
    """Call the two functions alternately, and print the median duration of each."""
    our_durations = []
    sb3_durations = []
    for _ in range(repeat_count):
        our_durations.append(time_call(our_function))
        sb3_durations.append(time_call(sb3_function))
    our_seconds = statistics.median(our_durations)
    sb3_seconds = statistics.median(sb3_durations)
    speedup = sb3_seconds / our_seconds
    text = f"{label}: ours {our_seconds:.3g} s, SB3 {sb3_seconds:.3g} s, {speedup:.2f} times as fast"
    print(text, file=sys.__stdout__, flush=True)  # main() discards sys.stdout


def compare_readme_command(output_directory):
    """Time both programs from launch to exit. They leave runs/ and model.zip in output_directory."""

    def run_python(*arguments):
        command = [sys.executable, *arguments]
        subprocess.run(command, cwd=output_directory, check=True, capture_output=True)

    compare_latency(
        "the README's command",
        partial(run_python, ROOT / "ppo.py", "--env", ENV_ID, "--cuda"),
        partial(run_python, "-c", SB3_PROGRAM),
        repeat_count=3,
    )


def compare_inference(run_dir, model_path):
    load_policy = partial(ppo.load, run_dir)
    load_model = partial(sb3.PPO.load, model_path, device="cpu")
    compare_latency("load", load_policy, load_model, repeat_count=30)

    policy = load_policy()
    model = load_model()
    env = gym.make(ENV_ID)
    observation, _ = env.reset()
    compare_latency(
        "one action",
        partial(policy, observation),
        partial(model.predict, observation, deterministic=True),
        repeat_count=3000,
    )
    for episode_count, repeat_count in (10, 7), (100, 1):
        compare_latency(
            f"evaluate {episode_count} episodes",
            partial(ppo.evaluate, policy, env, episode_count),
            partial(evaluate_policy, model, env, episode_count, warn=False),
            repeat_count,
        )


def fill_replay_buffer(replay):
    """Fill the buffer with zeros. As in one long episode, consecutive rows share an observation."""
    indices = replay.store_observations(replay.observations[: replay.capacity + 1].clone())
    rows = {name: torch.zeros_like(column) for name, column in replay.columns.items()}
    replay.insert(rows | dict(observation_index=indices[:-1], next_observation_index=indices[1:]), oldest_reference=0)


def compare_full_buffer_save(output_directory, env_id):
    model = sb3.SAC("MlpPolicy", gym.make(env_id), policy_kwargs={"net_arch": [128, 128]})
    model.replay_buffer.full = True

    def save_model():
        model.save(output_directory / "sb3_sac")
        model.save_replay_buffer(output_directory / "sb3_replay")

    run_dir = output_directory / env_id
    config = sac.Config(env=env_id, total_timesteps=10**6, run_dir=run_dir, num_workers=0, eval_episodes=0)
    with sac.open_run(config) as run:
        replay = sac.ReplayBuffer(run.envs.spaces, config)
        fill_replay_buffer(replay)
        run.start(sac.Agent(run.envs.spaces, config), replay=replay)
        run.advance(config.log_interval, {})  # with a row of metrics, a save also plots curve.png
        compare_latency(f"a save with a million transitions of {env_id}", run.save, save_model, repeat_count=7)


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        output_directory = Path(directory)
        compare_readme_command(output_directory)
        run_dir = next((output_directory / "runs").iterdir())
        compare_inference(run_dir, output_directory / "model")
        for env_id in ENV_ID, "MediumVector-v0":  # the second has 10 times as many features
            compare_full_buffer_save(output_directory, env_id)


if __name__ == "__main__":
    main()
