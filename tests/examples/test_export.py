"""docs/examples/export.py."""

import importlib
import json
import shutil

import export
import gymnasium as gym
import masked_ppo
import numpy as np
import pytest
import recurrent_ppo
import torch
from support import ROOT, build_env, capture_exit, make_short_config, run_python, select_env, train_short
from variant_envs import Countdown, make_simulator

import ppo

# One kind of space per script.
ENV_NAMES = {
    "ppo": "OffsetDiscrete",
    "a2c_multiprocess": "SeveralChoices",
    "dqn": "Pixels",
    "ddpg": "NestedObservation",
    "sac": "UnevenBounds",
}

# Prints the actions of each model in argv, in a process that cannot import the scripts or Gymnasium.
INFERENCE_PROGRAM = """
import json
import sys

import numpy as np

suffix, *names = sys.argv[1:]
sys.modules.update(dict.fromkeys([*names, "export", "gymnasium"]))
actions = {}
for name in names:
    observations = np.load(f"{name}.npy")
    if suffix == "pt2":
        import torch

        model = torch.export.load(f"{name}.pt2").module()
        actions[name] = model(torch.from_numpy(observations)).tolist()
    else:
        import onnxruntime

        session = onnxruntime.InferenceSession(f"{name}.onnx")
        actions[name] = session.run(None, {"observation": observations})[0].tolist()
print(json.dumps(actions))
"""

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["pt2", "onnx"])
def suffix(request):
    if request.param == "onnx":
        pytest.importorskip("onnxscript")
        pytest.importorskip("onnxruntime")
    return request.param


def export_and_run(suffix, inputs, *argv):
    """Return the .pt2 program's output, or a dict of the ONNX model's outputs."""
    export.main(["run", "--output", f"policy.{suffix}", *argv])
    if suffix == "pt2":
        return torch.export.load("policy.pt2").module()(torch.from_numpy(inputs))
    session = importlib.import_module("onnxruntime").InferenceSession("policy.onnx")
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, {"observation": inputs})))


def assert_export_matches_policy(suffix, policy, observations, *argv):
    outputs = export_and_run(suffix, export.stack_observations(policy.spaces.observation_space, observations), *argv)

    expected = [policy(observation) for observation in observations]
    np.testing.assert_allclose(outputs if suffix == "pt2" else outputs["action"], expected, rtol=1e-5, atol=1e-6)


def test_exported_model_matches_the_policy_without_the_scripts_or_the_env(suffix):
    expected_actions = {}
    for script_name, env_name in ENV_NAMES.items():
        script = importlib.import_module(script_name)
        env_config = select_env(script, env_name)
        policy = train_short(script, run_dir=script_name, eval_episodes=0, **env_config)
        export.main([script_name, "--output", f"{script_name}.{suffix}"])
        env = build_env(**env_config)
        observations = [env.reset(seed=seed)[0] for seed in range(7)]
        np.save(script_name, export.stack_observations(policy.spaces.observation_space, observations))
        expected_actions[script_name] = [policy(observation) for observation in observations]

    output = run_python("-c", INFERENCE_PROGRAM, suffix, *ENV_NAMES)

    actions = json.loads(output.splitlines()[-1])
    for script_name, expected in expected_actions.items():
        np.testing.assert_allclose(actions[script_name], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype, offset", [(np.float32, 0), (np.float64, 1e12)])
def test_normalization_matches_for_outliers_and_large_offsets(suffix, dtype, offset):
    def make_env():
        space = gym.spaces.Box(-np.inf, np.inf, (3,), dtype)
        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda x: x.astype(dtype) + offset, space)

    policy = train_short(ppo, env=make_env, eval_episodes=0)

    values = [0, 0.01, -0.5, 30, -1e4, 1e30]
    assert_export_matches_policy(suffix, policy, [np.full(3, value + offset, dtype) for value in values])


def test_exports_the_clipped_normalization_of_a_format_2_run(suffix):
    shutil.copytree(ROOT / "tests/fixtures/format2/ppo", "run")

    observations = [np.full(3, value, np.float32) for value in (0, 0.5, -3, 1e4)]
    assert_export_matches_policy(suffix, ppo.load("run"), observations)


def test_exports_a_variant_with_unnormalized_inputs(suffix):
    policy = ppo.train(masked_ppo.Config(**make_short_config(ppo, eval_episodes=0)))
    env = masked_ppo.ActionMaskWrapper(gym.make("Taxi-v4"))

    observations = [env.reset(seed=seed)[0] for seed in range(20)]
    assert_export_matches_policy(suffix, policy, observations, "--script", masked_ppo.__file__)


@pytest.mark.parametrize("batch_size", [1, 9])
def test_exports_mixed_actions_of_a_simulator_run_with_only_the_actor_keys(suffix, batch_size):
    policy = train_short(ppo, env=make_simulator, actor_keys=("policy",), learning_rate=0.05, eval_episodes=0)
    inputs = np.random.default_rng(0).uniform(0, 3, (batch_size, 3)).astype(np.float32)

    outputs = export_and_run(suffix, inputs)

    if suffix == "pt2":
        leaves = [*outputs["arm"], outputs["gear"]]
    else:
        leaves = [outputs[name] for name in ("action.arm.0", "action.arm.1", "action.gear")]
    actions = [policy({"policy": row}) for row in inputs]
    expected_leaves = zip(*[(*action["arm"], action["gear"]) for action in actions])
    for actual, expected in zip(map(np.asarray, leaves), map(np.array, expected_leaves), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True)


def test_input_has_the_actor_keys_in_the_order_of_the_observation_space(suffix, capsys):
    def make_env():
        env = Countdown(action_space=gym.spaces.Box(-1, 1, (2,)))
        space = gym.spaces.Dict([("mode", gym.spaces.Discrete(2)), *env.observation_space.items()])
        return gym.wrappers.TransformObservation(env, lambda observation: observation | {"mode": 1}, space)

    policy = train_short(ppo, env=make_env, actor_keys=("policy", "mode"), eval_episodes=0)

    outputs = export_and_run(suffix, np.array([[1, 0, 0, 2, 0.5]]))

    expected = policy({"mode": 0, "policy": [0, 2, 0.5]})
    np.testing.assert_allclose(outputs if suffix == "pt2" else outputs["action"], [expected], rtol=1e-5, atol=1e-6)
    assert "['mode', 'policy']" in capsys.readouterr().out


def test_rejects_a_recurrent_policy(capsys):
    ppo.train(recurrent_ppo.Config(**make_short_config(ppo, eval_episodes=0)))

    code, error = capture_exit(export.main, ["run", "--script", recurrent_ppo.__file__], capsys)

    assert code == 2
    assert "cannot export a recurrent actor" in error


def test_rejects_an_unknown_suffix(capsys):
    train_short(ppo, eval_episodes=0)

    code, error = capture_exit(export.main, ["run", "--output", "policy.zip"], capsys)

    assert code == 2
    assert "must end in .pt2 or .onnx" in error
