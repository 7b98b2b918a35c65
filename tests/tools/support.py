"""Test helpers: short training runs, Python subprocesses, and readers for a run directory."""

import contextlib
import csv
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from sync_scripts import ROOT

import ppo

# Paths of the env modules, for `--env PATH:NAME`.
PROBES = ROOT / "tests/envs/probe_envs.py"
AWKWARD = ROOT / "tests/envs/awkward_envs.py"
USERS = ROOT / "tests/envs/user_envs.py"
REPORTED = ROOT / "tests/envs/reported_envs.py"
FAULTS = ROOT / "tests/envs/fault_envs.py"

# Environment variables of a subprocess, which can import what a test can.
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/tools"), str(ROOT / "tests/envs")]),
    "PYTHONIOENCODING": "utf-8",
}
PROCESS_TIMEOUT_SECONDS = 900
CONDITION_TIMEOUT_SECONDS = 180

SHORT_RUN_FIELDS = {
    "num_envs": 2,
    "num_workers": 0,
    "total_timesteps": 64,
    "hidden": (8,),
    "log_interval": 16,
    "run_dir": "run",
    "eval_episodes": 2,
    "eval_max_steps": 10,
}
SHORT_OFF_POLICY_FIELDS = {"buffer_size": 2000, "learning_starts": 16, "batch_size": 8, "updates_per_step": 0.25}
SHORT_RUN_FIELDS_BY_SCRIPT = {
    "a2c_multiprocess": {"num_steps": 8},
    "ppo": {"num_steps": 8, "update_epochs": 2, "num_minibatches": 2},
    "dqn": SHORT_OFF_POLICY_FIELDS,
    "ddpg": SHORT_OFF_POLICY_FIELDS,
    "sac": SHORT_OFF_POLICY_FIELDS,
}

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and process groups")
# Each of these restricts the `script` fixture to a subset of the scripts.
on_policy_scripts = pytest.mark.parametrize("script", ["ppo", "a2c_multiprocess"], indirect=True)
off_policy_scripts = pytest.mark.parametrize("script", ["dqn", "ddpg", "sac"], indirect=True)
discrete_action_scripts = pytest.mark.parametrize("script", ["ppo", "a2c_multiprocess", "dqn"], indirect=True)


# ---- Short runs ----


def has_continuous_actions(script):
    return script.SCRIPT in ("sac", "ddpg")


def make_short_config(script, **overrides):
    """Return Config arguments for a run that takes gradient steps in a fraction of a second.

    No field is filtered out, so a field that `script.Config` lacks fails wherever it is passed.
    """
    return SHORT_RUN_FIELDS | SHORT_RUN_FIELDS_BY_SCRIPT[script.SCRIPT] | overrides


def select_env(script, name, file=PROBES, **env_kwargs):
    """Return Config arguments that select a test env with an action space that `script` supports."""
    env_kwargs = {"continuous": has_continuous_actions(script)} | env_kwargs
    return select_env_from(file, name, **env_kwargs)


def select_env_from(file, name, /, **env_kwargs):
    """Return Config arguments that select the env class or function `name` in `file`."""
    return {"env": f"{file}:{name}", "env_kwargs": env_kwargs}


def build_env(env, env_kwargs=None):
    """Build one env in this process, the way that a worker does."""
    return ppo.make_env(ppo.Config(env=env, env_kwargs=env_kwargs or {}), 1)


def make_spaces(script, observation_space, action_space):
    return script.Spaces(script.SpacePair(observation_space, action_space))


def train_short(script, on_report=None, **overrides):
    config = script.Config(**make_short_config(script, **overrides))
    return script.train(config, on_report)


def train_and_evaluate(script, **overrides):
    """Train in this process with the default hyperparameters, and return the evaluation mean."""
    fields = {"num_workers": 0, "threads": 1, "eval_episodes": 20, "run_dir": "run"} | overrides
    script.train(script.Config(**fields))
    return read_json("eval.json", fields["run_dir"])["mean_return"]


def resume_run(script, run_dir="run", **overrides):
    return script.train(script.load_config(run_dir, **overrides))


def make_argv(script, **overrides):
    """Return `make_short_config(script, **overrides)` as command-line arguments."""
    argv = []
    for name, value in make_short_config(script, **overrides).items():
        if isinstance(value, dict):
            arguments = [f"{key}={item}" for key, item in value.items()]
        elif isinstance(value, list | tuple):
            arguments = [str(item) for item in value]
        else:
            arguments = [str(value)]
        if value not in ({}, []):
            argv += ["--" + name.replace("_", "-"), *arguments]
    return argv


def capture_exit(main, argv, capsys):
    """Call `main(argv)`, which must raise SystemExit, and return the exit code and stderr."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in argv])
    return exit_info.value.code, capsys.readouterr().err


def import_edited_copy(script, *edits, name="mine"):
    """Copy a script to NAME.py, apply each (old, new) replacement once, and import the copy."""
    source = Path(script.__file__).read_text("utf-8")
    for old, new in edits:
        assert old in source, f"{script.SCRIPT}.py does not contain {old!r}"
        source = source.replace(old, new, 1)
    path = Path(f"{name}.py").absolute()
    path.write_text(source, "utf-8")
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
    sys.modules[name] = module
    # Compile the source directly: the import system could load the stale .pyc of an earlier edit.
    exec(compile(source, path, "exec"), vars(module))
    module.plot_metrics = lambda *_: b""
    return module


# ---- Subprocesses ----


@contextlib.contextmanager
def start_process(*arguments, env=ENVIRONMENT):
    """Start Python in a new process group, and kill the group if it is still running on exit."""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=env,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            kill_process_group(process)
            process.communicate()


def kill_process_group(process):
    with contextlib.suppress(OSError):  # the process has already exited
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()


def wait_for_exit(process, code=0):
    """Assert the exit code, and return stdout and stderr combined.

    Workers inherit the output pipe, so this returns only after they have exited too.
    """
    output, _ = process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)
    assert process.returncode == code, output
    return output


def run_python(*arguments, code=0, env=ENVIRONMENT):
    with start_process(*arguments, env=env) as process:
        return wait_for_exit(process, code)


def wait_until(condition):
    deadline = time.monotonic() + CONDITION_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"condition still false after {CONDITION_TIMEOUT_SECONDS} s"
        time.sleep(0.02)


# ---- Run directories ----


def read_checkpoint(run_dir="run", name="checkpoint.pt"):
    return torch.load(Path(run_dir, name), weights_only=True)


def read_metrics(run_dir="run"):
    """Return the rows of metrics.csv, with None for an empty cell. Steps must strictly increase."""
    rows = []
    with Path(run_dir, "metrics.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            rows.append({name: None if cell == "" else float(cell) for name, cell in row.items()})
    steps = [row["step"] for row in rows]
    assert steps == sorted(set(steps))
    return rows


def read_json(name, run_dir="run"):
    return json.loads(Path(run_dir, name).read_bytes())


def read_files(run_dir="run"):
    """Return {path: contents} for every file under `run_dir` except the lock file."""
    paths = [path for path in Path(run_dir).rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: path.read_bytes() for path in paths}


def are_tensors_equal(first, second):
    """Return whether two state dicts have the same keys and identical tensors."""
    if first.keys() != second.keys():
        return False
    return all(torch.equal(first[name], second[name]) for name in first)
