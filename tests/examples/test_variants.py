"""What every variant in docs/examples shares with its script: training, resuming, evaluation and loading."""

import importlib
import re

import pytest
from support import ROOT, capture_exit, make_argv, read_checkpoint
from variant_runs import VARIANTS, run_variant


def assert_trains_resumes_evaluates_and_loads(name, device, capsys):
    script, overrides = VARIANTS[name]
    config_class = importlib.import_module(name).Config
    common_argv = ["--env", overrides.get("env", config_class.env), "--device", device]

    run_variant(name, *make_argv(script, **overrides), *common_argv)
    run_variant(name, "--resume", "run", "--total-timesteps", "96", *common_argv)
    run_variant(name, "--eval", "run", *common_argv)

    output = capsys.readouterr()
    _, after_resume, reevaluated = re.findall(r"evaluation: (.*)", output.out)
    assert reevaluated == after_resume
    assert read_checkpoint()["step"] == 96
    assert "no gradient step" not in output.err
    assert "runs eagerly" not in output.err  # on CUDA, the update must be a CUDA graph
    assert script.load("run", device=device, kind=config_class).device.type == device


def test_every_variant_is_listed():
    paths = (ROOT / "docs/examples").glob("*.py")

    assert {path.stem for path in paths if "\nclass Config(" in path.read_text("utf-8")} == set(VARIANTS)


@pytest.mark.parametrize("name", VARIANTS)
def test_trains_resumes_evaluates_and_loads(name, capsys):
    assert_trains_resumes_evaluates_and_loads(name, "cpu", capsys)


@pytest.mark.parametrize("name", VARIANTS)
def test_trains_resumes_evaluates_and_loads_on_an_accelerator(name, device, capsys):
    if name == "bfloat16_ppo" and device == "sim":
        pytest.skip("the simulated GPU has no autocast")
    assert_trains_resumes_evaluates_and_loads(name, device, capsys)


@pytest.mark.parametrize("name", ["ae_ddpg", "primal_dual_ddpg", "prioritized_dqn"])
def test_base_script_loads_the_policy_but_refuses_to_resume(name, capsys):
    """Resuming would drop the variant's own state."""
    script, overrides = VARIANTS[name]
    run_variant(name, *make_argv(script, **overrides))

    policy = script.load("run")
    code, error = capture_exit(script.main, ["--resume", "run"], capsys)

    assert policy(policy.spaces.observation_space.sample()) in policy.spaces.action_space
    assert code == 2
    assert "the variant that saved it" in error


@pytest.mark.parametrize(
    "name, argv, message",
    [
        ("ae_ddpg", ["--n-step", "3"], "--n-step must be 1"),
        ("bfloat16_ppo", ["--env", "CartPole-v1"], "needs image observations"),
        ("her_sac", ["--n-step", "3"], "--n-step must be 1"),
        ("her_sac", ["--env", "Pendulum-v1"], "must observe achieved_goal"),
        ("masked_ppo", ["--env", "CartPole-v1"], "neither info"),
        ("masked_ppo", ["--env", "Pendulum-v1"], "needs a discrete action space"),
        ("multi_input_ppo", ["--env", "CartPole-v1"], "needs a Dict or a Tuple"),
        ("primal_dual_ddpg", ["--td3"], "does not support --td3"),
        ("prioritized_dqn", ["--recency", "3"], "--recency must be 1"),
    ],
)
def test_rejects_an_unsupported_configuration(name, argv, message, capsys):
    script, _ = VARIANTS[name]

    code, error = capture_exit(lambda argv: run_variant(name, *argv), [*make_argv(script), *argv], capsys)

    assert code == 2
    assert message in error
