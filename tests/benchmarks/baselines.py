"""Train the runs of one baseline table, store their curves in docs/baselines, and print the table.

    python tests/benchmarks/baselines.py TABLE [--only TEXT] [--seeds 61 62] [--no-train]

An interrupted run resumes, and a stored seed is not trained again. To measure one again, delete its directory in
docs/baselines and its run in runs/benchmarks. The table `streaming` needs the data of docs/streaming.md in
runs/abr-data.
"""

import argparse
import csv
import json
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import ROOT
from learning import get_run_dir, train_if_needed
from matplotlib.figure import Figure

# isort: split
import abr  # common.py has added its directory to sys.path
import compare
from policy_loading import import_run_script

BASELINES_DIRECTORY = ROOT / "docs" / "baselines"
CURVE_POINT_COUNT = 50
# Student's t at 97.5%, by the number of seeds.
T_QUANTILES = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}
MUJOCO_ENVS = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"]
SEEDS = [61, 62, 63, 64, 65]  # no default hyperparameter was tuned on these
SHARED_FLAGS = "--eval-episodes 20 --compile --threads 1 --num-workers 0"
ABR_DIRECTORY = "runs/abr-data"
ABR_FLAGS = (
    "--env docs/examples/abr.py:AbrEnv --num-envs 64 --hidden 128 128 --gamma 0.97 --anneal-ent --no-steep-start"
    f" --log-interval 1e5 --env-kwargs traces={ABR_DIRECTORY}/train_traces chunks={ABR_DIRECTORY}/chunk_bytes.csv"
)


class Table(NamedTuple):
    recipes: dict[str, str]  # each row's command, without --seed and SHARED_FLAGS
    seeds: list[int]
    decimals: int = 0
    evaluate: Callable[[Path], dict] | None = None  # gives eval.json, where the run's own is not the usual measure

    def get_command(self, row_name):
        return f"{self.recipes[row_name]} {SHARED_FLAGS}"


def evaluate_on_test_traces(run_dir):
    """The measure of the streaming literature: one episode without noise on each test trace."""
    env = abr.AbrEnv(ROOT / ABR_DIRECTORY / "test_traces", ROOT / ABR_DIRECTORY / "chunk_bytes.csv", evaluation=True)
    policy = import_run_script(run_dir).load(run_dir, env)
    step = json.loads((run_dir / "eval.json").read_bytes())["step"]
    return {"mean_return": abr.evaluate_policy(policy, env), "episodes": len(env.traces), "step": step}


def list_recipes(command, env_ids):
    return {env_id: f"{command} --env {env_id}" for env_id in env_ids}


TABLES = {
    "ppo-mujoco": Table(list_recipes("ppo.py --total-timesteps 1e6", MUJOCO_ENVS), SEEDS),
    "sac-mujoco": Table(list_recipes("sac.py --total-timesteps 1e5", MUJOCO_ENVS), SEEDS[:3]),
    "td3-mujoco": Table(list_recipes("ddpg.py --td3 --total-timesteps 1e5", MUJOCO_ENVS[:3]), SEEDS[:3]),
    "streaming": Table(
        {
            "PPO": f"ppo.py {ABR_FLAGS} --total-timesteps 16e6 --num-steps 64 --update-epochs 3 --gae-lambda 0.7"
            " --ent-coef 0.15",
            "A2C": f"a2c_multiprocess.py {ABR_FLAGS} --total-timesteps 10e6 --num-steps 8 --learning-rate 1e-3"
            " --gae-lambda 0.5 --no-norm-adv --weight-decay 0 --max-grad-norm 0.05",
        },
        SEEDS[:3],
        decimals=2,
        evaluate=evaluate_on_test_traces,
    ),
}


def downsample_curve(rows, point_count):
    """Reduce [rows, (step, seconds, return)] to equal step intervals: each one's end and its mean return."""
    interval_indices = np.ceil(rows[:, 0] * point_count / rows[-1, 0])
    intervals = [rows[interval_indices == index] for index in np.unique(interval_indices)]
    return [(int(chunk[-1, 0]), round(chunk[-1, 1], 1), round(chunk[:, 2].mean(), 1)) for chunk in intervals]


def store_run(run_dir, command, evaluation, output_directory):
    """Write the three files that compare.py reads, without the paths of this machine."""
    rows = compare.read_columns(run_dir / "metrics.csv", ["seconds", "episode_return"])
    output_directory.mkdir(parents=True, exist_ok=True)
    with (output_directory / "metrics.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["step", "seconds", "episode_return"])
        writer.writerows(downsample_curve(rows, CURVE_POINT_COUNT))
    config = json.loads((run_dir / "config.json").read_bytes())
    config |= {"run_dir": None, "resume": None, "command": [f"python {command} --seed {config['seed']}"]}
    config["versions"]["python"] = config["versions"]["python"].split()[0]
    for name, content in ("config.json", config), ("eval.json", evaluation):  # eval.json marks a complete entry
        (output_directory / name).write_text(json.dumps(content) + "\n", "utf-8")


def read_stored_runs(row_directory):
    paths = sorted(row_directory.glob("*/eval.json"))
    return [compare.read_run(path.parent, "step", "episode_return") for path in paths]


def format_mean(values, decimals=0):
    """The mean and, with several values, the half-width of its 95% confidence interval."""
    mean = f"{statistics.mean(values):.{decimals}f}"
    if len(values) == 1:
        return mean
    half_width = T_QUANTILES[len(values)] * statistics.stdev(values) / math.sqrt(len(values))
    return f"{mean} ± {half_width:.{decimals}f}"


def format_row(row_name, runs, decimals):
    """The cells: name, final evaluation, its values by seed, training return in the last tenth, and minutes."""
    eval_returns = [run.eval_return for run in runs]
    training_returns = [run.curve[run.curve[:, 0] > 0.9 * run.curve[-1, 0], 1].mean() for run in runs]
    seconds = [compare.read_columns(run.run_dir / "metrics.csv", ["seconds"])[-1, 1] for run in runs]
    cells = [
        row_name,
        format_mean(eval_returns, decimals),
        ", ".join(f"{value:.{decimals}f}" for value in eval_returns),
    ]
    cells += [format_mean(training_returns, decimals), f"{statistics.median(seconds) / 60:.1f}"]
    return f"| {' | '.join(cells)} |"


def plot_table(runs_by_row, output_path):
    """One panel per row, with each seed's curve and their mean."""
    figure = Figure((3 * len(runs_by_row), 2.6), layout="constrained")
    [panels] = figure.subplots(1, len(runs_by_row), squeeze=False)
    for axes, (row_name, runs) in zip(panels, runs_by_row.items()):
        steps, returns = compare.resample_curves(runs)
        axes.plot(steps, returns.T, color="C0", alpha=0.3, linewidth=0.8)
        axes.plot(steps, returns.mean(0), color="C0")
        axes.set(title=row_name, xlabel="step")
        axes.locator_params(axis="x", nbins=4)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("episode return")
    figure.savefig(output_path, dpi=80)


def train_and_store(table, row_name, seed, output_directory):
    command = table.get_command(row_name)
    evaluation = train_if_needed(command, seed, extra_flags="")
    run_dir = get_run_dir(command, seed)
    store_run(run_dir, command, table.evaluate(run_dir) if table.evaluate else evaluation, output_directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--only", default="", help="train only the rows whose name contains this text")
    parser.add_argument("--seeds", nargs="+", type=int, help="train only these of the table's seeds")
    parser.add_argument("--train", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    table = TABLES[options.table]
    table_directory = BASELINES_DIRECTORY / options.table
    row_names = [name for name in table.recipes if options.only.lower() in name.lower()]
    if not row_names:
        parser.error(f"--only {options.only} matches none of {list(table.recipes)}")
    if not set(options.seeds or []) <= set(table.seeds):
        parser.error(f"--seeds must be among {table.seeds}, got {options.seeds}")
    for row_name in row_names:
        for seed in options.seeds or table.seeds:
            output_directory = table_directory / row_name / str(seed)
            if options.train and not (output_directory / "eval.json").exists():
                train_and_store(table, row_name, seed, output_directory)

    runs_by_row = {name: runs for name in table.recipes if (runs := read_stored_runs(table_directory / name))}
    for row_name, runs in runs_by_row.items():
        print(format_row(row_name, runs, table.decimals))
    if runs_by_row:
        plot_table(runs_by_row, ROOT / "docs" / "images" / f"{options.table}.png")


if __name__ == "__main__":
    main()
