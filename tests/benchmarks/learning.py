"""Final returns of each suite's commands, over several seeds. Finished runs are cached in runs/benchmarks.

    python tests/benchmarks/learning.py SUITE [--only TEXT] [--seeds 1 2 3] [--flags "--num-workers 0"]

Every result is that of the final policy: there is no selection of seeds or checkpoints.
"""

import argparse
import csv
import itertools
import json
import os
import statistics
import subprocess
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from common import ROOT


class Suite(NamedTuple):
    seeds: list[int]  # no default hyperparameter was tuned on these
    commands: list[str]


CARTPOLE_REWARD_THRESHOLD = 475
CLASSIC_CONTROL_ENVS = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1")
MUJOCO_ENVS = ("Hopper-v5", "Walker2d-v5", "HalfCheetah-v5", "Ant-v5", "Humanoid-v5")
SAC_COMMAND = "sac.py --env {env} --total-timesteps 1e5 --eval-episodes 20 --compile --threads 1"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
SUITES = {
    "defaults": Suite(
        seeds=[61, 62, 63],
        commands=[
            *(f"ppo.py --env {env}" for env in CLASSIC_CONTROL_ENVS),
            *(f"a2c_multiprocess.py --env {env}" for env in CLASSIC_CONTROL_ENVS),
            "dqn.py --env CartPole-v1",
            "dqn.py --env Acrobot-v1",
            "sac.py --env Pendulum-v1",
            "ddpg.py --env Pendulum-v1",
            "ddpg.py --env Pendulum-v1 --td3",
        ],
    ),
    "stability": Suite(
        seeds=[61, 62, 63],
        commands=[
            "ppo.py --env CartPole-v1 --num-envs 32",
            "a2c_multiprocess.py --env CartPole-v1",
            f"{TORCHRUN} a2c_multiprocess.py --env CartPole-v1",
        ],
    ),
    "discrete": Suite(
        seeds=[61, 62],
        commands=[
            "dqn.py --env FrozenLake-v1 --eval-episodes 1000",
            "dqn.py --env CliffWalking-v1 --eval-episodes 1",
            "dqn.py --env Taxi-v4 --eval-episodes 100",
            "dqn.py --env tests/benchmarks/suite.py:make_breakout --total-timesteps 3e5",
        ],
    ),
    "normalization": Suite(
        seeds=[61, 62, 63],
        commands=[
            "ppo.py --env tests/envs/fault_envs.py:RareSignal --total-timesteps 4e4",
            "ppo.py --env tests/envs/reported_envs.py:RangeFinder --total-timesteps 2e4 --eval-episodes 1000",
            "dqn.py --env Taxi-v4 --total-timesteps 6e4",
            "ppo.py --env Ant-v5 --total-timesteps 1e5 --eval-episodes 10",
        ],
    ),
    "sensitive": Suite(
        seeds=[61, 62, 63],
        commands=[
            "ppo.py --env Swimmer-v5 --eval-episodes 10",
            "sac.py --env Pendulum-v1 --total-timesteps 4500 --eval-episodes 30",
            "a2c_multiprocess.py --env FrozenLake-v1 --total-timesteps 2.4e5 --eval-episodes 300",
        ],
    ),
    "batched": Suite(
        seeds=[61, 62],
        commands=[
            f"{script} --env tests/envs/vector_envs.py:TorchTracking --num-envs 1024 --threads 1"
            for script in ("ppo.py", "sac.py --compile", "ddpg.py --td3 --compile")
        ],
    ),
    "ant": Suite(
        seeds=[61, 62, 63],
        commands=["sac.py --env Ant-v5 --total-timesteps 3e4 --eval-episodes 10 --compile --threads 1"],
    ),
    "lander": Suite(
        seeds=[61, 62, 63, 64, 65, 66],
        commands=[SAC_COMMAND.format(env="LunarLanderContinuous-v3")],
    ),
    "mujoco": Suite(
        seeds=[63],
        commands=[SAC_COMMAND.format(env=env) for env in MUJOCO_ENVS],
    ),
    "examples": Suite(
        seeds=[61],
        commands=[
            "docs/examples/masked_ppo.py --env Taxi-v4",
            "docs/examples/recurrent_ppo.py --env docs/examples/recurrent_ppo.py:blind_cartpole",
            "docs/examples/multi_input_ppo.py --env docs/examples/multi_input_ppo.py:Signpost",
            "docs/examples/her_sac.py --env docs/examples/her_sac.py:Reach --total-timesteps 5000",
            "docs/examples/demonstrations_sac.py --env MountainCarContinuous-v0",
            "docs/examples/rnd_ppo.py --env MountainCarContinuous-v0",
            "docs/examples/primal_dual_ddpg.py --env docs/examples/primal_dual_ddpg.py:Cruise --total-timesteps 10000",
        ],
    ),
}


def get_run_dir(command, seed):
    arguments = [Path(argument).name.removeprefix("--") for argument in command.split()]
    name = "_".join(arguments).replace(":", "_")
    checksum = zlib.crc32(command.encode())  # a long command would exceed the limit on file names
    return ROOT / "runs" / "benchmarks" / f"{name[:80]}-{checksum:08x}-{seed}"


def read_min_return_after(threshold, run_dir):
    """The lowest training return after the first that reached `threshold`, or None if none did."""
    with (run_dir / "metrics.csv").open(encoding="utf-8") as file:
        cells = [row["episode_return"] for row in csv.DictReader(file)]
    returns = [float(cell) for cell in cells if cell]
    return min(itertools.dropwhile(lambda value: value < threshold, returns), default=None)


def train_if_needed(command, seed, extra_flags):
    """Start or resume the run unless it has finished, and return the content of its eval.json."""
    run_dir = get_run_dir(command, seed)
    if not (run_dir / "eval.json").exists():
        directory_flag = "--resume" if (run_dir / "checkpoint.pt").exists() else "--run-dir"
        argv = [sys.executable, *command.split(), *extra_flags.split()]
        argv += ["--seed", str(seed), directory_flag, run_dir]
        python_path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"PYTHONPATH": python_path}
        subprocess.run(argv, cwd=ROOT, env=environment, check=True, stdout=subprocess.DEVNULL)
    return json.loads((run_dir / "eval.json").read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--only", default="", help="run only the commands that contain this text")
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--flags", default="", help="extra flags for each command")
    options = parser.parse_args()
    suite = SUITES[options.suite]
    seeds = options.seeds or suite.seeds
    commands = [command for command in suite.commands if options.only in command]
    for command in commands:
        evaluations = [train_if_needed(command, seed, options.flags) for seed in seeds]
        returns = [evaluation["mean_return"] for evaluation in evaluations]
        per_seed = " ".join(f"{value:.4g}" for value in returns)
        print(f"{command} | mean {statistics.mean(returns):.4g} | per seed {per_seed}", flush=True)
        if options.suite == "stability":
            run_dirs = [get_run_dir(command, seed) for seed in seeds]
            minima = [read_min_return_after(CARTPOLE_REWARD_THRESHOLD, path) for path in run_dirs]
            print(f"  minimum after reaching {CARTPOLE_REWARD_THRESHOLD}", *minima)
        if "her_sac" in command:
            print("  success rate", *(evaluation["info_is_success"] for evaluation in evaluations))


if __name__ == "__main__":
    main()
