"""Everything that needs a GPU: the device tests, the speed table, and the README's command from launch to exit.

    python tests/benchmarks/gpu.py [ROW ...] [--device cuda] [--parts tests speed readme]

The peers run on the same card, if they are installed: rsl_rl on the batched row, whose simulator is on the
device too, and Stable-Baselines3 (SB3) on the others.
"""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec

import torch
from common import ROOT
from speed import Arm, measure_arms
from workloads import WORKLOADS

ROW_LABELS = {
    "ppo": "PPO, 64x64",
    "sac": "SAC, 256x256",
    "td3": "TD3, 256x256",
    "dqn": "DQN, 128x128",
    "images": "PPO, 84x84x4 images",
    "batched": "PPO, 4,096 batched envs",
}
ARMS = {  # name: (column header, library, options)
    "cpu": ("CPU", "ours", "--device cpu"),
    "eager": ("`--no-cuda-graphs`", "ours", "--device {device} --no-cuda-graphs"),
    "graphs": ("`--cuda-graphs`", "ours", "--device {device} --cuda-graphs"),
    "compile": ("and `--compile`", "ours", "--device {device} --cuda-graphs --compile"),
    "sb3": ("SB3", "sb3", "1 {device}"),
    "rsl_rl": ("rsl_rl", "rsl_rl", "1 {device}"),
}
PEER_MODULES = {"sb3": "stable_baselines3", "rsl_rl": "rsl_rl"}
PARTS = ("tests", "speed", "readme")


def run_device_tests(device_type):
    selection = ["--simulate-gpu"] if device_type == "sim" else ["-k", f"{device_type} and not simulated"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-o", "addopts="]
    command += ["-n", str(min(os.cpu_count(), 12)), "--dist", "worksteal", *selection]
    return subprocess.run(command, cwd=ROOT).returncode == 0


def get_peer(row):
    return "rsl_rl" if WORKLOADS[row].is_batched else "sb3"


def build_arm(row, arm_name, device):
    _, library, options = ARMS[arm_name]
    # The simulator needs a torch.Generator on its device, which the simulated GPU lacks.
    if WORKLOADS[row].is_batched and library == "ours" and arm_name != "cpu" and device != "sim":
        options += " --env-kwargs device={device}"
    return Arm(row, library, options.format(device=device))


def print_speed_tables(rows, arm_names, device, turn_count):
    """Print one table per peer. All arms warm up in parallel."""
    arms = {
        (row, name): build_arm(row, name, device)
        for row in rows
        for name in arm_names
        if name == get_peer(row) or name not in PEER_MODULES
    }
    results = measure_arms(list(arms.values()), turn_count, parallel_warm_ups=os.cpu_count())
    for peer in dict.fromkeys(map(get_peer, rows)):
        columns = [name for name in arm_names if name == peer or name not in PEER_MODULES]
        print(f"\n| Steps/s (over {ARMS[peer][0]}) |", " | ".join(ARMS[name][0] for name in columns), "|")
        print("|---" * (1 + len(columns)) + "|")
        for row in [row for row in rows if get_peer(row) == peer]:
            speeds = {name: results[arms[row, name]][0] for name in columns}
            cells = [
                f"{speed:,.0f} ({speed / speeds[peer]:.1f})" if peer in speeds and name != peer else f"{speed:,.0f}"
                for name, speed in speeds.items()
            ]
            print("|", " | ".join([ROW_LABELS[row], *cells]), "|", flush=True)


def time_readme_command(device, repeat_count):
    """Alternate between the devices, with a new seed for each repeat."""
    durations = {"cpu": [], device: []}
    for seed in range(1, repeat_count + 1):
        for name, seconds in durations.items():
            command = [sys.executable, ROOT / "ppo.py", "--env", "Pendulum-v1", "--seed", str(seed)]
            command += {"cpu": [], "cuda": ["--cuda", "--cuda-graphs"]}.get(name, ["--device", name])
            with tempfile.TemporaryDirectory() as directory:
                start_time = time.perf_counter()
                output = subprocess.check_output(command, cwd=directory, text=True)
                seconds.append(time.perf_counter() - start_time)
            print(f"{name}, seed {seed}: {seconds[-1]:.1f} s", *output.splitlines()[-3:-1], sep=" | ", flush=True)
    for name, seconds in durations.items():
        print(f"The README's command on {name}: median {statistics.median(seconds):.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROW_LABELS), help=f"any of {', '.join(ROW_LABELS)}")
    parser.add_argument("--device", default="cuda", help="cuda, mps, or sim for the simulated GPU")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), help="the speed table's columns")
    parser.add_argument("--turns", type=int, default=5, help="timed turns of each arm")
    parser.add_argument("--repeats", type=int, default=3, help="runs of the README's command on each device")
    options = parser.parse_args()
    device_type = options.device.partition(":")[0]
    if device_type != "sim" and not (device_type in ("cuda", "mps") and getattr(torch, device_type).is_available()):
        parser.error(f"torch {torch.__version__} finds no {device_type} device")
    if not set(options.rows) <= ROW_LABELS.keys():
        parser.error(f"the rows are {', '.join(ROW_LABELS)}")

    start_time = time.perf_counter()
    device_name = torch.cuda.get_device_name(options.device) if device_type == "cuda" else options.device
    print(f"{device_name}, {os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}")
    tests_failed = "tests" in options.parts and not run_device_tests(device_type)
    if "speed" in options.parts:
        peers = [peer for peer, module in PEER_MODULES.items() if device_type != "sim" and find_spec(module)]
        arm_names = [name for name in options.arms if name in peers or name not in PEER_MODULES]
        print_speed_tables(options.rows, arm_names, options.device, options.turns)
    if "readme" in options.parts:
        time_readme_command(options.device, options.repeats)
    print(f"Finished in {time.perf_counter() - start_time:.0f} s")
    sys.exit("the device tests FAILED" if tests_failed else 0)


if __name__ == "__main__":
    main()
