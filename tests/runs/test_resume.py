"""--resume: what is restored, what may change, and what is backed up first."""

from pathlib import Path

import pytest
import torch
from support import (
    are_tensors_equal,
    capture_exit,
    read_checkpoint,
    read_files,
    read_json,
    read_metrics,
    resume_run,
    train_short,
)

import sac

pytestmark = pytest.mark.harness


def test_resume_restores_every_saved_component_exactly(script, monkeypatch):
    train_short(script)
    original = read_checkpoint()
    original_inode = Path("run/checkpoint.pt").stat().st_ino

    # Fail before the first step, so that the save on failure writes what was loaded.
    monkeypatch.setattr(script, "update_learning_rate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        resume_run(script, total_timesteps=100)

    assert Path("run/checkpoint.pt").stat().st_ino != original_inode
    restored = read_checkpoint()
    for name in original.keys() - {"config", "trace", "command"}:
        assert_identical(restored[name], original[name], name)


def assert_identical(actual, expected, key_path):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), key_path
        for key, value in expected.items():
            assert_identical(actual[key], value, f"{key_path}.{key}")
    elif isinstance(expected, list | tuple):
        for index, (actual_item, item) in enumerate(zip(actual, expected, strict=True)):
            assert_identical(actual_item, item, f"{key_path}[{index}]")
    elif isinstance(expected, torch.Tensor):
        assert torch.equal(actual, expected), key_path
    else:
        assert actual == expected, key_path


def test_resume_continues_the_metrics_and_the_learning_rate_schedule(script):
    train_short(script)
    first = read_checkpoint()
    first_rows = read_metrics()

    script.main(["--resume", "run", "--total-timesteps", "1.28e2"])

    second = read_checkpoint()
    assert read_metrics()[: len(first_rows)] == first_rows
    assert second["step"] == second["normalizer"]["count"] == read_json("eval.json")["step"] == 128
    assert not are_tensors_equal(first["agent"], second["agent"])
    steps_per_iteration = 2 if "replay" in second else 16
    expected_rate = script.Config.learning_rate * steps_per_iteration / 128
    assert second["optimizer"]["param_groups"][0]["lr"] == pytest.approx(expected_rate)


def test_sac_temperature_learning_rate_is_not_annealed():
    train_short(sac)
    resume_run(sac, total_timesteps=128)

    network_group, temperature_group = read_checkpoint()["optimizer"]["param_groups"]
    assert network_group["lr"] == pytest.approx(sac.Config.learning_rate * 2 / 128)
    assert temperature_group["lr"] == pytest.approx(0.01)  # that of a short run


def test_resume_may_change_num_envs(script):
    train_short(script)
    script.main(["--resume", "run", "--num-envs", "4", "--total-timesteps", "128"])
    assert read_checkpoint()["config"]["num_envs"] == 4
    assert read_checkpoint()["step"] == read_checkpoint()["normalizer"]["count"] == 128


@pytest.mark.parametrize(
    "overrides, expected_message",
    [
        ({"gamma": 0.5}, r"cannot change --gamma.*0\.9"),
        ({"hidden": (9,)}, "cannot change --hidden"),
        ({"run_dir": "other"}, "cannot change --run-dir"),
    ],
)
def test_resume_rejects_a_changed_hyperparameter_or_run_dir(script, overrides, expected_message):
    train_short(script)
    files_before = read_files()
    with pytest.raises(script.UsageError, match=expected_message):
        script.train(script.load_config("run", total_timesteps=128, **overrides))
    assert read_files() == files_before


def test_resume_rejects_an_env_with_another_observation_shape(capsys):
    train_short(sac)
    code, stderr = capture_exit(sac.main, ["--resume", "run", "--env", "MountainCarContinuous-v0"], capsys)
    assert code == 2
    assert "shape" in stderr
    assert "(3,)" in stderr
    assert "(2,)" in stderr


def test_resume_from_python_never_drops_env_kwargs(script):
    train_short(script, env_kwargs={"max_episode_steps": 3})
    with pytest.raises(script.UsageError, match="max_episode_steps.*load_config"):
        train_short(script, resume="run", total_timesteps=128)

    resume_run(script, total_timesteps=128)
    assert read_metrics()[-1]["episode_length"] == 3
    assert read_json("config.json")["env_kwargs"] == {"max_episode_steps": 3}


def test_resume_backs_up_the_policy_its_evaluation_and_best(script, capsys):
    train_short(script, eval_interval=32)
    policy = read_checkpoint(name="policy.pt")
    best_policy = read_checkpoint("run/best", "policy.pt")
    evaluation = read_json("eval.json")

    resume_run(script, total_timesteps=96, eval_episodes=0, eval_interval=0)

    assert "resuming from step 64" in capsys.readouterr().out
    assert not Path("run/eval.json").exists()
    assert are_tensors_equal(script.load("run/step-64").actor.state_dict(), policy["actor"])
    assert are_tensors_equal(script.load("run/step-64/best").actor.state_dict(), best_policy["actor"])
    assert read_json("eval.json", "run/step-64") == evaluation


def test_policy_newer_than_the_checkpoint_survives_repeated_resumes(script, capsys):
    train_short(script, total_timesteps=32)
    stale_checkpoint = Path("run/checkpoint.pt").read_bytes()
    resume_run(script, total_timesteps=64)
    newer_weights = read_checkpoint(name="policy.pt")["actor"]
    Path("run/checkpoint.pt").write_bytes(stale_checkpoint)
    capsys.readouterr()

    for total_timesteps in 64, 96:
        resume_run(script, total_timesteps=total_timesteps, num_envs=1)

    assert "resuming from step 32" in capsys.readouterr().out
    backups = [read_checkpoint(path, "policy.pt")["actor"] for path in Path("run").glob("step-64*")]
    assert sorted(are_tensors_equal(newer_weights, weights) for weights in backups) == [False, True]


@pytest.mark.parametrize("total_timesteps", [64, 10])
def test_resume_with_no_remaining_steps_changes_nothing(script, total_timesteps, capsys):
    train_short(script, eval_interval=32)
    files_before = read_files()
    capsys.readouterr()

    resume_run(script, total_timesteps=total_timesteps, eval_episodes=3)

    assert "--total-timesteps" in capsys.readouterr().out
    assert read_files() == files_before


def test_resume_writes_a_missing_final_evaluation(script):
    train_short(script)
    expected = read_json("eval.json")
    Path("run/eval.json").unlink()

    resume_run(script)

    assert read_json("eval.json") == expected
