"""Steps per second on identical work, beside Stable-Baselines3, SBX and rsl_rl. Run it on an idle machine.

A shared machine's speed drifts. So each arm stays alive in its own process, and the arms take short turns while
the others are paused. The result is the median over the turns. The warm-up, from launch to the first turn, is
reported separately.

    python tests/benchmarks/speed.py [ROW ...] [--peers sb3 sbx rsl_rl] [--turns 15] [--flags="" --flags="--compile"]
    python tests/benchmarks/speed.py [ROW ...] --baseline DIRECTORY
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from common import RESULT_PREFIX, make_peer_model, print_result
from workloads import WORKLOADS

MIN_TURN_SECONDS = 0.4
PEERS = ("sb3", "sbx", "rsl_rl")


class Arm(NamedTuple):
    row: str
    library: str  # ours, baseline, bfloat16, or one of PEERS
    options: str  # our flags, or a peer's "THREADS [DEVICE]"
    directory: str = ""  # the checkout that a baseline arm imports its script from


class TurnTimer:
    """Called with the step count. At the end of a turn it prints the speed, and blocks until a line on stdin."""

    def __init__(self, period):
        self.period = period
        self.start_step = None
        self.start_time = 0.0

    def __call__(self, step):
        seconds = time.perf_counter() - self.start_time
        is_warm = step >= 200 + 3 * self.period
        if is_warm and step % self.period == 0 and seconds >= MIN_TURN_SECONDS:
            print_result((step - self.start_step) / seconds if self.start_step else 0)
            if not sys.stdin.readline():
                sys.exit()
            self.start_step = step
            self.start_time = time.perf_counter()
        return True


def train_ours(row, on_step, extra_flags, variant=None):
    """Train as a user would, with workers, checks and logging, and call on_step(step) after each iteration."""
    workload = WORKLOADS[row]
    if "--device sim" in extra_flags:
        importlib.import_module("simulated_gpu")
    script = importlib.import_module(workload.script)
    advance = script.Run.advance

    def advance_and_time(run, *arguments):
        advance(run, *arguments)
        on_step(run.step)

    # Run is patched, not subclassed, since a baseline's Config may have no run_class.
    script.Run.advance = advance_and_time
    script.Run.save = lambda *args, **kwargs: None  # the benchmark needs no files
    with tempfile.TemporaryDirectory() as run_dir:
        argv = ["--env", workload.env, "--num-envs", str(workload.num_envs), "--run-dir", run_dir]
        argv += f"--total-timesteps 1e6 --eval-episodes 0 {workload.flags} {extra_flags}".split()
        script.main(argv, kind=importlib.import_module(variant or workload.script).Config)


def run_arm(arm):
    workload = WORKLOADS[arm.row]
    timer = TurnTimer(workload.period)
    if arm.directory:
        sys.path.insert(0, arm.directory)
    if arm.library not in PEERS:
        train_ours(arm.row, timer, arm.options, "bfloat16_ppo" if arm.library == "bfloat16" else None)
        return
    threads, _, device = arm.options.partition(" ")
    importlib.import_module("torch").set_num_threads(int(threads))
    if arm.library == "rsl_rl":
        importlib.import_module("rsl_rl_peer").train_rsl_rl(workload, device or "cpu", timer)
        return
    kwargs = workload.peer_kwargs | {"device": device or "cpu"}
    model = make_peer_model(arm.library, workload.peer_algorithm, workload.env, workload.num_envs, **kwargs)
    model.learn(1_000_000, lambda *_: timer(model.num_timesteps))


def read_result(process):
    for line in process.stdout:
        if line.startswith(RESULT_PREFIX):
            return float(line.removeprefix(RESULT_PREFIX))
    raise RuntimeError(f"an arm exited early: {process.args[3:]}")


def measure_arms(arms, turn_count, parallel_warm_ups=1):
    """Return {arm: (median steps per second, warm-up seconds)}."""
    with ExitStack() as exit_stack, ThreadPoolExecutor(parallel_warm_ups) as pool:

        def warm_up(arm):
            start_time = time.perf_counter()
            command = [sys.executable, __file__, "--child", *arm]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            read_result(exit_stack.enter_context(process))
            return process, time.perf_counter() - start_time

        processes, warm_up_seconds = zip(*pool.map(warm_up, arms))
        speeds = {process: [] for process in processes}
        for _ in range(turn_count):
            for process in processes:
                time.sleep(0.05)  # until the previous arm's threads have stopped spinning
                print(file=process.stdin, flush=True)
                speeds[process].append(read_result(process))
        for process in processes:
            process.stdin.close()  # all arms exit in parallel
    return dict(zip(arms, zip(map(statistics.median, speeds.values()), warm_up_seconds)))


def get_default_flags(row):
    if row == "slow":
        return [f"--num-workers {count}" for count in (1, 2, 4)]
    return [""] if "images" in row else ["", "--compile"]


def build_arms(row, options):
    workload = WORKLOADS[row]
    flag_sets = options.flags or get_default_flags(row)
    if workload.is_batched:
        flag_sets = [f"--threads {options.threads} {flags}".strip() for flags in flag_sets]
    arms = [Arm(row, "ours", flags) for flags in flag_sets]
    if options.baseline:
        source = (options.baseline / f"{workload.script}.py").read_text("utf-8")
        if workload.is_batched and "class BatchedVecEnv" not in source:
            print(f"{row} has no baseline arm: {options.baseline} does not support batched simulators", flush=True)
        else:
            arms += [Arm(row, "baseline", flags, str(options.baseline.resolve())) for flags in flag_sets]
    if row == "images" and not options.flags:
        arms.append(Arm(row, "bfloat16", ""))
    if "rsl_rl" in options.peers and workload.is_batched:
        arms.append(Arm(row, "rsl_rl", str(options.threads)))
    if "sb3" in options.peers and workload.peer_algorithm and not workload.is_batched:
        arms += [Arm(row, "sb3", threads) for threads in ("1", "2")]
    if "sbx" in options.peers and row in ("ppo", "dqn", "sac", "ddpg", "td3"):
        arms.append(Arm(row, "sbx", "1"))  # JAX picks its own thread count
    return arms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--flags", action="append", help="extra flags for our script; each use adds an arm")
    parser.add_argument("--baseline", type=Path, metavar="DIRECTORY", help="also run the scripts of this checkout")
    parser.add_argument("--threads", type=int, default=min(os.cpu_count(), 8), help="for each arm of the batched row")
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "ppo.py").is_file():
        parser.error(f"--baseline {options.baseline} has no ppo.py")
    for row in options.rows:
        arms = build_arms(row, options)
        cells = [
            f"{arm.library} {arm.options}: {speed:,.0f} after {seconds:.0f} s"
            for arm, (speed, seconds) in measure_arms(arms, options.turns).items()
        ]
        print(row, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        run_arm(Arm(*sys.argv[2:]))
    else:
        main()
