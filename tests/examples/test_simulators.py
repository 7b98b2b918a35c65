"""docs/examples/simulators.py."""

from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import simulators
import torch
from gymnasium.spaces import Box, Dict
from support import capture_exit, make_argv, read_checkpoint, read_json, resume_run, train_short

import dqn
import ppo
import sac

MJLAB = f"{simulators.__file__}:make_mjlab"
ATARI = f"{simulators.__file__}:make_atari"


class FakeIsaacLabEnv(gym.Env):
    """Follows Isaac Lab: a batched gym.Env with undeclared same-step autoreset, which reuses all that it returns.

    Every observation value is the episode's step count. Env i is truncated after 2 + i steps, each with reward 1.
    """

    def __init__(self, num_envs, shapes=None, is_finite_horizon=False, compute_final_obs=False):
        shapes = shapes or {"policy": (2,), "critic": (3,)}
        self.cfg = SimpleNamespace(is_finite_horizon=is_finite_horizon, compute_final_obs=compute_final_obs)
        self.num_envs = num_envs
        self.single_observation_space = Dict({key: Box(-np.inf, np.inf, shape) for key, shape in shapes.items()})
        self.single_action_space = Box(-np.inf, np.inf, (2,))
        self.groups = {key: torch.zeros(num_envs, *shape) for key, shape in shapes.items()}
        self.step_counts = torch.zeros(num_envs)
        self.reward = torch.ones(num_envs)
        self.terminated = torch.zeros(num_envs, dtype=torch.bool)
        self.truncated = torch.zeros(num_envs, dtype=torch.bool)
        self.extras = {}
        self.max_action = 0.0
        self.close_count = 0

    def compute_observations(self):
        for group in self.groups.values():
            group.movedim(0, -1).copy_(self.step_counts)
        return self.groups

    def reset(self, *, seed=None, options=None):
        self.step_counts.zero_()
        return self.compute_observations(), self.extras

    def step(self, action):
        self.max_action = max(self.max_action, action.abs().max().item())
        self.step_counts += 1
        self.truncated[:] = self.step_counts == 2 + torch.arange(self.num_envs)
        if self.truncated.any():  # these entries of extras are stale until the next reset
            self.extras["log"] = {"Episode_Reward/alive": self.step_counts[self.truncated].mean()}
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = {key: group.clone() for key, group in self.compute_observations().items()}
            self.step_counts[self.truncated] = 0
        return self.compute_observations(), self.reward, self.terminated, self.truncated, self.extras

    def close(self):
        self.close_count += 1


def make_isaac_lab(num_envs, action_bound=None, instances=None, **kwargs):
    env = FakeIsaacLabEnv(num_envs, **kwargs)
    if instances is not None:
        instances.append(env)
    return simulators.LabVectorEnv(gym.wrappers.OrderEnforcing(env), action_bound)


def collect_steps(env_fn, step_count):
    """Step two envs with zero actions."""
    envs = ppo.BatchedVecEnv(ppo.Config(env=env_fn, num_envs=2), range(2))
    envs.build([0], torch.device("cpu"))
    steps = [envs.step(torch.zeros(2, envs.spaces.action_size)) for _ in range(step_count)]
    envs.close()
    return steps


@pytest.mark.parametrize("script", ["ppo", "sac", "ddpg"], indirect=True)
def test_trains_evaluates_and_resumes_with_one_simulator_per_launch(script):
    instances = []
    env_fn = partial(make_isaac_lab, action_bound=0.25, instances=instances)

    train_short(script, env=env_fn, actor_keys=("policy",), eval_interval=32)
    resume_run(script, env=env_fn, total_timesteps=96)

    assert [env.close_count for env in instances] == [1, 1]
    assert all(0 < env.max_action <= 0.25 for env in instances)
    assert read_checkpoint()["step"] == 96
    assert read_json("eval.json")["mean_return"] == 2.5  # one episode of each env
    assert script.load("run/best")({"policy": np.zeros(2)}).shape == (2,)


def test_sac_rejects_unbounded_actions():
    with pytest.raises(sac.UsageError, match="rejects the action space"):
        train_short(sac, env=make_isaac_lab, actor_keys=("policy",))


@pytest.mark.parametrize("shapes", [None, {"policy": (16, 16, 3)}], ids=["vectors", "image"])
@pytest.mark.parametrize("compute_final_obs, expected", [(True, [1, 2, 1]), (False, [1, 1, 1])])
def test_next_observation_is_never_from_after_a_reset(shapes, compute_final_obs, expected):
    steps = collect_steps(partial(make_isaac_lab, shapes=shapes, compute_final_obs=compute_final_obs), 3)

    assert steps[0].observation.shape[1:] == ((3, 16, 16) if shapes else (5,))
    assert [step.observation[0].mean() for step in steps] == [1, 0, 1]
    assert [step.next_observation[0].mean() for step in steps] == expected


@pytest.mark.parametrize("is_finite_horizon", [False, True])
def test_time_limit_terminates_only_a_finite_horizon_task(is_finite_horizon):
    _, step, _ = collect_steps(partial(make_isaac_lab, is_finite_horizon=is_finite_horizon), 3)

    assert step.terminated.tolist() == [is_finite_horizon, False]
    assert step.truncated.tolist() == [not is_finite_horizon, False]


def test_track_info_reads_the_episode_log():
    train_short(ppo, env=make_isaac_lab, actor_keys=("policy",), track_info=("Episode_Reward/alive",))

    assert read_json("eval.json")["info_Episode_Reward/alive"] == 2.5


def test_convert_space_handles_nested_groups():
    def make_box(shape, low=-np.inf, high=np.inf):
        return SimpleNamespace(shape=shape, dtype="float32", low=low, high=high)

    terms = SimpleNamespace(spaces={"joints": make_box((2,), (-1, 0), (1, 2))})

    space = simulators.convert_space(SimpleNamespace(spaces={"actor": terms, "critic": make_box((3,))}))

    joints = Box(np.float32([-1, 0]), np.float32([1, 2]))
    assert space == Dict({"actor": Dict(joints=joints), "critic": Box(-np.inf, np.inf, (3,))})


def test_action_bound_keeps_finite_bounds():
    space = Box(np.float32([-np.inf, 0, -5]), np.float32([np.inf, np.inf, 5]))

    assert simulators.bound_action_space(space, 2) == Box(np.float32([-2, 0, -5]), np.float32([2, 2, 5]))


@pytest.mark.parametrize("action_bound", [0, -1, np.inf, np.nan])
def test_rejects_an_invalid_action_bound(action_bound):
    with pytest.raises(ValueError, match=f"action_bound={action_bound}"):
        make_isaac_lab(2, action_bound)


@pytest.fixture
def require_mjlab(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")  # mjlab's tasks import wandb
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    pytest.importorskip("mjlab")


@pytest.mark.usefixtures("require_mjlab")
@pytest.mark.parametrize("script", ["ppo", "sac"], indirect=True)
def test_trains_and_resumes_on_mjlab(script):
    env_kwargs = {"device": "cpu", "action_bound": 1, "episode_seconds": 0.25}
    rows = []

    train_short(script, lambda row, _: rows.append(row), env=MJLAB, env_kwargs=env_kwargs, actor_keys=("actor",))
    policy = resume_run(script, env=MJLAB, total_timesteps=96)

    assert rows[-1]["episode_length"] == 5
    assert read_checkpoint()["step"] == 96
    assert 0 < read_json("eval.json")["mean_return"] <= 0.25  # at most 1 per second
    assert policy({"actor": np.zeros(5)}) in Box(-1, 1, (1,))


@pytest.mark.usefixtures("require_mjlab")
def test_unknown_mjlab_task_lists_the_registered_ones(capsys):
    code, error = capture_exit(ppo.main, make_argv(ppo, env=MJLAB, env_kwargs={"task": "Missing"}), capsys)

    assert code == 2
    assert "Mjlab-Cartpole-Balance" in error


@pytest.mark.parametrize("script_module", [ppo, dqn], ids=["ppo", "dqn"])
@pytest.mark.parametrize("mode, label", [("NextStep", "next-step"), ("SameStep", "same-step")])
def test_trains_and_resumes_on_atari(script_module, mode, label, capsys):
    pytest.importorskip("ale_py")
    env_kwargs = {"autoreset_mode": mode, "max_num_frames_per_episode": 40, "noop_max": 0}

    train_short(script_module, env=ATARI, env_kwargs=env_kwargs, eval_interval=32, eval_max_steps=100)
    resume_run(script_module, env=ATARI, total_timesteps=96)

    assert f"{label} autoreset" in capsys.readouterr().out
    assert read_checkpoint()["shape"] == (4, 84, 84)
    assert read_checkpoint()["step"] == 96
    assert read_json("eval.json")["cut"] == 0


def test_atari_rewards_are_game_points():
    pytest.importorskip("ale_py")

    steps = collect_steps(partial(simulators.make_atari, game="MsPacman"), 150)

    assert max(step.reward.max() for step in steps) == 10  # one pellet


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_no_atari_transition_crosses_a_reset(mode):
    """Within an episode, a step shifts the frame stack by one frame."""
    pytest.importorskip("ale_py")
    env_kwargs = {"game": "Breakout", "autoreset_mode": mode}
    envs = ppo.BatchedVecEnv(ppo.Config(env=ATARI, env_kwargs=env_kwargs, num_envs=2), range(2))
    envs.build([0], torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)

    while len(envs.episodes) < 4:
        observation = envs.observation
        step = envs.step(torch.randint(4, (2, 1), generator=generator))
        index = slice(None) if step.transition_index is None else step.transition_index
        assert step.next_observation[index, :-1].equal(observation[index, 1:])
    envs.close()

    assert len({episode["episode_length"] for episode in envs.episodes}) > 1  # the envs reset at different steps
