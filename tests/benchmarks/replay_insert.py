"""The time of one replay.record() plus normalizer.update(), with 4,096 envs of 48 features. Run it on an idle machine.

The mean includes the rare steps that recompute the statistics or end every episode. The median does not.

    python tests/benchmarks/replay_insert.py [--device cpu] [--num-envs 4096] [--steps 1000] [--threads 1]
"""

import argparse
import statistics
import time
from contextlib import closing

import common  # noqa: F401 (sets sys.path)
import torch
from vector_envs import TorchTracking

import sac


def read_synchronized_time(device):
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def measure_durations(num_envs, step_count, device):
    """Run sac.py's loop with random actions and no updates. Return the seconds of each part in each step."""
    config = sac.Config(env=TorchTracking, env_kwargs={"device": str(device)}, num_envs=num_envs)
    sac.validate_config(config)
    durations = {"record": [], "normalizer": [], "both": [], "simulator and adapter": []}
    with closing(sac.BatchedVecEnv(config, range(num_envs))) as envs:
        envs.build([1], device)
        replay = sac.ReplayBuffer(envs.spaces, config).to(device)
        normalizer = sac.Policy(sac.Actor(envs.spaces, config), envs.spaces, device, config).normalizer
        for _ in range(step_count):
            observation = envs.observation
            action = 2 * torch.rand(num_envs, envs.spaces.action_size, device=device) - 1
            start_time = read_synchronized_time(device)
            step = envs.step(action)
            stepped_time = read_synchronized_time(device)
            replay.record(observation, action, step)
            recorded_time = read_synchronized_time(device)
            normalizer.update(observation)
            end_time = read_synchronized_time(device)
            durations["record"].append(recorded_time - stepped_time)
            durations["normalizer"].append(end_time - recorded_time)
            durations["both"].append(end_time - stepped_time)
            durations["simulator and adapter"].append(stepped_time - start_time)
    return durations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--num-envs", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for label, seconds in measure_durations(options.num_envs, options.steps, sac.pick_device(options.device)).items():
        print(
            f"{label}: mean {1e3 * statistics.mean(seconds):.2f} ms, median {1e3 * statistics.median(seconds):.2f} ms"
        )


if __name__ == "__main__":
    main()
