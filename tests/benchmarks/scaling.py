"""Steps per second and memory use, by env type and by the number of envs, workers and threads.

    python tests/benchmarks/scaling.py [envs] [images] [slow] [pong] [crowded] [--repeats 3]
    python tests/benchmarks/scaling.py memory SCRIPT [FLAGS]

The second form tracks memory over a long run. Both need Linux, since they read /proc.
"""

import argparse
import dataclasses
import importlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from common import ROOT, print_result, read_steps_per_second, run_in_subprocess


class ConstantFrameEnv(gym.Env):
    """Always returns the same observation of the given shape. A step sleeps for `step_seconds`."""

    def __init__(self, shape=(4,), step_seconds=0.0):
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gym.spaces.Discrete(2)
        self.frame = self.observation_space.sample()
        self.step_seconds = step_seconds

    def reset(self, *, seed=None, options=None):
        return self.frame, {}

    def step(self, action):
        time.sleep(self.step_seconds)
        return self.frame, float(action), False, False, {}


class Case(NamedTuple):
    script: str
    log_interval: int  # a run has two intervals: the warm-up, and the timed one
    common_flags: str
    flags: str  # what distinguishes the case within its group


IMAGE_FLAGS = f"--env {__file__}:ConstantFrameEnv --env-kwargs shape=[4,84,84]"
IMAGE_FLAGS += " --num-envs 8 --num-steps 32 --update-epochs 3 --num-minibatches 2"
SLOW_FLAGS = f"--env {__file__}:ConstantFrameEnv --env-kwargs step_seconds=0.005"
SLOW_FLAGS += " --num-envs 16 --num-steps 32 --num-minibatches 2"
PONG_FLAGS = f"--env {ROOT}/docs/examples/pixels.py:atari --num-envs 8"
GROUPS = {
    "envs": [
        Case("ppo", max(128 * num_envs, 2048), "--num-steps 128", f"--num-envs {num_envs} --num-workers {num_workers}")
        for num_envs in (1, 16, 256)
        for num_workers in range(min(num_envs, 2) + 1)
    ],
    "images": [
        Case("ppo", 256, IMAGE_FLAGS, "--num-workers 0"),
        Case("ppo", 256, IMAGE_FLAGS, "--num-workers 1"),
        Case("ppo", 256, IMAGE_FLAGS, "--num-workers 2"),
        Case("ppo", 256, IMAGE_FLAGS, "--num-workers 1 --threads 1"),
    ],
    # CPU oversubscription: two concurrent runs, each with the default thread count.
    "crowded": [Case("ppo", 1024, IMAGE_FLAGS, "")],
    "slow": [
        Case("ppo", 512, SLOW_FLAGS, "--num-workers 1"),
        Case("ppo", 512, SLOW_FLAGS, "--num-workers 8"),
    ],
    "pong": [
        Case("ppo", 1024, PONG_FLAGS, "--update-epochs 3 --num-minibatches 4"),
        Case("dqn", 1024, PONG_FLAGS, "--batch-size 32 --updates-per-step 0.25"),
    ],
}


def read_memory_megabytes():
    """The proportional set size (PSS) of this process and its workers: a shared page counts once."""
    pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
    kilobytes = 0
    for pid in pids:
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text(encoding="ascii")
        kilobytes += int(re.search(r"Pss: +(\d+)", rollup)[1])
    return kilobytes / 1000


def train_with_run_class(script, custom_run_class, run_dir, flags):
    @dataclasses.dataclass(kw_only=True)
    class Config(script.Config):
        run_class = custom_run_class

    script.main(["--run-dir", run_dir, "--eval-episodes", "0", *flags], kind=Config)


def measure_case(script_name, log_interval, flags):
    """Return the steps per second after the warm-up, and the peak megabytes over the saves."""
    script = importlib.import_module(script_name)

    class MemorySamplingRun(script.Run):
        memory_samples = []

        def save(self, include_weights=True):
            self.memory_samples.append(read_memory_megabytes())
            super().save(include_weights)

    flags += f" --log-interval {log_interval} --total-timesteps {2 * log_interval}"
    with tempfile.TemporaryDirectory() as run_dir:
        train_with_run_class(script, MemorySamplingRun, run_dir, flags.split())
        speed = read_steps_per_second(run_dir, warm_up_steps=log_interval)
    return speed, max(MemorySamplingRun.memory_samples)


def print_memory_growth(script_name, flags):
    """Print the megabytes in use after each tenth of a run of ten times the default length."""
    script = importlib.import_module(script_name)
    sample_interval = script.Config.total_timesteps

    class MemorySamplingRun(script.Run):
        memory_samples = {}  # by interval index

        def advance(self, step_count, metrics):
            super().advance(step_count, metrics)
            interval_index = self.step // sample_interval
            if interval_index not in self.memory_samples:
                self.save()
                self.memory_samples[interval_index] = round(read_memory_megabytes())

    flags = ["--total-timesteps", str(10 * sample_interval), *flags]
    with tempfile.TemporaryDirectory() as run_dir:
        train_with_run_class(script, MemorySamplingRun, run_dir, flags)
    print(f"{script_name} memory in MB:", list(MemorySamplingRun.memory_samples.values()))


def print_case(group, case, repeat_count):
    concurrent_runs = 2 if group == "crowded" else 1
    arguments = (__file__, case.script, case.log_interval, f"{case.common_flags} {case.flags}")
    with ThreadPoolExecutor(concurrent_runs) as pool:
        run_count = concurrent_runs * repeat_count
        futures = [pool.submit(run_in_subprocess, *arguments) for _ in range(run_count)]
    speeds, memory_sizes = zip(*(future.result() for future in futures))
    speed = statistics.median(speeds)
    megabytes = statistics.median(memory_sizes)
    print(f"{group} {case.script} {speed:,.0f} steps/s {megabytes:.0f} MB  {case.flags}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=["envs", "images", "slow"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for group in options.groups:
        for case in GROUPS[group]:
            print_case(group, case, options.repeats)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["memory", script_name, *flags]:
            print_memory_growth(script_name, flags)
        case ["--child", script_name, log_interval, flags]:
            print_result(measure_case(script_name, int(log_interval), flags))
        case _:
            main()
