"""docs/examples/watch.py."""

from pathlib import Path

import pytest
import variant_envs
import watch
from PIL import Image
from support import capture_exit, select_env, train_short

import ppo

ENVS_PATH = variant_envs.__file__
FLOAT_FRAME_ENV_SOURCE = """
import gymnasium as gym
import numpy as np

class FloatFrames(gym.Wrapper):
    def render(self):
        return np.full((10, 10, 3), [{maximum}, 0.2 * {maximum}, 0])

def make_env(render_mode=None):
    return FloatFrames(gym.make("CartPole-v1", render_mode=render_mode))
"""


def capture_error(capsys, *argv):
    """Return the error message without the usage text, which names every flag."""
    code, error = capture_exit(watch.main, argv, capsys)
    assert code == 2
    return error.partition("error: ")[2]


def test_writes_a_gif_for_every_script(script):
    pytest.importorskip("pygame")
    train_short(script)

    watch.main(["run", "--gif", "output/policy.gif", "--max-steps", "8", "--size", "100"])

    with Image.open("output/policy.gif") as image:
        assert image.n_frames > 1
        assert max(image.size) == 100


def test_renders_in_a_window(monkeypatch, capsys):
    pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    train_short(ppo)

    watch.main(["run", "--episodes", "1", "--max-steps", "3"])

    assert "episode 1: return 3.00\n" in capsys.readouterr().out


@pytest.mark.parametrize("maximum", [1, 255])
def test_converts_float_frames(maximum):
    env_path = Path(f"float_frames_{maximum}.py")
    env_path.write_text(FLOAT_FRAME_ENV_SOURCE.format(maximum=float(maximum)), "utf-8")
    train_short(ppo)

    watch.main(["run", "--env", f"{env_path}:make_env", "--gif", "policy.GIF", "--max-steps", "2"])

    with Image.open("policy.GIF") as image:
        assert image.convert("RGB").getpixel((0, 0)) == (255, 51, 0)
        assert image.size == (300, 300)


@pytest.mark.parametrize(
    "argv, message",
    [
        (["missing"], "not a run directory"),
        (["run", "--gif", "policy.mp4"], "must end in .gif"),
        (["run", "--episodes", "0"], "--episodes must be at least 1, got 0"),
        (["run", "--script", "missing.py"], "missing.py is missing"),
        (["run", "--actor", "MyActor"], "--actor must be FILE.py:NAME"),
    ],
)
def test_rejects_invalid_arguments(argv, message, capsys):
    assert message in capture_error(capsys, *argv)


def test_does_not_import_a_module_that_the_run_names(capsys):
    Path("run").mkdir()
    Path("run/config.json").write_text('{"script": "user_module"}', "utf-8")

    assert "none of a2c_multiprocess, ppo" in capture_error(capsys, "run")


def test_custom_env_must_be_passed_again_and_accept_render_mode(capsys):
    env_config = select_env(ppo, "Probe")
    train_short(ppo, **env_config)

    assert f"--env {env_config['env']}" in capture_error(capsys, "run")
    assert "render_mode" in capture_error(capsys, "run", "--env", env_config["env"])


def test_space_mismatch_is_not_reported_as_a_rendering_error(capsys):
    train_short(ppo)

    error = capture_error(capsys, "run", "--env", "Acrobot-v1", "--gif", "policy.gif")

    assert "(4,)" in error
    assert "(6,)" in error
    assert "render" not in error


@pytest.mark.parametrize("env_name", ["Countdown", "make_unprivileged_env"])
def test_renders_a_simulator_run_with_actor_keys_and_mixed_actions_in_an_ordinary_env(env_name, capsys):
    train_short(ppo, env=f"{ENVS_PATH}:make_simulator", env_kwargs={"min_length": 5}, actor_keys=("policy",))

    watch.main(["run", "--env", f"{ENVS_PATH}:{env_name}", "--gif", "policy.gif", "--episodes", "1"])

    output = capsys.readouterr()
    assert "episode 1: return -3.00" in output.out
    assert "does not take the run's env_kwargs ['min_length']" in output.err
    with Image.open("policy.gif") as image:
        assert image.n_frames == 3


def test_another_env_receives_the_env_kwargs_that_it_accepts(capsys):
    train_short(ppo, env=variant_envs.Countdown, env_kwargs={"episode_length": 5}, actor_keys=("policy",))

    watch.main(["run", "--env", f"{ENVS_PATH}:Countdown", "--gif", "policy.gif", "--episodes", "1"])

    assert "episode 1: return -5.00" in capsys.readouterr().out


@pytest.mark.parametrize(
    "env, message",
    [
        (f"{ENVS_PATH}:make_simulator", "Pass an ordinary env with the same spaces as --env"),
        ("CartPole-v1", "the actor reads the Dict key 'policy'"),
        (f"{ENVS_PATH}:Countdown", "differ from the policy's in their choices"),
    ],
    ids=["simulator", "missing_key", "other_actions"],
)
def test_rejects_an_env_in_which_a_simulator_run_cannot_be_rendered(env, message, capsys):
    simulator = variant_envs.make_simulator(2, variant_envs.DISCRETE_ACTIONS)
    train_short(ppo, env=simulator, actor_keys=("policy",))

    assert message in capture_error(capsys, "run", "--env", env, "--gif", "policy.gif")
