"""Shared by the benchmarks: import paths, synthetic envs, peer models, and results from subprocesses."""

import csv
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
from gymnasium.spaces import Box, Dict, Discrete

ROOT = Path(__file__).resolve().parents[2]
IMPORT_PATHS = [str(ROOT / name) for name in ("", "docs/examples", "tests/tools", "tests/envs")]
# A worker inherits sys.path, in which a baseline checkout must stay first.
sys.path[:0] = [path for path in IMPORT_PATHS if path not in sys.path]
RESULT_PREFIX = "RESULT "


class SyntheticEnv(gym.Env):
    """Returns precomputed observations. A step costs only `step_seconds` of sleep."""

    def __init__(self, observation_space, action_space, step_seconds=0.0, render_mode=None):
        self.observation_space = observation_space
        self.action_space = action_space
        self.step_seconds = step_seconds
        observation_space.seed(0)
        self.observations = [observation_space.sample() for _ in range(16)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observations[0], {}

    def step(self, action):
        if self.step_seconds:
            time.sleep(self.step_seconds)
        return self.observations[self.np_random.integers(16)], self.np_random.random(), False, False, {}


IMAGE_SPACE = Box(0, 255, (4, 84, 84), "uint8")
DICT_SPACE = Dict(joints=Box(-1, 1, (20,)), goal=Box(-1, 1, (3,)), mode=Discrete(6))
LARGE_DICT_SPACE = Dict({f"{key}_{i}": space for key, space in DICT_SPACE.items() for i in range(10)})
SYNTHETIC_ENVS = {
    "LargeImage-v0": dict(observation_space=Box(0, 255, (4, 266, 266), "uint8"), action_space=Discrete(6)),
    "LargeDictObservation-v0": dict(observation_space=LARGE_DICT_SPACE, action_space=Discrete(6)),
    "LargeVector-v0": dict(observation_space=Box(-1, 1, (10_000,)), action_space=Box(-1, 1, (2,))),
    "MediumVector-v0": dict(observation_space=Box(-1, 1, (30,)), action_space=Box(-1, 1, (10,))),
    "ImageDiscrete-v0": dict(observation_space=IMAGE_SPACE, action_space=Discrete(6)),
    "ImageContinuous-v0": dict(observation_space=IMAGE_SPACE, action_space=Box(-1, 1, (2,))),
    "DictObservation-v0": dict(observation_space=DICT_SPACE, action_space=Discrete(6)),
    "SlowStep-v0": dict(observation_space=Box(-1, 1, (8,)), action_space=Discrete(6), step_seconds=0.002),
}
for env_id in SYNTHETIC_ENVS.keys() - gym.registry.keys():
    gym.register(env_id, SyntheticEnv, max_episode_steps=1000, disable_env_checker=True, kwargs=SYNTHETIC_ENVS[env_id])


def run_in_subprocess(file, *arguments):
    """Run `file --child ARGUMENTS`, and return the last value that it passed to print_result()."""
    process = subprocess.run([sys.executable, file, "--child", *map(str, arguments)], capture_output=True, text=True)
    results = [line for line in process.stdout.splitlines() if line.startswith(RESULT_PREFIX)]
    if not results:
        sys.exit(process.stdout + process.stderr)
    return json.loads(results[-1].removeprefix(RESULT_PREFIX))


def print_result(value):
    print(RESULT_PREFIX + json.dumps(value), flush=True)


def read_steps_per_second(run_dir, warm_up_steps):
    """Compute the speed after the warm-up from a run's metrics.csv."""
    with Path(run_dir, "metrics.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if int(row["step"]) >= warm_up_steps]
    first, last = rows[0], rows[-1]
    return (int(last["step"]) - int(first["step"])) / (float(last["seconds"]) - float(first["seconds"]))


def make_peer_model(peer, algorithm, env_id, num_envs, policy="MlpPolicy", device="cpu", subprocesses=False, **kwargs):
    """A Stable-Baselines3 ("sb3") or SBX ("sbx") model, with its envs in this process or one subprocess each."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    library = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[peer])
    vec_env_class = SubprocVecEnv if subprocesses else None
    envs = make_vec_env(env_id, num_envs, seed=kwargs.get("seed"), vec_env_cls=vec_env_class)
    return getattr(library, algorithm)(policy, envs, device=device, **kwargs)
