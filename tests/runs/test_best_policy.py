"""best/: the policy with the highest eval_return, across resumes and write failures."""

from pathlib import Path

import gymnasium as gym
import pytest
from fault_injection import DISK_FULL, fail_writes
from support import REPORTED, read_checkpoint, read_json, read_metrics, resume_run, train_short
from test_evaluation import LEARNING_RUN

import ppo

pytestmark = pytest.mark.harness


class ScriptedEvaluations:
    """An env function whose successive evaluations have the given returns, whatever the policy."""

    def __init__(self, script, returns):
        self.env_id = script.Config.env
        self.returns = iter(returns)
        self.seeds = []  # of each evaluation's only episode
        self.overrides = {"env": self.make_env, "eval_episodes": 1, "eval_env_kwargs": {"is_evaluation": True}}

    def make_env(self, is_evaluation=False):
        env = gym.make(self.env_id)
        return ScriptedEpisode(env, self) if is_evaluation else env


class ScriptedEpisode(gym.Wrapper):
    def __init__(self, env, evaluations):
        super().__init__(env)
        self.evaluations = evaluations

    def step(self, action):
        self.evaluations.seeds.append(self.np_random_seed)
        observation, *_ = super().step(action)
        return observation, next(self.evaluations.returns), True, False, {}


def test_best_survives_a_resume_with_lower_returns(script):
    first_run_returns = [1, 5, 2, 3]
    resumed_run_returns = [4, 0]
    # A final evaluation follows each run, and a resume begins by evaluating best/ again.
    evaluations = ScriptedEvaluations(script, [*first_run_returns, -1, 5, *resumed_run_returns, -1])

    train_short(script, eval_interval=16, **evaluations.overrides)
    resume_run(script, env=evaluations.make_env, total_timesteps=96)

    assert [row["eval_return"] for row in read_metrics()] == first_run_returns + resumed_run_returns
    assert read_checkpoint("run/best", "policy.pt")["step"] == 32
    assert script.load("run/best").normalizer.count == 32


def test_best_is_selected_on_other_seeds_than_the_final_evaluation(script):
    evaluations = ScriptedEvaluations(script, [0] * 5)
    train_short(script, eval_interval=16, **evaluations.overrides)

    *selection_seeds, final_seed = evaluations.seeds
    assert len(selection_seeds) == 4
    assert len(set(selection_seeds)) == 1
    assert final_seed not in selection_seeds


def test_best_is_selected_on_the_new_env_after_a_resume_changes_it():
    env = f"{REPORTED}:Stages"
    train_short(ppo, env=env, eval_interval=2048, ent_coef=0.3, **LEARNING_RUN)
    resume_run(ppo, env=env, env_kwargs={"stage": 2}, total_timesteps=20_000)

    ppo.main(["--eval", "run/best", "--env", env])

    assert read_json("eval.json", "run/best")["mean_return"] == 0.5
    assert read_checkpoint("run/step-4096/best", "policy.pt")["eval_return"] == 1


def test_failed_write_of_best_is_retried_and_does_not_block_checkpoints(script, capsys, monkeypatch):
    evaluations = ScriptedEvaluations(script, [4, 3, 2, 1, 0])
    checkpoint_steps = []

    def record_checkpoint_step(row, policy):
        checkpoint_steps.append(read_checkpoint()["step"])

    fail_writes(monkeypatch, lambda path: path.parent.name == "best" and len(checkpoint_steps) < 4)
    train_short(script, record_checkpoint_step, eval_interval=16, save_seconds=0, **evaluations.overrides)

    assert DISK_FULL in capsys.readouterr().err
    assert checkpoint_steps[-1] >= 48
    assert read_checkpoint("run/best", "policy.pt")["step"] == 16


def test_eval_json_of_best_is_kept_until_a_better_policy_replaces_it():
    evaluations = ScriptedEvaluations(ppo, [5, 1, 1, 9, 0])
    eval_path = Path("run/best/eval.json")
    exists_by_step = {}

    def on_report(row, policy):
        exists_by_step[row["step"]] = eval_path.exists()
        if row["step"] == 32:
            eval_path.write_text("{}", "utf-8")  # as --eval run/best would, while the run continues

    train_short(ppo, on_report, eval_interval=16, save_seconds=0, **evaluations.overrides)
    assert exists_by_step[64]
    assert not eval_path.exists()
