"""Data-parallel training on two ranks: a2c_multiprocess.py and docs/examples/ppo_torchrun.py.

Each script's ranks are launched once, and run all the scenarios in distributed_rank.py.
"""

import contextlib
import pickle
import signal
from pathlib import Path
from typing import NamedTuple

import distributed_rank
import numpy as np
import pytest
import torch
from support import (
    ENVIRONMENT,
    PROCESS_TIMEOUT_SECONDS,
    ROOT,
    are_tensors_equal,
    posix_only,
    read_checkpoint,
    read_metrics,
    run_python,
    start_process,
    train_short,
    wait_until,
)

import a2c_multiprocess
import ppo

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")


class Rank(NamedTuple):
    results: dict  # by scenario
    output: str
    exit_code: int


class Launch(NamedTuple):
    output_directory: Path
    ranks: list[Rank]

    def get_results(self, scenario):
        return [rank.results[scenario] for rank in self.ranks]


@contextlib.contextmanager
def start_two_ranks(*arguments):
    """Start processes as torchrun does, but with a separate output and exit code for each."""
    environment = ENVIRONMENT | {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(distributed_rank.find_free_port()),
    }
    with (
        start_process(*arguments, env=environment | {"RANK": "0"}) as first,
        start_process(*arguments, env=environment | {"RANK": "1"}) as second,
    ):
        yield [first, second]


def run_scenarios(script, entry_point, signal_name, output_directory):
    """Run distributed_rank.py on two ranks, and send a signal to rank 1 during the last scenario."""
    with contextlib.chdir(output_directory), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(script, "plot_metrics", lambda *_: b"")
        train_short(script, run_dir="resumed")
        with start_two_ranks(distributed_rank.__file__, script.SCRIPT, entry_point) as processes:

            def has_any_rank_exited():
                return any(process.poll() is not None for process in processes)

            wait_until(lambda: Path("pid").exists() or has_any_rank_exited())
            if Path("pid").exists():  # the last scenario's env creates it
                processes[1].send_signal(getattr(signal, signal_name))
            outputs = [process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)[0] for process in processes]

    ranks = []
    for index, (process, output) in enumerate(zip(processes, outputs)):
        results_path = output_directory / f"results-{index}.pickle"
        assert results_path.exists(), "\n".join(outputs)
        ranks.append(Rank(pickle.loads(results_path.read_bytes()), output, process.returncode))
    return Launch(output_directory, ranks)


@pytest.fixture(scope="module")
def a2c_launch(tmp_path_factory):
    entry_point = a2c_multiprocess.__file__
    return run_scenarios(a2c_multiprocess, entry_point, "SIGINT", tmp_path_factory.mktemp("a2c"))


@pytest.fixture(scope="module")
def ppo_launch(tmp_path_factory):
    entry_point = ROOT / "docs/examples/ppo_torchrun.py"
    return run_scenarios(ppo, entry_point, "SIGKILL", tmp_path_factory.mktemp("ppo"))


@pytest.fixture(params=["a2c", "ppo"])
def launch(request):
    return request.getfixturevalue(f"{request.param}_launch")


def test_ranks_start_from_different_observations(launch):
    first, second = launch.get_results("new")
    assert not np.array_equal(first["first_observation"], second["first_observation"])


@pytest.mark.parametrize("scenario, step_count", [("new", 256), ("resumed", 128)])
def test_ranks_end_with_equal_weights_and_statistics(launch, scenario, step_count):
    first, second = launch.get_results(scenario)
    saved = read_checkpoint(launch.output_directory / scenario, "policy.pt")
    assert are_tensors_equal(first["actor"], second["actor"])
    assert are_tensors_equal(first["actor"], saved["actor"])
    assert torch.equal(first["normalizer"]["reservoir"], second["normalizer"]["reservoir"])
    assert first["normalizer"] | {"reservoir": None} == second["normalizer"] | {"reservoir": None}
    assert first["normalizer"]["count"] == step_count


def test_only_rank_0_prints(launch):
    first, second = launch.ranks
    assert "saved in" in first.output
    assert second.output == ""


def test_process_group_is_freed_after_training(launch):
    """Gloo's threads live as long as the group, and can abort the process at interpreter shutdown."""
    assert launch.get_results("group_release") == [[True], [True]]


def test_env_indices_are_unique_across_ranks(launch):
    """Each env holds a lock file for its index. Indices 2 and 5 are reserved for evaluation."""
    first, _ = launch.get_results("stopped")
    assert first["lock_names"] == ["slot0", "slot1", "slot3", "slot4"]


def test_on_report_on_rank_0_stops_all_ranks(launch):
    first, second = launch.get_results("stopped")
    assert first["report_steps"] == [32, 64, 96]
    assert second["report_steps"] == []
    run_dir = launch.output_directory / "stopped"
    assert read_checkpoint(run_dir)["step"] == 96
    assert read_checkpoint(run_dir / "best", "policy.pt")["step"] == 64


def test_averaged_gradient_equals_gradient_of_pooled_batch(a2c_launch):
    for weights in a2c_launch.get_results("gradient"):
        assert not are_tensors_equal(weights["half_batch"], weights["initial"])
        torch.testing.assert_close(weights["half_batch"], weights["whole_batch"])


@posix_only
@pytest.mark.parametrize(
    "launch, expected_exit_code",
    [pytest.param("a2c", 130, id="a2c-SIGINT"), pytest.param("ppo", -9, id="ppo-SIGKILL")],
    indirect=["launch"],
)
def test_rank_0_saves_and_exits_when_rank_1_stops(launch, expected_exit_code):
    first, second = launch.ranks
    assert second.exit_code == expected_exit_code, second.output
    assert first.exit_code == 1, first.output
    assert "Continue with --resume" in first.output
    assert read_checkpoint(launch.output_directory / "signaled")["step"] >= 64


@posix_only
def test_torchrun_resumes_single_process_run():
    train_short(a2c_multiprocess)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    flags = ["--resume", "run", "--total-timesteps", 128, "--num-workers", 1]
    run_python(*torchrun, "--nproc-per-node", 2, a2c_multiprocess.__file__, *flags)
    assert [row["step"] for row in read_metrics()] == [16, 32, 48, 64, 96, 128]
